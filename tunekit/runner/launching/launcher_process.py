"""The command's side of the process that launches workers."""

import subprocess
from collections.abc import Callable
from pathlib import Path

from tunekit.runner.launching.launcher import SECONDS_TO_END
from tunekit.scheduling.endings import Ending
from tunekit.store.folder import SearchFolder
from tunekit.system import processes
from tunekit.system.clock import wait_until


class LauncherProcess:
    def __init__(self, folder: SearchFolder, commands: list[str], directory: Path, warn: Callable[[str], None]) -> None:
        """Start the process, which launches nothing until the driver's live status asks for machines."""
        folder.live.unlink(missing_ok=True)  # That of a killed search would still ask for them.
        self._warn = warn
        self._has_given_an_ending = False
        module = "tunekit.runner.launching.launcher"
        self._helper = processes.Helper(module, log=subprocess.DEVNULL, leads_a_session=True)
        self._helper.wire.try_send((folder.path, commands, directory))

    def poll(self) -> Ending | None:
        """Show the launcher's warnings. Return an ending, once, if the search will get no more workers."""
        ending = None
        for message in self._helper.wire.drain():
            if isinstance(message, Ending):
                ending = message
            else:
                self._warn(message)
        if (status := self._helper.exit_code) is not None:
            ending = Ending("aborted", "launch_failed", f"the launcher of workers {processes.describe_exit(status)}")
        if ending is None or self._has_given_an_ending:
            return None
        self._has_given_an_ending = True
        return ending

    def close(self) -> None:
        """Have it end all workers, and kill whatever is left after that."""
        self._helper.wire.close()
        wait_until(lambda: self._helper.exit_code is not None, SECONDS_TO_END + 0.5)
        self._helper.kill()
