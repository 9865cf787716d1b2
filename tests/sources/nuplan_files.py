"""Write a Scene as nuPlan would have stored it: a log database and a city map, at real UTM coordinates."""

import contextlib
import json
import sqlite3
from dataclasses import replace

import numpy as np
import pyogrio.raw
import pyproj
import shapely

from odyssey_jax.scene.types import ActorKind, AreaKind, Light, RoadMap

CITY, VERSION, EPSG = "us-ma-boston", "9.12.1817", 32619
SEAPORT = np.array([331_234.567, 4_690_765.432])  # where float32 has steps of 0.5 m
START_US = 1_623_000_000_000_000
TO_DEGREES = pyproj.Transformer.from_crs(EPSG, 4326, always_xy=True).transform
CATEGORIES = ("vehicle", "pedestrian", "bicycle", "traffic_cone", "barrier", "czone_sign", "generic_object")
AREA_LAYERS = {
    AreaKind.ROADBLOCK: "lane_groups_polygons",
    AreaKind.INTERSECTION: "intersections",
    AreaKind.CARPARK: "carpark_areas",
    AreaKind.CROSSWALK: "crosswalks",
    AreaKind.WALKWAY: "walkways",
}
SCHEMA = """
CREATE TABLE log (token BLOB PRIMARY KEY, logfile TEXT, location TEXT, map_version TEXT);
CREATE TABLE lidar (token BLOB PRIMARY KEY, log_token BLOB, channel TEXT);
CREATE TABLE lidar_pc (token BLOB PRIMARY KEY, ego_pose_token BLOB, lidar_token BLOB, timestamp INTEGER);
CREATE TABLE ego_pose (token BLOB PRIMARY KEY, timestamp INTEGER, x FLOAT, y FLOAT, z FLOAT,
    qw FLOAT, qx FLOAT, qy FLOAT, qz FLOAT, vx FLOAT, vy FLOAT,
    acceleration_x FLOAT, acceleration_y FLOAT, angular_rate_z FLOAT, epsg INTEGER);
CREATE TABLE category (token BLOB PRIMARY KEY, name TEXT);
CREATE TABLE track (token BLOB PRIMARY KEY, category_token BLOB, length FLOAT, width FLOAT, height FLOAT);
CREATE TABLE lidar_box (token BLOB, lidar_pc_token BLOB, track_token BLOB, x FLOAT, y FLOAT, z FLOAT,
    yaw FLOAT, length FLOAT, width FLOAT, height FLOAT, vx FLOAT, vy FLOAT);
CREATE INDEX ix_lidar_box_lidar_pc_token ON lidar_box (lidar_pc_token);
CREATE TABLE traffic_light_status (lidar_pc_token BLOB, lane_connector_id INTEGER, status TEXT);
CREATE TABLE scenario_tag (lidar_pc_token BLOB, type TEXT);
"""


def token(kind, number):
    return bytes([kind]) + int(number).to_bytes(7, "big")


def frame_token(frame):
    """Not in time order, like the real ones."""
    return token(0xF0, frame * 2654435761 % 2**32)


def in_boston(scene, *, offset=SEAPORT, first_id=40_000):
    """The same drive in UTM, with nuPlan's kinds of id. Ids keep their order, which breaks ties."""
    lanes = sorted(scene.road.lanes, key=lambda lane: lane.is_connector)
    names = [lane.id for lane in lanes] + [area.id for area in scene.road.areas]
    fid = {None: None} | {name: str(first_id + index) for index, name in enumerate(names)}

    def moved(shape):
        return shapely.transform(shape, lambda xy: xy + offset)

    road = RoadMap(
        lanes=tuple(
            replace(
                lane,
                id=fid[lane.id],
                centerline=lane.centerline + offset,
                polygon=moved(lane.polygon),
                roadblock=fid[lane.roadblock],
                intersection=fid[lane.intersection],
                successors=tuple(fid[name] for name in lane.successors),
                stop_polygons=tuple(map(moved, lane.stop_polygons)),
            )
            for lane in lanes
        ),
        areas=tuple(replace(a, id=fid[a.id], polygon=moved(a.polygon)) for a in scene.road.areas),
    )
    rank = {name: index for index, name in enumerate(sorted(track.id for track in scene.tracks))}
    route = scene.route
    return replace(
        scene,
        ego=replace(scene.ego, xy=scene.ego.xy + offset),
        tracks=tuple(replace(t, id=token(0xA0, rank[t.id]).hex(), xy=t.xy + offset) for t in scene.tracks),
        road=road,
        signals=tuple(replace(s, connector=fid[s.connector], xy=s.xy + offset) for s in scene.signals),
        sd_graph=tuple(replace(edge, xy=edge.xy + offset) for edge in scene.sd_graph),
        route=replace(route, xy=route.xy + offset, roadblocks=tuple(fid[name] for name in route.roadblocks)),
    )


