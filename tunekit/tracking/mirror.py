"""Make MLflow's runs match the journal.

Every write can be repeated without harm: runs are found by their tags, and a metric is sent with the
journal's timestamp, so MLflow merges it with an earlier copy. So the sync may be killed at any moment.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib import import_module

from mlflow.entities import Metric

from tunekit.analysis import wording
from tunekit.analysis.importances import FEWEST_TRIALS
from tunekit.basics.secrets import masked, masked_text, masked_uri
from tunekit.model.events import Event, Measured, Reported, Suggested, Summarized, TrialCreated
from tunekit.model.search_record import SearchRecord
from tunekit.model.standing import Row
from tunekit.model.trial_record import TrialRecord
from tunekit.store.folder import SearchFolder
from tunekit.store.live import Tracking
from tunekit.tracking import notes
from tunekit.tracking.leaderboard import links, order_tag
from tunekit.tracking.names import Names
from tunekit.tracking.overview import Overview
from tunekit.tracking.runs import LONGEST_PARAM, Run, Runs, cut, milliseconds
from tunekit.tracking.sync import Progress
from tunekit.tracking.target import Target


class Mirror:
    def __init__(
        self, folder: SearchFolder, target: Target, before: Tracking, tell: Callable[[Progress], object]
    ) -> None:
        self.record = SearchRecord()
        self.tracking = before if before.uri == masked_uri(target.uri) else Tracking(masked_uri(target.uri))
        self._folder = folder
        self._target = target
        self._tell = tell
        self._runs: Runs | None = None
        self._metric_names, self._param_names, self._tag_names = Names(), Names(), Names()
        self._overview = Overview(folder, self.record, self._metric_names, self._param_names)
        self._reported: set[str] = set()
        self._unsent: defaultdict[int, list[tuple[int, Metric]]] = defaultdict(list)
        """For each trial: the journal's line, and the metric."""
        self._generations: dict[int, int] = {}
        self._places: dict[int, object] = {}
        """Of each trial in the standing, as last pushed."""
        self._changed: set[int] = set()
        self._files_due: set[int] = set()

    def add(self, event: Event) -> None:
        self.record.apply(event)
        number = getattr(event, "trial", None)
        if number is None:
            if event.event in ("search_started", "search_ended"):
                self._note_open_trials()
            return
        self._changed.add(number)
        trial = self.record.trials[number]
        if isinstance(event, TrialCreated | Suggested):
            self._params(trial)  # Names are given out in the journal's order.
        told = [event]
        if self._generations.get(number) != trial.rewinds:  # A new run gets the reports that it has inherited.
            self._generations[number], self._unsent[number] = trial.rewinds, []
            told = [*trial.history.values(), Summarized(number, trial.summary, time=event.time)]
        for each in told:
            for name, value, step in self._metrics_of(each, trial):
                metric = Metric(self._metric_names[name], value, milliseconds(each.time), step)
                self._unsent[number].append((self.record.lines, metric))

    def note_driver_death(self) -> None:
        self.record.note_driver_death()
        self._note_open_trials()

    def push(self) -> None:
        """Numbers first, then files, so that a broken artifact store holds up no metric."""
        record = self.record
        if not record.experiment:
            return
        try:
            runs = self._runs = self._runs or self._connect()
            parent = runs.known.get(None) or runs.create(None, record.name, record.created, {})
            self.tracking.parent_run_id = parent.id
            self._changed.update(trial.id for trial in record.trials.values() if trial.status == "running")
            places = {number: (row.order, row.role, row.value) for number, row in record.standing.rows.items()}
            self._changed.update(number for number, place in places.items() if self._places.get(number) != place)
            runs.unsent = sum(len(metrics) for metrics in self._unsent.values())
            for number in sorted(self._changed):
                self._push_trial(runs, record.standing.rows[number], parent)
                self._changed.remove(number)
                self._places[number] = places[number]
            runs.unsent = 0
            self.tracking.runs = {number: run.id for number, run in runs.known.items() if number is not None}
            if record.state != "running":
                runs.remove_duplicates()
            self._overview.push(runs, parent)
            for number in sorted(self._files_due):
                self._push_files(runs, record.trials[number])
                self._files_due.remove(number)
            self._overview.push_files(runs, parent)
        except Exception:
            self._runs = None  # A call that timed out may still have taken effect, so look again.
            raise
        self.tracking.lines, self.tracking.through, self.tracking.error = record.lines, record.updated, None

    def prepare_for_the_end(self) -> None:
        """Import what the report needs while the trials run, as the search's end would wait a second for it."""
        if sum(trial.is_final for trial in self.record.own_trials) >= FEWEST_TRIALS:
            import_module("sklearn.ensemble")
            import_module("tunekit.views.pages")

    def _note_open_trials(self) -> None:
        self._changed.update(trial.id for trial in self.record.trials.values() if not trial.is_final)

    def _metrics_of(self, event: Event, trial: TrialRecord) -> Iterator[tuple[str, float, int]]:
        best = f"best_{self.record.objective.metric}"
        if isinstance(event, Reported):
            self._reported.update(event.metrics)
            further = ((str(self.record.objective.metric), value) for value in event.further)
            for name, value in (*event.metrics.items(), *further):
                yield f"reported/{name}" if name == best else name, value, math.ceil(event.position)
        elif isinstance(event, Summarized):
            last = trial.history[trial.position].metrics if trial.history else {}
            for name, value in event.metrics.items():
                # Under the same name it would hide the last epoch's value.
                yield f"summary/{name}" if name in last or name == best else name, value, math.ceil(trial.position)
        elif isinstance(event, Measured):
            step = round(event.time - trial.created)
            yield "system/cpu_utilization_percentage", round(100 * event.cpu), step
            yield "system/memory_usage_megabytes", round(event.memory / 1e6), step
            if event.gpu is not None:
                yield "system/gpu_utilization_percentage", round(100 * event.gpu), step

    def _connect(self) -> Runs:
        runs = Runs(self._target, self.record.uid, self._tell)
        parent = runs.known.get(None)
        if parent is None or parent.id != self.tracking.parent_run_id or self.record.damage:
            self.tracking.lines = 0
        self.tracking.experiment_id = runs.experiment_id
        return runs

    def _push_trial(self, runs: Runs, row: Row, parent: Run) -> None:
        trial = row.trial
        if not (trial.attempts or trial.is_final or row.rank):
            return
        tags = {
            "tunekit.trial": str(trial.id),
            "tunekit.redone": str(trial.rewinds or ""),
            "tunekit.status": trial.status,
            "tunekit.cause": trial.cause or "",
            "tunekit.restarts": notes.restarts(trial),
            "tunekit.confirms": "" if not trial.is_repeat else str(trial.parent),
            "tunekit.parent": "" if trial.parent is None else str(trial.parent),
            "tunekit.repeat": str(trial.origin.repeat) if trial.objective.repeats > 1 else "",
            "tunekit.seeds": str(len(trial.repeat_scores)) if trial.repeats else "",
            "tunekit.replaces": "" if trial.origin.replaces is None else str(trial.origin.replaces),
            "tunekit.length": str(trial.length),
            "tunekit.role": row.role or "",
            "tunekit.order": order_tag(row),
            "tunekit.stopped_by_hand": "true" if trial.is_told_to_stop else "",
            "tunekit.infeasible": "true" if trial.is_infeasible or row.role == "infeasible" else "",
            "tunekit.code": trial.attempt_log.last_code or "",
            "tunekit.command": wording.command_line(self.record, trial),
            "mlflow.parentRunId": parent.id,
        }
        tags |= {self._tag_names[f"attr.{name}"]: str(value) for name, value in masked(trial.user_attrs).items()}
        known = runs.known.get(trial.id)
        if trial.incidents or not known:  # Otherwise a note of the user's stays.
            tags["mlflow.note.content"] = notes.trial_note(trial, links("", runs.experiment_id, self.record)[0][1:])
        if known and known.tags.get("tunekit.redone", "") != tags["tunekit.redone"]:
            # Some of its reports no longer count. MLflow cannot drop metrics, but it keeps a deleted run restorable.
            runs.delete(trial.id)
        sent = self.tracking.lines if trial.id in runs.known else 0
        run = runs.known.get(trial.id) or runs.create(trial.id, f"trial {trial.id}", trial.created, tags)
        metrics = [metric for line, metric in self._unsent[trial.id] if line > sent]
        metrics += self._overview.best_value(run, row.value, math.ceil(trial.position))
        runs.write(run, tags, self._params(trial), metrics)
        del self._unsent[trial.id]
        self._push_spool(runs, run, trial)
        runs.set_status(run, trial.status, trial.ended or self.record.updated)
        if trial.status != "running" and (trial.ended or 0) >= (self.tracking.through if sent else 0):
            self._files_due.add(trial.id)

    def _push_spool(self, runs: Runs, run: Run, trial: TrialRecord) -> None:
        """The code's own MLflow calls. What would mix with tunekit's values goes under `logged/`."""
        logged, offset = self._folder.spool(trial.id).read(run.spool_offset)
        taken = {*self._reported, self.record.objective.metric, f"best_{self.record.objective.metric}"}
        metrics = [
            Metric(self._metric_names[f"logged/{name}" if name in taken else name], *rest)
            for name, *rest in logged.metrics
        ]
        params = {}
        for name, text in logged.params.items():
            text = masked_text(masked(text, name), self.record.secrets)
            wanted = cut(text, LONGEST_PARAM)
            is_free = run.params.get(self._param_names[name], wanted) == wanted
            params[self._param_names[name if is_free else f"logged/{name}"]] = text
        secrets = self.record.secrets
        tags = {self._tag_names[name]: masked_text(masked(text, name), secrets) for name, text in logged.tags.items()}
        runs.write(run, tags, params, metrics)
        run.spool_offset = offset

    def _push_files(self, runs: Runs, trial: TrialRecord) -> None:
        run, log, spool = runs.known[trial.id], self._folder.log(trial.id), self._folder.spool(trial.id)
        texts = {
            file.name: masked_text(file.read_text(errors="replace"), self.record.secrets)
            for file in log.parent.glob(f"{log.name}*")
        }
        if trial.incidents:
            texts["incidents.txt"] = notes.incidents_text(trial)
        params = {name: masked(text, name) for name, text in spool.read(0)[0].params.items()} | self._params(trial)
        if long := {name: text for name, text in params.items() if len(text) > LONGEST_PARAM}:
            texts["long-params.json"] = masked_text(json.dumps(long, indent=1), self.record.secrets)
        if texts:
            runs.upload_texts(run, texts)
        runs.upload(run, spool.artifacts)

    def _params(self, trial: TrialRecord) -> dict[str, str]:
        return {self._param_names[name]: text for name, text in notes.param_texts(trial).items()}
