"""Reactive vehicles, and where their paths put them. Slots are the last axis of every array."""

from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.boxes import Boxes
from odyssey_jax.geometry.frames import ratio, wrap
from odyssey_jax.world.fleet_tables import Rails

T = TypeVar("T")
Slots = Float[Array, " slots"]


class Path(struct.PyTreeNode):
    """The last rails that each vehicle has chosen, oldest first. A short path repeats its first leg.

    Arc lengths and knots are counted along the whole path. A straight link joins one rail to the next.
    """

    rail: Int[Array, "legs slots"]
    start: Float[Array, "legs slots"]
    first_knot: Int[Array, "legs slots"]
    knot_shift: Int[Array, "legs slots"]  # from the path's count to the row of `Rails.knots`
    end: Slots

    @classmethod
    def along(cls, rails: Rails, rail: Int[Array, "_ slots"], legs: int) -> Self:
        """Paths that begin on the last of these rails, and remember the others."""
        rail = jnp.concatenate([jnp.tile(rail[:1], (legs - len(rail), 1)), rail])
        shift = jnp.broadcast_to(rails.first_knot[rail[-1:]], rail.shape)
        return cls(rail, jnp.zeros(rail.shape), jnp.zeros_like(rail), shift, rails.length[rail[-1]])

    def leg_at(self, arc: Slots) -> Int[Array, " slots"]:
        """The leg that holds each arc length."""
        return jnp.sum(self.start[1:] <= arc[None], axis=0, dtype=jnp.int32)

    def locate(self, rails: Rails, arc: Slots) -> tuple[Slots, Slots, Slots, Int[Array, " slots"]]:
        """The x, y and heading at each arc length, within the path's ends, and the last knot before it."""
        arc = jnp.clip(arc, self.start[0], self.end)
        leg = self.leg_at(arc)
        after = jnp.minimum(leg + 1, len(self.rail) - 1)
        rail, start = row_of(self.rail, leg), row_of(self.start, leg)
        length, intervals, first = rails.length[rail], rails.intervals[rail], rails.first_point[rail]
        on_link = (arc > start + length) & (after > leg)
        position = ratio(arc - start, length) * intervals
        point = jnp.where(on_link, intervals, jnp.clip(position.astype(jnp.int32), 0, intervals - 1))
        link_share = ratio(arc - start - length, row_of(self.start, after) - start - length)
        share = jnp.where(on_link, link_share, position - point)
        x, y, heading, knot = rails.points[first + point].T
        ahead = jnp.where(on_link, rails.first_point[row_of(self.rail, after)], first + point + 1)
        next_x, next_y, next_heading, _ = rails.points[ahead].T
        return (
            x + share * (next_x - x),
            y + share * (next_y - y),
            heading + share * wrap(next_heading - heading),
            knot.astype(jnp.int32) - row_of(self.knot_shift, leg),
        )


class Fleet(struct.PyTreeNode):
    """Vehicles in slots. An idle slot holds finite values that mean nothing."""

    active: Bool[Array, " slots"]
    candidate: Int[Array, " slots"]
    run: Int[Array, " slots"]  # the part of its log that tells which way it meant to go
    order: Int[Array, " slots"]  # rises in the order of joining
    length: Slots
    width: Slots
    path: Path
    arc: Slots  # it may run past the path's end, where the pose stays
    speed: Slots
    accel: Slots
    speed_limit: Slots  # the last one on its path, or zero
    stall: Float[Array, "3 slots"]  # where it last made headway, and the ticks since; -1 while it is due

    @classmethod
    def of(cls, **fields: Any) -> Self:
        """Vehicles that have just joined."""
        zeros = jnp.zeros_like(fields["speed"])
        return cls(accel=zeros, stall=jnp.stack([zeros, zeros, zeros - 1]), **fields)

    @property
    def remaining(self) -> Slots:
        """The length of path ahead of the centre [m]."""
        return self.path.end - self.arc

    def box(self, rails: Rails) -> Boxes:
        """The bodies."""
        x, y, heading, _ = self.path.locate(rails, self.arc)
        return Boxes(x, y, jnp.cos(heading), jnp.sin(heading), self.length, self.width)


def row_of(table: Any, row: Int[Array, " slots"]) -> Array:
    """One row's entry for each slot."""
    return jnp.take_along_axis(table, row[None], axis=0, mode="promise_in_bounds")[0]


def pick(tree: T, slot: Any) -> T:
    """Index the slots of every array in a pytree."""
    return jax.tree.map(lambda values: values[..., slot], tree)


def join(*trees: T, axis: int = -1) -> T:
    """Concatenate pytrees, by default along their slots."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=axis), *trees)


def blend(chosen: Bool[Array, " slots"], if_true: T, if_false: T) -> T:
    """`jnp.where` on the slots of whole pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(jnp.broadcast_to(chosen, b.shape), a, b), if_true, if_false)


def expand(tree: T, axis: int | tuple[int, ...]) -> T:
    """Give every array of a pytree new axes, to broadcast."""
    return jax.tree.map(lambda values: jnp.expand_dims(values, axis), tree)


def nth_true(mask: Bool[Array, " n"], rank: Int[Array, " m"]) -> Int[Array, " m"]:
    """The index of the true entry with each rank, or the last index where there are too few."""
    found = jnp.sum(ranks(mask)[None] <= rank[:, None], axis=1, dtype=jnp.int32)
    return jnp.minimum(found, len(mask) - 1)


def ranks(mask: Bool[Array, " n"]) -> Int[Array, " n"]:
    """How many entries are true up to and including each."""
    return jnp.cumsum(mask, dtype=jnp.int32)
