import json
import math
import typing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunekit.basics.errors import InputError, TunekitError
from tunekit.model import events
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import FORMAT, JournalReader, JournalWriter


def a_search(reports):
    yield events.SearchCreated(FORMAT, "uid")
    yield events.SearchStarted({"name": "é\n", "metric": "loss", "mode": "min", "epochs": 9})
    yield events.TrialCreated(0, {"x": [1, 2.0]}, {"x": 1}, 7)
    yield events.AttemptStarted(0, 1)
    for epoch, metrics in enumerate(reports, 1):
        yield events.Reported(0, 1, epoch, metrics, 0.1)
        yield events.CheckpointSaved(0, epoch, f"c{epoch}", 1, 0.1, True)
    yield events.Incident(0, 1, "hung", 1, "epoch", "no\nprogress")
    yield events.TrialEnded(0, "failed", "hung")
    yield events.SearchEnded("finished", "trials", "done")


def write(path, written):
    path.unlink(missing_ok=True)
    writer = JournalWriter(path)
    for event in written:
        writer.append(event)
    writer.close()
    return path.read_bytes()


metrics = st.dictionaries(st.just("loss") | st.text(max_size=5), st.floats(), max_size=3)


@given(reports=st.lists(metrics, max_size=3), cut=st.integers(0, 5000))
def test_a_journal_cut_anywhere_loads_its_whole_lines_and_goes_on(tmp_path_factory, reports, cut):
    folder = SearchFolder(tmp_path_factory.mktemp("cut"))
    written = list(a_search(reports))
    whole = write(folder.journal, written)
    kept = whole[: cut % (len(whole) + 1)]
    folder.journal.write_bytes(kept)

    assert folder.read().state != "running"
    writer = JournalWriter(folder.journal)
    writer.append(tick := events.Tick())
    writer.close()
    assert repr(JournalReader(folder.journal).read()) == repr([*written[: kept.count(b"\n")], tick])


def test_every_single_cut_loads(tmp_path):
    folder = SearchFolder(tmp_path)
    whole = write(folder.journal, a_search([{"loss": 1.0, "é": math.nan}]))
    for length in range(len(whole) + 1):
        folder.journal.write_bytes(whole[:length])
        assert folder.read().lines == whole[:length].count(b"\n")


def test_lines_are_strict_json(tmp_path):
    lines = write(tmp_path / "journal", a_search([{"loss": -math.inf}])).splitlines()

    parsed = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert parsed[4]["metrics"] == {"loss": "-Infinity"}


def test_there_is_one_writer(tmp_path):
    first = JournalWriter(tmp_path / "journal")
    with pytest.raises(TunekitError, match="still writing"):
        JournalWriter(tmp_path / "journal", seconds=0)
    first.close()


@pytest.mark.parametrize(
    "line",
    [
        b'{"event":"search_created","format":99,"uid":""}',
        b'{"event":"search_created","format":99}',
        b'{"event":"search_started","format":99,"experiment":{"metric":"loss","mode":"min"}}',
        b'{"event":"search_started","format":99}',
    ],
)
def test_a_later_format_is_refused_and_left_as_it_is(tmp_path, line):
    path = tmp_path / "journal"
    path.write_bytes(content := b'{"event":"tick"}\n' + line + b"\n")

    with pytest.raises(InputError, match="upgrade tunekit"):
        JournalWriter(path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("kind", typing.get_args(events.Event))
def test_the_manual_names_every_event_and_field(kind):
    page = (Path(__file__).parents[2] / "docs" / "search-folder.md").read_text()
    fields = dict(kind.__dataclass_fields__)
    [row] = [line for line in page.splitlines() if line.startswith(f"| `{fields['event'].default}` |")]

    assert [name for name in fields if name not in ("event", "time", "serial") and f"`{name}`" not in row] == []
