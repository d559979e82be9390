"""One attempt's processes, seen from outside."""

import mmap
import os
import pickle
import shutil
import signal
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tunekit.attempts.launcher import Host
from tunekit.attempts.log import TrialLog
from tunekit.attempts.stacks import Stacks, read_stacks
from tunekit.entry.launch import Launch
from tunekit.protocol.attempt import (
    ATTEMPT_VARIABLE,
    ATTENTION,
    COUNTERS,
    STOP_SIGNAL,
    TURNS,
    Allow,
    AttemptFolder,
    Hello,
    Job,
    Misused,
    Notice,
    Returned,
    Stopping,
)
from tunekit.store.remote import Remote
from tunekit.system import gpus, processes
from tunekit.system.clock import wait_until
from tunekit.system.wire import Readable, Wire, listen, wait_readable
from tunekit.workspace.paths import SANDBOX_VARIABLE

_KILL_SECONDS = 10.0
_FIRST_FEW = 3
_ABOUT_A_PROCESS = (Hello, Stopping, Returned)


class Beats(NamedTuple):
    """The counters of `tunekit.standalone.heartbeats`."""

    steps: int = 0
    forward_calls: int = 0
    heartbeats: int = 0
    background: int = 0


class Attempt:
    """Training code in one process. Subclasses make several ranks, or any program, look the same."""

    is_writing = False
    """Whether a signal now could leave a file of the code's own half written."""
    paces_by_output = False
    command_line: Sequence[str] = ()

    def __init__(
        self,
        host: Host,
        job: Job,
        log: TrialLog,
        spawn: bool = False,
        on_scores_pipe: Callable[[Path], None] | None = None,
    ) -> None:
        """If its scores are read from its output, `on_scores_pipe` gets the pipe's path before the launch."""
        self.folder = AttemptFolder(Path(tempfile.mkdtemp(dir=host.scratch, prefix="")))
        self.log = log
        self.host = host
        self.files = job.files
        self.workdir = job.code.directory if SANDBOX_VARIABLE in job.code.env else job.files
        self.lines = 0
        """Of its output, with each redraw of a progress bar as one."""
        if any(isinstance(place, Remote) for place in (job.checkpoints, *dict(job.resume_from).values())):
            # Not in the scratch folder, which is chosen for its short path and may be on a small disk.
            job = replace(job, staging=Path(tempfile.mkdtemp(prefix="tunekit-")))
        self._job = job
        self._strangers: list[Wire] = []
        self._wires: dict[int, Wire] = {}
        self._children: list[Wire] = []
        """Further processes of one rank that have asked for the trial."""
        self._reporting_child: Wire | None = None
        self._ranks: dict[int, psutil.Process] = {}
        self._running = set(range(job.ranks))
        self.folder.job.write_bytes(pickle.dumps(job))
        self.folder.stacks.touch()
        with self.folder.beats.open("w+b", buffering=0) as file:
            file.write(bytes(8 * COUNTERS))
            self._beats = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        os.mkfifo(self.folder.output)
        # Open for writing too, so that the pipe never reads as closed.
        self._output = open(os.open(self.folder.output, os.O_RDWR | os.O_NONBLOCK), "rb", 0)  # noqa: SIM115
        if on_scores_pipe and job.code.command and not job.code.command.metrics:
            on_scores_pipe(self.folder.output)
        self._listener = listen(self.folder.socket)
        env = {name: os.environ[name] for name in gpus.VISIBILITY_VARIABLES if name in os.environ}
        env |= {ATTEMPT_VARIABLE: str(self.folder.path), **job.code.env}
        command = processes.python_command("tunekit.entry.main") if spawn else None
        first = Launch(
            self.folder, env, command, directory=job.code.directory, holder=job.code.holder, staging=job.staging
        )
        for launch in self._launches(first):
            host.launch(launch)

    def poll(self, seconds: float, also: Sequence[Readable] = ()) -> list[Any]:
        """What the attempt has said, ending with `Exited` once its process is gone."""
        return [message for _, message in self._hear(seconds, also)]

    def reply(self, answer: object) -> None:
        if wire := self._reporting_child or self._wires.get(0):
            wire.try_send(answer)

    def missing_objective(self) -> str:
        """A better fix than the usual one, for an attempt that has ended without any score."""
        return ""

    def beats(self) -> Beats:
        return Beats(*self._beats[:TURNS])

    def turns(self) -> int:
        return self._beats[TURNS]

    def want_attention(self, is_wanted: bool) -> None:
        self._beats[ATTENTION] = is_wanted

    def processes(self) -> list[psutil.Process]:
        """The whole tree, the ranks first."""
        order = {process: rank for rank, process in self._ranks.items()}
        return sorted(self.host.processes(), key=lambda process: order.get(process, self._job.ranks))

    def stacks(self) -> Stacks:
        return read_stacks(self.processes(), self.folder, self._job.code.directory)

    def stacks_of(self, pids: set[int]) -> Stacks:
        """Quicker than `stacks`: only these processes and the ranks, or else the first few."""
        tree, ranks = self.processes(), self._ranks.values()
        chosen = [process for process in tree if process.pid in pids or process in ranks] or tree[:_FIRST_FEW]
        stacks = read_stacks(chosen, self.folder, self._job.code.directory)
        return replace(stacks, threads=[thread for thread in stacks.threads if thread.frames])

    def ask_to_stop(self) -> None:
        """Raise `StopTrial` in the training code, so that its `finally` blocks run."""
        processes.send(self._ranks.values(), STOP_SIGNAL, signal.SIGCONT)

    def destroy(self) -> list[psutil.Process]:
        """Terminate, then kill, whatever is left. Returns the processes that even that did not end."""
        if left := self._living():
            processes.send(left, signal.SIGTERM, signal.SIGCONT)
            wait_until(lambda: not self._living(), 0.5)
        survivors = processes.kill_all(self.processes, _KILL_SECONDS)
        self.host.release(is_orderly=wait_until(self._has_exited, 2))
        self._pump_output()
        for wire in [*self._wires.values(), *self._strangers, *self._children]:
            wire.close()
        self._listener.close()
        self._output.close()
        for folder in filter(None, [self.folder.path, self._job.staging]):
            shutil.rmtree(folder, ignore_errors=True)
        return survivors

    def _launches(self, launch: Launch) -> list[Launch]:
        return [launch]

    def _hear(self, seconds: float, also: Sequence[Readable] = ()) -> list[tuple[int, Any]]:
        wires = [wire for wire in (*self._wires.values(), *self._strangers, *self._children) if not wire.closed]
        wait_readable([*wires, *self.host.sources(), self._listener, self._output, *also], seconds)
        # Exits are read first and delivered last, so that no last words are missed.
        exits = [end for end in self.host.exits() if end.folder == self.folder and end.rank in self._running]
        self._running -= {end.rank for end in exits}
        while wait_readable([self._listener], 0):
            self._strangers.append(Wire(self._listener.accept()[0]))
        self._pump_output()
        heard = [each for wire in self._children for each in self._from_a_child(wire, wire.drain())]
        self._children = [wire for wire in self._children if not wire.closed]
        if self._reporting_child not in self._children:
            self._reporting_child = None
        heard += [(rank, message) for rank, wire in self._wires.items() for message in wire.drain()]
        for wire in list(self._strangers):
            if messages := wire.drain():
                self._strangers.remove(wire)
                heard += self._admit(wire, messages)
        return [*heard, *((end.rank, end) for end in exits)]

    def _admit(self, wire: Wire, messages: list[Any]) -> list[tuple[int, Any]]:
        hello: Hello = messages[0]
        if hello.rank in self._wires:
            self._children.append(wire)
            return self._from_a_child(wire, messages)
        self._wires[hello.rank] = wire
        if process := processes.find(hello.pid):
            self._ranks[hello.rank] = process
        return [(hello.rank, message) for message in messages]

    def _from_a_child(self, wire: Wire, messages: list[Any]) -> list[tuple[int, Any]]:
        """One child at a time can report for the trial. Several would each count every epoch."""
        messages = [message for message in messages if not isinstance(message, _ABOUT_A_PROCESS)]
        if any(not isinstance(message, Allow | Notice) for message in messages):
            if self._job.ranks > 1 or self._reporting_child not in (None, wire):
                wire.close()
                fix = "Let only one of them report, or set `ranks`, and tunekit starts the processes."
                return [(0, Misused("bad_report", "several of its processes report at once", fix))]
            self._reporting_child = wire
        return [(0, message) for message in messages]

    def _has_exited(self) -> bool:
        if self._running:
            self._hear(0.01)
        return not self._running

    def _living(self) -> list[psutil.Process]:
        return [process for process in self.processes() if processes.is_alive(process)]

    def _pump_output(self) -> bytes:
        data = self._output.read(1 << 20) or b""
        self.log.write(data)
        self.lines += data.count(b"\n") or data.count(b"\r") or bool(data)
        return data
