"""An epoch that the code gives in several reports has the result that it would have in a single one."""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from support.bench import losses
from support.sources import held, write
from tunekit.model.objective import Constraint, Objective

FAST_ENOUGH = Objective("loss", "min", constraints=(Constraint("latency", None, 10),))
LOSSES = {1: 0.9, 2: 0.5, 3: 0.1, 4: 0.4}
LATENCIES = {1: 5, 2: 6, 3: 50, 4: 7}


def scores(trial):
    return {score.position: score.value for score in trial.scores}


@pytest.mark.parametrize(
    ("unit", "first", "stride", "reports_before"),
    [
        ("epoch", 1, 1, 1),
        ("epoch", 0, 1, 1),
        ("epoch", 1, 1, 3),
        ("epoch", 2, 2, 2),
        ("epoch", 0.5, 0.5, 1),
        ("step", 100, 100, 1),
        ("step", 100, 100, 3),
    ],
)
def test_reports_without_a_count_do_not_move_those_that_have_one(bench, unit, first, stride, reports_before):
    def train(config, trial):
        for turn in range(6):
            for _ in range(reports_before):
                trial.report(train_loss=turn)
            trial.report(loss=1 / (turn + 1), **{unit: first + turn * stride})

    trial = bench.run(train, **{f"{unit}s": int(6 * stride)})

    assert (trial.status, trial.warnings) == ("completed", [])
    assert scores(trial) == {stride * turn: 1 / turn for turn in range(1, 7)}
    assert [trial.history[position].metrics["train_loss"] for position in list(scores(trial))[1:]] == [1, 2, 3, 4, 5]


def test_batches_without_a_count_do_not_end_a_trial_that_counts_its_epochs(bench):
    def train(config, trial):
        for epoch, loss in LOSSES.items():
            trial.report(rate=0.1, epoch=epoch)
            for batch in range(20):
                trial.report(train_loss=batch)
            trial.report(loss=loss, epoch=epoch)

    assert losses(bench.run(train, epochs=5)) == LOSSES


def test_a_count_that_comes_after_the_score_is_of_the_same_epoch(bench):
    def train(config, trial):
        for epoch, loss in LOSSES.items():
            trial.report(loss=loss)
            trial.report(latency=LATENCIES[epoch], epoch=epoch)

    trial = bench.run(train, objective=FAST_ENOUGH)

    assert (losses(trial), trial.metric("latency")) == (LOSSES, 50)


def latency_after_the_score(config, trial):
    for epoch, loss in LOSSES.items():
        trial.report(loss=loss)
        if epoch == config.get("dies_in"):
            raise ValueError("the benchmark has failed")
        trial.report(latency=LATENCIES[epoch])


def test_the_target_is_not_reached_on_the_latency_of_the_epoch_before(bench):
    trial = bench.run(latency_after_the_score, objective=FAST_ENOUGH, target=0.2)

    assert (trial.status, trial.is_infeasible) == ("completed", True)


@pytest.mark.parametrize("epoch", [1, 3])
def test_a_trial_is_pruned_once_its_epoch_is_whole(bench, epoch):
    trial = bench.run(latency_after_the_score, objective=FAST_ENOUGH, prune_at=epoch)

    assert (trial.status, trial.position, trial.metric("latency")) == ("pruned", epoch, LATENCIES[epoch])


def test_a_score_whose_latency_never_came_does_not_meet_the_constraint(bench):
    trial = bench.run(latency_after_the_score, config={"dies_in": 3}, objective=FAST_ENOUGH)

    assert (trial.score, trial.final_score) == (0.1, None)


def test_no_score_is_kept_from_the_scheduler_by_a_report_that_does_not_come_again(bench):
    def train(config, trial):
        for epoch in range(1, 9):
            trial.report(loss=epoch)
            if epoch % 2 == 0:
                trial.report(latency=1)

    trial = bench.run(train, epochs=8, objective=FAST_ENOUGH, prune_at=4)

    assert (trial.status, bench.judged_scores) == ("pruned", [1, 2, 3, 4])


