"""These policies train a config again: for longer, to its end after all, or on fresh seeds.

Each is a pure function of the journal's record, so a resume at any moment asks for the forks that are still missing.
"""

from itertools import product
from typing import NamedTuple

from tunekit.basics.values import derive_seed
from tunekit.experiment.experiment import Experiment
from tunekit.model.confirmation import Confirmation
from tunekit.model.curve import Score
from tunekit.model.events import ConfirmationStarted, Position, TrialCreated
from tunekit.model.origin import Kind
from tunekit.model.search_record import SearchRecord
from tunekit.model.spending import comes_on_top
from tunekit.model.trial_record import TrialRecord

_LEADERS_WITHOUT_CHECKPOINTS = 3


class Fork(NamedTuple):
    """This is a trial that is planned from another, and not yet created."""

    parent: TrialRecord
    kind: Kind = Kind.CONTINUATION
    seed: int | None = None
    """The seed of a repeat or a confirmation. A continuation keeps its parent's."""
    repeat: int = 0

    def cost(self, record: SearchRecord) -> float:
        """Return the full trainings that the budget must have for this fork.

        A longer training and a seed of the defaults need none, as the user has asked for them.
        """
        event, first = self.creation(record), record.trials[self.parent.lineage]
        if comes_on_top(self.kind, event.length, first) or first is record.defaults:
            return 0.0
        return 1 - event.start / event.length

    def creation(self, record: SearchRecord) -> TrialCreated:
        """Return the event that creates the trial, with its parent's config.

        It trains from scratch unless it can go on.
        """
        parent = self.parent
        event = TrialCreated(
            trial=record.next_trial,
            config=parent.config,
            draws=parent.draws,
            seed=parent.seed if self.seed is None else self.seed,
            proposal=parent.proposal,
            length=record.axis.end,
            parent=parent.id,
            literal=parent.literal,
            fixed=parent.fixed,
            repeat=self.repeat,
        )
        if self.kind is Kind.REPEAT:
            event.confirms = parent.id
            event.is_raced = True
            event.length = parent.length  # Its score is averaged with its parent's, so it trains just as long.
        elif self.kind is Kind.CONFIRMATION:
            event.confirms = parent.id
        elif _can_go_on_from(parent, record):
            event.start = parent.position
        return event


def _can_go_on_from(parent: TrialRecord, record: SearchRecord) -> bool:
    """Tell whether going on from the parent's last checkpoint is the same as training to the end from the start."""
    is_saved = any(saved.position == parent.position for saved in parent.restart_points)
    fits_the_length = parent.length == record.axis.end or parent.depends_on_length is False
    has_run_only_this_code = set(parent.attempt_log.code.values()) == {record.code}
    return is_saved and fits_the_length and has_run_only_this_code


def _forks_at_full_length(trial: TrialRecord, record: SearchRecord) -> list[TrialRecord]:
    """Return the forks that train this trial's config on its own seed, to the search's present end."""
    relatives = (fork for fork in record.forks if fork.lineage == trial.lineage and not fork.is_repeat)
    return [fork for fork in relatives if fork.length == record.axis.end]


# Training the leaders for longer


def longer_trainings(experiment: Experiment, record: SearchRecord) -> list[Fork]:
    """Plan a fork for each of the best shorter trials, after the user has raised `epochs` or `steps`.

    This waits until all trials from before the raise have ended, since only then are the best known.
    """
    earlier = [trial for trial in record.own_trials if trial.id < record.first_at_length]
    if any(map(_is_still_to_end, earlier)):
        return []
    standing = record.standing
    shorter = [trial for trial in standing.eligible if trial.status == "completed" and trial.length < record.axis.end]
    leaders = standing.leaders(_leaders_to_train_longer(experiment, record, earlier), among=shorter)
    defaults = record.ranked_defaults
    if defaults and defaults in shorter and defaults.lineage not in _lineages(leaders):
        leaders.append(defaults)  # The winner is compared with them at the same length.
    parents = [_longest_of_its_config(leader, shorter) for leader in leaders]
    return [Fork(parent) for parent in parents if _needs_a_longer_training(parent, record)]


