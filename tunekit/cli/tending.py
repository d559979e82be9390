"""`tunekit stop` and `tunekit sync`."""

import sys
from dataclasses import replace
from pathlib import Path

from tunekit.review.snapshot import Snapshot, find_folder
from tunekit.review.wording import harmless, shown_path
from tunekit.spec.errors import TunekitError, refusal
from tunekit.spec.secrets import masked_uri
from tunekit.spec.units import format_duration
from tunekit.store.live import TRACKING
from tunekit.system.clock import wait_until
from tunekit.tracking.sync import Sync
from tunekit.tracking.target import Target, resolve_uri

_STOP_SECONDS = 30.0


def stop_search(path: Path) -> None:
    folder = find_folder(path)
    if not folder.is_held:
        print(f"No search is running in {shown_path(folder.path)}.")
        return
    # A file rather than a signal: it also reaches a notebook, or another machine that shares the folder.
    try:
        folder.stop_request.touch()
    except OSError as error:
        fix = f"stop it as the user who runs it: {folder.holder()}"
        raise refusal(f"cannot write to {folder.path}: {error.strerror}", fix) from None
    if not wait_until(lambda: not folder.is_held, _STOP_SECONDS):
        raise TunekitError(f"the search has not stopped within {_STOP_SECONDS:.0f} s; it is held by {folder.holder()}")
    print("Stopped. The command that started it resumes it.")


def sync_search(path: Path, uri: str | None) -> None:
    snapshot = Snapshot.read(path)
    experiment = snapshot.record.experiment
    if snapshot.record.state == "running":
        if uri or not snapshot.uses_mlflow:
            raise refusal("the search is still running", "sync it once it has ended")
        print(f"The running search syncs by itself; MLflow lags by {format_duration(snapshot.mlflow_lag)}.")
        return
    target = Target.of(
        experiment | {"mlflow": experiment["mlflow"] or {"uri": None, "experiment": None}}, snapshot.folder
    )
    assert target
    if uri or not snapshot.uses_mlflow:
        target = replace(target, uri=resolve_uri(uri, Path.cwd()) or target.uri)
    sync = Sync(snapshot.folder, target, lambda message: print(harmless(f"warning: {message}"), file=sys.stderr))
    try:
        if not sync.finish():
            if uri and snapshot.tracking.uri not in ("", masked_uri(target.uri)):
                TRACKING.write(snapshot.folder.tracking, snapshot.tracking)  # Half a copy does not replace its store.
            raise TunekitError(f"MLflow at {masked_uri(target.uri)} is not up to date; try again when it answers")
    finally:
        sync.close()
    print(f"MLflow at {masked_uri(target.uri)} is up to date.")
