"""Refuse to let Lightning start processes of its own.

It starts the ranks that it lacks by running the script again, which would then not have the trial's config.
"""

import sys
from importlib import import_module
from typing import Any

from tunekit.basics.errors import TunekitError
from tunekit.training.session import Session


def install(session: Session) -> None:
    if session.job.code.command:
        return  # A program gets its config from its arguments, which Lightning passes on.
    for package in sys.modules.keys() & {"lightning.fabric", "lightning_fabric"}:
        import_module(f"{package}.plugins.environments").LightningEnvironment.validate_settings = _validate


def _validate(environment: Any, num_devices: int, num_nodes: int) -> None:
    if num_devices > 1 and not environment.creates_processes_externally:
        raise too_few_ranks(num_devices)


def too_few_ranks(devices: int) -> TunekitError:
    fix = f"set `ranks: {devices}` in the experiment, whose `resources` are then per rank, or pass devices=1"
    return TunekitError(f"Lightning would start {devices} processes of its own for one trial; {fix}")
