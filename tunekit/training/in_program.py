"""Join the trial from inside a program that `command:` started."""

import atexit
import sys
from types import TracebackType

from tunekit.training import attempt, protocol
from tunekit.training.link import Link, StopTrial
from tunekit.training.trial import Trial


def join() -> Trial:
    link = Link()
    trial = attempt.begin_trial(link)

    def on_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        atexit.unregister(trial._finish)
        link.stopping = True
        stopped = isinstance(error, StopTrial)
        link.tell(protocol.Returned() if stopped else attempt.describe(error))
        attempt.exit_quickly(int(not stopped))

    sys.excepthook = on_uncaught
    atexit.register(trial._finish)
    return trial
