"""Route completion (RC) and route compliance (P_SD)."""

from itertools import pairwise

import numpy as np

from .geometry import COARSE, DT, HANDOFF, Polyline, arc_lengths, bearing, norm
from .matcher import BETA, SPACING, Matcher, graph_of
from .sections import per_scene
from .span import DEVIATION, GOAL_RADIUS, align, span_of, usable_span

SHORTEST_PATH = 5.0  # m
FORGIVEN = 8.5  # m on a wrong edge, at either end of the path


class RouteMap:
    """Turns a position on the route's i-th edge into arc length along the route."""

    def __init__(self, scene):
        self.graph, self.edges = graph_of(scene), scene.route.edges
        pieces = [self.graph.lines[edge].xy for edge in self.edges]
        joined = np.vstack(pieces)
        self.offsets = arc_lengths(joined)[np.cumsum([0] + [len(piece) for piece in pieces[:-1]])]
        position, distance = align(scene.route.xy, Polyline(joined))
        self.fits = distance.max() <= 3.0
        kept = np.concatenate([[True], np.diff(position) > 1e-7])
        self.position, self.route_s = position[kept], arc_lengths(scene.route.xy)[kept]

    def at(self, i, s):
        return np.interp(self.offsets[i] + s, self.position, self.route_s)

    def end(self, i):
        return self.at(i, self.graph.lines[self.edges[i]].length)

    def continues(self, i, edge):
        return i + 1 < len(self.edges) and self.edges[i + 1] == edge

    def nearest_visit(self, edge, s):
        """Of the route's visits to `edge`, the one nearest arc length `s`."""
        visits = [i for i, other in enumerate(self.edges) if other == edge]
        return min(visits, key=lambda i: max(self.at(i, 0.0) - s, s - self.end(i), 0.0))


route_map = per_scene(RouteMap)


def coarse_path(scene, episode):
    """The matched poses and their times."""
    ticks = np.unique([*range(HANDOFF, episode.steps, COARSE), episode.steps])
    xy, span = episode.ego[ticks, :2], usable_span(scene)
    if episode.term_reason == "destination_arrival" and span:
        first = len(xy) - 1
        while first > 0 and norm(xy[first - 1] - span.crop.xy[-1]) <= GOAL_RADIUS:
            first -= 1
        if arc_lengths(xy)[first] >= SHORTEST_PATH:
            xy, ticks = xy[: first + 1], ticks[: first + 1]
    return xy, DT * ticks


def _forgiven(scene, xy, block, neighbour, *, leading):
    """Whether the off-route `block`, next to the on-route edge `neighbour`, is a harmless overhang."""
    edges, lines = scene.sd_graph, graph_of(scene).lines
    chain = [*block, neighbour] if leading else [neighbour, *block]
    if arc_lengths(xy)[-1] <= 2 * FORGIVEN or any(edges[e].twin in scene.route.edges for e in block):
        return False
    if any(edges[first].end != edges[second].start for first, second in pairwise(chain)):
        return False
    if leading:
        shared = any(edges[e].end == edges[neighbour].start for e in scene.route.edges)
        junction, outer = lines[neighbour].xy[0], xy[0]
        along = sum(lines[e].length for e in block) - lines[block[0]].locate(outer)
    else:
        shared = any(edges[e].start == edges[neighbour].end for e in scene.route.edges)
        junction, outer = lines[neighbour].xy[-1], xy[-1]
        along = sum(lines[e].length for e in block[:-1]) + lines[block[-1]].locate(outer)
    s = arc_lengths(xy)
    nearest = s[norm(xy - junction).argmin()]
    driven = nearest if leading else s[-1] - nearest
    return shared and max(along, norm(outer - junction), driven) <= FORGIVEN


def verdict(scene, xy, match):
    """Whether the path keeps to the route, and how many leading edges are forgiven."""
    edges, route = match.edges, set(scene.route.edges)
    on_route = [n for n, edge in enumerate(edges) if edge in route]
    if not on_route:
        return False, 0
    first, last = on_route[0], on_route[-1]
    head, tail = edges[:first], edges[last + 1 :]
    head_ok = not head or _forgiven(scene, xy, head, edges[first], leading=True)
    tail_ok = not tail or _forgiven(scene, xy, tail, edges[last], leading=False)
    return head_ok and tail_ok and len(on_route) == last - first + 1, first if head_ok else 0


def _before_first(flags, s):
    """The path length at the pose before the first flagged one."""
    return s[max(flags.argmax() - 1, 0)] if flags.any() else np.inf


