import os
import shutil
import signal
from contextlib import ExitStack, contextmanager

import pytest
from hypothesis import settings

from support import warm
from support.bench import Bench
from support.leftovers import Leftovers
from support.project import Project
from tunekit.attempts.launcher import Launcher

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
            if name.startswith(("AWS_", "RAY_", "MLFLOW_", "TUNE_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_worker_niceness", "0")  # Or the other tests would starve a hand-started Ray's workers.
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        yield


@contextmanager
def process_settings_restored():
    """Undo changes to the environment and the signal handlers, such as those that `ray.init` and a Tuner leave.

    Which tests share a process differs from run to run, so whatever one leaves would fail another now and then.
    """
    variables = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    yield
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="module", autouse=True)
def isolated_module(private_environment):
    with process_settings_restored():
        yield


@pytest.fixture(autouse=True)
def isolated_test():
    with process_settings_restored():
        yield


@pytest.fixture
def leftovers():
    """Fails the test if it leaves a process behind."""
    watch = Leftovers()
    yield watch
    watch.assert_none()


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """MLflow takes seconds to create one, so most searches are given a copy."""
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("database") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture(scope="session")
def warm_server():
    warm.start_server()


@pytest.fixture
def project(request, tmp_path, leftovers):
    return Project(tmp_path, is_warm="warm_server" in request.fixturenames)


@pytest.fixture
def root(tmp_path):
    """An experiment's folder within a project, for `support.sources`."""
    return tmp_path / "project" / "exp"


@pytest.fixture
def mlflow_store(project, empty_database):
    """The project's default store is already there."""
    project.folder.path.parent.mkdir()
    shutil.copy(empty_database, project.folder.path.parent)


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


@pytest.fixture
def bench_with(tmp_path, launchers):
    """Makes a bench whose fork server has these libraries, and fails the test if a trial leaves a process."""
    with ExitStack() as cleanup:

        def make(*libraries):
            launcher = launchers(*libraries)
            launcher.host()
            leftovers = Leftovers()
            cleanup.callback(
                lambda: leftovers.assert_none(besides=[reaper := launcher.host().process, reaper.parent()])
            )
            cleanup.callback(lambda: launcher.host().code_server.stop())
            bench = Bench(tmp_path / "search", launcher)
            cleanup.callback(bench.recorder.close)
            return bench

        yield make


@pytest.fixture
def bench(bench_with):
    return bench_with()


@pytest.fixture
def torch_bench(bench_with):
    return bench_with("torch", "torch._dynamo")


@pytest.fixture
def tune_bench(bench_with):
    return bench_with("ray.tune")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"torch_bench", "tune_bench", "s3", "warm_server"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
