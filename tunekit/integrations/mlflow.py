"""Give MLflow a tracking store that writes to the trial's spool, so that training code never waits for a server.

The spool is a folder from which the search sends everything on. Whatever run or experiment the code starts, it gets the
trial's. Questions about other runs and experiments, such as for a pretrained model, go to the real store.
The one private name of MLflow's that this needs is used in `install`.
"""

import os
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from mlflow import entities
from mlflow.protos import service_pb2
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.entities import PagedList
from mlflow.store.tracking.abstract_store import AbstractStore
from mlflow.tracking._tracking_service.utils import _tracking_store_registry

from tunekit.store.live import TRACKING
from tunekit.store.spool import Logged, Spool
from tunekit.system.clock import wait_until
from tunekit.training.session import Session

_EXPERIMENT = "0"
_SECONDS_FOR_THE_RUN = 45.0
_SECONDS_FOR_THE_STORE = 1800.0
_LOGGING_METHODS = ("log_metric", "log_param", "set_tag", "log_batch")


def install(session: Session) -> None:
    """Stand in for the store of every tracking URI, as the code may set one of its own."""
    if not session.job.spool:
        return
    real_store = _tracking_store_registry.get_store
    store = SpoolStore(session, real_store)
    _tracking_store_registry.get_store = cache(lambda *where: _Router(store, partial(real_store, *where)))
    if session.job.tracking:
        uri, _ = session.job.tracking
        # Without a URI, MLflow's model registry would be a new database in the working directory.
        os.environ.setdefault("MLFLOW_TRACKING_URI", uri)


