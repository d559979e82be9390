"""MLflow's web app, with one script added to its page.

MLflow forgets a shared view at Back or a reload, and falls back to the view that the browser has saved. So the script
saves the view of a leaderboard's link there.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from flask import request
from mlflow.server import app

_WRAPPER = "mlflow.server.fastapi_app"  # Where MLflow has this, it serves that around the Flask app.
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
    app.after_request(_with_script)
    return import_module(_WRAPPER).app if find_spec(_WRAPPER) else app


def _with_script(response: Any) -> Any:
    if request.path == "/" and response.status_code == 200:
        response.direct_passthrough = False
        response.set_data(response.get_data().replace(b"</head>", _SCRIPT + b"</head>", 1))
    return response
