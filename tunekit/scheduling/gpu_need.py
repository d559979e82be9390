"""Which trials get a GPU under `gpu: auto`."""

from tunekit.model.trial_record import TrialRecord


class GpuNeed:
    """All do, except those whose choices by name were all in trials that came to a score without using theirs.

    Once any trial has used or missed a GPU, all get one. Each resume finds out anew, as the code may have changed.
    """

    def __init__(self) -> None:
        self._is_used = False
        self._choices_without: set[tuple[str, str]] | None = None

    @property
    def may_go_without(self) -> bool:
        return not self._is_used and self._choices_without is not None

    def note(self, trial: TrialRecord) -> None:
        self._is_used |= bool(trial.attempt_log.gpu_memory) or trial.has_needed("gpu")
        if trial.attempt_log.gpu_memory == 0:
            self._choices_without = (self._choices_without or set()) | _named_choices(trial)

    def is_needed_by(self, trial: TrialRecord) -> bool:
        return not (self.may_go_without and _named_choices(trial) <= (self._choices_without or set()))


def _named_choices(trial: TrialRecord) -> set[tuple[str, str]]:
    """Such as a kind of model, which may decide whether a GPU is used. A number is taken not to."""
    draws = (trial.proposal | trial.draws).items()
    return {(name, draw) for name, draw in draws if isinstance(draw, str) and draw.lstrip("-")[:1].isalpha()}
