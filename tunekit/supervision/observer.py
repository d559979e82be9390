"""Measure one attempt's progress and resources, and compare them with the limits."""

import math
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from tunekit.attempts.activity import ActivityMeter
from tunekit.attempts.attempt import Attempt, Beats
from tunekit.attempts.stacks import Stacks
from tunekit.attempts.step_profile import StepProfile
from tunekit.attempts.usage import MemoryMeter, MemoryUse, Usage, UsageMeter
from tunekit.model.events import Event, Measured, Position, SilenceEnded, Warned
from tunekit.model.gpu_load import GpuLoad
from tunekit.model.timings import LearnedTimings
from tunekit.model.trial_record import TrialRecord
from tunekit.protocol.attempt import NO_MORE_TURNS
from tunekit.protocol.plan import Plan
from tunekit.store.live import Vitals
from tunekit.supervision import findings
from tunekit.system import gpus, machine
from tunekit.watchdog.diagnoses import STOPPED
from tunekit.watchdog.finding import Finding
from tunekit.watchdog.limits import Pace
from tunekit.watchdog.memory import LeakWatch
from tunekit.watchdog.watch import WARN_AT, Reading, Watch

_SAMPLE_SECONDS = 0.5
_RECORD_SECONDS = 10.0
_MOST_WARNINGS = 3
_MOST_GPU_READINGS = 2000
_SAMPLES_OF_AN_IDLE_GPU = 20
# Left to the rest of the machine, so that a trial is stopped before the kernel picks a victim.
_MEMORY_RESERVE = 0.05


