"""Every code block of the manual is run or checked, and every link leads somewhere."""

import ast
import importlib
import inspect
import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import pytest
import typer.main
from ruamel.yaml import YAML

import tunekit
from docs.manual import PAGES, ROOT, anchors_of, blocks_of, leading_blocks_of, prose_of
from support.frameworks import FRAMEWORKS
from support.project import shared_project
from tunekit.cli.main import app
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.reader import read_experiment
from tunekit.model.events import SearchEnded, SearchStarted, TrialCreated
from tunekit.model.objective import Objective
from tunekit.planning import build
from tunekit.protocol.attempt import Code
from tunekit.ray_backend.environment import ray_environment
from tunekit.store.view import SearchView
from tunekit.views.status import status_json

pytestmark = pytest.mark.xdist_group("docs")

HERE = Path(__file__).parent
DOCS = ROOT / "docs"
REFERENCE = DOCS / "command-line-and-api.md"
TUTORIAL = DOCS / "tutorial.md"
_LISTED = prose_of(DOCS / "README.md").partition("## How-to")[2].partition("\n## ")[0]
HOW_TO = [DOCS / name for name in re.findall(r"\]\((.*?)\)", _LISTED)]
COMMAND = typer.main.get_command(app)
NOT_RUN = {"apiVersion: ray.io": "it needs Kubernetes"}
"""By a text that is in the block."""
OTHER_PROGRAMS = {
    "git": "it needs the repository's address",
    "pip": "it needs a package index",
    "ray": "it needs several machines",
    **dict.fromkeys(["sbatch", "srun"], "it needs Slurm"),
    **dict.fromkeys(["cd", "source", ".", "export"], "it is the shell's own"),
}


def kind_of(block):
    """Which test takes this block, or `None`."""
    if any(mark in block.text for mark in NOT_RUN):
        return "not run"
    if block.language == "python" and block.file_name:
        return "file"
    if block.file_name == "config.yaml":  # It is a program's own.
        return "file"
    if block.language == "python":
        patterns = {
            "search": r"tunekit\.(search|start)\(|tune\.Tuner\(",
            "result": r"\bresult\.",
            "tutorial": r"from train import",
            "training": r"\btrial\.|tunekit\.(TorchTrainable|LightningCallback|KerasCallback)",
        }
        return next((kind for kind, pattern in patterns.items() if re.search(pattern, block.text)), None)
    if block.language in ("text", ""):
        return "shell" if re.match(r"tunekit \w", block.text) else None if looks_like_code(block.text) else "output"
    return {"yaml": "yaml", "sh": "shell", "bash": "shell"}.get(block.language)


def looks_like_code(text):
    with suppress(SyntaxError):
        if any(isinstance(node, ast.Call | ast.Import) for node in ast.walk(ast.parse(text))):
            return True
    return bool(re.match(rf"({'|'.join(Experiment.model_fields)}): ", text))


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def each(kind):
    return pytest.mark.parametrize("block", [block for block in BLOCKS if kind_of(block) == kind], ids=str)


def test_no_block_is_left_out():
    kinds = {str(block): kind_of(block) for block in BLOCKS}

    assert [place for place, kind in kinds.items() if kind is None] == [], "label it, or teach `kind_of` to run it"
    assert {"yaml", "shell", "training", "result", "search"} <= set(kinds.values())
    assert [page.name for page in PAGES if "```" in prose_of(page)] == []


def read_as_experiment(text, folder):
    """A fragment is completed with the keys that it lacks."""
    written = YAML(typ="safe").load(text) or {}
    defaults = {"trainable": "train.py:train", "metric": "val_loss", "mode": "min", "epochs": 2, "trials": 100}
    replaced = {key for key, other in [("trainable", "command"), ("epochs", "steps")] if other in written}
    lacking = defaults.keys() - written.keys() - replaced
    (folder / "exp.yaml").write_text(text + "".join(f"{key}: {defaults[key]}\n" for key in lacking))
    (folder / "train.py").write_text("def train(config, trial): ...\ndef objective(trial): ...\n")
    return read_experiment(folder / "exp.yaml")


