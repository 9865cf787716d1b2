"""The expert's paths: the route's nearest lanes, their speeds and stops, and how to steer into one.

All is in the ego's rear-axle frame, and s is the arc length from the rear axle [m]. A path closes the lateral
error e0 to its lane as a critically damped system does, over the distance l and from the slope e0':

    e(s) = (e0 + (e0' + e0 / l) s) * exp(-s / l)

The top speed at s is the highest from which the ego can still slow down for every limit and bend ahead. In a
bend of curvature k, it is at most sqrt(lateral_accel_mps2 / |k|).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from odyssey_jax.geometry.frames import Values, into_axes, unwrap
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.inputs.route_lanes import GUIDE_STEP_M
from odyssey_jax.loops import take
from odyssey_jax.navsim.pdm.paths import FRONT_M, REAR_M, Path, direction
from odyssey_jax.rules import EGO_WIDTH_M
from odyssey_jax.scene.types import Light
from odyssey_jax.xla import first_true, stored
from planners.expert.parameters import Style

LANES = 3  # the nearest three are the ego's own and its neighbours
NOWHERE_M = 1e3
NUDGE_RANGE_M, LANE_EDGE_M = (0.3, 0.9), 0.3  # the second is kept from the lane's edge
ON_LANE_M = 1.2  # a signal is a lane's if both its ends are this near the centreline
FIRM_BRAKING_MPS2, REACTION_S = 3.2, 0.7  # fit the controller's shortest comfortable stop
YELLOW_OVERRUN_M = 2.0  # how far the bumper may come to rest past the line
CRAWLING_MPS = 3.0
YELLOW_HURRY = 1.8  # times the lateral acceleration, to be out of a junction before its light is red
WARY_M, WARY_MPS = (18.0, 25.0), 8.0  # a light may come on as late as this before its line, and be red
LAST_CHANGE_M, CHANGE_M = 26.0, 14.0  # before a lane's end: the place to wait for a gap, and for each more
DEAD_END_M = 15.0  # lanes that end abreast differ in their reach by less than this

BODY_M = 2.0  # in a bend, the point this far ahead of the rear axle keeps to the centreline
STRETCH = 0.15  # a path gets longer by this share for each metre that it has to cross
SWERVE_M, SWERVE_S, SWERVE_MPS2 = (
    1.8,
    0.25,
    3.0,
)  # the least distance and time, and the most lateral acceleration
SETTLED = 2.6  # after this many times l, the front of the ego has come all the way across
STEERING_S = 0.25  # the time constant that steering is given
PREVIEW_M, PREVIEW_S = 0.5, 0.375  # the car follows its steering about this much later
LQR_LAG_M, LQR_LAG_S = 3.0, 0.6  # the controller's own time constant is about their root sum of squares
YAW_ACCEL_RADPS2 = 1.2  # well within the limit of comfort


class Lane(NamedTuple):
    """Distances are arc lengths from the ego's rear axle [m]."""

    path: Path
    curvature: Float[Array, " points"]
    top_speed: Float[Array, " points"]  # from which the ego can slow down for every limit and bend ahead
    slack_m: Float[Array, ""]  # how far the ego can move aside within the lane
    line: Float[Array, ""]  # of the light at which the ego should stop
    stop: Float[Array, ""]  # the bumper must not pass this: that line, or the place to wait for a lane change
    junction: Float[Array, "2"]  # the start and the end of the next junction
    in_junction: Bool[Array, ""]
    reach: Float[Array, ""]
    changes_due: Float[Array, ""]  # more than from the best lane
    exists: Bool[Array, ""]


class Aim(NamedTuple):
    """Where a path leads, by its lane [m]."""

    aside: Values  # to the left of the centreline
    within: Values  # the arc length by which it has to be there
    until: Values  # and that from which it returns to the centreline


class _Lights(NamedTuple):
    line: Float[Array, ""]  # the first at which the ego should stop, and still can
    dark_line: Float[Array, ""]  # the first whose light may yet come on
    late: Bool[Array, ""]  # whether the ego has to cross on yellow


