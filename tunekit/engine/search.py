"""One run of a search, as the command or notebook sees it: prepare, start the parts, follow, and clean up."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tunekit.engine import planning
from tunekit.engine.driver_process import DriverProcess
from tunekit.engine.orders import Done, Failed, Run
from tunekit.review.display import Display
from tunekit.review.snapshot import Snapshot
from tunekit.review.wording import shown_path
from tunekit.spec.changes import unsound_changes
from tunekit.spec.errors import InputError, TunekitError
from tunekit.spec.events import Event, SearchEnded, SearchStarted
from tunekit.spec.experiment import Experiment
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import JournalReader, JournalWriter
from tunekit.store.records import SearchRecord
from tunekit.supervision.launcher import ForkServer
from tunekit.supervision.probe import probe
from tunekit.system.clock import WatchClock
from tunekit.system.detached import Detached
from tunekit.tracking.sync import Sync
from tunekit.tracking.target import Target
from tunekit.watchdog.endings import Ending

_REFRESH_SECONDS = 0.25
# After an interrupt, the command is gone within ten seconds.
_SECONDS_FOR_THE_DRIVER, _SECONDS_FOR_MLFLOW = 6.0, 8.0


class Search:
    def __init__(
        self,
        experiment: Experiment,
        display: Display,
        *,
        fresh: bool = False,
        retry_failed: bool = False,
        callbacks: Sequence[Any] = (),
    ) -> None:
        self.folder = SearchFolder(experiment.folder)
        self._experiment = experiment
        self._display = display
        self._fresh = fresh
        self._retry_failed = retry_failed
        self._tune_callbacks = [callback for callback in callbacks if hasattr(callback, "on_trial_result")]
        self._listeners: list[tuple[Callable[[Event], object], Detached]] = [
            (callback, Detached(f"the callback {getattr(callback, '__name__', callback)}", self._warn))
            for callback in callbacks
            if callback not in self._tune_callbacks
        ]
        self._journal = JournalReader(self.folder.journal)
        self._record = SearchRecord()
        self._clock = WatchClock()
        self._stop: Ending | None = None
        self._stopped_at: float | None = None

    def stop(self, reason: str, message: str) -> None:
        """Safe to call from a signal handler or another thread."""
        self._stop = self._stop or Ending("interrupted", reason, message)

    def run(self) -> Snapshot | None:
        """`None` if it was stopped before it began."""
        snapshot = None
        try:
            with ExitStack() as cleanup:
                self._run(cleanup)
            if self._record.experiment:
                snapshot = Snapshot.of(self.folder, self._record)
            return snapshot
        except InputError as error:
            raise InputError(*(self._experiment.locate(p) if p.key else p for p in error.problems)) from None
        finally:
            for _, lane in self._listeners:
                lane.close(1.0 if self._stop else 5.0)
            self._display.finish(snapshot)

    def _run(self, cleanup: ExitStack) -> None:
        experiment, described = self._experiment, planning.describe(self._experiment)
        plan, address = planning.make_plan(experiment), planning.ray_address(experiment)
        pickled = planning.pickled((experiment.model_copy(update={"trainable": None}), self._tune_callbacks), "space")
        cleanup.enter_context(self.folder.held())
        if not self._fresh:
            self._read_journal()
            if self._record.experiment and (changes := list(unsound_changes(self._record.experiment, described))):
                raise InputError(*changes)
        target = Target.of(described, self.folder)
        sync = Sync(self.folder, target, self._warn) if target else None
        if sync:
            cleanup.callback(sync.close)
        if not planning.has_work(experiment, self._record, self._retry_failed):
            self._display.say("Nothing is left to run. A larger budget extends this search, and --fresh starts anew.")
            if sync and not Snapshot.of(self.folder, self._record).mlflow_is_complete:
                sync.finish(lambda: not self._stop)
            return

        with ExitStack() as workers:
            # These three import their libraries side by side.
            fork_server = ForkServer(plan.preload, plan.threads)
            workers.callback(fork_server.close)
            driver = DriverProcess(address)
            workers.callback(driver.close)
            if sync:
                sync.start()
            plan = replace(plan, fork_server=fork_server.address)
            configs = planning.pickled(experiment.search_space.corners(), "space")
            loaded = None if experiment.command else probe(plan, configs, self._may_go_on)
            plan, bundles = planning.with_resources(experiment, plan, loaded)
            if self._stop:
                self._record = SearchRecord()
                return
            if self._fresh and self.folder.journal.exists():
                self._display.say(f"The earlier search is now in {shown_path(self.folder.move_aside())}.")
                cleanup.enter_context(self.folder.held())
            driver.run(Run(pickled, described, plan, bundles, self._retry_failed))
            if sync:
                sync.follow()
            ending = self._follow(driver, sync)
        if ending:
            self._record_ending(ending, described)
        if sync:
            sync.finish(lambda: not self._overdue(_SECONDS_FOR_MLFLOW))

    def _follow(self, driver: DriverProcess, sync: Sync | None) -> Ending | None:
        """Until the driver is done. Returns an ending if it could not record one itself."""
        next_refresh, told = 0.0, False
        while True:
            outcome = driver.poll(0.1)
            if outcome or time.monotonic() >= next_refresh:
                next_refresh = time.monotonic() + _REFRESH_SECONDS
                self._show(self._read_journal())
                if sync:
                    sync.tend()
            if isinstance(outcome, Done):
                is_recorded = self._record.experiment and self._record.state != "running"
                return None if is_recorded else Ending("aborted", "disk_full", "the disk is full")
            if not self._may_go_on():
                assert self._stop
                if outcome or not driver.is_searching or self._overdue(_SECONDS_FOR_THE_DRIVER):
                    return self._stop
                if not told:
                    driver.stop(self._stop)
                    self._display.say(f"Stopping, as {self._stop.message}.")
                    told = True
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
            [] if self._record.state == "running" else [SearchStarted(described, self._record.versions)]
        )
        events.append(SearchEnded(ending.state, ending.reason, ending.message))
        try:
            self.folder.live.unlink(missing_ok=True)
            self.folder.reserve.unlink(missing_ok=True)
            journal = JournalWriter(self.folder.journal)
            try:
                for event in events:
                    journal.append(event)
            finally:
                journal.close()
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
            self._display.update(Snapshot.of(self.folder, self._record), events)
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
