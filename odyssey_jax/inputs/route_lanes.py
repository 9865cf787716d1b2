"""The input "route_lanes": the route's lanes beside the ego, nearest first, and where each leads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry import polyline
from odyssey_jax.geometry.frames import into_axes
from odyssey_jax.geometry.segments import FAR, Segments
from odyssey_jax.geometry.table import Column, Table, padded_with, window_of
from odyssey_jax.inputs.input import Input, masked_rows, seen_from
from odyssey_jax.inputs.lanes import facts_of, lengths_of, poses_along
from odyssey_jax.scene import lane_graph
from odyssey_jax.scene.types import Lane, Scene
from odyssey_jax.world.bodies import Ego
from odyssey_jax.world.log_table import origin
from odyssey_jax.world.state import State
from odyssey_jax.world.tables import BuildContext, World
from odyssey_jax.xla import decided, first_true, index_of_min, last_true, short_scan, shortcut, stored

ROUTE_LANES = 6
GUIDE_STEP_M, GUIDE_POINTS = 2.0, 60
ASIDE_M = 20.0  # route lanes are shown up to this far from the rear axle
ABREAST_M = 1.0  # a lane that ends this far behind the rear axle, or starts so far ahead, is still beside it
SAME_LANE_M = 1.0  # centrelines that are nearer to each other, at a joint, fork or merge, share a row
DETOUR_M2 = 0.5  # added to a detour's squared distance, so that the better branch of a fork gets that row
_SEARCH_STEPS = 512  # hold all that are beside the ego, unless the route passes here twice
CHANGE_WORTH_M = 10.0  # of the route. Lanes that end abreast differ by less, and so cause no change
DRIVING_COST = 1e-3  # per metre: of two equally good ways the shorter wins, and no way loops


class Fields(struct.PyTreeNode):
    """Points are as in `lanes`, 2 m apart."""

    route_lanes: Float[Array, "6 60 6"] | None = None
    route_lanes_reach: Float[Array, "6"] | None = None  # m for which the lane keeps to the route
    route_lanes_changes: Int[Array, "6"] | None = None  # lane changes from this lane to the route's end
    route_lanes_mask: Bool[Array, "6 60"] | None = None


class LaneGuide(Table):
    """A path for each route lane: points along it, and on through the successors that suit the route best.

    The points are `GUIDE_STEP_M` apart. A path has enough of them for a view from its lane's very end.
    """

    points: Float[Column, "guide_points 6"]  # x, y, unwrapped heading and the `LanePieces.facts`
    steps: Float[Column, "6 guide_steps"] = padded_with(FAR)  # `Segments` of the lanes themselves
    detour: Bool[Column, " guide_steps"]  # the lane leaves a fork at which another suits the route better
    lane: Int[Column, " guide_steps"]
    first_point: Int[Column, " route_lanes"]
    reach_m: Float[Column, " route_lanes"]  # from the lane's start to where its successors end
    changes: Int[Column, " route_lanes"]


class Way(NamedTuple):
    """The best way on from a lane's start. Its cost is in metres of the route that it leaves undriven."""

    cost: float
    changes: int


def observe(world: World, state: State) -> Fields:
    """The path of each lane beside the ego, from the point that is abreast of it."""
    guide, ego = world.parts[LaneGuide], state.ego
    step, found = steps_abreast(guide, lax.stop_gradient(ego))
    segment, lane = Segments(*guide.steps[:, step]), guide.lane[step]
    along = segment.project(ego.xy)[0]
    first = guide.first_point[lane] + jnp.round(jnp.where(found, segment.arc, 0) / GUIDE_STEP_M).astype(
        jnp.int32
    )
    first, share = stored((first, (jnp.where(found, along, 0) / GUIDE_STEP_M)[:, None]))
    path = stored(jax.vmap(lambda start: window_of(guide.points, start, GUIDE_POINTS + 1))(first))
    columns = stored(tuple(jnp.moveaxis(path, -1, 0)))
    poses = seen_from(ego, *(column[:, :-1] + share * jnp.diff(column) for column in columns[:3]))
    facts = (jnp.where(share < 0.5, column[:, :-1], column[:, 1:]) for column in columns[3:])
    reach = stored(jnp.where(found, guide.reach_m[lane] - segment.arc - along, 0.0))
    mask = found[:, None] & (GUIDE_STEP_M * jnp.arange(GUIDE_POINTS)[None] <= reach[:, None])
    return Fields(
        route_lanes=masked_rows(mask, *poses, *facts),
        route_lanes_reach=reach,
        route_lanes_changes=jnp.where(found, guide.changes[lane], -1),
        route_lanes_mask=mask,
    )


