"""This circuit breaker stops new trials once they keep failing in the same way, whatever their configs.

Invalid corners of a space also fail alike, so once a trial has succeeded it takes stronger evidence. Trials are taken
in the order of their starts: one that began before a data file vanished proves nothing by succeeding afterwards.
"""

import math
from typing import NamedTuple

from tunekit.model.events import Incident
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.endings import Ending

_SHORT_STREAK, _LONG_STREAK = 5, 10
_CHANCE_OF_A_FALSE_STOP = 0.01


class _Streak(NamedTuple):
    trials: list[TrialRecord]
    """The trials that have failed alike since the last one that got past their place."""
    earlier_failures: int
    """How many had failed in that way before the streak."""


class Breaker:
    def __init__(self, record: SearchRecord) -> None:
        self._record = record
        self._started: dict[int, TrialRecord] = {}
        """The trials in the order of their starts. A resume begins anew, as the code may have been fixed."""
        self._suspect: Incident | None = None
        """The failure that may be hitting every trial, until that is disproved."""

    def started(self, trial: TrialRecord) -> None:
        """Note that a trial starts. If it has run before, it moves to the end of the order."""
        self._started.pop(trial.id, None)
        self._started[trial.id] = trial

    def ended(self, trial: TrialRecord) -> None:
        """Make a failed trial's incident the suspect, unless an earlier suspect is already holding the search up."""
        if trial.is_failure_of_the_code and not self.ending(has_work=True):
            self._suspect = trial.incidents[-1]

    def ending(self, has_work: bool) -> Ending | None:
        """Return why no new trial should start, or else drop the suspicion and return `None`.

        This is worked out anew each time, since a running trial can still clear it by getting past the failures' place.
        Without `has_work`, the search is over anyway, and it is only aborted if no trial has succeeded.
        """
        incident = self._suspect
        if not incident:
            return None
        passed = [trial for trial in self._record.trials.values() if _got_past(trial, incident)]
        streak = self._latest_streak(incident, passed)
        failures, error = len(streak.trials), _describe(incident)
        if failures >= _SHORT_STREAK and not passed:
            return Ending("aborted", "same_failure", f"{failures} trials failed alike and none succeeded: {error}")
        if has_work and _outweighs_the_successes(streak, passed, incident):
            return Ending("aborted", "same_failure", f"the last {failures} trials failed alike: {error}")
        self._suspect = None
        return None

    def _latest_streak(self, incident: Incident, passed: list[TrialRecord]) -> _Streak:
        """Return the trials that failed like this incident, and were started after the last of those that passed."""
        passed_ids = {trial.id for trial in passed}
        streak: list[TrialRecord] = []
        earlier_failures = 0
        for trial in self._started.values():
            if trial.id in passed_ids:
                earlier_failures += len(streak)
                streak = []
            elif trial.status == "failed" and trial.incidents[-1].signature == incident.signature:
                streak.append(trial)
        return _Streak(streak, earlier_failures)


def _describe(incident: Incident) -> str:
    if incident.location:
        return f"{incident.message}, at {incident.location}"
    return incident.message


def _got_past(trial: TrialRecord, incident: Incident) -> bool:
    """Tell whether the trial shows that the failure can be avoided: it ended well, or has a score and is further on."""
    if trial.is_final:
        return trial.status != "failed"
    if incident.phase == "finishing":
        return False  # That failure comes after the loop, where a running trial has yet to get.
    return trial.score is not None and trial.position > incident.position


def _outweighs_the_successes(streak: _Streak, passed: list[TrialRecord], incident: Incident) -> bool:
    """Tell whether a streak of failures shows that something has broken, although earlier trials have succeeded."""
    failures = len(streak.trials)
    if failures < _SHORT_STREAK or _share_an_unproven_value(streak.trials, passed):
        return False
    if incident.is_from_the_environment and not streak.earlier_failures:
        return True  # The error is new, and is about something like a missing file.
    return failures >= _LONG_STREAK and _is_too_long_for_chance(failures, streak.earlier_failures, len(passed))


def _share_an_unproven_value(failed: list[TrialRecord], passed: list[TrialRecord]) -> bool:
    """Tell whether all the failed trials have a value that no successful one had.

    Only that value may be invalid then.
    """
    shared = set.intersection(*(set(trial.draws.items()) for trial in failed))
    return bool(shared.difference(*(trial.draws.items() for trial in passed)))


def _is_too_long_for_chance(streak: int, failures: int, successes: int) -> bool:
    """Tell whether so many failures in a row are very unlikely, at the rate of the failures and successes before them.

    The chance is by Laplace's rule of succession. The bound shrinks with the trials, as a long search has many streaks.
    """
    trials = failures + successes
    chance = math.prod((failures + 1 + index) / (trials + 2 + index) for index in range(streak))
    return chance < _CHANCE_OF_A_FALSE_STOP / trials**2
