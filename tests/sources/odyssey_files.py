"""Write a Scene, already in UTM, as the official benchmark publishes its scenes and its release's data."""

import json
import pickle

import numpy as np
import shapely

from odyssey_jax.scene.types import Control, Light
from tests.sources.nuplan_files import CITY, START_US, TO_DEGREES, frame_token

TYPES = ("VEHICLE", "PEDESTRIAN", "BICYCLE", "TRAFFIC_CONE", "BARRIER", "CZONE_SIGN", "GENERIC_OBJECT")
TOKEN = frame_token(0).hex()
DECOY_EDGES = 3  # the snapshot's first ways are not roads of the scene, and take this many edge ids
TIMETABLES = "OdysseyBenchmark/data/tlc_timetable"


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def overpass(scene):
    """The scene's two-way roads as an Overpass answer, in which edge `i` gets the id `i + DECOY_EDGES`."""
    far = scene.ego.xy[0] + 3000
    places = {1: far, 2: far + 50, 3: far - 50, 4: far + 50.1}
    ways = [
        ([1, 2], {"highway": "footway"}),  # two edges: there is no filter on class
        ([1, 3, 999], {"highway": "primary"}),  # none: a node is missing
        ([2, 4], {"highway": "primary"}),  # none: under 0.5 m
        ([1, 3], {"highway": "motorway_link"}),  # one
    ]
    for index, edge in list(enumerate(scene.sd_graph))[::2]:
        inner = [10**10 + 1000 * index + k for k in range(len(edge.xy) - 2)]
        nodes = [1000 + int(edge.start), *inner, 1000 + int(edge.end)]
        places |= dict(zip(nodes, edge.xy, strict=True))
        ways.append((nodes, {"highway": edge.highway}))
    lon, lat = np.round(TO_DEGREES(*np.array(list(places.values())).T), 7).tolist()
    elements = [{"type": "way", "id": 9000 - i, "nodes": n, "tags": tags} for i, (n, tags) in enumerate(ways)]
    elements += [
        {"type": "node", "id": i, "lon": x, "lat": y} for i, x, y in zip(places, lon, lat, strict=True)
    ]
    return {"elements": elements}


def signalled_roadblocks(scene):
    """{roadblock on the route: its connectors that have a signal}"""
    lit = {signal.connector for signal in scene.signals}
    found = {
        block: [lane.id for lane in scene.road.lanes if lane.roadblock == block and lane.id in lit]
        for block in scene.route.roadblocks
    }
    return {block: connectors for block, connectors in found.items() if connectors}


def write_release(root, scene, name, *, patches=None, unshowable=()):
    """Every signal on the route is designated. `patches` is {roadblock: [[first row, last row, colour]]}."""
    write_json(root / f"OdysseyZoo/sdroute/assets/osm_raw_{CITY}.json", overpass(scene))
    signals = [{"roadblock": b, "connectors": ids} for b, ids in signalled_roadblocks(scene).items()]
    designated = [
        s
        | {
            "scene": name,
            "showable": {colour: {"showable": s["roadblock"] not in unshowable} for colour in "RG"},
        }
        for s in signals
    ]
    spans = [
        s | {"patches": [[*p, "camera", {}] for p in (patches or {}).get(s["roadblock"], [])]}
        for s in signals
    ]
    folder = root / TIMETABLES
    write_json(folder / "tlc_timetable_set.json", {"schema": "tlc_timetable_set/1", "scenes": {name: {}}})
    write_json(folder / "designated.json", {"schema": "tl_signal_patch_designated/1", "signals": designated})
    write_json(folder / f"{name}.json", {"schema": "tl_signal_patch/1", "scene": name, "signals": spans})
    return root


