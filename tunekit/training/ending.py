"""End an attempt's process: describe its error for the supervisor, and exit without delay."""

import atexit
import gc
import io
import os
import sys
import threading
import traceback
from contextlib import suppress
from typing import NoReturn

from tunekit.basics.errors import TunekitError
from tunekit.protocol.attempt import Explanation, Frame, Raised
from tunekit.store.remote import StorageOutage
from tunekit.watchdog.diagnoses import STORAGE_FAILED


def describe(error: BaseException) -> Raised:
    trace = error.__traceback__
    while trace and trace.tb_next and _is_ours(trace.tb_frame.f_globals.get("__name__", "")):
        trace = trace.tb_next
    text = "".join(traceback.format_exception(type(error), error, trace))
    with suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))
    frames = [Frame(frame.filename, frame.lineno or 0, frame.name) for frame in traceback.extract_tb(trace)]
    status = (error.code if isinstance(error.code, int) else 1) if isinstance(error, SystemExit) else None
    summary = f"{type(error).__name__}: {error}".removesuffix(": ")
    return Raised(summary, text, frames[::-1], status, None, _explanation(error), type(error) is TunekitError)


def _explanation(error: BaseException | None) -> Explanation:
    """The first along the chain of causes, as the code or its framework may wrap tunekit's error in its own."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, StorageOutage):
            return Explanation(STORAGE_FAILED)
        if isinstance(found := vars(error).get("tunekit_explanation"), Explanation):
            return found
        seen.add(id(error))
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return Explanation()


def _is_ours(module: str) -> bool:
    return module.startswith(("tunekit.", "importlib.", "_frozen_importlib"))


def exit_quickly(status: int) -> NoReturn:
    """What Python does at exit, less the teardown of modules, which takes most of a second with torch."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for file in (*gc.get_objects(), sys.stdout, sys.stderr):
            if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                with suppress(ValueError):  # Already closed.
                    file.flush()
    finally:
        os._exit(status)
