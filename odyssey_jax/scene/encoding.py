"""A Scene as JSON labels and a few long arrays, and those arrays as bytes that deflate well.

`flatten` gives the form in which a scene is stored and hashed. `pack` then turns each column of float64 into
integers without losing a bit: multiples of a power of two where the values all are, and their own bits
otherwise. Smooth motion makes the differences of these integers small, so the bytes are regrouped by
significance, and the planes that are zero throughout are left out.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import shapely
from jaxtyping import Float, UInt8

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
    Script,
    SDEdge,
    Signal,
    Track,
)

_TRACK_ARRAYS = {"rows": (), "xy": (2,), "heading": (), "velocity": (2,), "size": (3,)}

MAX_FRACTION_BITS = 30  # with magnitudes below 2^32, the integers stay below 2^63
MAX_DIFFERENCES = 2  # constant velocity leaves nothing after two
_SIGN = np.int64(-(2**63))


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
    if scripts := {
        track.id: track.script for track in tracks if track.script
    }:  # other scenes keep their hash
        labels["scripts"] = {id_: _script_labels(script) for id_, script in scripts.items()}
        arrays["scripts.path"] = _join([script.path for script in scripts.values()], (2,))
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
        tracks=_tracks(labels["tracks"], _scripts(labels, arrays), arrays),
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


def _script_labels(script: Script) -> dict[str, Any]:
    return {
        **{name: float(getattr(script, name)) for name in ("start_m", "meet_m", "line_m")},
        "parameters": {name: float(value) for name, value in script.parameters.items()},
        "waits": bool(script.waits),
        "hazard": script.hazard,
        "signal": script.signal,
        "path": len(script.path),
    }


def _scripts(labels: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> dict[str, Script]:
    """By the ids of their tracks, in whose order the paths lie."""
    if not (stored := labels.get("scripts")):
        return {}
    ids = [id_ for id_, *_ in labels["tracks"] if id_ in stored]
    paths = _split(arrays["scripts.path"], [stored[id_]["path"] for id_ in ids])
    return {id_: Script(**stored[id_] | {"path": path}) for id_, path in zip(ids, paths, strict=True)}


def _tracks(
    labels: Sequence[Sequence[Any]], scripts: Mapping[str, Script], arrays: Mapping[str, np.ndarray]
) -> tuple[Track, ...]:
    joined = {name: arrays[f"tracks.{name}"] for name in _TRACK_ARRAYS}
    joined["rows"] = joined["rows"].astype(np.int64)
    counts = [count for *_, count in labels]
    parts = {name: _split(array, counts) for name, array in joined.items()}
    return tuple(
        Track(
            id=id_,
            kind=ActorKind(kind),
            control=Control(control),
            script=scripts.get(id_),
            **{k: v[i] for k, v in parts.items()},
        )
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


class Packing(NamedTuple):
    """What `unpack` needs to know."""

    fraction_bits: int | None  # None: the integers are the floats' own bits
    differences: int


def pack(column: Float[np.ndarray, " values"]) -> tuple[UInt8[np.ndarray, "planes values"], Packing]:
    """The column's byte planes, least significant first, and how they were made."""
    magnitude = np.abs(column)
    bits = _fraction_bits(magnitude)
    whole = magnitude.view(np.int64) if bits is None else np.ldexp(magnitude, bits).astype(np.int64)
    # Ones' complement keeps -0.0 apart from 0.0.
    orders = [np.where(np.signbit(column), ~whole, whole)]
    for _ in range(MAX_DIFFERENCES):
        orders.append(np.diff(orders[-1], prepend=0))
    folded = [((order << 1) ^ (order >> 63)).view(np.uint64) for order in orders]  # small either side of 0
    best = int(np.argmin([np.frexp(order.astype(np.float64))[1].sum() for order in folded]))
    planes = max(1, (int(folded[best].max(initial=0)).bit_length() + 7) // 8)
    octets = folded[best].astype("<u8").view(np.uint8).reshape(-1, 8)
    return np.ascontiguousarray(octets[:, :planes].T), Packing(bits, best)


def unpack(planes: UInt8[np.ndarray, "planes values"], packing: Packing) -> Float[np.ndarray, " values"]:
    """The inverse of `pack`."""
    if planes.dtype != np.uint8 or not 1 <= len(planes) <= 8 or packing.differences > MAX_DIFFERENCES:
        raise ValueError("a column is not packed as expected")
    octets = np.zeros((planes.shape[1], 8), np.uint8)
    for index, plane in enumerate(planes):
        octets[:, index] = plane
    folded = octets.view("<u8")[:, 0]
    whole = (folded >> 1).view(np.int64) ^ -(folded & 1).view(np.int64)
    for _ in range(packing.differences):
        np.cumsum(whole, out=whole)
    negative = whole >> 63
    whole ^= negative
    if packing.fraction_bits is not None:
        whole = (whole * 2.0**-packing.fraction_bits).view(np.int64)
    return (whole | (negative & _SIGN)).view(np.float64)


def _fraction_bits(magnitude: Float[np.ndarray, " values"]) -> int | None:
    """The fewest binary places that hold every value exactly, if there are few."""
    if not magnitude.max(initial=0.0) < 2.0**32:
        return None
    scaled = np.ldexp(magnitude, MAX_FRACTION_BITS)
    if (scaled != np.floor(scaled)).any():
        return None
    used = int(np.bitwise_or.reduce(scaled.astype(np.int64), initial=1 << MAX_FRACTION_BITS))
    return MAX_FRACTION_BITS - ((used & -used).bit_length() - 1)
