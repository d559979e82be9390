"""What a user does to a search. Each step checks what it alone promises; `User` checks the rest."""

import json
import signal
from itertools import pairwise

import tunekit
from truth.commands import KILLED, call, printed
from truth.ledger import read_journal, read_ledger
from tunekit.basics.errors import TunekitError
from tunekit.store.folder import SearchFolder

STEPS = {}
_LINES_OF_A_TRIAL = 12


def step(weight, is_first=False):
    """`is_first`: whether a search can begin with it."""

    def register(function):
        STEPS[function.__name__] = function, weight, is_first
        return function

    return register


def take_steps(user, names=None):
    for index in range(len(names) if names else user.random.randint(3, 5)):
        weights = {name: weight for name, (_, weight, is_first) in STEPS.items() if index or is_first}
        name = names[index] if names else user.random.choices(list(weights), list(weights.values()))[0]
        user.diary.append(name)
        STEPS[name][0](user)


def _some_line(user, trials=2):
    return user.random.randint(1, trials * _LINES_OF_A_TRIAL)


def _maybe_killed(user):
    return {"lines": _some_line(user)} if user.random.random() < 0.25 else {}


def _make_work(user):
    if user.truth and user.truth.status["state"] == "finished":
        user.case.settings["trials"] = max(user.case.settings["trials"], _configs_tried(user.truth)) + 2
        if "trainings" in user.case.settings:
            user.case.settings["trainings"] += 2


def _configs_tried(truth):
    return sum(not trial.parent for trial in truth.own)


def _arm_faults(user):
    for number in range(user.random.randint(1, 3)):
        kind, position = user.random.choice(["crash", "crash", "raise"]), user.random.randint(0, user.case.length)
        # Three hardware faults in a row would set the only machine aside, so there are two at most.
        if number < 2 and user.case.hardware_faults.random() < 0.3:
            kind = "hardware"
        name = f"{kind}-{position}-{number}"
        (user.case.outside / "faults" / name).touch()
        user.diary.append(f"  fault {name}")


@step(2, is_first=True)
def resume(user):
    user.search()


@step(3, is_first=True)
def kill(user):
    _make_work(user)
    if user.random.random() < 0.3:
        _arm_faults(user)
    user.search(lines=_some_line(user, 2 if user.truth else 4))


@step(2, is_first=True)
def crash(user):
    _make_work(user)
    _arm_faults(user)
    if "watchdog" in user.case.settings:
        (user.case.outside / "faults" / f"hang-{user.random.randint(2, user.case.length)}-9").touch()
    known = set(user.truth.trials if user.truth else ())
    user.search()
    for trial in user.truth.own if user.case.form.can_go_on else ():
        for broken, following in pairwise(trial.attempts if trial.id not in known else ()):
            # A large state may still be on its way to the disk.
            is_saved = (broken.fault_at or 0) > 1 and "large state" not in user.case.traits["habits"]
            assert following.first_position != 1 or not is_saved, f"healthy work was lost: {following.name}"


@step(1, is_first=True)
def break_the_machine(user):
    """Every attempt meets an error of the hardware, until the next command."""
    _make_work(user)
    case = user.case
    for position in range(case.length + 1):
        for number in range(12):
            (case.outside / "faults" / f"hardware-{position}-{number}").touch()
    earlier = len(_journal_lines(case))
    if user.search(**_maybe_killed(user)) == KILLED:
        return
    lines, status = _journal_lines(case)[earlier:], user.truth.status
    if any(each["event"] == "incident" for each in lines):
        assert (status["state"], status["reason"]) == ("aborted", "hardware"), "it did not give the machine up"
        [said] = (each["message"] for each in lines if each.get("kind") == "set_aside")
        assert said in [each["message"] for each in status["warnings"]], "the status lacks the warning"
        assert said in " ".join(user.commands.output.split()), "the terminal lacks the warning"


@step(3, is_first=True)
def interrupt(user):
    """Ctrl-C or SIGTERM comes at any moment."""
    _make_work(user)
    number = signal.SIGINT if user.case.from_python else user.random.choice([signal.SIGINT, signal.SIGTERM])
    before = user.truth
    status = user.search(lines=_some_line(user, 3) + 2, by=number)
    if user.truth.status["state"] != "interrupted":
        return
    assert status == 128 + number, f"the exit status hides the interrupt: {status}"
    for trial in user.truth.trials.values():
        assert trial.has_ended or trial.status == "interrupted", f"it was left {trial.status}: {trial}"
        is_new = not (before and trial.id in before.trials)
        if is_new and trial.heard and not trial.has_ended and user.case.form.can_go_on:
            saved = read_journal(user.case.folder, "checkpoint_saved")
            positions = [each["position"] for each in saved if each["trial"] == trial.id]
            assert trial.heard[-1]["position"] in (*positions, trial.shown["start"]), f"it was not saved: {trial}"


@step(3)
def edit(user):
    """The next step meets it."""
    user.case.versions[user.random.choice(list(user.case.versions))] += 1
    user.case.write()
    if user.random.random() < 0.5:
        _make_work(user)
        user.search(**_maybe_killed(user))


