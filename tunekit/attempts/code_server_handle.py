"""A supervisor's side of its code server: which attempts it forks, and in which sandbox they run."""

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
        """Of the present attempt."""
        self.wire: Wire | None = None
        self.process: psutil.Process | None = None
        self.sandbox: Path | None = None
        """Where the import has run, and where each attempt that the server forks must have its sandbox."""
        self.import_seconds = 0.0
        self.made_by_the_import = Workdir(scratch / "import")
        """Each forked trial begins with a copy of this."""
        self._address = scratch / ADDRESS
        self._identity: object = None
        self._has_an_obstacle = False

    def prepare(self, code: Code, search_folder: Path, has_files: bool) -> None:
        """Choose the next attempt's `start`. An import that has seen a trial's own files cannot serve other trials."""
        identity = search_folder, code.reference, code.pickled, code.seed, code.project
        if identity != self._identity or not self._is_well():
            self.stop()
        if identity != self._identity:
            self._identity, self._has_an_obstacle = identity, False
        if self.wire:
            self.start = Start.IS_FORKED
        elif not (has_files or self._has_an_obstacle):
            self.start = Start.IMPORTS_AND_SERVES
            self.sandbox = search_folder.resolve() / f".sandbox-{secrets.token_hex(4)}"

    def take_note(self, imported: Imported) -> None:
        self._has_an_obstacle = bool(imported.obstacle)
        if imported.server and (process := processes.find(imported.server)):
            self.process, self.wire, self.import_seconds = process, Wire.connect(self._address), imported.seconds

    def release(self, must_stop: bool) -> None:
        """The attempt is over."""
        self.start = Start.IMPORTS
        if must_stop:
            self.stop()

    def stop(self) -> None:
        if self.process and self.wire:
            server = self.process
            processes.kill_all(lambda: [server], 5)
            self.wire.close()
        self.process = self.wire = self.sandbox = None
        remove_tree(self.made_by_the_import.trial_folder)

    def _is_well(self) -> bool:
        return bool(self.process and processes.is_alive(self.process) and not processes.is_stopped(self.process))
