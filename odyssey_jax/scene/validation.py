"""What a Scene must satisfy before it is saved or driven, and the limits on its size."""

import json
import numbers
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from odyssey_jax.errors import InputError, naming
from odyssey_jax.geometry.polyline import arc_lengths
from odyssey_jax.rules import COARSE_STRIDE, DT, WARMUP_TICKS
from odyssey_jax.scene.levels import OTHER_LEVEL
from odyssey_jax.scene.scorability import route_fault
from odyssey_jax.scene.script import PARAMETERS
from odyssey_jax.scene.types import ActorKind, AreaKind, Command, Control, Light, Scene, Script

MIN_ROWS = WARMUP_TICKS + COARSE_STRIDE + 1  # the warm-up and one coarse step to score
MAX_ROWS = 4096
MAX_TRACKS = 4096
MAX_POINTS = 4_000_000  # of all tracks together, and of each layer of the map
MAX_MAGNITUDE = 1e8  # above any projected coordinate on Earth; keeps squares finite in float32
MAX_STEP_M = 20.0  # of the ego from one row to the next: 720 km/h
MAX_LANES_M = 2e6  # of all lanes together; map completion samples them every 2 m
MAX_SCRIPTS, MAX_PATH_M = 256, 5000.0
ROUTE_TOLERANCE_M = 3.0  # the official scorer fails on a route that strays farther from its edges

_OFFICIAL = ("odyssey", "odyssey-rollout")  # as `provenance["source"]` names them
_STORED_WARNINGS = "stored_warnings"  # in the provenance: those from before loading added one, or None

Label = Callable[[int], str]


def validate(scene: Scene) -> None:
    """Raise an InputError that names the scene, the field and the cause of the first fault found."""
    _run(scene, (*_FIELD_CHECKS, _check_route_fits))


def validated_with_warning(scene: Scene) -> tuple[Scene, str]:
    """For a scene that is already in use: a route that does not fit is a warning, and is also returned.

    The scene then has that warning in its provenance, and `validate` accepts a fault that is admitted there.
    `stored_provenance` takes it out again.
    """
    _run(scene, _FIELD_CHECKS)
    fault, warnings = route_fault(scene), scene.provenance.get("warnings", ())
    if fault and fault not in warnings:
        stored = {_STORED_WARNINGS: scene.provenance.get("warnings")}
        scene = replace(scene, provenance={**stored, **scene.provenance, "warnings": [*warnings, fault]})
    return scene, fault


def stored_provenance(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """A provenance as it was before `validated_with_warning`."""
    stored = dict(provenance)
    if _STORED_WARNINGS in stored:
        stored.pop("warnings", None)
        if (warnings := stored.pop(_STORED_WARNINGS)) is not None:
            stored["warnings"] = warnings
    return stored


def validate_source(scene: Scene) -> None:
    """What must hold before the map is completed and the route built."""
    _run(scene, (*_SOURCE_CHECKS, _check_lengths))


def validate_tracks(scene: Scene) -> None:
    """What an edit of the tracks can break."""
    _run(scene, (_check_ego, _check_tracks, _check_scripts))


def check_parameters(values: Mapping[str, Any]) -> dict[str, float]:
    """Some parameters of a script, if each is known and within its limits."""
    for name, value in values.items():
        if name not in PARAMETERS:
            raise InputError(f"{name!r} is no parameter; these are: {', '.join(PARAMETERS)}")
        _, _, low, high = PARAMETERS[name]
        if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
            raise InputError(f"{name} is a number from {low:g} to {high:g}, not {value!r}")
    return {name: float(value) for name, value in values.items()}


def check_size(*, rows: int, tracks: int) -> None:
    """Refuse a log beyond the limits. Importers call this before they convert anything."""
    if not MIN_ROWS <= rows <= MAX_ROWS:
        raise InputError(
            f"the log has {rows} rows of {DT} s; a scene needs at least {MIN_ROWS} and at most {MAX_ROWS}"
        )
    if tracks > MAX_TRACKS:
        raise InputError(f"the log has {tracks} tracks; the limit is {MAX_TRACKS}")


def _run(scene: Scene, checks: Iterable[Callable[[Scene], None]]) -> None:
    try:
        for check in checks:
            check(scene)
    except InputError as error:
        raise InputError(f"scene {scene.name!r}: {error}") from None


def _check_signals(scene: Scene) -> None:
    signals = scene.signals
    _check_unique("signals", [signal.connector for signal in signals])
    _check_codes(
        [signal.state for signal in signals],
        lambda i: f"signals[{signals[i].connector!r}].state",
        Light,
        rows=scene.rows,
    )
    placed = [signal for signal in signals if signal.xy is not None]
    _joined([signal.xy for signal in placed], lambda i: f"signals[{placed[i].connector!r}].xy", rows=2)


def check_lines(lines: Sequence[Any], label: Label) -> None:
    """Each line needs finite (x, y) vertices, two of them distinct."""
    points = _joined(lines, label, tail=(2,))
    owner = np.repeat(np.arange(len(lines)), [len(line) for line in lines])
    moves = (np.diff(points, axis=0) != 0).any(axis=1) & (np.diff(owner) == 0)
    short = np.bincount(owner[1:][moves], minlength=len(lines)) == 0
    if short.any():
        raise InputError(f"{label(int(short.argmax()))} needs at least two distinct vertices")


def _check_unique(field: str, ids: Sequence[str]) -> None:
    """Ids are text and name one thing each."""
    for id_, count in Counter(ids).items():
        if not isinstance(id_, str):
            raise InputError(f"{field}: the id {id_!r} is not text")
        if count > 1:
            raise InputError(f"{field}: the id {id_!r} appears {count} times")


def _check_labels(scene: Scene) -> None:
    if not isinstance(scene.name, str) or not scene.name.strip() or not scene.name.isprintable():
        raise InputError("name must be printable text, and not empty")
    if isinstance(scene.tags, str) or not all(isinstance(tag, str) for tag in scene.tags):
        raise InputError("tags must be a tuple of strings")
    try:
        json.dumps(dict(scene.provenance), allow_nan=False, sort_keys=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"provenance must hold JSON values: {error}") from None


def _check_levels(scene: Scene) -> None:
    try:
        for spans in scene.provenance.get(OTHER_LEVEL, {}).values():
            for first, last in spans:
                range(first, last)
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"provenance[{OTHER_LEVEL!r}] must map track ids to lists of [first row, last row]"
        ) from None


