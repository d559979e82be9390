import os
import re

import pytest

import tunekit
from support.project import shared_project
from tunekit.system.clock import wait_until

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("causes")]

FAULTY = """\
import os, signal, time

def train(config, trial):
    fault = config["fault"]
    # Before the loop, as a busy machine can take longer over it than `hang` allows.
    ballast = b"x" * 400_000_000 if fault == "oom" else b""
    done = []
    for epoch in trial.epochs(done=done):
        done.append(epoch)
        if epoch == 4 and fault != "timeout":
            break
        if fault == "timeout":
            time.sleep(0.3)
        if fault == "flood":
            print("a flood of output\\n" * 500_000)
        if epoch == 2:
            if fault == "hung":
                time.sleep(3600)
            while fault in ("stale", "oom"):
                trial.heartbeat()
                time.sleep(0.05)
            if fault == "crashed":
                os.kill(os.getpid(), signal.SIGSEGV)
            if fault.startswith("exception"):
                raise ValueError(f"bad shape {trial.id}")
        loss = float("nan") if fault == "diverged" and epoch == 2 else 1 / epoch
        trial.report({"lost" if fault == "bad_report" else "loss": loss, "recall@5": epoch / 10})
"""
CAUSES = ["timeout", "hung", "stale", "diverged", "oom", "crashed", "exception", "bad_report"]


def place(code, text):
    return f"train.py:{next(n for n, line in enumerate(code.splitlines(), 1) if text in line)}"


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    with shared_project(tmp_path_factory.mktemp("causes")) as project:
        project.write(
            FAULTY,
            space={"fault": {"grid": [*CAUSES, "exception again", "flood", "none"]}},
            trials=None,
            epochs=1000,
            scheduler="none",
            concurrency=2,
            resources={"cpu": 0.5},
            watchdog={"hang": "4s", "stale": "6s", "timeout": "18s", "memory": "300MB", "retries": 0},
        )
        done = project.search()
    project.terminal = done.stdout + done.stderr
    project.ended = project.printed_status()
    project.trials = {trial["config"]["fault"]: trial for trial in project.ended["trials"]}
    return project


@pytest.fixture(scope="module")
def runs(search):
    return search.assert_mlflow_matches(search.ended)[1]


@pytest.mark.parametrize("cause", CAUSES)
def test_a_cause_reads_the_same_everywhere(search, runs, cause):
    trial = search.trials[cause]
    assert (trial["status"], trial["cause"]) == ("failed", cause)
    [incident] = trial["incidents"]
    assert incident["cause"] == cause
    assert f"trial {trial['id']} failed: {cause} " in search.terminal
    assert re.split(r"; (?:stuck |raised )?at ", incident["message"])[0] in search.terminal
    run = runs[trial["id"]]
    assert (run.info.status, run.data.tags["tunekit.cause"]) == ("FAILED", cause)
    assert tunekit.load(search.folder.path).incidents.set_index("trial").cause[trial["id"]] == cause


def test_healthy_trials_are_untouched_and_a_failed_one_is_never_best(search):
    assert search.ended["state"] == "finished"
    for trial in (search.trials["none"], search.trials["flood"]):
        assert (trial["status"], trial["attempts"], trial["incidents"]) == ("completed", 1, [])
        assert [entry["metrics"]["loss"] for entry in trial["history"]] == [1, 1 / 2, 1 / 3]
    assert search.ended["best"]["score"] == 1 / 3
    assert f"trial {search.trials['timeout']['id']} had a better score" in search.terminal


def test_a_metric_name_that_mlflow_refuses_is_kept_and_mapped(search, runs):
    trial = search.trials["none"]
    assert trial["history"][-1]["metrics"]["recall@5"] == 0.3
    assert runs[trial["id"]].data.metrics["recall_at_5"] == 0.3


def test_a_flood_of_output_goes_to_a_bounded_log_and_not_to_the_terminal(search):
    assert "a flood of output" not in search.terminal
    logs = list(search.folder.trial(search.trials["flood"]["id"]).glob("output.log*"))
    assert any("a flood of output" in log.read_text() for log in logs)
    assert sum(log.stat().st_size for log in logs) < 18_000_000


