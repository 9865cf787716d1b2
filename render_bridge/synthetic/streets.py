"""Schematic scenery from a lane map: road, markings, kerbs, verges, houses and trees.

Gaussians are blended in the order of their centres' depths, so two layers in one plane would bleed into
each other. The road's own colour is therefore the lower half of the sky, with faint patches on it, and the
verges are laid around the road in rings that widen outwards.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import shapely

from odyssey_jax.geometry import polyline
from odyssey_jax.scene.types import AreaKind, Lane, Scene
from render_bridge.gaussians import Gaussians
from render_bridge.synthetic.looks import Look, mottle
from render_bridge.synthetic.shapes import (
    COLOUR,
    COLUMNS,
    THIN_M,
    Blobs,
    blobs,
    box,
    gaussians_of,
    placed,
    ribbons,
)

REACH_M = 120.0  # from the drive and the route; the map beyond is left out
SEAM_M = 0.4  # gaps between road polygons of up to twice this are closed
LINE_WIDTH_M, DASH_M, DASH_PERIOD_M = 0.1, 3.0, 7.0
WEAR_M = 9.0  # the size of the patches in which lines are worn
# Each ring's Gaussians are far smaller than its distance, or they would smear across a camera beside them.
PAVEMENT_RINGS_M = (0.25, 0.7, 1.3, 2.2)
GRASS_RINGS_M = (2.2, 3.0, 4.2, 6.0, 8.5, 12.0, 17.0, 24.0, 34.0, 48.0, 68.0)
HOUSE_SETBACK_M, HOUSE_SPACING_M, TREE_SETBACK_M, TREE_SPACING_M = 15.0, 19.0, 4.5, 23.0
_HOUSES = (13, 10, 7), (12, 11, 13), (14, 9, 10)
_NOT_ROAD = (AreaKind.CROSSWALK, AreaKind.WALKWAY)


def scenery(scene: Scene, anchor: polyline.Points, look: Look) -> Gaussians:
    """Everything that stands still. It depends on the map, the route, the drive and the look alone."""
    rng = np.random.default_rng(look.seed)
    drive_and_route = np.vstack([scene.ego.xy[::10], scene.route.xy[::10]]) - anchor
    near = shapely.MultiPoint(drive_and_route).buffer(REACH_M, 2)

    def local(polygons: list[shapely.Polygon | None]) -> np.ndarray:
        return shapely.make_valid(shapely.transform(np.array(polygons, object), lambda xy: xy - anchor))

    outlines = local([lane.polygon for lane in scene.road.lanes])
    areas = local([area.polygon for area in scene.road.areas if area.kind not in _NOT_ROAD])
    kept = shapely.intersects(near, outlines)
    lanes = list(itertools.compress(scene.road.lanes, kept))
    pieces = shapely.buffer([*outlines[kept], *areas[shapely.intersects(near, areas)]], SEAM_M, quad_segs=1)
    road = shapely.union_all(pieces).buffer(-SEAM_M, 1).intersection(near).simplify(0.03)
    crossings = local([area.polygon for area in scene.road.areas if area.kind == AreaKind.CROSSWALK])
    markings = np.vstack(
        [
            _lane_lines(lanes, outlines[kept], anchor, road),
            *_stop_lines(lanes, outlines[kept], anchor),
            *map(_zebra, crossings[shapely.intersects(near, crossings)]),
        ]
    )
    worn = look.wear * mottle(markings[:, :2], WEAR_M, look.seed)[:, None]
    markings[:, COLOUR] = (1 - worn) * look.paint + worn * look.asphalt
    shapes = np.vstack(
        [
            _patches(road, look, rng),
            markings,
            *_verges(road, look, rng),
            *_houses(road, look, rng),
            _trees(road, look, rng),
        ]
    )
    shapes[:, COLOUR] = look.lit(shapes[:, COLOUR])
    return gaussians_of(shapes)


def _patches(road: shapely.Geometry, look: Look, rng: np.random.Generator) -> Blobs:
    """Faint texture, so that motion shows."""
    spots = ribbons(_lines(road.buffer(-1.2, 1).boundary), step_m=1.5, width_m=0.3, colour=look.asphalt)
    spots[:, :2] += rng.uniform(-0.5, 0.5, (len(spots), 2))
    spots[:, COLOUR] *= rng.uniform(0.7, 1.3, (len(spots), 1))
    spots[:, 4], spots[:, -1] = 0.4, 0.3
    return spots


def _lane_lines(
    lanes: list[Lane], outlines: np.ndarray, anchor: polyline.Points, road: shapely.Geometry
) -> Blobs:
    """Solid lines beside each lane, and dashed ones where the neighbour is of the same roadblock."""
    plain = [(lane, outline) for lane, outline in zip(lanes, outlines, strict=True) if not lane.is_connector]
    tree, parts = shapely.STRtree([outline for _, outline in plain]), [np.zeros((0, COLUMNS))]
    blocks = np.array([lane.roadblock or lane.id for lane, _ in plain])
    shapely.prepare(road)
    for index, (lane, outline) in enumerate(plain):
        centre = ribbons([lane.centerline - anchor], step_m=0.5, width_m=LINE_WIDTH_M, colour=1)
        left = polyline.direction(centre[:, 3] + np.pi / 2)
        half_width = _width(lane, outline) / 2
        for side in left, -left:
            edge = centre[:, :2] + half_width * side
            mark, other = tree.query(shapely.points(edge + 0.5 * side), "intersects")
            dashed = np.isin(np.arange(len(edge)), mark[(blocks[other] == blocks[index]) & (other != index)])
            at_kerb = ~shapely.contains_xy(road, *(edge + 0.5 * side).T)
            marks = centre.copy()
            marks[:, :2] = edge - 0.25 * side * at_kerb[:, None]
            # Of the two lanes that share a dashed line, only one draws it.
            in_dash = (polyline.arc_lengths(edge) % DASH_PERIOD_M < DASH_M) & (side is left)
            parts.append(marks[~dashed | in_dash])
    return np.vstack(parts)


def _stop_lines(lanes: list[Lane], outlines: np.ndarray, anchor: polyline.Points) -> Iterator[Blobs]:
    signalled = {lane.id for lane in lanes if lane.signalled}
    for lane, outline in zip(lanes, outlines, strict=True):
        if not lane.is_connector and signalled.intersection(lane.successors):
            length = polyline.arc_lengths(lane.centerline)[-1]
            before, end = polyline.point_at(lane.centerline, np.array([length - 1, length])) - anchor
            across = (end - before)[::-1] * (-1, 1) * 0.45 * _width(lane, outline)
            middle = (before + end) / 2
            yield ribbons([np.array([middle - across, middle + across])], step_m=0.2, width_m=0.25, colour=1)


def _zebra(crossing: shapely.Geometry) -> Blobs:
    corners = shapely.get_coordinates(crossing.minimum_rotated_rectangle)
    if len(corners) < 4:
        return np.zeros((0, COLUMNS))
    along, across = sorted(
        [corners[1] - corners[0], corners[3] - corners[0]], key=np.linalg.norm, reverse=True
    )
    starts = corners[0] + np.outer(np.arange(0.5, np.linalg.norm(along), 1.0) / np.linalg.norm(along), along)
    bars = shapely.intersection(crossing, shapely.linestrings(np.stack([starts, starts + across], axis=1)))
    return ribbons(_lines(bars), step_m=0.4, width_m=0.2, colour=1)


def _verges(road: shapely.Geometry, look: Look, rng: np.random.Generator) -> Iterator[Blobs]:
    kerb = ribbons(_lines(road.buffer(0.12, 2).boundary), step_m=0.6, width_m=0.13, colour=look.kerb, z=0.05)
    kerb[:, 6] = 0.03
    yield kerb
    for rings, colour in (PAVEMENT_RINGS_M, look.pavement), (GRASS_RINGS_M, look.grass):
        for inner, outer in itertools.pairwise(rings):
            middle, width = (inner + outer) / 2, outer - inner
            contour = road.simplify(middle / 20).buffer(middle, 3).boundary
            ring = ribbons(_lines(contour), step_m=max(width, 0.8), width_m=width, colour=colour, z=0.05)
            ring[:, COLOUR] *= rng.uniform(0.95, 1.05, (len(ring), 1))
            yield ring


def _houses(road: shapely.Geometry, look: Look, rng: np.random.Generator) -> Iterator[Blobs]:
    sites = _sites(road, HOUSE_SETBACK_M, HOUSE_SPACING_M)
    styles = rng.integers(len(_HOUSES) + 1, size=len(sites))  # the last leaves the plot empty
    for style, ((length, depth, height), colour) in enumerate(zip(_HOUSES, look.walls, strict=True)):
        places = itertools.product((-0.3, 0, 0.3), (-1, 1), np.arange(2.2, height - 1.5, 3.0))
        centres = [(length * x, (depth / 2 + 0.5) * y, z) for x, y, z in places]
        windows = blobs(centres, (0.4, THIN_M, 0.4), (0.15, 0.2, 0.27))
        walls = box((0, 0, height / 2), (length, depth, height), colour, cell_m=1.3)
        house, own = np.vstack([walls, windows, windows]), sites[styles == style]
        # A wall is brighter the more it faces the sun.
        facing = np.arctan2(*(np.sign(house[:, :2]) * (house[:, 4:6] == THIN_M)).T[::-1]) + own[:, 2:]
        houses = placed(house, own)
        houses[:, COLOUR] *= 1 + look.sunshine * np.cos(facing - look.sun_heading).reshape(-1, 1)
        yield houses


def _trees(road: shapely.Geometry, look: Look, rng: np.random.Generator) -> Blobs:
    trunk = blobs([(0, 0, z) for z in np.arange(0.3, 3.2, 0.5)], (0.08, 0.08, 0.3), (0.3, 0.23, 0.17))
    leaves = rng.normal(size=(48, 3))
    leaves /= np.linalg.norm(leaves, axis=1, keepdims=True)
    crown = blobs(np.add(1.2 * leaves, (0, 0, 4.2)), 0.35, np.outer(1 + 0.25 * leaves[:, 2], look.leaves))
    return placed(np.vstack([trunk, crown]), _sites(road, TREE_SETBACK_M, TREE_SPACING_M))


def _sites(road: shapely.Geometry, setback_m: float, spacing_m: float) -> np.ndarray:
    """Poses along the road, at this distance from it."""
    contours = _lines(road.simplify(0.5).buffer(setback_m, 3).boundary)
    sites = ribbons(contours, step_m=spacing_m, width_m=0, colour=0)[:, [0, 1, 3]]
    return sites[shapely.distance(road, shapely.points(sites[:, :2])) > 0.8 * setback_m]


def _width(lane: Lane, outline: shapely.Geometry) -> float:
    return outline.area / max(polyline.arc_lengths(lane.centerline)[-1], 1e-3)


def _lines(geometry: shapely.Geometry) -> list[polyline.Points]:
    return [shapely.get_coordinates(part) for part in shapely.get_parts(geometry) if part.length > 0]
