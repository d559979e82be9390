"""Choose the display for wherever a search was started from. A terminal that takes no output must not block it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

from tunekit.system.streams import NonBlockingStream
from tunekit.views.display import Display, TerminalDisplay
from tunekit.views.notebook import NotebookDisplay, is_in_notebook


@contextmanager
def console_display() -> Iterator[Display]:
    """Yield a notebook's display, or else one for the terminal whose writes never block the search."""
    if is_in_notebook():
        yield NotebookDisplay()
        return
    # A problem with standard error cannot be reported anywhere.
    errors = NonBlockingStream(sys.stderr, "standard error", warn=lambda message: None)

    def warn(message: str) -> None:
        errors.writelines([f"warning: {message}\n"])

    output = NonBlockingStream(sys.stdout, "standard output", warn)
    try:
        yield TerminalDisplay(cast(IO[str], output))
    finally:
        output.finish(1.0)
        errors.finish(0.5)
