"""Try an experiment before it costs anything. Nothing here writes to the search folder or to MLflow."""

import math
import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tunekit.analysis import wording
from tunekit.analysis.import_advice import import_once_advice, is_worth_importing_once
from tunekit.attempts.launcher import ForkServer
from tunekit.basics.errors import refusal
from tunekit.basics.secrets import masked_uri, masked_words, secrets_in
from tunekit.basics.units import count, format_amounts, format_duration, format_size
from tunekit.basics.values import config_seed, flatten
from tunekit.driver.storage_mark import marked
from tunekit.experiment.changes import unsound_changes
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.validation import doubts
from tunekit.integrations.ray.trainables import Bundles
from tunekit.local import estimates
from tunekit.local.dry_run import DryRun, Timing
from tunekit.model.axis import format_position
from tunekit.model.events import Incident, Position
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.planning import build, provenance
from tunekit.protocol.plan import Plan
from tunekit.protocol.uplink import Interrupt, Uplink
from tunekit.sampling.sampler import Sampler
from tunekit.store.folder import SearchFolder, refuse_a_disk_without_locks
from tunekit.store.remote import place
from tunekit.supervision.folder.working_folder import why_a_plan_forbids_mounts, with_a_survey
from tunekit.supervision.probe import probe
from tunekit.system import gpus, machine, pickling
from tunekit.tracking.ping import trouble_with
from tunekit.tracking.target import Target
from tunekit.watchdog.diagnoses import NO_CHECKPOINT_FOR_PBT
from tunekit.workspace.sources import listed
from tunekit.workspace.way import choose_way

_SAMPLES = 5
_SECONDS_TO_END = 5.0
_SHOWN_REPORTS = 8
_JOURNAL_BYTES_PER_REPORT, _JOURNAL_BYTES_PER_METRIC = 400, 40


@dataclass(frozen=True)
class Remark:
    topic: str
    text: str
    verdict: Literal["", "ok", "warning", "failed"] = ""


