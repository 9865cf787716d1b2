"""Stretches of a vehicle's path as chains of boxes, each as wide as the vehicle.

The corridor is the path ahead, in which the vehicle looks for a leader. It has a fixed number of chords, and
what lies beyond them is the far path. The footprint is the vehicle's own box, together with the path that it
sweeps within the IDM's time headway. Gaps are measured between footprints. All is in the World's frame [m].
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.backward import with_slope_of
from odyssey_jax.geometry.boxes import Boxes, separation
from odyssey_jax.geometry.frames import norm, ratio
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.loops import for_range
from odyssey_jax.traffic.reactive.fleet import Fleet, Path, Slots
from odyssey_jax.traffic.reactive.slots import Packed, count_true, expand, fold, pack, pick
from odyssey_jax.world.fleet_tables import Baselines
from odyssey_jax.xla import decided, stored

CHORDS = 12  # of a corridor. A straight lane takes one, and a turn at a junction about six
PIECES = 4  # of a footprint's swept path

Points = Float[Array, "points slots"]

_ROUNDING_M = 0.25  # more than float32 loses in the width of a long and straight far path


class Outline(NamedTuple):
    """Some knots in a row of each path. The path's end repeats."""

    x: Points
    y: Points
    arc: Points

    def sample(self, start: Float[Array, "... slots"], end: Float[Array, "... slots"]) -> tuple[Array, Array]:
        """The ends of equal pieces between two arc lengths, on a new first axis."""
        start, end = (
            jnp.minimum(arc, jnp.broadcast_to(self.arc[-1], arc.shape))[None] for arc in (start, end)
        )
        shares = np.linspace(0, 1, PIECES + 1, dtype=np.float32).reshape(-1, *[1] * (start.ndim - 1))
        arc, span = stored((start + shares * (end - start), jnp.diff(self.arc, axis=0)))
        leading = tuple(range(1, arc.ndim))
        share = jnp.clip(
            arc[None] - jnp.expand_dims(self.arc[:-1], leading), 0, jnp.expand_dims(span, leading)
        )

        chord = decided(count_true(jnp.expand_dims(self.arc[1:-1], leading) <= arc[None]))

        def along(values: Points) -> Array:
            slope = jnp.expand_dims(stored(jnp.diff(values, axis=0) / jnp.maximum(span, 1e-6)), leading)
            found = sum(jnp.unstack(share * slope), jnp.broadcast_to(values[0], arc.shape))
            # Only the chord that a point lies on moves it, so a gradient need not visit the others.
            direction = jnp.take_along_axis(slope, chord[None], axis=0, mode="promise_in_bounds")[0]
            return with_slope_of(found, lax.stop_gradient(stored(direction)) * arc)

        return stored((along(self.x), along(self.y)))


def outline(path: Path, first: Int[Array, " slots"], baselines: Baselines) -> Outline:
    """The outline of each path, from its knot `first` on."""
    knot = first[None] + jnp.arange(CHORDS + 1)[:, None]
    start, shift = path.start[:1], path.knot_shift[:1]
    for leg in range(1, len(path.baseline)):
        reached = path.first_knot[leg][None] <= knot
        start = jnp.where(reached, path.start[leg][None], start)
        shift = jnp.where(reached, path.knot_shift[leg][None], shift)
    last = stored(baselines.last_knot[path.baseline[-1:]])
    row, start = stored((jnp.where(reached, jnp.minimum(knot + shift, last), knot + shift), start))
    x, y, arc = jnp.moveaxis(stored(baselines.knots[row]), -1, 0)
    return stored(Outline(x, y, start + arc))


def chain(x: Array, y: Array, width: Slots) -> Packed:
    """A box from each point to the next. One without length has a negative width, and touches nothing."""
    dx, dy = jnp.diff(x, axis=0), jnp.diff(y, axis=0)
    length = stored(norm(dx, dy))
    width = jnp.where(length > 1e-3, jnp.broadcast_to(width, length.shape), -FAR)
    cos, sin = ratio(dx, length, if_zero=1.0), ratio(dy, length)
    return pack(Boxes(x[:-1] + dx / 2, y[:-1] + dy / 2, cos, sin, length, width))


def corridor(line: Outline, fleet: Fleet) -> Packed:
    """The path from each vehicle's centre on, as wide as the vehicle."""
    ahead, box = line.arc > fleet.arc[None], fleet.box
    x, y = stored((jnp.where(ahead, line.x, box.x[None]), jnp.where(ahead, line.y, box.y[None])))
    return chain(x, y, box.width)


def footprints(
    line: Outline, fleets: tuple[Fleet, ...], headway_s: float
) -> Float[Array, "6 boxes fleets slots"]:
    """For several states of a fleet: the body, then the path that it sweeps within the time headway."""
    arc, end, speed = (
        jnp.vstack(rows) for rows in zip(*((f.arc, f.path.end, f.speed) for f in fleets), strict=True)
    )
    size = fleets[0].box
    front = jnp.minimum(arc + size.length[None] / 2 + headway_s * speed, end)
    swept = chain(*line.sample(jnp.minimum(arc, end), front), size.width)
    bodies = jnp.concatenate([pack(fleet.box)[:, None] for fleet in fleets], axis=1)
    return stored(jnp.concatenate([stored(bodies[:, None]), swept], axis=1))


