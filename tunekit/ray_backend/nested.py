"""`isolation: ray`: each attempt is a Ray actor in the trial's placement group, so it can use Ray itself."""

import atexit
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tunekit.attempts.environment import trial_environment
from tunekit.attempts.launcher import Hosts, Launcher
from tunekit.basics.errors import TunekitError
from tunekit.basics.units import format_amounts
from tunekit.entry.launch import Exited, Launch, enter
from tunekit.entry.main import run_attempt
from tunekit.protocol.attempt import Code
from tunekit.protocol.plan import Plan
from tunekit.ray_backend import ray_private
from tunekit.standalone.sandbox import START_IN
from tunekit.system import processes
from tunekit.system.clock import Deadline
from tunekit.system.files import make_scratch
from tunekit.system.wire import Readable
from tunekit.workspace.namespace import command_inside

_START_SECONDS = 600.0
_CENSUS_SECONDS = 2.0


def hosts_for(plan: Plan) -> Hosts:
    return NestedHosts(plan) if plan.placement.nested else Launcher.of(plan.placement)


class _Attempt:
    def identify(self) -> tuple[int, str]:
        return os.getpid(), ray.get_runtime_context().get_actor_id()

    def run(self, launch: Launch) -> None:
        """Make this actor's process the attempt, as a fork would become one. Its exit also ends what it has started."""
        processes.adopt_orphans()
        atexit._clear()  # Ray's own exit handlers would wait for this very call.
        atexit.register(processes.kill_descendants)
        enter(launch)
        run_attempt()


class NestedHost:
    def __init__(self, actor: Any, pid: int, actor_id: str) -> None:
        self.scratch = make_scratch()
        self._actor = actor
        self._actor_id = actor_id
        self._process = psutil.Process(pid)
        self._launch: Launch | None = None
        self._known = [self._process]
        self._helpers: list[ray_private.OwnedActor] = []
        self._next_census = 0.0

    def launch(self, launch: Launch) -> None:
        self._launch = launch
        self._actor.run.remote(launch)

    def sources(self) -> list[Readable]:
        return []

    def exits(self) -> list[Exited]:
        # Only its parent, the raylet, learns the exit status.
        return [Exited(self._launch.folder, None)] if self._launch and not processes.is_alive(self._process) else []

    def processes(self) -> list[psutil.Process]:
        """Return the attempt's processes, for the watchdog to measure and to kill.

        The actors that it has started on this machine are included, since the trial is not idle while they work.
        """
        if time.monotonic() >= self._next_census:
            self._next_census = time.monotonic() + _CENSUS_SECONDS
            self._helpers = ray_private.actors_owned_by(self._actor_id)
            self._known += [found for helper in self._helpers if helper.pid and (found := processes.find(helper.pid))]
        self._known = processes.with_descendants(filter(processes.is_alive, self._known))
        return self._known

    def unmet_needs(self) -> str:
        """Say so if the attempt waits for actors that need more than the trial has reserved for them.

        They would never start, and the trial would otherwise only be seen to hang.
        """
        waiting = [helper for helper in self._helpers if helper.is_pending]
        reserved = _total(ray.util.get_current_placement_group().bundle_specs[1:])
        wanted = _total([helper.resources for helper in self._helpers])
        if not waiting or all(amount <= reserved.get(name, 0) for name, amount in wanted.items()):
            return ""
        names = ", ".join(dict.fromkeys(helper.name for helper in waiting))
        return (
            f"it waits for Ray actors ({names}) that cannot start: its actors need {format_amounts(wanted)}, "
            f"but {format_amounts(reserved) or 'nothing'} is reserved for them"
        )

    def release(self, is_orderly: bool) -> None:
        ray.kill(self._actor)
        shutil.rmtree(self.scratch, ignore_errors=True)


class NestedHosts:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def host(self, keep_waiting: Callable[[], bool], code: Code) -> NestedHost | None:
        """Start the actor that will run one attempt, and wait until Ray has placed it.

        Meanwhile `keep_waiting` is called a few times a second. If it says no, as after an interrupt, the result is
        `None`.
        """
        plan = self._plan
        # It runs in the supervisor's own bundle, which puts both on one machine.
        strategy = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), 0, True)
        # The actors and tasks that the trial starts inherit this, and with it the trial's working folder.
        env = trial_environment(plan.placement.threads) | code.env | {START_IN: str(code.directory)}
        env["PYTHONPATH"] = os.pathsep.join([env["PYTHONPATH"], *code.search_path])
        runtime_env: dict[str, Any] = {"env_vars": env}
        if code.holder:  # A Ray worker has threads, so it can join a namespace only before Python starts.
            runtime_env["py_executable"] = shlex.join(command_inside(code.holder, code.directory, [sys.executable]))
        options = {"num_cpus": 0, "scheduling_strategy": strategy, "runtime_env": runtime_env}
        actor = ray.remote(_Attempt).options(**options).remote()
        identity = actor.identify.remote()
        deadline = Deadline(_START_SECONDS)
        while not ray.wait([identity], timeout=0.2)[0]:
            if deadline.passed:
                raise TunekitError(f"Ray did not start the trial's actor within {_START_SECONDS:.0f} s")
            if not keep_waiting():
                return None
        return NestedHost(actor, *ray.get(identity))

    def close(self) -> None:
        """Each attempt's actor has already ended with it."""


def _total(bundles: list[dict[str, float]]) -> dict[str, float]:
    return {name: total for name in ("CPU", "GPU") if (total := sum(bundle.get(name, 0) for bundle in bundles))}
