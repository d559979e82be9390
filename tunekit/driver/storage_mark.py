"""Try the experiment's `storage` before a search starts, by leaving a file there that the other nodes look for."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunekit.basics.errors import refusal
from tunekit.store.remote import Place
from tunekit.system.background import call_within

_SECONDS_TO_WRITE, _SECONDS_TO_REMOVE = 30.0, 2.0
_TEXT = b"A running search uses this file to see that its nodes share this storage.\n"


@contextmanager
def marked(storage: Place | None) -> Iterator[Place | None]:
    """Keep a file in `storage` during the block. A node that can read it shares the storage with the driver."""
    if storage is None:
        yield None
        return
    mark = _write_a_mark(storage)
    try:
        yield mark
    finally:
        with suppress(OSError):  # An outage has been reported by now, and the file does no harm.
            call_within(_SECONDS_TO_REMOVE, mark.unlink)


def _write_a_mark(storage: Place) -> Place:
    """Write the file, or refuse the search. Otherwise a bad `storage` would only show at the first checkpoint."""
    mark = storage / f".tunekit-{secrets.token_hex(8)}"
    try:
        if isinstance(storage, Path):
            storage.mkdir(parents=True, exist_ok=True)
        call_within(_SECONDS_TO_WRITE, lambda: mark.write_bytes(_TEXT))
    except (OSError, ValueError) as error:
        if isinstance(storage, Path):
            fix = "name a folder that may be written to"
        else:
            fix = "check the URI, and the credentials in the environment"
        raise refusal(f"cannot write to {storage}: {error}", fix, ("storage",)) from None
    return mark
