"""Derive a road-level graph from a lane map, for sources that have no OpenStreetMap.

Each roadblock becomes an edge along the mean of its lanes. That alone would be unfair to planners: a
turn lane runs beside the through lanes long before it turns, and the matcher cannot tell them apart.
So edges that leave or enter a node together are zipped into one, up to where they really part.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, count

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.linalg import spsolve

from odyssey_jax.geometry.polyline import Points, arc_lengths, crop, point_at, without_repeats, wrap
from odyssey_jax.scene import lane_graph
from odyssey_jax.scene.completion import with_roadblocks
from odyssey_jax.scene.types import Lane, RoadMap, SDEdge

STEP_M = 1.0
# Two edges have parted once one of these is exceeded.
PARTED_RAD = np.radians(15)
PARTED_DRIFT_M = 4.0  # change of their offset
PARTED_M = 12.0  # their offset itself, which starts at up to three lanes
MIN_ZIP_M = 3.0  # a shorter shared stretch, or a shorter remainder, gets no edge of its own
BLEND_M = 20.0  # an edge is bent towards its node over about this length
MAX_JOINED_RAD = np.radians(135)  # an edge that folds back on itself would give a point two positions
TOLERANCE_M = 0.05


@dataclass(eq=False)
class _Road:
    """An edge in the making. Its ends need not lie on its nodes yet."""

    xy: Points
    start: int
    end: int
    lanes: int

    @property
    def length(self) -> float:
        return float(arc_lengths(self.xy)[-1])


def derive_sd_graph(road: RoadMap) -> tuple[SDEdge, ...]:
    """One-way edges, one for all the lanes of a carriageway, that meet exactly at their nodes."""
    if not road.lanes:
        return ()
    roads = _roadblock_roads(road.lanes)
    for _ in range(2):  # forks, then merges
        roads = [_Road(r.xy[::-1], r.end, r.start, r.lanes) for r in _zip_forks(roads)]
    roads = [r for r in roads if r.start != r.end or r.length > BLEND_M]
    number: dict[int, int] = defaultdict(count().__next__)
    edges = []
    for r in _joined(_meeting(roads)):
        xy = without_repeats(shapely.get_coordinates(shapely.LineString(r.xy).simplify(TOLERANCE_M)))
        if len(xy) > 1:
            edges.append(SDEdge(xy=xy, start=number[r.start], end=number[r.end]))
    return tuple(edges)


def _roadblock_roads(lanes: Sequence[Lane]) -> list[_Road]:
    if any(lane.roadblock is None for lane in lanes):
        lanes = with_roadblocks(lanes)
    members = defaultdict(list)
    for lane in lanes:
        members[lane.roadblock].append(lane.centerline)
    block = {id_: index for index, id_ in enumerate(members)}
    # Roadblock b starts at port 2b and ends at port 2b + 1. Linked ports are one node.
    ports = [
        (2 * block[lanes[before].roadblock] + 1, 2 * block[lanes[after].roadblock])
        for before, after in lane_graph.links(lanes)
        if lanes[before].roadblock != lanes[after].roadblock
    ]
    node = lane_graph.components(2 * len(members), ports).tolist()
    return [
        _Road(lane_graph.mean_line(lines), node[2 * index], node[2 * index + 1], len(lines))
        for index, lines in enumerate(members.values())
    ]


def _headings(line: Points) -> np.ndarray:
    steps = np.diff(line, axis=0)
    return np.unwrap(np.arctan2(steps[:, 1], steps[:, 0]))


def _shared_length(first: _Road, second: _Road) -> float:
    """How far two roads from one node run together; 0 if that is not worth an edge."""
    limit = min(first.length, second.length)
    arcs = np.linspace(0.0, limit, int(limit / STEP_M) + 2)
    a, b = point_at(first.xy, arcs), point_at(second.xy, arcs)
    parted = (
        (np.abs(wrap(_headings(a) - _headings(b))) > PARTED_RAD)
        | (np.hypot(*(b - a - (b - a)[:1])[1:].T) > PARTED_DRIFT_M)
        | (np.hypot(*(b - a)[1:].T) > PARTED_M)
    )
    if not parted.any():
        return limit
    shared = arcs[parted.argmax()]
    return float(shared) if shared >= MIN_ZIP_M else 0.0


def _zip_forks(roads: Sequence[_Road]) -> list[_Road]:
    """Move every fork forward to where its branches part. Each step removes road, so it ends."""
    leaving: dict[int, list[_Road]] = defaultdict(list)
    entering: dict[int, list[_Road]] = defaultdict(list)
    for road in roads:
        leaving[road.start].append(road)
        entering[road.end].append(road)
    fresh = count(max([*leaving, *entering]) + 1)
    queue = list(leaving)
    while queue:
        node = queue.pop()
        pairs = [(_shared_length(*pair), pair) for pair in combinations(leaving[node], 2)]
        shared, pair = max(pairs, key=lambda item: item[0], default=(0.0, ()))
        if shared == 0:
            continue
        trunk, branch = sorted(pair, key=lambda road: -_stiffness(road))
        if trunk.length - shared >= MIN_ZIP_M:
            rest = _Road(crop(trunk.xy, shared, trunk.length), next(fresh), trunk.end, trunk.lanes)
            entering[trunk.end][entering[trunk.end].index(trunk)] = rest
            trunk.xy, trunk.end = crop(trunk.xy, 0.0, shared), rest.start
            leaving[rest.start], entering[rest.start] = [rest], [trunk]
        fork = trunk.end
        leaving[node].remove(branch)
        if branch.length - shared >= MIN_ZIP_M:
            branch.xy, branch.start = crop(branch.xy, shared, branch.length), fork
            leaving[fork].append(branch)
        else:  # nothing is left of the branch, so its end becomes the fork
            entering[branch.end].remove(branch)
            if branch.end != fork:
                for road in leaving.pop(branch.end, []):
                    road.start = fork
                    leaving[fork].append(road)
                for road in entering.pop(branch.end):
                    road.end = fork
                    entering[fork].append(road)
        queue += [fork, node]
    return [road for group in leaving.values() for road in group]


def _stiffness(road: _Road) -> float:
    """Wide, straight roads keep their place; turns give way."""
    return road.lanes / (1 + (np.ptp(_headings(road.xy)) / PARTED_RAD) ** 2)


def _meeting(roads: Sequence[_Road]) -> list[_Road]:
    """Place the nodes, and bend the roads' ends onto them.

    With p and q the shifts of a road's two ends, the nodes minimise the sum over roads of
    stiffness x (length x (p^2 + q^2) / (2 BLEND_M^2) + (p - q)^2 / length), with the length capped at
    BLEND_M. Short roads therefore move as a whole and do not kink.
    """
    _, node = np.unique([[road.start, road.end] for road in roads], return_inverse=True)
    start, end = node.reshape(-1, 2).T
    origin = roads[0].xy[:1]
    first, last = (np.array([road.xy[at] for road in roads]) - origin for at in (0, -1))
    length = np.clip([road.length for road in roads], 0.1, BLEND_M)
    stiffness = np.array([_stiffness(road) for road in roads])
    hold, link = stiffness * length / (2 * BLEND_M**2), stiffness / length
    matrix = coo_array(
        (
            np.r_[hold + link, hold + link, -link, -link],
            (np.r_[start, end, start, end], np.r_[start, end, end, start]),
        )
    )
    pull = np.zeros((matrix.shape[0], 2))
    np.add.at(pull, start, hold[:, None] * first + link[:, None] * (first - last))
    np.add.at(pull, end, hold[:, None] * last + link[:, None] * (last - first))
    place = spsolve(matrix.tocsc(), pull).reshape(-1, 2) + origin

    bent = []
    for road, head, tail in zip(roads, place[start], place[end], strict=True):
        arc = arc_lengths(road.xy)[:, None]
        reach = min(road.length, BLEND_M)
        xy = (
            road.xy
            + (head - road.xy[0]) * np.clip(1 - arc / reach, 0, 1)
            + (tail - road.xy[-1]) * np.clip(1 - (arc[-1] - arc) / reach, 0, 1)
        )
        bent.append(_Road(np.vstack([head, xy[1:-1], tail]), road.start, road.end, road.lanes))
    return bent


def _joined(roads: Sequence[_Road]) -> list[_Road]:
    """Remove the nodes at which one road merely follows another."""
    leaving, entering = defaultdict(list), defaultdict(list)
    for road in roads:
        leaving[road.start].append(road)
        entering[road.end].append(road)
    for node in list(leaving):
        if len(leaving[node]) == len(entering[node]) == 1:
            (before,), (after,) = entering[node], leaving[node]
            xy = np.vstack([before.xy, after.xy[1:]])
            if before.start not in (node, after.end) and np.ptp(_headings(xy)) < MAX_JOINED_RAD:
                entering[after.end][entering[after.end].index(after)] = before
                before.xy, before.end = xy, after.end
                del leaving[node]
    return [road for group in leaving.values() for road in group]
