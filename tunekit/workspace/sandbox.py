"""Open a sandbox for one attempt, and close it again.

A sandbox is built in layers, and the first entry for a path stays: the shared paths, the stored code, and then the
rest of the project, by a copy or by an overlay. The trial's own files of earlier attempts come last, and the project's
entries that it has deleted or replaced are left out for them.
"""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tunekit.system.files import is_real_folder, move_into
from tunekit.workspace import format3, git, sharing
from tunekit.workspace.builder import Builder
from tunekit.workspace.leftovers import LeftoverWatch
from tunekit.workspace.listing import Listing, ProjectListing, scan
from tunekit.workspace.manifest import OVERLAY_WORK, Manifest
from tunekit.workspace.namespace import OPAQUE, Mount, Namespace, seen_from_outside, why_no_mounts, why_no_overlay
from tunekit.workspace.project import Project, Redirect, is_within, outermost, parents
from tunekit.workspace.way import Way, trees_of
from tunekit.workspace.workdir import Workdir


@dataclass
class Extras:
    """What a sandbox gets beside the project, by the user's paths."""

    copies: dict[str, str] = field(default_factory=dict)
    """The file to copy to each path."""
    links: dict[str, str] = field(default_factory=dict)
    """The target of the link at each path."""
    hidden: list[str] = field(default_factory=list)


