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
from tunekit.workspace.leftovers import LeftoverWatch
from tunekit.workspace.project import Project, is_within
from tunekit.workspace.sandbox import Extras, Sandbox
from tunekit.workspace.way import choose_way, surveyed, with_a_current_survey
from tunekit.workspace.workdir import Workdir

_RENAME_REFUSED = "Invalid cross-device link"
_BUSY = "Device or resource busy"
_IN_USE = re.compile(f"Cannot call rmtree on a symbolic link|{_BUSY}")
_MISSING = re.compile(r"""No such file or directory: (['"])(?P<path>.+?)\1""")


class WorkingFolder:
    """The working folder of one attempt. Under `workdir: project` it has no sandbox, and most methods do nothing."""

    def __init__(
        self, code: Code, placement: Placement, workdir: Workdir, place: Path | None = None, needs_a_copy: bool = False
    ) -> None:
        """Plan a sandbox at `place`, or else in the trial's folder. One that `needs_a_copy` gets no mount."""
        self.sandbox: Sandbox | None = None
        self._code = code
        self._workdir = workdir
        self._question: Finding | None = None
        if code.project and code.project.workdir != "project":
            obstacle = why_a_plan_forbids_mounts(placement)
            if needs_a_copy:
                obstacle = "the trial renames across a mount"
            place = place or workdir.trial_folder.resolve() / _name_of_a_sandbox(placement)
            self.sandbox = _plan_a_sandbox(code.project, workdir, place, obstacle)

    @property
    def _leftovers(self) -> LeftoverWatch | None:
        """The watch for reads of an earlier run's files. There is none until a sandbox has been opened."""
        return self.sandbox.leftovers if self.sandbox else None

    def open(self) -> Code:
        """Build the working folder, and return the code with the paths and variables that the attempt is to use."""
        code = self._code
        env = self._variables()
        if self.sandbox:
            self.sandbox.open(self._extras(self.sandbox.project))
            code = _inside_the_sandbox(code, self.sandbox)
            env |= _variables_of(self.sandbox)
        elif code.project:
            code = replace(code, directory=Path(code.project.source(code.project.directory)))
        return replace(code, env=env, project=None)

    def _variables(self) -> dict[str, str]:
        """Return the variables that every attempt gets. PYTHONPATH makes any Python program load tunekit's hooks."""
        code = self._code
        startup = os.path.join(standalone.__path__[0], "startup")
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")])),
            paths.TRIAL_VARIABLE: str(self._workdir.trial_folder.resolve()),
            paths.DIRECTORY_VARIABLE: code.project.directory if code.project else str(code.directory),
        }

    def close(self, has_ended_well: bool) -> None:
        if self.sandbox:
            self.sandbox.close(has_ended_well)

    def scores_come_through(self, pipe: Path) -> None:
        """Name the pipe to which a program prints its scores, so that reads before a score are told from later ones."""
        if self._leftovers:
            self._leftovers.scores_come_through(pipe)

    def copy_what_the_import_made(self, target: Workdir) -> None:
        """Keep in `target` what importing the code has made and read, for the trials that are forked from it."""
        if self._leftovers:
            self._leftovers.note_the_import()
            self._workdir.copy_to(target)

    def note_a_score(self) -> Finding | None:
        """Count a score of the trial's, and return the question about an earlier run's files if one is due."""
        leftovers = self._leftovers
        if not leftovers:
            return None
        leftovers.note_a_score()
        if not leftovers.is_time_to_look:
            return None
        return self.question()

    def question(self) -> Finding | None:
        """Return a finding that stops the search, if the trial seems to have gone on from an earlier run's files.

        Its score would then not be that of its config alone, and only the user knows whether that is meant.
        """
        if self._question or not self._leftovers:
            return self._question
        if asked := self._leftovers.question():
            self._question = Finding(
                "bad_report", *asked, voids_the_training=True, action="stop_search", ends_search="misread"
            )
        return self._question

    def would_work_in_a_copy(self, finding: Finding) -> bool:
        """Tell whether a mount has caused the error, and the project is small enough for a copy without mounts.

        The kernel renames no folder of an overlay's lower layer, and nothing from one mount to another. Nor does it
        remove the folder of a mount. If that is a shared folder, a copy would be no help.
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
        """Add the fix for an error that the code would not have had in the project itself.

        If a copy without mounts would cure it, the trial is restarted rather than failed.
        """
        if not self.sandbox or finding.cause != "exception":
            return finding
        if self.would_work_in_a_copy(finding):
            fix = "To spare trials this restart, set `workdir: copy`, or use shutil.move for os.rename."
            return replace(finding, action="restart", fix=fix)
        if advice := self._fix_for(finding, self.sandbox):
            return replace(finding, fix=advice)
        return finding

    def _fix_for(self, finding: Finding, sandbox: Sandbox) -> str | None:
        """Return advice for a refused rename, for the removal of a shared folder, or for a file that trials lack."""
        if sandbox.holder and _RENAME_REFUSED in finding.message:
            return "Its working folder has mounts, in which this cannot be renamed. Use shutil.move, or `ignore` it."
        if _IN_USE.search(finding.message) and (shared := self._shared_folders_named_in(finding)):
            return (
                f"`{'`, `'.join(shared)}` is shared by all trials, so no trial can remove or replace that folder. "
                "Leave it out of `shared`, and each trial gets its own."
            )
        if missing := _MISSING.search(finding.message):
            return self._fix_for_a_missing_file(sandbox.project, missing["path"])
        return None

    def _shared_folders_named_in(self, finding: Finding) -> list[str]:
        """Return the shared folders that the error may be about. One about a link names no path, so it may mean any."""
        assert self.sandbox
        project = self.sandbox.project
        folders = [path for path in project.shared_paths if os.path.isdir(project.source(path))]
        may_be_any = "symbolic link" in finding.message
        return [project.name_of(path) for path in folders if may_be_any or os.path.basename(path) in finding.message]

    def _fix_for_a_missing_file(self, project: Project, written: str) -> str | None:
        """Return advice if the user has the file that the trial did not find, and only its working folder lacks it."""
        original = paths.original(written)
        is_outside_the_sandbox = os.path.isabs(written) and original == written
        if is_outside_the_sandbox:
            return None
        path = project.path_of(original)
        name = project.name_of(path)
        was_deleted_by_the_trial = any(is_within(name, deleted) for deleted in self._workdir.notes().deleted)
        if was_deleted_by_the_trial or not os.path.exists(path):
            return None
        if project.ignored.match(path):
            return f"`ignore` hides {name} from trials."
        return f"{name} is not in the trial's working folder. Add {project.setting('inputs', [*project.inputs, name])}."

    def _extras(self, project: Project) -> Extras:
        """Return what a program's sandbox needs: the trial's config file in place of the user's, and no old logs."""
        command, config_file = self._code.command, self._code.config_file
        if not command:
            return Extras()
        extras = Extras(hidden=_logs_of_earlier_runs(project, command))
        if command.config and config_file:
            path = project.locate(command.config)
            if config_file.is_relative_to(self._workdir.trial_folder):
                extras.copies[path] = str(config_file)
            else:  # A file with a secret lies outside the search folder, and no copy of it may get there.
                extras.links[path] = str(config_file)
        return extras


