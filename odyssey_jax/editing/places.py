"""Places and paths on a scene's map, by the distance along its recorded drive and by the lane beside that."""

import functools
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import shapely
from scipy.ndimage import gaussian_filter1d

from odyssey_jax.errors import InputError
from odyssey_jax.geometry.path_matching import linestrings
from odyssey_jax.geometry.polyline import Points, arc_lengths, direction, point_at, project, wrap
from odyssey_jax.scene.script import drive_line
from odyssey_jax.scene.types import AreaKind, Lane, Scene
from odyssey_jax.traffic.reactive.tables.hand_off import outlines

LEFT, RIGHT = 1, -1
ACROSS_M = 30.0  # lanes are looked for so far to each side
PARALLEL_COS = 0.9
SPACING_M = 2.0, 8.0  # nearer centrelines are one lane, and further ones are of another road
SMOOTHING_M = 2.0  # maps have corners in their centrelines
ROADSIDE_M = np.arange(0.0, 20.0, 0.5)  # the offsets at which a place off the road is looked for
PULL_OVER_M = np.arange(25.0, 105.0, 5.0)  # and the lengths over which an actor may move there
PULL_OVER_SLOPE = 0.2
CLEAR_M = 0.6  # around an actor that stands off the road
VOTING_LANES = 40  # at most so many, from all over the map, tell the side that traffic keeps
_STANDS_M = 1.0


class Beside(NamedTuple):
    """A lane abreast of a place on the drive."""

    lane: Lane | None  # None for the drive itself, where the map has no lane under it
    left_m: float  # of the drive
    oncoming: bool


class Path(NamedTuple):
    """A line, and a place along it."""

    xy: Points
    start_m: float

    def aside(self, left_m: Any) -> "Path":
        """Moved to its left, by one distance or by one for each vertex."""
        moved = self.xy + np.reshape(left_m, (-1, 1)) * direction(course(self.xy) + np.pi / 2)
        return Path(moved, float(np.interp(self.start_m, arc_lengths(self.xy), arc_lengths(moved))))


def course(line: Points) -> np.ndarray:
    """The heading at each vertex, unwrapped."""
    dx, dy = np.gradient(line, axis=0).T
    return np.unwrap(np.arctan2(dy, dx))


def turn_of(lane: Lane) -> float:
    """How much a lane turns to the left, from its start to its end [rad]."""
    return heading_at(lane.centerline, np.inf) - heading_at(lane.centerline, 0.0)


def heading_at(line: Points, arc_m: float) -> float:
    """Over a metre to either side. Headings along one line are unwrapped."""
    length_m = arc_lengths(line)[-1]
    arcs = np.linspace(0, length_m, int(length_m) + 2)
    return float(np.interp(min(arc_m, length_m), arcs, course(point_at(line, arcs))))


def stretch(line: Points, at_m: float, behind_m: float, ahead_m: float) -> Path:
    """A smooth copy of part of a line. Beyond its ends, the line runs straight on."""
    arcs = at_m + np.arange(-np.ceil(behind_m) - 8, np.ceil(ahead_m) + 9)
    beyond = arcs - np.clip(arcs, 0, arc_lengths(line)[-1])
    ends = np.where(beyond < 0, heading_at(line, 0.0), heading_at(line, np.inf))
    xy = gaussian_filter1d(point_at(line, arcs) + beyond[:, None] * direction(ends), SMOOTHING_M, axis=0)[
        8:-8
    ]
    return Path(xy, float(arc_lengths(xy)[int(np.ceil(behind_m))]))


