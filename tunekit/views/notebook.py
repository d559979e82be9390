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
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class NotebookDisplay(Display):
    """Create it in the cell that it belongs to. Any thread can then update it, also after that cell has ended."""

    def __init__(self) -> None:
        from IPython.display import display

        self._handle = display({"text/plain": "Starting the search..."}, raw=True, display_id=True)
        self._remarks: list[str] = []
        self._next_refresh = 0.0
        self._view: SearchView | None = None

    def update(self, view: SearchView, events: Sequence[Event]) -> None:
        self._view = view
        if view.record.state == "running" and time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS
            self._show(view)

    def say(self, text: str) -> None:
        self._remarks.append(text)

    def say_for_now(self, text: str) -> None:
        if self._view:
            self._show(self._view, text)

    def finish(self, view: SearchView | None) -> None:
        if view:
            self._show(view)
        else:
            self._handle.update({"text/plain": "\n".join([*self._remarks, "The search did not run."])}, raw=True)

    def _show(self, view: SearchView, *passing: str) -> None:
        from tunekit.views.pages import panel_html

        remarks = [*self._remarks, *passing]
        text = "\n".join([summary_text(view), *remarks])
        self._handle.update({"text/html": panel_html(view, remarks), "text/plain": text}, raw=True)
