"""The rules, with time passed in."""

import itertools
import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunekit.experiment.settings import Watchdog
from tunekit.model.events import SearchStarted, SilenceEnded, TrialCreated
from tunekit.model.search_record import SearchRecord
from tunekit.model.timings import LearnedTimings
from tunekit.watchdog.limits import HOUR, Pace, limits_by_epoch
from tunekit.watchdog.memory import LeakWatch
from tunekit.watchdog.watch import Watch

PHASES = ["startup", "first_epoch", "epoch", "checkpoint", "finishing"]
seconds = st.floats(0, 1e6)


def steady(epoch, **settings):
    watch = Watch(Watchdog(**settings), Pace(epoch, (epoch,) * 5), now=0)
    watch.progress(0, steps=10)
    watch.epoch_done(0)
    return watch


def verdict(watch, now):
    reading = watch.reading(now)
    return reading.cause if reading.fraction >= 1 else None


def stepping(epoch=None, step=0.5, timings=None, **settings):
    """At time 0 it has made 200 steps."""
    pace = Pace(epoch, (epoch,) * 5 if epoch else (), timings or LearnedTimings())
    watch = Watch(Watchdog(**settings), pace, now=-201 * step)
    for index in range(-200, 1):
        watch.progress(index * step, steps=1)
    return watch


