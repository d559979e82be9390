"""Turn the sampler's proposals and the user's requests into new trials, and tell the sampler how they did."""

import random
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tunekit.basics.secrets import from_the_environment
from tunekit.basics.values import as_literal, config_seed
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.space.quantiles import random_draws
from tunekit.experiment.space.search_space import Space
from tunekit.model.events import Draws, Queued, TrialCreated, Warned
from tunekit.model.origin import Kind
from tunekit.model.search_record import Journal
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.growing import GrowingSampler
from tunekit.sampling.sampler import Sampler
from tunekit.scheduling import steering


class NewConfigs:
    def __init__(self, experiment: Experiment, journal: Journal) -> None:
        self.are_used_up = False
        """Whether the sampler has proposed every config of a finite space."""
        self._experiment, self._journal, self._record = experiment, journal, journal.record
        self._sampler: Sampler | GrowingSampler
        if experiment.space:
            self._sampler = Sampler(experiment, True, self._record.experiment.get("warm_start_configs", []))
        else:
            self._sampler = GrowingSampler(experiment, self._record)

    def remember(self, trial: TrialRecord) -> None:
        """Tell the sampler of a config that it had proposed before this start."""
        if trial.parent is None:
            self._sampler.add(trial.id, trial.draws)

    def learn_from(self, trial: TrialRecord) -> None:
        """Tell the sampler of an ended trial. It knows no fork, but a repeat revises the score of its parent."""
        if trial.parent is None:
            self._sampler.tell(trial)
        elif trial.origin.kind is Kind.REPEAT and (repeated := self._record.trials[trial.parent]).parent is None:
            self._sampler.revise(repeated, trial.origin.repeat + 1)

    def withdraw_forbidden_requests(self) -> None:
        """`require` may have been edited since a config was queued."""
        for wanted in list(self._record.queue):
            if steering.can_be_allowed(self._experiment, wanted):
                return
            self._journal.append(Queued(wanted, is_withdrawn=True))
            self._journal.append(Warned(None, "withdrawn", "a queued config is not run, as `require` now forbids it"))

    @property
    def are_the_defaults_due(self) -> bool:
        return self._experiment.defaults is not None and self._record.defaults is None

    def propose(self, running: Collection[TrialRecord]) -> TrialCreated | None:
        """Return the next trial: the defaults, a queued config, or the sampler's. `None` means that none is left."""
        if self.are_the_defaults_due:
            return self._creation_of_the_defaults()
        number, wanted = self._record.next_trial, next(iter(self._record.queue), None)
        draws = self._sampler.ask(number, running, wanted)
        if draws is None and wanted is None:
            self.are_used_up = True
            return None
        # A queued config runs even if the sampler has nothing left with which to complete it.
        draws = draws or random_draws(self._experiment.search_space, wanted or {}, random.Random(number))
        return self._creation(number, self._experiment.search_space, draws, wanted)

    def config_of(self, trial: TrialRecord) -> dict[str, Any]:
        """Return the config as the training code gets it, with the objects that the journal cannot hold."""
        if self._experiment.space and not self._experiment.scheduler.replay:
            return self._experiment.search_space.config(
                trial.draws, trial.exact_config, self._record.config_seed(trial)
            )
        if self._record.suggested:
            return {}  # An Optuna objective asks for its values one by one.
        return dict(from_the_environment(trial.exact_config))

    def _creation_of_the_defaults(self) -> TrialCreated:
        assert self._experiment.parsed_defaults
        number, (draws, space) = self._record.next_trial, self._experiment.parsed_defaults
        self._sampler.add(number, draws)
        return replace(self._creation(number, space, draws, wanted=draws), is_added=False, is_defaults=True)

    def _creation(self, number: int, space: Space, draws: Draws, wanted: Draws | None) -> TrialCreated:
        """Return the event for a trial with these draws. `wanted` has those of them that the user has given."""
        experiment = self._experiment
        config, seed = experiment.config_and_seed(number, draws, space)
        exact = space.config(draws, config, config_seed(seed, number, experiment.repeats))
        event = TrialCreated(number, config, draws, seed, is_added=wanted is not None, length=experiment.axis.end)
        event.literal = as_literal(exact)
        if not experiment.space:
            # An Optuna objective defines its space as it runs, so the draws are only on offer.
            given_by_hand = [wanted or {}, *experiment.starts]
            event.draws, event.proposal = {}, draws
            event.fixed = [name for name in draws if any(each.get(name) == draws[name] for each in given_by_hand)]
        return event
