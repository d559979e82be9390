"""The supervisor's side of the code server, which under `import_once` forks attempts from one import.

A server is used only for the very code that it has imported, and only if that import saw no trial's own files.
"""

import secrets
from enum import Enum, auto
from pathlib import Path

import psutil

from tunekit.entry.code_server import ADDRESS
from tunekit.protocol.attempt import Code, Imported
from tunekit.system import processes
from tunekit.system.files import remove_tree
from tunekit.system.wire import Wire
from tunekit.workspace.workdir import Workdir


class Start(Enum):
    """How an attempt gets the training code."""

    IMPORTS = auto()
    IMPORTS_AND_SERVES = auto()
    IS_FORKED = auto()


class CodeServerHandle:
    def __init__(self, scratch: Path) -> None:
        self.start = Start.IMPORTS
        """How the present attempt gets the training code."""
        self.wire: Wire | None = None
        self.process: psutil.Process | None = None
        self.sandbox: Path | None = None
        """Where the import has run, and where each attempt that the server forks must have its sandbox."""
        self.import_seconds = 0.0
        self.made_by_the_import = Workdir(scratch / "import")
        """Each forked trial begins with a copy of this."""
        self._address = scratch / ADDRESS
        self._identity: object = None
        """All that the import depends on."""
        self._has_an_obstacle = False
        """Whether this code's import has left something behind that a fork cannot have, such as a thread."""

    def prepare(self, code: Code, search_folder: Path, has_files: bool) -> None:
        """Choose the next attempt's `start`. An import that has seen a trial's own files cannot serve other trials."""
        identity = search_folder, code.reference, code.pickled, code.seed, code.project
        if identity != self._identity:
            self.stop()
            self._identity = identity
            self._has_an_obstacle = False
        elif not self._is_well():
            self.stop()
        if self.wire:
            self.start = Start.IS_FORKED
        elif not (has_files or self._has_an_obstacle):
            self.start = Start.IMPORTS_AND_SERVES
            self.sandbox = search_folder.resolve() / f".sandbox-{secrets.token_hex(4)}"

    def connect(self, imported: Imported) -> None:
        """Connect to the server that an import has left behind, or remember that this code cannot have one."""
        self._has_an_obstacle = bool(imported.obstacle)
        if imported.server and (process := processes.find(imported.server)):
            self.wire = Wire.connect(self._address)
            self.process = process
            self.import_seconds = imported.seconds

    def release(self, must_stop: bool) -> None:
        """Reset `start` now that the attempt is over, and kill the server if it `must_stop`.

        Otherwise the server stays, to spare the next attempt its import.
        """
        self.start = Start.IMPORTS
        if must_stop:
            self.stop()

    def stop(self) -> None:
        """Kill the server, if there is one, and remove the files that its import made."""
        if self.process and self.wire:
            server = self.process
            processes.kill_all(lambda: [server], 5)
            self.wire.close()
        self.process = self.wire = self.sandbox = None
        remove_tree(self.made_by_the_import.trial_folder)

    def _is_well(self) -> bool:
        return bool(self.process and processes.is_alive(self.process) and not processes.is_stopped(self.process))
