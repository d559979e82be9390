"""Reports from `trial.epochs`, `trial.steps` or a framework's callback. Each comes with its position."""

from tunekit.model.events import Position
from tunekit.protocol.attempt import Report
from tunekit.reports.adapter import Adapter, Doubt, Stray


class GivenLoopAdapter(Adapter):
    def take_after_the_end(self, report: Report) -> bool:
        """Ignore a report from code that was left to finish, and return false, as it need not be stopped.

        A Trainer may run one more pass, as weight averaging does for its batch norms. It ends by itself.
        """
        return False

    def _place(self, report: Report) -> Position | None:
        """Return the position that the loop has given the report, which is 0 for a baseline.

        Return `None` if that has gone back, as when a second Trainer counts from the start.
        """
        assert report.position is not None
        has_gone_back = 0 < report.position < self._progress.position
        return None if has_gone_back else report.position

    def _second_value(self, report: Report) -> Stray:
        """Describe a second value of the objective in one turn, where only one counts, for a warning or a refusal.

        It is inside the loop and so no final test, and may be the score.
        """
        unit = self._axis.unit
        if unit == "step":
            other_way = "give the second value another name"
        else:
            other_way = "count in `steps`, or give each evaluation its place, like trial.report(..., epoch=2.5)"
        fix = f"report once per {unit}, or {other_way}"
        return Stray("second_report", f"it is a second value in one {unit}", fix, Doubt.BEARS_ON_THE_SCORE)
