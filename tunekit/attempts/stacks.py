"""Read the Python stacks of a process tree from outside, and find the user's own line in them."""

import ast
import json
import os
import re
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import psutil

from tunekit.protocol.attempt import STACK_SIGNAL, AttemptFolder, Frame
from tunekit.system import processes
from tunekit.system.clock import wait_until
from tunekit.watchdog import diagnoses
from tunekit.workspace.paths import original

_SECONDS_PER_PROCESS = 4.0
_SECONDS_IN_ALL = 10.0
_MOST_FRAMES = 40
_PACKAGE = str(Path(__file__).parents[1])
_LIBRARY_ROOTS = (sysconfig.get_path("stdlib"), f"{_PACKAGE}/", "<frozen", "<string>")
_NOT_THE_USERS = r"/(site|dist)-packages/|/sitecustomize\.py$"
_TOKENIZER = re.compile("tokeniz|encode_batch")
_COMPILER = re.compile(r"torch/_dynamo/convert_frame|torch/_inductor/compile_fx|triton/compiler/|jax/_src/compiler")
_STORAGE = re.compile(r"tunekit/store/(checkpoints|remote)\.py$")
_ENTRY_FILES = tuple(f"tunekit/training/{name}.py" for name in ("forms", "integrations/ray_forms", "loading"))
_TRACEBACK_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_FAULTHANDLER_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


@dataclass(frozen=True)
class ThreadStack:
    process: str
    """Empty for the main process."""
    thread: str
    frames: Sequence[Frame]
    """Innermost first."""
    is_loader: bool = False


@dataclass(frozen=True)
class Stacks:
    threads: Sequence[ThreadStack]
    root: Path
    remark: str = ""
    """Which ranks the others are waiting for, if any."""

    def diagnosis(self) -> diagnoses.Diagnosis | None:
        """The known kind of hang that these stacks show, if any."""
        loaders = [thread for thread in self.threads if thread.is_loader and thread.thread == "MainThread"]
        if any(_TOKENIZER.search(self._line(frame)) for thread in loaders for frame in thread.frames[:10]):
            return diagnoses.FROZEN_TOKENIZER
        if self.remark:
            return diagnoses.ABSENT_RANK
        return diagnoses.WAITING_FOR_LOADER if any(map(_waits_for_loader, self.threads)) else None

    @property
    def is_compiling(self) -> bool:
        return any(_COMPILER.search(frame.file) for thread in self.threads for frame in thread.frames)

    @property
    def is_waiting_for_storage(self) -> bool:
        """In tunekit's own reading or writing of a checkpoint, with none of the user's code inside that."""
        inner = (takewhile(lambda frame: not is_users(frame), thread.frames) for thread in self.threads[:1])
        return any(_STORAGE.search(frame.file) for frames in inner for frame in frames)

    @property
    def is_in_a_finally_block(self) -> bool:
        return any(_is_in_a_finally_block(frame) for thread in self.threads[:1] for frame in thread.frames)

    def location(self) -> str:
        """The user's innermost line, in the thread that the others are waiting for."""
        threads = list(self.threads)
        if threads and _waits_for_loader(threads[0]):
            threads.sort(key=lambda thread: not thread.is_loader)
        for thread in threads:
            if frame := next(filter(is_users, thread.frames), None):
                return self._line(frame) + (f" ({thread.process})" if thread.process else "")
        return next((self._line(thread.frames[0]) for thread in threads if thread.frames), "")

    def text(self) -> str:
        lines = []
        for thread in self.threads:
            lines.append(", ".join(filter(None, [thread.process or "main process", thread.thread])))
            frames = thread.frames[:_MOST_FRAMES]
            lines += [f"  {'>' if is_users(frame) else ' '} {self._line(frame)}" for frame in frames]
        return "\n".join(lines)

    def _line(self, frame: Frame) -> str:
        file = original(os.path.normpath(frame.file)).rpartition("site-packages/")[2]
        for prefix in (original(f"{self.root}/")[:-1], sysconfig.get_path("stdlib"), Path(_PACKAGE).parent):
            file = file.removeprefix(f"{prefix}/")
        return f"{file}:{frame.line} in {frame.function}"


def _waits_for_loader(thread: ThreadStack) -> bool:
    return any(frame.function == "_try_get_data" for frame in thread.frames)


