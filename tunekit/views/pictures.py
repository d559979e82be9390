"""Draw one of tunekit's Plotly figures with Matplotlib, for a notebook whose server cannot show Plotly's own output.

It knows only the kinds of trace and the options that `figures.py` uses.
"""

import html
import io
from typing import Any

from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from tunekit.views.figure_parts import FigureJson, Trace

_WIDTH = 700
"""Plotly's extension shows the picture until the mouse enters it, pixel for pixel, and crops one that is too wide."""
_PIXELS_PER_INCH = 100
_MARKERS = {"x-thin": "x", "diamond": "D"}


def as_png(figure: FigureJson) -> bytes:
    """Return the figure as a picture. It is on white, so that it reads the same in a light and a dark theme."""
    layout = figure["layout"]
    inches = _WIDTH / _PIXELS_PER_INCH, layout.get("height", 380) / _PIXELS_PER_INCH
    picture = Figure(inches, layout="constrained", facecolor="white")
    panels = _draw_traces(picture, figure)
    for suffix, panel in panels.items():
        _style_axis(panel, "x", layout.get(f"xaxis{suffix}", {}))
        _style_axis(panel, "y", layout.get(f"yaxis{suffix}", {}))
        panel.spines[["top", "right"]].set_visible(False)
    if panels:
        _add_legend(picture, next(iter(panels.values())))
    for note in layout.get("annotations", []):
        picture.text(0.5, 0.5, _literal(note["text"]), ha="center")
    data = io.BytesIO()
    picture.savefig(data, format="png", dpi=_PIXELS_PER_INCH)
    return data.getvalue()


def _draw_traces(picture: Figure, figure: FigureJson) -> dict[str, Any]:
    """Draw each trace into its subplot, and return the subplots by the suffix of their axes: "", "2", "3" and so on."""
    layout = figure["layout"]
    grid = layout.get("grid", {"rows": 1, "columns": 1})
    panels = {}
    for trace in figure["data"]:
        suffix = trace.get("xaxis", "x").removeprefix("x")
        if suffix not in panels:
            panels[suffix] = picture.add_subplot(grid["rows"], grid["columns"], int(suffix or 1))
        if trace["type"] == "bar":
            _draw_bars(panels[suffix], trace)
        elif trace["type"] == "parcoords":
            _draw_parallel_coordinates(panels[suffix], trace)
        else:
            _draw_scatter(panels[suffix], trace, layout.get(f"xaxis{suffix}", {}).get("categoryarray"))
    return panels


def _add_legend(picture: Figure, panel: Any) -> None:
    """Put one legend above the whole picture. All subplots show the same kinds of trace, so one names them all."""
    handles, labels = panel.get_legend_handles_labels()
    if handles:
        picture.legend(handles, labels, loc="outside upper left", ncols=6, frameon=False, fontsize=9)


def _draw_scatter(panel: Any, trace: Trace, categories: list[str] | None) -> None:
    """Draw dots, lines or both. On an axis of categories, each is placed at its index."""
    mode = trace.get("mode", "markers")
    line, marker = trace.get("line", {}), trace.get("marker", {})
    style = {
        "color": line.get("color") or marker.get("color") or marker.get("line", {}).get("color"),
        "linestyle": "",
        "linewidth": line.get("width", 1) * 0.7,
        "marker": "",
        "markersize": 4,
    }
    if "lines" in mode:
        style["linestyle"] = "-"
    if "markers" in mode:
        style["marker"] = _MARKERS.get(marker.get("symbol"), "o")
    if line.get("shape") == "hv":
        style["drawstyle"] = "steps-post"
    if trace.get("showlegend", True):
        style["label"] = _literal(trace.get("name", ""))
    x = trace["x"]
    if categories:
        x = [categories.index(category) for category in x]
    panel.plot(x, trace["y"], **style)


def _draw_bars(panel: Any, trace: Trace) -> None:
    """Draw horizontal bars, whose rows are either names or numbers."""
    rows = [_literal(row) if isinstance(row, str) else row for row in trace["y"]]
    style = {"color": trace["marker"]["color"], "edgecolor": "white", "linewidth": 0.3, "label": trace.get("name")}
    panel.barh(rows, trace["x"], height=trace.get("width", 0.8), left=trace.get("base"), **style)


def _draw_parallel_coordinates(panel: Any, trace: Trace) -> None:
    """Draw a line for each trial, coloured by its rank, across a vertical axis for each dimension."""
    dimensions = trace["dimensions"]
    colours = LinearSegmentedColormap.from_list("", trace["line"]["colorscale"])
    heights = [[_height_on(dimension, value) for value in dimension["values"]] for dimension in dimensions]
    lines = list(zip(*heights, strict=True))
    for rank, line in enumerate(lines):
        panel.plot(line, color=colours(rank / max(len(lines) - 1, 1)), linewidth=0.8)
    for place, dimension in enumerate(dimensions):
        panel.axvline(place, color="#57606a", linewidth=0.8)
        for value, text in zip(dimension["tickvals"], dimension["ticktext"], strict=True):
            panel.text(place - 0.02, _height_on(dimension, value), _literal(text), ha="right", va="center", fontsize=8)
    panel.set_xticks(range(len(dimensions)), [_literal(dimension["label"]) for dimension in dimensions], rotation=12)
    panel.set_yticks([])
    panel.spines[["left", "bottom"]].set_visible(False)


def _height_on(dimension: dict[str, Any], value: float) -> float:
    """Return where a value lies on a dimension's axis, from 0 at the bottom to 1 at the top."""
    low, high = dimension["range"]
    return float((value - low) / (high - low))


def _style_axis(panel: Any, name: str, layout: dict[str, Any]) -> None:
    """Give the subplot's "x" or "y" axis the title, scale, range and ticks that Plotly's layout asks for."""
    axis = getattr(panel, f"{name}axis")
    axis.set_label_text(_literal(layout.get("title", {}).get("text", "")), fontsize=9)
    axis.set_tick_params(labelsize=8)
    limits = layout.get("range", [])
    if layout.get("type") == "log":
        panel.set(**{f"{name}scale": "log"})
        limits = [10**exponent for exponent in limits]  # Plotly gives the range of a log axis as exponents.
    if limits:
        panel.set(**{f"{name}lim": limits})
    if categories := layout.get("categoryarray"):
        axis.set_ticks(range(len(categories)), [_literal(category)[:20] for category in categories])
    if layout.get("tickformat") == ".0%":
        axis.set_major_formatter("{x:.0%}")
    if layout.get("autorange") == "reversed":
        axis.set_inverted(True)
        axis.get_major_locator().set_params(integer=True)


def _literal(label: str) -> str:
    """Turn a label for Plotly into one for Matplotlib, which would read text between dollar signs as a formula."""
    return html.unescape(label).replace("$", r"\$")
