"""A search as HTML: the panel of a notebook, and the report. Jinja escapes every value."""

from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from tunekit.analysis import wording
from tunekit.analysis.early_scores import early_score_facts
from tunekit.analysis.failures import failing_regions
from tunekit.analysis.importances import importances_of
from tunekit.basics.secrets import masked
from tunekit.basics.units import format_duration
from tunekit.basics.values import flatten
from tunekit.model.axis import format_position
from tunekit.store.view import SearchView
from tunekit.views import figures, summary
from tunekit.views.columns import by_importance, chosen_names, range_text, short_names
from tunekit.views.explanation import incident_groups

_MOST_COLUMNS = 6
_PLOTS = [
    ("The winner's schedule", "Each dot is a fork along its ancestry.", figures.schedule),
    ("What mattered", "The share of the scores' variance that each hyperparameter explains.", figures.importances),
    ("Slices", "The score against the hyperparameters that matter most. Pruned trials trained less.", figures.slices),
    ("Best score over time", "Each dot is a trial's score.", figures.progress),
    ("Learning curves", "A cross marks where a trial was pruned or failed.", figures.curves),
    ("Parallel coordinates", "Darker is better. Drag along an axis to select trials.", figures.parallel),
    ("Timeline", "Each bar is an attempt.", figures.timeline),
]


def panel_html(view: SearchView, remarks: list[str] | None = None) -> str:
    """Without scripts, so that it reads the same in a saved notebook."""
    return _render("panel.html", view, remarks=remarks or [])


def report_html(view: SearchView) -> str:
    """One file that needs no network."""
    record, plotly = view.record, find_spec("plotly")
    assert plotly
    assert plotly.origin
    others: list[tuple[str, str, Any]] = [
        (f"The score and {name}", "Each dot is a trial.", partial(figures.front, name=name))
        for name in wording.other_metrics(record)
    ]
    plots = [
        (title, caption, figure) for title, caption, draw in [*others, *_PLOTS] if (figure := draw(record))["data"]
    ]
    return _render(
        "report.html",
        view,
        plots=plots if record.standing.ranking else [],
        shares=importances_of(record).shares,
        searched=wording.searched_values(record, record.best) if record.best else {},
        order=by_importance(record),
        regions=failing_regions(record),
        range_text=range_text,
        masked=masked,
        best_config=flatten(masked(record.best.config)) if record.best else {},
        early_scores=early_score_facts(record),
        plotly=Path(plotly.origin).with_name("package_data").joinpath("plotly.min.js").read_text(encoding="utf-8"),
    )


def _render(template: str, view: SearchView, **extra: Any) -> str:
    record = view.record
    return (
        _environment()
        .get_template(template)
        .render(
            view=view,
            record=record,
            state_line=summary.state_line(view),
            rows=list(summary.summary_rows(view)),
            groups=incident_groups(record),
            wording=wording,
            names=chosen_names(record, _MOST_COLUMNS),
            labels=short_names(wording.searched_names(record)),
            duration=format_duration,
            position=format_position,
            **extra,
        )
    )


@cache
def _environment() -> jinja2.Environment:
    def harmless(value: Any) -> Any:
        return wording.harmless(value) if type(value) is str else value

    return jinja2.Environment(
        loader=jinja2.PackageLoader("tunekit.views"),
        autoescape=True,
        finalize=harmless,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
