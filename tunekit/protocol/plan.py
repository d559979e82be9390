"""What a supervisor is given: a `Plan` that is the same for all trials of a search, and its trial's `Assignment`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from tunekit.experiment.experiment import Experiment
from tunekit.experiment.settings import Checkpoints, Watchdog
from tunekit.model.axis import Axis
from tunekit.model.events import Position
from tunekit.model.limits import TrialLimits
from tunekit.model.objective import Objective
from tunekit.model.place import Place
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.attempt import Code
from tunekit.store import remote
from tunekit.store.folder import SearchFolder
from tunekit.system import gpus, machine


@dataclass(frozen=True)
class Rules:
    """How a trial is scored, saved, watched and ended, wherever it runs."""

    objective: Objective
    axis: Axis
    watchdog: Watchdog = field(default_factory=Watchdog)
    checkpoints: Checkpoints | None = field(default_factory=Checkpoints)
    patience: int | None = None
    target: float | None = None
    concurrency: int | None = None
    interval: int | None = None
    """The epochs or steps between two selections of its population. Each selection needs a checkpoint."""
    judges_checkpoints: bool = False
    """Whether a verdict needs the checkpoint of its report, as Tune does in a user's own Tuner."""
    warns_of_text: bool = True
    """Whether reported values that are not numbers are lost, and probably a mistake."""
    spools: bool = False
    """Whether the code's own MLflow calls are caught, for the trial's run."""
    tracking_uri: str | None = None

    @property
    def limits(self) -> TrialLimits:
        return TrialLimits(self.patience, self.target, self.watchdog.retries)

    def as_set_in(self, experiment: Experiment) -> "Rules":
        """Return these rules with the experiment's values of all that `tunekit set` can change."""
        return replace(self, watchdog=experiment.watchdog, target=experiment.target, concurrency=experiment.concurrency)


@dataclass(frozen=True)
class Placement:
    """Where a trial's files go, what it has reserved, and how its processes start."""

    folder: SearchFolder
    storage: remote.Place | None = None
    """If it is set, checkpoints go here and not into `folder`."""
    lends_files: bool = False
    """Whether this machine may be given up for lost, and later write to `folder` again."""
    echo: bool = False
    """Whether the log goes to this process's own output too."""
    threads: int = 1
    has_default_cpu: bool = False
    gpu: float = 0.0
    """The GPUs of each rank."""
    gpu_rule: Literal["auto", "pack", "hide"] | None = None
    node: str = ""
    shared_gpus: tuple[str, ...] = ()
    """If it has only a share of a GPU, the devices of that node from which the driver picks one."""
    place: Place = field(default_factory=Place)
    """The node, and the GPUs that Ray has reserved there."""
    memory: int | None = None
    room: int = 1
    """How many trials fit on this machine."""
    ranks: int = 1
    spawn: bool = False
    nested: bool = False
    """Whether attempts are Ray actors."""
    import_once: bool = False
    preload: Sequence[str] = ()
    fork_server: Path | None = None
    takes_workers: bool = False
    runs_trials_locally: bool = True
    """Whether trials may run on the search's own machine."""

    @property
    def places(self) -> list[Place]:
        """The places at which an attempt could run. There are several only if the driver picks its GPU."""
        return [self.place._replace(gpus=(device,)) for device in self.shared_gpus] or [self.place]


@dataclass(frozen=True)
class Plan:
    """What is the same for every trial of a search."""

    code: Code
    rules: Rules
    placement: Placement

    @property
    def neighbours(self) -> int:
        """How many trials may share this machine, this one included."""
        return min(self.placement.room, self.rules.concurrency or self.placement.room)

    def for_trial(self, trial: TrialRecord, rules: Rules | None) -> "Plan":
        """Return the plan with the trial's own length, and with the driver's latest rules if it has sent any.

        A fork may train longer than the search's other trials, and `tunekit set` changes rules while the search runs.
        """
        axis = replace(self.rules.axis, end=trial.length or self.rules.axis.end)
        return replace(self, rules=replace(rules or self.rules, axis=axis))

    def on_a_node(self, offer: Mapping[str, float], has_gpu: bool) -> "Plan":
        """Return the plan for a node with these resources. Where its GPUs limit the trials, those share its cores."""
        placement = self.placement
        if not (has_gpu and placement.gpu):
            return self.with_placement(gpu=0)
        trials = max(machine.fits({"GPU": placement.gpu * placement.ranks}, offer), 1)
        cores = int(offer.get("CPU", 0) / trials / placement.ranks) if placement.has_default_cpu else 0
        return self.with_placement(threads=max(placement.threads, cores), room=min(placement.room, trials))

    def with_its_gpus(self, node: str, offer: Mapping[str, float], reserved: tuple[str, ...]) -> "Plan":
        """Return the plan for a trial that has reserved these GPUs, on a node with these resources.

        A trial with only a fraction of a GPU also gets the devices among which the driver picks one for each attempt.
        """
        plan, placement = self.on_a_node(offer, has_gpu=True), self.placement
        plan = plan.with_placement(place=placement.place._replace(node=node, gpus=reserved))
        if not 0 < placement.gpu * placement.ranks < 1:
            return plan
        # Ray would fill one GPU before it uses the next. Only on a Ray of the search's own may it be overruled.
        of_the_node = os.environ.get(gpus.OF_THE_NODE) if placement.gpu_rule == "pack" else None
        return plan.with_placement(node=node, shared_gpus=tuple(of_the_node.split(",")) if of_the_node else reserved)

    def with_rules(self, **changes: Any) -> "Plan":
        return replace(self, rules=replace(self.rules, **changes))

    def with_placement(self, **changes: Any) -> "Plan":
        return replace(self, placement=replace(self.placement, **changes))


@dataclass(frozen=True)
class Assignment:
    record: TrialRecord
    """The trial so far. The supervisor keeps its copy current with the events that it sends."""
    config: bytes
    borrowed: tuple[Position, Path] | None = None
    """A position and its checkpoint from Tune, which may be another trial's."""
    parameters: bytes | None = None
    tune_trial: tuple[str, str] | None = None
    has_gpu: bool = False
