"""Every private name of Ray's that the driver uses. tests/ray_backend/test_ray_contract.py checks them."""

import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from typing import Any

import ray

from tunekit.spec.errors import TunekitError
from tunekit.training.integrations.ray_names import replace, require

WORKER_SCRIPT, RUNTIME_ENV_FLAG = "default_worker.py", "--serialized-runtime-env-context"
"""In the command with which the raylet starts a worker."""
NO_NEW_RESULT = "__duplicate__"
"""A result with this key ends a Tune trial, and repeats its last result."""
_WORKER_COMMAND = "--python_worker_command="
# The raylet insists on an agent that lives as long as it does, and waits to be told each port that is 0.
_OUTLAST_THE_PARENT = "import os, time\nparent = os.getppid()\nwhile os.getppid() == parent: time.sleep(1)"
_NO_AGENT = [
    f"--dashboard_agent_command={shlex.join([sys.executable, '-IS', '-c', _OUTLAST_THE_PARENT])}",
    *(f"--{port}=-1" for port in ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")),
]


def without_api_server() -> AbstractContextManager[None]:
    """Ray starts this process even with the dashboard off, and it asks cloud metadata addresses about the host."""
    return _patched("ray._private.node", "Node", "start_api_server", wrap=_do_nothing)


@contextmanager
def without_idle_processes(workers: int, through: Sequence[str] = ()) -> Iterator[None]:
    """Each would import Ray once more: the autoscaler, log forwarding, the metrics agent and a worker per CPU.

    `through` goes before the command that starts a worker.
    """

    def without_agent(start: Callable[..., Any]) -> Callable[..., Any]:
        def patched(command: list[str], *arguments: Any, **keywords: Any) -> Any:
            if any(word.startswith("--dashboard_agent_command=") for word in command):
                command = [
                    each.replace(_WORKER_COMMAND, f"{_WORKER_COMMAND}{shlex.join(through)} ") for each in command
                ]
                command = [*command, *_NO_AGENT, f"--num_prestart_python_workers={workers}"]
            return start(command, *arguments, **keywords)

        return patched

    with (
        _for_speed("ray._private.node", "Node", "start_monitor", wrap=_do_nothing),
        _for_speed("ray._private.node", "Node", "start_log_monitor", wrap=_do_nothing),
        _for_speed("ray._private.services", "start_ray_process", wrap=without_agent),
        # It imports the dashboard's web server, to learn what the agent may use.
        _for_speed("ray._private.utils", "get_dashboard_dependency_error", wrap=_do_nothing),
    ):
        yield


@contextmanager
def without_tunes_overhead() -> Iterator[None]:
    """Tune gives its actors a `runtime_env`, which keeps them from using the workers that Ray has prestarted.

    It also imports MLflow and other trackers to classify its callbacks, even with usage statistics off. Ray
    disassembles each actor's class, for an identifier that nothing reads.
    """
    remote = cache(ray.remote)
    classes = ("ray.tune.execution.class_cache", "_ActorClassCache", "get")
    identifier = ("ray._private.function_manager", "FunctionActorManager", "compute_collision_identifier")
    with (
        _for_speed(*classes, wrap=lambda get: lambda self, kind: remote(kind)),
        _for_speed("ray.air._internal.usage", "tag_callbacks", wrap=_do_nothing),
        _for_speed(*identifier, wrap=_do_nothing),
    ):
        yield


def error_of(tune_trial: Any) -> Any:
    return require(tune_trial, "get_pickled_error")()


def tuner_name(tune_trial: Any) -> Any:
    return require(tune_trial.storage, "experiment_dir_name")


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


def _do_nothing(original: object) -> object:
    return lambda *arguments, **keywords: None


@contextmanager
def _patched(module: str, *names: str, wrap: Callable[[Any], object]) -> Iterator[None]:
    """Replace the attribute that `names` lead to by `wrap(original)`. Raises if this Ray lacks it."""
    owner: object = reduce(require, names[:-1], module)
    original = require(owner, names[-1])
    replace(owner, names[-1], wrap(original))
    try:
        yield
    finally:
        replace(owner, names[-1], original)


@contextmanager
def _for_speed(module: str, *names: str, wrap: Callable[[Any], object]) -> Iterator[None]:
    """A patch that only saves time, so a Ray that lacks the name runs without it."""
    with ExitStack() as patch:
        with suppress(TunekitError):
            patch.enter_context(_patched(module, *names, wrap=wrap))
        yield
