import pytest

from support.coordination import MemoryJournal, experiment_of, resume
from tunekit.model.events import AttemptStarted, Incident, Reported, TrialEnded
from tunekit.watchdog.diagnoses import is_from_the_environment

INVALID, VANISHED = "ValueError: dim must be divisible by heads", "FileNotFoundError: No such file: 'data.csv'"


class Search:
    def __init__(self, space=None, journal=None, retry_failed=False, **settings):
        self.journal = journal or MemoryJournal()
        search = experiment_of(space, **{"epochs": 2, "trials": 60, "scheduler": "none"} | settings)
        self.coordinator = resume(search, self.journal, retry_failed)

    def start(self):
        if trial := self.coordinator.next_trial():
            self.journal.append(AttemptStarted(trial.id, trial.attempts + 1))
        return trial

    def score(self, trial):
        self.journal.append(Reported(trial.id, 1, trial.epochs + 1, {"loss": 1.0}))

    def end(self, trial, error=None):
        if error:
            incident = Incident(trial.id, 1, "exception", trial.epochs + 1, "epoch", error, signature=error)
            incident.position, incident.is_from_the_environment = trial.position, is_from_the_environment(error)
            self.journal.append(incident)
        else:
            self.score(trial)
        self.journal.append(TrialEnded(trial.id, *(("failed", "exception") if error else ("completed",))))
        self.coordinator.returned(trial)

    def run(self, error_of):
        """One trial after another, for as long as any is given. Returns why it ended, and its trial count."""
        while trial := self.start():
            self.end(trial, error_of(trial))
        return self.coordinator.ending.reason, len(self.journal.record.trials)


def if_indivisible(trial):
    return INVALID if trial.config["dim"] % trial.config["heads"] else None


GRID = {"dim": {"grid": [64, 192]}, "heads": {"grid": [4, 3, 6, 12, 24, 48]}}


def test_five_alike_before_any_success_abort():
    assert Search().run(lambda trial: INVALID) == ("same_failure", 5)


def test_invalid_corners_after_a_success_do_not_abort():
    assert Search(GRID).run(if_indivisible) == ("space", 12)


def test_invalid_corners_do_not_abort_while_a_trial_is_scoring():
    search = Search(GRID)
    search.score(search.start())

    assert search.run(if_indivisible)[1] == 12
    assert search.coordinator.early_ending is None


@pytest.mark.parametrize(("error", "outcome"), [(None, ("space", 12)), (INVALID, ("same_failure", 6))])
def test_it_waits_for_a_trial_that_is_still_in_its_first_epoch(error, outcome):
    search = Search(GRID)
    slow = search.start()
    assert search.run(if_indivisible)[1] == 6
    assert search.coordinator.early_ending is None

    search.end(slow, error)

    assert search.run(if_indivisible) == outcome


def test_a_whole_invalid_row_of_a_grid_does_not_abort():
    space = {"dim": {"grid": [64, 63, 128]}, "lr": {"grid": list(range(20))}}

    assert Search(space).run(lambda trial: INVALID if trial.config["dim"] == 63 else None) == ("trials", 60)


@pytest.mark.parametrize("share", [0.2, 0.5, 0.7])
def test_a_space_that_is_invalid_at_random_seldom_aborts_after_a_success(share):
    def reason(seed):
        search = Search(trials=200, seed=seed)
        return search.run(lambda trial: INVALID if trial.id > 2 and trial.config["x"] < share else None)[0]

    assert [reason(seed) for seed in range(20)].count("same_failure") <= 1


@pytest.mark.parametrize(("error", "failures"), [(VANISHED, 5), ("RuntimeError: no such data set", 10)])
def test_when_the_data_vanishes_midway_the_search_stops_soon_and_can_be_resumed(error, failures):
    search = Search()

    assert search.run(lambda trial: error if trial.id >= 8 else None) == ("same_failure", 8 + failures)
    assert search.coordinator.ending.message == f"the last {failures} trials failed alike: {error}"
    assert Search(journal=search.journal, retry_failed=True).run(lambda trial: None) == ("trials", 60)


def test_a_trial_from_before_the_data_vanished_runs_to_its_end_and_excuses_nothing():
    search = Search()
    search.score(early := search.start())
    assert search.run(lambda trial: VANISHED)[1] == 6
    assert search.coordinator.early_ending is None

    search.end(early)

    assert search.coordinator.early_ending.reason == "same_failure"


def test_a_score_from_before_the_place_of_the_failures_is_no_success():
    search = Search()
    search.score(running := search.start())
    while newer := search.start():
        search.score(newer)
        search.end(running, INVALID)
        running = newer
    search.end(running, INVALID)

    assert (search.coordinator.ending.reason, len(search.journal.record.trials)) == ("same_failure", 6)
