"""Run one trial on this machine, with no driver, in a folder that is thrown away."""

import math
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from tunekit.attempts.foreground import Foreground
from tunekit.attempts.launcher import Hosts, Launcher
from tunekit.model.events import Decision, Event, Reported
from tunekit.protocol.plan import Assignment, Plan
from tunekit.protocol.uplink import Uplink
from tunekit.ray_backend.environment import ray_environment
from tunekit.store.folder import SearchFolder
from tunekit.supervision.folder.working_folder import temporary_search_folder
from tunekit.supervision.supervisor import Supervisor
from tunekit.system import gpus, machine
from tunekit.system.processes import python_command


class SingleTrial:
    """With the plan's `echo`, the trial shares this terminal, so that a debugger works in it."""

    def __init__(self, plan: Plan, assignment: Assignment, uplink: Uplink) -> None:
        """Fit the plan to this machine and choose the trial's GPUs, as Ray and the driver would in a search."""
        self._folder = temporary_search_folder(plan)
        spawn = plan.placement.spawn and not (plan.placement.nested or plan.placement.echo)
        plan = plan.with_rules(tracking_uri=None)  # It has no MLflow run.
        cards, needed = gpus.count(), math.ceil(plan.placement.gpu * plan.placement.ranks)
        plan = plan.on_a_node({"CPU": machine.cpus(), "GPU": cards}, has_gpu=cards >= needed)
        if plan.placement.gpu:
            gpus.make_visible(*gpus.device_names()[:needed])
        self.folder = SearchFolder(Path(self._folder.name))
        self._plan = plan.with_placement(folder=self.folder, spawn=spawn)
        self.assignment = assignment
        self._uplink = uplink

    def run(
        self,
        on_event: Callable[[Event], None] = lambda event: None,
        judge: Callable[[Reported], Decision] = lambda report: Decision.GO,
    ) -> None:
        """Supervise the trial to its end. A second call goes on from the first one's checkpoints, as a retry would."""
        with closing(self._hosts()) as hosts:
            self.supervisor = Supervisor(self._plan, self.assignment, hosts, self._uplink, on_event, judge)
            self.supervisor.run()

    def close(self) -> None:
        self._folder.cleanup()

    def _hosts(self) -> Hosts:
        """Return what starts the attempts. One that needs Ray or this terminal cannot come from a fork server."""
        placement = self._plan.placement
        if placement.nested:
            return Foreground(placement, python_command(__name__), ray_environment(None))
        if placement.echo:
            return Foreground(placement, python_command("tunekit.entry.main"), {})
        return Launcher.of(placement)


def main() -> None:
    """Start a private Ray, and then run the attempt in this process. Code that uses Ray itself needs that."""
    from tunekit.entry.main import run_attempt
    from tunekit.protocol.attempt import ATTEMPT_VARIABLE
    from tunekit.ray_backend.ray_start import start_ray

    start_ray(Path(os.environ[ATTEMPT_VARIABLE]).parent)
    run_attempt()
