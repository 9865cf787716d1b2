"""Where the ways of other vehicles cross the recorded drive."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely

from odyssey_jax.editing.places import Places, heading_at, turn_of
from odyssey_jax.geometry.polyline import arc_lengths, point_at, project, wrap
from odyssey_jax.rules import EGO_LENGTH_M
from odyssey_jax.scene.types import Lane, Light

STRAIGHT_RAD = np.radians(35)
CROSSING_RAD = np.radians(25)  # at a smaller angle, two ways merge or part
OWN_M = 2.5  # a connector that keeps this near the drive is the driver's


class Crossing(NamedTuple):
    """A connector that goes straight over a junction, and over the drive."""

    at_m: float
    point: np.ndarray
    lane: Lane
    angle: float  # of its heading, to the left of that with which the driver entered the junction
    light: Light  # its own, as the recorded driver gets there
    signal: str | None  # the driver's
    line_m: float  # where the drive enters the junction


def crossings(places: Places) -> list[Crossing]:
    """All of them, in the order of the drive."""
    return sorted(_crossings(places), key=lambda crossing: crossing.at_m)


def _crossings(places: Places) -> Iterator[Crossing]:
    scene, drive = places.scene, shapely.LineString(places.line)
    near = [scene.road.lanes[index] for index in np.sort(places.centrelines.query(drive, "dwithin", OWN_M))]
    connectors, lights = [lane for lane in near if lane.is_connector], {s.connector: s for s in scene.signals}
    own = []
    for lane in connectors:
        arcs, away = project(places.line, point_at(lane.centerline, np.linspace(0, 1, 7) * _length(lane)))
        if away.max() < OWN_M and arcs[0] < arcs[-1]:
            own.append((away.mean(), arcs[0], arcs[-1], lane.id))
    for lane in connectors:
        if abs(turn_of(lane)) > STRAIGHT_RAD:
            continue
        for point in shapely.get_coordinates(drive.intersection(shapely.LineString(lane.centerline))):
            (at_m,), (on_m,) = (project(line, point[None])[0] for line in (places.line, lane.centerline))
            heading, driven = (
                heading_at(lane.centerline, on_m),
                [one for one in own if one[1] < at_m < one[2]],
            )
            across = abs(wrap(heading - places.pose(at_m)[1])) > CROSSING_RAD
            if across and driven and at_m < places.length_m:
                _, line_m, _, id_ = min(driven)
                row = places.row_at(at_m - EGO_LENGTH_M / 2)
                light = Light(lights[lane.id].state[row]) if lane.id in lights else Light.UNKNOWN
                angle = wrap(heading - heading_at(places.lanes[id_].centerline, 0.0))
                yield Crossing(at_m, point, lane, angle, light, id_ if id_ in lights else None, line_m)


def _length(lane: Lane) -> float:
    return arc_lengths(lane.centerline)[-1]
