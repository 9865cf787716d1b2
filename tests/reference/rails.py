"""The lane centrelines that reactive vehicles drive on, and how a vehicle chooses among them."""

from collections import defaultdict

import numpy as np
import shapely

from odyssey_jax.scene.types import AreaKind, Light

from .geometry import Polyline, arc_lengths, bearing, norm, unit, wrap
from .sections import per_scene

MAX_TURN = np.radians(45)  # between a logged pose and its rail, and along a merge curve
SAME_POINT = 1e-8  # m
LONGEST_SEGMENT = 2.0  # m; the benchmark's maps are denser, and its paths lose their last segment


class Path(Polyline):
    """A polyline with a heading at each vertex. Of repeated vertices the last is kept."""

    def __init__(self, poses):
        self.poses = poses[np.append(norm(np.diff(poses[:, :2], axis=0)) > SAME_POINT, True)]
        self.poses[:, 2] = np.unwrap(self.poses[:, 2])
        super().__init__(self.poses[:, :2])

    def pose(self, s):
        return np.array([np.interp(s, self.s, column) for column in self.poses.T])

    def rest(self, s):
        """The poses from arc length `s` on. At the very end, those of the last segment."""
        return np.vstack([self.pose(s), self.poses[self.s > s]]) if s < self.length else self.poses[-2:]


def without_last_vertex(poses):
    """The benchmark's paths stop one vertex short. A single segment has none to spare and stays whole."""
    return Path(poses[:-1] if len(poses) > 2 else poses)


class Edge:
    """A lane or a lane connector."""

    def __init__(self, lane):
        dense = shapely.segmentize(shapely.linestrings(lane.centerline), LONGEST_SEGMENT)
        self.lane, self.line = lane, Polyline(shapely.get_coordinates(dense))
        self.poses = np.column_stack([self.line.xy, np.append(self.line.headings, self.line.headings[-1])])
        self.path = without_last_vertex(self.poses)
        self.successors = []
        a, b, c = self.line.at(np.linspace(0.0, min(4.0, self.line.length), 3))
        twice_area = abs((b - a)[0] * (c - a)[1] - (b - a)[1] * (c - a)[0])
        self.curvature = 2 * twice_area / (norm(b - a) * norm(c - b) * norm(c - a))

    def snap(self, xy):
        """Arc length and heading of the nearest centreline point."""
        s = float(self.line.locate(xy))
        at_end = s >= self.line.length - SAME_POINT
        return s, self.line.chord(s - 0.5, s) if at_end else self.line.chord(s, s + 0.5)

    def desired_speed(self, otherwise):
        return self.lane.speed_limit_mps or otherwise

    def distance_from(self, points):
        """Mean distance of `points` to this edge joined with the successor that suits them best."""
        joined = [np.vstack([self.line.xy, edge.line.xy]) for edge in self.successors] or [self.line.xy]
        return min(shapely.distance(shapely.linestrings(xy), points).mean() for xy in joined)


class Rails:
    def __init__(self, scene):
        by_id = {lane.id: Edge(lane) for lane in scene.road.lanes}
        self.edges = list(by_id.values())
        for edge in self.edges:
            edge.successors = [by_id[id_] for id_ in edge.lane.successors]
        self.tree = shapely.STRtree([lane.polygon for lane in scene.road.lanes])
        self.junctions = shapely.STRtree(
            [a.polygon for a in scene.road.areas if a.kind == AreaKind.INTERSECTION]
        )
        self.signal_groups = defaultdict(list)
        for signal in scene.signals:
            if signal.connector in by_id and (junction := by_id[signal.connector].lane.intersection):
                self.signal_groups[junction].append(signal.connector)

    def start(self, xy, heading):
        """(edge, arc length, heading) of a logged pose on its start edge, or None."""
        point = shapely.points(xy)
        holding = [self.edges[n] for n in sorted(self.tree.query(point, "within"))]
        edges = [edge for edge in holding if not edge.lane.is_connector]
        if not edges and len(self.junctions.query(point, "within")):
            edges = holding
        starts = [(edge, *edge.snap(xy)) for edge in edges]
        return min(starts, key=lambda start: abs(wrap(start[2] - heading)), default=None)

    def as_traffic_sees(self, lights):
        """A junction whose listed lights are all unknown counts as green."""
        lights = dict(lights)
        for group in self.signal_groups.values():
            if all(lights[connector] == Light.UNKNOWN for connector in group):
                lights.update(dict.fromkeys(group, Light.GREEN))
        return lights


