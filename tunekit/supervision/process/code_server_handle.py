"""A supervisor's side of its code server: when it has one, and for which trials."""

import os
import secrets
from dataclasses import replace
from pathlib import Path

import psutil

from tunekit.store.workdir import ALIAS
from tunekit.supervision.process.code_server import ADDRESS
from tunekit.system import processes
from tunekit.system.wire import Wire
from tunekit.training.protocol import Imported, Job
from tunekit.training.standalone import mirror


class CodeServerHandle:
    def __init__(self, scratch: Path) -> None:
        self.wire: Wire | None = None
        self.process: psutil.Process | None = None
        self.seconds_saved = 0.0
        """By the present attempt, if the server has forked it."""
        self._address = scratch / ADDRESS
        self._code: object = None
        self._imported: Imported | None = None
        self._alias: Path | None = None

    def prepare(self, job: Job, search_folder: Path, starts_alone: bool) -> Job:
        """One that `starts_alone` gets no server, as when the import may read files that the trial already has."""
        top = job.code.env.get(mirror.TOP)
        code = search_folder, (job.code.reference or "").replace(top or "\0", ""), job.code.pickled, job.code.snapshot
        if code != self._code:
            self._code, self._imported = code, None
        if starts_alone or not self._imported or not self._is_well():
            self.stop()
        self.seconds_saved = self._imported.seconds if self.wire and self._imported else 0.0
        if self._alias and top:
            os.symlink(top, self._alias)
        is_quick = self._imported and not (self._imported.server or self._imported.obstacle)
        if self.wire or starts_alone or is_quick or job.attempt > 1:
            return job
        self._alias = search_folder.resolve() / (ALIAS + secrets.token_hex(4))
        return replace(job, alias=self._alias)

    def take_note(self, imported: Imported) -> None:
        self._imported = imported
        if imported.server and (process := processes.find(imported.server)):
            self.process, self.wire = process, Wire.connect(self._address)

    def release(self, was_killed: bool, leaves_files: bool) -> None:
        """A trial that may go on from its own files keeps the alias, as its checkpoints may have paths below that."""
        if self._alias and self._alias.is_symlink() and not leaves_files:
            self._alias.unlink()
        if was_killed or leaves_files:
            self.stop()

    def stop(self) -> None:
        if self.process and self.wire:
            server = self.process
            processes.kill_all(lambda: [server], 5)
            self.wire.close()
        self.process = self.wire = self._alias = None

    def _is_well(self) -> bool:
        return bool(self.process and processes.is_alive(self.process) and not processes.is_stopped(self.process))
