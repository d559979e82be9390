"""Prepare a view of one search for the MLflow UI, which lists its trials with the winner on top.

The format of a shared view is MLflow's own and undocumented. So there is a plain link too, with a filter and an order.
"""

import json
import struct
from typing import NamedTuple
from urllib.parse import quote, urlencode

from tunekit.analysis.wording import ranked_by
from tunekit.model.search_record import SearchRecord
from tunekit.model.standing import Row

MOST_COLUMNS = 8
_ROOM_FOR_A_LETTER, _ROOM_BESIDE_A_HEADING, _LEAST_WIDTH = 7, 30, 110
_WIDTHS_OF_THE_FIXED_COLUMNS = {"attributes.`Run Name`": 130, "runDateAndNestInfo": 40}
"""MLflow always shows these two first. The second keeps only its icon of the status."""
_SIGN_BIT = 1 << 63
_ALL_BITS = (1 << 64) - 1
_DEFAULT_STATE: dict[str, object] = {
    "startTime": "ALL",
    "lifecycleFilter": "Active",
    "modelVersionFilter": "All Runs",
    "datasetsFilter": [],
    "runsPinned": [],
    "runsHidden": [],
    "runsExpanded": {},
    "groupsExpanded": {},
}


class LeaderboardLinks(NamedTuple):
    """These cannot be one link, as MLflow ignores a shared view beside a filter."""

    shared_view: str
    plain_list: str


def view_tag_name(record: SearchRecord) -> str:
    """Return the name of the experiment's tag in which MLflow looks for this search's shared view."""
    return f"mlflow.sharedViewState.{record.uid}"


def order_tag(row: Row) -> str:
    """Return a text that sorts as the standing does. A rank would have to be rewritten whenever another trial ends."""
    return "".join(map(_sortable_hex, row.order))


def _sortable_hex(number: float) -> str:
    """Return 16 hex digits whose order as text is the order of the numbers.

    A float's bits sort like its magnitude. So positive numbers get the top bit set, and negative ones are inverted.
    """
    bits = int.from_bytes(struct.pack(">d", number + 0.0))  # Adding 0.0 turns -0.0 into 0.0.
    flipped = _ALL_BITS if bits & _SIGN_BIT else _SIGN_BIT
    return f"{bits ^ flipped:016x}"


def shared_view(record: SearchRecord, metrics: list[str], table_params: list[str], chart_params: list[str]) -> str:
    """Return the JSON of a view that has a table of the trials and a parallel-coordinates chart.

    MLflow's default view would mix all searches of the experiment, and would not put the winner on top. The first of
    the `metrics` is the score.
    """
    columns = _columns(record, metrics, table_params)
    chart = {
        "uuid": "parallel",
        "type": "PARALLEL",
        "selectedParams": chart_params,
        "selectedMetrics": metrics[:1],
        "metricSectionId": "search",
        "deleted": False,
        "isGenerated": False,
        "runsCountToCompare": 1000,
    }
    section = {"uuid": "search", "name": "Search", "display": True, "isReordered": False, "columns": 1}
    state = {
        **_filter_and_order(record),
        "selectedColumns": list(columns),
        "columnOrder": [*_WIDTHS_OF_THE_FIXED_COLUMNS, *columns],
        "columnWidths": _WIDTHS_OF_THE_FIXED_COLUMNS | columns,
        "runsHiddenMode": "SHOWALL",
        "compareRunSections": [section],
        "isAccordionReordered": True,  # Otherwise MLflow would sort its own sections above this one.
        "compareRunCharts": [chart],
    }
    return json.dumps(
        {
            # Older releases of MLflow look for the state at the top level, and fill in no defaults.
            **_DEFAULT_STATE,
            **state,
            "name": f"{record.name}, by {ranked_by(record)}",
            "createdAt": round(record.created * 1000),
            "state": json.dumps(state),
        }
    )


def _columns(record: SearchRecord, metrics: list[str], params: list[str]) -> dict[str, int]:
    """Return each column's width in pixels. Those that explain the order come first, so that a laptop shows them."""
    explaining = []
    if record.objective.repeats > 1:
        explaining.append("tunekit.seeds")
    if record.first_at_length:
        explaining.append("tunekit.length")
    if any(trial.parent is not None for trial in record.own_trials):
        explaining.append("tunekit.parent")
    groups = [
        ("tags", ["tunekit.role"]),
        ("metrics", metrics),
        ("tags", [*explaining, "tunekit.status"]),
        ("params", params),
        ("tags", ["tunekit.cause", "tunekit.restarts"]),
    ]
    return {f"{kind}.`{name}`": _width_for(name) for kind, names in groups for name in names}


def _width_for(heading: str) -> int:
    return max(_ROOM_FOR_A_LETTER * len(heading) + _ROOM_BESIDE_A_HEADING, _LEAST_WIDTH)


def links(server: str, experiment_id: str, record: SearchRecord) -> LeaderboardLinks:
    """Return the two links to the search's trials on this server."""
    runs_page = f"{server.rstrip('/')}/#/experiments/{experiment_id}/runs?workflowType=machine_learning"
    query = urlencode(_filter_and_order(record) | {"orderByAsc": "true"}, quote_via=quote)
    return LeaderboardLinks(f"{runs_page}&viewStateShareKey={record.uid}", f"{runs_page}&{query}")


def link_within_the_ui(experiment_id: str, record: SearchRecord) -> str:
    """Return the link to the shared view from another page of the UI. It holds wherever the UI is served."""
    return links("", experiment_id, record).shared_view.removeprefix("/")


def _filter_and_order(record: SearchRecord) -> dict[str, object]:
    """Select the trials' runs, best first. The parent run is left out, as MLflow would fold them away under it."""
    return {
        "searchFilter": f"tags.`tunekit.search` = '{record.uid}' and tags.`tunekit.trial` != ''",
        "orderByKey": "tags.`tunekit.order`",
        "orderByAsc": True,
    }