def _lineages(trials: list[TrialRecord]) -> set[int]:
    return {trial.lineage for trial in trials}


def _is_still_to_end(trial: TrialRecord) -> bool:
    """Tell whether the trial is worth waiting for. One that `require` now forbids will never run again."""
    return not trial.is_final and not trial.is_forbidden


def _leaders_to_train_longer(experiment: Experiment, record: SearchRecord, earlier: list[TrialRecord]) -> int:
    """Return how many leaders get a fork: as many as keep a checkpoint, less the earlier trials that are this long."""
    wanted = _LEADERS_WITHOUT_CHECKPOINTS
    if experiment.checkpoints:
        wanted = max(experiment.checkpoints.keep, 1)
    long_enough = sum(trial.length == record.axis.end for trial in earlier)
    return max(wanted - long_enough, 0)


def _longest_of_its_config(trial: TrialRecord, trials: list[TrialRecord]) -> TrialRecord:
    """Return the longest of the trials with this one's config. An earlier raise may have forked it before."""
    return max((other for other in trials if other.lineage == trial.lineage), key=lambda other: other.length)


def _needs_a_longer_training(parent: TrialRecord, record: SearchRecord) -> bool:
    """Tell whether the config has no fork of the full length yet, or only ones that got nowhere under other code.

    That happens when the code had a length of its own, and has been edited since.
    """
    for fork in _forks_at_full_length(parent, record):
        came_no_further = fork.status == "completed" and fork.position <= parent.position
        got_nowhere = fork.status == "failed" or came_no_further
        if not got_nowhere or fork.attempt_log.last_code == record.code:
            return False
    return True


# Training a pruned trial to its end after all


def wrongly_pruned(record: SearchRecord) -> list[Fork]:
    """Plan a fork of the best trial that was pruned only behind trials which have since failed, or cannot win."""
    eligible = record.standing.eligible
    eligible_ids = {trial.id for trial in eligible}
    disqualified = [trial for trial in record.own_trials if trial.scores and trial.id not in eligible_ids]
    if not disqualified or record.has_a_population:
        return []
    completed = [trial for trial in eligible if trial.status == "completed"]
    for trial in eligible:
        if _was_wrongly_pruned(trial, completed, disqualified, record):
            return [Fork(trial)]
    return []


def _was_wrongly_pruned(
    trial: TrialRecord, completed: list[TrialRecord], disqualified: list[TrialRecord], record: SearchRecord
) -> bool:
    """Tell whether a disqualified trial may have got this one pruned, and no completed one was clearly ahead."""
    position = trial.pruned_at
    if trial.status != "pruned" or not position or trial.is_told_to_stop:
        return False
    if any(all(_lead_over(trial, other, position)) for other in _having_reached(position, completed)):
        return False  # It would have been pruned anyway.
    if _forks_at_full_length(trial, record):
        return False  # It has been made up for already.
    culprits = _having_reached(position, disqualified)
    if trial is record.standing.winner:
        return bool(culprits)  # A pruned trial only wins if those that it was behind have dropped out.
    return any(any(_lead_over(trial, other, position)) for other in culprits)


def _having_reached(position: Position, trials: list[TrialRecord]) -> list[TrialRecord]:
    return [trial for trial in trials if trial.position >= position]


class _Lead(NamedTuple):
    """Schedulers differ in what they compare, so a trial can be ahead of another in two ways."""

    by_score_so_far: bool
    by_latest_value: bool


def _lead_over(trial: TrialRecord, other: TrialRecord, position: Position) -> _Lead:
    """Return in which ways the other was at least as good as the trial at this position. Having no score is worst."""
    own, others = _latest_score(trial, position), _latest_score(other, position)
    if own is None:
        return _Lead(True, True)
    if others is None:
        return _Lead(False, False)
    loss = trial.objective.loss
    return _Lead(loss(others.so_far) <= loss(own.so_far), loss(others.compared) <= loss(own.compared))


