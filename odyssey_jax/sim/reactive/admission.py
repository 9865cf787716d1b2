"""Late vehicles: who is waiting to join the fleet, and who has room."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.boxes import Boxes, separation
from odyssey_jax.geometry.frames import Values, norm
from odyssey_jax.loops import for_each, one_by_one
from odyssey_jax.rules import DT, WARMUP_TICKS, FleetRules, IdmRules, Rules
from odyssey_jax.sim.reactive import strips
from odyssey_jax.sim.reactive.fleet import Fleet, Path, blend, expand, join, nth_true, pick, ranks
from odyssey_jax.world.bodies import Actors
from odyssey_jax.world.interfaces import Moment
from odyssey_jax.world.tables import World

SAME_WAY_COS = float(np.cos(np.radians(30)))
LANE_MARGIN_M = 0.5
EGO_REACTION_S = 1.0
EGO_STOPS = 3.0  # a vehicle enters this many stopping distances ahead of the ego
CLAIM_M, CLAIM_MARGIN_M = 100.0, 0.25  # the path that a vehicle from another lane must keep clear of
CROSSING_S = 1.0
CROSSING_DEPTH_M = 0.05  # boxes that cut this deep into each other share about 0.01 m^2

Candidates = Bool[Array, " candidates"]


class Due(NamedTuple):
    """Where each candidate's life stands."""

    valid: Candidates
    start: Int[Array, " candidates"]  # the row of `Starts`
    pose: Int[Array, " candidates"]  # the row of `Poses`


class Movers(NamedTuple):
    """Vehicles, as the tests see them."""

    box: Boxes
    speed: Float[Array, " slots"]
    footprint: Boxes
    claim: Boxes


def due_now(world: World, now: Moment) -> Due:
    """The candidates that are on a valid row of their logs."""
    table = world.reactive.candidates
    age = now.section_age[table.section]
    row = age - table.first_age
    alive = (age >= 0) & (row >= 0) & (row < table.rows)
    start = jnp.where(alive, table.first_start + row, 0)
    pose = world.reactive.starts.pose[start]
    return Due(alive & (pose >= 0), start, pose)


def admit(
    fleet: Fleet, free: Candidates, due: Due, obstacles: Actors, world: World, rules: Rules, now: Moment
) -> tuple[Fleet, Candidates, Bool[Array, ""]]:
    """The fleet with those of the `free` candidates that have room; those that never will; and overflow."""
    ego, rails = now.previous_ego.box, world.reactive.rails
    x, y = world.poses.rows[due.pose, :2].T
    wanting = free & due.valid & (norm(x - ego.x, y - ego.y) <= rules.fleet.radius_m)
    waiting, snapped, has_lane = _waiting(wanting, due, world, now)

    both = join(fleet, waiting)
    box, line = both.box(rails), strips.outline(both, rails)
    # A hand-off vehicle has no footprint until its first move.
    unmoved = (now.tick == WARMUP_TICKS) & (jnp.arange(len(both.arc)) < len(fleet.arc))
    footprint = strips.footprint(line, both, box, jnp.where(unmoved, 0, rules.idm.headway_s))
    movers = Movers(box, both.speed, footprint, _claim(strips.corridor(line, both, box), line, both))
    placed, joins = _judge(
        snapped,
        waiting.active & has_lane,
        waiting.run >= 0,
        fleet.active,
        movers,
        (obstacles.box, obstacles.present),
        (ego, now.previous_ego.center_speed),
        rules.idm,
        rules.fleet,
    )
    unfit = waiting.active & (~has_lane | (placed & (waiting.run < 0)))
    vacancy = ranks(~fleet.active) - 1
    filled = ~fleet.active & (vacancy < jnp.sum(joins))
    overflow = (jnp.sum(wanting) > len(joins)) | (jnp.sum(filled) < jnp.sum(joins))
    fleet = blend(filled, pick(waiting, nth_true(joins, vacancy)), fleet)
    return fleet, marked(waiting.candidate, unfit, len(free)), overflow


