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
    """What the search asks the user when it stops: what the trial did, and the settings that would answer it."""

    problem: str
    answers: str


class Continued(NamedTuple):
    """The paths of a file that a trial has read, and of what it then wrote."""

    read: str
    written: str


class LeftoverWatch:
    """Follows one attempt. What the trial has read is kept in its notes, and so counts over its restarts."""

    def __init__(self, project: Project, workdir: Workdir, files: dict[str, str], shared: Listing) -> None:
        """Start watching. `files` maps the user's paths to where the supervisor sees the trial's version of each."""
        self._project = project
        self._workdir = workdir
        self._shared = shared
        self._watch = ReadWatch(files)
        self._scores = 0
        self._noted_counts: tuple[int, int] | None = None
        self._late_reads: list[str] = []
        self._read_before_a_score = set(map(project.path_of, workdir.notes().read_before_a_score))
        self._keep_notes(self._watch.unwatched)  # What cannot be watched may have been read.

    def scores_come_through(self, pipe: Path) -> None:
        """Count a read only once the program has written to this pipe after it.

        A program that prints a score does not wait for it to be taken, so it may have read more by then.
        """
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
        """Count what a shared import has read, since that holds for every trial that is forked from it."""
        self._keep_notes(self._watch.new_reads())

    @property
    def is_time_to_look(self) -> bool:
        """Whether `question` is due. It lists the sandbox, so it is due only at the 1st, 2nd, 4th, 8th... score."""
        return self._scores.bit_count() == 1

    def question(self) -> Question | None:
        """Return what to ask if the trial seems to have gone on from an earlier file. The sandbox must be open."""
        read = {path for path in self._read_before_a_score if not self._has_an_answer(path)}
        if not read:
            return None
        written = self._written_to_the_sandbox()
        if not read.isdisjoint(self._shared.files):
            written |= self._written_to_shared_paths()
            read -= self._shared_files_from_before_the_search()
        new = {path for path in written if not self._was_there_before(path)}
        overwritten = [Continued(path, path) for path in sorted(read & written)]
        continued = overwritten + _series(sorted(read), new)
        if not continued:
            return None
        return Question(self._problem(continued[0]), self._answers(continued))

    def close(self) -> None:
        """Save the last reads in the trial's notes, though no score followed them, and stop watching."""
        self._watch.new_reads()
        self._keep_notes([])
        self._watch.close()

    def _keep_notes(self, read_before_a_score: Iterable[str]) -> None:
        """Add these paths to those that were read before a score, and save all reads if there are new ones.

        They must outlast the attempt, as a restart and a resume ask what the trial's score may depend on.
        """
        self._read_before_a_score.update(read_before_a_score)
        counts = len(self._read_before_a_score), len(self._watch.read)
        if counts == self._noted_counts:
            return
        self._noted_counts = counts
        name_of = self._project.name_of
        notes = self._workdir.notes()
        notes.read_before_a_score = sorted(map(name_of, self._read_before_a_score))
        notes.read = sorted({*(notes.read or ()), *map(name_of, self._read_before_a_score | self._watch.read)})
        self._workdir.keep_notes(notes)

    def _has_an_answer(self, path: str) -> bool:
        """Tell whether the experiment allows this read, by listing the file under `inputs`, or by name in `shared`."""
        if self._project.given_inputs.match(path):
            return True
        name = self._project.name_of(path)
        return any(fnmatch(name, os.path.normpath(line)) for line in self._project.shared)

    def _was_there_before(self, path: str) -> bool:
        """Tell whether the file existed when the attempt began.

        Trials write shared files in the project itself, so for those only the listing from that time can tell.
        """
        if self._project.is_shared(path):
            return path in self._shared.files
        return self._project.has(path)

    def _written_to_the_sandbox(self) -> set[str]:
        """Return the user's paths of the files that the trial has made or changed."""
        entries = self._workdir.entries()
        return {self._project.path_of(name) for name, place in entries.items() if not place.is_dir()}

    def _written_to_shared_paths(self) -> set[str]:
        """Return the shared files that are new or changed since the attempt began, whoever has written them.

        They are written in the project itself, so the sandbox does not show them.
        """
        before = {path: _version(status) for path, status in self._shared.files.items()}
        now = list_shared(self._project).files
        return {path for path, status in now.items() if before.get(path) != _version(status)}

    def _shared_files_from_before_the_search(self) -> set[str]:
        """Return the shared files that were last written before the search began, and so by none of its trials.

        They are not asked about. Who writes to a shared file cannot be seen, and the user's data may be updated.
        """
        first_line = first_journal_line(str(self._workdir.trial_folder.parents[1]))
        time = re.search(rb'"time": ?([\d.]+)', first_line)
        began = float(time[1]) if time else 0.0
        return {path for path, status in self._shared.files.items() if status.st_mtime < began}

    def _problem(self, continued: Continued) -> str:
        """Tell the user what the trial read and then wrote, and why that is suspect."""
        read = printable(self._project.name_of(continued.read))
        written = printable(self._project.name_of(continued.written))
        did = "may have read" if continued.read in self._watch.unwatched else "read"
        if self._project.is_shared(continued.read):
            then = "that was written again" if read == written else f"{written} was written"
            return (
                f"it {did} the shared {read}, which was written earlier in this search, and then {then}, "
                "so it may have gone on from another trial's training"
            )
        then = "wrote over its own copy" if read == written else f"wrote {written}"
        return (
            f"it {did} {read}, which was there before the search, and then {then}, "
            "so it may have gone on from an earlier run"
        )

    def _answers(self, continued: list[Continued]) -> str:
        """Offer a setting to paste for each thing that the user may have meant by these files."""
        project = self._project
        patterns = list(dict.fromkeys(map(self._pattern, continued)))
        ignore = project.setting("ignore", [*project.ignore, *patterns])
        inputs = project.setting("inputs", [*project.inputs, *patterns])
        answers = f"If trials are to start without it, add {ignore}. If each is meant to start from it, add {inputs}."
        if project.is_shared(continued[0].read):
            shared = project.setting("shared", [*project.shared, *patterns])
            answers += f" If they are meant to add to it, add {shared}."
        return f"{answers} Then run the search again."

    def _pattern(self, continued: Continued) -> str:
        """Return a line for `ignore` or `inputs` that matches the file, or its whole series, like `out/step-[0-9]*`.

        If only one file of a series were hidden, the script would go on from an earlier one.
        """
        read = self._project.name_of(continued.read).split("/")
        written = self._project.name_of(continued.written).split("/")
        if read == written:
            return pattern_for("/".join(read))
        differs = [old != new for old, new in zip(read, written, strict=True)]
        up_to_the_difference = read[: differs.index(True) + 1]
        folder, _, name = pattern_for("/".join(up_to_the_difference)).rpartition("/")
        return f"{folder}/{_NUMBER.sub('[0-9]*', name)}"


