"""Small hand-built scenes and episodes, for the benchmark's worked cases."""

import numpy as np
import shapely

from odyssey_jax.scene.types import ActorKind, EgoLog, Lane, RoadMap, Route, Scene, SDEdge, Track

from .actors import BOX
from .ego import REAR_TO_CENTRE
from .episode import Episode
from .geometry import DT, HANDOFF, Polyline, unit


def along(*waypoints, step=1.0):
    """Points `step` apart on a polyline, and its end."""
    line = Polyline(waypoints)
    return line.at(np.append(np.arange(0.0, line.length - 1e-9, step), line.length))


def lane(id_, *waypoints, width=3.4, **facts):
    polygon = shapely.LineString(waypoints).buffer(width / 2, cap_style="flat")
    return Lane(id=id_, centerline=along(*waypoints), polygon=polygon, **{"roadblock": "road", **facts})


def actor(id_, xy, *, first_row=0, kind=ActorKind.VEHICLE, heading=0.0, **facts):
    """A 4.5 x 2 m track through `xy`, one point a row."""
    xy = np.asarray(xy, dtype=float)
    return Track(
        id=id_,
        kind=kind,
        rows=first_row + np.arange(len(xy)),
        xy=xy,
        heading=np.full(len(xy), heading),
        velocity=np.gradient(xy, DT, axis=0),
        size=np.tile([4.5, 2.0, 1.5], (len(xy), 1)),
        **facts,
    )


def scene(
    centres, *, lanes=(), areas=(), tracks=(), signals=(), graph=None, edges=(0,), roadblocks=("road",)
):
    """A log through `centres`, heading along +x. By default the SD graph is one road along that log."""
    ends = np.array([centres[0] - [REAR_TO_CENTRE, 0], centres[-1] + [100, 0]])
    graph = graph or (SDEdge(xy=ends, start=0, end=1),)
    return Scene(
        name="staged",
        ego=EgoLog(xy=centres, heading=np.zeros(len(centres)), velocity=np.gradient(centres, DT, axis=0)),
        tracks=tuple(tracks),
        road=RoadMap(lanes=tuple(lanes), areas=tuple(areas)),
        signals=tuple(signals),
        sd_graph=graph,
        route=Route(xy=along(*np.vstack([graph[e].xy for e in edges])), edges=edges, roadblocks=roadblocks),
    )


def boxes(*actors):
    """Scored boxes, each given as (track, kind, centre, speed): 4 x 2 m and heading along +x."""
    return np.array([(n, str(n), kind, xy, 0, 4, 2, (speed, 0)) for n, kind, xy, speed in actors], dtype=BOX)


def episode(rear, *, heading=0.0, speed=5.0, actors=None, lights=None, reason="time_limit"):
    """An episode with these rear-axle positions, one a tick from the hand-off on."""
    ego = np.zeros((HANDOFF + len(rear), 6))
    ego[HANDOFF:, :2], ego[:, 2], ego[:, 3] = rear, heading, speed
    return Episode(
        steps=len(ego) - 1,
        term_reason=reason,
        ego=ego,
        yaw_rate=np.zeros(len(ego)),
        section_open_ticks=np.array([1]),
        actors=[boxes()] * HANDOFF + (actors or [boxes()] * len(rear)),
        lights=[{}] * HANDOFF + (lights or [{}] * len(rear)),
        dropped=frozenset(),
    )


def rear_of(centres, heading=0.0):
    return np.asarray(centres, dtype=float) - REAR_TO_CENTRE * unit(heading)


def straight_plan(speed):
    return np.arange(1, 9)[:, None] * [0.5 * speed, 0, 0]
