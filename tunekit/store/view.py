"""Everything that a view shows of a search at one moment."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunekit.basics.errors import refusal
from tunekit.basics.units import count
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.folder import SearchFolder
from tunekit.store.live import LIVE, TRACKING, Live, Machine, Tracking
from tunekit.store.remote import Remote


@dataclass(frozen=True)
class SearchView:
    folder: SearchFolder
    record: SearchRecord
    live: Live
    tracking: Tracking
    now: float = field(default_factory=time.time)

    @classmethod
    def of(cls, folder: SearchFolder, record: SearchRecord) -> "SearchView":
        live = LIVE.read(folder.live) if record.state == "running" else Live()
        return cls(folder, record, live, TRACKING.read(folder.tracking))

    @classmethod
    def read(cls, path: Path) -> "SearchView":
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
        if self.record.has_lost_lines and self.tracking.through < self.record.updated:
            return False  # It counted the lines before some were lost.
        return self.tracking.lines >= self.record.lines and not self.tracking.error

    def trial(self, number: int) -> TrialRecord:
        trials = self.record.trials
        if number not in trials:
            fix = f"this search has {count(len(trials), 'trial')}, numbered from 0"
            is_lost = self.record.has_lost_lines and 0 <= number < self.record.next_trial
            raise refusal(f"there is no trial {number}", "the journal is damaged, and has lost it" if is_lost else fix)
        return trials[number]

    def places_of(self, trial: TrialRecord) -> dict[str, Any]:
        """Its `dir`, `workdir` and `checkpoint`. A program's checkpoint is the folder that has its files."""
        folders = {"dir": self.folder.files(trial.id), "workdir": self.folder.workdir(trial.id).path}
        if self.record.experiment.get("workdir") == "project":
            folders["workdir"] = (self.folder.path / self.record.experiment["source"]["root"]).resolve()
        if saved := trial.best_checkpoint:
            place = self.folder.locate(saved.path)
            return folders | {"checkpoint": place.uri if isinstance(place, Remote) else place}
        is_a_program = self.record.experiment.get("command") and trial.score is not None and not trial.checkpoints
        return folders | {"checkpoint": next(iter(self.filled_folders(trial)), None) if is_a_program else None}

    def filled_folders(self, trial: TrialRecord) -> list[Path]:
        """Of `trial.dir` and its working folder, those in which it has made a file."""
        files, workdir = self.folder.files(trial.id), self.folder.workdir(trial.id)
        made = {files: (path for path in files.rglob("*") if path.is_file()), workdir.path: workdir.made()}
        return [folder for folder, paths in made.items() if any(paths)]

    def number_of(self, trial: str) -> int:
        """From a trial as it is typed: its number, or `best`."""
        if trial == "best":
            if not (best := self.record.best):
                raise refusal("this search has no best trial", "`tunekit explain` shows why its trials failed")
            return best.id
        if not trial.isdecimal():
            raise refusal(f"{trial!r} is not a trial", "give a trial's number, or `best`")
        return int(trial)

    @property
    def machines(self) -> list[Machine]:
        return self.live.machines if self.record.state == "running" else []

    def report_age(self, trial: TrialRecord) -> float | None:
        if trial.status != "running" or trial.attempt_log.last_report is None:
            return None
        return max(self.now - trial.attempt_log.last_report, 0.0)


def named_folder(path: Path) -> SearchFolder:
    """From the folder itself or from its experiment file."""
    path = path.expanduser()
    if path.name == SearchFolder(path).journal.name:
        path = path.parent
    elif path.is_file():
        from tunekit.experiment.reader import read_folder

        path = read_folder(path)
    return SearchFolder(path.resolve())


def find_folder(path: Path) -> SearchFolder:
    folder = named_folder(path)
    path = path.expanduser() if path.expanduser().is_dir() or not path.exists() else folder.path
    if not folder.journal.exists() and not folder.is_held:
        inside = sorted(
            str(journal.parent) for depth in ("*", "runs/*") for journal in path.glob(f"{depth}/journal.jsonl")
        )
        fix = f"use one of: {', '.join(inside[:8])}" if inside else "give a search folder, such as runs/digits"
        raise refusal(f"there is no search in {path}", fix)
    return folder
