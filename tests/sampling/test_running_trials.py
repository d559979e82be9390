from pathlib import Path

from tunekit.experiment.validation import build_experiment
from tunekit.model.events import Reported
from tunekit.model.trial_record import TrialRecord
from tunekit.sampling.sampler import Sampler


class Reporting(TrialRecord):
    """Gets a report whenever its scores are read, as it may from its supervisor's thread."""

    is_live = False

    def __getattribute__(self, name):
        if name == "scores" and self.is_live:
            self.is_live = False
            self.apply(Reported(self.id, 1, len(self.history) + 1, {"loss": 1.0}))
            self.is_live = True
        return super().__getattribute__(name)


def test_a_trial_may_report_while_the_sampler_reads_it():
    written = {"name": "x", "trainable": "a.b:c", "metric": "loss", "mode": "min", "epochs": 9, "trials": 2}
    experiment = build_experiment(written | {"space": {"x": {"uniform": [0, 1]}}}, Path())
    sampler = Sampler(experiment)
    running = Reporting(0, experiment.objective, draws=sampler.ask(0))
    running.apply(Reported(0, 1, 1, {"loss": 1.0}))
    running.is_live = True

    assert 0 <= sampler.ask(1, [running])["x"] <= 1
    assert len(running.history) > 1
