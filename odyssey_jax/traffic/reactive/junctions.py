"""The intersection manager: vehicles take turns at junctions without lights, and deadlocks are broken."""

import math

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.boxes import Boxes, separation
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.loops import for_range, only_if
from odyssey_jax.rules import DT, WARMUP_TICKS, Rules
from odyssey_jax.scene.types import ActorKind
from odyssey_jax.traffic.reactive import corridors, motion, passages
from odyssey_jax.traffic.reactive.fleet import Fleet, Slots
from odyssey_jax.traffic.reactive.leaders import NONE
from odyssey_jax.traffic.reactive.passages import Mask, Pairs, Passages, anyone
from odyssey_jax.traffic.reactive.slots import Packed, blend, expand, fold, join, pack, pick
from odyssey_jax.world.bodies import Actors, Ego
from odyssey_jax.world.fleet_tables import Baselines
from odyssey_jax.world.interfaces import Moment
from odyssey_jax.world.state import NEVER
from odyssey_jax.world.tables import World
from odyssey_jax.xla import any_in_batch, decided, marked, stored

APPLY_S, APPLY_M = 0.7, 3.0  # a vehicle applies this long and this far before it would have to brake
STOP_SHORT_M = 1.1  # a refused vehicle stops this far before the entry
RESERVE_M = 2.0
PARKED_TICKS = 20
CREEPING_MPS = 0.5
CYCLE_TICKS, EGO_DEADLOCK_TICKS, IGNORE_TICKS = 20, 10, 40
# A vehicle may leave a cycle if so short a move widens its gap so much.
PROBE_M, PROBE_GAIN_M = 0.5, 0.05
ALONGSIDE_COS, ALONGSIDE_M = 0.5, 0.25
_EGO = 0  # as a `Lead.body`

Counts = Int[Array, " slots"]


class Manager(struct.PyTreeNode):
    """What is remembered of the vehicle in each slot."""

    entry: Slots  # of the passage that the next two are about
    waiting_since: Counts
    granted: Mask
    progress_arc: Slots  # where it last made progress
    stalled_ticks: Counts
    stopped_ticks: Counts
    locked_ticks: Counts  # in a cycle of vehicles that wait for each other, or with the ego
    ignores: Counts  # a `Lead.body`
    ignores_until: Counts


def idle(slots: int) -> Manager:
    """A manager that has seen no vehicle."""
    none, never, zeros = jnp.zeros(slots, jnp.int32), jnp.full(slots, NEVER, jnp.int32), jnp.zeros(slots)
    return Manager(zeros - FAR, never, none > 0, zeros - FAR, none, none, none, none, none)


def manage(
    manager: Manager,
    fleet: Fleet,
    layout: motion.Layout,
    obstacles: Actors,
    stop_gap: Slots,
    world: World,
    rules: Rules,
    now: Moment,
) -> tuple[Manager, Mask, motion.Lead]:
    """The manager after this tick, who has stalled inside a junction, and what each vehicle follows."""
    held, ego, limits = lax.stop_gradient((fleet, now.previous_ego, rules))
    known = fleet.active & (fleet.joined < now.tick) & (now.tick > WARMUP_TICKS)
    manager = blend(known, manager, idle(len(fleet.arc)))
    baselines = world.reactive.baselines
    passage = passages.passages(held, baselines, now.lights)
    manager, refused, stalled = _take_turns(manager, held, passage, ego, limits, now.tick)

    reach = fleet.arc + fleet.box.length / 2 + rules.idm.headway_s * fleet.speed
    refused, entry = decided((refused, passage.entry))
    entry_gap = jnp.where(refused, jnp.maximum(entry - STOP_SHORT_M - reach, 0), FAR)
    stop_gap = jnp.minimum(stop_gap, entry_gap)
    obstacles = obstacles.replace(present=obstacles.present & (obstacles.kind != ActorKind.CONE))
    ignores = jnp.where(now.tick < manager.ignores_until, manager.ignores, NONE)
    ahead = motion.lead(fleet, layout, now.previous_ego, obstacles, stop_gap, ignores, baselines)

    bodies = stored(lax.stop_gradient(join(expand(ego.box, 0), fleet.box, obstacles.box)))
    present = jnp.concatenate([jnp.ones(1, bool), fleet.active, obstacles.present])
    speeds = jnp.concatenate([ego.center_speed[None], held.speed, jnp.zeros(len(obstacles.id))])
    seen = lax.stop_gradient((layout, reach, stop_gap))
    doubtful = fleet.active & ~ahead.beyond_corridor & _is_alongside(held, seen[0], ahead.body, bodies)
    again = only_if(
        jnp.any(doubtful),
        lambda: _along_path(
            held.replace(active=doubtful), *seen, bodies, present, speeds, ignores, baselines
        ),
        ahead,
    )
    ahead = stored(blend(decided(doubtful), again, ahead))
    manager = _break_deadlocks(manager, held, passage, ahead.body, bodies, speeds, now.tick)
    return manager, stalled & passage.inside, ahead


