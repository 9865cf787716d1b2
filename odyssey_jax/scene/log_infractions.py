"""Where scoring would penalise the recorded drive itself, which is more likely the scene's fault.

These are the rules of `scoring`, on the host, so that an import compiles nothing. Replayed traffic keeps the
log's time for an ego that does. Lane choice is never penalised, since the log decides which stop lines count.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from jaxtyping import Bool, Int

from odyssey_jax.geometry.polyline import Points, arc_lengths, direction, point_at, project
from odyssey_jax.rules import DT, EGO_LENGTH_M, EGO_WIDTH_M, REAR_AXLE_TO_CENTER_M, WARMUP_TICKS, Rules
from odyssey_jax.scene.arrival import goal_of, indexed, logged_route_failure
from odyssey_jax.scene.levels import is_level
from odyssey_jax.scene.regions import Surface, connector_zones, joined_zone, surface_of
from odyssey_jax.scene.types import ActorKind, Light, Scene, Track

SEAM_M = 1e-4  # the scorer's outline of the road is simplified by this much
GHOST_JUMP_M = 10.0
_EGO_SIZE = np.array([EGO_LENGTH_M, EGO_WIDTH_M])
_CORNERS = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]) / 2


class LogInfraction(NamedTuple):
    """One infraction of the recorded drive. Its values are JSON's."""

    rule: str  # as events name it; "route" stands for both `off_route` and `incomplete`
    other: str
    row: int
    xy: list[list[float]]  # the ego's centre, on each row of the infraction
    description: str

    def __str__(self) -> str:
        x, y = self.xy[0]
        where = f"at {self.row * DT:.1f} s, at ({x:.0f}, {y:.0f})"
        return f"the recorded drive itself is charged {where}: it {self.description}"


def log_infractions(scene: Scene, rules: Rules) -> list[LogInfraction]:
    """The infractions of the recorded drive, in time order."""
    corners = box_corners(scene.ego.xy, scene.ego.heading, _EGO_SIZE[None])
    surface = surface_of(scene.road.lanes, scene.road.areas, scene.route, rules.road)
    found = [
        *(_off_road(scene, corners, surface, rules) if scene.has_lane_map else ()),
        *_collisions(scene, corners, surface, rules),
        *_red_lights(scene, corners),
        *_route(scene),
    ]
    return sorted(found, key=lambda infraction: infraction.row)


def ends_in_ghost(track: Track) -> bool:
    """The scorer ignores a last row that stands still far from the one before it."""
    return (
        len(track.rows) > 1
        and not track.velocity[-1].any()
        and np.hypot(*(track.xy[-1] - track.xy[-2])) > GHOST_JUMP_M
    )


def _off_road(scene: Scene, corners: np.ndarray, surface: Surface, rules: Rules) -> Iterator[LogInfraction]:
    xy, held = scene.ego.xy, _held(corners.reshape(-1, 2), surface.drivable).reshape(-1, 4)
    lawful = _held(xy, surface.lawful)
    if rules.road.wrong_way_by_heading:
        lawful |= ~_against_lanes(scene)
    off, steps = ~(held.all(axis=1) & lawful), np.diff(arc_lengths(xy), prepend=0.0)
    charged = np.flatnonzero((off | np.roll(off, 1)) & (np.arange(scene.rows) > WARMUP_TICKS))
    for rows in _runs(charged):
        if (length_m := steps[rows].sum()) > 0:
            how = (
                "corners that lie in no lane and off the road"
                if not held[rows].all()
                else "its centre in no lane of the route"
            )
            yield LogInfraction(
                "off_road", "", int(rows[0]), xy[rows].tolist(), f"has {how} for {length_m:.1f} m"
            )


def _against_lanes(scene: Scene) -> Bool[np.ndarray, " rows"]:
    lanes, ego = scene.road.lanes, scene.ego
    row, lane = shapely.STRtree([lane.polygon for lane in lanes]).query(shapely.points(ego.xy), "intersects")
    agrees = np.zeros(scene.rows, bool)
    for index in np.unique(lane):
        line, rows = lanes[index].centerline, row[lane == index]
        arc, _ = project(line, ego.xy[rows])
        chord = point_at(line, arc + 0.01) - point_at(line, arc - 0.01)
        agrees[rows] |= np.sum(chord * direction(ego.heading[rows]), axis=1) >= 0
    return np.isin(np.arange(scene.rows), row) & ~agrees


