"""A program's files are its checkpoint."""

import json
import os
import shlex
import sys
import tomllib
from types import SimpleNamespace

import pytest
import yaml

from support.bench import losses
from support.sources import contents, experiment, held, write
from tunekit.basics.errors import InputError
from tunekit.experiment.config_file import laid_over
from tunekit.store.folder import SearchFolder
from tunekit.supervision.folder import earlier_files

# It saves every third step, begins anew unless it is told otherwise, and writes down each step that it trains.
TRAINER = """
    import os, sys
    ledger, crash_at = sys.argv[1], int(sys.argv[2])
    step = int(open("out/ckpt").read()) if "--resume" in sys.argv else 0
    os.makedirs("out", exist_ok=True)
    open("out/train.log", "a").close()
    while step < 9:
        if step == crash_at and not os.path.exists(ledger + ".crashed"):
            open(ledger + ".crashed", "w").close()
            if step:
                open("out/sample-of-the-first", "w").close()
            os._exit(3)
        step += 1
        print(step, file=open(ledger, "a"))
        if step % 3 == 0:
            open("out/ckpt", "w").write(str(step))
            print(f"step {step}: loss={10 - step + os.path.exists(ledger + '.crashed')}")
"""


def crashing(bench, root, at, source=TRAINER, **command):
    write(root, {"train.py": source})
    ledger = root.parents[1] / "ledger"
    trial = bench.run(held(root, command={"run": f"python train.py {ledger} {at}", **command}), steps=9)
    return trial, list(map(int, ledger.read_text().split()))


def test_with_resume_a_restart_repeats_no_step(bench, root):
    trial, trained = crashing(bench, root, at=6, resume="--resume")

    assert (trained, losses(trial)) == ([1, 2, 3, 4, 5, 6, 7, 8, 9], {3: 7, 6: 4, 9: 2})
    assert trial.attempt_log.command[-1] == "--resume"


def test_resume_is_not_added_before_anything_is_saved(bench, root):
    trial, trained = crashing(bench, root, at=0, resume="--resume")

    assert (trial.attempts, trained) == (2, [1, 2, 3, 4, 5, 6, 7, 8, 9])
    assert "--resume" not in trial.attempt_log.command


def test_a_program_that_starts_over_has_its_earlier_files_and_scores_set_aside(bench, root):
    trial, _ = crashing(bench, root, at=6)

    assert losses(trial) == {3: 8, 6: 5, 9: 2}
    assert "out/sample-of-the-first" not in contents(bench.folder.workdir(0).path)
    assert (bench.folder.trial(0) / "earlier-1/work/out/sample-of-the-first").exists()


def test_a_model_that_is_saved_just_as_the_earlier_one_is_set_aside_stays(tmp_path, monkeypatch):
    write(tmp_path, {"trials/0/work/model": "old"})
    model = tmp_path / "trials/0/work/model"
    os.utime(model, ns=(0, 1))
    files = earlier_files.EarlierFiles(SearchFolder(tmp_path), SimpleNamespace(id=0, attempts=2))
    files.kept = {model: 1}
    files.watch(None)
    copy = earlier_files.copy_entry
    monkeypatch.setattr(earlier_files, "copy_entry", lambda *paths: (copy(*paths), model.write_text("new")))

    files.set_unused_aside([])
    files.stop_watching()

    assert contents(tmp_path / "trials/0") == {"work/model": "new", "earlier-1/work/model": "old"}


@pytest.mark.parametrize("metrics", [None, {"csv": "other.csv"}], ids=str)
def test_a_log_in_the_working_folder_is_suggested_when_no_score_is_found(bench, root, metrics):
    source = "import os; os.makedirs('logs/version_0'); open('logs/version_0/m.csv', 'w').write('loss')"
    write(root, {"train.py": source, "a.csv": "x"})

    trial = bench.run(held(root, command={"run": "python train.py", "metrics": metrics}), epochs=1)

    said = f"{trial.incidents[0].message} {trial.incidents[0].fix}"
    assert '{csv: "logs/version_*/m.csv"}' in said
    assert "sandbox" not in said


