"""What a search is started with, and how that changes when it resumes an earlier one."""

from collections.abc import Sequence
from typing import Any

from tunekit.basics.errors import InputError, Problem
from tunekit.basics.units import count
from tunekit.basics.values import label, value_at
from tunekit.experiment.changes import unsound_changes
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.settings import SchedulerSettings
from tunekit.model.search_record import SearchRecord
from tunekit.planning import build, provenance, stored_code
from tunekit.planning.stored_code import CodeChoice
from tunekit.scheduling import steering
from tunekit.store.folder import SearchFolder
from tunekit.workspace.sources import Sources


class Preparation:
    """Make this at once, before a later cell of a notebook can change the code or its data."""

    described: dict[str, Any]
    """The experiment as the journal will record it."""

    def __init__(
        self, experiment: Experiment, tune_callbacks: Sequence[Any], sources: Sources | None, only_confirms: bool
    ) -> None:
        """`sources` run in place of the project's files."""
        self._tune_callbacks, self._given_sources, self._only_confirms = list(tune_callbacks), sources, only_confirms
        self._prepare(experiment)

    def is_worth_starting_anew(self, record: SearchRecord, code: CodeChoice | None) -> bool:
        """Tell whether to start anew, as an edited function's earlier search has no score to lose.

        Fixing a notebook's cell that never gave a score should take no more than running it again.
        """
        has_a_score = any(trial.score is not None for trial in record.trials.values())
        if has_a_score or not callable(self.experiment.trainable):
            return False
        is_edited = code is None and provenance.code_edits(record, self.described, self.experiment)
        return bool(is_edited or self._unsound_changes(record))

    def resume(self, record: SearchRecord, code: CodeChoice | None) -> list[str]:
        """Refuse the edits that would mix results which cannot be compared. Return a warning for each other edit."""
        if problems := self._unsound_changes(record):
            raise InputError(*problems)
        if self.plan.code.project:
            provenance.refuse_to_hide_what_was_read(
                record, self.plan.code.project, SearchFolder(self.experiment.folder)
            )
        code_edits = provenance.code_edits(record, self.described, self.experiment)
        stored = stored_code.resolve_edits(record, self.experiment, self.described, code)
        warnings: list[str] = []
        if self._only_confirms:
            self.described = dict(record.experiment)
        else:
            warnings += provenance.range_edits(record, self.described)
            warnings += self._keep_what_was_set(record)
            self._keep_the_scheduler(record)
        if code_edits and stored is None:
            earlier = count(len(record.trials), "trial")
            return [f"the training code has changed ({code_edits}), and {earlier} began before that", *warnings]
        if record.code and record.trials:
            self._keep_the_version_of_the_code(record, stored)
        return warnings

    def _prepare(self, experiment: Experiment) -> None:
        """Work out all that the driver is given. A resume calls this again if it has to change the experiment."""
        self.experiment = experiment
        with build.placing_problems(experiment):
            self.sources = self._given_sources or build.sources_of(experiment)
            self.plan, self.ray_address = build.make_plan(experiment, self.sources), build.ray_address(experiment)
            self.corner_configs = build.pickled(experiment.search_space.corners(), "space")
            # The driver must not load the training code, which only the plan carries.
            settings = experiment.model_copy(update={"trainable": None})
            self.for_the_driver = build.pickled((settings, self._tune_callbacks), "callbacks")
            self.described = build.describe(experiment, self.sources)

    def _unsound_changes(self, record: SearchRecord) -> list[Problem]:
        return [] if self._only_confirms else list(unsound_changes(record.experiment, self.described))

    def _keep_the_version_of_the_code(self, record: SearchRecord, stored: Sources | None) -> None:
        """Record this start under the earlier version of the code, so that its trials count as having run that.

        Either the stored code runs, or the files differ from it only in what no trial uses.
        """
        self.sources = stored or self.sources
        version = {key: record.experiment["source"][key] for key in ("code", "files", "snapshot")}
        self.described["source"] = self.described["source"] | version

    def _keep_the_scheduler(self, record: SearchRecord) -> None:
        """Let a search from a release with other defaults keep its scheduler, unless it now names another.

        Otherwise an upgrade of tunekit would change how a search prunes halfway through.
        """
        kept = record.experiment.get("kept_scheduler")
        given = self.experiment.scheduler.model_dump(exclude_unset=True)
        if kept and given.get("type", kept["type"]) == kept["type"]:
            self._prepare(self.experiment.model_copy(update={"scheduler": SchedulerSettings(**kept | given)}))
            self.described["kept_scheduler"] = kept

    def _keep_what_was_set(self, record: SearchRecord) -> list[str]:
        """Keep what `tunekit set` has changed over a resume, unless the experiment has been edited there since.

        Return a warning for each such key, as the search then runs with a value that the user may not expect.
        """
        kept, warnings = {}, []
        for key, (written_before, value) in record.overrides.items():
            written = value_at(self.described, key)
            if written == value:
                continue
            if written == written_before:
                kept[key] = value
                problem = f"`{key}` stays {label(value)}, as `tunekit set` made it, and not {label(written)}"
                warnings.append(f"{problem}; to undo that, use `tunekit set`, or give it another value")
            else:
                warnings.append(f"`{key}` was set to {label(value)} while the search ran, and is now {label(written)}")
        if kept:
            self._prepare(steering.changed(self.experiment, kept))
        return warnings
