"""Polylines and poses on the host, in float64."""

from typing import Any

import numpy as np
from jaxtyping import Float

Points = Float[np.ndarray, "_ 2"]


def wrap(angle: Any) -> Any:
    """Bring angles into [-pi, pi)."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


def direction(heading: Float[np.ndarray, "*batch"] | float) -> Float[np.ndarray, "*batch 2"]:
    """Unit vectors along headings."""
    return np.stack([np.cos(heading), np.sin(heading)], axis=-1)


def arc_lengths(line: Float[np.ndarray, "vertices 2"]) -> Float[np.ndarray, " vertices"]:
    """Distance along the line at each vertex [m]."""
    return np.concatenate([[0.0], np.cumsum(np.hypot(*np.diff(line, axis=0).T))])


def without_repeats(line: Points, *, tolerance_m: float = 1e-9) -> Points:
    """Drop each vertex that lies on the one before it."""
    return line[np.concatenate([[True], np.hypot(*np.diff(line, axis=0).T) > tolerance_m])]


def point_at(line: Points, arc: Float[np.ndarray, "*batch"] | float) -> Float[np.ndarray, "*batch 2"]:
    """The points at these arc lengths, clamped to the line's ends."""
    knots = arc_lengths(line)
    return np.stack([np.interp(arc, knots, line[:, 0]), np.interp(arc, knots, line[:, 1])], axis=-1)


def crop(line: Points, start: float, end: float) -> Points:
    """The part between two arc lengths: the vertices in between and two interpolated ends."""
    knots = arc_lengths(line)
    return np.vstack([point_at(line, start), line[(knots > start) & (knots < end)], point_at(line, end)])


def project_on_segments(
    line: Points, points: Float[np.ndarray, "points 2"]
) -> tuple[Float[np.ndarray, "points segments"], Float[np.ndarray, "points segments"]]:
    """Arc length of each segment's nearest point to each query point, and the distance to it."""
    knots = arc_lengths(line)
    length = np.diff(knots)
    ux, uy = np.diff(line, axis=0).T / np.maximum(length, 1e-300)
    dx, dy = points[:, :1] - line[:-1, 0], points[:, 1:] - line[:-1, 1]
    along = np.clip(dx * ux + dy * uy, 0.0, length)
    return knots[:-1] + along, np.hypot(dx - along * ux, dy - along * uy)


def project(
    line: Points, points: Float[np.ndarray, "points 2"]
) -> tuple[Float[np.ndarray, " points"], Float[np.ndarray, " points"]]:
    """Arc length of the line's nearest point to each query point, and the distance. Earliest on ties."""
    arc, distance = project_on_segments(line, points)
    nearest = np.arange(len(points)), distance.argmin(axis=1)
    return arc[nearest], distance[nearest]
