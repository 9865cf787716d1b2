"""Stretches of path as chains of boxes: the corridor that a vehicle watches, and the footprint it claims."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from odyssey_jax.geometry.boxes import Boxes, separation
from odyssey_jax.geometry.frames import norm, ratio
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.sim.reactive.fleet import Fleet, Slots, expand, join
from odyssey_jax.world.fleet_tables import Rails

CHORDS = 12  # of a corridor. A straight lane takes one, and a turn at a junction about six
PIECES = 4  # of a footprint's strip

Points = Float[Array, "points slots"]


class Outline(NamedTuple):
    """The next knots of each path, from behind the vehicle on. The path's last knot repeats."""

    x: Points
    y: Points
    arc: Points

    def at(self, arc: Points) -> tuple[Points, Points]:
        """The points at these arc lengths, clamped to the outline's ends."""
        per_metre = 1 / jnp.maximum(jnp.diff(self.arc, axis=0), 1e-6)
        share = jnp.clip((arc[None] - self.arc[:-1, None]) * per_metre[:, None], 0, 1)
        x, y = (v[:1] + jnp.sum(share * jnp.diff(v, axis=0)[:, None], axis=0) for v in (self.x, self.y))
        return x, y

    def strip(self, start: Slots, end: Slots, width: Slots, pieces: int = PIECES) -> Boxes:
        """The path between two arc lengths, in equal pieces."""
        start, end = (jnp.clip(arc, self.arc[0], self.arc[-1])[None] for arc in (start, end))
        share = np.linspace(0, 1, pieces + 1, dtype=np.float32)[:, None]
        return chain(*self.at(start + share * (end - start)), width)


def outline(fleet: Fleet, rails: Rails) -> Outline:
    """The outline of each vehicle's path."""
    path = fleet.path
    knot = path.locate(rails, fleet.arc - fleet.length / 2)[3][None] + jnp.arange(CHORDS + 1)[:, None]
    reached = path.first_knot[:, None] <= knot[None]
    start = jnp.max(jnp.where(reached, path.start[:, None], 0), axis=0)
    steps = jnp.diff(path.knot_shift, axis=0, prepend=0)
    row = knot + jnp.sum(jnp.where(reached, steps[:, None], 0), axis=0)
    row = jnp.where(reached[-1], jnp.minimum(row, rails.last_knot[path.rail[-1:]]), row)
    x, y, arc = jnp.moveaxis(rails.knots[row], -1, 0)
    return Outline(x, y, start + arc)


def chain(x: Points, y: Points, width: Slots) -> Boxes:
    """A box from each point to the next. One without length is put far away, where it touches nothing."""
    dx, dy = jnp.diff(x, axis=0), jnp.diff(y, axis=0)
    length = norm(dx, dy)
    middle = jnp.where(length > 1e-3, x[:-1] + dx / 2, FAR), y[:-1] + dy / 2
    width = jnp.where(length > 1e-3, width[None], -FAR)
    return Boxes(*middle, ratio(dx, length, if_zero=1.0), ratio(dy, length), length, width)


def corridor(line: Outline, fleet: Fleet, box: Boxes) -> Boxes:
    """The path from each vehicle's centre on, as wide as the vehicle."""
    ahead = line.arc > fleet.arc[None]
    return chain(jnp.where(ahead, line.x, box.x[None]), jnp.where(ahead, line.y, box.y[None]), fleet.width)


def footprint(line: Outline, fleet: Fleet, box: Boxes, headway_s: float) -> Boxes:
    """The body, then the strip from its rear to where its front will be after the headway."""
    front = fleet.arc + fleet.length / 2 + headway_s * fleet.speed
    return join(expand(box, 0), line.strip(fleet.arc - fleet.length / 2, front, fleet.width), axis=0)


def bounding_box(pieces: Boxes, frame: Boxes) -> Boxes:
    """The box around each chain that lies along `frame`."""
    seen, real = pieces.seen_from(expand(frame, 0)), pieces.width >= 0
    cos, sin = jnp.abs(seen.cos), jnp.abs(seen.sin)

    def span(centre: Points, size: Points) -> tuple[Slots, Slots]:
        low = jnp.min(jnp.where(real, centre - size / 2, FAR), axis=0)
        high = jnp.max(jnp.where(real, centre + size / 2, -FAR), axis=0)
        return (low + high) / 2, high - low

    x, length = span(seen.x, seen.length * cos + seen.width * sin)
    y, width = span(seen.y, seen.length * sin + seen.width * cos)
    centre = frame.x + x * frame.cos - y * frame.sin, frame.y + x * frame.sin + y * frame.cos
    return Boxes(*centre, frame.cos, frame.sin, length, width)


def chains_touch(a: Boxes, b: Boxes) -> Bool[Array, "..."]:
    """Whether any box of one chain touches any of the other. The chains run along the first axis."""
    return jnp.any(separation(expand(a, 1), expand(b, 0)) <= 0, axis=(0, 1))


def chain_distance(a: Boxes, b: Boxes) -> Float[Array, "..."]:
    """The distance between two chains [m]; zero if they touch."""
    a, b = expand(a, 1), expand(b, 0)
    square = jnp.minimum(_corner_square(a, b), _corner_square(b, a))
    square = jnp.min(jnp.where(separation(a, b) > 0, square, 0), axis=(0, 1))
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)


def _corner_square(box: Boxes, other: Boxes) -> Float[Array, "..."]:
    """The squared distance from a box to the nearest corner of another."""
    seen, square = other.seen_from(box), jnp.inf
    for ahead, left in ((0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5), (0.5, -0.5)):
        x = seen.x + ahead * seen.length * seen.cos - left * jnp.maximum(seen.width, 0) * seen.sin
        y = seen.y + ahead * seen.length * seen.sin + left * jnp.maximum(seen.width, 0) * seen.cos
        x, y = jnp.maximum(jnp.abs(x) - box.length / 2, 0), jnp.maximum(jnp.abs(y) - box.width / 2, 0)
        square = jnp.minimum(square, x * x + y * y)
    return square
