"""`tunekit status` and `tunekit explain`."""

import gc
import json
import signal
import socket
import sys
import time
from pathlib import Path

from tunekit.review.snapshot import Snapshot, find_folder
from tunekit.store.journal import JournalReader
from tunekit.store.live import Vitals
from tunekit.store.records import SearchRecord

_WATCH_SECONDS = 0.5
_LEADERS = 10


def show_status(path: Path, as_json: bool) -> None:
    gc.disable()  # All that is read stays in use, so looking for garbage only takes time.
    snapshot = Snapshot.read(path)
    if as_json:
        from tunekit.review.status import status_json

        print(json.dumps(status_json(snapshot), allow_nan=False))
        return
    from rich.console import Console

    from tunekit.review import board
    from tunekit.review.summary import summary_text

    console = Console(highlight=False)
    console.print(board.cell(summary_text(snapshot)), soft_wrap=True)
    for part in board.tables(snapshot, leaders=_LEADERS):
        console.print(part)
    if (ranked := len(snapshot.record.ranking())) > _LEADERS:
        console.print(f"The best {_LEADERS} of {ranked:,}; --json and `tunekit report` have more.", style="dim")


def watch_status(path: Path, as_json: bool) -> None:
    """With `as_json`, the one object is printed once the search has ended."""
    from tunekit.review.display import Display, TerminalDisplay

    folder, record = find_folder(path), SearchRecord()
    journal, display = JournalReader(folder.journal), Display() if as_json else TerminalDisplay(sys.stdout)
    try:
        while folder.is_held:  # Its holder has deadlines of its own.
            is_catching_up = not record.lines
            for event in (events := journal.read()):
                record.apply(event)
            if record.experiment:
                display.update(Snapshot.of(folder, record), [] if is_catching_up else events)
            time.sleep(_WATCH_SECONDS)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        display.finish(None)
    show_status(path, as_json)


def show_explanation(path: Path, trial: str | None) -> None:
    from tunekit.review.explanation import explain_search, explain_trial

    snapshot = Snapshot.read(path)
    if trial is None:
        print(explain_search(snapshot, _live_stacks))
    else:
        print(explain_trial(snapshot, snapshot.number_of(trial), _live_stacks))


def _live_stacks(vitals: Vitals) -> tuple[str, str]:
    from tunekit.supervision.stacks import read_stacks
    from tunekit.system import processes
    from tunekit.training.protocol import Meeting

    meeting = Meeting(Path(vitals.scratch))
    if vitals.host != socket.gethostname():
        return "", f"It runs on {vitals.host}; run this command there to see its stacks."
    # The meeting folder goes when the attempt does, so its pids have not passed to other processes.
    if not meeting.path.exists():
        return "", "Its attempt has just ended, or belongs to another user."
    stacks = read_stacks([process for pid in vitals.pids if (process := processes.find(pid))], meeting, Path.cwd())
    return stacks.location(), stacks.text()
