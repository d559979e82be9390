"""`tunekit sync`."""

import sys
from dataclasses import replace
from pathlib import Path

from tunekit.review.view import SearchView
from tunekit.review.wording import harmless, print_damage
from tunekit.spec.errors import TunekitError, refusal
from tunekit.spec.secrets import masked_uri
from tunekit.spec.units import format_duration
from tunekit.store.live import TRACKING
from tunekit.tracking.sync import Sync
from tunekit.tracking.target import Target, resolve_uri


def sync_search(path: Path, uri: str | None) -> None:
    view = SearchView.read(path)
    experiment = view.record.experiment
    print_damage(view.record)
    if experiment.get("is_lost"):
        raise refusal("the journal no longer says what was searched", "run the search's own command again first")
    if view.record.state == "running":
        if uri or not view.uses_mlflow:
            raise refusal("the search is still running", "sync it once it has ended")
        print(f"The running search syncs by itself; MLflow lags by {format_duration(view.mlflow_lag)}.")
        return
    target = Target.of(experiment | {"mlflow": experiment["mlflow"] or {"uri": None, "experiment": None}}, view.folder)
    assert target
    if uri or not view.uses_mlflow:
        target = replace(target, uri=resolve_uri(uri, Path.cwd()) or target.uri)
    sync = Sync(view.folder, target, lambda message: print(harmless(f"warning: {message}"), file=sys.stderr))
    try:
        if not sync.finish():
            if uri and view.tracking.uri not in ("", masked_uri(target.uri)):
                TRACKING.write(view.folder.tracking, view.tracking)  # Half a copy does not replace its store.
            raise TunekitError(f"MLflow at {masked_uri(target.uri)} is not up to date; try again when it answers")
    finally:
        sync.close()
    print(f"MLflow at {masked_uri(target.uri)} is up to date.")
