"""Requests to a running search, and their answers.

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
    """Returns what has happened, or raises why nothing has."""
    require_the_owner(folder)
    if not folder.is_held:
        raise refusal(f"no search is running in {folder.path}", "edit its file or use --set, and resume it")
    folder.requests.mkdir(mode=0o700, exist_ok=True)
    request = folder.requests / f"{time.time_ns()}-{os.getpid()}.request"
    replace_file(request, json.dumps([verb, argument]).encode())
    if not wait_until(lambda: not request.exists(), seconds) and _take(request):
        raise TunekitError("the search is starting, ending or busy, so nothing was done; try again in a moment")
    if not wait_until((reply := request.with_suffix(".reply")).exists, _SECONDS_FOR_THE_ANSWER):
        raise TunekitError("the search took the request but did not answer; `tunekit status` shows how it stands")
    answer = json.loads(_take(reply) or "")
    if isinstance(answer, str):
        return answer
    raise InputError(*(Problem(tuple(key), message, fix) for key, message, fix in answer))


def serve(folder: SearchFolder, carry_out: Callable[[str, Any], str]) -> None:
    """Answers every request that waits."""
    try:
        stat = folder.requests.lstat()
    except FileNotFoundError:
        return
    is_private = stat.st_uid == os.getuid() and not stat.st_mode & 0o077
    for request in sorted(folder.requests.glob("*.request")) if is_private else ():
        if text := _take(request):
            answer: object
            try:
                answer = carry_out(*json.loads(text))
            except InputError as error:
                answer = [(problem.key, problem.message, problem.fix) for problem in error.problems]
            with suppress(OSError):  # The journal's writer reports a full disk.
                replace_file(request.with_suffix(".reply"), json.dumps(answer).encode())


def _take(path: Path) -> str | None:
    try:
        text = path.read_text()
        path.unlink()
    except FileNotFoundError:
        return None
    return text
