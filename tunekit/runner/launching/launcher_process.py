"""The command's side of the process that launches workers."""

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
        folder.launches.mkdir(exist_ok=True)
        self._log = folder.launches / "launcher.log"
        with self._log.open("ab") as log:
            self._helper = processes.Helper("tunekit.runner.launching.launcher", log=log, leads_a_session=True)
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
            what_happened = f"the launcher of workers {processes.describe_exit(status)}"
            ending = Ending("aborted", "launch_failed", f"{what_happened} (see {self._log})")
        if ending is None or self._has_given_an_ending:
            return None
        self._has_given_an_ending = True
        return ending

    def close(self) -> None:
        """Have it end all workers, and kill whatever is left after that."""
        self._helper.wire.close()
        wait_until(lambda: self._helper.exit_code is not None, SECONDS_TO_END + 0.5)
        self._helper.kill()
