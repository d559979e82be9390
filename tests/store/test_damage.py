"""A journal that is damaged anywhere opens with what is whole, and says so."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tunekit
from tunekit.model.events import ConfirmationStarted, SearchStarted, TrialCreated, TrialEnded
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import FORMAT, JournalReader, JournalWriter
from tunekit.store.recorder import Recorder
from tunekit.store.view import SearchView
from tunekit.views.explanation import explain_search, explain_trial
from tunekit.views.status import status_json
from tunekit.views.summary import summary_text

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1"


def real_search(root, numbered=True):
    """The format 1 folder, or the same search as it would be written today."""
    shutil.copytree(FORMAT_1, root, dirs_exist_ok=True)
    folder = SearchFolder(root / "search")
    if numbered:
        events = JournalReader(folder.journal).read()
        events[0].format = FORMAT
        folder.journal.unlink()
        with closing(JournalWriter(folder.journal)) as writer:
            for event in events:
                writer.append(event)
    return folder


def without(folder, *texts):
    """Removes the first line that has all these texts."""
    lines = folder.journal.read_text().splitlines(keepends=True)
    lines.remove(next(line for line in lines if all(text in line for text in texts)))
    folder.journal.write_text("".join(lines))


def results(record):
    return {n: (t.status, t.config, t.score, list(t.history), len(t.incidents)) for n, t in record.trials.items()}


def said(folder):
    return " ".join(warning.message for warning in folder.read().damage)


def checkpoints(folder):
    return set(folder.path.glob("trials/*/checkpoints/*"))


@st.composite
def damaged(draw, data):
    for _ in range(draw(st.integers(1, 3))):
        lines = data.splitlines(keepends=True)
        at = draw(st.integers(0, 60)) % len(lines)
        kind = draw(st.sampled_from(["lose", "repeat", "insert", "overwrite"]))
        if kind == "overwrite":
            start, length = draw(st.integers(0, 10_000)) % len(data), draw(st.integers(1, 4000))
            data = data[:start] + draw(st.sampled_from([b"\0", b"\xff"])) * length + data[start + length :]
            continue
        if kind == "lose" and at < len(lines) - 1:  # Without its last lines, a journal is that of a killed search.
            del lines[at]
        elif kind == "repeat":
            lines.insert(at + draw(st.integers(0, 60)) % (len(lines) - at), lines[at])
        else:
            lines.insert(at, draw(st.sampled_from([b"", b"{}", b"[1]", b"\xc3("]) | st.binary(max_size=20)) + b"\n")
        data = b"".join(lines)
    return data


@settings(max_examples=200)
@given(data=st.data(), numbered=st.booleans())
def test_damage_anywhere_opens_is_told_and_loses_nothing_more_in_a_resume(tmp_path_factory, data, numbered):
    folder = real_search(tmp_path_factory.mktemp("damage"), numbered)
    whole, saved = folder.read(), checkpoints(folder)
    folder.journal.write_bytes(broken := data.draw(damaged(folder.journal.read_bytes())))

    view = SearchView.read(folder.path)
    record = view.record
    texts = [summary_text(view), explain_search(view, None), json.dumps(status_json(view), allow_nan=False)]
    texts += [explain_trial(view, number, None) for number in record.trials]
    assert all(warning.message in text for warning in record.damage for text in texts)
    assert all(trial.config == whole.trials[number].config for number, trial in record.trials.items())
    if numbered:
        assert record.uid == whole.uid
        assert record.has_lost_lines or results(record) == results(whole)
    with closing(Recorder(folder, keep=1)) as recorder:
        recorder.append(SearchStarted(whole.experiment))
        assert recorder.record.next_trial == 4
        recorder.append(TrialCreated(4, {}, {}, 0))
        recorder.append(TrialEnded(4, "completed"))
    after = folder.read()
    assert 4 in after.trials
    assert after.has_lost_lines == record.has_lost_lines
    if record.has_lost_lines:
        assert checkpoints(folder) == saved
    if record.damage:
        assert broken in [copy.read_bytes() for copy in folder.path.glob("journal.damaged-*.jsonl")]
    shutil.rmtree(folder.path.parent)


def test_every_lost_line_but_the_last_is_noticed(tmp_path):
    folder = real_search(tmp_path)
    lines = folder.journal.read_bytes().splitlines(keepends=True)
    for index in range(len(lines) - 1):
        folder.journal.write_bytes(b"".join(lines[:index] + lines[index + 1 :]))
        assert f"missing before line {index + 1}" in said(folder)
        assert folder.read().objective.metric == "loss"


@pytest.mark.parametrize(
    ("line", "text"),
    [
        (['"trial":0', "trial_created"], "it has lost trial 0"),
        (['"trial":0', '"epoch":4,"metrics"'], "something is missing before line"),
        (["search_created"], "the search's id is lost"),
        (["search_started"], "the experiment is lost"),
    ],
)
def test_a_lost_line_of_format_1_is_named(tmp_path, line, text):
    without(folder := real_search(tmp_path, numbered=False), *line)

    with pytest.warns(UserWarning, match=text):
        result = tunekit.load(folder.path)
    assert text in result.report().read_text().replace("&#39;", "'")


def test_a_blank_line_loses_nothing(tmp_path):
    folder = real_search(tmp_path)
    before = results(folder.read())
    folder.journal.write_bytes(folder.journal.read_bytes() + b"\n")

    assert results(folder.read()) == before
    assert said(folder) == "journal.jsonl is damaged, but nothing is lost: it is blank or repeats itself at line 54"


@pytest.mark.parametrize("byte", [b"\r", b"\0", b"\xff"])
def test_a_journal_without_its_newlines_is_not_taken_for_a_torn_line(tmp_path, byte):
    folder = real_search(tmp_path)
    shutil.rmtree(folder.path / "trials")
    folder.journal.write_bytes(broken := folder.journal.read_bytes().replace(b"\n", byte))

    JournalWriter(folder.journal).close()

    assert "it cannot be read at line 1" in said(folder)
    assert folder.journal.read_bytes().startswith(broken)


def test_the_forks_of_a_lost_trial_are_lost_with_it_and_it_is_no_finalist(tmp_path):
    folder = real_search(tmp_path)
    with closing(JournalWriter(folder.journal)) as writer:
        writer.append(TrialCreated(4, {}, {}, 0, parent=0, start=4))
        writer.append(ConfirmationStarted([4], [7]))
        writer.append(ConfirmationStarted([4, 1], [7]))
        writer.append(TrialCreated(5, {}, {}, 7, parent=4, confirms=4))
        writer.append(TrialCreated(6, {}, {}, 7, parent=1, confirms=1))
        writer.append(TrialEnded(5, "completed"))
    without(folder, '"trial":0', "trial_created")

    record = folder.read()

    assert list(record.trials) == [1, 2, 3, 6]
    assert [[trial.id for trial in each.finalists] for each in record.confirmations] == [[1]]
    assert "it has lost trial 0, 4, 5" in said(folder)
    with closing(JournalWriter(folder.journal)) as writer:
        assert writer.next_trial == 7


@pytest.mark.usefixtures("warm_server")
def test_a_resume_runs_a_lost_trial_again_under_a_new_number_and_mlflow_gets_it(project, empty_database):
    folder = project.folder = real_search(project.root, numbered=False)
    shutil.copy(empty_database, project.root)
    saved = checkpoints(folder)
    without(folder, "search_started")
    without(folder, '"trial":0', "trial_created")
    folder.journal.write_bytes(broken := folder.journal.read_bytes() + bytes(500))

    done = project.search("--set", "mlflow=true", "--set", "watchdog.retries=0")

    assert "it has lost trial 0" in done.stdout + done.stderr
    status = project.status()
    assert [trial["id"] for trial in status["trials"]] == [1, 2, 3, 4, 5]
    assert status["trials"][3]["config"]["decay"] == 0.5
    assert (status["state"], status["best"]["id"]) == ("finished", 3)
    assert saved <= checkpoints(folder)
    assert [copy.read_bytes() for copy in folder.path.glob("journal.damaged-*")] == [broken]
    project.assert_mlflow_matches(status)