def _plan_a_sandbox(project: Project, workdir: Workdir, place: Path, obstacle: str | None) -> Sandbox:
    """Choose a copy or an overlay, and return the sandbox unopened. `obstacle` is a reason to use no mounts."""
    search_folder = workdir.trial_folder.resolve().parents[1]
    project = replace(project, outputs=(*project.outputs, str(search_folder)))
    if not project.survey:
        project = surveyed(project, search_folder, obstacle)
    way = choose_way(project, search_folder, obstacle)
    if way.overlays:  # An overlay is built from the survey alone, so that must be up to date.
        project = with_a_current_survey(project, search_folder, obstacle)
        way = choose_way(project, search_folder, obstacle)
    return Sandbox(project, workdir, place, way, may_mount=not obstacle)


def _variables_of(sandbox: Sandbox) -> dict[str, str]:
    """Return the variables that keep the attempt's imports, and its use of git, inside the sandbox."""
    return {
        paths.SANDBOX_VARIABLE: sandbox.path,
        IMPORTS: os.pathsep.join(sandbox.project.import_roots),
        # Git is to look for its repository past the sandbox's mounts, but not above it, where the user's own may lie.
        "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1",
        "GIT_CEILING_DIRECTORIES": sandbox.path,
    }


def _inside_the_sandbox(code: Code, sandbox: Sandbox) -> Code:
    """Return the code with its folder, its trainable, its command and its config file as they lie in the sandbox.

    By their original paths, the attempt would run the user's own files, which may have been edited since the search
    began.
    """
    project = sandbox.project
    code = replace(code, directory=Path(sandbox.path + project.directory), holder=sandbox.holder)
    if code.reference:
        parts = [_word_inside(sandbox, part) for part in code.reference.rsplit(":", 1)]
        code = replace(code, reference=":".join(parts))
    if command := code.command:
        run = [_word_inside(sandbox, word) for word in command.run]
        code = replace(code, command=command.model_copy(update={"run": run}))
        if command.config:  # It lies in its own place, as it may include the files beside it.
            code = replace(code, config_file=Path(sandbox.path + project.locate(command.config)))
    return code


