"""The policies that train a config again: for longer, to its end after all, or on fresh seeds.

Each is a pure function of the journal's record, so a resume at any moment asks for the forks that are still missing.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from tunekit.basics.values import derive_seed
from tunekit.experiment.experiment import Experiment
from tunekit.model.events import ConfirmationStarted, Position, TrialCreated
from tunekit.model.origin import Kind
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord

_LEADERS_WITHOUT_CHECKPOINTS = 3


class Fork(NamedTuple):
    """A trial that is planned from another, and not yet created."""

    parent: TrialRecord
    kind: Kind = Kind.CONTINUATION
    seed: int | None = None
    """A repeat or a confirmation has a seed of its own."""
    repeat: int = 0

    def creation(self, record: SearchRecord) -> TrialCreated:
        parent = self.parent
        event = TrialCreated(
            trial=record.next_trial,
            config=parent.config,
            draws=parent.draws,
            seed=parent.seed if self.seed is None else self.seed,
            proposal=parent.proposal,
            length=parent.length if self.kind is Kind.REPEAT else record.axis.end,
            parent=parent.id,
            literal=parent.literal,
            fixed=parent.fixed,
            repeat=self.repeat,
        )
        if self.kind is not Kind.CONTINUATION:
            event.confirms, event.is_raced = parent.id, self.kind is Kind.REPEAT
        elif _can_go_on_from(parent, record):
            event.start = parent.position
        return event


def _can_go_on_from(parent: TrialRecord, record: SearchRecord) -> bool:
    """Only where that is the same as having trained so long from the start."""
    is_saved = any(saved.position == parent.position for saved in parent.restart_points)
    fits_the_length = parent.length == record.axis.end or parent.depends_on_length is False
    return is_saved and fits_the_length and set(parent.attempt_log.code.values()) == {record.code}


def longer_trainings(experiment: Experiment, record: SearchRecord) -> list[Fork]:
    """After the length was raised: the leaders among the trials that completed a shorter one."""
    earlier, end = [trial for trial in record.own_trials if trial.id < record.first_at_length], record.axis.end
    if not all(trial.is_final or trial.is_forbidden for trial in earlier):
        return []
    most = max(experiment.checkpoints.keep, 1) if experiment.checkpoints else _LEADERS_WITHOUT_CHECKPOINTS
    most = max(most - sum(trial.length == end for trial in earlier), 0)
    completed = [trial for trial in record.standing.eligible if trial.status == "completed" and trial.length < end]
    forks = []
    for leader in record.standing.leaders(most, among=completed):
        parent = max((trial for trial in completed if trial.lineage == leader.lineage), key=lambda each: each.length)
        if all(_deserves_the_new_code(fork, parent, record) for fork in _forks_of(leader, record)):
            forks.append(Fork(parent))
    return forks


def _forks_of(trial: TrialRecord, record: SearchRecord) -> Iterator[TrialRecord]:
    """Those that train its config at the present length."""
    for fork in record.forks:
        if fork.lineage == trial.lineage and fork.length == record.axis.end and not fork.is_repeat:
            yield fork


def _deserves_the_new_code(fork: TrialRecord, parent: TrialRecord, record: SearchRecord) -> bool:
    """As when the code had a length of its own, and has been edited since."""
    gained_nothing = fork.status == "failed" or (fork.status == "completed" and fork.position <= parent.position)
    return gained_nothing and fork.attempt_log.last_code != record.code


def wrongly_pruned(record: SearchRecord) -> list[Fork]:
    """The best trial that was pruned only behind trials which have since failed, or cannot win."""
    standing = record.standing
    eligible = {trial.id for trial in standing.eligible}
    lost = [trial for trial in record.own_trials if trial.scores and trial.id not in eligible]
    completed = [trial for trial in standing.eligible if trial.status == "completed"]
    for trial in standing.eligible if lost and not record.has_a_population else []:
        if trial.status != "pruned" or not (at := trial.pruned_at) or trial.is_told_to_stop:
            continue
        rivals = [other for other in completed if other.position >= at]  # A shorter one has no score there.
        if any(all(_was_ahead(other, trial, at)) for other in rivals) or any(_forks_of(trial, record)):
            continue
        reached = [other for other in lost if other.position >= at]
        if any(trial is standing.winner or any(_was_ahead(other, trial, at)) for other in reached):
            return [Fork(trial)]
    return []


def _was_ahead(other: TrialRecord, trial: TrialRecord, position: Position) -> list[bool]:
    """By its score so far, and by its value there, as schedulers differ in which they compare."""
    own, others = ([score for score in each.scores if score.position <= position] for each in (trial, other))
    if not (own and others):
        return [not own]
    loss = trial.objective.loss
    return [loss(others[-1].so_far) <= loss(own[-1].so_far), loss(others[-1].compared) <= loss(own[-1].compared)]


def confirmation_due(experiment: Experiment, record: SearchRecord) -> ConfirmationStarted | None:
    """`None` if the latest confirmation is the one that is wanted."""
    standing, latest = record.standing, next(reversed(record.confirmations), None)
    is_current = latest and (latest.length, latest.code) == (record.axis.end, record.code)
    if experiment.confirm:
        top, count = experiment.confirm.top, experiment.confirm.seeds
        seeds = [derive_seed(experiment.seed, "confirm", index) for index in range(count)]
    elif latest and latest.ended < latest.size:
        top, seeds = len(latest.finalists), latest.seeds
    else:
        return None
    finalists = standing.leaders(top, among=[*standing.eligible[:1], *standing.challengers, *standing.eligible])
    lineages = {finalist.lineage for finalist in finalists}
    is_the_same = latest and is_current and (lineages, seeds) == ({f.lineage for f in latest.finalists}, latest.seeds)
    return None if is_the_same or not finalists else ConfirmationStarted([each.id for each in finalists], seeds)


def missing_confirmations(record: SearchRecord) -> list[Fork | TrialRecord]:
    """What the latest confirmation still has to run."""
    return [
        repeat or Fork(finalist, Kind.CONFIRMATION, seed, index % record.objective.repeats)
        for confirmation in record.confirmations[-1:]
        if confirmation.code == record.code
        for (index, seed), finalist in product(enumerate(confirmation.seeds), confirmation.finalists)
        if not ((repeat := confirmation.repeats.get((finalist.lineage, seed))) and repeat.is_final)
        if not finalist.is_forbidden
    ]
