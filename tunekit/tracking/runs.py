"""One search's runs in an MLflow store. Each write sends only what the run lacks, so it can be repeated."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from tunekit.basics.units import format_size
from tunekit.tracking.store import open_store
from tunekit.tracking.sync import Progress
from tunekit.tracking.target import Target

LONGEST_PARAM, _LONGEST_TAG = 6000, 8000
_METRICS_PER_BATCH = 800
_REQUESTS_PER_SECOND = 10
_TRACKING_URI = "MLFLOW_TRACKING_URI"
_SKIPPED = "tunekit.skipped_files"
_SECONDS_TO_CREATE_A_DATABASE = 120.0
_SLOWEST_BYTES_PER_SECOND = 500_000

# MLflow draws KILLED like FAILED, so a pruned trial, which did nothing wrong, is FINISHED.
_RUN_STATUS = {
    "pending": "SCHEDULED",
    "paused": "SCHEDULED",
    "running": "RUNNING",
    "completed": "FINISHED",
    "pruned": "FINISHED",
    "finished": "FINISHED",
    "interrupted": "KILLED",
    "failed": "FAILED",
    "aborted": "FAILED",
}


@dataclass
class Run:
    """A run as MLflow has it."""

    id: str
    artifact_uri: str
    status: str
    tags: dict[str, str]
    params: dict[str, str]
    metrics: dict[str, float]
    """The latest of each."""
    spool_offset: int = 0
    uploaded: set[tuple[Path, int]] = field(default_factory=set)

    @classmethod
    def of(cls, run: Any) -> "Run":
        info, data = run.info, run.data
        return cls(info.run_id, info.artifact_uri, info.status, dict(data.tags), dict(data.params), dict(data.metrics))


class Runs:
    """`tell` is called between requests."""

    def __init__(self, target: Target, search: str, tell: Callable[[Progress], object]) -> None:
        if target.database and not target.database.exists():
            tell(Progress(needs=_SECONDS_TO_CREATE_A_DATABASE))
        self.unsent = 0
        self._mlflow, self.experiment_id = open_store(target)
        self._uri, self._is_server = target.uri, target.uri.startswith(("http", "databricks"))
        self._search = search
        self._tell = tell
        self._next_request = 0.0
        self.known: dict[int | None, Run] = {}
        """By trial; the parent run is under `None`."""
        self._list()

    @property
    def _client(self) -> Any:
        """For one request."""
        self._take_turn()
        return self._mlflow

    def remove_duplicates(self) -> None:
        """A request to create a run may have been retried although it took effect."""
        if self._is_server:
            self._list()

    def _list(self) -> None:
        token = None
        found: list[Any] = []
        while token or not found:
            query = f"tags.`tunekit.search` = '{self._search}'"
            found.append(self._client.search_runs([self.experiment_id], query, page_token=token))
            token = found[-1].token
        for run in sorted((run for page in found for run in page), key=lambda run: -len(run.data.params)):
            number = run.data.tags.get("tunekit.trial")
            kept = self.known.setdefault(None if number is None else int(number), Run.of(run))
            if kept.id != run.info.run_id and not run.data.metrics:
                self._client.delete_run(run.info.run_id)

    def _take_turn(self, needs: float = 0.0) -> None:
        """A team's server is asked at a modest rate."""
        if self._is_server:
            time.sleep(max(self._next_request - time.monotonic(), 0))
            self._next_request = time.monotonic() + 1 / _REQUESTS_PER_SECOND
        self._tell(Progress(needs=needs, unsent=max(self.unsent, 0)))

    def create(self, key: int | None, name: str, start: float, tags: Mapping[str, str]) -> Run:
        tags = {"tunekit.search": self._search} | {name: cut(text, _LONGEST_TAG) for name, text in tags.items() if text}
        run = self.known[key] = Run.of(self._client.create_run(self.experiment_id, milliseconds(start), tags, name))
        return run

    def delete(self, key: int) -> None:
        self._client.delete_run(self.known.pop(key).id)

    def write(
        self, run: Run, tags: Mapping[str, str], params: Mapping[str, str], metrics: Sequence[Metric] = ()
    ) -> None:
        """An empty tag is an absent one."""
        tags = {name: cut(text, _LONGEST_TAG) for name, text in tags.items()}
        new_tags = [RunTag(name, text) for name, text in tags.items() if text and run.tags.get(name) != text]
        new_params = [Param(name, cut(text, LONGEST_PARAM)) for name, text in params.items() if name not in run.params]
        metrics = sorted(metrics, key=lambda metric: metric.key)  # A batch costs by its names, more than its values.
        for start in range(0, max(len(metrics), bool(new_tags or new_params)), _METRICS_PER_BATCH):
            extras = ([], []) if start else (new_params, new_tags)
            self._client.log_batch(run.id, metrics[start : start + _METRICS_PER_BATCH], *extras, synchronous=True)
            self.unsent -= min(len(metrics) - start, _METRICS_PER_BATCH)
        for name in [name for name, text in tags.items() if not text and run.tags.get(name)]:
            self._client.delete_tag(run.id, name)
        run.tags |= tags
        run.params |= {param.key: param.value for param in new_params}
        run.metrics |= {metric.key: metric.value for metric in metrics}

    def set_status(self, run: Run, status: str, ended: float) -> None:
        wanted = _RUN_STATUS[status]
        if run.status != wanted and wanted in ("RUNNING", "SCHEDULED"):
            self._client.update_run(run.id, wanted)
        elif run.status != wanted:
            self._client.set_terminated(run.id, wanted, milliseconds(ended))
        run.status = wanted

    def tag_experiment(self, name: str, text: str) -> None:
        self._client.set_experiment_tag(self.experiment_id, name, text)

    def upload(self, run: Run, folder: Path, to: str = "") -> None:
        """Every file under `folder` that is new or has changed."""
        for file in sorted(path for path in folder.rglob("[!.]*") if path.is_file()):
            stat = file.stat()
            if (file, stat.st_mtime_ns) not in run.uploaded:
                self._take_turn(stat.st_size / _SLOWEST_BYTES_PER_SECOND)
                self._upload_file(run, file, "/".join(Path(to, file.parent.relative_to(folder)).parts))
                run.uploaded.add((file, stat.st_mtime_ns))

    def delete_files(self, run: Run, prefix: str | tuple[str, ...]) -> None:
        """Those at the top of its artifacts whose names begin so."""
        self._take_turn()
        for entry in self._artifacts(run).list_artifacts():
            if entry.path.startswith(prefix):
                self._take_turn()
                self._artifacts(run).delete_artifacts(entry.path)
                run.uploaded.clear()

    def _artifacts(self, run: Run) -> Any:
        """MLflow finds a server's own artifacts through a variable, which must not stay set in a user's process."""
        earlier = os.environ.get(_TRACKING_URI)
        os.environ[_TRACKING_URI] = self._uri
        try:
            return get_artifact_repository(run.artifact_uri)
        finally:
            del os.environ[_TRACKING_URI]
            if earlier is not None:
                os.environ[_TRACKING_URI] = earlier

    def _upload_file(self, run: Run, file: Path, place: str) -> None:
        try:
            self._artifacts(run).log_artifact(str(file), place or None)
        except OSError as error:
            if getattr(getattr(error, "response", None), "status_code", None) != HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                raise
            skipped = {*run.tags.get(_SKIPPED, "").split(", "), file.name} - {""}
            self.write(run, {_SKIPPED: ", ".join(sorted(skipped))}, {})
            message = f"MLflow's server refused {file.name} ({format_size(file.stat().st_size)}) as too large (413)"
            self._tell(Progress(warning=f"{message}; such files are skipped, and named in the run's tag {_SKIPPED}"))

    def upload_texts(self, run: Run, texts: Mapping[str, str]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in texts.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            self.upload(run, Path(folder))


def cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 6] + " [cut]"


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
