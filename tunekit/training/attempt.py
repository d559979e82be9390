"""An attempt's process, from its first line to its exit."""

import atexit
import faulthandler
import gc
import io
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

from threadpoolctl import threadpool_limits

from tunekit.spec.errors import TunekitError, nearest
from tunekit.spec.values import flatten
from tunekit.store.remote import StorageOutage
from tunekit.system.processes import allow_tracing_by
from tunekit.training import preemption, protocol
from tunekit.training.forms import runner_for
from tunekit.training.integrations import ray_forms, ray_session
from tunekit.training.link import Link, StopTrial
from tunekit.training.loading import load_code, load_pickled
from tunekit.training.pytorch.devices import select_device
from tunekit.training.session import Session
from tunekit.training.standalone import torch_hooks
from tunekit.training.standalone.imports import when_imported
from tunekit.training.state.loader_generators import watch_for_loaders
from tunekit.training.state.randomness import seed_everything
from tunekit.watchdog.diagnoses import STORAGE_FAILED, Diagnosis


def main(load: Callable[[Session], Any] = lambda session: load_code(session.job.code)) -> NoReturn:
    link = Link()
    try:
        outcome = _train(link, load)
        link.stopping = True
        # A process that the training code forked can get here too, and must not report the trial's outcome.
        if os.getpid() == link.pid:
            link.tell(outcome)
    except StopTrial:
        outcome = protocol.Returned()
    exit_quickly(int(isinstance(outcome, protocol.Raised)))


def let_the_supervisor_watch(link: Link) -> None:
    allow_tracing_by(link.job.supervisor)
    faulthandler.enable(sys.__stderr__ or sys.stderr)
    stacks = os.open(link.folder.stacks, os.O_WRONLY | os.O_APPEND)
    faulthandler.register(protocol.STACK_SIGNAL, stacks, all_threads=True)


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
    if not job.code.command:
        for package in ("lightning.fabric", "lightning_fabric"):
            when_imported(package, partial(_refuse_relaunch, package))
    session = Session(link)
    session.checkpointer.passes.watch()
    watch_for_loaders()
    if job.spool:
        when_imported("mlflow", lambda: import_module("tunekit.training.integrations.mlflow_store").install(session))
    ray_session.install(session)
    return session


def _refuse_relaunch(package: str) -> None:
    """Lightning starts the ranks that it lacks by running the script again, which then has no config of the trial's."""

    def validate(environment: Any, num_devices: int, num_nodes: int) -> None:
        if num_devices > 1 and not environment.creates_processes_externally:
            raise too_few_ranks(num_devices)

    import_module(f"{package}.plugins.environments").LightningEnvironment.validate_settings = validate


def too_few_ranks(devices: int) -> TunekitError:
    fix = f"set `ranks: {devices}` in the experiment, whose `resources` are then per rank, or pass devices=1"
    return TunekitError(f"Lightning would start {devices} processes of its own for one trial; {fix}")


def _train(link: Link, load: Callable[[Session], Any]) -> protocol.Returned | protocol.Raised:
    try:
        session = begin_session(link)
        trainable = load(session)
        config = load_pickled(link.job.config)
        has_a_config = any(config) if link.job.only_load else bool(config)
        parameters = load_pickled(link.job.parameters) if link.job.parameters else {}
        run = runner_for(trainable, parameters, not has_a_config and link.job.rule == "last")
        if link.job.only_load:
            link.tell(protocol.Loaded(ray_forms.is_rllib(trainable), ray_forms.largest_request(trainable, config)))
        else:
            seed_everything(link.job.seed)
            try:
                run(config, session)
            except KeyError as error:
                _suggest_a_key(error, config)
                raise
    except StopTrial:
        pass
    except SystemExit as error:
        if error.code not in (0, None):
            return describe(error)
    except BaseException as error:  # noqa: BLE001 - becomes the trial's incident
        return describe(error)
    return protocol.Returned()


def _suggest_a_key(error: KeyError, config: dict[str, Any]) -> None:
    names = {name for dotted in flatten(config) for name in dotted.split(".")}
    key = str(error.args[0]) if error.args else ""
    if key not in names and (match := nearest(key, names)):
        protocol.Explanation(Diagnosis(f"This trial's config has no `{key}`: did you mean `{match}`?")).on(error)


def describe(error: BaseException) -> protocol.Raised:
    trace = error.__traceback__
    while trace and trace.tb_next and _is_ours(trace.tb_frame.f_globals.get("__name__", "")):
        trace = trace.tb_next
    text = "".join(traceback.format_exception(type(error), error, trace))
    with suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))
    frames = [protocol.Frame(frame.filename, frame.lineno or 0, frame.name) for frame in traceback.extract_tb(trace)]
    status = (error.code if isinstance(error.code, int) else 1) if isinstance(error, SystemExit) else None
    summary = f"{type(error).__name__}: {error}".removesuffix(": ")
    return protocol.Raised(summary, text, frames[::-1], status, None, _explanation(error), type(error) is TunekitError)


def _explanation(error: BaseException | None) -> protocol.Explanation:
    """The first along the chain of causes, as the code or its framework may wrap tunekit's error in its own."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, StorageOutage):
            return protocol.Explanation(STORAGE_FAILED)
        if isinstance(found := vars(error).get("tunekit_explanation"), protocol.Explanation):
            return found
        seen.add(id(error))
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return protocol.Explanation()


def _is_ours(module: str) -> bool:
    return module.startswith(("tunekit.", "importlib.", "_frozen_importlib"))


def exit_quickly(status: int) -> NoReturn:
    """What Python does at exit, less the teardown of modules, which takes most of a second with torch."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for file in (*gc.get_objects(), sys.stdout, sys.stderr):
            if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                with suppress(ValueError):  # Already closed.
                    file.flush()
    finally:
        os._exit(status)