def _check_ego(scene: Scene) -> None:
    ego = scene.ego
    _joined([ego.heading], lambda _: "ego.heading")
    check_size(rows=scene.rows, tracks=len(scene.tracks))
    _joined([ego.xy], lambda _: "ego.xy", tail=(2,), rows=scene.rows)
    _joined([ego.velocity], lambda _: "ego.velocity", tail=(2,), rows=scene.rows)
    if ego.yaw_rate is not None:
        _joined([ego.yaw_rate], lambda _: "ego.yaw_rate", rows=scene.rows)
    if ego.command is not None:
        _check_codes([ego.command], lambda _: "ego.command", Command, rows=scene.rows)


def _check_tracks(scene: Scene) -> None:
    tracks = scene.tracks
    _check_unique("tracks", [track.id for track in tracks])
    kinds, controls = set(ActorKind), set(Control)
    for track in tracks:
        if track.kind not in kinds or track.control not in controls:
            raise InputError(
                f"tracks[{track.id!r}]: unknown kind {track.kind!r} or control {track.control!r}"
            )

    def label(field: str) -> Label:
        return lambda i: f"tracks[{tracks[i].id!r}].{field}"

    rows = _joined([track.rows for track in tracks], label("rows"), kinds="iu").astype(np.int64)
    counts = [len(track.rows) for track in tracks]
    if 0 in counts:
        raise InputError(f"{label('rows')(counts.index(0))} is empty")
    owner = np.repeat(np.arange(len(tracks)), counts)
    outside = (rows < 0) | (rows >= scene.rows)
    if outside.any():
        raise InputError(f"{label('rows')(owner[outside][0])} leaves the log's rows 0 to {scene.rows - 1}")
    falls = (np.diff(rows) <= 0) & (np.diff(owner) == 0)
    if falls.any():
        raise InputError(f"{label('rows')(owner[1:][falls][0])} must rise strictly")
    _joined([track.xy for track in tracks], label("xy"), tail=(2,), rows=counts)
    _joined([track.heading for track in tracks], label("heading"), rows=counts)
    _joined([track.velocity for track in tracks], label("velocity"), tail=(2,), rows=counts)
    size = _joined([track.size for track in tracks], label("size"), tail=(3,), rows=counts)
    flat = (size[:, 0] <= 0) | (size[:, 1] <= 0) | (size[:, 2] < 0)
    if flat.any():
        raise InputError(f"{label('size')(owner[flat][0])} must be positive, not {size[flat][0].tolist()}")


