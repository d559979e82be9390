import math
import pickle
import random
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna import distributions
from ray import tune

from support.serial import experiment
from tunekit.basics.errors import InputError, TunekitError
from tunekit.basics.values import plain
from tunekit.experiment.space.parsing import parse_space
from tunekit.model.events import SearchStarted, TrialCreated
from tunekit.sampling.sampler import Sampler
from tunekit.scheduling.coordinator import Coordinator
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import JournalReader, JournalWriter
from tunekit.store.recorder import Recorder


@pytest.mark.parametrize(
    ("domain", "form"),
    [
        (tune.uniform(0, 1), {"uniform": [0, 1]}),
        (tune.loguniform(1e-4, 1), {"loguniform": [1e-4, 1]}),
        (tune.quniform(0.2, 0.6, 0.1), {"uniform": [0.2, 0.6], "step": 0.1}),
        (tune.qloguniform(1e-4, 1e-1, 1e-4), {"loguniform": [1e-4, 1e-1], "step": 1e-4}),
        (tune.randint(1, 4), {"int": [1, 3]}),
        (tune.randint(np.int64(1), np.int64(4)), {"int": [1, 3]}),
        (tune.lograndint(1, 9), {"logint": [1, 8]}),
        (tune.qrandint(3, 22, 5), {"int": [5, 20], "step": 5}),
        (tune.randn(1, 2), {"normal": [1, 2]}),
        (tune.qrandn(1, 2, 0.5), {"normal": [1, 2], "step": 0.5}),
        (tune.choice(["a", [1, 2]]), {"choice": ["a", [1, 2]]}),
        (tune.grid_search(range(2)), {"grid": [0, 1]}),
        (distributions.FloatDistribution(1e-4, 1, log=True), {"loguniform": [1e-4, 1]}),
        (distributions.FloatDistribution(0.25, 0.75, step=0.1), {"uniform": [0.25, 0.75], "step": 0.1}),
        (distributions.IntDistribution(1, 4), {"int": [1, 4]}),
        (distributions.IntDistribution(1, 7, step=2), {"int": [1, 7], "step": 2}),
        (distributions.IntDistribution(1, 64, log=True), {"logint": [1, 64]}),
        (distributions.CategoricalDistribution(["a", None]), {"choice": ["a", None]}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else type(value).__name__,
)
def test_rays_and_optunas_domains_keep_their_meaning(domain, form):
    assert parse_space({"net": {"x": domain}}) == parse_space({"net": {"x": form}})


@pytest.mark.parametrize(
    "function",
    [
        lambda config: config["net"]["width"] * 2,
        lambda config: config.get("net").get("width") * 2,
        lambda spec: spec.config.net.width * 2,
        lambda spec: spec["config"]["net"]["width"] * 2,
        lambda config: config["later"][0] // 2,
        lambda: 6,
        lambda config: tune.choice([6]),
    ],
    ids=["config", "get", "spec.config", "spec[config]", "another", "no argument", "a domain"],
)
def test_sample_from_sees_the_other_values(function):
    later = [tune.sample_from(lambda config: config["net"]["width"] * 4)]
    space = parse_space({"x": tune.sample_from(function), "net": {"width": tune.randint(1, 9)}, "later": later})

    assert space.config({"net.width": 3}) == {"x": 6, "net": {"width": 3}, "later": [12]}


def test_sample_from_repeats_for_a_seed_and_leaves_the_global_streams_alone():
    noise = tune.sample_from(lambda: (random.random(), np.random.rand()))
    space = parse_space({"a": noise, "b": noise})
    before = random.getstate(), np.random.get_state()[1].tolist()

    first, again, other = (space.config({}, seed=seed) for seed in (1, 1, 2))

    assert first == again
    assert len({*first["a"], *first["b"], *other["a"]}) == 6
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_computed_value_is_in_the_journal_and_the_same_on_a_resume(tmp_path):
    searched = experiment({"noise": tune.sample_from(lambda: (random.random(), 0))})

    def configs_of_a_run():
        with closing(Recorder(SearchFolder(tmp_path), keep=0)) as recorder:
            recorder.append(SearchStarted(searched.describe()))
            coordinator = Coordinator(searched, recorder)
            trials = [coordinator.next_trial() for _ in range(2)]
            return [searched.search_space.config(trial.draws, trial.config, trial.seed) for trial in trials]

    first, resumed = configs_of_a_run(), configs_of_a_run()

    assert first == resumed
    assert first[0] != first[1]
    assert [trial.config for trial in SearchFolder(tmp_path).read().trials.values()] == plain(first)


def test_a_value_from_an_unseeded_source_is_taken_from_the_journal():
    space = parse_space({"x": tune.sample_from(lambda: np.random.default_rng().random())})
    recorded = plain(space.config({}))

    assert space.config({}) != recorded == space.config({}, recorded)


def test_a_space_is_finite_unless_a_computed_value_is_random():
    def is_finite(function):
        return parse_space({"a": tune.grid_search([1, 2]), "b": tune.sample_from(function)}).is_finite

    assert is_finite(lambda config: config["a"] * 2)
    assert not is_finite(lambda config: np.random.randint(config["a"] + 1))


@pytest.mark.parametrize(
    ("function", "said"),
    [(lambda config: config["c"], "raised KeyError: 'c'"), (lambda config: config["b"], "depends on its own value")],
)
def test_a_sample_from_that_never_works_is_refused(function, said):
    with pytest.raises(InputError, match=f"space.b: its sample_from {said}"):
        experiment({"a": tune.randint(0, 3), "b": tune.sample_from(function)})


def test_a_sample_from_that_raises_for_one_config_raises_in_that_trial():
    space = experiment({"a": tune.randint(0, 3), "b": tune.sample_from(lambda config: 1 / config["a"])}).search_space
    sent = pickle.dumps(space.config({"a": 0}))

    assert space.corners() == [{"a": 2, "b": 0.5}] * 2
    with pytest.raises(TunekitError, match="the sample_from of `b` raised ZeroDivisionError"):
        pickle.loads(sent)


def test_a_space_that_holds_itself_is_refused():
    space = {}
    space["again"] = space

    with pytest.raises(InputError, match="nested over"):
        parse_space(space)


@st.composite
def forms(draw, kinds):
    kind = draw(st.sampled_from(kinds))
    if kind in ("choice", "grid"):
        values = st.none() | st.integers(-9, 9) | st.text(max_size=3) | st.lists(st.booleans(), max_size=2)
        form = {kind: draw(st.lists(values, min_size=1, max_size=3, unique_by=repr))}
        weights = {"weights": [draw(st.floats(0.01, 100)) for _ in form[kind]]}
        return form | (weights if kind == "choice" and draw(st.booleans()) else {})
    if kind.endswith("int"):
        ends, step = st.integers(1 if kind == "logint" else -(10**9), 10**9), st.integers(1, 50)
    else:
        ends = st.integers(1, 9) | st.floats(1e-12 if kind != "uniform" else -1e9, 1e9)
        step = st.sampled_from([0.001, 0.1, 0.3, 7])
    return {kind: sorted([draw(ends), draw(ends)])} | ({"step": draw(step)} if draw(st.booleans()) else {})


@st.composite
def spaces(draw, kinds=("uniform", "loguniform", "int", "logint", "normal", "choice", "grid")):
    space = {f"p{index}": form for index, form in enumerate(draw(st.lists(forms(kinds), min_size=1, max_size=5)))}
    for index, form in enumerate(space.values()):
        parents = [name for name in list(space)[:index] if "grid" in space[name]]
        if parents and draw(st.booleans()):
            parent = draw(st.sampled_from(parents))
            form["when"] = {parent: [draw(st.sampled_from(space[parent]["grid"]))]}
    return space


def is_within(value, form):
    kind, values = next(iter(form.items()))
    if kind in ("choice", "grid"):
        return value in values
    low, high = (-math.inf, math.inf) if kind == "normal" else values
    steps = (value - (0 if kind == "normal" else low)) / form["step"] if "step" in form else 0
    is_on_a_step = math.isclose(steps, round(steps), abs_tol=1e-3)
    return type(value) is (int if kind.endswith("int") else float) and low <= value <= high and is_on_a_step


@settings(max_examples=60)
@given(spaces(), st.sampled_from(["auto", "tpe", "random"]))
def test_any_valid_space_samples_within_its_bounds_and_survives_the_journal(tmp_path_factory, forms, sampler):
    searched = experiment({"net": forms, "fixed": 1e-5}, sampler=sampler)
    space, asked = searched.search_space, Sampler(searched)
    draws = [found for trial in range(5) if (found := asked.ask(trial)) is not None]
    configs = [space.config(found) for found in draws]
    path = tmp_path_factory.mktemp("journal") / "journal.jsonl"
    journal = JournalWriter(path)
    for trial, config in enumerate(configs):
        journal.append(TrialCreated(trial, plain(config), draws[trial], seed=0))
    journal.close()
    events = [event for event in JournalReader(path).read() if isinstance(event, TrialCreated)]

    assert configs
    assert all(is_within(value, forms[name]) for config in configs for name, value in config["net"].items())
    assert repr([event.config for event in events]) == repr(configs)
    assert repr([space.config(event.draws, event.config) for event in events]) == repr(configs)


@settings(max_examples=60)
@given(spaces(kinds=("grid",)))
def test_counting_a_grid_agrees_with_listing_it(forms):
    space = parse_space(forms)
    cells = len(list(space.combinations(space.params)))

    assert (space.count(space.params, 1000), space.count(space.params, 2)) == (cells, min(cells, 2))


def test_a_space_may_be_any_mapping_or_sequence():
    from collections import UserList
    from types import MappingProxyType

    from omegaconf import OmegaConf

    kept = OmegaConf.create({"depth": 2})
    space = parse_space(
        {
            "model": OmegaConf.create({"lr": {"loguniform": [1e-4, 1]}, "sizes": [{"choice": [8, 16]}, 3]}),
            "data": MappingProxyType({"cuts": UserList([{"uniform": (0, 1)}])}),
            "kept": kept,
        }
    )

    config = space.config({"model.lr": 0.1, "model.sizes.0": "16", "data.cuts.0": 0.5})
    assert config == {"model": {"lr": 0.1, "sizes": [16, 3]}, "data": {"cuts": [0.5]}, "kept": kept}
    assert config["kept"] is kept


def test_a_range_that_cannot_be_sampled_is_refused_by_name():
    from collections import namedtuple
    from types import SimpleNamespace

    from optuna.distributions import FloatDistribution

    lr = FloatDistribution(0, 1)
    holders = {"a": SimpleNamespace(lr=lr), "b": namedtuple("Pair", "lr")(lr), "c": {"value": {"lr": lr}}}

    with pytest.raises(InputError, match="cannot be sampled") as refused:
        parse_space(holders)

    assert [problem.key for problem in refused.value.problems] == [("a", "lr"), ("b", "lr"), ("c", "lr")]