def ray_function(config):
    """`order` has the parts of each report. It dies once in epoch 3, before report `dies_before`."""
    from ray import tune

    restored = tune.get_checkpoint()
    done = int(Path(restored.path, "epoch").read_text()) if restored else 0
    for epoch in range(done + 1, 5):
        values = {"loss": LOSSES[epoch], "latency": LATENCIES[epoch], "train_loss": epoch}
        for number, parts in enumerate(config["order"]):
            if (epoch, number) == (3, config.get("dies_before")) and not os.path.exists(config["mark"]):
                Path(config["mark"]).touch()
                os._exit(1)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "epoch").write_text(str(epoch))
                checkpoint = tune.Checkpoint.from_directory(folder) if "checkpoint" in parts else None
                tune.report({name: values[name] for name in parts if name in values}, checkpoint=checkpoint)


def epoch_in(bench, saved):
    return int((bench.folder.path / saved.path / "epoch").read_text())


@pytest.mark.parametrize(
    "order",
    [
        [["train_loss", "checkpoint"], ["loss", "latency"]],
        [["loss", "checkpoint"], ["latency"]],
        [["loss", "latency"], ["checkpoint"]],
    ],
    ids=["checkpoint first", "latency last", "checkpoint alone"],
)
def test_a_restart_between_two_reports_loses_neither_a_metric_nor_the_scores_state(bench, tmp_path, order):
    config = {"order": order, "dies_before": 1, "mark": str(tmp_path / "died")}

    trial = bench.run(ray_function, config=config, objective=FAST_ENOUGH)

    assert (trial.status, trial.attempts, losses(trial)) == ("completed", 2, LOSSES)
    assert {epoch: report.metrics["latency"] for epoch, report in trial.history.items()} == LATENCIES
    assert {(saved.position, epoch_in(bench, saved)) for saved in trial.checkpoints} == {(3, 3), (4, 4)}
    is_known_to_be_the_scores = ["loss", "checkpoint"] in order
    assert bool(trial.best_checkpoint) == is_known_to_be_the_scores != bool(trial.warnings)


def test_a_restart_from_a_checkpoint_that_was_filed_too_early_keeps_the_scores(bench, tmp_path):
    def train(config, trial):
        from ray import tune

        restored = tune.get_checkpoint()
        done = int(Path(restored.path, "epoch").read_text()) if restored else 0
        for turn in range(done + 1, 5):
            if (turn, trial.attempt) == (4, 1):
                os._exit(1)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "epoch").write_text(str(turn))
                tune.report({"train_loss": turn}, checkpoint=tune.Checkpoint.from_directory(folder))
            tune.report({"loss": LOSSES[turn], "step": 100 * turn})

    trial = bench.run(train, steps=400)

    assert (scores(trial), trial.best_checkpoint) == ({100 * turn: loss for turn, loss in LOSSES.items()}, None)


def saves_now_and_then(config, trial):
    """It saves at `moment` in every `saves`th epoch, has a score in every `scores`th, and dies once in epoch 4."""
    from ray import tune

    def report(metrics, epoch, saved):
        metrics = metrics | ({"epoch": epoch} if config["counts"] else {})
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text(str(saved))
            tune.report(metrics, checkpoint=None if saved is None else tune.Checkpoint.from_directory(folder))

    def die(moment, epoch):
        if (moment, epoch, trial.attempt) == (config["dies"], 4, 1):
            os._exit(1)

    restored = tune.get_checkpoint()
    for epoch in range(int(Path(restored.path, "epoch").read_text()) + 1 if restored else 1, 7):
        moment = config["moment"] if epoch % config["saves"] == 0 else None
        if moment in ("at the top", "with a metric at the top"):
            report({} if moment == "at the top" else {"size": 1}, epoch, saved=epoch - 1)
        die("in the training", epoch)
        with open(config["log"], "a") as log:
            log.write(str(epoch))
        if moment in ("alone before", "with a metric before"):
            report({} if moment == "alone before" else {"size": 1}, epoch, saved=epoch)
        die("before the score", epoch)
        score = {"loss": -epoch} if epoch % config["scores"] == 0 else {}
        report({"train_loss": 1} | score, epoch, saved=epoch if moment == "in the one report" else None)


