"""P_TL: a roadblock is charged once, when the whole ego is within the zone of its red connectors.

    P_TL = 0.7 ** (roadblocks charged)

Source: Odyssey (arXiv 2610.06469). The colour on entry does not matter: an ego that is still in the junction
when the light turns red is charged.

Under the source-signal rule, an ego in a neighbouring lane is held to the light that it sees from there. Only
the official scenes say which connectors share a signal head, so other scenes have no `Approaches`.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int8

from odyssey_jax.geometry.frames import norm
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.geometry.shapes import ShapesBuilder, bounds_hold, bounds_meet, bounds_of
from odyssey_jax.geometry.table import Column, Table, padded_with
from odyssey_jax.loops import for_each, only_if, select, take
from odyssey_jax.rules import DT, EGO_LENGTH_M, Rules
from odyssey_jax.scene.regions import connector_zones, joined_zone
from odyssey_jax.scene.types import Light, Scene
from odyssey_jax.scoring.rule import (
    Event,
    Finding,
    Rule,
    ScoredTick,
    SmoothDrive,
    Verdict,
    smooth_power,
)
from odyssey_jax.traffic import sections
from odyssey_jax.world.bodies import Ego
from odyssey_jax.world.legend import Legend
from odyssey_jax.world.log_table import origin
from odyssey_jax.world.state import NEVER, State, Tally, Trace
from odyssey_jax.world.tables import BuildContext, Signals, World
from odyssey_jax.xla import first_true, last_true, single_precision

# The release asks for 1 - 1e-6 of the box's area, which float32 cannot tell from 1. A box that is this
# much smaller on each side says the same: touching the zone's edge from within counts as inside.
SLACK_M = 5e-4
NEAR_M = 6.0  # of an approach lane's centreline
STICKY_M = 0.75  # the lane that was chosen stays, unless another is nearer by more than this
HOLD_M = 35.0  # past the end of that lane, through the junction
ALIGNED_COS = 0.5  # 60 degrees
SMOOTH_WIDTH_M = 2.0


class RedZones(Table):
    """The area that is forbidden while a set of one roadblock's connectors is red."""

    shape: Int[Column, " zones"]
    bounds: Float[Column, "4 zones"]
    signals: Int[Column, "zone_signals zones"] = padded_with(-1)
    roadblock: Int[Column, " zones"] = padded_with(-1)  # position in the route's roadblocks


class Approaches(Table):
    """Route lanes from which the ego reads other signals than those of the route's connectors."""

    centerline: Int[Column, " approaches"]
    bounds: Float[Column, "4 approaches"] = padded_with(FAR)
    end: Float[Column, "approaches 2"]
    source: Int[Column, "approaches signals"]  # the signal that each one shows from this lane; -1 is UNKNOWN


class RedLights(struct.PyTreeNode):
    """One entry for each red zone."""

    red_for: Int[Array, " zones"]  # ticks; it stops counting when the zone is charged
    charged_tick: Int[Array, " zones"]
    spent: Bool[Array, " zones"]  # whether its roadblock has been charged
    approach: Int[Array, ""]  # the lane from which the ego reads the signals, or -1


class ZoneRoadblocks(NamedTuple):
    """What the events need of `RedZones`."""

    position: Int[Array, " zones"]


class RedNow(NamedTuple):
    """What the smooth form needs of each tick."""

    zones: Bool[Array, "*ticks zones"]


def tables(context: BuildContext) -> list[Table]:
    """The red zones of the route, and whose light each connector reads."""
    approaches = _approach_table(context.scene, context.shapes)
    return [approaches, _red_zone_table(context.scene, context.signals, approaches, context.shapes)]


