"""A Scene as JSON labels and a few long arrays: the form in which it is stored and hashed."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import shapely

from odyssey_jax.scene.types import (
    ActorKind,
    Area,
    AreaKind,
    Control,
    EgoLog,
    Lane,
    RoadMap,
    Route,
    Scene,
    SDEdge,
    Signal,
    Track,
)

_TRACK_ARRAYS = {"rows": (), "xy": (2,), "heading": (), "velocity": (2,), "size": (3,)}


def flatten(scene: Scene) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The labels, and float64 arrays in which all tracks, lanes or edges lie end to end."""
    tracks, lanes, areas, graph = scene.tracks, scene.road.lanes, scene.road.areas, scene.sd_graph
    signals, route = scene.signals, scene.route
    polygons = [polygon for lane in lanes for polygon in (lane.polygon, *lane.stop_polygons)]
    rings, ring_owner = shapely.get_rings(
        np.array(polygons + [area.polygon for area in areas], dtype=object), return_index=True
    )
    labels = {
        "name": scene.name,
        "tags": list(scene.tags),
        "provenance": dict(scene.provenance),
        "tracks": [[track.id, int(track.kind), int(track.control), len(track.rows)] for track in tracks],
        "lanes": [_lane_labels(lane) for lane in lanes],
        "areas": [[area.id, int(area.kind)] for area in areas],
        "signals": [[signal.connector, signal.xy is not None] for signal in signals],
        "sd_graph": [[int(e.start), int(e.end), int(e.twin), e.highway, e.name, len(e.xy)] for e in graph],
        "route": {
            "edges": [int(edge) for edge in route.edges],
            "roadblocks": list(route.roadblocks),
            "scored_signals": None if route.scored_signals is None else list(route.scored_signals),
        },
    }
    arrays = {
        **{f"ego.{name}": array for name, array in vars(scene.ego).items() if array is not None},
        **{
            f"tracks.{name}": _join([getattr(track, name) for track in tracks], tail)
            for name, tail in _TRACK_ARRAYS.items()
        },
        "lanes.centerline": _join([lane.centerline for lane in lanes], (2,)),
        "rings.xy": shapely.get_coordinates(rings),
        "rings.vertices": shapely.get_num_coordinates(rings),
        "rings.polygon": ring_owner,
        "signals.xy": _join([signal.xy[None] for signal in signals if signal.xy is not None], (2,)),
        "signals.state": _join([signal.state for signal in signals], ()),
        "sd_graph.xy": _join([edge.xy for edge in graph], (2,)),
        "route.xy": route.xy,
    }
    return labels, {name: np.ascontiguousarray(array, np.float64) for name, array in arrays.items()}


def unflatten(labels: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Scene:
    """The inverse of `flatten`."""
    ego = {name.removeprefix("ego."): array for name, array in arrays.items() if name.startswith("ego.")}
    if "command" in ego:
        ego["command"] = ego["command"].astype(np.int64)
    graph, route = labels["sd_graph"], labels["route"]
    lines = _split(arrays["sd_graph.xy"], [edge[-1] for edge in graph])
    states = _split(arrays["signals.state"].astype(np.int8), [len(ego["heading"])] * len(labels["signals"]))
    positions = iter(arrays["signals.xy"])
    return Scene(
        name=labels["name"],
        ego=EgoLog(**ego),
        tracks=_tracks(labels["tracks"], arrays),
        road=_road(labels, arrays),
        signals=tuple(
            Signal(connector=connector, xy=next(positions) if placed else None, state=state)
            for (connector, placed), state in zip(labels["signals"], states, strict=True)
        ),
        sd_graph=tuple(
            SDEdge(xy=xy, start=start, end=end, twin=twin, highway=highway, name=name)
            for (start, end, twin, highway, name, _), xy in zip(graph, lines, strict=True)
        ),
        route=Route(
            xy=arrays["route.xy"],
            edges=tuple(route["edges"]),
            roadblocks=tuple(route["roadblocks"]),
            scored_signals=None if route["scored_signals"] is None else tuple(route["scored_signals"]),
        ),
        tags=tuple(labels["tags"]),
        provenance=labels["provenance"],
    )


def _lane_labels(lane: Lane) -> dict[str, Any]:
    return {
        "id": lane.id,
        "is_connector": bool(lane.is_connector),
        "roadblock": lane.roadblock,
        "successors": list(lane.successors),
        "intersection": lane.intersection,
        "speed_limit_mps": None if lane.speed_limit_mps is None else float(lane.speed_limit_mps),
        "signalled": bool(lane.signalled),
        "vertices": len(lane.centerline),
        "stop_polygons": len(lane.stop_polygons),
    }


def _tracks(labels: Sequence[Sequence[Any]], arrays: Mapping[str, np.ndarray]) -> tuple[Track, ...]:
    joined = {name: arrays[f"tracks.{name}"] for name in _TRACK_ARRAYS}
    joined["rows"] = joined["rows"].astype(np.int64)
    counts = [count for *_, count in labels]
    parts = {name: _split(array, counts) for name, array in joined.items()}
    return tuple(
        Track(id=id_, kind=ActorKind(kind), control=Control(control), **{k: v[i] for k, v in parts.items()})
        for i, (id_, kind, control, _) in enumerate(labels)
    )


def _road(labels: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> RoadMap:
    polygons = _polygons(arrays)
    lines = _split(arrays["lanes.centerline"], [lane["vertices"] for lane in labels["lanes"]])
    lanes = tuple(
        Lane(
            id=lane["id"],
            centerline=line,
            polygon=next(polygons),
            is_connector=lane["is_connector"],
            roadblock=lane["roadblock"],
            successors=tuple(lane["successors"]),
            intersection=lane["intersection"],
            speed_limit_mps=lane["speed_limit_mps"],
            signalled=lane["signalled"],
            stop_polygons=tuple(islice(polygons, lane["stop_polygons"])),
        )
        for lane, line in zip(labels["lanes"], lines, strict=True)
    )
    areas = zip(labels["areas"], polygons, strict=True)
    return RoadMap(
        lanes=lanes,
        areas=tuple(Area(id=id_, kind=AreaKind(kind), polygon=polygon) for (id_, kind), polygon in areas),
    )


def _polygons(arrays: Mapping[str, np.ndarray]) -> Iterator[shapely.Polygon]:
    xy, counts, owner = arrays["rings.xy"], arrays["rings.vertices"], arrays["rings.polygon"]
    if counts.sum() != len(xy) or (np.abs(owner) >= len(counts)).any():
        raise ValueError("the polygons do not fit their rings")
    if len(counts) == 0:
        return iter(())
    rings = shapely.linearrings(xy, indices=np.repeat(np.arange(len(counts)), counts.astype(np.int64)))
    return iter(shapely.polygons(rings, indices=owner.astype(np.int64)))


def _join(parts: Sequence[np.ndarray], tail: tuple[int, ...]) -> np.ndarray:
    return np.concatenate(parts) if parts else np.zeros((0, *tail))


def _split(array: np.ndarray, counts: Sequence[int]) -> list[np.ndarray]:
    if sum(counts) != len(array):
        raise ValueError(f"an array has {len(array)} rows where its labels promise {sum(counts)}")
    return [array[start:end] for start, end in pairwise(accumulate(counts, initial=0))]