def killed_at(watch, location="train.py:5", in_a_step=False, busy=False, life=(), start=0, until=60 * HOUR):
    """Stays silent at one place. `life` has the times of its signs of life."""
    now, life = start, iter(life)
    next_life = next(life, until)
    while now < until:
        now = min(now + max(1, (now - start) // 300), next_life, until)
        if now == next_life < until:
            watch.alive(now)
            next_life = next(life, until)
        if busy:
            watch.busy(now)
        watch.silence.locate(location, in_a_step, now)
        if verdict(watch, now):
            return now
    return None


@given(
    st.sampled_from(PHASES),
    st.builds(
        Pace,
        st.none() | seconds,
        st.lists(seconds).map(tuple),
        st.builds(LearnedTimings, st.dictionaries(st.sampled_from(PHASES), seconds)),
    ),
    st.booleans(),
)
def test_learned_limits_are_finite_and_have_floors(phase, pace, makes_steps):
    limits = limits_by_epoch(phase, pace, makes_steps)

    assert 25 <= limits.idle <= limits.busy < float("inf")
    assert 150 <= limits.busy < limits.stale < float("inf")


@given(st.floats(0.001, 1e5))
def test_limits_leave_room_for_a_restart_within_the_targets(epoch):
    limits = limits_by_epoch("epoch", Pace(100 * epoch, (epoch,) * 5))

    assert limits.idle + 5 <= max(35, 10 * epoch)
    assert limits.busy + 5 <= max(180, 20 * epoch)


def test_a_first_epoch_may_take_hours_until_other_trials_show_otherwise():
    assert limits_by_epoch("startup", Pace()).busy >= 6 * HOUR
    assert limits_by_epoch("startup", Pace(timings=LearnedTimings({"first_epoch": 0.5}))).busy < HOUR


@pytest.mark.parametrize("epoch", [None, 600, HOUR, 10 * HOUR])
@pytest.mark.parametrize("step", [0.01, 0.5, 30])
def test_a_hang_in_a_step_is_found_by_the_step(epoch, step):
    assert killed_at(stepping(epoch, step), in_a_step=True) + 10 <= max(120, 30 * step)
    assert killed_at(stepping(epoch, step), in_a_step=True, busy=True) + 10 <= max(300, 60 * step)


def test_a_new_place_gets_a_generous_limit_and_an_early_warning():
    watch = stepping(HOUR)

    assert killed_at(watch, until=50) is None
    assert watch.is_unusual(50)
    assert 1800 <= killed_at(watch, start=50) <= HOUR + 20
    assert killed_at(stepping(HOUR), busy=True) > 10 * HOUR


def test_a_place_that_it_has_passed_is_judged_by_that_time():
    watch = stepping(HOUR)
    killed_at(watch, "validate", until=40)
    watch.progress(40, steps=1)

    assert killed_at(watch, "validate", start=40) == 40 + 8 * 40


def test_the_first_step_after_a_long_validation_is_not_charged_for_it():
    watch = stepping(HOUR)
    killed_at(watch, "validate", until=1000)

    assert killed_at(watch, "step", in_a_step=True, start=1000) >= 1090


def test_signs_of_life_stretch_a_limit_and_do_not_lift_it():
    assert killed_at(steady(1), life=itertools.count(1)) == 15 * 60
    assert killed_at(stepping(HOUR), in_a_step=True, life=itertools.count(1)) == 15 * 60
    assert killed_at(steady(1), life=[1, 3, 7, 15, 31, 63, 127], until=255) is None
    assert killed_at(steady(1), life=[1]) == 26


def test_a_limit_that_the_user_sets_holds_both_ways():
    restarted = Watch(Watchdog(hang="20m"), Pace(1, (1, 1, 1)), now=0)

    assert killed_at(restarted) == 1200
    assert killed_at(stepping(1, hang="20m"), in_a_step=True) == 1200
    assert killed_at(steady(1, hang=10), life=itertools.count(1)) == 10


def test_a_stretch_that_passed_after_a_kill_is_normal_there_for_all_trials():
    record = SearchRecord()
    record.apply(SearchStarted({"metric": None, "mode": "min"}))
    record.apply(TrialCreated(0, {}, {}, 0))
    retry = steady(1)
    retry.pace = replace(retry.pace, killed_after=25)
    assert killed_at(retry, "judge", until=100) is None
    retry.progress(100)
    record.apply(SilenceEnded(0, *retry.observed_silences.pop()))

    for location, limit in ("judge", 300), ("elsewhere", 25):
        later = steady(1)
        later.pace = replace(later.pace, timings=record.timings)
        assert killed_at(later, location) == limit


def test_a_slow_configs_steps_teach_other_trials_nothing():
    watch = stepping(HOUR, step=60)
    killed_at(watch, in_a_step=True, until=60)
    watch.progress(60, steps=1)

    assert watch.observed_silences == []


def test_a_search_whose_trials_all_block_at_the_start_is_given_up_within_an_hour():
    def attempt(**pace):
        return killed_at(Watch(Watchdog(), Pace(**pace), now=0))

    first = attempt()
    failed_there = LearnedTimings(fatal_hangs={"train.py:5"})
    others = attempt(timings=failed_there) + attempt(timings=failed_there, killed_after=60)

    assert first + attempt(killed_after=first) + 4 * others < HOUR - 300


def test_a_program_gets_its_pace_from_its_output():
    watch = Watch(Watchdog(), Pace(), now=0)
    for now in range(1, 2001):
        watch.alive(now, lines=2)
    watch.silence.locate("", True, 22)

    assert killed_at(watch, "", in_a_step=True, start=2000) == 2090


def test_an_idle_trial_is_judged_sooner_than_a_busy_one():
    idle, busy = steady(1), steady(1)
    busy.busy(149)

    assert (verdict(idle, 24), verdict(idle, 25)) == (None, "hung")
    assert (verdict(busy, 149), verdict(busy, 150)) == (None, "hung")


def test_heartbeats_buy_far_longer_and_less_so_when_steps_overrun_the_epoch():
    validating, looping = steady(1), steady(1)
    validating.progress(700)
    looping.progress(700, steps=7000)

    assert (verdict(validating, 700), verdict(looping, 700)) == (None, "stale")
    validating.progress(HOUR)
    assert verdict(validating, HOUR) == "stale"


def test_silence_after_a_few_steps_is_a_hang_even_with_a_shorter_stale_limit():
    watch = steady(1, hang=10, stale=3)
    watch.progress(1, steps=1)

    assert (verdict(watch, 9), verdict(watch, 11)) == (None, "hung")


def test_an_allowed_stretch_is_charged_to_no_limit_but_the_timeout():
    watch, timed = steady(1, stale=60), steady(1, timeout=100)
    for each in (watch, timed):
        each.allow(1200, now=0)

    assert (verdict(watch, 1199), verdict(timed, 100)) == (None, "timeout")
    watch.allow(None, now=1199)
    watch.progress(1200)
    assert verdict(watch, 1201) is None


@pytest.mark.parametrize(
    ("megabytes", "rate"),
    [([100, 120, 140, 160], 20e6), ([100, 400, 400, 400], None), ([100, 150, 100, 150, 100, 120, 150], None)],
)
def test_only_steady_growth_is_a_leak(megabytes, rate):
    leak = LeakWatch()
    for used in megabytes:
        leak.boundary(used * 10**6)

    assert leak.rate == rate
    assert leak.must_restart(175e6) == bool(rate)
    assert not leak.must_restart(1e9)


@pytest.mark.slow
@pytest.mark.parametrize("length", ["1-30 s", "1-10 h"])
def test_no_simulated_healthy_trial_is_killed_and_hangs_meet_their_targets(length):
    simulation = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "watchdog.py"))
    false_kills = partial(simulation["false_kills"], 0, 200, length=length)

    assert [kind for kind in simulation["KINDS"] if false_kills(kind=kind)] == []
    assert not false_kills(kind="none", has_steps=False)
    assert list(false_kills(kind="silent, 100 epochs")) == ["killed"]
    for is_busy in (False, True):
        assert max(share for _, share in simulation["hang_costs"](0, 200, length, is_busy)) <= 1
