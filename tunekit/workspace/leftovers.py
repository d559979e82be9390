"""Notice a trial that goes on from the files of an earlier run.

A script that finds `model.json` or `out/checkpoint-6` loads it, and tunekit cannot know whether that is meant. So the
search stops and asks when a trial has read a file on its way to a score, and has then replaced it or written the next
of its series. A shared file is asked about only if it was written during this search, and so probably by a trial.
"""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from tunekit.basics.values import printable
from tunekit.workspace.listing import Listing
from tunekit.workspace.paths import first_journal_line
from tunekit.workspace.project import Project, pattern_for
from tunekit.workspace.read_watch import ReadWatch
from tunekit.workspace.sharing import list_shared
from tunekit.workspace.workdir import Workdir

_NUMBER = re.compile(r"\d+")
_MOST_NAMED = 3


class Question(NamedTuple):
    problem: str
    answers: str


class Continued(NamedTuple):
    """The paths of a file that a trial has read, and of what it then wrote."""

    read: str
    written: str


class LeftoverWatch:
    """Follows one attempt. What the trial has read is kept in its notes, and so counts over its restarts."""

    def __init__(self, project: Project, workdir: Workdir, files: dict[str, str], shared: Listing) -> None:
        """`files` maps the paths to watch to where the supervisor sees the trial's version of each."""
        self._project, self._workdir, self._shared = project, workdir, shared
        self._watch = ReadWatch(files)
        self._scores = 0
        self._noted_counts: tuple[int, int] | None = None
        self._late_reads: list[str] = []
        self._read = set(map(project.path_of, workdir.notes().read_before_a_score))
        self._keep_notes(self._watch.unwatched)  # What cannot be watched may have been read.

    def scores_come_through(self, pipe: Path) -> None:
        """A program that prints its scores does not wait for them to be taken, so their order must be watched."""
        self._watch.wait_for_output(pipe)

    def note_a_score(self) -> None:
        """Count the reads that came before this score.

        A read that is noticed now may have come just after it, as when a script adds its result to a table at its end.
        So after the first score, a read counts only once a further score has come.
        """
        self._scores += 1
        if self._scores == 1:
            self._keep_notes(self._watch.new_reads())
        else:
            self._keep_notes(self._late_reads)
            self._late_reads = self._watch.new_reads()

    def note_the_import(self) -> None:
        """What a shared import has read counts for every trial that is forked from it."""
        self._keep_notes(self._watch.new_reads())

    @property
    def is_time_to_look(self) -> bool:
        """A look lists the sandbox, so it comes at the 1st, 2nd, 4th, 8th... score, and at the attempt's end."""
        return self._scores.bit_count() == 1

    def question(self) -> Question | None:
        """Call this while the sandbox is open."""
        project = self._project
        read = {path for path in self._read if not self._has_an_answer(path)}
        if not read:
            return None
        written = {project.path_of(name) for name, path in self._workdir.entries().items() if not path.is_dir()}
        if not read.isdisjoint(self._shared.files):
            written |= self._written_to_shared_paths()
            read -= self._shared_files_from_before_the_search()
        is_new = {path for path in written if not self._was_there_before(path)}
        continued = [Continued(path, path) for path in sorted(read & written)] + _series(sorted(read), is_new)
        return self._ask_about(continued) if continued else None

    def close(self) -> None:
        self._watch.new_reads()
        self._keep_notes([])
        self._watch.close()

    def _keep_notes(self, read_before_a_score: Iterable[str]) -> None:
        self._read.update(read_before_a_score)
        counts = len(self._read), len(self._watch.read)
        if counts != self._noted_counts:
            self._noted_counts, notes = counts, self._workdir.notes()
            notes.read_before_a_score = sorted(map(self._project.name_of, self._read))
            notes.read = sorted({*(notes.read or ()), *map(self._project.name_of, self._read | self._watch.read)})
            self._workdir.keep_notes(notes)

    def _has_an_answer(self, path: str) -> bool:
        """The experiment has listed the file under `inputs`, or under `shared` by its own name."""
        name, project = self._project.name_of(path), self._project
        return project.given_inputs.match(path) or any(fnmatch(name, os.path.normpath(line)) for line in project.shared)

    def _was_there_before(self, path: str) -> bool:
        if self._project.is_shared(path):
            return path in self._shared.files
        return self._project.has(path)

    def _written_to_shared_paths(self) -> set[str]:
        before, now = self._shared.files, list_shared(self._project).files
        return {
            path for path, status in now.items() if path not in before or _version(status) != _version(before[path])
        }

    def _shared_files_from_before_the_search(self) -> set[str]:
        """Whether a trial or another process writes to a shared file cannot be seen, and data may be updated."""
        first_line = first_journal_line(str(self._workdir.trial_folder.parents[1]))
        time = re.search(rb'"time": ?([\d.]+)', first_line)
        began = float(time[1]) if time else 0.0
        return {path for path, status in self._shared.files.items() if status.st_mtime < began}

    def _ask_about(self, continued: list[Continued]) -> Question:
        project, first = self._project, continued[0]
        read, written = (printable(project.name_of(path)) for path in first)
        did = "may have read" if first.read in self._watch.unwatched else "read"
        if project.is_shared(first.read):
            problem = f"it {did} the shared {read}, which was written earlier in this search, and then "
            problem += "that was written again" if read == written else f"{written} was written"
            problem += ", so it may have gone on from another trial's training"
        else:
            problem = f"it {did} {read}, which was there before the search, and then "
            problem += "wrote over its own copy" if read == written else f"wrote {written}"
            problem += ", so it may have gone on from an earlier run"
        patterns = list(dict.fromkeys(map(self._pattern, continued)))
        ignore = project.setting("ignore", [*project.ignore, *patterns])
        inputs = project.setting("inputs", [*project.inputs, *patterns])
        answers = f"If trials are to start without it, add {ignore}. If each is meant to start from it, add {inputs}."
        if project.is_shared(first.read):
            shared = project.setting("shared", [*project.shared, *patterns])
            answers += f" If they are meant to add to it, add {shared}."
        return Question(problem, f"{answers} Then run the search again.")

    def _pattern(self, continued: Continued) -> str:
        """Cover the whole series, or the script would go on from an earlier one of it."""
        read, written = (self._project.name_of(path).split("/") for path in continued)
        if read == written:
            return pattern_for("/".join(read))
        depth = next(index for index, pair in enumerate(zip(read, written, strict=True)) if pair[0] != pair[1])
        folder, _, name = pattern_for("/".join(read[: depth + 1])).rpartition("/")
        return f"{folder}/{_NUMBER.sub('[0-9]*', name)}"


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _series(read: list[str], new: set[str]) -> list[Continued]:
    """Pair each file that was read with a new one whose path differs only in its numbers, which are higher."""
    highest = {_NUMBER.sub("0", path): path for path in sorted(new, key=_numbers)}
    pairs = (Continued(path, highest.get(_NUMBER.sub("0", path), path)) for path in read)
    return [pair for pair in pairs if _numbers(pair.written) > _numbers(pair.read)]


def _numbers(path: str) -> list[int]:
    return list(map(int, _NUMBER.findall(path)))


def no_longer_seen(project: Project, workdir: Workdir) -> list[str]:
    """Return the names of the files that the trial has read before a score, and that `ignore` now matches."""
    return [name for name in workdir.notes().read_before_a_score if project.ignored.match(project.path_of(name))]


def has_lost_what_it_read(project: Project, workdir: Workdir) -> bool:
    """Tell whether such a file is now ignored, or has been moved out of the project."""
    paths = map(project.path_of, workdir.notes().read_before_a_score)
    return any(project.ignored.match(path) or not (project.has_stored(path) or project.has(path)) for path in paths)
