"""Refuse to let Lightning start processes of its own.

It starts the ranks that it lacks by running the script again, which would then not have the trial's config.
"""

import sys
from importlib import import_module
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.training.session import Session


def install(session: Session) -> None:
    """Put `_refuse_to_relaunch` in place of the check that Lightning makes before it starts its ranks."""
    if session.job.code.command:
        return  # A program gets its config from its arguments, which Lightning passes on.
    for package in sys.modules.keys() & {"lightning.fabric", "lightning_fabric"}:
        environment = import_module(f"{package}.plugins.environments").LightningEnvironment
        environment.validate_settings = _refuse_to_relaunch


def _refuse_to_relaunch(environment: Any, num_devices: int, num_nodes: int) -> None:
    """Fail if Lightning wants several processes, and tunekit has not started them as the trial's ranks."""
    if num_devices > 1 and not environment.creates_processes_externally:
        raise too_few_ranks(num_devices)


def too_few_ranks(devices: int) -> TunekitError:
    """Return the error for a Trainer with more devices than the trial has ranks."""
    fix = f"set `ranks: {devices}` in the experiment, whose `resources` are then per rank, or pass devices=1"
    return TunekitError(f"Lightning would start {devices} processes of its own for one trial; {fix}")
