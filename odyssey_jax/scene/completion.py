"""Derive what a source's lane map lacks. What it has is kept."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import shapely

from odyssey_jax.geometry.path_matching import linestrings
from odyssey_jax.scene import lane_graph
from odyssey_jax.scene.types import Area, AreaKind, Lane, RoadMap, Signal

OVERLAP_M = 0.25  # derived outlines overlap by this much, so that no crack opens between two lanes
ROADBLOCK_CLOSING_M = 1.0  # gaps narrower than twice this, between a roadblock's lanes, belong to it
JUNCTION_CLOSING_M = 5.0  # the same between connectors; a roundabout's island is wider
JUNCTION_LINK_M = 1.0  # connectors whose outlines come this near share a junction
STOP_DEPTH_M = 1.0


def complete_map(road: RoadMap, *, signals: Sequence[Signal] = ()) -> tuple[RoadMap, tuple[str, ...]]:
    """The map with everything that scoring and traffic read, and the names of what had to be derived.

    Successors, connectors and intersections are derived only for a map that has none at all. Outlines,
    roadblocks and stop polygons are derived for each lane that lacks them. Successors that are not on
    the map, as at the border of a crop, are dropped.
    """
    if not road.lanes:
        return road, ()
    known = {lane.id for lane in road.lanes}
    lit = {signal.connector for signal in signals}
    lanes = [
        replace(lane, successors=tuple(id_ for id_ in lane.successors if id_ in known)) for lane in road.lanes
    ]
    areas = list(road.areas)
    derived = []

    if not any(lane.successors for lane in road.lanes):
        lanes = lane_graph.with_successors(lanes)
        if any(lane.successors for lane in lanes):
            derived.append("successors")

    connectors = (
        lit if any(lane.is_connector for lane in lanes) else lit | lane_graph.likely_connectors(lanes)
    )
    promoted = {lane.id for lane in lanes if lane.roadblock is None and not lane.is_connector} & connectors
    if promoted:
        lanes = [replace(lane, is_connector=True) if lane.id in promoted else lane for lane in lanes]
        derived.append("connectors")

    if len(pieces := lane_graph.cut_abreast(lanes)) > len(lanes):
        lanes = pieces
        derived.append("lane_cuts")

    if any(lane.polygon is None for lane in lanes):
        lanes = _with_outlines(lanes)
        derived.append("lane_polygons")

    outlined = {a.id for a in areas if a.kind in (AreaKind.ROADBLOCK, AreaKind.ROADBLOCK_CONNECTOR)}
    if any(lane.roadblock is None for lane in lanes):
        lanes = with_roadblocks(lanes, taken=outlined)
        derived.append("roadblocks")
    if missing := _roadblock_areas([lane for lane in lanes if lane.roadblock not in outlined]):
        areas += missing
        derived.append("roadblock_polygons")

    if not any(area.kind == AreaKind.INTERSECTION for area in areas) and (new := _junctions(lanes, areas)):
        areas += new
        derived.append("intersections")
    lanes = _in_junctions(lanes, [area for area in areas if area.kind == AreaKind.INTERSECTION])

    lanes = [replace(lane, signalled=True) if lane.id in lit else lane for lane in lanes]
    if any(lane.signalled and not lane.stop_polygons for lane in lanes):
        lanes = [_with_stop(lane) if lane.signalled and not lane.stop_polygons else lane for lane in lanes]
        derived.append("stop_polygons")
    return RoadMap(lanes=tuple(lanes), areas=tuple(areas)), tuple(derived)


def polygon_parts(shape: shapely.Geometry) -> list[shapely.Polygon]:
    """The valid polygons that a shape consists of, largest first."""
    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shape)))
    return sorted((part for part in parts if part.area > 0), key=lambda part: -part.area)


def with_roadblocks(lanes: Sequence[Lane], *, taken: Iterable[str] = ()) -> list[Lane]:
    """Give a roadblock to each lane without one.

    Lanes that run abreast share one. So do connectors that lead from one roadblock to the same other.
    """
    loose = [lane.roadblock is None for lane in lanes]
    joined = [
        (a, b)
        for a, b in lane_graph.abreast(lanes, lane_graph.neighbours(lanes))
        if loose[a] and loose[b] and lanes[a].is_connector == lanes[b].is_connector
    ]
    group = lane_graph.components(len(lanes), joined)
    block = [lane.roadblock or int(label) for lane, label in zip(lanes, group, strict=True)]
    sources, targets = defaultdict(set), defaultdict(set)
    for before, after in lane_graph.links(lanes):
        sources[after].add(block[before])
        targets[before].add(block[after])
    first: dict[tuple[str | int, str | int], int] = {}
    for index, lane in enumerate(lanes):
        if loose[index] and lane.is_connector:
            joined += [
                (index, first.setdefault((a, b), index)) for a in sources[index] for b in targets[index]
            ]

    group = lane_graph.components(len(lanes), joined)
    fresh = _fresh_ids("block", {*taken, *(lane.roadblock for lane in lanes if lane.roadblock)})
    ids: dict[int, str] = defaultdict(lambda: next(fresh))
    return [
        replace(lane, roadblock=ids[label]) if lane.roadblock is None else lane
        for lane, label in zip(lanes, group, strict=True)
    ]


def _with_outlines(lanes: Sequence[Lane]) -> list[Lane]:
    """A ribbon around each bare centreline, wide enough to meet its neighbours."""
    width = np.full(len(lanes), lane_graph.LANE_WIDTH_M)
    for pair in lane_graph.neighbours(lanes):
        width[pair.lane] = max(width[pair.lane], pair.spacing_m + OVERLAP_M)
    outlined = []
    for lane, across in zip(lanes, width, strict=True):
        if lane.polygon is None:
            line, (entry, exit_) = lane.centerline, lane_graph.end_directions(lane.centerline)
            longer = shapely.LineString([line[0] - OVERLAP_M * entry, *line, line[-1] + OVERLAP_M * exit_])
            ribbon = longer.simplify(0.02).buffer(across / 2, cap_style="flat", join_style="bevel")
            lane = replace(lane, polygon=polygon_parts(ribbon)[0])
        outlined.append(lane)
    return outlined


def _roadblock_areas(lanes: Sequence[Lane]) -> list[Area]:
    members = defaultdict(list)
    for lane in lanes:
        members[str(lane.roadblock)].append(lane)
    return [
        Area(
            id=id_,
            kind=AreaKind.ROADBLOCK_CONNECTOR if group[0].is_connector else AreaKind.ROADBLOCK,
            polygon=_one_polygon(_closed(_union(lane.polygon for lane in group), ROADBLOCK_CLOSING_M)),
        )
        for id_, group in members.items()
    ]


def _junctions(lanes: Sequence[Lane], areas: Sequence[Area]) -> list[Area]:
    """One area for each cluster of connectors: their outlines, and the road surface between them."""
    outlines = np.array([lane.polygon for lane in lanes if lane.is_connector], dtype=object)
    if len(outlines) == 0:
        return []
    touching = shapely.STRtree(outlines).query(outlines, predicate="dwithin", distance=JUNCTION_LINK_M)
    cluster = lane_graph.components(len(outlines), touching.T)
    surface = _union(area.polygon for area in areas if area.kind == AreaKind.DRIVABLE)
    junctions = []
    for label in range(cluster.max() + 1):
        paths = _union(outlines[cluster == label])
        filled = _closed(paths, JUNCTION_CLOSING_M)
        if not surface.is_empty:
            filled = _union([_closed(paths, JUNCTION_LINK_M), *polygon_parts(filled & surface)])
        junctions.append(
            Area(id=f"junction-{label}", kind=AreaKind.INTERSECTION, polygon=_one_polygon(filled))
        )
    return junctions


def _in_junctions(lanes: Sequence[Lane], junctions: Sequence[Area]) -> list[Lane]:
    """A connector belongs to the intersection that holds its midpoint."""
    loose = [index for index, lane in enumerate(lanes) if lane.is_connector and lane.intersection is None]
    lines = linestrings([lanes[index].centerline for index in loose])
    middles = shapely.line_interpolate_point(lines, 0.5, normalized=True)
    placed = list(lanes)
    for at, junction in shapely.STRtree([area.polygon for area in junctions]).query(middles, "intersects").T:
        placed[loose[at]] = replace(lanes[loose[at]], intersection=junctions[junction].id)
    return placed


def _with_stop(lane: Lane) -> Lane:
    """A bar across the lane, just before it starts."""
    start, (entry, _) = lane.centerline[0], lane_graph.end_directions(lane.centerline)
    bar = shapely.LineString([start - STOP_DEPTH_M * entry, start])
    return replace(lane, stop_polygons=(bar.buffer(lane_graph.widths([lane])[0] / 2, cap_style="flat"),))


def _union(polygons: Iterable[shapely.Geometry]) -> shapely.Geometry:
    return shapely.union_all(shapely.make_valid(np.array(list(polygons), dtype=object), method="structure"))


def _closed(shape: shapely.Geometry, radius_m: float) -> shapely.Geometry:
    """Fill the gaps and notches that a disc of this radius cannot enter."""
    rounded = shape.buffer(radius_m, quad_segs=4).buffer(-radius_m, quad_segs=4)
    return _union([shape, rounded]).simplify(0.01)


def _one_polygon(shape: shapely.Geometry) -> shapely.Polygon:
    """The shape itself, apart from crumbs; its convex hull if it falls into real pieces."""
    parts = polygon_parts(shape)
    return parts[0] if parts[0].area > 0.99 * shape.area else shape.convex_hull


def _fresh_ids(prefix: str, taken: set[str]) -> Iterator[str]:
    return (id_ for number in count() if (id_ := f"{prefix}-{number}") not in taken)
