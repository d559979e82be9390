"""Hold each scheduler to its rule in the manual, on the values that the ledger has."""

from itertools import count, takewhile
from statistics import fmean, median

import numpy

from truth.ledger import read_journal
from truth.oracle import RULES

_PILOTS_OF_AUTO = 5


def check_pruning(truth, user):
    scheduler = truth.case.scheduler
    if scheduler == "pbt":
        return
    for trial in truth.own:
        if trial.status == "pruned" and trial.id not in user.stopped:
            assert scheduler != "none", f"pruned without a scheduler: {trial}"
            assert trial.id not in truth.defaults_ids, f"the defaults were pruned: {trial}"
            assert not trial.parent, f"a fork was pruned: {trial}"
            assert _was_behind_another(truth, trial), f"pruned though it led throughout: {trial}"
    if _can_be_replayed(truth, user):
        for index, trial in enumerate(truth.own):
            _check_the_verdicts(truth, trial, truth.own[:index])


def _was_behind_another(truth, trial):
    """Whatever a scheduler compares, it cannot prune a trial whose every value beats all that others had by then.

    The verdict may be on an attempt that was killed after it, and then stands for the next.
    """
    position = trial.heard[-1]["position"]
    own = [*trial.heard, *(turn for attempt in trial.attempts for turn in attempt.turns[:position])]
    worst = max(truth.loss(turn["value"]) for turn in own)
    attempts = (attempt for other in truth.trials.values() if other is not trial for attempt in other.attempts)
    return any(truth.loss(turn["value"]) <= worst for attempt in attempts for turn in attempt.turns[:position])


def _can_be_replayed(truth, user):
    """Then the scheduler has seen the trials one after the other, each with the history that it has now."""
    settings, starts = truth.case.settings, read_journal(truth.folder, "search_started")
    is_serial = all(start["experiment"]["concurrency"] == 1 for start in starts)
    is_plain = not (settings.keys() & {"constraints", "require", "target"} or any(each.parent for each in truth.own))
    has_one_length = len({start["era"][0] for start in starts}) == 1
    upsets = ("rewind", "trial_reopened", "settings_changed", "stop_requested")
    is_undisturbed = not any(read_journal(truth.folder, kind) for kind in upsets)
    # A trial that is moved off bad hardware may let a later one go first.
    is_serial &= not any(each["cause"] == "hardware" for each in read_journal(truth.folder, "incident"))
    has_no_gap = all(len(each.heard) == each.heard[-1]["position"] for each in truth.own if each.heard)
    # An `x` below the length may be taken for a trial's own length, and then keeps it from being pruned.
    return is_serial and is_plain and has_one_length and is_undisturbed and has_no_gap and truth.case.xs[0] > 0


def _check_the_verdicts(truth, trial, earlier):
    if trial.status not in ("completed", "pruned") or trial.id in truth.defaults_ids:
        return
    last = len(trial.heard)
    if truth.case.scheduler == "auto":
        if trial.status == "pruned":
            _check_a_pruning_by_auto(truth, trial, earlier)
        return
    stops = {"asha": _asha_stops, "median": _median_stops, "none": lambda *_: False}[truth.case.scheduler]
    # A trial that leaves its loop by itself is complete there, whatever the verdict.
    may_have_left = last in (trial.length, truth.case.stops_at(trial.x))
    for position in range(1, last + (not may_have_left)):
        was_stopped = trial.status == "pruned" and position == last
        assert stops(truth, trial, earlier, position) == was_stopped, f"a wrong verdict at {position}: {trial}"


def _score_by(truth, trial, position):
    return truth.loss(RULES[truth.rule](trial.heard[:position], truth.loss)[0])


def _compared_at(truth, trial, position):
    return truth.loss(trial.heard[position - 1]["value"]) if truth.rule == "best" else _score_by(truth, trial, position)


def _that_reached(position, trials):
    return [trial for trial in trials if len(trial.heard or []) >= position]


def _asha_stops(truth, trial, earlier, position):
    """With a reduction of 2, a trial must be in the better half at a rung, the best quarter one below, and so on."""
    rungs = list(takewhile(lambda rung: rung < trial.length, (2**power for power in count())))
    if position not in rungs:
        return False
    for depth, rung in enumerate(reversed(rungs[: rungs.index(position) + 1]), 1):
        rivals = [_compared_at(truth, other, rung) for other in _that_reached(rung, earlier)]
        if depth == 1:
            own = _compared_at(truth, trial, position)
        else:
            own = min(_compared_at(truth, trial, each) for each in range(1, position + 1))
            rivals.append(_compared_at(truth, trial, rung))
        if rivals and own > numpy.quantile(rivals, 0.5**depth) + 1e-12:
            return True
    return False


def _median_stops(truth, trial, earlier, position):
    def running_mean(other):
        if truth.rule in ("mean", "recent"):
            return _score_by(truth, other, position)
        return fmean(truth.loss(turn["value"]) for turn in other.heard[:position])

    means = [running_mean(other) for other in _that_reached(position, earlier)]
    return len(means) >= 3 and _score_by(truth, trial, position) > median(means) + 1e-12


def _check_a_pruning_by_auto(truth, trial, earlier):
    position = len(trial.heard)
    assert position in (1, 2, 3, 4, 6, 8), f"pruned between two rungs: {trial}"
    assert position <= max(trial.length / 2, 1), f"pruned in its second half: {trial}"
    assert len(earlier) >= _PILOTS_OF_AUTO or position >= 4, f"one of the first trials was pruned early: {trial}"
    leaders = [_score_by(truth, other, position) for other in earlier if other.status == "completed"]
    assert min(leaders) < _score_by(truth, trial, position), f"pruned behind no trial that can win: {trial}"
