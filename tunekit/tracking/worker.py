"""The sync process: follow the journal, and push it to MLflow in batches."""

import gc
import os
import sqlite3
import threading
import time
from pathlib import Path

from tunekit.basics.secrets import masked_uri
from tunekit.store.folder import SearchFolder
from tunekit.store.journal import JournalReader
from tunekit.store.live import TRACKING
from tunekit.system.clock import Deadline
from tunekit.system.files import FileLock
from tunekit.system.processes import wire_to_parent
from tunekit.system.wire import Wire
from tunekit.tracking.mirror import Mirror
from tunekit.tracking.sync import Progress
from tunekit.tracking.target import Target

_BATCH_SECONDS = 2.0
_RETRY_SECONDS = 5.0
_SECONDS_AS_AN_ORPHAN = 20.0
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Most of MLflow is imported on first use, and stays.


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    owner = wire_to_parent()
    path, target = owner.receive(None)
    finishing = threading.Event()
    threading.Thread(target=_listen, args=(owner, finishing), daemon=True).start()
    status = _follow(SearchFolder(Path(path)), target, owner, finishing)
    os._exit(status)  # MLflow's exit handlers can wait for a server that is down.


def _listen(owner: Wire, finishing: threading.Event) -> None:
    while not owner.closed:
        if owner.drain(1.0):
            finishing.set()
    # The search was killed. Close its runs, but do not linger.
    finishing.set()
    deadline = Deadline(_SECONDS_AS_AN_ORPHAN)
    while not deadline.passed:
        time.sleep(0.5)
    os._exit(1)


def _follow(folder: SearchFolder, target: Target, owner: Wire, finishing: threading.Event) -> int:
    while not FileLock.acquire(folder.sync_lock, seconds=1.0):
        if owner.closed:
            return 1
        owner.try_send(Progress())  # An orphaned sync still has the lock, and its time is limited.
    journal = JournalReader(folder.journal)
    mirror = Mirror(folder, target, TRACKING.read(folder.tracking), owner.try_send)
    while True:
        is_last = finishing.is_set()
        is_abandoned = owner.closed or (is_last and not folder.is_held)
        for event in journal.read():
            mirror.add(event)
        if is_last and is_abandoned and mirror.record.state == "running":
            mirror.note_driver_death()
        try:
            mirror.push()
        except Exception as error:  # noqa: BLE001 - MLflow's stores raise anything; it is reported and retried
            mirror.tracking.error = reason(error)
        error_text = mirror.tracking.error
        if mirror.record.experiment:
            TRACKING.write(folder.tracking, mirror.tracking)
        owner.try_send(Progress(error_text, cache=mirror.record.cache if is_last else None))
        if is_last:
            return int(bool(error_text))
        if not finishing.is_set():
            mirror.prepare_for_the_end()
        finishing.wait(_RETRY_SECONDS if error_text else _BATCH_SECONDS)


def reason(error: BaseException) -> str:
    """A refused connection or a locked database lies under several wrappers, whose text would bury it."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError | sqlite3.Error):
            error = cause
        cause = cause.__cause__ or cause.__context__
    return masked_uri(f"{type(error).__name__}: {' '.join(str(error).split())}")[:300]
