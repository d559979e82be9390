from pathlib import Path

from tunekit.sampling.sampler import Sampler
from tunekit.spec.events import Reported
from tunekit.spec.validation import build_experiment
from tunekit.store.records import TrialRecord


class Reporting(TrialRecord):
    """Gets a report whenever it is read, as it may from its supervisor's thread."""

    def score_at(self, epoch):
        self.history[len(self.history) + 1] = Reported(self.id, 1, len(self.history) + 1, {"loss": 1.0})
        return super().score_at(epoch)


def test_a_trial_may_report_while_the_sampler_reads_it():
    written = {"name": "x", "trainable": "a.b:c", "metric": "loss", "mode": "min", "epochs": 9, "trials": 2}
    experiment = build_experiment(written | {"space": {"x": {"uniform": [0, 1]}}}, Path())
    sampler = Sampler(experiment)
    running = Reporting(0, experiment.objective, draws=sampler.ask(0))
    running.apply(Reported(0, 1, 1, {"loss": 1.0}))

    assert 0 <= sampler.ask(1, [running])["x"] <= 1
    assert len(running.history) > 2
