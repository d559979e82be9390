"""Show a running search in a terminal, or as plain lines when the output is piped."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import IO

from rich.console import Console
from rich.live import Live

from tunekit.analysis import wording
from tunekit.basics.units import count
from tunekit.model.events import Event, Incident, SearchStarted, TrialEnded, Warned
from tunekit.store.view import SearchView
from tunekit.views import board
from tunekit.views.summary import summary_text

_SIGN_OF_LIFE_SECONDS = 30.0
_MOST_ALIKE = 5


class Display:
    """This one shows nothing."""

    def update(self, view: SearchView, events: Sequence[Event]) -> None:
        pass

    def say(self, text: str) -> None:
        pass

    def say_for_now(self, text: str) -> None:
        """What is no longer true once the search has ended."""
        self.say(text)

    def finish(self, view: SearchView | None) -> None:
        pass


class TerminalDisplay(Display):
    def __init__(self, stream: IO[str]) -> None:
        self._console = Console(file=stream, soft_wrap=False, highlight=False, markup=False, force_jupyter=False)
        self._live: Live | None = None
        self._told: Counter[str] = Counter()
        self._last_line = time.monotonic()

    def update(self, view: SearchView, events: Sequence[Event]) -> None:
        record = view.record
        for event in events:
            self._tell(view, event)
        if record.state != "running":
            return
        if self._console.is_interactive:
            if self._live is None:
                self._live = Live(
                    console=self._console,
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
            self._live.update(board.live_board(view), refresh=True)
        elif time.monotonic() - self._last_line > _SIGN_OF_LIFE_SECONDS:
            running = [trial for trial in record.trials.values() if trial.status == "running"]
            places = "".join(f" · trial {trial.id} {wording.current_place(view, trial)}" for trial in running[:4])
            self._print(f"still running: {wording.progress_line(record)}{places}")

    def say(self, text: str) -> None:
        self._print(text, "yellow")

    def finish(self, view: SearchView | None) -> None:
        if self._live:
            self._live.stop()
        if view:
            for part in board.tables(view, leaders=5) if self._console.is_interactive else []:
                self._console.print(part)
            self._print(f"\n{summary_text(view)}")

    def _tell(self, view: SearchView, event: Event) -> None:
        """`_told` keeps the same trouble from flooding the view."""
        record = view.record
        if isinstance(event, SearchStarted):
            earlier = sum(trial.created < event.time for trial in record.trials.values())
            start = f"resuming {record.name} after {count(earlier, 'trial')}" if earlier else f"search {record.name}"
            self._print(f"{start} in {wording.shown_path(view.folder.path)}", "bold")
        elif isinstance(event, Incident):
            self._told[event.signature] += 1
            if self._told[event.signature] <= _MOST_ALIKE:
                style = "red" if event.action == "fail" else "yellow"
                self._print(wording.incident_text(event, view.folder.path), style)
        elif isinstance(event, Warned):
            self._told[event.kind] += 1
            if self._told[event.kind] <= (_MOST_ALIKE if event.kind.startswith("nearly_") else 1):
                self.say(wording.warning_text(event))
        elif isinstance(event, TrialEnded) and not self._console.is_interactive:
            self._print(wording.ended_line(record, record.trials[event.trial]))

    def _print(self, text: str, style: str = "") -> None:
        # Unwrapped, so that paths and commands can be copied.
        self._console.print(board.cell(text, style), soft_wrap=True)
        self._last_line = time.monotonic()
