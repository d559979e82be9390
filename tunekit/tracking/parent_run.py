"""Keep the search's own run up to date, with its winner, where it came from, its leaderboard and its report."""

import json
from collections import Counter
from pathlib import Path
from typing import get_args

from tunekit.analysis import wording
from tunekit.analysis.defaults import defaults_json
from tunekit.analysis.outlook import outlook_json
from tunekit.analysis.searched import searched_values
from tunekit.basics.secrets import masked, masked_source
from tunekit.model.events import CheckpointSaved, Status
from tunekit.model.search_record import SearchRecord
from tunekit.model.spending import trainings_used
from tunekit.model.trial_record import TrialRecord
from tunekit.store.checkpoints import CheckpointError
from tunekit.store.folder import SearchFolder
from tunekit.store.remote import reading
from tunekit.store.view import SearchView
from tunekit.tracking import leaderboard, notes, winners_files
from tunekit.tracking.metrics import SearchMetrics, shown_score
from tunekit.tracking.names import NameTables, param_text
from tunekit.tracking.runs import Run, Runs
from tunekit.views.columns import chosen_names

_FILES_TAG = "tunekit.files"
"""This tag holds how many lines the journal had when the files were uploaded."""
_LONGEST_NAME_IN_A_TAG = 230
_CHANGING_TAGS = ("best.", "defaults.", "outlook.")


class ParentRun:
    def __init__(self, folder: SearchFolder, record: SearchRecord, names: NameTables, metrics: SearchMetrics) -> None:
        self._folder = folder
        self._record = record
        self._names = names
        self._metrics = metrics
        self._pushed_leaderboard = ""

    def push(self, runs: Runs, parent: Run) -> None:
        """Bring the run and the leaderboard up to date, except for the run's files."""
        record, best = self._record, self._record.best
        params = {key: str(record.experiment[key]) for key in ("metric", "mode")}
        score = shown_score(record, best) if best else None
        metrics = self._metrics.score_update(parent, score, step=len(record.trials))
        # An earlier result may have left tags that this one lacks. Writing them as empty removes them.
        earlier_tags = {name: "" for name in parent.tags if name.startswith(_CHANGING_TAGS)}
        runs.write(parent, earlier_tags | self._tags(), params, metrics)
        runs.set_status(parent, record.state, record.updated)
        self._push_leaderboard(runs)

    def push_files(self, runs: Runs, parent: Run) -> None:
        """Upload the report, the experiment and the winner, if the search has ended since they were last uploaded."""
        if not self._files_are_due(parent):
            return
        best = self._record.best
        runs.upload_texts(parent, self._texts())
        outdated = [winners_files.CHECKPOINT_PREFIX]
        if not best:  # An earlier winner may have left this, and there is no new one to overwrite it.
            outdated.append("best-config.json")
        runs.delete_files(parent, outdated)
        tags = {_FILES_TAG: str(self._record.lines)}
        if best and best.best_checkpoint:
            try:
                self._upload_checkpoint(runs, parent, best.best_checkpoint)
            except CheckpointError as error:
                tags["tunekit.checkpoint_error"] = str(error)
        runs.write(parent, tags, params={})

    @property
    def _view(self) -> SearchView:
        return SearchView.of_the_journal(self._folder, self._record)

    def _tags(self) -> dict[str, str]:
        """Return all tags of the run, as docs/mlflow.md lists them. An empty one is to be absent."""
        record = self._record
        source = record.experiment.get("source", {})
        counts = Counter(trial.status for trial in record.own_trials)
        tags = {
            record.axis.key: str(record.axis.end),  # It can be raised, and a param could not change.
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
        if record.best:
            tags |= self._winners_tags(record.best)
        for prefix, answer in ("defaults", defaults_json(record)), ("outlook", outlook_json(record)):
            tags |= {
                f"{prefix}.{name}": json.dumps(value) for name, value in (answer or {}).items() if value is not None
            }
        if record.experiment.get("trainings"):
            tags["trainings.run"] = f"{trainings_used(record):.1f}"
        return tags

    def _winners_tags(self, best: TrialRecord) -> dict[str, str]:
        """Return the winner, its files and its config. They are tags because a param could never change."""
        tags = {"best.trial": str(best.id), "best.epoch": str(best.best_epoch)}
        for name, place in self._view.places_of(best).items():
            is_missing = place is None or (isinstance(place, Path) and not place.exists())
            tags[f"best.{name}"] = "" if is_missing else str(place)
        for name, value in searched_values(self._record, best).items():
            tags[f"best.config.{self._names.params[name][:_LONGEST_NAME_IN_A_TAG]}"] = param_text(value)
        return tags

    def _push_leaderboard(self, runs: Runs) -> None:
        """Store the search's shared view in a tag of the experiment, unless it is the same as last time."""
        record = self._record
        table_params = [self._names.params[name] for name in chosen_names(record, leaderboard.MOST_COLUMNS)]
        chart_params = [self._names.params[name] for name in _names_for_the_chart(record)]
        metrics = [self._metrics.score_name, *map(self._metrics.name_of, wording.other_metrics(record))]
        view = leaderboard.shared_view(record, metrics, table_params, chart_params)
        if view != self._pushed_leaderboard:
            runs.tag_experiment(leaderboard.view_tag_name(record), view)
            self._pushed_leaderboard = view

    def _files_are_due(self, parent: Run) -> bool:
        """Tell whether the search has ended, and the run's files are from before that.

        An interrupt must be quick. So while its command still holds the folder, the files wait for a later sync.
        """
        record = self._record
        is_being_interrupted = record.state == "interrupted" and self._folder.is_held
        if record.state == "running" or is_being_interrupted:
            return False
        return parent.tags.get(_FILES_TAG) != str(record.lines)

    def _texts(self) -> dict[str, str]:
        """Return the texts to upload by file name, with secrets masked."""
        from tunekit.views.pages import report_html

        record, best = self._record, self._record.best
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
        return texts

    def _upload_checkpoint(self, runs: Runs, parent: Run, saved: CheckpointSaved) -> None:
        """Upload the winner's checkpoint unless it is too large. The tag `best.checkpoint` has its path either way."""
        if name := winners_files.artifact_name(self._record, saved):
            with reading(self._folder.locate(saved.path)) as folder:
                runs.upload(parent, folder, name)


def _names_for_the_chart(record: SearchRecord) -> list[str]:
    """Return the hyperparameters that matter most among those that all trials have.

    MLflow's chart drops each run that lacks one of its params.
    """
    conditional = _conditional_names(record)
    candidates = chosen_names(record, leaderboard.MOST_COLUMNS + len(conditional))
    return [name for name in candidates if name not in conditional][: leaderboard.MOST_COLUMNS]


def _conditional_names(record: SearchRecord) -> set[str]:
    """Return the hyperparameters that have a `when`, or that an Optuna objective has not asked for in some trial."""
    names = {name for name, form in record.searched.items() if "when" in form}
    for trial in record.own_trials:
        if trial.scores:  # Before its first score, it may yet ask for more.
            names |= record.suggested.keys() - trial.draws.keys()
    return names
