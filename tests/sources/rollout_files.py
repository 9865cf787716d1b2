"""Write an episode of the plain reference as the official release records a run."""

import csv
import json

import numpy as np
import shapely

from odyssey_jax.scene.types import AreaKind, Light
from tests.reference.ego import logged_poses
from tests.sources.nuplan_files import CITY
from tests.sources.odyssey_files import TYPES

COLUMNS = """scene react steps term_reason RouteDS RC P_SD P_col P_off P_TL P_PLC PLCA PLCS Eff Comf
collision_count tl_violation_count plc_stops plc_reached plc_pass plc_late plc_fail""".split()  # noqa: SIM905
CODES = ["MISSING", "UNKNOWN", "GREEN", "YELLOW", "RED"]
LAYERS = {
    AreaKind.ROADBLOCK: "ROADBLOCK",
    AreaKind.INTERSECTION: "INTERSECTION",
    AreaKind.CARPARK: "CARPARK_AREA",
}


def packed_map(scene, route_lanes):
    shapes = [(area, LAYERS[area.kind]) for area in scene.road.areas if area.kind in LAYERS]
    shapes += [(lane, "LANE_CONNECTOR" if lane.is_connector else "LANE") for lane in scene.road.lanes]
    return {
        "tokens": [part.id for part, _ in shapes],
        "types": [layer for _, layer in shapes],
        "wkb": [part.polygon.wkb_hex for part, _ in shapes],
        "lane_ids": [lane.id for lane in route_lanes],
        "lane_graph": {
            lane.id: {
                "rb": lane.roadblock,
                "type": "LANE_SURFACE_UNSTRUCTURE" if lane.is_connector else "LANE_SURFACE_STREET",
                "polygon": shapely.get_coordinates(lane.polygon).round(2),
                "polyline": lane.centerline.round(2),
                "exit": lane.successors,
            }
            for lane in route_lanes
        },
    }


def packed_lights(episode, route_lanes):
    lit = sorted((lane for lane in route_lanes if lane.id in episode.lights[0]), key=lambda lane: lane.id)
    states = np.array(
        [[CODES.index(Light(now[lane.id]).name) for lane in lit] for now in episode.lights[15:]]
    )
    return {
        "signal_code_table": CODES,
        "scene_frame_stride": 1,
        "connector_ids": [lane.id for lane in lit],
        "connector_paths": {lane.id: lane.centerline for lane in lit},
        "signal_states": states,
        "signal_source_rows": np.where(states == 1, -1, 7),
        "signal_held": np.zeros_like(states, bool),
        "signal_patched": np.zeros_like(states, bool),
    }


def driving_inputs(scene, episode):
    route, graph = scene.route, scene.sd_graph
    route_lanes = [lane for block in route.roadblocks for lane in scene.road.lanes if lane.roadblock == block]
    fields = {"geom": "xy", "u": "start", "v": "end", "twin": "twin", "hw": "highway"}
    return {
        "sim_dt": 0.1,
        "term_reason": episode.term_reason,
        "rules": {"tl_set": "tlc_timetable", "lane": "plc"},
        "actors": [
            [
                [
                    b["id"],
                    TYPES[b["kind"]],
                    *b["xy"],
                    b["heading"],
                    b["length"],
                    b["width"],
                    1.5,
                    *b["velocity"],
                ]
                for b in boxes
            ]
            for boxes in episode.actors[15:]
        ],
        "map": packed_map(scene, route_lanes),
        "tlc": packed_lights(episode, route_lanes),
        "rc": {
            "route": route.xy,
            "gt": logged_poses(scene.ego)[::5, :2],
            "edges": route.edges,
            "graph": {key: [getattr(edge, field) for edge in graph] for key, field in fields.items()},
        },
    }


def write_rollout(folder, scene, episode, *, row=None, edit=lambda inputs: None):
    """Write `rollout_trajectory.npz`, and the result row beside it if one is given."""
    inputs = driving_inputs(scene, episode)
    edit(inputs)
    x, y, heading, speed, accel, _ = episode.ego[15:].T
    states = np.column_stack([x, y, heading, speed, -1.461 * episode.yaw_rate[15:], accel])
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(
        folder / "rollout_trajectory.npz",
        scene=scene.name,
        map_location=CITY,
        driving_inputs_json=json.dumps(inputs, default=lambda value: value.tolist()),
        ds_states=np.pad(states, ((0, 0), (0, 5))),
        ds_sim_steps=np.arange(15, episode.steps + 1),
        route_roadblock_ids=np.array(scene.route.roadblocks, dtype=object),
        expert_heading=scene.ego.heading[15::5],
        agent_source_mode=np.array([["idm" if episode.traffic == "r" else "replay", "unknown"]]),
    )
    if row is not None:
        with (folder / f"routeds_{episode.traffic.upper()}.csv").open("w", newline="") as stream:
            cells = [
                f"{v:.5f}".replace("nan", "") if isinstance(v, float) else v for v in map(row.get, COLUMNS)
            ]
            csv.writer(stream).writerows([COLUMNS, cells])
    return folder / "rollout_trajectory.npz"
