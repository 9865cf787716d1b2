"""The life of the fleet, from the hand-off to each vehicle's removal."""

from typing import ClassVar

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int

from odyssey_jax.geometry.boxes import Boxes, overlap_area, separation
from odyssey_jax.geometry.frames import norm
from odyssey_jax.loops import for_each, select
from odyssey_jax.rules import DT, WARMUP_TICKS, FleetRules, GateRules, Rules
from odyssey_jax.scene.types import ActorKind
from odyssey_jax.sim import replay
from odyssey_jax.sim.reactive import admission, motion, routes
from odyssey_jax.sim.reactive.fleet import Fleet, Path, join, pick
from odyssey_jax.world.bodies import Actors
from odyssey_jax.world.interfaces import Moment
from odyssey_jax.world.tables import World

DEAD_END_M = 0.5  # a vehicle leaves when its front is this near the end of the map
OVERLAP_DEPTH_M = 1e-3  # what float32 can tell from touching

Mask = Bool[Array, " slots"]


class Memory(struct.PyTreeNode):
    """What reactive traffic carries from tick to tick."""

    fleet: Fleet
    box: Boxes  # of the fleet
    spent: Bool[Array, " candidates"]  # those that have had their one life in the fleet, or cannot have it
    dropped: replay.Dropped


class Reactive(struct.PyTreeNode):
    """Logged vehicles become a fleet that reacts to the ego. All other actors follow the log."""

    opens_at_reset: ClassVar[bool] = True

    def init(self, world: World, rules: Rules, now: Moment) -> tuple[Memory, Actors]:
        """The memory and the actors at tick 0."""
        fleet, dropped = _hand_off_fleet(world), jnp.zeros(world.capacity("tracks"), bool)
        dropped, logged = _logged_actors(dropped, world, rules, now)
        memory = Memory(fleet, fleet.box(world.reactive.rails), world.reactive.hand_off.refused, dropped)
        return memory, _all_actors(logged, memory, world, now, jnp.array(False))

    def step(self, memory: Memory, world: World, rules: Rules, now: Moment) -> tuple[Memory, Actors]:
        """The memory and the actors at the next tick."""
        dropped, logged = _logged_actors(memory.dropped, world, rules, now)
        driven, overflow = _drive(memory, logged, world, rules, now)
        driving = now.tick >= WARMUP_TICKS
        memory = select(driving, driven, memory).replace(dropped=dropped)
        return memory, _all_actors(logged, memory, world, now, driving & overflow)


def _drive(
    memory: Memory, logged: Actors, world: World, rules: Rules, now: Moment
) -> tuple[Memory, Bool[Array, ""]]:
    """Remove, admit and move vehicles. They see the ego before its own move."""
    tables, ego = world.reactive, now.previous_ego.box
    obstacles, _ = replay.play(tables.obstacles, world, now, world.capacity("obstacles"))
    obstacles = obstacles.replace(present=obstacles.present & ~memory.dropped[obstacles.id])
    due, gated = admission.due_now(world, now), memory.dropped[tables.candidates.track]
    fleet = memory.fleet.replace(active=memory.fleet.active & ~gated[memory.fleet.candidate])
    fleet = _without_outlived(fleet, memory.box, due.valid[fleet.candidate], ego, rules.fleet)

    before = fleet.active
    free = ~(memory.spent | gated | admission.marked(fleet.candidate, before, len(gated)))
    free &= now.tick >= WARMUP_TICKS
    fleet, unfit, crowded = admission.admit(fleet, free, due, obstacles, world, rules, now)

    lights = routes.as_traffic_sees(now.lights, tables.rails)
    fleet, too_long = routes.extend(fleet, tables.rails, tables.intents, lights, rules)
    box = fleet.box(tables.rails)
    fleet = fleet.replace(active=fleet.active & (norm(box.x - ego.x, box.y - ego.y) <= rules.fleet.radius_m))
    dt = jnp.where(now.tick > WARMUP_TICKS, DT, 0.0)
    fleet, box = motion.move(fleet, box, now.previous_ego, obstacles, tables.rails, lights, rules, dt)

    dead_end = tables.rails.successors[fleet.path.rail[-1], 0] < 0
    arrived = fleet.active & dead_end & (fleet.remaining <= fleet.length / 2 + DEAD_END_M)
    fleet = fleet.replace(active=fleet.active & ~arrived)
    active, refused = _vet_newcomers(fleet, box, before, due, logged, world, rules, now)
    spent = memory.spent | unfit | admission.marked(fleet.candidate, active | arrived | refused, len(gated))
    memory = memory.replace(fleet=fleet.replace(active=active), box=box, spent=spent)
    return memory, crowded | too_long | obstacles.overflow


