"""Carry out `tunekit worker`, which lends this machine to a search that runs elsewhere."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from tunekit.basics.errors import refusal
from tunekit.basics.units import count, parse_duration
from tunekit.cli.signals import exit_status_after
from tunekit.runner.worker import Worker
from tunekit.store.view import named_folder
from tunekit.system import gpus, machine


def run_worker(path: Path, cpus: int | None, gpu_count: int | None, wait: str, launch: str) -> int:
    """Run trials until the search ends or a signal comes, and return the exit status."""
    if gpu_count is not None:
        _offer_only_the_first_gpus(gpu_count)
    worker = Worker(named_folder(path), cpus or _allotted_cpus(), parse_duration(wait), _say, launch)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: worker.signals.append(received))
    worker.run()
    if worker.signals:
        return exit_status_after(worker.signals[0])
    return 0


def _allotted_cpus() -> int:
    """Count the CPUs that this worker may use. Some Slurm clusters do not bind a job to those that it was given."""
    from_slurm = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min(machine.cpus(), int(from_slurm)) if from_slurm.isdecimal() else machine.cpus()


def _say(message: str) -> None:
    """Print a line. If nobody reads it any more, as after `ssh` has ended, the worker must still leave in order."""
    with suppress(OSError):
        print(message, flush=True)


def _offer_only_the_first_gpus(wanted: int) -> None:
    """Carry out `--gpus`, by hiding all other GPUs from this process and from the trials that it starts."""
    available = gpus.count()
    if wanted > available:
        raise refusal(f"--gpus is {wanted}, but this machine offers {count(available, 'GPU')}", "ask for fewer")
    if available:
        gpus.make_visible(*gpus.device_names()[:wanted])