@pytest.mark.parametrize(
    ("moment", "saves", "scores", "counts", "dies", "trained"),
    [
        ("at the top", 1, 1, False, "in the training", "123123456"),
        ("at the top", 1, 1, True, "in the training", "123123456"),
        ("at the top", 1, 2, False, "in the training", "123123456"),
        ("with a metric at the top", 1, 1, True, "in the training", "123123456"),
        ("with a metric at the top", 1, 2, True, "in the training", "123123456"),
        ("with a metric at the top", 1, 2, False, "in the training", "123123456"),
        ("with a metric at the top", 1, 3, False, "in the training", "123123456"),
        ("with a metric at the top", 1, 6, False, "in the training", "123123456"),
        ("alone before", 2, 1, False, "in the training", "123123456"),
        ("with a metric before", 2, 1, False, "in the training", "123123456"),
        ("with a metric before", 2, 1, True, "in the training", "1233456"),
        ("with a metric before", 4, 1, True, "before the score", "1234123456"),
        ("in the one report", 3, 2, True, "in the training", "123456"),
        ("in the one report", 3, 2, False, "in the training", "123456"),
        ("in the one report", 1, 6, True, "in the training", "1233456"),
        ("in the one report", 1, 6, False, "in the training", "123123456"),
    ],
)
def test_a_restart_uses_a_checkpoint_without_its_score_only_if_its_epoch_is_sure(
    bench, tmp_path, moment, saves, scores, counts, dies, trained
):
    log = tmp_path / "trained"
    config = {"moment": moment, "saves": saves, "scores": scores, "counts": counts, "dies": dies, "log": str(log)}

    trial = bench.run(saves_now_and_then, config=config, epochs=6)

    assert {score.position: -score.value for score in trial.scores} == {at: at for at in range(scores, 7, scores)}
    assert log.read_text() == trained


@pytest.mark.parametrize("counts", [False, True])
def test_code_that_scores_only_at_its_end_is_told_to_count_its_epochs(bench, tmp_path, counts):
    config = {"moment": "in the one report", "saves": 1, "scores": 6, "counts": counts, "dies": None}

    trial = bench.run(saves_now_and_then, config=config | {"log": str(tmp_path / "trained")}, epochs=6)

    assert [warning.kind for warning in trial.warnings] == ([] if counts else ["checkpoint_apart"])


def repeats_the_restored_epoch(config, trial):
    """Its loss shows how many epochs it has trained. It dies in its first attempt, and in the one that starts over."""
    from ray import tune

    def report(epoch, trained):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text(str(epoch))
            Path(folder, "trained").write_text(str(trained))
            count = {"epoch": {"epoch": epoch}, "step": {"step": epoch + 1}, None: {}}[config["count"]]
            tune.report({"loss": -trained, **count}, checkpoint=tune.Checkpoint.from_directory(folder))

    restored = tune.get_checkpoint()
    start, trained = (int(Path(restored.path, name).read_text()) if restored else 0 for name in ("epoch", "trained"))
    for epoch in range(start, 4):
        if config["reports"] == "before the training":
            report(epoch, trained)
        if epoch == 2 and trial.attempt in (1, 3):
            os._exit(1)
        trained += 1
        if config["reports"] == "after the training":
            report(epoch, trained)


@pytest.mark.parametrize(
    ("reports", "count", "first"),
    [("before the training", "epoch", 0), ("before the training", None, 0), ("after the training", "epoch", 1)],
)
def test_code_that_reports_the_restored_epoch_again_starts_over_and_is_not_restored_again(bench, reports, count, first):
    trial = bench.run(repeats_the_restored_epoch, config={"reports": reports, "count": count}, retries=2)

    assert losses(trial) == {position: -(position - 1 + first) for position in (1, 2, 3, 4)}
    assert epoch_in(bench, trial.best_checkpoint) == 3
    assert [(each.cause, each.action) for each in trial.incidents] == [
        ("crashed", "retry"),
        ("bad_report", "restart"),
        ("crashed", "retry"),
    ]


@pytest.mark.parametrize("count", ["epoch", None])
def test_a_member_of_a_population_that_reports_the_restored_epoch_again_stops_the_search(bench, count):
    trial = bench.run(repeats_the_restored_epoch, config={"reports": "before the training", "count": count}, interval=9)

    assert (trial.score, trial.incidents[-1].ends_search) == (None, "misread")
    assert "go on with the next epoch" in trial.incidents[-1].fix


@pytest.mark.parametrize(
    ("reports", "first", "causes"),
    [
        ("before the training", 0, ["crashed"]),
        ("after the training", 1, ["crashed", "bad_report", "crashed"]),
    ],
)
def test_a_repeated_step_starts_over_only_if_the_code_has_trained_it_again(bench, reports, first, causes):
    config = {"reports": reports, "count": "step"}

    trial = bench.run(repeats_the_restored_epoch, config=config, steps=4, epochs=None, retries=2)

    assert losses(trial) == {position: -(position - 1 + first) for position in (1, 2, 3, 4)}
    assert [incident.cause for incident in trial.incidents] == causes


