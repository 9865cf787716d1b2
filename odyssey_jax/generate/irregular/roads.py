"""The map of an irregular scene: a tree of roads that grows junction by junction. Traffic keeps right."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import shapely
from jaxtyping import Float

from odyssey_jax.generate.procedural.streets import Curve
from odyssey_jax.geometry.polyline import Points, arc_lengths, direction, wrap
from odyssey_jax.scene.types import Area, AreaKind, Lane, SDEdge

LENGTH_M, DRIVEWAY_M = (6.0, 110.0), (3.0, 30.0)  # drawn evenly in their logarithm
LANE_WIDTH_M, WIDE_LANE_M = (3.0, 4.0), (4.2, 6.5)  # a wide lane is single, and includes where cars park
CURVATURE = 0.008  # 1/m; the standard deviation over roads
CORNER_M = 3.5, 8.0  # from where two roads' edges would meet to where their lanes end
SIDE_RAD, SLIP_RAD = (0.9, 2.1), (0.25, 0.6)  # of a side road and of a slip road, from straight on
SHARPEST_RAD = 2.4  # of a turn from one road into another
U_TURN_M = 7.0  # the narrowest
SHOULDER_M = 0.6


class Profile(NamedTuple):
    """The cross-section of a road. `outward` lanes lead away from the junction at which it was drawn."""

    outward: int
    inward: int
    width_m: float
    median_m: float = 0.0

    @property
    def half_m(self) -> float:
        """From the axis to the kerb."""
        return ((self.outward + self.inward) * self.width_m + self.median_m) / 2


@dataclass(frozen=True, eq=False)
class Carriageway:
    """One direction of a road, between two nodes. Its lanes are numbered from the left."""

    axis: Curve
    profile: Profile  # as seen in this direction
    start: int
    end: int

    @property
    def lanes(self) -> int:
        """How many it has, which may be none."""
        return self.profile.outward

    @property
    def length_m(self) -> float:
        """Of the axis."""
        return float(arc_lengths(self.axis.xy)[-1])

    def lane(self, number: Float[np.ndarray, " vertices"] | float) -> Curve:
        """A centreline. Numbers that vary along the axis give a lane change."""
        return self.axis.shifted((self.lanes - number - 0.5) * self.profile.width_m - self.profile.half_m)

    def lane_id(self, number: int) -> str:
        """Its id on the map."""
        return f"{self.start}-{self.end}_{number}"

    def opposite(self) -> "Carriageway":
        """The other direction of the same road."""
        profile = self.profile._replace(outward=self.profile.inward, inward=self.profile.outward)
        return Carriageway(self.axis.reversed(), profile, self.end, self.start)


class Link(NamedTuple):
    """A connector, from a lane of one carriageway into a lane of another."""

    source: int
    into: Carriageway
    target: int
    xy: Points
    straight: bool


class Network:
    """It starts as one road, `first`."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._centres: dict[int, Float[np.ndarray, "2"]] = {}  # of the nodes that are junctions
        self.carriageways: list[Carriageway] = []
        self.lanes: dict[str, Lane] = {}
        self.areas: list[Area] = []
        self.first = self._road(0, np.zeros(2), rng.uniform(-np.pi, np.pi), self._street(), LENGTH_M)

    def add_junction(self, before: Carriageway) -> list[Link]:
        """A junction and its other roads, at the open end of a road. Gives the connectors from that road."""
        rng, heading = self._rng, before.axis.heading[-1]
        arms = [(np.pi, before.profile, LENGTH_M), *self._arms(before.profile)]
        setbacks = _setbacks([(angle, profile) for angle, profile, _ in arms]) + rng.uniform(*CORNER_M)
        setbacks += rng.uniform(2, 12) * (len(arms) == 2)  # the room for lanes to fork or merge
        centre = self._centres[before.end] = before.axis.xy[-1] + setbacks[0] * direction(heading)
        exits = [before.opposite()]
        for (angle, profile, lengths), setback in zip(arms[1:], setbacks[1:], strict=True):
            start = centre + setback * direction(heading + angle) + rng.normal(0, 0.4, 2)
            exits.append(self._road(before.end, start, heading + angle, profile, lengths))
        mouths = [way.axis.shifted(side * way.profile.half_m).xy[0] for way in exits for side in (-1, 1)]
        self._pave(shapely.MultiPoint(mouths).convex_hull.buffer(SHOULDER_M, quad_segs=1))
        links = [self._connect(way.opposite(), exits) for way in exits]
        return links[0]

    def sd_graph(self) -> list[SDEdge]:
        """The roads' axes from centre to centre, as OpenStreetMap draws them."""
        ways, nowhere = [way for way in self.carriageways if way.lanes], np.empty((0, 2))
        numbers = {(way.start, way.end): number for number, way in enumerate(ways)}
        return [
            SDEdge(
                xy=np.vstack(
                    [self._centres.get(way.start, nowhere), way.axis.xy, self._centres.get(way.end, nowhere)]
                ),
                start=way.start,
                end=way.end,
                twin=numbers.get((way.end, way.start), -1),
            )
            for way in ways
        ]

    def _street(self) -> Profile:
        rng = self._rng
        outward = int(rng.choice([1, 2, 3], p=[0.55, 0.33, 0.12]))
        inward = int(rng.choice([0, 1, outward], p=[0.2, 0.2, 0.6]))
        width = rng.uniform(*(WIDE_LANE_M if outward == 1 and rng.random() < 0.5 else LANE_WIDTH_M))
        return Profile(outward, inward, width, rng.uniform(0, 5) * (inward > 0 and rng.random() < 0.25))

    def _arms(self, before: Profile) -> Iterator[tuple[float, Profile, tuple[float, float]]]:
        """The angle to the left of each new road, its profile, and the range of its length."""
        rng = self._rng
        goes_on, onward = rng.random() < 0.88, rng.normal(0, 0.08)
        if goes_on:
            lanes = int(np.clip(before.outward + rng.choice([-1, 0, 1], p=[0.2, 0.6, 0.2]), 1, 3))
            width = before.width_m if lanes == 1 else min(before.width_m, LANE_WIDTH_M[1])
            yield onward, before._replace(outward=lanes, width_m=width), LENGTH_M
        for side in (-1, 1):
            kind = rng.choice(["street", "driveway", "slip", "none"], p=[0.3, 0.2, 0.12, 0.38])
            single = Profile(1, int(rng.random() < 0.6), rng.uniform(*LANE_WIDTH_M))
            if kind == "street" or not goes_on:
                yield side * rng.uniform(*SIDE_RAD), self._street(), LENGTH_M
            elif kind == "driveway":
                yield side * rng.normal(np.pi / 2, 0.15), single, DRIVEWAY_M
            elif kind == "slip":
                yield onward + side * rng.uniform(*SLIP_RAD), single._replace(inward=0), LENGTH_M

    def _road(
        self, node: int, start: Points, heading: float, profile: Profile, lengths_m: tuple[float, float]
    ) -> Carriageway:
        rng = self._rng
        length = np.exp(rng.uniform(*np.log(lengths_m)))
        arc = np.linspace(0, length, int(length / 3) + 2)
        sharp = 5 if profile.outward == 1 and length < 40 and rng.random() < 0.3 else 1
        ends = np.clip(rng.normal(0, CURVATURE * sharp, 2), -0.3 / profile.half_m, 0.3 / profile.half_m)
        headings = heading + (rng.random() < 0.6) * arc * (ends[0] + (ends[1] - ends[0]) * arc / (2 * length))
        steps = arc[1] * direction((headings[1:] + headings[:-1]) / 2)
        axis = Curve(start + np.vstack([np.zeros(2), np.cumsum(steps, axis=0)]), headings)
        outward = Carriageway(axis, profile, node, len(self.carriageways) // 2 + 1)
        for way in (outward, outward.opposite()):
            self.carriageways.append(way)
            for number in range(way.lanes):
                name, curve = way.lane_id(number), way.lane(number)
                self.lanes[name] = Lane(id=name, centerline=curve.xy, polygon=curve.band(profile.width_m))
        self._pave(axis.band(2 * (profile.half_m + SHOULDER_M)))
        return outward

    def _pave(self, outline: shapely.Polygon) -> None:
        self.areas.append(Area(id=f"surface{len(self.areas)}", kind=AreaKind.DRIVABLE, polygon=outline))

    def _connect(self, way: Carriageway, exits: list[Carriageway]) -> list[Link]:
        """Add the connectors from a carriageway that enters a junction."""
        turns = [wrap(out.axis.heading[0] - way.axis.heading[-1]) for out in exits]
        links = []
        for out, turn in zip(exits, turns, strict=True):
            straight = turn == min(turns, key=abs) and abs(turn) < SLIP_RAD[1]
            for source, target in self._lane_pairs(way, out, turn, straight):
                before, after = self.lanes[way.lane_id(source)], out.lane_id(target)
                xy, name = _bezier(way.lane(source), out.lane(target)), f"{before.id}>{after}"
                self.lanes[name] = Lane(id=name, centerline=xy, is_connector=True, successors=(after,))
                self.lanes[before.id] = replace(before, successors=(*before.successors, name))
                links.append(Link(source, out, target, xy, straight))
        return links

    def _lane_pairs(self, way: Carriageway, out: Carriageway, turn: float, straight: bool) -> list[tuple]:
        """Which lanes of one carriageway lead into which of the other."""
        rng, sources, targets = self._rng, range(way.lanes), range(out.lanes)
        if not sources or not targets:
            return []
        if out.end == way.start:
            room = np.hypot(*(way.lane(0).xy[-1] - out.lane(targets[-1]).xy[0]))
            return [(0, targets[-1])] if room > U_TURN_M and rng.random() < 0.3 else []
        if abs(turn) > SHARPEST_RAD:
            return []
        if not straight:
            side = 0 if turn > 0 else -1
            return [(sources[side], one) for one in (targets if rng.random() < 0.3 else [targets[side]])]
        # The lanes line up on the left or on the right. A new one forks off, and a spare one merges or ends.
        shift, merges = rng.choice([0, out.lanes - way.lanes]), rng.random() < 0.6
        pairs = {(int(np.clip(one - shift, 0, sources[-1])), one) for one in targets}
        pairs |= {(one, int(np.clip(one + shift, 0, targets[-1]))) for one in sources if merges}
        return sorted(pairs)


def _setbacks(arms: list[tuple[float, Profile]]) -> Float[np.ndarray, " arms"]:
    """How far from a junction's centre each road is clear of all the others [m]."""
    angle, half = np.array([(angle, profile.half_m) for angle, profile in arms]).T
    apart = np.abs(wrap(angle[:, None] - angle[None]))
    beside = (apart > 0) & (apart < SHARPEST_RAD)
    clear = (half[None] + half[:, None] * np.cos(apart)) / np.where(beside, np.sin(apart), np.inf)
    return clear.max(axis=1)


def _bezier(before: Curve, after: Curve) -> Points:
    """A cubic from the end of one lane to the start of another. Where it can, it is nearly a circle's arc."""
    start, end, first, last = before.xy[-1], after.xy[0], before.heading[-1], after.heading[0]
    handle = np.hypot(*(end - start)) / (3 * np.cos(wrap(last - first) / 4) ** 2)
    points = np.stack([start, start + handle * direction(first), end - handle * direction(last), end])
    share = np.linspace(0, 1, 17)[:, None]
    return (np.array([[1, 3, 3, 1]]) * share ** np.arange(4) * (1 - share) ** np.arange(3, -1, -1)) @ points