@each("yaml")
def test_the_reader_takes_a_yaml_block(block, tmp_path, monkeypatch):
    monkeypatch.setenv("CHAT_WEBHOOK", "http://127.0.0.1:1/hook")
    experiment = read_as_experiment(block.text, tmp_path)

    assert experiment.search_space.likely_mistakes == []


def flags_of(command):
    return {flag for option in command.params for flag in option.opts if flag.startswith("--")}


def mistakes_in(call):
    """`call` is a `tunekit` line, or its usage with brackets."""
    call, _, _users_own_command = call.partition(" -- ")
    name = call.split()[1]
    if not name.startswith("--") and name not in COMMAND.commands:
        return [f"{call}: no such command"]
    known = flags_of(COMMAND.commands.get(name, COMMAND)) | {"--help"}
    return [f"{call}: no {flag}" for flag in re.findall(r"(?<![\w-])--[\w-]+", call) if flag not in known]


@each("shell")
def test_a_shell_block_names_real_commands_flags_and_files(block, tmp_path):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in re.split(r"\n|&&", block.text.replace("\\\n", " ")):
        words = shlex.split(re.sub(r"^\s*(\w+=\S+ +)*(exec )?", "", line), comments=True)
        program = Path(words[0]).name or "." if words else None
        if program == "tunekit":
            assert mistakes_in(" ".join(words)) == []
            read_as_experiment("", tmp_path)
            assignments = [words[index + 1] for index, word in enumerate(words) if word == "--set"]
            read_experiment(tmp_path / "exp.yaml", assignments)
        elif program == "make":
            assert {word for word in words[1:] if "=" not in word} <= set(targets)
        elif program in ("python", "python3", "pytest"):
            assert [word for word in words[1:] if word.endswith(".py") and not (ROOT / word).exists()] == []
        else:
            assert program is None or program in OTHER_PROGRAMS, line


