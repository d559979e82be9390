"""Build each plot of a search as Plotly's JSON. A plot with nothing to show has an empty `data`."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from tunekit.analysis import wording
from tunekit.analysis.axes import ParamAxis, axes_of, suits_a_log_scale
from tunekit.analysis.importances import importances_of
from tunekit.model.curve import Score
from tunekit.model.events import Position
from tunekit.model.search_record import SearchRecord
from tunekit.model.trial_record import TrialRecord
from tunekit.views.columns import by_importance, short_names
from tunekit.views.figure_parts import (
    AXIS,
    GAP,
    LOG_SCALE,
    FigureJson,
    Point,
    TimeAxis,
    Trace,
    escaped,
    figure,
    hyperparameter_axis,
    parallel_dimension,
    scatter,
    score_axis,
    subplot_grid,
    subplot_suffix,
    titled_axis,
)

_COLOURS = {
    "pruned": "#a8b1bd",
    "failed": "#d1242f",
    "infeasible": "#e8833a",
    "interrupted": "#d4a72c",
    "paused": "#8250df",
    "running": "#1b9aaa",
    "completed": "#1f6feb",
}
"""Trials are drawn in this order, so that the completed ones lie on top."""
_COLOUR_OF_THE_BEST = "#1a7f37"
_MOST_BARS = 20
_MOST_SUBPLOTS = 6
_MOST_PARALLEL_AXES = 6
_MOST_POINTS_PER_CURVE = 1000
_ROOM_FOR_LEVEL_LABELS = 140
_TOO_MANY_BARS_TO_OUTLINE = 400


# Learning curves


def curves(record: SearchRecord) -> FigureJson:
    """Plot each trial's objective over its training, with the winner's curve on top."""
    curve_of = {trial.id: _curve(trial) for trial in record.own_trials}
    traces = []
    for status, trials in _by_status(record).items():
        traces += _curve_traces(status, [curve_of[trial.id] for trial in trials])
    if best := record.best:
        line = {"color": _COLOUR_OF_THE_BEST, "width": 3}
        traces.append(scatter(curve_of[best.id], f"best: trial {best.id}", mode="lines+markers", line=line))
    values = [point.y for curve in curve_of.values() for point in curve]
    return figure(traces, xaxis=titled_axis(record.axis.unit), yaxis=score_axis(record, values))


def _curve_traces(status: str, curves: list[list[Point]]) -> list[Trace]:
    """Return the curves of one status as a single trace. Unless they are complete, another puts a cross at each end.

    A trace for each trial would make a plot of thousands slow, and the cross shows where a trial was cut short.
    """
    colour = _COLOURS[status]
    points = [point for curve in curves for point in (*curve, GAP)]
    if status == "completed":
        return [scatter(points, status, mode="lines", line={"color": colour, "width": 1.5})]
    ends = [curve[-1] for curve in curves if curve]
    cross = {"symbol": "x-thin", "size": 6, "line": {"width": 1.5, "color": colour}}
    return [
        scatter(points, status, mode="lines", line={"color": colour, "width": 1}),
        scatter(ends, status, marker=cross, showlegend=False),
    ]


def _curve(trial: TrialRecord) -> list[Point]:
    """Return the trial's values of the objective, beginning with its baseline if it has one."""
    points = [Point(score.position, score.value, trial.id) for score in _downsampled(trial.scores)]
    if 0 in trial.history:
        baseline = trial.objective.score(trial.history[0].metrics)
        if baseline is not None:
            points.insert(0, Point(0, baseline, trial.id))
    return points


def _downsampled(scores: list[Score]) -> list[Score]:
    """Shorten a long curve to its ends and the lowest and highest score of each stretch, so that no spike is lost."""
    if len(scores) <= _MOST_POINTS_PER_CURVE:
        return scores
    size = math.ceil(2 * len(scores) / _MOST_POINTS_PER_CURVE)
    kept = {scores[0], scores[-1]}
    for start in range(0, len(scores), size):
        stretch = scores[start : start + size]
        kept.add(min(stretch, key=lambda score: score.value))
        kept.add(max(stretch, key=lambda score: score.value))
    return sorted(kept)


# The best score over time


def progress(record: SearchRecord) -> FigureJson:
    """Plot each trial's score at the time when it was reached, and a staircase of the best so far."""
    time_axis = TimeAxis.of(record)
    traces = []
    for status, trials in _by_status(record).items():
        points = [
            _point_in_time(time_axis, trial, trial.best_position, trial.score)
            for trial in trials
            if trial.best_position is not None
        ]
        traces.append(_dots(points, status))
    line = {"color": _COLOUR_OF_THE_BEST, "width": 2.5, "shape": "hv"}
    traces.append(scatter(_best_so_far(record, time_axis), "best so far", mode="lines", line=line))
    return figure(traces, xaxis=time_axis.layout, yaxis=score_axis(record, _ranked_scores(record)))