def marked(index: Int[Array, " slots"], mask: Bool[Array, " slots"], size: int) -> Bool[Array, " _"]:
    """Flags that are set at the masked indices."""
    return jnp.zeros(size, bool).at[jnp.where(mask, index, size)].set(True, mode="drop")


def ego_clearance(ego_speed: Values, idm: IdmRules, rules: FleetRules) -> Values:
    """The bumper gap that a vehicle must leave when it enters ahead of the ego [m]."""
    stop = EGO_REACTION_S * ego_speed + ego_speed**2 / (2 * idm.hardest_decel_mps2)
    return jnp.maximum(rules.ego_ahead_m, EGO_STOPS * stop)


def braking_gap(follower_speed: Values, leader_speed: Values, idm: IdmRules) -> Values:
    """The bumper gap in which a follower can stop if both brake their hardest [m]."""
    braking = (follower_speed**2 - leader_speed**2) / (2 * idm.hardest_decel_mps2)
    return idm.min_gap_m + jnp.maximum(DT * (follower_speed - leader_speed) + braking, 0)


def _waiting(wanting: Candidates, due: Due, world: World, now: Moment) -> tuple[Fleet, Boxes, Array]:
    """The candidates as vehicles on their start lanes, their snapped boxes, and whether they have a lane."""
    tables, slot = world.reactive, jnp.arange(world.capacity("waiting"))
    candidate = nth_true(wanting, slot)
    rail, run = tables.starts.place[due.start[candidate]].T
    *box, arc, speed = tables.starts.state[due.start[candidate]].T
    snapped, has_lane, rail = Boxes(*box), rail >= 0, jnp.maximum(rail, 0)
    waiting = Fleet.of(
        active=slot < jnp.sum(wanting),
        candidate=candidate,
        run=run,
        order=now.tick * len(slot) + slot,
        length=snapped.length,
        width=snapped.width,
        path=Path.along(tables.rails, rail[None], world.capacity("legs")),
        arc=arc,
        speed=speed,
        speed_limit=tables.rails.speed_limit[rail],
    )
    return waiting, snapped, has_lane


def _claim(corridor: Boxes, line: strips.Outline, fleet: Fleet) -> Boxes:
    """The corridor, cut off at `CLAIM_M` and widened."""
    cut = jnp.clip(line.arc[1:] - fleet.arc[None] - CLAIM_M, 0, corridor.length)
    return corridor.replace(
        x=corridor.x - cut / 2 * corridor.cos,
        y=corridor.y - cut / 2 * corridor.sin,
        length=corridor.length - cut,
        width=jnp.where(cut < corridor.length, corridor.width + 2 * CLAIM_MARGIN_M, -strips.FAR),
    )


@one_by_one
def _judge(
    snapped: Boxes,
    on_lane: Bool[Array, " waiting"],
    fits: Bool[Array, " waiting"],
    in_fleet: Bool[Array, " fleet"],
    movers: Movers,
    obstacles: tuple[Boxes, Array],
    ego: tuple[Boxes, Array],
    idm: IdmRules,
    rules: FleetRules,
) -> tuple[Bool[Array, " waiting"], Bool[Array, " waiting"]]:
    """Who has a place of its own on its lane, and who may join. `movers` are the fleet, then the waiting."""
    slots, (ego_box, ego_speed) = len(in_fleet), ego

    def judge() -> tuple[Array, Array]:
        placed = _first_come(snapped, on_lane & (separation(ego_box, snapped) > 0))
        fleet, waiting = pick(movers, slice(slots)), pick(movers, slice(slots, None))
        same_lane, ahead, gap = _in_lane(ego_box, waiting.box)
        barred = same_lane & (
            gap < jnp.where(ahead, ego_clearance(ego_speed, idm, rules), rules.ego_behind_m)
        )
        barred |= _too_close(waiting.box, waiting.speed, ego_box, ego_speed, idm)
        barred |= jnp.any(separation(ego_box, waiting.footprint) <= 0, axis=0)
        close = _too_close(
            *expand((waiting.box, waiting.speed), 0), *expand((fleet.box, fleet.speed), 1), idm
        )
        barred |= jnp.any(close & in_fleet[:, None], axis=0)

        def visit(number: Array, joined: Array) -> Array:
            has_room = _has_room(pick(waiting, number), movers, joined, *obstacles, idm)
            return joined | (has_room & (jnp.arange(len(joined)) == slots + number))

        return placed, for_each(placed & fits & ~barred, visit, jnp.append(in_fleet, nobody))[slots:]

    nobody = jnp.zeros_like(on_lane)
    return lax.cond(jnp.any(on_lane), judge, lambda: (nobody, nobody))


