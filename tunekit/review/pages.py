"""A search as HTML: the panel of a notebook, and the report. Jinja escapes every value."""

from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from tunekit.review import figures, summary, wording
from tunekit.review.explanation import incident_groups
from tunekit.review.view import SearchView
from tunekit.spec.secrets import masked
from tunekit.spec.units import count, format_duration, format_size
from tunekit.spec.values import flatten
from tunekit.store.records import SearchRecord

_PLOTS = [
    ("Best score over time", "Each dot is a trial's best epoch.", figures.progress),
    ("Learning curves", "A cross marks where a trial was pruned or failed.", figures.curves),
    ("What mattered", "Optuna's importances, over every trial with a score.", figures.importances),
    ("Slices", "The score against each hyperparameter. Pruned trials had fewer epochs.", figures.slices),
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
    plots = [(title, caption, figure) for title, caption, draw in _PLOTS if (figure := draw(record))["data"]]
    return _render(
        "report.html",
        view,
        plots=plots,
        best_config=flatten(masked(record.best.config)) if record.best else {},
        compute=_compute(record),
        plotly=Path(plotly.origin).with_name("package_data").joinpath("plotly.min.js").read_text(encoding="utf-8"),
    )


def _compute(record: SearchRecord) -> list[tuple[str, str]]:
    trials, epochs = record.trials.values(), record.experiment["epochs"]
    run, saved = wording.epochs_run_and_saved(record)
    by_status: defaultdict[str, float] = defaultdict(float)
    for trial in trials:
        by_status[trial.status] += trial.seconds
    pruned = [trial for trial in trials if trial.status == "pruned" and trial.epochs]
    # A pruned trial's own epochs include its start-up, so the pace is that of all later epochs.
    later = [report.seconds for trial in trials for report in trial.history.values() if report.epoch > 1]
    pace = sum(later) / len(later) if later else 0.0
    shares = ", ".join(f"{format_duration(seconds)} {status}" for status, seconds in by_status.items())
    return [
        ("Search time", format_duration(record.spent)),
        ("Time in trials", f"{format_duration(sum(by_status.values()))} ({shares})"),
        ("Epochs run", f"{run:,}, as many as {run / epochs:,.1f} full trainings"),
        (
            "Saved by pruning",
            f"{count(saved, 'epoch')} of {count(len(pruned), 'trial')}, about {format_duration(saved * pace)}",
        ),
        ("Checkpoints kept", format_size(sum(item.size for trial in trials for item in trial.checkpoints))),
    ]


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
            duration=format_duration,
            **extra,
        )
    )


@cache
def _environment() -> jinja2.Environment:
    def harmless(value: Any) -> Any:
        return wording.harmless(value) if type(value) is str else value

    return jinja2.Environment(
        loader=jinja2.PackageLoader("tunekit.review"),
        autoescape=True,
        finalize=harmless,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
