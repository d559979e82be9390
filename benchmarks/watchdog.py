"""How soon the watchdog's default rules find a hang, and how often they kill a healthy trial.

The real rules run against simulated trials in simulated time. docs/benchmarks.md describes the population.
"""

import argparse
import math
import random
from collections import Counter
from dataclasses import dataclass, replace
from statistics import median

from tunekit.experiment.settings import Watchdog
from tunekit.model.events import (
    AttemptEnded,
    AttemptStarted,
    Incident,
    Reported,
    SearchStarted,
    SilenceEnded,
    TrialCreated,
)
from tunekit.model.search_record import SearchRecord
from tunekit.watchdog.limits import HOUR, MINUTE, Pace
from tunekit.watchdog.watch import Watch

TRIALS_PER_SEARCH, EPOCHS = 50, 12
SAMPLE_SECONDS, RESTART_SECONDS = 0.5, 5.0
STEPS_BEFORE_A_PROFILE = 200
LENGTHS = {"1-30 s": (1, 30), "30 s-10 min": (30, 600), "10 min-1 h": (600, HOUR), "1-10 h": (HOUR, 10 * HOUR)}


@dataclass(frozen=True)
class Stretch:
    """A time without progress."""

    seconds: float
    location: str
    is_busy: bool = True
    life_every: float | None = None
    """The seconds between its signs of life."""
    backs_off: bool = False


class Killed(Exception):
    """With the reading, and how far into the stretch it reached its limit."""


class SimulatedAttempt:
    """Shows the watch what the observer would, at the moments that matter."""

    def __init__(self, record, trial):
        self.record, self.trial = record, trial
        self.watch = Watch(Watchdog(), Pace.of(trial, record.timings), 0.0, trial.attempt_log.retries_used)
        self.now = self.last_report = 0.0
        self.steps = 0

    def step(self, count, seconds):
        for share in [1] * min(count, 3) + [count - 3] * (count > 3):
            self.now += share * seconds
            self.watch.progress(self.now, steps=share)
        self.steps += count

    def stay(self, stretch):
        watch, began, located = self.watch, self.now, self.now
        end, gap = began + stretch.seconds, stretch.life_every or math.inf
        next_life = began + gap
        while self.now < end:
            stride = max(watch.seconds_between_stacks, (self.now - began) / 3)
            self.now = min(self.now + stride, end, next_life if stretch.backs_off else end)
            if stretch.is_busy:
                watch.busy(self.now)
            if self.now >= next_life:
                gap *= 2 if stretch.backs_off else 1
                if not stretch.backs_off:
                    watch.alive(max(self.now - gap, watch.silence.alive))
                watch.alive(self.now)
                next_life = self.now + gap
            if self.now - located >= watch.seconds_between_stacks - 1e-6:
                located = self.now
                is_in_a_step = stretch.location == "step" and self.steps >= STEPS_BEFORE_A_PROFILE
                watch.silence.locate(stretch.location, is_in_a_step, self.now)
            if (reading := watch.reading(self.now)).fraction >= 1:
                raise Killed(reading, self.now - began - (reading.elapsed - reading.limit))

    def end_epoch(self, epoch):
        self.watch.epoch_done(self.now)
        self.record.apply(Reported(self.trial.id, self.trial.attempts, epoch, {}, self.now - self.last_report))
        self.last_report = self.now
        self.share_silences()

    def share_silences(self):
        while self.watch.observed_silences:
            self.record.apply(SilenceEnded(self.trial.id, *self.watch.observed_silences.pop()))
        self.watch.pace = Pace.of(self.trial, self.record.timings)


@dataclass(frozen=True)
class Workload:
    epoch: float
    step: float
    has_steps: bool
    stretches: dict
    """By epoch, what happens in its middle. Those after the last epoch happen after the loop."""


def log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def unusual_stretches(rng, kind, epoch):
    """The healthy work that a watchdog is tempted to kill."""
    late, minutes = rng.randint(4, EPOCHS), log_uniform(rng, 0.5, 12) * MINUTE
    return {
        "none": {},
        "download": {late: Stretch(minutes, "download", is_busy=False, life_every=3)},
        "back-off": {late: Stretch(rng.choice([63, 127, 255]), "back-off", False, life_every=1, backs_off=True)},
        "printing metric": {late: Stretch(minutes, "metric", life_every=1)},
        "export": {EPOCHS + 1: Stretch(max(40.0, rng.uniform(0, 2) * epoch), "export", rng.random() < 0.5)},
        "first validation": {1: Stretch(min(rng.uniform(0.05, 0.5) * epoch, 2 * HOUR), "validate")},
        "recompile": {late: Stretch(minutes, "step (compiling)", life_every=SAMPLE_SECONDS)},
        "buffer refill": {late: Stretch(minutes, "step", life_every=SAMPLE_SECONDS)},
        "silent, 100 epochs": {late: Stretch(min(100 * epoch, 20 * HOUR), "judge", rng.random() < 0.5)},
    }[kind]


