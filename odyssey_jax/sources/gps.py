"""A route from a GPS trace. Noisy fixes need leuvenmapmatching; scoring keeps the official matcher."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

import numpy as np
import shapely
from jaxtyping import Float

from odyssey_jax.errors import InputError, import_extra
from odyssey_jax.geometry.polyline import Points, arc_lengths, without_repeats
from odyssey_jax.scene.file import check_file
from odyssey_jax.scene.types import SDEdge
from odyssey_jax.sources.osm import read_osm, sd_graph_from_osm

MAX_GPX_BYTES = 32 * 2**20
MAX_FIXES = 5_000  # after thinning; the matcher is pure Python
MIN_SPACING_M = 10.0  # closer fixes add only noise, and a standing receiver wanders
NOISE_M = 15.0  # standard deviation of a fix's distance from the road's centre line
MAX_DISTANCE_M = 40.0  # a fix farther than this from a road was not taken on it
MAX_DETOUR = 2.0  # road length between two fixes over their distance; a right-angle corner gives 1.41
_LATTICE_WIDTH = 30  # candidates kept for each fix
_WINDOW, _OVERLAP = 100, 8  # fixes searched for outliers at once, and matched again as context
_SUSPECTS = ((0,), (-1,), (-2,), (0, 1), (-1, 0))  # fixes to leave out, counted from the one that failed
_LOOK_AHEAD = 3  # the match must then go on this far past it


@dataclass(frozen=True, eq=False, kw_only=True)
class TraceMatch:
    """The roads that a GPS trace follows.

    `status` is "full" if the route explains every fix, "outliers" if it spans the trace but ignores the
    fixes in `skipped`, "partial" if it covers only a part, and "failed" if there is no route.
    """

    status: Literal["full", "outliers", "partial", "failed"]
    coverage: float  # the share of the trace's length that lies between the first and the last matched fix
    lonlat: Float[np.ndarray, "vertices 2"]  # the route, in WGS 84 degrees
    streets: tuple[str, ...]  # in driving order; unnamed roads are left out
    skipped: tuple[int, ...]  # positions in the file, from 0, of the fixes that were tried and not matched


def match_trace(gpx: Path | str, osm: Path | str) -> TraceMatch:
    """Match the fixes of a GPX file to the roads of an OpenStreetMap extract. Timestamps are not used.

    Check `status` before you use the route: a trace that leaves the extract is matched only in part.
    """
    lonlat = _read_gpx(Path(gpx))
    plane = import_extra("pyproj", "maps").Proj(proj="tmerc", lon_0=lonlat[0, 0], lat_0=lonlat[0, 1])
    xy = np.stack(plane(*lonlat.T), axis=-1)
    fixes = _thin(xy)
    if not 2 <= len(fixes) <= MAX_FIXES:
        raise InputError(
            f"{gpx} has {len(fixes)} fixes at least {MIN_SPACING_M:g} m apart; "
            f"a trace needs between 2 and {MAX_FIXES}"
        )
    network = _Network(sd_graph_from_osm(read_osm(osm), plane))
    runs = _runs(network, xy, fixes)
    along = dict(zip(fixes, arc_lengths(xy[fixes]), strict=True))
    used = max(runs, key=lambda run: along[run[-1]] - along[run[0]], default=[])
    if used:
        count, route, names = network.match(xy[used])
        used = used[:count]
    if len(used) < 2:
        return TraceMatch(
            status="failed", coverage=0.0, lonlat=np.zeros((0, 2)), streets=(), skipped=tuple(fixes)
        )

    skipped = tuple(sorted(set(fixes) - set(used)))
    spans = used[0] == fixes[0] and used[-1] == fixes[-1]
    return TraceMatch(
        status="partial" if not spans else "outliers" if skipped else "full",
        coverage=float((along[used[-1]] - along[used[0]]) / along[fixes[-1]]),
        lonlat=np.stack(plane(*route.T, inverse=True), axis=-1),
        streets=tuple(name for name, _ in itertools.groupby(filter(None, names))),
        skipped=skipped,
    )


def _read_gpx(path: Path) -> Float[np.ndarray, "fixes 2"]:
    """Longitude and latitude of the track points, or else of the route points."""
    try:
        check_file(path, max_bytes=MAX_GPX_BYTES)
        root = ElementTree.parse(path).getroot()
        points = root.findall(".//{*}trkpt") or root.findall(".//{*}rtept")
        lonlat = np.array([(float(point.get("lon", "")), float(point.get("lat", ""))) for point in points])
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is damaged, or is not a GPX file: {error}") from error
    if not points:
        raise InputError(f"{path} has no track points (`trkpt`) and no route points (`rtept`)")
    if not (inside := (np.abs(lonlat) <= (180, 90)).all(axis=1)).all():
        raise InputError(f"{path}: point {inside.argmin()} has no valid longitude and latitude")
    return lonlat


def _thin(xy: Points) -> list[int]:
    kept = [0]
    for index in range(1, len(xy)):
        if np.hypot(*(xy[index] - xy[kept[-1]])) >= MIN_SPACING_M:
            kept.append(index)
    return kept


def _runs(network: "_Network", xy: Points, fixes: list[int]) -> list[list[int]]:
    """Split the fixes into stretches that can be matched in one go, stepping over outliers."""
    runs, chain, done = [], fixes, 0
    while done < len(chain):
        start = max(done - _OVERLAP, 0)
        window = chain[start : start + _WINDOW]
        done = start + network.match(xy[window]).fixes
        if done == start + len(window):
            continue
        around = range(max(done - _OVERLAP, 0), min(done + _LOOK_AHEAD + 1, len(chain)))
        for suspects in _SUSPECTS:
            trial = [chain[k] for k in around if k - done not in suspects]
            if 2 <= len(trial) < len(around) and network.match(xy[trial]).fixes == len(trial):
                chain = chain[: around.start] + trial + chain[around.stop :]
                break
        else:
            runs.append(chain[:done])
            chain, done = chain[max(done, 1) :], 0
    return [run for run in [*runs, chain] if len(run) >= 2]


class _Prefix(NamedTuple):
    """The route of a trace's first `fixes` fixes, and the street name of each of its segments."""

    fixes: int
    xy: Points
    names: list[str]


