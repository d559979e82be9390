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
    """List the project's shared paths, as far as their first `MOST_ENTRIES_LISTED` entries.

    A shared data set may have millions of files, and this is done for every attempt.
    """
    listing = Listing(project, MOST_ENTRIES_LISTED)
    for path in project.shared_paths:
        listing.add_shared(path)
    return listing


class Sharing:
    """Places the shared paths in one sandbox."""

    def __init__(self, project: Project, builder: Builder, own: list[str], can_mount: Callable[[], bool]) -> None:
        """Work out which folders must be split. `own` has the paths that earlier attempts have made or deleted."""
        self.listing = list_shared(project)
        self.bind_mounts: dict[str, str] = {}
        """The real folder for each path."""
        self._project = project
        self._builder = builder
        self._can_mount = can_mount
        self._code = set(project.stored_code_in_shared_paths())
        self._not_wholly_shared: set[str] = set()
        """The exceptions within the shared paths, and the folders that hold them."""
        inputs = filter(project.given_inputs.match, self.listing.files)
        literals = [*project.ignored.literal_paths, *project.given_inputs.literal_paths, *project.outputs]
        for path in filter(project.is_shared, (*own, *self._code, *self.listing.hidden, *inputs, *literals)):
            self._not_wholly_shared.update([path, *parents(path)])

    def place(self) -> None:
        for path in self._project.shared_paths:
            self._share(path)

    def _share(self, path: str) -> None:
        """Place a shared path, or an entry of a split folder, in the way that suits its kind."""
        source = os.path.realpath(self._project.source(path))
        is_folder = os.path.isdir(source)
        if not os.path.exists(source) or self._is_left_out(path, is_folder):
            return
        if self._is_a_link_out_of_what_is_shared(path, source):
            self._builder.link(path, os.path.relpath(source, os.path.dirname(path)))
        elif is_folder:
            self._share_folder(path, source)
        else:
            self._share_file(path, source)

    def _is_left_out(self, path: str, is_folder: bool) -> bool:
        """Tell whether the entry is not shared after all, since it is hidden, is stored code, or has been deleted."""
        project = self._project
        is_hidden = path in self.listing.hidden or path in project.outputs or project.ignored.match(path, is_folder)
        return is_hidden or path in self._code or self._builder.is_deleted(path)

    def _share_folder(self, path: str, source: str) -> None:
        """Split the folder if that is needed. Otherwise mount it, or link it where mounts are forbidden."""
        if self._must_split(path):
            self._builder.folder(path)
            for entry in scan(source):
                if entry.name not in CACHES:
                    self._share(f"{path}/{entry.name}")
        elif self._can_mount():
            self._builder.folder(path)
            self.bind_mounts[path] = source
        else:
            self._builder.link(path, source)

    def _share_file(self, path: str, source: str) -> None:
        """Link the project's own file. One that is listed under `inputs` is copied, as each trial gets its own."""
        if self._project.given_inputs.match(path):
            self._builder.copy(path, source)
        elif path.endswith(_DATABASES):  # SQLite damages a database that is opened by two hard links.
            self._builder.link(path, source)
        else:
            self._builder.hard_link(path, source)

    def _is_a_link_out_of_what_is_shared(self, path: str, target: str) -> bool:
        """Tell whether the path is a link from inside a shared folder to a part of the project that is not shared.

        Such a link, like `data/notes -> ../notes`, must lead to the trial's own version of its target.
        """
        project = self._project
        if path in project.shared_paths or not os.path.islink(path):
            return False
        is_target_shared = any(is_within(target, os.path.realpath(shared)) for shared in project.shared_paths)
        return is_within(target, project.root) and not is_target_shared

    def _must_split(self, folder: str) -> bool:
        """Tell whether the sandbox needs a real folder here, whose entries are shared one by one.

        It does if the folder holds something that is not shared, or if it can be neither a link nor a mount.
        """
        if self._project.given_inputs.match(folder, is_folder=True) or folder in self._not_wholly_shared:
            return True
        may_be_a_link = self._project.names_shared or not self.listing.is_whole
        return not may_be_a_link and not self._can_mount()


