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
    """Return what the experiment's trials see of the user's files, or raise if its settings cannot work.

    `constants` are the strings in a function from a notebook, which has no file in which to look for paths.
    """
    directory = os.path.realpath(experiment.directory)
    project = Project(
        directory,
        _root(experiment, directory),
        experiment.workdir,
        shared=tuple(experiment.shared),
        names_shared="shared" in experiment.model_fields_set,
        ignore=tuple(experiment.ignore),
        inputs=tuple(experiment.inputs),
        outputs=_outputs(experiment, directory),
        import_roots=tuple(import_roots(sources)),
        has_a_file=experiment.file is not None,
    )
    if experiment.workdir == "project":
        return project
    if problems := list(_problems(project, experiment)):
        raise InputError(*problems)
    return replace(project, named=tuple(_named_paths(project, experiment, sources, constants)))


def _root(experiment: Experiment, directory: str) -> str:
    """Return the folder of which each trial gets its own version: `root`, or else the experiment's repository."""
    if experiment.root:
        return os.path.realpath(os.path.join(directory, experiment.root))
    return default_root(directory)


def _outputs(experiment: Experiment, directory: str) -> tuple[str, ...]:
    """Return the local folders that the search writes, which are hidden from trials.

    One that holds the experiment's own folder cannot be hidden, and is left out.
    """
    outputs = [str(experiment.folder)]
    if experiment.storage and "://" not in experiment.storage:
        outputs.append(os.path.join(directory, experiment.storage))
    return tuple(path for path in map(os.path.realpath, outputs) if not is_within(directory, path))


def _named_paths(project: Project, experiment: Experiment, sources: Sources, constants: Iterable[str]) -> list[str]:
    """Return the paths that a trial needs and that the root does not give: those outside it or in other searches."""
    text = text_of(experiment, sources, constants)
    script_folders = [str(path.resolve().parent) for path in named_files(experiment) if path.suffix == ".py"]
    inputs = project.given_inputs.literal_paths
    needed = [
        *_needed_above(project, experiment, text, script_folders),
        *script_folders,
        *_paths_of_the_code(project, sources),
        *inputs,
    ]
    outside = [path for path in needed if not is_within(path, project.root)]
    in_searches = [*named_in_other_searches(text, project.directory), *filter(is_in_a_search, inputs)]
    return [path for path in outermost([*outside, *in_searches]) if not _is_shared_or_hidden(project, path)]


def _needed_above(project: Project, experiment: Experiment, text: str, script_folders: list[str]) -> list[str]:
    """Return what the code's text names above the experiment's folder, and the markers for which it may look there.

    Unless the user has set `root`, a folder that such a marker shows to be the project is taken whole.
    """
    named = [path for path in named_above(text, project.directory, script_folders) if not is_in_a_search(path)]
    markers = markers_above(text, project.root)
    if experiment.root:
        return [*named, *markers]
    return [*named, *markers, *folder_marked_as_root(text, markers)]


def _paths_of_the_code(project: Project, sources: Sources) -> list[str]:
    """Return the stored files, and the project of each of the user's packages that lies outside the root.

    A trial needs these in its sandbox even if they lie outside the root, since it imports them from there.
    """
    packages = (top for top in top_packages(sources) if not top.is_relative_to(project.root))
    return [str(path) for path in [*sources, *map(_project_around, packages)]]


def _project_around(package: Path) -> Path:
    """Return the folder of the package's own project, or the package itself if it has none.

    A package that is installed from its own project may read the data or load the libraries that lie beside it.
    """
    projects = (folder for folder in package.parents[:2] if any((folder / name).exists() for name in _PROJECT_FILES))
    return next(projects, package)


def _is_shared_or_hidden(project: Project, path: str) -> bool:
    return project.is_an_output(path) or project.is_shared(path) or project.ignored.match(path, os.path.isdir(path))


def _problems(project: Project, experiment: Experiment) -> Iterator[Problem]:
    """Yield each mistake in `root`, `shared`, `ignore` and `inputs` with which no trial could run."""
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
        if _names_a_missing_path(project, line):
            yield Problem(("inputs", index), f"there is no {line}", "paths start at the experiment file's folder")


def _names_a_missing_path(project: Project, line: str) -> bool:
    """Tell whether a line of `inputs` names one exact path, and nothing is there."""
    if "/" not in line.rstrip("/"):
        return False  # A line without a slash matches at any depth.
    return not all(map(os.path.lexists, Patterns(project.directory, [line]).literal_paths))
