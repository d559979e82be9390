"""Say how far a running search has come and what its trials are doing, for the terminal and the notebook alike."""

import math
from typing import NamedTuple

from tunekit.basics.units import format_duration, format_size
from tunekit.model.axis import format_position
from tunekit.model.events import Position
from tunekit.model.search_record import SearchRecord
from tunekit.model.spending import trainings_used
from tunekit.model.trial_record import TrialRecord
from tunekit.store.view import SearchView

_MOST_RUNNING = 8
_DONE_BEFORE_A_FORECAST = 0.05
_SILENCE_THAT_IS_ALWAYS_SHOWN = 60


class RunningRow(NamedTuple):
    """One running trial, as a row under `running_columns`."""

    cells: list[str]
    note: str
    """The text of the last column, which has no heading."""
    is_silent: bool
    """Whether the note warns of a long silence, and so should stand out."""


def fraction_done(record: SearchRecord) -> float:
    """Return how much of the search is done, by whichever of its budgets is nearest to its end."""
    fraction = 0.0
    if planned := _planned_trials(record):
        fraction = record.trials_ended / planned
    if time_budget := record.experiment.get("time_budget"):
        fraction = max(fraction, record.spent / time_budget)
    if trainings := record.experiment.get("trainings"):
        fraction = max(fraction, trainings_used(record) / trainings)
    return min(fraction, 1.0)


def progress_line(record: SearchRecord) -> str:
    """Return a line such as "12/40 trials · 3 min · about 7 min left"."""
    trials = str(record.trials_ended)
    if planned := _planned_trials(record):
        trials += f"/{planned}"
    line = f"{trials} trials"
    if trainings := record.experiment.get("trainings"):
        line += f" · {trainings_used(record):.1f}/{trainings} trainings"
    line += f" · {format_duration(record.spent)}"
    done = fraction_done(record)
    if record.state == "running" and done >= _DONE_BEFORE_A_FORECAST:
        line += f" · about {format_duration(record.spent * (1 - done) / done)} left"
    return line


def current_place(view: SearchView, trial: TrialRecord) -> str:
    """Return where a running trial is, such as "in epoch 4" or "past step 1,500"."""
    if trial.unit == "epoch":
        return f"in epoch {math.floor(trial.position) + 1}"
    return f"past {view.record.axis.name(_live_position(view, trial))}"


def running_columns(record: SearchRecord) -> list[str]:
    return ["running", record.axis.unit, "last report", "CPU", "memory", ""]


def running_rows(view: SearchView) -> list[RunningRow]:
    """Return the running trials by id. Of many, only those that have gone longest without a report are shown."""
    running = [trial for trial in view.record.trials.values() if trial.status == "running"]
    running.sort(key=lambda trial: trial.attempt_log.last_report or trial.created)
    shown = sorted(running[:_MOST_RUNNING], key=lambda trial: trial.id)
    return [_running_row(view, trial) for trial in shown]


def _running_row(view: SearchView, trial: TrialRecord) -> RunningRow:
    age = view.report_age(trial)
    reported = "none yet" if age is None else f"{format_duration(age)} ago"
    done = f"{format_position(_live_position(view, trial))}/{trial.length:,}"
    vitals = view.live.trials.get(trial.id)
    cpu = memory = ""
    if vitals:
        cpu, memory = f"{vitals.cpu:.0%}", format_size(vitals.memory)
    cells = [str(trial.id), done, reported, cpu, memory]
    if vitals and vitals.silent_for > min(vitals.limit / 3, _SILENCE_THAT_IS_ALWAYS_SHOWN):
        silence = f"silent {format_duration(vitals.silent_for)} of {format_duration(vitals.limit)}"
        return RunningRow(cells, silence, is_silent=True)
    note = f"attempt {trial.attempts}" if trial.attempts > 1 else ""
    return RunningRow(cells, note, is_silent=False)


def _live_position(view: SearchView, trial: TrialRecord) -> Position:
    """Return how far the trial has come. By steps, its supervisor may have seen it go past its last report."""
    vitals = view.live.trials.get(trial.id)
    if vitals and trial.unit == "step":
        return max(vitals.position, trial.position)
    return trial.position


def _planned_trials(record: SearchRecord) -> int | None:
    return record.experiment.get("planned_trials", record.experiment.get("trials"))
