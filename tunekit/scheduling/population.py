"""Under `scheduler: pbt`, members pause at each interval, and the worst give their places to changed forks of the best.

A *generation* is the number of whole intervals that a member has trained. A selection is a pure function of the
journal's record, so a resume in the middle of one yields just the events that are still missing.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tunekit.basics.values import as_literal, derive_seed, plain
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.space.domains import Choice, Domain, Draw
from tunekit.experiment.space.quantiles import draw_at, quantile, random_draws
from tunekit.model.axis import ends_an_interval
from tunekit.model.curve import Score
from tunekit.model.events import Decided, Decision, Draws, Event, TrialCreated, TrialEnded
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord

_SHARE_REPLACED = 0.25
_CHANCE_OF_A_NEW_DRAW = 0.25
_DEVIATION_OF_A_STEP = 0.1
"""How far a mutation usually moves a value, as a share of its range."""
_MUTATIONS_TRIED = 100


class _Replacement(NamedTuple):
    """The loser gives its place to a fork of the parent, which gets these draws and this config."""

    loser: TrialRecord
    parent: TrialRecord
    draws: Draws
    config: dict[str, Any]


def is_due_to_pause(trial: TrialRecord, interval: int) -> bool:
    """Tell whether a member's latest score is its first in a new interval, so that it must wait for a selection."""
    if not trial.scores:
        return False
    latest = trial.scores[-1].position
    is_inherited_or_decided = latest <= max(trial.start, trial.decided_at)
    if is_inherited_or_decided or latest >= trial.length:
        return False
    before = trial.scores[-2].position if len(trial.scores) > 1 else 0
    return ends_an_interval(before, latest, interval)