@pytest.mark.parametrize(
    ("change", "command"),
    [(("exist_ok=True", "exist_ok=False"), {}), (("int(open(", "[][1] + int(open("), {"resume": "--resume"})],
    ids=["its folder must be new", "its checkpoint is unreadable"],
)
def test_a_program_that_trips_over_its_files_gets_clean_folders(bench, root, change, command):
    trial, _ = crashing(bench, root, 6, TRAINER.replace(*change), **command)

    assert (trial.status, trial.attempts, losses(trial)) == ("completed", 3, {3: 8, 6: 5, 9: 2})


def test_its_dir_starts_empty_and_it_gets_its_number_and_environment(bench, root):
    source = "import os, sys; assert not os.listdir(sys.argv[1]); print('loss =', os.environ['RUN'] + sys.argv[2])"
    write(root, {"train.py": source})
    command = {"run": "python train.py {dir} {trial}", "env": {"RUN": "{config.x}.{trial}"}}
    code = held(root, command=command, space={"x": 5})

    trials = [bench.run(code, config={"x": 5}, epochs=1) for _ in range(2)]

    assert [trial.score for trial in trials] == [5.0, 5.11]
    assert trials[1].attempt_log.command == [sys.executable, "train.py", str(bench.folder.files(1)), "1"]


@pytest.mark.parametrize("argument", ["", "{config}"])
def test_its_copy_of_the_config_file_has_its_values(bench, root, argument):
    source = """
        import sys, yaml
        settings = yaml.safe_load(open((sys.argv[1:] or ["conf/base.yaml"])[0]))
        print("loss =", settings["optim"]["lr"] * settings["optim"]["scale"], len(sys.argv))
    """
    write(root, {"train.py": source, "conf/base.yaml": "optim: {lr: 0.1, scale: 2}"})
    code = held(root, command={"run": f"python train.py {argument}", "config": "conf/base.yaml"})
    write(root, {"conf/base.yaml": "optim: {lr: 0.1, scale: 7}"})

    trial = bench.run(code, config={"optim": {"lr": 3e-5}}, epochs=1)

    assert (trial.score, bench.folder.made_by(0)) == (6e-5, [])
    assert (root / "conf/base.yaml").read_text() == "optim: {lr: 0.1, scale: 7}"


VALUES = {"a": {"lr": 3e-5, "big": 1e22, "clip": -float("inf")}, "b.name": "no", "c": ["1e3", 'x 3e-05 "é', 2, False]}
LAID = {"a": VALUES["a"] | {"kept": 1.5e-7}, "b": {"name": "no"}, "c": VALUES["c"]}


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("a.yaml", "\ufeffa:\r\n  lr: 1  # Why.\r\n  kept: 1.5e-07\r\n", yaml.safe_load),
        ("a.json", '{"a": {"lr": 1, "kept": 1.5e-7}}', json.loads),
        ("a.json", '{"a": {"lr": 1, "kept": 1.5e-7}}', yaml.safe_load),
        ("a.toml", "[a]\nlr = 1\nkept = 1.5e-7\n", tomllib.loads),
    ],
)
def test_every_value_reads_back_with_its_type(tmp_path, name, text, read):
    (tmp_path / name).write_text(text)

    assert read(laid_over(tmp_path / name, VALUES).decode()) == LAID


def test_the_rest_of_a_yaml_file_stays_as_it_is_written(tmp_path):
    text = "# @package _global_\nlr: 0.5\nflag: 'no'\nsmall: 1e-3\n"
    text += "out: ${oc.env:HOME}\nmodel: !new:Net\n  size: !ref <lr>\n"
    (tmp_path / "a.yaml").write_text(text)

    assert laid_over(tmp_path / "a.yaml", {"lr": 0.25}).decode() == text.replace("0.5", "0.25")


ANCHORS = """
lr: &lr 0.5
size: &size 8
sizes: &sizes [1, 2]
quoted: "0.5"
train: &train {lr: *lr, size: *size, sizes: *sizes, data: {crop: 1, flip: 1}}
same: *train
val: {<<: *train, size: 4}
"""


