"""A staged road: straight, a bend to the left, straight again, and a junction with a light."""

import numpy as np
import shapely

from odyssey_jax.geometry.polyline import arc_lengths, point_at
from odyssey_jax.rules import DT
from odyssey_jax.scene.types import Area, AreaKind, EgoLog, Light, RoadMap, Route, Scene, SDEdge, Signal
from tests.reference.staging import lane

ORIGIN = np.array([330_000.0, 4_690_000.0])
WIDTH_M, SPEED_MPS = 3.6, 7.0
START_M, STOP_LINE_M, JUNCTION_M, END_M = 20.0, 130.0, 20.0, 220.0
BEND_M = 35.0, 85.0


def centre_line(radius_m=50.0):
    arc = np.arange(0.0, END_M)
    heading = (arc.clip(*BEND_M) - BEND_M[0]) / radius_m
    return ORIGIN + np.cumsum(np.column_stack([np.cos(heading), np.sin(heading)]), axis=0)


def bend(name="bend", *, radius_m=50.0, rows=220, green_from=200, tracks=()):
    """The log keeps its speed whatever the light shows."""
    line = centre_line(radius_m)
    stop, beyond = int(STOP_LINE_M), int(STOP_LINE_M + JUNCTION_M)
    inside = {"is_connector": True, "intersection": "junction", "signalled": True}
    lanes = (
        lane("in", *line[: stop + 1], width=WIDTH_M, roadblock="in", successors=("across",)),
        lane(
            "across",
            *line[stop : beyond + 1],
            width=WIDTH_M,
            roadblock="across",
            successors=("out",),
            **inside,
        ),
        lane("out", *line[beyond:], width=WIDTH_M, roadblock="out"),
    )
    kinds = AreaKind.ROADBLOCK, AreaKind.ROADBLOCK_CONNECTOR, AreaKind.ROADBLOCK
    areas = [Area(id=one.id, kind=kind, polygon=one.polygon) for one, kind in zip(lanes, kinds, strict=True)]
    junction = shapely.LineString(lanes[1].centerline).buffer(8, cap_style="flat")
    xy = point_at(line, START_M + SPEED_MPS * DT * np.arange(rows))
    velocity = np.gradient(xy, DT, axis=0)
    assert arc_lengths(xy)[-1] + START_M < END_M
    return Scene(
        name=name,
        ego=EgoLog(xy=xy, heading=np.arctan2(velocity[:, 1], velocity[:, 0]), velocity=velocity),
        tracks=tuple(tracks),
        road=RoadMap(
            lanes=lanes, areas=(*areas, Area(id="junction", kind=AreaKind.INTERSECTION, polygon=junction))
        ),
        signals=(
            Signal(
                connector="across",
                xy=line[stop],
                state=np.where(np.arange(rows) < green_from, Light.RED, Light.GREEN),
            ),
        ),
        sd_graph=(SDEdge(xy=line, start=0, end=1),),
        route=Route(xy=line, edges=(0,), roadblocks=("in", "across", "out")),
    )
