"""Plans that make the benchmark's controller do what is wanted.

After the warm-up the LQR sees no lateral error, and aims at the plan's speed one second ahead. A plan
that copies a path therefore drifts off it. These planners choose an acceleration and a curvature by
ordinary feedback. `arc` gives the simplest plan that makes the LQR command them, and `trajectory` one that
also shows where the planner means to go.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from odyssey_jax.ego.arcs import PLAN_DT, SPEED_LEAD_S, circular_plan
from odyssey_jax.ego.arcs import PLAN_TIMES as PLAN_TIMES
from odyssey_jax.geometry.frames import Values, wrap
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.navsim.pdm.paths import Path, direction
from odyssey_jax.rules import DT, WARMUP_TICKS
from odyssey_jax.world.interfaces import Plan

ACCEL_LAG_TICKS = 3
MAX_CURVATURE = 0.3  # 1/m

# The share of each half second of a plan in the speed that the LQR aims at. They are sums over its smoother.
AIM_SHARES = np.array([-0.0067, 0.3126, 0.7123, -0.0187, 0.0005, 0.0, 0.0, 0.0], np.float32)
RETIMING = np.array([0.25, 0.85, 1, 0.2, -0.6, -0.7, -0.6, -0.4], np.float32)  # it adds up to no distance
STEERED_M = 3.0  # the LQR steers by the next second of a plan, or at a crawl by about this much of it
MAX_LEAD_RAD = 0.15  # by which a trajectory's headings may lead its positions


def arc(
    obs: Observation,
    accel: Values,
    curvature: Values,
    *,
    max_jerk: Values | float = 3.0,
    min_speed: Values | float = 0.0,
) -> Plan:
    """The plan that turns at `curvature` and moves the acceleration towards `accel`.

    The plan is a circular arc at the constant speed v = speed + `SPEED_LEAD_S` * command, for which the LQR
    commands just that acceleration. After the distance s = v t and the turn phi = curvature * s, its pose is

        (sin(phi) / curvature, (1 - cos(phi)) / curvature, phi)

    Args:
        obs: This tick's observation. Only its tick, speed and acceleration are read.
        accel: The wanted acceleration [m/s^2]. Each tick closes up to half of the gap to it.
        curvature: Positive to the left [1/m]. It is limited to `MAX_CURVATURE`.
        max_jerk: The limit on the change of acceleration [m/s^3]. It is halved as the warm-up hands over.
        min_speed: The least speed of the plan [m/s]. A plan that stands still brakes at only
            speed / `SPEED_LEAD_S`, and a negative value allows more.

    Returns:
        Eight poses (x [m], y [m], heading [rad]), 0.5 s apart, in the ego's rear-axle frame.

    At a steady 10 m/s, a curvature of 0.02 leads 40 m round a circle with a radius of 50 m:

    >>> obs = Observation(
    ...     tick=jnp.array(50), speed=jnp.array(10.0), velocity=jnp.array([10.0, 0.0]),
    ...     acceleration=jnp.zeros(2), history=jnp.zeros((4, 7)), command=jnp.zeros(4),
    ... )
    >>> plan = arc(obs, accel=jnp.array(0.0), curvature=jnp.array(0.02))
    >>> plan.shape, [round(float(value), 1) for value in plan[-1]]
    ((8, 3), [35.9, 15.2, 0.8])
    """
    speed = jnp.maximum(_speed_to_aim_at(obs, accel, max_jerk), min_speed)
    return circular_plan(speed, jnp.clip(curvature, -MAX_CURVATURE, MAX_CURVATURE))


def trajectory(
    obs: Observation,
    path: Path,
    travel: Float[Array, "8"],
    accel: Values,
    curvature: Values,
    *,
    max_jerk: Values | float,
    max_lead: Values | float = MAX_LEAD_RAD,
) -> Plan:
    """The poses at `travel` [m] along a path, adjusted so that the LQR commands what it would for `arc`.

    The LQR holds one command for a second, so it would cut short whatever changes within that second. Two
    adjustments prevent that, and both have faded by the last pose:

    - The poses move along the path until the speed that the LQR aims at is right. No plan that only goes
      forwards brakes harder than speed / `SPEED_LEAD_S`. For more, the third pose lies behind the second.
    - The first headings turn towards those of the arc, by at most `max_lead` [rad].
    """
    aim = _speed_to_aim_at(obs, accel, max_jerk)
    speeds = jnp.diff(travel, prepend=0) / PLAN_DT
    for shape in (RETIMING, np.eye(8, dtype=np.float32)[1]):
        speeds = jnp.maximum(speeds + (aim - jnp.sum(AIM_SHARES * speeds)) * shape / (AIM_SHARES @ shape), 0)
    travel = PLAN_DT * jnp.cumsum(speeds)
    x, y, heading = path.sample(jnp.stack([path.x, path.y, path.heading], axis=1), travel).T

    steered = jnp.maximum(travel[1], STEERED_M)
    near = jnp.minimum(travel, steered)
    lead = jnp.clip(curvature, -MAX_CURVATURE, MAX_CURVATURE) * near - path.sample(path.heading, near)
    heading += jnp.clip(lead, -max_lead, max_lead) * jnp.clip(1.5 - travel / steered / 2, 0, 1)

    cos, sin = direction(heading - jnp.diff(heading, prepend=0) / 2)
    forward = jnp.diff(x, prepend=0) * cos + jnp.diff(y, prepend=0) * sin
    lacking = (aim * PLAN_DT - jnp.sum(AIM_SHARES * forward)) / (AIM_SHARES[2] - AIM_SHARES[3])
    third = lacking * (np.arange(8) == 2)
    return jnp.stack([x + third * cos, y + third * sin, heading], axis=1)


def _speed_to_aim_at(obs: Observation, accel: Values, max_jerk: Values | float) -> Values:
    """The one for which the LQR moves the acceleration towards `accel`."""
    now = obs.acceleration[0]
    change = max_jerk * DT * jnp.where(obs.tick < WARMUP_TICKS + 3, 0.5, 1.0)
    command = now + ACCEL_LAG_TICKS * jnp.clip((accel - now) / 2, -change, change)
    return obs.speed + SPEED_LEAD_S * command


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
