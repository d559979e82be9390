"""What a command may change, given how the search stood before it."""

import json
import math
from pathlib import Path

from truth.ledger import read_journal
from truth.oracle import RULES

_INELIGIBLE = ("forbidden", "infeasible")
_FIXED = ("status", "cause", "config", "seed", "length", "parent", "position", "history", "attempts")


def check_history(before, after, user, retry_failed):
    _check_ended_trials(before, after, retry_failed)
    _check_new_attempts(before, after, user)
    assert after.status["reason"] not in ("no_checkpoint", "misread"), after.status["message"]
    if after.case.form.keeps == "checkpoint":
        _check_retention(before, after)
        _check_diverged_trials(before, after)
    if after.status["state"] == "finished" and after.status["reason"] in ("trials", "trainings", "plateau", "space"):
        _check_nothing_is_left(after)
        if not after.case.has_a_population and "trainings" not in after.case.settings:
            _check_no_winner_was_pruned(after, user)


def _check_ended_trials(before, after, retry_failed):
    for old in before.trials.values() if before else ():
        new = after.trials[old.id]
        assert new.length == old.length, f"its length changed: {old}"
        was_cut_off = old.attempts and old.attempts[-1].fault_at == 0
        if old.has_ended and not (retry_failed and (old.status == "failed" or was_cut_off)):
            changed = [key for key in _FIXED if old.shown[key] != new.shown[key]]
            changed += ["score"] if old.shown["repeats"][:1] != new.shown["repeats"][:1] else []
            assert not changed, f"an ended trial changed: {changed} of {old}"
            assert new.attempts == old.attempts, f"an ended trial ran again: {old}"


def _check_new_attempts(before, after, user):
    for trial in after.trials.values():
        known = len(before.trials[trial.id].attempts) if before and trial.id in before.trials else 0
        for attempt in trial.attempts[known:]:
            assert attempt.version == user.stored_version, f"it ran the wrong version of the code: {attempt.name}"
            assert not after.is_forbidden(trial), f"a forbidden config ran: {attempt.name}"


def _check_retention(before, after):
    def may_have_led(trial):
        """For a part of this command, while those behind it lost their checkpoints."""
        was_out = before and trial.id in before.trials and before.role(before.trials[trial.id]) == after.role(trial)
        return after.role(trial) in ("replaced", "infeasible") and not was_out

    places = max(after.keep - sum(map(may_have_led, after.own)), 0)
    leaders = [trial for trial in after.order if trial.has_ended][:places]
    if not before or before.fresh_scores != after.fresh_scores:  # The confirmation may have lifted them only now.
        earlier = after.best_first((trial for trial in after.order if trial.has_ended), with_confirmation=False)
        leaders = [trial for trial in leaders if trial in earlier[:places]]
        if before and before.repeats:  # Until then, the earlier confirmation may have had other configs' trials ahead.
            leaders = [trial for trial in leaders if trial is next(each for each in leaders if each.root is trial.root)]
    forks = [trial for trial in after.own if trial.parent and not trial.is_mutated]
    parents = [fork.parent for fork in forks if _held_a_checkpoint_at(after, fork)]
    finalists = [after.trials[each] for each in after.repeats if not _rose_in_a_confirmation(after, each)]
    finalists = [trial for trial in finalists if trial.shown["cause"] != "diverged"]  # These have their own check.
    for trial in [*leaders, *parents, *finalists]:
        is_excused = _had_no_checkpoint(before, trial) or _was_killed_before_saving(after, trial)
        is_excused = is_excused or _was_pruned_during_a_slow_save(after, trial)
        assert trial.shown["checkpoint"] or is_excused or _has_its_last_state(after, trial), (
            f"a checkpoint is lost: {trial}"
        )
    for trial in after.trials.values():
        assert not trial.shown["checkpoint"] or Path(trial.shown["checkpoint"]).is_dir(), f"deleted: {trial}"


def _was_pruned_during_a_slow_save(truth, trial):
    """A score that is not known to be the last may be left unsaved. The trial must then keep an earlier checkpoint."""
    is_slow = "large state" in truth.case.traits["habits"] and truth.case.form_name == "torch"
    has_an_earlier_one = any(truth.folder.glob(f"trials/{trial.id}/checkpoints/*-*"))
    return is_slow and trial.status == "pruned" and truth.rule != "best" and has_an_earlier_one


def _has_its_last_state(truth, trial):
    """If a slow save was left out at the last score, and the code changed its state before a `break`, that is kept."""
    has_left = truth.case.form_name == "torch" and trial.heard[-1]["position"] == truth.case.stops_at(trial.x)
    name = f"trials/{trial.id}/checkpoints/*-{trial.heard[-1]['position']:04}-*"
    return has_left and truth.rule != "best" and any(truth.folder.glob(name))


def _rose_in_a_confirmation(truth, number):
    """It was too far behind to keep its checkpoint, until an earlier confirmation ruled leaders out."""
    plans = read_journal(truth.folder, "confirmation_started")
    removals = [each["serial"] for each in read_journal(truth.folder, "checkpoint_removed") if each["trial"] == number]
    if not (plans[1:] and removals) or number in plans[-2]["finalists"]:
        return False
    return max(removals) < plans[-2]["serial"] and any(map(truth.is_infeasible, truth.own))


