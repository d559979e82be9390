"""How soon the watchdog's default rules find a hang, and how often they kill a healthy trial.

The real rules run against simulated trials in simulated time. docs/benchmarks.md describes the population.
"""

import argparse
import math
import random
from dataclasses import dataclass
from statistics import fmean, median

from tunekit.spec.events import AttemptEnded, Reported, SearchStarted, TrialCreated
from tunekit.spec.settings import Watchdog
from tunekit.store.records import SearchRecord
from tunekit.watchdog.limits import Pace
from tunekit.watchdog.watch import Watch

TRIALS_PER_SEARCH, EPOCHS, STEPS = 50, 30, 100
SAMPLE_SECONDS = 0.5
KILL_SECONDS = 1.5
LONGEST_DOWNLOAD = 4 * 3600
LONGEST_STEP = 0.05  # Of its epoch.


@dataclass(frozen=True)
class Workload:
    epoch: float
    """The fastest config's epoch, in seconds."""
    heartbeats: bool
    """Whether the code makes optimizer steps. If not, each epoch is one silent, busy stretch."""
    startup: float
    first_epoch_factor: float
    validation_factor: float
    longest_tail: float
    slowdown: float


def draw_workload(rng, heartbeats, longest_tail, slowdown):
    return Workload(
        epoch=math.exp(rng.uniform(math.log(0.05), math.log(30))),
        heartbeats=heartbeats,
        startup=rng.uniform(0.1, 3),
        first_epoch_factor=rng.choice([1, 1, 5, 100]),
        validation_factor=rng.choice([1, 1, 10]) if heartbeats else 1,
        longest_tail=longest_tail,
        slowdown=slowdown,
    )


def epoch_times(rng, workload):
    usual = workload.epoch * 50 ** rng.random()
    slow_from = rng.randrange(EPOCHS) if rng.random() < 0.2 else EPOCHS
    slow = range(slow_from, slow_from + rng.randint(1, 8))
    for index in range(EPOCHS):
        factor = min(rng.paretovariate(2.5), workload.longest_tail)
        factor *= workload.slowdown if index in slow else 1
        factor *= workload.validation_factor if index % 10 == 9 else 1
        yield usual * factor


def run_trial(record, number, workload, times, hang=None):
    """Returns whether a healthy stretch was killed, and how long the hang, if any, went unnoticed."""
    record.apply(TrialCreated(number, {}, {}, 0))
    trial = record.trials[number]
    watch = Watch(Watchdog(), Pace.of(trial, record.longest), now=0.0)
    now, killed = workload.startup, False

    def is_killed_at(moment):
        watch.busy(moment - SAMPLE_SECONDS)
        return watch.reading(moment).fraction >= 1

    for epoch, seconds in enumerate(times, 1):
        if hang and epoch == hang[0]:
            return killed, time_to_verdict(watch, now, busy=hang[1] == "busy")
        began = now if epoch > 1 else 0.0
        download = min(seconds * (workload.first_epoch_factor - 1), LONGEST_DOWNLOAD) if epoch == 1 else 0
        silence = download + seconds * (LONGEST_STEP if workload.heartbeats else 1)
        seconds += download
        killed |= is_killed_at(now + silence)
        if workload.heartbeats:
            watch.progress(now + silence, steps=1)
            watch.progress(now + seconds, steps=STEPS - 1)
            killed |= is_killed_at(now + seconds)
        now += seconds
        watch.epoch_done(now)
        record.apply(Reported(number, 1, epoch, {}, now - began))
        watch.pace = Pace.of(trial, record.longest)
    record.apply(AttemptEnded(number, 1, now, {"startup": watch.spans["startup"]}))
    return killed, None


def time_to_verdict(watch, began, busy):
    """The first sample at which the trial is judged, found by bisection."""

    def is_judged(samples):
        now = began + samples * SAMPLE_SECONDS
        watch.busy(now if busy else began)
        return watch.reading(now).fraction >= 1

    low, high = 0, 1 << 30
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_judged(middle) else (middle, high)
    return high * SAMPLE_SECONDS


def searches(rng, trials, **population):
    for _ in range(trials // TRIALS_PER_SEARCH):
        record = SearchRecord()
        record.apply(SearchStarted({"metric": None, "mode": "min"}))
        workload = draw_workload(rng, **population)
        for number in range(TRIALS_PER_SEARCH):
            yield record, number, workload, list(epoch_times(rng, workload))


def false_kills(seed, trials, **population):
    return sum(run_trial(*trial)[0] for trial in searches(random.Random(seed), trials, **population))


def hang_costs(seed, trials, kind):
    """For each hang: the seconds until training runs again, and that as a share of the target."""
    rng = random.Random(seed)
    floor, epochs = (35, 10) if kind == "idle" else (180, 20)
    for record, number, workload, times in searches(rng, trials, **WITH_HEARTBEATS):
        epoch = rng.randint(5, EPOCHS)
        _, unnoticed = run_trial(record, number, workload, times, hang=(epoch, kind))
        cost = unnoticed + KILL_SECONDS + workload.startup
        yield cost, cost / max(floor, epochs * fmean(times[1 : epoch - 1][-20:]))


WITH_HEARTBEATS = {"heartbeats": True, "longest_tail": 20, "slowdown": 10}
POPULATIONS = {
    "with heartbeats; tail to 20x, slow-downs of 10x": WITH_HEARTBEATS,
    "silent; tail to 4x, slow-downs of 4x": {"heartbeats": False, "longest_tail": 4, "slowdown": 4},
    "silent; tail to 20x, slow-downs of 10x (needs trial.allow)": WITH_HEARTBEATS | {"heartbeats": False},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(f"False kills in {options.trials:,} healthy trials")
    for name, population in POPULATIONS.items():
        print(f"  {false_kills(options.seed, options.trials, **population):5}  {name}")
    print("Cost of a hang until training runs again, as a share of its target")
    for kind in ("idle", "busy"):
        costs, shares = zip(*hang_costs(options.seed, options.trials, kind), strict=True)
        print(f"  {kind}: median {median(shares):.2f}, worst {max(shares):.2f}; shortest {min(costs):.0f} s")


if __name__ == "__main__":
    main()
