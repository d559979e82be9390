"""Keep each version of a search's code in its folder, and choose the version that a resume runs."""

import os
import shutil
from pathlib import Path
from typing import Any, Literal

from tunekit.basics import spelling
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
    """Keep the code in the search folder, so that a resume or a retraining can still run it after an edit.

    It is written whole or not at all. Only the owner may read it, as settings files may hold secrets.
    """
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
        shutil.rmtree(place, ignore_errors=True)  # What is there is the same code, but for its comments.
        draft.rename(place)
    except OSError as error:
        raise TunekitError(f"cannot store the code in {place}: {error.strerror}; make room there") from None


def load(record: SearchRecord, folder: SearchFolder, root: Path) -> Sources | None:
    """Return the code of the latest start, by the paths of the originals, or `None` if the folder lacks it."""
    if not record.code or not (place := folder.code(record.code)).is_dir():
        return None
    sources = {}
    for copy in filter(Path.is_file, place.rglob("*")):
        parts = (".." if part == UP else part for part in copy.relative_to(place).parts)
        sources[Path(os.path.normpath(root.resolve().joinpath(*parts)))] = copy.read_bytes()
    return sources


def for_a_retraining(record: SearchRecord, folder: SearchFolder, experiment: Experiment) -> Sources | None:
    """Return the search's stored code if the files have been edited since, as the winner's score came from that."""
    of_the_search = experiment.model_copy(update={"output": str(folder.path)})
    if not (edits := code_edits(record, build.describe(experiment), of_the_search)):
        return None
    if stored := _runnable_stored_code(record, folder, experiment):
        return stored
    fix = f"undo that, or add {spelling.option('code', 'new')} to train with the edit"
    raise refusal(f"the code has changed ({edits}), and the old cannot be run", fix, _key_of_the_code(experiment))


def resolve_edits(
    record: SearchRecord, experiment: Experiment, described: dict[str, Any], choice: CodeChoice | None
) -> Sources | None:
    """Return the stored code if that is to run in place of edited files. Refuse to mix two versions' scores unasked."""
    edits = code_edits(record, described, experiment)
    if not edits or choice == "new":
        return None
    stored = _runnable_stored_code(record, SearchFolder(experiment.folder), experiment)
    if callable(experiment.trainable) and record.experiment["source"]["code"] != described["source"]["code"]:
        stored = None  # The function itself has changed, and the folder holds only files.
    key = _key_of_the_code(experiment)
    old, new, fresh = spelling.option("code", "old"), spelling.option("code", "new"), spelling.option("fresh")
    go_on = f"{new} goes on with the edit, and ranks old and new scores together; {fresh} starts anew"
    if choice == "old":
        if stored is None:
            raise refusal(f"the code has changed ({edits}), and the old cannot be run", f"undo that; or {go_on}", key)
        return stored
    if any(trial.score is not None for trial in record.trials.values()):
        fix = go_on if stored is None else f"{old} goes on with the stored code; {go_on}"
        raise refusal(f"the code has changed since this search's scores were made ({edits})", fix, key)
    return None


def _runnable_stored_code(record: SearchRecord, folder: SearchFolder, experiment: Experiment) -> Sources | None:
    """Under `workdir: project` trials run the project's own files, so no stored code can take their place."""
    return None if experiment.workdir == "project" else load(record, folder, experiment.directory)


def _key_of_the_code(experiment: Experiment) -> tuple[str]:
    return ("command",) if experiment.command else ("trainable",)
