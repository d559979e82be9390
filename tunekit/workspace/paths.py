"""Translate paths that lead into a sandbox: back to the user's own file, or on to the present trial's."""

import os
import re

SANDBOX_VARIABLE, TRIAL_VARIABLE, DIRECTORY_VARIABLE = "TUNEKIT_SANDBOX", "TUNEKIT_TRIAL_FOLDER", "TUNEKIT_DIRECTORY"
"""An attempt's variables with its sandbox, its trial's folder, and the experiment's folder."""
SANDBOX = "sandbox"
"""The sandbox in a trial's folder. Under `import_once` it lies in the search folder, as `.sandbox-<digits>`."""

# Checkpoints of format 3 have paths into a `mirror` or an `.import-` folder, which served the same purpose.
_SANDBOX = r"(?:trials/\d+/(?:sandbox|mirror)[^/]*|\.(?:sandbox|import)-[0-9a-f]{8})"
_IN_A_SANDBOX = re.compile(rf"""(?P<search>/[^"\n]*?)/{_SANDBOX}(?=/)""")
_IN_A_TRIALS_FILES = re.compile(r"(?P<search>/.*)/trials/\d+/(?:files|\.files-\w+)(?=/|$)")


def original(path: str) -> str:
    """Return the user's own file for one in a sandbox. Any other path stays as it is."""
    return _IN_A_SANDBOX.sub("", path, count=1)


def with_original_paths(traceback: str) -> str:
    """Return the traceback with the user's own files in place of their copies in a sandbox."""
    return re.sub(f'(?<=File "){_IN_A_SANDBOX.pattern}', "", traceback)


def in_this_trial(text: str) -> str:
    """Lead a path in a restored state to this trial's own file.

    The path may be that of an earlier attempt, of a parent, or of the search before it was moved or copied.
    """
    if not text.startswith("/") or TRIAL_VARIABLE not in os.environ:
        return text
    trial_folder = os.environ[TRIAL_VARIABLE]
    search = os.path.dirname(os.path.dirname(trial_folder))
    if found := _IN_A_SANDBOX.match(text):
        path = _after_a_move(text[found.end() :], found["search"], search)
        return os.environ.get(SANDBOX_VARIABLE, "") + path
    found = _IN_A_TRIALS_FILES.match(text)
    if found and not _is_another_search(found["search"], search):
        return f"{trial_folder}/files{text[found.end() :]}"
    return text


def _after_a_move(path: str, earlier_search: str, search: str) -> str:
    """Follow a project that has moved along with its search.

    If `/old/runs/a` is now `/new/runs/a`, then `/old/model.pt` becomes `/new/model.pt`. If the search alone has moved,
    the path is nearer to the project's present place than to its supposed earlier one, and stays.
    """
    directory = os.environ[DIRECTORY_VARIABLE]
    earlier_directory = os.path.normpath(os.path.join(earlier_search, os.path.relpath(directory, search)))
    if len(os.path.commonpath([path, earlier_directory])) <= len(os.path.commonpath([path, directory])):
        return path
    return os.path.normpath(os.path.join(directory, os.path.relpath(path, earlier_directory)))


def _is_another_search(folder: str, search: str) -> bool:
    """Tell whether the folder holds a different search, rather than this one, a copy of it, or none at all.

    A copy of this search begins its journal with the same line, which has the search's id.
    """
    return folder != search and first_journal_line(folder) not in (b"", first_journal_line(search))


def first_journal_line(search: str) -> bytes:
    """Return the line that has the search's id and the time of its creation. It is empty without a journal."""
    try:
        with open(os.path.join(search, "journal.jsonl"), "rb") as journal:
            return journal.readline()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return b""
