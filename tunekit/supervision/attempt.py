"""One attempt's processes, seen from outside."""

import mmap
import os
import pickle
import shutil
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from tunekit.supervision.forking import Exited, Launch
from tunekit.supervision.launcher import Keeper
from tunekit.supervision.log import TrialLog
from tunekit.system import processes
from tunekit.system.clock import wait_until
from tunekit.system.wire import Readable, Wire, listen, wait_readable
from tunekit.training import protocol
from tunekit.training.protocol import Job, Meeting

_KILL_SECONDS = 10.0


class Attempt:
    def __init__(self, keeper: Keeper, job: Job, log: TrialLog, spawn: bool = False) -> None:
        self.meeting = Meeting(Path(tempfile.mkdtemp(dir=keeper.scratch, prefix="")))
        self.log = log
        self._keeper = keeper
        self._wire: Wire | None = None
        self._main: psutil.Process | None = None
        self._known: list[psutil.Process] = []
        self._exited = False
        self.meeting.job.write_bytes(pickle.dumps(job))
        self.meeting.stacks.touch()
        with self.meeting.beats.open("w+b", buffering=0) as file:
            file.write(bytes(8 * protocol.COUNTERS))
            self._beats = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        os.mkfifo(self.meeting.output)
        # Open for writing too, so that the pipe never reads as closed.
        self._output = open(os.open(self.meeting.output, os.O_RDWR | os.O_NONBLOCK), "rb", 0)  # noqa: SIM115
        self._listener = listen(self.meeting.socket)
        env = {protocol.MEETING_VARIABLE: str(self.meeting.path)}
        # Ray sets this in the supervisor, to the GPUs that it has reserved.
        env |= {name: os.environ[name] for name in ["CUDA_VISIBLE_DEVICES"] if name in os.environ}
        command = processes.python_command("tunekit.training.attempt") if spawn else None
        keeper.wire.offer(Launch(self.meeting, env, command))

    def poll(self, seconds: float, also: Sequence[Readable] = ()) -> list[Any]:
        """What the attempt has said, ending with `Exited` once its process is gone."""
        wires = [wire for wire in (self._keeper.wire, self._wire) if wire and not wire.closed]
        wait_readable([*wires, self._listener, self._output, *also], seconds)
        # The exit is read first and delivered last, so that no last words are missed.
        exits = [end for end in self._keeper.wire.drain() if end.meeting == self.meeting]
        if self._keeper.wire.closed and not self._exited and not exits:
            exits = [Exited(self.meeting, -signal.SIGKILL)]
        self._exited |= bool(exits)
        if wait_readable([self._listener], 0):
            wire = Wire(self._listener.accept()[0])
            if self._wire:
                wire.close()
            self._wire = self._wire or wire
        self._pump_output()
        messages = self._wire.drain() if self._wire else []
        for message in messages:
            if isinstance(message, protocol.Hello):
                self._main = processes.find(message.pid)
        return [*messages, *exits]

    def reply(self, answer: object) -> None:
        if self._wire:
            self._wire.offer(answer)

    def beats(self) -> tuple[int, int]:
        """Optimizer steps, and other heartbeats."""
        return self._beats[protocol.STEPS], self._beats[protocol.OTHER_BEATS]

    def processes(self) -> list[psutil.Process]:
        """The whole tree, the main process first."""
        if not self._keeper.wire.closed:
            self._known = processes.descendants(self._keeper.process)
            return sorted(self._known, key=lambda process: process != self._main)
        # With the keeper killed, nobody holds the tree together any more.
        return [member for known in self._known for member in (known, *processes.descendants(known))]

    def ask_to_stop(self) -> None:
        """Raise `StopTrial` in the training code, so that its `finally` blocks run."""
        if self._main:
            processes.send([self._main], protocol.STOP_SIGNAL, signal.SIGCONT)

    def destroy(self) -> list[psutil.Process]:
        """Terminate, then kill, whatever is left. Returns the processes that even that did not end."""
        if left := self._living():
            processes.send(left, signal.SIGTERM, signal.SIGCONT)
            wait_until(lambda: not self._living(), 0.5)
        survivors = processes.kill_all(self.processes, _KILL_SECONDS)
        if not self._exited and not wait_until(self._has_exited, 2):
            self._keeper.kill()  # It is frozen, and might still launch us later.
        self._pump_output()
        if self._wire:
            self._wire.close()
        self._listener.close()
        self._output.close()
        shutil.rmtree(self.meeting.path, ignore_errors=True)
        return survivors

    def _has_exited(self) -> bool:
        self.poll(0.01)
        return self._exited

    def _living(self) -> list[psutil.Process]:
        return [process for process in self.processes() if processes.is_alive(process)]

    def _pump_output(self) -> None:
        self.log.write(self._output.read(1 << 20) or b"")
