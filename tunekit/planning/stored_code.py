"""Keep each version of a search's code in its folder, and choose the version that a resume runs."""

import os
import shutil
from pathlib import Path
from typing import Any, Literal

from tunekit.basics.errors import TunekitError, refusal
from tunekit.experiment.experiment import Experiment
from tunekit.model.search_record import SearchRecord
from tunekit.planning import build
from tunekit.planning.provenance import code_edits
from tunekit.store.folder import SearchFolder
from tunekit.workspace.project import UP
from tunekit.workspace.sources import Sources

CodeChoice = Literal["old", "new"]


def check_the_choice(code: str | None) -> None:
    if code not in (None, "old", "new"):
        raise refusal(f"{code!r} is not a version of the code", "use `old` or `new`", ("code",))


def store(sources: Sources, root: Path, place: Path) -> None:
    """Whole or not at all, and only for the owner, as settings files may hold secrets."""
    draft = place.with_name(f".{place.name}")
    try:
        place.parent.mkdir(mode=0o700, exist_ok=True)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        for path, data in sources.items():
            parts = Path(os.path.relpath(path, root.resolve())).parts
            copy = draft.joinpath(*(UP if part == ".." else part for part in parts))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
        shutil.rmtree(place, ignore_errors=True)  # The same code, perhaps with other comments.
        draft.rename(place)
    except OSError as error:
        raise TunekitError(f"cannot store the code in {place}: {error.strerror}; make room there") from None


def load(record: SearchRecord, folder: SearchFolder, root: Path) -> Sources | None:
    """The code of the latest start, by the paths of the originals. `None` if the folder lacks it."""
    if not record.code or not (place := folder.code(record.code)).is_dir():
        return None
    copies = (path for path in place.rglob("*") if path.is_file())
    names = {copy: (".." if part == UP else part for part in copy.relative_to(place).parts) for copy in copies}
    return {Path(os.path.normpath(root.resolve().joinpath(*parts))): copy.read_bytes() for copy, parts in names.items()}


def for_a_retraining(record: SearchRecord, folder: SearchFolder, experiment: Experiment) -> Sources | None:
    """Return the search's stored code if the files have been edited since, as the winner's score came from that."""
    of_the_search = experiment.model_copy(update={"output": str(folder.path)})
    if not (edits := code_edits(record, build.describe(experiment), of_the_search)):
        return None
    if experiment.workdir == "project" or not (stored := load(record, folder, experiment.directory)):
        key = ("command" if experiment.command else "trainable",)
        fix = "undo that, or add `--code new` to train with the edit"
        raise refusal(f"the code has changed ({edits}), and the old cannot be run", fix, key)
    return stored


def resolve_edits(
    record: SearchRecord, experiment: Experiment, described: dict[str, Any], choice: CodeChoice | None
) -> Sources | None:
    """The stored code if that is to run, and else `None`. Refuses to mix scores of two versions unasked."""
    key = ("command" if experiment.command else "trainable",)
    if not (edits := code_edits(record, described, experiment)) or choice == "new":
        return None
    stored = load(record, SearchFolder(experiment.folder), experiment.directory)
    is_another_function = (
        callable(experiment.trainable) and record.experiment["source"]["code"] != described["source"]["code"]
    )
    anew = "`--code new` (code='new') goes on with the edit, and ranks old and new scores together; --fresh starts anew"
    stored = None if experiment.workdir == "project" else stored  # There, trials run the files themselves.
    if choice == "old" and (stored is None or is_another_function):
        raise refusal(f"the code has changed ({edits}), and the old cannot be run", f"undo that; or {anew}", key)
    if choice is None and any(trial.score is not None for trial in record.trials.values()):
        message = f"the code has changed since this search's scores were made ({edits})"
        can_go_back = stored is not None and not is_another_function
        raise refusal(
            message, f"`--code old` (code='old') goes on with the stored code; {anew}" if can_go_back else anew, key
        )
    return stored if choice == "old" else None