class Observer:
    def __init__(
        self, plan: Plan, record: TrialRecord, attempt: Attempt, emit: Callable[[Event], None], now: float
    ) -> None:
        self.watch = Watch(
            plan.rules.watchdog, Pace.of(record, LearnedTimings()), now, record.attempt_log.retries_used, record.seconds
        )
        self.leak = LeakWatch()
        self.usage = Usage()
        self.memory = MemoryUse()
        self.turns = 0
        """The turns that the attempt's loop has finished."""
        self.gpu_loads: deque[GpuLoad] = deque(maxlen=_MOST_GPU_READINGS)
        """The latest readings of its GPU since it began to train."""
        self._plan = plan
        self._record = record
        self._attempt = attempt
        self._emit = emit
        self._usage_meter = UsageMeter(now)
        self._memory_meter = MemoryMeter(plan.placement.ranks)
        self._activity, self._profile = ActivityMeter(attempt.files, attempt.workdir), StepProfile(attempt.folder)
        self._beats, self._lines = Beats(), 0
        self._located_at, self._first_position = now, record.position
        self._is_compiling = self._is_storing = False
        self._pids: list[int] = []
        self._next_sample = now + _SAMPLE_SECONDS
        self._next_record = now
        self._warnings = 0
        self._warned_at = -math.inf
        self._gpu_was_used = self._has_scored = False
        self._gpu: gpus.GpuUse | None = None
        self._gpu_peak: int | None = None
        self._samples = self._peak = 0
        self._memory_limit = float("inf")

    def follow(self, plan: Plan) -> None:
        self._plan, self.watch.settings = plan, plan.rules.watchdog

    def count_beats(self, now: float) -> None:
        """Tell the watchdog of the steps, turns and lines of output since the last call.

        Steps and turns are counted in shared memory, so that they cost no message. Silences that have ended well go
        to the journal, where they raise the limits of other trials.
        """
        watch, before, self._beats = self.watch, self._beats, self._attempt.beats()
        new = Beats(*(max(count - earlier, 0) for count, earlier in zip(self._beats, before, strict=True)))
        if new.steps or new.forward_calls or new.heartbeats:
            watch.progress(now, steps=new.steps, beats=new.heartbeats)
        if new.background:
            watch.busy(now)
        if self.turns < (turns := self._attempt.turns()) < NO_MORE_TURNS:
            if self._record.unit == "step":
                watch.advanced(now, beats=turns - self.turns)
            self.turns = turns
        if lines := self._attempt.lines - self._lines:
            self._lines += lines
            watch.alive(now, lines * self._attempt.paces_by_output)
        while watch.observed_silences:
            self._emit(SilenceEnded(self._record.id, *watch.observed_silences.pop()))

    def sample(self, now: float) -> bool:
        """Measure the attempt's processes, and return true, if it is time for that."""
        if now < self._next_sample:
            return False
        self._next_sample = now + _SAMPLE_SECONDS
        tree = self._attempt.processes()
        self._pids = [process.pid for process in tree]
        self.usage = self._usage_meter.sample(tree, now, self._read_gpu(now))
        self._memory_limit = self.memory_limit()
        self.memory = self._memory_meter.sample(tree, self._memory_limit)
        self.leak.sample(self.memory.total)
        self._peak = max(self._peak, self.memory.total)
        self._look_for_life(now)
        self._gpu_was_used |= self.usage.gpu != 0
        if (self._beats.steps or self._has_scored) and self._gpu and self._gpu.shares:
            self.gpu_loads.append(GpuLoad(*self._gpu.shares))
        self._samples += 1
        self._record_usage(now)
        return True

    def judge(self, now: float) -> Finding | None:
        """Return a finding if a limit is passed. Before that, warn once with the stack.

        In a silence, stacks are taken now and then, as the limit depends on where the attempt is. One that waits for
        resources which it has not reserved fails without a retry, since that would wait too.
        """
        if finding := self._judge_memory():
            return findings.located(finding, self._attempt.stacks())
        watch = self.watch
        reading, interval = watch.reading(now), watch.seconds_between_stacks
        if interval and (now - max(watch.silence.began, self._located_at) >= interval or reading.fraction >= 1):
            self._locate(now, interval)
            reading = watch.reading(now)
        if reading.fraction < 1 and not self._deserves_a_warning(reading, now):
            return None
        stacks = self._attempt.stacks()
        finding = findings.located(findings.over_limit(reading, watch, self.usage, now, self._record.unit), stacks)
        if needs := self._attempt.host.unmet_needs():
            fix = "Reserve them under `resources.extra`, or in a Tuner's PlacementGroupFactory."
            finding = replace(finding, message=f"{finding.message}; {needs}", fix=fix, action="fail")
        if reading.fraction < 1:
            self._warn_of(finding, now)
            return None
        return finding if needs else self._diagnosed(finding, stacks)

    def _warn_of(self, finding: Finding, now: float) -> None:
        """Warn that a limit is near, with the stuck line, so that the user can act before the kill."""
        self._warned_at, self._warnings = now, self._warnings + 1
        where = f", at {finding.location}" if finding.location else ""
        self._emit(Warned(self._record.id, f"nearly_{finding.cause}", finding.message + where, finding.stack))

    def _diagnosed(self, finding: Finding, stacks: Stacks) -> Finding:
        """Add what the stacks show: that real work after the loop is cut short, and a known reason for a hang.

        `is_unfinished` has the trial run again, as it may not have saved or tested its model yet. A hang in a `finally`
        block is only clean-up, so the result stands.
        """
        if self.watch.phase == "finishing" and not stacks.is_in_a_finally_block:
            finding = replace(finding, is_unfinished=True)
        if finding.cause != "hung":
            return finding
        return finding.diagnosed(STOPPED if self.usage.stopped else stacks.diagnosis())

    @property
    def gpu_is_idle(self) -> bool:
        """Whether a GPU that the trial has asked for, or holds memory on, has long done nothing.

        That usually means that the model was never moved there, so the user is warned.
        """
        is_wanted = self._gpu_peak or self._plan.placement.gpu_rule != "auto"
        return bool(is_wanted) and not self._gpu_was_used and self._samples >= _SAMPLES_OF_AN_IDLE_GPU

    def note_score(self, now: float) -> None:
        """Look at the GPU at the first score, by when a trial has shown whether it uses it.

        Under `gpu: auto`, that decides whether later trials get one.
        """
        if self._plan.placement.gpu and not self._has_scored:
            self._has_scored, self._pids = True, [process.pid for process in self._attempt.processes()]
            self._read_gpu(now)

    def measure_at_boundary(self, now: float) -> None:
        """Measure the memory between two epochs, where a leak shows without the noise of a step.

        A quick trial may end before its first sample, so its use is recorded here too.
        """
        tree = self._attempt.processes()
        self.memory = self._memory_meter.sample(tree, self._memory_limit)
        self.leak.boundary(self.memory.total)
        if not self._samples and now >= self._next_record:
            self.usage = self._usage_meter.sample(tree, now, self.usage.gpu)
            self._record_usage(now)

    def memory_limit(self) -> int:
        """Return the user's limit, or else what the trial has plus what is still free."""
        if limit := self.watch.settings.memory or self._plan.placement.memory:
            return limit
        memory = machine.memory()
        room = self.memory.total + memory.free - _MEMORY_RESERVE * memory.total
        # When memory runs short, a trial within its fair share must not be stopped because another has grown.
        return int(max(room, memory.total * (1 - _MEMORY_RESERVE) / (self._plan.neighbours + 1)))

    def headroom(self) -> int:
        """Return what the trial can add to its peak within its limit and its share of what is free.

        A save in the background needs that room for its copy of the state.
        """
        memory = machine.memory()
        share = (memory.free - _MEMORY_RESERVE * memory.total) / self._plan.neighbours
        peak = max(self._peak, self.memory.total)
        return int(min(self.memory_limit() - peak, share - (peak - self.memory.total)))

    def vitals(self, epoch: int, position: Position, now: float) -> Vitals:
        """Return how the attempt is right now, for the displays and for sharing out GPUs."""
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
            steps=self._beats.steps or self.turns or position - self._first_position,
            node=self._plan.placement.node,
            gpu_memory=self._gpu_peak or 0,
            gpu_size=self._gpu.size if self._gpu else 0,
            gpu_free=self._gpu.free if self._gpu else None,
        )

    def evidence(self) -> dict[str, float]:
        gpu = {} if self.usage.gpu is None else {"gpu": self.usage.gpu}
        return {"cpu": round(self.usage.cpu, 2), "io": round(self.usage.io), "memory": self.memory.total, **gpu}

    def out_of_memory(self, limit: int) -> Finding:
        return findings.out_of_memory(self.memory, limit, self.leak.rate, self._record.unit)

    def _look_for_life(self, now: float) -> None:
        """Tell the watchdog of work that is no step: traffic, growing files, a compilation, or only a busy CPU."""
        watch, silence = self.watch, self.watch.silence
        expects_chatter = silence.is_in_a_step or self._plan.placement.nested or self._plan.placement.ranks > 1
        is_at_work = self._located_at > silence.began and (self._is_storing or (self._is_compiling and self.usage.busy))
        has_moved = self._activity.has_moved(self._pids, silence.began, now, expects_chatter)
        if has_moved or is_at_work or self.usage.moves_data:
            watch.alive(now)
        elif self.usage.busy:
            watch.busy(now)

    def _locate(self, now: float, interval: float) -> None:
        """Find out from the stacks where the silence is, since the limit inside a step is tighter than elsewhere.

        A program that shows no steps has its usual step learned from stacks that are taken while it prints.
        """
        watch, profile = self.watch, self._profile
        profile.read()
        stacks = self._attempt.stacks_of(profile.pids)
        if watch.is_paced_by_output and now - watch.silence.alive < interval / 4:
            profile.sample(stacks)
        is_in_a_step = profile.covers_by_samples(stacks) if watch.is_paced_by_output else profile.covers(stacks)
        self._located_at, self._is_compiling, self._is_storing = now, stacks.is_compiling, stacks.is_waiting_for_storage
        # A compilation happens at a step's own line, and says nothing of how long that may take.
        watch.silence.locate(stacks.location() + " (compiling)" * stacks.is_compiling, is_in_a_step, now)

    def _deserves_a_warning(self, reading: Reading, now: float) -> bool:
        """Tell whether to warn that a limit is near: once for each silence or overlong epoch, and a few times at most.

        Inside `trial.allow` the user expects the silence, so there is no warning.
        """
        is_new = self._warned_at < (self.watch.silence.began if reading.cause == "hung" else now - reading.elapsed)
        is_near = reading.fraction >= WARN_AT or self.watch.is_unusual(now)
        return is_new and is_near and self._warnings < _MOST_WARNINGS and reading.setting != "trial.allow"

    def _record_usage(self, now: float) -> None:
        """Record the use of CPU, memory and GPU, but only now and then, so that the journal stays small."""
        if now >= self._next_record:
            self._next_record = now + _RECORD_SECONDS
            use = round(self.usage.cpu, 2), self.memory.total, self.usage.gpu, self._gpu_peak
            self._emit(Measured(self._record.id, *use))

    def _read_gpu(self, now: float) -> float | None:
        """Return the GPU's utilization. The first sight of whether the trial uses it is recorded at once.

        Under `gpu: auto`, the driver needs that to decide whether the next trial gets one.
        """
        self._gpu = gpu = gpus.use_by(self._pids) if self._plan.placement.gpu else None
        if gpu and (gpu.memory or self._has_scored):
            before, self._gpu_peak = self._gpu_peak, max(self._gpu_peak or 0, gpu.memory)
            if before is None or bool(before) != bool(self._gpu_peak):
                self._next_record = now
                self._record_usage(now)
        return gpu.utilization if gpu else None

    def _judge_memory(self) -> Finding | None:
        """The usual sample is only an estimate, so a trial is stopped only after an exact one."""
        if self.memory.total <= self._memory_limit:
            return None
        self.memory = self._memory_meter.sample(self._attempt.processes(), self._memory_limit, exact=True)
        limit = self.memory_limit()
        return self.out_of_memory(limit) if self.memory.total > limit else None