def bounding_box(footprints: Float[Array, "6 boxes fleets slots"]) -> Packed:
    """A box around all of each vehicle's footprints. It lies along their middle piece, to be tight."""
    frame, pieces = Boxes(*footprints[:, PIECES // 2, 0]), Boxes(*footprints)
    seen, real = pieces.seen_from(expand(frame, (0, 1))), pieces.width >= 0
    cos, sin = jnp.abs(seen.cos), jnp.abs(seen.sin)
    length, width = seen.length * cos + seen.width * sin, seen.length * sin + seen.width * cos
    sides = np.array([1, -1], np.float32)[:, None]

    def span(centre: Array, size: Array) -> tuple[Slots, Slots]:
        reach = jnp.where(
            real[:, :, None], sides[None, None] * centre[:, :, None] + size[:, :, None] / 2, -FAR
        )
        high, low = stored(fold(lax.max, reach, 2))
        return (high - low) / 2, high + low

    (x, length), (y, width) = span(seen.x, length), span(seen.y, width)
    centre = frame.x + x * frame.cos - y * frame.sin, frame.y + x * frame.sin + y * frame.cos
    return pack(Boxes(*centre, frame.cos, frame.sin, length, width))


def chains_touch(a: Packed, b: Packed) -> Bool[Array, "..."]:
    """Whether any box of one chain touches any of the other. Chains run along the axis after the fields."""
    return fold(lax.min, separation(Boxes(*a[:, :, None]), Boxes(*b[:, None])), 2) <= 0


def chain_distance(a: Packed, b: Packed) -> Float[Array, "..."]:
    """The distance between two chains [m]; zero if they touch."""
    return _root(fold(lax.min, _squares(a, b), 2))


def nearest_pair_distance(a: Packed, chains: Packed, column: Int[Array, " slots"]) -> Slots:
    """`chain_distance` to one of `chains` for each slot. Its gradient visits only the two nearest boxes."""
    squares = stored(_squares(*lax.stop_gradient((a, stored(chains[..., column])))))
    own, other = jnp.divmod(jnp.argmin(squares.reshape(-1, len(column)), axis=0), chains.shape[1])
    box = jnp.sum(jnp.where(jnp.arange(a.shape[1])[None, :, None] == own[None, None], a, 0), axis=1)
    return _root(_square(*stored((Boxes(*box), Boxes(*chains[:, other, column])))))


def _root(square: Float[Array, "..."]) -> Float[Array, "..."]:
    return stored(jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0))


def _squares(a: Packed, b: Packed) -> Float[Array, "..."]:
    """From each box of one chain to each of the other."""
    return _square(Boxes(*a[:, :, None]), Boxes(*b[:, None]))


def _square(one: Boxes, other: Boxes) -> Float[Array, "..."]:
    """The squared distance between boxes."""
    square = jnp.minimum(_corner_square(one, other), _corner_square(other, one))
    square = jnp.where(separation(one, other) > 0, square, 0)
    return jnp.where(jnp.minimum(one.width, other.width) < 0, FAR * FAR, square)


def _corner_square(box: Boxes, other: Boxes) -> Float[Array, "..."]:
    """The squared distance from a box to the nearest corner of another."""
    seen, square = other.seen_from(box), jnp.float32(jnp.inf)
    for ahead, left in ((0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5), (0.5, -0.5)):
        x = seen.x + ahead * seen.length * seen.cos - left * seen.width * seen.sin
        y = seen.y + ahead * seen.length * seen.sin + left * seen.width * seen.cos
        x, y = jnp.maximum(jnp.abs(x) - box.length / 2, 0), jnp.maximum(jnp.abs(y) - box.width / 2, 0)
        square = jnp.minimum(square, x * x + y * y)
    return square


class FarPaths(NamedTuple):
    """The part of each path that lies beyond its corridor, in parts of `CHORDS` chords.

    Few paths have one, and few of those have anything near them. So a box around each is tested first, and
    its chords are made only for one vehicle at a time. No gradient passes through it.
    """

    path: Path
    knot: Int[Array, " slots"]  # its first
    width: Slots
    parts: Int[Array, " slots"]
    bounds: Packed  # without a far path, a box that touches nothing

    def part(self, number: Int[Array, ""], baselines: Baselines) -> tuple[Outline, Packed]:
        """The knots and the corridor of one part of each far path."""
        line = outline(self.path, self.knot + number * CHORDS, baselines)
        return line, chain(line.x, line.y, self.width)

    def touches(self, slot: Int[Array, ""], chains: Packed, baselines: Baselines) -> Bool[Array, " chains"]:
        """Which of some chains touch the far path of one vehicle."""
        own = stored(pick(self, slot[None]))

        def visit(number: Int[Array, ""], touched: Array) -> Array:
            return touched | chains_touch(own.part(number, baselines)[1], chains)

        return for_range(jnp.int32(0), own.parts[0], visit, jnp.zeros(chains.shape[-1], bool))


def far_paths_of(fleet: Fleet, line: Outline, baselines: Baselines) -> FarPaths:
    """A far path is bounded by the ellipse that has its ends as foci, and its length as the major axis."""
    fleet, line = lax.stop_gradient((fleet, line))
    path, knot, width = fleet.path, fleet.knot + CHORDS, fleet.box.width
    last = stored(baselines.last_knot[path.baseline[-1]])
    parts = stored(jnp.maximum(lax.div(last - path.knot_shift[-1] - knot + CHORDS - 1, CHORDS), 0))
    x, y, _ = stored(baselines.knots[last]).T
    dx, dy, length = x - line.x[-1], y - line.y[-1], path.end - line.arc[-1]
    span = stored(norm(dx, dy))
    minor = jnp.sqrt(jnp.maximum(length * length - span * span, 0)) + _ROUNDING_M
    cos, sin = ratio(dx, span, if_zero=1.0), ratio(dy, span)
    centre = x - dx / 2, y - dy / 2
    bounds = Boxes(*centre, cos, sin, length + width, jnp.where(parts > 0, minor + width, -FAR))
    return FarPaths(path, knot, width, parts, pack(bounds))
