import pytest

from tunekit.spec.objective import Objective
from tunekit.store.folder import SearchFolder
from tunekit.store.records import TrialRecord
from tunekit.supervision.plan import Rules
from tunekit.supervision.progress import Progress
from tunekit.training.protocol import AskToSave, Report, Saved


@pytest.mark.parametrize(
    ("epoch_seconds", "save_seconds", "epochs"),
    [(0.01, 0.4, [1, 2, 3, 4, 5, 6, 7]), (60, 5, [1, 2, 3, 4, 5, 6, 7]), (20, 5, [1, 4, 5])],
)
def test_by_default_a_costly_save_waits_until_it_is_worth_it_or_for_a_new_best(
    tmp_path, epoch_seconds, save_seconds, epochs
):
    rules = Rules(Objective("loss", "min"), epochs=9)
    record, now = TrialRecord(0, rules.objective), 0.0
    progress = Progress(rules, record, record.apply, now)

    for loss in [2, 3, 3, 3, 1, 3, 3]:
        now += epoch_seconds
        progress.count(Report({"loss": loss}), now)
        if progress.should_save(AskToSave(offered=False, possible=True), now, last_chance=False):
            now += save_seconds
            progress.saved(Saved(tmp_path / str(progress.epoch), size=0), SearchFolder(tmp_path), now)

    assert [saved.epoch for saved in record.checkpoints] == epochs
