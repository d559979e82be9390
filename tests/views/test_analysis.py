"""Importances and advice, each on a search where it is true and on one where it is not."""

import copy
import math
import random
import re
import shlex
from pathlib import Path

import pytest

from tunekit.analysis.advice import advice_for
from tunekit.experiment.document import parse_document
from tunekit.experiment.reader import assigned
from tunekit.experiment.validation import build_experiment
from tunekit.model.events import Incident, Reported, SearchEnded, SearchStarted, TrialEnded
from tunekit.model.search_record import SearchRecord
from tunekit.scheduling.coordinator import Coordinator
from tunekit.store.folder import SearchFolder
from tunekit.store.view import SearchView
from tunekit.views.columns import chosen_names, short_names
from tunekit.views.pages import report_html
from tunekit.views.result import Result

UNIT = {"uniform": [1, 2]}


def search(loss, space=None, epochs=12, trials=40, file=None, **settings):
    """`loss` takes the config and the epoch. Each report also has the `size`, which is the config's `x`."""
    basics = {"name": "x", "trainable": "a.b:c", "metric": "loss", "mode": "min", "epochs": epochs, "trials": trials}
    experiment = build_experiment(basics | {"space": space or {"x": UNIT, "y": UNIT}} | settings, Path())
    record = SearchRecord()
    journal = type("Journal", (), {"record": record, "append": staticmethod(record.apply)})()
    record.apply(SearchStarted(experiment.describe() | {"source": {"file": file}}))
    coordinator = Coordinator(experiment, journal)
    while trial := coordinator.next_trial():
        for epoch in range(1, epochs + 1):
            record.apply(
                Reported(
                    trial.id, 1, epoch, {"loss": (value := loss(trial.config, epoch)), "size": trial.config.get("x", 0)}
                )
            )
            if math.isnan(value):
                record.apply(Incident(trial.id, 1, "diverged", epoch, "epoch", "loss is nan", signature="nan"))
            if math.isnan(value) or coordinator.decide(trial) == "stop":
                break
        status = "failed" if trial.cause else "pruned" if trial.pruned_at else "completed"
        record.apply(TrialEnded(trial.id, status, trial.cause))
        coordinator.returned(trial)
    record.apply(SearchEnded("finished", "trials", "it has run its trials"))
    return SearchView.of(SearchFolder(Path("runs/x")), record)


def bowl(config, epoch):
    return (config["x"] - 1.5) ** 2 + (config["y"] - 1.5) ** 2 + 0.3**epoch


def test_the_one_of_fifteen_that_decides_comes_first_and_is_in_every_view():
    space = {"model": {f"hyperparameter_number_{n}": UNIT for n in range(15)}}
    view = search(lambda config, epoch: 1 / epoch - config["model"]["hyperparameter_number_14"], space)

    shares, name = Result(view).importances, "hyperparameter_number_14"
    assert shares.index[0] == chosen_names(view.record, 3)[0] == f"model.{name}"
    assert shares.iloc[1:].max() < 0.1 < 0.8 < shares.sum() <= 1
    for plot in ("slices", "parallel", "importances"):
        assert name in getattr(Result(view).plot, plot)().to_json()


def test_the_choice_that_decides_a_conditional_space_matters():
    space = {"kind": {"choice": ["a", "b"]}, "x": UNIT | {"when": {"kind": "a"}}, "y": UNIT | {"when": {"kind": "b"}}}

    view = search(lambda config, epoch: float(config["kind"] == "a"), space, sampler="qmc")

    assert Result(view).importances["kind"] > 0.8


def test_on_noise_the_data_cannot_tell():
    view = search(lambda config, epoch: random.Random(f"{config} {epoch}").random())

    assert Result(view).importances.empty
    assert "The data cannot tell" in report_html(view)


def test_a_share_that_few_trials_cannot_tell_is_missing_and_not_zero():
    def loss(config, epoch):
        return 3 * config["x"] + config["y"]

    few, many = (search(loss, {"x": UNIT, "y": UNIT, "z": UNIT}, trials=n, sampler="qmc") for n in (12, 60))

    assert ("x" in Result(few).importances, "z" in Result(few).importances) == (True, False)
    assert ("cannot tell</td>" in report_html(few), "<td>0%</td>" in report_html(few)) == (True, False)
    assert Result(many).importances["z"] < 0.02


@pytest.mark.parametrize("seed", range(5))
def test_an_optimum_near_a_bound_with_worse_trials_beyond_it_is_no_reason_to_widen(seed):
    def loss(config, epoch):
        return math.log10(config["lr"] / 0.04) ** 2

    view = search(loss, {"lr": {"loguniform": [1e-4, 0.1]}}, epochs=1, trials=25, seed=seed)

    assert not any("Widen" in sentence for sentence in Result(view).advice)


