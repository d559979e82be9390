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
from tunekit.experiment.config_file import laid_over
from tunekit.model.trial_record import TrialRecord
from tunekit.programs.files import FileReader
from tunekit.protocol.attempt import Code, Job
from tunekit.system.files import replace_file
from tunekit.workspace.namespace import seen_from_outside


@contextmanager
def with_config_file(code: Code, config: bytes, record: TrialRecord, trial_folder: Path) -> Iterator[Code]:
    """The file lies outside `trial.dir`, where a program may have a `config.json` of its own.

    A secret from the environment is only named in it. The program then reads another, outside the search folder.
    """
    if not code.command:
        yield code
        return
    base = code.command.config and code.as_at_the_start(code.command.config)
    file = trial_folder / f"config{base.suffix if base else '.json'}"
    trial_folder.mkdir(parents=True, exist_ok=True)
    whole = laid_over(base or None, _values(config))
    if not has_references(record.config):
        replace_file(file, whole)
        yield replace(code, config_file=file)
        return
    replace_file(file, laid_over(base or None, plain(record.exact_config, is_strict=False)))
    with TemporaryDirectory(prefix="tk-") as private:
        Path(private, file.name).write_bytes(whole)
        yield replace(code, config_file=Path(private, file.name))


class Invocation:
    def __init__(self, job: Job) -> None:
        assert job.code.command
        self.command, self.config = job.code.command, _values(job.config)
        self.places = {"config": job.code.config_file, "dir": job.files, "seed": job.seed, "trial": job.trial}
        self.places |= {job.axis.key: job.axis.end, "repeat": job.repeat}
        self.words = self.command.line(self.config, self.places, job.resumes)
        self.env = {name: filled(text, self.config, self.places) for name, text in self.command.env.items()}
        if "PYTHONPATH" in self.env:  # tunekit's hooks stay first.
            self.env["PYTHONPATH"] = os.pathsep.join([job.code.env["PYTHONPATH"], self.env["PYTHONPATH"]])
        self._job = job

    def file_reader(self) -> FileReader | None:
        if not self.command.metrics:
            return None
        job, (kind, path) = self._job, self.command.metrics.place
        path = filled(path, self.config, self.places | {"dir": glob.escape(str(job.files))})
        # The log may be in a shared folder, which only the attempt's namespace has mounted.
        directory = seen_from_outside(job.code.holder, job.code.directory)
        pattern = os.path.join(glob.escape(directory), os.path.expanduser(path))
        return FileReader(kind, pattern, job.metric, job.axis)


def _values(config: bytes) -> Any:
    return plain(pickle.loads(config), is_strict=False)
