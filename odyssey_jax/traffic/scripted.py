"""Actors that the ego triggers. They join any traffic, no gate drops them, and they stay to the end.

`scene/script.py` has their equations.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import shapely
from jaxtyping import Array, Float, Int

from odyssey_jax.geometry.boxes import Boxes
from odyssey_jax.geometry.frames import into_axes, ratio
from odyssey_jax.geometry.segments import ARC, FAR, nearest, segment_table, window
from odyssey_jax.rules import DT, EGO_LENGTH_M, EGO_WIDTH_M, WARMUP_TICKS
from odyssey_jax.scene import script
from odyssey_jax.scene.log_infractions import box_corners
from odyssey_jax.scene.script import NEVER_S, PARAMETERS, Parameters
from odyssey_jax.scene.types import Light, Scene, Track
from odyssey_jax.traffic.reactive.slots import join
from odyssey_jax.world.bodies import Actors, Ego
from odyssey_jax.world.interfaces import Moment
from odyssey_jax.world.log_table import origin
from odyssey_jax.world.scripts import Scripts, ScriptState
from odyssey_jax.world.tables import World
from odyssey_jax.xla import stored

SEARCH_SEGMENTS = 32  # ahead of the last one, so that the ego cannot skip to a later pass
SWEEP_SLACK_M = 0.05  # a tick's travel is longer than its last speed says, by so much at 10 m/s^2 of braking
APPROACH_TICKS = 50  # that a random start leaves before the log runs into a scripted actor
NEAR_M = 0.5  # an ego that follows the log may touch what that passes so closely


def script_table(scene: Scene) -> Scripts | None:
    """`World.scripts`."""
    found = [(number, track, track.script) for number, track in enumerate(scene.tracks) if track.script]
    if not found:
        return None
    numbers, tracks, scripts = zip(*found, strict=True)
    steps, step_m = zip(*(script.path_steps(one.path - origin(scene)) for one in scripts), strict=True)
    counts = np.array([len(part) for part in steps])
    signals = {signal.connector: number for number, signal in enumerate(scene.signals)}
    line, logged_m = script.drive_line(scene.ego)
    drive = segment_table(line - origin(scene))
    return Scripts(
        track=np.array(numbers),
        kind=np.array([track.kind for track in tracks], int),
        size=np.array([track.size[0, :2] for track in tracks], float).T,
        parameters=np.array([[one.parameters[name] for one in scripts] for name in PARAMETERS], float),
        waits=np.array([one.waits for one in scripts], bool),
        start_m=np.array([one.start_m for one in scripts], float),
        meet_m=np.array([one.meet_m for one in scripts], float),
        signal=np.array([signals.get(one.signal, 0) for one in scripts]),
        line_m=np.array([-FAR if one.signal is None else one.line_m for one in scripts], float),
        logged_trigger=np.array([script.logged_trigger(scene, one) for one in scripts]).T,
        first_step=np.cumsum(counts) - counts,
        step_count=counts,
        step_m=np.array(step_m),
        steps=np.vstack(steps),
        drive=drive,
        logged_segment=np.maximum(np.searchsorted(drive[ARC], logged_m) - 2, 0),
        start_row=_start_rows(scene, tracks),
    )


def _start_rows(scene: Scene, tracks: Iterable[Track]) -> Int[np.ndarray, " rows"]:
    """For each row, the last one up to it at which an episode may start at random.

    The recorded driver met no scripted actor, and so may drive right through one. A start during that, or too
    shortly before it, would be charged a collision whatever the planner did.
    """
    size, barred = np.array([[EGO_LENGTH_M, EGO_WIDTH_M]]), np.zeros(scene.rows, bool)
    bodies = shapely.polygons(box_corners(scene.ego.xy, scene.ego.heading, size))
    for track in tracks:
        outlines = shapely.polygons(box_corners(track.xy, track.heading, track.size[:, :2]))
        for row in track.rows[shapely.dwithin(outlines, bodies[track.rows], NEAR_M)].tolist():
            barred[max(row - APPROACH_TICKS + 1, 0) : row + WARMUP_TICKS + 1] = True
    return np.maximum.accumulate(np.where(barred, 0, np.arange(scene.rows)))


def first_scripts(world: World, tick: Int[Array, ""]) -> ScriptState | None:
    """Before an episode's first tick. What the recorded driver had triggered by then has begun."""
    if world.scripts is None:
        return None
    zeros = jnp.zeros(world.capacity("scripts"), jnp.float32)
    logged_s, logged_speed = jnp.unstack(world.scripts.logged_trigger)
    begun = logged_s < (tick - 0.5) * DT
    return ScriptState(
        parameters=jnp.asarray(world.scripts.parameters),
        segment=world.scripts.logged_segment[tick],
        ego_m=jnp.float32(0),
        margin_m=zeros,
        started_s=jnp.where(begun, logged_s, NEVER_S),
        ego_speed=jnp.where(begun, logged_speed, 0),
        clearance_m=zeros + FAR,
        nearest_tick=zeros.astype(jnp.int32),
        impact_mps=zeros,
    )


