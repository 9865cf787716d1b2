"""One reactive vehicle: its footprint, its leader and the intelligent driver model."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import shapely

from odyssey_jax.scene.types import Light

from .geometry import box, unit
from .rails import Path, next_edge, without_last_vertex

DEFAULT_SPEED = 10.0  # m/s, where the map gives no limit
MINIMUM_GAP, HEADWAY = 1.0, 1.5  # m, s
ACCELERATION, COMFORTABLE_BRAKING, HARDEST_BRAKING = 1.0, 2.0, 4.905  # m/s^2
MINIMUM_PATH = 20.0  # m
REMEMBERED_EDGES = 5


def acceleration(speed, desired_speed, gap, leader_speed):
    closing = speed * (speed - leader_speed) / (2 * np.sqrt(ACCELERATION * COMFORTABLE_BRAKING))
    wanted_gap = MINIMUM_GAP + HEADWAY * speed + closing
    share = 1 - (speed / desired_speed) ** 4 - (wanted_gap / max(gap, MINIMUM_GAP)) ** 2
    return max(ACCELERATION * share, -HARDEST_BRAKING)


def _strip(xy, half_width):
    return shapely.buffer(shapely.linestrings(xy), half_width, quad_segs=16, cap_style="flat")


@dataclass(frozen=True, eq=False)
class Vehicle:
    track: int  # position in `Scene.tracks`
    length: float
    width: float
    path: Path
    route: tuple  # the last edges of the path
    future: np.ndarray  # logged positions from its admission on
    arc: float
    speed: float
    desired_speed: float

    @cached_property
    def pose(self):
        return self.path.pose(self.arc)

    @property
    def centre(self):
        return self.pose[:2]

    @property
    def heading(self):
        return self.pose[2]

    @property
    def velocity(self):
        return self.speed * unit(self.heading)

    @property
    def remaining(self):
        return self.path.length - self.arc

    @cached_property
    def box(self):
        return box(self.centre, self.heading, self.length, self.width)

    @cached_property
    def footprint(self):
        """The box, and the stretch of path that it covers within the time headway."""
        stretch = self.path.crop(
            self.arc - self.length / 2, self.arc + self.length / 2 + HEADWAY * self.speed
        )
        return shapely.geometrycollections([self.box, _strip(stretch, self.width / 2)])

    @cached_property
    def corridor(self):
        corridor = _strip(self.path.rest(self.arc)[:, :2], self.width / 2)
        shapely.prepare(corridor)
        return corridor

    @cached_property
    def claim(self):
        """The next 100 m of path, widened, which a newcomer from another lane must keep clear of."""
        return _strip(self.path.crop(self.arc, self.arc + 100.0), self.width / 2 + 0.25)

    def extended(self, lights):
        """The vehicle with enough edges added to its path, as far as the lights allow."""
        vehicle = self
        while vehicle.remaining < MINIMUM_PATH + HEADWAY * self.desired_speed:
            if (edge := next_edge(vehicle.route[-1], self.future, lights)) is None:
                break
            path = without_last_vertex(np.vstack([vehicle.path.rest(vehicle.arc), edge.poses]))
            vehicle = replace(vehicle, path=path, arc=0.0, route=(*vehicle.route, edge)[-REMEMBERED_EDGES:])
        return vehicle

    def moved(self, dt, lights, shapes, velocities):
        """The vehicle `dt` later. It may follow any of `shapes`, which move at `velocities` in world axes."""
        routed = self.extended(lights)
        red = [edge.lane for edge in routed.route if lights.get(edge.lane.id) == Light.RED]
        stops = [polygon for lane in red for polygon in lane.stop_polygons]
        if stops:
            shapes, velocities = np.append(shapes, stops), np.vstack([velocities, np.zeros((len(stops), 2))])

        in_the_way = np.flatnonzero(shapely.intersects(routed.corridor, shapes))
        gap, leader_speed = routed.remaining - self.length / 2, 0.0
        if len(in_the_way):
            gaps = shapely.distance(self.footprint, shapes[in_the_way])
            gap, leader_speed = gaps.min(), velocities[in_the_way[gaps.argmin()]] @ unit(self.heading)

        desired_speed = routed.route[-1].desired_speed(self.desired_speed)
        speed = max(0.0, self.speed + dt * acceleration(self.speed, desired_speed, gap, leader_speed))
        if speed == self.speed == 0 and desired_speed == self.desired_speed:
            return routed  # keeps the shapes that it has built
        return replace(routed, arc=routed.arc + dt * self.speed, speed=speed, desired_speed=desired_speed)