class Places:
    """The places of one scene. Its tracks only tell where something stands already."""

    def __init__(self, scene: Scene) -> None:
        if not isinstance(scene, Scene):
            raise InputError(f"expected a Scene, as load_scenes gives, not {type(scene).__name__}")
        self.scene, (self.line, self.logged_m) = scene, drive_line(scene.ego)
        self.length_m = float(self.logged_m.max())
        self.lanes = {lane.id: lane for lane in scene.road.lanes}
        self.centrelines = shapely.STRtree(linestrings([lane.centerline for lane in scene.road.lanes]))
        self._across: dict[float, dict[int, Beside]] = {}

    def checked(self, at_m: float) -> float:
        """A distance that lies on the drive."""
        if not isinstance(at_m, numbers.Real) or not 0 <= float(at_m) <= self.length_m:
            most = int(self.length_m)
            raise InputError(f"at_m is from 0 to {most}, the length of the drive, not {at_m!r}")
        return float(at_m)

    def pose(self, at_m: float, left_m: float = 0.0) -> tuple[np.ndarray, float]:
        """A point beside the drive, and the drive's heading there."""
        dx, dy = point_at(self.line, at_m + 1) - point_at(self.line, at_m - 1)
        heading = float(np.arctan2(dy, dx))
        return point_at(self.line, at_m) + left_m * direction(heading + np.pi / 2), heading

    def row_at(self, at_m: float) -> int:
        """The first row on which the recorded driver's centre is there, or else the last."""
        return min(int(np.searchsorted(np.maximum.accumulate(self.logged_m), at_m)), self.scene.rows - 1)

    def across(self, at_m: float) -> dict[int, Beside]:
        """The lanes of the road, by number: 0 is the recorded driver's, 1 the next to the left, and so on."""
        if at_m not in self._across:
            self._across[at_m] = self._lanes_at(*self.pose(at_m))
        return self._across[at_m]

    def _lanes_at(self, centre: np.ndarray, heading: float) -> dict[int, Beside]:
        normal, found = direction(heading + np.pi / 2), []
        cut = shapely.LineString([centre - ACROSS_M * normal, centre + ACROSS_M * normal])
        for index in np.sort(self.centrelines.query(cut, "intersects")):
            lane = self.scene.road.lanes[index]
            for point in shapely.get_coordinates(cut.intersection(self.centrelines.geometries[index])):
                along = np.cos(
                    heading_at(lane.centerline, project(lane.centerline, point[None])[0][0]) - heading
                )
                if abs(along) > PARALLEL_COS:
                    found.append(Beside(lane, float((point - centre) @ normal), bool(along < 0)))
        own = (one for one in found if not one.oncoming and abs(one.left_m) < SPACING_M[0])
        lanes = {0: min(own, key=lambda one: abs(one.left_m), default=Beside(None, 0.0, False))}
        for side in LEFT, RIGHT:
            number = 0
            for one in sorted(found, key=lambda one: side * one.left_m):
                if SPACING_M[0] < side * (one.left_m - lanes[number].left_m) < SPACING_M[1]:
                    lanes[number := number + side] = one
        return lanes

    def lane(self, at_m: float, number: int) -> Beside:
        """One of `across`. Lane 0 is the drive itself."""
        if number == 0:
            return Beside(None, 0.0, False)
        if not isinstance(number, numbers.Integral) or number not in (lanes := self.across(at_m)):
            raise InputError(
                f"the road at {at_m:g} m has the lanes {sorted(self.across(at_m))}, and not {number!r}; "
                "left_m gives places beside them"
            )
        return lanes[int(number)]

    def along(self, at_m: float, beside: Beside, behind_m: float, ahead_m: float) -> Path:
        """The way of a vehicle in a lane beside the drive."""
        if beside.lane is None:
            return stretch(self.line, at_m, behind_m, ahead_m)
        return self.through(beside.lane, self.pose(at_m, beside.left_m)[0], behind_m, ahead_m)

    def through(self, lane: Lane, point: np.ndarray, behind_m: float, ahead_m: float) -> Path:
        """The straightest way through a point of a lane."""
        before = self._chain(lane, behind_m, lambda one: self._feeders[one.id])[::-1]
        after = self._chain(lane, ahead_m, lambda one: one.successors)
        lead_in = np.vstack([*(one.centerline for one in before), lane.centerline[:1]])
        at_m = arc_lengths(lead_in)[-1] + project(lane.centerline, point[None])[0][0]
        return stretch(
            np.vstack([one.centerline for one in (*before, lane, *after)]), at_m, behind_m, ahead_m
        )

    def parked(self, path: Path, after_m: float, size: Iterable[float], side: int) -> Path:
        """The path as far as `after_m` past its start, and from there to a free place off the road."""
        arcs, first_m = arc_lengths(path.xy), path.start_m + after_m
        ends, offsets = (grid.ravel() for grid in np.meshgrid(first_m + PULL_OVER_M, ROADSIDE_M))
        headings = np.interp(ends, arcs, course(path.xy))
        centres = point_at(path.xy, ends) + side * offsets[:, None] * direction(headings + np.pi / 2)
        fits = self.is_free(centres, headings, size) & (offsets <= PULL_OVER_SLOPE * (ends - first_m))
        cost = np.where(fits, offsets + ends / 20, 1e6 - offsets - ends)
        end_m, offset = ends[cost.argmin()], offsets[cost.argmin()]
        share = np.clip((arcs[arcs <= end_m] - first_m) / (end_m - 2 - first_m), 0, 1)
        return path._replace(xy=path.xy[arcs <= end_m]).aside(side * offset * (1 - np.cos(np.pi * share)) / 2)

    def is_free(self, centres: Points, headings: np.ndarray, size: Iterable[float]) -> np.ndarray:
        """Which boxes are off the lanes, the junctions and the drive, and clear of all that stands."""
        boxes = outlines(centres, headings, np.array([[*size][:2]]) + 2 * CLEAR_M)
        return ~np.isin(np.arange(len(boxes)), self._taken.query(boxes, "intersects")[0])

    @functools.cached_property
    def kerb(self) -> int:
        """The side that traffic keeps: away from the map's oncoming lanes, or else the right."""
        lines = [lane.centerline for lane in self.scene.road.lanes if not lane.is_connector]
        middles = ((line, arc_lengths(line)[-1] / 2) for line in lines[:: len(lines) // VOTING_LANES + 1])
        roads = (self._lanes_at(point_at(line, at_m), heading_at(line, at_m)) for line, at_m in middles)
        votes = sum(side for road in roads for side in (LEFT, RIGHT) if side in road and road[side].oncoming)
        return LEFT if "left-hand" in self.scene.tags or votes < 0 else RIGHT

    @functools.cached_property
    def _taken(self) -> shapely.STRtree:
        road, tracks = self.scene.road, self.scene.tracks
        standing = (track for track in tracks if np.ptp(track.xy, axis=0).max() < _STANDS_M)
        return shapely.STRtree(
            [
                shapely.LineString(self.line).buffer(1.5),
                *(lane.polygon for lane in road.lanes),
                *(area.polygon for area in road.areas if area.kind == AreaKind.INTERSECTION),
                *(outlines(one.xy[:1], one.heading[:1], one.size[:1, :2])[0] for one in standing),
            ]
        )

    @functools.cached_property
    def _feeders(self) -> dict[str, list[str]]:
        feeders = defaultdict(list)
        for lane in self.lanes.values():
            for id_ in lane.successors:
                feeders[id_].append(lane.id)
        return feeders

    def _chain(self, lane: Lane, length_m: float, following: Callable[[Lane], Iterable[str]]) -> list[Lane]:
        chain: list[Lane] = []
        while length_m > 0 and (ids := following(lane)):
            chain.append(
                lane := min(map(self.lanes.__getitem__, ids), key=lambda one: abs(wrap(turn_of(one))))
            )
            length_m -= max(arc_lengths(lane.centerline)[-1], 1.0)
        return chain
