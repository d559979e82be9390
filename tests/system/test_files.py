"""A folder that cannot be listed is an error wherever leaving it out would lose a trial's files."""

import errno
import os
from types import SimpleNamespace

import pytest

from tunekit.attempts.activity import ActivityMeter
from tunekit.model.search_record import SearchRecord
from tunekit.store.folder import SearchFolder
from tunekit.store.view import SearchView
from tunekit.system.files import entries_below


@pytest.fixture(params=[errno.EACCES, errno.EIO], ids=errno.errorcode.get)
def make_unreadable(request, monkeypatch):
    """Make the listing of a new folder fail. Its mode would not do, as that does not hold for root."""
    scandir = os.scandir

    def make(folder):
        def scandir_or_fail(path):
            if str(path) == str(folder):
                raise OSError(request.param, os.strerror(request.param), str(path))
            return scandir(path)

        folder.mkdir(parents=True)
        monkeypatch.setattr(os, "scandir", scandir_or_fail)

    return make


@pytest.mark.parametrize("place", ["files", "work", "above"])
def test_neither_a_restart_nor_a_fork_gets_only_a_part_of_the_files(tmp_path, make_unreadable, place):
    search = SearchFolder(tmp_path)
    make_unreadable(search.trial(0) / place / "models")

    with pytest.raises(OSError, match="models"):
        search.entries_of(0)
    with pytest.raises(OSError, match="models"):
        search.copy_files(parent=0, fork=1)


def test_a_folder_that_vanishes_or_becomes_a_file_counts_as_empty(tmp_path):
    for name in ("removed", "replaced"):
        (tmp_path / name).mkdir()

    names = set()
    for entry in entries_below(tmp_path):
        names.add(entry.name)
        os.rmdir(entry)
        if entry.name == "replaced":
            (tmp_path / "replaced").touch()

    assert names == {"removed", "replaced"}
    assert not list(entries_below(tmp_path / "missing"))


def test_the_watchdog_sees_files_grow_beside_an_unreadable_folder(tmp_path, make_unreadable):
    make_unreadable(tmp_path / "data/lost+found")
    meter = ActivityMeter(tmp_path)

    assert not meter.has_moved([], silent_since=0, now=10, expects_chatter=False)
    (tmp_path / "data/download").write_text("more")
    assert meter.has_moved([], silent_since=0, now=20, expects_chatter=False)


def test_a_view_names_a_working_folder_that_it_cannot_list(tmp_path, make_unreadable):
    search = SearchFolder(tmp_path)
    make_unreadable(search.workdir(0).path / "models")

    folders = SearchView.of(search, SearchRecord()).filled_folders(SimpleNamespace(id=0))

    assert folders == [search.workdir(0).path]
