"""Collect what a LightningModule logs, so that each value is reported once.

Lightning keeps a metric until it is logged again, and an old score must not pass for a new one. An objective that is
logged on each training step would be the value of a single batch, so its mean since the last report is taken instead.
"""

from typing import TYPE_CHECKING, Any

from tunekit.integrations.framework_loop import FrameworkLoop

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class LoggedMetrics:
    def __init__(self, trainer: "Trainer", loop: FrameworkLoop) -> None:
        self.validated: dict[str, Any] = {}
        """What the latest validation has logged, until it is reported."""
        self.total_of_the_objective = 0.0
        self.batches_in_the_total = 0
        self.is_lightning_averaging = False
        """Whether Lightning keeps a running mean of the objective over the epoch, which no checkpoint holds."""
        self._trainer = trainer
        self._loop = loop
        self._reported: dict[str, Any] = {}
        self._last_added: object = None

    def ignore_what_is_logged(self) -> None:
        """Take what Lightning holds now as old, such as the values from its sanity check."""
        self._reported = dict(self._trainer.callback_metrics)

    def note_a_training_batch(self) -> None:
        """Add the batch's value of the objective to the total, if tunekit has to take its mean."""
        self.is_lightning_averaging = False
        record = self._record_of_the_objective()
        if record is None:
            return
        if not self._is_of_a_single_batch(record):
            self.is_lightning_averaging = record.meta.on_epoch
        elif record._forward_cache is not self._last_added:  # A module need not log it for every batch.
            self._last_added = record._forward_cache
            self.total_of_the_objective += float(record._forward_cache)
            self.batches_in_the_total += 1

    def take_validated(self) -> dict[str, Any]:
        """Return only what a validation has newly logged, and count it as reported.

        This is for a report in mid-epoch. The training's own metrics are left for `take_all`.
        """
        metrics, self.validated = self.validated, {}
        self._reported |= metrics
        return metrics

    def take_all(self) -> dict[str, Any]:
        """Return all that was logged since it was last reported, and begin a new mean of the objective."""
        before = self._reported
        self._reported = dict(self._trainer.callback_metrics)
        metrics = logged_since(before, self._reported)
        record = self._record_of_the_objective()
        if record is not None and self._is_of_a_single_batch(record):
            objective = str(self._loop.objective)
            metrics.pop(objective, None)
            if self.batches_in_the_total:
                metrics[objective] = self.total_of_the_objective / self.batches_in_the_total
        self.total_of_the_objective, self.batches_in_the_total = 0.0, 0
        validated, self.validated = self.validated, {}
        return metrics | validated

    def _record_of_the_objective(self) -> Any:
        """Return Lightning's record of the objective if the training step logs it, and otherwise `None`.

        A metric that is logged both on each step and on each epoch also goes by `<name>_step` and `<name>_epoch`.
        """
        for record in self._trainer.fit_loop.epoch_loop._results.values():
            meta = record.meta
            if self._loop.objective in (meta.name, meta.forked_name(on_step=True), meta.forked_name(on_step=False)):
                return record
        return None

    def _is_of_a_single_batch(self, record: Any) -> bool:
        """Tell whether Lightning's value of the objective would be that of one batch when it is reported."""
        meta, objective = record.meta, self._loop.objective
        if not meta.on_step:
            return False
        if meta.on_epoch and objective == meta.name:
            # Under this name Lightning has the last batch's value, and only at an epoch's end the epoch's mean.
            return self._loop.axis.unit == "step"
        return bool(objective == meta.forked_name(on_step=True))


def logged_since(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Return the metrics that were logged again. Each logging makes a new tensor, even of an equal value."""
    return {name: value for name, value in now.items() if value is not before.get(name)}
