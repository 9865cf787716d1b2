"""P_col: contacts with road users, who is at fault in each, and which of them are charged.

    P_col = 0.5 ** (pedestrians charged) * 0.6 ** (vehicles and bicycles charged)

Source: Odyssey (arXiv 2610.06469), whose release takes the classes of collision from nuPlan. A contact is an
unbroken run of ticks on which two boxes touch, and its first tick decides the fault. An actor is charged
again only after the boxes have parted and the ego has moved on.
"""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.boxes import Boxes, distance, separation
from odyssey_jax.geometry.frames import into_axes, norm
from odyssey_jax.loops import for_each, only_if, select, take
from odyssey_jax.rules import DT, REAR_AXLE_TO_CENTER_M, CollisionRules, Rules
from odyssey_jax.scene.types import ActorKind
from odyssey_jax.scoring.collision_margins import CLEAR_M, Encounters, least_margins, watch
from odyssey_jax.scoring.off_road import is_straddling
from odyssey_jax.scoring.rule import (
    Event,
    Finding,
    Rule,
    ScoredTick,
    SmoothDrive,
    Verdict,
    smooth_power,
    violation,
)
from odyssey_jax.world.bodies import Actors, Ego
from odyssey_jax.world.legend import Legend
from odyssey_jax.world.state import Tally, Trace
from odyssey_jax.world.tables import World
from odyssey_jax.xla import last_true, stored

SAME_PLACE_M = 10.0  # a collision of the log with the same actor is the same one within this distance
SMOOTH_WIDTH_M = 0.25
# The bumper can pass a pedestrian between two ticks. That is a side contact, and so not charged, however
# squarely it was hit. The smooth form believes the margin for so much longer.
PASSED_THROUGH_M = 1.0


class ContactType(enum.IntEnum):
    """nuPlan's classes of collision."""

    STOPPED_EGO = 0
    STOPPED_ACTOR = 1
    FRONT = 2
    REAR = 3
    LATERAL = 4


_HOW = {
    ContactType.STOPPED_EGO: "The ego stood, and was touched by the {other}.",
    ContactType.STOPPED_ACTOR: "At {speed:.1f} m/s, the ego hit the standing {other}.",
    ContactType.FRONT: "At {speed:.1f} m/s, the ego's front hit the {other}.",
    ContactType.REAR: "At {speed:.1f} m/s, the ego was hit from behind by the {other}.",
    ContactType.LATERAL: "At {speed:.1f} m/s and {lanes}, the ego's side touched the {other}.",
}


class Contacts(struct.PyTreeNode):
    """One row for each unbroken run of frames in contact with one actor. Its first frame is what counts."""

    actor: Int[Array, " contacts"]  # -1 in unused rows
    kind: Int[Array, " contacts"]
    type: Int[Array, " contacts"]  # `ContactType`
    first_tick: Int[Array, " contacts"]
    last_tick: Int[Array, " contacts"]
    near_until: Int[Array, " contacts"]  # the last tick up to which the boxes have not parted for good
    at_fault: Bool[Array, " contacts"]
    charged: Bool[Array, " contacts"]
    x: Float[Array, " contacts"]  # the ego's centre
    y: Float[Array, " contacts"]
    depth: Float[Array, " contacts"]  # of the overlap [m]


class Collisions(NamedTuple):
    """The contacts so far."""

    contacts: Contacts
    rows: Int[Array, ""]  # that are in use; those beyond the table are only counted
    clearance_m: Float[Array, ""]  # on this tick, from the nearest road user; negative in contact


def start(world: World) -> Collisions:
    """An empty table."""
    whole, flag, real = (
        jnp.zeros(world.capacity("contacts"), kind) for kind in (jnp.int32, bool, jnp.float32)
    )
    contacts = Contacts(whole - 1, whole, whole, whole, whole, whole, flag, flag, real, real, real)
    return Collisions(contacts, jnp.int32(0), jnp.float32(CLEAR_M))


def gaps(ego: Boxes, actors: Actors) -> Float[Array, " slots"]:
    """The `separation` from each road user [m], up to `CLEAR_M`. Cones and the like are never scored."""
    scored = actors.present & (actors.kind <= ActorKind.BICYCLE)
    return stored(jnp.where(scored, jnp.minimum(separation(ego, actors.box), CLEAR_M), CLEAR_M))


