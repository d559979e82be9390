"""`scheduler: pbt`: members pause at each interval, and the worst give their places to changed forks of the best.

A selection is a pure function of the journal's record, and a resume can take up its events anywhere.
"""

import random
from collections.abc import Iterator, Sequence

from tunekit.basics.values import as_literal, derive_seed, plain
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.space.domains import Choice
from tunekit.experiment.space.quantiles import draw_at, quantile, random_draws
from tunekit.model.axis import ends_an_interval
from tunekit.model.events import Decided, Decision, Draws, Event, TrialCreated, TrialEnded
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord

_SHARE_REPLACED = 0.25
_CHANCE_OF_A_NEW_DRAW = 0.25
_STEP = 0.1
"""The deviation of a mutation, as a share of the range."""
_TRIES = 100


def is_due_to_pause(trial: TrialRecord, interval: int) -> bool:
    before, last = [0, 0, *(score.position for score in trial.scores[-2:])][-2:]
    is_new = max(trial.start, trial.decided_at) < last < trial.length
    return is_new and ends_an_interval(before, last, interval)


def select(experiment: Experiment, record: SearchRecord, paused: Sequence[TrialRecord]) -> Iterator[Event]:
    """Once all members are paused. The caller records each event before it takes the next."""
    interval, first = experiment.interval or 1, min(paused, key=lambda trial: trial.position)
    generation = int(first.position // interval)
    due = [each for each in paused if (each.position // interval, each.length) == (generation, first.length)]
    forks = (
        _replayed(experiment, first) if experiment.scheduler.replay else _mutated(experiment, record, generation, due)
    )
    for loser, parent, draws, config in forks:
        if all(fork.origin.replaces != loser.id for fork in record.forks):
            event = TrialCreated(record.next_trial, plain(config), draws, parent.seed, literal=as_literal(config))
            event.parent, event.start, event.length = parent.id, parent.restart_points[-1].position, parent.length
            event.replaces = loser.id
            yield event
        if not loser.is_final:
            yield TrialEnded(loser.id, "pruned")
    yield from (Decided(trial.id, trial.position, Decision.GO) for trial in due if not trial.is_final)


_Replacement = tuple[TrialRecord, TrialRecord, Draws, dict[str, object]]
"""The loser, and the fork's parent, draws and config."""


def _replayed(experiment: Experiment, trial: TrialRecord) -> Iterator[_Replacement]:
    changes = [each for each in experiment.scheduler.replay or [] if trial.start < each["position"] <= trial.position]
    return ((trial, trial, {}, change["config"]) for change in changes[-1:])


def _mutated(
    experiment: Experiment, record: SearchRecord, generation: int, due: list[TrialRecord]
) -> Iterator[_Replacement]:
    interval, waiting = experiment.interval or 1, {trial.id for trial in due}
    members = [trial for trial in record.own_trials if trial.length == due[0].length]
    losses = {
        trial.id: (trial.is_infeasible, trial.objective.loss(score.compared), trial.id)
        for trial in members
        for score in reversed(trial.scores)
        if score.position > trial.start and score.position // interval == generation
    }
    ranked = [record.trials[number] for *_, number in sorted(losses.values())]
    count = max(int(_SHARE_REPLACED * len(ranked)), 1)
    parents = [trial for trial in ranked[:-count] or ranked if trial.id in waiting][:count]
    ended = (trial for trial in members if trial.status == "failed" or trial.is_told_to_stop)
    lost = [trial for trial in ended if not trial.scores or trial.scores[-1].position // interval < generation]
    for loser in [*lost, *(trial for trial in ranked[1:][-count:] if trial.id in waiting)] if parents else ():
        generator = random.Random(derive_seed(experiment.seed, "mutation", loser.id))
        parent = generator.choice(parents)
        tries = (_mutation(experiment, parent.draws, generator) for _ in range(_TRIES))
        draws = next((each for each in tries if each != parent.draws and experiment.allows(each)), parent.draws)
        yield (
            loser,
            parent,
            draws,
            experiment.search_space.config(draws, parent.exact_config, record.config_seed(parent)),
        )


def _mutation(experiment: Experiment, draws: Draws, generator: random.Random) -> Draws:
    kept = dict(draws)
    for param in experiment.search_space.params:
        if param.name in kept and param.name in experiment.mutated:
            draw, domain = kept.pop(param.name), param.domain
            if generator.random() >= _CHANCE_OF_A_NEW_DRAW and domain.admits(draw):
                share = quantile(domain, draw) + generator.gauss(0, _STEP)
                kept[param.name] = draw if isinstance(domain, Choice) else draw_at(domain, share)
    return random_draws(experiment.search_space, kept, generator)
