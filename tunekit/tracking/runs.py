"""Read and write one search's runs in an MLflow store.

Each write sends only what the run lacks, so it can be repeated. A team's server is asked at a modest rate.
"""

import os
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any, Final

from mlflow.entities import Metric, Param, RunTag
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from tunekit.basics.units import format_size
from tunekit.tracking.store import open_store
from tunekit.tracking.sync import SyncProgress
from tunekit.tracking.target import Target

PARENT: Final = None
"""The parent run has this key, where a trial's run has the trial's id."""
LONGEST_PARAM = 6000
_LONGEST_TAG = 8000
_CUT_MARK = " [cut]"
_METRICS_PER_BATCH = 800
_REQUESTS_PER_SECOND = 10
_TRACKING_URI = "MLFLOW_TRACKING_URI"
_NOTE_TAG = "mlflow.note.content"
_CHECKSUM_TAG = "tunekit.note_checksum"
_DESCRIPTION_OF_AN_OLDER_RELEASE = re.compile(
    r"\[The leaderboard\]\(\S+\)|\*\*(Failed|Incident): .* in the artifact `incidents\.txt`\.", re.DOTALL
)
_SKIPPED_TAG = "tunekit.skipped_files"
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
    """What MLflow is known to hold of a run."""

    id: str
    artifact_uri: str
    status: str
    tags: dict[str, str]
    params: dict[str, str]
    metrics: dict[str, float]
    """The latest value of each metric."""
    spool_offset: int = 0
    """How far the trial's own MLflow calls have been sent."""
    uploaded: set[tuple[Path, int]] = field(default_factory=set)
    """The files that have been uploaded, each with the time at which it had last been modified."""

    @classmethod
    def of(cls, mlflow_run: Any) -> "Run":
        info, data = mlflow_run.info, mlflow_run.data
        return cls(info.run_id, info.artifact_uri, info.status, dict(data.tags), dict(data.params), dict(data.metrics))