def _best_so_far(record: SearchRecord, time_axis: TimeAxis) -> list[Point]:
    """Return each score that beat all before it. The last is repeated, to carry the line to the end of the search."""
    loss = record.objective.loss
    improvements: list[Point] = []
    for point in sorted(_scores_that_could_win(record, time_axis)):
        if not improvements or loss(point.y) < loss(improvements[-1].y):
            improvements.append(point)
    if improvements:
        last = improvements[-1]
        improvements.append(last._replace(x=max(time_axis.end, last.x)))
    return improvements


def _scores_that_could_win(record: SearchRecord, time_axis: TimeAxis) -> list[Point]:
    """Return the scores from which the line of the best so far is drawn.

    Under `score: best` any report of an eligible trial can win, and under any other rule only its final score.
    """
    points = []
    for trial in record.standing.eligible:
        if record.objective.rule == "best":
            points += [_point_in_time(time_axis, trial, score.position, score.value) for score in trial.scores]
        elif trial.final_score is not None:
            points.append(_point_in_time(time_axis, trial, trial.position, trial.score))
    return points


def _point_in_time(time_axis: TimeAxis, trial: TrialRecord, position: Position, score: float | None) -> Point:
    """Place a score at the time of the trial's report at this position, or at the end if it has no such report."""
    report = trial.history.get(position)
    time = report.time if report else time_axis.record.updated
    return Point(time_axis.place_of(time), score, _name_beside_its_score(trial))


# The hyperparameters


def parallel(record: SearchRecord) -> FigureJson:
    """Plot each ranked trial as a line through its most important hyperparameters and its score.

    A line cannot be marked, so a trial with a partial score is left out.
    """
    ranked = _ranked_scores_by_id(record)
    scores = {number: score for number, score in ranked.items() if not record.trials[number].has_a_partial_score}
    axes = _most_important_axes(record, _MOST_PARALLEL_AXES)
    if not scores or not axes:
        return figure([])
    low, high = min(scores.values()), max(scores.values())
    objective = ParamAxis(record.objective.metric or "", scores, low=low, high=high, log=suits_a_log_scale(low, high))
    worst_first = list(reversed(scores))
    # The lines are coloured by rank, so that one wild score does not wash out the rest.
    line = {"color": list(range(len(scores))), "colorscale": [[0, "#e1e6ec"], [0.7, "#8fb8f5"], [1, "#0a3069"]]}
    dimensions = [parallel_dimension(axis, worst_first) for axis in (*axes, objective)]
    trace: Trace = {"type": "parcoords", "line": line, "dimensions": dimensions, "tickfont": {"size": 11}}
    margin = {"l": 70, "r": 60, "t": 70, "b": 25}
    if max(len(axis.name) for axis in axes) * len(dimensions) > _ROOM_FOR_LEVEL_LABELS:
        trace["labelangle"] = -12
        margin |= {"l": 110, "t": 95}
    return figure([trace], margin=margin)


def slices(record: SearchRecord) -> FigureJson:
    """Plot the score against each of the most important hyperparameters, in a grid of subplots."""
    axes = _most_important_axes(record, _MOST_SUBPLOTS)
    rows, columns = _grid_shape(len(axes))
    by_status = _by_status(record)
    y_axis = score_axis(record, _ranked_scores(record))
    traces = []
    layout = {}
    for index, axis in enumerate(axes):
        suffix = subplot_suffix(index)
        for status, trials in by_status.items():
            points = _slice_points(axis, trials)
            traces.append(_dots(points, status, xaxis=f"x{suffix}", yaxis=f"y{suffix}", showlegend=index == 0))
        layout[f"xaxis{suffix}"] = hyperparameter_axis(axis)
        layout[f"yaxis{suffix}"] = dict(y_axis)
        if index % columns > 0:  # Only the first subplot of each row names the score.
            layout[f"yaxis{suffix}"]["title"] = None
    return figure(traces, grid=subplot_grid(rows, columns), height=70 + 260 * rows, **layout)


def _grid_shape(subplots: int) -> tuple[int, int]:
    """Return the rows and columns for so many subplots. A row has up to three, except that four make a square."""
    if subplots == 0:
        return 1, 1
    if subplots == 4:
        return 2, 2
    return math.ceil(subplots / 3), min(subplots, 3)


def _slice_points(axis: ParamAxis, trials: list[TrialRecord]) -> list[Point]:
    """Return the value and the score of each trial that has both. A choice is given by its label."""
    points = []
    for trial in trials:
        if trial.score is not None and trial.id in axis.values:
            value = axis.values[trial.id]
            points.append(Point(escaped(value) if axis.choices else value, trial.score, _name_beside_its_score(trial)))
    return points


