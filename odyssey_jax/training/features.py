"""The flat observation: the ego, its lane, its signal and the road users near its way, as one short vector.

Everything is measured along one path, so that a bend looks like a straight road. Planners that users have
trained read these numbers, so none of them may change its meaning.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from odyssey_jax.errors import InputError
from odyssey_jax.geometry.frames import Values, into_axes, wrap
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.inputs.route_lanes import GUIDE_STEP_M
from odyssey_jax.rules import EGO_LENGTH_M, EGO_WIDTH_M, REAR_AXLE_TO_CENTER_M, VehicleRules
from odyssey_jax.scene.types import ActorKind, Light
from odyssey_jax.training.actions import MAX_BRAKING_MPS2, curvature_limit

FLAT_INPUTS = ("actors", "route", "route_lanes", "route_signals", "steering")
FEATURES = 56
LANES_LEFT_OF_PATH = 4  # the feature that is the ego's offset, in units of 3 m
FEATURE_LIMIT = 5.0  # of their magnitudes

_POINTS, _ACTORS = 32, 32
_AIMS = np.array([2, 4, 7, 11])  # points of the path whose bearings are given
_BENDS = np.array([0, 2, 4, 7, 11, 17, 25])  # and those between which its turns are
_TIMES_S = np.arange(4, dtype=np.float32)  # to which road users are moved on at their velocities
_FRONT_M = REAR_AXLE_TO_CENTER_M + EGO_LENGTH_M / 2
_LANE_M, _MARGIN_M, _FAR_M = 3.3, 0.3, 1e3

Features = Float[Array, " _"]


class _Path(NamedTuple):
    """Points 2 m apart in the ego's frame, from the one abreast of the ego."""

    x: Float[Array, " points"]
    y: Float[Array, " points"]
    heading: Float[Array, " points"]

    @property
    def ego_left_m(self) -> Float[Array, ""]:
        return -_left_of_ego(self.x[0], self.y[0], self.heading[0])


class _Others(NamedTuple):
    """Road users in the path's coordinates, at each of `_TIMES_S` [m, m/s]."""

    along: Float[Array, "times actors"]
    left: Float[Array, "times actors"]
    half_length: Float[Array, "times actors"]
    half_width: Float[Array, "times actors"]
    speed: Float[Array, "times actors"]  # along the path
    present: Bool[Array, "times actors"]


def flat_observation(obs: Observation) -> Float[Array, "56"]:
    """An observation as 56 numbers between -5 and 5, for a plain network.

    It needs the inputs "actors", "route", "route_signals" and "steering".
    """
    if lacking := [
        name for name in FLAT_INPUTS if getattr(obs, name.replace("steering", "yaw_rate")) is None
    ]:
        raise InputError(f"flat_observation needs the inputs {FLAT_INPUTS}, and {lacking[0]!r} is missing")
    seen: Any = obs
    row = jnp.argmin(jnp.where(seen.route_lanes_changes < 0, _FAR_M, seen.route_lanes_changes))
    path = _path(seen, row)
    others, own = _others(seen, path), path.ego_left_m
    parts = (
        _ego(seen),
        _lane(seen, row, path),
        _signal(seen, row),
        _ahead(others, 0.0, obs.speed),
        _ahead(others, own, obs.speed),
        _beside(others, own + _LANE_M, obs.speed),
        _beside(others, own - _LANE_M, obs.speed),
        _conflicts(others, own, obs.speed),
    )
    return jnp.clip(jnp.concatenate(parts), -FEATURE_LIMIT, FEATURE_LIMIT)


def _path(obs: Any, row: Values) -> _Path:
    """A row of `route_lanes`, or the SD route where the ego is near none. It goes straight on at its end."""
    on_lane, every = obs.route_lanes_mask[row, 0], round(GUIDE_STEP_M)
    route = obs.route[::every][:_POINTS, np.array([0, 1, 4])]
    poses = jnp.where(on_lane, obs.route_lanes[row, :_POINTS, :3], route)
    valid = jnp.where(on_lane, obs.route_lanes_mask[row, :_POINTS], obs.route_mask[::every][:_POINTS])
    point = jnp.minimum(jnp.arange(_POINTS), jnp.maximum(jnp.sum(valid) - 1, 0))
    (x, y, heading), beyond = poses[point].T, GUIDE_STEP_M * (jnp.arange(_POINTS) - point)
    return _Path(x + beyond * jnp.cos(heading), y + beyond * jnp.sin(heading), heading)


def _ego(obs: Any) -> Features:
    curvature = jnp.tan(obs.steering_angle) / VehicleRules.wheelbase_m
    turning = curvature / curvature_limit(obs.speed)
    return jnp.stack([obs.speed / 5 - 1, jnp.exp(-obs.speed), obs.acceleration[0] / 3, 2 * turning])


def _lane(obs: Any, row: Values, path: _Path) -> Features:
    own = path.ego_left_m
    lanes = _left_of_ego(*obs.route_lanes[:, 0, :3].T)  # 0 in masked rows
    _, _, _, _, speed_limit, in_junction = obs.route_lanes[row, 0]
    return jnp.concatenate(
        [
            jnp.stack([own / 3, jnp.tanh(own), 3 * wrap(path.heading[0])]),
            3 * jnp.arctan2(path.y[_AIMS], path.x[_AIMS]),
            2 * wrap(jnp.diff(path.heading[_BENDS])),
            jnp.stack([lanes[0], jnp.max(lanes), jnp.min(lanes)]) / 3,
            jnp.stack([_nearness(obs.route_lanes_reach[0]), speed_limit / 15, in_junction]),
        ]
    )


