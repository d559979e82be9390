"""Find the paths outside a project's root that its code or its experiment names, such as `../corpus`.

This reads text, so it is a guess. A path that it takes in vain costs time, or a question. One that it misses is not
there, and the trial's error then says how to add it.
"""

import fnmatch
import os
import re
from collections.abc import Iterator

from tunekit.workspace.listing import is_a_search, scan, signs_in
from tunekit.workspace.project import parents

_LEVELS_ABOVE = 2
_MOST_ENTRIES = 20_000
_AFTER_DOTS = re.compile(r"""((?:\.\./)+)([^/'"\n]+)""")
_VARIABLE = re.compile(r"\$?\{[^}]*\}?|%\w|\$\w+")
_GOES_UP = re.compile(r"""["'/]\.\.["']|[."]parents?\b|\bdirname\b|\bpardir\b""")
_ASSIGNED = re.compile(r"\s*(?:\w+\.)?(\w+)\s*(?::[^=]+)?=")
_JOINED_NAME = re.compile(r"""(?:[/,]\s*f?["']|["'}]/)(?=([^/'"\n]+))""")
_CLIMBS = re.compile(r"\bfor\b.*\bin\b.*\.parents\b(?!\[\d)|\b(\w+) = (?:\1\.parent\b|[\w.]*dirname\(\1\))")
_QUOTED_NAME = re.compile(r"""["']([\w.-]+)(?=["'])""")
_MARKERS_OF_A_ROOT = (".project-root", ".here", "pyproject.toml", "setup.py")
_MARKERS = (*_MARKERS_OF_A_ROOT, "setup.cfg", ".git")
_IN_A_SEARCH = re.compile(r"[\w./-]+/trials/\d+/[\w./=-]+")


def named_above(text: str, directory: str, script_folders: list[str]) -> list[str]:
    """Return the entries of the folders above `directory` that the text names.

    A sandbox has only the project's root, so code that reads `../corpus` would otherwise not find it.
    """
    found: set[str] = set()
    for start in {directory, *script_folders}:
        found.update(_after_dots(text, start))
    within_reach = parents(directory)[:-1]  # The entries of `/` are the system's.
    if not _CLIMBS.search(text):  # Only a loop over the parents goes further up.
        within_reach = within_reach[:_LEVELS_ABOVE]
    found.update(_joined_to_a_parent(_lines_that_go_up(text), directory, within_reach))
    on_the_way = {directory, *parents(directory)}
    return sorted(found - on_the_way)


def markers_above(text: str, root: str) -> list[str]:
    """Return the files for which code may look from folder to folder upwards, as git does for `.git`.

    A sandbox usually lies inside the project. Without them, such a walk would leave it, and find the user's own folder.
    """
    quoted: set[str] = set()
    if _CLIMBS.search(text) or "indicator" in text:  # Then the code may look for a marker of its own choice.
        quoted = set(_QUOTED_NAME.findall(text))
    found: dict[str, str] = {}
    for folder in (root, *parents(root)):
        for entry in scan(folder, _MOST_ENTRIES):
            if entry.name in _MARKERS or (entry.name in quoted and entry.is_file()):
                found.setdefault(entry.name, entry.path)
    return [path for path in found.values() if os.path.dirname(path) != root]


def folder_marked_as_root(text: str, markers: list[str]) -> list[str]:
    """Return the folder of the nearest marker of a root that the text names, as a list of one, or an empty list.

    Code that finds its project by a marker goes on to use the files beside that.
    """
    for path in markers:
        folder, name = os.path.split(path)
        if name in _MARKERS_OF_A_ROOT and name in text:
            return [folder]
    return []


def named_in_other_searches(text: str, directory: str) -> list[str]:
    """Return the files in search folders that the text names by a relative path, such as an earlier winner's model.

    Search folders are otherwise hidden from trials.
    """
    if "/trials/" not in text:
        return []
    names = _IN_A_SEARCH.findall(text)
    paths = {os.path.normpath(os.path.join(directory, name)) for name in names if not os.path.isabs(name)}
    return sorted(path for path in paths if os.path.exists(path) and is_in_a_search(path))


def is_in_a_search(path: str) -> bool:
    return any(is_a_search(signs_in(folder)) for folder in (path, *parents(path)))


def _after_dots(text: str, start: str) -> Iterator[str]:
    """Yield the existing paths that the text names as in `../corpus`, seen from the folder `start`.

    A name may have a blank, as in `../my corpus`, or end at one. A variable, as in `../corpus_{language}`, matches
    anything.
    """
    for dots, rest in set(_AFTER_DOTS.findall(text)):
        first_word = re.split(r"[\s,;)\]]", rest)[0]
        patterns = {_VARIABLE.sub("*", name) for name in (rest, first_word)} - {"*"}
        folder = os.path.normpath(os.path.join(start, dots))
        names = _names_in(folder)
        for pattern in patterns:
            yield from (os.path.join(folder, name) for name in fnmatch.filter(names, pattern))


def _lines_that_go_up(text: str) -> str:
    """Return the lines that work out a parent folder, or that join a name to a variable which such a line has set.

    Only these are searched for names, so that not every string in the code brings in a folder from above.
    """
    lines = text.splitlines()
    found = [line for line in lines if _GOES_UP.search(line)]
    assignments = filter(None, map(_ASSIGNED.match, found))
    variables = {assignment[1] for assignment in assignments}
    if variables:
        joins = re.compile(rf"""\b(?:{"|".join(variables)})(?:\s*[/+,]\s*f?["']|\}}/|/\w)""")
        found += filter(joins.search, lines)
    return "\n".join(found)


def _joined_to_a_parent(text: str, directory: str, above: list[str]) -> Iterator[str]:
    """Yield the paths that the text names as in `HERE.parent / "corpus"` or `join("..", "corpus")`.

    Each name is taken from the nearest of the folders `above` that has it, unless `directory` itself has it.
    """
    wanted = set(_JOINED_NAME.findall(text)) - set(_names_in(directory))
    for folder in above:
        found = wanted.intersection(_names_in(folder))
        wanted -= found
        yield from (os.path.join(folder, name) for name in found)


def _names_in(folder: str) -> list[str]:
    return [entry.name for entry in scan(folder, _MOST_ENTRIES)]
