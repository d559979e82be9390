"""One run of a search, as the command or notebook sees it: prepare, start the parts, follow, and clean up."""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from tunekit.analysis.wording import shown_path
from tunekit.basics.errors import InputError, TunekitError
from tunekit.basics.units import count, format_duration
from tunekit.basics.values import label, value_at
from tunekit.driver.messages import Done, Failed, StartSearch
from tunekit.experiment.changes import unsound_changes
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.settings import Confirm, Scheduler
from tunekit.experiment.validation import doubts
from tunekit.model.events import Event, SearchEnded, SearchStarted
from tunekit.model.search_record import SearchRecord
from tunekit.planning import build, provenance, stored_code
from tunekit.planning.remaining_work import has_work
from tunekit.planning.stored_code import CodeChoice
from tunekit.runner.driver_process import DriverProcess
from tunekit.runner.notifier import Notifier
from tunekit.runner.processes import SearchProcesses
from tunekit.scheduling import steering
from tunekit.scheduling.endings import Ending
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import FORMAT, JournalReader, JournalWriter, keep_spare_head
from tunekit.store.view import SearchView
from tunekit.supervision.probe import probe
from tunekit.system import machine
from tunekit.system.background import BackgroundCalls
from tunekit.system.clock import WatchClock
from tunekit.tracking.sync import Sync
from tunekit.tracking.target import Target
from tunekit.views.display import Display
from tunekit.workspace.sources import Sources

_NOTHING_LEFT = "Nothing is left to run. A larger `trials` or `time_budget` extends this search; --fresh starts anew."
_CONFIRMED = "confirmed", "its finalists have run again"
_REFRESH_SECONDS = 0.25
_TRIALS_BEFORE_ADVICE = 8
# After an interrupt, the command is gone within ten seconds, unless trials are saving.
_SECONDS_FOR_THE_DRIVER, _SECONDS_FOR_MLFLOW = 6.0, 8.0


