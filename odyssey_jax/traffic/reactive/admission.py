"""Late vehicles: who is waiting to join the fleet, and who has room."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.boxes import Boxes, separation
from odyssey_jax.geometry.frames import Values, norm
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.loops import for_each
from odyssey_jax.rules import DT, WARMUP_TICKS, FleetRules, IdmRules, Rules
from odyssey_jax.traffic.reactive import corridors
from odyssey_jax.traffic.reactive.fleet import Fleet, Path, Slots
from odyssey_jax.traffic.reactive.motion import Layout
from odyssey_jax.traffic.reactive.slots import Packed, blend, expand, fill, fold, pack
from odyssey_jax.world.bodies import Actors, Ego
from odyssey_jax.world.interfaces import Moment
from odyssey_jax.world.tables import World
from odyssey_jax.xla import decided, one_by_one, stored

SAME_WAY_COS = float(np.cos(np.radians(30)))
LANE_MARGIN_M = 0.5
EGO_REACTION_S = 1.0
EGO_STOPS = 3.0  # a vehicle enters this many stopping distances ahead of the ego
CLAIM_M, CLAIM_MARGIN_M = 100.0, 0.25  # the path that a vehicle from another lane must keep clear of
CROSSING_S = 1.0
CROSSING_DEPTH_M = 0.05  # boxes that cut this deep into each other share about 0.01 m^2

Candidates = Bool[Array, " candidates"]
Mask = Bool[Array, " slots"]


class Due(NamedTuple):
    """Where each candidate's life stands."""

    valid: Candidates  # whether it is on a valid row of its log
    near: Candidates  # and within range of the ego
    start: Int[Array, " candidates"]  # the row of `Starts`


class Waiting(NamedTuple):
    """The slots that candidates hold for one tick, while they are judged."""

    held: Mask
    on_lane: Mask
    pose: Int[Array, " slots"]  # the logged row of `Poses`
    overflow: Bool[Array, ""]


def due_now(world: World, now: Moment, rules: FleetRules) -> Due:
    """The candidates on this tick."""
    table, ego = world.reactive.candidates, now.previous_ego.box
    age = stored(now.section_age[table.section])
    row = age - table.first_age
    alive = (age >= 0) & (row >= 0) & (row < table.rows)
    start = stored(jnp.where(alive, table.first_start + row, 0))
    x, y = stored(world.reactive.starts.xy[start]).T
    return stored(Due(alive & (x < FAR), alive & (norm(x - ego.x, y - ego.y) <= rules.radius_m), start))


def place_waiting(
    fleet: Fleet, free: Candidates, due: Due, world: World, now: Moment
) -> tuple[Fleet, Waiting]:
    """Put the `free` candidates that are in range on their start lanes, in idle slots."""
    tables, wanting = world.reactive, free & due.near & (now.tick >= WARMUP_TICKS)
    candidate = decided(fill(~fleet.active, wanting))
    held, start = candidate >= 0, stored(decided(due.start[candidate]))
    baseline, run, knot, pose = stored(tables.starts.place[start]).T
    *box, arc, speed = stored(tables.starts.state[start]).T
    on_lane, baseline = held & (baseline >= 0), jnp.maximum(baseline, 0)
    waiting = Fleet(
        active=on_lane,
        candidate=candidate,
        run=run,
        joined=jnp.full_like(run, now.tick),
        path=Path.along(tables.baselines, baseline[None], world.capacity("legs")),
        arc=arc,
        box=Boxes(*box),
        knot=knot,
        speed=speed,
        accel=jnp.zeros_like(speed),
        speed_limit=tables.baselines.speed_limit[baseline],
    )
    overflow = jnp.sum(wanting) > jnp.sum(held)
    return stored(blend(held, waiting, fleet)), Waiting(held, on_lane, pose, overflow)


def admit(
    fleet: Fleet, waiting: Waiting, layout: Layout, obstacles: Actors, ego: Ego, rules: Rules
) -> tuple[Mask, Mask]:
    """Which of the waiting vehicles join now, and which never will, because they fit no lane."""
    ego_box, ego_speed = stored((ego.box, ego.center_speed))
    box, fits = fleet.box, fleet.run >= 0
    same_lane, ahead, gap = _in_lane(ego_box, box)
    clearance = jnp.where(ahead, ego_clearance(ego_speed, rules.idm, rules.fleet), rules.fleet.ego_behind_m)
    barred = (same_lane & (gap < clearance)) | _too_close(box, fleet.speed, ego_box, ego_speed, rules.idm)
    to_ego = stored(separation(ego_box, Boxes(*layout.footprint)))
    barred |= fold(lax.min, to_ego) <= 0
    placed, joins = _admit_in_order(
        fleet.active & waiting.held & (to_ego[0] > 0),
        fits & ~barred,
        fleet.active & ~waiting.held,
        (fleet.speed, layout.footprint, layout.corridor, _past_claim(layout.line, fleet)),
        (pack(obstacles.box), obstacles.present),
        rules.idm,
    )
    return joins, waiting.held & (~waiting.on_lane | (placed & ~fits))


