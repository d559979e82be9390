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
    """Without a `server`, the attempt imports the code by itself."""

    def __init__(self, plan: Plan, workdir: Workdir, server: CodeServerHandle | None) -> None:
        self._workdir, search_folder = workdir, plan.placement.folder.path
        self.sandbox: Path | None = None
        """Where the attempt's sandbox must lie, if not in the trial's folder."""
        self.server = None
        if earlier := workdir.notes().sandbox:
            self.sandbox = search_folder.resolve() / earlier
        elif server:
            has_files = bool(workdir.entries() or workdir.notes().deleted)
            server.prepare(plan.code, search_folder, has_files)
            if server.start is Start.IS_FORKED and not has_files:
                self._take_what_the_import_made(server.made_by_the_import, plan.code.project)
            if server.start is not Start.IMPORTS:
                self.server, self.sandbox = server, server.sandbox
                self._note_the_sandbox(self.sandbox.name if self.sandbox else None)

    @property
    def may_leave_a_server(self) -> bool:
        return bool(self.server and self.server.start is Start.IMPORTS_AND_SERVES)

    @property
    def seconds_saved(self) -> float:
        return self.server.import_seconds if self.server and self.server.start is Start.IS_FORKED else 0.0

    def release(self, was_killed: bool, may_go_on: bool) -> None:
        """Call this once the sandbox is closed.

        A trial that may go on from its own files keeps the sandbox's path, as they may hold paths into it. A kill can
        leave a lock held that all forks share. In both cases the next trial imports the code again.
        """
        if self.server:
            keeps_the_sandbox = may_go_on and bool(self._workdir.made() or self._workdir.made_above())
            if not keeps_the_sandbox:
                self._note_the_sandbox(None)
            self.server.release(must_stop=was_killed or keeps_the_sandbox)

    def _take_what_the_import_made(self, made: Workdir, project: Project | None) -> None:
        """What it has made under a shared path is the project's own once the first trial has ended."""
        for name, entry in made.entries().items():
            is_shared = project and project.is_shared(path := project.path_of(name))
            if project and is_shared and not entry.is_dir() and os.path.exists(project.source(path)):
                remove_tree(entry)
        made.copy_to(self._workdir)

    def _note_the_sandbox(self, name: str | None) -> None:
        self._workdir.trial_folder.mkdir(parents=True, exist_ok=True)
        self._workdir.keep_notes(replace(self._workdir.notes(), sandbox=name))


def why_no_shared_import(plan: Plan) -> str | None:
    """Return why this plan's attempts cannot be forked from one import, if they cannot."""
    placement = plan.placement
    if plan.code.command:
        return "a `command` starts anew for each trial"
    if placement.ranks > 1:
        return "each of its `ranks` starts by itself"
    if placement.spawn or placement.nested:
        return "its `isolation` is not `fork`"
    return None
