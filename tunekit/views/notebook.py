"""Show a running search in a notebook, as one output that is updated in place."""

import sys
import time
from collections.abc import Sequence

from tunekit.model.events import Event
from tunekit.store.view import SearchView
from tunekit.views.display import Display
from tunekit.views.summary import summary_text

_REFRESH_SECONDS = 1.0


def is_in_notebook() -> bool:
    """Tell whether this process is a Jupyter kernel. A kernel has already imported IPython, so this imports nothing."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookDisplay(Display):
    """Create it in the cell that it belongs to. Any thread can then update it, also after that cell has ended."""

    def __init__(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": "Starting the search..."}, raw=True, display_id=True)
        self._remarks: list[str] = []
        self._next_refresh = 0.0
        self._latest_view: SearchView | None = None

    def update(self, view: SearchView, events: Sequence[Event]) -> None:
        """Redraw a running search, at most once a second, as each redraw sends the notebook a whole panel."""
        self._latest_view = view
        if view.record.state == "running" and time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS
            self._show(view, self._remarks)

    def say(self, text: str) -> None:
        """Keep the remark, to be shown from the next redraw on."""
        self._remarks.append(text)

    def say_for_now(self, text: str) -> None:
        """Show a passing remark, such as "Waiting for MLflow", at once and only until the next redraw.

        It stops being true when the search ends, so it must not stay in the final output, which is saved with the
        notebook.
        """
        if self._latest_view:
            self._show(self._latest_view, [*self._remarks, text])

    def finish(self, view: SearchView | None) -> None:
        """Leave the final panel in the cell. If the search never ran, say so in place of "Starting the search..."."""
        if view:
            self._show(view, self._remarks)
        else:
            self._output.update({"text/plain": "\n".join([*self._remarks, "The search did not run."])}, raw=True)

    def _show(self, view: SearchView, remarks: list[str]) -> None:
        """Replace the output with the search's panel, and with a text for front ends that show no HTML."""
        from tunekit.views.pages import panel_html

        text = "\n".join([summary_text(view), *remarks])
        self._output.update({"text/html": panel_html(view, remarks), "text/plain": text}, raw=True)
