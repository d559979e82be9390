"""Run an Optuna objective. Its `trial` is Optuna's own class, with tunekit behind it in place of a study.

The sampler proposes the known hyperparameters before the trial starts. `suggest_*` gives the proposal if that fits the
range that is asked for, and otherwise a random value that is the same in every attempt of the trial.
"""

import math
import pickle
import random
from collections.abc import Callable
from datetime import datetime
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.study import StudyDirection

from tunekit.basics.errors import TunekitError
from tunekit.basics.secrets import by_reference
from tunekit.basics.values import as_literal, becomes_text, derive_seed, label, plain
from tunekit.experiment.space.domains import Choice, Range
from tunekit.experiment.space.quantiles import draw_at
from tunekit.model.events import Suggested, UserAttrSet
from tunekit.protocol.attempt import AskToProceed, Explanation, Job, LeftLoop, Report, Summary
from tunekit.store.folder import pickle_file
from tunekit.system import pickling
from tunekit.system.files import replace_file
from tunekit.training.loops.reporter import callers_line
from tunekit.training.session import Session
from tunekit.watchdog.diagnoses import Diagnosis

_NOT_A_NUMBER = Diagnosis("Return a number, which may be infinite, or raise optuna.TrialPruned.", cause="diverged")


def run(objective: Callable[[Any], Any], config: dict[str, Any], session: Session) -> None:
    """Call the objective, and report what it returns as the score. It asks for its values, so `config` is unused."""
    try:
        returned = objective(_OptunaTrial(session))
    except optuna.TrialPruned:
        session.link.tell(LeftLoop(is_pruned=True))
        return
    result = {str(session.job.metric): _as_score(returned)}
    session.reporter.send(Report(result, source=callers_line(), is_returned=True, is_optunas=True))


def _as_score(returned: Any) -> float:
    """Return the objective's result as a float. Fail unless it is one number, or a list of one, that is not NaN."""
    if isinstance(returned, list | tuple) and len(returned) == 1:
        [returned] = returned
    if not hasattr(returned, "__float__"):
        fix = "return one number, and give other values to trial.set_user_attr"
        raise TunekitError(f"the objective returned {returned!r:.80}, which is not supported; {fix}")
    if math.isnan(returned):
        raise Explanation(_NOT_A_NUMBER).on(TunekitError(f"the objective returned {returned}"))
    return float(returned)


def _unsupported(name: str) -> NoReturn:
    """Fail for a part of Optuna's API that would need a real study, and say what works instead."""
    supported = "suggest_*, report, should_prune, set_user_attr, user_attrs, params, distributions and number"
    raise TunekitError(f"Optuna's `{name}` is not supported, as tunekit runs no study; a trial has {supported}")


class _StudyStandIn:
    """This is `trial.study`. It has only as much of a study as Optuna's integration callbacks look at."""

    _storage = None
    study_name = "tunekit"

    def __init__(self, mode: str) -> None:
        self.direction = StudyDirection.MINIMIZE if mode == "min" else StudyDirection.MAXIMIZE
        self.directions = [self.direction]

    def __getattr__(self, name: str) -> Any:
        """Refuse the rest of a study's API. A private name gets the usual `AttributeError`, so that `hasattr` works."""
        if name.startswith("_"):
            return object.__getattribute__(self, name)
        _unsupported(f"study.{name}")


