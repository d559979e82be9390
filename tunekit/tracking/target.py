"""Where a search's MLflow data goes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from tunekit.basics.secrets import from_the_environment, masked_uri
from tunekit.store.folder import SearchFolder
from tunekit.store.view import SearchView

_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Target:
    uri: str
    experiment: str

    @classmethod
    def of(cls, experiment: Mapping[str, Any], folder: SearchFolder) -> "Target | None":
        """From the experiment as the journal records it. The default store moves with the folder."""
        settings = experiment.get("mlflow")
        if settings is None:
            return None
        uri, name = (
            from_the_environment(settings["uri"]) or default_uri(folder.path),
            settings["experiment"] or experiment["name"],
        )
        is_no_workspace_path = uri.startswith("databricks") and not name.startswith("/")
        return cls(uri, f"/Shared/{name}" if is_no_workspace_path else name)

    @property
    def database(self) -> Path | None:
        is_sqlite = self.uri.startswith(_SQLITE)
        return Path(unquote(self.uri.removeprefix(_SQLITE).partition("?")[0])) if is_sqlite else None

    def holds(self, view: SearchView) -> bool:
        """Whether the whole search was synced to here, and not to a store that was since moved or deleted."""
        exists = self.database is None or self.database.exists()
        return exists and view.tracking.uri == masked_uri(self.uri) and view.mlflow_is_complete


def default_uri(folder: Path) -> str:
    return sqlite_uri(folder.parent / "mlflow.db")


def sqlite_uri(path: Path) -> str:
    return _SQLITE + "".join(quote(letter) if letter in "%?" else letter for letter in str(path))


def resolve_uri(written: str | None, root: Path) -> str | None:
    """With the environment's default applied and a relative SQLite path made absolute."""
    uri = os.path.expandvars(written or "") or os.environ.get("MLFLOW_TRACKING_URI")
    root = root if written else Path.cwd()
    if uri and uri.startswith(_SQLITE) and not uri.startswith(f"{_SQLITE}/"):
        path, mark, options = uri.removeprefix(_SQLITE).partition("?")
        return sqlite_uri((root / Path(path).expanduser()).resolve()) + mark + options
    if uri and uri.endswith(".db") and "://" not in uri:
        return sqlite_uri((root / Path(uri).expanduser()).resolve())
    return uri or None