def _approach_table(scene: Scene, shapes: ShapesBuilder) -> Approaches:
    """The provenance's `source_signals`: for each approach lane, which connector reads whose light."""
    overrides = scene.provenance.get("source_signals", {})
    lanes = [lane for lane in scene.road.lanes if lane.id in overrides]
    index = {signal.connector: number for number, signal in enumerate(scene.signals)}
    source = [[index.get(overrides[lane.id].get(own, own), -1) for own in index] for lane in lanes]
    lines = [shapes.add_line(lane.centerline) for lane in lanes]
    return Approaches(
        centerline=np.array(lines, int),
        bounds=shapes.bounds(lines),
        end=np.reshape([lane.centerline[-1] for lane in lanes], (-1, 2)) - origin(scene),
        source=np.array(source, int).reshape(len(lanes), len(index)),
    )


def _red_zone_table(
    scene: Scene, signals: Signals, approaches: Approaches, shapes: ShapesBuilder
) -> RedZones:
    """A zone for each set of a scored roadblock's connectors that can be red together."""
    lanes = {lane.id: lane for lane in scene.road.lanes}
    by_roadblock = defaultdict(list)
    for index, signal in enumerate(scene.signals):
        by_roadblock[lanes[signal.connector].roadblock].append(index)

    sources = list(np.unique(approaches.source, axis=0)) if scene.signals else []
    views = [
        signals,
        *(Signals(signals.state[:, read] * (read >= 0), signals.section[read]) for read in sources),
    ]
    outlines, members, roadblocks = [], [], []
    for position, roadblock in enumerate(scene.route.roadblocks):
        if scene.route.scored_signals is not None and roadblock not in scene.route.scored_signals:
            continue
        indices = by_roadblock[roadblock]
        connectors = [lanes[scene.signals[i].connector] for i in indices]
        zones = dict(zip(indices, connector_zones(connectors), strict=True))
        for red in sorted({tuple(sorted(red)) for view in views for red in _red_sets(view, indices)}):
            outlines.append(shapes.add_polygon(joined_zone(zones[i] for i in red)))
            members.append(red)
            roadblocks.append(position)
    table = np.full((max(map(len, members), default=0), len(members)), -1)
    for zone, red in enumerate(members):
        table[: len(red), zone] = red
    return RedZones(np.array(outlines, int), shapes.bounds(outlines), table, np.array(roadblocks, int))


def _red_sets(signals: Signals, indices: list[int]) -> list[list[int]]:
    """Signals of one section show the sets that the log has. Those of different sections combine freely."""
    per_section = []
    for section in np.unique(signals.section[indices]):
        together = np.array([index for index in indices if signals.section[index] == section])
        logged = np.unique(np.pad(signals.state[:, together] == Light.RED, [(1, 0), (0, 0)]), axis=0)
        per_section.append([together[red].tolist() for red in logged])
    return [red for sets in itertools.product(*per_section) if (red := list(itertools.chain(*sets)))]


def start(world: World) -> RedLights:
    """The record of an episode that has not begun."""
    zones = world.capacity("zones")
    return RedLights(
        jnp.zeros(zones, jnp.int32), jnp.full(zones, NEVER, jnp.int32), jnp.zeros(zones, bool), jnp.int32(-1)
    )


def update(world: World, tally: Tally, now: ScoredTick, rules: Rules) -> RedLights:
    """The record after one more tick."""
    zones, seen = world.parts[RedZones], tally.parts[RedLights]
    seen = seen.replace(approach=_approach(world, seen.approach, now.ego))
    red = are_red(world, seen.approach, now.lights)
    seen = seen.replace(red_for=jnp.where(seen.spent, seen.red_for, jnp.where(red, seen.red_for + 1, 0)))
    box = now.box.replace(length=now.box.length - 2 * SLACK_M, width=now.box.width - 2 * SLACK_M)

    def charge(zone: Int[Array, ""], seen: RedLights) -> RedLights:
        charged = ~seen.spent[zone] & world.shapes.covers(zones.shape[zone], box)
        return seen.replace(
            charged_tick=jnp.where(charged & (jnp.arange(len(red)) == zone), now.tick, seen.charged_tick),
            spent=seen.spent | (charged & (zones.roadblock == zones.roadblock[zone])),
        )

    near = bounds_hold(zones.bounds, bounds_of(*box.corners()))
    return for_each(now.scored & red & near & ~seen.spent, charge, seen)


