"""What a program is given: its words, its environment and its config file."""

import glob
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tunekit.basics.secrets import has_references
from tunekit.basics.values import plain
from tunekit.experiment.command import filled
from tunekit.experiment.config_file import as_yaml, laid_over
from tunekit.experiment.wandb_arguments import WANDB_PARAMETERS, WANDB_VARIABLE, sweep_parameters
from tunekit.model.trial_record import TrialRecord
from tunekit.programs.files import FileReader
from tunekit.programs.values import variables_for_the_watch
from tunekit.protocol.attempt import AttemptFolder, Code, Job
from tunekit.standalone import trackers
from tunekit.system.files import replace_file
from tunekit.workspace.namespace import seen_from_outside


@contextmanager
def with_config_file(code: Code, config: bytes, record: TrialRecord, trial_folder: Path) -> Iterator[Code]:
    """Write a program's config file, and yield the code with the file's path.

    The file lies outside `trial.dir`, where a program may have a `config.json` of its own. A secret from the
    environment is only named in it. The program then reads another file, outside the search folder, while it runs.
    """
    if not code.command:
        yield code
        return
    base = code.as_at_the_start(code.command.config) if code.command.config else None
    file = trial_folder / f"config{base.suffix if base else '.json'}"
    trial_folder.mkdir(parents=True, exist_ok=True)
    if code.command.used_style == "wandb":  # `tunekit best` names this copy, so that the command can be run by hand.
        kept = sweep_parameters(plain(record.exact_config, is_strict=False))
        replace_file(trial_folder / WANDB_PARAMETERS, as_yaml(kept).encode())
    whole = laid_over(base, _values(config))
    if not has_references(record.config):
        replace_file(file, whole)
        yield replace(code, config_file=file)
        return
    replace_file(file, laid_over(base, plain(record.exact_config, is_strict=False)))
    with TemporaryDirectory(prefix="tk-") as private:
        Path(private, file.name).write_bytes(whole)
        yield replace(code, config_file=Path(private, file.name))


class Invocation:
    """The words and variables of one attempt's command, with its placeholders filled in."""

    def __init__(self, job: Job) -> None:
        assert job.code.command
        self.command = job.code.command
        self.config = _values(job.config)
        self.places = {"config": job.code.config_file, "dir": job.files, "seed": job.seed, "trial": job.trial}
        self.places |= {job.axis.key: job.axis.end, "repeat": job.repeat}
        self.words = self.command.line(self.config, self.places, job.resumes)
        self.env = {name: filled(text, self.config, self.places) for name, text in self.command.env.items()}
        if "PYTHONPATH" in self.env:  # tunekit's hooks stay first.
            self.env["PYTHONPATH"] = os.pathsep.join([job.code.env["PYTHONPATH"], self.env["PYTHONPATH"]])
        self._job = job

    def variables_for_the_hooks(self, folder: AttemptFolder) -> dict[str, str]:
        """Return the variables that tell a Python program's hooks what to listen to, and W&B where its values are."""
        variables = variables_for_the_watch(self.command, self.config, self._job.code.config_file)
        if self.command.tracker:
            variables[trackers.TRACKERS_VARIABLE] = self.command.tracker
        if self.command.used_style == "wandb":
            file = folder.path / WANDB_PARAMETERS
            file.write_text(as_yaml(sweep_parameters(self.config)), encoding="utf-8")
            variables[WANDB_VARIABLE] = str(file)
        return variables

    def tracker_reader(self, folder: AttemptFolder) -> FileReader | None:
        """Return a reader of what the program logs to W&B or MLflow, which its hook copies into a file."""
        if not self.command.tracker:
            return None
        file = trackers.file_of(self.command.tracker, str(folder.path))
        return FileReader("jsonl", glob.escape(file), self._job.metric, self._job.axis)

    def file_reader(self) -> FileReader | None:
        """Return a reader of the log that `metrics` names. Without one, the scores are read from the output."""
        if not self.command.metric_files:
            return None
        job = self._job
        kind, path = self.command.metric_files.place
        path = filled(path, self.config, self.places | {"dir": glob.escape(str(job.files))})
        # The log may be in a shared folder, which only the attempt's namespace has mounted.
        directory = seen_from_outside(job.code.holder, job.code.directory)
        pattern = os.path.join(glob.escape(directory), os.path.expanduser(path))
        return FileReader(kind, pattern, job.metric, job.axis)


def _values(config: bytes) -> Any:
    """Unpickle a config, as plain values that can be written in a file or a command."""
    return plain(pickle.loads(config), is_strict=False)
