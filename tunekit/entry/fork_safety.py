"""Tell whether a fork of a process that has imported the training code can work.

A fork has the memory of its parent, but only one of its threads, and none of its processes or its CUDA context.
"""

import os
import struct
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from itertools import chain
from pathlib import Path

import psutil

from tunekit.system import gpus
from tunekit.system.clock import wait_until
from tunekit.workspace.paths import original

_HARMLESS_THREADS = ("tunekit-forward-probe", "tqdm_monitor")
_FORK_SAFE_LIBRARIES = ("libarrow", "openblas")
"""The thread pools of these libraries start again in a child."""
# Every thread's stack has addresses in these, so they do not tell whose thread it is.
_RUNTIMES = ("libc.so", "libc-", "libpthread", "libstdc++", "libgcc", "ld-linux")


def obstacle_to_a_fork() -> str:
    """Say why this process cannot be forked, in words that complete "the import ...". The text is empty if it can."""
    if gpus.is_cuda_initialized():
        return "has initialised CUDA"
    if any(child.status() != psutil.STATUS_ZOMBIE for child in psutil.Process().children()):
        return "leaves a process running"
    if _has_a_temporary_folder():
        return "makes a temporary folder, which the first trial's exit removes"
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.name not in _HARMLESS_THREADS:
            return f"leaves the thread `{thread.name}` running"
    if sys.platform != "linux":
        return ""
    return _obstacle_in_mappings() or _obstacle_in_native_threads()


def _has_a_temporary_folder() -> bool:
    """Tell whether a `TemporaryDirectory` is alive. The first trial's exit would remove it from under later ones."""
    finalizers = list(weakref.finalize._registry.values())  # type: ignore[attr-defined]
    return any(each.atexit and isinstance(each.weakref(), tempfile.TemporaryDirectory) for each in finalizers)


def _obstacle_in_mappings() -> str:
    """Name a file of the working folder that is mapped for writing. A fork would write to the first trial's copy."""
    for mapping in psutil.Process().memory_maps(grouped=False):
        writes_to_its_file = mapping.perms.startswith("rw") and mapping.perms.endswith("s")
        if writes_to_its_file and original(mapping.path) != mapping.path:
            return f"maps {os.path.basename(mapping.path)} into memory for writing"
    return ""


def _obstacle_in_native_threads() -> str:
    """Name a thread that a library has started outside Python, unless that library is known to survive a fork."""
    all_threads = set(map(int, os.listdir("/proc/self/task")))
    python_threads = {threading.get_native_id(), *(thread.native_id for thread in threading.enumerate())}
    libraries_by_thread = {thread: _libraries_of(thread) for thread in all_threads - python_threads}
    if any("omp" in library for library in chain.from_iterable(libraries_by_thread.values())):
        return "has started an OpenMP pool"
    for thread, libraries in libraries_by_thread.items():
        if not any(map(_is_fork_safe, libraries)) and os.path.exists(f"/proc/self/task/{thread}"):
            return f"leaves a thread of {next(iter(libraries), 'a library')} running"
    return ""


def _is_fork_safe(library: str) -> bool:
    return any(name in library for name in _FORK_SAFE_LIBRARIES)


def _libraries_of(thread: int) -> list[str]:
    """Return the libraries whose addresses are on a waiting thread's stack, as native threads seldom have a name."""
    call = Path(f"/proc/self/task/{thread}/syscall")
    with suppress(OSError, IndexError, ValueError):  # It keeps running, or has just ended.
        wait_until(lambda: not call.read_text().startswith("running"), 1.0)  # On a busy machine it waits for a core.
        stack_pointer = int(call.read_text().split()[-2], 16)
        with open("/proc/self/mem", "rb", 0) as memory:
            stack = os.pread(memory.fileno(), 1024, stack_pointer)
        libraries = _code_of_libraries()
        words = (word for (word,) in struct.iter_unpack("P", stack))
        return [name for word in words for addresses, name in libraries if word in addresses]
    return []


def _code_of_libraries() -> list[tuple[range, str]]:
    """Return the addresses at which the machine code of each loaded library lies, with the library's name.

    An address on a thread's stack then tells which library the thread belongs to.
    """
    found = []
    for mapping in psutil.Process().memory_maps(grouped=False):
        if "x" in mapping.perms and not any(name in mapping.path for name in _RUNTIMES):
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            found.append((range(start, end), os.path.basename(mapping.path)))
    return found
