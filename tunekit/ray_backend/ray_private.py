"""Every private name of Ray's that the driver uses. tests/ray_backend/test_ray_contract.py checks them."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import ray

from tunekit.training.integrations.ray_names import replace, require

_WORKER_COMMAND = "--python_worker_command="
# The raylet insists on an agent that lives as long as it does, and waits to be told each port that is 0.
_OUTLAST_THE_PARENT = "import os, time\nparent = os.getppid()\nwhile os.getppid() == parent: time.sleep(1)"
_NO_AGENT = [
    f"--dashboard_agent_command={shlex.join([sys.executable, '-IS', '-c', _OUTLAST_THE_PARENT])}",
    *(f"--{port}=-1" for port in ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")),
]


def without_api_server() -> AbstractContextManager[None]:
    """Ray starts this process even with the dashboard off, and it asks cloud metadata addresses about the host."""
    return _disabled(require("ray._private.node", "Node"), "start_api_server")


@contextmanager
def without_idle_processes(workers: int, through: Sequence[str] = ()) -> Iterator[None]:
    """Each would import Ray once more: the autoscaler, log forwarding, the metrics agent and a worker per CPU.

    `through` goes before the command that starts a worker.
    """
    node = require("ray._private.node", "Node")
    start = require("ray._private.services", "start_ray_process")

    def start_without_agent(command: list[str], *arguments: Any, **keywords: Any) -> Any:
        if any(word.startswith("--dashboard_agent_command=") for word in command):
            command = [word.replace(_WORKER_COMMAND, f"{_WORKER_COMMAND}{shlex.join(through)} ") for word in command]
            command = [*command, *_NO_AGENT, f"--num_prestart_python_workers={workers}"]
        return start(command, *arguments, **keywords)

    with (
        _disabled(node, "start_monitor"),
        _disabled(node, "start_log_monitor"),
        _replaced("ray._private.services", "start_ray_process", start_without_agent),
    ):
        yield


def without_actor_environment() -> AbstractContextManager[None]:
    """Tune gives its actors a `runtime_env`, which keeps them from using the workers that Ray has prestarted."""
    classes = require("ray.tune.execution.class_cache", "_ActorClassCache")
    remote = cache(ray.remote)
    return _replaced(classes, "get", lambda self, kind: remote(kind))


def without_callback_census() -> AbstractContextManager[None]:
    """Tune imports MLflow and other trackers to classify its callbacks, even with usage statistics off."""
    return _disabled("ray.air._internal.usage", "tag_callbacks")


def actor_of(tune_trial: Any) -> Any:
    """The handle of the actor that runs a Tune trial, or `None` while it has none."""
    return require(require(tune_trial, "temporary_state"), "ray_actor")


def trial_folder(trainable: Any) -> Path:
    """Beside the trial's results if those are on a local disk, or else its working folder."""
    storage = require(trainable, "_storage")
    is_local = require(storage, "storage_filesystem").type_name == "local"
    return Path(require(storage, "trial_fs_path") if is_local else trainable.logdir)


def no_checkpoint() -> Any:
    """What `Trainable.save` returns when there is nothing to save."""
    return require("ray.train._internal.session", "_TrainingResult")(checkpoint=None, metrics={})


@dataclass(frozen=True)
class OwnedActor:
    name: str
    resources: dict[str, float]
    is_pending: bool
    pid: int | None
    """If it runs on this node."""


def actors_owned_by(actor_id: str) -> list[OwnedActor]:
    """From the head's table, as `ray.util.state` needs the dashboard."""
    parse = require("ray.core.generated.gcs_pb2", "ActorTableData").FromString
    table = require(require("ray._private.state", "state"), "_connect_and_get_accessor")()
    owner = parse(require(table, "get_actor_info")(ray.ActorID(bytes.fromhex(actor_id)))).address
    owned = []
    for status in ("ALIVE", "PENDING_CREATION"):
        for actor in map(parse, require(table, "get_actor_table")(None, status)):
            if actor.owner_address.worker_id == owner.worker_id:
                # Inside a placement group, `CPU` is called `CPU_group_<id>`.
                needs = {name.partition("_group_")[0]: amount for name, amount in actor.required_resources.items()}
                is_here = status == "ALIVE" and actor.address.node_id == owner.node_id
                owned.append(OwnedActor(actor.class_name, needs, status != "ALIVE", actor.pid if is_here else None))
    return owned


def _disabled(owner: object, name: str) -> AbstractContextManager[None]:
    return _replaced(owner, name, lambda *arguments, **keywords: None)


@contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = require(owner, name)
    replace(owner, name, replacement)
    try:
        yield
    finally:
        replace(owner, name, original)
