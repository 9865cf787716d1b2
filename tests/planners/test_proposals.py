"""Paths, forecasts and rollouts, against circles and the equations of motion."""

import jax
import jax.numpy as jnp
import numpy as np
from pytest import approx

from odyssey_jax.ego import lqr
from odyssey_jax.geometry.boxes import Boxes
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.navsim.pdm.paths import FRONT_M, Leads, Motion, Path, clearances, coast, moved, roll_out
from odyssey_jax.rules import ControllerRules
from planners.tracking import PLAN_TIMES, arc, trajectory

RADIUS = 40.0
_ANGLE = jnp.arange(60.0) / RADIUS
BEND = Path(RADIUS * jnp.sin(_ANGLE), RADIUS * (1 - jnp.cos(_ANGLE)), _ANGLE, step_m=1.0)


def test_a_path_locates_points_by_arc_and_offset():
    rng = np.random.default_rng(0)
    arc, aside = rng.uniform(0, 59, 50), rng.uniform(-4, 4, 50)
    place = BEND.locate(
        (RADIUS - aside) * np.sin(arc / RADIUS), RADIUS - (RADIUS - aside) * np.cos(arc / RADIUS)
    )
    assert np.array(place.arc) == approx(arc, abs=0.06)
    assert np.array(place.aside) == approx(aside, abs=0.01)
    behind = BEND.locate(jnp.array([-7.0]), jnp.array([2.0]))
    assert (behind.arc[0], behind.aside[0]) == (-7, 2)


def test_a_shifted_circle_is_a_circle():
    inner = BEND.shifted(jnp.asarray(1.5))
    assert np.hypot(inner.x, inner.y - RADIUS) == approx(RADIUS - 1.5, abs=1e-4)


def test_coasting_stops_accelerating_and_never_reverses():
    time = jnp.array([1.0, 2.0, 5.0])
    assert np.array(coast(4.0, 1.0, time, accel_for_s=2.0).arc) == approx([4.5, 10, 28])
    braking = coast(6.0, -4.0, time, accel_for_s=2.0)
    assert np.array(braking.arc) == approx([4, 4.5, 4.5])
    assert np.array(braking.speed) == approx([2, 0, 0])


def test_boxes_move_on_circles():
    box = moved(Boxes(1.0, 2.0, 0.0, 1.0, 4.0, 2.0), jnp.pi / 2, 10 * jnp.pi / 2, jnp.pi / 2)
    assert np.array([box.x, box.y]) == approx([-9, 12], abs=0.04)
    assert np.array([box.cos, box.sin]) == approx([-1, 0], abs=1e-6)


def test_a_rollout_limits_jerk_and_measures_the_gap():
    nobody, start = Leads(*jnp.zeros((3, 20, 1))), Motion(*jnp.array([0.0, 5.0, 0.0]))
    motion, asked = roll_out(lambda now, leads: jnp.asarray(2.0), start, nobody, dt=0.1, max_jerk=2.0)
    # One second at a jerk of 2 m/s^3, then one at 2 m/s^2.
    assert np.array([motion.arc[-1], motion.speed[-1], asked[0]]) == approx([5 + 1 / 3 + 7, 8, 2], abs=0.005)

    straight = Path(jnp.arange(60.0), jnp.zeros(60), jnp.zeros(60), step_m=1.0)
    wall = Boxes(*(jnp.full((20, 1), value) for value in (30.0, 0.0, 1.0, 0.0, 2.0, 9.0)))
    gap = clearances(straight.ego_boxes(motion.arc), wall)
    assert np.array(gap[:, 0]) == approx(np.array(29 - FRONT_M - motion.arc), abs=1e-4)


def test_a_trajectory_commands_what_an_arc_does_and_ends_where_it_was_meant_to():
    def both(speed, accel, wanted, curvature):
        obs = Observation(50, speed, None, jnp.stack([accel, 0.0]), None, None)
        travel = coast(speed, wanted, jnp.asarray(PLAN_TIMES), accel_for_s=1.5).arc
        plan = trajectory(obs, BEND, travel, wanted, curvature, max_jerk=15.0, max_lead=0.5)
        plans = plan, arc(obs, wanted, curvature, max_jerk=15.0, min_speed=-np.inf)
        return plan, travel[-1], [lqr.target_of(lqr.resample(one, 0.5), ControllerRules()) for one in plans]

    low, high = (0, -2, -6, 0.6 / RADIUS), (11, 1.8, 1.8, 1.4 / RADIUS)
    speed, accel, wanted, curvature = np.random.default_rng(0).uniform(low, high, (200, 4)).T
    plans, travel, (target, of_arc) = jax.device_get(jax.jit(jax.vmap(both))(speed, accel, wanted, curvature))
    assert target.speed == approx(of_arc.speed, abs=0.05, rel=0.01)
    assert (target.speed < 0).any()  # harder braking than a plan that stands still gives
    rolls = (travel > 12) & (np.abs(wanted - accel) < 2)
    assert rolls.sum() > 30
    assert target.curvature[rolls].mean(axis=1) == approx(curvature[rolls], abs=0.003)
    assert RADIUS * np.arctan2(plans[rolls, -1, 0], RADIUS - plans[rolls, -1, 1]) == approx(
        travel[rolls], abs=0.1
    )