@step(2)
def retry_failed(user):
    user.search(retry_failed=True, **_maybe_killed(user))


@step(1)
def extend(user):
    settings = user.case.settings
    settings["trials"] = max(settings["trials"], _configs_tried(user.truth)) + 1
    user.search()
    if user.truth.status["reason"] == "trials":
        assert _configs_tried(user.truth) >= settings["trials"], "forks or repeats used up the budget"


@step(4)
def raise_length(user):
    for _ in range(user.random.choice([1, 1, 2])):
        before, case = user.truth, user.case
        case.settings[case.axis] += user.random.randint(1, 2)
        if user.random.random() < 0.2:
            _arm_faults(user)
        user.search(**_maybe_killed(user))
        if before.status["reason"] == user.truth.status["reason"] == "trials" and "target" not in case.settings:
            leaders = list(dict.fromkeys(trial.root.id for trial in before.order if trial.status == "completed"))
            longer = [trial for trial in user.truth.own if trial.parent and trial.id not in before.trials]
            forked = [trial.root.id for trial in longer if trial.parent.status == "completed" and not trial.is_mutated]
            wanted = {*leaders[: before.keep], *(before.defaults_ids & set(leaders))}
            assert sorted(forked) == sorted(wanted), f"the wrong trials train longer: {longer}"
            assert {trial.length for trial in longer} <= {case.length}, f"a fork has the wrong length: {longer}"


@step(4)
def confirm(user):
    before, top = user.truth, user.random.randint(1, 3)
    if not before.winner or user.case.has_a_population:
        return
    if user.random.random() < 0.2:
        _arm_faults(user)
    earlier = len(read_journal(user.case.folder, "confirmation_started"))
    status = user.run("confirm", user.case.folder, "--top", top, "--seeds", 2, **_maybe_killed(user))
    user.check(status)
    if status != KILLED:
        # An interrupted trial loses its score when it has to start over under edited code.
        scored = (trial for trial in before.order if user.truth.trials[trial.id].score is not None)
        defaults = user.truth.defaults_ids
        leaders = list(dict.fromkeys(trial.root.id for trial in scored if trial.root.id not in defaults))[:top]
        # Pruned trials that it takes up can cause a second confirmation.
        plans = read_journal(user.case.folder, "confirmation_started")[earlier:]
        first = plans[0]["finalists"] if plans[1:] else user.truth.repeats
        finalists = [user.truth.trials[each].root.id for each in first]
        if any(each.root.id in defaults and user.truth.is_ranked(each) for each in user.truth.own):
            assert defaults <= set(finalists), "the defaults have not joined the confirmation"
        finalists = [each for each in finalists if each not in defaults]
        # A newer trial that might beat a confirmed winner takes the place of a beaten finalist.
        certain = leaders[:1] if before.repeats else leaders
        assert len(finalists) == len(leaders), "the wrong number of finalists"
        assert set(certain) <= set(finalists), "the wrong finalists"


@step(2)
def retrain(user):
    case, winner = user.case, user.truth.winner
    if winner and case.has_a_population:
        _replay(user, winner)
        return
    for _ in range(user.random.choice([1, 2]) if winner else 0):
        x, length = user.random.choice(
            [(winner.x, None), (winner.x, winner.length + 1), (user.random.choice(case.xs), None)]
        )
        changes = ["--set", f"{case.axis}={length}"] if length else []
        changes += ["--set", f"x={x}"] if x != winner.x else []
        takes_the_edit = (x + (length or 0)) % 2 == 0
        status = user.run("retrain", case.folder, "best", *changes, *["--code", "new"] * takes_the_edit)
        assert status in (0, 1), user.commands.output
        folder = case.folder.with_name(f"exp-trial-{winner.id}")
        [shown] = json.loads(printed("status", folder, "--json"))["trials"]
        attempt = read_ledger(case, folder.name)[shown["id"]][-1]
        assert attempt.config == winner.config.replace(f"'x': {winner.x}", f"'x': {x}"), "retrain ran another config"
        assert attempt.version == (case.version if takes_the_edit else user.stored_version), "retrain ran other code"
        if not attempt.fault:
            values = [entry["metrics"]["loss"] for entry in shown["history"] if entry["position"]]
            assert values == [turn["value"] for turn in attempt.turns], "retrain shows another training"
            lengths = [case.last_position(x, each) for each in ([length] if length else [winner.length, case.length])]
            assert len(values) in lengths, "retrain ran another length"


def _replay(user, winner):
    assert user.run("retrain", user.case.folder, "best") in (0, 1), user.commands.output
    ledger = read_ledger(user.case, f"exp-trial-{winner.id}")
    last = json.loads(printed("status", user.case.folder.with_name(f"exp-trial-{winner.id}"), "--json"))["trials"][-1]
    attempt = ledger[last["id"]][-1]
    assert attempt.fault or len(attempt.turns) == user.case.length, "retrain ended early"
    for turn in attempt.turns:
        assert turn["config"] == winner.config_at(turn["position"]), "retrain did not follow the schedule"


