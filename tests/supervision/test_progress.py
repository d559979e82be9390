from itertools import pairwise

import pytest

from tunekit.model.axis import Axis
from tunekit.model.objective import Objective
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.attempt import AskToSave, Report, Saved
from tunekit.protocol.plan import Rules
from tunekit.reports.given_loop import GivenLoopAdapter
from tunekit.reports.own_loop import OwnLoopAdapter
from tunekit.reports.progress import Progress
from tunekit.supervision.checkpointing import Checkpointing


@pytest.mark.parametrize(
    ("epoch_seconds", "save_seconds", "epochs"),
    [(0.01, 0.4, [1, 2, 3, 4, 5, 6, 7]), (60, 5, [1, 2, 3, 4, 5, 6, 7]), (20, 5, [1, 4, 5])],
)
def test_by_default_a_costly_save_waits_until_it_is_worth_it_or_for_a_new_best(
    tmp_path, epoch_seconds, save_seconds, epochs
):
    rules = Rules(Objective("loss", "min"), Axis(9))
    record, now = TrialRecord(0, rules.objective), 0.0
    progress = Progress(rules, record, record.apply, now)
    adapter, checkpointing = OwnLoopAdapter(progress), Checkpointing(progress, now)

    for loss in [2, 3, 3, 3, 1, 3, 3]:
        now += epoch_seconds
        adapter.take(Report({"loss": loss}), now)
        if checkpointing.should_save(AskToSave(offered=False, possible=True), now, last_chance=False):
            now += save_seconds
            record.apply(checkpointing.saved(Saved(tmp_path, size=0), str(progress.position), now))

    assert [saved.position for saved in record.checkpoints] == epochs


def saves_by_steps(step_seconds, report_every, save_seconds, steps=20_000, loss=lambda step: 1 / step):
    """The times of the saves, and the share of the time that they took."""
    rules = Rules(Objective("loss", "min"), Axis(steps, "step"))
    record, now, times = TrialRecord(0, rules.objective, unit="step"), 0.0, [0.0]
    progress = Progress(rules, record, record.apply, now)
    adapter, checkpointing = GivenLoopAdapter(progress), Checkpointing(progress, now)
    for step in range(1, steps + 1):
        now += step_seconds
        if step % report_every == 0:
            adapter.take(Report({"loss": loss(step)}, step), now)
        if step % report_every == 0 or checkpointing.policy.is_due_by_time(now):
            progress.arrive(step)
            if checkpointing.should_save(AskToSave(offered=False, possible=True), now, last_chance=False):
                now += save_seconds
                record.apply(checkpointing.saved(Saved(None, size=0), str(step), now))
                times.append(now)
    return times, (len(times) - 1) * save_seconds / now


@pytest.mark.parametrize(("report_every", "longest"), [(100, 50), (7200, 600)])
def test_by_steps_a_crash_loses_one_interval_or_ten_minutes(report_every, longest):
    times, _ = saves_by_steps(0.5, report_every, save_seconds=2)

    assert max(after - before for before, after in pairwise(times)) == pytest.approx(longest + 2, abs=1)


def test_by_steps_costly_saves_take_a_tenth_of_the_time_but_each_new_best_is_saved():
    assert 0.09 < saves_by_steps(0.5, report_every=10, save_seconds=30, loss=float)[1] < 0.103
    assert len(saves_by_steps(0.5, report_every=10, save_seconds=30)[0]) == 1 + 2000


def test_a_metric_of_every_step_is_thinned_and_the_objective_is_not():
    rules = Rules(Objective("loss", "min"), Axis(100_000, "step"))
    record = TrialRecord(0, rules.objective, unit="step")
    adapter = GivenLoopAdapter(Progress(rules, record, record.apply, 0.0))

    for step in range(1, 100_001):
        adapter.take(Report({"train_loss": 1.0} | ({"loss": 1 / step} if step % 37 == 0 else {}), step), step)

    assert len(record.scores) == 100_000 // 37
    assert 1000 <= len(record.history) - len(record.scores) <= 1001
