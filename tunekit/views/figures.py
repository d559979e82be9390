"""The plots, as Plotly's JSON. Building them as plain data keeps a report of thousands of trials quick.

Plotly reads its labels as HTML, so users' text is escaped.
"""

import html
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tunekit.analysis import wording
from tunekit.analysis.axes import ParamAxis, axes_of
from tunekit.analysis.importances import importances_of
from tunekit.model.events import Position
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.views.columns import by_importance, short_names

Figure = dict[str, Any]

_COLOURS = {
    "completed": "#1f6feb",
    "pruned": "#a8b1bd",
    "failed": "#d1242f",
    "infeasible": "#e8833a",
    "interrupted": "#d4a72c",
    "paused": "#8250df",
    "running": "#1b9aaa",
}
_BEST = "#1a7f37"
_AXIS = {"gridcolor": "#e9ecf0", "linecolor": "#c8ced6", "zeroline": False, "automargin": True}
_LOG = {"type": "log", "tickformat": ".3~g"}  # Without a format, 0.02 and 0.05 read 2 and 5.
_MOST_BARS, _MOST_SLICES, _MOST_PARALLEL_AXES = 20, 6, 6
_MOST_POINTS = 1000


def curves(record: SearchRecord) -> Figure:
    traces, best = [], record.best
    for status, trials in _by_status(record):
        points = [point for trial in trials for point in (*_curve(trial), (None, None, None))]
        width = 1.5 if status == "completed" else 1
        traces.append(_scatter(points, status, mode="lines", line={"color": _COLOURS[status], "width": width}))
        if status != "completed":
            ends = [curve[-1] for trial in trials if (curve := _curve(trial))]
            marker = {"symbol": "x-thin", "size": 6, "line": {"width": 1.5, "color": _COLOURS[status]}}
            traces.append(_scatter(ends, status, marker=marker, showlegend=False))
    if best:
        line = {"color": _BEST, "width": 3}
        traces.append(_scatter(_curve(best), f"best: trial {best.id}", mode="lines+markers", line=line))
    scores = [score for trial in record.own_trials for _, score, _ in _curve(trial)]
    return _figure(traces, xaxis=_titled(record.axis.unit), yaxis=_score_axis(record, scores))


def progress(record: SearchRecord) -> Figure:
    def point(trial: TrialRecord, position: Position, score: float | None) -> tuple[float, Any, int]:
        report = trial.history.get(position)
        return record.running_time(report.time if report else record.updated) / unit, score, trial.id

    unit, axis = _time_axis(record)
    traces = [
        _scatter(
            [point(trial, trial.best_position, trial.score) for trial in trials if trial.best_position is not None],
            status,
            **_dots(status),
        )
        for status, trials in _by_status(record)
    ]
    records: list[tuple[float, Any, int]] = []
    loss = record.objective.loss
    if record.objective.rule == "best":
        reached = [
            point(trial, score.position, score.value) for trial in record.standing.eligible for score in trial.scores
        ]
    else:
        ended = (trial for trial in record.standing.eligible if trial.final_score is not None)
        reached = [point(trial, trial.position, trial.score) for trial in ended]
    for found in sorted(reached):
        if not records or loss(found[1]) < loss(records[-1][1]):
            records.append(found)
    records += [(max(record.spent / unit, time), score, trial) for time, score, trial in records[-1:]]
    traces.append(_scatter(records, "best so far", mode="lines", line={"color": _BEST, "width": 2.5, "shape": "hv"}))
    return _figure(traces, xaxis=axis, yaxis=_score_axis(record, _scores(record)))