def _held_a_checkpoint_at(truth, fork):
    """Whether the parent still had one when this fork was made. Until then it need not have been a leader."""
    [created] = (event["serial"] for event in read_journal(truth.folder, "trial_created") if event["trial"] == fork.id)

    def earlier(kind):
        events = read_journal(truth.folder, kind)
        return [each for each in events if each["trial"] == fork.parent.id and each["serial"] < created]

    def is_gone(saved):
        is_removed = any(each["path"] == saved["path"] for each in earlier("checkpoint_removed"))
        later = [each for each in earlier("rewind") + earlier("trial_reopened") if each["serial"] > saved["serial"]]
        is_rewound = any(
            each.get("from_scratch") or each.get("position", math.inf) < saved["position"] for each in later
        )
        return is_removed or is_rewound

    return not all(map(is_gone, earlier("checkpoint_saved")))


def _was_killed_before_saving(truth, trial):
    reports, saved = (
        [each["serial"] for each in read_journal(truth.folder, kind) if each["trial"] == trial.id]
        for kind in ("report", "checkpoint_saved")
    )
    return not trial.has_ended and max(reports, default=0) > max(saved, default=0)


def _had_no_checkpoint(before, trial):
    """It was once no leader, or a kill came between its report and its checkpoint."""
    old = before and before.trials.get(trial.id)
    return old and not old.shown["checkpoint"] and old.shown["attempts"] == trial.shown["attempts"]


def _check_diverged_trials(before, after):
    """One that was behind the winner of the moment is rightly deleted, so the bar is the best that any has scored."""
    ended = (trial for trial in after.own if trial.status in ("completed", "pruned"))
    losses = [after.loss(score) for trial in ended for score in trial.scores]
    bar = min(losses, default=math.inf)
    for trial in after.own:
        has_trained = trial.heard and trial.scored_turn["position"] > trial.shown["start"]
        if trial.shown["cause"] == "diverged" and has_trained and after.loss(trial.scored_turn["value"]) < bar:
            is_kept = any(loss < bar for loss in _losses_of_its_states(after, trial, folder=trial.id))
            # A fork's best state may be the one that it has inherited, which lies in an ancestor's folder.
            score = after.loss(trial.scored_turn["value"])
            is_kept |= bool(trial.parent) and any(loss <= score for loss in _losses_of_its_states(after, trial, "*"))
            assert is_kept or _had_no_checkpoint(before, trial) or _was_not_saved(after, trial), (
                f"a diverged trial's better checkpoint is lost: {trial}"
            )


def _losses_of_its_states(truth, trial, folder):
    """Returns the loss of each checkpoint of its training in the trials' folders that match `folder`."""
    files = truth.folder.glob(f"trials/{folder}/checkpoints/[!.]*/state.json")
    states = [json.loads(file.read_text())["turns"] for file in files]
    return [truth.loss(turns[-1]["value"]) for turns in states if turns == trial.training[: len(turns)]]


def _was_not_saved(truth, trial):
    """A slow save is left out where no best score calls for it, and one in the background ends with its attempt."""
    started = [each["serial"] for each in read_journal(truth.folder, "trial_reopened") if each["trial"] == trial.id]
    saves = (each for each in read_journal(truth.folder, "checkpoint_saved") if each["trial"] == trial.id)
    positions = [each["position"] for each in saves if each["scored"] and each["serial"] > max(started, default=0)]
    may_be_missing = truth.rule != "best" or "large state" in truth.case.traits["habits"]
    return may_be_missing and trial.scored_turn["position"] not in positions


def _check_nothing_is_left(after):
    unfinished = [trial for trial in after.own if not trial.has_ended and not after.is_forbidden(trial)]
    assert not unfinished, f"the search finished before its trials: {unfinished}"
    if (winner := after.winner) and winner.status == "completed" and not after.repeats:
        has_lost_one = any(run.status != "completed" for run in winner.raced)
        # A config that leads only since `require` or `constraints` has changed may find the budget spent.
        settings = after.case.settings
        is_spent = after.status["trainings_run"] > settings.get("trainings", math.inf) - 1
        has_lost_one |= is_spent and bool(settings.keys() & {"require", "constraints"})
        assert has_lost_one or len(winner.scores) == after.case.settings.get("repeats", 1), f"it lacks seeds: {winner}"


def _check_no_winner_was_pruned(after, user):
    def loss_at(trial, position):
        turns = [turn for turn in trial.heard or [] if turn["position"] <= position]
        if not turns or turns[-1]["position"] < position:
            return None
        return after.loss(RULES["last" if after.rule == "best" else after.rule](turns, after.loss)[0])

    completed = [trial for trial in after.order if trial.status == "completed"]
    fallen = [trial for trial in after.own if trial.status == "failed" or after.role(trial) in _INELIGIBLE]
    for trial in after.order:
        if trial.status == "pruned" and trial.id not in user.stopped:
            position = trial.heard[-1]["position"]
            own, leaders = loss_at(trial, position), [loss_at(each, position) for each in fallen]
            was_behind = any(loss is not None and loss < own for loss in leaders)
            was_ahead = all((loss := loss_at(each, position)) is None or own < loss for each in completed)
            assert not (was_behind and was_ahead), f"pruned behind a leader that fell, and not taken up: {trial}"
