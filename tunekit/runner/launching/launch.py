"""One run of a launch command, such as `srun`, with the worker that it starts.

A signal does not reach a worker behind `ssh`, and makes `srun` kill it. So a worker is dismissed by removing its permit
from the search folder. The command is signalled only if its worker has not joined, or does not leave.
"""

import os
import secrets
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tunekit.store.folder import SearchFolder
from tunekit.system import processes
from tunekit.system.clock import Deadline

SECONDS_TO_LEAVE, SECONDS_AFTER_SIGTERM = 4.0, 2.0
_LINES_SHOWN, _BYTES_READ = 10, 2000


def command_line(command: str, folder: SearchFolder, name: str) -> list[str]:
    """Return the launch command followed by the worker's, which names this Python and so needs no `PATH`."""
    words = shlex.split(command)
    worker = [sys.executable, "-P", "-m", "tunekit", "worker", str(folder.path.absolute()), "--launch", name]
    # `ssh` joins its words, and the other host's shell splits them again.
    goes_through_a_shell = any(Path(word).name == "ssh" for word in words)
    return [*words, *(map(shlex.quote, worker) if goes_through_a_shell else worker)]


class Launch:
    def __init__(self, command: str, folder: SearchFolder, directory: Path, log: Path) -> None:
        """Run the command in `directory`, and add its output to `log`. Raise `OSError` if it cannot be started."""
        self.name = secrets.token_hex(4)
        self._permit, self._log = folder.permit(self.name), log
        self._until_sigterm: Deadline | None = None
        self._until_the_kill: Deadline | None = None
        self._permit.touch(0o600)
        with log.open("ab") as output:
            self._start_of_its_output = output.tell()
            self._popen = subprocess.Popen(
                command_line(command, folder, self.name),
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=processes.terminate_with_parent,
            )
        self._process = psutil.Process(self._popen.pid)

    @property
    def is_dismissed(self) -> bool:
        return self._until_sigterm is not None

    def dismiss(self, has_joined: bool) -> None:
        """Begin to end it. `poll` takes the later steps."""
        if not self.is_dismissed:
            self._remove_the_permit()
            self._until_sigterm = Deadline(SECONDS_TO_LEAVE if has_joined else 0.0)

    def poll(self) -> int | None:
        """Return the command's exit status once it has ended, and press a dismissed one to do so."""
        if (status := self._popen.poll()) is not None:
            self._remove_the_permit()
        elif self._until_the_kill:
            if self._until_the_kill.passed:
                processes.send(processes.session_of(self._process), signal.SIGKILL)
        elif self._until_sigterm and self._until_sigterm.passed:
            self._until_the_kill = Deadline(SECONDS_AFTER_SIGTERM)
            # The whole group gets it, as the command may be a script around `srun`.
            with suppress(OSError):
                os.killpg(self._popen.pid, signal.SIGTERM)
        return status

    def last_output(self) -> str:
        """Return the last lines that the command and its worker have printed."""
        try:
            with self._log.open("rb") as log:
                log.seek(max(self._start_of_its_output, os.fstat(log.fileno()).st_size - _BYTES_READ))
                return "\n".join(log.read().decode(errors="replace").strip().splitlines()[-_LINES_SHOWN:])
        except OSError as error:
            return f"(The log cannot be read: {error})"

    def _remove_the_permit(self) -> None:
        with suppress(OSError):  # The search's end removes all permits.
            self._permit.unlink()
