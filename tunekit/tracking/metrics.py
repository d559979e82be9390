"""Turn the journal's numbers into MLflow's metrics.

Each gets the journal's timestamp, so that MLflow merges it with an earlier copy. A name that would mix with another
series gets a prefix: `reported/`, `summary/` or `logged/`.
"""

import math
from collections.abc import Iterable

from mlflow.entities import Metric

from tunekit.model.events import Event, Measured, Reported, Summarized
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.store.spool import Logged
from tunekit.tracking.names import Names
from tunekit.tracking.runs import Run, milliseconds


def shown_score(record: SearchRecord, trial: TrialRecord) -> float | None:
    """Return a finalist's confirmed mean, and any other trial's own score. Only a failed trial shows none."""
    if trial.status == "failed":
        return None
    return record.standing.confirmed_means.get(trial.id, trial.score)


class SearchMetrics:
    def __init__(self, record: SearchRecord, names: Names) -> None:
        self._record = record
        self._names = names
        self._reported_names: set[str] = set()

    @property
    def score_name(self) -> str:
        """MLflow's name for the metric that holds a run's score, such as `best_val_loss`."""
        return self._names[self._raw_score_name]

    def name_of(self, reported: str) -> str:
        """Return MLflow's name for a metric that the training code reports."""
        return self._names[reported]

    def of_event(self, event: Event, trial: TrialRecord) -> list[Metric]:
        """Return the metrics that an event of this trial holds. Most kinds of event hold none."""
        if isinstance(event, Reported):
            return self._of_report(event)
        if isinstance(event, Summarized):
            return self._of_summary(event, trial)
        if isinstance(event, Measured):
            return self._of_usage(event, trial)
        return []

    def of_logged(self, logged: Logged) -> list[Metric]:
        """Return the metrics of the code's own MLflow calls. One that has a name of tunekit's goes under `logged/`."""
        taken = {*self._reported_names, self._record.objective.metric, self._raw_score_name}
        metrics = []
        for name, value, timestamp, step in logged.metrics:
            free_name = f"logged/{name}" if name in taken else name
            metrics.append(Metric(self._names[free_name], value, timestamp, step))
        return metrics

    def score_update(self, run: Run, score: float | None, step: int) -> list[Metric]:
        """Return the metric that makes the run show this score, or nothing if it already does.

        MLflow's table shows the latest value at the highest step. It cannot drop a value, so NaN takes one back.
        """
        shown = run.metrics.get(self.score_name, math.nan)
        if shown == score or (score is None and math.isnan(shown)):
            return []
        value = math.nan if score is None else score
        return [Metric(self.score_name, value, milliseconds(self._record.updated), step)]

    @property
    def _raw_score_name(self) -> str:
        return f"best_{self._record.objective.metric}"

    def _of_report(self, report: Reported) -> list[Metric]:
        """Return a report's metrics and any further values of the objective, with its position as their step.

        A metric that is named like the run's score gets a prefix, or it would take the score's place in MLflow's table.
        """
        self._reported_names.update(report.metrics)
        values = list(report.metrics.items())
        values += [(str(self._record.objective.metric), value) for value in report.further]
        score_name = self._raw_score_name
        renamed = [(f"reported/{name}" if name == score_name else name, value) for name, value in values]
        return self._metrics(renamed, report.time, step=math.ceil(report.position))

    def _of_summary(self, summary: Summarized, trial: TrialRecord) -> list[Metric]:
        """Return the summary's metrics at the trial's last step. One that would hide a value there gets a prefix."""
        taken = {self._raw_score_name}
        if trial.history:
            taken.update(trial.history[trial.position].metrics)
        renamed = [(f"summary/{name}" if name in taken else name, value) for name, value in summary.metrics.items()]
        return self._metrics(renamed, summary.time, step=math.ceil(trial.position))

    def _of_usage(self, usage: Measured, trial: TrialRecord) -> list[Metric]:
        """Return the trial's use of the machine as MLflow's system metrics. Their step is its age in seconds."""
        values = {
            "system/cpu_utilization_percentage": round(100 * usage.cpu),
            "system/memory_usage_megabytes": round(usage.memory / 1e6),
        }
        if usage.gpu is not None:
            values["system/gpu_utilization_percentage"] = round(100 * usage.gpu)
        return self._metrics(values.items(), usage.time, step=round(usage.time - trial.created))

    def _metrics(self, values: Iterable[tuple[str, float]], time: float, step: int) -> list[Metric]:
        timestamp = milliseconds(time)
        return [Metric(self._names[name], value, timestamp, step) for name, value in values]
