"""Nearest points on one polyline, on the device."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry import polyline
from odyssey_jax.geometry.frames import Values, norm
from odyssey_jax.geometry.table import window_of
from odyssey_jax.xla import decided, index_of_min, stored

FAR = 1e6  # m; a segment filled with this value is padding, and never the nearest

SegmentTable = Float[Array, "6 _"]  # the fields of `Segments`, stacked


class Segments(NamedTuple):
    """Start [m], unit direction, length [m] and the arc length at the start [m]."""

    x: Values
    y: Values
    cos: Values
    sin: Values
    length: Values
    arc: Values

    def project(self, xy: Float[Array, "2 *points"]) -> tuple[Values, Values, Values]:
        """How far along each segment its nearest point lies, and the vector from there to `xy`."""
        dx, dy = xy[0] - self.x, xy[1] - self.y
        along = jnp.clip(dx * self.cos + dy * self.sin, 0, self.length)
        return along, dx - along * self.cos, dy - along * self.sin


ARC = Segments._fields.index("arc")  # its row in a `SegmentTable`


class Nearest(NamedTuple):
    """The nearest point of a polyline: its segment, its arc length [m] and its distance [m]."""

    segment: Int[Array, ""]
    arc: Float[Array, ""]
    distance: Float[Array, ""]


def segment_table(line: polyline.Points) -> Float[np.ndarray, "6 _"]:
    """The segments of a polyline, without those of zero length. A single point gives one such segment."""
    line = polyline.without_repeats(line)
    if len(line) == 1:
        return np.array([*line[0], 1.0, 0.0, 0.0, 0.0])[:, None]
    arc = polyline.arc_lengths(line)
    length = np.diff(arc)
    return np.vstack([line[:-1].T, np.diff(line, axis=0).T / length, length, arc[:-1]])


def window(table: SegmentTable, start: Int[Array, ""], size: int) -> tuple[Int[Array, ""], SegmentTable]:
    """`size` segments from `start`, moved back where the table ends, and the index of the first."""
    size = min(size, table.shape[1])
    start = jnp.clip(start, 0, table.shape[1] - size)
    return start, window_of(table, start, size, axis=1)


def nearest(
    table: SegmentTable,
    xy: Float[Array, "2"],
    allowed: Bool[Array, " _"] | None = None,
    *,
    latest: bool = False,
) -> Nearest:
    """The nearest point among the allowed segments. The earliest wins a tie, or the latest."""
    _, dx, dy = Segments(*lax.stop_gradient(table[:])).project(lax.stop_gradient(xy))
    square = dx * dx + dy * dy
    index = index_of_min(square if allowed is None else jnp.where(allowed, square, jnp.inf), latest=latest)
    winner = Segments(*table[:, stored(decided(index))])
    along, dx, dy = winner.project(xy)
    return stored(Nearest(index, winner.arc + along, norm(dx, dy)))