def steps_abreast(guide: LaneGuide, ego: Ego) -> tuple[Int[Array, " rows"], Bool[Array, " rows"]]:
    """The nearest step of each lane that runs the ego's way beside it. The nearest lane may start ahead."""
    steps = Segments(*guide.steps[:])
    _, dx, dy = steps.project(ego.xy)
    past, aside = into_axes(dx, dy, steps.cos, steps.sin)
    facing = steps.cos * ego.box.cos + steps.sin * ego.box.sin > 0
    square = dx * dx + dy * dy
    allowed = facing & (past <= ABREAST_M) & (square <= ASIDE_M**2)

    rank = jnp.where(allowed, square + DETOUR_M2 * guide.detour[:], jnp.inf)
    rank, aside, coming = stored((rank, aside, past < -ABREAST_M))

    def among(start: Int[Array, ""], size: int) -> tuple[Array, Array]:
        ranks, lane, left, ahead = stored(
            [window_of(one, start, size) for one in (rank, guide.lane, aside, coming)]
        )

        def pick(rank: Array, _: Array) -> tuple[Array, tuple[Array, Array]]:
            step = index_of_min(rank)
            same = (lane == lane[step]) | (jnp.abs(left - left[step]) < SAME_LANE_M)
            return jnp.where(same | ahead, jnp.inf, rank), (start + step, rank[step] < jnp.inf)

        return decided(short_scan(pick, ranks, jnp.arange(ROUTE_LANES))[1])

    first = first_true(rank < jnp.inf)
    return shortcut(
        lambda: last_true(rank < jnp.inf) - first < _SEARCH_STEPS,
        lambda: among(jnp.minimum(first, len(rank) - _SEARCH_STEPS), _SEARCH_STEPS),
        lambda: among(jnp.int32(0), len(rank)),
    )


def build(context: BuildContext) -> LaneGuide:
    """The paths of the route's lanes."""
    scene, lanes = context.scene, _route_lanes(context.scene)
    if not lanes:
        whole = np.zeros(0, int)
        return LaneGuide(np.zeros((0, 6)), np.zeros((6, 0)), whole > 0, whole, whole, np.zeros(0), whole)
    length, facts = lengths_of(lanes), facts_of(lanes)
    ways, following = _best_ways(lanes, length, _route_left(scene, lanes))
    chains = [_chain(lane, following) for lane in range(len(lanes))]
    counts = np.ceil(length / GUIDE_STEP_M).astype(int)

    paths, steps = [], []
    for lane, chain in enumerate(chains):
        arc = GUIDE_STEP_M * np.arange(counts[lane] + GUIDE_POINTS + 1)
        starts = np.cumsum(length[chain]) - length[chain]
        line = np.vstack([lanes[link].centerline for link in chain]) - origin(scene)
        poses = poses_along([line], np.zeros(len(arc), int), arc)
        poses[:, 2] = np.unwrap(poses[:, 2])
        paths.append(np.hstack([poses, facts[chain][np.searchsorted(starts, arc, side="right") - 1]]))
        own = arc[: counts[lane]]
        dx, dy = np.diff(poses[: len(own) + 1, :2], axis=0).T
        course = polyline.direction(np.arctan2(dy, dx)).T
        steps.append([*poses[: len(own), :2].T, *course, np.minimum(length[lane] - own, GUIDE_STEP_M), own])

    detours = {after for _, after in lane_graph.links(lanes)} - set(following.values())
    owner = np.repeat(np.arange(len(lanes)), counts)
    return LaneGuide(
        points=np.vstack(paths),
        steps=np.hstack(steps),
        detour=np.isin(owner, list(detours)),
        lane=owner,
        first_point=np.cumsum([0, *map(len, paths[:-1])]),
        reach_m=np.array([length[chain].sum() for chain in chains]),
        changes=np.array([way.changes for way in ways]),
    )