def test_the_index_lists_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)\)", prose_of(DOCS / "README.md")))

    assert linked == {page.name for page in DOCS.glob("*.md")} - {"README.md"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_prose_names_real_commands_and_its_links_lead_somewhere(page):
    prose = prose_of(page)
    mistakes = [mistake for call in re.findall(r"`(tunekit [\w-][^`]*)`", prose) for mistake in mistakes_in(call)]
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            mistakes.append(f"{link} leads nowhere")

    assert mistakes == []


def test_the_reference_has_every_command_with_all_its_flags():
    rows = re.findall(r"^\| `tunekit (\w+)([^`]*)`", prose_of(REFERENCE), re.MULTILINE)

    documented = {name: set() for name, _ in rows}
    for name, usage in rows:
        documented[name].update(re.findall(r"--[\w-]+", usage))
    assert documented == {name: flags_of(command) for name, command in COMMAND.commands.items()}


def signature_of(function):
    """Without annotations and `self`."""
    own = [part for name, part in inspect.signature(function).parameters.items() if name != "self"]
    return str(inspect.Signature([part.replace(annotation=part.empty) for part in own])).replace("'", '"')


@pytest.mark.slow
def test_the_reference_has_every_public_name_with_its_signature():
    rows = re.findall(r"^\| (`.*?`) \|", prose_of(REFERENCE).partition("\n## Python\n")[2], re.MULTILINE)
    documented = dict(entry for row in rows for entry in re.findall(r"`([\w.]+)(\([^`]*\))?`", row))

    assert set(tunekit.__all__) <= documented.keys()
    signatures = {name: text for name, text in documented.items() if text}
    assert signatures == {name: signature_of(attrgetter(name)(tunekit)) for name in signatures}


@pytest.fixture
def bench(bench_with):
    return bench_with(*FRAMEWORKS)


def as_training_code(block, folder):
    """Statements that define no training code become the body of a function."""
    source = "".join(f"from stand_ins import {name}\n" for name in block.assumed_names()) + block.text
    if defined := re.search(r"^def (train)\(|^class (\w+)\(tunekit", source, re.MULTILINE):
        name = defined[1] or defined[2]
    else:
        name, source = "train", f"def train(config):\n{textwrap.indent(source, '    ')}"
    (folder / "example.py").write_text(source)
    return Code(folder, f"example.py:{name}", sys_path=(str(HERE),))


@pytest.mark.slow
@each("training")
def test_training_code_runs_as_a_trial(block, bench, tmp_path):
    # The code must fit the experiment that is on its page.
    shown = [
        other.text for other in blocks_of(block.page) if "train.py:train\n" in other.text and "space:" in other.text
    ]
    experiment = read_as_experiment(shown[0] if shown else "space: {lr: 0.01, hidden: 8}\n", tmp_path)
    metric = "eval_loss" if "HuggingFaceCallback" in block.text else experiment.metric
    bench.recorder.append(SearchStarted(build.describe(experiment) | {"metric": metric}))
    length = {"steps": 200} if "trial.steps" in block.text else {"epochs": 2}

    trial = bench.run(
        as_training_code(block, tmp_path),
        config=experiment.search_space.corners()[0],
        objective=Objective(metric, experiment.mode),
        **length,
        ranks=2 if "init_process_group" in block.text else 1,
        spools=True,
    )

    assert (trial.incidents, trial.warnings, trial.status) == ([], [], "completed")
    first, second = trial.scores
    assert first.value != second.value
    assert bool(bench.folder.spool(trial.id).read(0)[0].metrics) == ("mlflow.log_metric" in block.text)


@pytest.fixture
def searched(bench, tmp_path, monkeypatch):
    """A search of the first example in training-code.md, as `runs/exp` in the working directory."""
    space = "space: {lr: {loguniform: [1e-4, 1e-1]}, hidden: {choice: [4, 8]}}\nmlflow: false\n"
    experiment = read_as_experiment(space, tmp_path)
    code = as_training_code(blocks_of(DOCS / "training-code.md")[0], tmp_path)
    bench.recorder.append(SearchStarted(build.describe(experiment)))
    for number, config in enumerate([{"lr": 0.1, "hidden": 4}, {"lr": 0.001, "hidden": 8}]):
        bench.recorder.append(TrialCreated(number, config, config | {"hidden": str(config["hidden"])}, seed=number))
        trial = bench.recorder.record.trials[number]
        bench.run(code, config=config, resume=trial, objective=experiment.objective, epochs=2)
    bench.recorder.append(SearchEnded("finished", "trials", "it has run its 2 trials"))
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "exp").symlink_to(bench.folder.path)
    monkeypatch.chdir(tmp_path)
    return bench.folder.path


@pytest.mark.slow
@each("result")
def test_code_that_uses_a_result_runs(block, searched):
    stand_ins = importlib.import_module("docs.stand_ins")
    names = {name: getattr(stand_ins, name) for name in block.assumed_names() if name != "result"}
    names["result"] = tunekit.load(searched)

    exec(compile(block.text, str(block), "exec"), names)

    best = names["result"].best
    if ".restore(" in block.text:
        assert stand_ins.evaluate(names["model"]).item() == pytest.approx(best.score)
    assert best.status == "completed"


@pytest.mark.slow
def test_the_reference_has_every_field_of_the_status_json(searched):
    section = prose_of(REFERENCE).partition("## Status as JSON")[2].partition("\n## ")[0]
    tables = [re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE) for table in section.split("| Field")[1:]]
    status = status_json(SearchView.read(searched))

    assert [set(re.findall(r"\w+", " ".join(rows))) for rows in tables] == [set(status), set(status["trials"][0])]


def documented_attributes():
    """By class: from its rows in the reference, and from wherever a page names one of an object called as usual."""
    found = {"Result": set(), "TrialResult": set(), "RunningSearch": set(), "Trial": set()}
    usual = {"result": "Result", "best": "TrialResult", "running": "RunningSearch", "trial": "Trial"}
    for page in PAGES:
        text = page.read_text("utf-8")
        if page.stem == "from-optuna":  # Its `trial` is Optuna's.
            text = text.replace("trial.", "")
        # A tag such as `best.trial` is MLflow's.
        text = re.sub(r"(?m)^\| `best\.trial`.*", "", text)
        for owner, name in re.findall(rf"(?<![\w/-])(?=({'|'.join([*found, *usual])})\.(?!md\b)([a-z_]+))", text):
            found[usual.get(owner, owner)].add(name)
        for owner, cell in re.findall(rf"(?m)^\| `({'|'.join([*found, 'trial'])})\.(.*?) \|", text):
            found[usual.get(owner, owner)].update(re.findall(r", `(\w+)`", cell))
    return found


