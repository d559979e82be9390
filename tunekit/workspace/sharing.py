"""Give a sandbox the project's own `shared` paths, and hand to the project what a trial has added to them.

A shared folder is a bind mount, so that `data/../x` stays in the sandbox. Where mounts are forbidden, it is a link if
the experiment has named it, or if it is large. Otherwise it is *split*: the sandbox gets a real folder, whose entries
are shared one by one. A folder is also split around anything that is not shared, such as an ignored file.

What a trial makes in a split folder, or under a shared path that did not exist, is its own until it has ended well.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tunekit.system.files import entries_below, is_real_folder
from tunekit.workspace.builder import Builder
from tunekit.workspace.listing import CACHES, Listing, scan
from tunekit.workspace.project import Project, is_within, parents
from tunekit.workspace.workdir import Workdir

MOST_ENTRIES_LISTED = 1_000
_DATABASES = (".db", ".sqlite", ".sqlite3")


def list_shared(project: Project) -> Listing:
    listing = Listing(project, MOST_ENTRIES_LISTED)
    for path in project.shared_paths:
        listing.add_shared(path)
    return listing


class Sharing:
    def __init__(self, project: Project, builder: Builder, own: list[str], can_mount: Callable[[], bool]) -> None:
        """`own` has the paths that the trial has made or deleted in earlier attempts."""
        self.listing = list_shared(project)
        self.bind_mounts: dict[str, str] = {}
        """The real folder for each path."""
        self._project, self._builder, self._can_mount = project, builder, can_mount
        self._code = set(project.stored_code_in_shared_paths())
        inputs = filter(project.given_inputs.match, self.listing.files)
        literals = [*project.ignored.literal_paths, *project.given_inputs.literal_paths, *project.outputs]
        not_shared = filter(project.is_shared, (*own, *self._code, *self.listing.hidden, *inputs, *literals))
        self._not_wholly_shared = {each for path in not_shared for each in (path, *parents(path))}

    def place(self) -> None:
        for path in self._project.shared_paths:
            self._share(path)

    def _share(self, path: str) -> None:
        project, source = self._project, os.path.realpath(self._project.source(path))
        is_folder = os.path.isdir(source)
        is_hidden = path in self.listing.hidden or path in project.outputs or project.ignored.match(path, is_folder)
        if is_hidden or path in self._code or not os.path.exists(source) or self._builder.is_deleted(path):
            return
        is_an_input = project.given_inputs.match(path, is_folder)
        if self._is_a_link_out_of_what_is_shared(path, source):
            self._builder.link(path, os.path.relpath(source, os.path.dirname(path)))
        elif is_folder and (is_an_input or self._must_split(path)):
            self._builder.folder(path)
            for entry in scan(source):
                if entry.name not in CACHES:
                    self._share(f"{path}/{entry.name}")
        elif is_folder and self._can_mount():
            self._builder.folder(path)
            self.bind_mounts[path] = source
        elif is_an_input:
            self._builder.copy(path, source)
        elif is_folder or path.endswith(_DATABASES):  # SQLite damages a database that is opened by two hard links.
            self._builder.link(path, source)
        else:
            self._builder.hard_link(path, source)

    def _is_a_link_out_of_what_is_shared(self, path: str, target: str) -> bool:
        """Such a link, like `data/notes -> ../notes`, must lead to the trial's own version of its target."""
        project = self._project
        is_an_inner_link = path not in project.shared_paths and os.path.islink(path)
        really_shared = map(os.path.realpath, project.shared_paths)
        return (
            is_an_inner_link
            and is_within(target, project.root)
            and not any(is_within(target, each) for each in really_shared)
        )

    def _must_split(self, folder: str) -> bool:
        if folder in self._not_wholly_shared:
            return True
        may_be_a_link = self._project.names_shared or not self.listing.is_whole
        return not may_be_a_link and not self._can_mount()


def hand_over(project: Project, workdir: Workdir) -> None:
    """Move what the trial has made under shared paths into the project. Call this between attempts."""
    notes = workdir.notes()
    replaced = {project.path_of(name) for name in notes.deleted}
    handed_over = [path for shared in project.shared_paths for path in _hand_over(project, workdir, shared, replaced)]
    if not replaced.isdisjoint(handed_over):
        notes.deleted = [name for name in notes.deleted if project.path_of(name) not in handed_over]
        workdir.keep_notes(notes)


def _hand_over(project: Project, workdir: Workdir, path: str, replaced: set[str]) -> list[str]:
    """A new folder arrives whole, so that no other trial takes half a download for all of it."""
    own, target = workdir.place_of(project.name_of(path)), Path(os.path.realpath(project.source(path)))
    is_folder = is_real_folder(own)
    is_behind_a_link = any(folder.is_symlink() for folder in own.parents if workdir.trial_folder in folder.parents)
    if not os.path.lexists(own) or is_behind_a_link or _stays_own(project, path, is_folder):
        return []
    inner = (path + entry.path.removeprefix(str(own)) for entry in entries_below(own))
    if is_folder and (target.is_dir() or any(_stays_own(project, each, False) for each in inner)):
        moved = [each for name in os.listdir(own) for each in _hand_over(project, workdir, f"{path}/{name}", replaced)]
        with suppress(OSError):  # Some of its files stay the trial's own.
            own.rmdir()
        return moved
    if os.path.lexists(target) and (is_folder or path not in replaced):
        return []  # Another trial was quicker. This one keeps its own, so that nothing is lost.
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    shutil.move(own, draft)
    try:
        draft.replace(target)
    except OSError:
        shutil.move(draft, own)  # Another trial has just made it.
        return []
    return [path]


def _stays_own(project: Project, path: str, is_folder: bool) -> bool:
    return project.ignored.match(path, is_folder) or project.given_inputs.match(path, is_folder)