def classify(
    ego: Boxes, ego_speed: Float[Array, ""], box: Boxes, speed: Float[Array, ""], rules: CollisionRules
) -> Int[Array, ""]:
    """The `ContactType` of two boxes that touch."""
    ahead, left = into_axes(box.x - ego.x, box.y - ego.y, ego.cos, ego.sin)
    bearing = jnp.abs(jnp.arctan2(left, ahead + REAR_AXLE_TO_CENTER_M))
    bumper = Boxes(*jnp.array([ego.length / 2, 0.0, 1.0, 0.0, 0.0, ego.width]))
    tests = {
        ContactType.STOPPED_EGO: ego_speed <= rules.stopped_mps,
        ContactType.STOPPED_ACTOR: speed <= rules.stopped_mps,
        ContactType.REAR: bearing > rules.behind_rad,
        ContactType.FRONT: separation(bumper, box.seen_from(ego)) <= 0,
    }
    return jnp.select(list(tests.values()), list(map(jnp.int32, tests)), jnp.int32(ContactType.LATERAL))


def update(world: World, tally: Tally, now: ScoredTick, rules: Rules) -> Collisions:
    """Extend the contacts that go on, and add a row for each that begins."""
    gap = gaps(now.box, now.actors)
    contacts, count, _ = tally.parts[Collisions]
    scored = jnp.where(now.scored, gap, jnp.inf)
    contacts, count = _with_faults_judged(
        contacts, count, world, now.tick, now.ego, now.actors, scored, rules.collision
    )
    return Collisions(contacts, count, jnp.min(gap))


