"""Render a search as HTML: the panel of a notebook, and the report. Jinja escapes every value.

The templates call functions of the modules in `_MODULES`. No linter sees those calls, so a test checks their names.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from tunekit.analysis import searched, wording
from tunekit.analysis.early_scores import early_score_facts
from tunekit.analysis.failures import failing_regions
from tunekit.analysis.importances import importances_of
from tunekit.basics.secrets import masked
from tunekit.basics.values import flatten
from tunekit.model.search_record import SearchRecord
from tunekit.store.view import SearchView
from tunekit.views import figures, progress, summary
from tunekit.views.columns import by_importance, chosen_names, short_names
from tunekit.views.explanation import incident_groups
from tunekit.views.figure_parts import FigureJson
from tunekit.views.leaderboard import columns_for


class _PlotSection(NamedTuple):
    title: str
    caption: str
    draw: Callable[[SearchRecord], FigureJson]


_MOST_COLUMNS = 6
_MODULES = {"progress": progress, "searched": searched, "wording": wording}
_PLOTS = [
    _PlotSection("The winner's schedule", "Each dot is a fork along its ancestry.", figures.schedule),
    _PlotSection(
        "What mattered",
        "The share of the scores' variance that each explains, where the trials can tell.",
        figures.importances,
    ),
    _PlotSection(
        "Slices", "The score against the hyperparameters that matter most. Pruned trials trained less.", figures.slices
    ),
    _PlotSection("Best score over time", "Each dot is a trial's score.", figures.progress),
    _PlotSection("Learning curves", "A cross marks where a trial was pruned or failed.", figures.curves),
    _PlotSection("Parallel coordinates", "Darker is better. A mouse can select along an axis.", figures.parallel),
    _PlotSection("Timeline", "Each bar is an attempt.", figures.timeline),
]


def panel_html(view: SearchView, remarks: list[str] | None = None) -> str:
    """Return the panel that a notebook shows. It has no scripts, so that it reads the same in a saved notebook."""
    return _render("panel.html", view, remarks=remarks or [])


def report_html(view: SearchView) -> str:
    """Return the report as one page. It holds Plotly's own script, so that it needs no network."""
    record = view.record
    best_values, best_config = {}, {}
    if best := record.best:
        best_values = searched.searched_values(record, best)
        best_config = flatten(masked(best.config))
    return _render(
        "report.html",
        view,
        score_heading=_score_heading(record),
        best_values=best_values,
        best_config=best_config,
        names_by_importance=by_importance(record),
        ranges={name: _range_text(masked(form, name)) for name, form in record.searched.items() if name in best_values},
        shares=importances_of(record).shares,
        trials_behind_the_shares=importances_of(record).trials,
        regions=failing_regions(record),
        plots=_plots(record),
        early_scores=early_score_facts(record),
        plotly_script=_plotly_script(),
    )


def _score_heading(record: SearchRecord) -> str:
    """Return the words above the winner's score, such as "lowest val_loss" or "highest mean reward"."""
    objective = record.objective
    if record.standing.confirmed:
        return f"confirmed {objective.metric}"
    whose = "lowest" if objective.mode == "min" else "highest"
    if objective.rule == "best":
        return f"{whose} {objective.metric}"
    return f"{whose} {objective.rule} {objective.metric}"


def _range_text(form: dict[str, Any]) -> str:
    """Return a hyperparameter's range for the report, without its options, such as "uniform: [0, 1]"."""
    kind, values = next(iter(form.items()))
    listed = ", ".join(f"{value:.4g}" if isinstance(value, float) else str(value) for value in values)
    return f"{kind}: [{listed}]"


def _plots(record: SearchRecord) -> list[dict[str, Any]]:
    """Return each plot that has something to show, with its title and caption. Without a ranked trial there is none."""
    if not record.standing.ranking:
        return []
    fronts = [
        _PlotSection(f"The score and {metric}", "Each dot is a trial.", partial(figures.front, metric=metric))
        for metric in wording.other_metrics(record)
    ]
    plots = []
    for section in [*fronts, *_PLOTS]:
        figure = section.draw(record)
        if figure["data"]:
            plots.append({"title": section.title, "caption": section.caption, "figure": figure})
    return plots


def _plotly_script() -> str:
    """Read Plotly's JavaScript from its package, without spending the time to import that."""
    plotly = find_spec("plotly")
    assert plotly
    assert plotly.origin
    return (Path(plotly.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def _render(template_name: str, view: SearchView, **own_values: Any) -> str:
    """Render a template with its own values, and with those that both pages and their shared macros use."""
    record = view.record
    template = _environment().get_template(template_name)
    return template.render(
        view=view,
        record=record,
        state_line=summary.state_line(view),
        summary_facts=list(summary.summary_facts(view)),
        incident_groups=incident_groups(record),
        leaderboard_names=chosen_names(record, _MOST_COLUMNS),
        short_names=short_names(searched.searched_names(record)),
        leaderboard_columns=columns_for,
        **_MODULES,
        **own_values,
    )


@cache
def _environment() -> jinja2.Environment:
    """Return Jinja, set up to escape every value and to raise for a name that a template gets wrong."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader("tunekit.views"),
        autoescape=True,
        finalize=_without_terminal_codes,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _without_terminal_codes(value: Any) -> Any:
    """Clean a plain text. Jinja's `Markup` is a subclass of `str`, and is left alone so that it stays markup."""
    return wording.harmless(value) if type(value) is str else value
