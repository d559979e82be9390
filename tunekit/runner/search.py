"""One run of a search, as the command or notebook sees it: prepare, start the parts, follow, and clean up.

The driver runs the search in a process of its own. This side only reads the journal, unless the driver dies first.
"""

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
from tunekit.basics import spelling
from tunekit.basics.errors import TunekitError
from tunekit.basics.units import format_duration
from tunekit.driver.messages import Done, Failed, StartSearch
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.settings import Confirm
from tunekit.experiment.space.search_space import Space
from tunekit.experiment.validation import likely_mistakes
from tunekit.model.events import Event, SearchEnded, SearchStarted
from tunekit.model.search_record import SearchRecord
from tunekit.planning import build, stored_code
from tunekit.planning.remaining_work import has_work
from tunekit.planning.stored_code import CodeChoice
from tunekit.runner.driver_process import DriverProcess
from tunekit.runner.launching.launcher_process import LauncherProcess
from tunekit.runner.notifier import Notifier
from tunekit.runner.preparation import Preparation
from tunekit.runner.processes import SearchProcesses
from tunekit.runner.stop_request import StopRequest
from tunekit.scheduling.endings import Ending
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import FORMAT, JournalReader, JournalWriter, keep_spare_head
from tunekit.store.view import SearchView
from tunekit.supervision.probe import probe
from tunekit.system import machine
from tunekit.system.background import BackgroundCalls
from tunekit.tracking.sync import Sync
from tunekit.tracking.target import Target
from tunekit.views.display import Display
from tunekit.workspace.sources import Sources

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
        """Prepare a run, without yet starting a process or touching the folder.

        With `only_confirms`, it tries no new config, and needs no space. `sources` run in place of the files.
        `keep_warm` leaves Ray running for a notebook's next search.
        """
        stored_code.check_the_choice(code)
        self.folder = SearchFolder(experiment.folder)
        self.interrupt = StopRequest()
        self._fresh, self._retry_failed, self._keep_warm = fresh, retry_failed, keep_warm
        self._only_confirms = only_confirms
        self._code = code
        if only_confirms:
            self._code = "old"
        elif retry_failed and not code:
            self._code = "new"  # Trials are retried because the code has been mended.
        self._notifier = experiment.notify and Notifier(experiment.notify, experiment.directory, self._warn)
        self._display = Display()
        tune_callbacks = [callback for callback in callbacks if hasattr(callback, "on_trial_result")]
        self._listeners: list[tuple[Callable[[Event], object], BackgroundCalls]] = [
            (callback, BackgroundCalls(f"the callback {getattr(callback, '__name__', callback)}", self._warn))
            for callback in callbacks
            if callback not in tune_callbacks
        ]
        self._has_started = False
        self._forget_the_journal()
        self._prepared = Preparation(experiment, tune_callbacks, sources, only_confirms)
        if fresh:  # The same call would start over, so the summary of an interrupted search must not advise it.
            self._prepared.described["source"]["fresh"] = True

    @property
    def space(self) -> Space:
        return self._prepared.experiment.search_space

    def confirmation(self, wanted: Confirm) -> "Search":
        """Return a confirmation of this search, which runs its code and its configs as they were when it ran."""
        own = self._prepared
        experiment = own.experiment.model_copy(update={"confirm": wanted})
        confirmation = Search(experiment, keep_warm=self._keep_warm, only_confirms=True)
        prepared = confirmation._prepared
        prepared.plan = replace(prepared.plan, code=own.plan.code)
        prepared.sources, prepared.described = own.sources, own.described
        return confirmation

    @property
    def is_searching(self) -> bool:
        return self._has_started and self._record.state == "running"

    def stop(self, reason: str, message: str) -> None:
        """Interrupt the search. A signal handler or another thread may call this."""
        # `tunekit set` may have changed the settings of a running search.
        settings = self._record.experiment if self.is_searching else self._prepared.described
        self.interrupt.make(reason, message, settings["watchdog"]["sigterm"] if reason == "SIGTERM" else 0.0)

    def run(self, display: Display) -> SearchView | None:
        """Run it to its end. Return how it stands then, or `None` if it was stopped before it began."""
        self._display, view = display, None
        try:
            with build.placing_problems(self._prepared.experiment), ExitStack() as cleanup:
                self._run(cleanup)
            if self._record.experiment:
                view = SearchView.of(self.folder, self._record)
                if self._notifier and self._has_started:
                    self._notifier.finish(view)
            return view
        finally:
            for _, lane in self._listeners:
                lane.close(1.0 if self.interrupt.ending else 5.0)
            self._display.finish(view)

    def _run(self, cleanup: ExitStack) -> None:
        """Take the folder and run the search. If nothing is left to run, start no Ray, and only catch MLflow up."""
        cleanup.enter_context(self.folder.held())
        warnings = [] if self._fresh else self._resume()
        experiment, described = self._prepared.experiment, self._prepared.described
        if not self._only_confirms:
            warnings += likely_mistakes(experiment)
            if experiment.warm_start:
                described["warm_start_configs"] = build.warm_start_configs(experiment, self._record)
        sync = None
        if target := Target.of(described, self.folder):
            sync = Sync(self.folder, target, self._warn, self._display.say_for_now)
            cleanup.callback(sync.close)
        if self._only_confirms or has_work(experiment, described, self._record, self._retry_failed):
            self._search(warnings, sync, cleanup)
            return
        for warning in warnings:
            self._warn(warning)
        fresh = spelling.option("fresh")
        self._display.say(f"Nothing is left to run. A larger budget extends this search; {fresh} starts anew.")
        if sync and target and not target.holds(SearchView.of(self.folder, self._record)):
            sync.finish(lambda: not self.interrupt.ending)

    def _resume(self) -> list[str]:
        """Read the folder's earlier search, if any, and refuse edits that would mix scores which cannot be compared.

        Return a warning for each other edit. If the search has no score to lose and its function was edited, it starts
        anew.
        """
        self._read_and_repair_the_journal()
        if not self._record.experiment:
            return []
        if self._prepared.is_worth_starting_anew(self._record, self._code):
            self._fresh = True
            self._forget_the_journal()
            return []
        return self._prepared.resume(self._record, self._code)

    def _read_and_repair_the_journal(self) -> None:
        """Read the earlier search, and mend what a crash or a full disk has left, so that it can still be resumed."""
        self._read_journal()
        if self._record.damage or self._journal.has_damaged_end:
            # A writer keeps a copy of the damaged file, and ends its last line.
            JournalWriter(self.folder.journal).close()
            self._read_journal()
        for damage in self._record.damage:
            self._warn(damage.message)
        if self._record.experiment.get("is_lost"):
            # The line with the experiment is gone, so the experiment that is given now stands in for it.
            head = [self._journal.repair.head[0], SearchStarted(self._prepared.described)]
            keep_spare_head(self.folder.journal, head)
            self._forget_the_journal()
            self._read_journal()

    def _search(self, warnings: list[str], sync: Sync | None, cleanup: ExitStack) -> None:
        """Start the processes, hand the search to the driver and follow it, and then end them or keep them warm.

        The folder is prepared only after the code's import, so that a mistake there moves no earlier search aside.
        """
        prepared = self._prepared
        with ExitStack() as until_the_end:
            # The fork server, the driver and the sync import their libraries side by side, if there are cores for that.
            processes = SearchProcesses.acquire(prepared.plan, prepared.ray_address)
            until_the_end.callback(processes.close)
            if sync and (machine.cpus() > 2 or not prepared.plan.placement.preload):
                sync.start()
            order = self._order_for(processes, warnings)
            if self.interrupt.ending:
                self._record = SearchRecord()
                return
            self._prepare_the_folder(cleanup)
            processes.driver.run(order)
            self._has_started = True
            if sync:
                sync.follow()
            launcher = None
            if commands := prepared.experiment.ray.launch_commands:
                launcher = LauncherProcess(self.folder, commands, prepared.experiment.directory, self._warn)
                until_the_end.callback(launcher.close)
            unrecorded_ending = self._follow(processes.driver, sync, launcher)
            if sync and not unrecorded_ending:
                sync.begin_to_finish()  # It works while Ray is taken down.
            if self._can_keep_its_processes and not unrecorded_ending:
                shutil.rmtree(processes.driver.snapshot, ignore_errors=True)
                until_the_end.pop_all()
                processes.keep_warm()
        if unrecorded_ending:
            self._record_ending(unrecorded_ending)
        if sync:
            self._finish_the_sync(sync)

    @property
    def _can_keep_its_processes(self) -> bool:
        """A Ray with other machines is tied to this one search."""
        return self._keep_warm and not (self._prepared.ray_address or self._prepared.experiment.ray.workers)

    def _order_for(self, processes: SearchProcesses, warnings: list[str]) -> StartSearch:
        """Complete the plan, and import the training code once, so that a mistake in it is refused at no cost."""
        prepared, experiment = self._prepared, self._prepared.experiment
        plan = build.with_snapshot(prepared.plan, experiment, prepared.sources, processes.driver.snapshot)
        plan = build.with_first_seed(plan, self._record).with_placement(fork_server=processes.fork_server.address)
        loaded = None if experiment.command else probe(plan, prepared.corner_configs, self._may_go_on)
        plan, bundles = build.with_resources(experiment, plan, loaded)
        return StartSearch(
            pickled=prepared.for_the_driver,
            described=prepared.described,
            plan=plan,
            configs=prepared.corner_configs,
            bundles=bundles,
            retry_failed=self._retry_failed,
            warnings=warnings,
            only_confirms=self._ending_after_a_confirmation() if self._only_confirms else None,
        )

    def _ending_after_a_confirmation(self) -> Ending:
        """Return the ending to record after a confirmation. A finished search keeps the reason why it finished."""
        if self._record.state == "finished":
            return Ending("finished", self._record.reason, self._record.message)
        return Ending("finished", "confirmed", "its finalists have run again")

    def _prepare_the_folder(self, cleanup: ExitStack) -> None:
        """Move an earlier search aside under `--fresh`, and store the code, which a resume runs after an edit."""
        prepared = self._prepared
        if self._fresh and self.folder.journal.exists():
            self._display.say(f"The earlier search is now in {shown_path(self.folder.move_aside())}.")
            cleanup.enter_context(self.folder.held())
        place = self.folder.code(prepared.described["source"]["snapshot"])
        stored_code.store(prepared.sources, prepared.experiment.directory, place)

    def _follow(self, driver: DriverProcess, sync: Sync | None, launcher: LauncherProcess | None) -> Ending | None:
        """Show the search until the driver is done. Return an ending if the driver could not record one itself."""
        next_refresh, passed_on = 0.0, None
        while True:
            outcome = driver.poll(0.1)
            if outcome or time.monotonic() >= next_refresh:
                next_refresh = time.monotonic() + _REFRESH_SECONDS
                self._refresh(sync)
            if isinstance(outcome, Done):
                return self._ending_of_a_driver_that_is_done()
            if not self._may_go_on() and (interrupt := self.interrupt.ending):
                if outcome or not self._can_the_driver_end(driver, interrupt):
                    return interrupt
                if passed_on != interrupt:
                    passed_on = interrupt
                    driver.stop(interrupt)
                    self._display.say_for_now(_stopping(interrupt))
            elif isinstance(outcome, Failed):
                return self._ending_of_a_failed_driver(driver, outcome)
            elif launcher and driver.is_searching and (ending := launcher.poll()):
                driver.stop(ending)

    def _ending_of_a_driver_that_is_done(self) -> Ending | None:
        """Return `None` if the journal has the search's end. Only a full disk keeps a driver from writing that."""
        if self._record.experiment and self._record.state != "running":
            return None
        return Ending("aborted", "disk_full", "the disk is full")

    def _ending_of_a_failed_driver(self, driver: DriverProcess, failure: Failed) -> Ending:
        """Keep the driver's logs in the search folder, and return an ending that points to them."""
        with suppress(OSError):  # The message matters more than the logs.
            driver.save_logs(self.folder.driver_log)
        return Ending("aborted", "driver_failed", f"{failure.message} (see driver.log in the search folder)")

    def _can_the_driver_end(self, driver: DriverProcess, interrupt: Ending) -> bool:
        """Tell whether to leave an interrupt to the driver, which lets trials save, instead of killing it.

        It cannot act on one while Ray is still starting, and it is not waited for beyond its time.
        """
        is_overdue = self.interrupt.is_older_than(_SECONDS_FOR_THE_DRIVER + interrupt.seconds_to_save)
        return driver.is_searching and not is_overdue

    def _refresh(self, sync: Sync | None) -> None:
        """Show the journal's new events, and restart a sync that is dead or stuck. Call this a few times a second."""
        self._show(self._read_journal())
        if sync:
            sync.tend()
        near_the_end = max(_TRIALS_BEFORE_ADVICE, 0.8 * (self._prepared.experiment.trials or math.inf))
        if self._record.trials_used > near_the_end:
            import_module("sklearn.ensemble")  # The summary's advice would wait over a second for it.

    def _finish_the_sync(self, sync: Sync) -> None:
        """Wait for MLflow's last writes. After an interrupt it gets only seconds, as the command must end promptly."""
        interrupt = self.interrupt.ending
        if interrupt and interrupt.seconds_to_save and self.interrupt.is_older_than(_SECONDS_FOR_THE_DRIVER):
            self.interrupt.count_from_now()  # The trials' time to save is not taken from MLflow's.
        if self._record.state == "finished":
            import_module("tunekit.analysis.advice")  # The summary needs it, and MLflow works meanwhile.
        sync.finish(lambda: not self.interrupt.is_older_than(_SECONDS_FOR_MLFLOW))
        self._record.cache |= sync.cache

    def _record_ending(self, ending: Ending) -> None:
        """Write the search's end in the driver's place. The driver is dead by now, so the journal is free."""
        self._show(self._read_journal())
        if not self._record.experiment:
            if ending.state == "aborted":
                raise TunekitError(ending.message)
            return
        events: list[Event] = []
        if self._record.state != "running":  # The driver has not even recorded this start.
            events.append(SearchStarted(self._prepared.described, self._record.versions, FORMAT))
        events.append(SearchEnded(ending.state, ending.reason, ending.message))
        try:
            # The live status is no longer true, and the reserve's room lets even a full disk take the ending.
            self.folder.live.unlink(missing_ok=True)
            self.folder.reserve.unlink(missing_ok=True)
            with closing(JournalWriter(self.folder.journal)) as journal:
                for event in events:
                    journal.append(event)
        except OSError as error:
            raise TunekitError(f"{ending.message}, and the journal cannot be written: {error.strerror}") from None
        self._read_journal()

    def _forget_the_journal(self) -> None:
        self._journal, self._record = JournalReader(self.folder.journal), SearchRecord()

    def _read_journal(self) -> list[Event]:
        """Bring this side's record up to date with what the driver has written, and return the new events."""
        events = self._journal.read()
        for event in events:
            self._record.apply(event)
        return events

    def _show(self, events: list[Event]) -> None:
        """Give new events to the display, the notifier and the user's callbacks.

        Each callback has a thread of its own, so that a slow one cannot hold up the search.
        """
        if self._record.experiment:
            self._display.update(view := SearchView.of(self.folder, self._record), events)
            if self._notifier:
                self._notifier.follow(view, events)
        for callback, lane in self._listeners:
            for event in events:
                lane.submit(partial(callback, event))

    def _may_go_on(self) -> bool:
        """Tell whether nobody has asked the search to stop. `tunekit stop` asks by a file, which is noticed here."""
        if not self.interrupt.ending and self.folder.stop_request.exists():
            self.stop("stopped", "`tunekit stop` asked for it")
        # Asking for the request's age also starts the time that the search has to stop.
        return not self.interrupt.is_older_than(0.0)

    def _warn(self, message: str) -> None:
        self._display.say(f"warning: {message}")


def _stopping(ending: Ending) -> str:
    """Return the remark that tells the user why the search is stopping, and why that may take a while."""
    if not ending.seconds_to_save:
        return f"Stopping, as {ending.message}."
    seconds = format_duration(ending.seconds_to_save)
    return f"Stopping, as {ending.message}. Trials get up to {seconds} to save; a second signal ends them at once."