def test_explain_groups_trials_that_failed_alike(search):
    text = search.run("explain", "exp.yaml").stdout
    first, second = sorted(search.trials[fault]["id"] for fault in ("exception", "exception again"))
    assert f"2 trials had the same incident ({first}, {second})" in text
    assert text.count("ValueError: bad shape") == 1
    assert f"raised at {place(FAULTY, 'raise ValueError')}" in text
    assert "it never reported `loss`; it reported lost, recall@5" in text
    assert "SIGSEGV" in text


def test_explain_prints_one_trial_with_its_line_fix_and_stacks(search):
    number = search.trials["hung"]["id"]
    text = search.run("explain", search.folder.path, number).stdout
    assert f"trial {number} hung in epoch 2" in text
    assert f"stuck at {place(FAULTY, 'sleep(3600)')}" in text
    assert "fix: " in text
    assert "stacks" in text
    assert "ValueError" not in text
    assert "there is no trial 99" in search.run("explain", search.folder.path, 99, expect=2).stderr


def test_status_lists_every_failed_trial_with_its_cause(search):
    text = search.run("status", "exp.yaml").stdout
    assert "2 completed, 9 failed" in text
    for cause in CAUSES:
        assert re.search(rf"^{search.trials[cause]['id']} .* failed: {cause} ", text, re.MULTILINE), text


def test_a_trial_that_is_silent_now_shows_in_status_and_explain(project):
    code = """\
def train(config, trial):
    done = []
    for epoch in trial.epochs(done=done):
        done.append(epoch)
        if epoch == 2:
            open("PROJECT/gate").read()
        trial.report(loss=1 / epoch)
"""
    os.mkfifo(project.root / "gate")
    search = project.write(code, trials=1, watchdog={"hang": "10m"}, mlflow=False).start()
    project.wait_for(lambda record: record.trials and record.trials[0].epochs == 1)
    assert wait_until(lambda: (project.status()["trials"][0]["live"] or {}).get("silent_for", 0) >= 3, 60)

    status = project.status()
    assert (status["state"], status["trials"][0]["status"]) == ("running", "running")
    assert status["trials"][0]["last_report_age"] >= 2.5
    assert re.search(r"^0 +1/4 +\d.* s ago", project.run("status", "exp.yaml").stdout, re.MULTILINE)
    for arguments in ([], [0]):
        text = project.run("explain", "exp.yaml", *arguments).stdout
        assert "trial 0 is running epoch 2: no progress for " in text
        assert f"now at {place(code, 'gate')}" in text

    (project.root / "gate").write_text("")
    assert search.wait(120) == 0, project.output()
    [trial] = project.status()["trials"]
    assert (trial["status"], trial["attempts"], trial["incidents"]) == ("completed", 1, [])


@pytest.mark.usefixtures("warm_server")
@pytest.mark.usefixtures("mlflow_store")
def test_five_trials_that_fail_alike_abort_the_search_with_that_error(project):
    code = "def train(config, trial):\n    return config['learning_rate']\n"
    output = project.write(code, trials=50, concurrency=1).search(expect=1).stdout
    status = project.status()
    assert (status["state"], status["best"]) == ("aborted", None)
    assert [trial["cause"] for trial in status["trials"]] == ["exception"] * 5
    assert "5 trials failed alike and none succeeded: KeyError: 'learning_rate', at train.py:2" in status["message"]
    assert status["message"] in output
    project.assert_mlflow_matches(status)


@pytest.mark.usefixtures("warm_server")
def test_max_failed_trials_ends_the_search_and_divergence_does_not_count(project):
    code = """
        def train(config, trial):
            for epoch in trial.epochs():
                if trial.id >= 3:
                    raise RuntimeError("broken")
                trial.report(loss=float("inf") if trial.id else 1.0)
    """
    output = project.write(code, trials=50, concurrency=1, max_failed_trials=2, mlflow=False).search(expect=1).stdout
    status = project.status()
    assert [trial["cause"] for trial in status["trials"]] == [None, "diverged", "diverged", "exception", "exception"]
    assert (status["state"], status["reason"], status["best"]["id"]) == ("aborted", "max_failed_trials", 0)
    assert "max_failed_trials is 2" in output


def test_resources_that_the_machine_lacks_are_refused_before_any_trial(project):
    errors = project.write("def train(config, trial): pass", resources={"cpu": 4096}).search(expect=2).stderr
    assert re.search(r"exp.yaml:\d+: resources: one trial needs 4096 CPU, but this machine has \d+ CPU", errors)
    assert "fix: ask for less" in errors
    assert not (project.root / "runs").exists()
