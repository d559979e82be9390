"""One attempt's part in `import_once`: it may be forked from an earlier import, or lend its own to later trials.

The rule: a forked trial's folder is as it would be after the trial's own import, and no path that a trial has worked
out ever leads to another trial's files.
"""

import os
from dataclasses import replace
from pathlib import Path

from tunekit.attempts.code_server_handle import CodeServerHandle, Start
from tunekit.protocol.plan import Plan
from tunekit.system.files import remove_tree
from tunekit.workspace.project import Project
from tunekit.workspace.workdir import Workdir


class SharedImport:
    """Settles how one attempt gets its code imported. If `server` is `None`, the attempt imports it by itself."""

    def __init__(self, plan: Plan, workdir: Workdir, server: CodeServerHandle | None) -> None:
        self.sandbox: Path | None = None
        """Where the attempt's sandbox must lie, if not in the trial's folder."""
        self.server: CodeServerHandle | None = None
        self._workdir = workdir
        if earlier_sandbox := workdir.notes().sandbox:  # The trial's files may hold paths into it.
            self.sandbox = plan.placement.folder.path.resolve() / earlier_sandbox
        elif server:
            self._join(server, plan)

    def _join(self, server: CodeServerHandle, plan: Plan) -> None:
        """Ask the server how this attempt starts, and take over the import's sandbox if the attempt shares it.

        A trial that has files from an earlier attempt keeps those, and does not get the import's on top of them.
        """
        has_files = bool(self._workdir.entries() or self._workdir.notes().deleted)
        server.prepare(plan.code, plan.placement.folder.path, has_files)
        if server.start is Start.IMPORTS:
            return
        if server.start is Start.IS_FORKED and not has_files:
            self._take_what_the_import_made(server.made_by_the_import, plan.code.project)
        self.server = server
        self.sandbox = server.sandbox
        self._note_the_sandbox(self.sandbox.name if self.sandbox else None)

    @property
    def may_leave_a_server(self) -> bool:
        """Whether this attempt does the import from which later trials are to be forked."""
        return bool(self.server and self.server.start is Start.IMPORTS_AND_SERVES)

    @property
    def seconds_saved(self) -> float:
        """The time that the import took, if this attempt is forked from it and so need not repeat it."""
        if self.server and self.server.start is Start.IS_FORKED:
            return self.server.import_seconds
        return 0.0

    def release(self, was_killed: bool, may_go_on: bool) -> None:
        """Give the server back for the next trial, or stop it. The sandbox must be closed.

        A trial that may go on from its own files keeps the sandbox's path, as they may hold paths into it. A kill can
        leave a lock held that all forks share. In both cases the next trial imports the code again.
        """
        if self.server:
            keeps_the_sandbox = may_go_on and bool(self._workdir.made() or self._workdir.made_above())
            if not keeps_the_sandbox:
                self._note_the_sandbox(None)
            self.server.release(must_stop=was_killed or keeps_the_sandbox)

    def _take_what_the_import_made(self, made: Workdir, project: Project | None) -> None:
        """Give the trial the files that the import has made, as if it had imported the code itself."""
        if project:
            _drop_what_was_handed_over(made, project)
        made.copy_to(self._workdir)

    def _note_the_sandbox(self, name: str | None) -> None:
        """Write into the trial's notes which sandbox its later attempts must use, as its files may hold paths into it.

        With `None`, any sandbox will do.
        """
        self._workdir.trial_folder.mkdir(parents=True, exist_ok=True)
        self._workdir.keep_notes(replace(self._workdir.notes(), sandbox=name))


def _drop_what_was_handed_over(made: Workdir, project: Project) -> None:
    """Remove the import's copy of each shared file that the project has by now, so that trials use the project's."""
    for name, entry in made.entries().items():
        path = project.path_of(name)
        if project.is_shared(path) and not entry.is_dir() and os.path.exists(project.source(path)):
            remove_tree(entry)


def why_no_shared_import(plan: Plan) -> str | None:
    """Return why this plan's attempts cannot be forked from one import, if they cannot.

    The user, who has asked for `import_once`, is told this reason.
    """
    placement = plan.placement
    if plan.code.command:
        return "a `command` starts anew for each trial"
    if placement.ranks > 1:
        return "each of its `ranks` starts by itself"
    if placement.spawn or placement.nested:
        return "its `isolation` is not `fork`"
    return None