def are_red(world: World, approach: Int[Array, ""], lights: Int8[Array, " signals"]) -> Bool[Array, " zones"]:
    """Which zones are forbidden to an ego on this approach."""
    zones, lights = world.parts[RedZones], _lights_from(world, approach, lights)
    red = (zones.signals < 0) | (lights[zones.signals] == Light.RED)
    return jnp.all(red, axis=0) & (zones.roadblock >= 0)


def signals_obeyed(world: World, egos: Ego, signals: int) -> Int[np.ndarray, "ticks signals"]:
    """Whose light each of the first signals shows to the ego on each tick of a drive; -1 is UNKNOWN."""
    lanes, own = world.parts[Approaches], np.tile(np.arange(signals), (len(egos.heading), 1))
    if (np.asarray(lanes.bounds) >= FAR).all():
        return own
    length = 2 * world.capacity("rows")  # so that one program serves all drives
    approach = np.asarray(_approaches(world, take(egos, np.arange(length).clip(1, len(own) - 1))))[: len(own)]
    return np.where(approach[:, None] >= 0, np.asarray(lanes.source)[approach, :signals], own)


@single_precision
@jax.jit
def _approaches(world: World, egos: Ego) -> Int[Array, " ticks"]:
    return lax.scan(lambda before, ego: (_approach(world, before, ego),) * 2, jnp.int32(-1), egos)[1]


def _approach(world: World, approach: Int[Array, ""], ego: Ego) -> Int[Array, ""]:
    """The approach lane of the rear axle, given that of the frame before; -1 for none."""
    ego, lanes = lax.stop_gradient(ego), world.parts[Approaches]
    x, y = ego.xy[:, None]

    def visit(lane: Int[Array, ""], best: tuple[Array, Array]) -> tuple[Array, Array]:
        foot = world.shapes.nearest(lanes.centerline[lane], x, y)
        aligned = foot.cos[0] * ego.box.cos + foot.sin[0] * ego.box.sin >= ALIGNED_COS
        distance = foot.distance[0] - jnp.where(lane == approach, STICKY_M, 0.0)
        return select(aligned & (foot.distance[0] <= NEAR_M) & (distance < best[0]), (distance, lane), best)

    held = jnp.where(norm(*(ego.xy - lanes.end[approach])) <= HOLD_M, approach, -1)
    near = bounds_meet(lanes.bounds, bounds_of(x, y, margin=NEAR_M))
    return for_each(near, visit, (jnp.float32(jnp.inf), held))[1]


def _lights_from(
    world: World, approach: Int[Array, ""], lights: Int8[Array, " signals"]
) -> Int8[Array, " signals"]:
    """The lights that apply to an ego on this approach."""

    def replaced() -> Int8[Array, " signals"]:
        source = world.parts[Approaches].source[approach]
        return jnp.where(source < 0, jnp.int8(Light.UNKNOWN), lights[source])

    return only_if(approach >= 0, replaced, lights, small=True)


def charges(tally: Tally) -> Int[Array, ""]:
    """How many roadblocks have been charged."""
    return jnp.sum(tally.parts[RedLights].charged_tick < NEVER)


def finish(world: World, trace: Trace, rules: Rules) -> Verdict:
    """The number of charges."""
    return Verdict(
        {"tl_violation_count": charges(trace.tally)}, ZoneRoadblocks(world.parts[RedZones].roadblock)
    )


def events(legend: Legend, trace: Trace, score: Any, rules: Rules) -> Iterator[Event]:
    """The margin is how long the light had been red. The log shares a charge anywhere in the junction."""
    seen, position = trace.tally.parts[RedLights], score.evidence[ZoneRoadblocks].position
    for zone in np.flatnonzero(seen.charged_tick < NEVER).tolist():
        what = (
            "red_light",
            int(seen.charged_tick[zone]),
            legend.roadblocks[position[zone]],
            "in the junction on red",
        )
        red_s = (int(seen.red_for[zone]) - 1) * DT
        when = f"when its light had been red for {red_s:.1f} s" if red_s else "as its light turned red"
        description = (
            f"The ego was inside the junction {when}. It must be out before red, or wait at the line."
        )
        finding = Finding(red_s, 0.0, description)
        yield Event(*what, red_s, "s", rules.penalty.red_light, finding, in_log=("red_light", np.inf))


