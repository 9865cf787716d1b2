"""The crossroads and a left turn through it, written the way ScenarioNet and Argoverse 2 store logs."""

import json
import pickle

import numpy as np
import pandas as pd
import shapely

from odyssey_jax.geometry.polyline import direction
from tests.scene import crossroads

ROWS = 200
REAR, HEADING = crossroads.rear_poses(crossroads.path(crossroads.LEFT_TURN), rows=ROWS)
CENTRE = REAR + 1.461 * direction(HEADING)
# An oncoming car, which is seen on these rows only.
CAR_ROWS = np.arange(20, 90)
CAR_VELOCITY = np.array([-5.0, 0.0])
CAR = np.array([-20.0, 5.25]) + 0.1 * CAR_ROWS[:, None] * CAR_VELOCITY
ISLAND = shapely.box(-60, 20, -50, 30)
SURFACE = shapely.box(-110, -110, 110, 110) - ISLAND


def track(kind, rows, xy, heading, velocity, size):
    values = {"position": np.column_stack([xy, np.zeros(len(rows))]), "velocity": velocity}
    values |= {"length": size[0], "width": size[1], "height": size[2]}
    state = {key: np.zeros((ROWS, {"position": 3, "velocity": 2}.get(key, 1))) for key in values}
    state |= {"heading": np.zeros(ROWS), "valid": np.zeros(ROWS)}
    for key, value in (values | {"heading": heading, "valid": 1.0}).items():
        state[key][rows] = value
    return {"type": kind, "state": state}


def scenario(dataset="nuscenes", name="turn"):
    """For "nuscenes", with the quirks of its older files; for any other, with links but no outlines."""
    old = dataset == "nuscenes"
    ego = REAR if dataset in ("nuscenes", "av2") else CENTRE
    tracks = {
        "ego": track("VEHICLE", np.arange(ROWS), ego, HEADING, 6 * direction(HEADING), (1.73, 4.08, 1.56)),
        "car": track("VEHICLE", CAR_ROWS, CAR, np.pi, CAR_VELOCITY, (4.5, 1.9, 1.6)),
        "cone": track("TRAFFIC_CONE", [3], [[-30.0, -9.0]], 0.0, 0.0, (0.4, 0.4, 0.8)),
    }
    features = {}
    for lane in crossroads.ROAD.lanes:
        features[lane.id] = feature = {"type": "LANE_SURFACE_STREET", "speed_limit_kmh": 100 if old else 36}
        feature["polyline"] = lane.centerline.tolist() if old else lane.centerline.astype(np.float32)
        if not old:
            feature["exit_lanes"] = list(lane.successors)
        elif not lane.is_connector:
            feature["polygon"] = shapely.get_coordinates(lane.polygon)
    if old:
        tracks["car"]["state"]["velocity"][CAR_ROWS[-1]] = 0
        for number, ring in enumerate(shapely.get_rings(SURFACE)):
            features[f"boundary_{number}"] = {
                "type": "ROAD_LINE_SOLID_SINGLE_WHITE",
                "polyline": shapely.get_coordinates(ring),
            }
    metadata = {"dataset": dataset, "sdc_id": "ego", "ts": 0.1 * np.arange(ROWS), "map": "boston-seaport"}
    return {"id": name, "metadata": metadata, "tracks": tracks, "map_features": features}


def write_pickle(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(content))
    return path


def _points(shape):
    return [{"x": x, "y": y, "z": 0.0} for x, y in shapely.get_coordinates(shape).tolist()]


def _write_map(path):
    numbers = {id_: number for number, id_ in enumerate(crossroads.LANES)}
    lanes = [
        {
            "id": numbers[lane.id],
            "lane_type": "VEHICLE",
            "is_intersection": lane.is_connector,
            "left_lane_boundary": _points(shapely.LineString(lane.centerline).offset_curve(1.75)),
            "right_lane_boundary": _points(shapely.LineString(lane.centerline).offset_curve(-1.75)),
            "successors": [*(numbers[id_] for id_ in lane.successors), 9999],  # one lies outside the crop
        }
        for lane in crossroads.ROAD.lanes
    ]
    lanes.append(lanes[0] | {"id": 500, "lane_type": "BIKE"})
    tiles = [shapely.box(-110, -110, 0, 110), shapely.box(0, -110, 110, 110)]
    edges = {f"edge{k}": _points(shapely.LineString([(x, -7), (x, 7)])) for k, x in ((1, -16), (2, -13))}
    layers = {
        "lane_segments": {lane["id"]: lane for lane in lanes},
        "drivable_areas": {k: {"id": k, "area_boundary": _points(tile)} for k, tile in enumerate(tiles)},
        "pedestrian_crossings": {7: {"id": 7, **edges}},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(layers))


def _pose_columns(rows, xy, yaw):
    stamps = 315_973_157_959_879_000 + np.rint(1e8 * np.asarray(rows)).astype(np.int64)
    columns = {"timestamp_ns": stamps, "qw": np.cos(yaw / 2), "qx": 0.0, "qy": 0.0, "qz": np.sin(yaw / 2)}
    return pd.DataFrame(columns | {"tx_m": xy[:, 0], "ty_m": xy[:, 1], "tz_m": 0.0})


def boxes(id_, category, rows, xy, heading):
    """Rows of `annotations.feather`, from poses in the city's frame."""
    local = ((xy - REAR[rows]) @ [1, 1j]) * np.exp(-1j * HEADING[rows])
    table = _pose_columns(rows, np.column_stack([local.real, local.imag]), heading - HEADING[rows])
    return table.assign(track_uuid=id_, category=category, length_m=4.5, width_m=1.9, height_m=1.6)


def write_sensor_log(folder, *more_boxes):
    _write_map(folder / "map" / f"log_map_archive_{folder.name}____PIT_city_1.json")
    dense = np.arange(2 * ROWS - 1) / 2
    x, y, yaw = (np.interp(dense, np.arange(ROWS), column) for column in (*REAR.T, HEADING))
    _pose_columns(dense, np.column_stack([x, y]), yaw).to_feather(folder / "city_SE3_egovehicle.feather")
    post = boxes("post", "BOLLARD", np.arange(ROWS), np.array([-9.0, 9.0]), 0.5)
    table = pd.concat([boxes("car", "REGULAR_VEHICLE", CAR_ROWS, CAR, np.pi), post, *more_boxes])
    table.reset_index(drop=True).to_feather(folder / "annotations.feather")
    return folder


def write_forecasting_log(folder):
    def states(id_, kind, rows, xy, heading, velocity):
        (x, y), (vx, vy) = xy.T, velocity.T
        columns = {"position_x": x, "position_y": y, "heading": heading, "velocity_x": vx, "velocity_y": vy}
        return pd.DataFrame({"track_id": id_, "object_type": kind, "timestep": rows, **columns})

    _write_map(folder / f"log_map_archive_{folder.name}.json")
    ego = states("AV", "vehicle", np.arange(ROWS), REAR, HEADING, 6 * direction(HEADING))
    table = pd.concat([states("17", "bus", CAR_ROWS, CAR, np.pi, CAR_VELOCITY), ego], ignore_index=True)
    table.assign(scenario_id=folder.name, city="austin").to_parquet(
        folder / f"scenario_{folder.name}.parquet"
    )
    return folder / f"scenario_{folder.name}.parquet"
