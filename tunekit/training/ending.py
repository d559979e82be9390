"""End an attempt's process: describe its error for the supervisor, and exit without delay."""

import atexit
import gc
import io
import os
import sys
import threading
import traceback
from contextlib import suppress
from types import TracebackType
from typing import NoReturn

from tunekit.basics.errors import TunekitError
from tunekit.protocol.attempt import Explanation, Frame, Raised
from tunekit.store.remote import StorageOutage
from tunekit.watchdog.diagnoses import STORAGE_FAILED

_CALLERS_OF_THE_USERS_CODE = ("tunekit.", "importlib.", "_frozen_importlib")


def describe(error: BaseException) -> Raised:
    """Return the error as a message for the supervisor. Its traceback is also printed, for the trial's log."""
    trace = _from_the_users_code(error.__traceback__)
    text = "".join(traceback.format_exception(type(error), error, trace))
    with suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))
    frames = [Frame(frame.filename, frame.lineno or 0, frame.name) for frame in traceback.extract_tb(trace)]
    return Raised(
        summary=f"{type(error).__name__}: {error}".removesuffix(": "),
        text=text,
        frames=frames[::-1],
        exit_status=_exit_status(error),
        explanation=_explanation(error),
        is_refusal=type(error) is TunekitError,
    )


def _from_the_users_code(trace: TracebackType | None) -> TracebackType | None:
    """Skip the outer frames by which tunekit has imported or called the user's code. The innermost frame stays.

    The traceback that the user reads then begins in their own file.
    """
    while trace and trace.tb_next:
        module = trace.tb_frame.f_globals.get("__name__", "")
        if not module.startswith(_CALLERS_OF_THE_USERS_CODE):
            break
        trace = trace.tb_next
    return trace


def _exit_status(error: BaseException) -> int | None:
    """Return the status that the code gave to `sys.exit`, or `None` if the error is of another kind.

    As in Python itself, a message in place of a number means 1.
    """
    if not isinstance(error, SystemExit):
        return None
    if isinstance(error.code, int):
        return error.code
    return 1


def _explanation(error: BaseException | None) -> Explanation:
    """Return the first explanation along the chain of causes, as the code may wrap tunekit's error in its own."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, StorageOutage):
            return Explanation(STORAGE_FAILED)
        attached = vars(error).get("tunekit_explanation")
        if isinstance(attached, Explanation):
            return attached
        seen.add(id(error))
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return Explanation()


def exit_quickly(status: int) -> NoReturn:
    """Exit as Python does, but skip the teardown of modules, which takes most of a second with torch."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _flush_all_files()
    finally:
        os._exit(status)


def _flush_all_files() -> None:
    """Flush the files that the code has left open, since `os._exit` would lose what they have buffered."""
    for file in (*gc.get_objects(), sys.stdout, sys.stderr):
        if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(ValueError):  # It is closed already.
                file.flush()
