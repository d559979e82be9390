"""Every view names the oracle's winner and order."""

import json
import re
from pathlib import Path
from statistics import fmean

import pandas as pd
import pytest

from truth.commands import printed
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import JournalReader
from tunekit.store.live import TRACKING

_SHOWN = 10


def check_views(truth, result):
    ranked = _check_json(truth)
    for check in (_check_result, _check_table, _check_terminal, _check_report, _check_optuna):
        check(truth, result, ranked)
    if truth.case.settings["mlflow"]:
        _check_mlflow(truth, ranked)


def _winner(truth):
    return truth.winner and truth.winner.id


def _shown_score(truth, trial):
    """A finalist is shown with its confirmed mean, and any other trial with its own score."""
    fresh_scores = truth.fresh_scores.get(trial.id)
    return fmean(fresh_scores) if fresh_scores else trial.shown["score"]


def _fields(trial):
    """`_check_json` has held its rank and role against the truth."""
    parent = trial.parent and trial.parent.id
    return {"parent": parent, "length": trial.length, "rank": trial.shown["rank"], "role": trial.shown["role"]}


def _check_json(truth):
    """Returns the ids by rank."""
    status, order = truth.status, [trial.id for trial in truth.order]
    assert (status["best"] and status["best"]["id"]) == _winner(truth), f"a wrong winner: {truth.order}"
    ranks = {trial.shown["rank"]: trial.id for trial in truth.trials.values() if trial.shown["rank"]}
    ranked = [ranks[rank] for rank in range(1, len(ranks) + 1)]
    assert ranked[: len(order)] == order, f"a wrong order: {truth.order}"
    assert set(ranked) == {trial.id for trial in truth.own if truth.is_ranked(trial)}, "the wrong trials are ranked"
    for trial in truth.trials.values():
        gives_its_cost_first = truth.case.form_name == "objective" or "several reports" in truth.case.traits["habits"]
        knows_only_its_cost = gives_its_cost_first and trial.score is None
        is_right = trial.shown["role"] in (truth.role(trial), *(["infeasible"] if knows_only_its_cost else []))
        assert is_right, f"a wrong role: {trial}"
    confirmed = {entry["trial"]: pytest.approx(entry["scores"]) for entry in status["confirmed"]}
    assert truth.fresh_scores == confirmed, "wrong confirmed scores"
    if truth.winner:
        assert status["best"]["score"] == pytest.approx(truth.winner.mean)
        for turn in truth.winner.heard:
            *_, entry = (each for each in status["best"]["schedule"] if each["position"] < turn["position"])
            assert f"'x': {entry['config']['x']}" in turn["config"], "a wrong schedule"
        assert status["best"]["checkpoint"] == truth.winner.shown["checkpoint"]
    return ranked


def _check_result(truth, result, ranked):
    assert (result.best and result.best.id) == _winner(truth), "result.best"
    for trial in truth.trials.values():
        shown, fields = result.trial(trial.id), _fields(trial)
        assert {name: getattr(shown, name) for name in fields} == fields, f"TrialResult: {trial}"
        assert (shown.score, shown.position) == (trial.shown["score"], trial.shown["position"]), f"TrialResult: {trial}"


def _check_table(truth, result, ranked):
    rows = {row["id"]: row for row in result.trials.to_dict("records")}
    assert list(rows) == [trial.id for trial in truth.own], "result.trials"
    for trial in truth.own:
        fields = _fields(trial) | {"score": trial.shown["score"]}
        row = {name: None if pd.isna(value := rows[trial.id][name]) else value for name in fields}
        assert row == fields, f"result.trials: {trial}"


def _check_terminal(truth, result, ranked):
    text = printed("status", truth.folder)
    assert named_best(text) == _winner(truth), f"the terminal's winner:\n{text}"
    if truth.winner:
        headline = re.search(r"^  best +trial \d+, \S+ (\S+)", text, re.MULTILINE)[1]
        assert float(headline) == pytest.approx(_shown_score(truth, truth.winner), rel=1e-3), f"the headline:\n{text}"
    rows = [int(number) for number in re.findall(r"^(\d+) ", text, re.MULTILINE)]
    assert rows[: len(ranked[:_SHOWN])] == ranked[:_SHOWN], f"the terminal's order:\n{text}"


def named_best(summary):
    found = re.search(r"^  best +trial (\d+)", summary, re.MULTILINE)
    return found and int(found[1])


def _check_report(truth, result, ranked):
    page = result.report(truth.case.outside / "report.html").read_text()
    rows = [int(number) for number in re.findall(r"<tr[^>]*><td>(\d+)</td><td><b>", page)]
    assert rows == ranked[:_SHOWN], "the report's order"


def _check_optuna(truth, result, ranked):
    study = result.to_optuna()
    if truth.winner:
        assert study.best_trial.number == truth.winner.id, "to_optuna's winner"
        assert study.best_params["x"] == truth.winner.x, "to_optuna's best_params"
    for trial in truth.own:
        fields, attributes = _fields(trial), study.trials[trial.id].user_attrs
        assert {name: attributes[name] for name in fields} == fields, f"to_optuna: {trial}"


def _check_mlflow(truth, ranked):
    from mlflow import MlflowClient

    tracking = _catch_up(SearchFolder(truth.folder))
    client = MlflowClient(tracking.uri)
    parent = client.get_run(tracking.parent_run_id)
    tags = client.get_experiment(tracking.experiment_id).tags
    view = json.loads(json.loads(tags[f"mlflow.sharedViewState.{parent.data.tags['tunekit.search']}"])["state"])
    order = f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"
    runs = client.search_runs([tracking.experiment_id], view["searchFilter"], order_by=[order])
    roles = {int(run.data.tags["tunekit.trial"]): run.data.tags.get("tunekit.role") for run in runs}
    assert list(roles)[: len(ranked)] == ranked, "MLflow's order"
    assert roles == {number: truth.trials[number].shown["role"] for number in roles}, "MLflow's roles"
    scores = {int(run.data.tags["tunekit.trial"]): run.data.metrics.get("best_loss") for run in runs}
    expected_scores = [_shown_score(truth, truth.trials[number]) for number in ranked]
    assert [scores[number] for number in ranked] == pytest.approx(expected_scores), "MLflow's scores"
    places = [path for name, path in parent.data.tags.items() if name in ("best.dir", "best.workdir")]
    assert all(Path(path).exists() for path in places), "MLflow's folders"
    assert parent.data.tags.get("best.trial") == (truth.winner and str(truth.winner.id)), "MLflow's winner"
    copies = list(Path(parent.info.artifact_uri.removeprefix("file://")).glob("checkpoint-trial-*"))
    checkpoint = truth.winner and truth.case.form.keeps == "checkpoint" and truth.winner.shown["checkpoint"]
    expected = [Path(checkpoint, "state.json").read_text()] if checkpoint else []
    assert [(copy / "state.json").read_text() for copy in copies] == expected, f"MLflow's checkpoints: {copies}"


def _catch_up(folder):
    from tunekit.tracking.pusher import JournalPusher
    from tunekit.tracking.target import Target

    target = Target.of(folder.read().experiment, folder)
    pusher = JournalPusher(folder, target, TRACKING.read(folder.tracking), lambda _: None)
    for event in JournalReader(folder.journal).read():
        pusher.add(event)
    if pusher.record.state == "running":
        pusher.note_driver_death()
    pusher.push()
    TRACKING.write(folder.tracking, pusher.tracking)
    return pusher.tracking
