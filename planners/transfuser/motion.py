"""The small networks' plans: a speed for each half second, and a curvature for each stretch of the path.

The controller reads only a plan's speed and headings. Poses that are each a little wrong give it noise for
both, and most of all at low speed. These plans can always be driven, and 24 zeros mean to go straight on at
the present speed. A curvature belongs to a place, so a wrong speed does not move a bend.

The controller steers slowly, so the first headings lead the path, as in the expert's plans. That lead is
fixed code. A network that saw the yaw rate for it would learn to carry on turning as it does.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from odyssey_jax.geometry.frames import unwrap
from odyssey_jax.rules import REAR_AXLE_TO_CENTER_M
from planners.expert.paths import lag_compensated
from planners.tracking import AIM_SHARES, MAX_CURVATURE, MAX_LEAD_RAD, PLAN_TIMES, SPEED_LEAD_S, STEERED_M
from planners.transfuser.config import POSES

Outputs = Float[Array, "24"]  # 8 mean accelerations from now [m/s^2], and 16 curvatures
Steps = Float[Array, "8"]
Velocity = Float[Array, "2"]  # as in an Observation

STEP_S = float(PLAN_TIMES[0])
CURVATURE_UNIT = 0.03  # 1/m
STANDING_MPS = 0.2  # less is taken as zero: a mean over "wait" and "go" would creep across a stop line
JERK_LIMITED_MPS2 = 0.8  # a command this far from the present acceleration is at the expert's limit of jerk
_BOUND_MPS = np.where(PLAN_TIMES <= 1.5, 2 * PLAN_TIMES, 0)  # by which a plan may then go further
OTHER_SPEED_MPS, RETURN_S = (-3.0, 4.0), (1.3, 2.5)  # it returns sooner from too fast than from too slow
_MIDDLES_S = PLAN_TIMES - STEP_S / 2
_EDGES_M = np.polyval([0.14, 1.2, 0], np.arange(2 * POSES + 1)).astype(np.float32)  # up to 55 m
# The controller reads the first second and a half. The rest teaches the network to look ahead.
_EMPHASIS = np.array([0.14, 0.24, 0.22, 0.14, 0.09, 0.07, 0.05, 0.05], np.float32)


def poses_of(outputs: Outputs, velocity: Velocity) -> Float[Array, "8 3"]:
    """The plan for an ego at this velocity."""
    speeds = _speeds(outputs, velocity[0])
    travel = jnp.where(speeds < STANDING_MPS, 0.0, speeds) * STEP_S
    arcs = jnp.cumsum(travel)
    headings = _headings(outputs, arcs)
    x, y = (jnp.cumsum(travel * along(_midway(headings))) for along in (jnp.cos, jnp.sin))
    return jnp.stack([x, y, headings + _lead(outputs, velocity, arcs)], axis=1)


def errors(
    outputs: Outputs, velocity: Velocity, accel: Float[Array, ""], plan: Float[Array, "8 3"]
) -> tuple[Array, Array]:
    """How far the speeds [m/s^2] and the headings [rad/s] are from a teacher's plan.

    Small errors of speed count by their square. Their size would teach the median, which at a standstill is
    to stay. Where the teacher stands, harder braking is no error. Headings are compared at its places,
    both with its own and with the direction of its steps.

    A teacher at its limit of jerk would rather change the present `accel` by more. Its first speeds are then
    only a bound.
    """
    headings, steps = unwrap(plan[:, 2], start=0.0), jnp.diff(plan[:, :2], axis=0, prepend=0.0)
    course = _midway(headings)
    travel = jnp.maximum(steps[:, 0] * jnp.cos(course) + steps[:, 1] * jnp.sin(course), 0.0)
    excess = _speeds(outputs, velocity[0]) - travel / STEP_S
    excess = jnp.where(travel < STEP_S * STANDING_MPS / 4, jnp.maximum(excess, 0.0), excess)
    change = (jnp.sum(AIM_SHARES * travel) / STEP_S - velocity[0]) / SPEED_LEAD_S - accel
    further = (jnp.abs(change) > JERK_LIMITED_MPS2) & (excess * change > 0) & (jnp.abs(excess) < _BOUND_MPS)
    excess = jnp.where(further, 0.0, excess)
    arcs = jnp.cumsum(travel)
    own = _headings(outputs, arcs)
    aside = steps[:, 1] * jnp.cos(_midway(own)) - steps[:, 0] * jnp.sin(_midway(own))
    astray = jnp.abs(own + _lead(outputs, velocity, arcs) - headings) + jnp.abs(aside) / jnp.maximum(
        travel, 1.0
    )
    speed_error = jnp.sum(_EMPHASIS * optax.huber_loss(excess / PLAN_TIMES))
    return speed_error, jnp.sum(_EMPHASIS * astray / PLAN_TIMES) / 2


def other_speed(velocity: Velocity, key: PRNGKeyArray) -> tuple[Velocity, Outputs]:
    """For half of the samples another speed, and what that adds to the right outputs.

    A teacher is seldom too fast for what lies ahead, so its drives alone teach that any speed is the right
    one. Here the ego starts faster or slower, and is to return exponentially to the teacher's speeds.
    """
    changes, share = jax.random.uniform(key, (2,))
    least, most = OTHER_SPEED_MPS
    surplus = jnp.where(
        changes < 0.5, jnp.maximum(least + share * (most - least), -jnp.abs(velocity[0])), 0.0
    )
    accel = surplus * jnp.expm1(-_MIDDLES_S / jnp.where(surplus > 0, *RETURN_S)) / _MIDDLES_S
    return velocity.at[0].add(surplus), jnp.pad(accel, (0, 2 * POSES))


def _lead(outputs: Outputs, velocity: Velocity, arcs: Steps) -> Steps:
    """What `tracking.trajectory` adds to the headings, for the curvature of the first stretch."""
    wanted = lag_compensated(
        CURVATURE_UNIT * outputs[POSES], -velocity[1] / REAR_AXLE_TO_CENTER_M, velocity[0]
    )
    steered = jnp.maximum(arcs[1], STEERED_M)
    near = jnp.minimum(arcs, steered)
    lead = jnp.clip(wanted, -MAX_CURVATURE, MAX_CURVATURE) * near - _headings(outputs, near)
    lead += lax.stop_gradient(
        jnp.clip(lead, -MAX_LEAD_RAD, MAX_LEAD_RAD) - lead
    )  # it learns beyond the limit
    return lead * jnp.clip(1.5 - arcs / steered / 2, 0, 1)


def _speeds(outputs: Outputs, speed: Float[Array, ""]) -> Steps:
    return speed + outputs[:POSES] * _MIDDLES_S


def _headings(outputs: Outputs, arcs: Steps) -> Steps:
    within = jnp.clip(arcs[:, None] - _EDGES_M[None, :-1], 0, np.diff(_EDGES_M)[None])
    return CURVATURE_UNIT * jnp.sum(within * outputs[None, POSES:], axis=1)


def _midway(headings: Steps) -> Steps:
    return headings - jnp.diff(headings, prepend=0.0) / 2
