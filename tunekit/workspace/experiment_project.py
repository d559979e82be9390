"""Work out an experiment's `Project` from its settings and its code, and refuse settings that cannot work."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tunekit.basics.errors import InputError, Problem
from tunekit.experiment.experiment import Experiment
from tunekit.workspace.named_paths import (
    folder_marked_as_root,
    is_in_a_search,
    markers_above,
    named_above,
    named_in_other_searches,
)
from tunekit.workspace.project import Patterns, Project, default_root, is_within, outermost
from tunekit.workspace.sources import Sources, import_roots, named_files, text_of, top_packages

_PROJECT_FILES = ("pyproject.toml", "setup.py")


def project_of(experiment: Experiment, sources: Sources, constants: Iterable[str] = ()) -> Project:
    """`constants` are the texts in a function from a notebook."""
    directory = os.path.realpath(experiment.directory)
    root = os.path.realpath(os.path.join(directory, experiment.root)) if experiment.root else default_root(directory)
    storage = [] if "://" in (experiment.storage or "://") else [os.path.join(directory, experiment.storage or "")]
    outputs = map(os.path.realpath, [str(experiment.folder), *storage])
    project = Project(
        directory,
        root,
        experiment.workdir,
        shared=tuple(experiment.shared),
        names_shared="shared" in experiment.model_fields_set,
        ignore=tuple(experiment.ignore),
        inputs=tuple(experiment.inputs),
        outputs=tuple(path for path in outputs if not is_within(directory, path)),
        import_roots=tuple(import_roots(sources)),
        has_a_file=experiment.file is not None,
    )
    if experiment.workdir == "project":
        return project
    if problems := list(_problems(project, experiment)):
        raise InputError(*problems)
    return replace(project, named=tuple(_named_paths(project, experiment, sources, constants)))


def _named_paths(project: Project, experiment: Experiment, sources: Sources, constants: Iterable[str]) -> list[str]:
    text = text_of(experiment, sources, constants)
    scripts = [str(path.resolve().parent) for path in named_files(experiment) if path.suffix == ".py"]
    above = [path for path in named_above(text, project.directory, scripts) if not is_in_a_search(path)]
    packages = (top for top in top_packages(sources) if not top.is_relative_to(project.root))
    code = map(str, [*sources, *map(_project_around, packages)])
    inputs = project.given_inputs.literal_paths
    markers = markers_above(text, project.root)
    marked_root = [] if experiment.root else folder_marked_as_root(text, markers)
    outside = [
        path for path in (*above, *markers, *marked_root, *scripts, *code, *inputs) if not is_within(path, project.root)
    ]
    in_searches = [*named_in_other_searches(text, project.directory), *filter(is_in_a_search, inputs)]
    return [path for path in outermost([*outside, *in_searches]) if not _is_shared_or_hidden(project, path)]


def _project_around(package: Path) -> Path:
    """A package that is installed from its own project may read the data or load the libraries that lie beside it."""
    projects = (folder for folder in package.parents[:2] if any((folder / name).exists() for name in _PROJECT_FILES))
    return next(projects, package)


def _is_shared_or_hidden(project: Project, path: str) -> bool:
    return project.is_an_output(path) or project.is_shared(path) or project.ignored.match(path, os.path.isdir(path))


def _problems(project: Project, experiment: Experiment) -> Iterator[Problem]:
    if not (os.path.isdir(project.root) and is_within(project.directory, project.root)):
        message = f"{project.root} is not a folder that holds the experiment"
        yield Problem(("root",), message, "name the experiment's folder or one above it, like `..`")
    if project.is_shared(project.directory):
        yield Problem(("shared",), "holds the experiment's own folder", "for that, set `workdir: project` instead")
    for path in named_files(experiment):
        if project.ignored.match(str(path)):
            name = project.name_of(str(path))
            yield Problem(("ignore",), f"matches {name}, which trials need", f'narrow it, or add "!{name}" after it')
    for index, line in enumerate(project.inputs):
        if "/" in line.rstrip("/") and not all(map(os.path.lexists, Patterns(project.directory, [line]).literal_paths)):
            yield Problem(("inputs", index), f"there is no {line}", "paths start at the experiment file's folder")