def write_maps(root, road, *, version=VERSION):
    """Write `root/<city>/<version>/map.gpkg` and the index, and return the map's path."""
    path = root / CITY / version / "map.gpkg"
    path.parent.mkdir(parents=True)
    (root / "nuplan-maps-v1.0.json").write_text(json.dumps({CITY: {"version": version, "layers": {}}}))

    def layer(name, shapes, **columns):
        degrees = shapely.transform(np.array(shapes, dtype=object), TO_DEGREES, interleaved=False)
        pyogrio.raw.write(
            path,
            shapely.to_wkb(degrees),
            [np.array(values, dtype=int if key == "fid" else None) for key, values in columns.items()],
            list(columns),
            layer=name,
            crs="EPSG:4326",
            geometry_type="Unknown",
            driver="GPKG",
        )

    def ids(items, field="id"):
        return [int(getattr(item, field)) for item in items]

    def limits(items):
        return [lane.speed_limit_mps or np.nan for lane in items]

    by_id = {lane.id: lane for lane in road.lanes}
    lanes = [lane for lane in road.lanes if not lane.is_connector]
    links = [lane for lane in road.lanes if lane.is_connector]
    feeder = {name: lane for lane in lanes for name in lane.successors}
    stops = [(lane.id, polygon) for lane in links for polygon in lane.stop_polygons]
    listed = {lane.id: [] for lane in links}
    for number, (name, _) in enumerate(stops, 1):
        listed[name].append(str(number))

    meta = [np.array([text], object) for text in ("projectedCoordSystem", f"epsg:{EPSG}")]
    pyogrio.raw.write(path, None, meta, ["key", "value"], layer="meta", driver="GPKG")
    layer(
        "lanes_polygons",
        [lane.polygon for lane in lanes],
        fid=ids(lanes),
        lane_fid=ids(lanes),
        lane_group_fid=ids(lanes, "roadblock"),
        speed_limit_mps=limits(lanes),
    )
    layer(
        "lane_connectors",
        [shapely.LineString(lane.centerline[[0, -1]]) for lane in links],  # only a chord
        fid=ids(links),
        exit_lane_fid=[int(feeder[lane.id].id) for lane in links],
        entry_lane_fid=[int(lane.successors[0]) for lane in links],
        lane_group_connector_fid=ids(links, "roadblock"),
        speed_limit_mps=limits(links),
        traffic_light_stop_line_fids=np.array([", ".join(listed[lane.id]) for lane in links], object),
    )
    layer(
        "gen_lane_connectors_scaled_width_polygons", [k.polygon for k in links], lane_connector_fid=ids(links)
    )
    layer(
        "baseline_paths",
        [shapely.LineString(lane.centerline) for lane in road.lanes],
        lane_fid=[np.nan if lane.is_connector else int(lane.id) for lane in road.lanes],
        lane_connector_fid=[int(lane.id) if lane.is_connector else np.nan for lane in road.lanes],
    )
    layer("stop_polygons", [polygon for _, polygon in stops], stop_polygon_type_fid=[2] * len(stops))
    layer("boundaries", [])
    groups = [area for area in road.areas if area.kind == AreaKind.ROADBLOCK_CONNECTOR]
    member = {lane.roadblock: lane for lane in links}
    layer(
        "lane_group_connectors",
        [area.polygon for area in groups],
        fid=ids(groups),
        from_lane_group_fid=[int(feeder[member[area.id].id].roadblock) for area in groups],
        to_lane_group_fid=[int(by_id[member[area.id].successors[0]].roadblock) for area in groups],
        intersection_fid=[int(member[area.id].intersection) for area in groups],
    )
    for kind, name in AREA_LAYERS.items():
        areas = [area for area in road.areas if area.kind == kind]
        layer(name, [area.polygon for area in areas], fid=ids(areas))
    return path


def write_log(path, scene, *, tags=()):
    """Write a 20 Hz log. Frames between the scene's rows have the ego 1 m aside and no boxes, as a trap."""
    ego, frames = scene.ego, np.arange(2 * scene.rows)
    heading = ego.heading[frames // 2]
    cos, sin = np.cos(heading), np.sin(heading)
    x, y = (ego.xy[frames // 2] - 1.461 * np.stack([cos, sin], axis=1) + frames[:, None] % 2).T
    vx, vy = ego.velocity[frames // 2].T
    turn = np.diff(np.unwrap(ego.heading), append=np.unwrap(ego.heading)[-1])[frames // 2] / 0.1
    zero, times = 0.0 * frames, (START_US + 50_000 * frames).tolist()
    quaternion = np.cos(heading / 2), zero, zero, np.sin(heading / 2)
    poses = np.stack([x, y, zero, *quaternion, vx * cos + vy * sin, vy * cos - vx * sin, zero, zero, turn], 1)
    boxes = (
        (token(0xB0, number << 16 | row), frame_token(2 * row), bytes.fromhex(track.id), *xy, 0.0, *rest)
        for number, track in enumerate(scene.tracks)
        for row, xy, rest in zip(
            track.rows.tolist(),
            track.xy.tolist(),
            np.column_stack([track.heading, track.size, track.velocity]).tolist(),
            strict=True,
        )
    )
    tables = {
        "log": [(token(1, 0), path.stem, "boston", CITY)],
        "lidar": [(token(2, 0), token(1, 0), "MergedPointCloud")],
        "lidar_pc": sorted((frame_token(f), token(0xE0, f), token(2, 0), t) for f, t in enumerate(times)),
        "ego_pose": [
            (token(0xE0, f), times[f] - 7_000, *pose, EPSG) for f, pose in enumerate(poses.tolist())
        ],
        "category": [(token(3, kind), CATEGORIES[kind]) for kind in ActorKind],
        "track": [(bytes.fromhex(track.id), token(3, track.kind), 9.0, 9.0, 9.0) for track in scene.tracks],
        "lidar_box": boxes,
        "traffic_light_status": (
            (frame_token(2 * row), int(signal.connector), Light(state).name.lower())
            for signal in scene.signals
            for row, state in enumerate(signal.state.tolist())
            if state != Light.UNKNOWN
        ),
        "scenario_tag": [(frame_token(frame), name) for frame, name in tags],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with database(path) as db:
        db.executescript(SCHEMA)
        for name, rows in tables.items():
            width = len(db.execute(f"SELECT * FROM {name}").description)
            db.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * width)})", rows)
    return path


@contextlib.contextmanager
def database(path):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        yield db
