"""The polygons in which the ego may drive."""

import numpy as np
import shapely

from odyssey_jax.episode.tables.frame import origin
from odyssey_jax.geometry.grid import build_grid
from odyssey_jax.geometry.shapes import ShapesBuilder
from odyssey_jax.rules import WARMUP_TICKS
from odyssey_jax.scene.types import AreaKind, Scene
from odyssey_jax.world.tables import Road

MAP_MARGIN_M = 100.0
_LANE_LEVEL = (AreaKind.ROADBLOCK, AreaKind.INTERSECTION, AreaKind.CARPARK)


def road_table(scene: Scene, reach: shapely.Geometry, shapes: ShapesBuilder) -> Road:
    """Index the polygons within `reach` that the release would have loaded for this drive."""
    half_side = MAP_MARGIN_M + np.hypot(*(scene.ego.xy - scene.ego.xy[0]).T).max()
    loaded = shapely.box(*(scene.ego.xy[WARMUP_TICKS] - half_side), *(scene.ego.xy[WARMUP_TICKS] + half_side))

    def near(polygons: list) -> list[shapely.Polygon]:
        found = np.array(polygons, object)
        return list(found[shapely.intersects(reach, found) & shapely.intersects(loaded, found)])

    def areas(*kinds: AreaKind) -> list[shapely.Polygon]:
        return near([area.polygon for area in scene.road.areas if area.kind in kinds])

    lane_level = near([lane.polygon for lane in scene.road.lanes]) + areas(*_LANE_LEVEL)
    route = set(scene.route.roadblocks)
    route_lanes = near([lane.polygon for lane in scene.road.lanes if lane.roadblock in route])
    regions = lane_level + areas(AreaKind.DRIVABLE), route_lanes + areas(AreaKind.INTERSECTION)
    grid = build_grid(
        [shapely.simplify(shapely.union_all(region), 1e-4) for region in regions], reach, origin(scene)
    )
    added = [shapes.add_polygon(polygon) for polygon in lane_level]
    return Road(grid, np.isin(np.arange(max(added, default=0) + 1), added))
