"""Tell whether the training code is still inside the `for` statement that runs its epochs.

Python tells an iterator nothing when a loop is left, unless that drops the last reference to it. So the frame
that runs the loop is inspected. This decides whether a report is a summary, never which state has a score.
"""

import dis
import inspect
import sys
import threading
from functools import cache
from types import CodeType, FrameType


class LoopSite:
    """Where an epoch was asked for. `frame` is the caller of the iterator."""

    def __init__(self, frame: FrameType) -> None:
        while _is_wrapper(frame) and frame.f_back and frame.f_back.f_globals.get("__name__") != "tunekit.entry.forms":
            frame = frame.f_back
        self._lines = _loop_lines(frame.f_code, frame.f_lasti)
        self._thread = threading.get_ident()
        # A reference would keep a function's locals alive. A generator needs one, as it is off the stack at a yield.
        self._key = id(frame), frame.f_code
        self._generator = frame if frame.f_code.co_flags & inspect.CO_GENERATOR else None

    def is_left(self) -> bool:
        """False if that is unknown, as when the code calls `next` itself."""
        frame = self.frame()
        return bool(self._lines) and (frame is None or frame.f_lineno not in self._lines)

    def frame(self) -> FrameType | None:
        """Return the frame that runs the loop, unless its function has returned."""
        frame = self._generator or sys._current_frames().get(self._thread)
        while frame and (id(frame), frame.f_code) != self._key:
            frame = frame.f_back
        return frame


def is_leaving_on_purpose(frame: FrameType | None) -> bool:
    """Whether `frame` is dropping the loop's iterator by `break` or `return`, rather than by an exception.

    The instruction that drops it on purpose is one that cannot raise.
    """
    while frame:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER"):
            return True
        frame = frame.f_back if _is_wrapper(frame) else None
    return False


def _is_wrapper(frame: FrameType) -> bool:
    """Whether it may only pass the epochs on, as tqdm does."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"


@cache
def _loop_lines(code: CodeType, offset: int) -> range:
    """The lines of the `for` statement that takes its next item at this offset, if there is one."""
    instructions = list(dis.get_instructions(code))
    head = next(each for each in reversed(instructions) if each.offset <= offset)
    if head.opname != "FOR_ITER":
        return range(0)
    body = range(head.offset, head.argval)
    # From Python 3.12, `except` blocks lie at the function's end, and jump back into the body.
    inside = [
        each
        for each in instructions
        if each.offset in body or (each.opname.startswith("JUMP_BACK") and each.argval in body)
    ]
    lines = [each.positions.lineno for each in inside if each.positions and each.positions.lineno]
    return range(min(lines), max(lines) + 1)
