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
from pathlib import Path

import psutil

from tunekit.system import gpus
from tunekit.system.clock import wait_until
from tunekit.workspace.paths import original

_HARMLESS_THREADS = ("tunekit-forward-probe", "tqdm_monitor")
_FORK_SAFE_LIBRARIES = ("libarrow", "openblas")
"""Their pools start again in a child."""
_RUNTIMES = ("libc.so", "libc-", "libpthread", "libstdc++", "libgcc", "ld-linux")


def obstacle_to_a_fork() -> str:
    """Return what completes "the import ...", or nothing."""
    if gpus.is_cuda_initialized():
        return "has initialised CUDA"
    if any(child.status() != psutil.STATUS_ZOMBIE for child in psutil.Process().children()):
        return "leaves a process running"
    finalizers = list(weakref.finalize._registry.values())  # type: ignore[attr-defined]
    if any(each.atexit and isinstance(each.weakref(), tempfile.TemporaryDirectory) for each in finalizers):
        return "makes a temporary folder, which the first trial's exit removes"
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.name not in _HARMLESS_THREADS:
            return f"leaves the thread `{thread.name}` running"
    return (_file_mapped_for_writing() or _native_threads()) if sys.platform == "linux" else ""


def _file_mapped_for_writing() -> str:
    """A fork opens the working folder's files again, but a mapping would still be of the first trial's file."""
    for mapping in psutil.Process().memory_maps(grouped=False):
        if mapping.perms.startswith("rw") and mapping.perms.endswith("s") and original(mapping.path) != mapping.path:
            return f"maps {os.path.basename(mapping.path)} into memory for writing"
    return ""


def _native_threads() -> str:
    pythons = {threading.get_native_id(), *(thread.native_id for thread in threading.enumerate())}
    natives = {thread: _libraries_of(thread) for thread in set(map(int, os.listdir("/proc/self/task"))) - pythons}
    if any("omp" in library for libraries in natives.values() for library in libraries):
        return "has started an OpenMP pool"
    for thread, libraries in natives.items():
        is_safe = any(name in library for library in libraries for name in _FORK_SAFE_LIBRARIES)
        if not is_safe and os.path.exists(f"/proc/self/task/{thread}"):
            return f"leaves a thread of {next(iter(libraries), 'a library')} running"
    return ""


def _libraries_of(thread: int) -> list[str]:
    """Return the libraries whose addresses are on a waiting thread's stack, as native threads seldom have a name."""
    call = Path(f"/proc/self/task/{thread}/syscall")
    with suppress(OSError, IndexError, ValueError):  # It keeps running, or has just ended.
        wait_until(lambda: not call.read_text().startswith("running"), 1.0)  # On a busy machine it waits for a core.
        with open("/proc/self/mem", "rb", 0) as memory:
            stack = os.pread(memory.fileno(), 1024, int(call.read_text().split()[-2], 16))
        libraries = _code_of_libraries()
        words = (word for (word,) in struct.iter_unpack("P", stack))
        return [name for word in words for addresses, name in libraries if word in addresses]
    return []


def _code_of_libraries() -> list[tuple[range, str]]:
    found = []
    for mapping in psutil.Process().memory_maps(grouped=False):
        if "x" in mapping.perms and not any(name in mapping.path for name in _RUNTIMES):
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            found.append((range(start, end), os.path.basename(mapping.path)))
    return found
