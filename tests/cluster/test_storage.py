"""Checkpoints in an object store, and files on a node that cannot see the search folder. Neither needs Ray."""

import os

import pytest

from support.bench import losses
from tunekit.basics.errors import InputError
from tunekit.control.file_transfer import FileSender, TrialFiles
from tunekit.experiment.validation import build_experiment
from tunekit.model.events import SearchStarted
from tunekit.store import remote
from tunekit.store.checkpoints import MANIFEST, CheckpointError
from tunekit.store.folder import SearchFolder
from tunekit.store.remote import Remote, reading
from tunekit.store.spool import Logged
from tunekit.store.storage import home_in_storage, sweep_remote

pytestmark = pytest.mark.xdist_group("storage")


@pytest.fixture
def home(s3, tmp_path):
    return Remote(f"s3://bucket/{tmp_path.name}{s3[1]}")


def count_down(config, trial):
    state = {"loss": 0}
    for _ in trial.epochs(state=state):
        state["loss"] -= 1
        trial.report(state)


def fill(folder):
    (folder / "deep").mkdir()
    (folder / "deep" / "a b#?%20é.gz").write_text("weights")


def test_a_checkpoint_comes_back_as_it_was_and_counts_only_with_its_marker(home, tmp_path):
    checkpoint, size = home.write_checkpoint(tmp_path, 3, fill)

    with reading(checkpoint) as folder:
        assert ((folder / "deep" / "a b#?%20é.gz").read_text(), size) == ("weights", 7)
    (checkpoint / MANIFEST).unlink()
    with pytest.raises(CheckpointError, match="it is gone"), reading(checkpoint):
        pass


def test_a_sweep_removes_what_the_journal_does_not_list(home, tmp_path):
    kept, _, unfinished = [(home / "trials/0/checkpoints").write_checkpoint(tmp_path, n, fill)[0] for n in (1, 2, 3)]
    (unfinished / MANIFEST).unlink()

    sweep_remote(home, {kept.uri.partition("?")[0].split("/", 4)[4]})

    assert {file.parts[3][:10] for file in home.files()} == {"epoch-0001"}


def test_a_retry_goes_back_past_a_checkpoint_that_was_damaged_in_the_store(bench, home):
    def train(config, trial):
        state = {"loss": 0}
        for epoch in trial.epochs(state=state):
            if (epoch, trial.attempt) == (4, 1):
                [newest] = [file for file in home.files() if "0003" in str(file) and file.name == "state.json"]
                (home / str(newest)).write_bytes(b'{"loss": 99}')
                os._exit(1)
            state["loss"] -= 1
            trial.report(state)

    trial = bench.run(train, storage=home)

    assert (trial.status, trial.attempts, losses(trial)) == ("completed", 2, {1: -1, 2: -2, 3: -3, 4: -4})
    assert [warning.kind for warning in trial.warnings] == ["damaged_checkpoint"]


def test_what_an_attempt_fetched_is_gone_before_the_next(bench, home):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            with (trial.dir / "fetched").open("a") as file:
                staging = trial._session.job.staging
                print(staging, len(list(staging.glob("*/done.json"))), file=file)
            if epoch == trial.attempt + 1:
                os._exit(1)
            trial.report(loss=1)

    trial = bench.run(train, storage=home, retries=3)

    folders, copies = zip(*map(str.split, bench.file(trial, "fetched").splitlines()), strict=True)
    assert (trial.attempts, max(copies), any(map(os.path.exists, folders))) == (4, "1", False)


def test_after_an_edit_of_the_options_earlier_checkpoints_are_kept_and_reached_the_new_way(bench, home):
    def start(storage):
        bench.recorder.append(SearchStarted(bench.recorder.record.experiment | {"storage": storage}))
        return home_in_storage(bench.recorder.record)

    trial = bench.run(count_down, storage=start(f"{home}&allow_bucket_creation=false"))
    start(home.uri)
    bench.recorder.end_search("finished", "trials", "it has run its trial")

    assert "allow_bucket_creation" not in trial.best_checkpoint.path
    state = {}
    bench.result(bench.folder.read().trials[0]).restore(state=state)
    assert state == {"loss": -4}


