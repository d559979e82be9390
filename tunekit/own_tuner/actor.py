"""The supervisor as an actor of a user's own Tuner, where Tune's results and checkpoints are the record."""

import math
import os
import pickle
import secrets
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
from ray import tune

from tunekit.analysis import wording
from tunekit.attempts.launcher import Hosts
from tunekit.basics.errors import TunekitError
from tunekit.basics.values import derive_seed
from tunekit.control.client import DriverUplink
from tunekit.integrations.ray.tune_session import bundles_of
from tunekit.model.events import CheckpointSaved, Event, Incident, Position, Reported, Warned
from tunekit.model.trial_record import TrialRecord
from tunekit.own_tuner.stepper import Judge, Stepper
from tunekit.protocol.driver import Ticket
from tunekit.protocol.plan import Assignment, Plan
from tunekit.protocol.uplink import Interrupt, Uplink
from tunekit.ray_backend import ray_private
from tunekit.ray_backend.nested import hosts_for
from tunekit.ray_backend.user_callbacks import tune_result
from tunekit.store.checkpoints import position_of, remove_checkpoint, write_checkpoint
from tunekit.store.folder import SearchFolder
from tunekit.supervision.supervisor import Supervisor


class TrialFailed(TunekitError):
    """A wrapped trial's error in Tune's results."""


