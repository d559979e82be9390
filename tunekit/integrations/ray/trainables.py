"""Ray's own kinds of training code: `Trainable` subclasses, RLlib, and what they ask Ray for."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunekit.basics.errors import TunekitError, suggest
from tunekit.integrations.ray import tune_session
from tunekit.training.session import Session

Bundles = list[dict[str, float]]

_ITERATION = ".iteration"


def is_trainable_class(trainable: Any) -> bool:
    tune = sys.modules.get("ray.tune")
    return tune is not None and isinstance(trainable, type) and issubclass(trainable, tune.Trainable)


def is_rllib(trainable: Any) -> bool:
    return any(base.__module__.startswith("ray.rllib") for base in getattr(trainable, "__mro__", ()))


def registered(name: str) -> Any:
    """An RLlib algorithm by its name. Names given to `tune.register_trainable` are resolved by the caller."""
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
    return ALGORITHMS[name]()[0]


def largest_request(trainable: Any, configs: Iterable[dict[str, Any]]) -> Bundles | None:
    """What `default_resource_request` or `tune.with_resources` asks for, at most, over these configs."""
    ask = trainable.default_resource_request if is_trainable_class(trainable) else tune_session.resources_of(trainable)
    if ask is None:
        return None
    requests, refusal = [], None
    for config in configs:
        try:
            requests.append(tune_session.bundles_of(ask if hasattr(ask, "bundles") else ask(config)))
        except ValueError as error:  # A trial with this config fails by itself, and says so.
            refusal = " ".join(str(error).split())
    if refusal and not requests:
        raise TunekitError(f"it refuses its config: {refusal}; correct `space`")
    return max(filter(None, requests), key=_size, default=None)


def _size(bundles: Bundles) -> tuple[float, ...]:
    return tuple(sum(bundle.get(name, 0) for bundle in bundles) for name in ("GPU", "CPU"))


def run_class(kind: Any, config: dict[str, Any], session: Session) -> None:
    from ray import tune

    trainable = tune_session.construct(kind, config, session)
    can_save = kind.save_checkpoint is not tune.Trainable.save_checkpoint

    def save(folder: Path) -> None:
        trainable.save(str(folder))
        (folder / _ITERATION).write_text(str(trainable.iteration))

    def load(folder: Path) -> None:
        trainable.restore(str(folder))
        if (folder / _ITERATION).exists():
            tune_session.set_iteration(trainable, int((folder / _ITERATION).read_text()))

    try:
        if (
            can_save and (restored := session.own_loop.resume(load)) and not trainable.iteration
        ):  # A checkpoint from Tune.
            tune_session.set_iteration(trainable, int(restored))
        while not session.own_loop.is_at_its_end:  # A report can also raise StopTrial.
            result = trainable.train()
            session.report(tune_session.without_bookkeeping(result), save if can_save else None, is_written=False)
    finally:
        trainable.stop()
