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
    """The trial that this process is running."""
    return trial_of(current_session())


def current_session() -> Session:
    if Session.current:
        Session.current.is_used = True
        return Session.current
    if ATTEMPT_VARIABLE not in os.environ:
        raise TunekitError("no trial is running in this process; start this code with `tunekit search`")
    link = Link()
    session = begin_session(link)

    def on_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        atexit.unregister(session.finish)
        link.stopping = True
        stopped = isinstance(error, StopTrial)
        link.tell(Returned() if stopped else describe(error))
        exit_quickly(int(not stopped))

    sys.excepthook = on_uncaught
    atexit.register(session.finish)
    return session
