import shutil
from contextlib import closing, contextmanager

import pytest

from tunekit.model.events import AttemptStarted, CheckpointSaved, Reported, SearchStarted, TrialCreated, TrialEnded
from tunekit.store.checkpoints import CheckpointError, open_checkpoint, write_checkpoint
from tunekit.store.folder import SearchFolder
from tunekit.store.recorder import Recorder
from tunekit.store.storage import checkpoints_in, home_in_storage
from tunekit.system.clock import wait_until


def fill(folder):
    (folder / "inner").mkdir()
    (folder / "inner" / "weights").write_text("1234")


@pytest.fixture
def recorder(tmp_path):
    recorder = Recorder(SearchFolder(tmp_path), keep=2)
    recorder.append(SearchStarted({"metric": "loss", "mode": "min"}))
    yield recorder
    recorder.close()


def add_epochs(recorder, number, losses):
    if number not in recorder.record.trials:
        recorder.append(TrialCreated(number, {}, {}, 0))
        recorder.append(AttemptStarted(number, 1))
    for epoch, loss in enumerate(losses, recorder.record.trials[number].epochs + 1):
        recorder.append(Reported(number, 1, epoch, {"loss": loss}))
        home = home_in_storage(recorder.record) or recorder.folder.path
        folder, size = write_checkpoint(checkpoints_in(home, number), epoch, fill)
        recorder.append(CheckpointSaved(number, epoch, recorder.folder.as_recorded(folder), size, 0, True))
    return folder


def on_disk(recorder, number):
    return sorted(int(path.name.split("-")[-2]) for path in checkpoints_in(recorder.folder.path, number).iterdir())


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write_checkpoint(tmp_path, 1, lambda folder: (fill(folder), 1 / 0))

    assert list(tmp_path.iterdir()) == []


def test_damage_of_the_same_size_is_noticed(tmp_path):
    folder, size = write_checkpoint(tmp_path, 1, fill)
    open_checkpoint(folder).release()
    (folder / "inner" / "weights").write_text("1235")

    assert size == 4
    with pytest.raises(CheckpointError, match="inner/weights is not as it was written"):
        open_checkpoint(folder)


def test_retention_is_search_wide(recorder):
    endings = ["completed", "pruned", "completed", "failed", "interrupted"]
    for number, (best, status) in enumerate(zip([3, 2, 1, 0, 4], endings, strict=True)):
        add_epochs(recorder, number, [9, best, 8, 7, 6])
        recorder.append(TrialEnded(number, status, "hung" if status == "failed" else None))
    recorder.close()

    assert [on_disk(recorder, number) for number in range(5)] == [[], [2], [2, 5], [2, 5], [2, 4, 5]]


def test_a_checkpoint_in_use_goes_only_after_its_reader(recorder):
    folder = add_epochs(recorder, 0, [9])
    reader = open_checkpoint(folder)
    add_epochs(recorder, 0, [8, 7, 6])

    assert wait_until(lambda: on_disk(recorder, 0) == [1, 3, 4], 30)
    assert (folder / "inner" / "weights").read_text() == "1234"
    reader.release()
    assert wait_until(lambda: on_disk(recorder, 0) == [3, 4], 30)


@contextmanager
def with_storage(project):
    (path := project / "runs" / "exp").mkdir(parents=True, exist_ok=True)
    with closing(Recorder(SearchFolder(path), keep=2)) as recorder:
        recorder.append(SearchStarted({"name": "x", "metric": "loss", "mode": "min", "storage": f"{project}/store"}))
        yield recorder


def in_storage(project):
    return sorted(int(path.name.split("-")[-2]) for path in project.glob("store/*/trials/0/checkpoints/*"))


def test_a_question_mark_in_a_storage_folder_is_part_of_its_name(tmp_path):
    with with_storage(tmp_path / "why?") as recorder:
        add_epochs(recorder, 0, [9, 8, 7])

    assert in_storage(tmp_path / "why?") == [2, 3]


@pytest.mark.parametrize("left_out", ["nothing", "store"])
def test_a_copy_of_a_project_deletes_nothing_in_the_storage_of_the_original(tmp_path, left_out):
    original, copy = tmp_path / "original", tmp_path / "copy"
    with with_storage(original) as recorder:
        add_epochs(recorder, 0, [9, 8])
        shutil.copytree(original, copy, ignore=shutil.ignore_patterns(left_out))
        add_epochs(recorder, 0, [7])

    with with_storage(copy) as recorder:
        add_epochs(recorder, 0, [6, 5, 4])
        assert wait_until(lambda: in_storage(copy) == [4, 5], 30)

    assert in_storage(original) == [2, 3]
