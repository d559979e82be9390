"""Write to a text stream without ever waiting for its reader."""

import io
import os
from collections.abc import Callable
from typing import IO

from tunekit.system.background import BackgroundCalls


class NonBlockingStream(io.TextIOBase):
    """Writes from a thread, and gives up with one warning if the stream is closed or never read."""

    def __init__(self, stream: IO[str] | None, name: str, warn: Callable[[str], None]) -> None:
        self._stream = stream
        self._writer = BackgroundCalls(name, warn, patience=300.0)
        try:
            # Writes bypass Python's buffer, whose lock a blocked thread would hold when the interpreter exits.
            self._descriptor = stream.fileno() if isinstance(stream, io.TextIOWrapper) else None
            if stream:
                stream.flush()
        except (OSError, ValueError):
            self._descriptor = None

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._stream, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        return self._descriptor is not None and os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        """Queue the text for the thread, and return at once."""
        self._writer.submit(lambda: self._write(text))
        return len(text)

    def finish(self, seconds: float) -> None:
        """Wait up to `seconds` for the queued text to be written, and end the thread."""
        self._writer.close(seconds)

    def _write(self, text: str) -> None:
        """Write all of the text, straight to the descriptor if the stream has one. This may block."""
        if self._descriptor is not None:
            data = text.encode(self.encoding, errors="replace")
            while data:
                written = os.write(self._descriptor, data)
                data = data[written:]
        elif self._stream:
            self._stream.write(text)
            self._stream.flush()