def hand_over(project: Project, workdir: Workdir) -> None:
    """Move what the trial has made under shared paths into the project. Call this between attempts.

    A download or a cache is then there for all later trials.
    """
    notes = workdir.notes()
    replaced = {project.path_of(name) for name in notes.deleted}
    handed_over = []
    for shared in project.shared_paths:
        handed_over += _hand_over(project, workdir, shared, replaced)
    if not replaced.isdisjoint(handed_over):  # The trial is to see these again, as they are now its own version.
        notes.deleted = [name for name in notes.deleted if project.path_of(name) not in handed_over]
        workdir.keep_notes(notes)


def _hand_over(project: Project, workdir: Workdir, path: str, replaced: set[str]) -> list[str]:
    """Move the trial's own entry at this shared path into the project, and return the paths that have moved.

    A new folder arrives whole, so that no other trial takes half a download for all of it. A file of the project's is
    overwritten only if it is among those that the trial has `replaced`.
    """
    own = workdir.place_of(project.name_of(path))
    target = Path(os.path.realpath(project.source(path)))
    is_folder = is_real_folder(own)
    if not os.path.lexists(own) or _is_behind_a_link(own, workdir) or _stays_own(project, path, is_folder):
        return []
    if is_folder and (target.is_dir() or _holds_what_stays_own(project, path, own)):
        return _hand_over_each_entry(project, workdir, path, replaced)
    may_overwrite = not is_folder and path in replaced
    if os.path.lexists(target) and not may_overwrite:
        return []  # Another trial was quicker. This one keeps its own, so that nothing is lost.
    if not _move_at_once(own, target, may_overwrite):
        return []
    return [path]


def _hand_over_each_entry(project: Project, workdir: Workdir, folder: str, replaced: set[str]) -> list[str]:
    """Hand over the entries of a folder that cannot move whole, and return the paths that have moved."""
    own = workdir.place_of(project.name_of(folder))
    moved = []
    for name in os.listdir(own):
        moved += _hand_over(project, workdir, f"{folder}/{name}", replaced)
    with suppress(OSError):  # Some of its files stay the trial's own.
        own.rmdir()
    return moved


def _move_at_once(own: Path, target: Path, may_overwrite: bool) -> bool:
    """Move an entry so that it appears whole, even across disks. If that fails, put it back and return false."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    shutil.move(own, draft)
    try:
        _rename(draft, target, may_overwrite)
    except OSError:
        shutil.move(draft, own)  # Another trial has just made it.
        return False
    return True


def _rename(source: Path, target: Path, may_overwrite: bool) -> None:
    """Rename an entry, and fail if another trial has just put a file there, which a plain rename would replace."""
    if not may_overwrite and not is_real_folder(source):
        try:
            os.link(source, target, follow_symlinks=False)
        except FileExistsError:
            raise
        except OSError:
            pass  # This disk has no hard links, so only the caller's earlier look guards the target.
        else:
            source.unlink()
            return
    source.replace(target)


def _is_behind_a_link(own: Path, workdir: Workdir) -> bool:
    """Tell whether the way to this entry leads through a link of the trial's, so that it may be anybody's file."""
    return any(folder.is_symlink() for folder in own.parents if workdir.trial_folder in folder.parents)


def _holds_what_stays_own(project: Project, path: str, own: Path) -> bool:
    """Tell whether `own`, the trial's version of the folder at `path`, has an entry that must not be handed over."""
    inner_paths = (path + entry.path.removeprefix(str(own)) for entry in entries_below(own))
    return any(_stays_own(project, inner, is_folder=False) for inner in inner_paths)


def _stays_own(project: Project, path: str, is_folder: bool) -> bool:
    """Tell whether `ignore` or `inputs` names the path. Each trial has its own version of such a path."""
    return project.ignored.match(path, is_folder) or project.given_inputs.match(path, is_folder)
