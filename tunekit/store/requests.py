"""Pass requests to a running search, and its answers back.

They are files, so they also reach a notebook, or another machine that shares the folder. Their folder is the owner's
alone. Whoever deletes a request first has it, so one that its sender has withdrawn is never carried out.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunekit.basics.errors import InputError, Problem, TunekitError, refusal
from tunekit.store.folder import SearchFolder
from tunekit.system.clock import wait_until
from tunekit.system.files import replace_file

_SECONDS_TO_BE_TAKEN, _SECONDS_FOR_THE_ANSWER = 1.5, 30.0


def require_the_owner(folder: SearchFolder) -> None:
    if folder.path.stat().st_uid != os.getuid():
        raise refusal(f"{folder.path} belongs to another user", "only its owner can steer the search")


def send(folder: SearchFolder, verb: str, argument: Any, seconds: float = _SECONDS_TO_BE_TAKEN) -> str:
    """Ask the running search to do something, and return its answer, or raise why it has done nothing.

    A request that the search has not taken within `seconds` is withdrawn.
    """
    require_the_owner(folder)
    if not folder.is_held:
        raise refusal(f"no search is running in {folder.path}", "resume it with the new settings")
    folder.requests.mkdir(mode=0o700, exist_ok=True)
    request = folder.requests / f"{time.time_ns()}-{os.getpid()}.request"
    replace_file(request, json.dumps([verb, argument]).encode())
    was_taken = wait_until(lambda: not request.exists(), seconds)
    if not was_taken and _take(request):  # The search may still take it at the last moment.
        raise TunekitError("the search is starting, ending or busy, so nothing was done; try again in a moment")
    return _await_the_answer(request.with_suffix(".reply"))


def _await_the_answer(reply: Path) -> str:
    """Return the text of the search's reply, or raise the problems for which it has refused the request."""
    if not wait_until(reply.exists, _SECONDS_FOR_THE_ANSWER):
        raise TunekitError("the search took the request but did not answer; `tunekit status` shows how it stands")
    answer = json.loads(_take(reply) or "")
    if isinstance(answer, str):
        return answer
    raise InputError(*(Problem(tuple(key), message, fix) for key, message, fix in answer))


def serve(folder: SearchFolder, carry_out: Callable[[str, Any], str]) -> None:
    """Carry out and answer every request that waits, oldest first, unless another user could have written them."""
    if not _is_private(folder.requests):
        return
    for request in sorted(folder.requests.glob("*.request")):
        text = _take(request)
        if not text:
            continue  # Its sender has withdrawn it.
        answer: object
        try:
            answer = carry_out(*json.loads(text))
        except InputError as error:
            answer = [(problem.key, problem.message, problem.fix) for problem in error.problems]
        with suppress(OSError):  # The journal's writer reports a full disk.
            replace_file(request.with_suffix(".reply"), json.dumps(answer).encode())


def _is_private(folder: Path) -> bool:
    """Tell whether the folder exists, and no other user can open it.

    Otherwise another user could steer the search by putting a request there.
    """
    try:
        status = folder.lstat()
    except FileNotFoundError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def _take(path: Path) -> str | None:
    """Read and delete the file, and return its text, or `None` if another process has taken it first."""
    try:
        text = path.read_text()
        path.unlink()
    except FileNotFoundError:
        return None
    return text
