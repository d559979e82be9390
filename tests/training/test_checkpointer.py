"""A checkpoint has the state that gave its score, and a restart gets each rank's state at the end of the epoch."""

import errno
import itertools
import json
import os
import random
import time
from collections import Counter, OrderedDict, defaultdict
from contextlib import suppress

import pytest
from tqdm import tqdm

from support.bench import losses
from tunekit.model.events import CheckpointSaved
from tunekit.store.checkpoints import seal_checkpoint, write_checkpoint
from tunekit.supervision import sealing
from tunekit.system.clock import wait_until
from tunekit.training.state.objects import load_objects, save_states, states_of


def best_state(bench, trial):
    bench.result(trial).restore(state=(state := {}))
    return state


WRAPPERS = {
    "plain": lambda epochs: epochs,
    "tqdm": tqdm,
    "enumerate": lambda epochs: (epoch for _, epoch in enumerate(epochs)),
    "zip": lambda epochs: (epoch for _, epoch in zip(range(2), epochs, strict=False)),
    "islice": lambda epochs: itertools.islice(epochs, 2),
}


@pytest.mark.parametrize("leave", ["break", "return", "raise", "run out"])
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_however_the_loop_is_left_the_best_checkpoint_gave_the_score(bench, wrapper, stored, leave):
    def train(config, trial):
        state, kept = {}, []

        def epochs():
            wrapped = WRAPPERS[wrapper](trial.epochs(state=state))
            kept.extend([wrapped] * stored)
            return wrapped

        def fit():
            with suppress(ZeroDivisionError):
                for epoch in epochs():
                    state["weight"] = epoch
                    trial.report(loss=abs(epoch - 2))
                    state["weight"] = "after the report"
                    trial.report(late=epoch)
                    if (epoch, leave) == (2, "break"):
                        break
                    if (epoch, leave) == (2, "return"):
                        return
                    if (epoch, leave) == (2, "raise"):
                        raise ZeroDivisionError
            state["weight"] = "after the loop"
            trial.report(inner=1)

        fit()
        trial.report(test=7)

    trial = bench.run(train)

    assert (trial.status, trial.summary) == ("completed", {"test": 7} | ({} if leave == "return" else {"inner": 1}))
    assert trial.history[2].metrics == {"loss": 0, "late": 2}
    assert best_state(bench, trial) == {"weight": 2}


def test_a_generator_that_leaves_a_stored_loop_yields_a_summary(bench):
    def train(config, trial):
        bar = tqdm(trial.epochs(state=(state := {})))
        for epoch in bar:
            state["weight"] = epoch
            yield {"loss": -epoch}
            yield {"late": epoch}
            if epoch == 2:
                break
        state.clear()
        yield {"test": 7}

    trial = bench.run(train)

    assert (trial.history[2].metrics, trial.summary) == ({"loss": -2, "late": 2}, {"test": 7})
    assert best_state(bench, trial) == {"weight": 2}


def test_with_next_and_two_scores_in_an_epoch_the_first_score_has_its_state(bench):
    def train(config, trial):
        epochs = trial.epochs(state=(state := {}))
        for _ in range(2):
            state["weight"] = next(epochs)
            trial.report(loss=(loss := -state["weight"]))
            state["weight"] = 9
            trial.report(loss=loss)

    trial = bench.run(train)

    assert (trial.score, best_state(bench, trial)) == (-2, {"weight": 2})


def test_epochs_that_were_listed_beforehand_offer_no_checkpoint(bench):
    def train(config, trial):
        for epoch in list(trial.epochs(state={})):
            trial.report(loss=epoch)

    trial = bench.run(train)

    assert (trial.cause, trial.best_saved()) == ("bad_report", None)


def test_an_uncaught_exception_leaves_no_draft_and_blames_its_epoch(bench):
    def train(config, trial):
        for epoch in tqdm(trial.epochs(state=(state := {}))):
            state["weight"] = epoch
            trial.report(loss=-epoch)
            state["weight"] = 1 / (2 - epoch)

    trial = bench.run(train)

    assert (trial.cause, trial.incidents[0].epoch, trial.best_checkpoint) == ("exception", 2, None)
    assert [path.name[:10] for path in bench.folder.trial(0).glob("checkpoints/*")] == ["epoch-0001"]


def test_a_retry_does_not_resume_from_an_epoch_whose_end_was_not_saved(bench):
    def train(config, trial):
        bar = tqdm(trial.epochs(state=(state := {"steps": 0})))
        for epoch in bar:
            trial.report(loss=-epoch)
            state["steps"] += 1
            if epoch >= 2:
                break
        yield {"steps": state["steps"]}

    trial = bench.run(train, epochs=9)
    assert best_state(bench, trial) == {"steps": 1}
    bench.run(train, resume=trial, epochs=9)

    assert (trial.attempts, trial.epochs, trial.summary) == (2, 2, {"steps": 2})


