"""Draw one of our Plotly figures as a picture, for a notebook whose server cannot show Plotly's own output."""

import html
import io
from typing import Any

from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

WIDTH = 900
_PIXELS_PER_INCH, _SHARPNESS = 100, 1.5


def as_png(figure: dict[str, Any]) -> bytes:
    """On white, so that it reads the same in a light and a dark theme."""
    layout = figure["layout"]
    size = WIDTH / _PIXELS_PER_INCH, layout.get("height", 380) / _PIXELS_PER_INCH
    picture = Figure(size, layout="constrained", facecolor="white")
    grid, panels = layout.get("grid", {"rows": 1, "columns": 1}), {}
    for trace in figure["data"]:
        suffix = trace.get("xaxis", "x")[1:]
        if suffix not in panels:
            panels[suffix] = picture.add_subplot(grid["rows"], grid["columns"], int(suffix or 1))
        categories = layout.get(f"xaxis{suffix}", {}).get("categoryarray")
        _DRAW.get(trace["type"], _scatter)(panels[suffix], trace, categories)
    for suffix, panel in panels.items():
        for name in "xy":
            _scale(panel, name, layout.get(f"{name}axis{suffix}", {}))
        panel.spines[["top", "right"]].set_visible(False)
    if panels and (entries := next(iter(panels.values())).get_legend_handles_labels())[0]:
        picture.legend(*entries, loc="outside upper left", ncols=6, frameon=False, fontsize=9)
    for note in layout.get("annotations", []):
        picture.text(0.5, 0.5, _plain(note["text"]), ha="center")
    picture.savefig(data := io.BytesIO(), format="png", dpi=_PIXELS_PER_INCH * _SHARPNESS)
    return data.getvalue()


def _scatter(panel: Any, trace: dict[str, Any], categories: list[str] | None) -> None:
    mode, line, marker = trace.get("mode", "markers"), trace.get("line", {}), trace.get("marker", {})
    panel.plot(
        [categories.index(x) for x in trace["x"]] if categories else trace["x"],
        trace["y"],
        linestyle="-" if "lines" in mode else "",
        marker={"x-thin": "x", "diamond": "D"}.get(marker.get("symbol"), "o") if "markers" in mode else "",
        markersize=4,
        linewidth=line.get("width", 1) * 0.7,
        drawstyle="steps-post" if line.get("shape") == "hv" else "default",
        color=line.get("color") or marker.get("color") or marker.get("line", {}).get("color"),
        label=_plain(trace.get("name", "")) if trace.get("showlegend", True) else None,
    )


def _bars(panel: Any, trace: dict[str, Any], categories: list[str] | None) -> None:
    rows = [_plain(row) if isinstance(row, str) else row for row in trace["y"]]
    style = {"color": trace["marker"]["color"], "edgecolor": "white", "linewidth": 0.3, "label": trace.get("name")}
    panel.barh(rows, trace["x"], trace.get("width", 0.8), trace.get("base"), **style)


def _parallel(panel: Any, trace: dict[str, Any], categories: list[str] | None) -> None:
    def share(value: float, dimension: dict[str, Any]) -> float:
        low, high = dimension["range"]
        return float((value - low) / (high - low))

    dimensions, colours = trace["dimensions"], LinearSegmentedColormap.from_list("", trace["line"]["colorscale"])
    lines = list(zip(*([share(value, each) for value in each["values"]] for each in dimensions), strict=True))
    for rank, line in enumerate(lines):
        panel.plot(line, color=colours(rank / max(len(lines) - 1, 1)), linewidth=0.8)
    for place, each in enumerate(dimensions):
        panel.axvline(place, color="#57606a", linewidth=0.8)
        for value, text in zip(each["tickvals"], each["ticktext"], strict=True):
            panel.text(place - 0.02, share(value, each), _plain(text), ha="right", va="center", fontsize=8)
    panel.set_xticks(range(len(dimensions)), [_plain(each["label"]) for each in dimensions], rotation=12)
    panel.set_yticks([])
    panel.spines[["left", "bottom"]].set_visible(False)


_DRAW = {"bar": _bars, "parcoords": _parallel}


def _scale(panel: Any, name: str, axis: dict[str, Any]) -> None:
    is_log, ticks = axis.get("type") == "log", getattr(panel, f"{name}axis")
    ticks.set_label_text(_plain(axis.get("title", {}).get("text", "")), fontsize=9)
    ticks.set_tick_params(labelsize=8)
    panel.set(**{f"{name}scale": "log"} if is_log else {})
    if ends := axis.get("range"):
        panel.set(**{f"{name}lim": [10**end for end in ends] if is_log else ends})
    if categories := axis.get("categoryarray"):
        ticks.set_ticks(range(len(categories)), [_plain(category)[:20] for category in categories])
    if axis.get("tickformat") == ".0%":
        ticks.set_major_formatter("{x:.0%}")
    if axis.get("autorange") == "reversed":
        ticks.set_inverted(True)
        ticks.get_major_locator().set_params(integer=True)


def _plain(label: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    return html.unescape(label).replace("$", r"\$")
