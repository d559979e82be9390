"""The Tune actor: a supervisor that is reused from trial to trial, and never imports the user's code."""

from collections.abc import Generator
from typing import Any

import ray
from ray import tune

from tunekit.engine.channel import DriverUplink, Ticket
from tunekit.engine.nested import hosts_for
from tunekit.spec.events import Reported
from tunekit.supervision.launcher import Hosts
from tunekit.supervision.plan import Assignment, Plan
from tunekit.supervision.supervisor import Supervisor

# Tune would act on these, or choke on them, if a user's metric had the name.
_RESERVED = ("done", "should_checkpoint", "timestamp", "time_this_iter_s", "config")


def tune_result(report: Reported) -> dict[str, Any]:
    metrics = {name: value for name, value in report.metrics.items() if name not in _RESERVED}
    return {**metrics, "training_iteration": report.epoch}


class SupervisorActor(tune.Trainable):
    """Ray runs an actor's calls in order, so the driver's `assign` and `prune` come before the next `step`."""

    def setup(self, config: dict[str, Any]) -> None:
        self._plan: Plan | None = None
        self._launcher: Hosts | None = None
        self._work: tuple[Assignment, Ticket] | None = None
        self._epochs: Generator[Reported, None, None] | None = None

    def assign(self, plan: list[Any], assignment: Assignment, ticket: Ticket) -> None:
        """`plan` holds a reference, so that pickled training code reaches each actor only once."""
        self._plan = self._plan or ray.get(plan[0], timeout=600)
        self._work = (assignment, ticket)

    def prune(self) -> None:
        self._supervisor.prune()

    def step(self) -> dict[str, Any]:
        if self._work:
            self._epochs, self._work = self._supervise(*self._work), None
        report = next(self._epochs, None) if self._epochs else None
        return tune_result(report) if report else {"done": True}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        if self._epochs:
            self._epochs.close()
        self._epochs = self._work = None
        return True

    def cleanup(self) -> None:
        self.reset_config({})
        if self._launcher:
            self._launcher.close()

    def _supervise(self, assignment: Assignment, ticket: Ticket) -> Generator[Reported, None, None]:
        plan = self._plan
        assert plan
        self._launcher = self._launcher or hosts_for(plan)
        uplink = DriverUplink(ticket)
        try:
            self._supervisor = Supervisor(plan, assignment, self._launcher, uplink)
            yield from self._supervisor.run()
        finally:
            uplink.close()
