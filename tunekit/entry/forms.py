"""Tell which form the training code has, such as a function or a class, and run it as that form needs."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.experiment.optuna_objective import is_objective
from tunekit.integrations.ray import trainables, tune_session
from tunekit.training.loops.reporter import line_of
from tunekit.training.pytorch.managed import TorchTrainable
from tunekit.training.session import Session
from tunekit.training.trial import Trial, trial_of

Runner = Callable[[dict[str, Any], Session], None]


def runner_for(trainable: Any, parameters: Mapping[str, Any], may_be_an_objective: bool) -> Runner:
    """Return a function that runs this code with a config, or refuse what is no training code.

    `parameters` come from `tune.with_parameters` around `tunekit.wrap`.
    """
    if trainables.is_trainable_class(trainable):
        return partial(trainables.run_class, tune_session.with_parameters(trainable, parameters))
    if inspect.isclass(trainable) and issubclass(trainable, TorchTrainable):
        return _managed(trainable, parameters)
    if inspect.isclass(trainable) or not callable(trainable):
        raise TunekitError(f"{trainable!r} is not training code; name a function like train(config, trial)")
    if inspect.iscoroutinefunction(trainable):
        raise TunekitError("the training function is async; wrap it in a plain one that calls asyncio.run")
    if may_be_an_objective and is_objective(trainable):
        from tunekit.integrations import optuna

        return partial(optuna.run, trainable)
    if parameters:
        trainable = partial(trainable, **parameters)
    return partial(_run_function, _with_trial(trainable))


def _managed(kind: type[TorchTrainable], parameters: Mapping[str, Any]) -> Runner:
    """Return the runner of a `TorchTrainable`. Its loop is imported only now, as that imports torch."""
    from tunekit.training.pytorch import managed_loop

    if missing := sorted(kind.__abstractmethods__):
        raise TunekitError(f"{kind.__name__} is incomplete; define {', '.join(f'{name}()' for name in missing)}")
    return partial(managed_loop.run, kind, parameters)


def _with_trial(function: Callable[..., Any]) -> Callable[[dict[str, Any], Trial], Any]:
    """Return the function as one of (config, trial), whether it takes its trial by name, by position or not at all."""
    signature = inspect.signature(function)
    if "trial" in signature.parameters and _accepts(signature, None, trial=None):
        return lambda config, trial: function(config, trial=trial)
    if _accepts(signature, None):
        return lambda config, trial: function(config)
    if _accepts(signature, None, None):
        return function
    raise TunekitError(f"the training function takes {signature}; it must take (config) or (config, trial)")


def _accepts(signature: inspect.Signature, *arguments: None, **keywords: None) -> bool:
    """Tell whether a function could be called with such arguments, without calling it, which would start to train."""
    try:
        signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _run_function(function: Callable[[dict[str, Any], Trial], Any], config: dict[str, Any], session: Session) -> None:
    """Call a training function, and report what it returns, or each thing that it yields."""
    output = function(config, trial_of(session))
    if not inspect.isgenerator(output):
        session.finish()
        _report_output(output, session, "the returned value", is_returned=True)
        return
    try:
        for result in output:
            _report_output(result, session, line_of(output.gi_frame) if output.gi_frame else "")
    finally:
        output.close()
    session.finish()


def _report_output(output: Any, session: Session, source: str, is_returned: bool = False) -> None:
    """Report what the code has returned or yielded. A mapping holds metrics, and a bare number is the objective."""
    if isinstance(output, Mapping):
        if output:
            session.report(output, is_returned=is_returned, source=source)
    elif hasattr(output, "__float__"):
        session.report({session.job.metric or "_metric": output}, is_returned=is_returned, source=source)
    elif output is not None:
        session.link.notice("output", f"the training code gave back a {type(output).__name__}, which is not recorded")