def _take_turns(
    manager: Manager, fleet: Fleet, passage: Passages, ego: Ego, rules: Rules, tick: Int[Array, ""]
) -> tuple[Manager, Mask, Mask]:
    """The manager with this tick's grants, the applicants that are refused, and who has stalled."""
    progressed = fleet.arc - manager.progress_arc >= rules.fleet.stall_m
    stalled_ticks = jnp.where(progressed, 0, manager.stalled_ticks + 1)
    stalled = (stalled_ticks + 0.5) * DT > rules.fleet.stall_s
    stopped_ticks = jnp.where(fleet.speed <= passages.STOPPED_MPS, manager.stopped_ticks + 1, 0)

    distance = passage.entry - fleet.arc - fleet.box.length / 2
    braking = fleet.speed**2 / (2 * rules.idm.comfortable_decel_mps2)
    applies = passage.managed & ~passage.inside & (distance <= braking + APPLY_S * fleet.speed + APPLY_M)
    anew = (passage.entry != manager.entry) | (manager.granted & stalled)
    holder = manager.granted & ~anew
    since = jnp.minimum(jnp.where(anew, NEVER, manager.waiting_since), jnp.where(applies, tick, NEVER))

    reserved = passage.inside | (holder & (distance <= RESERVE_M))
    by_ego, waived = passages.ego_holds(passage, fleet.box, ego)
    by_exit = passages.held_by_exit(passage, fleet, stopped_ticks >= PARKED_TICKS, reserved, ego.box)
    conflict = passages.conflicts(passage)
    eligible = applies & (waived | ~(by_ego | by_exit)) & ~anyone(conflict & passage.inside[:, None])
    rank, number = stored((jnp.where(holder, -1, since), fleet.candidate))
    earlier = rank[:, None] < rank[None]
    earlier |= (rank[:, None] == rank[None]) & (number[:, None] < number[None])
    granted = _first_come(stored(conflict & earlier), eligible)
    manager = manager.replace(
        entry=passage.entry,
        waiting_since=since,
        granted=granted,
        progress_arc=jnp.where(progressed, fleet.arc, manager.progress_arc),
        stalled_ticks=jnp.where(passage.inside | (granted & holder), stalled_ticks, 0),
        stopped_ticks=stopped_ticks,
    )
    return manager, applies & ~granted, stalled


def _first_come(blocks: Pairs, wanted: Mask) -> Mask:
    """Those that no earlier vehicle blocks which has itself been let through."""
    return lax.while_loop(
        lambda rounds: any_in_batch(jnp.any(rounds[0] != rounds[1])),
        lambda rounds: (wanted & ~anyone(blocks & rounds[0][:, None]), rounds[0]),
        (wanted, jnp.zeros_like(wanted)),
    )[0]


def _is_alongside(fleet: Fleet, layout: motion.Layout, body: Counts, bodies: Boxes) -> Mask:
    """Whether the leader goes the same way, but is behind the vehicle or off its path."""
    leader, chords = stored(pick(bodies, body)), Boxes(*layout.corridor)
    seen, centre = leader.seen_from(fleet.box), expand(leader, 0).seen_from(chords)
    aside = jnp.maximum(jnp.abs(centre.x) - chords.length / 2, jnp.abs(centre.y))
    off_path = fold(lax.min, aside - (chords.width + leader.width[None]) / 2) > ALONGSIDE_M
    return (body != NONE) & (seen.cos >= ALONGSIDE_COS) & ((seen.x < -ALONGSIDE_M) | off_path)


