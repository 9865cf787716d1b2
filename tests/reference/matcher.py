"""The hidden Markov model that matches a driven path to the SD graph."""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from .geometry import Polyline, bearing, norm
from .sections import per_scene

SPACING = 5.0  # m between samples
REACH = 35.0  # m, half the side of the square in which candidates are sought
STATES = 10
SIGMA, HEADING_WEIGHT, BETA = 8.0, 8.0, 6.0  # m, 1, m
SEARCH_LIMIT = 300.0  # m
PATH_LIMIT = 200  # edges


class State(NamedTuple):
    edge: int
    s: float
    emission: float


class Graph:
    def __init__(self, scene):
        self.edges = scene.sd_graph
        self.lines = [Polyline(edge.xy) for edge in self.edges]
        self.bounds = shapely.bounds([line.shape for line in self.lines]).reshape(-1, 4)
        self.leaving = defaultdict(list)
        for number, edge in enumerate(self.edges):
            self.leaving[edge.start].append(number)
        self._searches = {}

    def candidates(self, point, heading):
        """Every edge whose bounding box is near `point`, by rising emission and then by id."""
        near = (self.bounds[:, :2] <= point + REACH) & (self.bounds[:, 2:] >= point - REACH)
        states = []
        for edge in np.flatnonzero(near.all(axis=1)).tolist():
            line = self.lines[edge]
            s = float(line.locate(point))
            start = min(max(s - 0.5, 0.0), max(line.length - 0.001, 0.0))
            foot, tail, tip = line.at([s, start, start + 1.0])
            turn = bearing(tip - tail) - heading
            emission = 0.5 * (norm(foot - point) / SIGMA) ** 2 + HEADING_WEIGHT * (1 - np.cos(turn))
            states.append(State(edge, s, float(emission)))
        return sorted(states, key=lambda state: state.emission)

    def search(self, source):
        """{node: (distance, edges)} of the shortest paths from a node, up to the search limit."""
        if source not in self._searches:
            found, queue = {}, [(0.0, source, ())]
            while queue:
                distance, node, edges = heapq.heappop(queue)
                if node in found or distance > SEARCH_LIMIT:
                    continue
                found[node] = distance, edges
                for edge in self.leaving[node]:
                    further = distance + self.lines[edge].length
                    heapq.heappush(queue, (further, self.edges[edge].end, (*edges, edge)))
            self._searches[source] = found
        return self._searches[source]

    def link(self, first, second):
        """Length and edges of the shortest way from the end of one edge to the start of another."""
        return self.search(self.edges[first].end).get(self.edges[second].start, (np.inf, None))

    def travel(self, old, new):
        """The distance driven between two states, infinite if it is impossible."""
        if old.edge == new.edge:
            if new.s >= old.s - 1e-6:
                return new.s - old.s
            return 0.0 if old.s - new.s <= 5.0 else np.inf
        rest = self.lines[old.edge].length - old.s
        return np.inf if rest > SEARCH_LIMIT else rest + self.link(old.edge, new.edge)[0] + new.s


graph_of = per_scene(Graph)


class Layer(NamedTuple):
    """One sample of the Viterbi pass. `back` is None on the first sample and on a restart."""

    sample: int
    states: list
    costs: np.ndarray
    back: np.ndarray | None
    previous: "Layer | None"


@dataclass(frozen=True)
class Match:
    states: dict  # sample number -> State
    edges: list  # in driving order, with the shortest paths between the states filled in
    entered_at: list  # for each of `edges`, the sample that added it
    breaks: list  # samples that are missing, a restart or just after a gap


class Matcher:
    """Matches a path and its prefixes, which share the Viterbi pass up to their last sample but one."""

    def __init__(self, graph, xy):
        self.graph = graph
        line = Polyline(xy, tolerance=1e-6)
        self.samples = line.at(SPACING * np.arange(sample_count(line.length)))
        self._inner_layers = []
        self._matches = {}

    def match(self, length=np.inf):
        """The match of the first `length` metres, or None if it fails."""
        count = len(self.samples) if length == np.inf else min(sample_count(length), len(self.samples))
        if count not in self._matches:
            self._matches[count] = self._match(count)
        return self._matches[count]

    def _match(self, count):
        if count < 2:
            return None
        inner = self._inner_layers
        for k in range(len(inner), count - 1):
            inner.append(self._layer(inner[-1] if inner else None, k, ahead=k + 1))
        if inner[0] is None:
            return None
        states, restarts = _backtrack(self._layer(inner[count - 2], count - 1, ahead=count - 1))
        edges, entered_at = [], []
        breaks = restarts + [k for k in range(count) if k not in states]
        for k, state in states.items():
            if edges and edges[-1] == state.edge:
                continue
            between = self.graph.link(edges[-1], state.edge)[1] if edges else ()
            if between is None or len(between) > PATH_LIMIT:
                breaks.append(k)
                between = ()
            edges += [*between, state.edge]
            entered_at += [k] * (len(between) + 1)
        return Match(states, edges, entered_at, breaks)

    def _layer(self, previous, k, *, ahead):
        heading = bearing(self.samples[ahead] - self.samples[max(k - 1, 0)])
        states = self.graph.candidates(self.samples[k], heading)[:STATES]
        if not states:
            return previous
        emissions = np.array([state.emission for state in states])
        if previous is not None:
            chord = norm(self.samples[k] - self.samples[previous.sample])
            travel = np.array([[self.graph.travel(old, new) for new in states] for old in previous.states])
            transition = np.where(travel > 3 * chord + 60.0, np.inf, np.abs(travel - chord) / BETA)
            costs = previous.costs[:, None] + transition
            if np.isfinite(costs).any():
                return Layer(k, states, costs.min(axis=0) + emissions, costs.argmin(axis=0), previous)
        return Layer(k, states, emissions, None, previous)


def sample_count(length):
    return int((length + 1e-9) // SPACING) + 1


def _backtrack(layer):
    states, restarts = {}, []
    choice = layer.costs.argmin()
    while True:
        states[layer.sample] = layer.states[choice]
        if layer.previous is None:
            return dict(reversed(states.items())), restarts
        if layer.back is None:
            restarts.append(layer.sample)
        choice = layer.previous.costs.argmin() if layer.back is None else layer.back[choice]
        layer = layer.previous