def lane_chains(scene: Scene) -> tuple[list[Lane], list[list[int]]]:
    """The lanes of a `LaneGuide`, and the numbers of those that each one's path goes through."""
    if not (lanes := _route_lanes(scene)):
        return [], []
    _, following = _best_ways(lanes, lengths_of(lanes), _route_left(scene, lanes))
    return lanes, [_chain(lane, following) for lane in range(len(lanes))]


def _route_lanes(scene: Scene) -> list[Lane]:
    """In the order of their roadblocks, and without the successors that leave the route."""
    position = {roadblock: index for index, roadblock in enumerate(scene.route.roadblocks)}
    lanes = {lane.id: lane for lane in scene.road.lanes if lane.roadblock in position}
    return [
        replace(lane, successors=tuple(name for name in lane.successors if name in lanes))
        for lane in sorted(lanes.values(), key=lambda lane: position[str(lane.roadblock)])
    ]


def _route_left(scene: Scene, lanes: Sequence[Lane]) -> Float[np.ndarray, " lanes"]:
    """How much of the SD route lies beyond each lane's end [m], where the route runs that lane's way."""
    route = polyline.without_repeats(scene.route.xy)
    arc, distance = polyline.project_on_segments(route, np.array([lane.centerline[-1] for lane in lanes]))
    course = np.array([lane_graph.end_directions(lane.centerline)[1] for lane in lanes])
    against = course @ np.diff(route, axis=0).T < 0
    nearest = np.argmin(distance + CHANGE_WORTH_M * against, axis=1)
    return polyline.arc_lengths(route)[-1] - arc[np.arange(len(lanes)), nearest]


def _best_ways(
    lanes: Sequence[Lane], length: Float[np.ndarray, " lanes"], left_m: Float[np.ndarray, " lanes"]
) -> tuple[list[Way], dict[int, int]]:
    """Each lane's best way, by Bellman and Ford, and the best successor of each lane that has one."""
    links = lane_graph.links(lanes)
    moves = [(lane, after, DRIVING_COST * length[after], 0) for lane, after in links]
    moves += [
        (pair.lane, pair.other, CHANGE_WORTH_M, 1)
        for pair in lane_graph.neighbours(lanes)
        if pair.shared_m > lane_graph.STAGGER_M
    ]
    moves.sort(reverse=True)  # from the route's end backwards, which settles in a few rounds
    ways, settled = [Way(cost, 0) for cost in left_m], False
    while not settled:
        settled = True
        for lane, other, cost, changes in moves:
            if ways[other].cost + cost < ways[lane].cost:
                ways[lane], settled = Way(ways[other].cost + cost, ways[other].changes + changes), False
    worst_first = sorted(links, key=lambda link: -ways[link[1]].cost - DRIVING_COST * length[link[1]])
    return ways, dict(worst_first)


def _chain(lane: int, following: dict[int, int]) -> list[int]:
    """A lane and its best successors, up to the last one or once around a ring."""
    chain = {lane: None}
    while (lane := following.get(lane, lane)) not in chain:
        chain[lane] = None
    return list(chain)


INPUT = Input(
    name="route_lanes",
    observe=observe,
    table=LaneGuide,
    build=build,
    perception="true map",
    implied_by="actors",
)
