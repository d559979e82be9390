"""Notice when restored code with a loop of its own reports its checkpoint's epoch a second time.

    for epoch in range(checkpoint["epoch"], epochs):
        tune.report({"loss": validate(model)}, checkpoint=save(model, epoch))
        train(model)

To take that report for the next epoch's would shift every later score, and end the training an epoch short.
"""

from typing import NamedTuple

from tunekit.model.events import Reported
from tunekit.protocol.attempt import Report
from tunekit.reports.counter import OwnCounter
from tunekit.reports.progress import Progress

_FIX = "save after an epoch's training, and go on with the next epoch"


class Repeat(NamedTuple):
    problem: str
    fix: str


def find_a_repeat(report: Report, progress: Progress, counter: OwnCounter) -> Repeat | None:
    """Describe the sign that this report is of the restored epoch, if there is one.

    A user's own Tuner counts each report, as Tune does.
    """
    restored = progress.record.history.get(progress.began_at)
    if not (progress.can_resume and progress.began_at and restored):
        return None
    if counter.has_counted or report.is_returned or progress.rules.judges_checkpoints:
        return None
    if counter.is_counted(report.metrics):
        return _repeated_count(report, restored, progress)
    if report.is_a_step_result:
        return None
    return _repeated_metrics(report, restored, progress)


def _repeated_count(report: Report, restored: Reported, progress: Progress) -> Repeat | None:
    """The code may have saved at the top of that epoch, or may be training it a second time. The two look alike."""
    if progress.rules.axis.unit != "epoch" or report.metrics["epoch"] != restored.metrics.get("epoch"):
        return None
    problem = f"after a restart it reported epoch {report.metrics['epoch']:g} again, which its checkpoint has"
    return Repeat(problem, _FIX)


def _repeated_metrics(report: Report, restored: Reported, progress: Progress) -> Repeat | None:
    """Without a count, the only sign is that the first score comes with exactly the metrics of the checkpoint.

    On a plateau that had begun already, it is no sign. Nor is it used in a population, whose members cannot start over:
    they are restored so often that a new plateau would soon stop a healthy search.
    """
    is_the_first_score = progress.rules.objective.may_be_in(report.metrics) and not progress.sources
    if progress.rules.interval or not is_the_first_score or not _is_within(report, restored):
        return None
    earlier = [score.position for score in progress.record.scores if score.position < restored.position]
    if earlier and _is_within(report, progress.record.history[earlier[-1]]):
        return None
    axis = progress.rules.axis
    problem = f"after a restart it reported exactly the metrics of {axis.name(restored.position)} again"
    return Repeat(problem, f"add `{axis.unit}` to its reports; {_FIX}")


def _is_within(report: Report, recorded: Reported) -> bool:
    return report.metrics.items() <= recorded.metrics.items()
