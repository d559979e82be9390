"""Tell whether an attempt's stacks are inside a usual training step."""

import json
import sysconfig
from collections.abc import Sequence

from tunekit.attempts.stacks import Stacks, is_users
from tunekit.protocol.attempt import AttemptFolder, Frame
from tunekit.standalone.heartbeats import PROFILE_SUFFIX

_PYTHONS_OWN = (sysconfig.get_path("stdlib"), "<frozen")
_LOADERS = ("torch/utils/data/dataloader.py", "torchdata/stateful_dataloader/stateful_dataloader.py")


class StepProfile:
    """What usual steps run: as the attempt's processes have traced it, or as stacks showed while its output flowed."""

    def __init__(self, folder: AttemptFolder) -> None:
        self.pids: set[int] = set()
        """The processes that make steps."""
        self._folder = folder
        self._functions: set[tuple[str, str]] = set()
        self._loop_lines: dict[tuple[str, str], set[int]] = {}
        self._sampled: set[tuple[str, str]] = set()

    def read(self) -> None:
        for path in self._folder.path.glob(f"*{PROFILE_SUFFIX}"):
            profile = json.loads(path.read_text())
            self.pids.add(int(path.name.partition("-")[0]))
            self._functions |= {(file, function) for file, function in profile["functions"]}
            for file, function, line in profile["lines"]:
                self._loop_lines.setdefault((file, function), set()).add(line)
            path.unlink()

    def covers(self, stacks: Stacks) -> bool:
        """Whether every thread that trains is in a step. A rank in a step may be waiting for one that evaluates."""
        threads = [_of_the_step(thread.frames) for thread in stacks.threads if not thread.is_loader]
        training = [frames for frames in threads if any(_function(frame) in self._loop_lines for frame in frames)]
        return bool(training) and all(self._is_usual(frame) for frames in training for frame in frames)

    def sample(self, stacks: Stacks) -> None:
        self._sampled |= _users_functions(stacks)

    def covers_by_samples(self, stacks: Stacks) -> bool:
        return not self._sampled or _users_functions(stacks) <= self._sampled

    def _is_usual(self, frame: Frame) -> bool:
        lines = self._loop_lines.get(_function(frame))
        return frame.line in lines if lines else _function(frame) in self._functions


def _of_the_step(frames: Sequence[Frame]) -> list[Frame]:
    """Whatever a loader does belongs to the step, and Python's own library is only how code waits."""
    loader = max((index for index, frame in enumerate(frames) if frame.file.endswith(_LOADERS)), default=0)
    return [frame for frame in frames[loader:] if not _is_pythons_own(frame.file)]


def _is_pythons_own(file: str) -> bool:
    return file.startswith(_PYTHONS_OWN) and "-packages/" not in file


def _users_functions(stacks: Stacks) -> set[tuple[str, str]]:
    return {_function(frame) for thread in stacks.threads[:1] for frame in thread.frames if is_users(frame)}


def _function(frame: Frame) -> tuple[str, str]:
    return frame.file, frame.function
