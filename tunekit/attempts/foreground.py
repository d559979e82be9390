"""Start attempts as plain children of this process. With `echo` they share its terminal, so a debugger works."""

import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import psutil

from tunekit.attempts.environment import foreground_environment
from tunekit.entry.launch import Exited, Launch
from tunekit.protocol.attempt import Code
from tunekit.protocol.plan import Placement
from tunekit.system import processes
from tunekit.system.files import make_scratch
from tunekit.system.wire import Readable
from tunekit.workspace.namespace import command_inside


class Foreground:
    """Runs attempts without a fork server, for `check` and `rerun`. It is both the `Hosts` and their one `Host`.

    `command` starts the process of an attempt of Python code. A program brings its own.
    """

    def __init__(self, placement: Placement, command: list[str], env: dict[str, str]) -> None:
        processes.adopt_orphans()
        self.scratch = make_scratch()
        self._env = foreground_environment(placement.threads) | env
        self._command = command
        self._echo = placement.echo
        self._children: dict[subprocess.Popen[bytes], Launch] = {}

    def host(self, keep_waiting: Callable[[], bool], code: Code) -> "Foreground":
        return self

    def launch(self, launch: Launch) -> None:
        """Start one process of an attempt, inside the attempt's mount namespace if it has one."""
        # A program's output may hold its reports, so it has to pass through the supervisor.
        uses_the_terminal = self._echo and not launch.command
        with launch.folder.output.open("wb") as pipe:
            output = None if uses_the_terminal else pipe
            child = subprocess.Popen(
                command_inside(launch.holder, launch.directory or Path(), launch.command or self._command),
                cwd=launch.directory,
                env=self._env | launch.env,
                stdin=subprocess.DEVNULL if launch.rank else None,
                stdout=output,
                stderr=output,
            )
        self._children[child] = launch

    def sources(self) -> list[Readable]:
        return []

    def exits(self) -> list[Exited]:
        """Return the exits of the attempt's processes. Without a reaper to announce them, the children are polled."""
        return [
            Exited(launch.folder, child.returncode, launch.rank)
            for child, launch in self._children.items()
            if child.poll() is not None
        ]

    def processes(self) -> list[psutil.Process]:
        """Return the attempt's processes, for the supervisor to measure and to kill.

        They are this process's descendants, less those that only hold a mount namespace open.
        """
        holders = {launch.holder for launch in self._children.values()}
        return [process for process in processes.descendants(psutil.Process()) if process.pid not in holders]

    def unmet_needs(self) -> str:
        return ""

    def release(self, is_orderly: bool) -> None:
        self._children.clear()

    def close(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