def _first_come(boxes: Boxes, wanted: Bool[Array, " n"]) -> Bool[Array, " n"]:
    """Those that touch no earlier box which has itself been kept."""
    index = jnp.arange(len(wanted))
    blocks = (separation(expand(boxes, 1), expand(boxes, 0)) <= 0) & (index[:, None] < index[None])
    return lax.while_loop(
        lambda kept: jnp.any(kept[0] != kept[1]),
        lambda kept: (wanted & ~jnp.any(blocks & kept[0][:, None], axis=0), kept[0]),
        (wanted, jnp.zeros_like(wanted)),
    )[0]


def _has_room(
    own: Movers, others: Movers, present: Array, obstacles: Boxes, in_the_way: Array, idm: IdmRules
) -> Bool[Array, ""]:
    """The tests of one vehicle against obstacles and the fleet. The dearest come last, if at all."""
    footprint = expand(own.footprint, 1)
    blocked = jnp.any(in_the_way & strips.chains_touch(footprint, expand(obstacles, 0)))
    clash = strips.chains_touch(footprint, others.footprint)
    blocked |= jnp.any(present & (clash | _too_close(own.box, own.speed, others.box, others.speed, idm)))
    elsewhere = present & ~_in_lane(own.box, others.box)[0]

    def meets(chord: Array, blocked: Array) -> Array:
        return blocked | jnp.any(elsewhere[None] & (separation(pick(own.claim, chord), others.claim) <= 0))

    blocked = for_each((own.claim.width >= 0) & ~blocked, meets, blocked)
    return lax.cond(blocked, lambda: jnp.array(False), lambda: ~jnp.any(present & _crosses(own, others)))


def _crosses(own: Movers, others: Movers) -> Bool[Array, " slots"]:
    """Whether a vehicle that heads another way would be hit soon, if both kept their velocities."""
    seen, times = others.box.seen_from(own.box), np.arange(0, CROSSING_S + DT / 2, DT, np.float32)[:, None]
    later = expand(seen, 0).replace(
        x=seen.x[None] + times * (others.speed * seen.cos - own.speed)[None],
        y=seen.y[None] + times * (others.speed * seen.sin)[None],
    )
    hit = jnp.any(separation(own.box.seen_from(own.box), later) < -CROSSING_DEPTH_M, axis=0)
    return hit & (seen.cos < SAME_WAY_COS)


def _in_lane(box: Boxes, other: Boxes) -> tuple[Array, Array, Array]:
    """Whether `other` is in the lane of `box`, whether it is ahead, and their bumper gap."""
    seen = other.seen_from(box)
    same = (seen.cos >= SAME_WAY_COS) & (jnp.abs(seen.y) <= (box.width + other.width) / 2 + LANE_MARGIN_M)
    return same, seen.x >= 0, jnp.abs(seen.x) - (box.length + other.length) / 2


def _too_close(box: Boxes, speed: Values, other: Boxes, other_speed: Values, idm: IdmRules) -> Array:
    same, ahead, gap = _in_lane(box, other)
    needed = jnp.where(ahead, braking_gap(speed, other_speed, idm), braking_gap(other_speed, speed, idm))
    return same & (gap < needed)
