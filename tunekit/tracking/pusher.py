"""Make MLflow's runs match the journal.

Every write can be repeated without harm: runs are found by their tags, and a metric is sent with the
journal's timestamp, so MLflow merges it with an earlier copy. So the sync may be killed at any moment.
"""

from collections.abc import Callable
from importlib import import_module

from tunekit.analysis.evidence import FEWEST_TRIALS
from tunekit.model.events import Event
from tunekit.model.search_record import SearchRecord
from tunekit.store.folder import SearchFolder
from tunekit.store.live import Tracking
from tunekit.tracking.metrics import SearchMetrics
from tunekit.tracking.names import NameTables
from tunekit.tracking.parent_run import ParentRun
from tunekit.tracking.runs import PARENT, Runs
from tunekit.tracking.sync import SyncProgress
from tunekit.tracking.target import Target
from tunekit.tracking.trial_runs import TrialRuns


class JournalPusher:
    """Give it the journal's events with `add`, and call `push` whenever MLflow should catch up with them."""

    def __init__(
        self, folder: SearchFolder, target: Target, recorded: Tracking, tell: Callable[[SyncProgress], object]
    ) -> None:
        """`recorded` is how far an earlier sync has come, and `tell` is called before each request to MLflow."""
        self.record = SearchRecord()
        self.tracking = target.tracking_from(recorded)
        self._target = target
        self._tell = tell
        self._runs: Runs | None = None
        names = NameTables()
        metrics = SearchMetrics(self.record, names.metrics)
        self._parent_run = ParentRun(folder, self.record, names, metrics)
        self._trial_runs = TrialRuns(folder, self.record, self.tracking, names, metrics)

    def add(self, event: Event) -> None:
        """Apply the journal's next event to the record, and queue what it changes. Nothing is sent before `push`."""
        self.record.apply(event)
        self._trial_runs.add(event)

    def note_driver_death(self) -> None:
        """Mark the search and its open trials as interrupted, which a driver that was killed could not record."""
        self.record.note_driver_death()
        self._trial_runs.mark_open_trials_as_changed()

    def push(self) -> None:
        """Send all that MLflow lacks, and note in `tracking` how far it has come. After an error, call it again."""
        record = self.record
        if not record.experiment:
            return
        try:
            self._runs = self._runs or self._connect()
            self._push_to(self._runs)
        except Exception:
            self._runs = None  # A call that timed out may still have taken effect, so the runs must be listed again.
            raise
        self.tracking.lines = record.lines
        self.tracking.through = record.updated
        self.tracking.error = None

    def prepare_for_the_end(self) -> None:
        """Import what the report needs while the trials run, as the search's end would wait a second for it."""
        if sum(trial.is_final for trial in self.record.own_trials) >= FEWEST_TRIALS:
            import_module("sklearn.ensemble")
            import_module("tunekit.views.pages")

    def _connect(self) -> Runs:
        """Open the store. If the count of lines that were sent cannot be trusted, everything is sent again."""
        runs = Runs(self._target, self.record.uid, self._tell)
        parent = runs.known.get(PARENT)
        has_the_earlier_runs = parent is not None and parent.id == self.tracking.parent_run_id
        if not has_the_earlier_runs or self.record.damage:
            self.tracking.lines = 0
        self.tracking.experiment_id = runs.experiment_id
        return runs

    def _push_to(self, runs: Runs) -> None:
        """Send the numbers first and then the files, so that a broken artifact store holds up no metric."""
        record = self.record
        parent = runs.known.get(PARENT) or runs.create(PARENT, record.name, record.created, tags={})
        self.tracking.parent_run_id = parent.id
        self._trial_runs.push(runs, parent)
        self.tracking.runs = {trial: run.id for trial, run in runs.known.items() if trial is not PARENT}
        if record.state != "running":
            runs.remove_duplicates()
        self._parent_run.push(runs, parent)
        self._trial_runs.push_files(runs)
        self._parent_run.push_files(runs, parent)
