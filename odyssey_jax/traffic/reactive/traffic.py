"""The life of the fleet, from the hand-off to each vehicle's removal."""

from typing import ClassVar

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.boxes import Boxes, separation
from odyssey_jax.geometry.frames import norm
from odyssey_jax.loops import for_each
from odyssey_jax.rules import DT, WARMUP_TICKS, FleetRules, GateRules, Rules
from odyssey_jax.scene.types import ActorKind
from odyssey_jax.traffic import replay
from odyssey_jax.traffic.reactive import admission, junctions, leaders, motion, routes
from odyssey_jax.traffic.reactive.fleet import Fleet, Path
from odyssey_jax.traffic.reactive.slots import expand, join, pack
from odyssey_jax.traffic.scripted import with_scripted
from odyssey_jax.world.bodies import Actors
from odyssey_jax.world.interfaces import Moment
from odyssey_jax.world.tables import World
from odyssey_jax.xla import marked, stored

DEAD_END_M = 0.5  # a vehicle leaves when its front is this near the end of the map
OVERLAP_DEPTH_M = 1e-3  # what float32 can tell from touching

Mask = Bool[Array, " slots"]


class Memory(struct.PyTreeNode):
    """What reactive traffic carries from tick to tick."""

    fleet: Fleet
    stall: Float[Array, "3 slots"]  # where each last made progress, and the ticks since; -1 while it is due
    spent: Bool[Array, " candidates"]  # those that have had their one life in the fleet, or cannot have it
    dropped: replay.Dropped
    manager: junctions.Manager | None


class Reactive(struct.PyTreeNode):
    """Logged vehicles become a fleet that reacts to the ego. All other actors follow the log."""

    opens_at_reset: ClassVar[bool] = True

    def init(self, world: World, rules: Rules, now: Moment) -> tuple[Memory, Actors]:
        """The memory and the actors at tick 0."""
        fleet, dropped = _hand_off_fleet(world), replay.none_dropped(world)
        logged, spawns = _logged_actors(world, now)
        dropped, logged = replay.gate(dropped, logged, spawns, now.ego.box, _gate_rules(world, rules))
        stall = jnp.full((3, len(fleet.arc)), -1.0)
        manager = junctions.idle(len(fleet.arc)) if rules.fleet.intersection_manager else None
        # An episode that begins after the hand-off admits those vehicles as late ones.
        spent = world.reactive.hand_off.considered & (now.tick < WARMUP_TICKS)
        memory = Memory(fleet, stall, spent, dropped, manager)
        return memory, _all_actors(logged, fleet, world)

    def step(self, memory: Memory, world: World, rules: Rules, now: Moment) -> tuple[Memory, Actors]:
        """The memory and the actors at the next tick."""
        logged, spawns = _logged_actors(world, now)
        memory, waiting, overflow = _drive(memory, logged, world, rules, now)
        actors = _all_actors(logged, memory.fleet, world)
        # The ego gate judges a newcomer by its logged box.
        as_logged = actors.replace(box=join(logged.box, Boxes(*world.poses.rows[waiting.pose, :6].T)))
        spawns = jnp.append(spawns, waiting.held & memory.fleet.active)
        dropped, gated = replay.gate(
            memory.dropped, as_logged, spawns, now.ego.box, _gate_rules(world, rules)
        )
        actors = actors.replace(present=gated.present, overflow=actors.overflow | overflow)
        return memory.replace(dropped=dropped), actors


def _drive(
    memory: Memory, logged: Actors, world: World, rules: Rules, now: Moment
) -> tuple[Memory, admission.Waiting, Bool[Array, ""]]:
    """Remove, admit and move vehicles. They see the ego before its own move. The last result is overflow."""
    tables, ego, dropped = world.reactive, now.previous_ego, memory.dropped
    obstacles, _ = replay.play(tables.obstacles, world, now, world.capacity("obstacles"))
    obstacles = obstacles.replace(present=obstacles.present & ~replay.is_dropped(dropped, obstacles.id))
    obstacles, logged = with_scripted(obstacles, now), with_scripted(logged, now)
    lights = routes.as_traffic_sees(now.lights, tables.baselines)
    due = admission.due_now(world, now, rules.fleet)

    fleet, handing_off = memory.fleet, now.tick == WARMUP_TICKS
    stall, outlived = _outlived(fleet.box, memory.stall, due.valid[fleet.candidate], ego.box, rules.fleet)
    active = jnp.where(handing_off, tables.hand_off.candidate >= 0, fleet.active & ~outlived)
    fleet = fleet.replace(active=active)
    fleet, waiting = admission.place_waiting(fleet, ~memory.spent, due, world, now)
    gated = stored(replay.is_dropped(dropped, tables.candidates.track[fleet.candidate]))
    judged = fleet.active | waiting.held
    fleet = fleet.replace(active=fleet.active & ~gated)

    dt = jnp.where(now.tick > WARMUP_TICKS, DT, 0.0)
    routed, too_long = routes.extend(fleet, tables.baselines, tables.intents, lights, rules)
    layout = motion.lay_out(fleet, routed, tables.baselines, rules, dt)
    joins, unfit = admission.admit(fleet, waiting, layout, obstacles, ego, rules)
    in_range = norm(fleet.box.x - ego.box.x, fleet.box.y - ego.box.y) <= rules.fleet.radius_m
    fleet = routed.replace(active=stored(fleet.active & (joins | ~waiting.held) & in_range))

    stop_gap = leaders.red_light_gap(
        fleet, layout.corridor, layout.far_paths, layout.footprint, tables.baselines, lights
    )
    if (manager := memory.manager) is None:
        ignores = jnp.full_like(fleet.run, leaders.NONE)
        ahead = motion.lead(fleet, layout, ego, obstacles, stop_gap, ignores, tables.baselines)
    else:
        manager, stuck, ahead = junctions.manage(
            manager, fleet, layout, obstacles, stop_gap, world, rules, now
        )
        fleet = fleet.replace(active=fleet.active & ~(stuck & ~due.valid[fleet.candidate]))
    fleet = motion.move(fleet, layout, ahead, rules, dt)
    dead_end = tables.baselines.successors[fleet.path.baseline[-1], 0] < 0
    arrived = fleet.active & dead_end & (fleet.remaining <= fleet.box.length / 2 + DEAD_END_M)
    active = _without_overlapping(fleet.active & ~arrived, waiting.held, fleet.box, logged, ego.box)

    # One that leaves before its first move is over stays a candidate.
    spent = active | arrived | unfit | gated | ~(waiting.held | handing_off)
    spent = marked(fleet.candidate, judged & spent, len(memory.spent))
    spent |= memory.spent & ~marked(fleet.candidate, judged, len(memory.spent))
    stall = jnp.where(waiting.held[None], -1, stall)
    memory = memory.replace(fleet=fleet.replace(active=active), stall=stall, spent=spent, manager=manager)
    return memory, waiting, waiting.overflow | too_long | obstacles.overflow


