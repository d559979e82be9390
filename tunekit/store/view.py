"""Find a search's folder, and gather everything that a view shows of the search at one moment."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunekit.basics.errors import refusal
from tunekit.basics.units import count
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.folder import SearchFolder
from tunekit.store.live import LAUNCHES, LIVE, TRACKING, LaunchStatus, Live, Machine, Tracking
from tunekit.store.remote import Remote
from tunekit.workspace.workdir import Workdir


@dataclass(frozen=True)
class SearchView:
    folder: SearchFolder
    record: SearchRecord
    live: Live
    tracking: Tracking
    now: float = field(default_factory=time.time)

    @classmethod
    def of(cls, folder: SearchFolder, record: SearchRecord) -> "SearchView":
        """Return the view of a record that the caller has, with the folder's hints about trials and MLflow."""
        live = LIVE.read(folder.live) if record.state == "running" else Live()
        return cls(folder, record, live, TRACKING.read(folder.tracking))

    @classmethod
    def of_the_journal(cls, folder: SearchFolder, record: SearchRecord) -> "SearchView":
        """Return the view without the folder's hints, which takes no reading."""
        return cls(folder, record, Live(), Tracking())

    @classmethod
    def read(cls, path: Path) -> "SearchView":
        """Read the search that the path names, or refuse if none has begun there."""
        folder = find_folder(path)
        record = folder.read()
        if not record.experiment:
            why = "is still starting" if folder.is_held else "was stopped before it began"
            raise refusal(f"the search in {folder.path} {why}", "try again once it has a trial")
        return cls.of(folder, record)

    @property
    def uses_mlflow(self) -> bool:
        return self.record.experiment.get("mlflow") is not None

    @property
    def mlflow_lag(self) -> float:
        """Seconds of the journal that MLflow does not have yet."""
        return max(self.record.updated - max(self.tracking.through, self.record.created), 0.0)

    @property
    def mlflow_is_complete(self) -> bool:
        """Whether MLflow has all of the journal, and the last sync has had no error."""
        if self.record.has_lost_lines and self.tracking.through < self.record.updated:
            return False  # The sync counted its lines before some were lost, so the counts cannot be compared.
        return self.tracking.lines >= self.record.lines and not self.tracking.error

    def trial(self, number: int) -> TrialRecord:
        """Return the trial that the user has asked for, or refuse with the reason why there is none."""
        trials = self.record.trials
        if number in trials:
            return trials[number]
        message = f"there is no trial {number}"
        if self.record.has_lost_lines and 0 <= number < self.record.next_trial:
            raise refusal(message, "the journal is damaged, and has lost it")
        raise refusal(message, f"this search has {count(len(trials), 'trial')}, numbered from 0")

    def places_of(self, trial: TrialRecord) -> dict[str, Any]:
        """Return where the user finds the trial's `dir`, `workdir` and `checkpoint`.

        Under `workdir: project`, trials have no working folder of their own, and write in the project itself.
        """
        workdir = self.folder.workdir(trial.id).path
        if self.record.experiment.get("workdir") == "project":
            workdir = (self.folder.path / self.record.experiment["source"]["root"]).resolve()
        return {"dir": self.folder.files(trial.id), "workdir": workdir, "checkpoint": self._checkpoint_of(trial)}

    def _checkpoint_of(self, trial: TrialRecord) -> Path | str | None:
        """Return the trial's best checkpoint. For a program that has none, it is the folder that has its files."""
        if saved := trial.best_checkpoint:
            place = self.folder.locate(saved.path)
            return place.uri if isinstance(place, Remote) else place
        is_a_program = self.record.experiment.get("command")
        if is_a_program and trial.score is not None and not trial.checkpoints:
            return next(iter(self.filled_folders(trial)), None)
        return None

    def filled_folders(self, trial: TrialRecord) -> list[Path]:
        """Return those of `trial.dir` and the trial's working folder in which it has made a file.

        Views name only these, so that the user is not sent to an empty folder.
        """
        filled = []
        files = self.folder.files(trial.id)
        if any(path.is_file() for path in files.rglob("*")):
            filled.append(files)
        workdir = self.folder.workdir(trial.id)
        if _may_have_files(workdir):
            filled.append(workdir.path)
        return filled

    def number_of(self, trial: str) -> int:
        """Return the id of the trial that the user has typed, as its number or as `best`."""
        if trial == "best":
            best = self.record.best
            if not best:
                raise refusal("this search has no best trial", "`tunekit explain` shows why its trials failed")
            return best.id
        if not trial.isdecimal():
            raise refusal(f"{trial!r} is not a trial", "give a trial's number, or `best`")
        return int(trial)

    @property
    def machines(self) -> list[Machine]:
        """The machines that the search uses now. There are none once it has ended."""
        return self.live.machines if self.record.state == "running" else []

    @property
    def launches(self) -> list[LaunchStatus]:
        """The workers that the search starts by itself. There are none once it has ended."""
        workers = self.record.experiment.get("ray", {}).get("workers")
        if self.record.state == "running" and isinstance(workers, dict) and workers.get("launch"):
            return LAUNCHES.read(self.folder.launch_status).workers
        return []

    def report_age(self, trial: TrialRecord) -> float | None:
        """Return the seconds since the trial's last report, or `None` if it is not running or has not reported.

        Views show it, so that the user sees a trial fall silent before the watchdog acts.
        """
        if trial.status != "running" or trial.attempt_log.last_report is None:
            return None
        return max(self.now - trial.attempt_log.last_report, 0.0)


def _may_have_files(workdir: Workdir) -> bool:
    """Tell whether the trial has made files there, or may have. A view must also work for a user who cannot look."""
    try:
        return bool(workdir.made())
    except OSError:
        return True


def named_folder(path: Path) -> SearchFolder:
    """Return the search folder that the user means by the folder itself, by its journal, or by its experiment file."""
    path = path.expanduser()
    if path.name == SearchFolder(path).journal.name:
        path = path.parent
    elif path.is_file():
        from tunekit.experiment.reader import read_folder

        path = read_folder(path)
    return SearchFolder(path.resolve())


def find_folder(path: Path) -> SearchFolder:
    """Return the search folder that the path names, or refuse if it has no search, and suggest those inside it."""
    folder = named_folder(path)
    if folder.journal.exists() or folder.is_held:
        return folder
    path = path.expanduser()
    if path.exists() and not path.is_dir():  # It is a file, so the message names the folder that it stands for.
        path = folder.path
    journals = [*path.glob("*/journal.jsonl"), *path.glob("runs/*/journal.jsonl")]
    inside = sorted(str(journal.parent) for journal in journals)
    fix = f"use one of: {', '.join(inside[:8])}" if inside else "give a search folder, such as runs/digits"
    raise refusal(f"there is no search in {path}", fix)