class Sandbox:
    """A folder that stands for `/` during one attempt, with the trial's own version of the project below it."""

    def __init__(self, project: Project, workdir: Workdir, path: Path, way: Way, may_mount: bool = True) -> None:
        """Prepare a sandbox at `path`, which is a free place in the search folder. Nothing is built before `open`."""
        self.project = project
        self.workdir = workdir
        self.path = str(path)
        self.holder: int | None = None
        """The process whose mount namespace the attempt must join, if it has mounts."""
        self.leftovers: LeftoverWatch | None = None
        self._overlays = list(way.overlays)
        self._may_mount = may_mount
        self._stored = project.stored_files()
        self._namespace: Namespace | None = None

    def open(self, extras: Extras) -> None:
        """Build the sandbox, move the trial's own files into it, make its mounts, and start watching its reads."""
        project, workdir = self.project, self.workdir
        workdir.take_files_out()  # A kill may have left an earlier sandbox.
        self._take_files_of_format_3()
        own = {project.path_of(name): is_real_folder(path) for name, path in workdir.entries().items()}
        deleted = self._note_what_is_deleted_or_replaced(own)
        manifest = self._new_manifest()
        workdir.begin_building(manifest)

        left_out = {*extras.hidden, *project.outputs, *deleted}
        builder = Builder(project, self.path, left_out)
        builder.folder(project.directory)
        shared = sharing.Sharing(project, builder, [*own, *deleted], self._can_mount)
        shared.place()
        self._place_extras(builder, extras)
        self._place_the_code(builder)
        environments = self._place_the_project(builder)
        self._overlays += self._place_environments(builder, environments)
        for overlay in self._overlays:
            builder.folder(overlay)
        to_hide = self._paths_to_hide_in_overlays({*left_out, *project.shared_paths})
        for path in sorted(to_hide - own.keys()):
            builder.hide(path)
        builder.finish()

        manifest.placed = builder.placed
        workdir.move_in(manifest)
        self._make_folders_opaque(to_hide & own.keys())
        self._mount(shared.bind_mounts)
        self.leftovers = LeftoverWatch(project, workdir, self._files_to_watch(builder, shared.listing), shared.listing)

    def close(self, has_ended_well: bool) -> None:
        """Remove the sandbox and its mounts, and move what the trial has made to its own folder.

        What it has made under a shared path goes to the project only if it has ended well. After any other end, that
        may be half a download.
        """
        if self.leftovers:
            self.leftovers.close()
        if self._namespace:
            self._namespace.close()
        self._keep_bytecode()
        self.workdir.take_files_out()
        self._forget_folders_that_hid_nothing()
        if has_ended_well:
            sharing.hand_over(self.project, self.workdir)

    def _can_mount(self) -> bool:
        return self._may_mount and not why_no_mounts()

    def _new_manifest(self) -> Manifest:
        """Return a manifest with no entries yet.

        Its paths are relative to the trial's folder, so that they hold after a move.
        """
        trial_folder = os.path.realpath(self.workdir.trial_folder)
        return Manifest(
            sandbox=os.path.relpath(self.path, trial_folder),
            directory=self.project.directory,
            project=os.path.relpath(self.project.directory, trial_folder),
        )

    def _take_files_of_format_3(self) -> None:
        """Move what the trial made above the experiment's folder from an old mirror to where that is kept today."""
        for mirror in self.workdir.trial_folder.glob(f"{format3.MIRROR}*"):
            for folder in parents(self.project.directory):
                move_into(Path(f"{mirror}{folder}"), self.workdir.place_of(self.project.name_of(folder)))

    def _note_what_is_deleted_or_replaced(self, own: dict[str, bool]) -> list[str]:
        """Return the project's entries that the trial no longer sees, and keep them in its notes.

        `own` maps the path of each of the trial's entries to whether it is a folder. They are left out of the new
        sandbox, so that a restart finds the folder as the last attempt left it.
        """
        project = self.project
        notes = self.workdir.notes()
        deleted = {project.path_of(name) for name in notes.deleted}
        deleted |= {path for path, is_folder in own.items() if self._replaces_an_entry(path, is_folder)}
        # A trial cannot start without its own folder, and the ones above it.
        deleted -= {project.directory, *parents(project.directory)}
        if own:
            notes.deleted = [project.name_of(path) for path in outermost(deleted)]
            self.workdir.keep_notes(notes)
        return outermost(deleted)

    def _replaces_an_entry(self, path: str, is_folder: bool) -> bool:
        """Tell whether the trial's own entry takes the place of one of the project's. Two folders merge instead."""
        source = self.project.source(path)
        # A link to a folder counts as a folder only in a shared path. Elsewhere it stays a link in the sandbox.
        stays_a_link = os.path.islink(source) and not self.project.is_shared(path)
        if is_folder and os.path.isdir(source) and not stays_a_link:
            return False
        return os.path.lexists(source) or path in self._stored

    def _place_extras(self, builder: Builder, extras: Extras) -> None:
        """Place what this one trial gets instead of the project's file, such as its config.

        It comes early, so that it stays.
        """
        for path, target in extras.links.items():
            builder.link(path, target)
        for path, source in extras.copies.items():
            builder.copy(path, source)

    def _place_the_code(self, builder: Builder) -> None:
        """Copy in the stored code. It comes before the project's files, so that later edits do not reach the trial."""
        project = self.project
        code_in_shared_paths = set(project.stored_code_in_shared_paths())
        for path, source in self._stored.items():
            stays_a_link = os.path.islink(path) and os.path.realpath(path) in self._stored
            is_shared = project.is_shared(path) and path not in code_in_shared_paths
            if not (stays_a_link or is_shared or project.ignored.match(path)):
                builder.copy(path, source)

    def _place_the_project(self, builder: Builder) -> list[str]:
        """Copy all that no overlay gives, except for the environments, which are returned."""
        project, survey = self.project, self.project.survey
        assert survey
        if self._overlays:
            listing = Listing(project)
            listing.add(tree for tree in survey.trees if not self._is_overlaid(tree))
            redirected, repositories = survey.redirected_links, survey.git_files
        else:
            listing = ProjectListing(project, trees_of(project))
            redirected, repositories = listing.redirected_links, ()
        for path in listing.folders:
            builder.folder(path)
        for path in listing.files:
            builder.copy(path)
        for path, redirect in redirected.items():
            builder.link(path, self._link_target(redirect))
        for path, text in listing.links.items():
            builder.link(path, text)
        for path in {*repositories, *listing.repositories}:
            git.place_repository(builder, self.path, path)
        return listing.environments

    def _link_target(self, redirect: Redirect) -> str:
        """Return the absolute path to which a redirected link leads.

        That is the sandbox's version of its target, so that the trial cannot write to the user's file. But devices and
        installed software work only from their real place.
        """
        if redirect.is_in_the_sandbox:
            return self.path + redirect.target
        return redirect.target

    def _is_overlaid(self, path: str) -> bool:
        """Tell whether an overlay shows the path, so that it need not be copied."""
        assert self.project.survey
        is_hidden = any(is_within(path, hidden) for hidden in self.project.survey.hidden)
        return not is_hidden and any(is_within(path, overlay) for overlay in self._overlays)

    def _place_environments(self, builder: Builder, environments: list[str]) -> list[str]:
        """Return the environments if they can get overlays. Otherwise place them here, and return none.

        An environment is never copied whole. Without an overlay, its top files are copied and its folders are linked.
        """
        project = self.project
        may_overlay = environments and self._may_mount and project.workdir != "copy"
        if may_overlay and not why_no_overlay(project, environments, self.workdir.trial_folder.parents[1]):
            return environments
        for environment in environments:
            for entry in scan(project.source(environment)):
                if entry.is_file(follow_symlinks=False):
                    builder.copy(f"{environment}/{entry.name}")
                else:
                    builder.link(f"{environment}/{entry.name}", entry.path)
        return []

    def _paths_to_hide_in_overlays(self, left_out: set[str]) -> set[str]:
        """Return the paths at which an overlay must not show the project."""
        assert self.project.survey
        if not self._overlays:
            return set()
        # The project's bytecode may be that of a later edit.
        bytecode = {f"{os.path.dirname(path)}/__pycache__" for path in self._stored if path.endswith(".py")}
        paths = {*left_out, *self.project.survey.hidden, *bytecode}
        overlays = set(self._overlays)
        return {path for path in paths if not overlays.isdisjoint(parents(path))}

    def _make_folders_opaque(self, paths: set[str]) -> None:
        """Keep an overlay from merging the project's entries into the trial's own folders at these paths."""
        for path in paths:
            if is_real_folder(self.path + path):
                os.setxattr(self.path + path, OPAQUE, b"y")

    def _mount(self, bind_mounts: dict[str, str]) -> None:
        """Make a namespace with the overlays and the shared folders. A sandbox that has neither needs none."""
        overlays = [path for path in self._overlays if os.path.isdir(self.path + path)]
        wanted = []
        for number, path in enumerate(overlays):
            work_folder = f"{self.path}/{OVERLAY_WORK}/{number}"
            os.makedirs(work_folder)
            wanted.append(Mount(self.project.source(path), self.path + path, work_folder))
        wanted += [Mount(source, self.path + path) for path, source in bind_mounts.items()]
        if wanted:
            self._namespace = Namespace(wanted)
            self.holder = self._namespace.holder

    def _files_to_watch(self, builder: Builder, shared: Listing) -> dict[str, str]:
        """Map each file that an earlier run may have left to where the supervisor sees the trial's version of it.

        Python modules are left out, as they are code and no result of a run.
        """
        assert self.project.survey
        paths = [path for path, placed in builder.placed.items() if placed.kind == "file"]
        if self._is_overlaid(self.project.root):
            paths += self.project.survey.likely_leftovers
        paths += shared.files
        data = (path for path in paths if not path.endswith((".py", ".pyc")) and not builder.is_deleted(path))
        return {path: seen_from_outside(self.holder, self.path + path) for path in data}

    def _forget_folders_that_hid_nothing(self) -> None:
        """Take each path that the project does not have off the trial's list of deleted entries.

        An overlay marks every new folder as one that hides the project's, whether or not the project has one.
        """
        notes, project = self.workdir.notes(), self.project
        paths = map(project.path_of, notes.deleted)
        deleted = [project.name_of(path) for path in paths if project.has(path) or project.has_stored(path)]
        if deleted != notes.deleted:
            notes.deleted = deleted
            self.workdir.keep_notes(notes)

    def _keep_bytecode(self) -> None:
        """Put the trial's bytecode beside the stored code, so that later trials need not compile that again."""
        for path, stored in self._stored.items():
            if path.endswith(".py") and _bytecode_of(path) not in self._stored:
                with suppress(OSError):  # The module was not imported, or the snapshot is another user's.
                    _copy_bytecode(self.path + path, stored)


def _copy_bytecode(module: str, stored_module: str) -> None:
    """Give the stored module the bytecode of its copy in a sandbox, unless the trial has changed that copy."""
    bytecode = Path(_bytecode_of(module)).read_bytes()
    if os.stat(module).st_mtime_ns != os.stat(stored_module).st_mtime_ns:
        return
    target = _bytecode_of(stored_module)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    draft = f"{target}.{os.urandom(4).hex()}"  # Another trial may be reading or writing the target.
    Path(draft).write_bytes(bytecode)
    os.rename(draft, target)


def _bytecode_of(source: str) -> str:
    """Return the path at which this Python caches the module's bytecode."""
    folder, name = os.path.split(source)
    return f"{folder}/__pycache__/{name.removesuffix('.py')}.{sys.implementation.cache_tag}.pyc"
