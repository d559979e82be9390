"""Stop starting trials once they keep failing in the same way, whatever their configs.

Invalid corners of a space also fail alike, so once a trial has succeeded it takes stronger evidence. Trials are taken
in the order of their starts: one that began before a data file vanished proves nothing by succeeding afterwards.
"""

import math

from tunekit.model.events import Incident
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.scheduling.endings import Ending

_SHORT_RUN, _LONG_RUN = 5, 10
_CHANCE_OF_A_FALSE_STOP = 0.01


class Breaker:
    def __init__(self, record: SearchRecord) -> None:
        self._record = record
        self._started: dict[int, TrialRecord] = {}
        """Only since this start or resume, as the code may have been fixed before it."""
        self._suspect: Incident | None = None

    def started(self, trial: TrialRecord) -> None:
        self._started.pop(trial.id, None)
        self._started[trial.id] = trial

    def ended(self, trial: TrialRecord) -> None:
        if trial.is_failure_of_the_code and not self.ending(has_work=True):
            self._suspect = trial.incidents[-1]

    def ending(self, has_work: bool) -> Ending | None:
        """Why no new trial should start. A running trial can still clear it, by getting past the failures' place."""
        if not (incident := self._suspect):
            return None
        passed = {trial.id: trial for trial in self._record.trials.values() if _got_past(trial, incident)}
        run: list[TrialRecord] = []
        earlier = 0
        for trial in self._started.values():
            if trial.id in passed:
                earlier, run = earlier + len(run), []
            elif trial.status == "failed" and trial.incidents[-1].signature == incident.signature:
                run.append(trial)
        error = incident.message + (f", at {incident.location}" if incident.location else "")
        if len(run) >= _SHORT_RUN and not passed:
            return Ending("aborted", "same_failure", f"{len(run)} trials failed alike and none succeeded: {error}")
        if len(run) >= _SHORT_RUN and has_work and not _share_an_unproven_value(run, list(passed.values())):
            is_sudden = not earlier and incident.is_from_the_environment
            if is_sudden or (len(run) >= _LONG_RUN and _is_no_chance(len(run), earlier, len(passed))):
                return Ending("aborted", "same_failure", f"the last {len(run)} trials failed alike: {error}")
        self._suspect = None
        return None


def _got_past(trial: TrialRecord, incident: Incident) -> bool:
    if trial.is_final:
        return trial.status != "failed"
    return trial.score is not None and trial.position > incident.position and incident.phase != "finishing"


def _share_an_unproven_value(failed: list[TrialRecord], passed: list[TrialRecord]) -> bool:
    """Then that value may be what is invalid, as in one row of a grid."""
    shared = set.intersection(*(set(trial.draws.items()) for trial in failed))
    return bool(shared.difference(*(trial.draws.items() for trial in passed)))


def _is_no_chance(run: int, failures: int, successes: int) -> bool:
    """By Laplace's rule of succession. The bound shrinks with the trial count, as a long search has many runs."""
    trials = failures + successes
    chance = math.prod((failures + 1 + index) / (trials + 2 + index) for index in range(run))
    return chance < _CHANCE_OF_A_FALSE_STOP / trials**2
