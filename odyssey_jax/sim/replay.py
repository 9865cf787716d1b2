"""Actors that follow the log.

Which row of which track a clock shows at which age does not depend on the ego, so `prepare` writes
it all into a reel. A tick only looks up each clock's age, and applies the ego gate.
"""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.boxes import Boxes, overlap_area, separation
from odyssey_jax.geometry.frames import norm, ratio
from odyssey_jax.loops import for_each, stored, take
from odyssey_jax.rules import DT, GateRules, Rules
from odyssey_jax.world.bodies import Actors
from odyssey_jax.world.interfaces import Moment
from odyssey_jax.world.tables import Reel, World

Dropped = Bool[Array, " tracks"]


class Replay(struct.PyTreeNode):
    """Non-reactive traffic. Its memory is the set of tracks that the ego gate has dropped."""

    def init(self, world: World, rules: Rules, now: Moment) -> tuple[Dropped, Actors]:
        """The memory and the actors at tick 0."""
        return self.step(jnp.zeros(world.capacity("tracks"), bool), world, rules, now)

    def step(self, memory: Dropped, world: World, rules: Rules, now: Moment) -> tuple[Dropped, Actors]:
        """The memory and the actors at the next tick."""
        actors, spawns = play(world.replay, world, now, world.capacity("slots"))
        return gate(memory, actors, spawns, now.ego.box, rules.gate)


def play(reel: Reel, world: World, now: Moment, slots: int) -> tuple[Actors, Bool[Array, " slots"]]:
    """What a reel shows now, and which of those actors spawn on this tick."""
    age = jnp.minimum(jnp.concatenate([now.tick[None], now.section_age]), reel.last_age)
    clock = jnp.arange(len(age))
    first = reel.start[clock, jnp.maximum(age, 0)]
    count = reel.start[clock, jnp.maximum(age + 1, 0)] - first
    # Clocks fill the slots one after another. Their entries lie in the same order, so the last clock
    # that starts at or before a slot is also the one that is furthest ahead of it.
    first_slot = jnp.sum(jnp.where(clock[:, None] < clock[None], count[:, None], 0), axis=0)
    slot = jnp.arange(slots)
    lead = jnp.max(jnp.where(first_slot[:, None] <= slot[None], (first - first_slot)[:, None], 0), axis=0)
    present = slot < jnp.sum(count)
    pose, word = stored(tuple(reel.entries[stored(jnp.where(present, slot + stored(lead), 0))].T))
    track = word >> 4
    *box, vx, vy = stored(tuple(_logged_poses(world, pose, track)))
    actors = Actors(track, word >> 1 & 7, Boxes(*box), vx, vy, present, overflow=jnp.sum(count) > slots)
    return actors, present & (word & 1 == 1)


def gate(
    dropped: Dropped, actors: Actors, spawns: Bool[Array, " slots"], ego: Boxes, rules: GateRules
) -> tuple[Dropped, Actors]:
    """Drop, for the whole episode, each actor that would spawn on the ego or right in front of it."""
    tight = is_tight_ahead(ego, actors.box, rules)

    def judge(slot: Int[Array, ""], dropped: Dropped) -> Dropped:
        fails = tight[slot] | (overlap_area(ego, take(actors.box, slot)) > rules.overlap_m2)
        return dropped | (fails & (jnp.arange(len(dropped)) == actors.id[slot]))

    dropped = for_each(spawns & (tight | (separation(ego, actors.box) < 0)), judge, dropped)
    return dropped, actors.replace(present=actors.present & ~dropped[actors.id])


def is_tight_ahead(ego: Boxes, boxes: Boxes, rules: GateRules) -> Bool[Array, "..."]:
    """Whether a box is close in front of the ego. Its heading plays no part."""
    boxes = boxes.seen_from(ego)
    close = (boxes.x > 0) & (boxes.x - (ego.length + boxes.length) / 2 < rules.ahead_m)
    return close & (jnp.abs(boxes.y) <= (ego.width + boxes.width) / 2 + rules.aside_m)


def _logged_poses(
    world: World, pose: Int[Array, " slots"], track: Int[Array, " slots"]
) -> Float[Array, "8 slots"]:
    if world.time_shift is None:
        return world.poses.rows[pose].T
    shift = world.time_shift[track] / DT
    first, last = world.poses.span[track].T
    whole = jnp.floor(shift).astype(jnp.int32)
    before, after = (world.poses.rows[jnp.clip(pose + whole + step, first, last)].T for step in (0, 1))
    rows = before + (after - before) * (shift - whole)[None]
    return rows.at[2:4].set(ratio(rows[2:4], norm(rows[2], rows[3])[None]))
