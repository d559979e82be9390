import pytest

from tunekit.workspace import namespace, sandbox, way


@pytest.fixture(params=["copy", "overlay", "no mounts"])
def each_way(request, monkeypatch):
    """Makes even a tiny project take one of the ways. The last is a copy for a user who may make no namespace."""
    reason = namespace.why_no_mounts()
    if request.param == "no mounts" and not reason:
        for module in (namespace, sandbox):
            monkeypatch.setattr(module, "why_no_mounts", lambda: "the test forbids them")
    elif request.param != "no mounts" and reason:
        pytest.skip(reason)
    if request.param == "overlay":
        monkeypatch.setattr(way, "SMALL_FILES", 0)
    return request.param


@pytest.fixture
def with_mounts():
    if reason := namespace.why_no_mounts():
        pytest.skip(reason)
