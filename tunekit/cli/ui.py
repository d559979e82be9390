"""Carry out `tunekit ui`, which leads the user to a search's leaderboard in MLflow."""

import re
import signal
from pathlib import Path
from typing import NoReturn

from tunekit.basics.errors import TunekitError
from tunekit.cli.signals import exit_on
from tunekit.cli.sync import sync_search, target_of
from tunekit.model.search_record import SearchRecord
from tunekit.store.view import SearchView
from tunekit.tracking import leaderboard
from tunekit.tracking.server import serving
from tunekit.tracking.target import Target


def serve_ui(path: Path, port: int | None) -> None:
    """Bring the store up to date, and print the links. A store that has no server of its own is served until Ctrl-C."""
    view = SearchView.read(path)
    target = target_of(view)
    if _needs_a_sync(view, target):
        sync_search(path, None)
    experiment_id = SearchView.read(path).tracking.experiment_id
    if experiment_id is None:
        raise TunekitError("MLflow has nothing of this search yet; try again in a moment")

    if target.uri.startswith("http"):
        without_credentials = re.sub(r"://[^/]*@", "://", target.uri)
        _print_links(without_credentials, experiment_id, view.record)
    elif target.uri.startswith("databricks"):
        print(f"Open experiment {experiment_id} in your workspace.")
    else:
        _serve_until_interrupted(target, port, experiment_id, view.record)


def _needs_a_sync(view: SearchView, target: Target) -> bool:
    """Tell whether the store may lack something. A search syncs itself, but skips the files after an interrupt."""
    if view.record.state == "running":
        return not view.uses_mlflow
    return view.record.state != "finished" or not target.holds(view)


def _serve_until_interrupted(target: Target, port: int | None, experiment_id: str, record: SearchRecord) -> NoReturn:
    """Run an MLflow server until Ctrl-C, for a store such as a SQLite file, which a browser cannot open by itself."""
    exit_on(signal.SIGINT, signal.SIGTERM)
    print("Starting MLflow's server...", flush=True)
    with serving(target.uri, port) as (address, server):
        _print_links(address, experiment_id, record)
        print("Ctrl-C ends the server.", flush=True)
        while not server.wire.closed:
            server.wire.drain(1.0)
    raise TunekitError("MLflow's server has died; run this command again")


def _print_links(server: str, experiment_id: str, record: SearchRecord) -> None:
    links = leaderboard.links(server, experiment_id, record)
    print(f"The leaderboard:\n\n  {links.shared_view}\n")
    print(f"The same runs, if your MLflow lacks that view:\n\n  {links.plain_list}\n", flush=True)
