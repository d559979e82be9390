"""Read an experiment file, with `--set` or keywords laid over it. Each problem is told with where it was written."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunekit.basics.errors import InputError, KeyPath, Problem, refusal, suggest
from tunekit.basics.secrets import masked_source
from tunekit.experiment.command import as_command
from tunekit.experiment.document import LARGEST_FILE, Document, decode, parse_document
from tunekit.experiment.experiment import Experiment, SourceFile
from tunekit.experiment.field_validators import as_typed_section, on_by_default
from tunekit.experiment.settings import sections
from tunekit.experiment.validation import build_experiment
from tunekit.importers.wandb_sweep import is_a_sweep


def read_experiment(
    path: Path, assignments: Sequence[str] = (), keywords: Mapping[str, Any] | None = None, checks_code: bool = True
) -> Experiment:
    """Return the experiment in a file, or raise `InputError` with all its problems.

    `assignments` are the `KEY=VALUE` texts of `--set`. `keywords` come from Python, and replace whole top-level keys.
    """
    document = read_document(path)
    if is_a_sweep(document.value):
        raise InputError(Problem((), "is a W&B sweep", f"convert it with `tunekit init --from {path}`", str(path)))
    written = {"name": path.stem, **document.value}
    for assignment in assignments:
        _assign(written, document, assignment)
    for key, value in (keywords or {}).items():
        written[key] = value
        _replace_place(document, (key,), "argument")
    try:
        experiment = build_experiment(written, path.absolute().parent, document.places, checks_code)
    except InputError as error:
        # A key whose YAML is faulty gets only that problem, since a second one would follow from it.
        faulty_keys = {problem.key for problem in document.problems}
        others = [problem for problem in error.problems if problem.key not in faulty_keys]
        raise InputError(*document.problems, *others) from None
    if document.problems:
        raise InputError(*document.problems)
    experiment._file = SourceFile(path.name, document.text)
    return experiment


def assigned(written: Mapping[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """Return a copy of the written keys, with `KEY=VALUE` texts laid over it."""
    document = Document()  # It collects the problems of the values.
    changed = dict(written)
    for assignment in assignments:
        _assign(changed, document, assignment)
    if document.problems:
        raise InputError(*document.problems)
    return changed


def read_folder(path: Path) -> Path:
    """Return the search folder that a file names. All other keys are ignored, as the user may be editing them."""
    written = {"name": path.stem, **read_document(path).value}
    naming_keys = {key: written[key] for key in ("name", "output") if key in written}
    stand_ins = {"trainable": "any:thing", "metric": "any", "mode": "min", "epochs": 1, "trials": 1}
    return build_experiment(stand_ins | naming_keys, path.absolute().parent, {(): str(path)}).folder


def read_document(path: Path) -> Document:
    """Return the YAML mapping in a file. A file that is missing, too large or holds no mapping is refused."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise refusal(f"cannot read {path}: {error.strerror}", _fix_for_a_missing_file(path)) from None
    if len(data) > LARGEST_FILE:
        raise refusal(f"{path} is larger than {LARGEST_FILE:,} bytes", "keep data in files of its own")
    document = parse_document(decode(data, str(path)), str(path))
    if not isinstance(document.value, dict):
        fix = "write one `key: value` on each line, starting with `trainable: train.py:train`"
        raise InputError(Problem((), "holds no experiment", fix, f"{path}:1"))
    return document


def _fix_for_a_missing_file(path: Path) -> str:
    """Suggest a YAML file beside the path, or inside it if it is a folder."""
    folder = path if path.is_dir() else path.parent
    if nearby := sorted(str(file) for file in folder.glob("*.y*ml")):
        return suggest(str(path), nearby)
    return "give the path of an experiment file"


def _assign(written: dict[str, Any], document: Document, assignment: str) -> None:
    """Apply one text like `watchdog.hang=5m` to `written`. Its place and its value's problems go to the document."""
    name, equals_sign, text = assignment.partition("=")
    key, place = tuple(name.strip().split(".")), f"--set {masked_source(assignment, ())}"
    if not equals_sign or "" in key:
        raise InputError(Problem((), "is not KEY=VALUE", "write it like --set watchdog.hang=5m", place))
    mapping = _mapping_to_change(written, key[:-1], place)
    parsed = parse_document(text, place)
    mapping[key[-1]] = parsed.value
    document.problems += [replace(problem, key=key, place=place) for problem in parsed.problems]
    _replace_place(document, key, place)
    for length in range(1, len(key)):  # The assignment may have created the mappings around its key.
        document.places.setdefault(key[:length], place)


def _mapping_to_change(written: dict[str, Any], path: tuple[str, ...], place: str) -> dict[str, Any]:
    """Return the nested mapping at this path, and create it if it is missing.

    Each mapping on the way is replaced by a copy, since a YAML alias may share the original with another key.
    """
    mapping = written
    for depth, key in enumerate(path):
        inner = mapping.get(key)
        if depth == 0:
            inner = _spelt_out(key, inner)
        if not isinstance(inner, dict | None):
            raise InputError(Problem(path[: depth + 1], "is not a mapping", "set that key as a whole", place))
        mapping[key] = dict(inner or {})
        mapping = mapping[key]
    return mapping


def _spelt_out(key: str, value: Any) -> Any:
    """Expand a top-level key's short form, such as `scheduler: asha`, so that `--set` can reach into it."""
    if key == "command":
        return as_command(value)
    if key in ("sampler", "scheduler") and value:
        return as_typed_section(value)
    if key in sections():
        return on_by_default(value)
    return value


def _replace_place(document: Document, key: KeyPath, place: str) -> None:
    """Note that the key's value now comes from this place, and forget the lines of all that was inside the old one."""
    document.places = {known: at for known, at in document.places.items() if known[: len(key)] != key}
    document.places[key] = place
