"""Angles, boxes and polylines."""

from functools import cached_property

import numpy as np
import shapely

DT = 0.1  # s, the period of the world, the planner and the log
HANDOFF = 15  # the tick at which warm-up ends
COARSE = 5  # ticks between coarse poses


def wrap(angle):
    return (angle + np.pi) % (2 * np.pi) - np.pi


def unit(heading):
    return np.array([np.cos(heading), np.sin(heading)]).T


def norm(vector):
    return np.hypot(vector[..., 0], vector[..., 1])


def bearing(vector):
    return np.arctan2(vector[..., 1], vector[..., 0])


def rotate(vector, angle):
    cos, sin = np.cos(angle), np.sin(angle)
    x, y = vector[..., 0], vector[..., 1]
    return np.array([cos * x - sin * y, sin * x + cos * y]).T


def arc_lengths(xy):
    return np.concatenate([[0.0], np.cumsum(norm(np.diff(xy, axis=0)))])


def corners(centre, heading, length, width):
    """Front left, rear left, rear right and front right, of one box or of an array of boxes."""
    ahead = unit(heading) * np.asarray(length)[..., None] / 2
    left = unit(heading)[..., ::-1] * [-1, 1] * np.asarray(width)[..., None] / 2
    offsets = np.stack([ahead + left, left - ahead, -ahead - left, ahead - left], axis=-2)
    return np.asarray(centre)[..., None, :] + offsets


def box(centre, heading, length, width):
    return shapely.polygons(corners(centre, heading, length, width))


def shared_area(first, second):
    return shapely.area(shapely.intersection(first, second))


class Polyline:
    """Vertices `xy` at arc lengths `s`. A vertex within `tolerance` of the one before it is dropped."""

    def __init__(self, xy, tolerance=0.0):
        xy = np.asarray(xy, dtype=float)
        self.xy = xy[np.concatenate([[True], norm(np.diff(xy, axis=0)) > tolerance])]
        self.steps = np.diff(self.xy, axis=0)
        self.lengths = norm(self.steps)
        self.s = arc_lengths(self.xy)
        self.length = float(self.s[-1])

    @cached_property
    def shape(self):
        return shapely.linestrings(self.xy) if len(self.xy) > 1 else shapely.points(self.xy[0])

    @cached_property
    def headings(self):
        """Of each segment."""
        return bearing(self.steps)

    def at(self, s):
        """The point at arc length `s`, clamped to the ends."""
        return np.array([np.interp(s, self.s, self.xy[:, 0]), np.interp(s, self.s, self.xy[:, 1])]).T

    def chord(self, start, end):
        """The heading from arc length `start` to `end`."""
        return bearing(self.at(end) - self.at(start))

    def crop(self, start, end):
        """The vertices between two arc lengths, with interpolated ends."""
        return np.vstack([self.at(start), self.xy[(self.s > start) & (self.s < end)], self.at(end)])

    def feet(self, point, segments=slice(None), window=None):
        """Arc length and distance of the point nearest `point` on each segment, clipped to `window`."""
        start, step, length = self.s[:-1][segments], self.steps[segments], self.lengths[segments]
        offset = point - self.xy[:-1][segments]
        along = (offset[:, 0] * step[:, 0] + offset[:, 1] * step[:, 1]) / length
        if window is not None:
            along = np.minimum(np.maximum(along, window[0] - start), window[1] - start)
        along = np.minimum(np.maximum(along, 0.0), length)
        return start + along, norm(offset - step * (along / length)[:, None])

    def locate(self, xy):
        """Arc length of the nearest point, for one point or many. The earliest segment wins a tie."""
        if len(self.xy) == 1:
            return np.zeros(np.shape(xy)[:-1])
        return shapely.line_locate_point(self.shape, shapely.points(xy))

    def distance(self, xy):
        return shapely.distance(self.shape, shapely.points(xy))
