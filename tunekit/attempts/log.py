"""A trial's output, in a file of bounded size."""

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
        # Masked now, as whoever shares the log later may have another environment.
        self._secrets = sorted(map(os.fsencode, secrets_in_the_environment()), key=len, reverse=True)

    def write(self, data: bytes) -> None:
        for secret in self._secrets:
            data = data.replace(secret, MASK.encode())
        if b'File "' in data:
            data = os.fsencode(with_original_paths(os.fsdecode(data)))
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        if self._echo:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        if self._path is None or not data:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.write(data)
                full = file.tell() >= LARGEST_FILE
            if full:
                first = self._path.with_name(f"{self._path.name}.first")
                self._path.replace(first.with_suffix(".previous") if first.exists() else first)
                self._path.write_bytes(b"[tunekit: the log was rotated here]\n")
        except OSError as error:
            self.failure = error

    def begin_attempt(self, attempt: int) -> None:
        if attempt > 1:
            self.write(f"\n[tunekit: attempt {attempt}]\n".encode())
        self._tail = b""

    def tail(self, lines: int = 30) -> str:
        # A progress bar redraws its line with carriage returns; only the last state is of interest.
        text = self._tail.decode(errors="replace")
        shown = [line.rstrip("\r").rpartition("\r")[2][:400] for line in text.rstrip().split("\n")]
        return "\n".join(shown[-lines:])
