"""Give a command that a signal has interrupted the exit status that a shell expects."""

import signal
import sys


def exit_status_after(signal_number: int) -> int:
    """Return the shell's convention for a process that this signal has ended, such as 130 after Ctrl-C."""
    return 128 + signal_number


def exit_on(*signal_numbers: int) -> None:
    """Make these signals raise `SystemExit`, so that the command cleans up on its way out and prints no traceback."""
    for number in signal_numbers:
        signal.signal(number, lambda received, frame: sys.exit(exit_status_after(received)))
