"""Read the Python stacks of a process tree from outside, within a deadline.

py-spy needs nothing from the process, but the system may refuse it. Then the process is asked to write its own stacks.
"""

import json
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tunekit.attempts.stacks import MAIN_THREAD, Stacks, ThreadStack, frames_in
from tunekit.protocol.attempt import STACK_SIGNAL, AttemptFolder, Frame
from tunekit.system import processes
from tunekit.system.clock import Deadline, wait_until

_SECONDS_PER_PROCESS = 4.0
_SECONDS_IN_ALL = 10.0
_CALLERS_OF_THE_USERS_CODE = (
    "tunekit/entry/forms.py",
    "tunekit/entry/loading.py",
    "tunekit/integrations/ray/trainables.py",
)


class _Thread(NamedTuple):
    name: str
    frames: list[Frame]


def read_stacks(
    tree: Sequence[psutil.Process], folder: AttemptFolder, root: Path, names: Mapping[psutil.Process, str] | None = None
) -> Stacks:
    """Return the stacks of all threads in a tree whose main process is listed first. `names` labels some processes."""
    deadline = Deadline(_SECONDS_IN_ALL)
    stacks: list[ThreadStack] = []
    loaders = 0
    for index, process in enumerate(tree):
        if not processes.is_alive(process):
            continue
        is_main = index == 0
        threads = [] if deadline.passed else _threads_of(process, folder, is_main)
        label = (names or {}).get(process, "" if is_main else f"child process {process.pid}")
        is_loader = not is_main and _is_a_loaders_worker(threads)
        if is_loader:
            label = f"DataLoader worker {loaders}"
            loaders += 1
        stacks += [ThreadStack(label, thread.name, _without_start_up(thread.frames), is_loader) for thread in threads]
        if not threads:
            stacks.append(ThreadStack(label, f"no Python stack: {_command(process)}", []))
    return Stacks(stacks, root)


def _threads_of(process: psutil.Process, folder: AttemptFolder, is_main: bool) -> list[_Thread]:
    """Return a process's threads with the main one first, and without the one that tunekit has started in it.

    That thread watches for forward calls, and would only mislead someone who looks for a hang.
    """
    threads = _from_py_spy(process) or _from_faulthandler(process, folder, is_main)
    return [thread for thread in threads if not _is_the_forward_probe(thread)]


def _is_the_forward_probe(thread: _Thread) -> bool:
    return any(frame.function == "run" and frame.file.endswith("standalone/torch_hooks.py") for frame in thread.frames)


def _is_a_loaders_worker(threads: list[_Thread]) -> bool:
    return any(frame.function == "_worker_loop" for thread in threads for frame in thread.frames)


def _without_start_up(frames: list[Frame]) -> list[Frame]:
    """Drop the frames that a forked process inherited, and those by which tunekit called the user's code.

    What is left is the stack as the user knows it, without frames that have nothing to do with a hang.
    """
    for index, frame in enumerate(frames[1:], 1):
        starts_a_child = frame.function == "_bootstrap" and "multiprocessing" in frame.file
        if starts_a_child or frame.file.endswith(_CALLERS_OF_THE_USERS_CODE):
            frames = frames[:index]
            break
    return [frame for frame in frames if not frame.file.startswith("<frozen importlib")]


def _command(process: psutil.Process) -> str:
    """Return a process's command line, which is all that an incident can show of one without a Python stack."""
    try:
        return " ".join(process.cmdline())[:200]
    except psutil.Error as error:
        return str(error)


def _from_py_spy(process: psutil.Process) -> list[_Thread]:
    """Read a process's threads with py-spy. There are none if it is missing or refused, or the process is no Python."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    command = [program, "dump", "--json", "--pid", str(process.pid)]
    try:
        if process.status() == psutil.STATUS_STOPPED:
            command.append("--nonblocking")  # Pausing a process that is already stopped would never return.
        done = subprocess.run(command, capture_output=True, timeout=_SECONDS_PER_PROCESS, check=True)
        dump = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.SubprocessError, psutil.Error):
        return []
    return sorted(map(_thread_in_a_dump, dump), key=lambda thread: thread.name != MAIN_THREAD)


def _thread_in_a_dump(entry: dict[str, Any]) -> _Thread:
    frames = [Frame(frame["filename"], frame["line"], frame["name"].split(".")[-1]) for frame in entry["frames"]]
    return _Thread(entry["thread_name"] or MAIN_THREAD, frames)


def _from_faulthandler(process: psutil.Process, folder: AttemptFolder, is_main: bool) -> list[_Thread]:
    """Ask the process to write its own stacks, which works under a held GIL but not while it is stopped."""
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
    stacks = filter(None, map(frames_in, reversed(blocks)))
    return [_Thread(f"thread {number}" if number else MAIN_THREAD, frames) for number, frames in enumerate(stacks)]
