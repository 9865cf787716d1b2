"""Scripted actors in the tick, against kinematics worked by hand."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax.episode.midway import placed
from odyssey_jax.loops import take
from odyssey_jax.rules import EGO_LENGTH_M
from odyssey_jax.scene.script import NEVER_S, PARAMETERS
from odyssey_jax.scoring.collisions import ContactType, classify
from odyssey_jax.traffic.replay import Replay
from odyssey_jax.world.bodies import Ego
from tests.hazards.junction import (
    LANE_Y,
    PLACES,
    RULES,
    SPEED,
    START_X,
    TICKS,
    Meeting,
    carried,
    follow,
    plain,
    with_hazard,
)
from tests.reference.staging import actor
from tests.traffic.stage import QUICK

TRAFFIC = "nr", pytest.param("r", marks=pytest.mark.slow)
CAR_M = 4.023


@pytest.mark.parametrize("traffic", TRAFFIC)
@pytest.mark.parametrize("hazard", PLACES)
def test_every_hazard_meets_slow_and_fast_egos_and_stays(hazard, traffic):
    scene = with_hazard(hazard)
    script = scene.tracks[-1].script
    for speed in 0.5 * SPEED, SPEED, 1.5 * SPEED:
        met = Meeting(scene, speed, traffic)
        reach_m = max(script.parameters["trigger_m"], script.parameters["trigger_s"] * speed)
        assert met.started_s == pytest.approx((script.meet_m - reach_m - EGO_LENGTH_M / 2) / speed, abs=0.1)
        assert met.clearance_m < 0, speed
        life = met.life(hazard)
        assert life[-1, 0] == TICKS - 1 and (np.diff(life[:, 0]) == 1).all()
        np.testing.assert_allclose(life, Meeting(scene, speed).life(hazard), atol=1e-4)


@pytest.mark.parametrize("hazard", PLACES)
def test_the_stored_rows_are_what_the_recorded_driver_meets_and_velocity_fits_position(hazard):
    track, life = with_hazard(hazard).tracks[-1], Meeting(with_hazard(hazard)).life(hazard)
    rows, ours, theirs = np.intersect1d(life[:, 0], track.rows, return_indices=True)
    assert len(rows) >= len(track.rows) - 1
    np.testing.assert_allclose(life[ours, 1:], np.hstack([track.xy, track.velocity])[theirs], atol=0.1)
    np.testing.assert_allclose(
        np.diff(life[:, 1:3], axis=0) / 0.1, (life[1:, 3:] + life[:-1, 3:]) / 2, atol=0.25
    )


def test_a_leader_brakes_stands_and_drives_on_by_the_book():
    scene = oj.add_hazard(plain(), "braking-leader", at_m=30, trigger_s=2, decel_mps2=3, stand_s=1)
    met = Meeting(scene)
    tick, x, _, vx, _ = met.life("braking-leader").T
    since = 0.1 * tick - met.started_s
    speeds = np.interp(since, [2, 4, 5, 8], [6, 0, 0, 6])
    np.testing.assert_allclose(vx[since < 9], speeds[since < 9], atol=0.01)
    np.testing.assert_allclose(x[(since > 4) & (since < 5)], START_X + 30 + 6 * 2 + 6**2 / (2 * 3), atol=0.02)
    # The gap of 12 m has shrunk to 6 m when it stands, and is gone 1 s later, just as it drives on.
    assert met.nearest_tick * 0.1 - met.started_s == pytest.approx(5.05, abs=0.06)
    assert met.impact_mps == pytest.approx(SPEED, abs=0.25)


def test_the_speed_of_impact_is_that_of_the_relative_velocity():
    assert Meeting(with_hazard("jaywalker")).impact_mps == pytest.approx(np.hypot(SPEED, 5 / 3.6), abs=0.01)
    assert Meeting(with_hazard("oncoming-vehicle")).impact_mps == pytest.approx(SPEED + 50 / 3.6, abs=0.1)
    assert Meeting(with_hazard("cut-in")).impact_mps == pytest.approx(SPEED / 2, abs=0.01)


def test_the_jaywalker_meets_the_middle_of_the_bumper_at_any_speed():
    for speed in 3, 9:
        met = Meeting(with_hazard("jaywalker"), speed)
        assert met.life("jaywalker")[met.nearest_tick - 1, 2] == pytest.approx(LANE_Y, abs=0.15)


def test_an_ego_that_stops_short_triggers_nothing_and_one_that_brakes_keeps_clear():
    stops = SPEED * (np.arange(TICKS) < 20)
    met = Meeting(with_hazard("jaywalker"), stops)
    assert met.started_s == NEVER_S and np.ptp(met.life("jaywalker")[:, 1:], axis=0).max() == 0
    assert not len(Meeting(with_hazard("oncoming-vehicle"), stops).life("oncoming-vehicle"))
    met = Meeting(with_hazard("stalled-vehicle"), SPEED * (np.arange(TICKS) < 100))
    assert met.clearance_m > 30 and met.life("stalled-vehicle")[-1, 0] == TICKS - 1  # long after the log


def test_a_red_light_holds_the_trigger_until_it_turns_green_or_is_run():
    def started_s(red_until):
        return Meeting(oj.add_hazard(plain(red_until), "unprotected-turn", at_m=30)).started_s

    at_line_s = (-12 - START_X - EGO_LENGTH_M / 2) / SPEED
    assert started_s(1) < 12 and started_s(125) == pytest.approx(12.6, abs=0.11)
    assert started_s(240) == pytest.approx(at_line_s, abs=0.11)


@pytest.mark.slow
def test_reactive_traffic_stops_behind_a_stalled_vehicle():
    x = -70 + 0.5 * np.arange(250)
    scene = dataclasses.replace(plain(), tracks=(actor("car", np.column_stack([x, 0 * x + LANE_Y])),))
    stalled = oj.add_hazard(scene, "stalled-vehicle", at_m=70, make_way=False)
    stands = SPEED * (np.arange(TICKS) < 15)
    aside = oj.set_parameters(stalled, "stalled-vehicle", left_m=-3.5)
    assert Meeting(aside, stands, "r").life("car")[:, 1].max() > START_X + 80
    furthest = Meeting(stalled, stands, "r").life("car")[:, 1].max()
    assert START_X + 70 - CAR_M - 5 < furthest < START_X + 70 - CAR_M


@pytest.mark.slow
def test_a_time_shift_moves_it_along_its_script():
    met, world = Meeting(with_hazard("jaywalker")), oj.prepare(with_hazard("jaywalker"))
    shifted = world.with_time_shift(jnp.array([0, -1.0]))
    _, actors = jax.jit(follow, compiler_options=QUICK)(shifted, met.egos, Replay())
    walker = world.capacity("slots") + 1
    np.testing.assert_allclose(actors.box.y[10:, walker], met.actors.box.y[:-10, walker], atol=1e-4)


def test_a_users_own_traffic_keeps_them_and_gets_other_ids():
    class OneCar(NamedTuple):
        def init(self, world, rules, now):
            return None, oj.Actors.at(jnp.array([[0.0, 30.0, 0.0]]))

        def step(self, memory, world, rules, now):
            return self.init(world, rules, now)

    actors = Meeting(with_hazard("jaywalker"), traffic=OneCar()).actors
    assert actors.id[-1][actors.present[-1]].tolist() == [511, 0, 1]


def test_an_episode_that_begins_midway_finds_them_as_the_recorded_driver_did():
    scene = oj.add_hazard(with_hazard("jaywalker"), "stalled-vehicle", at_m=140, trigger_m=20)
    begin = jax.jit(lambda world: placed(world, RULES, Replay(), (), jnp.int32(115)), compiler_options=QUICK)
    state = begin(oj.prepare(scene))
    actors, shown = state.actors, np.asarray(state.actors.present)
    assert actors.id[shown].tolist() == [0, 1] and state.scripts.ego_m == pytest.approx(60, abs=0.1)
    assert actors.box.y[shown][1] + scene.ego.xy[0, 1] == pytest.approx(scene.tracks[1].xy[100, 1], abs=0.01)


@pytest.mark.slow
def test_the_gradient_by_each_parameter_agrees_with_finite_differences():
    world = oj.prepare(oj.add_hazard(plain(), "cut-in", at_m=30, brake_s=2.02, decel_mps2=1, trigger_s=2.03))
    egos = carried(SPEED)[:56]

    def place(parameters):
        _, actors = follow(
            world.replace(scripts=world.scripts.replace(parameters=parameters)), egos, Replay()
        )
        return (actors.box.x + 3 * actors.box.y + 5 * actors.box.sin)[-1, world.capacity("slots")]

    both, start = jax.jit(jax.value_and_grad(place), compiler_options=QUICK), world.scripts.parameters
    gradient = np.asarray(both(start)[1])
    assert np.isfinite(gradient).all() and not gradient[:, 1:].any()
    for row, name in enumerate(PARAMETERS):
        up, down = (float(both(start.at[row, 0].add(step))[0]) for step in (0.004, -0.004))
        assert gradient[row, 0] == pytest.approx((up - down) / 0.008, rel=0.02, abs=0.02), name
    assert np.count_nonzero(gradient) >= 9


def test_a_batch_may_mix_scenes_with_and_without_them():
    worlds = oj.prepare([plain(), with_hazard("cut-in")])
    assert worlds.scripts.track[:, 0].tolist() == [-1, 0] and oj.prepare(plain()).scripts is None
    state, actors = jax.jit(follow, compiler_options=QUICK)(
        jax.tree.map(lambda both: both[0], worlds), carried(SPEED)[:3], Replay()
    )
    assert not actors.present.any() and all(
        np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, actors))
    )


@pytest.mark.parametrize("speed", [7.0, 14.0, 20.0])
def test_a_jaywalker_who_is_run_over_is_hit_by_the_front_wherever_the_ticks_fall(speed):
    """The ego covers more than the walker's 0.5 m in a tick."""
    for at_m in 70 + speed * np.arange(5) / 50:
        walker = {"left_m": -3, "towards": "left", "speed_mps": 1.5, "trigger_s": 2, "waits": False}
        met = Meeting(oj.add_actor(plain(), "pedestrian", at_m=at_m, **walker), speed)
        ego, tick = Ego.at(met.egos[met.nearest_tick, :3]).box, met.nearest_tick - 1
        box = take(take(met.actors.box, tick), met.actors.present[tick].argmax())
        assert classify(ego, speed, box, 1.5, RULES.collision) == ContactType.FRONT, at_m
        moved_m = np.abs(met.life("pedestrian")[:, 1] - START_X - at_m)
        assert (moved_m > 0.01).sum() <= 1 and moved_m.max() < 0.1 * speed
