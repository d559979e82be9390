"""Copy the metrics that a program gives to W&B, MLflow or Lightning into a file of JSON lines, for tunekit to read.

The program's own logging goes on as before. Nothing here contacts a server, and a fault here never stops the program.
"""

from __future__ import annotations

import functools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .imports import when_imported

TRACKERS = ("wandb", "mlflow", "lightning")
TRACKERS_VARIABLE = "TUNEKIT_TRACKERS"
"""It lists the trackers to listen to, with commas between them."""


def file_of(tracker: str, attempt_folder: str) -> str:
    return os.path.join(attempt_folder, f"{tracker}.jsonl")


def listen(trackers: list[str], attempt_folder: str) -> None:
    """Copy these trackers' metrics from the moment each is imported. Of several ranks, only the first is heard."""
    if os.environ.get("RANK", "0") != "0":
        return
    for tracker in trackers:
        write = functools.partial(_write_row, file_of(tracker, attempt_folder))
        if tracker == "lightning":
            for module in "lightning.pytorch.trainer.call", "pytorch_lightning.trainer.call":
                when_imported(module, functools.partial(_listen_to_lightning, module, write))
        else:
            patch = {"wandb": _listen_to_wandb, "mlflow": _listen_to_mlflow}[tracker]
            when_imported(tracker, functools.partial(patch, write))


def after_each_wandb_init(action: Callable[[Any], None]) -> None:
    """Call the action with each run that `wandb.init` returns. W&B must have been imported."""
    wandb: Any = sys.modules["wandb"]
    real_init = wandb.init

    @functools.wraps(real_init)
    def init(*arguments: Any, **keywords: Any) -> Any:
        run = real_init(*arguments, **keywords)
        action(run)
        return run

    wandb.init = init


def _listen_to_wandb(write: Callable[[Mapping[str, Any], Any], None]) -> None:
    """Wrap each run's `log`. A disabled run has a `log` of its own, and `wandb.log` is bound anew for every run."""

    def wrap(run: Any) -> None:
        real_log = run.log

        @functools.wraps(real_log)
        def log(data: Any, step: int | None = None, *arguments: Any, **keywords: Any) -> Any:
            result = real_log(data, step, *arguments, **keywords)
            write(data, step)
            return result

        if not hasattr(real_log, "is_heard"):  # `wandb.init` may return a run that is open already.
            log.is_heard = True  # type: ignore[attr-defined]
            run.log = log
        if sys.modules["wandb"].run is run:
            sys.modules["wandb"].log = run.log  # type: ignore[attr-defined]

    after_each_wandb_init(wrap)


def _listen_to_mlflow(write: Callable[[Mapping[str, Any], Any], None]) -> None:
    """Wrap MLflow's functions, and the client's methods that frameworks and autologging call.

    The functions call the methods, and turn a missing step into 0 on the way. So only the outermost call is copied.
    """
    mlflow: Any = sys.modules["mlflow"]
    calls = threading.local()

    def wrap(owner: Any, name: str, copy: Callable[..., None]) -> None:
        real = getattr(owner, name)

        @functools.wraps(real)
        def heard(*arguments: Any, **keywords: Any) -> Any:
            is_outermost = not getattr(calls, "is_inside", False)
            calls.is_inside = True
            try:
                result = real(*arguments, **keywords)
            finally:
                calls.is_inside = not is_outermost
            if is_outermost:
                copy(*arguments, **keywords)
            return result

        setattr(owner, name, heard)

    def one(key: str, value: Any, step: Any = None, *_: Any, **__: Any) -> None:
        write({key: value}, step)

    def several(metrics: Mapping[str, Any], step: Any = None, *_: Any, **__: Any) -> None:
        write(metrics, step)

    def one_by_the_client(
        client: Any, run_id: str, key: str, value: Any, timestamp: Any = None, step: Any = None, *_: Any, **__: Any
    ) -> None:
        write({key: value}, step)

    def batch(client: Any, run_id: str, metrics: Any = (), *_: Any, **__: Any) -> None:
        for step in dict.fromkeys(metric.step for metric in metrics):
            at_this_step = (metric for metric in metrics if metric.step == step)
            write({metric.key: metric.value for metric in at_this_step if not metric.key.startswith("system/")}, step)

    wrap(mlflow, "log_metric", one)
    wrap(mlflow, "log_metrics", several)
    wrap(mlflow.MlflowClient, "log_metric", one_by_the_client)
    wrap(mlflow.MlflowClient, "log_batch", batch)


def _listen_to_lightning(module: str, write: Callable[[Mapping[str, Any], Any], None]) -> None:
    """Copy what a module has logged at the end of each validation of a fit, whichever loggers the trainer has.

    This wraps the function through which Lightning calls its callbacks. A callback of our own would be pickled with
    the trainer.
    """
    calls: Any = sys.modules[module]
    real = calls._call_callback_hooks

    @functools.wraps(real)
    def call_callback_hooks(trainer: Any, hook_name: str, *arguments: Any, **keywords: Any) -> Any:
        result = real(trainer, hook_name, *arguments, **keywords)
        is_a_validation = hook_name == "on_validation_end" and not trainer.sanity_checking
        if is_a_validation and trainer.state.fn == "fit" and trainer.is_global_zero:
            write({**trainer.callback_metrics, "epoch": trainer.current_epoch}, trainer.global_step)
        return result

    calls._call_callback_hooks = call_callback_hooks


def _write_row(path: str, metrics: Mapping[str, Any], step: Any) -> None:
    """Append the numbers among these metrics. Hugging Face and Lightning log their counts under longer names."""
    row = dict(_numbers_in(metrics))
    if not row:
        return
    for name in list(row):
        count = name.rpartition("/")[2]
        if count in ("epoch", "global_step"):
            row.setdefault(count, row[name])
    if step is not None and "global_step" not in row:
        row.setdefault("step", float(step))
    try:
        with open(path, "a") as file:
            file.write(json.dumps(row) + "\n")
    except OSError as error:
        print(f"tunekit cannot record these metrics: {error}", file=sys.stderr)


def _numbers_in(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield each value that is one number, be it in a tensor. Nested names are joined by dots, as W&B shows them."""
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _numbers_in(value, f"{prefix}{name}.")
        elif not isinstance(value, str):
            try:
                yield f"{prefix}{name}", float(value.item() if hasattr(value, "item") else value)
            except (TypeError, ValueError, RuntimeError):
                continue  # It is an image, a table or a whole array.
