"""`tunekit rerun`."""

import signal
import sys
from pathlib import Path

from tunekit.analysis import wording
from tunekit.local.rerun import rerun
from tunekit.model.events import Event, Incident, Reported, Summarized, Warned
from tunekit.store.view import SearchView


def rerun_trial(path: Path, which: str) -> int:
    """Returns the exit status."""
    view = SearchView.read(path)
    record, trial = view.record, view.trial(view.number_of(which))

    def show(event: Event) -> None:
        if isinstance(event, Reported):
            before, now = trial.score_at(event.position), record.objective.score(event.metrics)
            remark = "" if before in (None, now) or now is None else f" (the search recorded {wording.number(before)})"
            _say(f"{record.axis.name(event.position)}: {wording.pairs(event.metrics)}{remark}")
        elif isinstance(event, Summarized):
            _say(f"summary: {wording.pairs(event.metrics)}")
        elif isinstance(event, Incident):
            _say("\n  ".join(filter(None, [wording.headline(event), wording.location_line(event), event.fix])))
        elif isinstance(event, Warned):
            _say(wording.warning_text(event))

    # Ctrl-C reaches the trial too, where it prints the line that it was at, or wakes the debugger.
    interrupts: list[int] = []
    signal.signal(signal.SIGINT, lambda received, frame: interrupts.append(received))
    signal.signal(signal.SIGTERM, lambda received, frame: sys.exit(128 + received))
    _say(f"trial {trial.id} again, with seed {trial.seed}: {wording.config_line(record, trial)}")
    is_experiment_file = path.is_file() and path.name != view.folder.journal.name
    again = rerun(view, trial, path.absolute().parent if is_experiment_file else None, show)
    _say(f"{wording.ended_line(record, again)}\nThe search's record is unchanged.")
    return 0 if again.status != "failed" else 128 + interrupts[0] if interrupts else 1


def _say(text: str) -> None:
    print(wording.harmless(text), flush=True)
