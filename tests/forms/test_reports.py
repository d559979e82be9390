"""Reports are placed as their author meant them, and code that reaches its end is left to finish."""

import math
import os

import pytest

from support.bench import losses
from support.sources import contents, held, write
from tunekit.model.events import Decided, Decision, Reported
from tunekit.protocol.uplink import Interrupt

CSV = {"run": "python train.py", "metrics": {"csv": "metrics.csv"}}


def run_program(bench, root, source, command="python train.py", **settings):
    write(root, {"train.py": source})
    return bench.run(held(root, command=command), **settings)


def test_the_next_epoch_begins_when_a_name_is_reported_again(bench):
    def train(config, trial):
        for epoch in range(1, 5):
            trial.report(train_loss=epoch)
            trial.report(loss=1 / epoch)
            trial.report(rate=epoch / 10)

    trial = bench.run(train)

    assert [report.metrics for report in trial.history.values()] == [
        {"train_loss": epoch, "loss": 1 / epoch, "rate": epoch / 10} for epoch in range(1, 5)
    ]


def scores_after_another_report(config, trial):
    for epoch in range(1, 5):
        trial.report(train_loss=epoch, **({"epoch": epoch} if config["counts"] else {}))
        trial.report(loss=1 / epoch)


@pytest.mark.parametrize("counts", [True, False])
@pytest.mark.parametrize("epoch", [1, 2])
def test_a_trial_that_was_pruned_just_before_a_kill_trains_to_that_score_again(bench, epoch, counts):
    def interrupt_at_the_score(event, uplink):
        if isinstance(event, Reported) and event.position == epoch and "loss" in event.metrics:
            uplink.interrupt = Interrupt(10)

    trial = bench.run(scores_after_another_report, config={"counts": counts}, on_event=interrupt_at_the_score)
    bench.recorder.append(Decided(trial.id, epoch, Decision.PRUNE))
    assert trial.status == "interrupted"

    trial = bench.run(scores_after_another_report, config={"counts": counts}, resume=trial)

    assert (trial.status, trial.position, trial.score) == ("pruned", epoch, 1 / epoch)


def test_a_tuners_scheduler_is_shown_a_score_that_is_not_the_first_report_of_its_epoch(bench):
    bench.run(scores_after_another_report, config={"counts": True})

    assert bench.judged_scores == [1, 1 / 2, 1 / 3, 1 / 4]


def test_code_with_its_own_loop_runs_on_after_its_last_report(bench):
    def train(config, trial):
        for epoch in range(1, 5):
            trial.report(loss=1 / epoch)
        (trial.dir / "model").write_text("saved")
        trial.report(accuracy=0.9)

    trial = bench.run(train)

    assert (trial.status, bench.file(trial, "model"), trial.summary) == ("completed", "saved", {"accuracy": 0.9})


def test_an_endless_loop_is_stopped_at_its_first_report_past_the_end(bench):
    def train(config, trial):
        for epoch in range(1, 1000):
            (trial.dir / "reached").write_text(str(epoch))
            trial.report(loss=1 / epoch)

    trial = bench.run(train)

    assert (trial.status, trial.score, bench.file(trial, "reached"), trial.warnings) == ("completed", 0.25, "5", [])


def test_code_that_is_stopped_as_its_batches_were_counted_is_told_so(bench):
    def train(config, trial):
        for epoch in range(1, 5):
            for batch in range(3):
                trial.report(train_loss=batch)
            trial.report(loss=1 / epoch)

    assert [warning.kind for warning in bench.run(train, epochs=6).warnings] == ["counted_reports"]


def test_a_baseline_does_not_depend_on_the_name_of_the_argument(bench):
    def train(config, t):
        state = {}
        t.report(loss=0.0)
        for epoch in t.epochs(**state):
            t.report(loss=1 / epoch)

    assert bench.run(train).score == 0.25


@pytest.mark.parametrize(("ending", "cause"), [("nan", "diverged"), ("crash", "crashed")])
def test_a_final_value_that_is_not_finite_or_never_comes_fails_the_trial(bench, ending, cause):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            trial.report(loss=1 / epoch)
        return math.nan if ending == "nan" else os._exit(1)

    trial = bench.run(train, score="last")

    assert (trial.status, trial.cause) == ("failed", cause)


def test_the_last_of_several_lines_in_an_epoch_counts_under_last(bench, root):
    source = "for n in range(12): print(f'epoch {n // 3} loss={n}')"

    trial = run_program(bench, root, source, score="last")

    assert (trial.status, trial.score) == ("completed", 11)


def test_a_sentence_that_mentions_the_metric_is_no_report(bench, root):
    source = "print('Monitoring loss: 3 epochs of patience')\nfor n in (1, 2): print(f'epoch {n} loss={n / 10}')"

    assert losses(run_program(bench, root, source, epochs=2)) == {1: 0.1, 2: 0.2}


def test_a_programs_rows_after_its_last_score_are_its_summary(bench, root):
    source = r"open('metrics.csv', 'w').write('epoch,test,loss\n0,,0.5\n1,,0.4\n2,0.66,\n')"

    trial = run_program(bench, root, source, CSV, epochs=2)

    assert (trial.score, trial.summary) == (0.4, {"test": 0.66})


@pytest.mark.parametrize(("score", "expected"), [("best", (None, ["misread"])), ("last", (0.8, []))])
def test_the_last_frame_of_a_bar_stands_only_for_the_last_score(bench, root, score, expected):
    source = "print('Epoch 3/3  ━━━━━━━━ 4/4 0:00:00 9.15it/s train: 0.359')\nprint('      loss: 0.8')"

    trial = run_program(bench, root, source, score=score)

    assert (trial.score, [incident.ends_search for incident in trial.incidents]) == expected


def test_a_program_that_is_killed_in_its_last_save_is_retried(bench, root, tmp_path):
    source = f"""
        import os, time
        for epoch in (1, 2):
            print(f"epoch {{epoch}} loss={{1 / epoch}}", flush=True)
        open("model", "w").write("half")
        if not os.path.exists("{tmp_path}/killed"):
            open("{tmp_path}/killed", "w").close(); time.sleep(0.5); os.kill(os.getpid(), 9)
        open("model", "w").write("whole")
    """

    trial = run_program(bench, root, source, epochs=2)

    assert (trial.status, contents(bench.folder.workdir(trial.id).path)) == ("completed", {"model": "whole"})
