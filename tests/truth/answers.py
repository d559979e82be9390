"""The budget holds, `plateau` ends a search only when it should, and the verdict on the defaults is the ledger's."""

from statistics import fmean

import pytest

from truth.ledger import read_journal


def check_answers(truth, result, user):
    assert (result.defaults, result.outlook) == (truth.status["defaults"], truth.status["outlook"])
    for trial in truth.own:
        is_partial = truth.rule == "mean" and trial.shown["score"] is not None and trial.status != "completed"
        assert trial.shown["partial"] == is_partial or trial.id in user.retried or not trial.has_ended, trial
    _check_the_budget(truth, user)
    _check_the_plateau(truth)
    if truth.defaults_ids:
        _check_the_defaults(truth, truth.status["defaults"])


def _check_the_budget(truth, user):
    trainings = truth.case.settings.get("trainings")
    if not trainings or read_journal(truth.folder, "config_queued") or user.retried:
        return  # What the user asks for by hand runs whatever is left.
    charged = [*truth.own, *(run for trial in truth.own for run in trial.raced)]
    charged = [trial for trial in charged if trial.heard and trial.length == trial.root.length]
    run = sum(max(trial.heard[-1]["position"] - trial.shown["start"], 0) / trial.length for trial in charged)
    assert run <= trainings + 1e-9, f"{run} are more than the budget"
    if truth.status["reason"] == "trainings":
        repeats = truth.case.settings.get("repeats", 1)
        assert truth.status["trainings_run"] > trainings - repeats, "it has ended with enough for another config"


def _check_the_plateau(truth):
    if truth.status["reason"] == "plateau" and not truth.repeats:
        later = [trial for trial in truth.own if trial.id > truth.winner.id and not trial.parent]
        assert len(later) >= truth.case.settings["plateau"], "it has ended while it was still gaining"


def _check_the_defaults(truth, shown):
    defaults, winner = truth.trials[shown["trial"]], truth.winner
    assert defaults.root.id == 0
    assert defaults.x in (truth.case.settings["defaults"]["x"], None), f"other defaults have run: {defaults}"
    lengths = [each.length for each in truth.own if each.root.id == 0 and each.status == "completed"]
    if defaults.status != "completed" or not winner or max(lengths) < winner.length:
        assert shown["gain"] is None, f"a gain over unfinished defaults: {shown}"
        return
    finalists = {truth.trials[number].root.id: runs for number, runs in truth.repeats.items()}
    pairs = _on_the_same_seeds(finalists.get(0, []), finalists.get(winner.root.id, []))
    if not pairs and defaults.raced and winner.raced:
        pairs = _on_the_same_seeds([defaults, *defaults.raced], [winner, *winner.raced])
    gains = [truth.loss(old) - truth.loss(new) for old, new in pairs or [(defaults.mean, winner.mean)]]
    assert shown["gain"] == pytest.approx(fmean(gains)), f"a wrong gain: {shown}"
    assert (shown["interval"] is not None) == (len(pairs) > 1 and winner.root.id != 0), f"its interval: {shown}"


def _on_the_same_seeds(ones, others):
    scores = {run.shown["seed"]: run.score for run in ones if run.status == "completed"}
    completed = (run for run in others if run.status == "completed" and run.shown["seed"] in scores)
    return [(scores[run.shown["seed"]], run.score) for run in completed]
