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
from tunekit.workspace.namespace import OPAQUE, Mount, Namespace, seen_from_outside, why_no_mounts, why_no_overlay
from tunekit.workspace.project import Project, is_within, outermost, parents
from tunekit.workspace.way import Way, trees_of
from tunekit.workspace.workdir import OVERLAY_WORK, Manifest, Workdir


@dataclass
class Extras:
    """What a sandbox gets beside the project, by the user's paths."""

    copies: dict[str, str] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    hidden: list[str] = field(default_factory=list)


class Sandbox:
    def __init__(self, project: Project, workdir: Workdir, path: Path, way: Way, may_mount: bool = True) -> None:
        """`path` is a free place in the search folder."""
        self.project, self.workdir, self.path = project, workdir, str(path)
        self.holder: int | None = None
        """The process whose mount namespace the attempt must join, if it has mounts."""
        self.leftovers: LeftoverWatch | None = None
        self._overlays, self._may_mount = list(way.overlays), may_mount
        self._stored = project.stored_files()
        self._namespace: Namespace | None = None

    def open(self, extras: Extras) -> None:
        project, workdir = self.project, self.workdir
        workdir.take_files_out()
        self._take_files_of_format_3()
        own = {project.path_of(name): is_real_folder(path) for name, path in workdir.entries().items()}
        deleted = self._note_what_is_deleted_or_replaced(own)
        trial_folder = os.path.realpath(workdir.trial_folder)
        manifest = Manifest(
            sandbox=os.path.relpath(self.path, trial_folder),
            directory=project.directory,
            project=os.path.relpath(project.directory, trial_folder),
        )
        workdir.begin_building(manifest)

        left_out = {*extras.hidden, *project.outputs, *deleted}
        builder = Builder(project, self.path, left_out)
        builder.folder(project.directory)
        shared = sharing.Sharing(project, builder, [*own, *deleted], self._can_mount)
        shared.place()
        self._place_the_code(builder, extras)
        environments = self._place_the_project(builder)
        self._overlays += self._place_environments(builder, environments)
        for overlay in self._overlays:
            builder.folder(overlay)
        covered = self._what_overlays_cover({*left_out, *project.shared_paths})
        for path in sorted(covered - own.keys()):
            builder.hide(path)
        builder.finish()

        manifest.placed = builder.placed
        workdir.move_in(manifest)
        for path in covered & own.keys():
            if is_real_folder(self.path + path):
                os.setxattr(self.path + path, OPAQUE, b"y")
        self._mount(shared.bind_mounts)
        self.leftovers = LeftoverWatch(project, workdir, self._files_to_watch(builder, shared.listing), shared.listing)

    def close(self, has_ended_well: bool) -> None:
        """After any other end, what the trial has made under a shared path may be half a download."""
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

    def _take_files_of_format_3(self) -> None:
        for mirror in self.workdir.trial_folder.glob(f"{format3.MIRROR}*"):
            for folder in parents(self.project.directory):
                move_into(Path(f"{mirror}{folder}"), self.workdir.place_of(self.project.name_of(folder)))

    def _note_what_is_deleted_or_replaced(self, own: dict[str, bool]) -> list[str]:
        """Return the project's entries that the trial no longer sees. `own` tells which of its entries are folders."""
        project, notes = self.project, self.workdir.notes()
        deleted = {project.path_of(name) for name in notes.deleted}
        for path, is_folder in own.items():
            source = project.source(path)
            can_merge = is_folder and os.path.isdir(source) and (project.is_shared(path) or not os.path.islink(source))
            if (os.path.lexists(source) or path in self._stored) and not can_merge:
                deleted.add(path)
        # A trial cannot start without its own folder, and the ones above it.
        deleted -= {project.directory, *parents(project.directory)}
        if own:
            notes.deleted = [project.name_of(path) for path in outermost(deleted)]
            self.workdir.keep_notes(notes)
        return outermost(deleted)

    def _place_the_code(self, builder: Builder, extras: Extras) -> None:
        project = self.project
        for path, target in extras.links.items():
            builder.link(path, target)
        for path, source in extras.copies.items():
            builder.copy(path, source)
        code_in_shared_paths = set(project.stored_code_in_shared_paths())
        for path, source in self._stored.items():
            # A link to stored code stays a link.
            is_a_link = os.path.islink(path) and os.path.realpath(path) in self._stored
            is_shared = project.is_shared(path) and path not in code_in_shared_paths
            if not (is_a_link or is_shared or project.ignored.match(path)):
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
            builder.link(path, self.path + redirect.target if redirect.is_in_the_sandbox else redirect.target)
        for path, text in listing.links.items():
            builder.link(path, text)
        for path in {*repositories, *listing.repositories}:
            git.place_repository(builder, self.path, path)
        return listing.environments

    def _is_overlaid(self, path: str) -> bool:
        assert self.project.survey
        is_hidden = any(is_within(path, hidden) for hidden in self.project.survey.hidden)
        return not is_hidden and any(is_within(path, overlay) for overlay in self._overlays)

    def _place_environments(self, builder: Builder, environments: list[str]) -> list[str]:
        """An environment is never copied. Return those that can get an overlay, and link the folders of any others."""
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

    def _what_overlays_cover(self, left_out: set[str]) -> set[str]:
        """Return the paths at which an overlay must not show the project."""
        assert self.project.survey
        # The project's bytecode may be that of a later edit.
        bytecode = {f"{os.path.dirname(path)}/__pycache__" for path in self._stored if path.endswith(".py")}
        paths = {*left_out, *self.project.survey.hidden, *bytecode} if self._overlays else set()
        overlays = set(self._overlays)
        return {path for path in paths if not overlays.isdisjoint(parents(path))}

    def _mount(self, bind_mounts: dict[str, str]) -> None:
        wanted = []
        for number, path in enumerate(filter(lambda path: os.path.isdir(self.path + path), self._overlays)):
            os.makedirs(work_folder := f"{self.path}/{OVERLAY_WORK}/{number}")
            wanted.append(Mount(self.project.source(path), self.path + path, work_folder))
        wanted += [Mount(source, self.path + path) for path, source in bind_mounts.items()]
        if wanted:
            self._namespace = Namespace(wanted)
            self.holder = self._namespace.holder

    def _files_to_watch(self, builder: Builder, shared: Listing) -> dict[str, str]:
        assert self.project.survey
        copies = [path for path, placed in builder.placed.items() if placed.kind == "file"]
        overlaid = self.project.survey.likely_leftovers if self._is_overlaid(self.project.root) else ()
        paths = (*copies, *overlaid, *shared.files)
        data = (path for path in paths if not path.endswith((".py", ".pyc")) and not builder.is_deleted(path))
        return {path: seen_from_outside(self.holder, self.path + path) for path in data}

    def _forget_folders_that_hid_nothing(self) -> None:
        """An overlay marks each new folder as one that hides the project's, whether or not the project has one."""
        notes, project = self.workdir.notes(), self.project
        paths = map(project.path_of, notes.deleted)
        deleted = [project.name_of(path) for path in paths if project.has(path) or project.has_stored(path)]
        if deleted != notes.deleted:
            notes.deleted = deleted
            self.workdir.keep_notes(notes)

    def _keep_bytecode(self) -> None:
        """Put it beside the stored code, so that later trials need not compile that again."""
        for path, copy in self._stored.items():
            if path.endswith(".py") and _bytecode_of(path) not in self._stored:
                with suppress(OSError):  # The module was not imported, or the snapshot is another user's.
                    bytecode = Path(self.path + _bytecode_of(path)).read_bytes()
                    if os.stat(self.path + path).st_mtime_ns == os.stat(copy).st_mtime_ns:
                        os.makedirs(os.path.dirname(_bytecode_of(copy)), exist_ok=True)
                        Path(draft := f"{_bytecode_of(copy)}.{os.urandom(4).hex()}").write_bytes(bytecode)
                        os.rename(draft, _bytecode_of(copy))


def _bytecode_of(source: str) -> str:
    folder, name = os.path.split(source)
    return f"{folder}/__pycache__/{name.removesuffix('.py')}.{sys.implementation.cache_tag}.pyc"
