"""One attempt's processes, seen from outside: start them, hear them, look at them and end them.

Nothing here waits for the training code to be willing. It can hang or die at any moment, and `destroy` still ends it.
"""

import io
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
from tunekit.attempts.stack_reading import read_stacks
from tunekit.attempts.stacks import Stacks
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
    """Whether lines of output count as progress, for code that tells tunekit nothing itself."""
    command_line: Sequence[str] = ()

    def __init__(
        self,
        host: Host,
        job: Job,
        log: TrialLog,
        spawn: bool = False,
        on_scores_pipe: Callable[[Path], None] | None = None,
    ) -> None:
        """Launch the attempt. If its scores are in its output, `on_scores_pipe` first gets the path of that pipe."""
        self.folder = AttemptFolder(Path(tempfile.mkdtemp(dir=host.scratch, prefix="")))
        self.log = log
        self.host = host
        self.files = job.files
        self.workdir = job.code.directory if SANDBOX_VARIABLE in job.code.env else job.files
        self.lines = 0
        """How many lines it has printed. Each redraw of a progress bar counts as one."""
        if any(isinstance(place, Remote) for place in (job.checkpoints, *dict(job.resume_from).values())):
            # Checkpoints are not staged in the scratch folder, which may be on a small disk.
            job = replace(job, staging=Path(tempfile.mkdtemp(prefix="tunekit-")))
        self._job = job
        self._strangers: list[Wire] = []
        """Connections that have not said yet which rank they are of."""
        self._wires: dict[int, Wire] = {}
        """The connection of each rank."""
        self._children: list[Wire] = []
        """Further processes of one rank that have asked for the trial."""
        self._reporting_child: Wire | None = None
        self._ranks: dict[int, psutil.Process] = {}
        self._running = set(range(job.ranks))
        """The ranks that have not exited."""
        self.folder.job.write_bytes(pickle.dumps(job))
        self.folder.stacks.touch()
        self._beats = _shared_counters(self.folder.beats)
        self._output = _open_a_pipe(self.folder.output)
        if on_scores_pipe and job.code.command and not job.code.command.metrics:
            on_scores_pipe(self.folder.output)
        self._listener = listen(self.folder.socket)
        for launch in self._launches(self._plain_launch(spawn)):
            host.launch(launch)

    def poll(self, seconds: float, also: Sequence[Readable] = ()) -> list[Any]:
        """Wait until the attempt or one of `also` has something to read, and return what the attempt has said.

        The last message is `Exited` once its process is gone.
        """
        return [message for _, message in self._hear(seconds, also)]

    def reply(self, answer: object) -> None:
        """Answer the question of the process that reports for the trial."""
        if wire := self._reporting_child or self._wires.get(0):
            wire.try_send(answer)

    def missing_objective(self) -> str:
        """Return a better fix than the usual one, if there is one, for an attempt that has ended with no score."""
        return ""

    def beats(self) -> Beats:
        return Beats(*self._beats[:TURNS])

    def turns(self) -> int:
        """Return how many turns its loop has made. It counts them in shared memory, which costs it no message."""
        return self._beats[TURNS]

    def want_attention(self, is_wanted: bool) -> None:
        """Set the flag in shared memory that makes the loop check in with the supervisor after its present turn."""
        self._beats[ATTENTION] = is_wanted

    def processes(self) -> list[psutil.Process]:
        """Return all of its processes, with the ranks first."""
        order = {process: rank for rank, process in self._ranks.items()}
        return sorted(self.host.processes(), key=lambda process: order.get(process, self._job.ranks))

    def stacks(self) -> Stacks:
        return read_stacks(self.processes(), self.folder, self._job.code.directory)

    def stacks_of(self, pids: set[int]) -> Stacks:
        """Return the stacks of these processes and the ranks, or else of the first few.

        The watchdog reads them again and again in a silence, to see whether the trial is inside a training step. For
        that, reading every process would be too slow.
        """
        tree, ranks = self.processes(), self._ranks.values()
        chosen = [process for process in tree if process.pid in pids or process in ranks] or tree[:_FIRST_FEW]
        stacks = read_stacks(chosen, self.folder, self._job.code.directory)
        return replace(stacks, threads=[thread for thread in stacks.threads if thread.frames])

    def ask_to_stop(self) -> None:
        """Raise `StopTrial` in the training code, so that its `finally` blocks run."""
        processes.send(self._ranks.values(), STOP_SIGNAL, signal.SIGCONT)

    def destroy(self) -> list[psutil.Process]:
        """Terminate, then kill, whatever is left of the attempt, and remove its sockets and temporary folders.

        Return the processes that even SIGKILL did not end, so that the user can be warned of them.
        """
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

    def _plain_launch(self, spawn: bool) -> Launch:
        """Return the launch of one process of Python code: a fork, or under `spawn` a new interpreter."""
        code = self._job.code
        env = {name: os.environ[name] for name in gpus.VISIBILITY_VARIABLES if name in os.environ}
        env |= {ATTEMPT_VARIABLE: str(self.folder.path), **code.env}
        command = processes.python_command("tunekit.entry.main") if spawn else None
        return Launch(
            self.folder, env, command, directory=code.directory, holder=code.holder, staging=self._job.staging
        )

    def _launches(self, launch: Launch) -> list[Launch]:
        """Return the processes to start. Subclasses turn the plain launch into several, or into a program's."""
        return [launch]

    def _hear(self, seconds: float, also: Sequence[Readable] = ()) -> list[tuple[int, Any]]:
        """Wait for anything from the attempt's processes, and return each new message with the rank that sent it."""
        wires = [wire for wire in (*self._wires.values(), *self._strangers, *self._children) if not wire.closed]
        wait_readable([*wires, *self.host.sources(), self._listener, self._output, *also], seconds)
        # Exits are read first and delivered last, so that no last words are missed.
        exits = [end for end in self.host.exits() if end.folder == self.folder and end.rank in self._running]
        self._running -= {end.rank for end in exits}
        while wait_readable([self._listener], 0):
            self._strangers.append(Wire(self._listener.accept()[0]))
        self._pump_output()
        heard = self._hear_children() + self._hear_ranks() + self._hear_strangers()
        return heard + [(end.rank, end) for end in exits]

    def _hear_children(self) -> list[tuple[int, Any]]:
        """Read the children's messages. Once the one that reports has gone, another may take its place."""
        heard = []
        for wire in self._children:
            heard += self._from_a_child(wire, wire.drain())
        self._children = [wire for wire in self._children if not wire.closed]
        if self._reporting_child not in self._children:
            self._reporting_child = None
        return heard

    def _hear_ranks(self) -> list[tuple[int, Any]]:
        return [(rank, message) for rank, wire in self._wires.items() for message in wire.drain()]

    def _hear_strangers(self) -> list[tuple[int, Any]]:
        """Read the new connections. Each is admitted as a rank or a child once its first message says whose it is."""
        heard = []
        for wire in list(self._strangers):
            if messages := wire.drain():
                self._strangers.remove(wire)
                heard += self._admit(wire, messages)
        return heard

    def _admit(self, wire: Wire, messages: list[Any]) -> list[tuple[int, Any]]:
        """File a new wire as a rank's or a child's, and return its first messages, each with its rank.

        The first process to name a rank is that rank. Later ones are its children.
        """
        hello: Hello = messages[0]
        if hello.rank in self._wires:
            self._children.append(wire)
            return self._from_a_child(wire, messages)
        self._wires[hello.rank] = wire
        if process := processes.find(hello.pid):
            self._ranks[hello.rank] = process
        return [(hello.rank, message) for message in messages]

    def _from_a_child(self, wire: Wire, messages: list[Any]) -> list[tuple[int, Any]]:
        """Pass a child's messages on as rank 0's. Only one child may report at a time, or epochs would count twice."""
        messages = [message for message in messages if not isinstance(message, _ABOUT_A_PROCESS)]
        is_reporting = any(not isinstance(message, Allow | Notice) for message in messages)
        if is_reporting:
            if self._job.ranks > 1 or self._reporting_child not in (None, wire):
                wire.close()
                fix = "Let only one of them report, or set `ranks`, and tunekit starts the processes."
                return [(0, Misused("bad_report", "several of its processes report at once", fix))]
            self._reporting_child = wire
        return [(0, message) for message in messages]

    def _has_exited(self) -> bool:
        """Listen briefly, and tell whether the host has announced the exit of every rank.

        A host that never does so is frozen, and must not be used for another attempt.
        """
        if self._running:
            self._hear(0.01)
        return not self._running

    def _living(self) -> list[psutil.Process]:
        return [process for process in self.processes() if processes.is_alive(process)]

    def _pump_output(self) -> bytes:
        """Move new output to the log, and count its lines for the watchdog. A full pipe would block the training."""
        data = self._output.read(1 << 20) or b""
        self.log.write(data)
        if data:
            self.lines += data.count(b"\n") or data.count(b"\r") or 1
        return data


def _shared_counters(path: Path) -> memoryview:
    """Make the file in which the attempt counts its heartbeats, and return its counters, mapped into memory."""
    with path.open("w+b", buffering=0) as file:
        file.write(bytes(8 * COUNTERS))
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")


def _open_a_pipe(path: Path) -> io.FileIO:
    """Make a named pipe and open it without blocking. It is opened for writing too, so it never reads as closed."""
    os.mkfifo(path)
    return io.FileIO(os.open(path, os.O_RDWR | os.O_NONBLOCK), "rb")
