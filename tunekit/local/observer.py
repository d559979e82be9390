"""Run a command briefly for `tunekit init`, in a working folder that is thrown away, and see what it does."""

import csv
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tunekit.attempts.environment import foreground_environment
from tunekit.basics.errors import InputError, refusal
from tunekit.basics.values import flatten
from tunekit.experiment.command import escaped
from tunekit.experiment.config_file import CONFIG_FORMATS, values_in
from tunekit.experiment.validation import build_experiment
from tunekit.importers.command import metrics
from tunekit.importers.command.observation import Observation, Option, Series
from tunekit.importers.command.printed import printed_series
from tunekit.model.gpu_load import GpuLoad, usual_load
from tunekit.planning import build
from tunekit.programs.files import merged_by_step
from tunekit.programs.grammar import Ambiguous
from tunekit.programs.log_formats import EventLog, Row, TextLog
from tunekit.protocol.attempt import ATTEMPT_VARIABLE, Code
from tunekit.standalone import trackers
from tunekit.standalone.options import OPTIONS, OPTIONS_VARIABLE
from tunekit.standalone.trackers import TRACKERS
from tunekit.supervision.folder.working_folder import WorkingFolder, temporary_search_folder, with_a_survey
from tunekit.system import gpus, machine, processes
from tunekit.system.clock import Deadline, wait_until
from tunekit.workspace.namespace import command_inside
from tunekit.workspace.paths import with_original_paths
from tunekit.workspace.workdir import Workdir

_SCORES_WANTED = 3
_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_FOR_A_SHORT_RUN = 10.0
"""A program gets so long after its first scores to reach its end, which tells its length for certain."""
_SECONDS_TO_UNWIND = 5.0
_LARGEST_LOG = 20_000_000


class Run(NamedTuple):
    observation: Observation
    exit_code: int | None
    """It is `None` if the command was stopped."""
    output: str


def observe(words: list[str], directory: Path, seconds: float) -> Run:
    """Run the command until it has shown some scores, has ended or has had its time. The project stays as it is."""
    words = [escaped(words[0]), *(escaped(_with_a_relative_path(word, directory)) for word in words[1:])]
    written = {"name": "exp", "command": words, "metric": "-", "mode": "min", "epochs": 1, "trials": 1, "shared": []}
    plan = with_a_survey(build.make_plan(build_experiment(written, directory)))
    with ExitStack() as cleanup:
        search_folder = Path(cleanup.enter_context(temporary_search_folder(plan)))
        notes = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tunekit-")))
        workdir = Workdir(search_folder / "trials" / "0")
        folder = WorkingFolder(plan.code, plan.placement, workdir)
        cleanup.callback(folder.close, has_ended_well=False)
        exit_code, gpu_load = _run(folder.open(), notes, workdir, seconds)
        observation = _observation(words, directory, notes, workdir)
        observation.has_ended = exit_code == 0
        if gpu_load and gpu_load.leaves_room:
            observation.idle_gpu = str(gpu_load)
        return Run(observation, exit_code, with_original_paths(_output(notes)))


def _with_a_relative_path(word: str, directory: Path) -> str:
    """Make a path into the project relative, as in `--save=$PWD/best.pt`. Or it would lead to the user's file."""
    flag, equals, value = word.rpartition("=")
    if not os.path.isabs(value):
        return word
    path = Path(value).parent.resolve() / Path(value).name
    return f"{flag}{equals}{path.relative_to(directory)}" if path.is_relative_to(directory) else word


def _run(code: Code, notes: Path, workdir: Workdir, seconds: float) -> tuple[int | None, GpuLoad | None]:
    """Run the command with the hooks that write into `notes`.

    Return its exit status if it ends by itself, and its load on a GPU once it has shown a metric.
    """
    assert code.command
    hooks = {ATTEMPT_VARIABLE: str(notes), OPTIONS_VARIABLE: "1", trackers.TRACKERS_VARIABLE: ",".join(TRACKERS)}
    # This run is no training of the user's, so W&B's server is not to hear of it.
    env = foreground_environment(max(int(machine.cpus()), 1)) | code.env | hooks | {"WANDB_MODE": "offline"}
    words = command_inside(code.holder, code.directory, code.command.line({}, {}))
    with (notes / "output").open("wb") as output:
        child = subprocess.Popen(
            words, cwd=code.directory, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
        )
    root = psutil.Process(child.pid)
    try:
        deadline = Deadline(seconds)
        after_the_scores: Deadline | None = None
        gpu_loads: list[GpuLoad] = []
        while child.poll() is None and not deadline.passed and not (after_the_scores and after_the_scores.passed):
            began = time.monotonic()
            if not after_the_scores:
                series = _series(notes, workdir)
                after_the_scores = Deadline(_SECONDS_FOR_A_SHORT_RUN) if _has_shown_enough(series) else None
            use = gpus.use_by([process.pid for process in processes.with_descendants([root])])
            if series and use and use.shares:
                gpu_loads.append(GpuLoad(*use.shares))
            # Reading a long output takes time, which the command should get most of.
            wait_until(lambda: child.poll() is not None, max(_SECONDS_BETWEEN_LOOKS, 4 * (time.monotonic() - began)))
        return child.poll(), usual_load(gpu_loads)
    finally:
        _stop(child, processes.with_descendants([root]))