def watch(world: World, state: State, rules: Rules) -> RedNow:
    """Which zones are forbidden on this tick."""
    lights = sections.lights(world, state.tick - state.opened)
    return RedNow(are_red(world, state.tally.parts[RedLights].approach, lights))


def smooth(world: World, drive: SmoothDrive, rules: Rules) -> dict[str, Array]:
    """P_TL with each roadblock's `violation`, by its zones' least margin, in the place of its charge."""
    roadblock, margin = world.parts[RedZones].roadblock, _margins(world, drive)
    together = roadblock[:, None] == roadblock[None]
    least = jnp.min(jnp.where(together, margin[None], jnp.inf), axis=1)
    charged = drive.trace.tally.parts[RedLights].spent
    shares = drive.violation(least / SMOOTH_WIDTH_M, charged) / jnp.sum(together, axis=1)
    return {"P_TL": smooth_power(rules.penalty.red_light, jnp.sum(shares, where=roadblock >= 0))}


def _margins(world: World, drive: SmoothDrive) -> Float[Array, " zones"]:
    """The distance along its own path by which the ego was too late or too early for each zone's red.

    Of the stretch on which the whole ego is within the zone, it must either not have reached the start
    when a red phase ends, or have left the end when it begins.
    """
    path, red_now = drive.path, drive.watched[RedNow]
    zones, tick, still = world.parts[RedZones], jnp.arange(len(path.x)), lax.stop_gradient(path)
    count = len(zones.shape)

    def passage(zone: Int[Array, ""], found: tuple[Array, Array]) -> tuple[Array, Array]:
        inside = world.shapes.contains(zones.shape[zone], still.x, still.y) & still.scored
        enters = first_true(inside)
        ticks = jnp.stack([enters, first_true(~inside & still.scored & (tick > enters))])
        edges = world.shapes.nearest_point(zones.shape[zone], still.x[ticks], still.y[ticks])
        return found[0].at[zone].set(ticks), found[1].at[zone].set(edges)

    def margin(ticks: Array, edges: Array, red: Bool[Array, " ticks"], lead_s: Array) -> Float[Array, ""]:
        crossed = path.driven_m[ticks] - path.distance(ticks, edges) + EGO_LENGTH_M * jnp.array([0.5, -0.5])
        start, end = jnp.where(ticks < len(tick), crossed, FAR)
        worst = jnp.argmin(jnp.where(red, jnp.maximum(start - path.driven_m, path.driven_m - end), jnp.inf))
        begins, ends = last_true(~red & (tick < worst)) + 1, first_true(~red & (tick > worst)) - 1
        at_first, at_last = (path.driven_m[at] - drive.moved_m[at] * lead_s[at] / DT for at in (begins, ends))
        return jnp.where(red[worst], jnp.maximum(start - at_last, at_first - end), FAR)

    red = red_now.zones.T & path.scored[None]
    nothing = jnp.full((count, 2), len(tick), jnp.int32), jnp.zeros((count, 2, 2))
    leads_s = drive.leads_s.T[world.signals.section[zones.signals[0]]]
    return jax.vmap(margin)(*for_each(jnp.any(red, axis=1), passage, nothing), red, leads_s)


RULE = Rule(
    factors=("P_TL",),
    counts=("tl_violation_count",),
    needs_map=True,
    tables=tables,
    start=start,
    update=update,
    penalty=lambda tally, rules: rules.penalty.red_light ** charges(tally),
    finish=finish,
    reads=(RedZones,),
    events=events,
    watch=watch,
    smooth=smooth,
)