def _version(status: os.stat_result) -> tuple[int, int, int]:
    """Return values of which at least one changes when the file is written or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def _series(read: list[str], new: set[str]) -> list[Continued]:
    """Pair each file that was read with a new one whose path differs only in its numbers, which are higher.

    A trial that reads `checkpoint-6` and writes `checkpoint-7` has probably gone on from an earlier run.
    """
    last_of_each_series = {_without_numbers(path): path for path in sorted(new, key=_numbers)}
    continued = []
    for path in read:
        last = last_of_each_series.get(_without_numbers(path))
        if last and _numbers(last) > _numbers(path):
            continued.append(Continued(path, last))
    return continued


def _without_numbers(path: str) -> str:
    """Return what all paths of a series have in common."""
    return _NUMBER.sub("0", path)


def _numbers(path: str) -> list[int]:
    return list(map(int, _NUMBER.findall(path)))


def no_longer_seen(project: Project, workdir: Workdir) -> list[str]:
    """Return the names of the files that the trial has read before a score, and that `ignore` now matches.

    Its score may depend on them, and so cannot be ranked with those of trials that lack them.
    """
    return [name for name in workdir.notes().read_before_a_score if project.ignored.match(project.path_of(name))]


def has_lost_what_it_read(project: Project, workdir: Workdir) -> bool:
    """Tell whether a file that the trial read before a score is now ignored, or is gone from the project.

    Such a trial may have gone on from a file that later trials do not get.
    """
    for path in map(project.path_of, workdir.notes().read_before_a_score):
        is_there = project.has_stored(path) or project.has(path)
        if project.ignored.match(path) or not is_there:
            return True
    return False
