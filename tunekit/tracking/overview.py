"""The parent run: the search's answer, where it came from, and its report."""

import json
import math
from collections import Counter
from typing import get_args

from mlflow.entities import Metric

from tunekit.analysis import wording
from tunekit.basics.secrets import masked, masked_source
from tunekit.model.events import Status
from tunekit.model.search_record import SearchRecord
from tunekit.store.checkpoints import CheckpointError
from tunekit.store.folder import SearchFolder
from tunekit.store.live import Live, Tracking
from tunekit.store.remote import reading
from tunekit.store.view import SearchView
from tunekit.tracking import leaderboard, notes
from tunekit.tracking.names import Names
from tunekit.tracking.runs import Run, Runs, milliseconds
from tunekit.views.columns import chosen_names

LARGEST_CHECKPOINT = 100_000_000


class Overview:
    def __init__(self, folder: SearchFolder, record: SearchRecord, metric_names: Names, param_names: Names) -> None:
        self._folder = folder
        self._record = record
        self._metric_names = metric_names
        self._param_names = param_names
        self._leaderboard = ""

    @property
    def best_metric(self) -> str:
        return self._metric_names[f"best_{self._record.objective.metric}"]

    def best_value(self, run: Run, value: float | None, step: int) -> list[Metric]:
        """MLflow's table shows the latest value at the highest step. It cannot drop one, so NaN takes one back."""
        known = run.metrics.get(self.best_metric, math.nan)
        if known == value or (value is None and math.isnan(known)):
            return []
        return [
            Metric(self.best_metric, math.nan if value is None else value, milliseconds(self._record.updated), step)
        ]

    def push(self, runs: Runs, parent: Run) -> None:
        record, best, name = self._record, self._record.best, self.best_metric
        fixed = {key: str(record.experiment[key]) for key in ("metric", "mode", record.axis.key)}
        metrics = self.best_value(parent, record.standing.rows[best.id].value if best else None, len(record.trials))
        # Params cannot change, and the best config does.
        outdated = dict.fromkeys((key for key in parent.tags if key.startswith("best.")), "")
        runs.write(parent, outdated | self._tags(), fixed, metrics)
        runs.set_status(parent, record.state, record.updated)
        params = [self._param_names[key] for key in chosen_names(record, leaderboard.MOST_COLUMNS)]
        # MLflow's chart drops each run that lacks one of its params.
        conditional = {key for key, form in record.searched.items() if "when" in form}
        conditional |= {
            key for key in record.suggested for each in record.own_trials if each.scores and key not in each.draws
        }
        shared = [
            key for key in chosen_names(record, leaderboard.MOST_COLUMNS + len(conditional)) if key not in conditional
        ]
        in_the_chart = [self._param_names[key] for key in shared[: leaderboard.MOST_COLUMNS]]
        if (view := leaderboard.view(record, name, params, in_the_chart)) != self._leaderboard:
            runs.tag_experiment(leaderboard.tag(record), view)
            self._leaderboard = view

    def push_files(self, runs: Runs, parent: Run) -> None:
        """Once the search has ended. An interrupt must be quick, so its files wait for `tunekit sync` or a resume."""
        record, best = self._record, self._record.best
        is_hurried = record.state == "interrupted" and self._folder.is_held
        if record.state == "running" or is_hurried or parent.tags.get("tunekit.files") == str(record.lines):
            return
        from tunekit.views.pages import report_html

        experiment = dict(record.experiment)
        source = experiment.pop("source", {})
        texts = {
            "report.html": report_html(self._view),
            "experiment.json": masked_source(json.dumps(masked(experiment), indent=1), record.secrets),
        }
        if source.get("text"):
            texts["experiment.yaml"] = masked_source(source["text"], record.secrets)
        if best:
            texts["best-config.json"] = json.dumps(masked(best.config), indent=1)
        if best and record.has_a_population:
            texts["best-schedule.json"] = json.dumps(wording.schedule_of(record, best), indent=1)
        runs.upload_texts(parent, texts)
        tags = {"tunekit.files": str(record.lines)}
        saved = best and best.best_checkpoint
        runs.delete_files(parent, "checkpoint-trial-" if best else ("checkpoint-trial-", "best-config.json"))
        if saved and saved.size <= LARGEST_CHECKPOINT:
            try:
                with reading(self._folder.locate(saved.path)) as folder:
                    runs.upload(parent, folder, f"checkpoint-trial-{saved.trial}-{record.axis.unit}-{saved.position}")
            except CheckpointError as error:
                tags["tunekit.checkpoint_error"] = str(error)
        runs.write(parent, tags, {})

    @property
    def _view(self) -> SearchView:
        return SearchView(self._folder, self._record, Live(), Tracking())

    def _tags(self) -> dict[str, str]:
        record, source = self._record, self._record.experiment.get("source", {})
        counts = Counter(trial.status for trial in record.own_trials)
        tags = {
            "tunekit.status": record.state,
            "tunekit.reason": record.message,
            "tunekit.ranked_by": wording.ranked_by(record),
            "tunekit.folder": str(self._folder.path),
            "mlflow.note.content": notes.search_note(self._view),
            "mlflow.source.name": source.get("file") or "",
            "mlflow.source.git.commit": source.get("git") or "",
            **{f"trials.{status}": str(counts[status] or "") for status in get_args(Status)},
            **{f"version.{name}": version for name, version in record.versions.items()},
        }
        if best := record.best:
            tags |= {"best.trial": str(best.id), "best.epoch": str(best.best_epoch)}
            tags |= {f"best.{name}": str(place or "") for name, place in self._view.places_of(best).items()}
            values = wording.searched_values(record, best)
            tags |= {f"best.config.{self._param_names[name][:230]}": str(value) for name, value in values.items()}
        return tags
