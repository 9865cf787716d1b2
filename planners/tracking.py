"""Plans that make the benchmark's controller do what is wanted.

After the warm-up the LQR sees no lateral error, and aims at the plan's speed one second ahead. A plan
that copies a path therefore drifts off it. These planners choose an acceleration and a curvature by
ordinary feedback, and hand over the arc that makes the LQR command them.
"""

import jax.numpy as jnp
import numpy as np

from odyssey_jax.geometry.frames import Values, wrap
from odyssey_jax.rules import DT, WARMUP_TICKS
from odyssey_jax.world.interfaces import Observation, Plan

SPEED_LEAD_S = 1.1  # a plan this many seconds of acceleration faster than the ego commands that acceleration
ACCEL_LAG_TICKS = 3
MAX_CURVATURE = 0.3  # 1/m
PLAN_TIMES = 0.5 * np.arange(1, 9, dtype=np.float32)


def arc(
    obs: Observation,
    accel: Values,
    curvature: Values,
    *,
    max_jerk: Values | float = 3.0,
    min_speed: Values | float = 0.0,
) -> Plan:
    """The plan that turns at `curvature` [1/m] and moves the acceleration towards `accel` [m/s^2].

    The change is limited to `max_jerk` [m/s^3], and to half of that as the warm-up hands over. A plan
    that stands still brakes at only speed / `SPEED_LEAD_S`; a negative `min_speed` [m/s] allows more.
    """
    now = obs.acceleration[0]
    change = max_jerk * DT * jnp.where(obs.tick < WARMUP_TICKS + 3, 0.5, 1.0)
    command = now + ACCEL_LAG_TICKS * jnp.clip((accel - now) / 2, -change, change)
    speed = jnp.maximum(obs.speed + SPEED_LEAD_S * command, min_speed)
    travel = speed * PLAN_TIMES
    turn = jnp.clip(curvature, -MAX_CURVATURE, MAX_CURVATURE) * travel
    # The derivative of sinc is NaN where the square of its argument underflows.
    chord = travel * jnp.sinc(jnp.where(jnp.abs(turn) < 1e-4, 0.0, turn) / (2 * jnp.pi))
    return jnp.stack([chord * jnp.cos(turn / 2), chord * jnp.sin(turn / 2), turn], axis=1)


def hastened(obs: Observation, curvature: Values) -> Values:
    """The controller takes a second to turn the wheel. Asking for as much again as is missing halves that."""
    return curvature + (curvature - obs.acceleration[1] / jnp.maximum(obs.speed, 0.5) ** 2)


def steering(
    offset: Values, heading: Values, curvature: Values, speed: Values, *, settle_s: float = 0.7
) -> Values:
    """The curvature that joins a path which passes `offset` to the left, with this heading and curvature."""
    reach = jnp.maximum(settle_s * speed, 3.0)
    approach = jnp.clip(offset / (2 * reach), -0.5, 0.5)
    return curvature + 2 * (wrap(heading) + approach) / reach
