"""Run the sync process, which follows the journal and pushes it to MLflow in batches.

Its owner first sends the search folder and the target. Any further message means that the journal is complete. The
process then makes one last push and exits, as it also does if its owner dies.
"""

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
from tunekit.tracking.pusher import JournalPusher
from tunekit.tracking.sync import EXIT_BEHIND, EXIT_UP_TO_DATE, SyncProgress
from tunekit.tracking.target import Target

_BATCH_SECONDS = 2.0
_RETRY_SECONDS = 5.0
_SECONDS_AS_AN_ORPHAN = 20.0
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main() -> None:
    """Run the sync process. Its exit status tells the owner whether MLflow has everything."""
    # Most of MLflow is imported on first use and then stays, so frequent collections would only cost time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    owner = wire_to_parent()
    path, target = owner.receive(None)
    finishing = threading.Event()
    threading.Thread(target=_listen, args=(owner, finishing), daemon=True).start()
    folder = SearchFolder(Path(path))
    is_up_to_date = _take_the_lock(folder, owner) and _follow(folder, target, owner, finishing)
    # This skips MLflow's exit handlers, which can wait for a server that is down.
    os._exit(EXIT_UP_TO_DATE if is_up_to_date else EXIT_BEHIND)


def _listen(owner: Wire, finishing: threading.Event) -> None:
    """Set `finishing` when the owner says so or dies. After its death, give the last push a little time, then exit."""
    while not owner.closed:
        if owner.drain(1.0):
            finishing.set()
    finishing.set()
    deadline = Deadline(_SECONDS_AS_AN_ORPHAN)
    while not deadline.passed:
        time.sleep(0.5)
    os._exit(EXIT_BEHIND)


def _take_the_lock(folder: SearchFolder, owner: Wire) -> bool:
    """Become the folder's only sync process, for as long as this one lives. Return `False` if the owner dies first.

    Two at once would each create the runs that they find missing.
    """
    while not FileLock.acquire(folder.sync_lock, seconds=1.0):
        if owner.closed:
            return False
        owner.try_send(SyncProgress())  # The orphan of a killed search has the lock, but only for a limited time.
    return True


def _follow(folder: SearchFolder, target: Target, owner: Wire, finishing: threading.Event) -> bool:
    """Push the journal's new lines every few seconds until it is complete, and tell whether MLflow has them all."""
    journal = JournalReader(folder.journal)
    pusher = JournalPusher(folder, target, TRACKING.read(folder.tracking), owner.try_send)
    while True:
        # Both are looked at before the journal is read, so that no line which is written in between can be missed.
        is_last = finishing.is_set()
        is_driver_gone = is_last and (owner.closed or not folder.is_held)
        for event in journal.read():
            pusher.add(event)
        if is_driver_gone and pusher.record.state == "running":
            pusher.note_driver_death()
        error = _try_to_push(pusher, folder)
        if is_last:
            owner.try_send(SyncProgress(error, cache=pusher.record.cache))
            return not error
        owner.try_send(SyncProgress(error))
        if not finishing.is_set():
            pusher.prepare_for_the_end()
        finishing.wait(_RETRY_SECONDS if error else _BATCH_SECONDS)


def _try_to_push(pusher: JournalPusher, folder: SearchFolder) -> str | None:
    """Push, write down for `tunekit status` how far MLflow has come, and return the error if there was one."""
    try:
        pusher.push()
    except Exception as error:  # noqa: BLE001 - MLflow's stores raise anything; it is reported and retried
        pusher.tracking.error = root_cause_text(error)
    if pusher.record.experiment:
        TRACKING.write(folder.tracking, pusher.tracking)
    return pusher.tracking.error


def root_cause_text(error: BaseException) -> str:
    """Return the innermost error of the system or of SQLite on one line, or the error itself if there is none.

    A refused connection or a locked database lies under several wrappers, whose text would bury it.
    """
    root = error
    link: BaseException | None = error
    while link:
        if isinstance(link, OSError | sqlite3.Error):
            root = link
        link = link.__cause__ or link.__context__
    message = " ".join(str(root).split())
    return masked_uri(f"{type(root).__name__}: {message}")[:300]
