"""What is known of a trial's attempts: how many there were, when they ran, and with which code."""

from dataclasses import dataclass, field

from tunekit.model.events import AttemptEnded, AttemptStarted
from tunekit.model.gpu_load import GpuLoad


@dataclass
class AttemptLog:
    count: int = 0
    retries_used: int = 0
    seconds: float = 0.0
    """The running time of all attempts. During one, each report adds its own."""
    import_seconds: float = 0.0
    """The part of that time which went into imports that `import_once` could have spared."""
    spans: dict[int, tuple[float, float | None]] = field(default_factory=dict)
    """When each attempt began and ended."""
    code: dict[int, str | None] = field(default_factory=dict)
    """The digest of the code that each attempt ran, if that was recorded. A fork has its parent's as attempt 0."""
    command: list[str] = field(default_factory=list)
    """A program's words in the latest attempt."""
    summary: dict[str, float] = field(default_factory=dict)
    """The summary metrics that the latest attempt has given itself. Only these outlast a rewind."""
    gpu_memory: int | None = None
    """The most that the latest attempt has held, if that is known."""
    gpu_load: GpuLoad | None = None
    """That of the latest attempt for which it was measured."""
    last_report: float | None = None
    """The time of the latest report."""
    last_heard: float = 0.0
    """The time of the trial's latest event."""
    _seconds_of_earlier_attempts: float = 0.0

    @property
    def last_code(self) -> str | None:
        return self.code.get(self.count)

    def start(self, event: AttemptStarted) -> None:
        # An attempt that was killed with the search has no event for its end.
        self._end_span(event.attempt - 1, self.last_heard)
        self.count, self.command, self.summary = event.attempt, event.command, {}
        self._seconds_of_earlier_attempts = self.seconds
        self.spans[event.attempt] = (event.time, None)

    def end(self, event: AttemptEnded) -> None:
        self.seconds = self._seconds_of_earlier_attempts + event.seconds
        self.import_seconds += event.import_seconds
        if event.gpu_load:
            self.gpu_load = GpuLoad(*event.gpu_load)
        self._end_span(event.attempt, event.time)

    def _end_span(self, attempt: int, time: float) -> None:
        if attempt in self.spans and self.spans[attempt][1] is None:
            self.spans[attempt] = (self.spans[attempt][0], time)
