"""What a node of a cluster finds out about itself before it runs a trial."""

import hashlib
import os
import pickle
import socket
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tunekit.basics.errors import InputError, Problem, TunekitError, refusal
from tunekit.planning.shipping import SNAPSHOT, Shipment
from tunekit.protocol.plan import Plan
from tunekit.ray_backend.worker_folder import WorkerFolder
from tunekit.store.folder import SearchFolder
from tunekit.store.remote import Place
from tunekit.supervision.folder.working_folder import with_a_survey
from tunekit.supervision.probe import probe
from tunekit.system.background import call_within
from tunekit.system.clock import wait_until
from tunekit.system.files import replace_file
from tunekit.system.version import VERSION
from tunekit.workspace.project import Project

_SECONDS_FOR_A_NETWORK_FOLDER = 3.0
_SECONDS_FOR_AN_ANSWER = 30.0


@cache
def build() -> str:
    """Return the version and a digest of the source, by which nodes check that they have the driver's tunekit.

    The version would not do, as two installs of one version may send each other different messages.
    """
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return f"{VERSION} ({digest.hexdigest()[:8]})"


@dataclass(frozen=True)
class NodeCheck:
    plan: Plan
    configs: bytes
    shipment: Shipment
    holder: str
    """Who holds the search folder. That tells it from another folder with the same path."""
    mark: Place | None
    """A file that the driver has put in `storage`."""
    snapshot: Path | None = None
    """The copy of the snapshot for workers, which are sent nothing."""
    driver: tuple[str, int] = ("", 0)


@dataclass(frozen=True)
class NodeSetup:
    """How trials run on a node."""

    is_home: bool = True
    """It is the driver's own."""
    project: Project | None = None
    """The project as this node reads it."""
    sees_folder: bool = True
    holds: int = sys.maxsize
    """How many trials fit on it."""
    node: str = ""

    def adapt(self, plan: Plan, local_copy: Path) -> Plan:
        """Return the plan for this node. `local_copy` takes the place of a search folder that it cannot see."""
        plan = plan.with_placement(room=min(plan.placement.room, self.holds), node=self.node)
        if self.is_home:
            return plan
        code = plan.code.on_a_node(self.project)
        folder = plan.placement.folder if self.sees_folder else SearchFolder(local_copy)
        plan = replace(plan, code=code).with_placement(folder=folder, fork_server=None)
        return plan.with_placement(lends_files=self.sees_folder)


def answer(pickled: bytes, node: str, is_home: bool, holds: int) -> NodeSetup | Problem:
    """Return how trials run on this node, or why they cannot. This Ray task runs in Ray's copy of the project."""
    check: NodeCheck = pickle.loads(pickled)
    try:
        return replace(NodeSetup() if is_home else _examine(check, node), holds=holds, node=node)
    except InputError as error:
        problem = error.problems[0]
    except (TunekitError, OSError) as error:
        problem = Problem((), f"its check failed: {error}", "mend that node, or remove it")
    # `tunekit worker` finds the problem in this file, shows it and leaves.
    if worker := WorkerFolder.of_this_node():
        replace_file(worker.problem, str(problem).encode())
    return problem


def _examine(check: NodeCheck, node: str) -> NodeSetup:
    """Try whatever a trial will need here, down to importing the training code."""
    plan, folder = check.plan, check.plan.placement.folder
    _try_the_driver(check.driver)
    # A worker must see the folder, so a network disk that fails for a moment is asked again.
    patience = _SECONDS_FOR_A_NETWORK_FOLDER if plan.placement.takes_workers else 0.0
    sees_folder = wait_until(lambda: folder.holder() == check.holder and os.access(folder.path, os.W_OK), patience)
    sees_project = sees_folder and plan.code.directory.is_dir()
    if plan.placement.takes_workers and not sees_project:
        unseen = plan.code.directory if sees_folder else folder.path
        raise refusal(f"the worker does not see {unseen}", "mount the project and the search folder at the same paths")
    if check.mark:
        _try_storage(check.mark)
    elif plan.rules.checkpoints and not sees_folder:
        problem = f"it cannot write to {folder.path}, so a trial there could not keep checkpoints"
        fix = "set `storage` to a folder or URI that all nodes share, or put `output` on a shared disk"
        raise refusal(problem, fix, ("storage",))
    setup = NodeSetup(False, _project_on_this_node(check, sees_project), sees_folder, node=node)
    here = with_a_survey(setup.adapt(plan, Path(tempfile.gettempdir())).with_placement(preload=[]))
    if not plan.code.command:
        probe(here, check.configs, lambda: True)
    return replace(setup, project=here.code.project)


def _try_the_driver(address: tuple[str, int]) -> None:
    """Refuse a node that cannot connect to the driver, as its supervisors could not send their trials' reports."""
    try:
        socket.create_connection(address, timeout=_SECONDS_FOR_AN_ANSWER).close()
    except OSError as error:
        fix = "let the nodes reach every TCP port of the driver's node"
        raise refusal(f"the driver at {address[0]} cannot be reached: {error}", fix) from None


def _project_on_this_node(check: NodeCheck, sees_project: bool) -> Project:
    """Return the project with the paths under which trials on this node find it, or refuse if they cannot.

    A node that sees the project reads it there, with the data that is not sent. Any other reads Ray's copy.
    """
    shipment, code, snapshot = check.shipment, check.plan.code, check.snapshot
    assert code.project
    if shipment.obstacle and not sees_project:
        fix = "list what trials do not need in a .rayignore file, and keep data on shared storage"
        raise refusal(f"{code.directory} cannot be sent there: {shipment.obstacle}", fix, ("trainable",))
    if shipment.archive:
        shipment.finish_unpacking(Path.cwd())
        if code.project.snapshot:
            snapshot = Path.cwd() / SNAPSHOT
    shipped = None if sees_project else (shipment.folder, str(Path.cwd()))
    return replace(code.project, snapshot=snapshot, shipped=shipped)


def _try_storage(mark: Place) -> None:
    """Read the driver's file in `storage` and write it back, to prove that this node shares the checkpoints.

    A network folder may show a new file only after a moment, so that is waited for.
    """

    def is_there() -> bool:
        return not isinstance(mark, Path) or mark.exists()

    try:
        wait_until(is_there, _SECONDS_FOR_A_NETWORK_FOLDER)
        call_within(_SECONDS_FOR_AN_ANSWER, lambda: mark.write_bytes(mark.read_bytes()))
    except (OSError, ValueError) as error:
        reason = "it does not see what the driver wrote there" if isinstance(error, FileNotFoundError) else error
        fix = "use a folder that every node mounts at that path, or give every node the store's credentials"
        raise refusal(f"it cannot use the storage: {reason}", fix, ("storage",)) from None