def by_rank(config, trial):
    data = {"shard": trial.rank, "seen": [], "same": list(range(50))}
    random.seed(trial.rank)
    for epoch in trial.epochs(data=data):
        if config and (epoch, trial.attempt, trial.rank) == (3, 1, config["crash"]):
            os._exit(1)
        if trial.rank == 0:
            trial.report(loss=1 / epoch)
        data["seen"].append(random.random())
    (trial.dir / str(trial.rank)).write_text(json.dumps(data))


@pytest.mark.parametrize("crash", [0, 2])
def test_each_rank_gets_its_own_state_back_without_torch_distributed(bench, crash):
    straight = bench.run(by_rank, ranks=3)
    resumed = bench.run(by_rank, config={"crash": crash}, ranks=3)

    assert (resumed.status, resumed.attempts) == ("completed", 2)
    files = [bench.file(resumed, str(rank)) for rank in range(3)]
    assert files == [bench.file(straight, str(rank)) for rank in range(3)]
    assert len({tuple(json.loads(file)["seen"]) for file in files}) == 3


def test_ranks_restore_their_buffers_and_generators_and_share_the_rest(torch_bench):
    def train(config, trial):
        import torch

        torch.distributed.init_process_group("gloo")
        plain = torch.nn.Sequential(torch.nn.Linear(500, 500), torch.nn.BatchNorm1d(500))
        model = torch.nn.parallel.DistributedDataParallel(plain, broadcast_buffers=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2, 3])
        sampler = torch.Generator().manual_seed(trial.rank)
        for epoch in trial.epochs(model=model, optimizer=optimizer, schedule=schedule, sampler=sampler):
            if config and (epoch, trial.attempt) == (3, 1):
                os._exit(1)
            optimizer.zero_grad()
            model(torch.randn(8, 500, generator=sampler)).pow(3).mean().backward()
            optimizer.step()
            trial.report(loss=-epoch)
            schedule.step()
        (trial.dir / str(trial.rank)).write_text(str([each.sum().item() for each in plain.state_dict().values()]))

    straight, resumed = torch_bench.run(train, ranks=2), torch_bench.run(train, config={"crash": True}, ranks=2)

    files = [torch_bench.file(trial, rank) for trial in (straight, resumed) for rank in "01"]
    assert (resumed.attempts, files[2:]) == (2, files[:2])
    assert files[0] != files[1]
    assert resumed.best_checkpoint.size < 1.1 * 2 * 500 * 500 * 4  # The weights and their momentum, once.


def test_ranks_that_leave_in_different_ways_do_not_wait_for_each_other(torch_bench):
    def train(config, trial):
        import torch

        torch.distributed.init_process_group("gloo")
        state = {}
        bar = tqdm(trial.epochs(state=state)) if trial.rank == 0 else None
        for epoch in trial.epochs(state=state) if bar is None else bar:
            state["weight"] = epoch
            trial.report(loss=-epoch)
            if epoch == 2:
                break
        state.clear()
        torch.distributed.barrier()

    trial = torch_bench.run(train, ranks=2)

    assert (trial.status, trial.incidents, best_state(torch_bench, trial)) == ("completed", [], {"weight": 2})


