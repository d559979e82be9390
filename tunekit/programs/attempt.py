"""Run any program as an attempt.

A program that calls `tunekit.current_trial()` speaks for itself. For any other, this makes up the messages that
training code would send, from its output or its log, so that the supervisor needs no case for programs.
"""

import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tunekit.attempts.attempt import Attempt
from tunekit.attempts.launcher import Host
from tunekit.attempts.ranks import RankedAttempt
from tunekit.attempts.stacks import traceback_frames
from tunekit.basics.errors import suggest
from tunekit.basics.values import flatten
from tunekit.entry.launch import Exited, Launch
from tunekit.programs import hints, launchers
from tunekit.programs.grammar import Ambiguous
from tunekit.programs.invocation import Invocation
from tunekit.programs.output import OutputReader
from tunekit.programs.values import values_not_taken
from tunekit.programs.writes import LONGEST_WAIT, WriteWatch, files_being_written
from tunekit.protocol.attempt import (
    Allow,
    AskToProceed,
    Job,
    Misused,
    Notice,
    ProceedAnswer,
    Raised,
    Report,
    Returned,
    Stopping,
    Summary,
)
from tunekit.system import processes
from tunekit.system.wire import Readable
from tunekit.workspace.paths import original

_LOOK_SECONDS = 0.02
_SECONDS_BETWEEN_FILE_READS = 0.2


