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
_NEW_COLLECTIONS = {"warm_start": list, "require": list, "constraints": dict, "tradeoff": dict}
_NEW_IN_SECTIONS = {
    "command": {"metrics": None, "config": None, "resume": [], "env": {}},
    "scheduler": {"population": None, "interval": None, "mutate": None, "replay": None},
    "ray": {"workers": False},
    "watchdog": {"sigterm": 90.0},
    "source": {"files": {}, "snapshot": None},
}
_COMMONEST = b'"report"}', b'"checkpoint_saved"}', b'"checkpoint_removed"}', b'"decision"}', b'"usage"}'
_HEAD = {"search_created": 1, "search_started": 2}
# What was not JSON was recorded as text: these in any search, and objects in one from Python.
_WAS_NO_TEXT = re.compile(r"-?inf|nan|datetime\.\w+\(.*")
_WAS_NO_TEXT_KEY = re.compile(r"-?(\d[\d.e+-]*|inf)|nan|true|false|none|\(.*\)", re.IGNORECASE)
_WAS_AN_OBJECT = re.compile(r"<.*|[\w.]+\(.*|[^\W\d]\w*(\.[\w<>]+)+", re.DOTALL)


class Upgrade:
    """Is given a journal's lines in order."""

    def __init__(self) -> None:
        self._experiment: dict[str, Any] = {}
        self._is_old = True
        self._trials: dict[int, Line] = {}
        self._serial = 0
        self._serials: dict[bytes, int] = {}
        self._epochs: dict[int, int] = {}

    def __call__(self, lines: list[bytes]) -> list[bytes]:
        # All at once, as a later line may change a trial's length.
        changed = [self._upgraded(line) for line in lines]
        return [json.dumps(new).encode() if new else line for line, new in zip(lines, changed, strict=True)]

    def _upgraded(self, text: bytes) -> Line | None:
        """`None` if it stays as it is."""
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
        match line["event"]:
            case "search_created" if self._experiment and line["format"] == 2:
                line["event"] = "tick"  # Release 2 marked its resume of a format 1 folder so.
            case "search_started":
                self._is_old = "format" not in line
                if self._is_old:
                    line["experiment"] = _experiment(line["experiment"])
                if "space" in line["experiment"]:
                    line["experiment"] = _NEW_IN_FORMAT_4 | line["experiment"]
                self._experiment = line["experiment"]
            case "trial_created" if "length" not in line:
                source = self._experiment.get("source", {})
                is_exact = _is_exact(line["config"], is_from_python=source.get("is_object") or not source.get("file"))
                line |= {"length": self._length, "parent": line.get("confirms"), "literal": "" if is_exact else None}
                self._trials[line["trial"]] = line
            case "attempt_started" | "trial_reopened" if line["trial"] in self._trials and self._is_old:
                self._trials[line["trial"]]["length"] = self._length
            case "report" | "checkpoint_saved":
                line.setdefault("position", line["epoch"])
            case "incident":
                if line.get("position") is None:  # Its `epoch` may not have been completed.
                    line["position"] = max(line["epoch"] - (line["phase"] in ("startup", "first_epoch", "epoch")), 0)
                line.setdefault("need", _need_in(line.get("evidence", {})))

    def _number(self, line: Line, text: bytes) -> None:
        """Format 1 has no serial numbers. One is left out where a line must be missing, so that the loss shows."""
        if text not in self._serials or line["event"] == "warning":
            self._serial = max(self._serial + 1, _HEAD.get(line["event"], 3))
            if line["event"] in ("report", "checkpoint_saved") and "space" in self._experiment:
                last = self._epochs.get(line["trial"], 0)
                self._serial += line["epoch"] > last + (line["event"] == "report")
                self._epochs[line["trial"]] = max(last, line["epoch"])
            self._serials[text] = self._serial
        line["serial"] = self._serials[text]

    @property
    def _length(self) -> int:
        return int(self._experiment.get("steps") or self._experiment.get("epochs") or 0)


def _need_in(evidence: dict[str, float]) -> str | None:
    """Format 3 noted what an attempt lacked among its evidence."""
    if "room" in evidence:
        return "gpu_memory" if evidence.get("room_on_gpu") else "memory"
    if "needs_whole_gpu" in evidence:
        return "whole_gpu"
    return "gpu" if "needs_gpu" in evidence else None


def _experiment(old: dict[str, Any]) -> dict[str, Any]:
    if "space" not in old:  # A Monitor's.
        return {"score": "best"} | old
    new = _NEW_KEYS | {key: kind() for key, kind in _NEW_COLLECTIONS.items()} | {"planned_trials": old["trials"]} | old
    new |= {key: defaults | old[key] for key, defaults in _NEW_IN_SECTIONS.items() if old[key]}
    resources = old["resources"]  # Its defaults were recorded as numbers, and `gpu: 0` hid nothing.
    new["resources"] = resources | {
        "cpu": None if resources["cpu"] == 1 else resources["cpu"],
        "gpu": resources["gpu"] or "auto",
    }
    new["warm_start_configs"] = new.pop("lessons", [])
    # The same file may mean another scheduler today. A scheduler object has only its `type`.
    scheduler = {key: value for key, value in old["scheduler"].items() if key != "grace"}
    return new | {"kept_scheduler": scheduler if "reduction" in scheduler else None}


def _is_exact(value: Any, is_from_python: bool) -> bool:
    """Whether the recorded value is surely the one that the trial got."""
    if isinstance(value, dict):
        return all(
            not _WAS_NO_TEXT_KEY.fullmatch(key) and _is_exact(item, is_from_python) for key, item in value.items()
        )
    if isinstance(value, list):  # From Python, it may have been a tuple.
        return not is_from_python and all(_is_exact(item, is_from_python) for item in value)
    if isinstance(value, str):
        return not (_WAS_NO_TEXT.fullmatch(value) or (is_from_python and _WAS_AN_OBJECT.fullmatch(value)))
    return True
