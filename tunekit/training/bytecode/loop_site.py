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

from tunekit.training.bytecode.statements import line_number


class LoopSite:
    """The place in the training code that has asked for an epoch."""

    def __init__(self, frame: FrameType) -> None:
        """Find the `for` statement behind `frame`, which is the caller of the loop's iterator."""
        frame = _outside_the_wrappers(frame)
        self._lines = _loop_lines(frame.f_code, frame.f_lasti)
        self._thread = threading.get_ident()
        # A reference would keep a function's locals alive. A generator needs one, as it is off the stack at a yield.
        self._key = id(frame), frame.f_code
        self._generator = frame if frame.f_code.co_flags & inspect.CO_GENERATOR else None

    def is_left(self) -> bool:
        """Tell whether the code is now outside its `for` statement. Code that calls `next` itself never is."""
        if not self._lines:
            return False
        frame = self.frame()
        return frame is None or frame.f_lineno not in self._lines

    def frame(self) -> FrameType | None:
        """Return the frame that runs the loop, unless its function has returned.

        It is looked up on the stack each time, since a reference to it would keep the function's variables alive.
        """
        frame = self._generator or sys._current_frames().get(self._thread)
        while frame and (id(frame), frame.f_code) != self._key:
            frame = frame.f_back
        return frame


def is_leaving_on_purpose(frame: FrameType | None) -> bool:
    """Tell whether `frame` is dropping the loop's iterator by `break` or `return`, rather than by an exception.

    The instruction that drops it on purpose is one that cannot raise. A `break` completes the trial, whereas an
    exception may yet fail it.
    """
    while frame:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER"):
            return True
        if not _is_wrapper(frame):
            break
        frame = frame.f_back
    return False


def _outside_the_wrappers(frame: FrameType) -> FrameType:
    """Go outwards past frames that only pass the epochs on. The training function is none, even if it yields."""
    while _is_wrapper(frame) and frame.f_back:
        is_the_training_function = frame.f_back.f_globals.get("__name__") == "tunekit.entry.forms"
        if is_the_training_function:
            break
        frame = frame.f_back
    return frame


def _is_wrapper(frame: FrameType) -> bool:
    """Tell whether this frame is an iterator's, and so may only pass the epochs on, as tqdm does."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"


@cache
def _loop_lines(code: CodeType, offset: int) -> range:
    """Return the lines of the `for` statement that takes its next item at this offset. Without one, return none."""
    instructions = list(dis.get_instructions(code))
    head = next(each for each in reversed(instructions) if each.offset <= offset)
    if head.opname != "FOR_ITER":
        return range(0)
    body = range(head.offset, head.argval)
    inside = [each for each in instructions if _belongs_to(body, each)]
    lines = list(filter(None, map(line_number, inside)))
    return range(min(lines), max(lines) + 1)


def _belongs_to(body: range, instruction: dis.Instruction) -> bool:
    """Tell whether the instruction is a part of the loop that has these offsets.

    From Python 3.12, its `except` blocks lie at the function's end, and jump back into the body.
    """
    jumps_back_into_it = instruction.opname.startswith("JUMP_BACK") and instruction.argval in body
    return instruction.offset in body or jumps_back_into_it
