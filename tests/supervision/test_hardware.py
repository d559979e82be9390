"""Faults of the hardware in a trial that has no driver, and code that chooses its own GPU."""

import os

import pytest

from tunekit.analysis.wording import headline
from tunekit.model.events import Incident
from tunekit.watchdog.diagnoses import BAD_HARDWARE, diagnose


@pytest.mark.parametrize(
    ("text", "is_hardware"),
    [
        ("CUDA error: uncorrectable ECC error encountered", True),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", True),
        ("CUDA error: all CUDA-capable devices are busy or unavailable", True),
        ("NVRM: GPU has fallen off the bus", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("CUDA error: device-side assert triggered", False),
    ],
)
def test_only_errors_that_no_config_causes_are_the_hardwares(text, is_hardware):
    assert (diagnose("exception", text) is BAD_HARDWARE) == is_hardware


def test_a_process_that_dies_after_a_hardware_error_goes_on_without_a_retry(bench):
    def train(config, trial):
        done = []
        for epoch in trial.epochs(done=done):
            if (epoch, trial.attempt) == (3, 1):
                print("what():  CUDA error: uncorrectable ECC error encountered", flush=True)
                os._exit(1)
            done.append(epoch)
            trial.report(loss=1 / len(done))

    trial = bench.run(train, retries=0)

    assert (trial.status, trial.score) == ("completed", 0.25)
    assert [(each.cause, each.action) for each in trial.incidents] == [("hardware", "restart")]


def test_without_a_driver_the_third_hardware_error_fails_the_trial(bench):
    def train(config, trial):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    trial = bench.run(train)

    assert (trial.cause, trial.attempts, trial.is_failure_of_the_code) == ("hardware", 3, False)


@pytest.mark.parametrize(("chosen", "warnings"), [("0", ["other_gpus"]), ("1", []), ("", [])])
@pytest.mark.parametrize("indent", ["", "    "])
def test_code_that_takes_another_gpu_is_warned(bench, monkeypatch, chosen, warnings, indent):
    code = f"import os\ndef train(config, trial):\n    trial.report(loss=1)\n{indent}"
    (bench.folder.path / "train.py").write_text(code + f"os.environ['CUDA_VISIBLE_DEVICES'] = {chosen!r}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")

    trial = bench.run("train.py:train", gpu=1, epochs=1)

    assert (trial.status, [warning.kind for warning in trial.warnings]) == ("completed", warnings)


@pytest.mark.parametrize(("need", "words"), [("whole_gpu", "ran out of memory"), (None, "is leaking memory")])
def test_a_trial_that_was_crowded_out_is_not_said_to_leak(need, words):
    assert words in headline(Incident(0, 1, "oom", 1, "epoch", "", "restart", need=need))
