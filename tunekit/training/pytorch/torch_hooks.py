"""Make optimizer steps and forward calls count as progress."""

import warnings

from tunekit.training.protocol import OTHER_BEATS, STEPS


def install(beats: memoryview, threads: int) -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    is_tracing = torch.compiler.is_dynamo_compiling

    # Global hooks leave the model itself untouched, so it can still be pickled, copied and scripted.
    def on_forward(module: object, arguments: object) -> None:
        if not is_tracing():
            beats[OTHER_BEATS] += 1

    def on_step(optimizer: object, arguments: object, keywords: object) -> None:
        if not is_tracing():
            beats[STEPS] += 1

    torch.nn.modules.module.register_module_forward_pre_hook(on_forward)
    register_optimizer_step_post_hook(on_step)
    warnings.filterwarnings("ignore", message=r"Using `torch.compile\(module\)` when there are global hooks")
    torch.set_num_threads(threads)
