"""`tunekit status`."""

import gc
import json
import math
import signal
import sys
import time
from pathlib import Path

from tunekit.basics.values import json_text
from tunekit.model.search_record import SearchRecord
from tunekit.store.journal import JournalReader
from tunekit.store.view import SearchView, find_folder

_WATCH_SECONDS = 0.5
_LEADERS = 10


def show_status(path: Path, as_json: bool) -> None:
    gc.disable()  # All that is read stays in use, so looking for garbage only takes time.
    view = SearchView.read(path)
    if as_json:
        from tunekit.views.status import status_json

        has_infinity = any(trial.score in (math.inf, -math.inf) for trial in view.record.trials.values())
        print(json_text(status_json(view)) if has_infinity else json.dumps(status_json(view), allow_nan=False))
        return
    from rich.console import Console

    from tunekit.views import board
    from tunekit.views.summary import summary_text

    console = Console(highlight=False)
    console.print(board.cell(summary_text(view)), soft_wrap=True)
    for part in board.tables(view, leaders=_LEADERS):
        console.print(part)
    if (ranked := len(view.record.standing.ranking)) > _LEADERS:
        console.print(f"The best {_LEADERS} of {ranked:,}; --json and `tunekit report` have more.", style="dim")


def watch_status(path: Path, as_json: bool) -> None:
    """With `as_json`, the one object is printed once the search has ended."""
    from tunekit.views.display import Display, TerminalDisplay

    folder, record = find_folder(path), SearchRecord()
    journal, display = JournalReader(folder.journal), Display() if as_json else TerminalDisplay(sys.stdout)
    try:
        while folder.is_held:  # Its holder has deadlines of its own.
            is_catching_up = not record.lines
            for event in (events := journal.read()):
                record.apply(event)
            if record.experiment:
                display.update(SearchView.of(folder, record), [] if is_catching_up else events)
            time.sleep(_WATCH_SECONDS)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        display.finish(None)
    show_status(path, as_json)