def _along_path(
    fleet: Fleet,
    layout: motion.Layout,
    reach: Slots,
    stop_gap: Slots,
    bodies: Boxes,
    present: Bool[Array, " bodies"],
    speeds: Array,
    ignores: Counts,
    baselines: Baselines,
) -> motion.Lead:
    """The leader among true boxes that are ahead, by distance along the path from the arc length `reach`."""
    others, body = expand(bodies, 1), jnp.arange(len(present))[:, None]

    def nearer(best: Array, chord: tuple[Array, Array]) -> tuple[Array, None]:
        box, end = Boxes(*chord[0][:, None]), chord[1][None]
        seen = others.seen_from(box)
        centre = end - box.length / 2 + seen.x
        rear = centre - (seen.length * jnp.abs(seen.cos) + seen.width * jnp.abs(seen.sin)) / 2
        counts = (separation(box, others) <= 0) & (centre > fleet.arc[None])
        return jnp.minimum(best, jnp.where(counts, rear, FAR)), None

    def along(line: corridors.Outline, corridor: Packed, best: Float[Array, "bodies slots"]) -> Array:
        return lax.scan(nearer, best, (corridor.swapaxes(0, 1), line.arc[1:]))[0]

    arc = for_range(
        jnp.int32(0),
        jnp.max(jnp.where(fleet.active, layout.far_paths.parts, 0)),
        lambda number, best: along(*layout.far_paths.part(number, baselines), best),
        along(layout.line, layout.corridor, jnp.full((len(present), len(reach)), FAR)),
    )
    is_other = (body != 1 + jnp.arange(len(reach))[None]) & (body != ignores[None])
    arc = stored(jnp.where(present[:, None] & is_other, arc, FAR))
    leader, nearest = jnp.argmin(arc, axis=0), jnp.min(arc, axis=0)
    gap = jnp.maximum(nearest - reach, 0)
    found = (nearest < FAR) & (gap < stop_gap)
    return motion.Lead(
        body=jnp.where(found, leader, NONE),
        gap=jnp.where(found, gap, jnp.minimum(stop_gap, fleet.remaining - fleet.box.length / 2)),
        speed=jnp.where(found, speeds[leader] * pick(bodies, leader).seen_from(fleet.box).cos, 0),
        beyond_corridor=found & (nearest > layout.line.arc[-1]),
    )


def _break_deadlocks(
    manager: Manager, fleet: Fleet, passage: Passages, body: Counts, bodies: Boxes, speeds: Array, tick: Array
) -> Manager:
    """Let a vehicle ignore its leader for a while, if the two have been waiting for each other."""
    box, slots, leader = fleet.box, len(body), stored(pick(bodies, body))
    waits = fleet.active & (body != NONE) & (jnp.maximum(fleet.speed, speeds[body]) <= CREEPING_MPS)
    probe = box.replace(x=box.x + PROBE_M * box.cos, y=box.y + PROBE_M * box.sin)
    places = jnp.concatenate([pack(box)[:, None], pack(probe)[:, None]], axis=1)
    gap, probed = corridors.chain_distance(places[:, None], pack(leader)[:, None, None])
    with_ego = waits & (body == _EGO) & passage.inside & (gap > 0)

    # Doubling the steps along "waits for" ends on a cycle, and carries the least cost around it.
    follows = jnp.append(jnp.where(waits & (body > _EGO) & (body <= slots), body - 1, slots), slots)
    cost = jnp.append(jnp.where(probed - gap > PROBE_GAIN_M, fleet.remaining, FAR), FAR)
    end, least = lax.fori_loop(
        0,
        math.ceil(math.log2(slots)),
        lambda _, jump: (jump[0][jump[0]], jnp.minimum(jump[1], jump[1][jump[0]])),
        (follows, cost),
    )
    in_cycle = marked(end, end < slots, slots)
    locked = jnp.where(in_cycle | with_ego, manager.locked_ticks + 1, 0)
    chosen = ((cost == least) & (cost < FAR))[:slots]
    freed = (with_ego & (locked >= EGO_DEADLOCK_TICKS)) | (in_cycle & chosen & (locked >= CYCLE_TICKS))
    return manager.replace(
        locked_ticks=locked,
        ignores=jnp.where(freed, body, manager.ignores),
        ignores_until=jnp.where(freed, tick + 1 + IGNORE_TICKS, manager.ignores_until),
    )