class WrappedActor(tune.Trainable):
    plan: ClassVar[Plan]
    seed: ClassVar[int]
    is_class: ClassVar[bool]
    request: ClassVar[bytes | None]
    """The training code's own resource request, pickled so that only the driver ever loads it."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        """Tell Tune what to reserve: what the wrapped code itself asks for, or else a CPU for each rank."""
        request = pickle.loads(cls.request) if cls.request else None
        bundles = bundles_of(request if request is None or hasattr(request, "bundles") else request(config))
        return tune.PlacementGroupFactory(bundles or [{"CPU": cls.plan.placement.ranks}])

    def setup(self, config: dict[str, Any], **parameters: Any) -> None:
        """Keep the keywords of `tune.with_parameters` for the training code, which runs in another process."""
        self._parameters = cloudpickle.dumps(parameters) if parameters else None
        self._hosts: Hosts | None = None
        self._begin_trial()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Let Tune reuse this actor for another trial or config, which spares starting an actor and its fork server."""
        self._end_attempt()
        self._begin_trial()
        return True

    def _begin_trial(self) -> None:
        """Start with a clean slate, as Tune may reuse this actor for another trial."""
        suffix = self.trial_id.rpartition("_")[2]
        number = int(suffix) if "_" in self.trial_id and suffix.isdigit() else derive_seed(self.trial_id)
        self._record = TrialRecord(
            number, self.plan.rules.objective, seed=derive_seed(self.seed, number), unit=self.plan.rules.axis.unit
        )
        self._folder = SearchFolder(ray_private.trial_folder(self) / "tunekit")
        self._ticket: Ticket | None = None
        self._uplink = Uplink()
        self._stepper: Stepper | None = None
        self._suffix = secrets.token_hex(3)
        self._earlier_copies: list[Path] = []
        self._spools = False
        self._borrowed: tuple[Position, Path] | None = None
        """The checkpoint that Tune has restored, which may be another trial's."""
        self._handover: tuple[Position, Path] | None = None
        """The checkpoint that Tune gets if it asks for one."""
        self._given: Position = 0
        """The position of the last result that Tune has been given."""
        self._handed_over: Position = 0

    def attach(self, folder: SearchFolder, record: TrialRecord, ticket: Ticket, spools: bool) -> None:
        """Record this trial in a search folder. A `Monitor` calls this before the first step."""
        self._spools = spools
        self._folder, self._record, self._ticket, self._given = folder, record, ticket, record.position

    def finish(self) -> None:
        """Tune has stopped the trial for good, so its loop ends as a pruned trial's does."""
        self._end_attempt(is_pruned=True)

    def step(self) -> dict[str, Any]:
        """Let the trial run to its next result, and return that to Tune."""
        while report := self._connect().step():
            # The last report waits for the summary, and Tune aborts on a result that lacks its metric.
            if report.position < self.plan.rules.axis.end and self._is_a_result(report.position):
                return self._result(report)
        self._raise_if_failed()
        return self._final_result()

    def _raise_if_failed(self) -> None:
        """Raise the incident that has ended the trial, since an error from `step` is how Tune learns of a failure."""
        record = self._record
        if record.status == "failed" or (record.incidents and record.incidents[-1].action == "stop_search"):
            incident = record.incidents[-1]
            lines = [f"{incident.cause}: {wording.headline(incident)}", wording.location_line(incident), incident.fix]
            raise TrialFailed("\n".join(filter(None, [*lines, f"log: {self._folder.log(record.id)}", incident.stack])))

    def _final_result(self) -> dict[str, Any]:
        """Return the result that ends the trial. A report that Tune already has is repeated only to add a summary."""
        record = self._record
        last = next(filter(self._is_a_result, reversed(record.history)), 0)
        if last > self._given or (last and record.summary):
            return record.summary | self._result(record.history[last]) | {"done": True}
        return {ray_private.NO_NEW_RESULT: True}

    def save(self, checkpoint_dir: str | None = None) -> Any:
        """Hand the latest checkpoint to Tune, which copies it into its own storage.

        At the trial's end Tune may ask once more, and is not given the same checkpoint twice.
        """
        is_repeat_at_end = self._record.is_final and self._handover and self._handover[0] == self._handed_over
        if self._handover is None or is_repeat_at_end:
            return ray_private.no_checkpoint()
        self._handed_over = self._handover[0]
        return super().save(str(self._handover[1]))

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """`save` passes a folder that is already filled."""

    def restore(self, checkpoint_path: Any) -> None:
        """Copy the checkpoint that Tune restores, as Tune may delete its own before the training code has read it."""
        self._connect()
        checkpoint = getattr(checkpoint_path, "checkpoint", checkpoint_path)
        checkpoint = tune.Checkpoint.from_directory(checkpoint) if isinstance(checkpoint, str) else checkpoint
        with checkpoint.as_directory() as source:
            position = position_of(Path(source)) or getattr(checkpoint_path, "metrics", {}).get("training_iteration", 0)
            folder, _ = write_checkpoint(
                self._copies, position, lambda draft: shutil.copytree(source, draft, dirs_exist_ok=True)
            )
        self._borrowed = self._handover = (position, folder)

    def cleanup(self) -> None:
        """Stop the supervisor and whatever starts its attempts. Tune calls this when it is done with the actor."""
        self._end_attempt()
        if self._hosts:
            self._hosts.close()

    @property
    def _copies(self) -> Path:
        """This actor's own folder for checkpoints. After a pause, the next can begin before this one has ended."""
        return self._folder.trial(self._record.id) / f"copies-{self._suffix}"

    def _connect(self) -> Stepper:
        """Connect to the Monitor and start the supervisor, once.

        This waits for the first step or restore, because Tune does not call `attach`, and nobody would see an error
        there.
        """
        if self._ticket and not isinstance(self._uplink, DriverUplink):
            self._uplink = DriverUplink(self._ticket)
        self._stepper = self._stepper or Stepper(self._supervise, lambda: self._uplink.heartbeat())
        return self._stepper

    def _supervise(self, judge: Judge) -> None:
        """Run the trial with the resources that Tune has reserved. This runs on the stepper's thread."""
        self._earlier_copies = list(self._copies.parent.glob("copies-*"))  # An actor that was killed leaves its own.
        reserved, code = self.trial_resources.bundles[0], self.plan.code
        # On another node, Ray has put the user's `working_dir` on the path.
        if code.project and not code.directory.is_dir():
            shipped = code.project.directory, str(Path.cwd())
            code = code.on_a_node(replace(code.project, root=code.project.directory, shipped=shipped, survey=None))
        plan = replace(self.plan, code=code)
        plan = plan.with_rules(spools=self._spools, judges_checkpoints=True).with_placement(
            folder=self._folder,
            storage=None if self._ticket else self._copies,
            threads=max(1, math.floor(reserved.get("CPU", 1) / self.plan.placement.ranks)),
            gpu=bool(reserved.get("GPU")),
            gpu_rule=None,
            memory=int(reserved.get("memory", 0)) or None,
            nested=self.plan.placement.nested or len(self.trial_resources.bundles) > 1,
        )
        self._hosts = self._hosts or hosts_for(plan)
        config = cloudpickle.dumps(self.config)
        tune_trial = (self.trial_id, self.trial_name)
        assignment = Assignment(self._record, config, self._borrowed, self._parameters, tune_trial)
        self._supervisor = Supervisor(plan, assignment, self._hosts, self._uplink, self._on_event, judge)
        self._supervisor.run()

    def _end_attempt(self, is_pruned: bool = False) -> None:
        """Stop the supervisor, as Tune takes the trial away. A paused trial is interrupted, and any other pruned."""
        stepper, self._stepper = self._stepper, None
        # Without a Monitor a pause cannot be told from a stop.
        is_pause = bool(stepper and stepper.has_begun and self._ticket and not is_pruned)
        if is_pause:
            self._uplink.interrupt = Interrupt(self.plan.rules.watchdog.shutdown)
        with closing(self._uplink):
            if stepper:
                stepper.close(may_go_on=is_pause)
        for folder in [*self._earlier_copies, self._copies]:
            shutil.rmtree(folder, ignore_errors=True)

    def _is_a_result(self, position: Position) -> bool:
        """Tell whether Tune should get the report at this position, as it aborts on a result that lacks its metric.

        Without an objective, that is every report but a baseline.
        """
        if self.plan.rules.objective.metric is None:
            return position > 0
        return self._record.score_at(position) is not None

    def _result(self, report: Reported) -> dict[str, Any]:
        """Return a report as a result for Tune, which also says whether a new checkpoint is ready to be fetched."""
        self._given = report.position
        is_new = self._handover is not None and self._handover[0] == report.position != self._handed_over
        # A Trainable class is saved when the user's CheckpointConfig says so, and a function when it reports one.
        return (
            self._supervisor.loop.running.progress.others
            | tune_result(report)
            | {"should_checkpoint": is_new and not self.is_class}
        )

    def _on_event(self, event: Event) -> None:
        """Keep each new checkpoint ready for Tune, and print incidents and warnings into the trial's output."""
        if isinstance(event, CheckpointSaved):
            # It is linked, so that it outlasts the original for as long as Tune may ask for it.
            handover = self._copies / "handover"
            shutil.rmtree(handover, ignore_errors=True)
            shutil.copytree(self._folder.path / event.path, handover, copy_function=_link_or_copy)
            self._handover = (event.position, handover)
            if not self._ticket:  # Without a Monitor, nobody else deletes old checkpoints.
                for saved in self._record.checkpoints[-4:-2]:
                    remove_checkpoint(self._folder.path / saved.path)
        elif isinstance(event, Incident):
            print(wording.headline(event), wording.location_line(event), event.outcome, sep="\n  ", file=sys.stderr)
        elif isinstance(event, Warned):
            print(wording.warning_text(event), file=sys.stderr)


def _link_or_copy(source: str, target: str) -> None:
    """Link a checkpoint's file, which takes no time or room, or copy it where the filesystem allows no link."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