def ego_clearance(ego_speed: Values, idm: IdmRules, rules: FleetRules) -> Values:
    """The bumper gap that a vehicle must leave when it enters ahead of the ego [m]."""
    stop = EGO_REACTION_S * ego_speed + ego_speed**2 / (2 * idm.hardest_decel_mps2)
    return jnp.maximum(rules.ego_ahead_m, EGO_STOPS * stop)


def braking_gap(follower_speed: Values, leader_speed: Values, idm: IdmRules) -> Values:
    """The bumper gap in which a follower can stop if both brake their hardest [m]."""
    braking = (follower_speed**2 - leader_speed**2) / (2 * idm.hardest_decel_mps2)
    return idm.min_gap_m + jnp.maximum(DT * (follower_speed - leader_speed) + braking, 0)


def _past_claim(line: corridors.Outline, fleet: Fleet) -> Float[Array, "chords slots"]:
    """How far each chord of the corridor runs past the `CLAIM_M` that the vehicle keeps clear [m]."""
    return line.arc[1:] - jnp.minimum(fleet.arc + CLAIM_M, fleet.path.end)[None]


def _claim(corridor: Packed, past: Float[Array, "chords slots"]) -> Packed:
    chords = Boxes(*corridor)
    cut = jnp.clip(past, 0, chords.length)
    x, y = chords.x - cut / 2 * chords.cos, chords.y - cut / 2 * chords.sin
    width = jnp.where(cut < chords.length - 1e-2, chords.width + 2 * CLAIM_MARGIN_M, -FAR)
    return pack(chords.replace(x=x, y=y, length=chords.length - cut, width=width))


@one_by_one
def _admit_in_order(
    wanted: Mask,
    eligible: Mask,
    in_fleet: Mask,
    vehicles: tuple[Slots, Packed, Packed, Array],
    obstacles: tuple[Packed, Array],
    idm: IdmRules,
) -> tuple[Mask, Mask]:
    """Who has a place of its own on its lane, and who may join. A test runs only if those before pass."""
    speed, footprint, corridor, past = vehicles
    slots = jnp.arange(len(speed))

    def visit(slot: Int[Array, ""], verdict: tuple[Mask, Mask]) -> tuple[Mask, Mask]:
        (placed, present), own = verdict, stored(footprint[..., slot])
        box, boxes = Boxes(*own[:, 0]), Boxes(*footprint[:, 0])
        has_place = ~jnp.any(stored(placed & (separation(box, boxes) <= 0)))
        close = jnp.any(stored(present & _too_close(box, speed[slot], boxes, speed, idm)))

        def has_room() -> Bool[Array, ""]:
            clash = jnp.any(stored(present & corridors.chains_touch(own[..., None], footprint)))
            touched = obstacles[1] & corridors.chains_touch(own[..., None], obstacles[0][:, None])
            clash |= jnp.any(stored(touched))
            return _and(~clash, has_clear_path)

        def has_clear_path() -> Bool[Array, ""]:
            claim = _claim(corridor, past)
            elsewhere = stored(present & ~_in_lane(box, boxes)[0])

            def meets(chord: Array, met: Array) -> Array:
                touches = corridors.chains_touch(stored(claim[:, chord, slot])[:, None, None], claim)
                return met | jnp.any(stored(elsewhere & touches))

            crosses = jnp.any(stored(present & _crosses(box, speed[slot], boxes, speed)))
            return ~for_each(Boxes(*claim).width[:, slot] >= 0, meets, crosses)

        joins = _and(has_place & eligible[slot] & ~close, has_room)
        return placed | (has_place & (slots == slot)), present | (joins & (slots == slot))

    placed, present = for_each(wanted, visit, (jnp.zeros_like(wanted), in_fleet))
    return placed, present & ~in_fleet


def _and(so_far: Bool[Array, ""], test: Callable[[], Array]) -> Bool[Array, ""]:
    return lax.cond(so_far, test, lambda: so_far)


def _crosses(box: Boxes, speed: Values, others: Boxes, speeds: Slots) -> Mask:
    """Whether a vehicle that heads another way would be hit soon, if both kept their velocities."""
    seen, times = others.seen_from(box), np.arange(0, CROSSING_S + DT / 2, DT, dtype=np.float32)[:, None]
    later = expand(seen, 0).replace(
        x=seen.x[None] + times * (speeds * seen.cos - speed)[None],
        y=seen.y[None] + times * (speeds * seen.sin)[None],
    )
    hit = fold(lax.min, separation(box.replace(x=0.0, y=0.0, cos=1.0, sin=0.0), later)) < -CROSSING_DEPTH_M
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
