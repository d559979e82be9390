"""Serve MLflow's web app with `web_app.js` added to its page, which keeps the user on a search's leaderboard."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from flask import request
from mlflow.server import app

_FASTAPI_APP = "mlflow.server.fastapi_app"
_SCRIPT = b"<script>" + Path(__file__).with_suffix(".js").read_bytes() + b"</script>"


def create_app() -> Any:
    """Return the app for `mlflow server`. Newer releases of MLflow serve their Flask app from within a FastAPI one."""
    app.after_request(_with_script)
    if find_spec(_FASTAPI_APP):
        return import_module(_FASTAPI_APP).app
    return app


def _with_script(response: Any) -> Any:
    """Add the script to the UI's one page, and leave every other response as it is."""
    if request.path == "/" and response.status_code == 200:
        response.direct_passthrough = False  # Flask streams a static file, and would not let it be read.
        response.set_data(response.get_data().replace(b"</head>", _SCRIPT + b"</head>", 1))
    return response
