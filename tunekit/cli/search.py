"""`tunekit search`."""

import signal
from pathlib import Path
from typing import Any

from tunekit.api import from_working_directory
from tunekit.runner.console import console_display
from tunekit.runner.search import Search
from tunekit.spec.reader import read_experiment


def run_search(
    file: Path, assignments: list[str], output: Path | None, fresh: bool, retry_failed: bool, code: Any = None
) -> int:
    """Returns the exit status."""
    keywords = {"output": from_working_directory(output)} if output else None
    experiment = read_experiment(file, assignments, keywords, checks_code=code != "old")
    return run_in_the_terminal(Search(experiment, fresh=fresh, retry_failed=retry_failed, code=code))


def run_in_the_terminal(search: Search) -> int:
    received: list[int] = []
    with console_display() as display:

        def interrupt(number: int, frame: object) -> None:
            received.append(number)
            name = signal.Signals(number).name
            search.stop(name, f"it got {'Ctrl-C' if number == signal.SIGINT else name}")

        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, interrupt)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As nohup leaves it.
            signal.signal(signal.SIGHUP, interrupt)
        view = search.run(display)
    if received or view is None or view.record.state == "interrupted":
        return 128 + (received[0] if received else signal.SIGTERM)
    return 0 if view.record.state == "finished" and view.record.best else 1
