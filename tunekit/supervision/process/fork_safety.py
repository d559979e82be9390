"""What an import has done to its process, and whether a fork of that is as good as importing again."""

import fcntl
import os
import random
import stat
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tunekit.store.workdir import original
from tunekit.supervision.process.stacks import is_users_file
from tunekit.system import gpus
from tunekit.system.clock import wait_until
from tunekit.system.files import entries_below

_HARMLESS_THREADS = ("tunekit-forward-probe", "tqdm_monitor")
_FORK_SAFE_LIBRARIES = ("libarrow", "openblas")
"""Their pools start again in a child."""
_RUNTIMES = ("libc.so", "libc-", "libpthread", "libstdc++", "libgcc", "ld-linux")
_SMALLEST_ENTROPY = 2**64


class _Mapping(NamedTuple):
    addresses: range
    modes: str
    file: str


class ImportEffects:
    """Make it before the import. `top` is the trial's mirror, and `alias` its path in the import."""

    def __init__(self, top: str | None, alias: str) -> None:
        self._top, self._alias = top, alias
        self._files, self._descriptors, self._shared = _files_in(top), _descriptors(), _shared_memory()
        self._modules = set(sys.modules)
        self._made: list[str] = []
        """The folders that the user's own modules have made."""
        self._folders: list[str] = []
        self._offsets: dict[int, int] = {}
        self._is_importing = True
        sys.addaudithook(self._on_audit)

    def end(self) -> None:
        self._is_importing = False

    def obstacle(self) -> str:
        """Completes "its import ...", or is empty."""
        found = (*self._in_files(), *self._in_descriptors(), *_in_threads(), *self._in_memory())
        return "has initialised CUDA" if gpus.is_cuda_initialized() else next(iter(found), "")

    def repeat(self) -> None:
        """In a fork, for what its memory does not hold."""
        for folder in self._folders:
            os.makedirs(self._alias + folder, exist_ok=True)
        for descriptor, offset in self._offsets.items():
            os.lseek(descriptor, offset, os.SEEK_SET)

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_importing and event == "os.mkdir" and not os.path.exists(arguments[0]):
            frame = sys._getframe()
            while frame.f_back and frame.f_code.co_name != "<module>":
                frame = frame.f_back
            if is_users_file(original(frame.f_code.co_filename)):
                self._made.append(os.path.abspath(os.fsdecode(arguments[0])))

    def _in_files(self) -> Iterator[str]:
        for path, _ in sorted(_files_in(self._top) - self._files):
            if os.path.isdir(f"{self._top}{path}"):
                self._folders.append(path)
            else:
                yield f"writes {os.path.basename(path)}, which each trial needs a copy of"
        for folder in self._made if self._top else []:
            if not folder.startswith(self._alias) and os.path.isdir(folder) and "__pycache__" not in folder:
                yield f"makes the folder {folder}, which trials would then share"

    def _in_descriptors(self) -> Iterator[str]:
        for descriptor, name in sorted(_descriptors() - self._descriptors):
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISREG(mode) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                self._offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
            elif stat.S_ISREG(mode):
                yield f"leaves {os.path.basename(name)} open for writing"
            elif name not in ("/dev/null", "/dev/urandom"):
                yield "leaves a connection or a pipe open"

    def _in_memory(self) -> Iterator[str]:
        if any(child.status() != psutil.STATUS_ZOMBIE for child in psutil.Process().children()):
            yield "leaves a process running"
        if _shared_memory() - self._shared:
            yield "maps shared memory, in which one trial would change the next one's data"
        for name in sys.modules.keys() - self._modules:
            names = getattr(sys.modules.get(name), "__dict__", {})
            if is_users_file(original(names.get("__file__") or "<string>")):
                unseeded = (key for key, value in names.items() if _may_be_unseeded(value))
                yield from (f"makes the generator `{key}`, which may have no seed" for key in unseeded)


def _may_be_unseeded(value: object) -> bool:
    """All trials would draw the same numbers from it, where they are meant to differ."""
    if not type(value).__module__.startswith("numpy.random"):
        return type(value) is random.Random
    seeds = getattr(getattr(value, "_bit_generator", None), "seed_seq", None)
    return isinstance(entropy := getattr(seeds, "entropy", None), int) and entropy >= _SMALLEST_ENTROPY


def _in_threads() -> Iterator[str]:
    pythons = {thread.native_id: thread for thread in threading.enumerate()}
    pythons[threading.get_native_id()] = threading.current_thread()  # Its `native_id` is from before the fork.
    for thread in pythons.values():
        if thread is not threading.current_thread() and thread.name not in _HARMLESS_THREADS:
            yield f"leaves the thread `{thread.name}` running"
    natives = {native: _libraries_of(native) for native in set(map(int, os.listdir("/proc/self/task"))) - {*pythons}}
    if any("omp" in library for libraries in natives.values() for library in libraries):
        yield "has started an OpenMP pool"
    for native, libraries in natives.items():
        is_safe = any(name in library for library in libraries for name in _FORK_SAFE_LIBRARIES)
        if not is_safe and os.path.exists(f"/proc/self/task/{native}"):
            yield f"leaves a thread of {next(iter(libraries), 'a library')} running"


def _libraries_of(thread: int) -> list[str]:
    """Those on the stack of a thread that waits, and perhaps a stale one. Native threads seldom have a name."""
    code = [each for each in _mappings() if "x" in each.modes and not any(name in each.file for name in _RUNTIMES)]
    call = Path(f"/proc/self/task/{thread}/syscall")
    with suppress(OSError, IndexError, ValueError):  # It keeps running, or has just ended.
        wait_until(lambda: not call.read_text().startswith("running"), 1.0)  # On a busy machine it waits for a core.
        with open("/proc/self/mem", "rb", 0) as memory:
            stack = os.pread(memory.fileno(), 1024, int(call.read_text().split()[-2], 16))
        words = [word for (word,) in struct.iter_unpack("P", stack)]
        return [os.path.basename(each.file) for word in words for each in code if word in each.addresses]
    return []


def _mappings() -> Iterator[_Mapping]:
    with open("/proc/self/maps", errors="replace") as maps:
        for fields in (line.rstrip().split(maxsplit=5) for line in maps):
            if len(fields) == 6:
                yield _Mapping(range(*(int(end, 16) for end in fields[0].split("-"))), fields[1], fields[5])


def _shared_memory() -> set[_Mapping]:
    """Without locks, such as tqdm's. A server is dropped after a kill, which could leave one held."""
    return {each for each in _mappings() if each.modes == "rw-s" and not each.file.startswith("/dev/shm/sem.")}


def _descriptors() -> set[tuple[int, str]]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # That of the listing itself.
            found.add((int(name), os.readlink(f"/proc/self/fd/{name}")))
    return found


def _files_in(top: str | None) -> set[tuple[str, int]]:
    """Each with the time of its last change, unless it is a folder. Links are left out."""
    entries = [each for each in entries_below(top) if each.is_dir() or each.is_file()] if top else []
    return {(each.path.removeprefix(top or ""), 0 if each.is_dir() else each.stat().st_mtime_ns) for each in entries}
