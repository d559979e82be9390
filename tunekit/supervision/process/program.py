"""Any program as an attempt. Unless it calls `tunekit.current_trial()`, its output speaks for it."""

import json
import pickle
import re
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tunekit.spec.values import plain
from tunekit.supervision.process.attempt import Attempt
from tunekit.supervision.process.forking import Exited, Launch
from tunekit.supervision.process.ranks import RankedAttempt
from tunekit.supervision.process.shell import with_held_script
from tunekit.supervision.process.stacks import traceback_frames
from tunekit.supervision.process.writes import LONGEST_WAIT, WriteWatch, files_being_written
from tunekit.system import processes
from tunekit.system.wire import Readable
from tunekit.training import protocol

_LONGEST_LINE = 10_000
_LOOK_SECONDS = 0.02
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class ProgramAttempt(Attempt):
    paces_by_output = True

    def __init__(self, *arguments: Any) -> None:
        self._unfinished_line = b""
        self._heard_in_output: list[Any] = []
        self._interrupted = self._has_raised = False
        self._writes = WriteWatch()
        self._next_look = 0.0
        super().__init__(*arguments)

    def poll(self, seconds: float, also: Sequence[Readable] = ()) -> list[Any]:
        is_stopping = self._writes.stop_wanted_at is not None and not self._interrupted
        messages = super().poll(min(seconds, _LOOK_SECONDS) if is_stopping else seconds, also)
        if not (self._wires or self._interrupted) and (is_stopping or time.monotonic() >= self._next_look):
            self._watch_writes(time.monotonic())
        parsed, self._heard_in_output = self._heard_in_output, []
        self._has_raised |= any(isinstance(message, protocol.Raised) for message in messages)
        if messages and isinstance(end := messages[-1], Exited):
            messages[-1:] = self._last_words(end)
        return [*parsed, *messages]

    def reply(self, answer: object) -> None:
        super().reply(answer)
        is_over = isinstance(answer, protocol.ProceedAnswer) and answer.verdict == "abort"
        if is_over and not self._wires and self._writes.stop_wanted_at is None:
            self._writes.stop_wanted_at = time.monotonic()
            self._heard_in_output.append(protocol.Allow(2 * LONGEST_WAIT))

    def ask_to_stop(self) -> None:
        if self._wires:
            super().ask_to_stop()
        elif not self._interrupted:
            # What Ctrl-C would do: Python runs its `finally` blocks.
            processes.send(self.processes(), signal.SIGINT, signal.SIGCONT)
            self._heard_in_output.append(protocol.Stopping())
        self._interrupted = True

    def _watch_writes(self, now: float) -> None:
        self._next_look = now + 5 * _LOOK_SECONDS
        self._writes.sample(files_being_written(self.processes()), now)
        self.is_writing = self._writes.is_saving(now)
        if self._writes.may_stop(now):
            self.ask_to_stop()
            self._heard_in_output += [protocol.Allow(None), protocol.Returned()]

    def _launches(self, launch: Launch) -> list[Launch]:
        job = self._job
        assert job.code.command
        config = plain(pickle.loads(job.config))
        job.files.mkdir(parents=True, exist_ok=True)
        (file := job.files / "config.json").write_text(json.dumps(config, indent=1))
        command = job.code.command.line(
            config, {"config": file, "dir": job.files, "seed": job.seed, job.axis.key: job.axis.end}
        )
        launch = replace(launch, command=with_held_script(command, job.code), snapshot=job.code.snapshot)
        return super()._launches(replace(launch, directory=job.code.root, tracer=job.supervisor))

    def _last_words(self, end: Exited) -> list[Any]:
        if end.code == 0 or self._interrupted:
            return [protocol.Returned(), replace(end, code=0)]
        start, text = "Traceback (most recent call last):", self.log.tail(200)
        if end.code == 1 and start in text and not self._has_raised:
            text = start + text.rpartition(start)[2]
            summary = next((line for line in text.splitlines()[1:] if line[:1].strip()), "an exception")
            return [protocol.Raised(summary, text, traceback_frames(text)), end]
        return [end]

    def _pump_output(self) -> bytes:
        data = super()._pump_output()
        *lines, rest = (self._unfinished_line + data + (b"" if self._running else b"\n")).split(b"\n")
        self._unfinished_line = rest[-_LONGEST_LINE:]
        assert self._job.code.command
        for line in [] if self._wires or self._strangers else lines:
            shown = line.rstrip(b"\r").rpartition(b"\r")[2][:_LONGEST_LINE].decode(errors="replace")
            if metrics := self._job.code.command.metrics_in(_COLOUR.sub("", shown), self._job.metric):
                source = f"in the line `{_COLOUR.sub('', shown).strip()[:100]}`"
                question = protocol.AskToProceed(in_loop=False, has_more_to_give=True)
                self._heard_in_output += [protocol.Report(metrics, source=source), question]
                self._writes.reported(time.monotonic())
        return data


class RankedProgramAttempt(ProgramAttempt, RankedAttempt):
    def _filter(self, rank: int, message: Any) -> list[Any]:
        if isinstance(message, Exited) and message.code == 0:
            self._returned.add(rank)
        return super()._filter(rank, message)
