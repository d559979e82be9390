"""Notice when restored code with a loop of its own reports its checkpoint's epoch a second time.

    for epoch in range(checkpoint["epoch"], epochs):
        tune.report({"loss": validate(model)}, checkpoint=save(model, epoch))
        train(model)

To take that report for the next epoch's would shift every later score. There are two signs: the report has the restored
count, or it gives the restored checkpoint again. Equal metrics are no sign, since healthy code has them on a plateau.
"""

from tunekit.protocol.attempt import Report
from tunekit.reports.counter import OwnCounter
from tunekit.reports.progress import Progress


def describe_a_repeat(report: Report, progress: Progress, counter: OwnCounter) -> str | None:
    """Return the sign that this report is of the restored epoch, in words for the user, or `None` if there is none."""
    is_restored = progress.can_resume and progress.began_at
    is_in_a_users_tuner = progress.rules.judges_checkpoints  # There each report is an epoch, as it is for Tune.
    if not is_restored or is_in_a_users_tuner or counter.has_counted or report.is_returned:
        return None
    if counter.is_counted(report.metrics):
        return _describe_a_repeated_count(report, progress)
    if report.repeats_the_restored_checkpoint:
        return f"after a restart it gave the checkpoint of {progress.rules.axis.name(progress.began_at)} again"
    return None


def _describe_a_repeated_count(report: Report, progress: Progress) -> str | None:
    """Under `epochs`, the code may have saved at the top of that epoch, or may be training it a second time.

    Under `steps`, several reports may share a count. Only a new checkpoint shows that the code has trained meanwhile.
    """
    unit = progress.rules.axis.unit
    name = unit if unit in report.metrics else "epoch"
    restored = progress.record.history.get(progress.began_at)
    if restored is None or restored.metrics.get(name) != report.metrics[name]:
        return None
    has_a_new_checkpoint = report.has_a_checkpoint and not report.repeats_the_restored_checkpoint
    if unit == "step" and not has_a_new_checkpoint:
        return None
    return f"after a restart it reported {name} {report.metrics[name]:g} again, which its checkpoint has"
