"""A user, who remembers what they have asked for, and checks everything after each command."""

import json

import tunekit
from truth.answers import check_answers
from truth.by_itself import check_against_runs_by_themselves
from truth.commands import INTERRUPTED, KILLED, printed
from truth.history import check_history
from truth.ledger import read_journal
from truth.oracle import Truth
from truth.pruning import check_pruning
from truth.trainings import check_trainings
from truth.views import check_views, named_best


class User:
    def __init__(self, case, commands):
        self.case, self.commands, self.random = case, commands, case.random
        self.truth = None
        self.diary = [f"{case.form_name}, from Python: {case.from_python}, {case.traits}", str(case.settings)]
        self.stored_version = case.version
        self.targets = [case.settings["target"]] if "target" in case.settings else []
        self.stopped, self.retried = set(), set()

    def search(self, retry_failed=False, code=None, **timing):
        """Resumes. After an edit it takes one of the ways that a user has. Returns the exit status."""
        case = self.case
        case.write()
        has_scores = self.truth and any(trial.shown["score"] is not None for trial in self.truth.trials.values())
        if case.version != self.stored_version and has_scores and not (retry_failed or code):
            journal = (case.folder / "journal.jsonl").read_bytes()
            self.diary.append("  search, to be refused")
            assert self.commands.search() == 2, f"a resume after an edit was not refused:\n{self.commands.output}"
            assert (case.folder / "journal.jsonl").read_bytes() == journal, "a refused resume wrote to the journal"
            code = self.random.choice(["old", "new"])
        if retry_failed and self.truth:
            self.retried |= {trial.id for trial in self.truth.trials.values() if trial.status == "failed"}
        starts = len(read_journal(case.folder, "search_started"))
        self.diary.append(f"  search, code {code}, retry_failed {retry_failed}, at line {timing.get('lines')}")
        status = self.commands.search(code, retry_failed, **timing)
        if code != "old" and len(read_journal(case.folder, "search_started")) > starts:
            self.stored_version = case.version
        self.check(status, retry_failed)
        return status

    def run(self, *words, **timing):
        self.diary.append(f"  {' '.join(map(str, words))}, at line {timing.get('lines')}")
        return self.commands.run(*words, **timing)

    def check(self, status, retry_failed=False):
        before, self.truth = self.truth, self.look_at(self.case.folder, status)
        check_history(before, self.truth, self, retry_failed)

    def look_at(self, folder, status):
        output = self.commands.output
        assert status in (0, 1, KILLED, *INTERRUPTED), f"exit status {status}:\n{output}"
        for fault in (self.case.outside / "faults").iterdir():
            fault.unlink()
        truth, result = Truth(self.case, json.loads(printed("status", folder, "--json")), folder), tunekit.load(folder)
        self.diary.append(f"    {truth.status['state']} ({truth.status['reason']}), and the winner is {truth.winner}")
        self.diary += [f"    {line}" for line in map(repr, truth.trials.values()) if f"    {line}" not in self.diary]
        check_trainings(truth, result, self)
        check_against_runs_by_themselves(truth, result)
        check_pruning(truth, self)
        check_answers(truth, result, self)
        check_views(truth, result)
        assert status in INTERRUPTED or status == KILLED or truth.status["state"] != "interrupted", output
        if status in (0, 1):
            is_a_success = truth.winner and truth.status["state"] == "finished" and not truth.lacks_a_seed
            assert (status == 0) == bool(is_a_success), f"exit status:\n{output}"
            assert named_best(output) == (truth.winner and truth.winner.id), f"the last summary's winner:\n{output}"
        return truth
