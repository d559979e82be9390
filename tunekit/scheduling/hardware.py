"""Tell a fault of the hardware from a fault of a trial, and set aside the places at which every trial fails.

A *strike* is a fault that a place is blamed for. An error that names the hardware is one at once. Any other failure
becomes one only when its trial then ends well elsewhere. A trial that ends well clears the strikes of its place.

Nothing here outlasts a start or a resume, as the hardware may have been repaired since.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from tunekit.model.events import Warned
from tunekit.model.place import Place
from tunekit.model.search_record import Journal
from tunekit.model.trial_record import TrialRecord

_STRIKES_BY_SEVERAL_TRIALS, _STRIKES_BY_ONE_TRIAL = 3, 5
_FAULTS_AT_ONE_POSITION = 3
_MOST_FAULTS_OF_A_TRIAL = 12
_MOST_PLACES_TRIED = 3


@dataclass
class _Health:
    """What has happened at a place since a trial last ended well there."""

    has_worked: bool = False
    failed_trials: set[int] = field(default_factory=set)
    strikes: list[int] = field(default_factory=list)
    """The trial of each strike."""
    last_fault: float = 0.0
    """When the attempt ended whose error was the latest strike."""

    @property
    def is_bad(self) -> bool:
        """A single trial takes more strikes to prove that, as its own code may be what upsets the GPU."""
        needed = _STRIKES_BY_SEVERAL_TRIALS if len(set(self.strikes)) > 1 else _STRIKES_BY_ONE_TRIAL
        return len(self.strikes) >= needed


class Hardware:
    def __init__(self, journal: Journal, has_another_place: Callable[[Collection[Place]], bool]) -> None:
        """`has_another_place` tells whether the nodes have a place for a trial besides the given ones."""
        self.set_aside: list[Place] = []
        self._journal, self._has_another_place = journal, has_another_place
        self._health: defaultdict[Place, _Health] = defaultdict(_Health)
        self._faulted_at: defaultdict[int, set[Place]] = defaultdict(set)
        """The places at which each trial has had an error that names the hardware."""
        self._failed_at: defaultdict[int, set[Place]] = defaultdict(set)
        """The places at which each trial has failed in another way, and from which it was moved."""
        self._avoided: dict[int, set[Place]] = {}
        """The places that each trial's next attempt is kept from."""
        self._bugs: set[str] = set()
        """The signatures of the failures that have followed a trial, to or from a place where others had ended well."""

    @property
    def is_all_set_aside(self) -> bool:
        return bool(self.set_aside) and not self._has_another_place(self.set_aside)

    def usable(self, trial: int, places: Sequence[Place]) -> list[Place]:
        """Return those of the places at which the trial's next attempt may run."""
        avoided = self._avoided.get(trial, ())
        return [place for place in places if place not in self.set_aside and place not in avoided]

    def stop_avoiding(self, trial: int) -> None:
        """Let the trial run at any place that is not set aside."""
        self._avoided.pop(trial, None)

    def restarts_after_a_fault(self, trial: TrialRecord, place: Place) -> bool:
        """Note an error that names the hardware, and tell whether the trial goes on.

        It does, unless it keeps having this error at one position, at a place where others have ended well meanwhile.
        """
        health = self._health[place]
        earlier = [incident for incident in trial.incidents if incident.cause == "hardware"]
        at_this_position = 1 + sum(incident.position >= trial.position for incident in earlier)
        has_worked_for_others = place in self._faulted_at[trial.id] and trial.id not in health.failed_trials
        if has_worked_for_others and at_this_position >= _FAULTS_AT_ONE_POSITION:
            return False
        if len(earlier) + 1 >= _MOST_FAULTS_OF_A_TRIAL:
            return False
        self._faulted_at[trial.id].add(place)
        health.failed_trials.add(trial.id)
        began, ended = trial.attempt_log.spans[trial.attempts]
        if began >= health.last_fault:  # One fault can end all the attempts that share a GPU, and counts once.
            health.last_fault = ended or began
            self._strike(place, trial.id)
        if not self._send_away(trial.id, {place}):
            self.stop_avoiding(trial.id)
        return True

    def moves_after_a_failure(
        self, trial: TrialRecord, place: Place, may_be_the_machines: bool, signature: str
    ) -> bool:
        """Note a failure that would end the trial, and tell whether it is tried elsewhere first.

        That happens if the place is in doubt: the trial before has failed there too, or none has ended well there yet
        and the error is of a kind that a machine can cause. A known bug of the code casts no doubt, as a move can keep
        the place idle until another is free.
        """
        health, tried = self._health[place], self._failed_at[trial.id]
        if signature in self._bugs and not tried:
            return False
        is_in_doubt = bool(health.failed_trials - {trial.id}) or (may_be_the_machines and not health.has_worked)
        health.failed_trials.add(trial.id)
        # Until some place has worked, a second failure is most likely a bug that every place would show.
        has_any_worked = any(each.has_worked for each in self._health.values())
        may_try_another = not tried or (has_any_worked and len(tried) + 1 < _MOST_PLACES_TRIED)
        if is_in_doubt and may_try_another and place not in tried and self._send_away(trial.id, tried | {place}):
            tried.add(place)
            return True
        if tried:
            self._blame_the_trial(trial, tried | {place}, signature)
        return False

    def _blame_the_trial(self, trial: TrialRecord, places: set[Place], signature: str) -> None:
        """Clear the places of a trial that has failed at all of them. If one of them works, its error is a bug."""
        for each in places:
            self._health[each].failed_trials.discard(trial.id)
        has_failed_alike = any(incident.signature == signature for incident in trial.incidents)
        if has_failed_alike and any(self._health[each].has_worked for each in places):
            self._bugs.add(signature)

    def ended_well(self, trial: int, place: Place) -> None:
        """Clear this place, and blame those at which the same trial had failed."""
        self._health[place] = _Health(has_worked=True)
        for other in self._failed_at.pop(trial, ()):
            if trial in self._health[other].failed_trials:
                self._strike(other, trial)

    def _send_away(self, trial: int, places: set[Place]) -> bool:
        """Keep the trial's next attempt from these places, and return true, if there is another."""
        if not self._has_another_place({*places, *self.set_aside}):
            return False
        self._avoided[trial] = places
        return True

    def _strike(self, place: Place, trial: int) -> None:
        health = self._health[place]
        health.strikes.append(trial)
        if not health.is_bad or place in self.set_aside:
            return
        self.set_aside.append(place)
        message = (
            f"{place} is set aside, as {len(health.strikes)} attempts in a row have failed because of it; "
            "it gets no more trials until the search is resumed"
        )
        self._journal.append(Warned(None, "set_aside", message))