rails_of = per_scene(Rails)


def logged_future(track, row):
    """The logged positions from `row` up to the first jump. They show which way the vehicle meant to go."""
    rows, xy = track.rows[track.rows >= row], track.xy[track.rows >= row]
    jumps = np.flatnonzero((np.diff(rows) > 5) | (norm(np.diff(xy, axis=0)) > 8.0))
    return xy[: jumps[0] + 1] if len(jumps) else xy


def _intended(last, options, future):
    distance = norm(future - last.line.xy[-1])
    if not options or distance.min() > 6.0:
        return None
    ahead = arc_lengths(future)
    ahead -= ahead[distance.argmin()]
    taken = np.flatnonzero((ahead >= 5.0) & (ahead <= 25.0))
    if not len(taken) or ahead[taken[-1]] < 12.0:
        return None
    points = shapely.points(future[taken[np.linspace(0, len(taken) - 1, min(len(taken), 12)).astype(int)]])
    scores = [edge.distance_from(points) for edge in options]
    best, second = sorted([*scores, np.inf])[:2]
    return options[scores.index(best)] if best <= 4.5 and second - best >= 1.25 else None


def next_edge(last, future, lights=None):
    """The successor that the log took, else the straightest that is not red, or None."""
    options = free = last.successors
    if lights is not None:
        light = {edge: lights.get(edge.lane.id, Light.UNKNOWN) for edge in options}
        options = [edge for edge in options if not edge.lane.signalled or light[edge] != Light.UNKNOWN]
        free = [edge for edge in options if light[edge] != Light.RED]
    return _intended(last, options, future) or min(free, key=lambda edge: edge.curvature, default=None)


def merge(logged, edge, s, future):
    """The path from a logged box onto its start edge and the edges it uses, or None if it is too sharp."""
    poses, route = edge.path.rest(s), [edge]
    reach = max(8.0, 3 * norm(logged["xy"] - poses[0, :2]), 1.5 * norm(logged["velocity"]))
    while arc_lengths(poses[:, :2])[-1] < reach + 1.0 and route[-1].successors:
        route.append(next_edge(route[-1], future))
        poses = np.vstack([poses, route[-1].poses])
    rail = Polyline(poses[:, :2])
    reach = min(reach, rail.length)

    def rail_heading(s):
        return rail.chord(s - 0.25, s + 0.25)

    # Cubic Hermite curve: each row of the matrix weighs the four end conditions for one power of u.
    start = logged["xy"]
    ends = [
        (0, 0),
        reach * unit(logged["heading"]),
        rail.at(reach) - start,
        reach * unit(rail_heading(reach)),
    ]
    cubic = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [-3, -2, 3, -1], [2, 1, -2, 1]]) @ ends
    u = np.linspace(0.0, 1.0, max(3, int(np.ceil(max(reach, 1.0) / 0.5)) + 1))
    curve = start + np.vander(u, 4, increasing=True) @ cubic
    tangent = np.vander(u, 3, increasing=True) @ (cubic[1:] * [[1], [2], [3]])

    onward = np.arange(reach, rail.length, 1.0)[1:]
    if rail.length - max([reach, *onward]) > 1e-3:
        onward = np.append(onward, rail.length)
    xy = np.vstack([curve, rail.at(onward)])
    heading = np.concatenate([bearing(tangent), rail_heading(onward)])
    turns = np.concatenate([heading[: len(u)] - rail_heading(u * reach), np.diff(heading)])
    if np.abs(wrap(turns)).max() > MAX_TURN or norm(np.diff(xy, axis=0)).min() <= 1e-3:
        return None
    return Path(np.column_stack([xy, heading])), tuple(route)
