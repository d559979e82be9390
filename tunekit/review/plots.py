"""The plots of a result, for notebooks."""

from typing import Any

from plotly.graph_objects import Figure

from tunekit.review import figures
from tunekit.store.records import SearchRecord


class Plots:
    """Each method gives a Plotly figure."""

    def __init__(self, record: SearchRecord) -> None:
        self._record = record

    def curves(self) -> Any:
        """The objective by epoch or step, with a cross where a trial was pruned or failed."""
        return _shown(figures.curves(self._record))

    def progress(self) -> Any:
        """The best score over time."""
        return _shown(figures.progress(self._record))

    def parallel(self) -> Any:
        """Parallel coordinates: a line per trial, darker if better. Drag along an axis to select."""
        return _shown(figures.parallel(self._record))

    def slices(self) -> Any:
        """The score against each hyperparameter."""
        return _shown(figures.slices(self._record))

    def importances(self) -> Any:
        """How much each hyperparameter matters, by Optuna."""
        return _shown(figures.importances(self._record))

    def timeline(self) -> Any:
        """Attempts and incidents over time."""
        return _shown(figures.timeline(self._record))


def _shown(plain: figures.Figure) -> Any:
    figure = Figure(plain)
    if not plain["data"]:
        figure.add_annotation(text="Too few trials or hyperparameters for this plot.", showarrow=False)
        figure.update_layout(xaxis_visible=False, yaxis_visible=False, height=120)
    return figure