def _signal(obs: Any, row: Values) -> Features:
    gap = jnp.where(obs.route_signals_mask[row], obs.route_signals[row, 3] - _FRONT_M, _FAR_M)
    lit = obs.route_signals_light[row] == np.array([Light.GREEN, Light.YELLOW, Light.RED])
    stop = jnp.stack([_nearness(gap, 4.0), _braking(gap, obs.speed)])
    return jnp.concatenate([2 * _nearness(gap) * lit, 2 * stop * lit[1], 2 * stop * lit[2]])


def _others(obs: Any, path: _Path) -> _Others:
    x, y, heading, vx, vy, length, width = obs.actors[:_ACTORS].T[:, None]
    x, y = x + _TIMES_S[:, None] * vx, y + _TIMES_S[:, None] * vy
    point = jnp.argmin(
        (x[..., None] - path.x[None, None]) ** 2 + (y[..., None] - path.y[None, None]) ** 2, -1
    )
    cos, sin = jnp.cos(path.heading)[point], jnp.sin(path.heading)[point]
    along, left = into_axes(x - path.x[point], y - path.y[point], cos, sin)
    facing, across = map(jnp.abs, into_axes(jnp.cos(heading), jnp.sin(heading), cos, sin))
    scored = obs.actors_mask & (obs.actors_kind <= ActorKind.BICYCLE)
    return _Others(
        along=along + GUIDE_STEP_M * point,
        left=left,
        half_length=(facing * length + across * width) / 2,
        half_width=(across * length + facing * width) / 2,
        speed=vx * cos + vy * sin,
        present=jnp.broadcast_to(scored[None, :_ACTORS], point.shape),
    )


def _ahead(others: _Others, left_m: Values | float, speed: Values) -> Features:
    """The first road user in a strip beside the path at each time, and how the ego closes in on today's."""
    in_front = (others.along > _FRONT_M / 2) & (others.along[:1] > 0)
    gaps = jnp.where(
        in_front & _in_strip(others, left_m), others.along - others.half_length - _FRONT_M, _FAR_M
    )
    gap, leader = jnp.min(gaps, axis=1), jnp.argmin(gaps[0])
    closing = speed - others.speed[0, leader]
    now = jnp.stack([_nearness(gap[0], 4.0), _nearness(gap[0]) * closing / 5, _braking(gap[0], closing)])
    return 2 * jnp.concatenate([_nearness(gap), now])


def _beside(others: _Others, left_m: Values, speed: Values) -> Features:
    """The nearest road user ahead of the ego's centre in a strip, and the nearest behind it."""
    ahead = others.along[0] - REAR_AXLE_TO_CENTER_M
    gaps = jnp.abs(ahead) - others.half_length[0] - EGO_LENGTH_M / 2
    sides = jnp.stack([ahead >= 0, ahead < 0]) & _in_strip(others, left_m)[:1]
    gaps = jnp.where(sides, gaps[None], _FAR_M)
    near = _nearness(jnp.min(gaps, axis=1))
    return jnp.concatenate([near, near * (others.speed[0, jnp.argmin(gaps, axis=1)] - speed) / 5])


def _conflicts(others: _Others, own_m: Values, speed: Values) -> Features:
    """How near those come that are not behind the ego, if it keeps its speed and joins the path in 3 s."""
    times = _TIMES_S[:, None]
    along = jnp.abs(others.along - REAR_AXLE_TO_CENTER_M - speed * times) - others.half_length
    aside = jnp.abs(others.left - own_m * (1 - times / _TIMES_S[-1])) - others.half_width
    gaps = jnp.maximum((along - EGO_LENGTH_M / 2) / 4, aside - EGO_WIDTH_M / 2)
    gap = jnp.min(jnp.where(others.present & (others.along[:1] > 0), gaps, _FAR_M), axis=1)
    return 2 * _nearness(gap, 0.7)


def _in_strip(others: _Others, left_m: Values | float) -> Bool[Array, "times actors"]:
    return others.present & (jnp.abs(others.left - left_m) < others.half_width + EGO_WIDTH_M / 2 + _MARGIN_M)


def _left_of_ego(x: Values, y: Values, heading: Values) -> Values:
    """How far to the left of the rear axle a line through this pose passes [m]."""
    return into_axes(x, y, jnp.cos(heading), jnp.sin(heading))[1]


def _nearness(gap_m: Values, scale_m: float = 20.0) -> Values:
    """1 at a gap of 0, and 0 where there is nothing."""
    return jnp.exp(-jnp.maximum(gap_m, 0) / scale_m)


def _braking(gap_m: Values, speed: Values) -> Values:
    """The share of the hardest braking that sheds this speed within the gap, up to 1.5."""
    return jnp.minimum(jnp.maximum(speed, 0) ** 2 / (2 * jnp.maximum(gap_m, 0.5) * MAX_BRAKING_MPS2), 1.5)
