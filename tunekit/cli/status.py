"""Carry out `tunekit status`. Each form of its output imports only what it needs, as people run it often."""

import gc
import json
import math
import signal
import sys
import time
from pathlib import Path

from tunekit.basics.values import json_text
from tunekit.cli.signals import exit_status_after
from tunekit.model.search_record import SearchRecord
from tunekit.store.journal import JournalReader
from tunekit.store.view import SearchView, find_folder

_WATCH_SECONDS = 0.5
_LEADERS = 10


def show_status(path: Path, as_json: bool) -> None:
    """Print once how the search stands, for people or as JSON."""
    gc.disable()  # All that is read stays in use, so looking for garbage only takes time.
    view = SearchView.read(path)
    if as_json:
        _print_json(view)
    else:
        _print_summary_and_tables(view)


def watch_status(path: Path, as_json: bool) -> None:
    """Follow a running search until it ends, and then show its status. With `as_json`, nothing is shown before that."""
    from tunekit.views.display import Display, TerminalDisplay

    folder = find_folder(path)
    journal = JournalReader(folder.journal)
    record = SearchRecord()
    display = Display() if as_json else TerminalDisplay(sys.stdout)
    is_running = folder.is_held
    try:
        while is_running:  # This wait needs no deadline, as the search that holds the folder has its own.
            is_running = folder.is_held  # Asking before the read means that the last read has the search's last events.
            is_first_read = not record.lines
            events = journal.read()
            for event in events:
                record.apply(event)
            if record.experiment:
                news = [] if is_first_read else events  # What happened before the watch began is not printed.
                display.update(SearchView.of(folder, record), news)
            if is_running:
                time.sleep(_WATCH_SECONDS)
    except KeyboardInterrupt:
        sys.exit(exit_status_after(signal.SIGINT))
    finally:
        display.finish(None)
    show_status(path, as_json)


def _print_json(view: SearchView) -> None:
    """Print strict JSON. Only an infinite score needs `json_text`, which makes a second pass over the whole text."""
    from tunekit.views.status import status_json

    has_an_infinite_score = any(trial.score in (math.inf, -math.inf) for trial in view.record.trials.values())
    if has_an_infinite_score:
        print(json_text(status_json(view)))
    else:
        print(json.dumps(status_json(view), allow_nan=False))


def _print_summary_and_tables(view: SearchView) -> None:
    """Print the status for people. Only the leading trials are listed, so it says where to find the others."""
    from rich.console import Console

    from tunekit.views import board
    from tunekit.views.summary import summary_text

    console = Console(highlight=False)
    console.print(board.cell(summary_text(view)), soft_wrap=True)
    for part in board.tables(view, leaders=_LEADERS, failures=_LEADERS):
        console.print(part)
    ranked = len(view.record.standing.ranking)
    if ranked > _LEADERS:
        console.print(f"The best {_LEADERS} of {ranked:,}; --json and `tunekit report` have more.", style="dim")
