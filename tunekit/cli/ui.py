"""`tunekit ui`."""

import re
import signal
import sys
from pathlib import Path

from tunekit.review.view import SearchView
from tunekit.spec.errors import TunekitError, refusal


def serve_ui(path: Path, port: int | None) -> None:
    from tunekit.cli.sync import sync_search
    from tunekit.tracking import leaderboard
    from tunekit.tracking.server import serving
    from tunekit.tracking.target import Target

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