def _is_in_a_finally_block(frame: Frame) -> bool:
    try:
        tree = ast.parse(Path(frame.file).read_bytes()) if is_users(frame) else ast.parse("")
    except (OSError, SyntaxError):
        return False  # It is a notebook's cell, or is being edited.
    blocks = (node.finalbody for node in ast.walk(tree) if isinstance(node, ast.Try) and node.finalbody)
    return any(block[0].lineno <= frame.line <= (block[-1].end_lineno or 0) for block in blocks)


def is_users(frame: Frame) -> bool:
    return is_users_file(original(frame.file))


def is_users_file(file: str) -> bool:
    return not file.startswith(_LIBRARY_ROOTS) and not re.search(_NOT_THE_USERS, file)


def frames_in(text: str) -> list[Frame]:
    """From faulthandler's output, in its order."""
    return [Frame(file, int(line), name) for file, line, name in _FAULTHANDLER_FRAME.findall(text)]


def traceback_frames(text: str) -> list[Frame]:
    """From a printed traceback, innermost first."""
    return [Frame(file, int(line), name) for file, line, name in reversed(_TRACEBACK_FRAME.findall(text))]


def read_stacks(
    tree: Sequence[psutil.Process], folder: AttemptFolder, root: Path, names: Mapping[psutil.Process, str] | None = None
) -> Stacks:
    """`tree` has the main process first."""
    give_up = time.monotonic() + _SECONDS_IN_ALL
    threads: list[ThreadStack] = []
    workers = 0
    for index, process in enumerate(tree):
        if not processes.is_alive(process):
            continue
        found = []
        if time.monotonic() < give_up:
            found = _from_py_spy(process) or _from_faulthandler(process, folder, is_main=index == 0)
            found = [(name, frames) for name, frames in found if not _is_the_forward_probe(frames)]
        label = (names or {}).get(process, f"child process {process.pid}" if index else "")
        is_loader = index > 0 and any(frame.function == "_worker_loop" for _, frames in found for frame in frames)
        if is_loader:
            label, workers = f"DataLoader worker {workers}", workers + 1
        threads += [ThreadStack(label, name, _own_part(frames), is_loader) for name, frames in found]
        threads += [] if found else [ThreadStack(label, f"no Python stack: {_command(process)}", [])]
    return Stacks(threads, root)


def _is_the_forward_probe(frames: list[Frame]) -> bool:
    return any(frame.function == "run" and frame.file.endswith("standalone/torch_hooks.py") for frame in frames)


def _own_part(frames: list[Frame]) -> list[Frame]:
    """Drop the frames that a forked process inherited, and those by which tunekit called the user's code."""
    for index, frame in enumerate(frames):
        is_entry = frame.function == "_bootstrap" and "multiprocessing" in frame.file
        if index and (is_entry or frame.file.endswith(_ENTRY_FILES)):
            frames = frames[:index]
            break
    return [frame for frame in frames if not frame.file.startswith("<frozen importlib")]


def _command(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())[:200]
    except psutil.Error as error:
        return str(error)


def _from_py_spy(process: psutil.Process) -> list[tuple[str, list[Frame]]]:
    """Nothing if py-spy is missing or refused, or the process is not Python."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    try:
        # Pausing a process that is already stopped would never return.
        flags = ["--nonblocking"] if process.status() == psutil.STATUS_STOPPED else []
        command = [program or "py-spy", "dump", "--json", "--pid", str(process.pid), *flags]
        done = subprocess.run(command, capture_output=True, timeout=_SECONDS_PER_PROCESS, check=True)
        dump = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.SubprocessError, psutil.Error):
        return []
    dump.sort(key=lambda thread: (thread["thread_name"] or "MainThread") != "MainThread")
    return [
        (
            thread["thread_name"] or "MainThread",
            [Frame(frame["filename"], frame["line"], frame["name"].split(".")[-1]) for frame in thread["frames"]],
        )
        for thread in dump
    ]


def _from_faulthandler(process: psutil.Process, folder: AttemptFolder, is_main: bool) -> list[tuple[str, list[Frame]]]:
    """Asks the process to write its own stacks, which works under a held GIL but not while it is stopped."""
    try:
        with folder.stacks.open(errors="replace") as file:
            file.read()
            start = file.tell()
            processes.send([process], STACK_SIGNAL)
            if wait_until(lambda: folder.stacks.stat().st_size > start, 1.0 if is_main else 0.3):
                time.sleep(0.05)  # It writes a few bytes at a time.
            blocks = file.read().split("\n\n")
    except FileNotFoundError:
        return []
    # faulthandler lists the main thread last.
    stacks = [frames for block in reversed(blocks) if (frames := frames_in(block))]
    return [(f"thread {number}" if number else "MainThread", frames) for number, frames in enumerate(stacks)]
