"""Keep one MLflow run for each trial that has started, over all its attempts.

Between two pushes this collects which trials have changed and which of their metrics are new, so that a push costs
little however large the search is.
"""

import json
import math
from collections import defaultdict

from mlflow.entities import Metric

from tunekit.analysis import wording
from tunekit.basics.secrets import masked, masked_text
from tunekit.basics.values import flatten
from tunekit.model.events import Event, SearchEnded, SearchStarted, Suggested, Summarized, TrialCreated
from tunekit.model.search_record import SearchRecord
from tunekit.model.standing import Row
from tunekit.model.trial_record import TrialRecord
from tunekit.store.folder import SearchFolder
from tunekit.store.live import Tracking
from tunekit.store.view import SearchView
from tunekit.tracking import leaderboard, notes
from tunekit.tracking.metrics import SearchMetrics, shown_score
from tunekit.tracking.names import NameTables, param_text
from tunekit.tracking.runs import LONGEST_PARAM, Run, Runs, cut
from tunekit.views.explanation import incident_details


class TrialRuns:
    def __init__(
        self, folder: SearchFolder, record: SearchRecord, tracking: Tracking, names: NameTables, metrics: SearchMetrics
    ) -> None:
        self._folder = folder
        self._record = record
        self._tracking = tracking
        self._names = names
        self._metrics = metrics
        self._queued: defaultdict[int, list[tuple[int, Metric]]] = defaultdict(list)
        """Each trial's metrics since its last push, each after the number of the journal's line that it came from."""
        self._rewinds: dict[int, int] = {}
        """How often each trial had been rewound when its queue was begun."""
        self._pushed_places: dict[int, object] = {}
        """Each trial's place in the standing at its last push."""
        self._changed: set[int] = set()
        self._files_due: set[int] = set()

    def add(self, event: Event) -> None:
        """Mark the event's trial as changed, and queue its new metrics for the next push.

        The record must have applied the event already.
        """
        if isinstance(event, SearchStarted | SearchEnded):
            self.mark_open_trials_as_changed()
        number = getattr(event, "trial", None)
        if number is None:
            return
        self._changed.add(number)
        trial = self._record.trials[number]
        if isinstance(event, TrialCreated | Suggested):
            # This gives out the params' names now, in the journal's order, so that every sync gives the same ones.
            self._params(trial)
        if self._rewinds.get(number) == trial.rewinds:
            self._queue(event, trial)
        else:
            self._begin_the_queue(trial, event.time)

    def mark_open_trials_as_changed(self) -> None:
        """Have the open trials pushed again. A search's start or end interrupts them without an event of their own."""
        self._changed.update(trial.id for trial in self._record.trials.values() if not trial.is_final)

    def push(self, runs: Runs, parent: Run) -> None:
        """Bring the run of each trial that has changed up to date, except for its files."""
        rows = self._record.standing.rows
        for number, row in rows.items():
            # A running trial may have made MLflow calls of its own, of which the journal knows nothing.
            if row.trial.status == "running" or self._pushed_places.get(number) != self._place(row):
                self._changed.add(number)
        runs.unsent = sum(map(len, self._queued.values()))
        for number in sorted(self._changed):
            self._push_trial(runs, rows[number], parent)
            self._changed.remove(number)  # They go one by one, so that after an error the rest are still due.
            self._pushed_places[number] = self._place(rows[number])
        runs.unsent = 0

    def push_files(self, runs: Runs) -> None:
        """Upload the log, the incidents and the code's own artifacts of each trial that has stopped running."""
        for number in sorted(self._files_due):
            run = runs.known[number]
            runs.upload_texts(run, self._texts(self._record.trials[number]))
            runs.upload(run, self._folder.spool(number).artifacts)
            self._files_due.remove(number)

    def _place(self, row: Row) -> object:
        """Return what a run shows that can change without any event of the trial's own."""
        is_the_final_winner = row.role == "winner" and self._record.state != "running"
        return row.order, row.role, shown_score(self._record, row.trial), is_the_final_winner

    def _queue(self, event: Event, trial: TrialRecord) -> None:
        line = self._record.lines
        self._queued[trial.id] += [(line, metric) for metric in self._metrics.of_event(event, trial)]

    def _begin_the_queue(self, trial: TrialRecord, time: float) -> None:
        """Queue all that a new or rewound trial holds. It gets a new run, which needs the reports that it inherits."""
        self._rewinds[trial.id] = trial.rewinds
        self._queued[trial.id] = []
        for report in trial.history.values():
            self._queue(report, trial)
        self._queue(Summarized(trial.id, trial.summary, time=time), trial)

    def _push_trial(self, runs: Runs, row: Row, parent: Run) -> None:
        """Create or update one trial's run. A trial that is only waiting for its first start has none."""
        trial = row.trial
        if not (trial.attempts or trial.is_final or row.rank):
            return
        tags = self._tags(row, parent)
        _delete_the_run_if_rewound(runs, trial.id, tags)
        lines_sent = self._tracking.lines if trial.id in runs.known else 0
        view = SearchView.of_the_journal(self._folder, self._record)
        note = notes.trial_note(view, trial, runs.experiment_id, parent.id)
        run = runs.known.get(trial.id) or runs.create(trial.id, f"trial {trial.id}", trial.created, tags, note)
        runs.describe(run, note)

        metrics = [metric for line, metric in self._queued[trial.id] if line > lines_sent]
        metrics += self._metrics.score_update(run, shown_score(self._record, trial), step=math.ceil(trial.position))
        runs.write(run, tags, self._params(trial), metrics)
        del self._queued[trial.id]
        self._push_own_calls(runs, run, trial)
        runs.set_status(run, trial.status, trial.ended or self._record.updated)
        if self._has_files_to_upload(trial, is_sent_anew=not lines_sent):
            self._files_due.add(trial.id)

    def _has_files_to_upload(self, trial: TrialRecord, is_sent_anew: bool) -> bool:
        """Tell whether the trial has stopped running, and no earlier push can have uploaded its files since."""
        if trial.status == "running":
            return False
        return is_sent_anew or (trial.ended or 0) >= self._tracking.through

    def _tags(self, row: Row, parent: Run) -> dict[str, str]:
        """Return all tags of a trial's run. An empty one is to be absent."""
        trial = row.trial
        tags = _own_tags(self._record, row) | {"mlflow.parentRunId": parent.id}
        for name, value in masked(trial.user_attrs).items():
            tags[self._names.tags[f"attr.{name}"]] = str(value)
        return tags

    def _params(self, trial: TrialRecord) -> dict[str, str]:
        """Return the trial's config as MLflow's params: flat, as text, and with secrets masked."""
        params = {}
        for name, value in flatten(masked(trial.config)).items():
            params[self._names.params[name]] = param_text(value)
        return params

    def _push_own_calls(self, runs: Runs, run: Run, trial: TrialRecord) -> None:
        """Send on what the training code has logged through MLflow's own calls, which wait in the trial's spool."""
        logged, offset = self._folder.spool(trial.id).read(run.spool_offset)
        metrics = self._metrics.of_logged(logged)
        params = {}
        config = flatten(trial.config)
        for name, text in logged.params.items():
            repeats_the_config = name in config and isinstance(config[name], float) and text == str(config[name])
            shown = param_text(config[name]) if repeats_the_config else self._without_secrets(name, text)
            params[self._name_for_a_logged_param(run, name, shown)] = shown
        tags = {self._names.tags[name]: self._without_secrets(name, text) for name, text in logged.tags.items()}
        runs.write(run, tags, params, metrics)
        run.spool_offset = offset

    def _name_for_a_logged_param(self, run: Run, name: str, text: str) -> str:
        """Return the param's own name, or one under `logged/` if the run has it with another value, which is final."""
        own_name = self._names.params[name]
        if own_name in run.params and run.params[own_name] != cut(text, LONGEST_PARAM):
            return self._names.params[f"logged/{name}"]
        return own_name

    def _without_secrets(self, name: str, text: str) -> str:
        """Mask the whole text if its name is that of a secret, and otherwise any known secret within it."""
        return masked_text(masked(text, name), self._record.secrets)

    def _texts(self, trial: TrialRecord) -> dict[str, str]:
        """Return the texts to upload by file name: the logs, the incidents, and the params that were cut short."""
        log, secrets = self._folder.log(trial.id), self._record.secrets
        texts = {}
        for file in log.parent.glob(f"{log.name}*"):
            texts[file.name] = masked_text(file.read_text(errors="replace"), secrets)
        if trial.incidents:
            texts["incidents.txt"] = "\n\n".join(map(incident_details, trial.incidents))
        logged, _ = self._folder.spool(trial.id).read(0)
        params = {name: masked(text, name) for name, text in logged.params.items()} | self._params(trial)
        if long_params := {name: text for name, text in params.items() if len(text) > LONGEST_PARAM}:
            texts["long-params.json"] = masked_text(json.dumps(long_params, indent=1), secrets)
        return texts


