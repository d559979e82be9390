"""Make optimizer steps and forward calls count as progress. Models are left untouched, so they can still be pickled."""

from __future__ import annotations

import functools
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

from .heartbeats import FORWARD_CALLS, STEPS, Heartbeats
from .imports import when_imported

_PROBE_SECONDS = 0.5


def install(beats: Heartbeats) -> None:
    """Hook into torch, so that optimizer steps count in `beats`, and so do forward calls while no step comes."""
    import torch

    register = getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_post_hook", None)
    if not (register and hasattr(torch, "compiler") and hasattr(torch.compiler, "is_dynamo_compiling")):
        return  # A program's own torch may be older than 2.3.
    is_tracing = torch.compiler.is_dynamo_compiling

    def count(optimizer: object) -> None:
        """Count a step, and take the thread that has made it for the one that trains."""
        beats.counters[STEPS] += 1
        beats.training_thread = threading.get_ident()
        beats.step_ended(id(optimizer))

    def on_step(optimizer: object, arguments: object, keywords: object) -> None:
        """Count the step, unless `torch.compile` is only tracing it."""
        if not is_tracing():
            count(optimizer)

    register(on_step)
    probe = _ForwardProbe(beats, torch)
    torch.export.export = probe.paused_during(torch.export.export)
    when_imported("torch._dynamo", probe.pause_for_compilations)
    warnings.filterwarnings("ignore", message=r"Using `torch.compile\(module\)` when there are global hooks")
    probe.start()
    beats.on_attach.append(probe.start)  # No thread lives through a fork.


class _ForwardProbe:
    """Counts forward calls as progress while no optimizer step comes, as during a validation.

    A global forward hook slows every module. So it is set only when the steps pause, and removed after one call.
    """

    def __init__(self, beats: Heartbeats, torch: Any) -> None:
        self._beats = beats
        self._torch = torch
        self._handle: Any = None
        self._pauses = 0

    def start(self) -> None:
        threading.Thread(target=self.run, name="tunekit-forward-probe", daemon=True).start()

    def run(self) -> None:
        """Look at the step counter for ever: set the hook while it stands still, and remove the hook when it moves."""
        counters = self._beats.counters
        is_tracing = self._torch.compiler.is_dynamo_compiling

        def on_forward(module: object, arguments: object) -> None:
            """Count a real forward call of the training's thread. One is enough until the next look."""
            if not is_tracing() and threading.get_ident() == self._beats.training_thread:
                counters[FORWARD_CALLS] += 1
                self._remove_hook()

        while True:
            steps = counters[STEPS]
            time.sleep(_PROBE_SECONDS)
            if steps != counters[STEPS]:
                self._remove_hook()
            elif not (self._handle or self._pauses):
                self._handle = self._torch.nn.modules.module.register_module_forward_pre_hook(on_forward)
                if self._pauses:  # A pause began just now, in the other thread.
                    self._remove_hook()

    def pause_for_compilations(self) -> None:
        """Keep the hook off during each compilation. If the compiler saw it, the graph would depend on it."""
        handler = self._torch._dynamo.callback_handler
        handler.register_start_callback(self._pause)
        handler.register_end_callback(self._resume)

    def paused_during(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function that traces models, so that the hook is off while it runs."""

        @functools.wraps(function)
        def paused(*arguments: Any, **keywords: Any) -> Any:
            self._pause()
            try:
                return function(*arguments, **keywords)
            finally:
                self._resume()

        return paused

    def _pause(self, *_: object) -> None:
        """Remove the hook, and keep it off until each pause has been ended by `_resume`."""
        self._pauses += 1
        self._remove_hook()

    def _resume(self, *_: object) -> None:
        self._pauses -= 1

    def _remove_hook(self) -> None:
        handle, self._handle = self._handle, None
        if handle:
            handle.remove()
