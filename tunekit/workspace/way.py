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
    overlays: tuple[str, ...]
    """The folders that get an overlay. Without any, the whole project is copied."""
    reason: str

    def __str__(self) -> str:
        return f"each trial gets {'an overlay on' if self.overlays else 'a copy of'} the project, as {self.reason}"


def surveyed(project: Project, place: Path, obstacle: str | None = None) -> Project:
    """Look at the project. This raises what `choose_way` does."""
    if project.workdir == "project":
        return project
    listing = ProjectListing(project, trees_of(project), _MOST_ENTRIES_SURVEYED)
    survey = Survey(
        tuple(listing.trees),
        _small_trees(project, listing.trees),
        listing.count,
        listing.size,
        listing.is_whole,
        _has_other_owners(listing),
        tuple(listing.hidden),
        listing.redirected_links,
        tuple(path for path in listing.repositories if os.path.isfile(path)),
        _likely_leftovers(listing),
        _times_of(project, listing.folders[:_MOST_FOLDERS_WATCHED]),
    )
    project = replace(project, survey=survey)
    way = choose_way(project, place, obstacle)
    if not survey.is_whole:
        survey = replace(survey, hidden=(*survey.hidden, *_all_that_is_ignored(project, way)))
    return replace(project, survey=survey)


def with_a_current_survey(project: Project, place: Path, obstacle: str | None) -> Project:
    """Look again if the project has changed, since an overlay would show a new link or ignored file as it is."""
    survey = _latest_surveys.get(project, project.survey)
    if survey and survey.folder_times == _times_of(project, survey.folder_times):
        return replace(project, survey=survey)
    project = surveyed(project, place, obstacle)
    assert project.survey
    _latest_surveys.clear()
    _latest_surveys[project] = project.survey
    return project


def _times_of(project: Project, folders: Iterable[str]) -> dict[str, int]:
    times = {}
    for folder in folders:
        with suppress(OSError):  # It has been removed.
            times[folder] = os.stat(project.source(folder)).st_mtime_ns
    return times


def trees_of(project: Project) -> list[str]:
    """The named paths that lie in the root are inside other searches, which the root's own listing leaves out."""
    return list(dict.fromkeys([project.root, *outermost(project.named)]))


def choose_way(project: Project, place: Path, obstacle: str | None = None) -> Way:
    """Choose for a sandbox on the disk of `place`. `obstacle` is a reason of the caller's to use no overlay."""
    survey = project.survey
    assert survey
    extent = f"{count(survey.files, 'file')} and {format_size(survey.size)}"
    fits = survey.is_whole and survey.files <= MOST_FILES and survey.size <= MOST_BYTES
    if survey.is_whole and survey.files <= SMALL_FILES and survey.size <= SMALL_BYTES:
        return Way((), f"it is small: {extent}")
    if project.workdir == "copy":
        obstacle = "`workdir` is `copy`"
    elif fits and survey.has_other_owners:
        obstacle = "an overlay cannot change files of another owner or group"
    trees = [tree for tree in outermost(survey.trees) if tree not in survey.small_trees]
    folders = tuple(tree for tree in trees if is_real_folder(project.source(tree)))
    obstacle = obstacle or _too_much_beside(project, folders) or why_no_overlay(project, folders, place)
    if not obstacle:
        return Way(folders, f"it has {'' if survey.is_whole else 'over '}{extent}")
    if not fits:
        raise too_large(project, obstacle)
    return Way((), f"{obstacle}; it has {extent}")


def _small_trees(project: Project, trees: list[str]) -> tuple[str, ...]:
    small, files_left, bytes_left = [], _MOST_FILES_OF_SMALL_TREES, SMALL_BYTES
    outside = (tree for tree in outermost(trees) if not is_within(project.root, tree) and os.path.isdir(tree))
    for tree in islice(outside, _MOST_FILES_OF_SMALL_TREES):
        listing = Listing(project, files_left)
        listing.add([tree])
        if listing.is_whole and listing.count <= files_left and listing.size <= bytes_left:
            small.append(tree)
            files_left, bytes_left = files_left - listing.count, bytes_left - listing.size
    return tuple(small)


def _too_much_beside(project: Project, overlays: tuple[str, ...]) -> str | None:
    """Only a folder can have an overlay. Single files outside the root are copied in any case."""
    assert project.survey
    listing = Listing(project, _MOST_ENTRIES_SURVEYED)
    listing.add(set(outermost(project.survey.trees)) - set(overlays))
    fits = listing.count <= MOST_FILES and listing.size <= MOST_BYTES
    return None if fits else "an overlay cannot give the single files that lie outside its root"


def _all_that_is_ignored(project: Project, way: Way) -> list[str]:
    if project.ignored.are_all_literal:
        return [path for path in project.ignored.literal_paths if project.ignored.match(path, os.path.isdir(path))]
    return [path for tree in way.overlays for path in ignored_below(project, tree)]


def _has_other_owners(listing: Listing) -> bool:
    """A user namespace knows only the user's own id and main group. Root needs no such namespace."""
    own = os.geteuid(), os.getegid()
    strangers = (path for path, status in listing.files.items() if (status.st_uid, status.st_gid) != own)
    return own[0] != 0 and any(os.access(os.path.dirname(path), os.W_OK) for path in strangers)


def _likely_leftovers(listing: Listing) -> tuple[str, ...]:
    """Take the newest files of each folder first, and more of them from a folder that is not one of many alike."""
    taken = dict.fromkeys(listing.weights, 0)
    unlikeliness = {}
    for path in sorted(listing.files, key=lambda path: -listing.files[path].st_mtime_ns):
        if (folder := os.path.dirname(path)) in taken and not path.endswith(".py"):
            taken[folder] += 1
            unlikeliness[path] = taken[folder] * listing.weights[folder]
    return tuple(sorted(unlikeliness, key=unlikeliness.__getitem__)[:_MOST_LIKELY_LEFTOVERS])
