"""What the training code wrote down."""

import json
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Attempt:
    name: str
    config: str
    seed: int
    version: int
    length: int | None
    """Only if the training depends on it."""
    turns: list[dict] = field(default_factory=list)
    """Its last state, with the turns that it restored."""
    has_ended: bool = False
    fault: str | None = None
    fault_at: int | None = None
    first_position: int | None = None
    """The first that it trained itself."""


def read_ledger(case, search="exp"):
    """Each trial's attempts, oldest first."""
    attempts = defaultdict(list)
    files = (case.outside / "ledger").glob(f"{search}.*")
    for file in sorted(files, key=lambda file: int(file.suffix[1:])):
        if attempt := read_attempt(file):
            attempts[int(file.name.split(".")[1])].append(attempt)
    return attempts


def read_attempt(file):
    lines = [json.loads(line) for line in file.read_text().split("\n")[:-1]]
    if not lines:
        return None
    attempt = Attempt(file.name, *(lines[0][key] for key in ("config", "seed", "version", "length")))
    for line in lines:
        attempt.turns = line.get("turns", attempt.turns)
        attempt.has_ended |= line["what"] == "end"
        if line["what"] == "fault":
            attempt.fault, attempt.fault_at = line["kind"], line.get("position")
        if line["what"] == "turn" and not attempt.first_position:
            attempt.first_position = len(attempt.turns)
    return attempt


def read_journal(folder, kind):
    """The events of one kind as plain JSON, each with the length and the code that the search had then."""
    journal, events, era = folder / "journal.jsonl", [], None
    for line in journal.read_text().split("\n")[:-1] if journal.exists() else []:
        if '"event":"search_started"' in line:
            experiment = json.loads(line)["experiment"]
            era = experiment["epochs"] or experiment["steps"], experiment["source"]["snapshot"]
        if f'"event":"{kind}"' in line:
            events.append(json.loads(line) | {"era": era})
    return events
