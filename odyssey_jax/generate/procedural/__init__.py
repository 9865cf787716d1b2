"""Seeded scenes in closed form, for tests and benchmarks. Their actors react to nothing."""

import numpy as np

from odyssey_jax.generate.procedural.actors import random_actors
from odyssey_jax.generate.procedural.drive import CRUISE_MPS, ego_log, random_drive
from odyssey_jax.generate.procedural.streets import LINK_M, Layout, Streets, build_streets, random_layout
from odyssey_jax.geometry.polyline import arc_lengths, point_at, project, without_repeats
from odyssey_jax.rules import DT
from odyssey_jax.scene.types import EgoLog, Route, Scene, Signal

ROUTE_BEHIND_M, ROUTE_AHEAD_M = 10.0, 100.0  # how far the route runs past the two ends of the log


def procedural_scene(seed: int, *, rows: int = 1000, live_actors: int = 80) -> Scene:
    """A drive through a chain of junctions, with turn lanes, lights, curves and traffic.

    The logged ego stays on the road, obeys the lights, changes lanes in good time and touches
    nobody. About `live_actors` actors are present on an average tick of that drive.

    >>> procedural_scene(0, rows=200, live_actors=10).rows
    200
    """
    rng = np.random.default_rng(seed)
    layout = random_layout(rng, junctions=4 + int(rows * DT * CRUISE_MPS[1] / LINK_M[0]))
    drive = random_drive(rng, layout, rows)
    # The map ends with the road on which the route does.
    used = int(np.searchsorted(drive.entries, drive.arc[-1] + ROUTE_AHEAD_M))
    layout = Layout(layout.roads[: used + 1], layout.junctions[:used])
    streets, ego = build_streets(layout), ego_log(drive.path, drive.arc)
    return Scene(
        name=f"procedural-{seed:04d}",
        ego=ego,
        tracks=random_actors(rng, layout, streets, drive, ego, live=live_actors),
        road=streets.road,
        signals=tuple(
            Signal(connector=lane.id, xy=lane.centerline[0], state=drive.lights(*streets.phases[lane.id]))
            for lane in streets.road.lanes
            if lane.signalled
        ),
        sd_graph=streets.sd_graph,
        route=_route(streets, ego),
        provenance={"source": "procedural", "seed": int(seed)},
    )


def _route(streets: Streets, ego: EgoLog) -> Route:
    line = without_repeats(np.vstack([streets.sd_graph[edge].xy for edge in streets.route_edges]))
    (first, last), _ = project(line, ego.xy[[0, -1]])
    end = min(last + ROUTE_AHEAD_M, arc_lengths(line)[-1])
    return Route(
        xy=point_at(line, np.arange(first - ROUTE_BEHIND_M, end)),
        edges=streets.route_edges,
        roadblocks=streets.route_roadblocks,
    )
