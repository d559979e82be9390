"""Decide which trials get a GPU under `gpu: auto`.

Every trial gets one until trials prove not to use theirs. Later ones then go without, so that they can fill the cores.
Once any trial has used or missed a GPU, all get one again. Each resume finds out anew, as the code may have changed.
"""

from tunekit.model.trial_record import TrialRecord


class GpuNeed:
    def __init__(self) -> None:
        self._has_any_needed_one = False
        self._has_any_done_without = False
        self._choices_that_need_none: set[tuple[str, str]] = set()

    @property
    def may_go_without(self) -> bool:
        """Whether some trial has come to a score without using its GPU, and none has ever needed one."""
        return self._has_any_done_without and not self._has_any_needed_one

    def note(self, trial: TrialRecord) -> None:
        """Take in whether the trial has used or missed a GPU, or has come to a score without holding any GPU memory."""
        held = trial.attempt_log.gpu_memory  # It is `None` as long as that is unknown.
        if held or trial.has_needed("gpu"):
            self._has_any_needed_one = True
        if held == 0:
            self._has_any_done_without = True
            self._choices_that_need_none |= _named_choices(trial)

    def is_needed_by(self, trial: TrialRecord) -> bool:
        """Tell whether the trial gets a GPU.

        It goes without only if each of its named choices has proved to need none.
        """
        if not self.may_go_without:
            return True
        return bool(_named_choices(trial) - self._choices_that_need_none)


def _named_choices(trial: TrialRecord) -> set[tuple[str, str]]:
    """Return the name and label of each choice that is no number, since a kind of model may decide on a GPU's use."""
    draws = trial.proposal | trial.draws
    return {(name, draw) for name, draw in draws.items() if isinstance(draw, str) and draw.lstrip("-")[:1].isalpha()}