def _latest_score(trial: TrialRecord, position: Position) -> Score | None:
    """Return the trial's last score at or before the position, if it had one."""
    return next((score for score in reversed(trial.scores) if score.position <= position), None)


def best_unfinished(record: SearchRecord) -> list[Fork]:
    """Plan a fork of the pruned trial with the best score, on which the end of a budget can be spent."""
    if record.has_a_population or record.objective.repeats > 1:
        return []  # There a trial that is trained on would still lack its selections, or its seeds.
    for trial in record.standing.eligible:
        was_pruned_by_the_scheduler = trial.status == "pruned" and trial.pruned_at and not trial.is_told_to_stop
        if was_pruned_by_the_scheduler and not _forks_at_full_length(trial, record):
            return [Fork(trial)]
    return []


# Confirming the finalists on fresh seeds


def confirmation_due(experiment: Experiment, record: SearchRecord) -> ConfirmationStarted | None:
    """Return the event that starts a confirmation, or `None` if none is wanted or the latest is the one that is wanted.

    Without `confirm` in the experiment, only an unfinished confirmation is kept up, on its own terms.
    """
    latest = next(reversed(record.confirmations), None)
    if experiment.confirm:
        top = experiment.confirm.top
        seeds = [derive_seed(experiment.seed, "confirm", index) for index in range(experiment.confirm.seeds)]
    elif latest and latest.ended < latest.size:
        top, seeds = len(_without_the_defaults(latest.finalists, record)), latest.seeds
    else:
        return None
    finalists = _finalists(record, top)
    if not finalists or (latest and _is_the_same_confirmation(latest, finalists, seeds, record)):
        return None
    return ConfirmationStarted([finalist.id for finalist in finalists], seeds)


def _finalists(record: SearchRecord, top: int) -> list[TrialRecord]:
    """Return the defaults, which join every confirmation, and the best `top` other configs."""
    standing = record.standing
    # The winner comes first. Then come the newer trials that might beat it, which earlier finalists would crowd out.
    candidates = [*standing.eligible[:1], *standing.challengers, *standing.eligible]
    finalists = standing.leaders(top, among=_without_the_defaults(candidates, record))
    if defaults := record.ranked_defaults:
        finalists.insert(0, defaults)  # In a tie the first wins, and then there is no reason to leave the defaults.
    return finalists


def _without_the_defaults(trials: list[TrialRecord], record: SearchRecord) -> list[TrialRecord]:
    return [trial for trial in trials if not record.defaults or trial.lineage != record.defaults.id]


def _is_the_same_confirmation(
    confirmation: Confirmation, finalists: list[TrialRecord], seeds: list[int], record: SearchRecord
) -> bool:
    """Tell whether a confirmation has these configs and seeds, under the search's present length and code."""
    is_current = confirmation.length == record.axis.end and confirmation.code == record.code
    has_these_configs = _lineages(confirmation.finalists) == _lineages(finalists)
    return is_current and has_these_configs and confirmation.seeds == seeds


def missing_confirmations(record: SearchRecord) -> list[Fork | TrialRecord]:
    """Return what the latest confirmation still has to run, seed by seed: unfinished trials, and forks to create.

    A confirmation under other code than the present is given up.
    """
    if not record.confirmations or record.confirmations[-1].code != record.code:
        return []
    confirmation = record.confirmations[-1]
    finalists = [finalist for finalist in confirmation.finalists if not finalist.is_forbidden]
    missing: list[Fork | TrialRecord] = []
    for (index, seed), finalist in product(enumerate(confirmation.seeds), finalists):
        started = confirmation.repeats.get((finalist.lineage, seed))
        if started is None:
            # The code may choose a fold by its repeat's number, so the seeds take those numbers in turn.
            missing.append(Fork(finalist, Kind.CONFIRMATION, seed, repeat=index % record.objective.repeats))
        elif not started.is_final:
            missing.append(started)
    return missing
