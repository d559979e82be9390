"""Measure one attempt's progress and resources, and compare them with the limits."""

import socket
from collections.abc import Callable
from dataclasses import replace

from tunekit.spec.events import Event, Measured, Position, Warned
from tunekit.store.live import Vitals
from tunekit.store.records import TrialRecord
from tunekit.supervision import findings
from tunekit.supervision.findings import Finding
from tunekit.supervision.plan import Plan
from tunekit.supervision.process.attempt import Attempt
from tunekit.supervision.process.usage import MemoryMeter, MemoryUse, Usage, UsageMeter
from tunekit.system import machine
from tunekit.training.protocol import NO_MORE_TURNS
from tunekit.watchdog.diagnoses import STOPPED
from tunekit.watchdog.limits import Pace
from tunekit.watchdog.memory import LeakWatch
from tunekit.watchdog.watch import WARN_AT, Watch

_SAMPLE_SECONDS = 0.5
_RECORD_SECONDS = 10.0
_MOST_WARNINGS = 3
_SAMPLES_OF_AN_IDLE_GPU = 20
# Left to the rest of the machine, so that a trial is stopped before the kernel picks a victim.
_MEMORY_RESERVE = 0.05


class Observer:
    def __init__(
        self, plan: Plan, record: TrialRecord, attempt: Attempt, emit: Callable[[Event], None], now: float
    ) -> None:
        self.watch = Watch(plan.rules.watchdog, Pace.of(record, {}), now, record.retries_used, record.seconds)
        self.leak = LeakWatch()
        self.usage = Usage()
        self.memory = MemoryUse()
        self.turns = 0
        """Of the attempt's loop."""
        self._plan = plan
        self._record = record
        self._attempt = attempt
        self._emit = emit
        self._usage_meter = UsageMeter(now, plan.placement.gpu)
        self._memory_meter = MemoryMeter(plan.placement.ranks)
        self._beats = (0, 0)
        self._pids: list[int] = []
        self._next_sample = now + _SAMPLE_SECONDS
        self._next_record = now
        self._warnings = 0
        self._has_warned = self._gpu_was_used = False
        self._samples = 0
        self._memory_limit = float("inf")

    def count_beats(self, now: float) -> None:
        beats = self._attempt.beats()
        if beats != self._beats:
            self.watch.progress(now, steps=max(beats[0] - self._beats[0], 0))
            self._beats = beats
        if self.turns < (turns := self._attempt.turns()) < NO_MORE_TURNS:
            self.turns = turns
            if self._record.unit == "step":
                self.watch.advanced(now)

    def sample(self, now: float) -> bool:
        """Whether it was time for a new sample."""
        if now < self._next_sample:
            return False
        self._next_sample = now + _SAMPLE_SECONDS
        tree = self._attempt.processes()
        self._pids = [process.pid for process in tree]
        self.usage = self._usage_meter.sample(tree, now)
        self._memory_limit = self.memory_limit()
        self.memory = self._memory_meter.sample(tree, self._memory_limit)
        self.leak.sample(self.memory.total)
        if self.usage.busy:
            self.watch.busy(now)
        self._gpu_was_used |= self.usage.gpu != 0
        self._samples += 1
        self._record_usage(now)
        return True

    def judge(self, now: float) -> Finding | None:
        """A finding if a limit is passed; before that, a warning with the stack."""
        if finding := self._judge_memory():
            return finding.at(self._attempt.stacks())
        reading = self.watch.reading(now)
        if reading.fraction < WARN_AT:
            self._has_warned = False
            return None
        if reading.fraction < 1 and (self._has_warned or self._warnings >= _MOST_WARNINGS):
            return None
        if reading.fraction < 1 and reading.setting == "trial.allow":
            return None
        stacks = self._attempt.stacks()
        finding = findings.over_limit(reading, self.watch, self.usage, now, self._record.unit).at(stacks)
        if needs := self._attempt.host.unmet_needs():
            fix = "Reserve them under `resources.extra`, or in a Tuner's PlacementGroupFactory."
            finding = replace(finding, message=f"{finding.message}; {needs}", fix=fix, action="fail")
            if reading.fraction >= 1:
                return finding
        if reading.fraction >= 1:
            known = STOPPED if self.usage.stopped else stacks.diagnosis()
            return finding.diagnosed(known if finding.cause == "hung" else None)
        self._has_warned, self._warnings = True, self._warnings + 1
        where = f", at {finding.location}" if finding.location else ""
        self._emit(Warned(self._record.id, f"nearly_{finding.cause}", finding.message + where, finding.stack))
        return None

    @property
    def gpu_is_idle(self) -> bool:
        return not self._gpu_was_used and self._samples >= _SAMPLES_OF_AN_IDLE_GPU

    def measure_at_boundary(self, now: float) -> None:
        tree = self._attempt.processes()
        self.memory = self._memory_meter.sample(tree, self._memory_limit)
        self.leak.boundary(self.memory.total)
        if not self._samples and now >= self._next_record:
            self.usage = self._usage_meter.sample(tree, now)
            self._record_usage(now)

    def memory_limit(self) -> int:
        """The user's limit, or else what the trial has plus what is still free."""
        if limit := self._plan.rules.watchdog.memory or self._plan.placement.memory:
            return limit
        memory = machine.memory()
        room = self.memory.total + memory.free - _MEMORY_RESERVE * memory.total
        # When memory runs short, a trial within its fair share must not be stopped because another has grown.
        return int(max(room, memory.total * (1 - _MEMORY_RESERVE) / (self._plan.placement.neighbours + 1)))

    def vitals(self, epoch: int, position: Position, now: float) -> Vitals:
        return Vitals(
            self.watch.phase,
            epoch,
            silent_for=round(self.watch.silent_for(now), 1),
            limit=round(self.watch.reading(now).limit, 1),
            cpu=round(self.usage.cpu, 2),
            memory=self.memory.total,
            host=socket.gethostname(),
            scratch=str(self._attempt.folder.path),
            pids=self._pids,
            position=position,
        )

    def evidence(self) -> dict[str, float]:
        gpu = {} if self.usage.gpu is None else {"gpu": self.usage.gpu}
        return {"cpu": round(self.usage.cpu, 2), "io": round(self.usage.io), "memory": self.memory.total, **gpu}

    def out_of_memory(self, limit: int) -> Finding:
        return findings.out_of_memory(self.memory, limit, self.leak.rate, self._record.unit)

    def _record_usage(self, now: float) -> None:
        if now >= self._next_record:
            self._next_record = now + _RECORD_SECONDS
            self._emit(Measured(self._record.id, round(self.usage.cpu, 2), self.memory.total, self.usage.gpu))

    def _judge_memory(self) -> Finding | None:
        if self.memory.total <= self._memory_limit:
            return None
        self.memory = self._memory_meter.sample(self._attempt.processes(), self._memory_limit, exact=True)
        limit = self.memory_limit()
        return self.out_of_memory(limit) if self.memory.total > limit else None