def test_a_lone_winner_at_a_bound_is_a_reason_to_widen():
    losses = {1.2e-4: 6.2, 1.6e-4: 6.1, 3e-4: 6.2, 4e-4: 4.5, 6e-4: 3.1, 1.3e-3: 4.3, 4e-3: 2.1, 0.0299: 0.4}
    settings = {"space": {"lr": {"loguniform": [1e-4, 0.03]}}, "start_with": [{"lr": lr} for lr in losses]}

    [advice] = Result(search(lambda config, epoch: losses[config["lr"]], epochs=1, trials=8, **settings)).advice

    assert advice.endswith('`"lr": {"loguniform": [0.0001, 0.3]}`.')


def test_python_gets_keywords_where_the_command_gets_flags():
    view = search(lambda config, epoch: bowl(config, epoch) - epoch / 50, file="exp.yaml")

    assert ("`--set epochs=24`" in advice_for(view)[0], "`epochs=24`" in Result(view).advice[0]) == (True, True)
    assert "--" not in repr(Result(view))


def test_a_trial_that_was_run_again_is_no_longer_shown_as_failed():
    view = search(bowl, trials=2)
    view.record.apply(Incident(0, 1, "exception", 1, "epoch", "KeyError", outcome="the trial has failed"))

    panel = Result(view)._repr_html_()
    assert ('class="incident fail"' in panel, "the trial has failed" in panel) == (False, False)
    assert "is now completed" in panel


def wiggle(config, epoch):
    return 1 + (config["x"] - 1.5) ** 2 / 100 + random.Random(f"{config} {epoch}").gauss(0, 0.02)


def late_bloomers(config, epoch):
    return (config["x"] - 1.5) ** 2 * (1 if epoch > 3 else -1) + (epoch <= 3)


TRUE_OF = {
    'Widen it to `"x": {"uniform": [1.0, 3.0]}`': (lambda config, epoch: -config["x"], {}),
    "y made no difference": (lambda config, epoch: (config["x"] - 1.5) ** 2, {}),
    "`epochs=24`": (lambda config, epoch: bowl(config, epoch) - epoch / 50, {}),
    'Prune later, with `scheduler={"grace": 4}`': (late_bloomers, {"trials": None, "trainings": 16}),
    "trials with x of at least 1.7": (
        lambda c, epoch: math.nan if c["x"] > 1.7 else bowl(c, epoch),
        {"sampler": "qmc"},
    ),
    "`result.confirm()`": (wiggle, {"scheduler": "none"}),
}


@pytest.mark.parametrize("words", TRUE_OF)
def test_advice_is_given_where_it_is_true(words):
    loss, settings = TRUE_OF[words]

    assert any(words in sentence for sentence in Result(search(loss, **settings)).advice)


def test_advice_shows_no_secret_of_a_choice():
    source = "postgresql://me:hunter2hunter2@a/data"
    space = {"source": {"choice": [source, "disk"]}, "x": UNIT | {"step": 0.05, "when": {"source": source}}}

    advice = " ".join(Result(search(lambda config, epoch: -config.get("x", 1), space, scheduler="none")).advice)

    assert "postgresql://me:***@a/data" in advice
    assert "hunter2" not in advice


CONDITIONAL = {"kind": {"choice": ["on", "b"]}, "x": UNIT | {"step": 0.05, "when": {"kind": "on"}}}
TO_CARRY_OUT = {
    "Widen": (lambda config, epoch: -config.get("x", 1), {"space": CONDITIONAL, "scheduler": "none"}),
    "winner's model.x": (lambda config, epoch: -config["model"]["x"], {"space": {"model": {"x": UNIT}}}),
    "made no difference": TRUE_OF["y made no difference"],
    "Train them longer": TRUE_OF["`epochs=24`"],
    "Prune later": (late_bloomers, {"scheduler": {"type": "asha", "reduction": 2}}),
    "x of at least": TRUE_OF["trials with x of at least 1.7"],
    "broke the": (bowl, {"constraints": {"size": {"max": 1.4}}, "sampler": "qmc"}),
    "kind = on": (lambda c, epoch: math.nan if "x" in c else 1, {"space": CONDITIONAL | {"y": UNIT}, "sampler": "qmc"}),
}


