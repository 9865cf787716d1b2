"""The area of a junction that is forbidden on red."""

import itertools
from collections import defaultdict

import numpy as np
import shapely
from jaxtyping import Float

from odyssey_jax.episode.tables.frame import origin
from odyssey_jax.geometry import polyline
from odyssey_jax.geometry.shapes import ShapesBuilder
from odyssey_jax.scene.types import Lane, Light, Scene
from odyssey_jax.world.tables import Approaches, RedZones, Signals

EXTENSION_M = 500.0
GROWTH_M = 4.0
SEAM_M = 0.001  # gaps of twice this between zones are closed
_HALF_PLANE_M = 2000.0


def approach_table(scene: Scene, shapes: ShapesBuilder) -> Approaches:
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


def red_zone_table(scene: Scene, signals: Signals, approaches: Approaches, shapes: ShapesBuilder) -> RedZones:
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
        zones = dict(zip(indices, _zones([lanes[scene.signals[i].connector] for i in indices]), strict=True))
        for red in sorted({tuple(sorted(red)) for view in views for red in _red_sets(view, indices)}):
            outlines.append(
                shapes.add_polygon(shapely.union_all([zones[i].buffer(SEAM_M) for i in red]).buffer(-SEAM_M))
            )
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


def _zones(connectors: list[Lane]) -> list[shapely.Geometry]:
    """Each connector grown sideways, between all the roadblock's stop lines and its own exit.

    One whose outline has no clear stop line and exit keeps its own polygon.
    """
    ends = [_inner_sides(lane) for lane in connectors]
    past_stop_lines = [sides[0] for sides in ends if sides]
    zones = []
    for lane, sides in zip(connectors, ends, strict=True):
        grown = [shapely.buffer(lane.polygon, GROWTH_M, quad_segs=16), *past_stop_lines, *sides]
        zones.append(
            shapely.union(shapely.make_valid(lane.polygon), shapely.intersection_all(grown))
            if sides
            else lane.polygon
        )
    return zones


def _inner_sides(lane: Lane) -> list[shapely.Polygon]:
    """The half-planes past the edge where the centreline enters, and before the one where it leaves."""
    line = polyline.without_repeats(lane.centerline)
    before, after = _unit(line[1] - line[0]), _unit(line[-1] - line[-2])
    line = np.vstack([line[0] - EXTENSION_M * before, line, line[-1] + EXTENSION_M * after])
    ring = polyline.without_repeats(shapely.get_coordinates(shapely.get_exterior_ring(lane.polygon)))
    path, edges = shapely.LineString(line), shapely.linestrings(np.stack([ring[:-1], ring[1:]], axis=1))
    points, edge = shapely.get_coordinates(shapely.intersection(edges, path), return_index=True)
    arc = shapely.line_locate_point(path, shapely.points(points))
    if not len(arc) or edge[arc.argmin()] == edge[arc.argmax()]:
        return []
    sides = []
    for crossing, inwards in ((arc.argmin(), 1), (arc.argmax(), -1)):
        start, end = ring[edge[crossing]], ring[edge[crossing] + 1]
        along = _unit(end - start)
        normal = np.array([-along[1], along[0]])
        travel = _unit(np.diff(polyline.point_at(line, arc[crossing] + np.array([-1e-3, 1e-3])), axis=0)[0])
        share = np.hypot(*(points[crossing] - start)) / np.hypot(*(end - start))
        if abs(normal @ travel) < np.sin(np.pi / 4) or not 0.15 <= share <= 0.85:
            return []
        depth = normal * inwards * np.sign(normal @ travel)
        sides.append(
            shapely.Polygon(start + _HALF_PLANE_M * np.array([-along, along, along + depth, depth - along]))
        )
    return sides


def _unit(vector: Float[np.ndarray, "2"]) -> Float[np.ndarray, "2"]:
    return vector / np.hypot(*vector)