def _delete_the_run_if_rewound(runs: Runs, trial: int, tags: dict[str, str]) -> None:
    """Delete a run some of whose reports no longer count. MLflow cannot drop metrics, but can restore a deleted run."""
    run = runs.known.get(trial)
    if run and run.tags.get("tunekit.redone", "") != tags["tunekit.redone"]:
        runs.delete(trial)


def _own_tags(record: SearchRecord, row: Row) -> dict[str, str]:
    """Return tunekit's tags for a trial, as docs/mlflow.md lists them. Each that does not apply is empty."""
    trial = row.trial
    values = {
        "trial": trial.id,
        "redone": trial.rewinds or None,
        "status": trial.status,
        "cause": trial.cause,
        "restarts": _restarts_text(trial),
        "confirms": trial.parent if trial.is_repeat else None,
        "parent": trial.parent,
        "repeat": trial.origin.repeat if trial.objective.repeats > 1 else None,
        "seeds": len(trial.repeat_scores) if trial.repeats else None,
        "replaces": trial.origin.replaces,
        "length": trial.length,
        "role": row.role,
        "order": leaderboard.order_tag(row),
        "defaults": _flag(trial.origin.is_defaults),
        "partial": _flag(trial.has_a_partial_score and trial.is_final),
        "stopped_by_hand": _flag(trial.is_told_to_stop),
        "infeasible": _flag(trial.is_infeasible or row.role == "infeasible"),
        "code": trial.attempt_log.last_code,
        "command": wording.command_line(record, trial),
    }
    return {f"tunekit.{name}": "" if value is None else str(value) for name, value in values.items()}


def _flag(is_set: bool) -> str:
    return "true" if is_set else ""


def _restarts_text(trial: TrialRecord) -> str:
    """Return how often and why the trial was restarted, such as "2: hung, crashed", or an empty text."""
    causes = [incident.cause for incident in trial.incidents if incident.action in ("retry", "restart")]
    if not causes:
        return ""
    return f"{len(causes)}: {', '.join(dict.fromkeys(causes))}"