def parallel(record: SearchRecord) -> Figure:
    trials = [trial for trial in record.standing.ranking[::-1] if math.isfinite(trial.score or 0)]
    axes = _chosen_axes(record, _MOST_PARALLEL_AXES)
    if not trials or not axes:
        return _figure([])
    scores = {trial.id: trial.score for trial in trials}
    low, high = min(_scores(record)), max(_scores(record))
    objective = ParamAxis(record.objective.metric or "", scores, [], low, high, log=0 < 100 * low < high)
    # Coloured by rank, so that one wild score does not wash out the rest.
    line = {"color": list(range(len(trials))), "colorscale": [[0, "#e1e6ec"], [0.7, "#8fb8f5"], [1, "#0a3069"]]}
    dimensions = [_dimension(axis, trials) for axis in (*axes, objective)]
    trace: dict[str, Any] = {"type": "parcoords", "line": line, "dimensions": dimensions, "tickfont": {"size": 11}}
    is_crowded = max(len(axis.name) for axis in axes) * len(dimensions) > 140
    trace |= {"labelangle": -12} if is_crowded else {}
    return _figure([trace], margin={"l": 70 + 40 * is_crowded, "r": 60, "t": 70 + 25 * is_crowded, "b": 25})


def slices(record: SearchRecord) -> Figure:
    axes = _chosen_axes(record, _MOST_SLICES)
    columns = 2 if len(axes) == 4 else min(len(axes), 3) or 1
    rows = math.ceil(len(axes) / columns) or 1
    traces, layout, score_axis = [], {}, _score_axis(record, _scores(record))
    for index, axis in enumerate(axes):
        suffix = str(index + 1) if index else ""
        for status, trials in _by_status(record):
            points = [
                (_text(value) if axis.choices else value, trial.score, trial.id)
                for trial in trials
                if trial.score is not None and (value := axis.values.get(trial.id, axes)) is not axes
            ]
            place = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}", "showlegend": not index}
            traces.append(_scatter(points, status, **_dots(status), **place))
        scale = _LOG | {"dtick": 1 if axis.high > 30 * axis.low else "D2"}
        categories = {"type": "category", "categoryarray": list(map(_text, axis.choices))}
        layout[f"xaxis{suffix}"] = _titled(axis.name) | (categories if axis.choices else scale if axis.log else {})
        layout[f"yaxis{suffix}"] = score_axis | ({"title": None} if index % columns else {})
    grid = {"rows": rows, "columns": columns, "pattern": "independent", "ygap": 0.3}
    return _figure(traces, grid=grid, height=70 + 260 * rows, **layout)


def schedule(record: SearchRecord) -> Figure:
    """Each value that changed along the winner's ancestry."""
    best, traces, layout = record.best, [], {}
    steps = [*record.ancestry(best), (best.position, best)] if best else []
    changing = [axis for axis in axes_of(record) if len({axis.values.get(trial.id) for _, trial in steps}) > 1]
    for index, axis in enumerate(changing := changing[:_MOST_SLICES]):
        suffix, line = str(index + 1) if index else "", {"color": _BEST, "shape": "hv"}
        values = ((at, axis.values.get(trial.id), trial.id) for at, trial in steps)
        points = [(at, value if axis.is_numeric else _text(value), trial) for at, value, trial in values]
        traces.append(_scatter(points, "", mode="lines+markers", line=line, xaxis=f"x{suffix}", yaxis=f"y{suffix}"))
        layout[f"xaxis{suffix}"] = _titled(record.axis.unit)
        layout[f"yaxis{suffix}"] = _titled(axis.name) | (_LOG if axis.log else {})
    grid = {"rows": len(changing) or 1, "columns": 1, "pattern": "independent", "ygap": 0.3}
    return _figure(traces, grid=grid, height=70 + 200 * len(changing), showlegend=False, **layout)


def importances(record: SearchRecord) -> Figure:
    shares = dict(reversed(list(importances_of(record).shares.items())[:_MOST_BARS]))
    bars: dict[str, Any] = {
        "type": "bar",
        "orientation": "h",
        "x": list(shares.values()),
        "y": [_text(name) for name in short_names(shares).values()],
    }
    bars |= {"marker": {"color": _COLOURS["completed"]}, "hovertemplate": "%{x:.0%}<extra></extra>"}
    return _figure(
        [bars] if shares else [],
        xaxis=_titled("share of the scores' variance") | {"tickformat": ".0%"},
        yaxis=_AXIS | {"type": "category", "ticksuffix": " "},
        height=110 + 30 * len(shares),
        showlegend=False,
    )


