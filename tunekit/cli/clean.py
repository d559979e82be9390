"""`tunekit clean`."""

from contextlib import nullcontext
from pathlib import Path

from tunekit.analysis.wording import shown_path
from tunekit.basics.errors import TunekitError, refusal
from tunekit.basics.units import count, format_size
from tunekit.store import cleaning
from tunekit.store.view import SearchView, find_folder


def clean_search(path: Path, keep: int | None, is_sure: bool) -> None:
    folder = find_folder(path)
    if folder.is_held:
        raise refusal(f"the search in {folder.path} is running", "wait for it, or end it with `tunekit stop`")
    with folder.held() if is_sure else nullcontext():
        record = SearchView.read(folder.path).record
        if record.has_lost_lines:
            raise refusal("the journal has lost lines, so any trial may be the best", "remove files by hand")
        keep = keep or max((record.experiment.get("checkpoints") or {}).get("keep", 3), 1)
        spare, total = cleaning.spare_folders(folder, record, keep), 0
        for trial, paths in spare.items():
            total += (size := cleaning.size_of(paths))
            print(f"trial {trial}: {format_size(size)} in {', '.join(map(shown_path, paths))}")
            try:
                if is_sure:
                    cleaning.free(folder, trial, paths)
            except OSError as error:
                raise TunekitError(
                    f"cannot remove {error.filename}: {error.strerror}; mend that, and run again"
                ) from None
    amount = f"{format_size(total)} of {count(len(spare), 'trial')}"
    print(f"Freed {amount}." if is_sure else f"--yes would free {amount}." if spare else "There is nothing to free.")
