"""The route in words, for planners that take a prompt. It runs on the host. Angles are in degrees."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from odyssey_jax.errors import InputError
from odyssey_jax.geometry.polyline import arc_lengths

FOLLOW = "follow the road"
MIN_POINTS, MIN_LENGTH_M = 10, 10.0
SMOOTHING_POINTS = 7
BENDING_DEG_PER_M = 1.0
MERGE_M = 8  # bends to one side that are nearer than this are one bend
MEASURED_M = 40  # of a bend count towards its angle
BEND_DEG, TURN_DEG = 15.0, 35.0
JOG_M, JOG_DEG = 25, 20.0  # opposite bends this near, which leave less than this angle, cancel
NOW_M = 5


class _Bend(NamedTuple):
    start_m: int
    end_m: int
    angle: float  # left is positive


def navigation_sentence(route: ArrayLike, mask: ArrayLike) -> str | None:
    """The next two turns of an observation's route. None if too little is left: use the driving command.

    >>> metres = np.arange(120.0)
    >>> corner = np.column_stack([np.minimum(metres, 35), np.maximum(metres - 35, 0)])
    >>> navigation_sentence(corner, metres < 119)
    'turn left in 30 m, then follow the road'
    """
    rows, valid = np.asarray(route, float), np.asarray(mask, bool)
    if rows.ndim != 2 or rows.shape[1] < 2 or valid.shape != rows.shape[:1]:
        raise InputError(
            f"a route is rows that begin with x and y, and its mask has a flag for each; "
            f"these have the shapes {rows.shape} and {valid.shape}"
        )
    points = rows[valid, :2]
    if not np.isfinite(points).all():
        raise InputError("the route has a valid point that is not finite")
    if len(points) < MIN_POINTS or not valid[: len(points)].all() or arc_lengths(points)[-1] < MIN_LENGTH_M:
        return None
    turns = [bend for bend in _without_jogs(_bends(_directions(points))) if abs(bend.angle) >= TURN_DEG]
    if not turns:
        return FOLLOW
    first, then = [*("turn left" if turn.angle > 0 else "turn right" for turn in turns), FOLLOW][:2]
    ahead = turns[0].start_m
    unit = 5 if ahead < 50 else 10
    when = "now" if ahead < NOW_M else f"in {unit * round(ahead / unit)} m"
    return f"{first} {when}, then {then}"


def _directions(points: Float[np.ndarray, "points 2"]) -> Float[np.ndarray, " metres"]:
    """Of each metre. The first three lead from the ego's own heading into the route's."""
    arc = arc_lengths(points)
    x, y = (np.interp(np.arange(arc[-1]), arc, column) for column in points.T)
    if len(x) > 2 * SMOOTHING_POINTS:
        mean = np.full(SMOOTHING_POINTS, 1 / SMOOTHING_POINTS)
        x, y = (np.convolve(np.pad(one, SMOOTHING_POINTS // 2, "edge"), mean, "valid") for one in (x, y))
    direction = np.degrees(np.unwrap(np.arctan2(np.diff(y), np.diff(x))))
    direction -= 360 * np.round(direction[3] / 360)
    direction[:3] = direction[3] * np.arange(3) / 3
    return direction


def _bends(direction: Float[np.ndarray, " metres"]) -> list[_Bend]:
    rate = np.gradient(direction)
    runs: list[list[int]] = []
    for metre in np.flatnonzero(np.abs(rate) > BENDING_DEG_PER_M).tolist():
        if runs and rate[metre] * rate[runs[-1][1]] > 0 and metre - runs[-1][1] < MERGE_M:
            runs[-1][1] = metre
        else:
            runs.append([metre, metre])
    widened = [(max(first - 1, 0), min(last + 1, len(direction) - 1)) for first, last in runs]
    bends = [_Bend(a, b, direction[min(b, a + MEASURED_M)] - direction[a]) for a, b in widened]
    return [bend for bend in bends if abs(bend.angle) >= BEND_DEG]


def _without_jogs(bends: list[_Bend]) -> list[_Bend]:
    if len(bends) < 2:
        return bends
    first, second = bends[:2]
    near = second.start_m - first.end_m < JOG_M
    if near and first.angle * second.angle < 0 and abs(first.angle + second.angle) < JOG_DEG:
        return _without_jogs(bends[2:])
    return [first, *_without_jogs(bends[1:])]
