import codecs
import json
import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunekit.basics.errors import InputError
from tunekit.basics.units import parse_duration, parse_size
from tunekit.experiment.changes import unsound_changes
from tunekit.experiment.experiment import Experiment
from tunekit.experiment.reader import read_experiment
from tunekit.experiment.space.forms import FORMS
from tunekit.experiment.validation import likely_mistakes

CLEAN = """\
trainable: train.py:train
metric: loss
mode: min
epochs: 9
trials: 10
space:
  lr: {loguniform: [1e-4, 1e-1]}
  decay: 1e-5
  switch: {choice: [no, on]}
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("def train(config): ...\n")

    def read(text=CLEAN, *assignments):
        path = tmp_path / "exp.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_experiment(path.relative_to(tmp_path), assignments)

    return read


def problems(read, *arguments):
    with pytest.raises(InputError) as caught:
        read(*arguments)
    return [str(problem) for problem in caught.value.problems]


def test_defaults_and_plain_words(read, tmp_path):
    experiment = read()

    assert (experiment.name, experiment.folder, experiment.rungs) == ("exp", tmp_path / "runs" / "exp", [1, 2, 3, 4])
    config = experiment.search_space.config({"lr": 0.01, "switch": '"no"'})
    assert config == {"lr": 0.01, "decay": 1e-5, "switch": "no"}


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("lr: {loguniform: [1e-4, 1e-1]}", "lr: {<<: &log {loguniform: [1e-4, 1e-1]}}"),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("mode: min", "mode: Minimize").replace("10\n", "1_0\n"),
        CLEAN.replace("epochs: 9", "<<: {epochs: 9, trials: 99}"),
        '{"trainable": "train.py:train", "metric": "loss", "mode": "MIN", "epochs": 9, "trials": 10,\n\t"space":'
        ' {"lr": {"loguniform": [0.0001, 0.1]}, "decay": 1e-5, "switch": {"choice": ["no", "on"]}}}',
    ],
    ids=["bom", "utf-16", "utf-16 unmarked", "crlf", "anchor", "markers", "spelling", "merge", "json"],
)
def test_other_ways_to_save_it_give_the_same_search(read, saved):
    assert read(saved).describe() == read().describe()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("epochs: 9\n", "", "exp.yaml: epochs: is missing\n  fix: add the most that a trial may run"),
        ("trials: 10\n", "", "trials: the search has no end\n  fix: add `trainings: 15`"),
        ("trials", "trails", "exp.yaml:5: trails: is not a known key\n  fix: did you mean `trials`?"),
        ("epochs: 9", "epochs: many", "exp.yaml:4: epochs: 'many' does not fit here\n  fix: write a whole number"),
        ("epochs: 9", "epochs: 0", "exp.yaml:4: epochs: 0 is out of range"),
        ("epochs: 9", "epochs: 9\nepochs: 3", "exp.yaml:5: epochs: is also set on line 4"),
        ("epochs: 9", "epochs: 9\nhang: 5m", "exp.yaml:5: hang: is not a known key\n  fix: move it under `watchdog`"),
        ("trials: 10", "time_budget: 2 fortnights", "exp.yaml:5: time_budget: '2 fortnights' is not a positive"),
        ("  decay", "\tdecay", "exp.yaml:8: this line has a tab"),
        ("1e-5", "0,5", "exp.yaml:8: space.decay: 0,5 has a comma\n  fix: write 0.5"),
        ("[no, on]", "[0,1, 0,5]", "exp.yaml:9: space.switch.choice: 0,1 looks like a decimal comma"),
        ("1e-4, 1e-1", "1, 0.5", "exp.yaml:7: space.lr.loguniform: the bounds are reversed\n  fix: write [0.5, 1.0]"),
        ("1e-4", "0", "exp.yaml:7: space.lr.loguniform: a log range cannot include 0"),
        ("loguniform", "log_uniform", "did you mean `loguniform`?"),
        ("1e-5", "!!python/object/apply:os.getpid []", "exp.yaml:8: space.decay: the tag python/object/apply"),
        ("1e-5", "{int: [1, 2.5]}", "exp.yaml:8: space.decay.int: needs whole numbers"),
        ("1e-5", "{normal: [0, 0]}", "exp.yaml:8: space.decay.normal: the deviation must be above 0"),
        ("1e-5", "{grid_search: 5}", "exp.yaml:8: space.decay.grid: needs a list of values"),
        ("1e-5", "{int: [1, 2], when: {swich: on}}", "space.decay.when: `swich` is not a searched hyperparameter"),
        ("1e-5", "{int: [1, 2], when: {switch: off}}", "space.decay.when: `switch` never is 'off'"),
        ("1e-5", "{int: [1, 2], when: {decay: 1}}", "space.decay.when: the conditions form a circle"),
        ("[no, on]}", "[no, on], weights: [1]}", "exp.yaml:9: space.switch.weights: needs 2 positive numbers"),
        ("[no, on]", "[no, {uniform: [0, 1], step: 0.1}]", "space.switch.choice: a value holds a range of its own"),
        ("trials: 10", "trials: 10\nstart_with: [{lr: 5}]", "exp.yaml:6: start_with[0].lr: 5 is outside"),
        ("trials: 10", "trials: 10\noutput: $NOT_SET/runs", "exp.yaml:6: output: the environment variable NOT_SET"),
        ("train.py:", "trian.py:", "did you mean `train.py`?"),
        (":train", ":trian", "exp.yaml:1: trainable: train.py has no `trian`\n  fix: did you mean `train`?"),
    ],
)
def test_a_mistake_gets_its_line_key_and_fix(read, old, new, said):
    assert said in "\n".join(problems(read, CLEAN.replace(old, new)))


def test_all_mistakes_are_told_at_once(read):
    text = CLEAN.replace("mode: min", "mode: low").replace("1e-4", "-1").replace("train.py", "gone.py")

    assert sorted(problem.split(": ")[0] for problem in problems(read, text)) == [f"exp.yaml:{n}" for n in (1, 3, 7)]


def test_set_reaches_into_sections(read):
    experiment = read(f"{CLEAN}scheduler: median\n", "scheduler.grace=2", "space.lr=1e-3", "watchdog.hang=90 min")

    assert (experiment.scheduler.type, experiment.scheduler.grace, experiment.watchdog.hang) == ("median", 2, 5400)
    assert experiment.space["lr"] == 0.001
    assert problems(read, CLEAN, "epochs=x")[0].startswith("--set epochs=x: epochs:")
    assert "is not KEY=VALUE" in problems(read, CLEAN, "epochs")[0]


@pytest.mark.parametrize(("text", "seconds"), [(90, 90), ("90s", 90), ("1.5m", 90), ("2h", 7200), ("1h30m", 5400)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(("text", "size"), [("2 GB", 2e9), ("2gb", 2e9), ("1.5 MiB", 1.5 * 2**20), (10**7, 1e7)])
def test_sizes(text, size):
    assert parse_size(text) == size


def test_aliases_are_copies_that_set_leaves_alone(read):
    text = f"{CLEAN}  a: &shared {{width: 10_000}}\n  b: *shared\n  c: {{<<: *shared, depth: 2}}\n"
    space = read(text, "space.b.width=1e-5").space

    assert [space[key] for key in "abc"] == [{"width": 10_000}, {"width": 1e-5}, {"width": 10_000, "depth": 2}]


def test_paths_start_at_the_files_folder_wherever_it_is_read_from(read, tmp_path, monkeypatch):
    home = tmp_path / "mes expériences"
    home.mkdir()
    (home / "entraîner ici.py").write_text("def train(config): ...\n")
    (home / "exp.yaml").write_text(CLEAN.replace("train.py", "entraîner ici.py"))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RESULTS", "résultats")
    path = (home / "exp.yaml").relative_to(tmp_path)

    assert (read_experiment(path).directory, read_experiment(path).folder) == (home, home / "runs" / "exp")
    assert read(CLEAN, "output=~/${RESULTS}/1").folder == home / "résultats" / "1"
    assert read(CLEAN, "trainable=~/entraîner ici.py:train").trainable == f"{home}/entraîner ici.py:train"


def test_a_tag_constructs_nothing(read):
    assert "is not allowed" in problems(read, CLEAN.replace("1e-5", "!!python/object/apply:os.mkdir [made]"))[0]
    assert not os.path.exists("made")


def test_a_missing_file_names_its_neighbour(read, tmp_path):
    read()

    with pytest.raises(InputError, match=r"did you mean `.*exp\.yaml`"):
        read_experiment(tmp_path / "exp.yml")


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("batch_size: [16, 32]", True),
        ("optimizer: [sgd, adamw]", True),
        ("batch_size: {value: [16, 32]}", False),
        ("hidden: [64, 64]", False),
        ("betas: [0.9, 0.999]", False),
        ("hidden: [64, {int: [1, 3]}]", False),
    ],
)
def test_a_bare_list_gets_a_warning_if_a_choice_is_likely(read, line, warns):
    key = line.partition(":")[0]
    warning = f"exp.yaml:10: space.{key}: is a constant, so every trial gets the whole list"

    assert [text.partition("\n")[0] for text in likely_mistakes(read(f"{CLEAN}  {line}\n"))] == [warning] * warns


def test_runaway_files_are_refused(read):
    def grid(keys):
        return CLEAN.replace("trials: 10", "time_budget: 1h") + "".join(
            f"  p{n}: {{grid: [1, 2]}}\n" for n in range(keys)
        )

    assert len(read(grid(16)).search_space.params) == 18
    assert "over 100,000 cells" in problems(read, grid(17))[0]
    assert "over 500 hyperparameters" in problems(read, grid(499))[0]
    assert "over 4,000 keys and values" in problems(read, f"{CLEAN}  rows: [{'1, ' * 30_000}]")[0]
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(20))

    assert "aliases expand" in problems(read, bomb)[0]
    assert "nested" in problems(read, "a: " + "[" * 5000)[0]
    assert "nested" in problems(read, "a: &a [*a]")[0]
    assert "larger than" in problems(read, "#" * 2_000_000)[0]


NOISE = st.text(alphabet="{}[]:,-?&*!|>'\"%@#\n\t .01eé\0\\<~", max_size=8)
WORDS = st.sampled_from([*FORMS, "step", "weights", "when", "value", "grid_search", "type", "run", "lr", "switch"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
KEYS = st.sampled_from([*Experiment.model_fields, *["  other"] * 15])


@st.composite
def texts(draw):
    """The clean file with some noise, or one wild value, in it."""
    start, key = draw(st.integers(0, len(CLEAN))), draw(KEYS)
    noisy = CLEAN[:start] + draw(NOISE) + CLEAN[start + draw(st.integers(0, 12)) :]
    wild = re.sub(rf"(?m)^{key}: .*\n", "", CLEAN) + f"{key}: {json.dumps(draw(VALUES))}\n"
    return draw(st.sampled_from([noisy, wild])).replace("train.py", "package").encode()


@settings(max_examples=250)
@given(texts() | texts() | st.text().map(str.encode) | st.binary())
def test_any_text_gives_an_experiment_or_a_clean_error(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "fuzz.yaml"
    path.write_bytes(text)
    try:
        outcome = [read_experiment(path).describe()]
    except InputError as error:
        outcome = [problem.message and problem.fix for problem in error.problems]
    assert outcome
    assert all(outcome)


@pytest.mark.parametrize(
    ("assignment", "refused"),
    [
        ("trials=99", None),
        ("space.lr={loguniform: [1e-6, 1]}", None),
        ("space.switch={choice: [no, on, auto]}", None),
        ("metric=accuracy", ("metric",)),
        ("space.decay=0", ("space", "decay")),
        ("space.depth={int: [1, 3]}", ("space", "depth")),
    ],
)
def test_only_edits_that_keep_scores_comparable_are_sound(read, assignment, refused):
    changes = unsound_changes(read().describe(), read(CLEAN, assignment).describe())

    assert [problem.key for problem in changes] == ([refused] if refused else [])


@pytest.mark.parametrize(("name", "is_refused"), [("label_token", True), ("hf_token", False)])
def test_only_a_credential_may_change_behind_its_mask(read, name, is_refused):
    before, after = (read(CLEAN, f"space.{name}={value}").describe() for value in ("firstword", "otherword"))

    assert [problem.key for problem in unsound_changes(before, after)] == [("space", name)] * is_refused
