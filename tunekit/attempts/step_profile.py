"""Tell whether an attempt's stacks are inside a usual training step.

A silence inside a step is judged by how long steps take. One elsewhere, as in an evaluation or a save, gets more time.
"""

import json
import sysconfig
from collections.abc import Sequence
from itertools import chain

from tunekit.attempts.stacks import Stacks, is_users
from tunekit.protocol.attempt import AttemptFolder, Frame
from tunekit.standalone.heartbeats import PROFILE_SUFFIX

_PYTHONS_OWN = (sysconfig.get_path("stdlib"), "<frozen")
_LOADERS = ("torch/utils/data/dataloader.py", "torchdata/stateful_dataloader/stateful_dataloader.py")


_Function = tuple[str, str]
"""A file, and the name of a function in it."""


class StepProfile:
    """Knows what usual steps run: as the attempt has traced it, or as stacks showed while output flowed."""

    def __init__(self, folder: AttemptFolder) -> None:
        self.pids: set[int] = set()
        """The processes that make steps."""
        self._folder = folder
        self._traced_functions: set[_Function] = set()
        self._loop_lines: dict[_Function, set[int]] = {}
        """For each function that holds a training loop, the lines that a step runs."""
        self._sampled_functions: set[_Function] = set()

    def read(self) -> None:
        """Add the traces that the attempt's processes have written since the last call to what a usual step runs.

        Each file is deleted once it is read. Its name tells which process trains, and so whose stacks matter.
        """
        for path in self._folder.path.glob(f"*{PROFILE_SUFFIX}"):
            profile = json.loads(path.read_text())
            self.pids.add(int(path.name.partition("-")[0]))
            self._traced_functions |= {(file, function) for file, function in profile["functions"]}
            for file, function, line in profile["lines"]:
                self._loop_lines.setdefault((file, function), set()).add(line)
            path.unlink()

    def covers(self, stacks: Stacks) -> bool:
        """Tell whether every thread that trains is in a step. A rank in a step may wait for one that evaluates."""
        threads = [_frames_that_tell(thread.frames) for thread in stacks.threads if not thread.is_loader]
        training = [frames for frames in threads if self._is_in_a_training_loop(frames)]
        return bool(training) and all(map(self._is_usual, chain.from_iterable(training)))

    def sample(self, stacks: Stacks) -> None:
        """Note which of the user's functions are running, at a time when a program is known to be training."""
        self._sampled_functions |= _users_functions(stacks)

    def covers_by_samples(self, stacks: Stacks) -> bool:
        """Tell whether only functions that the samples have shown are running. Without samples, any counts as usual."""
        return not self._sampled_functions or _users_functions(stacks) <= self._sampled_functions

    def _is_in_a_training_loop(self, frames: Sequence[Frame]) -> bool:
        return any(_function(frame) in self._loop_lines for frame in frames)

    def _is_usual(self, frame: Frame) -> bool:
        """Tell whether a step runs this frame. The loop's own function may evaluate too, so there the line decides."""
        if lines := self._loop_lines.get(_function(frame)):
            return frame.line in lines
        return _function(frame) in self._traced_functions


def _frames_that_tell(frames: Sequence[Frame]) -> list[Frame]:
    """Return the frames by which a step is told from other work.

    Whatever a loader calls belongs to the step, and Python's own library is only how code waits, so both are left out.
    """
    loader = max((index for index, frame in enumerate(frames) if frame.file.endswith(_LOADERS)), default=0)
    return [frame for frame in frames[loader:] if not _is_pythons_own(frame.file)]


def _is_pythons_own(file: str) -> bool:
    return file.startswith(_PYTHONS_OWN) and "-packages/" not in file


def _users_functions(stacks: Stacks) -> set[_Function]:
    """Return the user's functions that are running in the main thread."""
    return {_function(frame) for frame in stacks.main_frames if is_users(frame)}


def _function(frame: Frame) -> _Function:
    return frame.file, frame.function
