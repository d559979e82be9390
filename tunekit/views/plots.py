"""The plots of a result, for notebooks."""

import json
from base64 import b64encode
from typing import Any

from plotly.graph_objects import Figure

from tunekit.model.search_record import SearchRecord
from tunekit.views import figures
from tunekit.views.notebook import is_in_notebook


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
        """How much each hyperparameter matters."""
        return _shown(figures.importances(self._record))

    def front(self) -> Any:
        """The score against the first metric of `tradeoff` or `constraints`, with its limits and the Pareto front."""
        return _shown(figures.front(self._record))

    def schedule(self) -> Any:
        """Under PBT, the winner's values over its training."""
        return _shown(figures.schedule(self._record))

    def timeline(self) -> Any:
        """Attempts and incidents over time."""
        return _shown(figures.timeline(self._record))


class _Figure(Figure):  # type: ignore[misc]
    """In a notebook it comes with a picture of itself, which shows where the server lacks Plotly's extension."""

    def _ipython_display_(self) -> None:
        from IPython.display import display

        from tunekit.views.pictures import WIDTH, as_png

        plain = json.loads(self.to_json())
        bundle = {"application/vnd.plotly.v1+json": plain, "text/plain": "<Figure>"}
        try:
            bundle["image/png"] = b64encode(as_png(plain)).decode()
        except (KeyError, TypeError, ValueError) as error:  # Its owner has added a kind of trace that is not ours.
            bundle["text/plain"] = f"<Figure that only Plotly's extension can show: {error!r}>"
        display(bundle, metadata={"image/png": {"width": WIDTH}}, raw=True)

    def show(self, *arguments: Any, **keywords: Any) -> Any:
        if arguments or keywords or not is_in_notebook():
            return super().show(*arguments, **keywords)
        return self._ipython_display_()


def _shown(plain: figures.Figure) -> Any:
    figure = _Figure(plain)
    if not plain["data"]:
        figure.add_annotation(text="The data cannot tell: there are too few trials, or only noise.", showarrow=False)
        figure.update_layout(xaxis_visible=False, yaxis_visible=False, height=120)
    return figure
