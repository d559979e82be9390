"""Keep what training code logs through MLflow's own calls on the disk, until the sync process sends it."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Logged:
    metrics: list[tuple[str, float, int, int]] = field(default_factory=list)
    """The name, value, timestamp and step of each metric."""
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)


class Spool:
    """One trial's logged values and artifacts that wait for MLflow. The values are only ever appended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries = path / "logged.jsonl"
        self.artifacts = path / "artifacts"

    def append(self, logged: Logged) -> None:
        self.append_lines(json.dumps(asdict(logged)).encode())

    def append_lines(self, lines: bytes) -> None:
        """Append entries that are already JSON lines. Several processes may do so at once.

        The driver also calls this with the lines of a node that cannot see the search folder.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.entries, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            # A single write keeps the lines of ranks apart. The first newline ends a line that a kill has torn.
            os.write(descriptor, b"\n" + lines + b"\n")
        finally:
            os.close(descriptor)

    def lines(self, offset: int) -> bytes:
        """Return the whole lines after the byte `offset`, without one that is still being written.

        A node that cannot see the search folder sends them to the driver as they are.
        """
        try:
            with self.entries.open("rb") as file:
                file.seek(offset)
                return file.read().rpartition(b"\n")[0]
        except FileNotFoundError:
            return b""

    def read(self, offset: int) -> tuple[Logged, int]:
        """Return all that was logged after `offset` as one entry, and the offset for the next call.

        A param keeps its first value, and a tag gets its last. That is how MLflow itself treats them.
        """
        data = self.lines(offset)
        merged = Logged()
        for line in filter(None, data.split(b"\n")):
            try:
                entry = Logged(**json.loads(line))
            except ValueError:
                continue  # The line is torn, so the call that wrote it never returned.
            merged.metrics += entry.metrics
            merged.params = entry.params | merged.params
            merged.tags |= entry.tags
        return merged, offset + len(data)
