"""What training code has logged through MLflow's own calls, waiting on disk for the sync process."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Logged:
    metrics: list[tuple[str, float, int, int]] = field(default_factory=list)
    """Name, value, timestamp and step."""
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)


class Spool:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries = path / "logged.jsonl"
        self.artifacts = path / "artifacts"

    def append(self, logged: Logged) -> None:
        self.append_lines(json.dumps(asdict(logged)).encode())

    def append_lines(self, lines: bytes) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.entries, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            # One write, so that ranks do not mix; the first newline ends a line that a kill has torn.
            os.write(descriptor, b"\n" + lines + b"\n")
        finally:
            os.close(descriptor)

    def lines(self, offset: int) -> bytes:
        """The whole ones after `offset`."""
        try:
            with self.entries.open("rb") as file:
                file.seek(offset)
                return file.read().rpartition(b"\n")[0]
        except FileNotFoundError:
            return b""

    def read(self, offset: int) -> tuple[Logged, int]:
        """Everything after `offset`, and the offset for the next call."""
        data = self.lines(offset)
        merged = Logged()
        for line in filter(None, data.split(b"\n")):
            try:
                entry = Logged(**json.loads(line))
            except ValueError:
                continue  # Torn: the call that wrote it never returned.
            merged.metrics += entry.metrics
            merged.params = entry.params | merged.params
            merged.tags |= entry.tags
        return merged, offset + len(data)
