"""Say to which MLflow store and experiment a search's data goes. Nothing here imports MLflow."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tunekit.basics.secrets import MASK, from_the_environment, masked_uri
from tunekit.store.folder import SearchFolder
from tunekit.store.live import Tracking
from tunekit.store.view import SearchView

_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Target:
    uri: str
    experiment: str
    """The name of the MLflow experiment."""

    @classmethod
    def of(cls, experiment: Mapping[str, Any], folder: SearchFolder) -> "Target | None":
        """Return the target of an experiment as the journal records it, or `None` under `mlflow: false`.

        The default store is not recorded, but found beside the search folder. So it can be moved along with that.
        """
        settings = experiment.get("mlflow")
        if settings is None:
            return None
        uri = from_the_environment(settings["uri"]) or default_uri(folder.path)
        name = settings["experiment"] or experiment["name"]
        if uri.startswith("databricks") and not name.startswith("/"):
            name = f"/Shared/{name}"  # Databricks takes only a path in the workspace.
        return cls(uri, name)

    @property
    def database(self) -> Path | None:
        """The file of a SQLite store, which tunekit itself must create and check. Any other store has none."""
        if not self.uri.startswith(_SQLITE):
            return None
        path, _, _ = self.uri.removeprefix(_SQLITE).partition("?")
        return Path(unquote(path))

    @property
    def can_be_opened_again(self) -> bool:
        """Whether a recorded URI still leads to its store. It may have lost its password, and a file may have moved."""
        return bool(self.uri) and MASK not in self.uri and (self.database is None or self.database.exists())

    @property
    def deleted_experiment_message(self) -> str:
        return f"the experiment {self.experiment!r} is deleted; restore it, or set mlflow.experiment"

    def holds(self, view: SearchView) -> bool:
        """Tell whether the whole search was synced to this store, and not to one that was since moved or deleted.

        If so, a resume with nothing to run and `tunekit ui` need no sync.
        """
        exists = self.database is None or self.database.exists()
        return exists and view.tracking.uri == masked_uri(self.uri) and view.mlflow_is_complete

    def tracking_from(self, recorded: Tracking) -> Tracking:
        """Return how far this store has been brought. What was recorded for another store says nothing about it."""
        uri = masked_uri(self.uri)
        return recorded if recorded.uri == uri else Tracking(uri)


def default_uri(folder: Path) -> str:
    """Return the URI of the store beside a search folder, which the searches next to it share."""
    return sqlite_uri(folder.parent / "mlflow.db")


def sqlite_uri(path: Path) -> str:
    """Return the URI of a database. Only the two characters that have a meaning in it are escaped."""
    return _SQLITE + str(path).replace("%", "%25").replace("?", "%3F")


def resolve_uri(written: str | None, root: Path) -> str | None:
    """Return the URI that the user has written, or else the environment's, in a form that holds in any folder.

    A relative SQLite path starts at `root` if the user wrote it, and otherwise at the working directory.
    """
    uri = os.path.expandvars(written or "") or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return None
    if not written:
        root = Path.cwd()
    is_relative_sqlite = uri.startswith(_SQLITE) and not uri.startswith(f"{_SQLITE}/")
    if is_relative_sqlite:
        path, mark, options = uri.removeprefix(_SQLITE).partition("?")
        return _absolute_sqlite_uri(path, root) + mark + options
    if uri.endswith(".db") and "://" not in uri:
        return _absolute_sqlite_uri(uri, root)
    return uri


def _absolute_sqlite_uri(path: str, root: Path) -> str:
    return sqlite_uri((root / Path(path).expanduser()).resolve())
