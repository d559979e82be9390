"""Kill or freeze random parts of a search at random moments, and check that it loses nothing."""

import signal
import time
from collections import Counter

from support.parts import find_part
from tunekit.spec.events import Reported
from tunekit.store.journal import JournalReader
from tunekit.system import processes
from tunekit.system.clock import wait_until

FAULTS = [
    (part, how)
    for part in ("trial", "supervisor", "sync", "driver", "command")
    for how in (signal.SIGKILL, signal.SIGSTOP)
]
EPOCHS = 9
_ROUNDS_PER_SEARCH = 10
_PATIENCE = 150

# `total` is right only if every restart restores the state of the very epoch that it goes on from.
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
        for epoch in trial.epochs(total=total):
            time.sleep(0 if os.path.exists("calm") else 0.5)
            total.value += epoch
            trial.report(loss=config["x"] + 1 / epoch, total=total.value)
"""


def draw_faults(generator, rounds):
    """Shuffled decks, so that ten rounds meet every fault."""
    faults = []
    while len(faults) < rounds:
        faults += generator.sample(FAULTS, len(FAULTS))
    return faults[:rounds]


class Chaos:
    """One search, and the faults that it is put through."""

    def __init__(self, project, generator, rounds):
        self._rounds = min(rounds, _ROUNDS_PER_SEARCH)
        self._trials = 8 * self._rounds
        watchdog = {"hang": "4s", "startup": "15s", "shutdown": "5s", "retries": 20}
        self._project = project.write(CODE, epochs=EPOCHS, trials=self._trials, watchdog=watchdog, concurrency=2)
        self._random = generator
        self._recorded = b""
        self._command = project.start(process_group=0)

    def run(self, faults):
        """Takes faults off the list, until this search has had its share or has finished."""
        for _ in range(self._rounds):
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
        assert [trial["id"] for trial in status["trials"]] == list(range(self._trials))
        events = JournalReader(self._project.folder.journal).read()
        reports = Counter((event.trial, event.epoch) for event in events if isinstance(event, Reported))
        assert set(reports.values()) == {1}
        for trial in status["trials"]:
            assert (trial["status"], trial["epochs"] == EPOCHS) in [("completed", True), ("pruned", False)], trial
            assert trial["history"] == [
                {
                    "epoch": n,
                    "position": n,
                    "metrics": {"loss": trial["config"]["x"] + 1 / n, "total": n * (n + 1) // 2},
                }
                for n in range(1, trial["epochs"] + 1)
            ]
        self._project.assert_mlflow_matches(status)
