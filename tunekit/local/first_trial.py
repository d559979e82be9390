"""Run the start of a search's first trial for `tunekit check`, and say what it shows."""

import shlex
from collections.abc import Iterator

from tunekit.analysis import wording
from tunekit.analysis.import_advice import import_once_advice, is_worth_importing_once
from tunekit.basics.secrets import masked_words, secrets_in
from tunekit.basics.units import count, format_duration, format_size
from tunekit.basics.values import flatten
from tunekit.experiment.experiment import Experiment
from tunekit.local import estimates
from tunekit.local.dry_run import DryRun
from tunekit.local.remark import Remark
from tunekit.model.axis import format_position
from tunekit.model.events import Incident
from tunekit.model.trial_record import TrialRecord
from tunekit.watchdog.diagnoses import NO_CHECKPOINT_FOR_PBT

_SHOWN_REPORTS = 8
_JOURNAL_BYTES_PER_REPORT, _JOURNAL_BYTES_PER_METRIC = 400, 40
_STARTS_OVER = "so a trial that is retried or resumed starts over"


class FirstTrial:
    def __init__(self, experiment: Experiment, trial: TrialRecord, dry_run: DryRun) -> None:
        """Train the trial now, so that the other methods only have to describe what it has shown."""
        self._experiment, self._axis, self._trial, self._dry_run = experiment, experiment.axis, trial, dry_run
        self._timing = dry_run.train()
        self.is_sound = not trial.incidents
        """Whether it has trained without a fault."""
        self._bytes_made = dry_run.bytes_made()

    def training(self) -> Iterator[Remark]:
        """Say how far it came, how quickly, and with which score."""
        trial, axis, timing = self._trial, self._axis, self._timing
        if self._experiment.command:
            yield from self._reading_of_the_program()
        if trial.incidents:
            yield self._failure(trial.incidents[0])
            return
        if timing:
            rest = "start-up included"
            if timing.overhead is not None:
                rest = f"a trial's start and end {_seconds(timing.overhead)}"
            text = f"trial 0 ran {axis.amount(trial.position)}; one takes {_seconds(timing.unit)}, {rest}"
            yield Remark(axis.unit, text, "ok")
        if timing and timing.loading:
            yield Remark("import", f"takes {_seconds(timing.loading)}, once for many trials", "ok")
        if baseline := wording.baseline(trial):
            yield Remark("baseline", f"{baseline}, which is never judged")
        text = f"{self._experiment.metric} is {wording.number(trial.score)} at {axis.name(trial.best_position or 0)}"
        yield Remark("metric", text, "ok")
        yield from self._missing_metrics()

    def checkpoint(self) -> Remark:
        """Restore its checkpoint in a new process, and say how that went."""
        trial = self._trial
        if not trial.checkpoints:
            return self._no_checkpoint()
        last = trial.checkpoints[-1]
        saved = f"{format_size(last.size)} saved in {_seconds(last.seconds)}"
        restored_position = self._dry_run.restore()
        # The check gives the restored trial no turn to run. If the code after the loop needs one, it is restarted.
        has_only_lacked_a_turn = [(each.action, each.phase) for each in trial.incidents] == [("restart", "finishing")]
        if trial.incidents and not has_only_lacked_a_turn:
            return Remark("checkpoint", f"{saved}, but on restoring it {_incident_text(trial.incidents[0])}", "failed")
        if not (restored_position or has_only_lacked_a_turn):
            return Remark("checkpoint", f"{saved}, but the code does not read it back, {_STARTS_OVER}", "warning")
        return Remark("checkpoint", f"{saved}, and restored in a new process", "ok")

    def cost(self, concurrency: int, free_bytes: int) -> Iterator[Remark]:
        """Say what the whole search will take, at this trial's pace."""
        experiment, timing = self._experiment, self._timing
        if timing is None:
            return
        saving = sum(saved.seconds for saved in self._trial.checkpoints[:1])
        forecast = estimates.forecast(experiment, timing, saving, concurrency)
        work = f"{count(forecast.trials, 'trial')} and {self._axis.amount(forecast.length)}, {concurrency} at once"
        duration, unpruned = format_duration(forecast.seconds), format_duration(forecast.seconds_unpruned)
        if experiment.rungs and unpruned != duration:
            duration += f" ({unpruned} if none is pruned)"
        yield Remark("time", f"about {duration} and Ray's start, for {work}, at trial 0's pace")
        saved_seconds = timing.shareable_import * (forecast.trials / concurrency - 1)
        if is_worth_importing_once(saved_seconds, forecast.seconds):
            yield Remark("import", import_once_advice("`import_once: true`", timing.shareable_import, saved_seconds))
        total = self._bytes_of_the_search(forecast, concurrency)
        text = (
            f"about {format_size(total)} of checkpoints, trials' files and journal; {format_size(free_bytes)} is free"
        )
        yield Remark("disk", text, "warning" if total > free_bytes else "")

    def _bytes_of_the_search(self, forecast: estimates.Forecast, concurrency: int) -> float:
        """Estimate the disk space of the whole search from this trial's files, to warn before the disk would fill."""
        trial = self._trial
        size = sum(saved.size for saved in trial.checkpoints[:1])
        checkpoints = estimates.checkpoint_bytes(self._experiment, size, forecast.trials, concurrency)
        metrics = max(len(report.metrics) for report in trial.history.values())
        reports = forecast.length * len(trial.history) / trial.position
        journal = reports * (_JOURNAL_BYTES_PER_REPORT + _JOURNAL_BYTES_PER_METRIC * metrics)
        return checkpoints + journal + self._bytes_made * forecast.trials

    def _missing_metrics(self) -> Iterator[Remark]:
        """Warn of each metric of the `constraints` and the `tradeoff` that the trial has not reported."""
        trial, fix = self._trial, "report it with the score, or after the loop"
        if self._experiment.command:
            fix = "print it on the score's line, or log it in the file that `metrics` names"
        so_far = "" if trial.status == "completed" else " so far"
        for name in trial.objective.ranked_metrics[1:]:
            if trial.curve.metric(name) is None:
                yield Remark("metric", f"trial 0 has no `{name}`{so_far}, by which trials are ranked; {fix}", "warning")

    def _failure(self, incident: Incident) -> Remark:
        """Return the remark that fails the check for this incident. It says if the check has cut the trial short."""
        trial, axis, text = self._trial, self._axis, _incident_text(incident)
        if incident.cause == "bad_report" and incident.phase == "finishing" and trial.position < axis.end:
            # The check itself has ended the trial, which may have been about to report its objective.
            text += f"\nIt was given {format_position(trial.position)} of its {axis.amount(axis.end)}."
        return Remark(axis.unit, text, "failed")

    def _no_checkpoint(self) -> Remark:
        """Say what it means that the trial has saved no checkpoint.

        PBT cannot work without one. A program's own files serve as one. Otherwise it only costs time at a restart.
        """
        experiment, command = self._experiment, self._experiment.command
        if experiment.interval:
            return Remark("checkpoint", f"the code saved none. {NO_CHECKPOINT_FOR_PBT.fix}", "failed")
        if command and self._bytes_made:
            how = "`resume` is added" if command.resume else "it runs again; add `resume` if it needs a flag to go on"
            text = f"the program's own files, of {format_size(self._bytes_made)}. At a restart {how}"
            return Remark("checkpoint", text, "ok")
        if not experiment.checkpoints:
            return Remark("checkpoint", f"they are off, {_STARTS_OVER}")
        fix = f"trial.{self._axis.key}(model=...) saves and restores"
        if command:
            fix = "the files that a program writes are kept"
        return Remark(
            "checkpoint", f"the code saved none, {_STARTS_OVER}; {fix}", "warning" if self._axis.end > 1 else ""
        )

    def _reading_of_the_program(self) -> Iterator[Remark]:
        """Show what the program was given, and which of its lines were taken for scores.

        Scores are parsed from what it prints or logs, so the user should see that they were read rightly.
        """
        trial, metric, sources = self._trial, self._experiment.metric, self._dry_run.sources
        yield Remark("command", shlex.join(masked_words(self._dry_run.command_line, secrets_in(trial.config))))
        rows = [
            f"{self._axis.name(score.position)}: {metric} {score.value:.6g}, {sources.get(score.position, '')}"
            for score in trial.scores
        ]
        if len(rows) > _SHOWN_REPORTS:
            rows[_SHOWN_REPORTS - 2 : -1] = ["..."]
        if rows:
            yield Remark("reports", "\n".join(rows))
            yield self._count_of_the_program()

    def _count_of_the_program(self) -> Remark:
        """Say whether the program's reports fit the search's length.

        A program sets its own length. If that is not the search's, its trials are cut short or judged at wrong
        positions.
        """
        trial, axis = self._trial, self._axis
        has_a_count = axis.unit in trial.history[trial.scores[-1].position].metrics
        how = f"by the program's own `{axis.unit}`" if has_a_count else f"as one {axis.unit} each"
        if not has_a_count and axis.unit == "step":
            fix = f"let them show their `{axis.unit}`, or give `command` a `pattern` or `metrics`"
            text = f"the reports have no count, so they are placed {how}, which may not be what they are; {fix}"
            return Remark("count", text, "warning")
        fix = f"pass {{{axis.key}}} to the program, or change `{axis.key}`"
        if any(warning.kind in ("own_total", "past_the_end") for warning in trial.warnings):
            return Remark(
                "count", f"the program's count does not agree with `{axis.key}: {axis.end}`; {fix}", "warning"
            )
        if self._has_ended_early():
            text = f"the program ended after {axis.amount(trial.position)}, but `{axis.key}` is {axis.end:,}"
            return Remark("count", f"{text}; {fix}", "warning")
        extent = "agrees with" if trial.status == "completed" else "so far fits"
        return Remark("count", f"reports are placed {how}, which {extent} `{axis.key}: {axis.end}`", "ok")

    def _has_ended_early(self) -> bool:
        """Tell whether the program has stopped short of the search's length, as if it was never told that length.

        It has not if there was no room for one more score, or if a hyperparameter is the length that it ran.
        """
        trial = self._trial
        next_score = trial.position * (1 + 1 / len(trial.scores))
        is_swept = trial.position in flatten(trial.config).values()
        return trial.status == "completed" and next_score <= self._axis.end and not is_swept


def _incident_text(incident: Incident) -> str:
    """Return the incident with all that `explain` would add, as the trial's folder is about to go."""
    lines = [wording.headline(incident), wording.location_line(incident), incident.fix and f"fix: {incident.fix}"]
    return "\n".join(filter(None, [*lines, (incident.stack or incident.log_tail).rstrip()]))


def _seconds(seconds: float) -> str:
    return format_duration(seconds) if seconds >= 0.01 else "under 0.01 s"
