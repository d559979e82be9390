"""Stores other than S3, which has its tests beside the cluster's."""

import socket

import pytest

from tunekit.store import remote
from tunekit.store.remote import Remote, StorageOutage


def test_a_store_that_never_answers_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_SECONDS_PER_REQUEST", 0.3)
    monkeypatch.setattr(remote, "_PAUSES", ())
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        uri = f"gs://anonymous@bucket/x?scheme=http&endpoint_override=127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(StorageOutage, match="no answer"):
            Remote(uri).fetch_checkpoint(tmp_path)


@pytest.mark.parametrize("uri", ["abfs://box@me.dfs.core.windows.net/a/b", "abfs://me.blob.core.windows.net/box/a/b"])
def test_azures_paths_begin_with_their_container(uri):
    assert Remote(f"{uri}?credential_kind=anonymous")._open()[1] == "box/a/b"
