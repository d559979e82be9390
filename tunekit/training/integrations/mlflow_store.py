"""An MLflow tracking store that writes to the trial's spool, so that training code never waits for a server.

Whatever run or experiment the code starts, it gets the trial's. Questions about other runs, such as for a
pretrained model, go to the real store. The one private name of MLflow's that this needs is used in `install`.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from mlflow import entities
from mlflow.store.entities import PagedList
from mlflow.store.tracking.abstract_store import AbstractStore
from mlflow.tracking._tracking_service.utils import _tracking_store_registry

from tunekit.store.spool import Logged, Spool

_EXPERIMENT = "0"


def install(spool: Spool) -> None:
    """Stand in for the store of every tracking URI, as the code may set one of its own."""
    store, real_store = SpoolStore(spool), _tracking_store_registry.get_store
    _tracking_store_registry.get_store = cache(lambda *where: _Router(store, partial(real_store, *where)))


class _Router:
    def __init__(self, spooled: "SpoolStore", real: Callable[[], Any]) -> None:
        self._spooled = spooled
        self._real = real

    def __getattr__(self, name: str) -> Any:
        if name in ("get_run", "get_logged_model", "get_metric_history"):
            return partial(self._look_up, name)
        is_spooled = name in vars(SpoolStore) or name.startswith(("log_metric", "log_param", "set_tag", "log_batch"))
        if is_spooled or "async" in name or not hasattr(AbstractStore, name):
            return getattr(self._spooled, name)
        return getattr(self._real(), name)

    def _look_up(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        is_ours = self._spooled.has(arguments[0] if arguments else keywords.get("run_id") or keywords["model_id"])
        return getattr(self._spooled if is_ours else self._real(), name)(*arguments, **keywords)


class SpoolStore(AbstractStore):
    def __init__(self, spool: Spool) -> None:
        super().__init__()
        self._spool = spool
        self._run_id = uuid.uuid4().hex
        self._metrics: dict[str, Any] = {}
        self._params: dict[str, Any] = {}
        self._tags: dict[str, Any] = {}
        self._models: dict[str, Any] = {}
        self._experiment_name = "Default"

    def has(self, identifier: str) -> bool:
        return identifier == self._run_id or identifier in self._models

    def get_experiment(self, experiment_id: str) -> Any:
        return entities.Experiment(_EXPERIMENT, self._experiment_name, self._spool.artifacts.as_uri(), "active")

    def get_experiment_by_name(self, experiment_name: str) -> Any:
        self._experiment_name = experiment_name
        return self.get_experiment(_EXPERIMENT)

    def create_experiment(self, *arguments: Any, **keywords: Any) -> str:
        return _EXPERIMENT

    def create_run(self, experiment_id: str, user_id: str, start_time: int, tags: Sequence[Any], run_name: str) -> Any:
        self.log_batch(self._run_id, [], [], tags)
        return self.get_run(self._run_id)

    def get_run(self, run_id: str) -> Any:
        location = self._spool.artifacts.as_uri()
        info = entities.RunInfo(self._run_id, _EXPERIMENT, "", "RUNNING", 0, None, "active", location, "trial")
        data = entities.RunData(*(list(kind.values()) for kind in (self._metrics, self._params, self._tags)))
        return entities.Run(info, data, entities.RunInputs([], []), entities.RunOutputs([]))

    def update_run_info(self, run_id: str, *arguments: Any, **keywords: Any) -> Any:
        """The run's status is the trial's."""
        return self.get_run(run_id).info

    def log_batch(self, run_id: str, metrics: Sequence[Any], params: Sequence[Any], tags: Sequence[Any]) -> None:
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
        """A model's files become artifacts of the run, in a folder of its name."""
        model_id, name, now = f"m-{uuid.uuid4().hex}", name or "model", round(time.time() * 1000)
        location = (self._spool.artifacts / name).as_uri()
        self._models[model_id] = entities.LoggedModel(
            _EXPERIMENT, model_id, name, location, now, now, source_run_id=self._run_id
        )
        return self._models[model_id]

    def get_logged_model(self, model_id: str, *arguments: Any, **keywords: Any) -> Any:
        return self._models[model_id]

    def finalize_logged_model(self, model_id: str, status: Any) -> Any:
        self._models[model_id].status = status
        return self._models[model_id]

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        """A trial cannot tag the search's experiment, and of a model only the files are kept."""

    log_outputs = record_logged_model = log_logged_model_params = set_logged_model_tags = _ignore
    set_experiment_tag = _ignore