class Search:
    def __init__(
        self,
        experiment: Experiment,
        *,
        fresh: bool = False,
        retry_failed: bool = False,
        code: CodeChoice | None = None,
        callbacks: Sequence[Any] = (),
        keep_warm: bool = False,
        only_confirms: bool = False,
        sources: Sources | None = None,
    ) -> None:
        """With `only_confirms`, it tries no new config, and needs no space. `sources` run in place of the files."""
        stored_code.check_the_choice(code)
        self._only_confirms, self._given_sources = only_confirms, sources
        self._code: CodeChoice | None = "old" if only_confirms else code or ("new" if retry_failed else None)
        self._notifier = experiment.notify and Notifier(experiment.notify, experiment.directory, self._warn)
        self._keep_warm = keep_warm
        self.folder = SearchFolder(experiment.folder)
        self._experiment = experiment
        self._display = Display()
        self._fresh = fresh
        self._retry_failed = retry_failed
        self._tune_callbacks = [callback for callback in callbacks if hasattr(callback, "on_trial_result")]
        self._listeners: list[tuple[Callable[[Event], object], BackgroundCalls]] = [
            (callback, BackgroundCalls(f"the callback {getattr(callback, '__name__', callback)}", self._warn))
            for callback in callbacks
            if callback not in self._tune_callbacks
        ]
        self._journal = JournalReader(self.folder.journal)
        self._record = SearchRecord()
        self._clock = WatchClock()
        self._stop: Ending | None = None
        self._stopped_at: float | None = None
        self._has_started = False
        self._prepare(experiment)  # Now, before a later cell can change the code or its data.

    def _prepare(self, experiment: Experiment) -> None:
        self._experiment, self.space = experiment, experiment.search_space
        with build.placing_problems(experiment):
            self._sources = self._given_sources or build.sources_of(experiment)
            self._plan, self._address = build.make_plan(experiment, self._sources), build.ray_address(experiment)
            self._configs = build.pickled(experiment.search_space.corners(), "space")
            settings = experiment.model_copy(update={"trainable": None})
            self._pickled = build.pickled((settings, self._tune_callbacks), "callbacks")
            self._described = build.describe(experiment, self._sources)

    def confirmation(self, wanted: Confirm) -> "Search":
        """Of this search once it has run, with its code and its configs as they were then."""
        other = Search(
            self._experiment.model_copy(update={"confirm": wanted}), keep_warm=self._keep_warm, only_confirms=True
        )
        other._plan = replace(other._plan, code=self._plan.code)
        other._sources, other._described = self._sources, self._described
        return other

    @property
    def is_searching(self) -> bool:
        return self._has_started and self._record.state == "running"

    def stop(self, reason: str, message: str) -> None:
        """Safe to call from a signal handler or another thread. A second call takes back the time to save."""
        settings = self._record.experiment if self.is_searching else self._described  # `set` may have changed them.
        seconds = settings["watchdog"]["sigterm"] if reason == "SIGTERM" else 0.0
        if self._stop and self._stop.seconds_to_save:
            self._stop, self._stopped_at = self._stop._replace(seconds_to_save=0.0), None
        self._stop = self._stop or Ending("interrupted", reason, message, seconds)

    def run(self, display: Display) -> SearchView | None:
        """`None` if it was stopped before it began."""
        self._display, view = display, None
        try:
            with build.placing_problems(self._experiment), ExitStack() as cleanup:
                self._run(cleanup)
            if self._record.experiment:
                view = SearchView.of(self.folder, self._record)
                if self._notifier and self._has_started:
                    self._notifier.finish(view)
            return view
        finally:
            for _, lane in self._listeners:
                lane.close(1.0 if self._stop else 5.0)
            self._display.finish(view)

    def _run(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(self.folder.held())
        changes = [] if self._fresh else self._take_up_earlier_search()
        experiment, plan, address, described = self._experiment, self._plan, self._address, self._described
        changes += [] if self._only_confirms else doubts(experiment)
        if experiment.warm_start and not self._only_confirms:
            described["warm_start_configs"] = build.warm_start_configs(experiment, self._record)
        target = Target.of(described, self.folder)
        sync = Sync(self.folder, target, self._warn, self._display.say_for_now) if target else None
        if sync:
            cleanup.callback(sync.close)
        if not self._only_confirms and not has_work(experiment, described, self._record, self._retry_failed):
            for change in changes:
                self._warn(change)
            self._display.say(_NOTHING_LEFT)
            if sync and target and not target.holds(SearchView.of(self.folder, self._record)):
                sync.finish(lambda: not self._stop)
            return

        with ExitStack() as workers:
            # The fork server, the driver and the sync import their libraries side by side, if there are cores for that.
            processes = SearchProcesses.acquire(plan, address)
            workers.callback(processes.close)
            if sync and (machine.cpus() > 2 or not plan.placement.preload):
                sync.start()
            copy = processes.driver.snapshot
            plan = build.with_first_seed(build.with_snapshot(plan, experiment, self._sources, copy), self._record)
            plan = plan.with_placement(fork_server=processes.fork_server.address)
            loaded = None if experiment.command else probe(plan, self._configs, self._may_go_on)
            plan, bundles = build.with_resources(experiment, plan, loaded)
            if self._stop:
                self._record = SearchRecord()
                return
            if self._fresh and self.folder.journal.exists():
                self._display.say(f"The earlier search is now in {shown_path(self.folder.move_aside())}.")
                cleanup.enter_context(self.folder.held())
            stored_code.store(self._sources, experiment.directory, self.folder.code(described["source"]["snapshot"]))
            processes.driver.run(
                StartSearch(
                    self._pickled,
                    described,
                    plan,
                    self._configs,
                    bundles,
                    self._retry_failed,
                    changes,
                    self._earlier_ending(),
                )
            )
            self._has_started = True
            if sync:
                sync.follow()
            ending = self._follow(processes.driver, sync)
            if sync and not ending:
                sync.begin_to_finish()  # While Ray is taken down.
            if self._keep_warm and not (ending or address or experiment.ray.workers):
                shutil.rmtree(copy, ignore_errors=True)
                workers.pop_all()
                processes.keep_warm()
        if ending:
            self._record_ending(ending, described)
        if self._stop and self._stop.seconds_to_save and self._overdue(_SECONDS_FOR_THE_DRIVER):
            self._stopped_at = self._clock.now()  # The trials' time to save is not taken from MLflow's.
        if sync:
            if self._record.state == "finished":
                import_module("tunekit.analysis.advice")  # For the summary, while MLflow takes the rest.
            sync.finish(lambda: not self._overdue(_SECONDS_FOR_MLFLOW))
            self._record.cache |= sync.cache

    def _take_up_earlier_search(self) -> list[str]:
        """Refuses edits that would mix results which cannot be compared, and returns the others."""
        self._read_journal()
        if self._record.damage or self._journal.has_damaged_end:
            # A writer keeps a copy of the damaged file, and ends its last line.
            JournalWriter(self.folder.journal).close()
            self._read_journal()
        for damage in self._record.damage:
            self._warn(damage.message)
        if self._record.experiment.get("is_lost"):
            keep_spare_head(self.folder.journal, [self._journal.repair.head[0], SearchStarted(self._described)])
            self._journal, self._record = JournalReader(self.folder.journal), SearchRecord()
            self._read_journal()
        record, described = self._record, self._described
        if not record.experiment:
            return []
        problems = [] if self._only_confirms else list(unsound_changes(record.experiment, described))
        edits = provenance.code_edits(record, described, self._experiment)
        is_unscored = all(trial.score is None for trial in record.trials.values())
        if callable(self._experiment.trainable) and is_unscored and (problems or (edits and not self._code)):
            # Fixing a cell that never gave a score should take no more than running it again.
            self._fresh, self._journal, self._record = True, JournalReader(self.folder.journal), SearchRecord()
            return []
        if problems:
            raise InputError(*problems)
        if self._plan.code.project:
            provenance.refuse_to_hide_what_was_read(record, self._plan.code.project, self.folder)
        stored = stored_code.resolve_edits(record, self._experiment, described, self._code)
        remarks = (
            [] if self._only_confirms else [*provenance.range_edits(record, described), *self._keep_what_was_set()]
        )
        if self._only_confirms:
            self._described = dict(record.experiment)
        else:
            self._keep_the_scheduler()
        if edits and stored is None:
            earlier = count(len(record.trials), "trial")
            return [f"the training code has changed ({edits}), and {earlier} began before that", *remarks]
        if record.code and record.trials:
            self._sources = stored or self._sources
            version = {key: record.experiment["source"][key] for key in ("code", "files", "snapshot")}
            self._described["source"] = self._described["source"] | version
        return remarks

    def _keep_the_scheduler(self) -> None:
        """A search from a release with other defaults goes on with what it ran with, unless it names another."""
        kept, written = self._record.experiment.get("kept_scheduler"), self._experiment.scheduler
        given = written.model_dump(exclude_unset=True)
        if kept and given.get("type", kept["type"]) == kept["type"]:
            self._prepare(self._experiment.model_copy(update={"scheduler": Scheduler(**kept | given)}))
            self._described["kept_scheduler"] = kept

    def _keep_what_was_set(self) -> list[str]:
        """What `tunekit set` has changed holds, unless the experiment has been edited there since."""
        kept, remarks = {}, []
        for key, (written, value) in self._record.overrides.items():
            if (now := value_at(self._described, key)) == written != value:
                kept[key] = value
                fix = "to undo that, use `tunekit set`, or give it another value"
                remarks.append(f"`{key}` stays {label(value)}, as `tunekit set` made it, and not {label(now)}; {fix}")
            elif now != value:
                remarks.append(f"`{key}` was set to {label(value)} while the search ran, and is now {label(now)}")
        if kept:
            self._prepare(steering.changed(self._experiment, kept))
        return remarks

    def _earlier_ending(self) -> Ending | None:
        record = self._record
        if not self._only_confirms:
            return None
        is_finished = record.state == "finished"
        return Ending("finished", *((record.reason, record.message) if is_finished else _CONFIRMED))

    def _follow(self, driver: DriverProcess, sync: Sync | None) -> Ending | None:
        """Until the driver is done. Returns an ending if it could not record one itself."""
        next_refresh, told = 0.0, None
        while True:
            outcome = driver.poll(0.1)
            if outcome or time.monotonic() >= next_refresh:
                next_refresh = time.monotonic() + _REFRESH_SECONDS
                self._show(self._read_journal())
                if sync:
                    sync.tend()
                if self._record.trials_used > max(_TRIALS_BEFORE_ADVICE, 0.8 * (self._experiment.trials or math.inf)):
                    import_module("sklearn.ensemble")  # The summary's advice would wait over a second for it.
            if isinstance(outcome, Done):
                is_recorded = self._record.experiment and self._record.state != "running"
                return None if is_recorded else Ending("aborted", "disk_full", "the disk is full")
            if not self._may_go_on():
                assert self._stop
                if (
                    outcome
                    or not driver.is_searching
                    or self._overdue(_SECONDS_FOR_THE_DRIVER + self._stop.seconds_to_save)
                ):
                    return self._stop
                if told != self._stop:
                    driver.stop(told := self._stop)
                    self._display.say_for_now(_stopping(told))
            elif isinstance(outcome, Failed):
                with suppress(OSError):  # The message matters more than the logs.
                    driver.save_logs(self.folder.driver_log)
                return Ending("aborted", "driver_failed", f"{outcome.message} (see driver.log in the search folder)")

    def _record_ending(self, ending: Ending, described: dict[str, Any]) -> None:
        """The driver is dead by now, so the journal is free."""
        self._show(self._read_journal())
        if not self._record.experiment:
            if ending.state == "aborted":
                raise TunekitError(ending.message)
            return
        events: list[Event] = (
            [] if self._record.state == "running" else [SearchStarted(described, self._record.versions, FORMAT)]
        )
        events.append(SearchEnded(ending.state, ending.reason, ending.message))
        try:
            self.folder.live.unlink(missing_ok=True)
            self.folder.reserve.unlink(missing_ok=True)
            with closing(JournalWriter(self.folder.journal)) as journal:
                for event in events:
                    journal.append(event)
        except OSError as error:
            raise TunekitError(f"{ending.message}, and the journal cannot be written: {error.strerror}") from None
        self._read_journal()

    def _read_journal(self) -> list[Event]:
        events = self._journal.read()
        for event in events:
            self._record.apply(event)
        return events

    def _show(self, events: list[Event]) -> None:
        if self._record.experiment:
            self._display.update(view := SearchView.of(self.folder, self._record), events)
            if self._notifier:
                self._notifier.follow(view, events)
        for callback, lane in self._listeners:
            for event in events:
                lane.submit(partial(callback, event))

    def _may_go_on(self) -> bool:
        if not self._stop and self.folder.stop_request.exists():
            self.stop("stopped", "`tunekit stop` asked for it")
        return not self._overdue(0.0)

    def _overdue(self, seconds: float) -> bool:
        now = self._clock.now()
        if self._stop and self._stopped_at is None:
            self._stopped_at = now
        return self._stopped_at is not None and now - self._stopped_at >= seconds

    def _warn(self, message: str) -> None:
        self._display.say(f"warning: {message}")


def _stopping(ending: Ending) -> str:
    if not ending.seconds_to_save:
        return f"Stopping, as {ending.message}."
    seconds = format_duration(ending.seconds_to_save)
    return f"Stopping, as {ending.message}. Trials get up to {seconds} to save; a second signal ends them at once."
