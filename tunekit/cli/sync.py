"""Carry out `tunekit sync`, which sends MLflow whatever it lacks of a search that has ended."""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tunekit.analysis.wording import harmless, print_damage
from tunekit.basics.errors import TunekitError, refusal
from tunekit.basics.secrets import masked_uri
from tunekit.basics.units import format_duration
from tunekit.store.live import TRACKING
from tunekit.store.view import SearchView
from tunekit.tracking.sync import Sync
from tunekit.tracking.target import Target, resolve_uri


def sync_search(path: Path, uri: str | None) -> None:
    """Bring the search's own store up to date, or copy the search to the store at `uri`."""
    view = SearchView.read(path)
    print_damage(view.record)
    if view.record.experiment.get("is_lost"):
        raise refusal("the journal no longer says what was searched", "run the search's own command again first")
    if view.record.state == "running":
        if uri or not view.uses_mlflow:
            raise refusal("the search is still running", "sync it once it has ended")
        print(f"The running search syncs by itself; MLflow lags by {format_duration(view.mlflow_lag)}.")
        return

    target = target_of(view, uri)
    shown_uri = masked_uri(target.uri)
    with closing(Sync(view.folder, target, _warn)) as sync:
        is_up_to_date = sync.finish()
    if is_up_to_date:
        print(f"MLflow at {shown_uri} is up to date.")
        return
    was_in_another_store = view.tracking.uri not in ("", shown_uri)
    if uri and was_in_another_store:
        TRACKING.write(view.folder.tracking, view.tracking)  # After half a copy, `status` must still name the old one.
    raise TunekitError(f"MLflow at {shown_uri} is not up to date; try again when it answers")


def target_of(view: SearchView, uri: str | None = None) -> Target:
    """Return the store at `uri`, or else the search's own.

    For a search that ran with `mlflow: false`, that is where it was synced to, or else the default store.
    """
    experiment = view.record.experiment
    settings = experiment["mlflow"] or {"uri": None, "experiment": None}
    target = Target.of(experiment | {"mlflow": settings}, view.folder)
    assert target
    if view.uses_mlflow and not uri:
        return target
    last_synced = replace(target, uri=view.tracking.uri)
    if not uri and last_synced.can_be_opened_again:
        return last_synced
    return replace(target, uri=resolve_uri(uri, Path.cwd()) or target.uri)


def _warn(message: str) -> None:
    print(harmless(f"warning: {message}"), file=sys.stderr)