def schedule(record: SearchRecord) -> FigureJson:
    """Plot each hyperparameter that PBT has changed along the winner's ancestry, in a subplot of its own."""
    stages = []
    if best := record.best:
        stages = [*record.ancestry(best), (best.position, best)]
    changed = [axis for axis in axes_of(record) if len({axis.values.get(trial.id) for _, trial in stages}) > 1]
    changed = changed[:_MOST_SUBPLOTS]
    line = {"color": _COLOUR_OF_THE_BEST, "shape": "hv"}
    traces = []
    layout = {}
    for index, axis in enumerate(changed):
        suffix = subplot_suffix(index)
        points = _schedule_points(axis, stages)
        traces.append(scatter(points, "", mode="lines+markers", line=line, xaxis=f"x{suffix}", yaxis=f"y{suffix}"))
        layout[f"xaxis{suffix}"] = titled_axis(record.axis.unit)
        layout[f"yaxis{suffix}"] = titled_axis(axis.name)
        if axis.log:
            layout[f"yaxis{suffix}"] |= LOG_SCALE
    grid = subplot_grid(rows=max(len(changed), 1), columns=1)
    return figure(traces, grid=grid, height=70 + 200 * len(changed), showlegend=False, **layout)


def _schedule_points(axis: ParamAxis, stages: list[tuple[Position, TrialRecord]]) -> list[Point]:
    """Return the hyperparameter's value at each position at which a trial took over the training."""
    points = []
    for position, trial in stages:
        value = axis.values.get(trial.id)
        points.append(Point(position, value if axis.is_numeric else escaped(value), trial.id))
    return points


def importances(record: SearchRecord) -> FigureJson:
    """Plot a bar for each hyperparameter's share of the scores' variance, with the largest on top."""
    largest = list(importances_of(record).shares.items())[:_MOST_BARS]
    shares = dict(reversed(largest))  # Plotly draws the first bar at the bottom.
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": list(shares.values()),
        "y": [escaped(name) for name in short_names(shares).values()],
        "marker": {"color": _COLOURS["completed"]},
        "hovertemplate": "%{x:.0%}<extra></extra>",
    }
    return figure(
        [bars],
        xaxis=titled_axis("share of the scores' variance") | {"tickformat": ".0%"},
        yaxis=AXIS | {"type": "category", "ticksuffix": " "},
        height=110 + 30 * len(shares),
        showlegend=False,
    )


def _most_important_axes(record: SearchRecord, most: int) -> list[ParamAxis]:
    """Return the axes of the hyperparameters that matter most, in that order and under their short names."""
    axes = {axis.name: axis for axis in axes_of(record)}
    labels = short_names(axes)
    names = [name for name in by_importance(record) if name in axes]
    return [replace(axes[name], name=labels[name]) for name in names[:most]]


# The score against another metric


def front(record: SearchRecord, metric: str = "") -> FigureJson:
    """Plot the score against another metric, with that metric's limits and the Pareto front.

    By default, the metric is the first of the `tradeoff` or the `constraints`.
    """
    metric = metric or next(iter(wording.other_metrics(record)), "")
    if not metric:
        return figure([])
    traces = [_dots(_front_points(trials, metric), status) for status, trials in _by_status(record).items()]
    line = {"color": _COLOUR_OF_THE_BEST, "width": 2}
    traces.append(scatter(_front_points(record.standing.front, metric), "front", mode="lines+markers", line=line))
    scores = _ranked_scores(record)
    if scores:
        traces += [_limit_line(limit, min(scores), max(scores)) for limit in _limits_of(record, metric)]
    return figure(traces, xaxis=titled_axis(metric), yaxis=score_axis(record, scores))


def _front_points(trials: list[TrialRecord], metric: str) -> list[Point]:
    """Return the metric and the score of each trial that has both, from left to right."""
    points = [Point(trial.metric(metric), trial.score, _name_beside_its_score(trial)) for trial in trials]
    return sorted(point for point in points if point.x is not None and point.y is not None)


def _limits_of(record: SearchRecord, metric: str) -> list[float]:
    """Return the bounds that the `constraints` put on this metric."""
    for name, low, high in record.objective.constraints:
        if name == metric:
            return [bound for bound in (low, high) if bound is not None]
    return []


def _limit_line(limit: float, bottom: float, top: float) -> Trace:
    """Return a dashed vertical line at a constraint's bound."""
    ends = [Point(limit, bottom, None), Point(limit, top, None)]
    line = {"color": _COLOURS["failed"], "dash": "dash"}
    return scatter(ends, f"limit {limit:g}", mode="lines", line=line, hovertemplate="%{x}")


# The timeline


class _AttemptBar(NamedTuple):
    trial: TrialRecord
    attempt: int
    start: float
    end: float
    lane: int
    """The row in which it is drawn, from 1."""


