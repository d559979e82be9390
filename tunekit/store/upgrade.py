"""Turn the lines of formats 1 to 3 into today's, as they are read. No other code knows those formats.

An old line is known by what it lacks, since a resume adds new lines to old ones, and damage may take the first.
"""

import json
import re
from typing import Any

Line = dict[str, Any]

_NEW_KEYS: dict[str, Any] = {"score": "best", "steps": None, "confirm": None, "notify": None, "repeats": 1}
_NEW_KEYS |= {"workdir": "private", "shared": ["data"]}
_NEW_IN_FORMAT_4: dict[str, Any] = {"import_once": False, "root": None, "ignore": [], "inputs": []}
_NEW_IN_FORMAT_4 |= {"trainings": None, "plateau": None, "defaults": None}
_NEW_COLLECTIONS = {"warm_start": list, "require": list, "constraints": dict, "tradeoff": dict}
_NEW_IN_SECTIONS = {
    "command": {"metrics": None, "config": None, "resume": [], "env": {}},
    "scheduler": {"population": None, "interval": None, "mutate": None, "replay": None},
    "ray": {"workers": False},
    "watchdog": {"sigterm": 90.0},
    "source": {"files": {}, "snapshot": None},
}
_COMMONEST = b'"report"}', b'"checkpoint_saved"}', b'"checkpoint_removed"}', b'"decision"}', b'"usage"}'
"""The ends of the commonest lines. Such a line needs no change if it has a serial number."""
_HEAD = {"search_created": 1, "search_started": 2}
"""The lowest serial number of these events. That of any other is 3."""
# A value that was not JSON was recorded as text. These patterns match the texts that may have been such values.
_WAS_NO_TEXT = re.compile(r"-?inf|nan|datetime\.\w+\(.*")
_WAS_NO_TEXT_KEY = re.compile(r"-?(\d[\d.e+-]*|inf)|nan|true|false|none|\(.*\)", re.IGNORECASE)
_WAS_AN_OBJECT = re.compile(r"<.*|[\w.]+\(.*|[^\W\d]\w*(\.[\w<>]+)+", re.DOTALL)


class Upgrade:
    """Takes a journal's lines in order, and gives them back in today's format."""

    def __init__(self) -> None:
        self._experiment: dict[str, Any] = {}
        self._is_old = True
        """Whether the latest start of the search names no format, as those of old releases do not."""
        self._trials: dict[int, Line] = {}
        """The line that created each trial whose length was not recorded."""
        self._serial = 0
        self._serials: dict[bytes, int] = {}
        self._epochs: dict[int, int] = {}

    def __call__(self, lines: list[bytes]) -> list[bytes]:
        """Return the next lines in today's format."""
        # All are upgraded before any is encoded, as a later line may change a trial's length.
        changed = [self._upgraded(line) for line in lines]
        return [json.dumps(new).encode() if new else line for line, new in zip(lines, changed, strict=True)]

    def _upgraded(self, text: bytes) -> Line | None:
        """Return the line's fields in today's format, or `None` if the line is to stay as it is."""
        if text.endswith(_COMMONEST) and b',"serial":' in text[:40]:
            return None
        try:
            line: Line = json.loads(text)
            self._change(line)
            if "serial" not in line:
                self._number(line, text)
        except (ValueError, LookupError, TypeError, AttributeError):
            return None  # It is damaged, which the reader will say.
        return line

    def _change(self, line: Line) -> None:
        """Add to the line what today's format has for its kind of event."""
        match line["event"]:
            case "search_created" if self._experiment and line["format"] == 2:
                line["event"] = "tick"  # Release 2 marked its resume of a format 1 folder so.
            case "search_started":
                self._change_a_start(line)
            case "trial_created" if "length" not in line:
                self._change_a_new_trial(line)
            case "attempt_started" | "trial_reopened" if line["trial"] in self._trials and self._is_old:
                self._trials[line["trial"]]["length"] = self._length
            case "report" | "checkpoint_saved":
                line.setdefault("position", line["epoch"])
            case "incident":
                _change_an_incident(line)

    def _change_a_start(self, line: Line) -> None:
        """Give the start's experiment the keys that it lacks, and remember it for the lines that follow."""
        self._is_old = "format" not in line
        if self._is_old:
            line["experiment"] = _experiment(line["experiment"])
        if "space" in line["experiment"]:
            line["experiment"] = _NEW_IN_FORMAT_4 | line["experiment"]
        self._experiment = line["experiment"]

    def _change_a_new_trial(self, line: Line) -> None:
        """Add the trial's length and parent, and say by `literal` whether its recorded config is exact.

        An old journal has the config only as JSON, which may have turned a tuple or an object into something else.
        """
        source = self._experiment.get("source", {})
        is_exact = _is_exact(line["config"], is_from_python=source.get("is_object") or not source.get("file"))
        line |= {"length": self._length, "parent": line.get("confirms"), "literal": "" if is_exact else None}
        self._trials[line["trial"]] = line

    def _number(self, line: Line, text: bytes) -> None:
        """Give a line of format 1 the serial number that it lacks. A line that repeats an earlier one gets the same.

        A number is left out where a line must be missing, so that the loss shows.
        """
        if text not in self._serials or line["event"] == "warning":
            self._serial = max(self._serial + 1, _HEAD.get(line["event"], 3))
            if line["event"] in ("report", "checkpoint_saved") and "space" in self._experiment:
                self._note_the_epoch(line)
            self._serials[text] = self._serial
        line["serial"] = self._serials[text]

    def _note_the_epoch(self, line: Line) -> None:
        """Note how far the line's trial has come, and leave out a serial number if it has skipped a report.

        Format 1 has no serial numbers, so a skipped epoch is the only sign of a lost line.
        """
        last = self._epochs.get(line["trial"], 0)
        # A report is for the next epoch at most, and a checkpoint is for one that has been reported.
        highest_expected = last + 1 if line["event"] == "report" else last
        if line["epoch"] > highest_expected:
            self._serial += 1
        self._epochs[line["trial"]] = max(last, line["epoch"])

    @property
    def _length(self) -> int:
        """The length of a trial under the latest experiment, in steps or epochs."""
        return int(self._experiment.get("steps") or self._experiment.get("epochs") or 0)