def _with_faults_judged(
    contacts: Contacts,
    count: Int[Array, ""],
    world: World,
    tick: Int[Array, ""],
    ego: Ego,
    actors: Actors,
    gap: Float[Array, " slots"],
    rules: CollisionRules,
) -> tuple[Contacts, Int[Array, ""]]:
    """The table of contacts and its length after one more frame. Fault is judged as a contact begins."""
    ego, actors, gap, rules = lax.stop_gradient((ego, actors, gap, rules))
    body, row = ego.box, jnp.arange(len(contacts.actor))
    ongoing, unbroken = contacts.last_tick == tick - 1, contacts.near_until == tick - 1

    def follow(slot: Int[Array, ""], seen: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        touched, near, begins = seen
        same_actor, touching = contacts.actor == actors.id[slot], gap[slot] <= 0
        in_doubt = ~touching & jnp.any(same_actor & unbroken)
        close = only_if(
            in_doubt, lambda: distance(body, take(actors.box, slot)) < rules.break_m, touching, small=True
        )
        is_new = touching & ~jnp.any(same_actor & ongoing) & (jnp.arange(len(gap)) == slot)
        return touched | (same_actor & touching), near | (same_actor & close), begins | is_new

    def begin(slot: Int[Array, ""], table: tuple[Contacts, Array]) -> tuple[Contacts, Array]:
        contacts, count = table
        same_actor = contacts.actor == actors.id[slot]
        kind = classify(body, ego.center_speed, take(actors.box, slot), actors.speed[slot], rules)
        at_fault = (kind == ContactType.STOPPED_ACTOR) | (kind == ContactType.FRONT)
        lateral = (kind == ContactType.LATERAL) & (slot < len(gap))  # a batch also visits finished rows
        at_fault |= only_if(lateral, lambda: is_straddling(world, body), jnp.array(False))
        charge = last_true(same_actor & contacts.charged)
        again = ~jnp.any(same_actor & unbroken) & _is_far_from(take(contacts, charge), body, tick, rules)
        who, verdict = (
            (actors.id[slot], actors.kind[slot], kind),
            (at_fault, at_fault & ((charge < 0) | again)),
        )
        new = Contacts(*who, tick, tick, tick, *verdict, body.x, body.y, -gap[slot])
        return select(row == count, stored(new), contacts), count + 1

    touched, near, begins = for_each(
        gap < rules.break_m, follow, (row < 0, row < 0, jnp.zeros(len(gap), bool))
    )
    contacts = contacts.replace(
        last_tick=jnp.where(ongoing & touched, tick, contacts.last_tick),
        near_until=jnp.where(unbroken & near, tick, contacts.near_until),
    )
    return for_each(begins, begin, (contacts, count))


def _is_far_from(
    charge: Contacts, ego: Boxes, tick: Int[Array, ""], rules: CollisionRules
) -> Bool[Array, ""]:
    moved = norm(ego.x - charge.x, ego.y - charge.y)
    long_ago = (tick - charge.first_tick - 0.5) * DT > rules.repeat_s
    return (moved > rules.repeat_m) | (long_ago & (moved > rules.repeat_moved_m))


def penalty(tally: Tally, rules: Rules) -> Float[Array, ""]:
    """P_col."""
    contacts = tally.parts[Collisions].contacts
    pedestrians = jnp.sum(contacts.charged & (contacts.kind == ActorKind.PEDESTRIAN))
    others = jnp.sum(contacts.charged) - pedestrians
    return rules.penalty.pedestrian_collision**pedestrians * rules.penalty.vehicle_collision**others


def finish(world: World, trace: Trace, rules: Rules) -> Verdict:
    """The number of charges."""
    return Verdict({"collision_count": jnp.sum(trace.tally.parts[Collisions].contacts.charged)})


def events(legend: Legend, trace: Trace, score: Any, rules: Rules) -> Iterator[Event]:
    """One for each contact, charged or not. The margin is the depth of the overlap on its first tick."""
    contacts, count, _ = trace.tally.parts[Collisions]
    for row in range(int(count)):
        kind, charged = ActorKind(int(contacts.kind[row])), contacts.charged[row]
        factor = (
            rules.penalty.pedestrian_collision
            if kind == ActorKind.PEDESTRIAN
            else rules.penalty.vehicle_collision
        )
        blame = "at fault" if charged else "already charged" if contacts.at_fault[row] else "not at fault"
        tick, other = int(contacts.first_tick[row]), legend.track(int(contacts.actor[row]))
        how, depth_m = ContactType(int(contacts.type[row])), float(contacts.depth[row])
        lanes = "straddling lanes" if contacts.at_fault[row] else "within its lane"
        speed = abs(float(trace.frames.ego[tick, 3]))
        what = _HOW[how].format(other=f"{kind.name.lower()} {other}", speed=speed, lanes=lanes)
        description = f"{what} They overlapped by {depth_m:.2f} m; any touch counts. The ego is {blame}."
        yield Event(
            "collision" if charged else "contact",
            tick,
            other,
            f"{kind.name}, {how.name}, {blame}".lower().replace("_", " "),
            depth_m,
            "m",
            factor if charged else 1.0,
            Finding(depth_m, 0.0, description),
            in_log=("collision", SAME_PLACE_M),
        )


def smooth(world: World, drive: SmoothDrive, rules: Rules) -> dict[str, Array]:
    """P_col with each track's `violation` in the place of its charge, and the margins themselves."""
    contacts, none = drive.trace.tally.parts[Collisions].contacts, jnp.zeros(world.capacity("tracks"))
    charges = none.at[contacts.actor].add(contacts.charged)
    sideswipes = none.at[contacts.actor].add(contacts.charged & (contacts.type == ContactType.LATERAL))
    margin, walks = least_margins(drive.path, drive.watched[Encounters], sideswipes > 0)
    slack = jnp.where(walks & (charges == 0), PASSED_THROUGH_M / SMOOTH_WIDTH_M, 0.0)
    shares = jnp.maximum(charges, 1) * violation(
        margin / SMOOTH_WIDTH_M, charges > 0, temperature=drive.temperature, slack=slack
    )
    pedestrians = smooth_power(rules.penalty.pedestrian_collision, jnp.sum(shares, where=walks))
    others = smooth_power(rules.penalty.vehicle_collision, jnp.sum(shares, where=~walks))
    return {"P_col": pedestrians * others, "actor_margin_m": margin}


RULE = Rule(
    factors=("P_col",),
    counts=("collision_count",),
    start=start,
    update=update,
    penalty=penalty,
    overflows=lambda world, tally: tally.parts[Collisions].rows > world.capacity("contacts"),
    record=lambda tally: {"clearance_m": tally.parts[Collisions].clearance_m},
    finish=finish,
    events=events,
    watch=watch,
    smooth=smooth,
)
