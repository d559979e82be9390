"""Prepare a process to be an attempt: to be watched, to repeat exactly, and to meet the libraries that it imports.

No library is imported for that. Each is set up if and when the training code imports it.
"""

import faulthandler
import os
import sys
from functools import partial
from importlib import import_module

from threadpoolctl import threadpool_limits

from tunekit.protocol.attempt import STACK_SIGNAL, Job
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
    "keras": "keras.callback",
    "lightning.fabric": "lightning.relaunch",
    "lightning_fabric": "lightning.relaunch",
    "mlflow": "mlflow",
    "ray": "ray.tune_session",
}
"""Once the code has imported one of these libraries, `install` of that module in `integrations` gets the session."""


def let_the_supervisor_watch(link: Link) -> None:
    """Let the supervisor read this process's stacks, by py-spy or by a signal, and have a crash print them.

    Under `import_once`, each forked attempt calls this again, as it has a stacks file of its own.
    """
    allow_tracing_by(link.job.supervisor)
    faulthandler.enable(sys.__stderr__ or sys.stderr)
    stacks = os.open(link.folder.stacks, os.O_WRONLY | os.O_APPEND)
    faulthandler.register(STACK_SIGNAL, stacks, all_threads=True)


def begin_session(link: Link) -> Session:
    """Let the supervisor watch this process, seed it, hook into the libraries it imports, and return its session."""
    job = link.job
    let_the_supervisor_watch(link)
    preemption.prepare()
    # A function's module is imported under a seed that all trials share. A program has no such separate import.
    seed_everything(job.seed if job.code.command else job.code.seed)
    _limit_threads(job)
    _set_the_rank(job, link.rank)
    if "tunekit_standalone" not in sys.modules:  # A program has these hooks from its start.
        when_imported("torch", lambda: torch_hooks.install(link.heartbeats))
    session = Session(link)
    session.checkpointer.passes.watch()
    watch_for_loaders()
    for library, adapter in _ADAPTERS.items():
        when_imported(library, partial(_install_adapter, adapter, session))
    return session


def _limit_threads(job: Job) -> None:
    """Size the libraries' thread pools to the CPUs that the trial has.

    By default each takes all of the machine's cores, and trials that run side by side would slow each other down.
    """
    if job.gpu and job.threads > 1:
        threadpool_limits(job.threads)  # The fork server has sized its libraries' pools for a trial without a GPU.
    when_imported("torch", lambda: import_module("torch").set_num_threads(job.threads))


def _set_the_rank(job: Job, rank: int) -> None:
    """Give torch this rank's GPU, and tell Lightning the rank if the fork server has imported it already."""
    when_imported("torch", lambda: select_device(job, rank))
    if rank_zero := sys.modules.get("lightning_utilities.core.rank_zero"):
        rank_zero.rank_zero_only.rank = rank  # Lightning reads it only once, at its import.


def _install_adapter(adapter: str, session: Session) -> None:
    """Import the adapter only now, since it may import the library that it adapts."""
    import_module(f"tunekit.integrations.{adapter}").install(session)