def _before_jump(xy, times):
    moves = norm(np.diff(xy, axis=0))
    jumps = (moves > 25.0) | (moves > 50.0 * np.diff(times))
    return _before_first(np.append(False, jumps), arc_lengths(xy))


def _tail(route, line, i, k, state, limit):
    """The route arc length reached between the last sample `k` and path length `limit`."""
    graph, rest, point = route.graph, limit - SPACING * k, line.at(limit)
    options = [
        (new.emission + abs(travel - rest) / BETA, new)
        for new in graph.candidates(point, bearing(point - line.at(SPACING * k)))
        if (travel := graph.travel(state, new)) <= 3 * rest + 8.0
    ]
    chosen = min(options, key=lambda option: option[0])[1] if options else state
    if chosen.edge != state.edge:
        for edge in (*graph.link(state.edge, chosen.edge)[1], chosen.edge):
            if not route.continues(i, edge):
                return route.end(i)
            i += 1
    return route.at(i, chosen.s)


def _walk(scene, line, match, forgiven, limit):
    """The furthest route arc length that is reached in order, and whether the walk got to `limit`."""
    route, start = route_map(scene), span_of(scene).start
    entries = list(zip(match.edges, match.entered_at, strict=True))[forgiven:]
    visited = {k: state for k, state in match.states.items() if SPACING * k <= limit + 1e-9}
    furthest, i = start, None
    for k, state in visited.items():
        for edge in (edge for edge, sample in entries if sample == k):
            if edge not in route.edges:
                if i is not None and scene.sd_graph[edge].start == scene.sd_graph[route.edges[i]].end:
                    furthest = max(furthest, route.end(i))
                return furthest, False
            if i is None:
                i = route.nearest_visit(edge, start)
                if route.at(i, 0.0) > start + 8.0:
                    return furthest, False
            elif route.continues(i, edge):
                i += 1
            else:
                return furthest, False
        if i is not None and k > 0:
            furthest = max(furthest, route.at(i, state.s))
    if i is not None and limit - SPACING * k > 1e-7:
        furthest = max(furthest, _tail(route, line, i, k, state, limit))
    return furthest, True


def progress(scene, xy, match, before_jump=np.inf):
    """The share of the span that a path completes, and whether its walk is clean."""
    line, span = Polyline(xy), span_of(scene)
    cut = min([before_jump] + [SPACING * max(0, k - 1) for k in match.breaks])
    furthest, whole = _walk(scene, line, match, verdict(scene, xy, match)[1], min(line.length, cut))
    share = (np.clip(furthest, span.start, span.end) - span.start) / (span.end - span.start)
    return float(share), whole and cut >= line.length


def _prefix_scan(scene, xy, matcher, limit):
    line, best = Polyline(xy), None
    for length in [*np.arange(1.0, limit), limit]:
        if length < SHORTEST_PATH:
            continue
        prefix, match = line.crop(0.0, length), matcher.match(length)
        if match is None and best is None:
            return np.nan
        if match is None or not verdict(scene, prefix, match)[0]:
            break
        best = prefix, match
    return progress(scene, *best)[0] if best else 0.0


def completion(scene, episode, *, prefix_scan=True):
    """RC and P_SD. Without `prefix_scan`, an RC that needs the scan is NaN."""
    xy, times = coarse_path(scene, episode)
    s = arc_lengths(xy)
    if s[-1] < SHORTEST_PATH:
        return 0.0, 0.0
    matcher = Matcher(graph_of(scene), xy)
    match = matcher.match()
    deviated = episode.term_reason == "route_deviation"
    if match is None and not deviated:
        return np.nan, np.nan
    on_route = match is not None and verdict(scene, xy, match)[0]
    p_sd = float(on_route and not deviated)
    if span_of(scene) is None:
        return 0.0, p_sd
    if not route_map(scene).fits:
        return np.nan, p_sd

    before_jump = _before_jump(xy, times)
    before_leaving = _before_first(deviated & (Polyline(scene.route.xy).distance(xy) > DEVIATION), s)
    if on_route and before_leaving == np.inf:
        share, clean = progress(scene, xy, match, before_jump)
        bonus = episode.term_reason == "destination_arrival" and usable_span(scene) and clean
        return 1.0 if bonus else share, p_sd
    if not prefix_scan:
        return np.nan, p_sd
    return _prefix_scan(scene, xy, matcher, min(s[-1], before_jump, before_leaving)), p_sd