@pytest.mark.parametrize("file", ["exp.yaml", None])
@pytest.mark.parametrize("words", TO_CARRY_OUT)
def test_advice_can_be_pasted_and_then_has_its_effect(words, file):
    loss, settings = TO_CARRY_OUT[words]
    settings = {"space": {"x": UNIT, "y": UNIT}} | settings
    before = search(loss, file=file, **settings)
    [advice] = (sentence for sentence in advice_for(before) if words in sentence)
    pasted = advice.split("`")[-2]

    if pasted.startswith("--set"):
        changed = assigned(settings, shlex.split(pasted)[1:])
    elif pasted.startswith("space["):
        exec(pasted, {}, changed := copy.deepcopy(settings))
    elif re.match(r"\w+=", pasted):
        changed = settings | eval(f"dict({pasted})")
    else:
        entry = parse_document(pasted, "exp.yaml").value if file else eval(f"{{{pasted}}}")
        changed = settings | {"space": settings["space"] | entry}
    after = search(loss, file=file, **changed)

    assert advice not in advice_for(after)
    if words == "Widen":
        assert after.record.searched["x"] == before.record.searched["x"] | {"uniform": [1, 3]}
    if words == "Prune later":
        cuts = [min(trial.pruned_at or 99 for trial in view.record.trials.values()) for view in (before, after)]
        assert (cuts[0] < cuts[1], after.record.experiment["scheduler"]["reduction"]) == (True, 2)


def test_there_is_no_advice_to_prune_later_where_nothing_was_pruned_early():
    for scheduler in ("none", {"grace": 6}):
        assert not any("Prune later" in each for each in Result(search(late_bloomers, scheduler=scheduler)).advice)


def test_what_decides_the_score_is_told_from_what_decides_feasibility():
    settings = {"constraints": {"size": {"max": 1.5}}, "tradeoff": {"size": "min"}, "sampler": "qmc"}
    view = search(lambda config, epoch: config["y"] - config["x"] / 20, scheduler="none", **settings)
    result, page = Result(view), report_html(view)

    assert result.importances["y"] > 0.8 > 0.1 > result.importances["x"]
    assert all(text in page for text in ("infeasible with a value of at least 1.5", "size at most 1.5", "The front"))
    assert {"infeasible", "limit 1.5", "front"} <= {trace.name for trace in result.plot.front().data}
    [so_far] = (trace for trace in result.plot.progress().data if trace.name == "best so far")
    assert so_far.y[-1] == result.best.score


def test_a_search_with_no_feasible_trial_does_not_say_that_the_metric_is_missing():
    view = search(bowl, constraints={"size": {"max": 0}}, tradeoff={"size": "min"}, trials=4)

    assert "no trial qualifies" in repr(Result(view))


@pytest.mark.parametrize("scheduler", ["auto", "asha", "none"])
def test_a_search_that_is_as_it_should_be_gets_no_advice(scheduler):
    assert Result(search(bowl, scheduler=scheduler)).advice == []


@pytest.mark.parametrize(("loss", "words"), [(bowl, "were a good guide"), (late_bloomers, "were no guide")])
def test_the_report_says_what_the_early_scores_were_worth(loss, words):
    assert words in report_html(search(loss))


def test_the_report_says_nothing_of_early_scores_without_evidence():
    assert "Early scores" not in report_html(search(bowl, trials=3))


def test_a_winner_that_stays_pruned_for_lack_of_time_is_pointed_out():
    starts = [{"x": 1}, {"x": 2}]
    view = search(lambda config, epoch: config["x"], trials=2, scheduler="asha", start_with=starts, time_budget=60)
    view.record.apply(SearchEnded("finished", "time_budget", "its time is used up", spent=60))
    assert not any("pruned" in sentence for sentence in Result(view).advice)

    view.record.apply(TrialEnded(0, "failed", "diverged"))
    [sentence] = Result(view).advice
    assert "pruned at epoch 1 of 12" in sentence
    assert "`time_budget=120`" in sentence


def test_failures_that_are_spread_at_random_name_no_region():
    view = search(lambda config, epoch: math.nan if random.Random(str(config)).random() < 0.3 else bowl(config, epoch))

    assert not any("failed as" in sentence for sentence in Result(view).advice)


def test_the_report_of_a_failed_search_leads_with_causes_and_configs_and_has_no_plot():
    view = search(lambda config, epoch: math.nan, trials=3)

    page = report_html(view)
    config = f"x={view.record.trials[0].config['x']:.4g}"
    assert page.index("loss is nan") < page.index(config) < page.index("<th>trials</th>")
    assert 'class="plot"' not in page


def test_long_names_stay_distinct():
    names = [
        "model.encoder.attention_dropout",
        "model.decoder.attention_dropout",
        "optimizer.schedule.peak_rate",
        "a.b",
    ]

    assert list(short_names(names).values()) == [names[0][6:], names[1][6:], "peak_rate", "a.b"]
