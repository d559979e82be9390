"""Carry out the coordinator's decisions on a backend: start trials, reap them, and interrupt them at the search's end.

The control server's threads apply the supervisors' events to the record, and ask the coordinator for decisions, under
the recorder's lock. So this loop takes that lock whenever it has the coordinator read the trials.
"""

import math
from collections.abc import Callable
from typing import Any

import cloudpickle

from tunekit.basics.errors import Problem
from tunekit.basics.units import format_duration
from tunekit.driver.backend import Backend, Ended
from tunekit.driver.capacity import Capacity
from tunekit.driver.live_status import LiveStatus
from tunekit.driver.places import Places
from tunekit.driver.supervisors import WAIT_IN_A_QUEUE, WAIT_ON_A_CLUSTER, Slot, Supervisors, nothing_placed
from tunekit.model.events import Warned
from tunekit.protocol.driver import Ticket
from tunekit.protocol.plan import Assignment, Plan
from tunekit.protocol.uplink import INTERRUPT_SECONDS, Interrupt
from tunekit.scheduling.coordinator import Coordinator
from tunekit.scheduling.endings import Ending, disk_ending
from tunekit.scheduling.hardware import Hardware
from tunekit.store import requests
from tunekit.store.cleaning import DiskForecast
from tunekit.store.live import Demand
from tunekit.store.recorder import Recorder
from tunekit.system.clock import Deadline, WatchClock
from tunekit.workspace.sources import edited_in_place

_SECONDS_TO_KILL = 2.0
_SECONDS_BETWEEN_REQUESTS = 0.1
_SECONDS_BEFORE_A_WARNING = 60.0
_WAIT_ON_ONE_MACHINE = 180.0