class Check:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._folder = SearchFolder(experiment.folder)
        self._uplink = Uplink()

    def stop(self) -> None:
        """Safe to call from a signal handler. `run` then cleans up, and raises `KeyboardInterrupt`."""
        self._uplink.interrupt = Interrupt(_SECONDS_TO_END)

    def run(self) -> Iterator[Remark]:
        """Each remark as soon as it is known. Raises `InputError` for whatever `search` would refuse."""
        with build.placing_problems(self._experiment), ExitStack() as cleanup:
            for remark in self._run(cleanup):
                self._end_if_stopped()
                yield remark

    def _run(self, cleanup: ExitStack) -> Iterator[Remark]:
        experiment, space = self._experiment, self._experiment.search_space
        plan = with_a_survey(build.make_plan(experiment))
        described = build.describe(experiment)
        server = cleanup.enter_context(closing(ForkServer(plan.placement.preload, plan.placement.threads)))
        plan = plan.with_placement(fork_server=server.address)
        yield from (Remark("space", text, "warning") for text in doubts(experiment))
        trials, record = list(self._first_trials()), SearchRecord(experiment=described)
        for trial in trials:
            yield Remark(f"trial {trial.id}", wording.config_line(record, trial) or "the constants")
        yield Remark("pruning", self._pruning())
        yield self._working_folder(plan)

        corners = build.pickled(space.corners(), "space")
        loaded = None if experiment.command else probe(plan, corners, self._may_go_on)
        self._end_if_stopped()
        plan, bundles = build.with_resources(experiment, plan, loaded)
        cards = gpus.count()  # Before the trial is given some of them.
        concurrency, remark = self._room(bundles)
        yield remark
        yield self._earlier_search(described)
        if experiment.checkpoints and (storage := described["storage"]):
            where = place(storage, Path())
            with marked(_nearest_existing(where) if isinstance(where, Path) else where):
                remark = Remark("storage", f"this machine can write to {where}", "ok")
            yield remark

        trial = trials[0]
        config = pickling.dumps(space.config(trial.draws, trial.config, config_seed(trial.seed, 0, experiment.repeats)))
        dry_run = cleanup.enter_context(closing(DryRun(plan, trial, config, self._uplink)))
        timing = dry_run.train()
        if experiment.command:
            yield from self._reading(trial, dry_run)
        yield from self._first_reports(trial, timing)
        if plan.placement.gpu_rule and cards:
            concurrency, text = estimates.gpu_plan(plan, cards, trial.attempt_log.gpu_memory, concurrency)
            yield Remark("GPUs", text, "ok")
        is_sound = not trial.incidents
        if is_sound:
            made = dry_run.bytes_made()
            yield self._checkpoint(trial, dry_run.restore, made)
        yield from (Remark("trial 0", warning.message, "warning") for warning in trial.warnings)
        yield self._mlflow(Target.of(described, self._folder))
        if is_sound and timing:
            yield from self._cost(trial, timing, concurrency, made)

    def _first_trials(self) -> Iterator[TrialRecord]:
        experiment = self._experiment
        sampler = Sampler(experiment, warm_start_configs=build.warm_start_configs(experiment, SearchRecord()))
        for number in range(min(_SAMPLES, experiment.trials or _SAMPLES)):
            if (draws := sampler.ask(number)) is not None:
                config, seed = experiment.config_and_seed(number, draws)
                yield TrialRecord(number, experiment.objective, config, draws, seed, experiment.axis.unit)

    def _pruning(self) -> str:
        experiment, rungs, axis = self._experiment, self._experiment.rungs, self._experiment.axis
        if experiment.interval:
            every, changed = axis.amount(experiment.interval), ", ".join(experiment.mutated)
            return f"every {every}, the worst quarter become forks of the best, with other {changed}"
        if rungs is None:
            return f"the scheduler may prune a trial at any score from {axis.name(experiment.grace)} on"
        if not rungs:
            return f"none: a trial runs for {axis.amount(axis.end)}"
        positions = ", ".join(dict.fromkeys(format_position(math.ceil(rung) if rung > 1 else rung) for rung in rungs))
        if experiment.scheduler.type == "auto":
            return f"at {axis.unit} {positions} of {axis.end:,}, as strictly as the early scores prove reliable"
        return f"ASHA's rungs: {axis.unit} {positions} of {axis.end:,}; 1 in {experiment.scheduler.reduction:g} goes on"

    def _working_folder(self, plan: Plan) -> Remark:
        project = plan.code.project
        if not (project and project.survey):
            return Remark("workdir", "all trials run in the project itself")
        way = choose_way(project, self._folder.path, why_a_plan_forbids_mounts(plan.placement))
        others = listed(map(project.name_of, project.survey.trees[1:]))
        lines = [str(way), f"its root is {project.root}" + (f", and it also has {others}" if others else "")]
        return Remark("workdir", "\n".join(lines), "ok")

    def _room(self, bundles: Bundles) -> tuple[int, Remark]:
        """How many trials run at once."""
        wanted, address = self._experiment.concurrency, build.ray_address(self._experiment)
        has = {"CPU": machine.cpus(), "GPU": gpus.count(), "memory": machine.memory().free}
        needs = estimates.needs(bundles)
        fit = machine.fits(needs, has)
        offered = format_amounts({name: has.get(name, 0) for name in needs})
        sizes = f"one trial needs {format_amounts(needs)}, and this machine has {offered}"
        if address or self._experiment.ray.workers:
            others = f"the cluster at {address} is not asked" if address else "workers may add to that"
            text = f"{sizes}; {others}, so {wanted or max(fit, 1)} at once is assumed"
            return wanted or max(fit, 1), Remark("resources", text)
        if not fit:
            raise refusal(sizes, "ask for less, or name a cluster in `ray.address`", ("resources",))
        text = f"{count(fit, 'trial')} can run at once: {sizes}" + (f"; concurrency is {wanted}" if wanted else "")
        return min(wanted or fit, fit), Remark("resources", text, "warning" if (wanted or 0) > fit else "ok")

    def _earlier_search(self, described: dict[str, Any]) -> Remark:
        folder, shown = self._folder, wording.shown_path(self._folder.path)
        nearest = _nearest_existing(folder.path)
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise refusal(f"cannot write to {nearest}", "choose another folder", ("output",))
        folder.refuse_other_files()
        refuse_a_disk_without_locks(nearest)
        if not (record := folder.read()).experiment:
            return Remark("folder", f"{shown} will hold a new search", "ok")
        if problems := list(unsound_changes(record.experiment, described)):
            edits = "\n".join(str(self._experiment.locate(problem)) for problem in problems)
            return Remark("folder", f"the search in {shown} cannot be resumed:\n{edits}", "warning")
        edits = "".join(f"\n{edit}" for edit in provenance.range_edits(record, described))
        if code := provenance.code_edits(record, described, self._experiment):
            edits += f"\nthe code has changed ({code}), so a resume needs `--code old` or `--code new`"
        text = f"{shown} holds {count(len(record.trials), 'trial')}, which the search keeps{edits}"
        return Remark("folder", text, "warning" if edits else "ok")

    def _reading(self, trial: TrialRecord, dry_run: DryRun) -> Iterator[Remark]:
        """What a program was given, and what was taken from it."""
        axis, metric = self._experiment.axis, self._experiment.metric
        yield Remark("command", shlex.join(masked_words(dry_run.command_line, secrets_in(trial.config))))
        rows = [
            f"{axis.name(score.position)}: {metric} {score.value:.6g}, {dry_run.sources.get(score.position, '')}"
            for score in trial.scores
        ]
        if len(rows) > _SHOWN_REPORTS:
            rows[_SHOWN_REPORTS - 2 : -1] = ["..."]
        if not rows:
            return
        yield Remark("reports", "\n".join(rows))
        last, kinds = trial.history[trial.scores[-1].position], {warning.kind for warning in trial.warnings}
        has_a_count, fix = axis.unit in last.metrics, f"pass {{{axis.key}}} to the program, or change `{axis.key}`"
        how = f"by the program's own `{axis.unit}`" if has_a_count else f"as one {axis.unit} each"
        ends_early = trial.status == "completed" and trial.position * (1 + 1 / len(trial.scores)) <= axis.end
        if not has_a_count and axis.unit == "step":
            fix = f"let them show their `{axis.unit}`, or give `command` a `pattern` or `metrics`"
            text = f"the reports have no count, so they are placed {how}, which may not be what they are; {fix}"
            yield Remark("count", text, "warning")
        elif kinds & {"own_total", "past_the_end"}:
            yield Remark("count", f"the program's count does not agree with `{axis.key}: {axis.end}`; {fix}", "warning")
        elif ends_early and trial.position not in flatten(trial.config).values():
            text = f"the program ended after {axis.amount(trial.position)}, but `{axis.key}` is {axis.end:,}"
            yield Remark("count", f"{text}; {fix}", "warning")
        else:
            extent = "agrees with" if trial.status == "completed" else "so far fits"
            yield Remark("count", f"reports are placed {how}, which {extent} `{axis.key}: {axis.end}`", "ok")

    def _first_reports(self, trial: TrialRecord, timing: Timing | None) -> Iterator[Remark]:
        axis = self._experiment.axis
        if trial.incidents:
            incident = trial.incidents[0]
            was_cut = incident.cause == "bad_report" and trial.position < axis.end and incident.phase == "finishing"
            note = f"\nIt was given {format_position(trial.position)} of its {axis.amount(axis.end)}."
            yield Remark(axis.unit, _incident_text(incident) + (note if was_cut else ""), "failed")
            return
        if timing:
            overhead = timing.overhead
            rest = "start-up included" if overhead is None else f"a trial's start and end {_seconds(overhead)}"
            text = f"trial 0 ran {axis.amount(trial.position)}; one takes {_seconds(timing.unit)}, {rest}"
            yield Remark(axis.unit, text, "ok")
            if timing.loading:
                yield Remark("import", f"takes {_seconds(timing.loading)}, once for many trials", "ok")
        if baseline := wording.baseline(trial):
            yield Remark("baseline", f"{baseline}, which is never judged")
        text = f"{self._experiment.metric} is {wording.number(trial.score)} at {axis.name(trial.best_position or 0)}"
        yield Remark("metric", text, "ok")

    def _checkpoint(self, trial: TrialRecord, restore: Callable[[], Position], made: int) -> Remark:
        starts_over = "so a trial that is retried or resumed starts over"
        if self._experiment.interval and not trial.checkpoints:
            return Remark("checkpoint", f"the code saved none. {NO_CHECKPOINT_FOR_PBT.fix}", "failed")
        if (command := self._experiment.command) and made and not trial.checkpoints:
            how = "`resume` is added" if command.resume else "it runs again; add `resume` if it needs a flag to go on"
            return Remark("checkpoint", f"the program's own files, of {format_size(made)}. At a restart {how}", "ok")
        if not self._experiment.checkpoints:
            return Remark("checkpoint", f"they are off, {starts_over}")
        if not trial.checkpoints:
            loop = f"trial.{self._experiment.axis.key}(model=...) saves and restores"
            fix = "the files that a program writes are kept" if self._experiment.command else loop
            text = f"the code saved none, {starts_over}; {fix}"
            return Remark("checkpoint", text, "warning" if self._experiment.axis.end > 1 else "")
        last = trial.checkpoints[-1]
        saved = f"{format_size(last.size)} saved in {_seconds(last.seconds)}"
        restored = restore()
        if trial.incidents:
            return Remark("checkpoint", f"{saved}, but on restoring it {_incident_text(trial.incidents[0])}", "failed")
        if not restored:
            return Remark("checkpoint", f"{saved}, but the code does not read it back, {starts_over}", "warning")
        return Remark("checkpoint", f"{saved}, and restored in a new process", "ok")

    def _mlflow(self, target: Target | None) -> Remark:
        if target is None:
            return Remark("MLflow", "it is off")
        uri = masked_uri(target.uri)
        if trouble := trouble_with(target, self._may_go_on):
            fix = "A search would run all the same, and `tunekit sync` catches MLflow up later."
            return Remark("MLflow", f"{uri} cannot be used: {trouble}\n{fix}", "failed")
        is_new = target.database and not target.database.exists()
        return Remark("MLflow", f"{uri} {'will be created' if is_new else 'answers'}", "ok")

    def _cost(self, trial: TrialRecord, timing: Timing, concurrency: int, made: int) -> Iterator[Remark]:
        experiment, saved = self._experiment, trial.checkpoints[:1]
        ahead = estimates.forecast(experiment, timing, sum(each.seconds for each in saved), concurrency)
        work = f"{count(ahead.trials, 'trial')} and {experiment.axis.amount(ahead.length)}, {concurrency} at once"
        usual, unpruned = format_duration(ahead.seconds), format_duration(ahead.seconds_unpruned)
        worst = f" ({unpruned} if none is pruned)" if experiment.rungs and unpruned != usual else ""
        yield Remark("time", f"about {usual}{worst} and Ray's start, for {work}, at trial 0's pace")
        saved_seconds = timing.shareable_import * (ahead.trials / concurrency - 1)
        if is_worth_importing_once(saved_seconds, ahead.seconds):
            text = import_once_advice("`import_once: true`", timing.shareable_import, saved_seconds)
            yield Remark("import", text)

        size = sum(each.size for each in saved)
        checkpoints = estimates.checkpoint_bytes(experiment, size, ahead.trials, concurrency)
        metrics = max(len(report.metrics) for report in trial.history.values())
        reports = ahead.length * len(trial.history) / trial.position
        journal = reports * (_JOURNAL_BYTES_PER_REPORT + _JOURNAL_BYTES_PER_METRIC * metrics)
        free = shutil.disk_usage(_nearest_existing(self._folder.path)).free
        total = checkpoints + journal + made * ahead.trials
        text = f"about {format_size(total)} of checkpoints, trials' files and journal; {format_size(free)} is free"
        yield Remark("disk", text, "warning" if total > free else "")

    def _may_go_on(self) -> bool:
        return self._uplink.interrupt is None

    def _end_if_stopped(self) -> None:
        if self._uplink.interrupt:
            raise KeyboardInterrupt


def _incident_text(incident: Incident) -> str:
    """With all that `explain` would add, as the trial's folder is about to go."""
    lines = [wording.headline(incident), wording.location_line(incident), incident.fix and f"fix: {incident.fix}"]
    return "\n".join(filter(None, [*lines, (incident.stack or incident.log_tail).rstrip()]))


def _seconds(seconds: float) -> str:
    return format_duration(seconds) if seconds >= 0.01 else "under 0.01 s"


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.exists(place))