def _check_scripts(scene: Scene) -> None:
    scripts = {track.id: track.script for track in scene.tracks if track.script is not None}
    if len(scripts) > MAX_SCRIPTS:
        raise InputError(f"it has {len(scripts)} scripted actors; the limit is {MAX_SCRIPTS}")
    for id_, script in scripts.items():
        with naming(f"tracks[{id_!r}].script"):
            if not isinstance(script, Script) or not isinstance(script.hazard, str):
                raise InputError("it must be a Script, and its hazard text")
            check_lines([script.path], lambda _: "path")
            if (length_m := arc_lengths(script.path)[-1]) > MAX_PATH_M:
                raise InputError(f"its path is {length_m:.0f} m long; the limit is {MAX_PATH_M:g} m")
            places = np.array([script.start_m, script.meet_m, script.line_m])
            _joined([places], lambda _: "(start_m, meet_m, line_m)")
            if missing := PARAMETERS.keys() - check_parameters(script.parameters).keys():
                raise InputError(f"it lacks the parameter {min(missing)}")
            if script.signal not in (None, *(signal.connector for signal in scene.signals)):
                raise InputError(f"it names the unknown signal {script.signal!r}")


def _check_map(scene: Scene) -> None:
    lanes, areas = scene.road.lanes, scene.road.areas
    _check_unique("road.lanes", [lane.id for lane in lanes])
    check_lines([lane.centerline for lane in lanes], lambda i: f"road.lanes[{lanes[i].id!r}].centerline")
    drawn = [lane for lane in lanes if lane.polygon is not None]
    _check_polygons([lane.polygon for lane in drawn], lambda i: f"road.lanes[{drawn[i].id!r}].polygon")
    _check_polygons([area.polygon for area in areas], lambda i: f"road.areas[{areas[i].id!r}].polygon")
    stops = [(lane.id, polygon) for lane in lanes for polygon in lane.stop_polygons]
    _check_polygons([polygon for _, polygon in stops], lambda i: f"road.lanes[{stops[i][0]!r}].stop_polygons")
    graph = scene.sd_graph
    check_lines([edge.xy for edge in graph], lambda i: f"sd_graph[{i}].xy")
    for index, edge in enumerate(graph):
        if not all(isinstance(number, int | np.integer) for number in (edge.start, edge.end, edge.twin)):
            raise InputError(f"sd_graph[{index}]: start, end and twin must be integers")
        if not -1 <= edge.twin < len(graph):
            raise InputError(f"sd_graph[{index}].twin names the unknown edge {edge.twin}")


def _check_lengths(scene: Scene) -> None:
    """Routing and map completion work by the metre, so a stray coordinate could occupy them for hours."""
    steps = np.diff(arc_lengths(scene.ego.xy))
    if steps.max() > MAX_STEP_M:
        raise InputError(
            f"the ego jumps by {steps.max():.0f} m after row {steps.argmax()}; the limit is {MAX_STEP_M:g} m"
        )
    total_m = sum(arc_lengths(lane.centerline)[-1] for lane in scene.road.lanes)
    if total_m > MAX_LANES_M:
        raise InputError(
            f"the map has {total_m / 1e3:.0f} km of lanes; the limit is {MAX_LANES_M / 1e3:g} km"
        )


def _check_links(scene: Scene) -> None:
    lanes, areas = scene.road.lanes, scene.road.areas
    if not lanes:
        raise InputError("road.lanes is empty, and a scene cannot be scored without a lane map")
    ids: dict[int, list[str]] = {kind: [] for kind in AreaKind}
    for area in areas:
        if area.kind not in ids:
            raise InputError(f"road.areas[{area.id!r}]: unknown kind {area.kind!r}")
        ids[area.kind].append(area.id)
    ids[AreaKind.ROADBLOCK] += ids.pop(AreaKind.ROADBLOCK_CONNECTOR)
    for group in ids.values():
        _check_unique("road.areas", group)

    lane_ids = {lane.id for lane in lanes}
    roadblocks, intersections = set(ids[AreaKind.ROADBLOCK]), set(ids[AreaKind.INTERSECTION])
    for lane in lanes:
        field = f"road.lanes[{lane.id!r}]"
        if lane.polygon is None:
            raise InputError(f"{field}.polygon is missing; map completion derives one")
        _check_known(f"{field}.successors", lane.successors, lane_ids, "lane")
        if lane.roadblock is not None:
            _check_known(f"{field}.roadblock", [lane.roadblock], roadblocks, "roadblock")
        if lane.intersection is not None:
            _check_known(f"{field}.intersection", [lane.intersection], intersections, "intersection")
        if lane.speed_limit_mps is not None and not 0 < lane.speed_limit_mps < MAX_MAGNITUDE:
            raise InputError(f"{field}.speed_limit_mps must be positive or None, not {lane.speed_limit_mps}")
    _check_known("signals", [signal.connector for signal in scene.signals], lane_ids, "lane")
    _check_unique("route.roadblocks", scene.route.roadblocks)
    _check_known("route.roadblocks", scene.route.roadblocks, roadblocks, "roadblock")
    _check_known("route.scored_signals", scene.route.scored_signals or (), roadblocks, "roadblock")


