"""Keep trials off bad hardware, and end the search if no good place is left. Hold the recorder's lock for each call."""

from collections.abc import Callable

from tunekit.driver.capacity import Capacity
from tunekit.driver.held_slots import HeldSlots
from tunekit.driver.supervisors import WAIT_IN_A_QUEUE, WAIT_ON_A_CLUSTER, Slot, Supervisors
from tunekit.scheduling.coordinator import Coordinator
from tunekit.scheduling.endings import hardware_ending
from tunekit.scheduling.hardware import Hardware

_WAIT_FOR_ANOTHER_PLACE = 30.0


class Places:
    def __init__(
        self,
        coordinator: Coordinator,
        supervisors: Supervisors,
        capacity: Capacity,
        hardware: Hardware,
        kill: Callable[[Slot], None],
        may_gain_nodes: bool,
    ) -> None:
        self.held = HeldSlots(hardware, kill)
        self._coordinator, self._supervisors, self._capacity = coordinator, supervisors, capacity
        self._hardware, self._may_gain_nodes = hardware, may_gain_nodes
        self._waiting_since: float | None = None

    @property
    def waits_for_hardware(self) -> bool:
        """Whether there are trials to run, and all the hardware is set aside."""
        return self._waiting_since is not None

    @property
    def has_room(self) -> bool:
        """Whether another trial could start beside the running ones and the held slots."""
        requests = [slot.request for slot in self._supervisors.slots.values()]
        return self._capacity.has_room_beside(requests, self.held.requests)

    def take_back_trials_that_move(self) -> bool:
        """Queue the trials that are to run elsewhere, and return whether there were any.

        Their slots are held, so that Ray does not put them back where they were.
        """
        given_back = [slot for slot in self._supervisors.slots.values() if slot.lease and slot.lease.is_given_back]
        for slot in given_back:
            self._supervisors.remove(slot)
            self.held.add(slot)
            self._coordinator.moved(slot.trial)
        return bool(given_back)

    def look_for_a_good_one(self) -> bool:
        """Tell whether trials may start. If there is work and no place for it, wait for one or abort the search."""
        self._free_held_slots()
        slots, is_all_set_aside = self._supervisors.slots, self._hardware.is_all_set_aside
        # The held slots may have taken all the cores, although a good GPU is left.
        is_full_of_held_slots = bool(self.held.requests) and not slots and not self.has_room
        is_idle = not any(slot.lease for slot in slots.values())
        has_work = self._coordinator.has_work or bool(slots)
        if has_work and (is_full_of_held_slots or (is_all_set_aside and is_idle)):
            self._wait_or_abort()
            return False
        self._waiting_since = None
        return not is_all_set_aside

    def _free_held_slots(self) -> None:
        """Free those that are no longer needed. A trial that finds no other place may also use its old one again."""
        self.held.release_unneeded()
        if self._supervisors.unplaced_for > _WAIT_FOR_ANOTHER_PLACE:
            self.held.make_room()
        while not self._supervisors.slots and not self.has_room:
            if not self.held.make_room():
                return

    def _wait_or_abort(self) -> None:
        """Abort the search, which has no place left. Where further nodes may come, it first waits for them."""
        now = self._supervisors.clock.now()
        if self._waiting_since is None:
            self._waiting_since = now
        settings = self._coordinator.experiment.ray
        wait = settings.wait or (WAIT_IN_A_QUEUE if settings.launch_commands else WAIT_ON_A_CLUSTER)
        if not self._may_gain_nodes or now - self._waiting_since > wait:
            self._coordinator.end_early(hardware_ending(self._hardware.set_aside))