def _change_an_incident(line: Line) -> None:
    """Add the position that the trial had completed, and what its attempt lacked.

    Older formats noted only the epoch in which it happened, and kept any need among the evidence.
    """
    if line.get("position") is None:
        completed = line["epoch"]
        if line["phase"] in ("startup", "first_epoch", "epoch"):
            completed -= 1  # The incident's own epoch was not completed.
        line["position"] = max(completed, 0)
    line.setdefault("need", _need_in(line.get("evidence", {})))


def _need_in(evidence: dict[str, float]) -> str | None:
    """Return what an attempt lacked, which format 3 noted among an incident's evidence."""
    if "room" in evidence:
        return "gpu_memory" if evidence.get("room_on_gpu") else "memory"
    if "needs_whole_gpu" in evidence:
        return "whole_gpu"
    if "needs_gpu" in evidence:
        return "gpu"
    return None


def _experiment(old: dict[str, Any]) -> dict[str, Any]:
    """Return an old experiment with the keys that were added since, set so that it still means what it meant."""
    if "space" not in old:  # A Monitor has recorded it.
        return {"score": "best"} | old
    new = _NEW_KEYS | {key: kind() for key, kind in _NEW_COLLECTIONS.items()} | {"planned_trials": old["trials"]} | old
    new |= {key: defaults | old[key] for key, defaults in _NEW_IN_SECTIONS.items() if old[key]}
    new["resources"] = _resources(old["resources"])
    new["warm_start_configs"] = new.pop("lessons", [])
    # The same file may mean another scheduler today. A scheduler object has only its `type`.
    scheduler = {key: value for key, value in old["scheduler"].items() if key != "grace"}
    new["kept_scheduler"] = scheduler if "reduction" in scheduler else None
    return new


def _resources(old: dict[str, Any]) -> dict[str, Any]:
    """Turn the old defaults, which were recorded as numbers, into today's. `gpu: 0` did not hide the GPUs then."""
    new = dict(old)
    if old["cpu"] == 1:
        new["cpu"] = None
    if not old["gpu"]:
        new["gpu"] = "auto"
    return new


def _is_exact(value: Any, is_from_python: bool) -> bool:
    """Tell whether the recorded value is surely the one that the trial got, and not what JSON has made of another."""
    if isinstance(value, dict):
        has_exact_keys = not any(map(_WAS_NO_TEXT_KEY.fullmatch, value))
        return has_exact_keys and all(_is_exact(item, is_from_python) for item in value.values())
    if isinstance(value, list):  # From Python, it may have been a tuple.
        return not is_from_python and all(_is_exact(item, is_from_python) for item in value)
    if isinstance(value, str):
        may_be_an_object = is_from_python and _WAS_AN_OBJECT.fullmatch(value)
        return not (may_be_an_object or _WAS_NO_TEXT.fullmatch(value))
    return True
