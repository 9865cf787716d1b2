"""Make a Scene from what a source holds: the one way in, shared by every importer and generator."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from odyssey_jax.errors import InputError
from odyssey_jax.rules import Rules
from odyssey_jax.scene.completion import complete_map
from odyssey_jax.scene.levels import OTHER_LEVEL, Heights, with_levels
from odyssey_jax.scene.log_infractions import log_infractions
from odyssey_jax.scene.route_end import arrivable_route
from odyssey_jax.scene.route_roadblocks import with_parallel_roadblocks
from odyssey_jax.scene.routing import with_driven_roads
from odyssey_jax.scene.sd_graph import derive_sd_graph
from odyssey_jax.scene.span import standstill
from odyssey_jax.scene.types import ActorKind, EgoLog, RoadMap, Route, Scene, SDEdge, Signal, Track
from odyssey_jax.scene.validation import validate, validate_source
from odyssey_jax.scene.velocities import velocity_warning

# How far a drive may lie from its SD road before that road counts as missing.
DERIVED_REACH_M = 10.0  # three lanes from the middle of a carriageway
GIVEN_REACH_M = 25.0  # OpenStreetMap lies up to 17 m off some nuScenes logs; episodes end at 30 m
MAX_INFRACTIONS = 8  # that get a warning each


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
    heights: Heights | None = None,
    recorded: bool = True,
) -> Scene:
    """Complete the map, derive an SD graph unless one is given, build the route from the log, and validate.

    What was derived, and what a user should know, is appended to the provenance's "derived" and "warnings".
    A drive that was not `recorded` only shows the route's way, so nothing is said of its score.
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
    if heights is not None:
        scene = with_levels(scene, heights)
    road, completed = complete_map(road, signals=scene.signals)
    try:
        graph, added_m = with_driven_roads(
            ego,
            derive_sd_graph(road) if sd_graph is None else sd_graph,
            reach_m=DERIVED_REACH_M if sd_graph is None else GIVEN_REACH_M,
        )
        graph, route, redrawn = arrivable_route(ego, road, graph)
    except InputError as error:
        raise InputError(f"scene {name!r}: {error}") from None
    if "roadblocks" in completed:
        route = replace(route, roadblocks=with_parallel_roadblocks(route.roadblocks, ego, road))

    derived = [*completed, *["sd_graph"] * (sd_graph is None), "route", *["route_end"] * redrawn]
    scene = replace(scene, road=road, sd_graph=graph, route=route)
    validate(scene)
    return noted(scene, derived=derived, warnings=_warnings(scene, added_m) if recorded else ())


def _warnings(scene: Scene, added_m: float) -> Iterator[str]:
    if stands := standstill(scene.ego):
        yield f"{stands}, so `odyssey eval` and training leave the scene out"
    if added_m > 0:
        yield f"{added_m:.0f} m of the drive follow no road of the SD graph; an edge was added there"
    apart = scene.provenance.get(OTHER_LEVEL, ())
    if count := sum(track.id in apart and track.kind <= ActorKind.BICYCLE for track in scene.tracks):
        yield f"{count} road users pass over or under the drive, and are absent while on that level"
    if contradicted := velocity_warning(scene):
        yield contradicted
    if not stands:
        yield from infraction_warnings(scene)


def infraction_warnings(scene: Scene) -> list[str]:
    """Where the official rules penalise the recorded drive."""
    infractions = log_infractions(scene, Rules.official())
    more = [f"the recorded drive is charged in {len(infractions)} places in all"]
    return [*map(str, infractions[:MAX_INFRACTIONS]), *(more if infractions[MAX_INFRACTIONS:] else ())]


def noted(scene: Scene, **notes: Iterable[str]) -> Scene:
    """The scene with more entries in some lists of its provenance."""
    lists = {key: list(dict.fromkeys([*scene.provenance.get(key, ()), *new])) for key, new in notes.items()}
    return replace(scene, provenance={**scene.provenance, **lists})
