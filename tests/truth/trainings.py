"""Each score belongs to one training, which got the recorded config and whose state can be loaded."""

import json
from pathlib import Path

import pytest

from truth.case import BY_HAND, as_in_the_ledger


def check_trainings(truth, result, user):
    written = {file.name: file.read_text() for file in (truth.case.root / "out").iterdir()}
    assert written == {"latest.json": BY_HAND}, "a trial wrote into the project"
    for trial in truth.trials.values():
        _check_config(truth, trial, result)
        _check_training(truth, trial, user)
        _check_ending(truth, trial, user)
        if trial.status != "failed":
            assert trial.shown["score"] == pytest.approx(trial.mean), f"a wrong score: {trial}"
            assert trial.shown["repeats"] == pytest.approx(trial.scores), f"wrong repeats: {trial}"
        _check_model(truth, trial, result)
    seeds = {(run.shown["repeat"], run.shown["seed"]) for trial in truth.own for run in trial.raced}
    seeds |= {(0, trial.shown["seed"]) for trial in truth.own if "repeats" in truth.case.settings}
    assert len(seeds) == len(dict(seeds)) == len({seed for _, seed in seeds}), f"configs met other seeds: {seeds}"
    runs = [run for own in truth.repeats.values() for run in own if run.heard and run.id not in user.retried]
    assert len({(run.length, run.heard[-1]["version"]) for run in runs}) <= 1, f"unequal repeats: {runs}"


def _check_config(truth, trial, result):
    recorded = as_in_the_ledger(result.trial(trial.id).config)
    for attempt in trial.attempts:
        assert attempt.config in truth.case.configs(trial.x), f"a config outside the space: {attempt.name}"
        assert attempt.config == trial.config, f"its config changed: {attempt.name}"
        assert attempt.config == recorded or not trial.heard, f"not the recorded config: {attempt.name}"
        assert attempt.seed == trial.shown["seed"], f"not the recorded seed: {attempt.name}"
        assert attempt.length in (None, trial.length), f"not the recorded length: {attempt.name}"
    if parent := trial.parent:
        inherited = parent.config.replace(f"'x': {parent.x}", f"'x': {trial.x}") if trial.is_mutated else parent.config
        assert trial.config == inherited, f"not its parent's config: {trial}"
        assert (trial.shown["seed"] == parent.shown["seed"]) != trial.is_repeat, f"a wrong seed: {trial}"


def _check_training(truth, trial, user):
    if not (turns := trial.heard):
        return
    assert [turn["position"] for turn in trial.training] == list(range(1, len(trial.training) + 1)), trial
    if not truth.case.traits["resumes"]:  # What such a program printed just before a kill is lost.
        assert turns == trial.training[: len(turns)], f"the history has a gap: {trial}"
    used = trial.training[: turns[-1]["position"]]
    _check_origins(trial, used)
    assert {turn["length"] for turn in used} <= {None, trial.length}, f"trained for another length: {trial}"
    # --retry-failed is there to go on from a checkpoint after a fix.
    if not _was_retried(trial, user.retried):
        assert len({turn["version"] for turn in used}) == 1, f"trained by two versions of the code: {trial}"


def _check_origins(trial, turns):
    for turn in turns:
        assert (turn["config"], turn["seed"]) == (trial.config_at(turn["position"]), trial.shown["seed"]), trial


def _was_retried(trial, retried):
    return trial.id in retried or bool(trial.parent and not trial.is_repeat and _was_retried(trial.parent, retried))


def _check_ending(truth, trial, user):
    if trial.status == "failed":
        assert any(each.fault for each in trial.attempts), f"failed without a fault: {trial}, {trial.shown['cause']}"
        assert trial.attempts[-1].fault != "hardware", f"failed for a fault of the hardware: {trial}"
        is_curable = trial.attempts[-1].fault in ("crash", "hang") and not truth.case.shares_a_gpu
        curable_faults = sum(each.fault in ("crash", "hang") for each in trial.attempts)
        assert curable_faults > 1 or not is_curable, f"a crash or a hang was not retried: {trial}"
    if trial.status == "completed" and trial.attempts:
        assert trial.attempts[-1].fault not in ("nan", "raise"), f"completed in spite of a fault: {trial}"
    if trial.status == "completed" and not any(truth.loss(trial.score) <= truth.loss(each) for each in user.targets):
        last = truth.case.last_position(trial.x, trial.length)
        assert trial.heard[-1]["position"] == last, f"completed at another length: {trial}"


def _check_model(truth, trial, result):
    if trial.score is None:
        return
    behind_the_score = trial.training[: trial.scored_turn["position"]]
    if trial.status in ("completed", "pruned"):
        latest = json.loads((result.trial(trial.id).workdir / "out" / "latest.json").read_text())
        _check_origins(trial, latest[: trial.shown["last_position"]] if trial.is_mutated else latest)
    if trial.shown["checkpoint"] and truth.case.form.keeps == "checkpoint":
        result.trial(trial.id).restore(state=(state := {}))
        assert state["turns"] == behind_the_score, f"the checkpoint is not the state that gave the score: {trial}"
    if truth.case.form.keeps == "files" and trial.status in ("completed", "pruned"):
        # A program saves every turn over the last, and may run on until it is stopped.
        turns = json.loads(model_file(truth, trial).read_text())["turns"]
        assert turns[: len(behind_the_score)] == behind_the_score, f"its files are another training's: {trial}"
        assert len(turns) <= trial.length, f"its files are a longer training's: {trial}"


def model_file(truth, trial):
    is_in_its_dir = truth.case.files == "{dir}"
    assert trial.shown["checkpoint"] == trial.shown["dir" if is_in_its_dir else "workdir"], f"its checkpoint: {trial}"
    return Path(trial.shown["checkpoint"], "model.json" if is_in_its_dir else "out/model.json")
