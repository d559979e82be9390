"""Run Ray's own kinds of training code, `Trainable` subclasses and RLlib, and find what they ask Ray for."""

import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tunekit.basics.errors import TunekitError, suggest
from tunekit.integrations.ray import tune_session
from tunekit.training.session import Session

Bundles = list[dict[str, float]]
"""The resources that a trial asks for: one dict for its own process, and one for each of its actors."""

_ITERATION = ".iteration"


def is_trainable_class(trainable: Any) -> bool:
    """Tell whether it is a subclass of Tune's `Trainable`. It cannot be unless the code has imported Tune."""
    tune = sys.modules.get("ray.tune")
    return tune is not None and isinstance(trainable, type) and issubclass(trainable, tune.Trainable)


def is_rllib(trainable: Any) -> bool:
    """Tell whether it is an RLlib algorithm or a subclass of one, without importing RLlib."""
    return any(base.__module__.startswith("ray.rllib") for base in getattr(trainable, "__mro__", ()))


def registered(name: str) -> Any:
    """Return the class of an RLlib algorithm, for a search or a Tuner whose trainable is a name such as "PPO".

    The caller resolves names from `tune.register_trainable`.
    """
    try:
        from ray.rllib.algorithms.registry import ALGORITHMS
    except ImportError as error:
        raise TunekitError(
            f"`{name}` needs RLlib ({error}); install 'ray[rllib]', or write it like train.py:train"
        ) from None
    if name not in ALGORITHMS:
        raise TunekitError(
            f"`{name}` is not an RLlib algorithm; write it like train.py:train, or {suggest(name, ALGORITHMS)}"
        )
    algorithm, _default_config = ALGORITHMS[name]()
    return algorithm


def largest_request(trainable: Any, configs: Iterable[dict[str, Any]]) -> Bundles | None:
    """Return the most resources that the code asks for under any of these configs, or `None` if it asks for none.

    Every trial of a search reserves the same, so that must do for the most demanding config. A class asks by
    `default_resource_request`, and a function by `tune.with_resources`. Fail if it refuses them all.
    """
    ask = trainable.default_resource_request if is_trainable_class(trainable) else tune_session.resources_of(trainable)
    if ask is None:
        return None
    requests = []
    refusal = None
    for config in configs:
        try:
            requests.append(_request_for(config, ask))
        except ValueError as error:  # A trial with this config fails by itself, and says so.
            refusal = " ".join(str(error).split())
    if refusal and not requests:
        raise TunekitError(f"it refuses its config: {refusal}; correct `space`")
    return max(filter(None, requests), key=_gpus_and_cpus, default=None)


def _request_for(config: dict[str, Any], ask: Any) -> Bundles:
    """Return the bundles for one config. `ask` is either a fixed request, or a function of the config."""
    if hasattr(ask, "bundles"):
        return tune_session.bundles_of(ask)
    return tune_session.bundles_of(ask(config))


def _gpus_and_cpus(bundles: Bundles) -> tuple[float, float]:
    """Return the totals by which requests are compared. GPUs count first."""
    return sum(bundle.get("GPU", 0) for bundle in bundles), sum(bundle.get("CPU", 0) for bundle in bundles)


def run_class(kind: Any, config: dict[str, Any], session: Session) -> None:
    """Run a `Trainable` class as Tune would: restore it, and then report each `train()` until the trial is over."""
    from ray import tune

    trainable = tune_session.construct(kind, config, session)
    can_save = kind.save_checkpoint is not tune.Trainable.save_checkpoint
    save = partial(_save, trainable) if can_save else None
    try:
        if can_save:
            _resume(trainable, session)
        while not session.own_loop.is_at_its_end:  # A report can also raise StopTrial.
            result = trainable.train()
            session.report(tune_session.without_bookkeeping(result), save, is_written=False)
    finally:
        trainable.stop()


def _resume(trainable: Any, session: Session) -> None:
    """Restore the trial's checkpoint, if it has one. One that Tune has saved lacks the count of iterations."""
    position = session.own_loop.resume(partial(_load, trainable))
    if position and not trainable.iteration:
        tune_session.set_iteration(trainable, int(position))


def _save(trainable: Any, folder: Path) -> None:
    """Let the Trainable save itself, and add its count of iterations, which its own files do not hold."""
    trainable.save(str(folder))
    (folder / _ITERATION).write_text(str(trainable.iteration))


def _load(trainable: Any, folder: Path) -> None:
    """Let the Trainable restore itself, and give it the count of iterations that `_save` has added."""
    trainable.restore(str(folder))
    if (folder / _ITERATION).exists():
        tune_session.set_iteration(trainable, int((folder / _ITERATION).read_text()))
