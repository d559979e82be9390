"""Choose between a copy and an overlay, or refuse a project that is too large for either.

A copy is the plainer of the two, so a small project always gets one.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from tunekit.basics.units import count, format_size
from tunekit.system.files import is_real_folder
from tunekit.workspace.listing import Listing, ProjectListing, ignored_below
from tunekit.workspace.namespace import why_no_overlay
from tunekit.workspace.project import Project, Survey, is_within, outermost
from tunekit.workspace.too_large import MOST_BYTES, MOST_FILES, too_large

SMALL_FILES, SMALL_BYTES = 300, 16_000_000
_MOST_ENTRIES_SURVEYED = 5 * MOST_FILES
_MOST_LIKELY_LEFTOVERS = 500
_MOST_FOLDERS_WATCHED = 200
_MOST_FILES_OF_SMALL_TREES = 100
_latest_surveys: dict[Project, Survey] = {}


@dataclass(frozen=True)
class Way:
    """How a sandbox gets the project, and why."""

    overlays: tuple[str, ...]
    """The folders that get an overlay. Without any, the whole project is copied."""
    reason: str

    def __str__(self) -> str:
        what = "an overlay on" if self.overlays else "a copy of"
        return f"each trial gets {what} the project, as {self.reason}"


def surveyed(project: Project, place: Path, obstacle: str | None = None) -> Project:
    """Return the project with a new survey of its files. Like `choose_way`, this refuses one that is too large."""
    if project.workdir == "project":
        return project
    survey = _survey(project)
    project = replace(project, survey=survey)
    way = choose_way(project, place, obstacle)
    if not survey.is_whole:  # An overlay must also hide the ignored files that the listing has not reached.
        survey = replace(survey, hidden=(*survey.hidden, *_all_that_is_ignored(project, way)))
    return replace(project, survey=survey)


def _survey(project: Project) -> Survey:
    """List the project once, up to a bound, and keep what is needed to choose a way and to build overlays."""
    listing = ProjectListing(project, trees_of(project), _MOST_ENTRIES_SURVEYED)
    return Survey(
        trees=tuple(listing.trees),
        small_trees=_small_trees(project, listing.trees),
        files=listing.count,
        size=listing.size,
        is_whole=listing.is_whole,
        has_other_owners=_has_other_owners(listing),
        hidden=tuple(listing.hidden),
        redirected_links=listing.redirected_links,
        git_files=tuple(path for path in listing.repositories if os.path.isfile(path)),
        likely_leftovers=_likely_leftovers(listing),
        folder_times=_times_of(project, listing.folders[:_MOST_FOLDERS_WATCHED]),
    )


def with_a_current_survey(project: Project, place: Path, obstacle: str | None) -> Project:
    """Return the project with its latest survey, or with a new one if its top folders have changed since.

    With an old survey, an overlay would show a new link or a new ignored file just as it is in the project.
    """
    survey = _latest_surveys.get(project, project.survey)
    if survey and survey.folder_times == _times_of(project, survey.folder_times):
        return replace(project, survey=survey)
    project = surveyed(project, place, obstacle)
    assert project.survey
    _latest_surveys.clear()
    _latest_surveys[project] = project.survey
    return project


def _times_of(project: Project, folders: Iterable[str]) -> dict[str, int]:
    """Return when each folder last gained or lost an entry.

    Comparing these times shows cheaply whether a survey is out of date.
    """
    times = {}
    for folder in folders:
        with suppress(OSError):  # It has been removed.
            times[folder] = os.stat(project.source(folder)).st_mtime_ns
    return times


def trees_of(project: Project) -> list[str]:
    """Return the paths from which a listing of the project starts: its root, and the named paths.

    A named path that lies in the root is inside another search, which the root's own listing leaves out.
    """
    return list(dict.fromkeys([project.root, *outermost(project.named)]))


def choose_way(project: Project, place: Path, obstacle: str | None = None) -> Way:
    """Choose a copy or overlays for a sandbox on the disk of `place`, or raise if neither is possible.

    `obstacle` is a reason of the caller's to use no overlay.
    """
    survey = project.survey
    assert survey
    if _fits(survey, SMALL_FILES, SMALL_BYTES):
        return Way((), f"it is small: {_extent(survey)}")
    can_be_copied = _fits(survey, MOST_FILES, MOST_BYTES)
    if project.workdir == "copy":
        obstacle = "`workdir` is `copy`"
    elif can_be_copied and survey.has_other_owners:
        obstacle = "an overlay cannot change files of another owner or group"
    folders = _folders_to_overlay(project, survey)
    obstacle = obstacle or _too_much_beside(project, folders) or why_no_overlay(project, folders, place)
    if not obstacle:
        return Way(folders, f"it has {_extent(survey)}")
    if not can_be_copied:
        raise too_large(project, obstacle)
    return Way((), f"{obstacle}; it has {_extent(survey)}")


def _fits(survey: Survey, most_files: int, most_bytes: int) -> bool:
    return survey.is_whole and survey.files <= most_files and survey.size <= most_bytes


def _extent(survey: Survey) -> str:
    extent = f"{count(survey.files, 'file')} and {format_size(survey.size)}"
    return extent if survey.is_whole else f"over {extent}"


def _folders_to_overlay(project: Project, survey: Survey) -> tuple[str, ...]:
    """Return the trees that would each get an overlay. Single files and small trees are copied in any case."""
    trees = [tree for tree in outermost(survey.trees) if tree not in survey.small_trees]
    return tuple(tree for tree in trees if is_real_folder(project.source(tree)))


def _small_trees(project: Project, trees: list[str]) -> tuple[str, ...]:
    """Return the folders outside the root that are copied even beside an overlay, as together they are small.

    A copy is better where it is cheap, since a trial could not remove or rename the folder of a mount.
    """
    small = []
    files_left, bytes_left = _MOST_FILES_OF_SMALL_TREES, SMALL_BYTES
    outside = (tree for tree in outermost(trees) if not is_within(project.root, tree) and os.path.isdir(tree))
    for tree in islice(outside, _MOST_FILES_OF_SMALL_TREES):
        listing = Listing(project, files_left)
        listing.add([tree])
        if listing.is_whole and listing.count <= files_left and listing.size <= bytes_left:
            small.append(tree)
            files_left -= listing.count
            bytes_left -= listing.size
    return tuple(small)


def _too_much_beside(project: Project, overlays: tuple[str, ...]) -> str | None:
    """Return an obstacle if what must be copied beside these overlays is too large.

    Only a folder can have an overlay, so single files outside the root are copied in any case.
    """
    assert project.survey
    listing = Listing(project, _MOST_ENTRIES_SURVEYED)
    listing.add(set(outermost(project.survey.trees)) - set(overlays))
    if listing.count > MOST_FILES or listing.size > MOST_BYTES:
        return "an overlay cannot give the single files that lie outside its root"
    return None


def _all_that_is_ignored(project: Project, way: Way) -> list[str]:
    """Return every path that `ignore` matches. The overlaid folders are walked only if a line may match anywhere."""
    if project.ignored.are_all_literal:
        return [path for path in project.ignored.literal_paths if project.ignored.match(path, os.path.isdir(path))]
    ignored: list[str] = []
    for tree in way.overlays:
        ignored += ignored_below(project, tree)
    return ignored


def _has_other_owners(listing: Listing) -> bool:
    """Tell whether a folder that the user may write to has a file of another owner or group.

    An overlay could not change that file, since a user namespace knows only the user's own id and main group.
    """
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        return False  # Root needs no user namespace.
    foreign = (path for path, status in listing.files.items() if (status.st_uid, status.st_gid) != (user, group))
    return any(os.access(os.path.dirname(path), os.W_OK) for path in foreign)


def _likely_leftovers(listing: Listing) -> tuple[str, ...]:
    """Return the files that an earlier run is likeliest to have left, as not all of an overlay can be watched.

    The newest files of each folder come first. A folder that is one of many alike, as in a data set, gives fewer.
    """
    taken = dict.fromkeys(listing.weights, 0)
    unlikeliness = {}
    for path in sorted(listing.files, key=lambda path: -listing.files[path].st_mtime_ns):
        folder = os.path.dirname(path)
        if folder in taken and not path.endswith(".py"):
            taken[folder] += 1
            unlikeliness[path] = taken[folder] * listing.weights[folder]
    return tuple(sorted(unlikeliness, key=unlikeliness.__getitem__)[:_MOST_LIKELY_LEFTOVERS])
