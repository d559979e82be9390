"""Decide when one of the search's `count` workers is launched, launched again, dismissed, or given up.

A launch has failed if it ends by itself before its worker has had a trial. One that ends later, as at a time limit, is
simply launched again. One whose hardware is set aside is launched once more, as a queue may then place it elsewhere.
"""

import textwrap
import time
from pathlib import Path

from tunekit.basics.secrets import masked_source
from tunekit.runner.launching.launch import Launch
from tunekit.store.folder import SearchFolder
from tunekit.store.live import Demand, LaunchState, LaunchStatus, Live
from tunekit.system.clock import Deadline
from tunekit.system.processes import describe_exit

IDLE_SECONDS = 30.0
PAUSES = (1.0, 5.0)
"""The seconds before the next try after each failure in a row. One more failure gives the worker up."""
_PAUSES_ONCE_IT_HAS_WORKED = (5.0, 30.0, 120.0, 600.0)
"""A command that has worked before is tried for longer, as its cluster may only be down for a while."""
_SECONDS_AFTER_ITS_NODE_IS_LOST = 15.0
_MOST_LAUNCHES_ON_BAD_HARDWARE = 2
_BAD_HARDWARE = "started a worker whose hardware was set aside"
_TOO_SMALL = "started a worker that has too few CPUs or GPUs, or too little memory, for a trial"
_ENDED_EARLY = "ended before its worker had a trial; it must last as long as the worker, as `srun` and `bsub -K` do"


class LaunchedWorker:
    def __init__(self, number: int, command: str, folder: SearchFolder, directory: Path) -> None:
        self.shown_command = masked_source(command, ())
        """The command without its secrets, for messages and the status."""
        self.failure = ""
        """Why it was given up, with its output."""
        self._number, self._command, self._folder, self._directory = number, command, folder, directory
        self._log = folder.launches / f"{number}.log"
        self._state: LaunchState = "not needed"
        self._since, self._launches, self._failures = time.time(), 0, 0
        self._launch: Launch | None = None
        self._launches_on_bad_hardware = 0
        """These are counted in a row, and apart from `_failures`, which any trial that arrives sets back to 0."""
        self._has_ever_had_a_trial = self._has_had_a_trial = False
        self._fault = ""
        """What is wrong with a launch that has been dismissed for it."""
        self._pause = self._until_idle = self._until_lost = Deadline(0.0)

    @property
    def status(self) -> LaunchStatus:
        return LaunchStatus(self._number, self.shown_command, self._state, self._since, self._launches, str(self._log))

    @property
    def is_running(self) -> bool:
        return self._launch is not None and self._launch.poll() is None

    @property
    def has_only_bad_hardware(self) -> bool:
        """Whether it was given up because its hardware kept being set aside."""
        return self._launches_on_bad_hardware >= _MOST_LAUNCHES_ON_BAD_HARDWARE

    def tend(self, live: Live) -> None:
        """Take the next step, given how the search stands. Call this a few times a second."""
        if self._launch is None:
            if not self.failure and self._pause.passed:
                self._launch_if(live.demand.lacks_machines)
        elif (status := self._launch.poll()) is not None:
            self._note_the_end(self._launch, status)
        elif not self._launch.is_dismissed:
            self._watch(self._launch, live)

    def dismiss(self, fault: str = "") -> None:
        """Begin to end the running launch, if any. With a `fault`, that launch counts as a failure."""
        if self._launch and not self._launch.is_dismissed:
            self._fault = fault
            self._launch.dismiss(has_joined=self._state == "joined")
            self._enter("leaving")

    def _launch_if(self, is_needed: bool) -> None:
        if not is_needed:
            self._enter("not needed")
            return
        self._launches += 1
        self._has_had_a_trial, self._until_idle = False, Deadline(IDLE_SECONDS)
        try:
            self._launch = Launch(self._command, self._folder, self._directory, self._log)
        except OSError as error:
            self._note_a_failure(f"could not be started: {error}", output="")
        else:
            self._enter("waiting")

    def _watch(self, launch: Launch, live: Live) -> None:
        """Note whether the worker has joined and whether it has trials, and dismiss it if it is of no use."""
        machines = [machine for machine in live.machines if machine.launch == launch.name]
        if machines:
            self._enter("joined")
            self._until_lost = Deadline(_SECONDS_AFTER_ITS_NODE_IS_LOST)
        is_busy = any(machine.trials for machine in machines)
        if is_busy:
            self._has_ever_had_a_trial = self._has_had_a_trial = True
            self._failures = 0
        is_lost = self._state == "joined" and not machines and self._until_lost.passed
        self._dismiss_if_useless(launch, live.demand, is_busy, is_lost)

    def _dismiss_if_useless(self, launch: Launch, demand: Demand, is_busy: bool, is_lost: bool) -> None:
        """Dismiss a worker that is too small, set aside, lost, or long idle. That also takes it out of its queue."""
        if launch.name in demand.too_small:
            self.dismiss(_TOO_SMALL)
        elif launch.name in demand.set_aside and not is_busy:
            self.dismiss(_BAD_HARDWARE)
        elif is_lost:
            self.dismiss("" if self._has_had_a_trial else "started a worker that was lost")
        elif is_busy or demand.lacks_machines:
            self._until_idle = Deadline(IDLE_SECONDS)
        elif self._until_idle.passed and not demand.is_starting_a_trial:
            self.dismiss()

    def _note_the_end(self, launch: Launch, status: int) -> None:
        """Count the launch as a failure, unless it has been of use or was dismissed through no fault of its own."""
        self._launch = None
        had_bad_hardware = launch.is_dismissed and self._fault == _BAD_HARDWARE
        if had_bad_hardware:
            self._launches_on_bad_hardware += 1
        elif self._has_had_a_trial:
            self._launches_on_bad_hardware = 0

        if self.has_only_bad_hardware:
            self._give_up(self._launches_on_bad_hardware, _BAD_HARDWARE, output="")
        elif launch.is_dismissed and self._fault:
            self._note_a_failure(self._fault, launch.last_output())
        elif launch.is_dismissed or self._has_had_a_trial:
            self._enter("not needed")
        elif status == 0:
            self._note_a_failure(_ENDED_EARLY, launch.last_output())
        else:
            self._note_a_failure(f"{describe_exit(status)} before its worker had a trial", launch.last_output())

    def _note_a_failure(self, what_happened: str, output: str) -> None:
        """Pause before the next try, or give the worker up if it has had all its tries."""
        pauses = _PAUSES_ONCE_IT_HAS_WORKED if self._has_ever_had_a_trial else PAUSES
        self._failures += 1
        if self._failures <= len(pauses):
            self._pause = Deadline(pauses[self._failures - 1])
            self._enter("retrying")
        else:
            self._give_up(self._failures, what_happened, output)

    def _give_up(self, failures: int, what_happened: str, output: str) -> None:
        self.failure = f"worker {self._number} is given up after {failures} launches in a row have failed"
        self.failure += f": `{self.shown_command}` {what_happened}"
        if output:
            self.failure += f". From {self._log}:\n{textwrap.indent(masked_source(output, ()), '    ')}"
        self._enter("given up")

    def _enter(self, state: LaunchState) -> None:
        if state != self._state:
            self._state, self._since = state, time.time()