def _stop(child: "subprocess.Popen[bytes]", tree: list[psutil.Process]) -> None:
    """Interrupt the command, so that it flushes its logs, and then kill what is left of it."""
    processes.send(tree, signal.SIGINT)
    wait_until(lambda: child.poll() is not None, _SECONDS_TO_UNWIND)
    processes.kill_all(lambda: processes.with_descendants(tree), _SECONDS_TO_UNWIND)
    child.poll()


def _has_shown_enough(series: list[Series]) -> bool:
    likeliest = metrics.likeliest_first(series)[:1]
    is_fit = any(metrics.is_fit_to_rank_by(each) and not each.is_of_batches for each in likeliest)
    return is_fit and len(likeliest[0].rows) >= _SCORES_WANTED


def _observation(words: list[str], directory: Path, notes: Path, workdir: Workdir) -> Observation:
    made = [name for name, place in workdir.entries().items() if place.is_file()]
    observation = Observation(words, series=_series(notes, workdir), made=made)
    observation.replaced = [name for name in made if (directory / name).is_file() and not name.startswith("../")]
    with suppress(FileNotFoundError):  # It has no parser that tunekit knows, or is no Python program.
        for line in (notes / OPTIONS).read_text().splitlines():
            parsed = json.loads(line)
            known = {option.name: option for option in observation.options.get(parsed["source"], [])}
            known |= {fields["name"]: Option(**fields) for fields in parsed["options"]}
            observation.options[parsed["source"]] = list(known.values())
    if not observation.options:
        observation.options["parser"] = list(_options_named_in(words))
    if config := _config_named_in(words, directory):
        observation.config_file, values = config
        observation.options["config"] = [Option(name, value) for name, value in flatten(values).items()]
    return observation


def _options_named_in(words: list[str]) -> Iterator[Option]:
    """Yield the numbers that the command line itself sets. They are all that is known of a program's own parser."""
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, equals, value = word.partition("=")
        if re.fullmatch(r"--\w[\w.-]*", flag):
            text = value if equals else following
            option = Option(flag[2:], int(text) if text.isdecimal() else text, [flag])
            if option.number is not None:
                yield option


def _config_named_in(words: list[str], directory: Path) -> tuple[str, dict[Any, Any]] | None:
    """Return the last config file that the command names and that holds a mapping, with its values."""
    for word in reversed(words):
        path = word.rpartition("=")[2]
        if path.lower().endswith(CONFIG_FORMATS) and (directory / path).is_file():
            with suppress(InputError):  # It is data, such as a list of examples.
                return path, values_in(directory / path)
    return None


def _output(notes: Path) -> str:
    return (notes / "output").read_bytes()[-_LARGEST_LOG:].decode(errors="replace")


def _series(notes: Path, workdir: Workdir) -> list[Series]:
    """Return every metric that the command has logged or printed so far."""
    series = printed_series(_output(notes))
    for tracker in TRACKERS:
        series += _series_in(Path(trackers.file_of(tracker, str(notes))), tracker, "")
    for name, place in workdir.entries().items():
        kind = "tensorboard" if "tfevents" in place.name else place.suffix.lower().removeprefix(".")
        if kind in ("tensorboard", "csv", "jsonl") and not name.startswith("wandb/"):
            series += _series_in(place, kind, name)
    return series


def _series_in(file: Path, source: str, place: str) -> Iterator[Series]:
    rows = _rows_in(file, source)
    for name in dict.fromkeys(name for row in rows for name in row if name not in ("epoch", "step")):
        own = [{key: row[key] for key in (name, "epoch", "step") if key in row} for row in rows if name in row]
        yield Series(name, source, place, own)


def _rows_in(file: Path, source: str) -> list[Row]:
    """Return a log's rows. A file that is missing, too large or no log at all has none."""
    try:
        if file.stat().st_size > _LARGEST_LOG:
            return []
        log = EventLog(str(file)) if source == "tensorboard" else TextLog(str(file), source == "csv", objective="")
        return list(merged_by_step(list(log.new_rows(is_last=False, is_old=True))))
    except (OSError, csv.Error, Ambiguous):
        return []
    except ImportError:
        raise refusal("it logs to TensorBoard, whose reader is missing", "install 'tunekit-ray[tensorboard]'") from None
