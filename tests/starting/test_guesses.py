"""What `init` makes of a program's output, and of a sweeper's config."""

import pytest

from tunekit.basics.errors import InputError
from tunekit.cli.init import convert_sweep
from tunekit.experiment.reader import read_experiment
from tunekit.importers.command.draft import Draft
from tunekit.importers.command.metrics import likeliest_first, mode_of
from tunekit.importers.command.observation import Observation, Option, Series
from tunekit.importers.command.printed import printed_series
from tunekit.importers.hydra_sweeper import SweeperConversion
from tunekit.model.axis import Axis
from tunekit.programs.output import OutputReader


@pytest.mark.parametrize(
    ("line", "name", "mode"),
    [
        ("epoch {n}: train loss 9.0, val loss {value}", "val_loss", "min"),
        ("| end of epoch {n:3} | time:  5.1s | valid loss {value:5} | best valid loss 0.1", "valid_loss", "min"),
        ("Epoch [{n}/10] - loss: 9.0 - val_accuracy: {value} - lr: 1e-3", "val_accuracy", "max"),
        ("2024-05-0{n} 10:00:0{n} INFO Validation: Acc@1 {value} Acc@5 9.0", "validation_acc_1", "max"),
        ("{{'eval_loss': '9.0', 'eval_f1': '{value}', 'epoch': '{n}'}}", "eval_f1", "max"),
        ("[{n}]\ttrain-rmse:9.0\tvalidation_0-rmse:{value}", "validation_rmse", "min"),
        ("Episode {n}0\tLast length: 9\tAverage reward: {value}", "average_reward", "max"),
        ("|    ep_rew_mean     | {value}   |", "ep_rew_mean", "max"),
        ("│ 3 │ val_acc │ MulticlassAccuracy │ 0 │\nepoch {n} has a val loss of {value}.", "a_val_loss_of", "min"),
        ("epoch {n} train_acc: 9.0 valAcc: {value:.2E}", "val_acc", "max"),
        ("epoch {n} val_acc_gap=9.0 val_neg_mse={value}", "val_neg_mse", "max"),
        ("Epoch {n}, test error tensor({value})", "test_error", "min"),
    ],
)
def test_the_pattern_reads_the_likeliest_score_of_a_line(line, name, mode):
    output = "".join(line.format(n=n, value=value) + "\n" for n, value in [(1, 0.5), (2, 0.25)])

    series = likeliest_first(printed_series(output))[0]

    assert (series.name, mode_of(series.name)) == (name, mode)
    reports = OutputReader(name, Axis(10), series.place).read(output.encode(), is_last=True)
    assert [report.metrics[name] for report in reports] == [0.5, 0.25]


def test_a_count_in_thousands_is_not_taken_for_the_step():
    series = likeliest_first(printed_series("steps: 2k score: 9\nsteps: 4k score: 12\n"))[0]

    assert series.rows == [{"score": 9}, {"score": 12}]


def test_a_log_of_each_validation_batch_loses_to_the_printed_score_of_the_epoch():
    logged = Series("accuracy/valid", "tensorboard", "log", [{"accuracy/valid": 0.5, "step": n} for n in range(12)])
    printed = printed_series("val_accuracy : 0.5\n" * 3)

    assert likeliest_first([logged, *printed])[0].name == "val_accuracy"
    assert likeliest_first([logged, *printed_series("val_accuracy : 0.5\n" * 12)])[0].name == "accuracy/valid"


def test_a_config_of_presets_leaves_a_gap_rather_than_search_one_that_is_not_used():
    presets = [Option(f"game{number}.lr", 0.01) for number in range(6)]
    seen = Observation(["python", "train.py"], {"config": presets}, "a.yml", printed_series("val_loss 1\n"), True)

    assert Draft(seen, ask=lambda *_: None).gaps == ["space"]


def converted(sweeper, **top):
    return SweeperConversion({"hydra": {"sweeper": sweeper}, **top}, "train.py")


@pytest.mark.parametrize(
    ("sweep", "form"),
    [
        ("tag(log, interval(0.0001, 0.1))", {"loguniform": [0.0001, 0.1]}),
        ("interval(0, 1)", {"uniform": [0, 1]}),
        ("int(interval(1, 5))", {"int": [1, 5]}),
        ("range(0, 10, 2)", {"int": [0, 10], "step": 2}),
        ("range(0, 0.5, 0.25)", {"uniform": [0, 0.5], "step": 0.25}),
        ("choice(32, 'a b', [1, 2], true)", {"choice": [32, "a b", [1, 2], True]}),
        ("range(6, 0, -2)", {"choice": [6, 4, 2]}),
        ("adam,sgd", {"choice": ["adam", "sgd"]}),
        ("plain", "plain"),
    ],
)
def test_a_sweepers_parameter_spans_what_it_does_there(sweep, form):
    assert converted({"params": {"x": sweep}}).experiment["space"]["x"] == form


def test_nothing_of_a_sweeper_is_dropped_in_silence():
    sweeper = {"params": {"+x": "1,2"}, "storage": "sqlite:///a", "direction": ["maximize", "minimize"]}
    sweeper |= {"sampler": {"_target_": "optuna.samplers.TPESampler", "seed": 7, "multivariate": True}}
    conversion = converted(sweeper, defaults=[{"override /model": "big"}], trainer={"max_epochs": 3})

    for named in ("storage", "direction", "multivariate", "/model", "trainer"):
        assert named in "\n".join(conversion.remarks)
    experiment = conversion.experiment
    assert (experiment["seed"], experiment["metric"], experiment["command"]["run"][-1]) == (7, "???", "+x={config.x}")


def test_a_sweepers_file_becomes_an_experiment_and_a_bad_range_is_refused_with_its_line(tmp_path):
    config = "optimized_metric: val/acc\nhydra:\n  sweeper:\n    direction: maximize\n    params:\n      optim.lr: %s\n"
    (tmp_path / "train.py").touch()
    (tmp_path / "bad.yaml").write_text(config % "interval(1")
    (tmp_path / "good.yaml").write_text(config % "interval(0.1, 1)")

    with pytest.raises(InputError, match=r"bad.yaml:6: .*Hydra cannot read it"):
        convert_sweep(tmp_path / "bad.yaml", tmp_path)
    convert_sweep(tmp_path / "good.yaml", tmp_path)

    experiment = read_experiment(tmp_path / "exp.yaml")
    assert (experiment.metric, experiment.mode, experiment.trials) == ("val/acc", "max", 20)
    assert experiment.command.line({"optim.lr": 0.5}, {})[1:] == ["train.py", "optim.lr=0.5"]
