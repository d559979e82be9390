"""The display for wherever a search was started from."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

from tunekit.system.streams import NonBlockingStream
from tunekit.views.display import Display, TerminalDisplay
from tunekit.views.notebook import NotebookDisplay, is_in_notebook


@contextmanager
def console_display() -> Iterator[Display]:
    if is_in_notebook():
        yield NotebookDisplay()
        return
    errors = NonBlockingStream(sys.stderr, "standard error", lambda message: None)  # There is nowhere left to say it.
    output = NonBlockingStream(
        sys.stdout, "standard output", lambda message: errors.writelines([f"warning: {message}\n"])
    )
    try:
        yield TerminalDisplay(cast(IO[str], output))
    finally:
        output.finish(1.0)
        errors.finish(0.5)
