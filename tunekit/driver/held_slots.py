"""Keep Ray from placing trials on hardware that they are to stay away from.

Ray cannot be told to leave out one GPU. So a supervisor that has given its trial back stays alive and idle, and its
reservation fills the place. It is killed once its trial runs elsewhere, or else at the end of the search's phase.
"""

from collections.abc import Callable

from tunekit.driver.supervisors import Request, Slot
from tunekit.scheduling.hardware import Hardware


class HeldSlots:
    def __init__(self, hardware: Hardware, kill: Callable[[Slot], None]) -> None:
        self._hardware, self._kill = hardware, kill
        self._slots: list[Slot] = []

    @property
    def requests(self) -> list[Request]:
        return [slot.request for slot in self._slots]

    def add(self, slot: Slot) -> None:
        self._slots.append(slot)

    def forget(self, slot: Slot) -> None:
        """Stop counting a slot whose supervisor has ended, as when its node has left."""
        if slot in self._slots:
            self._slots.remove(slot)

    def release_unneeded(self) -> None:
        """Free the slots that keep no trial from a place any more."""
        for slot in list(self._slots):
            assert slot.lease
            if slot.trial.is_final:
                self._hardware.stop_avoiding(slot.trial.id)
            if self._hardware.usable(slot.trial.id, slot.lease.places):
                self._release(slot)

    def make_room(self) -> bool:
        """Free the slots of the trial that was sent away last, as nothing else can run. Return whether there were any.

        A place that is set aside is never freed.
        """
        for slot in reversed(self._slots):
            assert slot.lease
            if any(place not in self._hardware.set_aside for place in slot.lease.places):
                self._hardware.stop_avoiding(slot.trial.id)
                self.release_unneeded()
                return True
        return False

    def release_all(self) -> None:
        for slot in list(self._slots):
            self._release(slot)

    def _release(self, slot: Slot) -> None:
        self._slots.remove(slot)
        self._kill(slot)