def _hand_off_fleet(world: World) -> Fleet:
    table = world.reactive.hand_off
    length, width, speed, speed_limit = table.state
    return Fleet.of(
        active=table.candidate >= 0,
        candidate=jnp.maximum(table.candidate, 0),
        run=table.run,
        order=jnp.arange(len(speed)),
        length=length,
        width=width,
        path=Path.along(world.reactive.rails, table.rails, world.capacity("legs")),
        arc=jnp.zeros_like(speed),
        speed=speed,
        speed_limit=speed_limit,
    )


def _without_outlived(fleet: Fleet, box: Boxes, due: Mask, ego: Boxes, rules: FleetRules) -> Fleet:
    """A vehicle whose log has ended leaves once it is far from the ego, or has stalled."""
    x, y, ticks = fleet.stall
    moved_on = (ticks < 0) | (norm(box.x - x, box.y - y) >= rules.stall_m)
    ticks = jnp.where(due, -1, jnp.where(moved_on, 0, ticks + 1))
    stall = jnp.stack([jnp.where(moved_on, box.x, x), jnp.where(moved_on, box.y, y), ticks])
    far = norm(box.x - ego.x, box.y - ego.y) > rules.keep_radius_m
    leaves = ~due & (far | ((ticks + 0.5) * DT > rules.stall_s))
    return fleet.replace(active=fleet.active & ~leaves, stall=stall)


def _vet_newcomers(
    fleet: Fleet,
    box: Boxes,
    before: Mask,
    due: admission.Due,
    logged: Actors,
    world: World,
    rules: Rules,
    now: Moment,
) -> tuple[Mask, Mask]:
    """Who stays, once newcomers that have moved onto a box are turned back; and whom the ego gate drops."""
    box, taken, ego, old_ego, gate = lax.stop_gradient(
        (box, logged.box, now.ego.box, now.previous_ego.box, _gate_rules(world, rules))
    )
    slots = jnp.arange(len(before))

    def vet(slot: Int[Array, ""], verdict: tuple[Mask, Mask]) -> tuple[Mask, Mask]:
        (kept, refused), own = verdict, pick(box, slot)
        clear = ~jnp.any(kept & (separation(own, box) < -OVERLAP_DEPTH_M))
        clear &= ~jnp.any(logged.present & (separation(own, taken) < -OVERLAP_DEPTH_M))
        clear &= separation(own, old_ego) >= -OVERLAP_DEPTH_M
        as_logged = Boxes(*world.poses.rows[due.pose[fleet.candidate[slot]], :6])
        fails = replay.is_tight_ahead(ego, as_logged, gate) | (overlap_area(ego, as_logged) > gate.overlap_m2)
        return kept | (clear & (slots == slot)), refused | (clear & fails & (slots == slot))

    kept, refused = for_each(fleet.active & ~before, vet, (fleet.active & before, jnp.zeros_like(before)))
    return kept & ~refused, refused


def _logged_actors(
    dropped: replay.Dropped, world: World, rules: Rules, now: Moment
) -> tuple[replay.Dropped, Actors]:
    """The actors that follow the log. During the warm-up, the candidates are among them."""
    actors, spawns = replay.play(world.reactive.logged, world, now, world.capacity("slots"))
    shown = actors.present & ((now.tick < WARMUP_TICKS) | ~world.reactive.is_candidate[actors.id])
    actors = actors.replace(present=shown)
    return replay.gate(dropped, actors, spawns & shown, now.ego.box, _gate_rules(world, rules))


def _gate_rules(world: World, rules: Rules) -> GateRules:
    return rules.gate.replace(ahead_m=jnp.where(world.reactive.gates_ahead, rules.gate.ahead_m, -jnp.inf))


def _all_actors(logged: Actors, memory: Memory, world: World, now: Moment, overflow: Array) -> Actors:
    fleet, box = memory.fleet, memory.box
    driven = Actors(
        id=world.reactive.candidates.track[fleet.candidate],
        kind=jnp.full_like(fleet.candidate, ActorKind.VEHICLE),
        box=box,
        vx=fleet.speed * box.cos,
        vy=fleet.speed * box.sin,
        present=fleet.active & (now.tick >= WARMUP_TICKS),
        overflow=None,
    )
    return join(logged.replace(overflow=None), driven).replace(overflow=logged.overflow | overflow)
