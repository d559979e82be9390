"""Prepare a process to be an attempt: to be watched, to repeat exactly, and to meet the libraries that it imports."""

import faulthandler
import os
import sys
from functools import partial
from importlib import import_module

from threadpoolctl import threadpool_limits

from tunekit.protocol.attempt import STACK_SIGNAL
from tunekit.standalone import torch_hooks
from tunekit.standalone.imports import when_imported
from tunekit.system.processes import allow_tracing_by
from tunekit.training import preemption
from tunekit.training.link import Link
from tunekit.training.pytorch.devices import select_device
from tunekit.training.session import Session
from tunekit.training.state.loader_generators import watch_for_loaders
from tunekit.training.state.randomness import seed_everything

_ADAPTERS = {
    "lightning.fabric": "lightning.relaunch",
    "lightning_fabric": "lightning.relaunch",
    "mlflow": "mlflow",
    "ray": "ray.tune_session",
}
"""Once the code has imported one of these libraries, `install` of that module in `integrations` gets the session."""


def let_the_supervisor_watch(link: Link) -> None:
    allow_tracing_by(link.job.supervisor)
    faulthandler.enable(sys.__stderr__ or sys.stderr)
    stacks = os.open(link.folder.stacks, os.O_WRONLY | os.O_APPEND)
    faulthandler.register(STACK_SIGNAL, stacks, all_threads=True)


def begin_session(link: Link) -> Session:
    """Set this process up to be watched, and to repeat exactly."""
    job = link.job
    let_the_supervisor_watch(link)
    preemption.prepare()
    seed_everything(job.seed if job.code.command else job.code.seed)
    if job.gpu and job.threads > 1:
        threadpool_limits(job.threads)  # The fork server has sized its libraries' pools for a trial without a GPU.
    when_imported("torch", lambda: import_module("torch").set_num_threads(job.threads))
    when_imported("torch", lambda: select_device(job, link.rank))
    if rank_zero := sys.modules.get("lightning_utilities.core.rank_zero"):
        rank_zero.rank_zero_only.rank = link.rank  # It was read at import, which was in the fork server.
    if "tunekit_standalone" not in sys.modules:  # A program has these hooks from its start.
        when_imported("torch", lambda: torch_hooks.install(link.heartbeats))
    session = Session(link)
    session.checkpointer.passes.watch()
    watch_for_loaders()
    for library, adapter in _ADAPTERS.items():
        when_imported(library, partial(_install, adapter, session))
    return session


def _install(adapter: str, session: Session) -> None:
    import_module(f"tunekit.integrations.{adapter}").install(session)
