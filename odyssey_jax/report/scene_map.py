"""A scene from above: its roads, its route, and the logged drive cut into sections."""

import math
import textwrap
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from shapely.plotting import patch_from_polygon

from odyssey_jax.report.outline import Outline
from odyssey_jax.report.style import CROSSWALK, ROAD, ROUTE_LANE, SECTION_COLOURS, STOP_LINE, WALKWAY
from odyssey_jax.scene.types import ActorKind, AreaKind, Scene

MARGIN_M = 45.0
STOP_LINE_M = 9.0  # drawn to each side
PANEL_INCHES = 6.0
AREA_COLOURS = {
    AreaKind.WALKWAY: WALKWAY,
    **dict.fromkeys((AreaKind.DRIVABLE, AreaKind.CARPARK, AreaKind.INTERSECTION), ROAD),
}
_LINE: dict[str, dict[str, Any]] = {
    "SD route": {"color": "black", "linewidth": 0.9, "linestyle": "--"},
    "stop line that counts": {"color": STOP_LINE, "linewidth": 2.2},
}
_DOT: dict[str, dict[str, Any]] = {
    "scored signal": {"color": "#d61f1f", "marker": "o", "markersize": 6},
    "start": {"color": "black", "marker": "o", "markersize": 7, "markerfacecolor": "white"},
    "goal": {"color": "black", "marker": "*", "markersize": 11},
    "vehicles": {"color": "#555555", "marker": "s", "markersize": 2},
    "pedestrians and cyclists": {"color": "#1a9850", "marker": "o", "markersize": 1.8},
}


def scene_maps(scenes: Sequence[tuple[Scene, Outline]]) -> Figure:
    """A panel for each scene, and one legend."""
    columns = math.ceil(math.sqrt(len(scenes)))
    rows = math.ceil(len(scenes) / columns)
    figure = Figure((PANEL_INCHES * columns, PANEL_INCHES * rows + 0.7), layout="constrained")
    for index, (scene, outline) in enumerate(scenes):
        draw_scene(figure.add_subplot(rows, columns, index + 1), scene, outline)
    handles = [
        Line2D([], [], color=ROUTE_LANE, linewidth=7, label="route lanes"),
        Line2D([], [], color=SECTION_COLOURS[0], label="logged drive, by section"),
        *(Line2D([], [], label=label, **style) for label, style in _LINE.items()),
        *(Line2D([], [], label=label, linestyle="", **style) for label, style in _DOT.items()),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=3 * columns, frameon=False, fontsize=9)
    return figure


def draw_scene(axes: Axes, scene: Scene, outline: Outline) -> None:
    """Each road user is drawn once, where it came nearest to the logged ego. Axes are in metres."""
    _draw_roads(axes, scene)
    xy = scene.ego.xy
    axes.plot(*scene.route.xy.T, **_LINE["SD route"])
    for index, (first, last) in enumerate(pairwise([*outline.section_rows, scene.rows])):
        axes.plot(*xy[first : last + 1].T, color=SECTION_COLOURS[index % 2], linewidth=1.8)
    for x, y, cos, sin in outline.stop_lines:
        across = STOP_LINE_M * np.array([-1, 1])
        axes.plot(x - sin * across, y + cos * across, **_LINE["stop line that counts"])
    dots = {
        "vehicles": _met(scene, ActorKind.VEHICLE),
        "pedestrians and cyclists": _met(scene, ActorKind.PEDESTRIAN, ActorKind.BICYCLE),
        "scored signal": outline.signals,
        "start": xy[:1],
        "goal": xy[-1:],
    }
    for label, points in dots.items():
        axes.plot(*points.T, linestyle="", **_DOT[label])
    (x, y), half = (xy.min(axis=0) + xy.max(axis=0)) / 2, np.ptp(xy, axis=0).max() / 2 + MARGIN_M
    axes.set(xlim=(x - half, x + half), ylim=(y - half, y + half), aspect="equal")
    axes.set_title(textwrap.fill(scene.name, 48), parse_math=False)
    axes.tick_params(labelsize=8)


def _draw_roads(axes: Axes, scene: Scene) -> None:
    def fill(polygons: list[Any], colour: str) -> None:
        paths = [patch_from_polygon(polygon).get_path() for polygon in shapely.orient_polygons(polygons)]
        axes.add_collection(PathCollection(paths, facecolors=colour, linewidths=0))

    lanes = scene.road.lanes
    for kind, colour in AREA_COLOURS.items():
        fill([area.polygon for area in scene.road.areas if area.kind == kind], colour)
    fill([lane.polygon for lane in lanes], ROAD)
    fill([lane.polygon for lane in lanes if lane.roadblock in scene.route.roadblocks], ROUTE_LANE)
    fill([area.polygon for area in scene.road.areas if area.kind == AreaKind.CROSSWALK], CROSSWALK)
    edges = [shapely.get_coordinates(lane.polygon) for lane in lanes if not lane.is_connector]
    axes.add_collection(LineCollection(edges, colors="white", linewidths=0.3, zorder=1))


def _met(scene: Scene, *kinds: ActorKind) -> np.ndarray:
    tracks = (track for track in scene.tracks if track.kind in kinds)
    nearest = [track.xy[np.hypot(*(track.xy - scene.ego.xy[track.rows]).T).argmin()] for track in tracks]
    return np.reshape(nearest, (-1, 2))
