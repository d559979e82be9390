"""An MLflow tracking store that writes to the trial's spool, so that training code never waits for a server.

Whatever run or experiment the code starts, it gets the trial's. Questions about other runs and experiments, such as
for a pretrained model, go to the real store.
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
_SECONDS_FOR_THE_RUN, _SECONDS_FOR_THE_STORE = 45.0, 1800.0


def install(session: Session) -> None:
    """Stand in for the store of every tracking URI, as the code may set one of its own."""
    if not session.job.spool:
        return
    real_store = _tracking_store_registry.get_store
    store = SpoolStore(session, real_store)
    _tracking_store_registry.get_store = cache(lambda *where: _Router(store, partial(real_store, *where)))
    if tracking := session.job.tracking:  # Or the registry would be a new database in the working directory.
        os.environ.setdefault("MLFLOW_TRACKING_URI", tracking[0])


class _Router:
    def __init__(self, spooled: "SpoolStore", real: Callable[[], Any]) -> None:
        self._spooled = spooled
        self._real = real

    def __getattr__(self, name: str) -> Any:
        if name in ("get_run", "get_logged_model", "get_metric_history"):
            return partial(self._look_up, name)
        if name in ("search_runs", "search_logged_models"):
            return partial(self._search, name)
        is_spooled = name in vars(SpoolStore) or name.startswith(("log_metric", "log_param", "set_tag", "log_batch"))
        if is_spooled or "async" in name or not hasattr(AbstractStore, name):
            return getattr(self._spooled, name)
        return getattr(self._real(), name)

    def get_experiment(self, experiment_id: str) -> Any:
        if experiment_id in self._spooled.experiments or not _is_a_question():
            return self._spooled.get_experiment(experiment_id)
        return self._real().get_experiment(experiment_id)

    def get_experiment_by_name(self, name: str) -> Any:
        if name not in self._spooled.experiments.values() and _is_a_question():
            with suppress(Exception):  # A logger asks too, and must go on without a server. A search would fail.
                return self._real().get_experiment_by_name(name)
        return self._spooled.get_experiment(self._spooled.create_experiment(name))

    def _search(self, method: str, experiment_ids: Sequence[str], *arguments: Any, **keywords: Any) -> Any:
        real, stand_ins = self._real(), self._spooled.experiments
        named = [real.get_experiment_by_name(stand_ins[each]) for each in experiment_ids if each in stand_ins]
        ids = [each for each in experiment_ids if each not in stand_ins] + [
            each.experiment_id for each in named if each
        ]
        return getattr(real, method)(ids, *arguments, **keywords) if ids else PagedList([], None)

    def _look_up(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        is_ours = self._spooled.has(arguments[0] if arguments else keywords.get("run_id") or keywords["model_id"])
        return getattr(self._spooled if is_ours else self._real(), name)(*arguments, **keywords)


def _is_a_question() -> bool:
    """Whether the code itself asks about an experiment, rather than MLflow on its way to starting a run."""
    frame: Any = sys._getframe(2)
    called = ""
    while frame and frame.f_globals.get("__name__", "").startswith("mlflow."):
        called = called if frame.f_code.co_name == "wrapper" else frame.f_code.co_name
        frame = frame.f_back
    return called.startswith(("get_experiment", "search_"))


class SpoolStore(AbstractStore):
    def __init__(self, session: Session, real_store: Callable[[str], Any]) -> None:
        super().__init__()
        self._session, self._waiting = session, partial(session.allow, _SECONDS_FOR_THE_STORE)
        self._link, self._real_store = session.link, real_store
        self._homes: dict[str, Any] = {}
        """The real store of each model that has been entered in one."""
        self._run_id = uuid.uuid4().hex
        self._metrics: dict[str, Any] = {}
        self._params: dict[str, Any] = {}
        self._tags: dict[str, Any] = {}
        self._models: dict[str, Any] = {}
        self._experiment_id = _EXPERIMENT
        self.experiments: dict[str, str] = {}
        """The names that the code logs under, by the ids that stand in for the store's."""

    @property
    def _spool(self) -> Spool:
        assert self._link.job.spool
        return Spool(self._link.job.spool)

    def has(self, identifier: str) -> bool:
        return identifier == self._run_id or identifier in self._models

    def get_experiment(self, experiment_id: str) -> Any:
        name = self.experiments.get(experiment_id, "Default")
        return entities.Experiment(experiment_id, name, self._spool.artifacts.as_uri(), "active")

    def create_experiment(self, name: str, *arguments: Any, **keywords: Any) -> str:
        self.experiments[stand_in := str(10**12 + zlib.crc32(name.encode()))] = name
        return stand_in

    def create_run(self, experiment_id: str, user_id: str, start_time: int, tags: Sequence[Any], run_name: str) -> Any:
        self._experiment_id = experiment_id or _EXPERIMENT
        self.log_batch(self._run_id, [], [], tags)
        return self.get_run(self._run_id)

    def get_run(self, run_id: str) -> Any:
        location = self._spool.artifacts.as_uri()
        # Through the wire format, which unlike the constructors is the same in MLflow 2 and 3.
        info: dict[str, Any] = {"run_id": self._run_id, "run_uuid": self._run_id, "experiment_id": self._experiment_id}
        info |= {"run_name": "trial", "status": "RUNNING", "lifecycle_stage": "active", "artifact_uri": location}
        data = entities.RunData(*(list(kind.values()) for kind in (self._metrics, self._params, self._tags)))
        return entities.Run.from_proto(service_pb2.Run(info=service_pb2.RunInfo(**info), data=data.to_proto()))

    def update_run_info(self, run_id: str, *arguments: Any, **keywords: Any) -> Any:
        """The run's status is the trial's."""
        return self.get_run(run_id).info

    def log_batch(self, run_id: str, metrics: Sequence[Any], params: Sequence[Any], tags: Sequence[Any]) -> None:
        self._session.is_used = True
        # MLflow's own tags would rename the run, or take it away from its search.
        tags = [tag for tag in tags if not tag.key.startswith(("mlflow.", "tunekit."))]
        for known, items in ((self._metrics, metrics), (self._params, params), (self._tags, tags)):
            known.update({item.key: item for item in items})
        if metrics or params or tags:
            rows = [(item.key, float(item.value), int(item.timestamp), int(item.step)) for item in metrics]
            self._spool.append(Logged(rows, *({item.key: str(item.value) for item in kind} for kind in (params, tags))))

    def get_metric_history(self, run_id: str, metric_key: str, *arguments: Any, **keywords: Any) -> Any:
        rows = self._spool.read(0)[0].metrics
        return PagedList([entities.Metric(*row) for row in rows if row[0] == metric_key], None)

    def log_inputs(self, run_id: str, datasets: Sequence[Any] | None = None, models: Any = None) -> None:
        described = {f"dataset.{used.dataset.name}.{used.dataset.digest}": used.dataset for used in datasets or []}
        self.log_batch(run_id, [], [], [entities.RunTag(name, data.profile or "") for name, data in described.items()])

    def create_logged_model(self, experiment_id: str, name: str | None = None, *arguments: Any, **keywords: Any) -> Any:
        """A model becomes a logged model of the search's store, and a folder of the run's artifacts."""
        name, now = name or "model", round(time.time() * 1000)
        model_id = self._enter_model(name) or f"m-{uuid.uuid4().hex}"
        location = (self._spool.artifacts / name).as_uri()
        self._models[model_id] = entities.LoggedModel(
            _EXPERIMENT, model_id, name, location, now, now, source_run_id=self._run_id
        )
        return self._models[model_id]

    def get_logged_model(self, model_id: str, *arguments: Any, **keywords: Any) -> Any:
        return self._models[model_id]

    def finalize_logged_model(self, model_id: str, status: Any) -> Any:
        if store := self._homes.get(model_id):
            files = str(self._spool.artifacts / self._models[model_id].name)
            place = store.get_logged_model(model_id).artifact_location
            with self._waiting():
                if os.path.isdir(files):
                    get_artifact_repository(place, (self._link.job.tracking or [None])[0]).log_artifacts(files)
                self._models[model_id] = store.finalize_logged_model(model_id, status)
        self._models[model_id].status = status
        return self._models[model_id]

    def _enter_model(self, name: str) -> str | None:
        """Its id in the search's store, which makes the URI that MLflow returns. So this call waits for that store."""
        if not self._link.job.tracking:
            return None
        (uri, path), trial = self._link.job.tracking, self._link.job.trial
        with self._waiting():
            wait_until(lambda: trial in (seen := TRACKING.read(path)).runs or seen.error, _SECONDS_FOR_THE_RUN)
            tracking = TRACKING.read(path)
            if tracking.error or trial not in tracking.runs:
                message = f"MLflow has not got this trial's run yet, so the model `{name}` is only kept as its artifact"
                self._link.notice("model", f"{message}; load it as runs:/<run id>/{name}")
                return None
            store = self._real_store(uri)
            model = store.create_logged_model(tracking.experiment_id, name, tracking.runs[trial])
        self._homes[model.model_id] = store
        return str(model.model_id)

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        """A trial cannot tag the search's experiment, and of a model only the files are kept."""

    log_outputs = record_logged_model = log_logged_model_params = set_logged_model_tags = _ignore
    set_experiment_tag = _ignore
