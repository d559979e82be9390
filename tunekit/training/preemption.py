"""Let an attempt outlast a SIGTERM that is sent to its whole job, so that its supervisor can have it save.

Slurm preempts a job in that way. The supervisor gets the same signal, and marks the attempt's folder as preempted.
A SIGTERM that no such mark follows was meant for this one process, and ends it as usual.
"""

import os
import signal
import threading
from pathlib import Path

from tunekit.protocol.attempt import ATTEMPT_VARIABLE, AttemptFolder
from tunekit.standalone.imports import when_imported
from tunekit.system.clock import wait_until
from tunekit.system.processes import SIGTERM
from tunekit.training import torch_private

_SECONDS_FOR_THE_MARK = 3.0
_forking = threading.local()
"""Its `mask` holds the signals that this thread had blocked before its fork."""


def prepare() -> None:
    """Make this process and its DataLoader workers outlast the SIGTERM of a preemption. Other forks do not.

    A handler that is there already stays, unless the signal is blocked, as it is in the processes of tunekit's Ray.
    """
    is_unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if is_unhandled or signal.SIGTERM in _blocked_signals():
        take_sigterm()
    os.register_at_fork(before=_before_a_fork, after_in_parent=_restore_the_mask, after_in_child=_in_the_forked_child)
    when_imported("torch.utils.data", lambda: torch_private.in_each_loader_worker(_protect_the_loader_worker))


def take_sigterm() -> None:
    """Install tunekit's handler of SIGTERM. Python lets only the main thread do so.

    The signal is also unblocked, since this process inherits a block from tunekit's own.
    """
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _end_unless_preempted)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGTERM)


def _end_unless_preempted(*_: object) -> None:
    """Handle SIGTERM: ignore it if the whole job is preempted, and otherwise let it end the process as usual."""
    if not _is_preempted():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _is_preempted() -> bool:
    """Tell whether the supervisor marks the attempt as preempted. It may need a moment to do so."""
    mark = AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE])).preempted
    return wait_until(mark.exists, _SECONDS_FOR_THE_MARK)


def _protect_the_loader_worker() -> None:
    """Keep this DataLoader worker alive in a preemption, as the training needs it to reach its next checkpoint."""
    if hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who has sent a signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGTERM)
        threading.Thread(target=_await_sigterm_in_a_worker, name="tunekit-sigterm", daemon=True).start()


def _await_sigterm_in_a_worker() -> None:
    """End the worker at a SIGTERM, unless that is a preemption. One from its own DataLoader is a normal end."""
    while True:
        sender = signal.sigwaitinfo(SIGTERM).si_pid
        if sender == os.getppid():
            os._exit(0)
        if not _is_preempted():
            os._exit(128 + signal.SIGTERM)


def _blocked_signals() -> set[int | signal.Signals]:
    return signal.pthread_sigmask(signal.SIG_BLOCK, ())


def _before_a_fork() -> None:
    """Block SIGTERM during a fork. A child that is terminated at once would lose it to the handler that it inherits."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGTERM)


def _restore_the_mask() -> None:
    """Undo `_before_a_fork`."""
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_the_forked_child() -> None:
    """Give SIGTERM its usual meaning in a child, such as a worker of a `Pool`, and then let the signal in again."""
    if signal.getsignal(signal.SIGTERM) is _end_unless_preempted:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _restore_the_mask()
