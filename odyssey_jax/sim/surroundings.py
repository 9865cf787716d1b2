"""The privileged inputs: true actors, lanes and signals near the ego, and the route's lanes ahead."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.frames import into_axes, scene_to_frame
from odyssey_jax.geometry.segments import Segments
from odyssey_jax.geometry.table import window_of
from odyssey_jax.scene.types import Light
from odyssey_jax.sim import sections
from odyssey_jax.world.bodies import Ego
from odyssey_jax.world.lanes import GUIDE_POINTS, GUIDE_STEP_M, SIGHT_M, LaneGuide
from odyssey_jax.world.state import State
from odyssey_jax.world.tables import World
from odyssey_jax.xla import index_of_min, short_scan, smallest, stored

ACTORS, LANES, SIGNALS, ROUTE_LANES = 64, 128, 64, 6
ASIDE_M = 20.0  # route lanes are shown up to this far from the rear axle
ABREAST_M = 1.0  # a lane that ends this far behind the rear axle, or starts so far ahead, is still beside it
SAME_LANE_M = 1.0  # centrelines that are nearer to each other, at a joint, fork or merge, share a row
DETOUR_M2 = 0.5  # added to a detour's squared distance, so that the better branch of a fork gets that row


def actors(world: World, state: State) -> dict[str, Array]:
    """The input "actors"."""
    others, ego = state.actors, state.ego
    box = others.box
    square = (box.x - ego.xy[0]) ** 2 + (box.y - ego.xy[1]) ** 2
    slot, mask = _nearest(jnp.where(others.present, square, jnp.inf), ACTORS)
    x, y, cos, sin, vx, vy, length, width = (
        jnp.broadcast_to(column, square.shape)[slot]
        for column in (box.x, box.y, box.cos, box.sin, others.vx, others.vy, box.length, box.width)
    )
    heading = jnp.arctan2(sin, jnp.where(mask, cos, 1.0))  # an empty slot's zeros would have no gradient
    pose = scene_to_frame(jnp.stack([x, y, heading], axis=1), ego.pose)
    velocity = into_axes(vx, vy, jnp.cos(ego.heading), jnp.sin(ego.heading))
    return {
        "actors": jnp.where(mask[:, None], jnp.column_stack([pose, *velocity, length, width]), 0.0),
        "actors_kind": jnp.where(mask, others.kind[slot], -1),
        "actors_id": jnp.where(mask, others.id[slot], -1),
        "actors_mask": mask,
    }


def lanes(world: World, state: State) -> dict[str, Array]:
    """The input "lanes"."""
    pieces = world.lane_map.pieces
    _, dx, dy = Segments(*pieces.chord[:]).project(state.ego.xy)
    piece, mask = _nearest(dx * dx + dy * dy, LANES)
    poses = scene_to_frame(pieces.poses[piece], state.ego.pose)
    points = jnp.concatenate([poses, jnp.broadcast_to(pieces.facts[piece][:, None], poses.shape)], axis=-1)
    # The row of each successor, or `LANES` if it has none; then each piece's successors in the order of rows.
    listed = pieces.successors[piece].T[:, :, None] == jnp.where(mask, piece, len(dx))[None, None]
    rows = list(stored(jnp.min(jnp.where(listed, jnp.arange(LANES)[None, None], LANES), axis=2)))
    for low, high in itertools.combinations(range(len(rows)), 2):
        rows[low], rows[high] = jnp.minimum(rows[low], rows[high]), jnp.maximum(rows[low], rows[high])
    following = jnp.stack(rows, axis=1)
    return {
        "lanes": jnp.where(mask[:, None, None], points, 0.0),
        "lanes_successors": jnp.where(mask[:, None] & (following < LANES), following, -1),
        "lanes_mask": mask,
    }


def signals(world: World, state: State) -> dict[str, Array]:
    """The input "signals"."""
    table, ego = world.lane_map.signalled, state.ego
    row, mask = _nearest((table.entry[:, 0] - ego.xy[0]) ** 2 + (table.entry[:, 1] - ego.xy[1]) ** 2, SIGNALS)
    ends = [scene_to_frame(poses[row], ego.pose) for poses in (table.entry, table.exit)]
    signal = table.signal[row]
    light = sections.lights(world, state.tick - state.opened)[signal].astype(jnp.int32)
    return {
        "signals": jnp.where(mask[:, None], jnp.concatenate(ends, axis=1), 0.0),
        "signals_light": jnp.where(mask, jnp.where(signal >= 0, light, Light.UNKNOWN), -1),
        "signals_mask": mask,
    }


def route_lanes(world: World, state: State) -> dict[str, Array]:
    """The input "route_lanes"."""
    guide, ego = world.lane_map.guide, state.ego
    step, found = _steps_abreast(guide, lax.stop_gradient(ego))
    segment, lane = Segments(*guide.steps[:, step]), guide.lane[step]
    along = segment.project(ego.xy)[0]
    first = guide.first_point[lane] + jnp.round(jnp.where(found, segment.arc, 0) / GUIDE_STEP_M).astype(
        jnp.int32
    )
    strand = jax.vmap(lambda start: window_of(guide.points, start, GUIDE_POINTS + 1))(first)
    share = (jnp.where(found, along, 0) / GUIDE_STEP_M)[:, None, None]
    poses = scene_to_frame(strand[:, :-1, :3] + share * jnp.diff(strand[..., :3], axis=1), ego.pose)
    facts = jnp.where(share < 0.5, strand[:, :-1, 3:], strand[:, 1:, 3:])
    reach = jnp.where(found, guide.reach_m[lane] - segment.arc - along, 0.0)
    mask = found[:, None] & (GUIDE_STEP_M * jnp.arange(GUIDE_POINTS)[None] <= reach[:, None])
    return {
        "route_lanes": jnp.where(mask[..., None], jnp.concatenate([poses, facts], axis=-1), 0.0),
        "route_lanes_reach": reach,
        "route_lanes_changes": jnp.where(found, guide.changes[lane], -1),
        "route_lanes_mask": mask,
    }


def _nearest(square: Float[Array, " n"], count: int) -> tuple[Int[Array, " count"], Bool[Array, " count"]]:
    """The indices of the smallest squared distances, nearest first, and which of them are in sight."""
    return smallest(lax.stop_gradient(square), count, SIGHT_M**2)


def _steps_abreast(guide: LaneGuide, ego: Ego) -> tuple[Int[Array, " rows"], Bool[Array, " rows"]]:
    """The nearest step of each lane that runs the ego's way beside it. The nearest lane may start ahead."""
    steps = Segments(*guide.steps[:])
    _, dx, dy = steps.project(ego.xy)
    past, aside = into_axes(dx, dy, steps.cos, steps.sin)
    facing = steps.cos * jnp.cos(ego.heading) + steps.sin * jnp.sin(ego.heading) > 0
    square = dx * dx + dy * dy
    allowed = facing & (past <= ABREAST_M) & (square <= ASIDE_M**2)

    def pick(rank: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        step = index_of_min(rank)
        same = (guide.lane[:] == guide.lane[step]) | (jnp.abs(aside - aside[step]) < SAME_LANE_M)
        return jnp.where(same | (past < -ABREAST_M), jnp.inf, rank), (step, rank[step] < jnp.inf)

    rank = jnp.where(allowed, square + DETOUR_M2 * guide.detour[:], jnp.inf)
    return short_scan(pick, rank, jnp.arange(ROUTE_LANES))[1]
