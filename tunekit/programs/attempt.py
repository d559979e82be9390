"""Any program as an attempt. Unless it calls `tunekit.current_trial()`, its output or its log speaks for it."""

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
        self._invocation = given = Invocation(job)
        self._command, self._config, self.command_line = given.command, given.config, given.words
        self._output_reader = OutputReader(job.metric, job.axis, self._command.pattern, flatten(self._config).values())
        self._file_reader = given.file_reader()
        self._heard_in_output: list[Any] = []
        self._interrupted = self._has_raised = self._has_reported = self._is_misread = False
        self._writes = WriteWatch()
        self._next_look = self._next_file_read = 0.0
        super().__init__(host, job, *arguments)

    def missing_objective(self) -> str:
        metric, files = self._job.metric or "", self._file_reader
        if self._wires:
            return ""
        if files is None:
            return hints.where_to_find(metric, self._output_reader.lines_with_numbers, self.files)
        if files.names:
            return f"Its log has no `{metric}`; {suggest(metric, list(files.names)[:500])}"
        return f"Nothing was logged at {original(files.pattern)}. {hints.where_to_find(metric, [], self.files)}"

    def poll(self, seconds: float, also: Sequence[Readable] = ()) -> list[Any]:
        is_stopping = self._writes.stop_wanted_at is not None and not self._interrupted
        messages = super().poll(min(seconds, _LOOK_SECONDS) if is_stopping else seconds, also)
        if not (self._wires or self._interrupted) and (is_stopping or time.monotonic() >= self._next_look):
            self._watch_writes(time.monotonic())
        if messages and isinstance(messages[-1], Exited) and messages[-1].code == 0 and not self._interrupted:
            self._parse(b"", is_last=True)  # After any other end, the last line may be torn.
        parsed, self._heard_in_output = self._heard_in_output, []
        self._has_raised |= any(isinstance(message, Raised) for message in messages)
        if messages and isinstance(end := messages[-1], Exited):
            messages[-1:] = self._last_words(end)
        return [*parsed, *messages]

    def reply(self, answer: object) -> None:
        super().reply(answer)
        is_over = isinstance(answer, ProceedAnswer) and answer.verdict == "abort"
        if is_over and not self._wires and self._writes.stop_wanted_at is None:
            self._writes.stop_wanted_at = time.monotonic()
            self._heard_in_output.append(Allow(2 * LONGEST_WAIT))

    def ask_to_stop(self) -> None:
        if self._wires:
            super().ask_to_stop()
        elif not self._interrupted:
            # What Ctrl-C would do: Python runs its `finally` blocks.
            processes.send(self.processes(), signal.SIGINT, signal.SIGCONT)
            self._heard_in_output.append(Stopping())
        self._interrupted = True

    def _watch_writes(self, now: float) -> None:
        self._next_look = now + 5 * _LOOK_SECONDS
        self._writes.sample(files_being_written(self.processes()), now)
        self.is_writing = self._writes.is_saving(now)
        if self._writes.may_stop(now):
            self.ask_to_stop()
            self._heard_in_output += [Allow(None), Returned()]

    def _launches(self, launch: Launch) -> list[Launch]:
        self._job.files.mkdir(parents=True, exist_ok=True)
        words, ports = launchers.with_a_port(self._invocation.words)
        env = ports | launch.env | self._invocation.env
        return super()._launches(replace(launch, command=words, env=env, tracer=self._job.supervisor))

    def _last_words(self, end: Exited) -> list[Any]:
        if end.code == 0 or self._interrupted:
            return [Returned(), replace(end, code=0)]
        refused = hints.usage_error(self.log.tail(200), self._command, self._config, self.command_line)
        if refused and not self._has_reported:
            return [Misused("exception", f"its parser refused the arguments: {refused[0]}", refused[1]), end]
        code, text = launchers.last_error(self.log.tail(1000)) if end.code == 1 else (end.code, "")
        if text and not self._has_raised:
            summary = next((line for line in text.splitlines()[1:] if line[:1].strip()), "an exception")
            return [Raised(summary, text, traceback_frames(text)), end]
        return [replace(end, code=code)]

    def _pump_output(self) -> bytes:
        data = super()._pump_output()
        self._parse(data, is_last=False)
        return data

    def _parse(self, data: bytes, is_last: bool) -> None:
        if self._wires or self._strangers or self._is_misread:
            return
        try:
            news = self._read(data, is_last)
        except Ambiguous as ambiguous:
            self._is_misread, news = True, []
            self._heard_in_output.append(Misused("bad_report", *ambiguous.args))
        for message in news:
            self._heard_in_output.append(message)
            if isinstance(message, Report) and not isinstance(message, Summary):
                self._heard_in_output.append(AskToProceed(in_loop=False))
                self._has_reported = True
                self._writes.reported(time.monotonic())

    def _read(self, data: bytes, is_last: bool) -> Sequence[Report | Notice]:
        if self._file_reader is None:
            return self._output_reader.read(data, is_last)
        if self._running and time.monotonic() < self._next_file_read:
            return []
        self._next_file_read = time.monotonic() + _SECONDS_BETWEEN_FILE_READS
        return self._file_reader.read(is_last)


class RankedProgramAttempt(ProgramAttempt, RankedAttempt):
    def _filter(self, rank: int, message: Any) -> list[Any]:
        if isinstance(message, Exited) and message.code == 0:
            self._returned.add(rank)
        return super()._filter(rank, message)
