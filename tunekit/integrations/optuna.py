"""Run an Optuna objective. Its `trial` is Optuna's own class, with tunekit behind it in place of a study."""

import math
import pickle
import random
from collections.abc import Callable
from datetime import datetime
from types import SimpleNamespace
from typing import Any, NoReturn

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.study import StudyDirection

from tunekit.basics.errors import TunekitError
from tunekit.basics.secrets import by_reference
from tunekit.basics.values import as_literal, becomes_text, derive_seed, label, plain
from tunekit.experiment.space.domains import Choice, Range
from tunekit.experiment.space.quantiles import draw_at
from tunekit.model.events import Suggested, UserAttrSet
from tunekit.protocol.attempt import AskToProceed, Explanation, LeftLoop, Report, Summary
from tunekit.store.folder import pickle_file
from tunekit.system import pickling
from tunekit.system.files import replace_file
from tunekit.training.loops.reporter import callers_line
from tunekit.training.session import Session
from tunekit.watchdog.diagnoses import Diagnosis

_NOT_A_NUMBER = Diagnosis("Return a number, which may be infinite, or raise optuna.TrialPruned.", cause="diverged")


def run(objective: Callable[[Any], Any], config: dict[str, Any], session: Session) -> None:
    try:
        value = objective(_Trial(session))
    except optuna.TrialPruned:
        session.link.tell(LeftLoop(is_pruned=True))
        return
    if isinstance(value, list | tuple) and len(value) == 1:
        [value] = value
    if not hasattr(value, "__float__"):
        fix = "return one number, and give other values to trial.set_user_attr"
        raise TunekitError(f"the objective returned {value!r:.80}, which is not supported; {fix}")
    if math.isnan(value):
        raise Explanation(_NOT_A_NUMBER).on(TunekitError(f"the objective returned {value}"))
    result = {str(session.job.metric): float(value)}
    session.reporter.send(Report(result, source=callers_line(), is_returned=True, is_optunas=True))


def _unsupported(name: str) -> NoReturn:
    supported = "suggest_*, report, should_prune, set_user_attr, user_attrs, params, distributions and number"
    raise TunekitError(f"Optuna's `{name}` is not supported, as tunekit runs no study; a trial has {supported}")


class _Study:
    """As much as Optuna's integration callbacks look at."""

    _storage, study_name = None, "tunekit"

    def __init__(self, mode: str) -> None:
        self.direction = StudyDirection.MINIMIZE if mode == "min" else StudyDirection.MAXIMIZE
        self.directions = [self.direction]

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else _unsupported(f"study.{name}")


class _Trial(optuna.Trial):
    """Every `suggest_*` of Optuna's checks its arguments, and then calls `_suggest`."""

    def __init__(self, session: Session) -> None:
        self.study, self._trial_id = _Study(session.job.mode), session.job.trial  # type: ignore[assignment]
        self._session, self._job = session, session.job
        self._began = datetime.now()
        self._values: dict[str, Any] = {}
        self._distributions: dict[str, BaseDistribution] = {}
        self._attributes: dict[str, Any] = {}
        self._last_step = -1
        # Optuna's integrations leave notes to themselves there.
        self.storage = SimpleNamespace(set_trial_system_attr=lambda *note: None)  # type: ignore[assignment]

    number = property(lambda self: self._trial_id)
    params = property(lambda self: dict(self._values))
    distributions = property(lambda self: dict(self._distributions))
    user_attrs = property(lambda self: dict(self._attributes))
    datetime_start = property(lambda self: self._began)
    constraints = property(lambda self: _unsupported("constraints"))
    relative_params = property(lambda self: _unsupported("relative_params"))

    def __deepcopy__(self, memo: object) -> "_Trial":
        return self  # Libraries copy their callbacks, which hold the trial.

    def report(self, value: float, step: int) -> None:
        """As in Optuna, a step that comes again, as in a later fold, keeps its first value."""
        is_new, self._last_step = step > self._last_step, max(step, self._last_step)
        metrics = {str(self._job.metric): float(value), self._job.axis.unit: int(step)}
        if not (is_new and math.isfinite(value)):
            metrics = {}
        self._session.reporter.send(Report(metrics, source=callers_line(), is_optunas=True))
        # An objective is pruned only when it asks, by `should_prune`.
        self._session.reporter.ask(AskToProceed(in_loop=False, can_be_pruned=False))

    def should_prune(self) -> bool:
        return self._session.reporter.ask(AskToProceed(in_loop=False)).is_pruned

    def set_user_attr(self, key: str, value: Any) -> None:
        self._attributes[key], recorded = value, plain(value)
        self._keep(f"attr.{key}", value)
        self._session.link.tell(UserAttrSet(self._trial_id, str(key), recorded))
        if type(recorded) in (int, float) and key != self._job.metric:
            self._session.link.tell(Summary({str(key): recorded}))

    def _keep(self, name: str, value: Any, is_recorded_exactly: bool = False) -> None:
        """What the journal would hold as text is also pickled, for the process that searches."""
        file = pickle_file(self._session.dir, name)
        file.unlink(missing_ok=True)
        if becomes_text(value) and not is_recorded_exactly:
            try:
                data, rest = pickling.dumps(value), f"the object is pickled in the trial's folder, as {file.name}"
                replace_file(file, data)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                rest = f"it cannot be pickled ({error})"
            self._session.link.notice(name, f"`{name}` is a {type(value).__name__}, and is recorded as text; {rest}")

    def set_constraint(self, key: str, value: float) -> None:
        _unsupported("set_constraint")

    def _suggest(self, name: str, distribution: BaseDistribution) -> Any:
        if name not in self._values:
            domain, draw = _domain(name, distribution), self._job.suggestions.get(name)
            draw = label(draw) if isinstance(domain, Choice) and isinstance(draw, int | float) else draw
            is_fixed = name in self._job.fixed and draw is not None and not domain.admits(draw)
            if is_fixed and (isinstance(domain, Choice) or isinstance(draw, str)):
                raise TunekitError(f"`{name}` was given as {draw}, outside {domain.describe()}; give one of its values")
            if isinstance(domain, Range) and isinstance(draw, int | float) and not is_fixed:
                draw = domain.snap(draw) if domain.low <= draw <= domain.high else None
            if draw is None or not (is_fixed or domain.admits(draw)):  # It is new, or its bounds vary.
                draw = draw_at(domain, random.Random(derive_seed(self._job.seed, self._trial_id, name)).random())
            if isinstance(domain, Choice):
                value = domain.by_label[str(draw)]
            else:  # Like a trial that Optuna has enqueued, it gets a given number whatever the range.
                value = draw if is_fixed else domain.snap(float(draw))
            self._values[name], self._distributions[name] = value, distribution
            form, shown = by_reference(domain.describe(), name), by_reference(value, name)
            self._keep(f"config.{name}", value, is_recorded_exactly=as_literal(value) is not None)
            self._session.link.tell(Suggested(self._trial_id, name, form, draw, plain(shown), as_literal(shown) or ""))
        return self._values[name]

    def _check_distribution(self, name: str, distribution: BaseDistribution) -> None:
        """As in Optuna, a name that is asked for again gives its first value."""


def _domain(name: str, distribution: BaseDistribution) -> Range | Choice:
    if isinstance(distribution, CategoricalDistribution):
        return Choice(list(distribution.choices), name=name)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    is_whole = isinstance(distribution, IntDistribution)
    step = None if is_whole and distribution.step == 1 else distribution.step
    return Range(distribution.low, distribution.high, is_whole, distribution.log, step)
