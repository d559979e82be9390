"""Kill or freeze random parts of a search at random moments, steer it meanwhile, and check that it loses nothing."""

import signal
import time
from collections import defaultdict
from itertools import product

from support.parts import find_part
from tunekit.basics.errors import TunekitError
from tunekit.model.events import CheckpointSaved, ConfirmationStarted, Reported, Rewound, StopRequested
from tunekit.store import requests
from tunekit.store.checkpoints import open_checkpoint
from tunekit.store.journal import JournalReader
from tunekit.system import processes
from tunekit.system.clock import wait_until

FAULTS = [
    (part, how)
    for part in ("trial", "supervisor", "sync", "driver", "command")
    for how in (signal.SIGKILL, signal.SIGSTOP)
]
KINDS = list(product(("epochs", "steps"), (False, True)))
"""A search's axis, and whether it has a confirmation."""
SCORES = 9
_TURNS_PER_SCORE = {"epochs": 1, "steps": 10}
_FINALISTS = 2
_ROUNDS_PER_SEARCH = 10
_PATIENCE = 150

# `total` is right only if every restart restores the state of the very turn that it goes on from.
CODE = """
    import os, time

    class Total:
        value = 0

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    def train(config, trial):
        total = Total()
        for turn in trial.AXIS(total=total):
            is_calm = os.path.exists("PROJECT/calm") or os.path.exists(f"PROJECT/calm-{trial.id}")
            time.sleep(0 if is_calm else 0.5 / EVERY)
            total.value += turn
            if turn % EVERY == 0:
                trial.report(loss=config["x"] + 1 / turn, total=total.value)
"""


def draw_faults(generator, rounds):
    """Shuffled decks, so that ten rounds meet every fault."""
    faults = []
    while len(faults) < rounds:
        faults += generator.sample(FAULTS, len(FAULTS))
    return faults[:rounds]


