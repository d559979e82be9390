"""Notice when restored code with a loop of its own reports its checkpoint's epoch a second time.

    for epoch in range(checkpoint["epoch"], epochs):
        tune.report({"loss": validate(model)}, checkpoint=save(model, epoch))
        train(model)

To take that report for the next epoch's would shift every later score. There are two signs: the report has the restored
count, or it gives the restored checkpoint again. Equal metrics are no sign, since healthy code has them on a plateau.
"""

from typing import NamedTuple

from tunekit.protocol.attempt import Report
from tunekit.reports.counter import OwnCounter
from tunekit.reports.progress import Progress

_FIX = "save after an epoch's training, and go on with the next epoch"


class Repeat(NamedTuple):
    problem: str
    fix: str


def find_a_repeat(report: Report, progress: Progress, counter: OwnCounter) -> Repeat | None:
    """Return the sign that this report is of the restored epoch, in words for the user, or `None` if there is none."""
    is_restored = progress.can_resume and progress.began_at
    # Only a user's own Tuner judges checkpoints. There each report is an epoch, as it is for Tune.
    if not is_restored or progress.rules.judges_checkpoints or counter.has_counted or report.is_returned:
        return None
    if counter.is_counted(report.metrics):
        return _repeated_count(report, progress)
    if report.repeats_the_restored_checkpoint:
        axis = progress.rules.axis
        problem = f"after a restart it gave the checkpoint of {axis.name(progress.began_at)} again"
        return Repeat(problem, f"{_FIX}; if it does so already, add `{axis.unit}` to its reports")
    return None


def _repeated_count(report: Report, progress: Progress) -> Repeat | None:
    """Under `epochs`, the code may have saved at the top of that epoch, or may be training it a second time."""
    unit = progress.rules.axis.unit
    name = unit if unit in report.metrics else "epoch"
    restored = progress.record.history.get(progress.began_at)
    if restored is None or restored.metrics.get(name) != report.metrics[name]:
        return None
    if unit == "step" and not _may_have_trained_the_steps_again(report, progress):
        return None
    return Repeat(f"after a restart it reported {name} {report.metrics[name]:g} again, which its checkpoint has", _FIX)


def _may_have_trained_the_steps_again(report: Report, progress: Progress) -> bool:
    """Under `steps`, several reports may share a count, so it also takes a new score and a new checkpoint.

    Code whose count stands still while it refills a replay buffer looks the same, and has nothing to mend. So a member
    of a population, which would be refused, is left alone.
    """
    score = progress.rules.objective.value(report.metrics)
    has_a_new_score = score is not None and score != progress.record.score_at(progress.began_at)
    has_a_new_checkpoint = report.has_a_checkpoint and not report.repeats_the_restored_checkpoint
    return has_a_new_score and has_a_new_checkpoint and not progress.rules.interval
