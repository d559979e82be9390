"""Try an experiment before it costs anything. Nothing here writes to the search folder or to MLflow."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tunekit.analysis import wording
from tunekit.analysis.pack_advice import is_worth_packing, pack_advice
from tunekit.attempts.launcher import ForkServer
from tunekit.basics.errors import refusal
from tunekit.basics.secrets import masked_uri
from tunekit.basics.units import count, format_amounts
from tunekit.basics.values import config_seed
from tunekit.driver.storage_mark import marked
from tunekit.experiment.changes import unsound_changes
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.validation import likely_mistakes
from tunekit.integrations.ray.trainables import Bundles
from tunekit.local import estimates
from tunekit.local.dry_run import DryRun
from tunekit.local.first_trial import FirstTrial
from tunekit.local.remark import Remark
from tunekit.model.axis import format_position
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.planning import build, provenance
from tunekit.protocol.plan import Plan
from tunekit.protocol.uplink import Interrupt, Uplink
from tunekit.sampling.sampler import Sampler
from tunekit.store.folder import SearchFolder, refuse_a_disk_without_locks
from tunekit.store.remote import Place, place
from tunekit.supervision.folder.working_folder import why_a_plan_forbids_mounts, with_a_survey
from tunekit.supervision.probe import probe
from tunekit.system import gpus, machine, pickling
from tunekit.tracking.ping import trouble_with
from tunekit.tracking.target import Target
from tunekit.workspace.sources import listed
from tunekit.workspace.way import choose_way

_SAMPLES = 5
_SECONDS_TO_END = 5.0


class Check:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._folder = SearchFolder(experiment.folder)
        self._uplink = Uplink()

    def stop(self) -> None:
        """A signal handler may call this. `run` then cleans up, and raises `KeyboardInterrupt`."""
        self._uplink.interrupt = Interrupt(_SECONDS_TO_END)

    def run(self) -> Iterator[Remark]:
        """Yield each remark as soon as it is known. Raise `InputError` for whatever `search` would refuse."""
        with build.placing_problems(self._experiment), ExitStack() as cleanup:
            for remark in self._run(cleanup):
                self._end_if_stopped()
                yield remark

    def _run(self, cleanup: ExitStack) -> Iterator[Remark]:
        """Look at the experiment, then at the machine and the search folder, and last at a real first trial."""
        experiment, space = self._experiment, self._experiment.search_space
        plan = with_a_survey(build.make_plan(experiment))
        described = build.describe(experiment)
        server = cleanup.enter_context(closing(ForkServer(plan.placement.preload, plan.placement.threads)))
        plan = plan.with_placement(fork_server=server.address)
        yield from (Remark("space", text, "warning") for text in likely_mistakes(experiment))
        trials, record = list(self._first_trials()), SearchRecord(experiment=described)
        for trial in trials:
            yield Remark(f"trial {trial.id}", wording.config_line(record, trial) or "the constants")
        yield Remark("pruning", self._pruning())
        yield self._working_folder(plan)

        corners = build.pickled(space.corners(), "space")
        loaded = None if experiment.command else probe(plan, corners, self._may_go_on)
        self._end_if_stopped()
        plan, bundles = build.with_resources(experiment, plan, loaded)
        concurrency, remark = self._room(bundles)
        yield remark
        yield self._earlier_search(described)
        if experiment.checkpoints and described["storage"]:
            yield _try_the_storage(place(described["storage"], Path()))
        yield from self._try_a_trial(trials[0], plan, described, concurrency, cleanup)

    def _try_a_trial(
        self, trial: TrialRecord, plan: Plan, described: dict[str, Any], concurrency: int, cleanup: ExitStack
    ) -> Iterator[Remark]:
        """Train the trial briefly, and say what that shows of the code, the GPUs and the cost of the search."""
        experiment, space = self._experiment, self._experiment.search_space
        cards = gpus.count()  # They are counted before the trial is given some of them.
        config = pickling.dumps(space.config(trial.draws, trial.config, config_seed(trial.seed, 0, experiment.repeats)))
        first = FirstTrial(experiment, trial, cleanup.enter_context(closing(DryRun(plan, trial, config, self._uplink))))
        yield from first.training()
        if plan.placement.gpu_rule and cards:
            concurrency, text = estimates.gpu_plan(plan, cards, trial.attempt_log.gpu_memory, concurrency)
            yield Remark("GPUs", text, "ok")
        if (load := trial.attempt_log.gpu_load) and is_worth_packing(described, load):
            yield Remark("GPUs", pack_advice("`resources: {gpu: pack}`", load))
        if first.is_sound:
            yield first.checkpoint()
        yield from (Remark("trial 0", warning.message, "warning") for warning in trial.warnings)
        yield self._mlflow(Target.of(described, self._folder))
        if first.is_sound:
            yield from first.cost(concurrency, shutil.disk_usage(_nearest_existing(self._folder.path)).free)

    def _first_trials(self) -> Iterator[TrialRecord]:
        """Yield the trials with which the search would begin, if none of them had ended yet."""
        experiment = self._experiment
        sampler = Sampler(experiment, warm_start_configs=build.warm_start_configs(experiment, SearchRecord()))
        for number in range(min(_SAMPLES, experiment.trials or _SAMPLES)):
            if number == 0 and experiment.parsed_defaults and experiment.space:
                draws, space = experiment.parsed_defaults
                sampler.add(number, draws)
            elif (sampled := sampler.ask(number)) is not None:
                draws, space = sampled, experiment.search_space
            else:
                return
            config, seed = experiment.config_and_seed(number, draws, space)
            yield TrialRecord(number, experiment.objective, config, draws, seed, experiment.axis.unit)

    def _pruning(self) -> str:
        """Say where the scheduler can prune a trial."""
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
        """Return how many trials run at once, and a remark on that. Refuse a trial that cannot fit."""
        wanted, address = self._experiment.concurrency, build.ray_address(self._experiment)
        has = {"CPU": machine.cpus(), "GPU": gpus.count(), "memory": machine.memory().free}
        needs = estimates.needs(bundles)
        fit = machine.fits(needs, has)
        offered = format_amounts({name: has.get(name, 0) for name in needs})
        sizes = f"one trial needs {format_amounts(needs)}, and this machine has {offered}"
        if address or self._experiment.ray.workers:
            others = f"the cluster at {address} is not asked" if address else "workers may add to that"
            assumed = wanted or max(fit, 1)
            return assumed, Remark("resources", f"{sizes}; {others}, so {assumed} at once is assumed")
        if not fit:
            raise refusal(sizes, "ask for less, or name a cluster in `ray.address`", ("resources",))
        text = f"{count(fit, 'trial')} can run at once: {sizes}"
        if not wanted:
            return fit, Remark("resources", text, "ok")
        return min(wanted, fit), Remark(
            "resources", f"{text}; concurrency is {wanted}", "warning" if wanted > fit else "ok"
        )

    def _earlier_search(self, described: dict[str, Any]) -> Remark:
        """Say whether the folder holds a search, and what would keep that from being resumed."""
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

    def _mlflow(self, target: Target | None) -> Remark:
        if target is None:
            return Remark("MLflow", "it is off")
        uri = masked_uri(target.uri)
        if trouble := trouble_with(target, self._may_go_on):
            fix = "A search would run all the same, and `tunekit sync` catches MLflow up later."
            return Remark("MLflow", f"{uri} cannot be used: {trouble}\n{fix}", "failed")
        is_new = target.database and not target.database.exists()
        return Remark("MLflow", f"{uri} {'will be created' if is_new else 'answers'}", "ok")

    def _may_go_on(self) -> bool:
        return self._uplink.interrupt is None

    def _end_if_stopped(self) -> None:
        if self._uplink.interrupt:
            raise KeyboardInterrupt


def _try_the_storage(storage: Place) -> Remark:
    """A folder that does not exist yet is tried at its nearest parent, as a check must leave nothing behind."""
    with marked(_nearest_existing(storage) if isinstance(storage, Path) else storage):
        return Remark("storage", f"this machine can write to {storage}", "ok")


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.exists(place))
