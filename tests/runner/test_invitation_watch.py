"""A worker finds its search, and stays with it, on a network disk that fails or keeps locks local to each host."""

import errno
import fcntl
import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from tunekit.runner import invitation_watch
from tunekit.runner.invitation_watch import InvitationWatch
from tunekit.store.folder import SearchFolder
from tunekit.store.invitation import Invitation, inviting
from tunekit.system import machine


def failing_with(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def search(tmp_path, monkeypatch):
    monkeypatch.setattr(invitation_watch, "_SECONDS_BETWEEN_CALLS", 0.0)
    with socket.create_server(("127.0.0.1", 0)) as ray:
        invitation = Invitation(f"127.0.0.1:{ray.getsockname()[1]}", "secret")
        with inviting(folder := SearchFolder(tmp_path), invitation, None):
            yield SimpleNamespace(folder=folder, invitation=invitation, ray=ray)


@pytest.mark.parametrize("flock", [lambda *_: None, failing_with(errno.ENOLCK)], ids=["host-local", "ENOLCK"])
def test_without_a_lock_to_see_the_search_counts_while_its_ray_listens(search, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    watch = InvitationWatch(search.folder)
    assert watch.find() == search.invitation
    assert watch.still_stands(search.invitation)
    search.ray.close()
    assert not watch.still_stands(search.invitation)
    assert watch.find() is None


@pytest.mark.parametrize(("patience", "stays"), [(60.0, True), (0.0, False)])
def test_a_stale_file_handle_ends_a_worker_only_if_it_lasts(search, monkeypatch, patience, stays):
    monkeypatch.setattr(invitation_watch, "_LONGEST_DISK_FAILURE", patience)
    watch = InvitationWatch(search.folder)
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.read_bytes", failing_with(errno.ESTALE))
        assert watch.still_stands(search.invitation) == stays
        assert watch.find() is None
    assert watch.find() == search.invitation


def test_a_launched_worker_stays_only_while_it_has_its_permit(search, monkeypatch):
    watch = InvitationWatch(search.folder, "a")
    search.folder.permit("a").touch()
    assert watch.find() == search.invitation
    real_stat, stale = os.stat, failing_with(errno.ESTALE)
    with monkeypatch.context() as patch:
        patch.setattr(
            os, "stat", lambda path, **how: stale() if str(path).endswith("permit") else real_stat(path, **how)
        )
        assert watch.still_stands(search.invitation)
    search.folder.permit("a").unlink()
    assert not watch.still_stands(search.invitation)
    assert watch.is_dismissed


def test_a_link_local_address_is_never_announced(monkeypatch):
    addresses = {"idrac": "169.254.1.2", "eth0": "10.77.0.1"}
    interfaces = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(addresses, SimpleNamespace(isup=True)))
    monkeypatch.setattr(socket, "gethostbyname", lambda name: addresses["idrac"])
    assert machine.reachable_address() == "10.77.0.1"