class Chaos:
    """One search, and the faults that it is put through."""

    def __init__(self, project, generator, rounds, axis, confirms):
        self._rounds = min(rounds, _ROUNDS_PER_SEARCH)
        self._trials = 8 * self._rounds
        self._seeds = 2 * self._rounds * confirms
        self._every = _TURNS_PER_SCORE[axis]
        watchdog = {"hang": "4s", "startup": "15s", "shutdown": "5s", "retries": 20}
        self._project = project.write(
            CODE.replace("AXIS", axis).replace("EVERY", str(self._every)),
            **{"epochs": None, axis: SCORES * self._every},
            trials=self._trials,
            watchdog=watchdog,
            concurrency=2,
            confirm={"top": _FINALISTS, "seeds": self._seeds} if confirms else None,
        )
        self._random = generator
        # What the search has said yes to.
        self._added, self._stopped, self._changed = [], set(), {}
        self._recorded = b""
        self._command = project.start(process_group=0)

    def run(self, faults):
        """Takes faults off the list, until this search has had its share or has finished."""
        for number in range(self._rounds):
            if self._seeds and number == (self._rounds + 1) // 2:
                self._go_to_the_confirmation()
            if not self._inject(*faults[0]):
                break
            del faults[0]
        (self._project.root / "calm").touch()
        assert self._command.wait(_PATIENCE) == 0, self._project.output()
        self._check()

    def _inject(self, part, how):
        # The command and the driver exist from the start, so they are also hit while Ray starts.
        time.sleep(self._random.uniform(0, 8 if part in ("command", "driver") else 2))
        victims = []

        def has_victim():
            victims[:] = find_part(self._project, self._command, part)
            return victims

        self._wait(has_victim, f"no {part} to hit")
        self._steer()  # Just before the fault, which must not undo it.
        self._wait(has_victim, f"no {part} to hit")
        if not victims:
            return False
        victim = self._random.choice(victims)
        self._note_journal()
        print(f"{time.strftime('%T')} {how.name} to the {part}, after {len(self._recorded.splitlines())} events")
        processes.send([victim], how)
        if (part, how) == ("command", signal.SIGSTOP):
            time.sleep(self._random.uniform(1, 4))  # Nothing watches the command; this is Ctrl-Z, then `fg`.
            processes.send([victim], signal.SIGCONT)
            return True
        self._wait(lambda: not processes.is_alive(victim), f"the {part} was left frozen")
        if part in ("command", "driver"):
            self._resume(-signal.SIGKILL if part == "command" else 1)
        elif part == "supervisor":
            self._wait_for_every_open_trial()
        return True

    def _steer(self):
        running = [trial.id for trial in self._project.folder.read().trials.values() if trial.status == "running"]
        x, retries = self._random.random(), {"watchdog.retries": self._random.randint(21, 99)}
        for verb in self._random.sample(["add", "stop", "set"], 2) if running else ():
            if verb == "add" and self._request(verb, {"x": x}):
                self._added.append(x)
            elif verb == "stop" and self._request(verb, running[-1]):
                self._stopped.add(running[-1])
            elif verb == "set" and self._request(verb, retries):
                self._changed |= retries

    def _go_to_the_confirmation(self):
        """By a lower budget, so that the other faults hit the confirmation's runs."""
        read = self._project.folder.read

        def has_lowered_the_budget():
            trials = len(read().trials) + 2  # Two may begin before the request arrives.
            if trials < self._trials and self._request("set", {"trials": trials}):
                self._trials = self._changed["trials"] = trials
            return trials >= self._trials

        self._wait(has_lowered_the_budget, "the search took no request")
        for number in range(self._trials):
            (self._project.root / f"calm-{number}").touch()
        self._wait(lambda: read().forks, "the confirmation never began")

    def _request(self, verb, argument):
        """False if the search is starting or ending, or the trial has ended. Then nothing may come of it."""
        try:
            answer = requests.send(self._project.folder, verb, argument, seconds=0.5)
        except TunekitError as error:
            assert "did not answer" not in str(error), self._project.output()  # noqa: PT017
            return False
        print(f"{time.strftime('%T')} {answer}")
        return True

    def _resume(self, expected_status):
        status = self._command.wait(_PATIENCE)
        had_finished = status == 0 and self._project.folder.read().state == "finished"
        assert status == expected_status or had_finished, self._project.output()
        self._note_journal()
        self._command = self._project.start(process_group=0)

    def _wait_for_every_open_trial(self):
        """A trial that keeps losing its supervisor at one epoch is rightly failed."""
        read = self._project.folder.read
        before = {trial.id: trial.epochs for trial in read().trials.values() if not trial.is_final}

        def all_moved():
            trials = read().trials
            return all(trials[number].is_final or trials[number].epochs > was for number, was in before.items())

        self._wait(all_moved, "a trial never went on")

    def _wait(self, condition, complaint):
        in_time = wait_until(lambda: condition() or self._command.poll() is not None, _PATIENCE)
        assert in_time, f"{complaint}\n{self._project.output()}"

    def _note_journal(self):
        journal = self._project.folder.journal
        written = journal.read_bytes() if journal.exists() else b""
        assert written.startswith(self._recorded)
        self._recorded = written[: written.rfind(b"\n") + 1]

    def _check(self):
        self._note_journal()
        status = self._project.status()
        assert status["state"] == "finished"
        trials, runs = status["trials"], status["confirmation_runs"]
        assert [trial["id"] for trial in trials + runs] == list(range(len(trials + runs)))
        events = JournalReader(self._project.folder.journal).read()
        _check_that_nothing_is_reported_twice(events)
        for trial in trials + runs:
            self._check_trial(trial)
        for trial in self._project.folder.read().trials.values():
            for saved in trial.checkpoints:
                open_checkpoint(self._project.folder.locate(saved.path)).release()

        chosen = [trial["config"]["x"] for trial in trials]
        assert [x for x in chosen if x in self._added] == self._added
        assert len([x for x in chosen[self._trials :] if x in self._added]) == len(trials) - self._trials
        assert {event.trial for event in events if isinstance(event, StopRequested)} == self._stopped
        assert (status["changed"], status["queued"]) == (self._changed, 0)

        plans = [event for event in events if isinstance(event, ConfirmationStarted)]
        assert len(plans) == bool(self._seeds)
        for plan in plans:
            self._check_confirmation(status, plan)
        self._project.assert_mlflow_matches(status)

    def _check_trial(self, trial):
        ending = trial["status"], trial["epochs"] == SCORES
        if trial["id"] in self._stopped:  # The request may have come after its last score.
            assert ending in [("completed", True), ("pruned", True), ("pruned", False)], trial
        else:
            assert ending == ("completed", True) or (ending == ("pruned", False) and "confirms" not in trial), trial
        assert trial["history"] == [
            {
                "epoch": count,
                "position": n,
                "metrics": {"loss": trial["config"]["x"] + 1 / n, "total": n * (n + 1) // 2},
            }
            for count, n in enumerate(range(self._every, (trial["epochs"] + 1) * self._every, self._every), 1)
        ]

    def _check_confirmation(self, status, plan):
        trials, runs = status["trials"], status["confirmation_runs"]
        ranked = sorted((trial["score"], trial["id"]) for trial in trials if trial["score"] is not None)
        assert (plan.finalists, len(set(plan.seeds))) == ([number for _, number in ranked[:_FINALISTS]], self._seeds)
        assert sorted((run["confirms"], run["seed"]) for run in runs) == sorted(product(plan.finalists, plan.seeds))
        assert all(run["config"] == trials[run["confirms"]]["config"] for run in runs)
        assert {entry["trial"]: entry["scores"] for entry in status["confirmed"]} == {
            number: [run["score"] for run in runs if (run["confirms"], run["status"]) == (number, "completed")]
            for number in plan.finalists
        }


def _check_that_nothing_is_reported_twice(events):
    """Only a trial that is killed between its first report and its first checkpoint has to start over."""
    positions, with_a_checkpoint = defaultdict(set), set()
    for event in events:
        if isinstance(event, CheckpointSaved):
            with_a_checkpoint.add(event.trial)
        elif isinstance(event, Rewound) and event.trial not in with_a_checkpoint:
            assert len(positions.pop(event.trial, ())) <= 1, event
        elif isinstance(event, Reported):
            assert event.position not in positions[event.trial], event
            positions[event.trial].add(event.position)
