import os

import pytest
from hypothesis import settings

from support.bench import Bench
from support.leftovers import Leftovers
from support.project import Project
from tunekit.supervision.launcher import Launcher

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test may reach the developer's cluster, tracking server or home folder."""
    home = tmp_path_factory.mktemp("home")
    # With this file, even a Ray that tunekit did not start makes no cloud metadata request.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("RAY_", "MLFLOW_", "TUNE_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        yield


@pytest.fixture
def leftovers():
    """Fails the test if it leaves a process behind."""
    watch = Leftovers()
    yield watch
    watch.assert_none()


@pytest.fixture
def project(tmp_path, leftovers):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def launchers():
    """Warm fork servers, by the libraries that they hold."""
    known = {}

    def launcher(*libraries):
        if libraries not in known:
            known[libraries] = Launcher(libraries, threads=1)
        return known[libraries]

    yield launcher
    for started in known.values():
        started.close()


def _bench(path, launcher):
    launcher.host()
    leftovers = Leftovers()
    bench = Bench(path / "search", launcher)
    yield bench
    bench.recorder.close()
    keeper = launcher.host().process
    leftovers.assert_none(besides=[keeper, keeper.parent()])


@pytest.fixture
def bench(tmp_path, launchers):
    yield from _bench(tmp_path, launchers())


@pytest.fixture
def torch_bench(tmp_path, launchers):
    yield from _bench(tmp_path, launchers("torch", "torch._dynamo"))


@pytest.fixture
def tune_bench(tmp_path, launchers):
    yield from _bench(tmp_path, launchers("ray.tune"))
