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
"""The first counters. An optimizer's steps count from any thread."""
BEATS, PROFILE_SUFFIX = "beats", ".profile"
"""Files in the attempt's folder. A profile's name begins with its process's id."""

_TRACED_STEPS = 3
_QUICK_STEPS, _SLOW_STEPS, _SLOW_SECONDS = 190, 20, 60.0
"""The first trace comes after so many steps, so that it costs next to nothing and warm-up is over."""
_SECONDS_BETWEEN_TRACES = 600.0


class Heartbeats:
    def __init__(self, folder: str) -> None:
        self.on_attach: list[Callable[[], None]] = []
        self._trace: _Trace | None = None
        self.attach(folder)

    def attach(self, folder: str) -> None:
        """From now on, count for the attempt of this folder."""
        with open(os.path.join(folder, BEATS), "r+b") as file:
            self.counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        self.training_thread = main_thread().ident
        self._folder = folder
        self._schedules: dict[object, _Schedule] = {}
        self.stop_tracing()
        for action in self.on_attach:
            action()

    def heartbeat(self) -> None:
        if get_ident() == self.training_thread:
            self.counters[HEARTBEATS] += 1
            self.step_ended("heartbeat")
        else:
            self.counters[BACKGROUND_BEATS] += 1

    def step_ended(self, source: object) -> None:
        """A step lasts from one call to the next with the same `source`, such as one of several optimizers."""
        schedule = self._schedules.get(source) or self._schedules.setdefault(source, _Schedule())
        if (trace := self._trace) and trace.source == (source, get_ident()):
            if trace.end_step(sys._getframe(1)):
                self.stop_tracing()
                self._write(trace.profile())
        elif trace and trace.has_lasted(schedule):
            self.stop_tracing()  # Its source has stopped, and the other steps must not stay slow.
        elif schedule.is_due() and sys.gettrace() is None:  # A debugger or a coverage tool keeps its place.
            schedule.postpone()
            self._trace = _Trace((source, get_ident()), sys._getframe(1))

    def stop_tracing(self) -> None:
        if self._trace and self._trace.source[1] == get_ident():
            self._trace.stop()
            self._trace = None

    def _write(self, profile: dict[str, Any]) -> None:
        draft = os.path.join(self._folder, f"{os.getpid()}-{time.monotonic_ns()}")
        try:
            with open(draft, "w") as file:
                json.dump(profile, file)
            os.rename(draft, draft + PROFILE_SUFFIX)
        except OSError as error:
            print(f"tunekit cannot record this trial's usual step, so a hang is found later: {error}", file=sys.stderr)


class _Schedule:
    """When the steps of one source are traced."""

    def __init__(self) -> None:
        self._steps, self._is_first = 0, True
        self._not_before = time.monotonic() + _SLOW_SECONDS

    def is_due(self) -> bool:
        self._steps += 1
        is_quick = self._is_first and self._steps >= _QUICK_STEPS
        return is_quick or (self._steps >= _SLOW_STEPS and time.monotonic() >= self._not_before)

    def postpone(self) -> None:
        self._steps, self._is_first = 0, False
        self._not_before = time.monotonic() + _SECONDS_BETWEEN_TRACES


class _Trace:
    """Records the functions that steps call, and the lines that they run in the frames of the loop itself."""

    def __init__(self, source: tuple[object, int], frame: FrameType) -> None:
        self.source = source
        self._frames = _stack(frame)
        self._steps: list[set[tuple[str, str, int]]] = [set()]
        self._other_steps: Counter[_Schedule] = Counter()
        for each in self._frames:
            each.f_trace = self._on_line
        sys.settrace(self._on_call)

    def end_step(self, frame: FrameType) -> bool:
        """Returns whether the trace is complete."""
        stack = _stack(frame)
        self._frames = [each for each in self._frames if each in stack]
        self._steps[-1].update((*_function(each), line) for each in self._frames for line in (0, each.f_lineno))
        self._steps.append(set())
        self._other_steps.clear()
        return len(self._steps) > _TRACED_STEPS

    def has_lasted(self, other: _Schedule) -> bool:
        self._other_steps[other] += 1
        return self._other_steps[other] > _QUICK_STEPS

    def stop(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def profile(self) -> dict[str, Any]:
        """What most of the traced steps did, as one of them may have evaluated or saved. Line 0 stands for a call."""
        counts = Counter(entry for step in self._steps for entry in step)
        usual = [entry for entry, count in counts.items() if 2 * count > _TRACED_STEPS]
        loop = {_function(frame) for frame in self._frames}
        return {
            "functions": [entry[:2] for entry in usual if not entry[2]],
            "lines": [entry for entry in usual if entry[2] and entry[:2] in loop],
        }

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        self._steps[-1].add((frame.f_code.co_filename, frame.f_code.co_name, 0))
        return self._on_line if frame in self._frames else None  # A generator is called anew at each turn.

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        self._steps[-1].add((frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno))
        return self._on_line


def _stack(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _function(frame: FrameType) -> tuple[str, str]:
    return frame.f_code.co_filename, frame.f_code.co_name