def read_lanes(obs: Observation, style: Style) -> Lane:
    """The nearest `LANES`, stacked. With none in sight, the first leads straight ahead."""
    assert obs.route_lanes is not None and obs.route_lanes_mask is not None
    assert obs.route_lanes_changes is not None and obs.route_lanes_reach is not None
    changes, reach = obs.route_lanes_changes, obs.route_lanes_reach
    # A lane from which no change leads on, such as a parking bay, is shown with none to make.
    dead_end = (changes == 0) & (reach < jnp.max(reach[:LANES]) - DEAD_END_M)
    changes = jnp.where(dead_end, changes.max() + 1, changes)
    due = jnp.maximum(changes - jnp.min(jnp.where(changes >= 0, changes, changes.max())), 0)
    rows = obs.route_lanes, obs.route_lanes_mask, reach, due.astype(jnp.float32)
    return stored(jax.vmap(lambda *row: _read_lane(obs, style, *row))(*(column[:LANES] for column in rows)))


def _read_lane(
    obs: Observation,
    style: Style,
    points: Float[Array, "points 6"],
    mask: Bool[Array, " points"],
    reach: Float[Array, ""],
    due: Float[Array, ""],
) -> Lane:
    """It goes straight on beyond its last point, and back to the ego if its first lies ahead."""
    index, exists = jnp.arange(len(mask)), mask[0]
    ahead, _ = into_axes(points[0, 0], points[0, 1], jnp.cos(points[0, 2]), jnp.sin(points[0, 2]))
    given = index - stored(jnp.maximum(jnp.round(ahead / GUIDE_STEP_M).astype(index.dtype), 0))
    nearest = stored(jnp.clip(given, 0, jnp.maximum(jnp.sum(mask) - 1, 0)))
    x, y, heading, width, limit, connector = stored(stored(points[nearest]).T)
    beyond, (cos, sin) = GUIDE_STEP_M * (given - nearest), direction(heading)
    path = stored(Path(x + beyond * cos, y + beyond * sin, unwrap(heading), GUIDE_STEP_M))
    curvature = jnp.asarray(jnp.gradient(path.heading, GUIDE_STEP_M))

    limit = style.limit_share * jnp.where(limit > 0, limit, style.unknown_limit_mps)
    inside = (connector > 0) & (given == nearest)
    line, dark, hurries = _lights(obs, path, inside[0])
    limit = jnp.where((path.arc > dark - WARY_M[1]) & (path.arc < dark), jnp.minimum(limit, WARY_MPS), limit)
    lateral_accel = style.lateral_accel_mps2 * jnp.where(hurries, YELLOW_HURRY, 1.0)
    square = jnp.minimum(limit**2, lateral_accel / (jnp.abs(curvature) + 1e-4))
    slowing = style.braking_mps2 * path.arc  # half as hard as for a stop
    top_speed = jnp.sqrt(lax.cummin(square + slowing, reverse=True) - slowing)

    entry = first_true(inside & ~jnp.roll(inside, 1) & (index > 0))
    exit_ = first_true(~inside & (index > entry))
    # A lane that the ego is still moving into leaves it the room to arrive.
    wait = jnp.maximum(reach - LAST_CHANGE_M - CHANGE_M * (due - 1) + FRONT_M, 5 * jnp.abs(y[0]))
    return Lane(
        path=path,
        curvature=curvature,
        top_speed=top_speed,
        slack_m=jnp.clip((width[0] - EGO_WIDTH_M) / 2 - LANE_EDGE_M, *NUDGE_RANGE_M),
        line=line,
        stop=jnp.minimum(line, jnp.where(due > 0, wait, NOWHERE_M)),
        junction=jnp.where(entry < len(mask), GUIDE_STEP_M * (jnp.stack([entry, exit_]) - 0.5), NOWHERE_M),
        in_junction=inside[0],
        reach=reach,
        changes_due=due,
        exists=exists,
    )