class Runs:
    def __init__(self, target: Target, search_uid: str, tell: Callable[[SyncProgress], object]) -> None:
        """Open the store and list the search's runs. `tell` is called before each request, as a sign of life."""
        if target.database and not target.database.exists():
            tell(SyncProgress(extra_seconds=_SECONDS_TO_CREATE_A_DATABASE))
        self._mlflow, self.experiment_id = open_store(target)
        self.known: dict[int | None, Run] = {}
        """The runs by trial, with the parent run under `PARENT`."""
        self.unsent = 0
        """How many metrics the current push has still to send. This is only for the user to see."""
        self._uri = target.uri
        self._is_server = target.uri.startswith(("http", "databricks"))
        self._search_uid = search_uid
        self._tell = tell
        self._next_request_at = 0.0
        self._load_runs()

    def remove_duplicates(self) -> None:
        """Delete runs that were created twice, as happens if a request to a server is retried after it took effect."""
        if self._is_server:
            self._load_runs()

    def create(self, trial: int | None, name: str, start: float, tags: Mapping[str, str], description: str = "") -> Run:
        """Create the run of a trial, or the `PARENT`. It has its tags from the start, so a later sync can find it."""
        tags = {**tags, **_description_tags(description)}
        tags = {tag: cut(text, _LONGEST_TAG) for tag, text in tags.items() if text}
        tags = {"tunekit.search": self._search_uid, **tags}
        run = Run.of(self._request().create_run(self.experiment_id, milliseconds(start), tags, name))
        self.known[trial] = run
        return run

    def delete(self, trial: int) -> None:
        self._request().delete_run(self.known.pop(trial).id)

    def write(
        self, run: Run, tags: Mapping[str, str], params: Mapping[str, str], metrics: Sequence[Metric] = ()
    ) -> None:
        """Send the metrics, the tags that have changed and the params that are new. An empty tag is deleted."""
        tags = {name: cut(text, _LONGEST_TAG) for name, text in tags.items()}
        changed_tags = {name: text for name, text in tags.items() if run.tags.get(name, "") != text}
        new_params = {name: cut(text, LONGEST_PARAM) for name, text in params.items() if name not in run.params}
        # A batch costs by its names more than by its values, so those of one name are sent together.
        metrics = sorted(metrics, key=lambda metric: metric.key)
        self._log_in_batches(run, changed_tags, new_params, metrics)
        for name, text in changed_tags.items():
            if not text:
                self._request().delete_tag(run.id, name)
        run.tags |= tags
        run.params |= new_params
        run.metrics |= {metric.key: metric.value for metric in metrics}

    def describe(self, run: Run, description: str) -> None:
        """Replace the run's description, unless a user has edited the last one. Its checksum tells."""
        wanted = _description_tags(description)
        if run.tags.get(_CHECKSUM_TAG) == wanted[_CHECKSUM_TAG]:
            return
        current = self._request().get_run(run.id).data.tags
        if _is_edited(current.get(_NOTE_TAG, ""), current.get(_CHECKSUM_TAG, "")):
            run.tags[_CHECKSUM_TAG] = wanted[_CHECKSUM_TAG]  # So MLflow is not asked again at every push.
        else:
            self.write(run, wanted, params={})

    def set_status(self, run: Run, status: str, ended: float) -> None:
        """Give the run MLflow's status for that of a trial or a search. `ended` counts only if the run is over.

        A run that has the status already costs no request, as every push calls this.
        """
        wanted = _RUN_STATUS[status]
        if run.status == wanted:
            return
        if wanted in ("RUNNING", "SCHEDULED"):
            self._request().update_run(run.id, wanted)
        else:
            self._request().set_terminated(run.id, wanted, milliseconds(ended))
        run.status = wanted

    def tag_experiment(self, name: str, text: str) -> None:
        self._request().set_experiment_tag(self.experiment_id, name, text)

    def upload(self, run: Run, folder: Path, to: str = "") -> None:
        """Upload each file under `folder` that is new or has changed, except hidden ones, to the artifact path `to`."""
        files = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
        for file in files:
            stat = file.stat()
            version = file, stat.st_mtime_ns
            if version in run.uploaded:
                continue
            self._wait_for_a_turn(extra_seconds=stat.st_size / _SLOWEST_BYTES_PER_SECOND)
            self._upload_file(run, file, "/".join(Path(to, file.parent.relative_to(folder)).parts))
            run.uploaded.add(version)

    def upload_texts(self, run: Run, texts: Mapping[str, str]) -> None:
        """Upload each text as a file, whose name is its key. MLflow uploads from a disk, so they are written first."""
        with tempfile.TemporaryDirectory() as folder:
            for name, text in texts.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            self.upload(run, Path(folder))

    def delete_files(self, run: Run, prefixes: Sequence[str]) -> None:
        """Delete each file or folder at the top of the run's artifacts whose name begins with one of the prefixes.

        That is how the files of an earlier winner go, once a resumed search has another.
        """
        self._wait_for_a_turn()
        for entry in self._artifacts(run).list_artifacts():
            if entry.path.startswith(tuple(prefixes)):
                self._wait_for_a_turn()
                self._artifacts(run).delete_artifacts(entry.path)
                run.uploaded.clear()  # What was deleted may have to be uploaded again.

    def _request(self) -> Any:
        """Wait for a turn, and return MLflow's client for one request."""
        self._wait_for_a_turn()
        return self._mlflow

    def _wait_for_a_turn(self, extra_seconds: float = 0.0) -> None:
        """Keep to a server's rate, and tell the owner that a request follows, which may take `extra_seconds` longer."""
        if self._is_server:
            time.sleep(max(self._next_request_at - time.monotonic(), 0))
            self._next_request_at = time.monotonic() + 1 / _REQUESTS_PER_SECOND
        self._tell(SyncProgress(extra_seconds=extra_seconds, unsent=max(self.unsent, 0)))

    def _load_runs(self) -> None:
        """Add the store's runs of this search to `known`, and delete any duplicate that holds no metric.

        Of two runs of one trial, the one that is known already is kept, or else the one with more params.
        """
        for mlflow_run in sorted(self._list_runs(), key=lambda each: -len(each.data.params)):
            tags = mlflow_run.data.tags
            key = int(tags["tunekit.trial"]) if "tunekit.trial" in tags else PARENT
            kept = self.known.setdefault(key, Run.of(mlflow_run))
            if kept.id != mlflow_run.info.run_id and not mlflow_run.data.metrics:
                self._request().delete_run(mlflow_run.info.run_id)

    def _list_runs(self) -> list[Any]:
        """Return MLflow's runs of this search, from all pages of the answer.

        They are found by their tag, so that a sync that starts again goes on with them and creates no second set.
        """
        query = f"tags.`tunekit.search` = '{self._search_uid}'"
        found = []
        page_token = None
        while True:
            page = self._request().search_runs([self.experiment_id], query, page_token=page_token)
            found += page
            page_token = page.token
            if not page_token:
                return found

    def _log_in_batches(self, run: Run, tags: dict[str, str], params: dict[str, str], metrics: list[Metric]) -> None:
        """Send the metrics in batches that MLflow accepts. The params and the non-empty tags go with the first."""
        unsent_tags = [RunTag(name, text) for name, text in tags.items() if text]
        unsent_params = [Param(name, text) for name, text in params.items()]
        start = 0
        while start < len(metrics) or unsent_tags or unsent_params:
            batch = metrics[start : start + _METRICS_PER_BATCH]
            self._request().log_batch(run.id, batch, unsent_params, unsent_tags, synchronous=True)
            self.unsent -= len(batch)
            start += len(batch)
            unsent_tags, unsent_params = [], []

    def _artifacts(self, run: Run) -> Any:
        """Return MLflow's repository of the run's files.

        MLflow finds a server's own artifacts through a variable. That must not stay set in a user's process.
        """
        earlier = os.environ.get(_TRACKING_URI)
        os.environ[_TRACKING_URI] = self._uri
        try:
            return get_artifact_repository(run.artifact_uri)
        finally:
            if earlier is None:
                del os.environ[_TRACKING_URI]
            else:
                os.environ[_TRACKING_URI] = earlier

    def _upload_file(self, run: Run, file: Path, artifact_path: str) -> None:
        """Upload one file. If the server refuses it as too large, skip it, since trying again would never help."""
        try:
            self._artifacts(run).log_artifact(str(file), artifact_path or None)
        except OSError as error:
            response = getattr(error, "response", None)
            if getattr(response, "status_code", None) != HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                raise
            self._note_a_skipped_file(run, file)

    def _note_a_skipped_file(self, run: Run, file: Path) -> None:
        """Add the file's name to a tag of the run and warn the user, so that nobody takes its files for complete."""
        skipped = {*run.tags.get(_SKIPPED_TAG, "").split(", "), file.name} - {""}
        self.write(run, {_SKIPPED_TAG: ", ".join(sorted(skipped))}, params={})
        warning = (
            f"MLflow's server refused {file.name} ({format_size(file.stat().st_size)}) as too large (413); "
            f"such files are skipped, and named in the run's tag {_SKIPPED_TAG}"
        )
        self._tell(SyncProgress(warning=warning))


def _description_tags(description: str) -> dict[str, str]:
    text = cut(description, _LONGEST_TAG)
    return {_NOTE_TAG: text, _CHECKSUM_TAG: text and f"{zlib.crc32(text.encode()):08x}"}


def _is_edited(description: str, checksum: str) -> bool:
    """Tell whether a user has changed a description. Releases up to 0.3.0 left no checksum, so their form tells."""
    if not checksum and _DESCRIPTION_OF_AN_OLDER_RELEASE.fullmatch(description):
        return False
    return _description_tags(description)[_CHECKSUM_TAG] != checksum


def cut(text: str, longest: int) -> str:
    """Return the text with at most `longest` characters. If it had more, it ends in a mark that says so.

    MLflow limits the length of params and tags, and one that is too long could fail its whole batch.
    """
    if len(text) <= longest:
        return text
    return text[: longest - len(_CUT_MARK)] + _CUT_MARK


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