def _hand_off_fleet(world: World) -> Fleet:
    """It is idle until the warm-up ends. Each tick before that puts its boxes on their paths."""
    table = world.reactive.hand_off
    length, width, speed, speed_limit = table.state
    zeros, whole = jnp.zeros_like(speed), jnp.zeros_like(table.run)
    return Fleet(
        active=jnp.zeros(len(speed), bool),
        candidate=jnp.maximum(table.candidate, 0),
        run=table.run,
        joined=whole,
        path=Path.along(world.reactive.baselines, table.baselines, world.capacity("legs")),
        arc=zeros,
        box=Boxes(zeros, zeros, zeros + 1, zeros, length, width),
        knot=whole,
        speed=speed,
        accel=zeros,
        speed_limit=speed_limit,
    )


def _outlived(
    box: Boxes, stall: Float[Array, "3 slots"], due: Mask, ego: Boxes, rules: FleetRules
) -> tuple[Float[Array, "3 slots"], Mask]:
    """A vehicle whose log has ended leaves once it is far from the ego, or has stalled."""
    x, y, ticks = stall
    moved_on = (ticks < 0) | (norm(box.x - x, box.y - y) >= rules.stall_m)
    ticks = jnp.where(due, -1, jnp.where(moved_on, 0, ticks + 1))
    stall = jnp.stack([jnp.where(moved_on, box.x, x), jnp.where(moved_on, box.y, y), ticks])
    far = norm(box.x - ego.x, box.y - ego.y) > rules.keep_radius_m
    return stall, ~due & (far | ((ticks + 0.5) * DT > rules.stall_s))


def _without_overlapping(active: Mask, new: Mask, box: Boxes, logged: Actors, ego: Boxes) -> Mask:
    """Turn back each newcomer whose first move has put it on another box."""
    boxes, slots = lax.stop_gradient(pack(join(box, logged.box, expand(ego, 0)))), len(active)

    def check(slot: Int[Array, ""], taken: Array) -> Array:
        overlaps = separation(Boxes(*stored(boxes[:, slot])), Boxes(*boxes)) < -OVERLAP_DEPTH_M
        return taken | (~jnp.any(stored(taken & overlaps)) & (jnp.arange(len(taken)) == slot))

    unchecked, taken = active & new, jnp.concatenate([active & ~new, logged.present, jnp.ones(1, bool)])
    return for_each(unchecked, check, taken)[:slots]


def _logged_actors(world: World, now: Moment) -> tuple[Actors, Mask]:
    """The actors that follow the log, and those that spawn. During the warm-up, candidates are among them."""
    actors, spawns = replay.play(world.reactive.logged, world, now, world.capacity("slots"))
    shown = actors.present & ((now.tick < WARMUP_TICKS) | ~world.reactive.is_candidate[actors.id])
    return actors.replace(present=shown), spawns & shown


def _gate_rules(world: World, rules: Rules) -> GateRules:
    return rules.gate.replace(ahead_m=jnp.where(world.reactive.gates_ahead, rules.gate.ahead_m, -jnp.inf))


def _all_actors(logged: Actors, fleet: Fleet, world: World) -> Actors:
    driven = Actors(
        id=world.reactive.candidates.track[fleet.candidate],
        kind=jnp.full_like(fleet.candidate, ActorKind.VEHICLE),
        box=fleet.box,
        vx=fleet.speed * fleet.box.cos,
        vy=fleet.speed * fleet.box.sin,
        present=fleet.active,
        overflow=None,  # type: ignore[arg-type]
    )
    return stored(join(*stored((logged.replace(overflow=None), driven)))).replace(overflow=logged.overflow)
