"""Show a running search: as a live board in a terminal, or as plain lines when the output is piped."""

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
from tunekit.views import board, progress
from tunekit.views.summary import summary_text

_SIGN_OF_LIFE_SECONDS = 30.0
_TRIALS_IN_A_SIGN_OF_LIFE = 4
_MOST_ALIKE = 5


class Display:
    """The base of all displays. It shows nothing itself, and so it is also the display of a quiet search."""

    def update(self, view: SearchView, events: Sequence[Event]) -> None:
        """Show the search as it stands. `events` are those since the last update."""

    def say(self, text: str) -> None:
        """Show a remark, such as a warning, that should stay visible."""

    def say_for_now(self, text: str) -> None:
        """Show a remark that stops being true when the search ends. A display that cannot erase it lets it stay."""
        self.say(text)

    def finish(self, view: SearchView | None) -> None:
        """End the display, with the search's summary if there is a view."""


class TerminalDisplay(Display):
    def __init__(self, stream: IO[str]) -> None:
        self._console = Console(file=stream, soft_wrap=False, highlight=False, markup=False, force_jupyter=False)
        self._live: Live | None = None
        self._occurrences: Counter[str] = Counter()
        """How often each incident's signature and each kind of warning has come, so that none floods the screen."""
        self._last_printed_at = time.monotonic()

    def update(self, view: SearchView, events: Sequence[Event]) -> None:
        """Print the new events and redraw the live board. A pipe can have no board, so it gets a sign of life."""
        for event in _without_outdated_ends(view, events):
            self._print_event(view, event)
        if view.record.state != "running":
            return
        if self._console.is_interactive:
            self._redraw_the_board(view)
        elif time.monotonic() - self._last_printed_at > _SIGN_OF_LIFE_SECONDS:
            self._print_a_sign_of_life(view)

    def say(self, text: str) -> None:
        self._print(text, "yellow")

    def finish(self, view: SearchView | None) -> None:
        """Remove the live board, and print the final tables and the summary if there is a search to show."""
        if self._live:
            self._live.stop()
        if not view:
            return
        if self._console.is_interactive:  # The live board has just vanished, so its tables are printed for good.
            for part in board.tables(view):
                self._console.print(part)
        self._print(f"\n{summary_text(view)}")

    def _redraw_the_board(self, view: SearchView) -> None:
        """Draw the board in place of the last. It is started on first use, and erased when the search ends."""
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

    def _print_a_sign_of_life(self, view: SearchView) -> None:
        """Print the progress on one line, so that the reader of a log can tell a slow search from a dead one."""
        running = [trial for trial in view.record.trials.values() if trial.status == "running"]
        parts = [f"still running: {progress.progress_line(view.record)}"]
        for trial in running[:_TRIALS_IN_A_SIGN_OF_LIFE]:
            parts.append(f"trial {trial.id} {progress.current_place(view, trial)}")
        self._print(" · ".join(parts))

    def _print_event(self, view: SearchView, event: Event) -> None:
        """Print the events that deserve a line. A trial's end gets one only where there is no board to show it."""
        match event:
            case SearchStarted():
                self._print_start(view, event)
            case Incident():
                self._print_incident(view, event)
            case Warned():
                self._print_warning(event)
            case TrialEnded() if not self._console.is_interactive:
                self._print_end(view, event)

    def _print_end(self, view: SearchView, end: TrialEnded) -> None:
        """Print how the trial has ended, unless it only moves to other hardware, which its incident has said."""
        trial = view.record.trials[end.trial]
        incident = next((each for each in reversed(trial.incidents) if each.serial < end.serial), None)
        is_moving = end.status == "interrupted" and incident is not None and incident.need == "healthy_hardware"
        if not is_moving:
            self._print(wording.ended_line(view.record, trial))

    def _print_start(self, view: SearchView, start: SearchStarted) -> None:
        """Print the search's name and folder, and say if it resumes, as the same command starts and resumes one."""
        record, folder = view.record, wording.shown_path(view.folder.path)
        earlier_trials = sum(trial.created < start.time for trial in record.trials.values())
        if earlier_trials:
            self._print(f"resuming {record.name} after {count(earlier_trials, 'trial')} in {folder}", "bold")
        else:
            self._print(f"search {record.name} in {folder}", "bold")

    def _print_incident(self, view: SearchView, incident: Incident) -> None:
        """Print the incident, unless several like it have been, as a fault in every trial would flood the screen."""
        self._occurrences[incident.signature] += 1
        if self._occurrences[incident.signature] <= _MOST_ALIKE:
            style = "red" if incident.action == "fail" else "yellow"
            self._print(wording.incident_text(incident, view.folder.path), style)

    def _print_warning(self, warning: Warned) -> None:
        """Print each kind of warning once. A near miss is printed as often as the incident that it may turn into.

        Each piece of hardware that is set aside is named.
        """
        self._occurrences[warning.kind] += 1
        most = _MOST_ALIKE if wording.is_a_near_miss(warning) else 1
        if self._occurrences[warning.kind] <= most or warning.kind == "set_aside":
            self.say(wording.warning_text(warning))

    def _print(self, text: str, style: str = "") -> None:
        """Print the text without wrapping it, so that paths and commands can be copied."""
        self._console.print(board.cell(text, style), soft_wrap=True)
        self._last_printed_at = time.monotonic()


def _without_outdated_ends(view: SearchView, events: Sequence[Event]) -> list[Event]:
    """Drop a pause or an interruption that its trial has already left, as a line shows the trial as it is now."""
    last_ends = {event.trial: event for event in events if isinstance(event, TrialEnded)}

    def is_outdated(end: TrialEnded) -> bool:
        return end is not last_ends[end.trial] or end.status != view.record.trials[end.trial].status

    return [event for event in events if not (isinstance(event, TrialEnded) and is_outdated(event))]
