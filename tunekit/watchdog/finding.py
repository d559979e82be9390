"""A finding is a fault of one attempt, before the supervisor has decided what follows from it."""

from dataclasses import dataclass, field, replace

from tunekit.model.events import Action, Cause, Need, SearchFault
from tunekit.watchdog.diagnoses import Diagnosis


@dataclass(frozen=True)
class Finding:
    cause: Cause
    message: str
    fix: str = ""
    location: str = ""
    """The line of the user's own code at which it happened."""
    stack: str = ""
    evidence: dict[str, float] = field(default_factory=dict)
    """Measurements that are shown with the incident."""
    action: Action | None = None
    """This is set if the action is not the usual one for the cause."""
    kind: str = ""
    """What trials must share, besides cause and line, to have failed alike."""
    ends_search: SearchFault | None = None
    diagnosis: Diagnosis | None = None
    error_type: str = ""
    """The name of the exception's class, if the code has raised one."""
    need: Need | None = None
    is_over_its_own_limit: bool = False
    """Whether the watchdog has stopped it at its memory limit, so that no neighbour can be to blame."""
    is_unfinished: bool = False
    """Whether the watchdog has stopped real work after the loop, such as saving the model, which calls for a retry."""
    voids_the_training: bool = False
    """Whether none of the trial's reports or files may be kept."""

    @property
    def signature(self) -> str:
        """Failures that share this are alike."""
        return " | ".join([self.cause, self.kind, self.location])

    def diagnosed(self, known: Diagnosis | None) -> "Finding":
        """Return a copy with the fix and the action of a known failure, and with its cause if it has one."""
        if known is None:
            return self
        return replace(
            self,
            cause=known.cause or self.cause,
            fix=known.fix,
            action=known.action,
            ends_search=known.ends_search,
            diagnosis=known,
        )