class _OptunaTrial(optuna.Trial):
    """Every `suggest_*` of Optuna's checks its arguments, and then calls `_suggest`."""

    def __init__(self, session: Session) -> None:
        """Set the attributes that Optuna's class expects. Its own `__init__` is skipped, as that needs a storage."""
        self.study = _StudyStandIn(session.job.mode)  # type: ignore[assignment]
        self._trial_id = session.job.trial
        self._session, self._job = session, session.job
        self._began = datetime.now()
        self._values: dict[str, Any] = {}
        self._distributions: dict[str, BaseDistribution] = {}
        self._attributes: dict[str, Any] = {}
        self._last_step = -1
        # Optuna's integrations leave notes to themselves in the storage. Those are dropped.
        self.storage = SimpleNamespace(set_trial_system_attr=lambda *note: None)  # type: ignore[assignment]

    number = property(lambda self: self._trial_id)
    params = property(lambda self: dict(self._values))
    distributions = property(lambda self: dict(self._distributions))
    user_attrs = property(lambda self: dict(self._attributes))
    datetime_start = property(lambda self: self._began)
    constraints = property(lambda self: _unsupported("constraints"))
    relative_params = property(lambda self: _unsupported("relative_params"))

    def __deepcopy__(self, memo: object) -> "_OptunaTrial":
        """Stay the same object. Libraries copy their callbacks, which hold the trial, and must still reach it."""
        return self

    def report(self, value: float, step: int) -> None:
        """Report an intermediate value, for pruning. One that is not finite is left out.

        As in Optuna, a step that comes again, as in a later fold, keeps its first value.
        """
        is_new = step > self._last_step
        self._last_step = max(step, self._last_step)
        metrics = {str(self._job.metric): float(value), self._job.axis.unit: int(step)}
        if not (is_new and math.isfinite(value)):
            metrics = {}
        self._session.reporter.send(Report(metrics, source=callers_line(), is_optunas=True))
        # This lets an interrupt stop the trial. An objective is pruned only when it asks, by `should_prune`.
        self._session.reporter.ask(AskToProceed(in_loop=False, can_be_pruned=False))

    def should_prune(self) -> bool:
        """Ask the supervisor whether the scheduler has pruned this trial. The objective then raises `TrialPruned`."""
        return self._session.reporter.ask(AskToProceed(in_loop=False)).is_pruned

    def set_user_attr(self, key: str, value: Any) -> None:
        """Record the value in the journal. A number also becomes a summary metric, unless it would be the score."""
        self._attributes[key] = value
        recorded = plain(value)
        self._pickle_if_needed(f"attr.{key}", value)
        self._session.link.tell(UserAttrSet(self._trial_id, str(key), recorded))
        if type(recorded) in (int, float) and key != self._job.metric:
            self._session.link.tell(Summary({str(key): recorded}))

    def set_constraint(self, key: str, value: float) -> None:
        _unsupported("set_constraint")

    def _suggest(self, name: str, distribution: BaseDistribution) -> Any:
        """Return the trial's value of this hyperparameter. It is chosen and recorded when it is first asked for."""
        if name in self._values:
            return self._values[name]
        domain = _domain(name, distribution)
        draw, value = _choose(name, domain, self._job)
        self._values[name] = value
        self._distributions[name] = distribution
        # The journal refers to a secret by its name, and never holds it.
        form, shown = by_reference(domain.describe(), name), by_reference(value, name)
        self._pickle_if_needed(f"config.{name}", value, is_recorded_exactly=as_literal(value) is not None)
        self._session.link.tell(Suggested(self._trial_id, name, form, draw, plain(shown), as_literal(shown) or ""))
        return value

    def _check_distribution(self, name: str, distribution: BaseDistribution) -> None:
        """Do nothing, in place of Optuna's check against its storage. A name that comes again gives its first value."""

    def _pickle_if_needed(self, name: str, value: Any, is_recorded_exactly: bool = False) -> None:
        """Pickle a value that the journal can hold only as text, so that the process that searches gets the object."""
        file = pickle_file(self._session.dir, name)
        file.unlink(missing_ok=True)  # It would be an earlier value's.
        if is_recorded_exactly or not becomes_text(value):
            return
        try:
            replace_file(file, pickling.dumps(value))
            outcome = f"the object is pickled in the trial's folder, as {file.name}"
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            outcome = f"it cannot be pickled ({error})"
        self._session.link.notice(name, f"`{name}` is a {type(value).__name__}, and is recorded as text; {outcome}")


class _Chosen(NamedTuple):
    draw: Any
    """What the sampler learns from: a number, or the label of a choice."""
    value: Any
    """What the objective gets."""


def _choose(name: str, domain: Range | Choice, job: Job) -> _Chosen:
    """Take the value that was proposed for this hyperparameter if it fits the domain, and else draw one at random."""
    proposal: Any = job.suggestions.get(name)
    if isinstance(domain, Choice) and isinstance(proposal, int | float):
        proposal = label(proposal)
    if name in job.fixed and proposal is not None and not domain.admits(proposal):
        return _given_outside_the_domain(name, domain, proposal)
    draw = _fitted_to(domain, proposal)
    if draw is None:  # The hyperparameter is new, or its bounds vary from trial to trial.
        draw = draw_at(domain, random.Random(derive_seed(job.seed, job.trial, name)).random())
    if isinstance(domain, Choice):
        return _Chosen(draw, domain.by_label[str(draw)])
    return _Chosen(draw, domain.snap(float(draw)))


def _given_outside_the_domain(name: str, domain: Range | Choice, given: Any) -> _Chosen:
    """Accept a given number whatever the range, as Optuna does in an enqueued trial. Refuse any other value."""
    if isinstance(domain, Choice) or isinstance(given, str):
        raise TunekitError(f"`{name}` was given as {given}, outside {domain.describe()}; give one of its values")
    return _Chosen(given, given)


def _fitted_to(domain: Range | Choice, proposal: Any) -> Any:
    """Return the proposal, moved onto the range's grid if it is a number. Return `None` if the domain excludes it.

    The sampler has proposed it before the objective named its range, which may differ from trial to trial.
    """
    if isinstance(domain, Range) and isinstance(proposal, int | float):
        if not domain.low <= proposal <= domain.high:
            return None
        proposal = domain.snap(proposal)
    if proposal is None or not domain.admits(proposal):
        return None
    return proposal


def _domain(name: str, distribution: BaseDistribution) -> Range | Choice:
    """Return tunekit's form of one of Optuna's distributions, which is what the journal and the sampler know."""
    if isinstance(distribution, CategoricalDistribution):
        return Choice(list(distribution.choices), name=name)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    is_whole = isinstance(distribution, IntDistribution)
    step = distribution.step
    if is_whole and step == 1:
        step = None  # Whole numbers need no grid besides.
    return Range(distribution.low, distribution.high, is_whole, distribution.log, step)
