"""A supervisor's connection to whoever decides about its trial."""

from dataclasses import dataclass

from tunekit.model.events import Decision, Event
from tunekit.model.limits import TrialLimits
from tunekit.model.place import Place
from tunekit.model.timings import LearnedTimings
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.plan import Rules
from tunekit.store.live import Vitals
from tunekit.system.wire import Readable

INTERRUPT_SECONDS = 3.0
_RESTARTS_ON_THE_SAME_HARDWARE = 2


@dataclass(frozen=True)
class Interrupt:
    seconds: float = INTERRUPT_SECONDS
    """How long the trial may take to end."""
    seconds_to_save: float = 0.0
    """How long it may take if it is on its way to a checkpoint."""
    prunes: bool = False
    """Whether only this trial is to stop, for good."""


class Uplink:
    """This class serves a trial that runs without a driver, as in `tunekit check`. `DriverUplink` serves a search's."""

    def __init__(self) -> None:
        self.timings = LearnedTimings()
        self.interrupt: Interrupt | None = None
        self.rules: Rules | None = None
        """The driver's latest rules, which take the place of the plan's."""
        self.is_preempted = False
        """Whether the supervisor itself got SIGTERM, as then the trial's processes probably did too."""
        self.can_move = False
        """Whether a driver can give the trial another place."""
        self.has_given_back = False
        """Whether the trial has gone back to the driver, to run elsewhere."""

    def sources(self) -> list[Readable]:
        """Return what becomes readable when `listen` has something to do."""
        return []

    def listen(self) -> None:
        """Bring `timings`, `rules` and `interrupt` up to date, without waiting."""

    def send(self, event: Event) -> None:
        """Have the event written to the journal, without waiting."""

    def heartbeat(self, vitals: Vitals | None = None) -> None:
        """Show that the supervisor is alive, and `listen`."""

    def ask(self, trial: TrialRecord, limits: TrialLimits) -> Decision:
        """Return what the trial does next, once the journal has all events. Without a driver, `limits` decide."""
        return limits.decide(trial)

    def retries_left(self, trial: TrialRecord, limits: TrialLimits) -> int:
        return limits.retries_left(trial)

    def usable_places(self, places: list[Place]) -> list[Place]:
        """Return those of the places at which the next attempt may run."""
        return places

    def restarts_after_a_hardware_error(self, trial: TrialRecord) -> bool:
        """Tell whether the trial goes on. Without a driver there is no other place, so it soon fails."""
        return sum(incident.cause == "hardware" for incident in trial.incidents) < _RESTARTS_ON_THE_SAME_HARDWARE

    def moves_after_a_failure(self, may_be_the_machines: bool, signature: str) -> bool:
        """Tell whether a trial that is about to fail is first tried elsewhere."""
        return False

    def give_back(self) -> None:
        """Have the driver find the trial another supervisor."""

    def ask_for_gpu(self, node: str, devices: tuple[str, ...], alone: bool) -> str | None:
        """Return one of these devices for the next attempt, or `None` if it must wait."""
        return devices[0]

    def close(self) -> None:
        """End the connection."""
