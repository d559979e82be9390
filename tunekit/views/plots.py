"""Give the plots of a result as Plotly figures that show in any notebook, with or without Plotly's extension."""

import json
from base64 import b64encode
from typing import Any

from plotly.graph_objects import Figure

from tunekit.model.search_record import SearchRecord
from tunekit.views import figures
from tunekit.views.figure_parts import FigureJson
from tunekit.views.notebook import is_in_notebook


class Plots:
    """Each method returns a Plotly figure."""

    def __init__(self, record: SearchRecord) -> None:
        self._record = record

    def curves(self) -> Any:
        """Plot the objective by epoch or step, with a cross where a trial was pruned or failed."""
        return _plotly_figure(figures.curves(self._record))

    def progress(self) -> Any:
        """Plot the best score over time."""
        return _plotly_figure(figures.progress(self._record))

    def parallel(self) -> Any:
        """Plot parallel coordinates, with a line per trial that is darker if better. Drag along an axis to select."""
        return _plotly_figure(figures.parallel(self._record))

    def slices(self) -> Any:
        """Plot the score against each hyperparameter."""
        return _plotly_figure(figures.slices(self._record))

    def importances(self) -> Any:
        """Plot how much each hyperparameter matters."""
        return _plotly_figure(figures.importances(self._record))

    def front(self) -> Any:
        """Plot the score against the first metric of `tradeoff` or `constraints`, with its limits and the front."""
        return _plotly_figure(figures.front(self._record))

    def schedule(self) -> Any:
        """Plot the winner's values over its training, under PBT."""
        return _plotly_figure(figures.schedule(self._record))

    def timeline(self) -> Any:
        """Plot attempts and incidents over time."""
        return _plotly_figure(figures.timeline(self._record))


class _FigureWithAPicture(Figure):  # type: ignore[misc]
    """In a notebook it comes with a picture of itself, which shows where the server lacks Plotly's extension."""

    def _ipython_display_(self) -> None:
        """Send the notebook both forms. IPython calls this for the value of a cell."""
        from IPython.display import display

        from tunekit.views.pictures import as_png

        figure = json.loads(self.to_json())
        bundle = {"application/vnd.plotly.v1+json": figure, "text/plain": "<Figure>"}
        try:
            bundle["image/png"] = b64encode(as_png(figure)).decode()
        except (KeyError, TypeError, ValueError) as error:  # The user has added a trace that `as_png` cannot draw.
            bundle["text/plain"] = f"<Figure that only Plotly's extension can show: {error!r}>"
        display(bundle, raw=True)

    def show(self, *arguments: Any, **keywords: Any) -> Any:
        """Show it with its picture in a notebook. Elsewhere, or with any option, this is Plotly's own `show`."""
        if arguments or keywords or not is_in_notebook():
            return super().show(*arguments, **keywords)
        return self._ipython_display_()


def _plotly_figure(figure_json: FigureJson) -> Any:
    """Return the JSON as a figure. One without data shows a sentence in place of empty axes."""
    figure = _FigureWithAPicture(figure_json)
    if not figure_json["data"]:
        figure.add_annotation(text="The data cannot tell: there are too few trials, or only noise.", showarrow=False)
        figure.update_layout(xaxis_visible=False, yaxis_visible=False, height=120)
    return figure
