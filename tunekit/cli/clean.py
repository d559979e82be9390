"""Carry out `tunekit clean`, which frees the files of all but the best trials. Without `--yes` it only lists them."""

from pathlib import Path

from tunekit.analysis.wording import shown_path
from tunekit.basics.errors import TunekitError, refusal
from tunekit.basics.units import count, format_size
from tunekit.store import cleaning
from tunekit.store.folder import SearchFolder
from tunekit.store.view import SearchView, find_folder


def clean_search(path: Path, keep: int | None, removes: bool) -> None:
    """List the spare files of a search that is not running, and remove them if `removes` is set."""
    folder = find_folder(path)
    if folder.is_held:
        raise refusal(f"the search in {folder.path} is running", "wait for it, or end it with `tunekit stop`")
    if removes:
        with folder.held():  # No resume may start while files are removed.
            amount = _list_or_remove(folder, _spare_paths(folder, keep), removes=True)
        print(f"Freed {amount}.")
    elif spare := _spare_paths(folder, keep):
        amount = _list_or_remove(folder, spare, removes=False)
        print(f"--yes would free {amount}.")
    else:
        print("There is nothing to free.")


def _spare_paths(folder: SearchFolder, keep: int | None) -> dict[int, list[Path]]:
    """Return what can be removed of each trial. By default `checkpoints.keep` trials stay, and at least the best."""
    record = SearchView.read(folder.path).record
    if record.has_lost_lines:
        raise refusal("the journal has lost lines, so any trial may be the best", "remove files by hand")
    checkpoints = record.experiment.get("checkpoints") or {}
    return cleaning.spare_folders(folder, record, keep or max(checkpoints.get("keep", 3), 1))


def _list_or_remove(folder: SearchFolder, spare: dict[int, list[Path]], removes: bool) -> str:
    """Print each trial's paths, and remove them if asked to. Return the total, such as "2.1 GB of 14 trials"."""
    total = 0
    for trial, paths in spare.items():
        size = cleaning.size_of(paths)
        total += size
        print(f"trial {trial}: {format_size(size)} in {', '.join(map(shown_path, paths))}")
        if removes:
            _remove(folder, trial, paths)
    return f"{format_size(total)} of {count(len(spare), 'trial')}"


def _remove(folder: SearchFolder, trial: int, paths: list[Path]) -> None:
    """Remove one trial's spare files. A failure names the file, and is shown without a traceback."""
    try:
        cleaning.free(folder, trial, paths)
    except OSError as error:
        raise TunekitError(f"cannot remove {error.filename}: {error.strerror}; mend that, and run again") from None
