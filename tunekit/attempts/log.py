"""Keep a trial's output in files of bounded size, without secrets. A log that cannot be written stops no trial."""

import os
import sys
from pathlib import Path

from tunekit.basics.secrets import MASK, secrets_in_the_environment
from tunekit.workspace.paths import with_original_paths

LARGEST_FILE = 5_000_000
_TAIL_BYTES = 64_000  # A launcher prints much after its ranks' tracebacks.


class TrialLog:
    """Keeps the start of the output in `<name>.first`, and its latest part in the file and `<name>.previous`."""

    def __init__(self, path: Path | None, echo: bool = False) -> None:
        self._echo = echo
        self.failure: OSError | None = None
        self._path = path
        self._tail = b""
        # Secrets are masked as they are written, since whoever shares the log later may have another environment.
        self._secrets = sorted(map(os.fsencode, secrets_in_the_environment()), key=len, reverse=True)

    def write(self, data: bytes) -> None:
        """Add output to the log file and to the tail that incidents show, with its secrets masked.

        An error in writing the file is kept in `failure`, for the supervisor to warn of.
        """
        data = self._for_the_reader(data)
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        if self._echo:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        if self._path is None or not data:
            return
        try:
            _append(self._path, data)
        except OSError as error:
            self.failure = error

    def begin_attempt(self, attempt: int) -> None:
        """Mark where a restart begins, and forget the tail, so that an incident shows only its own attempt's output."""
        if attempt > 1:
            self.write(f"\n[tunekit: attempt {attempt}]\n".encode())
        self._tail = b""

    def tail(self, lines: int = 30) -> str:
        """Return the last lines of the present attempt's output, as a terminal would show them.

        An incident shows them, and they are searched for the cause of a crash or of a program's failure.
        """
        text = self._tail.decode(errors="replace")
        # A progress bar redraws its line with carriage returns; only the last state is of interest.
        shown = [line.rstrip("\r").rpartition("\r")[2][:400] for line in text.rstrip().split("\n")]
        return "\n".join(shown[-lines:])

    def _for_the_reader(self, data: bytes) -> bytes:
        """Mask the secrets, and let tracebacks name the user's own files in place of the trial's copies."""
        for secret in self._secrets:
            data = data.replace(secret, MASK.encode())
        if b'File "' in data:
            data = os.fsencode(with_original_paths(os.fsdecode(data)))
        return data


def _append(path: Path, data: bytes) -> None:
    """Append to the log, and rotate it when full. The first full file stays, and later ones replace each other.

    So a trial that prints without end cannot fill the disk, and its start-up and its last words are both kept.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)
        is_full = file.tell() >= LARGEST_FILE
    if is_full:
        first = path.with_name(f"{path.name}.first")
        path.replace(first.with_suffix(".previous") if first.exists() else first)
        path.write_bytes(b"[tunekit: the log was rotated here]\n")