def scenario_of(scene, name):
    """The dict in `scenario.pkl`. The lanes' neighbour lists are wrong, as in the published files."""
    rows, origin = scene.rows, scene.ego.xy[0]

    def track(kind, valid, xy, heading, velocity, size, **metadata):
        state = {
            "position": np.column_stack([xy - origin, 0 * heading]),
            "heading": heading,
            "velocity": velocity,
            "valid": np.ones(len(valid)),
            **{side: size[:, [column]] for column, side in enumerate(("length", "width", "height"))},
        }
        dense = {key: np.zeros((rows, *values.shape[1:])) for key, values in state.items()}
        for key, values in state.items():
            dense[key][valid] = values
        return {"type": kind, "state": dense, "metadata": {"type": kind, **metadata}}

    ego, body = scene.ego, np.tile([5.176, 2.297, 1.777], (rows, 1))
    tracks = {"ego": track("VEHICLE", np.arange(rows), ego.xy, ego.heading, ego.velocity, body)}
    for t in scene.tracks:
        mode = {} if t.control == Control.AUTO else {"control_mode": t.control.name.lower()}
        tracks[t.id] = track(TYPES[t.kind], t.rows, t.xy, t.heading, t.velocity, t.size, **mode)
    colours = [f"TRAFFIC_LIGHT_{light.name}".replace("YELLOW", "GREEN") for light in Light]
    rear = ego.xy - 1.461 * np.column_stack([np.cos(ego.heading), np.sin(ego.heading)])
    commands = np.full(rows, 3) if ego.command is None else ego.command
    return {
        "id": name,
        "map": "2021.06.06.17.20.00_veh-35_01008_01518",  # the log, not the city
        "log_length": rows,
        "sample_rate": 2,
        "sdc_id": "ego",
        "object_track": tracks,
        "dynamic_map_states": {
            f"light{index}": {
                "type": "TRAFFIC_LIGHT",
                "traffic_light_lane": int(signal.connector),
                "traffic_light_position": (signal.xy - origin).tolist(),
                "state": {"traffic_light_state": [colours[state] for state in signal.state]},
            }
            for index, signal in enumerate(scene.signals)
        },
        "map_features": {
            lane.id: {
                "type": "LANE_SURFACE_UNSTRUCTURE" if lane.is_connector else "LANE_SURFACE_STREET",
                "polyline": lane.centerline - origin,
                "polygon": shapely.get_coordinates(lane.polygon) - origin,
                "exit_lanes": [*lane.successors, "outside"],
                "left_neighbor": [lane.id],
                "right_neighbor": [lane.id, "outside"],
            }
            for lane in scene.road.lanes
        },
        "metadata": {
            "old_origin_in_current_coordinate": -origin,
            "nuplan_map_location": CITY,
            "nuplan_lidar_pc_tokens": [frame_token(2 * row).hex() for row in range(rows)],
            "omnire_timestamps_us": START_US + 100_000 * np.arange(rows),
            "actor_pose_source": "checkpoint",
            "openscene_data_infos_dict": {
                frame_token(2 * row).hex(): {
                    "driving_command": np.eye(4, dtype=int)[command],
                    "ego2global_translation": np.append(rear[row], 0.0),
                }
                for row, command in enumerate(commands)
            },
        },
    }


def write_published(root, scene, name, *, heads=None):
    """Write the scene's folder, without the files that only cameras need, and add it to `scenes.csv`."""
    folder = root / name
    write_json(
        folder / "tl_control.json", {"schema": "tl_control/1", "scene_id": name, "connectors": heads or {}}
    )
    write_scenario(folder, scenario_of(scene, name))
    write_route(folder, scene.route.xy, np.add(scene.route.edges, DECOY_EDGES))
    table = root / "scenes.csv"
    table.write_text(
        (table.read_text() if table.exists() else "scene,token,city\n") + f"{name},{TOKEN},{CITY}\n"
    )
    return folder


def write_scenario(folder, scenario, *, protocol=4):
    (folder / "scenario.pkl").write_bytes(pickle.dumps({scenario["id"]: scenario}, protocol))


def write_route(folder, xy, edges, *, city=CITY):
    arcs = np.r_[0, np.cumsum(np.hypot(*np.diff(xy, axis=0).T))]
    labels = {"map_location": city, "verdict": "ok", "src_tokens": [TOKEN]}
    np.savez(folder / "route.npz", route_xy=xy, route_s=arcs, sd_edges=edges, **labels)