def advance_scripts(
    world: World, state: ScriptState | None, now: Moment
) -> tuple[ScriptState | None, Moment]:
    """The triggers on this tick, and the Moment with the scripted actors."""
    if state is None:
        return None, now
    state = _triggered(world.scripts, state, now)
    return state, now.replace(scripted=_actors(world, state, now))


def with_scripted(actors: Actors, now: Moment) -> Actors:
    """The traffic's actors, and after them the scripted ones."""
    if now.scripted is None:
        return actors
    columns = jax.tree.map(
        lambda column: jnp.broadcast_to(column, actors.present.shape), actors.replace(overflow=None)
    )
    return stored(join(*stored((columns, now.scripted.replace(overflow=None))))).replace(
        overflow=actors.overflow
    )


def numbered_apart(actors: Actors, world: World) -> Actors:
    """A user's traffic numbers its actors as it likes. One with a scripted actor's id gets a spare one."""
    taken = actors.id[:, None] == world.scripts.track[None]
    spare = world.capacity("tracks") - 1 - jnp.arange(world.capacity("scripts"))
    return actors.replace(id=jnp.max(jnp.where(taken, spare[None], actors.id[:, None]), axis=1))


def _triggered(table: Scripts, state: ScriptState, now: Moment) -> ScriptState:
    """The time of a trigger is interpolated between ticks, so that it is continuous and has a gradient."""
    box, speed = now.ego.box, now.ego.center_speed
    first, near = window(table.drive, state.segment, SEARCH_SEGMENTS)
    place = nearest(near, jnp.stack([box.x, box.y]))
    given = Parameters(*jnp.unstack(state.parameters))
    margin = stored(script.trigger_margin(given, table.meet_m - place.arc, speed, jnp))
    held = stored((now.lights[table.signal] == Light.RED) & (place.arc + EGO_LENGTH_M / 2 < table.line_m))
    starts = (state.started_s == NEVER_S) & (margin <= 0) & ~held
    late = jnp.where(starts & (state.margin_m > 0), ratio(margin, margin - state.margin_m), 0)
    speed_then = speed - late * (speed - now.previous_ego.center_speed)
    return state.replace(
        segment=first + place.segment,
        ego_m=place.arc,
        margin_m=jnp.where(held, 0, margin),
        started_s=stored(jnp.where(starts, (now.tick - late) * DT, state.started_s)),
        ego_speed=stored(jnp.where(starts, speed_then, state.ego_speed)),
    )


def on_their_paths(
    world: World, state: ScriptState, tick: Int[Array, ""]
) -> tuple[Boxes, Float[Array, " scripts"], Float[Array, " scripts"]]:
    """The boxes and velocities that the scripts give, before any is held at the ego's bumper."""
    table, earlier_s = world.scripts, 0 if world.time_shift is None else world.time_shift[world.scripts.track]
    given, length_m = Parameters(*jnp.unstack(state.parameters)), table.step_count * table.step_m
    time_s = jnp.maximum(tick * DT - state.started_s + earlier_s, 0)
    moved = stored(script.motion(given, table.waits, table.start_m, length_m, time_s, state.ego_speed, jnp))
    x, y, heading, vx, vy = stored(
        script.on_path(moved, table.steps, table.first_step, table.step_count, table.step_m, jnp)
    )
    return Boxes(x, y, jnp.cos(heading), jnp.sin(heading), table.size[0], table.size[1]), vx, vy


def _actors(world: World, state: ScriptState, now: Moment) -> Actors:
    table, (box, vx, vy) = world.scripts, on_their_paths(world, state, now.tick)
    box = _held_at_the_bumper(stored(box), vx, vy, now.ego)
    present = (table.track >= 0) & (table.waits | (state.started_s < NEVER_S))
    return stored(Actors(jnp.maximum(table.track, 0), table.kind, box, vx, vy, present, jnp.array(False)))


def _held_at_the_bumper(
    box: Boxes, vx: Float[Array, " scripts"], vy: Float[Array, " scripts"], ego: Ego
) -> Boxes:
    """Those that the ego's front has passed through since the last tick are put on it for this one.

    The benchmark calls a hit frontal only if the bumper cuts the box on the first tick of the contact. Above
    5 m/s it can jump over a pedestrian, who would then have walked into the ego's side, free of charge.
    """
    own, seen = ego.box, box.seen_from(ego.box)
    along, across = jnp.abs(seen.cos), jnp.abs(seen.sin)
    depth, span = along * box.length + across * box.width, across * box.length + along * box.width
    behind_m = own.length / 2 - seen.x
    closed_m = DT * (ego.speed - into_axes(vx, vy, own.cos, own.sin)[0])
    passed = (depth / 2 <= behind_m) & (behind_m + depth / 2 <= closed_m + SWEEP_SLACK_M)
    struck = passed & (jnp.abs(seen.y) <= (own.width + span) / 2)
    push_m = jax.lax.stop_gradient(jnp.where(struck, behind_m, 0))
    return box.replace(x=box.x + push_m * own.cos, y=box.y + push_m * own.sin)