def test_a_torch_model_that_is_scored_before_its_training_is_not_an_epoch_short(torch_bench):
    def train(config, trial):
        import torch
        from ray import tune

        model = torch.nn.Linear(1, 1)
        optimizer, start = torch.optim.Adam(model.parameters(), 0.1), 0
        if restored := tune.get_checkpoint():
            start, weights, moments = torch.load(Path(restored.path, "state.pt"))
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        for epoch in range(start, 4):
            loss = (model(torch.ones(1)) - 5).square().sum()
            with tempfile.TemporaryDirectory() as folder:
                torch.save((epoch, model.state_dict(), optimizer.state_dict()), Path(folder, "state.pt"))
                metrics = {"loss": loss.item(), "time": time.time()}
                tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))
            if config["dies"] and (epoch, trial.attempt) == (2, 1):
                os._exit(1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    unbroken, restarted = (torch_bench.run(train, config={"dies": dies}) for dies in (False, True))

    assert losses(restarted) == losses(unbroken)
    assert [incident.cause for incident in restarted.incidents] == ["crashed", "bad_report"]


def validates_after_a_restore(config, trial):
    from ray import tune

    def metrics(epoch):
        return {"loss": -epoch, "epoch": epoch} if config["counts"] else {"loss": -epoch}

    done = 0
    if restored := tune.get_checkpoint():
        done = int(Path(restored.path, "epoch").read_text())
        tune.report(metrics(done))
    for epoch in range(done + 1, 5):
        if (epoch, trial.attempt) == (config["dies_in"], 1):
            os._exit(1)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text(str(epoch))
            tune.report(metrics(epoch), checkpoint=tune.Checkpoint.from_directory(folder))


@pytest.mark.parametrize(
    ("dies_in", "kind"), [(2, "counted_validation"), (3, "counted_validation"), (4, "final_value")]
)
def test_a_validation_after_a_restore_that_has_used_up_an_epoch_is_warned_of_and_the_fix_works(bench, dies_in, kind):
    uncounted = bench.run(validates_after_a_restore, config={"counts": False, "dies_in": dies_in})
    fixed = bench.run(validates_after_a_restore, config={"counts": True, "dies_in": dies_in})

    assert kind in [warning.kind for warning in uncounted.warnings]
    assert losses(fixed) == {1: -1, 2: -2, 3: -3, 4: -4}


def test_code_that_saves_only_its_best_goes_on_from_a_tie(bench):
    def train(config, trial):
        from ray import tune

        restored = tune.get_checkpoint()
        epoch, best = json.loads(Path(restored.path, "state").read_text()) if restored else (0, 9)
        for loss in [3, 2, 1, 1, 2, 2, 3][epoch:]:
            epoch += 1
            if (epoch, trial.attempt) == (4, 1):
                os._exit(1)
            if loss > best:
                tune.report({"loss": loss})
                continue
            best = loss
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "state").write_text(json.dumps([epoch, best]))
                tune.report({"loss": loss}, checkpoint=tune.Checkpoint.from_directory(folder))

    trial = bench.run(train, epochs=6)

    assert losses(trial) == dict(enumerate([3, 2, 1, 1, 2, 2], 1))
    assert [incident.cause for incident in trial.incidents] == ["crashed"]


def reaches_a_plateau(config, trial):
    """Ordinary Ray code without a count. Each attempt dies after three epochs."""
    from ray import tune

    restored = tune.get_checkpoint()
    done = int(Path(restored.path, "epoch").read_text()) if restored else 0
    if restored and config["folder"] == "deleted":
        shutil.rmtree(restored.path)
    for epoch, loss in enumerate(config["losses"][done:], done + 1):
        if epoch > done + 3:
            os._exit(1)
        with tempfile.TemporaryDirectory() as scratch:
            folder = restored.path if restored and config["folder"] == "written to" else scratch
            Path(folder, "epoch").write_text(str(epoch))
            tune.report({"loss": loss}, checkpoint=tune.Checkpoint.from_directory(folder))


