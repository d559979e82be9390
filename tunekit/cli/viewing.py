"""`tunekit status` and `tunekit explain`."""

import json
import socket
from pathlib import Path

from tunekit.review.snapshot import Snapshot
from tunekit.store.live import Vitals


def show_status(path: Path, as_json: bool) -> None:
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
    for part in board.tables(snapshot, leaders=10):
        console.print(part)


def show_explanation(path: Path, trial: int | None) -> None:
    from tunekit.review.explanation import explain_search, explain_trial

    snapshot = Snapshot.read(path)
    print(explain_search(snapshot, _live_stacks) if trial is None else explain_trial(snapshot, trial, _live_stacks))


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
