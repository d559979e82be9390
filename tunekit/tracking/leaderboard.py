"""A ready view of one search in the MLflow UI.

Its format is MLflow's own and undocumented. The link repeats the filter and the order as plain parameters,
which still give this search's runs, best first, where the view is not understood.
"""

import json
from urllib.parse import quote, urlencode

from tunekit.store.records import SearchRecord

_MOST_COLUMNS = 12


def tag(record: SearchRecord) -> str:
    return f"mlflow.sharedViewState.{record.uid}"


def view(record: SearchRecord, score: str, params: list[str]) -> str:
    params = params[:_MOST_COLUMNS]
    chart = {
        "uuid": "parallel",
        "type": "PARALLEL",
        "selectedParams": params,
        "selectedMetrics": [score],
        "metricSectionId": "search",
        "deleted": False,
        "isGenerated": False,
        "runsCountToCompare": 100,
    }
    columns = [f"metrics.`{score}`", *(f"params.`{name}`" for name in params)]
    state = {
        **_selection(record, score),
        "selectedColumns": [*columns, "tags.`tunekit.status`", "tags.`tunekit.cause`"],
        "runsHiddenMode": "SHOWALL",
        "compareRunSections": [
            {"uuid": "search", "name": "Search", "display": True, "isReordered": False, "columns": 1}
        ],
        "compareRunCharts": [chart],
    }
    return json.dumps({"name": record.name, "createdAt": round(record.created * 1000), "state": json.dumps(state)})


def link(server: str, experiment_id: str, record: SearchRecord, score: str) -> str:
    query = {"workflowType": "machine_learning", "viewStateShareKey": record.uid, **_selection(record, score)}
    query["orderByAsc"] = json.dumps(query["orderByAsc"])
    return f"{server.rstrip('/')}/#/experiments/{experiment_id}/runs?{urlencode(query, quote_via=quote)}"


def _selection(record: SearchRecord, score: str) -> dict[str, object]:
    """Without the parent run, under which MLflow would fold the trials away."""
    return {
        "searchFilter": f"tags.`tunekit.search` = '{record.uid}' and tags.`tunekit.trial` != ''",
        "orderByKey": f"metrics.`{score}`",
        "orderByAsc": record.objective.mode == "min",
    }
