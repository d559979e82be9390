"""Build the parts from which the plots are made, as Plotly's JSON.

Plain data keeps a report of thousands of trials quick. Plotly reads its labels as HTML, so users' text is escaped.
"""

import html
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tunekit.analysis import wording
from tunekit.analysis.axes import ParamAxis
from tunekit.model.search_record import SearchRecord

FigureJson = dict[str, Any]
Trace = dict[str, Any]

AXIS = {"gridcolor": "#e9ecf0", "linecolor": "#c8ced6", "zeroline": False, "automargin": True}
LOG_SCALE = {"type": "log", "tickformat": ".3~g"}  # Without a format, 0.02 and 0.05 read 2 and 5.
TICKS_AT_1_2_5 = "D2"


class Point(NamedTuple):
    x: Any
    y: Any
    trial: int | str | None
    """What the hover text says after the word "trial"."""


GAP = Point(None, None, None)
"""Plotly breaks a line at this point, so one trace can hold many curves."""


class TimeAxis(NamedTuple):
    """An axis of the search's running time, in which the breaks between resumes take no room."""

    record: SearchRecord
    unit: str
    seconds_per_unit: int

    @classmethod
    def of(cls, record: SearchRecord) -> "TimeAxis":
        """Return the axis in a unit that suits the length of the search."""
        if record.spent > 7200:
            return cls(record, "hours", 3600)
        if record.spent > 300:
            return cls(record, "minutes", 60)
        return cls(record, "seconds", 1)

    def place_of(self, unix_time: float) -> float:
        return self.record.running_time(unix_time) / self.seconds_per_unit

    @property
    def end(self) -> float:
        return self.record.spent / self.seconds_per_unit

    @property
    def layout(self) -> dict[str, Any]:
        return titled_axis(f"{self.unit} of searching") | {"rangemode": "tozero"}


def figure(traces: list[Trace], **layout: Any) -> FigureJson:
    """Return a figure in the common style. Traces without points are dropped, so an empty plot has no `data`."""
    common = {
        "template": {},
        "height": 380,
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1f2328"},
        "margin": {"l": 60, "r": 20, "t": 35, "b": 45},
        "legend": {"orientation": "h", "yref": "container", "y": 1, "yanchor": "top"},
        "hovermode": "closest",
    }
    return {"data": [trace for trace in traces if trace.get("x") != []], "layout": common | layout}


def scatter(points: Sequence[Point], name: str, **style: Any) -> Trace:
    """Return a trace of dots that name their trial on hover. `style` has Plotly's keys, and overrides any of these."""
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "legendgroup": name,
        "hovertemplate": "trial %{customdata}: %{y:.4g}<extra></extra>",
        "x": [point.x for point in points],
        "y": [point.y for point in points],
        "customdata": [point.trial for point in points],
        **style,
    }


def subplot_grid(rows: int, columns: int) -> dict[str, Any]:
    return {"rows": rows, "columns": columns, "pattern": "independent", "ygap": 0.3}


def subplot_suffix(index: int) -> str:
    """Return the suffix of a subplot's axes. Plotly calls the first ones `x` and `y`, and the next `x2` and `y2`."""
    return str(index + 1) if index else ""


def titled_axis(title: str) -> dict[str, Any]:
    return AXIS | {"title": {"text": escaped(title), "standoff": 8}}


def score_axis(record: SearchRecord, scores: list[float]) -> dict[str, Any]:
    """Return the axis for these scores. Losses that have blown up are left outside it, where zooming out finds them."""
    axis = titled_axis(record.objective.metric or "score")
    if not scores or record.objective.mode == "max":
        return axis
    ordered = sorted(scores)
    low, ninetieth_percentile, highest = ordered[0], ordered[len(ordered) * 9 // 10], ordered[-1]
    high = min(highest, low + 5 * (ninetieth_percentile - low))
    if low > 0 and high > 20 * low:
        return axis | LOG_SCALE | {"range": [math.log10(low / 1.3), math.log10(high * 1.3)], "dtick": TICKS_AT_1_2_5}
    if low < high < highest:
        margin = (high - low) / 20
        return axis | {"range": [low - margin, high + margin]}
    return axis


def hyperparameter_axis(axis: ParamAxis) -> dict[str, Any]:
    """Return Plotly's axis for a hyperparameter: categories for a choice, and a linear or log scale for a range."""
    layout = titled_axis(axis.name)
    if axis.choices:
        return layout | {"type": "category", "categoryarray": list(map(escaped, axis.choices))}
    if axis.log:
        one_tick_per_decade = axis.high > 30 * axis.low
        return layout | LOG_SCALE | {"dtick": 1 if one_tick_per_decade else TICKS_AT_1_2_5}
    return layout


def parallel_dimension(axis: ParamAxis, trials: list[int]) -> dict[str, Any]:
    """Return one axis of a parallel-coordinates plot. Trials that did not use it go through a tick below the range."""
    if axis.choices:
        low, high = _coordinate(axis, axis.choices[0]), _coordinate(axis, axis.choices[-1])
        ticks = {float(index): escaped(choice) for index, choice in enumerate(axis.choices)}
    else:
        low, high = _coordinate(axis, axis.low), _coordinate(axis, axis.high)
        ticks = _range_ticks(axis, low, high)
    unused = low - ((high - low) or 1) / 6
    values = [_coordinate(axis, axis.values[trial]) if trial in axis.values else unused for trial in trials]
    if unused in values:
        ticks[unused] = "unused"
    return {
        "label": escaped(axis.name),
        "values": values,
        "range": [min(ticks), max(ticks)] if len(ticks) > 1 else [low - 1, high + 1],
        "tickvals": list(ticks),
        "ticktext": list(ticks.values()),
    }


def _coordinate(axis: ParamAxis, value: Any) -> float:
    """Return the value's place on a linear scale, which is the only kind that Plotly's parallel coordinates have."""
    if axis.choices:
        return axis.choices.index(value)
    coordinate: float = math.log10(value) if axis.log else value
    return coordinate


def _range_ticks(axis: ParamAxis, low: float, high: float) -> dict[float, str]:
    """Return five evenly spaced ticks between two coordinates, each with the value that it stands for.

    Plotly's own ticks would show the logarithms by which `_coordinate` places values, or fractions of an integer.
    """
    places = [low + (high - low) * quarter / 4 for quarter in range(5)]
    if axis.log:
        return {place: f"{10**place:.2g}" for place in places}
    if isinstance(axis.low, int):
        places = [round(place) for place in places]
    return {place: f"{place:.3g}" for place in places}


def escaped(value: Any) -> str:
    """Return the value as a label that is short, and that Plotly will not read as HTML."""
    return html.escape(wording.harmless(str(value))[:150], quote=False)