def test_an_outage_stops_the_search_and_fails_no_trial(bench, s3):
    def train(config, trial):
        remote._PAUSES = (0.01,)
        count_down(config, trial)

    trial = bench.run(train, storage=Remote(f"s3://no-such-bucket/x{s3[1]}"))

    [incident] = trial.incidents
    assert (trial.status, incident.action) == ("interrupted", "stop_search")
    assert incident.message.startswith("StorageOutage: the storage does not serve s3://no-such-bucket/x/")


@pytest.mark.parametrize(
    ("uri", "words"),
    [("s3://key:secret@bucket/x", "environment"), ("abfs://a/b?sig=secret", "environment"), ("ftp://host/x", "s3, gs")],
)
def test_a_uri_that_cannot_serve_is_refused_without_showing_its_secret(uri, words, tmp_path):
    written = {"name": "x", "trainable": "a.b:c", "metric": "m", "mode": "min", "epochs": 1, "trials": 1}
    with pytest.raises(InputError, match=words) as refusal:
        build_experiment(written | {"storage": uri}, tmp_path)
    assert "secret" not in str(refusal.value)


def test_a_node_sends_each_line_call_and_file_once_however_large(tmp_path):
    node, driver = SearchFolder(tmp_path / "node"), SearchFolder(tmp_path / "driver")
    carrier = FileSender(node, 0, TrialFiles(driver, 0).deliver)
    node.files(0).mkdir(parents=True)
    blob = os.urandom(2_500_000)
    (node.files(0) / "blob").write_bytes(blob)
    with (node.files(0) / "huge").open("wb") as file:
        file.truncate(101_000_000)

    for step, output in enumerate(["one\n", "two\n", "x" * 1_000_000 + "end\n"]):
        with node.log(0).open("a") as log:
            log.write(output)
        node.spool(0).append(Logged(metrics=[("own", 0.5, 0, step)]))
        carrier.send_changes(with_files=True)
        carrier.send_changes()

    log = driver.log(0).read_text()
    assert log.startswith("one\ntwo\n\n[tunekit: output was left out here]\nxxx")
    assert (log.endswith("xend\n"), len(log) < 300_000) == (True, True)
    assert [metric[3] for metric in driver.spool(0).read(0)[0].metrics] == [0, 1, 2]
    assert (driver.files(0) / "blob").read_bytes() == blob
    assert (driver.files(0) / "huge").stat().st_size == 101_000_000


def test_a_storage_folder_that_moved_with_its_project_is_found(tmp_path):
    checkpoint = "store/exp-0a1b2c3d/trials/0/checkpoints/epoch-0001-abcdef"
    (tmp_path / "new" / checkpoint).mkdir(parents=True)
    folder = SearchFolder(tmp_path / "new/runs/exp")

    assert folder.locate(str(tmp_path / "old" / checkpoint)) == tmp_path / "new" / checkpoint
    other = tmp_path / "old" / checkpoint.replace("0a1b", "ffff")
    assert folder.locate(str(other)) == other


def test_each_rank_gets_its_own_state_back_from_the_store(bench, home):
    def train(config, trial):
        data = {"shard": trial.rank, "epochs": 0}
        for epoch in trial.epochs(data=data):
            if (epoch, trial.attempt) == (3, 1):
                os._exit(1)
            trial.report(loss=-epoch)
            data["epochs"] += 1
        (trial.dir / str(trial.rank)).write_text(f"{data['shard']} {data['epochs']}")

    trial = bench.run(train, ranks=2, storage=home)

    assert (trial.attempts, bench.file(trial, "0"), bench.file(trial, "1")) == (2, "0 4", "1 4")