class _Router:
    """The store that MLflow sees. It passes each call on to the spool, or to the real store, which is opened lazily."""

    def __init__(self, spooled: "SpoolStore", real: Callable[[], Any]) -> None:
        self._spooled = spooled
        self._real = real

    def __getattr__(self, name: str) -> Any:
        """Return the method of the store that serves this call. For a look-up, that depends on its arguments."""
        if name in ("get_run", "get_logged_model", "get_metric_history"):
            return partial(self._look_up, name)
        if name in ("search_runs", "search_logged_models"):
            return partial(self._search, name)
        if _is_served_by_the_spool(name):
            return getattr(self._spooled, name)
        return getattr(self._real(), name)

    def get_experiment(self, experiment_id: str) -> Any:
        """Return the real experiment if the code asks about another than it logs to, and otherwise a stand-in."""
        if experiment_id not in self._spooled.experiments and _is_asked_by_the_code():
            return self._real().get_experiment(experiment_id)
        return self._spooled.get_experiment(experiment_id)

    def get_experiment_by_name(self, name: str) -> Any:
        """Return the real experiment if the code asks about another than it logs to, and otherwise a stand-in."""
        if name not in self._spooled.experiments.values() and _is_asked_by_the_code():
            # A logger asks too, and must go on without a server. A search for runs would still fail afterwards.
            with suppress(Exception):
                return self._real().get_experiment_by_name(name)
        return self._spooled.get_experiment(self._spooled.create_experiment(name))

    def _search(self, method: str, experiment_ids: Sequence[str], *arguments: Any, **keywords: Any) -> Any:
        """Search the real store. The id of a stand-in becomes that of the real experiment with its name, if any."""
        real, stand_ins = self._real(), self._spooled.experiments
        real_ids = [each for each in experiment_ids if each not in stand_ins]
        names = [stand_ins[each] for each in experiment_ids if each in stand_ins]
        for name in names:
            if experiment := real.get_experiment_by_name(name):
                real_ids.append(experiment.experiment_id)
        if not real_ids:
            return PagedList([], None)
        return getattr(real, method)(real_ids, *arguments, **keywords)

    def _look_up(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Ask the spool about this trial's own run or model, and the real store about any other."""
        store = self._spooled if self._spooled.has(_id_asked_for(arguments, keywords)) else self._real()
        return getattr(store, method)(*arguments, **keywords)


def _is_served_by_the_spool(name: str) -> bool:
    """Tell whether this attribute of a store has to do with logging, or is no part of a store's API at all."""
    is_for_logging = name in vars(SpoolStore) or name.startswith(_LOGGING_METHODS) or "async" in name
    return is_for_logging or not hasattr(AbstractStore, name)


def _id_asked_for(arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Return the id of the run or model in a look-up, whether it was passed by position or by name."""
    if arguments:
        return arguments[0]
    return keywords.get("run_id") or keywords["model_id"]


def _is_asked_by_the_code() -> bool:
    """Tell whether the code itself asks about an experiment, rather than MLflow on its way to starting a run.

    That shows in the outermost of MLflow's frames, which is the function that the code has called.
    Call this directly from a method of `_Router`, whose caller is the first of those frames.
    """
    frame: Any = sys._getframe(2)
    called = ""
    while frame and frame.f_globals.get("__name__", "").startswith("mlflow."):
        if frame.f_code.co_name != "wrapper":  # MLflow's decorators have this name.
            called = frame.f_code.co_name
        frame = frame.f_back
    return called.startswith(("get_experiment", "search_"))


class SpoolStore(AbstractStore):
    """A store with one run, the trial's. It ignores the ids of runs that it is given."""

    def __init__(self, session: Session, real_store: Callable[[str], Any]) -> None:
        super().__init__()
        self.experiments: dict[str, str] = {}
        """The names that the code logs under, by the ids that stand in for the store's."""
        self._session, self._link = session, session.link
        self._real_store = real_store
        self._run_id = uuid.uuid4().hex
        self._experiment_id = _EXPERIMENT
        self._metrics: dict[str, Any] = {}
        self._params: dict[str, Any] = {}
        self._tags: dict[str, Any] = {}
        self._models: dict[str, Any] = {}
        self._stores_of_models: dict[str, Any] = {}
        """The real store of each model that has been created in one."""

    @property
    def _spool(self) -> Spool:
        """The present attempt's spool. It is not kept, as a fork of this process may join another attempt."""
        assert self._link.job.spool
        return Spool(self._link.job.spool)

    def has(self, identifier: str) -> bool:
        """Tell whether this is the id of the trial's run, or of a model that the trial has logged."""
        return identifier == self._run_id or identifier in self._models

    def get_experiment(self, experiment_id: str) -> Any:
        """Return a stand-in for the experiment, whose artifacts go to the spool."""
        name = self.experiments.get(experiment_id, "Default")
        return entities.Experiment(experiment_id, name, self._spool.artifacts.as_uri(), "active")

    def create_experiment(self, name: str, *arguments: Any, **keywords: Any) -> str:
        """Create nothing, but return an id that stands in for this name. The same name always gets the same id.

        The code's metrics belong in the trial's run, whatever experiment it names, but MLflow needs an id to go on.
        """
        stand_in = str(10**12 + zlib.crc32(name.encode()))
        self.experiments[stand_in] = name
        return stand_in

    def create_run(self, experiment_id: str, user_id: str, start_time: int, tags: Sequence[Any], run_name: str) -> Any:
        """Return the trial's run in place of a new one, with these tags added.

        So `mlflow.start_run()` in the training code logs to the run that the search has made for this trial.
        """
        self._experiment_id = experiment_id or _EXPERIMENT
        self.log_batch(self._run_id, [], [], tags)
        return self.get_run(self._run_id)

    def get_run(self, run_id: str) -> Any:
        """Return the trial's run, with the latest of what this process has logged."""
        # It is built through the wire format, which unlike the constructors is the same in MLflow 2 and 3.
        info: dict[str, Any] = {
            "run_id": self._run_id,
            "run_uuid": self._run_id,
            "experiment_id": self._experiment_id,
            "run_name": "trial",
            "status": "RUNNING",
            "lifecycle_stage": "active",
            "artifact_uri": self._spool.artifacts.as_uri(),
        }
        data = entities.RunData(list(self._metrics.values()), list(self._params.values()), list(self._tags.values()))
        return entities.Run.from_proto(service_pb2.Run(info=service_pb2.RunInfo(**info), data=data.to_proto()))

    def update_run_info(self, run_id: str, *arguments: Any, **keywords: Any) -> Any:
        """Change nothing, even when the code ends its run. The run's status is the trial's."""
        return self.get_run(run_id).info

    def log_batch(self, run_id: str, metrics: Sequence[Any], params: Sequence[Any], tags: Sequence[Any]) -> None:
        """Append these to the spool, and remember them for `get_run`. All of MLflow's logging ends up here."""
        self._session.is_used = True
        # MLflow's own tags would rename the run, or take it away from its search.
        tags = [tag for tag in tags if not tag.key.startswith(("mlflow.", "tunekit."))]
        if not (metrics or params or tags):
            return
        self._metrics |= _by_key(metrics)
        self._params |= _by_key(params)
        self._tags |= _by_key(tags)
        rows = [(item.key, float(item.value), int(item.timestamp), int(item.step)) for item in metrics]
        self._spool.append(Logged(rows, _as_texts(params), _as_texts(tags)))

    def get_metric_history(self, run_id: str, metric_key: str, *arguments: Any, **keywords: Any) -> Any:
        """Return every value of the metric from the spool, which also has those of earlier attempts."""
        logged, _ = self._spool.read(0)
        history = [entities.Metric(key, *rest) for key, *rest in logged.metrics if key == metric_key]
        return PagedList(history, None)

    def log_inputs(self, run_id: str, datasets: Sequence[Any] | None = None, models: Any = None) -> None:
        """Record each data set as a tag with its profile, since the spool holds only metrics, params and tags."""
        described = {f"dataset.{used.dataset.name}.{used.dataset.digest}": used.dataset for used in datasets or []}
        self.log_batch(run_id, [], [], [entities.RunTag(name, data.profile or "") for name, data in described.items()])

    def create_logged_model(self, experiment_id: str, name: str | None = None, *arguments: Any, **keywords: Any) -> Any:
        """Create a model in the search's store, and return one whose files go to a folder of the run's artifacts."""
        name = name or "model"
        now = round(time.time() * 1000)
        model_id = self._create_in_the_real_store(name) or f"m-{uuid.uuid4().hex}"
        location = (self._spool.artifacts / name).as_uri()
        self._models[model_id] = entities.LoggedModel(
            _EXPERIMENT, model_id, name, location, now, now, source_run_id=self._run_id
        )
        return self._models[model_id]

    def get_logged_model(self, model_id: str, *arguments: Any, **keywords: Any) -> Any:
        return self._models[model_id]

    def finalize_logged_model(self, model_id: str, status: Any) -> Any:
        """Set the model's status, now that its files are written. If the real store has the model, upload them."""
        if model_id in self._stores_of_models:
            self._finalize_in_the_real_store(model_id, status)
        self._models[model_id].status = status
        return self._models[model_id]

    def _create_in_the_real_store(self, name: str) -> str | None:
        """Create the model in the search's store, and return its id, or `None` if that store has no run for it.

        The URI that MLflow gives to the code is made of that id. So this call has to wait for the store.
        """
        if not self._link.job.tracking:
            return None
        uri, path = self._link.job.tracking
        trial = self._link.job.trial
        with self._session.allow(_SECONDS_FOR_THE_STORE):
            wait_until(partial(_has_a_run_or_an_error, path, trial), _SECONDS_FOR_THE_RUN)
            tracking = TRACKING.read(path)
            if tracking.error or trial not in tracking.runs:
                message = f"MLflow has not got this trial's run yet, so the model `{name}` is only kept as its artifact"
                self._link.notice("model", f"{message}; load it as runs:/<run id>/{name}")
                return None
            store = self._real_store(uri)
            model = store.create_logged_model(tracking.experiment_id, name, tracking.runs[trial])
        self._stores_of_models[model.model_id] = store
        return str(model.model_id)

    def _finalize_in_the_real_store(self, model_id: str, status: Any) -> None:
        """Upload the model's files from the spool to its place in the real store, and set its status there."""
        assert self._link.job.tracking
        uri, _ = self._link.job.tracking
        store = self._stores_of_models[model_id]
        files = str(self._spool.artifacts / self._models[model_id].name)
        place = store.get_logged_model(model_id).artifact_location
        with self._session.allow(_SECONDS_FOR_THE_STORE):
            if os.path.isdir(files):
                get_artifact_repository(place, uri).log_artifacts(files)
            self._models[model_id] = store.finalize_logged_model(model_id, status)

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        """Drop the call. A trial cannot tag the search's experiment, and of a model only the files are kept."""

    log_outputs = record_logged_model = log_logged_model_params = set_logged_model_tags = _ignore
    set_experiment_tag = _ignore


def _has_a_run_or_an_error(path: Path, trial: int) -> bool:
    """Tell whether the search has written into this file that the trial has its run, or that MLflow has failed."""
    tracking = TRACKING.read(path)
    return trial in tracking.runs or bool(tracking.error)


def _by_key(items: Sequence[Any]) -> dict[str, Any]:
    return {item.key: item for item in items}


def _as_texts(params_or_tags: Sequence[Any]) -> dict[str, str]:
    return {item.key: str(item.value) for item in params_or_tags}