def select(experiment: Experiment, record: SearchRecord, paused: Sequence[TrialRecord]) -> Iterator[Event]:
    """Yield the events of one selection: each fork, the end of the loser that it replaces, and GO for the others.

    Call this once all members are paused, and record each event before taking the next. Only the members in the
    earliest generation take part, and any that are further on stay paused.
    """
    assert experiment.interval
    interval, hindmost = experiment.interval, min(paused, key=lambda trial: trial.position)
    generation = int(hindmost.position // interval)
    due = [trial for trial in paused if trial.position // interval == generation and trial.length == hindmost.length]
    replacements: Iterable[_Replacement]
    if experiment.scheduler.replay:
        replacements = _replacements_from_a_schedule(experiment.scheduler.replay, hindmost)
    else:
        replacements = _replacements_by_mutation(experiment, record, _Generation(generation, interval), due)
    for replacement in replacements:
        yield from _missing_events(replacement, record)
    yield from (Decided(trial.id, trial.position, Decision.GO) for trial in due if not trial.is_final)


def _missing_events(replacement: _Replacement, record: SearchRecord) -> Iterator[Event]:
    """Yield the fork's creation and the loser's end, unless the journal has them already, as it may after a kill."""
    loser, parent = replacement.loser, replacement.parent
    if not any(fork.origin.replaces == loser.id for fork in record.forks):
        yield TrialCreated(
            trial=record.next_trial,
            config=plain(replacement.config),
            draws=replacement.draws,
            seed=parent.seed,
            length=parent.length,
            parent=parent.id,
            start=parent.restart_points[-1].position,
            literal=as_literal(replacement.config),
            replaces=loser.id,
        )
    if not loser.is_final:
        yield TrialEnded(loser.id, "pruned")


def _replacements_from_a_schedule(schedule: list[dict[str, Any]], trial: TrialRecord) -> list[_Replacement]:
    """Replace the trial by a fork of itself if the schedule has had a new config since it began.

    That is how `tunekit retrain` follows a winner's schedule.
    """
    changes = [change for change in schedule if trial.start < change["position"] <= trial.position]
    if not changes:
        return []
    return [_Replacement(loser=trial, parent=trial, draws={}, config=changes[-1]["config"])]


class _Generation(NamedTuple):
    number: int
    interval: int

    def first_score_of(self, trial: TrialRecord) -> Score | None:
        """Return the score with which the trial entered this generation. One that it has inherited does not count."""
        own_scores = (score for score in trial.scores if score.position > trial.start)
        return next((score for score in own_scores if score.position // self.interval == self.number), None)

    def has_lost(self, trial: TrialRecord) -> bool:
        """Tell whether the trial has failed or been stopped before it had a score in this generation."""
        if trial.status != "failed" and not trial.is_told_to_stop:
            return False
        return not trial.scores or trial.scores[-1].position // self.interval < self.number


def _replacements_by_mutation(
    experiment: Experiment, record: SearchRecord, generation: _Generation, due: list[TrialRecord]
) -> Iterator[_Replacement]:
    """Replace the worst quarter, and the members that were lost, each by a mutated fork of one of the best quarter.

    All who have had a score in this generation are ranked, even if they have moved on or ended since. So the ranking is
    the same after a kill in mid-selection. But only those that are `due` can be parents, or lose for their rank.
    The defaults never lose for theirs, since the winner is to be compared with them.
    """
    members = [trial for trial in record.own_trials if trial.length == due[0].length]
    ranked, due_ids = _ranked(members, generation), {trial.id for trial in due}
    quarter = max(int(_SHARE_REPLACED * len(ranked)), 1)
    all_but_the_worst = ranked[:-quarter] or ranked  # A lone member can still be the parent for a lost one.
    parents = [trial for trial in all_but_the_worst if trial.id in due_ids][:quarter]
    if not parents:
        return
    worst = [trial for trial in ranked[1:][-quarter:] if trial.id in due_ids]
    losers = [*filter(generation.has_lost, members), *(trial for trial in worst if not trial.origin.is_defaults)]
    for loser in losers:
        generator = random.Random(derive_seed(experiment.seed, "mutation", loser.id))
        parent = generator.choice(parents)
        draws = _allowed_mutation(experiment, parent.draws, generator)
        config = experiment.search_space.config(draws, parent.exact_config, record.config_seed(parent))
        yield _Replacement(loser, parent, draws, config)


def _ranked(members: list[TrialRecord], generation: _Generation) -> list[TrialRecord]:
    """Return the members that have a score in this generation, best first. Those that break a constraint come last."""
    losses = {}
    for trial in members:
        if score := generation.first_score_of(trial):
            losses[trial.id] = trial.objective.loss(score.compared)
    scored = [trial for trial in members if trial.id in losses]
    return sorted(scored, key=lambda trial: (trial.is_infeasible, losses[trial.id], trial.id))


def _allowed_mutation(experiment: Experiment, draws: Draws, generator: random.Random) -> Draws:
    """Return a mutation that changes something and meets `require`, or the draws themselves if none is found."""
    for _ in range(_MUTATIONS_TRIED):
        mutation = _mutation(experiment, draws, generator)
        if mutation != draws and experiment.allows(mutation):
            return mutation
    return draws


def _mutation(experiment: Experiment, draws: Draws, generator: random.Random) -> Draws:
    """Return the draws with each value in `mutate` moved a little, or now and then drawn anew."""
    kept = dict(draws)
    for param in experiment.search_space.params:
        if param.name not in draws or param.name not in experiment.mutated:
            continue
        draw = draws[param.name]
        if generator.random() < _CHANCE_OF_A_NEW_DRAW or not param.domain.admits(draw):
            del kept[param.name]  # `random_draws` fills the gap.
        else:
            kept[param.name] = _moved_a_little(param.domain, draw, generator)
    return random_draws(experiment.search_space, kept, generator)


def _moved_a_little(domain: Domain, draw: Draw, generator: random.Random) -> Draw:
    """Return a draw that is a small random step away. A choice has no neighbours, so it stays as it is."""
    step = generator.gauss(0, _DEVIATION_OF_A_STEP)
    if isinstance(domain, Choice):
        return draw
    return draw_at(domain, quantile(domain, draw) + step)