class SearchLoop:
    def __init__(
        self,
        coordinator: Coordinator,
        recorder: Recorder,
        plan: Plan,
        backend: Backend,
        capacity: Capacity,
        check_in: Callable[[], Ending | None],
        clock: WatchClock | None = None,
    ) -> None:
        """`check_in` is called in each turn. It shows the command that the loop is alive, and returns its interrupt."""
        self.plan, self.recorder = plan, recorder
        self._coordinator, self._backend, self._capacity, self._check_in = coordinator, backend, capacity, check_in
        self._hardware = Hardware(recorder, capacity.has_a_place_besides)
        self._supervisors = Supervisors(recorder, backend.host, coordinator, capacity.gpu_queue, clock, self._hardware)
        may_gain_nodes = plan.placement.takes_workers or capacity.queues_for_nodes
        self._places = Places(coordinator, self._supervisors, capacity, self._hardware, backend.kill, may_gain_nodes)
        self._budget_clock = WatchClock(longest_gap=30.0)  # A slow sampler's time counts towards the budget.
        self._live_status, self._disk = LiveStatus(recorder.folder), DiskForecast(recorder.folder)
        self._next_requests = Deadline(0.0)
        self._has_warned_of_the_wait = False
        self._may_have_more_trials = True
        """It is false from when the coordinator has had no trial for a free slot until something changes."""
        self._interrupted_for: Ending | None = None
        self._give_up_at = math.inf
        """When supervisors that have not ended after an interrupt are killed."""

    def run(self) -> None:
        """Run every phase of the search, and record how it has ended."""
        self._backend.run(self)
        while self._coordinator.begin_next_phase():
            self._interrupted_for, self._give_up_at = None, math.inf
            self._supervisors.start_over()
            self._backend.run(self)
        self._supervisors.close()
        self._live_status.remove()
        self._backend.close()
        ending = self._coordinator.ending
        self._coordinator.advance(self._budget_clock.now())
        self.recorder.end_search(ending.state, ending.reason, ending.message, spent=self._coordinator.spent)

    @property
    def supervisors_to_keep(self) -> int:
        """How many supervisors the backend should keep alive while no trial waits, as a new one is slow to start.

        They are idle for a while when a population waits for its selection, or a GPU is full.
        """
        experiment = self._coordinator.experiment
        return self._capacity.trials if experiment.interval or experiment.resources.gpu == "pack" else 0

    def turn(self) -> bool:
        """Do one round of the search: reap, decide, and start or interrupt trials. Return false once it is over.

        The backend calls this several times a second, so nothing here may wait for a trial.
        """
        coordinator = self._coordinator
        for news in self._backend.poll():
            if isinstance(news, Ended):
                self._reap(news)
            else:
                self._on_an_unfit_node(news)
        with self.recorder.lock:
            if self._places.take_back_trials_that_move():
                self._may_have_more_trials = True
        coordinator.end_early(self._check_in())
        coordinator.end_early(disk_ending(self.recorder.failure))
        self._serve_requests()
        with self.recorder.lock:
            coordinator.advance(self._budget_clock.now())
        self._watch_the_supervisors()
        if not coordinator.early_ending:
            if not self._places.waits_for_hardware:
                self._watch_the_queue()
            with self.recorder.lock:
                has_a_good_place = self._places.look_for_a_good_one()
            if has_a_good_place:
                self._start_trials()
        if coordinator.early_ending:
            self._interrupt(coordinator.early_ending)
        self._write_the_live_status()
        if self._has_trials_to_wait_for:
            return True
        for slot in self._supervisors.slots.values():
            self._backend.kill(slot)
        self._places.held.release_all()
        return False

    def assign(self, slot: Slot) -> tuple[Assignment, Ticket] | None:
        """Return the work for the supervisor that a slot has just got, or `None` if it is no longer wanted.

        Trials that run in the project itself would pick up an edit, and mix two versions' scores. So that aborts the
        search.
        """
        project = self.plan.code.project
        if project and (edited := edited_in_place(project)):
            message = f"{edited} changed, and under `workdir: project` later trials would run that edit"
            ending = Ending("aborted", "code_edited", f"{message}; undo it, or resume and choose the new code")
            self._coordinator.end_early(ending)
        if self._coordinator.early_ending or not self._supervisors.holds(slot):
            return None
        config = cloudpickle.dumps(self._coordinator.config_of(slot.trial))
        has_gpu = any("GPU" in bundle for bundle in slot.request)
        return Assignment(slot.trial, config, has_gpu=has_gpu), self._supervisors.lease(slot)

    def _start_trials(self) -> None:
        """Start the coordinator's next trials for as long as there is room, so that no resource stays idle."""
        while True:
            with self.recorder.lock:
                has_room = self._places.has_room
                trial = self._coordinator.next_trial() if has_room else None
                if has_room:
                    self._may_have_more_trials = trial is not None
                if trial is None:
                    return
                request = self._capacity.request_of(trial)
            self._backend.start(self._supervisors.add(trial, request))

    def _reap(self, ended: Ended) -> None:
        """Free the slot of a supervisor that has ended, and let the coordinator decide what becomes of its trial.

        A slot that was given up earlier, as when its wait for resources ran out, has been dealt with already.
        """
        slot, trial = ended.slot, ended.slot.trial
        self._places.held.forget(slot)
        if not self._supervisors.holds(slot):
            return
        self._supervisors.remove(slot)
        self._may_have_more_trials = True
        with self.recorder.lock:
            if slot.lease and slot.lease.place is not None and trial.status in ("completed", "pruned", "paused"):
                self._hardware.ended_well(trial.id, slot.lease.place)
            self._capacity.gpu_need.note(trial)
            if ended.error:
                self._coordinator.lost(trial, "crashed", f"its supervisor failed: {ended.error}", ended.stack)
            elif ended.is_lost:
                self._coordinator.lost(trial, "node_lost", slot.loss_message())
            else:
                self._coordinator.returned(trial)
        if trial.is_final:
            self.recorder.folder.make_the_folders_of(trial.id)
        if trial.is_final and (warning := self._disk.warning_after(trial, self._coordinator.trials_left)):
            self.recorder.append(Warned(None, "disk", warning))

    def _on_an_unfit_node(self, problem: Problem) -> None:
        """Act on a node that cannot run trials. Ray would go on placing them there, so on a cluster the search ends."""
        message = f"{problem.message}; {problem.fix}"
        if self.plan.placement.takes_workers:  # That worker leaves by itself.
            self.recorder.append(Warned(None, "unfit_worker", message))
        else:
            self._coordinator.end_early(Ending("aborted", "unfit_node", message))

    def _watch_the_supervisors(self) -> None:
        """Kill frozen supervisors, and learn whether running trials use their GPUs."""
        backend, supervisors = self._backend, self._supervisors
        for slot in supervisors.give_up_frozen_ones(backend.has_a_supervisor):
            backend.kill(slot)
        with self.recorder.lock:
            for slot in supervisors.slots.values():
                self._capacity.gpu_need.note(slot.trial)

    def _write_the_live_status(self) -> None:
        nodes = self._backend.nodes() if self._backend.has_other_nodes else ()
        self._live_status.update(self._supervisors.server.vitals(), nodes, self._demand)

    def _demand(self) -> Demand:
        """Return what the process that launches workers must know in order to start and dismiss them."""
        if self._coordinator.early_ending or not self.plan.placement.takes_workers:
            return Demand()
        capacity, slots, nodes = self._capacity, self._supervisors.slots, self._backend.nodes()
        bad_nodes = [node for node in nodes if capacity.is_used_up_by(node, self._hardware.set_aside)]
        return Demand(
            lacks_machines=capacity.lacks_machines(len(slots), self._may_have_more_trials),
            is_starting_a_trial=bool(slots.keys() - self._supervisors.server.vitals().keys()),
            has_a_fitting_machine=any(capacity.holds_a_trial(node) for node in nodes if node not in bad_nodes),
            too_small=[node.launch for node in nodes if node.launch and not capacity.holds_a_trial(node)],
            set_aside=[node.launch for node in bad_nodes if node.launch],
        )

    def _watch_the_queue(self) -> None:
        """End the search if no trial has been given its resources for too long, and warn of that beforehand."""
        supervisors, has_other_nodes = self._supervisors, self._backend.has_other_nodes
        settings = self._coordinator.experiment.ray
        usual_wait = WAIT_ON_A_CLUSTER if has_other_nodes else _WAIT_ON_ONE_MACHINE
        wait = settings.wait or (WAIT_IN_A_QUEUE if settings.launch_commands else usual_wait)
        warn_after = min(_SECONDS_BEFORE_A_WARNING, wait / 2)
        if supervisors.unplaced_for > wait:
            waiting = list(supervisors.slots.values())
            for slot in waiting:
                supervisors.remove(slot)
            with self.recorder.lock:
                self._coordinator.unschedulable([slot.trial for slot in waiting], nothing_placed(wait))
        elif supervisors.unplaced_for > warn_after and has_other_nodes and not self._has_warned_of_the_wait:
            self._has_warned_of_the_wait = True
            takes_workers = self.plan.placement.takes_workers
            fix = "run `tunekit worker` on a machine that has them" if takes_workers else "free or add some"
            if settings.launch_commands:
                fix = "a launched worker must join, and `tunekit status` shows those that wait"
            message = f"{nothing_placed(warn_after)}; {fix}, or the search ends after {format_duration(wait)}"
            self.recorder.append(Warned(None, "unplaced", message))

    def _interrupt(self, ending: Ending) -> None:
        """Tell the supervisors to stop their trials, once for each ending, and set the time at which they are killed.

        A search that has finished gives them the time of a shutdown. Any other must end within seconds, unless trials
        are saving after SIGTERM.
        """
        if ending == self._interrupted_for:
            return
        self._interrupted_for = ending
        seconds = self._coordinator.experiment.watchdog.shutdown
        if ending.state != "finished":
            seconds = min(seconds, INTERRUPT_SECONDS)
        longest = max(seconds, ending.seconds_to_save) + _SECONDS_TO_KILL
        self._give_up_at = min(self._give_up_at, self._supervisors.clock.now() + longest)
        self._supervisors.server.interrupt(Interrupt(seconds, ending.seconds_to_save))

    @property
    def _has_trials_to_wait_for(self) -> bool:
        """Whether the loop must go on. After an early ending, it waits only for trials that began, and not for ever."""
        slots = self._supervisors.slots.values()
        if not self._coordinator.early_ending:
            return bool(slots) or self._places.waits_for_hardware
        have_begun = any(slot.lease for slot in slots)
        return have_begun and self._supervisors.clock.now() <= self._give_up_at

    def _serve_requests(self) -> None:
        """Answer `tunekit add`, `set` and `stop`. They come as files, which are not worth looking for in every turn."""
        if self._next_requests.passed:
            self._next_requests = Deadline(_SECONDS_BETWEEN_REQUESTS)
            requests.serve(self.recorder.folder, self._carry_out)

    def _carry_out(self, verb: str, argument: Any) -> str:
        """Carry out `tunekit add`, `stop` or `set`, and return the answer for the user."""
        coordinator, capacity = self._coordinator, self._capacity
        self._may_have_more_trials = True
        with self.recorder.lock:
            if verb == "add":
                return coordinator.add(argument)
            if verb == "stop":
                return coordinator.stop(argument)
            answer = coordinator.change(argument)
        self._supervisors.server.replace_rules(self.plan.rules.as_set_in(coordinator.experiment))
        capacity.wanted = coordinator.experiment.concurrency
        if (capacity.wanted or 0) > capacity.trials:
            answer += f" The resources allow {capacity.trials} at once."
        return answer
