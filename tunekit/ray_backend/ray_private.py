"""Every private name of Ray's that the driver uses. tests/ray_backend/test_ray_contract.py checks them."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ray

from tunekit.integrations.ray.private_names import replaced, require

NO_NEW_RESULT = "__duplicate__"
"""A result with this key ends a Tune trial, and repeats its last result."""
# The raylet insists on an agent that lives as long as it does, and waits to be told each port that is 0.
_OUTLAST_THE_PARENT = "import os, time\nparent = os.getppid()\nwhile os.getppid() == parent: time.sleep(1)"
_NO_AGENT = [
    f"--dashboard_agent_command={shlex.join([sys.executable, '-IS', '-c', _OUTLAST_THE_PARENT])}",
    *(f"--{port}=-1" for port in ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")),
    "--undefok=dashboard_agent_listen_port",
]


def has_tokens() -> bool:
    """Tell whether this Ray can demand a token. Before 2.52, Ray lets in whoever can reach its ports."""
    return find_spec("ray._private.authentication") is not None


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keep Ray from starting its API server, which asks cloud metadata addresses even with the dashboard off.

    The autoscaler, the log monitor and the metrics agent go too. They have nothing to do, and would each import Ray.
    """
    node, start = require("ray._private.node", "Node"), require("ray._private.services", "start_ray_process")

    def without_agent(command: list[str], *arguments: Any, **keywords: Any) -> Any:
        has_one = any(word.startswith("--dashboard_agent_command=") for word in command)
        return start([*command, *_NO_AGENT] if has_one else command, *arguments, **keywords)

    with (
        replaced(node, "start_api_server", _do_nothing),
        replaced(node, "start_monitor", _do_nothing, is_required=False),
        replaced(node, "start_log_monitor", _do_nothing, is_required=False),
        replaced("ray._private.services", "start_ray_process", without_agent),
    ):
        yield


def _do_nothing(*arguments: object, **keywords: object) -> None:
    pass


def start_worker_node(**settings: Any) -> None:
    """Do what `ray start` does, but without naming this Ray as the machine's default."""
    parameters = require("ray._private.parameter", "RayParams")(**settings)
    require("ray._private.node", "Node")(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)


@contextmanager
def without_tunes_overhead() -> Iterator[None]:
    """Keep Tune from giving its actors the driver's AWS credentials, which would replace each node's own.

    Tune also imports MLflow and other trackers to classify its callbacks, even with usage statistics off.
    """
    classes = require("ray.tune.execution.class_cache", "_ActorClassCache")
    with (
        replaced(classes, "get", staticmethod(cache(ray.remote))),
        replaced("ray.air._internal.usage", "tag_callbacks", _do_nothing, is_required=False),
    ):
        yield


@contextmanager
def keeping_idle_actors(resources: Any, count: int) -> Iterator[None]:
    """Let Tune keep so many idle actors. By itself it keeps one, and a new one takes seconds to start."""
    controller = "ray.tune.execution.tune_controller"
    make_cache = require(controller, "_ObjectCache")

    def larger_cache(**options: Any) -> Any:
        require(actors := make_cache(**options), "increase_max")(resources, count)
        return actors

    with replaced(controller, "_ObjectCache", larger_cache):
        yield


def error_of(tune_trial: Any) -> Any:
    return require(tune_trial, "get_pickled_error")()


def tuner_name(tune_trial: Any) -> Any:
    return require(tune_trial.storage, "experiment_dir_name")


def actor_of(tune_trial: Any) -> Any:
    """Return the handle of the actor that runs a Tune trial, or `None` while it has none."""
    return require(require(tune_trial, "temporary_state"), "ray_actor")


def is_its_actor_starting(tune_controller: Any, pending_trial: Any) -> bool:
    """Tell whether Ray has given the trial its resources, so that it only waits for its actor to be ready.

    `tune_controller` is the wrapper that Tune gives to a scheduler.
    """
    controller = require(tune_controller, "_tune_controller")
    actor = require(controller, "_trial_to_actor").get(pending_trial)
    return actor is not None and require(require(controller, "_actor_manager"), "is_actor_started")(actor)


def trial_folder(trainable: Any) -> Path:
    """Return the folder of a Tune trial's results if that is on a local disk, or else its working folder.

    A wrapped trial without a `Monitor` keeps its files there, and cannot write them to a bucket.
    """
    storage = require(trainable, "_storage")
    is_local = require(storage, "storage_filesystem").type_name == "local"
    return Path(require(storage, "trial_fs_path") if is_local else trainable.logdir)


def no_checkpoint() -> Any:
    """Return what `Trainable.save` gives when there is nothing to save."""
    return require("ray.train._internal.session", "_TrainingResult")(checkpoint=None, metrics={})


@dataclass(frozen=True)
class OwnedActor:
    name: str
    resources: dict[str, float]
    is_pending: bool
    pid: int | None
    """It is known only for an actor that runs on this node."""


def actors_owned_by(actor_id: str) -> list[OwnedActor]:
    """Return the actors that this one has started, so that their work and their waits count as its trial's.

    They come from the head's table, as `ray.util.state` needs the dashboard.
    """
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
