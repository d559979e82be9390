"""A supervisor's side of the working folder: open it for an attempt, and say what has gone wrong in it.

`tunekit.workspace` builds the folder. This module knows what the training code and its findings need of that.
"""

import glob
import os
import re
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from tunekit import standalone
from tunekit.basics.errors import InputError
from tunekit.experiment.command import Command
from tunekit.protocol.attempt import Code
from tunekit.protocol.plan import Placement, Plan
from tunekit.standalone.sandbox import IMPORTS
from tunekit.watchdog.finding import Finding
from tunekit.workspace import paths
from tunekit.workspace.project import Project, is_within
from tunekit.workspace.sandbox import Extras, Sandbox
from tunekit.workspace.way import choose_way, surveyed, with_a_current_survey
from tunekit.workspace.workdir import Workdir

"""The `kind` of the finding with that question."""
_RENAME_REFUSED = "Invalid cross-device link"
_BUSY = "Device or resource busy"
_IN_USE = re.compile(f"Cannot call rmtree on a symbolic link|{_BUSY}")
_MISSING = re.compile(r"""No such file or directory: (['"])(?P<path>.+?)\1""")


class WorkingFolder:
    """For one attempt. Under `workdir: project` it has no sandbox, and does nothing."""

    def __init__(
        self, code: Code, placement: Placement, workdir: Workdir, place: Path | None = None, needs_a_copy: bool = False
    ) -> None:
        """The sandbox lies at `place`, or else in the trial's folder. One that `needs_a_copy` gets no mount."""
        self.sandbox: Sandbox | None = None
        self._code, self._workdir = code, workdir
        self._question: Finding | None = None
        if code.project and code.project.workdir != "project":
            obstacle = "the trial renames across a mount" if needs_a_copy else why_a_plan_forbids_mounts(placement)
            search_folder = workdir.trial_folder.resolve().parents[1]
            project = replace(code.project, outputs=(*code.project.outputs, str(search_folder)))
            project = project if project.survey else surveyed(project, search_folder, obstacle)
            way = choose_way(project, search_folder, obstacle)
            if way.overlays:
                project = with_a_current_survey(project, search_folder, obstacle)
                way = choose_way(project, search_folder, obstacle)
            place = place or workdir.trial_folder.resolve() / _name_of_a_sandbox(placement)
            self.sandbox = Sandbox(project, workdir, place, way, may_mount=not obstacle)

    def open(self) -> Code:
        """Return the code as the attempt is to find it."""
        code, sandbox = self._code, self.sandbox
        startup = os.path.join(standalone.__path__[0], "startup")
        env = {
            "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")])),
            paths.TRIAL_VARIABLE: str(self._workdir.trial_folder.resolve()),
            paths.DIRECTORY_VARIABLE: code.project.directory if code.project else str(code.directory),
        }
        if not sandbox:
            directory = Path(code.project.source(code.project.directory)) if code.project else code.directory
            return replace(code, directory=directory, env=env, project=None)
        project = sandbox.project
        sandbox.open(self._extras(project))
        env |= {paths.SANDBOX_VARIABLE: sandbox.path, IMPORTS: os.pathsep.join(project.import_roots)}
        # Git is to look for its repository past the sandbox's mounts, but not above it, where the user's own may lie.
        env |= {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1", "GIT_CEILING_DIRECTORIES": sandbox.path}
        code = replace(code, directory=Path(sandbox.path + project.directory), env=env, holder=sandbox.holder)
        if code.reference:
            code = replace(code, reference=":".join(map(self._inside, code.reference.rsplit(":", 1))))
        if command := code.command:
            code = replace(code, command=command.model_copy(update={"run": list(map(self._inside, command.run))}))
            if command.config:  # It lies in its own place, as it may include the files beside it.
                code = replace(code, config_file=Path(sandbox.path + project.locate(command.config)))
        return replace(code, project=None)

    def close(self, has_ended_well: bool) -> None:
        if self.sandbox:
            self.sandbox.close(has_ended_well)

    def scores_come_through(self, pipe: Path) -> None:
        if self.sandbox and self.sandbox.leftovers:
            self.sandbox.leftovers.scores_come_through(pipe)

    def copy_what_the_import_made(self, target: Workdir) -> None:
        if self.sandbox and self.sandbox.leftovers:
            self.sandbox.leftovers.note_the_import()
            self._workdir.copy_to(target)

    def note_a_score(self) -> Finding | None:
        """Return the question about an earlier run's files, if it is due."""
        if not (self.sandbox and self.sandbox.leftovers):
            return None
        self.sandbox.leftovers.note_a_score()
        return self.question() if self.sandbox.leftovers.is_time_to_look else None

    def question(self) -> Finding | None:
        leftovers = self.sandbox and self.sandbox.leftovers
        if leftovers and not self._question and (asked := leftovers.question()):
            self._question = Finding(
                "bad_report", *asked, voids_the_training=True, action="stop_search", ends_search="misread"
            )
        return self._question

    def would_work_in_a_copy(self, finding: Finding) -> bool:
        """The kernel renames no folder of an overlay's lower layer, and nothing from one mount to another.

        Nor does it remove the folder of a mount. For a shared folder, a copy would be no help.
        """
        if not (self.sandbox and self.sandbox.holder):
            return False
        removes_a_mount = _BUSY in finding.message and not self._shared_folders_named_in(finding)
        if not (removes_a_mount or _RENAME_REFUSED in finding.message):
            return False
        try:
            choose_way(self.sandbox.project, self._workdir.trial_folder, "it needs a copy")
        except InputError:
            return False
        return True

    def explained(self, finding: Finding) -> Finding:
        """Add the fix for an error that the code would not have had in the project itself."""
        if not self.sandbox or finding.cause != "exception":
            return finding
        project = self.sandbox.project
        if self.would_work_in_a_copy(finding):
            fix = "To spare trials this restart, set `workdir: copy`, or use shutil.move for os.rename."
            return replace(finding, action="restart", fix=fix)
        if self.sandbox.holder and _RENAME_REFUSED in finding.message:
            fix = "Its working folder has mounts, in which this cannot be renamed. Use shutil.move, or `ignore` it."
            return replace(finding, fix=fix)
        if _IN_USE.search(finding.message) and (shared := self._shared_folders_named_in(finding)):
            fix = f"`{'`, `'.join(shared)}` is shared by all trials, so no trial can remove or replace that folder. "
            return replace(finding, fix=f"{fix}Leave it out of `shared`, and each trial gets its own.")
        if (missing := _MISSING.search(finding.message)) and (
            hint := self._fix_for_a_missing_file(project, missing["path"])
        ):
            return replace(finding, fix=hint)
        return finding

    def _shared_folders_named_in(self, finding: Finding) -> list[str]:
        """The error about a link names no path, so it may be about any of them."""
        assert self.sandbox
        project = self.sandbox.project
        folders = [path for path in project.shared_paths if os.path.isdir(project.source(path))]
        may_be_any = "symbolic link" in finding.message
        return [project.name_of(path) for path in folders if may_be_any or os.path.basename(path) in finding.message]

    def _fix_for_a_missing_file(self, project: Project, written: str) -> str | None:
        if os.path.isabs(written) and paths.original(written) == written:
            return None
        path = project.path_of(paths.original(written))
        name, deleted = project.name_of(path), self._workdir.notes().deleted
        if not os.path.exists(path) or any(is_within(name, each) for each in deleted):
            return None
        if project.ignored.match(path):
            return f"`ignore` hides {name} from trials."
        return f"{name} is not in the trial's working folder. Add {project.setting('inputs', [*project.inputs, name])}."

    def _extras(self, project: Project) -> Extras:
        command, config_file = self._code.command, self._code.config_file
        extras = Extras(hidden=_logs_of_earlier_runs(project, command) if command else [])
        if command and command.config and config_file:
            # A file with a secret lies outside the search folder, and no copy of it may get there.
            holds_a_secret = not config_file.is_relative_to(self._workdir.trial_folder)
            (extras.links if holds_a_secret else extras.copies)[project.locate(command.config)] = str(config_file)
        return extras

    def _inside(self, word: str) -> str:
        """A word that names stored code by its absolute path gets the sandbox's copy."""
        assert self.sandbox
        found = re.fullmatch(r"([^/]*=)?(/.*)", word)
        if not (
            found and self.sandbox.project.has_stored(path := os.path.realpath(found[2])) and not os.path.isdir(path)
        ):
            return word
        return (found[1] or "") + self.sandbox.path + path


def temporary_search_folder(plan: Plan) -> TemporaryDirectory[str]:
    """Make one for a trial that is thrown away. It lies beside the real one if only that disk can hold an overlay."""
    project, beside = plan.code.project, None
    if project and project.survey:
        try:
            choose_way(project, Path(gettempdir()))
        except InputError:
            beside = next(filter(os.path.isdir, plan.placement.folder.path.parents))
    return TemporaryDirectory(prefix=".tunekit-" if beside else "tunekit-", dir=beside)


def with_a_survey(plan: Plan) -> Plan:
    """Look at the project once for all of this machine's trials. This refuses a project that is too large."""
    if not plan.code.project:
        return plan
    project = surveyed(plan.code.project, plan.placement.folder.path, why_a_plan_forbids_mounts(plan.placement))
    return replace(plan, code=replace(plan.code, project=project))


def why_a_plan_forbids_mounts(placement: Placement) -> str | None:
    if placement.nested and placement.node:
        return "its Ray actors may run on other nodes, which would not see a mount"
    return None


def _name_of_a_sandbox(placement: Placement) -> str:
    """A node that was given up for lost may write again, so then each attempt gets a path that no other knows."""
    return f"{paths.SANDBOX}-{os.urandom(3).hex()}" if placement.lends_files else paths.SANDBOX


def _logs_of_earlier_runs(project: Project, command: Command) -> list[str]:
    """Such a log would be taken for the trial's own, if that repeats its rows. A name like `*.csv` may be data."""
    if not command.metrics:
        return []
    kind, pattern = command.metrics.place
    if "{dir}" in pattern or (kind != "tensorboard" and "*" in os.path.basename(pattern)):
        return []
    pattern = re.sub("{.*?}", "*", f"{pattern}/**/*tfevents*" if kind == "tensorboard" else pattern)
    found = map(project.locate, glob.glob(pattern, root_dir=project.source(project.directory), recursive=True))
    return [path for path in found if not project.is_shared(path)]
