"""The part of the route that is scored, and the tests that end an episode."""

from dataclasses import dataclass

import numpy as np

from .ego import logged_poses
from .geometry import COARSE, HANDOFF, Polyline, arc_lengths, norm
from .sections import per_scene

DEVIATION = 30.0  # m from the route
GOAL_RADIUS, FALLBACK_GOAL_RADIUS = 10.0, 5.0  # m
SEARCH_AHEAD = 60.0  # m


def _starts(line, point):
    s, distance = line.feet(point)
    starts = []
    for i in np.argsort(distance, kind="stable"):
        if len(starts) == 20 or distance[i] > distance.min() + 40.0:
            break
        if all(abs(s[i] - other) >= 8.0 for other, _ in starts):
            starts.append((s[i], distance[i]))
    return starts


def _follow(line, points, start):
    feet = [start]
    for point, step in zip(points[1:], norm(np.diff(points, axis=0)), strict=True):
        low = feet[-1][0]
        high = low + max(SEARCH_AHEAD, 3 * step + 5.0)
        first = min(max(np.searchsorted(line.s, low) - 1, 0), len(line.steps) - 1)
        s, distance = line.feet(point, slice(first, np.searchsorted(line.s, high, "right")), (low, high))
        feet.append((s[distance.argmin()], distance.min()))
    return np.array(feet).T


def _length_ratio(s, points):
    return max(s[-1] - s[0], 0.01) / max(arc_lengths(points)[-1], 1e-9)


def align(points, line):
    """Arc lengths and distances of `points` on `line`, never going backwards."""

    def cost(alignment):
        s, distance = alignment
        capped = np.minimum(distance, 30.0)
        stretch = abs(np.log(np.clip(_length_ratio(s, points), 0.05, 20.0)))
        return capped.mean() + 0.25 * np.percentile(capped, 90) + 8 * stretch

    return min((_follow(line, points, start) for start in _starts(line, points[0])), key=cost)


@dataclass(frozen=True)
class Span:
    start: float
    end: float
    crop: Polyline
    suspect: bool


@per_scene
def span_of(scene):
    """The part of the route that the log covers after warm-up, or None."""
    log, first = logged_poses(scene.ego)[::COARSE, :2], HANDOFF // COARSE
    if arc_lengths(log[first:])[-1] < 0.5:
        return None
    route = Polyline(scene.route.xy)
    s, distance = align(log, route)
    last = np.flatnonzero(norm(np.diff(log, axis=0)) > 1e-7)[-1] + 1
    if s[last] - s[first] < 0.5:
        return None
    suspect = np.percentile(distance, 90) > 10.0 or not 0.8 <= _length_ratio(s, log) <= 1.2
    return Span(s[first], s[last], Polyline(route.crop(s[first], s[last])), bool(suspect))


def usable_span(scene):
    span = span_of(scene)
    return None if span is None or span.suspect else span


class Referee:
    """Follows the rear axle and says when, and why, the episode ends."""

    def __init__(self, scene):
        self.last_tick = COARSE * ((2 * scene.rows - 1) // COARSE)
        self.cursor = 0
        if span := usable_span(scene):
            self.corridor = self.goal_line = span.crop
            self.goal_radius = GOAL_RADIUS
        else:
            log = logged_poses(scene.ego)[HANDOFF::COARSE, :2]
            while len(log) > 1 and norm(log[-1] - log[-2]) <= 0.05:
                log = log[:-1]
            self.corridor = Polyline(scene.route.xy)
            self.goal_line = Polyline(log) if len(log) > 1 else None
            self.goal_radius = FALLBACK_GOAL_RADIUS

    def arrived(self, xy):
        line = self.goal_line
        if line is None:
            return False
        end = np.searchsorted(line.s, line.s[self.cursor] + SEARCH_AHEAD, "right")
        s, distance = line.feet(xy, slice(self.cursor, end))
        latest_nearest = len(distance) - 1 - distance[::-1].argmin()
        self.cursor += latest_nearest
        return s[latest_nearest] / line.length >= 0.99 and norm(xy - line.xy[-1]) <= self.goal_radius

    def verdict(self, tick, xy, *, exhausted=False):
        if tick >= HANDOFF and self.corridor.distance(xy) > DEVIATION:
            return "route_deviation"
        if exhausted:
            return "route_exhausted"
        if tick >= HANDOFF and self.arrived(xy):
            return "destination_arrival"
        return "time_limit" if tick >= self.last_tick else None
