"""A trial that goes on from an earlier run's files gets a question whose answers work, and nobody else gets it."""

import re

import pytest
from ruamel.yaml import YAML

from support.sources import FORMS, contents, held, many_files, script, write

LOADS_IF_THERE = script(
    "start = float(open('model.json').read()) if os.path.exists('model.json') else 0",
    "open('model.json', 'w').write(str(start + 1))",
    "return start + 1",
)
NUMBERED = """
    import glob, os
    os.makedirs("out", exist_ok=True)
    found = sorted(glob.glob("out/checkpoint-*/state"))
    for epoch in range(int(open(found[-1]).read()) + 1 if found else 1, 5):
        os.mkdir(f"out/checkpoint-{epoch}")
        open(f"out/checkpoint-{epoch}/state", "w").write(str(epoch))
        print(f"epoch {epoch} loss={1 / epoch}")
"""


def answer(text, key):
    """The line of a question, as it would be pasted into the experiment file."""
    return YAML(typ="safe").load(re.search(f"`({key}: .*?)`", text)[1])


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_file_that_is_read_and_then_replaced_stops_the_search_and_leaves_no_score(bench, root, form):
    write(root, {"train.py": LOADS_IF_THERE, "model.json": "40"})

    trial = bench.run(held(root, **form), epochs=1)

    [incident] = trial.incidents
    assert (trial.status, trial.score, incident.ends_search) == ("interrupted", None, "misread")
    assert incident.message.startswith("it read model.json, which was there before the search, and then wrote over")
    assert (root / "model.json").read_text() == "40"


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize(
    "read",
    [
        "os.system('cat weights/last > /dev/null')",
        "import mmap; file = open('weights/last'); mmap.mmap(file.fileno(), 0, prot=1).close(); file.close()",
    ],
    ids=["a shell", "a memory map"],
)
def test_any_kind_of_read_counts_also_beside_much_data_and_over_a_restart(bench, root, read):
    source = f"""
        import os
        def train(config, trial):
            if trial.attempt == 1:
                {read}
            done = []
            for epoch in trial.epochs(done=done):
                done.append(epoch)
                if (trial.attempt, epoch) == (1, 3):
                    os._exit(1)
                trial.report(loss=1 / epoch)
            open("weights/new", "w").close(); os.replace("weights/new", "weights/last")
    """
    write(root, {"train.py": source, "weights/last": "by hand"})
    for name in range(12):
        many_files(root / "images" / str(name), 50)

    trial = bench.run(held(root))

    assert (trial.score, trial.incidents[-1].ends_search) == (None, "misread")


def test_it_is_asked_at_the_first_score_and_not_after_the_training(bench, root):
    source = """
        import time
        def train(config, trial):
            open("model", "rb").read()
            for epoch in trial.epochs():
                open("model", "w").close()
                trial.report(loss=1)
                time.sleep(1000)
    """
    write(root, {"train.py": source, "model": "by hand"})

    assert [incident.ends_search for incident in bench.run(held(root)).incidents] == ["misread"]


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize(
    "lines",
    [
        ["open('model.json', 'w').write('1'); open('model.json').read()", "print('loss = 1')"],
        ["open('model.json').read(); open('tuned.json', 'w')", "print('loss = 1')"],
        ["open('model.json', 'a').write('1')", "print('loss = 1')"],
        ["os.listdir('out'); open('out/2', 'w')", "print('loss = 1')"],
        ["print('loss = 1')", "rows = open('model.json').read(); open('model.json', 'w').write(rows + '1')"],
        ["print('loss = 1'); time.sleep(0.5)", "open('model.json').read(); open('model.json', 'w'); print('saved')"],
    ],
    ids=["written first", "only read", "a log", "the next number", "a table at the end", "a table and a last word"],
)
def test_nobody_else_is_asked(bench, root, lines):
    write(root, {"train.py": "\n".join(["import os, time", *lines]), "model.json": "40", "out/1": "40"})

    trial = bench.run(held(root, command="python train.py"), epochs=1)

    assert (trial.status, trial.incidents) == ("completed", [])


@pytest.mark.usefixtures("warm_server")
@pytest.mark.parametrize(("key", "positions"), [("ignore", 4), ("inputs", 2)])
def test_the_next_of_a_series_is_asked_about_and_each_answer_works(project, key, positions):
    write(project.root, {f"out/checkpoint-{epoch}/state": str(epoch) for epoch in (1, 2)})
    settings = {"trainable": None, "command": {"run": "python train.py"}, "space": None, "trials": 1, "mlflow": False}
    asked = project.write(NUMBERED, **settings).search(expect=1)

    project.write(**settings, **answer(asked.stdout, key)).search()

    assert "it read out/checkpoint-2/state, which was there before the search, and then wrote out/check" in asked.stdout
    [trial] = project.status()["trials"]
    assert (trial["status"], len(trial["history"])) == ("completed", positions)


@pytest.mark.usefixtures("warm_server")
@pytest.mark.parametrize(("key", "scores"), [("ignore", [1, 1, 1]), ("inputs", [1, 2, 2]), ("shared", [1, 3, 4])])
def test_a_shared_file_that_one_trial_wrote_and_the_next_continues_is_asked_about(project, key, scores):
    write(project.root, {"data/set": "rows"})
    source = LOADS_IF_THERE.replace("model.json", "data/model.json")
    settings = {"epochs": 1, "concurrency": 1, "mlflow": False}
    asked = project.write(source, **settings).search(expect=1)
    write(project.root, {"data/model.json": "2" if key == "shared" else "1"})

    project.write(**settings, **answer(asked.stdout, key)).search()

    assert "it read the shared data/model.json, which was written earlier in this search" in asked.stdout
    assert [trial["score"] for trial in project.status()["trials"]] == scores
    assert contents(project.root / "data") == {"set": "rows", "model.json": "4.0" if key == "shared" else "1"}


@pytest.mark.usefixtures("warm_server")
def test_a_score_that_came_from_a_file_is_not_ranked_with_trials_that_lack_it(project):
    write(project.root, {"model.json": "40"})
    source = script("return float(open('model.json').read()) if os.path.exists('model.json') else 0")
    project.write(source, epochs=1, trials=1, mlflow=False).search()

    refused = project.search("--set", "ignore=[model.json]", "--set", "trials=2", expect=2)

    assert "now hides model.json, which trial 0 has read" in refused.stderr


def test_a_trial_that_had_only_read_the_file_starts_over_once_that_is_ignored(bench, root):
    source = """
        import os
        def train(config, trial):
            state = {"start": int(open("model").read()) if os.path.exists("model") else 0}
            for epoch in trial.epochs(state=state):
                trial.report(loss=state["start"] + epoch)
    """
    write(root, {"train.py": source, "model": "40"})
    trial = bench.run(held(root), epochs=1)

    bench.run(held(root, snapshot=root.with_name("later"), ignore=["model"]), epochs=2, resume=trial)

    assert [score.value for score in trial.scores] == [1, 2]
