"""Where the ego is on the map, and the off-road penalty P_off."""

from typing import NamedTuple

import numpy as np
import shapely

from odyssey_jax.scene.types import AreaKind

from .geometry import norm


class AreaFlags(NamedTuple):
    """One value a frame."""

    non_drivable: np.ndarray  # a corner is in no polygon
    straddling: np.ndarray  # no single polygon holds all four corners
    off_route: np.ndarray
    junction: np.ndarray


def _inside(polygons, xy):
    """(points, polygons): strictly inside."""
    inside = np.zeros((len(xy), len(polygons)), dtype=bool)
    polygon, point = shapely.STRtree(shapely.points(xy)).query(polygons, "contains_properly")
    inside[point, polygon] = True
    return inside


def area_flags(scene, frames):
    reach = 100.0 + norm(scene.ego.xy - scene.ego.xy[0]).max()
    region = shapely.box(*(frames.centre[0] - reach), *(frames.centre[0] + reach))

    def collect(parts):
        polygons = np.array([part.polygon for part in parts], dtype=object)
        return polygons[shapely.intersects(region, polygons)]

    def areas(*kinds):
        return [area for area in scene.road.areas if area.kind in kinds]

    lanes = scene.road.lanes
    route_lanes = [lane for lane in lanes if lane.roadblock in scene.route.roadblocks]
    polygons = collect([*lanes, *areas(AreaKind.ROADBLOCK, AreaKind.INTERSECTION, AreaKind.CARPARK)])
    corners = frames.corners.reshape(-1, 2)
    held = _inside(polygons, corners)
    on_road = held.any(axis=1) | _inside(collect(areas(AreaKind.DRIVABLE)), corners).any(axis=1)
    return AreaFlags(
        non_drivable=~on_road.reshape(-1, 4).all(axis=1),
        straddling=~held.reshape(frames.count, 4, len(polygons)).all(axis=1).any(axis=1),
        off_route=~_inside(collect(route_lanes), frames.centre).any(axis=1),
        junction=_inside(collect(areas(AreaKind.INTERSECTION)), frames.centre).any(axis=1),
    )


def off_road_penalty(frames, flags):
    bad = flags.non_drivable | (flags.off_route & ~flags.junction)
    lengths = norm(np.diff(frames.centre, axis=0))
    return float(1 - lengths[bad[:-1] | bad[1:]].sum() / lengths.sum()) if lengths.sum() > 0 else 1.0
