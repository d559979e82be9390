"""The rules, with time passed in."""

import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunekit.spec.settings import Watchdog
from tunekit.watchdog.limits import HOUR, Pace, limits_for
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


@given(
    st.sampled_from(PHASES),
    st.builds(
        Pace, st.none() | seconds, st.lists(seconds).map(tuple), st.dictionaries(st.sampled_from(PHASES), seconds)
    ),
)
def test_learned_limits_are_finite_and_have_floors(phase, pace):
    limits = limits_for(phase, pace, Watchdog())

    assert 25 <= limits.idle <= limits.busy < float("inf")
    assert 150 <= limits.busy < limits.stale < float("inf")


@given(st.floats(0.001, 1e5))
def test_limits_leave_room_for_a_restart_within_the_targets(epoch):
    limits = limits_for("epoch", Pace(100 * epoch, (epoch,) * 5), Watchdog())

    assert limits.idle + 5 <= max(35, 10 * epoch)
    assert limits.busy + 5 <= max(180, 20 * epoch)


def test_a_first_epoch_may_take_hours_until_other_trials_show_otherwise():
    assert limits_for("startup", Pace(), Watchdog()).busy >= 6 * HOUR
    assert limits_for("startup", Pace(peers={"first_epoch": 0.5}), Watchdog()).busy < HOUR


def test_a_retry_gets_longer_limits_unless_the_user_set_them():
    pace = Pace(1, (1, 1, 1))

    assert limits_for("epoch", pace, Watchdog(), retries_used=1).idle == 50
    assert limits_for("epoch", pace, Watchdog(hang=3), retries_used=1).busy == 3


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
    assert leak.must_restart(190e6) == bool(rate)
    assert not leak.must_restart(1e9)


@pytest.mark.slow
@pytest.mark.slow
def test_no_simulated_healthy_trial_is_killed_and_hangs_meet_their_targets():
    simulation = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "watchdog.py"))
    with_heartbeats, silent, needs_allowance = simulation["POPULATIONS"].values()

    assert simulation["false_kills"](0, 5000, **with_heartbeats) == 0
    assert simulation["false_kills"](0, 5000, **silent) == 0
    assert simulation["false_kills"](0, 1000, **needs_allowance) > 0
    for kind in ("idle", "busy"):
        assert max(share for _, share in simulation["hang_costs"](0, 500, kind)) <= 1
