"""Whether the ego is in a lane that leads on along the route, in good time before each junction."""

from dataclasses import dataclass
from itertools import groupby, takewhile

import numpy as np
import shapely

from .ego import REAR_TO_CENTRE, logged_poses
from .geometry import COARSE, HANDOFF, Polyline, arc_lengths, bearing, norm, rotate, unit, wrap
from .sections import per_scene

HALF_WIDTH = 25.0  # m of stop line to each side
NEAR = 5.0  # m
IN_TIME = 10.0  # m before the line


@dataclass(frozen=True)
class StopLine:
    point: np.ndarray
    heading: float
    lanes: set
    compatible: set
    approach: set
    next_connectors: set


class RouteLanes:
    """The lanes of the route's roadblocks, rounded to a centimetre, and their stop lines."""

    def __init__(self, scene):
        blocks = [
            [lane for lane in scene.road.lanes if lane.roadblock == id_] for id_ in scene.route.roadblocks
        ]
        self.lanes = [lane for block in blocks for lane in block]
        self.centerlines = {lane.id: np.round(lane.centerline, 2) for lane in self.lanes}
        self.lines = [Polyline(self.centerlines[lane.id]) for lane in self.lanes]
        polygons = np.array([lane.polygon for lane in self.lanes], dtype=object)
        self.tree = shapely.STRtree(shapely.transform(polygons, lambda xy: np.round(xy, 2)))
        self.stop_lines = [line for n in range(len(blocks)) if (line := self._stop_line(blocks, n))]

    def _stop_line(self, blocks, n):
        lanes, run = blocks[n], list(takewhile(_is_connector, blocks[n + 1 :]))
        compatible = _leading_into(lanes, {lane.id for block in run for lane in block})
        if _is_connector(lanes) or not 0 < len(compatible) < len(lanes):
            return None
        lines = [self.centerlines[lane.id] for lane in lanes]
        lines = [xy for xy in lines if norm(xy[-1] - xy[-2]) >= 1e-6]
        if not lines:
            return None
        heading = bearing(np.mean([(xy[-1] - xy[-2]) / norm(xy[-1] - xy[-2]) for xy in lines], axis=0))
        middle = np.mean([xy[-1] for xy in lines], axis=0)
        long = [xy for xy in lines if arc_lengths(xy)[-1] >= 1.0] or lines
        point = middle + min((xy[-1] - middle) @ unit(heading) for xy in long) * unit(heading)
        approach = set(compatible)
        for block in reversed(blocks[:n]):
            if not (feeding := _leading_into(block, approach)):
                break
            approach |= feeding
        ids, next_ids = {lane.id for lane in lanes}, {lane.id for lane in run[0]}
        return StopLine(point, heading, ids, compatible, approach, next_ids)

    def labels(self, centre, heading):
        """The lane of each frame, or None, with runs under three frames smoothed away."""
        points = shapely.points(centre)
        frame, lane = self.tree.query(points)
        gaps = shapely.distance(self.tree.geometries[lane], points[frame])
        near = [[] for _ in centre]
        for gap, i, number in sorted(zip(gaps.tolist(), frame.tolist(), lane.tolist(), strict=True)):
            if gap == 0 or (gap <= 0.25 and not near[i]):
                near[i].append(number)
        labels = []
        for label, run in groupby(map(self._label, near, centre, heading)):
            count = len(list(run))
            labels += [labels[-1] if labels and count < 3 else label] * count
        return labels

    def _label(self, numbers, centre, heading):
        label, nearest = None, np.inf
        for number in numbers:
            line = self.lines[number]
            if not line.length:
                continue
            distance = line.feet(centre)[1]
            aligned = abs(wrap(line.headings[distance.argmin()] - heading)) <= np.radians(60)
            if aligned and distance.min() < nearest:
                label, nearest = self.lanes[number].id, distance.min()
        return label

    def credits(self, centre, heading):
        """For each stop line 1 (in time), 0.5 (late), 0 (wrong lane) or None (not reached)."""
        if len(centre) < 3 or not self.stop_lines:
            return [None] * len(self.stop_lines)
        labels, s = self.labels(centre, heading), arc_lengths(centre)
        credits, start = [], 0
        for line in self.stop_lines:
            x, y = rotate(centre - line.point, -line.heading).T
            j = _judged_frame(line, x, y, heading, labels, start)
            credits.append(None if j is None else _credit(line, x, s, labels, j))
            start = start if j is None else j + 1
        return credits


def _is_connector(block):
    return any(lane.is_connector for lane in block)


def _leading_into(lanes, targets):
    return {lane.id for lane in lanes if targets.intersection(lane.successors)}


def _judged_frame(line, x, y, heading, labels, start):
    if start == 0 and x[0] >= 0 and abs(y[0]) <= HALF_WIDTH and labels[0] in line.lanes:
        return 0
    for i in np.flatnonzero((x[:-1] < 0) & (x[1:] >= 0)) + 1:
        aside = np.interp(0.0, x[i - 1 : i + 1], y[i - 1 : i + 1])
        if i >= start and np.cos(heading[i] - line.heading) > 0 and abs(aside) <= HALF_WIDTH:
            return i - 1
    last = len(x) - 1
    return last if last >= start and -NEAR <= x[last] < 0 and abs(y[last]) <= HALF_WIDTH else None


def _credit(line, x, s, labels, j):
    def past_the_lane(k):
        return labels[k] is None or labels[k] in line.next_connectors

    k = j
    while k > 0 and s[j] - s[k] <= NEAR and past_the_lane(k):
        k -= 1
    if not past_the_lane(k):
        j = k
    if labels[j] not in line.compatible:
        return 0.0
    k = j
    while k > 0 and labels[k - 1] in line.approach:
        k -= 1
    return 1.0 if k == 0 or round(s[j] - s[k] + max(-x[j], 0.0), 2) >= IN_TIME else 0.5


route_lanes = per_scene(RouteLanes)


@per_scene
def log_credits(scene):
    """The credits of the logged drive, rebuilt from its coarse poses."""
    rows = np.arange(HANDOFF, scene.rows, COARSE)
    if len(rows) < 2:
        return [None] * len(route_lanes(scene).stop_lines)
    x, y, heading = logged_poses(scene.ego)[rows].T
    ticks = np.arange(rows[0], rows[-1] + 1)
    x, y, heading = (np.interp(ticks, rows, values) for values in (x, y, np.unwrap(heading)))
    return route_lanes(scene).credits(np.column_stack([x, y]) + REAR_TO_CENTRE * unit(heading), heading)


def counted_credits(scene, frames):
    """The ego's credits on the stop lines where the log earns full credit."""
    credits = route_lanes(scene).credits(frames.centre, frames.heading)
    return [credit for credit, logged in zip(credits, log_credits(scene), strict=True) if logged == 1]


def lane_columns(credits):
    stops, reached = len(credits), len(credits) - credits.count(None)
    late, failed = credits.count(0.5), credits.count(0)
    earned = credits.count(1) + 0.5 * late
    return {
        "P_PLC": 0.7**failed * 0.9**late,
        "PLCA": earned / reached if reached else np.nan,
        "PLCS": earned / stops if stops else np.nan,
        "plc_stops": stops,
        "plc_reached": reached,
        "plc_pass": reached - failed,
        "plc_late": late,
        "plc_fail": failed,
    }
