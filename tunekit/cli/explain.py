"""Carry out `tunekit explain`. For a trial that is running on this machine, it reads the stacks as they are now."""

import socket
from pathlib import Path

from tunekit.store.live import Vitals
from tunekit.store.view import SearchView
from tunekit.views.explanation import explain_search, explain_trial


def show_explanation(path: Path, trial: str | None) -> None:
    """Print what has gone wrong in the whole search, or all that is known of one trial."""
    view = SearchView.read(path)
    if trial is None:
        print(explain_search(view, _live_stacks))
    else:
        print(explain_trial(view, view.number_of(trial), _live_stacks))


def _live_stacks(vitals: Vitals) -> tuple[str, str]:
    """Return the user's line at which a running attempt is, and its stacks; or no line, and why they cannot be read."""
    from tunekit.attempts.stack_reading import read_stacks
    from tunekit.protocol.attempt import AttemptFolder
    from tunekit.system import processes

    if vitals.host != socket.gethostname():
        return "", f"It runs on {vitals.host}; run this command there to see its stacks."
    # The attempt's folder goes when the attempt does. So while it exists, the pids have not passed to other processes.
    folder = AttemptFolder(Path(vitals.scratch))
    if not folder.path.exists():
        return "", "Its attempt has just ended, or belongs to another user."
    alive = [process for process in map(processes.find, vitals.pids) if process]
    stacks = read_stacks(alive, folder, Path.cwd())
    return stacks.location(), stacks.text()
