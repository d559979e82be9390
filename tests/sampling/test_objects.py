import json
from statistics import median

import cloudpickle
import pytest
from optuna import samplers
from ray.tune import schedulers
from ray.tune.search import BasicVariantGenerator

from support.serial import experiment, run
from tunekit.basics.errors import InputError
from tunekit.experiment.objects import resume_caveats

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

PLANE = {"x": {"uniform": [0, 1]}, "y": {"uniform": [0, 1]}}
FINITE = {"x": {"int": [3, 5]}, "kind": {"choice": ["a", "b"]}}


class Pausing(schedulers.FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        return self.PAUSE


def caveats(**settings):
    search = experiment(PLANE, **settings)
    return [kind for kind, _ in resume_caveats(search.sampler, search.scheduler)]


@pytest.mark.parametrize(
    "sampler",
    [samplers.TPESampler(seed=0), samplers.CmaEsSampler(seed=0), samplers.NSGAIISampler(population_size=6, seed=0)],
)
def test_a_sampler_object_learns_from_pruned_trials(sampler):
    trials = run(experiment(PLANE, sampler=sampler, epochs=9), 50, prune_all=True)

    assert median(trial.config["x"] for trial in trials[30:]) < 0.3


@pytest.mark.parametrize(
    "sampler", [samplers.RandomSampler(0), samplers.TPESampler(seed=0), samplers.QMCSampler(seed=0)]
)
def test_a_seeded_sampler_object_does_not_start_over_after_a_resume(sampler):
    search = experiment(PLANE, sampler=sampler)

    assert len({str(trial.config) for trial in run(search, 9, run(search, 5))}) == 9


@pytest.mark.parametrize(
    ("sampler", "count"),
    [
        (samplers.GridSampler({"x": [3, 5], "kind": ["a", "b"]}), 4),
        (samplers.BruteForceSampler(), 6),
        (samplers.RandomSampler(0), 6),
    ],
)
def test_an_exhaustive_sampler_object_ends_without_a_repeat(sampler, count):
    search = experiment(FINITE, sampler=sampler)

    for trials in run(search, 99), run(search, 99, run(search, 2)):
        assert len(trials) == len({str(trial.config) for trial in trials}) == count


def test_a_sampler_object_can_name_real_values():
    sampler = samplers.PartialFixedSampler({"x": 4, "kind": "b"}, samplers.RandomSampler(0))

    assert run(experiment(FINITE, sampler=sampler), 1)[0].config == {"x": 4, "kind": "b"}


def test_a_scheduler_object_prunes_as_its_name_does_and_is_left_unchanged():
    given = schedulers.ASHAScheduler(max_t=9, reduction_factor=3)
    by_name = {"type": "asha", "reduction": 3, "look_back": False}
    named = run(experiment(PLANE, epochs=9, sampler="random", scheduler=by_name), 20)
    search = experiment(PLANE, epochs=9, sampler="random", scheduler=given)

    assert [trial.epochs for trial in run(search, 20, run(search, 7))] == [trial.epochs for trial in named]
    assert (search.rungs, given.metric) == (None, None)


def test_an_experiment_with_objects_is_described_as_json_and_pickles():
    search = experiment(PLANE, sampler=samplers.RandomSampler(0), scheduler=schedulers.MedianStoppingRule())
    described = json.loads(json.dumps(search.describe()))

    assert (described["sampler"], described["scheduler"]) == ({"type": "RandomSampler"}, {"type": "MedianStoppingRule"})
    assert run(cloudpickle.loads(cloudpickle.dumps(search)), 1)[0].draws == run(search, 1)[0].draws


def test_what_a_resume_cannot_restore_is_named():
    assert caveats() == caveats(scheduler=schedulers.ASHAScheduler()) == []
    assert caveats(sampler=samplers.CmaEsSampler()) == ["sampler_state"]
    assert (
        caveats(scheduler=Pausing()) == caveats(scheduler=schedulers.ASHAScheduler(brackets=2)) == ["scheduler_state"]
    )


@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        ("scheduler", schedulers.HyperBandScheduler(), "tunekit.wrap"),
        ("scheduler", schedulers.PopulationBasedTraining(hyperparam_mutations={"x": [1]}), "tunekit.wrap"),
        ("scheduler", schedulers.MedianStoppingRule(hard_stop=False), "tunekit.wrap"),
        ("scheduler", schedulers.ASHAScheduler, "an instance of a Ray scheduler"),
        ("sampler", BasicVariantGenerator(), "tunekit.wrap"),
        ("sampler", samplers.TPESampler, "an instance of an Optuna sampler"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(key, value, fix):
    with pytest.raises(InputError) as refusal:
        experiment(PLANE, **{key: value})

    assert [(problem.key, fix in problem.fix) for problem in refusal.value.problems] == [((key,), True)]