def workloads(rng, length, kind, has_steps=True):
    """One for each trial of a search. Its configs differ up to 50-fold in speed, as far as the length allows."""
    low, high = LENGTHS[length]
    fastest = log_uniform(rng, low, high)
    steps = max(20, round(fastest / log_uniform(rng, 0.02, 2)))
    stretches = unusual_stretches(rng, kind, fastest)
    for _ in range(TRIALS_PER_SEARCH):
        epoch = log_uniform(rng, fastest, min(50 * fastest, high))
        yield Workload(epoch, epoch / steps, has_steps, stretches)


def train(rng, attempt, workload, hang=None):
    slow_from = rng.randint(1, EPOCHS) if rng.random() < 0.2 else math.inf
    steps = round(workload.epoch / workload.step)
    for epoch in range(attempt.trial.epochs + 1, EPOCHS + 1):
        slowdown = (10 if workload.has_steps else 4) if slow_from <= epoch < slow_from + 3 and not hang else 1
        if workload.has_steps:
            attempt.stay(Stretch(workload.step * slowdown, "step"))
            attempt.step(steps // 2, workload.step * slowdown)
            if hang and attempt.steps >= hang[0]:
                attempt.stay(hang[1])
            attempt.stay(Stretch(workload.step * slowdown * min(rng.paretovariate(2.5), 4), "step"))
            attempt.step(1, 0)
        else:
            attempt.stay(Stretch(workload.epoch * slowdown * min(rng.paretovariate(2.5), 4), "epoch"))
        if stretch := workload.stretches.get(epoch):
            attempt.stay(stretch)
        if workload.has_steps:
            attempt.step(1, workload.step * slowdown)
            attempt.step(steps // 2, workload.step * slowdown)
        attempt.end_epoch(epoch)
    attempt.watch.enter("finishing", attempt.now)
    if stretch := workload.stretches.get(EPOCHS + 1):
        attempt.stay(stretch)
    attempt.watch.enter("shutdown", attempt.now)
    attempt.share_silences()
    attempt.record.apply(AttemptEnded(attempt.trial.id, 1, attempt.now, attempt.watch.spans))


def searches(rng, trials, **population):
    for _ in range(trials // TRIALS_PER_SEARCH):
        record = SearchRecord()
        record.apply(SearchStarted({"metric": None, "mode": "min"}))
        for number, workload in enumerate(workloads(rng, **population)):
            record.apply(TrialCreated(number, {}, {}, 0))
            yield record, record.trials[number], workload


def false_kills(seed, trials, **population):
    """How many healthy trials were `killed` once, and how many `failed` as their retry was killed too."""
    rng, counts = random.Random(seed), Counter()
    for record, trial, workload in searches(rng, trials, **population):
        for fate in ("killed", "failed"):
            record.apply(AttemptStarted(trial.id, trial.attempts + 1))
            try:
                train(rng, SimulatedAttempt(record, trial), workload)
                break
            except Killed as killed:
                reading, _ = killed.args
                evidence = {"limit": reading.limit} | ({} if reading.step is None else {"step": reading.step})
                facts = {"action": "retry", "evidence": evidence, "position": trial.position}
                record.apply(Incident(trial.id, trial.attempts, "hung", trial.epochs + 1, "epoch", "", **facts))
                counts[fate] += 1
    return counts


def hang_costs(seed, trials, length, is_busy):
    """For each hang in a step: the seconds until training runs again, and that as a share of the target."""
    rng = random.Random(seed)
    floor, steps = (5 * MINUTE, 60) if is_busy else (2 * MINUTE, 30)
    for record, trial, workload in searches(rng, trials, length=length, kind="none"):
        attempt, workload = SimulatedAttempt(record, trial), replace(workload, stretches={})
        after = rng.choice([STEPS_BEFORE_A_PROFILE, max(STEPS_BEFORE_A_PROFILE, 5 * workload.epoch / workload.step)])
        try:
            train(rng, attempt, workload, (after, Stretch(math.inf, "step", is_busy)))
        except Killed as killed:
            cost = killed.args[1] + SAMPLE_SECONDS + RESTART_SECONDS
            yield cost, cost / max(floor, steps * workload.step)


KINDS = ["none", "download", "back-off", "printing metric", "export", "first validation", "recompile", "buffer refill"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000, help="for each length of an epoch")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    seed, few = options.seed, options.trials // 10
    print("| Epoch | Idle hang | Spinning | Killed | Silent stretch: killed, failed | No steps: killed, failed |")
    print("|---" * 6 + "|")
    for length in LENGTHS:
        cells = []
        for is_busy in (False, True):
            costs, shares = zip(*hang_costs(seed, few, length, is_busy), strict=True)
            cells.append(f"{median(costs):.0f} s ({max(shares):.2f})")
        each = options.trials // len(KINDS)
        cells.append(sum(false_kills(seed, each, length=length, kind=kind)["killed"] for kind in KINDS))
        for population in {"kind": "silent, 100 epochs"}, {"kind": "none", "has_steps": False}:
            counts = false_kills(seed, few, length=length, **population)
            cells.append(f"{counts['killed']}, {counts['failed']}")
        print("|", " | ".join(map(str, [length, *cells])), "|", flush=True)


if __name__ == "__main__":
    main()
