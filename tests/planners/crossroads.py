"""A staged crossroads. Three lanes run east to x = 0, and only the leftmost one turns north."""

from dataclasses import replace

import numpy as np
import shapely

from odyssey_jax.geometry.polyline import arc_lengths, point_at
from odyssey_jax.rules import DT
from odyssey_jax.scene.types import Area, AreaKind, EgoLog, Light, RoadMap, Route, Scene, SDEdge, Signal
from tests.reference.staging import along, lane

WIDTH, RADIUS, ROWS = 3.7, 12.0, 250
ORIGIN = np.array([330_000.0, 4_690_000.0])  # far from zero, as UTM is
_ANGLES = np.linspace(0, np.pi / 2, 19)
TURN = RADIUS * np.column_stack([np.sin(_ANGLES), 1 - np.cos(_ANGLES)])
CENTRE = (RADIUS, -WIDTH)


def _road():
    facts = {"width": WIDTH + 0.02, "speed_limit_mps": 10.0}
    inside = {"is_connector": True, "intersection": "junction", "signalled": True, **facts}
    lanes = [
        lane("turn", *TURN, roadblock="left", successors=("north",), **inside),
        lane("north", TURN[-1], (RADIUS, 150), roadblock="north", **facts),
    ]
    for number in range(3):
        y = -WIDTH * number
        exits = (f"on{number}",) if number else ("on0", "turn")
        lanes += [
            lane(f"west{number}", (-160, y), (0, y), roadblock="west", successors=exits, **facts),
            lane(f"on{number}", (0, y), (24, y), roadblock="on", successors=(f"east{number}",), **inside),
            lane(f"east{number}", (24, y), (160, y), roadblock="east", **facts),
        ]
    areas = [Area(id="junction", kind=AreaKind.INTERSECTION, polygon=shapely.box(-0.1, -12, 24.1, 12.1))]
    for block in ("west", "east", "north", "on", "left"):
        kind = AreaKind.ROADBLOCK_CONNECTOR if block in ("on", "left") else AreaKind.ROADBLOCK
        outline = shapely.union_all([one.polygon for one in lanes if one.roadblock == block])
        areas.append(Area(id=block, kind=kind, polygon=outline))
    return RoadMap(lanes=tuple(lanes), areas=tuple(areas))


def crossroads(name="crossroads", *, turns=False, start_lane=0, tracks=(), lights=((0, Light.GREEN),)):
    """The log starts at x = -120 and keeps 8 m/s. `lights` are the rows at which all lights change."""
    y = -WIDTH * start_lane
    way = [(-120, y), (-100, y), (-40, 0), *TURN, (RADIUS, 150)] if turns else [(-120, y), (160, y)]
    xy = point_at(np.array(way, float), 8 * DT * np.arange(ROWS))
    assert arc_lengths(xy)[-1] > 190
    velocity = np.gradient(xy, DT, axis=0)
    state = np.zeros(ROWS, int)
    for row, light in lights:
        state[row:] = light
    ends = [((-160, -WIDTH), CENTRE, 0, 1), (CENTRE, (160, -WIDTH), 1, 2), (CENTRE, (RADIUS, 150), 1, 3)]
    graph = tuple(SDEdge(xy=along(a, b), start=start, end=end) for a, b, start, end in ends)
    edges, road = (0, 1 + turns), _road()
    return _moved(
        Scene(
            name=name,
            ego=EgoLog(xy=xy, heading=np.arctan2(velocity[:, 1], velocity[:, 0]), velocity=velocity),
            tracks=tuple(tracks),
            road=road,
            signals=tuple(
                Signal(connector=one.id, xy=one.centerline[0], state=state)
                for one in road.lanes
                if one.signalled and one.id != "on2"  # the log never saw this one
            ),
            sd_graph=graph,
            route=Route(
                xy=along(ends[0][0], CENTRE, ends[edges[1]][1]),
                edges=edges,
                roadblocks=("west", "left", "north") if turns else ("west", "on", "east"),
            ),
        )
    )


def _moved(scene):
    def shifted(part, field="xy"):
        part = replace(part, **{field: getattr(part, field) + ORIGIN})
        return outlined(part) if field == "centerline" else part

    def outlined(part):
        return replace(part, polygon=shapely.transform(part.polygon, lambda xy: xy + ORIGIN))

    return replace(
        scene,
        ego=shifted(scene.ego),
        tracks=tuple(map(shifted, scene.tracks)),
        road=RoadMap(
            lanes=tuple(shifted(one, "centerline") for one in scene.road.lanes),
            areas=tuple(map(outlined, scene.road.areas)),
        ),
        signals=tuple(map(shifted, scene.signals)),
        sd_graph=tuple(map(shifted, scene.sd_graph)),
        route=shifted(scene.route),
    )