def timeline(record: SearchRecord) -> FigureJson:
    """Plot each attempt as a bar over time, with a diamond at the end of each that had an incident."""
    time_axis = TimeAxis.of(record)
    bars = _attempt_bars(record, time_axis)
    by_status = defaultdict(list)
    for bar in bars:
        status = "running" if bar.trial.status == "pending" else bar.trial.status
        by_status[status].append(bar)
    outline = 0.5 if len(bars) < _TOO_MANY_BARS_TO_OUTLINE else 0.0
    traces = [_bar_trace(status, group, outline) for status, group in by_status.items()]
    traces.append(_incident_marks(bars))
    lanes = max((bar.lane for bar in bars), default=0)
    y_axis = titled_axis("slot") | {"autorange": "reversed", "dtick": 1 + lanes // 16, "showgrid": False}
    return figure(traces, xaxis=time_axis.layout, yaxis=y_axis, barmode="overlay", height=min(130 + 40 * lanes, 600))


def _attempt_bars(record: SearchRecord, time_axis: TimeAxis) -> list[_AttemptBar]:
    """Return a bar for each attempt, in the order of their starts. Each is put into the first lane that is free.

    The journal records no place for an attempt. Packed like this, the lanes show how many ran at once.
    """
    attempts = []
    for trial in record.trials.values():
        for attempt, (start, end) in trial.attempt_log.spans.items():
            attempts.append(_AttemptBar(trial, attempt, start, end or trial.ended or record.updated, lane=0))
    busy_until: dict[int, float] = {}
    bars = []
    for bar in sorted(attempts, key=lambda bar: bar.start):
        free_lanes = (lane for lane, end in busy_until.items() if end <= bar.start)
        lane = next(free_lanes, len(busy_until) + 1)
        busy_until[lane] = bar.end
        bars.append(bar._replace(start=time_axis.place_of(bar.start), end=time_axis.place_of(bar.end), lane=lane))
    return bars


def _bar_trace(status: str, bars: list[_AttemptBar], outline: float) -> Trace:
    """Return the timeline's bars of one status as a single trace, which gives them one colour and one legend entry."""
    return {
        "type": "bar",
        "orientation": "h",
        "name": status,
        "base": [bar.start for bar in bars],
        "x": [bar.end - bar.start for bar in bars],
        "y": [bar.lane for bar in bars],
        "hovertext": [f"trial {bar.trial.id}, attempt {bar.attempt}" for bar in bars],
        "hoverinfo": "text",
        "width": 0.6,
        "marker": {"color": _COLOURS[status], "line": {"color": "white", "width": outline}},
    }


def _incident_marks(bars: list[_AttemptBar]) -> Trace:
    """Return a diamond for each incident, at the end of its attempt's bar.

    The bar's colour shows only how the trial has ended, so a hang that it recovered from would not be seen.
    """
    points = []
    for bar in bars:
        for incident in bar.trial.incidents:
            if incident.attempt == bar.attempt:
                points.append(Point(bar.end, bar.lane, f"{bar.trial.id}: {incident.cause}"))
    diamond = {"symbol": "diamond", "size": 11, "color": "#1f2328", "line": {"color": "white", "width": 1}}
    return scatter(points, "incident", marker=diamond, hovertemplate="trial %{customdata}<extra></extra>")


# What several plots share


def _by_status(record: SearchRecord) -> dict[str, list[TrialRecord]]:
    """Group the trials by the status whose colour they are drawn in, as each plot has one trace for each.

    One that breaks a constraint has a colour of its own, unless it has failed. A pending one has nothing to show.
    """
    groups: dict[str, list[TrialRecord]] = {status: [] for status in _COLOURS}
    rows = record.standing.rows
    for trial in record.own_trials:
        if rows[trial.id].role == "infeasible" and not trial.cause:
            groups["infeasible"].append(trial)
        elif trial.status != "pending":
            groups[trial.status].append(trial)
    return groups


def _name_beside_its_score(trial: TrialRecord) -> int | str:
    return f"{trial.id} (partial)" if trial.has_a_partial_score else trial.id


def _dots(points: list[Point], status: str, **style: Any) -> Trace:
    return scatter(points, status, marker={"color": _COLOURS[status], "size": 7, "opacity": 0.8}, **style)


def _ranked_scores_by_id(record: SearchRecord) -> dict[int, float]:
    """Return the scores of the ranked trials, best first. An infinite one is left out, as no axis can show it."""
    ranking = record.standing.ranking
    return {trial.id: trial.score for trial in ranking if trial.score is not None and math.isfinite(trial.score)}


def _ranked_scores(record: SearchRecord) -> list[float]:
    return list(_ranked_scores_by_id(record).values())
