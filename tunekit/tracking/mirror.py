"""Make MLflow's runs match the journal.

Every write can be repeated without harm: runs are found by their tags, and a metric is sent with the
journal's timestamp, so MLflow merges it with an earlier copy. So the sync may be killed at any moment.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from tunekit.review.wording import masked_uri
from tunekit.spec.events import Event, Reported, Summarized, TrialCreated
from tunekit.spec.values import flatten, label
from tunekit.store.live import Tracking
from tunekit.store.records import SearchRecord, TrialRecord
from tunekit.tracking.names import Names
from tunekit.tracking.store import open_store
from tunekit.tracking.target import Target

# MLflow draws KILLED like FAILED, so a pruned trial, which did nothing wrong, is FINISHED.
_RUN_STATUS = {
    "pending": "SCHEDULED",
    "running": "RUNNING",
    "completed": "FINISHED",
    "pruned": "FINISHED",
    "finished": "FINISHED",
    "interrupted": "KILLED",
    "failed": "FAILED",
    "aborted": "FAILED",
}
_LONGEST_PARAM = 6000


@dataclass
class _Run:
    """A run as MLflow has it."""

    id: str
    status: str = "RUNNING"
    tags: dict[str, str] = field(default_factory=dict)
    params: set[str] = field(default_factory=set)


class Mirror:
    def __init__(self, target: Target, before: Tracking, made_progress: Callable[[], object]) -> None:
        self.record = SearchRecord()
        self.tracking = Tracking(masked_uri(target.uri))
        if before.uri == self.tracking.uri:
            self.tracking = before
        self._target = target
        self._made_progress = made_progress
        self._client: Any = None
        self._runs: dict[int | None, _Run] = {}
        self._metric_names, self._param_names = Names(), Names()
        self._unsent: defaultdict[int, list[tuple[int, int, Metric]]] = defaultdict(list)
        """For each trial: the journal's line, the trial's generation, and the metric."""
        self._changed: set[int] = set()

    def add(self, event: Event) -> None:
        self.record.apply(event)
        number = getattr(event, "trial", None)
        if number is None:
            if event.event in ("search_started", "search_ended"):
                self._changed.update(self.record.trials)
            return
        self._changed.add(number)
        trial = self.record.trials[number]
        if isinstance(event, TrialCreated):
            self._params(trial.config)  # Names are given out in the journal's order.
        elif isinstance(event, Reported | Summarized):
            step = event.epoch if isinstance(event, Reported) else trial.epochs
            for name, value in event.metrics.items():
                if isinstance(event, Summarized) and trial.history and name in trial.history[step].metrics:
                    name = f"summary/{name}"  # It would hide the last epoch's value.
                metric = Metric(self._metric_names[name], value, _milliseconds(event.time), step)
                self._unsent[number].append((self.record.lines, trial.generation, metric))

    def note_driver_death(self) -> None:
        self.record.note_driver_death()
        self._changed.update(self.record.trials)

    def push(self) -> None:
        record = self.record
        if not record.experiment:
            return
        if self._client is None:
            self._connect()
        try:
            parent = self._run(None, record.name, record.created, {})
            self.tracking.parent_run_id = parent.id
            for number in sorted(self._changed):
                self._push_trial(record.trials[number], parent)
                self._changed.remove(number)
            tags = {"tunekit.status": record.state, "tunekit.reason": record.message[:5000]}
            fixed = {name: record.experiment[name] for name in ("metric", "mode", "epochs")}
            self._write(parent, tags, {name: str(value) for name, value in fixed.items()}, [])
            self._set_status(parent, record.state, record.updated)
        except Exception:
            self._client = None  # A call that timed out may still have taken effect, so look again.
            raise
        self.tracking.lines, self.tracking.through, self.tracking.error = record.lines, record.updated, None

    def _connect(self) -> None:
        client, experiment = open_store(self._target)
        self._made_progress()
        self._runs = {}
        for run in self._existing_runs(client, experiment):
            number = run.data.tags.get("tunekit.trial")
            found = _Run(run.info.run_id, run.info.status, dict(run.data.tags), set(run.data.params))
            self._runs[None if number is None else int(number)] = found
        parent = self._runs.get(None)
        if parent is None or parent.id != self.tracking.parent_run_id:
            self.tracking.lines = 0
        self._client, self.tracking.experiment_id = client, experiment

    def _existing_runs(self, client: Any, experiment: str) -> Iterator[Any]:
        token = None
        while True:
            page = client.search_runs([experiment], f"tags.`tunekit.search` = '{self.record.uid}'", page_token=token)
            self._made_progress()
            yield from page
            if not (token := page.token):
                return

    def _push_trial(self, trial: TrialRecord, parent: _Run) -> None:
        if not trial.attempts and not trial.is_final:
            return
        identity = {"tunekit.trial": str(trial.id)} | (
            {"tunekit.redone": str(trial.generation)} if trial.generation else {}
        )
        known = self._runs.get(trial.id)
        if known and known.tags.get("tunekit.redone") != identity.get("tunekit.redone"):
            # Started over by --retry-failed. MLflow cannot drop metrics, but it keeps a deleted run restorable.
            self._client.delete_run(self._runs.pop(trial.id).id)
        sent = self.tracking.lines if trial.id in self._runs else 0
        run = self._run(trial.id, f"trial {trial.id}", trial.created, identity | {"mlflow.parentRunId": parent.id})
        metrics = [
            metric
            for line, generation, metric in self._unsent[trial.id]
            if line > sent and generation == trial.generation
        ]
        tags = {
            "tunekit.status": trial.status,
            "tunekit.cause": trial.cause or "",
            "mlflow.parentRunId": parent.id,
        }
        self._write(run, tags, self._params(trial.config), metrics)
        del self._unsent[trial.id]
        self._set_status(run, trial.status, trial.ended or self.record.updated)

    def _run(self, key: int | None, name: str, start: float, tags: Mapping[str, str]) -> _Run:
        if key not in self._runs:
            tags = {"tunekit.search": self.record.uid, **tags}
            created = self._client.create_run(self.tracking.experiment_id, _milliseconds(start), tags, name)
            self._runs[key] = _Run(created.info.run_id, tags=tags)
        return self._runs[key]

    def _write(self, run: _Run, tags: Mapping[str, str], params: Mapping[str, str], metrics: list[Metric]) -> None:
        """An empty tag is an absent one."""
        new_tags = [RunTag(name, value) for name, value in tags.items() if value and run.tags.get(name) != value]
        new_params = [Param(name, value) for name, value in params.items() if name not in run.params]
        for start in range(0, max(len(metrics), bool(new_tags or new_params)), 900):
            extras = ([], []) if start else (new_params, new_tags)
            self._client.log_batch(run.id, metrics[start : start + 900], *extras, synchronous=True)
            self._made_progress()
        for name in [name for name, value in tags.items() if not value and run.tags.get(name)]:
            self._client.delete_tag(run.id, name)
        run.tags |= tags
        run.params.update(params)

    def _set_status(self, run: _Run, status: str, ended: float) -> None:
        wanted = _RUN_STATUS[status]
        if wanted in ("RUNNING", "SCHEDULED"):
            if run.status != wanted:
                self._client.update_run(run.id, wanted)
        elif run.status != wanted:
            self._client.set_terminated(run.id, wanted, _milliseconds(ended))
        run.status = wanted

    def _params(self, config: Mapping[str, Any]) -> dict[str, str]:
        texts = {
            name: label(value) if isinstance(value, list | dict) else str(value)
            for name, value in flatten(config).items()
        }
        return {
            self._param_names[name]: text if len(text) <= _LONGEST_PARAM else text[: _LONGEST_PARAM - 6] + " [cut]"
            for name, text in texts.items()
        }


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
