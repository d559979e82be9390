"""A ready view of one search in the MLflow UI.

Its format is MLflow's own and undocumented, so there is a plain link too, with only a filter and an order.
"""

import json
import struct
from urllib.parse import quote, urlencode

from tunekit.analysis.wording import ranked_by
from tunekit.model.search_record import SearchRecord
from tunekit.model.standing import Row

MOST_COLUMNS = 8
_DEFAULTS: dict[str, object] = {"startTime": "ALL", "lifecycleFilter": "Active", "modelVersionFilter": "All Runs"}
_DEFAULTS |= {"datasetsFilter": [], "runsPinned": [], "runsHidden": [], "runsExpanded": {}, "groupsExpanded": {}}


def tag(record: SearchRecord) -> str:
    return f"mlflow.sharedViewState.{record.uid}"


def order_tag(row: Row) -> str:
    """A text that sorts as the standing does. A rank would have to be written again whenever another trial ends."""
    bits = (int.from_bytes(struct.pack(">d", number + 0.0)) for number in row.order)
    return "".join(f"{word ^ (2**64 - 1 if word >> 63 else 2**63):016x}" for word in bits)


def view(record: SearchRecord, score: str, params: list[str], in_the_chart: list[str]) -> str:
    chart = {
        "uuid": "parallel",
        "type": "PARALLEL",
        "selectedParams": in_the_chart,
        "selectedMetrics": [score],
        "metricSectionId": "search",
        "deleted": False,
        "isGenerated": False,
        "runsCountToCompare": 1000,
    }
    columns = [f"metrics.`{score}`", *(f"params.`{name}`" for name in params)]
    state = {
        **_selection(record),
        "selectedColumns": [*columns, *(f"tags.`tunekit.{name}`" for name in ("role", "status", "cause", "restarts"))],
        "runsHiddenMode": "SHOWALL",
        "compareRunSections": [
            {"uuid": "search", "name": "Search", "display": True, "isReordered": False, "columns": 1}
        ],
        "isAccordionReordered": True,  # Or MLflow would sort its own sections above this one.
        "compareRunCharts": [chart],
    }
    return json.dumps(
        {
            **_DEFAULTS | state,  # Older releases of MLflow look for it here, and fill in nothing.
            "name": f"{record.name}, by {ranked_by(record)}",
            "createdAt": round(record.created * 1000),
            "state": json.dumps(state),
        }
    )


def links(server: str, experiment_id: str, record: SearchRecord) -> tuple[str, str]:
    """To the view, and the plain one. They cannot be one link, as MLflow ignores a view beside a filter."""
    runs = f"{server.rstrip('/')}/#/experiments/{experiment_id}/runs?workflowType=machine_learning"
    selection = _selection(record)
    plain = urlencode(selection | {"orderByAsc": json.dumps(selection["orderByAsc"])}, quote_via=quote)
    return f"{runs}&viewStateShareKey={record.uid}", f"{runs}&{plain}"


def _selection(record: SearchRecord) -> dict[str, object]:
    """Without the parent run, under which MLflow would fold the trials away."""
    return {
        "searchFilter": f"tags.`tunekit.search` = '{record.uid}' and tags.`tunekit.trial` != ''",
        "orderByKey": "tags.`tunekit.order`",
        "orderByAsc": True,
    }