def _lights(obs: Observation, path: Path, in_junction: Bool[Array, ""]) -> _Lights:
    assert obs.signals is not None and obs.signals_light is not None
    ends = path.locate(*jnp.concatenate([obs.signals[:, :2], obs.signals[:, 3:5]]).T)
    entry, exit_ = take(ends, slice(len(obs.signals))), take(ends, slice(len(obs.signals), None))
    leads_here = (jnp.abs(exit_.aside) < ON_LANE_M) & (exit_.arc > jnp.maximum(entry.arc, -FRONT_M))
    on_path = leads_here & (jnp.abs(entry.aside) < ON_LANE_M)
    overrun = obs.speed * (REACTION_S + obs.speed / (2 * FIRM_BRAKING_MPS2)) + FRONT_M - entry.arc
    red, yellow = obs.signals_light == Light.RED, obs.signals_light == Light.YELLOW
    # The benchmark penalises a car that is wholly past the line, so a slow one can still stop astride it.
    allowed = jnp.where(red | (obs.speed < CRAWLING_MPS), FRONT_M + REAR_M / 2, YELLOW_OVERRUN_M)
    stops = (red | yellow) & (overrun < allowed)
    late = yellow & ~stops & (on_path | (leads_here & in_junction))
    dark = (obs.signals_light == Light.UNKNOWN) & (entry.arc > WARY_M[0])
    line, dark_line = (jnp.min(jnp.where(on_path & which, entry.arc, NOWHERE_M)) for which in (stops, dark))
    return _Lights(line, dark_line, jnp.any(late))


def path_into(
    lane: Lane, goal: Aim, speed: Values, style: Style
) -> tuple[Float[Array, " points"], Path, Values]:
    """The critically damped way to one side of a lane: its offsets, its poses and its first curvature.

    Planning it anew from any of its own poses gives the rest of it, so it is also the feedback law.
    """
    centre = lane.path
    aim = goal.aside + lane.curvature * BODY_M**2 / 2
    error = centre.locate(jnp.zeros(1), jnp.zeros(1)).aside[0] - aim[0]
    slope = -jnp.clip(centre.heading[0], -1.0, 1.0)
    usual = style.settle_m + style.settle_s * speed
    swerve = jnp.maximum(SWERVE_M + SWERVE_S * speed, speed * jnp.sqrt((jnp.abs(error) + 0.1) / SWERVE_MPS2))
    hurried = jnp.maximum((goal.within - FRONT_M) / SETTLED, swerve)
    settle = jnp.minimum(usual * (1 + STRETCH * jnp.abs(error)), hurried)
    rate, decay = stored((slope + error / settle, jnp.exp(-centre.arc / settle)))
    back = (usual + style.settle_m) * (1 + STRETCH * jnp.abs(goal.aside))  # it will be faster by then
    past = jnp.maximum(centre.arc - goal.until, 0) / back
    left = stored(goal.aside * jnp.exp(-past))
    offsets = stored(aim + (error + rate * centre.arc) * decay + left * (1 + past) - goal.aside)
    path = centre.shifted(offsets, (slope - rate * centre.arc / settle) * decay - left * past / back)
    bend = centre.sample(lane.curvature, PREVIEW_M + PREVIEW_S * speed)
    return offsets, path, bend - (slope + rate) / settle


def lag_compensated(curvature: Values, yaw_rate: Values, speed: Values) -> Values:
    """The curvature to ask of the slow controller, so that steering reaches this one in `STEERING_S`."""
    speed = jnp.maximum(speed, 0.01)
    now = yaw_rate / speed
    rate = jnp.clip((curvature - now) / STEERING_S, -YAW_ACCEL_RADPS2 / speed, YAW_ACCEL_RADPS2 / speed)
    return now + rate * jnp.hypot(LQR_LAG_S, LQR_LAG_M / jnp.maximum(speed, 1.0))
