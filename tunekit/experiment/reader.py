"""Read an experiment file, with `--set` or keywords laid over it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunekit.basics.errors import InputError, KeyPath, Problem, refusal, suggest
from tunekit.basics.secrets import masked_source
from tunekit.experiment.command import as_command
from tunekit.experiment.document import LARGEST_FILE, Document, decode, parse_document
from tunekit.experiment.experiment import Experiment, SourceFile
from tunekit.experiment.settings import sections, switchable, typed
from tunekit.experiment.validation import build_experiment
from tunekit.importers.wandb_sweep import is_a_sweep


def read_experiment(
    path: Path, assignments: Sequence[str] = (), keywords: Mapping[str, Any] | None = None, checks_code: bool = True
) -> Experiment:
    """`assignments` are `KEY=VALUE` texts; `keywords` replace whole top-level keys."""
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
        known = {problem.key for problem in document.problems}
        others = [problem for problem in error.problems if problem.key not in known]
        raise InputError(*document.problems, *others) from None
    if document.problems:
        raise InputError(*document.problems)
    experiment._file = SourceFile(path.name, document.text)
    return experiment


def assigned(written: Mapping[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """With `KEY=VALUE` texts laid over it."""
    document = parse_document("{}", "arguments")
    changed = dict(written)
    for assignment in assignments:
        _assign(changed, document, assignment)
    if document.problems:
        raise InputError(*document.problems)
    return changed


def read_folder(path: Path) -> Path:
    """The search folder that a file names, even if the rest of the file is being edited."""
    written = {"name": path.stem, **read_document(path).value}
    named = {key: written[key] for key in ("name", "output") if key in written}
    minimal = {"trainable": "any:thing", "metric": "any", "mode": "min", "epochs": 1, "trials": 1}
    return build_experiment(minimal | named, path.absolute().parent, {(): str(path)}).folder


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        nearby = sorted(str(file) for file in (path if path.is_dir() else path.parent).glob("*.y*ml"))
        fix = suggest(str(path), nearby) if nearby else "give the path of an experiment file"
        raise refusal(f"cannot read {path}: {error.strerror}", fix) from None
    if len(data) > LARGEST_FILE:
        raise refusal(f"{path} is larger than {LARGEST_FILE:,} bytes", "keep data in files of its own")
    document = parse_document(decode(data, str(path)), str(path))
    if not isinstance(document.value, dict):
        fix = "write one `key: value` on each line, starting with `trainable: train.py:train`"
        raise InputError(Problem((), "holds no experiment", fix, f"{path}:1"))
    return document


def _assign(written: dict[str, Any], document: Document, assignment: str) -> None:
    name, equals, text = assignment.partition("=")
    place = f"--set {masked_source(assignment, ())}"
    *parents, last = key = tuple(name.strip().split("."))
    if not equals or not all(key):
        raise InputError(Problem((), "is not KEY=VALUE", "write it like --set watchdog.hang=5m", place))
    node = written
    for depth, parent in enumerate(parents):
        child = node.get(parent)
        if depth == 0 and parent in sections():
            child = typed(child) if child and parent in ("sampler", "scheduler") else switchable(child)
        elif depth == 0 and parent == "command":
            child = as_command(child)
        if not isinstance(child, dict | None):
            problem = Problem(key[: depth + 1], "is not a mapping", "set that key as a whole", place)
            raise InputError(problem)
        node[parent] = node = dict(child or {})  # A copy, as an alias may share the original.
    value = parse_document(text, place)
    node[last] = value.value
    document.problems += [Problem(key, found.message, found.fix, place) for found in value.problems]
    _replace_place(document, key, place)
    for length in range(1, len(key)):
        document.places.setdefault(key[:length], place)


def _replace_place(document: Document, key: KeyPath, place: str) -> None:
    document.places = {known: at for known, at in document.places.items() if known[: len(key)] != key}
    document.places[key] = place
