"""How lanes relate to each other, judged from their centrelines: in line, side by side or crossing."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from odyssey_jax.geometry.path_matching import linestrings
from odyssey_jax.geometry.polyline import Points, arc_lengths, crop, point_at, project, without_repeats
from odyssey_jax.scene.types import Lane

LANE_WIDTH_M = 3.7  # where the source gives no outline
JOIN_M = 0.1  # a lane that starts this near another's end follows it
MAX_CONNECTOR_M = 80.0  # a longer lane that forks, merges or crosses is a ramp or a bridge
SAMPLE_M = 2.0
PARALLEL_COS = np.cos(np.radians(20))
MIN_SPACING_M = 1.0  # nearer centrelines overlap; they are not neighbours
MAX_GAP_M = 1.0  # between the outlines of neighbours
MAX_WIDTH_M = 7.0  # an outline that averages more holds parking or a bay
MAX_MEAN_VERTICES = 10_000
STAGGER_M = 6.0  # neighbours that end within this of each other end together


class Neighbours(NamedTuple):
    """Two lanes that run the same way side by side, over all or part of their length."""

    lane: int
    other: int
    shared_m: float  # of `lane`
    spacing_m: float  # the largest


def components(count: int, links: Iterable[tuple[int, int]]) -> np.ndarray:
    """A label for each of `count` items, equal for those that links join."""
    first, second = np.array(list(links), dtype=np.int64).reshape(-1, 2).T
    matrix = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return connected_components(matrix, directed=False)[1]


def end_directions(line: Points) -> Points:
    """Unit vectors along the first and the last segment."""
    steps = np.diff(without_repeats(line), axis=0)[[0, -1]]
    return steps / np.hypot(*steps.T)[:, None]


def mean_line(lines: Sequence[Points]) -> Points:
    """The mean of lines that run side by side, with a vertex about every metre."""
    lengths = [arc_lengths(line)[-1] for line in lines]
    share = np.linspace(0.0, 1.0, min(int(max(lengths)) + 2, MAX_MEAN_VERTICES))
    return np.mean(
        [point_at(line, share * length) for line, length in zip(lines, lengths, strict=True)], axis=0
    )


def links(lanes: Sequence[Lane]) -> list[tuple[int, int]]:
    """(lane, successor) as positions in `lanes`."""
    position = {lane.id: index for index, lane in enumerate(lanes)}
    return [(index, position[id_]) for index, lane in enumerate(lanes) for id_ in lane.successors]


def with_successors(lanes: Sequence[Lane]) -> list[Lane]:
    """Link each lane to those that start where it ends and do not turn back."""
    starts = KDTree([lane.centerline[0] for lane in lanes])
    directions = [end_directions(lane.centerline) for lane in lanes]
    linked = []
    for index, lane in enumerate(lanes):
        near = starts.query_ball_point(lane.centerline[-1], JOIN_M, return_sorted=True)
        onward = [
            other for other in near if other != index and directions[index][1] @ directions[other][0] > 0
        ]
        linked.append(dataclasses.replace(lane, successors=tuple(lanes[other].id for other in onward)))
    return linked


def likely_connectors(lanes: Sequence[Lane]) -> set[str]:
    """The short lanes that leave a fork, enter a merge or cross another lane."""
    pairs = links(lanes)
    exits, entries = Counter(a for a, _ in pairs), Counter(b for _, b in pairs)
    found = {b for a, b in pairs if exits[a] > 1} | {a for a, b in pairs if entries[b] > 1}
    lines = linestrings([lane.centerline for lane in lanes])
    short = shapely.length(lines) <= MAX_CONNECTOR_M
    in_line = {*pairs, *((b, a) for a, b in pairs)}
    crossings = shapely.STRtree(lines).query(lines, predicate="crosses").T.tolist()
    found |= {a for a, b in crossings if short[b] and (a, b) not in in_line}
    return {lanes[index].id for index in found if short[index]}


def widths(lanes: Sequence[Lane]) -> np.ndarray:
    """Each lane's mean width [m]."""
    area = shapely.area(np.array([lane.polygon for lane in lanes], dtype=object))
    length = shapely.length(linestrings([lane.centerline for lane in lanes]))
    return np.where(np.isnan(area), LANE_WIDTH_M, np.minimum(area / length, MAX_WIDTH_M))


