"""Let an attempt outlast a SIGTERM that is sent to its whole job, so that its supervisor can have it save.

A SIGTERM for one process keeps its usual meaning.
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

_SECONDS_TO_HEAR = 3.0
_forking = threading.local()


def prepare() -> None:
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL or signal.SIGTERM in _blocked():
        take_sigterm()
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore_the_default)
    when_imported("torch.utils.data", lambda: torch_private.in_each_loader_worker(_obey_only_the_loader))


def take_sigterm() -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _end_unless_preempted)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGTERM)


def _end_unless_preempted(*_: object) -> None:
    if not _is_preempted():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _is_preempted() -> bool:
    return wait_until(AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE])).preempted.exists, _SECONDS_TO_HEAR)


def _obey_only_the_loader() -> None:
    """Without its workers, the training could not reach its next checkpoint."""

    def wait() -> None:
        while signal.sigwaitinfo(SIGTERM).si_pid != os.getppid():
            if not _is_preempted():
                os._exit(128 + signal.SIGTERM)
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGTERM)
        threading.Thread(target=wait, name="tunekit-sigterm", daemon=True).start()


def _blocked() -> set[int | signal.Signals]:
    return signal.pthread_sigmask(signal.SIG_BLOCK, ())


def _block() -> None:
    """Or a child that is terminated at once would lose the signal to the handler that it has inherited."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGTERM)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_the_default() -> None:
    if signal.getsignal(signal.SIGTERM) is _end_unless_preempted:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _unblock()