def _word_inside(sandbox: Sandbox, word: str) -> str:
    """Make a word that names stored code by its absolute path name the sandbox's copy. Other words stay as they are.

    Otherwise the trial would run the user's own file, which may have been edited since the search began.
    """
    found = re.fullmatch(r"(?P<option>[^/]*=)?(?P<path>/.*)", word)
    if not found:
        return word
    path = os.path.realpath(found["path"])
    if not sandbox.project.has_stored(path) or os.path.isdir(path):
        return word
    return (found["option"] or "") + sandbox.path + path


def temporary_search_folder(plan: Plan) -> TemporaryDirectory[str]:
    """Make a search folder for a trial that is thrown away.

    It lies among the temporary files, unless the project needs an overlay that their disk cannot hold. Then it lies
    beside the real search folder.
    """
    project = plan.code.project
    if project and project.survey:
        try:
            choose_way(project, Path(gettempdir()))
        except InputError:
            beside = next(filter(os.path.isdir, plan.placement.folder.path.parents))
            return TemporaryDirectory(prefix=".tunekit-", dir=beside)
    return TemporaryDirectory(prefix="tunekit-")


def with_a_survey(plan: Plan) -> Plan:
    """Look at the project once for all of this machine's trials. This refuses a project that is too large."""
    if not plan.code.project:
        return plan
    project = surveyed(plan.code.project, plan.placement.folder.path, why_a_plan_forbids_mounts(plan.placement))
    return replace(plan, code=replace(plan.code, project=project))


def why_a_plan_forbids_mounts(placement: Placement) -> str | None:
    """Return why the sandboxes of trials that are placed so must do without mounts, if they must."""
    if placement.nested and placement.node:
        return "its Ray actors may run on other nodes, which would not see a mount"
    return None


def _name_of_a_sandbox(placement: Placement) -> str:
    """Return the name of the attempt's sandbox in the trial's folder.

    A node that was given up for lost may write again. Where that can happen, each attempt gets a name of its own.
    """
    if placement.lends_files:
        return f"{paths.SANDBOX}-{os.urandom(3).hex()}"
    return paths.SANDBOX


def _logs_of_earlier_runs(project: Project, command: Command) -> list[str]:
    """Return the project's files that lie where the program logs its metrics, so that they can be hidden.

    Such a log would be taken for the trial's own, if the program repeats its rows.
    """
    if not command.metric_files:
        return []
    kind, pattern = command.metric_files.place
    if "{dir}" in pattern:
        return []  # The log lies in the trial's own folder.
    if kind == "tensorboard":
        pattern = f"{pattern}/**/*tfevents*"
    elif "*" in os.path.basename(pattern):
        return []  # A name like `*.csv` may match data.
    pattern = re.sub("{.*?}", "*", pattern)
    found = map(project.locate, glob.glob(pattern, root_dir=project.source(project.directory), recursive=True))
    return [path for path in found if not project.is_shared(path)]
