"""The scenes of `pdm_scenes.npz` as Scenes, so that the public call can score them."""

import numpy as np
import shapely

from odyssey_jax.geometry.polyline import direction
from odyssey_jax.scene.types import (
    ActorKind,
    Area,
    AreaKind,
    EgoLog,
    Lane,
    Light,
    RoadMap,
    Route,
    Scene,
    SDEdge,
    Signal,
    Track,
)

NOW, ROWS = 15, 66
AREA_KINDS = {0: AreaKind.ROADBLOCK, 3: AreaKind.INTERSECTION, 4: AreaKind.CARPARK}


def road_map(case, number):
    """A lane belongs to the roadblock before it, and each connector is a roadblock connector of its own."""
    lanes, areas, block = [], [], None
    for slot, layer in enumerate(case["poly_layer"][number]):
        if layer < 0:
            continue
        polygon = shapely.Polygon(
            case["poly_xy"][number, slot, : case["poly_count"][number, slot]].astype(float)
        )
        if layer in (0, 2):
            block = f"block-{slot}"
        if layer in AREA_KINDS:
            areas.append(Area(id=f"block-{slot}", kind=AREA_KINDS[layer], polygon=polygon))
            continue
        if layer == 2:
            areas.append(Area(id=block, kind=AreaKind.ROADBLOCK_CONNECTOR, polygon=polygon))
        lane = Lane(
            id=str(slot),
            centerline=case["lane_xy"][number, slot, : case["lane_count"][number, slot]].astype(float),
            polygon=polygon,
            is_connector=bool(layer == 2),
            roadblock=block,
            successors=tuple(str(one) for one in case["lane_next"][number, slot] if one >= 0),
            speed_limit_mps=float(case["lane_speed_limit"][number, slot]) or None,
        )
        lanes.append(lane)
    return RoadMap(lanes=tuple(lanes), areas=tuple(areas))


def ego_log(past, plan):
    x, y, heading = past[-1, :3]
    ahead = [x, y] + plan[:, :1] * direction(heading) + plan[:, 1:2] * direction(heading + np.pi / 2)
    poses = np.vstack([past[:, :3], np.column_stack([ahead, heading + plan[:, 2]])])
    poses[:, 2] = np.unwrap(poses[:, 2])
    x, y, heading = (np.interp(np.arange(ROWS), 5 * np.arange(len(poses)), values) for values in poses.T)
    centre = np.column_stack([x, y]) + 1.461 * direction(heading)
    return EgoLog(xy=centre, heading=heading, velocity=np.gradient(centre, 0.1, axis=0))


def tracks(case, index):
    for slot in np.flatnonzero((case["actor_type"][index] >= 0) & case["actor_valid"][index].any(axis=1)):
        steps = np.flatnonzero(case["actor_valid"][index, slot])
        state = case["actor_state"][index, slot, steps].astype(float)
        yield Track(
            id=str(slot),
            kind=ActorKind(case["actor_type"][index, slot]),
            rows=NOW + steps,
            xy=state[:, :2],
            heading=state[:, 2],
            velocity=state[:, 3:],
            size=np.tile([*case["actor_size"][index, slot].astype(float), 1.5], (len(steps), 1)),
        )


def scenes_of(case):
    maps = [road_map(case, number) for number in range(len(case["poly_layer"]))]
    for index, number in enumerate(case["map_index"]):
        road, past = maps[number], case["ego_past"][index].astype(float)
        past[-1] = case["ego_state"][index, :7]
        lanes = {lane.id: lane for lane in road.lanes if case["on_route"][index, int(lane.id)]}
        chain = [
            lane for name, lane in lanes.items() if not any(name in one.successors for one in lanes.values())
        ]
        for lane in chain:
            chain += [lanes[name] for name in lane.successors if name in lanes]
        blocks = tuple(dict.fromkeys(lane.roadblock for lane in chain))
        red = case["red"][index][np.clip(np.arange(ROWS) - NOW, 0, 40)]
        line = chain[0].centerline
        facts = {
            "motion": past[:, 3:].tolist(),
            "times_us": [0, 500_000, 1_000_000, 1_500_000],
            "roadblocks": list(blocks),
        }
        yield Scene(
            name=f"golden-{index}",
            ego=ego_log(past, case["plan"][index, 0].astype(float)),
            tracks=tuple(tracks(case, index)),
            road=road,
            signals=tuple(
                Signal(connector=str(slot), xy=None, state=np.where(red[:, slot], Light.RED, Light.GREEN))
                for slot in np.flatnonzero(red.any(axis=0))
            ),
            sd_graph=(SDEdge(xy=line, start=0, end=1),),
            route=Route(xy=line, edges=(0,), roadblocks=blocks),
            provenance={"source": "golden", "navsim": facts},
        )
