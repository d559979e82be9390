"""The shapes that training code comes in, and how each is run."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tunekit.spec.errors import TunekitError
from tunekit.training.trial import Trial

Runner = Callable[[dict[str, Any], Trial], None]


def runner_for(trainable: Any) -> Runner:
    if inspect.isclass(trainable) or not callable(trainable):
        raise TunekitError(f"{trainable!r} is not training code; name a function like train(config, trial)")
    if inspect.iscoroutinefunction(trainable):
        raise TunekitError("the training function is async; wrap it in a plain one that calls asyncio.run")
    return partial(_run_function, _with_trial(trainable))


def _with_trial(function: Callable[..., Any]) -> Callable[[dict[str, Any], Trial], Any]:
    signature = inspect.signature(function)
    calls: list[Callable[..., Any]] = [
        lambda target, config, trial: target(config),
        lambda target, config, trial: target(config, trial),
    ]
    if "trial" in signature.parameters:
        calls.insert(0, lambda target, config, trial: target(config, trial=trial))
    for call in calls:
        try:
            call(signature.bind, None, None)
        except TypeError:
            continue
        return partial(call, function)
    raise TunekitError(f"the training function takes {signature}; it must take (config) or (config, trial)")


def _run_function(function: Callable[[dict[str, Any], Trial], Any], config: dict[str, Any], trial: Trial) -> None:
    output = function(config, trial)
    if not inspect.isgenerator(output):
        trial._finish()
        _report_output(output, trial)
        return
    try:
        for result in output:
            _report_output(result, trial)
    finally:
        output.close()
    trial._finish()


def _report_output(output: Any, trial: Trial) -> None:
    """A returned or yielded mapping is a report, and a bare number is the objective."""
    if isinstance(output, Mapping):
        if output:
            trial.report(output)
    elif hasattr(output, "__float__"):
        trial.report({trial._link.job.metric or "_metric": output})
    elif output is not None:
        trial._notice("output", f"the training code gave back a {type(output).__name__}, which is not recorded")
