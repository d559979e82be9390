"""Write down what one attempt is to do, as the `Job` that its process reads at its start."""

import os
from dataclasses import replace
from pathlib import Path

from tunekit.model.events import Position
from tunekit.protocol.attempt import Code, Job
from tunekit.protocol.plan import Assignment, Plan
from tunekit.store.remote import Place, Remote
from tunekit.store.storage import checkpoints_in
from tunekit.system.files import replace_file


def make_job(plan: Plan, assignment: Assignment, scratch: Path, files: Path, has_earlier_files: bool) -> Job:
    """Gather all that the next attempt's process must know, since it has neither the plan nor the trial's record.

    `scratch` is a folder that outlasts the attempt, and `files` is the trial's own folder.
    """
    record, rules, placement = assignment.record, plan.rules, plan.placement
    home_of_checkpoints = placement.storage or placement.folder.path
    return Job(
        code=_with_its_pickle_in_a_file(plan.code, scratch),
        config=assignment.config,
        trial=record.id,
        attempt=record.attempts + 1,
        seed=record.seed,
        metric=rules.objective.metric,
        axis=rules.axis,
        repeat=record.origin.repeat,
        is_in_a_population=bool(rules.interval),
        files=files,
        resumes=has_earlier_files,
        checkpoints=checkpoints_in(home_of_checkpoints, record.id) if rules.checkpoints else None,
        resume_from=_checkpoints_to_try(plan, assignment),
        spool=placement.folder.spool(record.id).path if rules.spools else None,
        tracking=(rules.tracking_uri, placement.folder.tracking) if rules.tracking_uri else None,
        threads=placement.threads,
        gpu=placement.gpu > 0,
        is_gpu_optional=placement.gpu_rule == "auto",
        supervisor=os.getpid(),
        ranks=placement.ranks,
        parameters=assignment.parameters,
        tune_trial=assignment.tune_trial,
        suggestions=record.proposal | record.draws,
        fixed=(*record.fixed, *record.draws),
        rule=rules.objective.rule,
        mode=rules.objective.mode,
    )


def _checkpoints_to_try(plan: Plan, assignment: Assignment) -> tuple[tuple[Position, Place], ...]:
    """Return the checkpoints that a restart may load, newest first, so that it can fall back if one is damaged.

    Older ones that retention has deleted are left out. A missing newest one stays in, so that the attempt warns of its
    loss. One that is borrowed from Tune comes last.
    """
    found: list[tuple[Position, Place]] = []
    for saved in reversed(assignment.record.restart_points):
        place = plan.placement.folder.locate(saved.path)
        if not found or isinstance(place, Remote) or place.exists():
            found.append((saved.position, place))
    if assignment.borrowed:
        found.append(assignment.borrowed)
    return tuple(found)


def _with_its_pickle_in_a_file(code: Code, scratch: Path) -> Code:
    """Pickled code may hold large arrays, so it is written once for all attempts."""
    if not isinstance(code.pickled, bytes):
        return code
    path = scratch / f"code{hash(code.pickled):x}"  # Python remembers the hash of a bytes object.
    if not path.exists():
        replace_file(path, code.pickled)
    return replace(code, pickled=path)
