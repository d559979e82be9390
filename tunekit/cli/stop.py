"""`tunekit stop`."""

from pathlib import Path

from tunekit.review.view import find_folder
from tunekit.review.wording import shown_path
from tunekit.spec.errors import TunekitError, refusal
from tunekit.store import requests
from tunekit.system.clock import wait_until

_STOP_SECONDS = 30.0


def stop_trial(path: Path, trial: int) -> None:
    print(requests.send(find_folder(path), "stop", trial))


def stop_search(path: Path) -> None:
    folder = find_folder(path)
    if not folder.is_held:
        print(f"No search is running in {shown_path(folder.path)}.")
        return
    # A file rather than a signal: it also reaches a notebook, or another machine that shares the folder.
    try:
        folder.stop_request.touch()
    except OSError as error:
        fix = f"stop it as the user who runs it: {folder.holder()}"
        raise refusal(f"cannot write to {folder.path}: {error.strerror}", fix) from None
    if not wait_until(lambda: not folder.is_held, _STOP_SECONDS):
        raise TunekitError(f"the search has not stopped within {_STOP_SECONDS:.0f} s; it is held by {folder.holder()}")
    print("Stopped. The command that started it resumes it.")
