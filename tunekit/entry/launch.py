"""How an attempt's process is asked for, and how it begins."""

import os
from dataclasses import dataclass
from pathlib import Path

from tunekit.protocol.attempt import AttemptFolder
from tunekit.workspace import mounts


@dataclass(frozen=True)
class Launch:
    folder: AttemptFolder
    env: dict[str, str]
    command: list[str] | None
    """What to execute. Without a command, the attempt runs in the forked process itself."""
    rank: int = 0
    directory: Path | None = None
    tracer: int = 0
    """Who may read the stacks of a program that does not say so itself."""
    holder: int | None = None
    """The process whose mount namespace it joins."""
    staging: Path | None = None
    """A folder to remove if the supervisor dies first."""


@dataclass(frozen=True)
class Exited:
    folder: AttemptFolder
    code: int | None
    """The exit status, if it is known."""
    rank: int = 0


def enter(launch: Launch) -> None:
    """Give this process the attempt's output pipe, environment, mount namespace and working directory.

    A fork has inherited all of these from its server, which serves many trials.
    """
    output = os.open(launch.folder.output, os.O_WRONLY | os.O_NONBLOCK)
    os.set_blocking(output, True)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.environ.update(launch.env)
    forget_the_slurm_task()
    if launch.holder:
        mounts.enter(launch.holder)
    if launch.directory:
        os.chdir(launch.directory)
        os.environ["PWD"] = str(launch.directory)


def forget_the_slurm_task() -> None:
    """Remove Slurm's variables about tasks. Lightning would take its ranks from them, and wait for the other tasks."""
    for name in ("NTASKS", "NTASKS_PER_NODE", "NPROCS", "PROCID", "LOCALID", "NODEID"):
        os.environ.pop(f"SLURM_{name}", None)