@pytest.mark.parametrize(
    ("values", "by_hand"),
    [
        ({"lr": 3e-5}, ("&lr 0.5", "&lr 3.0e-5")),
        ({"size": 16}, ("&size 8", "&size 16")),
        ({"sizes": [3]}, ("[1, 2]", "[3]")),
        ({"quoted": 0.25}, ('"0.5"', "0.25")),
        ({"train.lr": 0.25}, ("*lr", "0.25")),
        ({"train.data.crop": 2}, ("crop: 1", "crop: 2")),
        ({"same.data.crop": 2}, ("same: *train", "same: {<<: *train, data: {crop: 2, flip: 1}}")),
        ({"val.data.crop": 2, "val.lr": 1}, ("size: 4", "size: 4, lr: 1, data: {crop: 2, flip: 1}")),
    ],
    ids=str,
)
def test_a_yaml_file_changes_as_in_an_edit_by_hand(tmp_path, values, by_hand):
    (tmp_path / "a.yaml").write_text(ANCHORS)

    assert yaml.safe_load(laid_over(tmp_path / "a.yaml", values)) == yaml.safe_load(ANCHORS.replace(*by_hand))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"command": "echo out-{trail}"}, "use one of {config}, {dir}, {seed}, {trial}, {repeat}, {epochs}"),
        ({"command": "echo {steps}"}, "{steps} is not a known placeholder"),
        ({"command": {"run": "echo", "env": {"A": "{lr}"}}}, "{lr} is not a known placeholder"),
        ({"command": {"run": "echo", "config": "none.yaml"}}, "there is no none.yaml"),
        ({"command": {"run": "echo", "config": "a.ini"}}, "fix: use one of: .yaml"),
        ({"command": {"run": "echo", "config": "b.yaml"}, "space": {"x.0": 2}}, "`x` is a list"),
        ({"command": {"run": "echo", "config": "list.yaml"}}, "it is no mapping"),
        ({"command": {"run": "echo", "config": "a.toml"}, "space": {"x": None}}, "cannot be laid over a.toml"),
        ({"command": {"run": "echo", "config": "a.toml"}, "workdir": "project"}, "pass the program {config}"),
        ({"command": {"run": "echo", "metrics": {"csv": "{seed}.csv"}}, "workdir": "project"}, "each other's"),
        ({"command": {"run": "echo", "metrics": {"csv": "data/log.csv"}}}, "each other's"),
    ],
    ids=str,
)
def test_a_command_that_would_mix_trials_up_is_refused(root, keys, said):
    write(root, {"list.yaml": "- 1", "a.toml": "x = 1", "b.yaml": "x: &x [1]"})

    with pytest.raises(InputError) as refused:
        experiment(root, **keys)

    assert said in str(refused.value)


def test_braces_of_json_and_shells_pass(root):
    words = ['{"a":{"b":1}}', "${dir}", "{a,b}", "{}", "x{3}", "-c", "print(f'{x}')", "awk {print}"]

    command = experiment(root, command=f"echo {shlex.join(words)} {{{{epoch}}}}.ckpt").command

    assert command.line({}, {"dir": "d"}) == ["echo", *words, "{epoch}.ckpt"]


@pytest.mark.usefixtures("warm_server")
@pytest.mark.usefixtures("mlflow_store")
def test_every_view_leads_to_the_winners_files(project):
    source = "import sys; open('model.txt', 'w').write(sys.argv[-1] * 100_000); print('loss =', sys.argv[-1][4:])"
    command = "python train.py --token s3cr3t-value"
    project.write(source, trainable=None, command=command, epochs=1, trials=None, space={"x": {"grid": [2, 1]}})

    checked, done = project.run("check", "exp.yaml").stdout, project.search().stdout

    best = project.status()["best"]
    client, runs = project.assert_mlflow_matches()
    tags = client.get_run(project.status()["mlflow"]["parent_run_id"]).data.tags
    project.run("report", "exp.yaml")
    assert (
        best["checkpoint"] == best["workdir"] == tags["best.workdir"] == str(project.folder.trial(best["id"]) / "work")
    )
    assert contents(project.folder.workdir(best["id"]).path) == {"model.txt": "--x=1" * 100_000}
    assert best["command"] == runs[best["id"]].data.tags["tunekit.command"]
    assert shlex.split(best["command"])[1:] == ["train.py", "--token", "***", "--x=1"]
    assert all(
        f"trials/{best['id']}/work" in text for text in (done, (project.folder.path / "report.html").read_text())
    )
    assert "the program's own files, of 500 kB" in " ".join(checked.split())


def test_a_key_that_the_config_file_has_further_down_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("optim: {lr: 1}")

    with pytest.raises(InputError, match=r"name it `optim\.lr`"):
        laid_over(tmp_path / "a.yaml", {"lr": 2})
    assert yaml.safe_load(laid_over(tmp_path / "a.yaml", {"new": 2})) == {"optim": {"lr": 1}, "new": 2}