class ProgramAttempt(Attempt):
    paces_by_output = True

    def __init__(self, host: Host, job: Job, *arguments: Any) -> None:
        self._invocation = Invocation(job)
        self._command = self._invocation.command
        self.command_line = self._invocation.words
        values = flatten(self._invocation.config).values()
        self._output_reader = OutputReader(job.metric, job.axis, self._command.pattern, values)
        self._file_reader = self._invocation.file_reader()
        self._made_up: list[Any] = []
        """The messages that have been made up for the program since the last poll."""
        self._is_interrupted = False
        self._has_raised = False
        self._has_reported = False
        self._is_misread = False
        self._writes = WriteWatch()
        self._next_look = 0.0
        self._next_file_read = 0.0
        super().__init__(host, job, *arguments)

    def missing_objective(self) -> str:
        """Return the fix for a program that has ended with no score, which says where its objective might be found.

        That is guessed from what it has printed and written. For one that reports by itself the text is empty, as the
        usual fix applies.
        """
        if self._speaks_for_itself:
            return ""
        metric, files = self._job.metric or "", self._file_reader
        if files is None:
            return hints.where_to_find(metric, self._output_reader.lines_with_numbers, self.files)
        if files.names:
            return f"Its log has no `{metric}`; {suggest(metric, list(files.names)[:500])}"
        if self._command.tracker:
            others = hints.where_to_find(metric, [], self.files)
            return f"It has logged nothing to {self._command.tracker}, or is no Python program. {others}"
        return f"Nothing was logged at {original(files.pattern)}. {hints.where_to_find(metric, [], self.files)}"

    def poll(self, seconds: float, also: Sequence[Readable] = ()) -> list[Any]:
        """Wait up to `seconds` for the program or for `also`, and return the messages for the supervisor.

        First come those that are made up from its output, then its own, and last of all how it ended. A program that is
        due to stop is interrupted here, once it is not saving.
        """
        waits_to_stop_it = self._writes.stop_wanted_at is not None and not self._is_interrupted
        messages = super().poll(min(seconds, _LOOK_SECONDS) if waits_to_stop_it else seconds, also)
        if waits_to_stop_it or time.monotonic() >= self._next_look:
            self._watch_writes(time.monotonic())
        self._has_raised |= any(isinstance(message, Raised) for message in messages)
        if messages and isinstance(messages[-1], Exited):
            end = messages.pop()
            if end.code == 0 and not self._is_interrupted:
                self._parse(b"", is_last=True)  # After any other end, the last line may be torn.
            messages += self._how_it_ended(end)
        made_up, self._made_up = self._made_up, []
        return made_up + messages

    def reply(self, answer: object) -> None:
        """Give the program the supervisor's answer to its question, such as whether to go on.

        A program that never calls tunekit cannot hear "abort". It is interrupted instead, once it is not saving.
        """
        super().reply(answer)
        is_over = isinstance(answer, ProceedAnswer) and answer.verdict == "abort"
        if is_over and not self._speaks_for_itself and self._writes.stop_wanted_at is None:
            self._writes.stop_wanted_at = time.monotonic()
            self._made_up.append(Allow(2 * LONGEST_WAIT))  # The watchdog must not take that wait for a hang.

    def ask_to_stop(self) -> None:
        """Ask the program to end in a way that lets its `finally` blocks run.

        One that never calls tunekit has no handler for the usual signal, so it gets SIGINT.
        """
        if self._speaks_for_itself:
            super().ask_to_stop()
        elif not self._is_interrupted:
            # This is what Ctrl-C would do, so Python runs its `finally` blocks.
            processes.send(self.processes(), signal.SIGINT, signal.SIGCONT)
            self._made_up.append(Stopping())
        self._is_interrupted = True

    @property
    def _speaks_for_itself(self) -> bool:
        return bool(self._wires)

    def _watch_writes(self, now: float) -> None:
        """Look at the files that the program is writing, and interrupt it if a stop is wanted and would harm none."""
        if self._speaks_for_itself or self._is_interrupted:
            return
        self._next_look = now + 5 * _LOOK_SECONDS
        self._writes.sample(files_being_written(self.processes()), now)
        self.is_writing = self._writes.is_saving(now)
        if self._writes.may_stop(now):
            self.ask_to_stop()
            self._made_up += [Allow(None), Returned()]

    def _launches(self, launch: Launch) -> list[Launch]:
        """Launch the program's own command in place of Python code, with its `{dir}` made and a port of its own."""
        self._job.files.mkdir(parents=True, exist_ok=True)
        words, ports = launchers.with_a_port(self._invocation.words)
        self._file_reader = self._file_reader or self._invocation.tracker_reader(self.folder)
        env = ports | launch.env | self._invocation.variables_for_the_hooks(self.folder) | self._invocation.env
        return super()._launches(replace(launch, command=words, env=env, tracer=self._job.supervisor))

    def _how_it_ended(self, end: Exited) -> list[Any]:
        """Return the messages for an exit: a return, a refusal of the arguments, an exception, or the bare status."""
        if end.code == 0 or self._is_interrupted:
            return [Returned(), replace(end, code=0)]
        refusal = hints.usage_error(self.log.tail(200), self._command, self._invocation.config, self.command_line)
        if refusal and not self._has_reported:
            error, fix = refusal
            return [Misused("exception", f"its parser refused the arguments: {error}", fix), end]
        if end.code != 1:
            return [end]
        code, traceback = launchers.last_error(self.log.tail(1000))
        if traceback and not self._has_raised:
            return [Raised(_error_line_of(traceback), traceback, traceback_frames(traceback)), end]
        return [replace(end, code=code)]

    def _pump_output(self) -> bytes:
        """Move new output to the log as any attempt does, and also look for scores, which a program does not send."""
        data = super()._pump_output()
        self._parse(data, is_last=False)
        return data

    def _parse(self, data: bytes, is_last: bool) -> None:
        """Make up a report for each new score, and after each the question whether the trial is to go on."""
        # Nothing is parsed once the program reports by itself or is connecting to do so, or a score was refused.
        if self._speaks_for_itself or self._strangers or self._is_misread:
            return
        try:
            messages = self._read(data, is_last)
        except Ambiguous as ambiguous:
            self._is_misread = True
            self._made_up.append(Misused("bad_report", *ambiguous.args))
            return
        is_the_first_score = not self._has_reported and any(isinstance(message, Report) for message in messages)
        if is_the_first_score and (fault := values_not_taken(self._command, self.folder)):
            self._is_misread = True
            self._made_up.append(fault)
            return
        for message in messages:
            self._made_up.append(message)
            if isinstance(message, Report) and not isinstance(message, Summary):
                self._made_up.append(AskToProceed(in_loop=False))
                self._has_reported = True
                self._writes.reported(time.monotonic())

    def _read(self, data: bytes, is_last: bool) -> Sequence[Report | Notice]:
        """Read the scores in this output, or else in the log, which is looked at only a few times a second."""
        if self._file_reader is None:
            return self._output_reader.read(data, is_last)
        if self._running and time.monotonic() < self._next_file_read:
            return []
        self._next_file_read = time.monotonic() + _SECONDS_BETWEEN_FILE_READS
        return self._file_reader.read(is_last)


def _error_line_of(traceback: str) -> str:
    """Return the line that names the exception, which is the first after the heading that is not indented."""
    return next((line for line in traceback.splitlines()[1:] if line[:1].strip()), "an exception")


class RankedProgramAttempt(ProgramAttempt, RankedAttempt):
    def _for_the_supervisor(self, rank: int, message: Any) -> list[Any]:
        """Return what the supervisor is to hear of one rank's message, and count an exit with status 0 as a return.

        A program does not announce its return, so that exit would otherwise fail the attempt as a rank's death.
        """
        if isinstance(message, Exited) and message.code == 0:
            self._returned.add(rank)
        return super()._for_the_supervisor(rank, message)