def neighbours(lanes: Sequence[Lane]) -> list[Neighbours]:
    """Every ordered pair of lanes that lie side by side somewhere."""
    points, tangents, steps, owners = [], [], [], []
    for index, lane in enumerate(lanes):
        length = arc_lengths(lane.centerline)[-1]
        count = int(np.ceil(length / SAMPLE_M))
        knots = point_at(lane.centerline, np.linspace(0.0, length, count + 1))
        points.append((knots[1:] + knots[:-1]) / 2)
        tangents.append(np.diff(knots, axis=0) * count / length)
        steps.append(length / count)
        owners.append(np.full(count, index))
    xy, tangent, owner = map(np.concatenate, (points, tangents, owners))
    half_width = widths(lanes)[owner] / 2

    near = KDTree(xy).query_pairs(np.hypot(2 * half_width.max() + MAX_GAP_M, SAMPLE_M), output_type="ndarray")
    a, b = np.vstack([near, near[:, ::-1]]).T
    offset = xy[b] - xy[a]
    spacing = np.abs(offset[:, 0] * tangent[a, 1] - offset[:, 1] * tangent[a, 0])
    beside = (
        (owner[a] != owner[b])
        & ((tangent[a] * tangent[b]).sum(axis=1) > PARALLEL_COS)
        & (np.abs((offset * tangent[a]).sum(axis=1)) < 0.6 * SAMPLE_M)
        & (spacing > MIN_SPACING_M)
        & (spacing < half_width[a] + half_width[b] + MAX_GAP_M)
    )
    found: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)
    for lane_, other, sample, apart in zip(
        *(column[beside].tolist() for column in (owner[a], owner[b], a, spacing)), strict=True
    ):
        found[lane_, other][sample] = apart
    return [Neighbours(i, j, len(at) * steps[i], max(at.values())) for (i, j), at in sorted(found.items())]


def abreast(lanes: Sequence[Lane], pairs: Sequence[Neighbours]) -> list[tuple[int, int]]:
    """The neighbours that also start and end together."""
    length = shapely.length(linestrings([lane.centerline for lane in lanes]))
    covered = {
        (pair.lane, pair.other)
        for pair in pairs
        if pair.shared_m >= max(length[pair.lane] / 2, length[pair.lane] - 2 * STAGGER_M)
    }
    return sorted((a, b) for a, b in covered if a < b and (b, a) in covered)


def cut_abreast(lanes: Sequence[Lane]) -> list[Lane]:
    """Cut bare centrelines where their neighbours begin and end, so that a road's lanes end together.

    The first piece keeps the lane's id, and the others add `+1`, `+2`, ...
    """
    free = [lane.polygon is None and lane.roadblock is None and not lane.is_connector for lane in lanes]
    if not any(free):
        return list(lanes)
    beside: dict[int, list[Neighbours]] = defaultdict(list)
    for pair in neighbours(lanes):
        if free[pair.other] and pair.shared_m > STAGGER_M:
            beside[pair.lane].append(pair)
    cuts = [[0.0, arc_lengths(lane.centerline)[-1]] for lane in lanes]
    queue = [(index, arc) for index in beside for arc in cuts[index]]
    for index, arc in queue:  # grows as a cut spreads across the road
        point = point_at(lanes[index].centerline, arc)
        for pair in beside[index]:
            (at,), (distance,) = project(lanes[pair.other].centerline, point[None])
            if (
                distance < pair.spacing_m + MAX_GAP_M
                and min(abs(at - c) for c in cuts[pair.other]) > STAGGER_M
            ):
                cuts[pair.other].append(at)
                queue.append((pair.other, at))

    pieces = []
    for lane, arcs in zip(lanes, cuts, strict=True):
        ids = [lane.id, *(f"{lane.id}+{number}" for number in range(1, len(arcs) - 1))]
        exits = [*((id_,) for id_ in ids[1:]), lane.successors]
        lines = [crop(lane.centerline, *span) for span in pairwise(sorted(arcs))]
        pieces += [
            dataclasses.replace(lane, id=id_, centerline=line, successors=successors) if ids[1:] else lane
            for id_, line, successors in zip(ids, lines, exits, strict=True)
        ]
    return pieces
