"""Make a Scene from what a source holds: the one way in, shared by every importer and generator."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from odyssey_jax.errors import InputError
from odyssey_jax.geometry.path_matching import SAMPLE_M
from odyssey_jax.geometry.polyline import arc_lengths
from odyssey_jax.rules import COARSE_STRIDE, WARMUP_TICKS
from odyssey_jax.scene.completion import complete_map
from odyssey_jax.scene.route_roadblocks import with_parallel_roadblocks
from odyssey_jax.scene.routing import rear_axle, route_from_log, with_driven_roads
from odyssey_jax.scene.sd_graph import derive_sd_graph
from odyssey_jax.scene.types import AreaKind, EgoLog, RoadMap, Route, Scene, SDEdge, Signal, Track
from odyssey_jax.scene.validation import validate, validate_source

# How far a drive may lie from its SD road before that road counts as missing.
DERIVED_REACH_M = 10.0  # three lanes from the middle of a carriageway
GIVEN_REACH_M = 25.0  # OpenStreetMap lies up to 17 m off some nuScenes logs; episodes end at 30 m
OFF_LANES_SHARE = 0.05  # of the drive; more is worth a warning


def assemble(
    *,
    name: str,
    ego: EgoLog,
    tracks: Iterable[Track],
    road: RoadMap,
    signals: Iterable[Signal] = (),
    sd_graph: Sequence[SDEdge] | None = None,
    provenance: Mapping[str, Any],
    tags: Iterable[str] = (),
) -> Scene:
    """Complete the map, derive an SD graph unless one is given, build the route from the log, and validate.

    What was derived, and what a user should know, is appended to the provenance's "derived" and "warnings".
    """
    scene = Scene(
        name=name,
        ego=ego,
        tracks=tuple(tracks),
        road=road,
        signals=tuple(signals),
        sd_graph=() if sd_graph is None else tuple(sd_graph),
        route=Route(xy=np.zeros((0, 2)), edges=(), roadblocks=()),
        tags=tuple(tags),
        provenance=provenance,
    )
    validate_source(scene)
    road, completed = complete_map(road, signals=scene.signals)
    try:
        graph, added_m = with_driven_roads(
            ego,
            derive_sd_graph(road) if sd_graph is None else sd_graph,
            reach_m=DERIVED_REACH_M if sd_graph is None else GIVEN_REACH_M,
        )
        route = route_from_log(ego, road, graph)
    except InputError as error:
        raise InputError(f"scene {name!r}: {error}") from None
    if "roadblocks" in completed:
        route = replace(route, roadblocks=with_parallel_roadblocks(route.roadblocks, ego, road))

    notes = {
        "derived": [*completed, *(["sd_graph"] if sd_graph is None else []), "route"],
        "warnings": _warnings(ego, road, added_m),
    }
    noted = {key: list(dict.fromkeys([*provenance.get(key, ()), *new])) for key, new in notes.items()}
    scene = replace(scene, road=road, sd_graph=graph, route=route, provenance={**provenance, **noted})
    validate(scene)
    return scene


def _warnings(ego: EgoLog, road: RoadMap, added_m: float) -> Iterator[str]:
    moved_m = arc_lengths(rear_axle(ego)[WARMUP_TICKS::COARSE_STRIDE])[-1]
    if moved_m < SAMPLE_M:
        yield (
            f"the ego stands still ({moved_m:.1f} m after the warm-up), so there is no route to complete "
            "and following the log scores 0"
        )
    if added_m > 0:
        yield f"{added_m:.0f} m of the drive follow no road of the SD graph; an edge was added there"
    junctions = [area for area in road.areas if area.kind == AreaKind.INTERSECTION]
    index = shapely.STRtree([*(lane.polygon for lane in road.lanes), *(area.polygon for area in junctions)])
    steps = np.diff(arc_lengths(ego.xy), prepend=0.0)
    off_m = np.delete(steps, index.query(shapely.points(ego.xy), "intersects")[0]).sum()
    if off_m > OFF_LANES_SHARE * steps.sum():
        yield f"{off_m:.0f} of {steps.sum():.0f} m of the drive lie in no lane, which counts as off the road"