def front(record: SearchRecord, name: str = "") -> Figure:
    """The score against one of the other metrics, by default the first, with its limits and the Pareto front."""
    if not (name := name or next(iter(wording.other_metrics(record)), "")):
        return _figure([])

    def points(trials: list[TrialRecord]) -> list[tuple[Any, Any, int]]:
        known = ((trial.curve.metric(name), trial.score, trial.id) for trial in trials)
        return sorted(point for point in known if None not in point)

    traces = [_scatter(points(trials), status, **_dots(status)) for status, trials in _by_status(record)]
    line = {"color": _BEST, "width": 2}
    traces.append(_scatter(points(record.standing.front), "front", mode="lines+markers", line=line))
    scores = _scores(record)
    limits = [end for each, *ends in record.objective.constraints if each == name for end in ends if end is not None]
    for limit in limits if scores else ():
        style = {"mode": "lines", "line": {"color": _COLOURS["failed"], "dash": "dash"}, "hovertemplate": "%{x}"}
        traces.append(_scatter([(limit, min(scores), None), (limit, max(scores), None)], f"limit {limit:g}", **style))
    return _figure(traces, xaxis=_titled(name), yaxis=_score_axis(record, _scores(record)))


def timeline(record: SearchRecord) -> Figure:
    unit, axis = _time_axis(record)
    lane_ends: list[float] = []
    bars: dict[str, list[tuple[float, float, int, str]]] = {}
    marks = []
    spans = [
        (span, number, trial) for trial in record.trials.values() for number, span in trial.attempt_log.spans.items()
    ]
    for (start, end), attempt, trial in sorted(spans, key=lambda item: item[0][0]):
        lane = next((lane for lane, free in enumerate(lane_ends) if free <= start), len(lane_ends))
        lane_ends[lane : lane + 1] = [end := end or trial.ended or record.updated]
        start, end = record.running_time(start) / unit, record.running_time(end) / unit
        status = trial.status if trial.status in _COLOURS else "running"
        bars.setdefault(status, []).append((start, end - start, lane + 1, f"trial {trial.id}, attempt {attempt}"))
        marks += [(end, lane + 1, f"{trial.id}: {item.cause}") for item in trial.incidents if item.attempt == attempt]
    traces: list[dict[str, Any]] = [
        dict(zip(("base", "x", "y", "hovertext"), zip(*rows, strict=True), strict=True))
        | {"type": "bar", "orientation": "h", "name": status, "hoverinfo": "text", "width": 0.6}
        | {"marker": {"color": _COLOURS[status], "line": {"color": "white", "width": 0.5 * (len(spans) < 400)}}}
        for status, rows in bars.items()
    ]
    if marks:
        marker = {"symbol": "diamond", "size": 11, "color": "#1f2328", "line": {"color": "white", "width": 1}}
        traces.append(_scatter(marks, "incident", marker=marker, hovertemplate="trial %{customdata}<extra></extra>"))
    lanes = _titled("slot") | {"autorange": "reversed", "dtick": 1 + len(lane_ends) // 16, "showgrid": False}
    return _figure(traces, xaxis=axis, yaxis=lanes, barmode="overlay", height=min(130 + 40 * len(lane_ends), 600))


def _chosen_axes(record: SearchRecord, most: int) -> list[ParamAxis]:
    """Those that matter most come first."""
    axes = {axis.name: axis for axis in axes_of(record)}
    labels = short_names(axes)
    return [replace(axes[name], name=labels[name]) for name in by_importance(record) if name in axes][:most]


def _figure(traces: list[dict[str, Any]], **layout: Any) -> Figure:
    common = {
        "template": {},
        "height": 380,
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1f2328"},
        "margin": {"l": 60, "r": 20, "t": 35, "b": 45},
        "legend": {"orientation": "h", "yref": "container", "y": 1, "yanchor": "top"},
        "hovermode": "closest",
    }
    return {"data": [trace for trace in traces if trace.get("x", True)], "layout": common | layout}


def _scatter(points: Sequence[tuple[Any, Any, Any]], name: str, **style: Any) -> dict[str, Any]:
    columns = {key: [point[index] for point in points] for index, key in enumerate(("x", "y", "customdata"))}
    hover = "trial %{customdata}: %{y:.4g}<extra></extra>"
    return {"type": "scatter", "mode": "markers", "name": name, "legendgroup": name, "hovertemplate": hover} | {
        **columns,
        **style,
    }


def _dots(status: str) -> dict[str, Any]:
    return {"marker": {"color": _COLOURS[status], "size": 7, "opacity": 0.8}}


def _by_status(record: SearchRecord) -> list[tuple[str, list[TrialRecord]]]:
    order = ("pruned", "failed", "infeasible", "interrupted", "paused", "running", "completed")
    rows = record.standing.rows
    kinds = [
        ("infeasible" if rows[each.id].role == "infeasible" and not each.cause else each.status, each)
        for each in record.own_trials
    ]
    return [(status, [trial for kind, trial in kinds if kind == status]) for status in order]


def _curve(trial: TrialRecord) -> list[tuple[Position, float, int]]:
    """From its baseline, if it has one. A long curve keeps the lowest and the highest value of each stretch."""
    start = trial.objective.score(trial.history[0].metrics) if 0 in trial.history else None
    scores, size = trial.scores, math.ceil(2 * len(trial.scores) / _MOST_POINTS)
    if size > 2:
        stretches = (scores[index : index + size] for index in range(0, len(scores), size))
        extremes = {pick(part, key=lambda score: score.value) for part in stretches for pick in (min, max)}
        scores = sorted({scores[0], *extremes, scores[-1]})
    return [
        *([] if start is None else [(0, start, trial.id)]),
        *((each.position, each.value, trial.id) for each in scores),
    ]


def _scores(record: SearchRecord) -> list[float]:
    return [trial.score for trial in record.standing.ranking if trial.score is not None and math.isfinite(trial.score)]


def _score_axis(record: SearchRecord, scores: list[float]) -> dict[str, Any]:
    """Scores that have blown up are left outside, where zooming out finds them."""
    axis, ordered = _titled(record.objective.metric or "score"), sorted(scores)
    if not ordered or record.objective.mode == "max":
        return axis
    low, high = ordered[0], min(ordered[-1], ordered[0] + 5 * (ordered[len(ordered) * 9 // 10] - ordered[0]))
    if 0 < 20 * low < high:
        return axis | _LOG | {"range": [math.log10(low / 1.3), math.log10(high * 1.3)], "dtick": "D2"}
    margin = (high - low) / 20
    return axis | ({"range": [low - margin, high + margin]} if low < high < ordered[-1] else {})


def _time_axis(record: SearchRecord) -> tuple[float, dict[str, Any]]:
    unit, name = (3600, "hours") if record.spent > 7200 else (60, "minutes") if record.spent > 300 else (1, "seconds")
    return unit, _titled(f"{name} of searching") | {"rangemode": "tozero"}


def _dimension(axis: ParamAxis, trials: list[TrialRecord]) -> dict[str, Any]:
    def position(value: Any) -> float:
        return axis.choices.index(value) if axis.choices else math.log10(value) if axis.log else value

    low, high = (0, len(axis.choices) - 1) if axis.choices else (position(axis.low), position(axis.high))
    if axis.choices:
        ticks = {float(index): _text(choice) for index, choice in enumerate(axis.choices)}
    else:
        places = [low + (high - low) * part / 4 for part in range(5)]
        places = list(map(round, places)) if isinstance(axis.low, int) and not axis.log else places
        ticks = {place: f"{10**place:.2g}" if axis.log else f"{place:.3g}" for place in places}
    absent = low - ((high - low) or 1) / 6
    values = [position(axis.values[trial.id]) if trial.id in axis.values else absent for trial in trials]
    ticks |= {absent: "unused"} if absent in values else {}
    ends = [min(ticks), max(ticks)] if len(ticks) > 1 else [low - 1, high + 1]
    return {
        "label": _text(axis.name),
        "values": values,
        "range": ends,
        "tickvals": [*ticks],
        "ticktext": [*ticks.values()],
    }


def _titled(title: str) -> dict[str, Any]:
    return _AXIS | {"title": {"text": _text(title), "standoff": 8}}


def _text(value: Any) -> str:
    return html.escape(wording.harmless(str(value))[:150], quote=False)