class _Network:
    """The SD graph as leuvenmapmatching wants it: straight segments between labelled points."""

    def __init__(self, graph: Sequence[SDEdge]) -> None:
        self._map = import_extra("leuvenmapmatching.map.inmem", "maps").InMemMap("roads", use_latlon=False)
        self._matcher = import_extra("leuvenmapmatching.matcher.distance", "maps").DistanceMatcher
        self._names: dict[tuple[int, int], str] = {}
        labels: dict[tuple[float, ...], int] = {}
        for edge in graph:
            points = list(map(tuple, without_repeats(edge.xy).tolist()))
            nodes = [labels.setdefault(point, len(labels)) for point in points]
            for node, point in zip(nodes, points, strict=True):
                self._map.add_node(node, point)
            for segment in itertools.pairwise(nodes):
                self._map.add_edge(*segment)
                self._names[segment] = edge.name
        self._points, self._segments = list(labels), list(self._names)
        self._tree = shapely.STRtree(shapely.linestrings(np.array(self._points)[np.array(self._segments)]))
        # The library's own search, without its optional index, misses segments that start far away.
        self._map.edges_closeto = self._segments_near

    def match(self, xy: Points) -> _Prefix:
        """Match as many leading fixes as have a plausible route.

        The library stops without complaint at a fix that it cannot reach, and it reaches some outliers
        by a detour of hundreds of metres. Either ends the prefix.
        """
        matcher = self._matcher(
            self._map, max_dist=MAX_DISTANCE_M, obs_noise=NOISE_M, max_lattice_width=_LATTICE_WIDTH
        )
        matcher.match(list(map(tuple, xy.tolist())))
        line: list[tuple[float, ...]] = []
        names: list[str] = []
        segment: tuple[int, int] | None = None
        fixes, kept, end, name = 0, 1, None, ""  # `end` and `name` are the last good fix's
        for state in matcher.lattice_best:
            previous = segment
            segment = state.edge_m.l1, state.edge_m.l2
            if previous is None:
                line.append(state.edge_m.pi)
            elif previous != segment:
                line.append(self._points[previous[1]])
                names.append(self._names[previous])
            if not state.is_emitting():
                continue
            if fixes:
                travel = arc_lengths(np.array([end, *line[kept:], state.edge_m.pi]))[-1]
                if travel > MAX_DETOUR * np.hypot(*(xy[fixes] - xy[fixes - 1])) + MAX_DISTANCE_M:
                    break
            fixes, kept, end, name = fixes + 1, len(line), state.edge_m.pi, self._names[segment]
        if not fixes:
            return _Prefix(0, np.zeros((0, 2)), [])
        route = np.array([*line[:kept], end])
        driven = np.diff(arc_lengths(route)) > 0
        return _Prefix(
            fixes, without_repeats(route), list(itertools.compress([*names[: kept - 1], name], driven))
        )

    def _segments_near(self, point: tuple[float, float], max_dist: float) -> list[tuple[Any, ...]]:
        found = []
        for index in self._tree.query(shapely.Point(point), "dwithin", max_dist):
            start, end = self._segments[index]
            a, b = self._points[start], self._points[end]
            distance, nearest, fraction = self._map.distance_point_to_segment(point, a, b)
            found.append((distance, start, a, end, b, nearest, fraction))
        return sorted(found)
