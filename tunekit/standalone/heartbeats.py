"""Show the supervisor that training goes on, through counters in shared memory, and what a usual step runs.

Now and then a few steps are traced. Their profile lets the watchdog tell a stack that is stuck inside a step from one
that has left the stepping, as for a first validation or a compilation.
"""

from __future__ import annotations

import json
import mmap
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from threading import get_ident, main_thread
from types import FrameType
from typing import Any

STEPS, FORWARD_CALLS, HEARTBEATS, BACKGROUND_BEATS = range(4)
"""The places of the first counters. An optimizer's steps count from any thread."""
BEATS, PROFILE_SUFFIX = "beats", ".profile"
"""Files in the attempt's folder. A profile's name begins with its process's id."""

_TRACED_STEPS = 3
_QUICK_STEPS, _SLOW_STEPS, _SLOW_SECONDS = 190, 20, 60.0
"""The first trace comes after so many steps, so that it costs next to nothing and warm-up is over."""
_SECONDS_BETWEEN_TRACES = 600.0
_CALL = 0
"""In a trace, this line number stands for a call of the function."""


class Heartbeats:
    """Counts one process's signs of progress in a file that its supervisor reads."""

    def __init__(self, folder: str) -> None:
        self.on_attach: list[Callable[[], None]] = []
        self._trace: _Trace | None = None
        self.attach(folder)

    def attach(self, folder: str) -> None:
        """From now on, count for the attempt of this folder.

        A process that was forked from a shared import calls this again, as it belongs to another attempt than its
        parent.
        """
        with open(os.path.join(folder, BEATS), "r+b") as file:
            self.counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        self.training_thread = main_thread().ident
        self._folder = folder
        self._schedules: dict[object, _Schedule] = {}
        self.stop_tracing()
        for action in self.on_attach:
            action()

    def heartbeat(self) -> None:
        """Count a sign of progress. Only one from the training's own thread also ends a step.

        One from another thread counts for less, since such a thread keeps beating while the training is deadlocked.
        """
        if get_ident() == self.training_thread:
            self.counters[HEARTBEATS] += 1
            self.step_ended("heartbeat")
        else:
            self.counters[BACKGROUND_BEATS] += 1

    def step_ended(self, source: object) -> None:
        """Count a step that has ended, and start or finish a trace of a few steps when that is due.

        A step lasts from one call to the next with the same `source`, such as one of several optimizers.
        """
        schedule = self._schedules.get(source)
        if schedule is None:
            schedule = self._schedules.setdefault(source, _Schedule())
        trace = self._trace
        if trace and trace.source == source and trace.thread == get_ident():
            is_complete = trace.end_step(sys._getframe(1))
            if is_complete:
                self.stop_tracing()
                self._write(trace.profile())
        elif trace and trace.is_abandoned_after_a_step_of(schedule):
            self.stop_tracing()  # Its source has stopped, and the other steps must not stay slow.
        elif schedule.count_a_step() and sys.gettrace() is None:  # A debugger or a coverage tool keeps its place.
            schedule.postpone()
            self._trace = _Trace(source, sys._getframe(1))

    def stop_tracing(self) -> None:
        """End the trace if this thread has started it. Python lets no other thread remove its trace function."""
        if self._trace and self._trace.thread == get_ident():
            self._trace.stop()
            self._trace = None

    def _write(self, profile: dict[str, Any]) -> None:
        """Leave the profile for the supervisor. It gets its suffix only once it is whole."""
        draft = os.path.join(self._folder, f"{os.getpid()}-{time.monotonic_ns()}")
        try:
            with open(draft, "w") as file:
                json.dump(profile, file)
            os.rename(draft, draft + PROFILE_SUFFIX)
        except OSError as error:
            print(f"tunekit cannot record this trial's usual step, so a hang is found later: {error}", file=sys.stderr)


class _Schedule:
    """Decides when the steps of one source are traced."""

    def __init__(self) -> None:
        self._steps = 0
        self._is_first = True
        self._not_before = time.monotonic() + _SLOW_SECONDS

    def count_a_step(self) -> bool:
        """Count a step, and tell whether a trace is due.

        The first is due after many quick steps. Any trace is due once its time has come and a few steps have passed.
        """
        self._steps += 1
        if self._is_first and self._steps >= _QUICK_STEPS:
            return True
        return self._steps >= _SLOW_STEPS and time.monotonic() >= self._not_before

    def postpone(self) -> None:
        """Begin the wait for the next trace, as one is starting now.

        Tracing slows the steps, so it is repeated only rarely.
        """
        self._steps = 0
        self._is_first = False
        self._not_before = time.monotonic() + _SECONDS_BETWEEN_TRACES


class _Trace:
    """Records the functions that steps call, and the lines that they run in the frames of the loop itself."""

    def __init__(self, source: object, frame: FrameType) -> None:
        """Start tracing this thread. `frame` is that in which a step has just ended."""
        self.source = source
        self.thread = get_ident()
        self._loop_frames = _stack(frame)
        """The frames that have been on the stack at the end of every step, and so are the training loop's."""
        self._steps: list[set[tuple[str, str, int]]] = [set()]
        """For each step, the file, function and line of all that it has run."""
        self._other_steps: Counter[_Schedule] = Counter()
        for each in self._loop_frames:
            each.f_trace = self._on_line
        sys.settrace(self._on_call)

    def end_step(self, frame: FrameType) -> bool:
        """Finish the record of the step that has ended in this frame, and tell whether enough steps are traced."""
        stack = _stack(frame)
        self._loop_frames = [each for each in self._loop_frames if each in stack]
        for each in self._loop_frames:
            file, function = _function(each)
            self._steps[-1].update([(file, function, _CALL), (file, function, each.f_lineno)])
        self._steps.append(set())
        self._other_steps.clear()
        return len(self._steps) > _TRACED_STEPS

    def is_abandoned_after_a_step_of(self, other: _Schedule) -> bool:
        """Count a step of another source, and tell whether that has made very many since the traced one's last."""
        self._other_steps[other] += 1
        return self._other_steps[other] > _QUICK_STEPS

    def stop(self) -> None:
        """Remove the trace function, unless a debugger has put its own in that place meanwhile."""
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def profile(self) -> dict[str, Any]:
        """Return the functions that a usual step calls, and the lines that it runs in the loop's own frames.

        Only what most of the traced steps did counts, as one of them may have evaluated or saved.
        """
        counts: Counter[tuple[str, str, int]] = Counter()
        for step in self._steps:
            counts.update(step)
        loop = {_function(frame) for frame in self._loop_frames}
        functions, lines = [], []
        for (file, function, line), count in counts.items():
            if 2 * count <= _TRACED_STEPS:
                continue
            if not line:
                functions.append((file, function))
            elif (file, function) in loop:
                lines.append((file, function, line))
        return {"functions": functions, "lines": lines}

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        """Record a call. Python then traces the frame's lines with what this returns, which only the loop's need."""
        self._steps[-1].add((frame.f_code.co_filename, frame.f_code.co_name, _CALL))
        return self._on_line if frame in self._loop_frames else None  # A generator is called anew at each turn.

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        """Record a line that one of the loop's frames runs, and go on tracing that frame."""
        self._steps[-1].add((frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno))
        return self._on_line


def _stack(frame: FrameType | None) -> list[FrameType]:
    """Return the frame and all its callers, innermost first."""
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _function(frame: FrameType) -> tuple[str, str]:
    """Return the file and the name of the function that the frame runs."""
    return frame.f_code.co_filename, frame.f_code.co_name
