"""A Ray release that lacks a private name gives a message that names it, wherever the name is used."""

import re
import sys
from types import SimpleNamespace

import pytest

from tunekit import TunekitError
from tunekit.integrations.ray import private_names, tune_session

pytestmark = pytest.mark.ray

SESSION = SimpleNamespace(
    job=SimpleNamespace(trial=0, tune_trial=None), link=SimpleNamespace(folder=SimpleNamespace(path=""))
)


def enter(context):
    with context:
        pass


# By the name that is hidden, a call that needs it. Each is given the module `ray_private`.
USES = {
    "ray._private.node.Node": lambda private: enter(private.without_api_server()),
    "ray._private.node.Node.start_api_server": lambda private: enter(private.without_api_server()),
    "ray._private.state.state": lambda private: private.actors_owned_by(""),
    "ray.core.generated.gcs_pb2.ActorTableData": lambda private: private.actors_owned_by(""),
    "ray.train._internal.session._TrainingResult": lambda private: private.no_checkpoint(),
    "ray.train._internal.session._session": lambda _: tune_session.install(SESSION),
    "ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH": lambda _: tune_session.construct(object, {}, SESSION),
    "ray.tune.execution.class_cache._ActorClassCache": lambda private: enter(private.without_tunes_overhead()),
    "ray.tune.execution.placement_groups.resource_dict_to_pg_factory": lambda _: tune_session.bundles_of({"cpu": 1}),
    "ray.tune.registry._has_trainable": lambda _: tune_session.registered_here("mine"),
    "ray.tune.result.AUTO_RESULT_KEYS": lambda _: tune_session.without_bookkeeping({}),
}


@pytest.fixture
def private():
    import ray.tune  # noqa: F401 - it must be whole before a name is hidden

    from tunekit.ray_backend import ray_private

    return ray_private


def lacks(name):
    return pytest.raises(TunekitError, match=rf"^Ray \S+ lacks `{re.escape(name)}`, which tunekit needs; install")


@pytest.mark.parametrize("name", USES)
def test_a_missing_name(name, private, monkeypatch):
    monkeypatch.delattr(name)

    with lacks(name.rpartition(".")[2]):
        USES[name](private)


def test_a_missing_module(private, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray._private.node", None)

    with lacks("ray._private.node"):
        enter(private.without_api_server())


def test_a_missing_attribute_of_an_object(private):
    with lacks("temporary_state"):
        private.actor_of(object())
    with lacks("_storage"):
        private.trial_folder(object())
    with lacks("_iteration"):
        tune_session.set_iteration(SimpleNamespace(), 1)


def test_the_resources_of_a_function_are_where_tunekit_looks():
    from ray import tune

    function = tune.with_resources(lambda config: 1, {"cpu": 3})

    assert tune_session.bundles_of(tune_session.resources_of(function)) == [{"CPU": 3}]


def test_ray_is_not_blamed_for_another_missing_package(tmp_path, monkeypatch):
    (tmp_path / "needy.py").write_text("import absent_package")
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(ModuleNotFoundError, match="absent_package"):
        private_names.require("needy", "anything")
