"""Find the trial that this process is running, or join it from a program that `command:` started."""

import atexit
import os
import sys
from types import TracebackType

from tunekit.basics.errors import TunekitError
from tunekit.protocol.attempt import ATTEMPT_VARIABLE, Returned
from tunekit.training.ending import describe, exit_quickly
from tunekit.training.link import Link, StopTrial
from tunekit.training.session import Session
from tunekit.training.setup import begin_session
from tunekit.training.trial import Trial, trial_of


def current_trial() -> Trial:
    """Return the trial that this process is running."""
    return trial_of(current_session())


def current_session() -> Session:
    """Return this process's session. A program has none until it first asks, and joins its attempt then."""
    if Session.current:
        Session.current.is_used = True
        return Session.current
    if ATTEMPT_VARIABLE not in os.environ:
        raise TunekitError("no trial is running in this process; start this code with `tunekit search`")
    return _join_from_a_program()


def _join_from_a_program() -> Session:
    """Begin a session in a program. No code of tunekit's surrounds a program, so Python's hooks report its end."""
    link = Link()
    session = begin_session(link)

    def on_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """Tell the supervisor how the program has ended, and exit. Being stopped by tunekit is no failure."""
        atexit.unregister(session.finish)
        link.stopping = True
        if isinstance(error, StopTrial):
            link.tell(Returned())
            exit_quickly(0)
        link.tell(describe(error))
        exit_quickly(1)

    sys.excepthook = on_uncaught
    atexit.register(session.finish)
    return session