@step(3, is_first=True)
def steer(user):
    case, draw = user.case, user.random
    _make_work(user)
    x = draw.choice([each for each in case.xs if not user.truth or each not in user.truth.forbidden_xs])
    verb, rank = draw.choice(["add", "stop", "set"]), draw.randrange(2)
    changes = {"trials": case.settings["trials"] + 1, "concurrency": draw.randint(1, 2), "watchdog.retries": 2}
    harder = case.target(case.settings["mode"], 0.2)
    key, value = ("target", harder) if "target" in case.settings else draw.choice(list(changes.items()))
    requests = {"add": (f"x={x}",), "set": (f"{key}={value}",)}
    accepted, refusals = [], []

    def ask():
        if verb == "stop":
            running = [trial.id for trial in SearchFolder(case.folder).read().trials.values() if not trial.is_final]
            if not running:
                return
            requests["stop"] = (running[rank % len(running)],)
        attempts = len(read_journal(case.folder, "attempt_started"))
        try:
            call(verb, case.folder, *requests[verb])
        except TunekitError as error:
            refusals.append((str(error), attempts))
            return
        accepted.append(verb)
        if verb == "stop":
            user.stopped.add(*requests["stop"])
        if verb == "set" and key == "target":
            user.targets.append(value)
        if verb == "set" and key in case.settings:
            case.settings[key] = value

    known, lines = set(user.truth.trials if user.truth else ()), len(_journal_lines(case))
    user.diary.append(f"  meanwhile {verb}: x={x}, {key}={value}")
    user.search(lines=_some_line(user, 1) + 2, meanwhile=ask)
    for refusal, attempts in refusals:
        if len(read_journal(case.folder, "attempt_started")) > attempts:  # Otherwise the search was at its end.
            _check_a_refusal(user, refusal, requests.get("stop"))
    if accepted:
        event = {"add": "config_queued", "stop": "stop_requested", "set": "settings_changed"}[verb]
        assert event in [each["event"] for each in _journal_lines(case)[lines:]], f"`{verb}` did nothing"
    if accepted == ["add"] and user.truth.status["reason"] == "trials":
        assert x in [trial.x for trial in user.truth.own if trial.id not in known], "the added config did not run"
    if accepted == ["stop"]:
        [stopped] = (user.truth.trials[number] for number in requests["stop"])
        assert stopped.has_ended, f"the stopped trial did not end: {stopped}"


def _journal_lines(case):
    journal = case.folder / "journal.jsonl"
    return [json.loads(line) for line in journal.read_text().split("\n")[:-1]] if journal.exists() else []


def _check_a_refusal(user, refusal, stopped):
    """A request may be refused only if its trial has just ended, or the search has begun to end."""
    truth = user.truth
    if "has ended, as" in refusal:
        assert f"has ended, as {truth.trials[stopped[0]].status}" in refusal
        return
    is_confirming = bool(read_journal(user.case.folder, "confirmation_started"))
    is_a_repeat = stopped and truth.trials[stopped[0]].is_repeat
    is_ending = truth.status["reason"] not in ("trials", "trainings", "plateau", "space") or is_confirming
    assert ("the search is ending" in refusal and is_ending) or is_a_repeat, (
        f"a request was refused for no reason: {refusal}"
    )


@step(2)
def forbid(user):
    """Mostly the winner, or a trial that has yet to end."""
    case, truth = user.case, user.truth
    xs = [
        trial.x
        for trial in [*truth.order[:1], *truth.own]
        if trial.attempts and (trial is truth.winner or not trial.has_ended)
    ]
    x = user.random.choice(xs or case.xs)
    if "space" in case.settings and x != case.settings.get("defaults", {}).get("x"):
        case.settings.setdefault("require", []).append(f"x != {x}")
    if user.random.random() < 0.5:
        _make_work(user)
    user.search(**_maybe_killed(user))


@step(2, is_first=True)
def constrain(user):
    """Mostly near the winner's cost, so that the seed decides."""
    winner = user.truth and user.truth.winner
    cost = winner.heard[-1]["cost"] if winner else 0.7
    user.case.settings["constraints"] = {"cost": {"max": round(cost + user.random.choice([-0.01, 0.01, 0.1]), 3)}}
    if user.random.random() < 0.5:
        _make_work(user)
    user.search(**_maybe_killed(user))


def hand_over(user):
    """`clean` spares the winner and the journal, and `best` and `compare` name that winner."""
    folder, winner = user.case.folder, user.truth and user.truth.winner
    if not winner:
        return

    def kept():
        best = tunekit.load(folder).best
        places = [place for place in (best.dir, best.workdir, best.checkpoint) if place]
        files = [folder / "journal.jsonl", *(file for place in places for file in place.rglob("*"))]
        return best.checkpoint, {file: file.read_bytes() for file in files if file.is_file()}

    before = kept()
    assert user.run("clean", folder, "--keep", 1, "--yes") == 0, user.commands.output
    assert kept() == before, "`clean` took something of the winner's"
    assert json.loads(printed("compare", folder, "--json"))["searches"][0]["best"]["id"] == winner.id
    assert json.loads(printed("best", folder, "--format", "json"))["x"] == winner.x