@pytest.mark.parametrize("trains_after_report", [False, True])
def test_a_sharded_model_that_changes_after_its_report_fails_with_the_fix(torch_bench, trains_after_report):
    def train(config, trial):
        import torch
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo")
        model = fully_shard(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in trial.epochs(model=model, optimizer=optimizer):
            model(torch.ones(4)).sum().backward()
            trial.report({"loss": -epoch} if trains_after_report else {})
            optimizer.step()
            trial.report({} if trains_after_report else {"loss": -epoch})
            if epoch == 2:
                break

    trial = torch_bench.run(train, ranks=2)

    if trains_after_report:
        assert (trial.status, trial.checkpoints) == ("failed", [])
        assert "report after training" in trial.incidents[0].message
    else:
        assert (trial.status, trial.best_checkpoint.position, trial.warnings) == ("completed", 2, [])


@pytest.mark.parametrize("keeps_the_iterator", [False, True])
def test_a_collective_object_without_a_model_leaves_the_score_its_checkpoint(torch_bench, keeps_the_iterator):
    def train(config, trial):
        import torch
        from torch.distributed.optim import ZeroRedundancyOptimizer

        torch.distributed.init_process_group("gloo")
        model, state = torch.nn.Linear(4, 4), {}
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        kept = [trial.epochs(model=model, optimizer=optimizer, state=state)]
        for epoch in kept[0] if keeps_the_iterator else kept.pop():
            if (epoch, trial.attempt) == (2, 1):
                os._exit(1)
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            state["weight"] = epoch
            trial.report(loss=-epoch)
            state["weight"] = None
            if epoch == 2:
                break

    trial = torch_bench.run(train, ranks=2)

    assert (trial.status, trial.warnings, best_state(torch_bench, trial)) == ("completed", [], {"weight": 2})
    assert "restarting from epoch 1" in trial.incidents[0].outcome


def test_a_checkpoint_with_all_random_states_in_one_file_still_resumes(bench):
    def train(config, trial):
        for _ in trial.epochs(state=(state := {})):
            trial.report(loss=state["weight"])
        (trial.dir / str(trial.rank)).write_text(str(random.random()))

    def fill(folder):
        states = [{"python": random.Random(rank).getstate()} for rank in range(2)]
        (folder / "random-state.json").write_text(json.dumps(states))
        (folder / "state.json").write_text('{"weight": 5}')

    trial = bench.run(lambda config: 9, epochs=1)
    folder, size = write_checkpoint(bench.folder.trial(0) / "checkpoints", 1, fill)
    bench.recorder.append(CheckpointSaved(0, 1, bench.folder.as_recorded(folder), size, 0.0, True))
    bench.run(train, resume=trial, ranks=2, epochs=2)

    assert losses(trial) == {1: 9, 2: 5}
    assert [bench.file(trial, rank) for rank in "01"] == [str(random.Random(rank).random()) for rank in range(2)]


def test_a_small_checkpoint_is_synced_while_the_training_goes_on_and_recorded_only_then(bench, monkeypatch):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            (trial.dir / f"began {epoch}").touch()
            trial.report(loss=1 / epoch)
        (trial.dir / "after").write_text(" ".join(os.listdir(trial._session.job.checkpoints)))

    def seal(folder, position):
        assert position == 2 or wait_until((bench.folder.files(0) / "began 2").exists, 30)
        time.sleep(0.05)
        seen.append(([saved.position for saved in bench.recorder.record.trials[0].checkpoints], folder.exists()))
        seal_checkpoint(folder, position)

    seen = []
    monkeypatch.setattr(sealing, "seal_checkpoint", seal)
    trial = bench.run(train, epochs=2)

    assert seen == [([], False), ([1], False)]
    assert trial.history[2].seconds >= 0.05  # The trial's clock ran on.
    assert "epoch-0002" in [name[:10] for name in bench.file(trial, "after").split()]


@pytest.mark.parametrize("position", [1, 2])
def test_a_checkpoint_that_cannot_be_synced_is_not_recorded_and_stops_the_search(bench, monkeypatch, position):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            done.append(epoch)
            trial.report(loss=1 / epoch)

    def sync_folder(path):
        if path.name.startswith(f".epoch-000{position}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("tunekit.store.checkpoints.sync_folder", sync_folder)
    trial = bench.run(train, epochs=2)

    assert [saved.position for saved in trial.checkpoints] == [1] * (position - 1)
    [incident] = trial.incidents
    assert (trial.status, incident.ends_search) == ("interrupted", "disk_full")
    assert "could not be synced" in incident.message


@pytest.mark.parametrize("size", [1, 5_000_000])
def test_what_changes_in_place_after_the_report_reaches_a_restart_and_not_the_best_state(torch_bench, size):
    def train(config, trial):
        import torch

        state = {"weights": torch.zeros(size), "frozen": torch.nn.Parameter(torch.ones(1)), "seen": set()}
        for epoch in trial.epochs(state=state):
            if (epoch, trial.attempt) == (2, 1):
                os._exit(1)
            trial.report(loss=epoch, weight=state["weights"][0].item(), seen=len(state["seen"]))
            state["weights"] += 1
            state["seen"].add(epoch)

    trial = torch_bench.run(train, epochs=2)

    assert trial.history[2].metrics == {"loss": 2, "weight": 1, "seen": 1}
    best = best_state(torch_bench, trial)
    assert (best["weights"][0].item(), best["seen"]) == (0, set())


def test_each_kind_of_dict_comes_back_as_itself(tmp_path):
    def made():
        return {"best": OrderedDict(), "state": {"seen": defaultdict(list), "counts": Counter()}}

    saved, restored = made(), made()
    saved["best"].update(b=1, a=2)
    saved["state"]["seen"]["x"].append(1)
    saved["state"]["counts"]["x"] += 2
    save_states(tmp_path, states_of(saved), saved)

    load_objects(tmp_path, restored)

    assert list(restored["best"].items()) == [("b", 1), ("a", 2)]
    assert restored["state"] == saved["state"]
    assert (restored["state"]["seen"]["new"], restored["state"]["counts"]["new"]) == ([], 0)