@pytest.mark.slow
def test_every_attribute_that_the_manual_names_exists(searched):
    result, named = tunekit.load(searched), documented_attributes()
    # Neither of these two can be made outside a search, so what their `__init__` assigns is read from its text.
    known = {
        kind.__name__: {*dir(kind), *re.findall(r"self\.(\w+)(?=[^\n=(]* = )", inspect.getsource(kind.__init__))}
        for kind in (tunekit.RunningSearch, tunekit.Trial)
    }
    known |= {"Result": set(dir(result)), "TrialResult": set(dir(result.best))}

    assert {"position", "restore"} <= named["TrialResult"]
    assert {"length", "ranks"} <= named["Trial"]
    assert {owner: names - known[owner] for owner, names in named.items()} == {owner: set() for owner in named}


def steps_of(page):
    """The blocks that follow.py takes: all of the tutorial, a how-to page's leading example, and every search."""
    shown = blocks_of(page) if page == TUTORIAL else leading_blocks_of(page) if page in HOW_TO else []
    typed = [block for block in shown if block.file_name or kind_of(block) in ("shell", "tutorial")]
    return [block for block in blocks_of(page) if block in typed or kind_of(block) == "search"]


# The tutorial comes first, as other pages begin in its project.
FOLLOWED = sorted(filter(steps_of, PAGES), key=lambda page: page != TUTORIAL)


def test_every_how_to_page_leads_with_an_example_that_is_run():
    def is_run(block):
        return block in steps_of(block.page) or kind_of(block) == "training"

    assert HOW_TO
    assert [page.name for page in HOW_TO if not any(map(is_run, leading_blocks_of(page)))] == []
    assert [str(block) for block in BLOCKS if kind_of(block) in ("file", "tutorial") and not is_run(block)] == []


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """Has a folder for each page, with what a reader is left with, and `output.txt`."""
    root = tmp_path_factory.mktemp("followed")
    pages = {page.stem: [(step.language, step.file_name, step.text) for step in steps_of(page)] for page in FOLLOWED}
    with shared_project(root):
        done = subprocess.run(
            [sys.executable, HERE / "follow.py"],
            input=json.dumps(pages),
            cwd=root,
            env=os.environ | ray_environment(None),
            capture_output=True,
            text=True,
            timeout=560,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    return root


@pytest.mark.ray
@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", FOLLOWED, ids=lambda page: page.name)
def test_a_reader_who_follows_the_page_gets_finished_searches(page, followed):
    results = [tunekit.load(journal.parent) for journal in (followed / page.stem).rglob("journal.jsonl")]

    searches = sum(kind_of(block) == "search" for block in steps_of(page)) or {"decisions": 2}.get(page.stem, 1)
    assert [(result.state, bool(result.best)) for result in results] == [("finished", True)] * searches
    causes = [cause for result in results for cause in result.incidents["cause"]]
    assert causes == (["hung"] if page.stem == "hung-trial" else [])
    assert any(result.confirmed for result in results) == (page.stem == "decisions")


@pytest.mark.ray
@pytest.mark.timeout(600)
def test_the_hung_trial_is_explained_as_its_page_shows(followed):
    def lines(text):
        """Without what is measured. The length of an epoch is only given if it is long enough to matter."""
        return re.sub(r"(; its epochs take about )?[\d.]+( s|%)", "", text).splitlines()

    [shown] = [block for block in leading_blocks_of(DOCS / "hung-trial.md") if kind_of(block) == "output"]

    assert set(lines(shown.text)) <= set(lines((followed / "hung-trial" / "output.txt").read_text()))
