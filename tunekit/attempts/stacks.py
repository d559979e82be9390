"""What the stacks of an attempt show: where it is, in the user's own code, and what it is waiting for."""

import ast
import os
import re
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from tunekit.protocol.attempt import Frame
from tunekit.watchdog import diagnoses
from tunekit.workspace.paths import original

MAIN_THREAD = "MainThread"
_MOST_FRAMES = 40
_PACKAGE = str(Path(__file__).parents[1])
_LIBRARY_ROOTS = (sysconfig.get_path("stdlib"), f"{_PACKAGE}/", "<frozen", "<string>")
_NOT_THE_USERS = r"/(site|dist)-packages/|/sitecustomize\.py$"
_TOKENIZER = re.compile("tokeniz|encode_batch")
_COMPILER = re.compile(r"torch/_dynamo/convert_frame|torch/_inductor/compile_fx|triton/compiler/|jax/_src/compiler")
_STORAGE = re.compile(r"tunekit/store/(checkpoints|remote)\.py$")
_TRACEBACK_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_FAULTHANDLER_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


@dataclass(frozen=True)
class ThreadStack:
    process: str
    """The name of its process, which is empty for the main one."""
    thread: str
    frames: Sequence[Frame]
    """Its frames, innermost first."""
    is_loader: bool = False


@dataclass(frozen=True)
class Stacks:
    threads: Sequence[ThreadStack]
    root: Path
    remark: str = ""
    """Which ranks the others are waiting for, if any."""

    def diagnosis(self) -> diagnoses.Diagnosis | None:
        """Return the known kind of hang that these stacks show, if any, so that the incident can name a fix."""
        if any(map(self._is_a_loader_in_a_tokenizer, self.threads)):
            return diagnoses.FROZEN_TOKENIZER
        if self.remark:
            return diagnoses.ABSENT_RANK
        if any(map(_waits_for_loader, self.threads)):
            return diagnoses.WAITING_FOR_LOADER
        return None

    @property
    def main_frames(self) -> Sequence[Frame]:
        """The frames of the first thread, which runs the training code."""
        return self.threads[0].frames if self.threads else ()

    @property
    def is_compiling(self) -> bool:
        return any(_COMPILER.search(frame.file) for thread in self.threads for frame in thread.frames)

    @property
    def is_waiting_for_storage(self) -> bool:
        """Whether tunekit itself is reading or writing a checkpoint, and has not called the user's code from there.

        A slow disk or bucket then counts as a sign of life, as it is no fault of the training code.
        """
        innermost = takewhile(lambda frame: not is_users(frame), self.main_frames)
        return any(_STORAGE.search(frame.file) for frame in innermost)

    @property
    def is_in_a_finally_block(self) -> bool:
        """Whether the user's code is cleaning up. A hang there cuts no saving or testing short, and earns no retry."""
        return any(_is_in_a_finally_block(frame) for frame in self.main_frames if is_users(frame))

    def location(self) -> str:
        """Return the user's innermost line, in the thread that the others are waiting for.

        If no thread is in the user's code, it is the innermost line of any code.
        """
        threads = [thread for thread in self.threads if thread.frames]
        if self.threads and _waits_for_loader(self.threads[0]):
            threads.sort(key=lambda thread: not thread.is_loader)
        for thread in threads:
            if frame := next(filter(is_users, thread.frames), None):
                line = self._line(frame)
                return f"{line} ({thread.process})" if thread.process else line
        return self._line(threads[0].frames[0]) if threads else ""

    def text(self) -> str:
        """Return all the stacks as an incident shows them, with a mark at the user's own frames."""
        lines = []
        for thread in self.threads:
            lines.append(", ".join(filter(None, [thread.process or "main process", thread.thread])))
            for frame in thread.frames[:_MOST_FRAMES]:
                mark = ">" if is_users(frame) else " "
                lines.append(f"  {mark} {self._line(frame)}")
        return "\n".join(lines)

    def _is_a_loader_in_a_tokenizer(self, thread: ThreadStack) -> bool:
        """Tell whether a DataLoader's worker is in a tokenizer, whose threads are known to freeze after a fork."""
        if not thread.is_loader or thread.thread != MAIN_THREAD:
            return False
        return any(_TOKENIZER.search(self._line(frame)) for frame in thread.frames[:10])

    def _line(self, frame: Frame) -> str:
        """Describe a frame, with its file's path as short as it can be: from the project's folder or the library's."""
        file = original(os.path.normpath(frame.file)).rpartition("site-packages/")[2]
        project = original(f"{self.root}/").removesuffix("/")
        for folder in (project, sysconfig.get_path("stdlib"), Path(_PACKAGE).parent):
            file = file.removeprefix(f"{folder}/")
        return f"{file}:{frame.line} in {frame.function}"


def _waits_for_loader(thread: ThreadStack) -> bool:
    """Tell whether the thread is in the function in which torch's DataLoader waits for a worker's batch."""
    return any(frame.function == "_try_get_data" for frame in thread.frames)


def _is_in_a_finally_block(frame: Frame) -> bool:
    """Tell whether the frame's line is inside a `finally` block. A stack does not show that, so the file is parsed."""
    try:
        tree = ast.parse(Path(frame.file).read_bytes())
    except (OSError, SyntaxError):
        return False  # It is a notebook's cell, or is being edited.
    blocks = (node.finalbody for node in ast.walk(tree) if isinstance(node, ast.Try) and node.finalbody)
    return any(block[0].lineno <= frame.line <= (block[-1].end_lineno or 0) for block in blocks)


def is_users(frame: Frame) -> bool:
    """Tell whether a frame is of the user's own code, and not of a library, of Python or of tunekit."""
    return is_users_file(original(frame.file))


def is_users_file(file: str) -> bool:
    return not file.startswith(_LIBRARY_ROOTS) and not re.search(_NOT_THE_USERS, file)


def frames_in(text: str) -> list[Frame]:
    """Return the frames in what faulthandler has written, in its order, which is innermost first."""
    return [Frame(file, int(line), name) for file, line, name in _FAULTHANDLER_FRAME.findall(text)]


def traceback_frames(text: str) -> list[Frame]:
    """Return the frames of a printed traceback, innermost first."""
    return [Frame(file, int(line), name) for file, line, name in reversed(_TRACEBACK_FRAME.findall(text))]
