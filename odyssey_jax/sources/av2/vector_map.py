"""The vector map of an Argoverse 2 log."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from odyssey_jax.geometry.polyline import Points, without_repeats
from odyssey_jax.scene.completion import polygon_parts
from odyssey_jax.scene.lane_graph import mean_line
from odyssey_jax.scene.types import Area, AreaKind, Lane, RoadMap
from odyssey_jax.sources.av2.files import part
from odyssey_jax.sources.reading import finite, outline

Element = Mapping[str, Any]


def read_map(path: Path) -> RoadMap:
    """The lanes for cars and buses, the road surface and the crosswalks."""
    with part(path, "an Argoverse 2 map"):
        layers = json.loads(path.read_bytes())
        lanes = [_lane(lane) for lane in layers["lane_segments"].values() if lane["lane_type"] != "BIKE"]
        tiles = [outline(_points(tile, "area_boundary")) for tile in layers["drivable_areas"].values()]
        areas = [
            Area(id=f"surface-{number}", kind=AreaKind.DRIVABLE, polygon=polygon)
            for number, polygon in enumerate(polygon_parts(shapely.union_all(tiles)))
        ]
        areas += [
            Area(id=str(crossing["id"]), kind=AreaKind.CROSSWALK, polygon=polygon)
            for crossing in layers.get("pedestrian_crossings", {}).values()
            if (polygon := _between(_points(crossing, "edge1"), _points(crossing, "edge2"))) is not None
        ]
    return RoadMap(lanes=tuple(lanes), areas=tuple(areas))


def _lane(lane: Element) -> Lane:
    left, right = _points(lane, "left_lane_boundary"), _points(lane, "right_lane_boundary")
    return Lane(
        id=str(lane["id"]),
        centerline=_points(lane, "centerline") if "centerline" in lane else mean_line([left, right]),
        polygon=_between(left, right),
        is_connector=bool(lane["is_intersection"]),
        successors=tuple(map(str, lane["successors"])),
    )


def _between(left: Points, right: Points) -> shapely.Polygon | None:
    return outline(np.vstack([left, right[::-1]]))


def _points(element: Element, key: str) -> Points:
    xy = np.array([(point["x"], point["y"]) for point in element[key]], np.float64)
    return without_repeats(finite(xy, f"the {key} of {element['id']}"))
