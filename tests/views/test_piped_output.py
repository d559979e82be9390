"""What a search prints into a pipe or a log file."""

import io

from tunekit.model.events import AttemptStarted, SearchStarted, TrialCreated, TrialEnded
from tunekit.model.search_record import SearchRecord
from tunekit.store.folder import SearchFolder
from tunekit.store.view import SearchView
from tunekit.views.display import TerminalDisplay


def test_a_pause_that_is_over_by_the_next_refresh_gets_no_line(tmp_path):
    events = [SearchStarted({"name": "quick", "metric": "loss", "mode": "min", "epochs": 4})]
    for trial in range(3):
        events += [TrialCreated(trial, {}, {}, seed=trial), AttemptStarted(trial, 1), TrialEnded(trial, "paused")]
    events += [AttemptStarted(0, 2), TrialEnded(1, "pruned"), AttemptStarted(2, 2), TrialEnded(2, "paused")]
    record, output = SearchRecord(), io.StringIO()
    for event in events:
        record.apply(event)

    TerminalDisplay(output).update(SearchView.of_the_journal(SearchFolder(tmp_path), record), events[1:])

    assert output.getvalue().splitlines() == ["trial 1 pruned after 0 epochs", "trial 2 paused after 0 epochs"]