@pytest.mark.parametrize(
    ("scores", "restored_folder"),
    [([8, 7, 6, 6, 4, 3, 2, 1], "read"), ([5] * 8, "read"), ([5] * 8, "written to"), ([5] * 8, "deleted")],
)
def test_a_plateau_at_a_restart_is_no_repeat(bench, scores, restored_folder):
    config = {"losses": scores, "folder": restored_folder}

    trial = bench.run(reaches_a_plateau, config=config, epochs=8, retries=2)

    assert losses(trial) == dict(enumerate(scores, 1))
    assert [incident.cause for incident in trial.incidents] == ["crashed", "crashed"]


def test_a_step_in_each_report_of_an_epoch_does_not_begin_the_next(bench):
    def train(config, trial):
        for epoch, loss in LOSSES.items():
            trial.report(train_loss=epoch, step=100 * epoch)
            trial.report(loss=loss, step=100 * epoch)

    assert losses(bench.run(train)) == LOSSES


def test_code_that_resumes_by_itself_keeps_its_scores_though_its_first_report_has_no_count(bench):
    def train(config, trial):
        done = trial.dir / "done"
        for epoch in range(int(done.read_text()) + 1 if done.exists() else 1, 5):
            if (epoch, trial.attempt) == (4, 1):
                os._exit(1)
            trial.report(train_loss=epoch)
            trial.report(loss=LOSSES[epoch], epoch=epoch)
            done.write_text(str(epoch))

    assert losses(bench.run(train)) == LOSSES


@pytest.mark.parametrize("unit", ["epoch", "step"])
def test_a_report_after_a_counted_score_stays_with_it_though_it_repeats_a_name(bench, unit):
    def train(config, trial):
        for epoch, loss in LOSSES.items():
            trial.report(loss=loss, seconds=1, **{unit: epoch})
            trial.report(latency=LATENCIES[epoch], seconds=2)
        trial.report(test=0.7, seconds=3)

    trial = bench.run(train, **{f"{unit}s": 5})

    assert {epoch: report.metrics["latency"] for epoch, report in trial.history.items()} == LATENCIES
    assert trial.metric("test") == 0.7


@pytest.mark.parametrize(("metrics", "is_the_scores"), [({"test": 1}, False), ({"loss": 0.3}, True)])
def test_a_checkpoint_from_after_the_loop_is_kept(bench, metrics, is_the_scores):
    def train(config):
        from ray import tune

        for loss in LOSSES.values():
            tune.report({"loss": loss})
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text("4")
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))

    trial = bench.run(train, score="last")

    assert [(epoch_in(bench, saved), saved.scored, saved.resumable) for saved in trial.checkpoints] == [
        (4, is_the_scores, False)
    ]


def run_a_program_that_logs(bench, root, counted, pauses):
    """`counted` has the names whose rows have a count. `pauses` has the seconds before each row."""
    rows = [
        {name: values[epoch]} | ({"epoch": epoch} if name in counted else {})
        for epoch in LOSSES
        for name, values in (("loss", LOSSES), ("latency", LATENCIES))
    ]
    lines = [json.dumps(row) for row in [*rows, {"test": 0.7}]]
    source = f"""
        import time
        for line, pause in zip({lines}, {pauses}):
            time.sleep(pause)
            with open("log.jsonl", "a") as log:
                print(line, file=log)
    """
    write(root, {"train.py": source})
    command = {"run": "python train.py", "metrics": {"jsonl": "log.jsonl"}}
    return bench.run(held(root, command=command), objective=FAST_ENOUGH)


@pytest.mark.parametrize(
    ("counted", "pauses"),
    [(("loss", "latency"), [0.3] * 9), (("loss", "latency"), [0] * 7 + [0.6, 0]), ((), [0.3] * 9)],
    ids=["each row late", "the last row late", "no counts"],
)
def test_a_programs_row_after_its_score_is_of_that_epoch_however_late_it_comes(bench, root, counted, pauses):
    trial = run_a_program_that_logs(bench, root, counted, pauses)

    assert {epoch: report.metrics.get("latency") for epoch, report in trial.history.items()} == LATENCIES
    assert (trial.metric("test"), trial.is_infeasible) == (0.7, True)


def test_rows_without_a_count_that_turn_out_to_follow_their_scores_stop_the_search(bench, root):
    trial = run_a_program_that_logs(bench, root, ("loss",), [0] * 9)

    assert (trial.score, [incident.ends_search for incident in trial.incidents]) == (None, ["misread"])
