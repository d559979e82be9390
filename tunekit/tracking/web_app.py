"""Serve MLflow's web app with one script added to its page.

MLflow forgets a shared view at Back or a reload, and falls back to the view that the browser has saved. So the script
saves the view of a leaderboard's link there.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from flask import request
from mlflow.server import app

_FASTAPI_APP = "mlflow.server.fastapi_app"
_SCRIPT = b"""<script>
(function saveSharedView() {
  addEventListener("hashchange", saveSharedView, { once: true });
  const link = location.hash.match(/experiments\\/(\\w+)\\/runs\\?.*viewStateShareKey=(\\w+)$/);
  if (!link) return;
  const query = new XMLHttpRequest();
  query.open("GET", "ajax-api/2.0/mlflow/experiments/get?experiment_id=" + link[1], false);
  query.send();
  const tag = JSON.parse(query.responseText).experiment.tags.find(tag => tag.key.endsWith("State." + link[2]));
  const place = `MLflowLocalStorage-1.1-ExperimentPage-["${link[1]}"]-ReactComponentState`;
  if (tag) localStorage.setItem(place, JSON.parse(tag.value).state);
})();
</script>"""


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