def _collisions(scene: Scene, corners: np.ndarray, surface: Surface, rules: Rules) -> Iterator[LogInfraction]:
    """The first contact with each road user that is the ego's fault. The driver met no scripted one."""
    ego, bodies = scene.ego, shapely.polygons(corners)
    for track in scene.tracks:
        reach_m = (np.hypot(*_EGO_SIZE) + np.hypot(*track.size[:, :2].T)) / 2
        near = (np.hypot(*(track.xy - ego.xy[track.rows]).T) <= reach_m) & (track.rows >= WARMUP_TICKS)
        if track.kind > ActorKind.BICYCLE or track.script or not near.any():
            continue
        outlines = shapely.polygons(box_corners(track.xy, track.heading, track.size[:, :2]))
        touches = near & is_level(scene, track) & shapely.intersects(outlines, bodies[track.rows])
        touches[-1] &= not ends_in_ghost(track)
        touches[_gated_from(scene, track, outlines, bodies, rules) :] = False
        for rows in _runs(track.rows[touches]):
            row, box = int(rows[0]), np.searchsorted(track.rows, rows[0])
            ahead, left = _seen_by_ego(scene, track)[box]
            stands = [
                np.hypot(*v) <= rules.collision.stopped_mps for v in (ego.velocity[row], track.velocity[box])
            ]
            behind = abs(np.arctan2(left, ahead + REAR_AXLE_TO_CENTER_M)) > rules.collision.behind_rad
            in_front = outlines[box].intersects(shapely.LineString(corners[row, [0, 3]]))
            in_lane = shapely.covers(surface.lane_level, shapely.multipoints(corners[row])).any()
            if not stands[0] and (stands[1] or (not behind and (in_front or not in_lane))):
                description = f"collides with the {ActorKind(track.kind).name.lower()} {track.id!r}"
                yield LogInfraction("collision", track.id, row, ego.xy[rows].tolist(), description)
                break


def _gated_from(scene: Scene, track: Track, outlines: np.ndarray, bodies: np.ndarray, rules: Rules) -> int:
    """The first of a track's boxes that the ego gate drops: it spawns on the ego, or right in front of it."""
    gate, spawns = rules.gate, np.flatnonzero((np.diff(track.rows, prepend=-1) > 1) & is_level(scene, track))
    ahead, left = _seen_by_ego(scene, track)[spawns].T
    length, width = ((track.size[spawns, :2] + _EGO_SIZE[None]) / 2).T
    tight = (ahead > 0) & (ahead - length < gate.ahead_m) & (np.abs(left) <= width + gate.aside_m)
    overlap = shapely.area(shapely.intersection(outlines[spawns], bodies[track.rows[spawns]]))
    return int(spawns[tight | (overlap > gate.overlap_m2)].min(initial=len(track.rows)))


def _red_lights(scene: Scene, corners: np.ndarray) -> Iterator[LogInfraction]:
    """A light's clock starts on the tick after its section is reached, so it runs one row behind."""
    if scene.provenance.get("source_signals"):  # the light that counts then depends on the approach
        return
    lanes, signals = {lane.id: lane for lane in scene.road.lanes}, defaultdict(list)
    for signal in scene.signals:
        signals[lanes[signal.connector].roadblock].append(signal)
    route, bodies = scene.route, shapely.polygons(corners)
    for block in route.roadblocks:
        if not signals[block] or (route.scored_signals is not None and block not in route.scored_signals):
            continue
        zones = np.array(connector_zones([lanes[signal.connector] for signal in signals[block]]), object)
        red = np.column_stack([np.roll(s.state == Light.RED, 1) & (s.xy is not None) for s in signals[block]])
        near = shapely.intersects_xy(shapely.box(*shapely.total_bounds(zones)), scene.ego.xy)
        near &= red.any(axis=1) & (np.arange(scene.rows) >= WARMUP_TICKS)
        inside = np.zeros(scene.rows, bool)
        for lit in np.unique(red[near], axis=0):
            rows = near & (red == lit[None]).all(axis=1)
            inside[rows] = shapely.covers(joined_zone(zones[lit]), bodies[rows])
        if inside.any():
            description = f"is in the junction on red, in roadblock {block!r}"
            yield LogInfraction(
                "red_light", block, int(inside.argmax()), scene.ego.xy[inside].tolist(), description
            )


def _route(scene: Scene) -> Iterator[LogInfraction]:
    ego, route = scene.ego, scene.route
    if failure := logged_route_failure(ego, indexed(scene.sd_graph), route, goal_of(ego, route)):
        yield LogInfraction("route", "", failure.row, ego.xy[[failure.row]].tolist(), failure.cause)


def box_corners(xy: Points, heading: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Of each box, counter-clockwise from the front left."""
    axes = np.stack([direction(heading) * size[:, :1], direction(heading + np.pi / 2) * size[:, 1:]], axis=1)
    return xy[:, None] + _CORNERS @ axes


def _seen_by_ego(scene: Scene, track: Track) -> Points:
    offset, heading = track.xy - scene.ego.xy[track.rows], scene.ego.heading[track.rows]
    return np.column_stack([np.sum(offset * direction(heading + turn), axis=1) for turn in (0, np.pi / 2)])


def _held(xy: Points, polygons: Sequence[shapely.Polygon]) -> Bool[np.ndarray, " points"]:
    points, outlines = shapely.points(xy), np.array(polygons, object)
    held = np.zeros(len(xy), bool)
    held[shapely.STRtree(points).query(outlines, "intersects")[1]] = True
    loose = np.flatnonzero(~held)
    held[loose[shapely.STRtree(outlines).query(points[loose], "dwithin", SEAM_M)[0]]] = True
    return held


def _runs(rows: Int[np.ndarray, " n"]) -> list[Int[np.ndarray, " _"]]:
    return np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(rows) else []
