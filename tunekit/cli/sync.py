"""`tunekit sync` and `ui`."""

import re
import signal
import sys
from dataclasses import replace
from pathlib import Path

from tunekit.analysis.wording import harmless, print_damage
from tunekit.basics.errors import TunekitError, refusal
from tunekit.basics.secrets import masked_uri
from tunekit.basics.units import format_duration
from tunekit.store.live import TRACKING
from tunekit.store.view import SearchView
from tunekit.tracking import leaderboard
from tunekit.tracking.server import serving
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


def serve_ui(path: Path, port: int | None) -> None:

    view = SearchView.read(path)
    record, target = view.record, Target.of(view.record.experiment, view.folder)
    if target is None:
        raise refusal("this search ran with `mlflow: false`", "use `tunekit report`, or run it again with MLflow on")
    if record.state != "running" and not (record.state == "finished" and target.holds(view)):
        sync_search(path, None)
    experiment_id = SearchView.read(path).tracking.experiment_id
    if experiment_id is None:
        raise TunekitError("MLflow has nothing of this search yet; try again in a moment")

    def show_links(server: str) -> None:
        ready, plain = leaderboard.links(server, experiment_id, record)
        print(
            f"The leaderboard:\n\n  {ready}\n\nThe same runs, if your MLflow lacks that view:\n\n  {plain}\n",
            flush=True,
        )

    if target.uri.startswith("http"):
        show_links(re.sub(r"://[^/]*@", "://", target.uri))
        return
    if target.uri.startswith("databricks"):
        print(f"Open experiment {experiment_id} in your workspace.")
        return
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    print("Starting MLflow's server...", flush=True)
    with serving(target.uri, port) as (address, server):
        show_links(address)
        print("Ctrl-C ends the server.", flush=True)
        while not server.wire.closed:
            server.wire.drain(1.0)
    raise TunekitError("MLflow's server has died; run this command again")