def _check_route(scene: Scene) -> None:
    graph, route = scene.sd_graph, scene.route
    check_lines([route.xy], lambda _: "route.xy")
    if len(route.edges) == 0:
        raise InputError("route.edges is empty")
    _check_known("route.edges", route.edges, range(len(graph)), "edge")
    joined = shapely.LineString(np.concatenate([graph[edge].xy for edge in route.edges]))
    shapely.prepare(core := joined.buffer(ROUTE_TOLERANCE_M / 2, quad_segs=1))  # spares most of the distances
    astray = ~shapely.contains_xy(core, route.xy)
    shapely.prepare(joined)
    astray[astray] = ~shapely.dwithin(joined, shapely.points(route.xy[astray]), ROUTE_TOLERANCE_M)
    if astray.any():
        raise InputError(f"route.xy[{astray.argmax()}] is more than {ROUTE_TOLERANCE_M:g} m from route.edges")


def _check_route_fits(scene: Scene) -> None:
    """The scenes of Odyssey and of NAVSIM are scored as they were published."""
    if scene.provenance.get("source") in _OFFICIAL or "navsim" in scene.provenance:
        return
    if (fault := route_fault(scene)) and fault not in scene.provenance.get("warnings", ()):
        raise InputError(fault)


def _check_known(field: str, ids: Iterable[Any], known: Collection[Any], noun: str) -> None:
    for id_ in ids:
        if id_ not in known:
            raise InputError(f"{field} names the unknown {noun} {id_!r}")


def _check_polygons(polygons: Sequence[Any], label: Label) -> None:
    for index, polygon in enumerate(polygons):
        if not isinstance(polygon, shapely.Polygon):
            raise InputError(f"{label(index)} must be a shapely Polygon, not {type(polygon).__name__}")
    array = np.array(polygons, dtype=object)
    points, owner = shapely.get_coordinates(array, return_index=True)
    if len(points) > MAX_POINTS:
        raise InputError(f"{label(0)} and its like have {len(points)} points; the limit is {MAX_POINTS}")
    bad = shapely.is_empty(array) | shapely.has_z(array)
    bad[owner[~(np.abs(points) < MAX_MAGNITUDE).all(axis=1)]] = True
    if bad.any():
        raise InputError(f"{label(int(bad.argmax()))} must be two-dimensional, finite and not empty")


def _check_codes(arrays: Sequence[Any], label: Label, codes: type[Light | Command], *, rows: int) -> None:
    values = _joined(arrays, label, rows=rows, kinds="iu")
    bad = (values < 0) | (values >= len(codes))
    if bad.any():
        raise InputError(f"{label(int(bad.argmax()) // rows)}: {values[bad][0]} is not a {codes.__name__}")


def _joined(
    arrays: Sequence[Any],
    label: Label,
    *,
    tail: tuple[int, ...] = (),
    rows: int | Sequence[int] | None = None,
    kinds: str = "fiu",
) -> np.ndarray:
    """Check each array's type and shape, then all their values at once. Returns them end to end."""
    for index, array in enumerate(arrays):
        if not isinstance(array, np.ndarray) or array.dtype.kind not in kinds:
            found = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
            wanted = "numbers" if "f" in kinds else "integers"
            raise InputError(f"{label(index)} must be a NumPy array of {wanted}, not {found}")
        count = rows if rows is None or isinstance(rows, int) else rows[index]
        if array.ndim == 0 or array.shape != (len(array) if count is None else count, *tail):
            shape = ", ".join(map(str, ("n" if count is None else count, *tail)))
            raise InputError(f"{label(index)} has shape {array.shape}, not ({shape})")
    if not arrays:
        return np.zeros((0, *tail))
    ends = np.cumsum([len(array) for array in arrays])
    if ends[-1] > MAX_POINTS:
        raise InputError(f"{label(0)} and its like have {ends[-1]} points; the limit is {MAX_POINTS}")
    values = np.concatenate(arrays)
    if values.size and not (values.min() > -MAX_MAGNITUDE and values.max() < MAX_MAGNITUDE):
        where = np.argwhere(~(np.abs(values) < MAX_MAGNITUDE))[0]
        index = int(np.searchsorted(ends, where[0], side="right"))
        value = values[tuple(where)]
        cause = "NaN" if np.isnan(value) else f"{value:g}, beyond the limit of {MAX_MAGNITUDE:g}"
        raise InputError(f"{label(index)}[{where[0] - ends[index] + len(arrays[index])}] is {cause}")
    return values


_SOURCE_CHECKS = (_check_labels, _check_levels, _check_ego, _check_tracks, _check_signals, _check_map)
_FIELD_CHECKS = (*_SOURCE_CHECKS, _check_scripts, _check_links, _check_route)
