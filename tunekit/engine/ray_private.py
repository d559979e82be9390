"""Every private name of Ray's that the driver uses. tests/engine/test_ray_contract.py checks them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray._private.node import Node
from ray.air._internal import usage

from tunekit.spec.errors import TunekitError


def without_api_server() -> AbstractContextManager[None]:
    """Ray starts this process even with the dashboard off, and it asks cloud metadata addresses about the host."""
    return _disabled(Node, "start_api_server")


def without_callback_census() -> AbstractContextManager[None]:
    """Tune imports MLflow and other trackers to classify its callbacks, even with usage statistics off."""
    return _disabled(usage, "tag_callbacks")


def actor_of(tune_trial: Any) -> Any:
    """The handle of the actor that runs a Tune trial, or `None` while it has none."""
    return _require(_require(tune_trial, "temporary_state"), "ray_actor")


def trial_folder(trainable: Any) -> Path:
    """Beside the trial's results if those are on a local disk, or else its working folder."""
    storage = _require(trainable, "_storage")
    return Path(storage.trial_fs_path if storage.storage_filesystem.type_name == "local" else trainable.logdir)


def no_checkpoint() -> Any:
    """What `Trainable.save` returns when there is nothing to save."""
    from ray.train._internal.session import _TrainingResult

    return _TrainingResult(checkpoint=None, metrics={})


@dataclass(frozen=True)
class OwnedActor:
    name: str
    resources: dict[str, float]
    is_pending: bool
    pid: int | None
    """If it runs on this node."""


def actors_owned_by(actor_id: str) -> list[OwnedActor]:
    """From the head's table, as `ray.util.state` needs the dashboard."""
    from ray._private.state import state
    from ray.core.generated.gcs_pb2 import ActorTableData

    table = _require(state, "_connect_and_get_accessor")()
    owner = ActorTableData.FromString(table.get_actor_info(ray.ActorID(bytes.fromhex(actor_id)))).address
    owned = []
    for status in ("ALIVE", "PENDING_CREATION"):
        for actor in map(ActorTableData.FromString, table.get_actor_table(None, status)):
            if actor.owner_address.worker_id == owner.worker_id:
                # Inside a placement group, `CPU` is called `CPU_group_<id>`.
                needs = {name.partition("_group_")[0]: amount for name, amount in actor.required_resources.items()}
                is_here = status == "ALIVE" and actor.address.node_id == owner.node_id
                owned.append(OwnedActor(actor.class_name, needs, status != "ALIVE", actor.pid if is_here else None))
    return owned


@contextmanager
def _disabled(owner: object, name: str) -> Iterator[None]:
    original = _require(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: None)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _require(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise TunekitError(f"Ray {ray.__version__} lacks `{name}`, which tunekit needs; install 'ray[tune]==2.61.*'")
    return getattr(owner, name)
