"""The map of a procedural scene: a chain of four-way junctions joined by two-way, four-lane roads."""

from dataclasses import dataclass

import numpy as np
import shapely
from jaxtyping import Float

from odyssey_jax.geometry.polyline import Points, arc_lengths, direction, point_at, wrap
from odyssey_jax.scene.types import Area, AreaKind, Lane, RoadMap, SDEdge

LANE_WIDTH_M = 3.7
LEFT_LANE, RIGHT_LANE = 0, 1
KERB_M = 2 * LANE_WIDTH_M  # from a road's axis
JUNCTION_REACH_M = KERB_M + 7.0  # from a junction's centre to its stop lines, for 7 m corners
BRANCH_M = 65.0  # long enough for a wrong turn to end 30 m from the route
LINK_M = (85.0, 105.0)  # room for a lane change, and for the branches of two junctions not to meet
SPEED_LIMIT_MPS = 12.5
BEND_RAD = 0.4  # the largest heading change within a curved road
# The lanes that may make each turn. A turn is counted in quarter circles to the left.
TURN_LANES = {0: (LEFT_LANE, RIGHT_LANE), 1: (LEFT_LANE,), -1: (RIGHT_LANE,)}


@dataclass(frozen=True)
class Curve:
    """A polyline with its exact headings, so that neighbouring offsets meet without gaps."""

    xy: Float[np.ndarray, "vertices 2"]
    heading: Float[np.ndarray, " vertices"]

    def shifted(self, left_m: Float[np.ndarray, " vertices"] | float) -> "Curve":
        """The parallel curve this far to the left."""
        offset = np.reshape(left_m, (-1, 1)) * direction(self.heading + np.pi / 2)
        return Curve(self.xy + offset, self.heading)

    def lane(self, index: Float[np.ndarray, " vertices"] | float) -> "Curve":
        """A lane of the road that has this axis. Traffic keeps right."""
        return self.shifted(-(index + 0.5) * LANE_WIDTH_M)

    def reversed(self) -> "Curve":
        """The same curve, driven the other way."""
        return Curve(self.xy[::-1], self.heading[::-1] + np.pi)

    def pose(self, arc: Float[np.ndarray, " points"]) -> tuple[Points, Float[np.ndarray, " points"]]:
        """Position and unwrapped heading at these arc lengths."""
        return point_at(self.xy, arc), np.interp(arc, arc_lengths(self.xy), self.heading)

    def band(self, width_m: float) -> shapely.Polygon:
        """The strip along the curve, with straight ends."""
        return shapely.Polygon(np.vstack([self.shifted(-width_m / 2).xy, self.shifted(width_m / 2).xy[::-1]]))


@dataclass(frozen=True, kw_only=True)
class Junction:
    """A junction on the route. `heading` is that of the route's approach."""

    xy: Float[np.ndarray, "2"]
    heading: float
    turn: int
    signalled: bool


@dataclass(frozen=True)
class Layout:
    """The route's roads, by their axes. Junction i lies between roads i and i + 1."""

    roads: tuple[Curve, ...]
    junctions: tuple[Junction, ...]


@dataclass(frozen=True, kw_only=True)
class Streets:
    """A finished map, with what the route and the signals need to know of it."""

    road: RoadMap
    sd_graph: tuple[SDEdge, ...]
    route_edges: tuple[int, ...]
    route_roadblocks: tuple[str, ...]
    phases: dict[str, tuple[int, int]]  # connector -> its junction, and 1 if it crosses the route's approach


def random_layout(rng: np.random.Generator, junctions: int) -> Layout:
    """Left and right turns alternate, so the route never meets itself and each turn needs a new lane."""
    blocks = range(junctions // 4 + 1)
    turning = np.concatenate([rng.permutation([True, True, False, rng.random() < 0.4]) for _ in blocks])
    signalled = np.concatenate([rng.permutation([True, True, False, rng.random() < 0.5]) for _ in blocks])
    curved = np.concatenate([rng.permutation([True, False, False, False]) for _ in blocks])
    heading, side = rng.uniform(-np.pi, np.pi), int(rng.choice([-1, 1]))
    roads, nodes = [_road(rng.uniform(-50, 50, 2), heading, LINK_M[1])], []
    for index in range(junctions):
        centre = roads[-1].xy[-1] + JUNCTION_REACH_M * direction(heading)
        turn = side if turning[index] else 0
        nodes.append(Junction(xy=centre, heading=heading, turn=turn, signalled=bool(signalled[index])))
        heading, side = heading + turn * np.pi / 2, -side if turn else side
        bend = BEND_RAD * rng.choice([-1, 1]) * curved[index]
        start = centre + JUNCTION_REACH_M * direction(heading)
        roads.append(_road(start, heading, rng.uniform(*LINK_M), bend_rad=bend))
    return Layout(tuple(roads), tuple(nodes))


def connector(entering: Curve, leaving: Curve) -> Curve:
    """The straight line or circular arc from the end of one lane to the start of another."""
    start, end, heading = entering.xy[-1], leaving.xy[0], entering.heading[-1]
    angle = wrap(leaving.heading[0] - heading)
    if abs(angle) < 1e-6:
        return Curve(np.linspace(start, end, 5), np.full(5, heading))
    radius = np.hypot(*(end - start)) / (2 * np.sin(angle / 2))
    headings = heading + np.linspace(0, angle, 17)
    return Curve(
        start + radius * (direction(heading + np.pi / 2) - direction(headings + np.pi / 2)), headings
    )


def build_streets(layout: Layout) -> Streets:
    """Give each junction its side branches, and every road its lanes and connectors."""
    ways, exits = _ways(layout)
    areas = [
        Area(id=f"way{index}", kind=AreaKind.ROADBLOCK, polygon=axis.shifted(-KERB_M / 2).band(KERB_M))
        for index, (axis, _, _) in enumerate(ways)
    ]
    curves = {
        f"way{index}_{lane}": axis.lane(lane)
        for index, (axis, _, _) in enumerate(ways)
        for lane in (LEFT_LANE, RIGHT_LANE)
    }
    successors: dict[str, list[str]] = {name: [] for name in curves}
    connectors, phases = [], {}
    for index, junction in enumerate(layout.junctions):
        areas.append(Area(id=f"junction{index}", kind=AreaKind.INTERSECTION, polygon=_outline(junction)))
        for arm in range(4):
            for turn, lanes in TURN_LANES.items():
                entering, leaving = exits[index][(arm + 2) % 4] ^ 1, exits[index][(arm + turn) % 4]
                block = f"link{entering}_{leaving}"
                polygons = []
                for lane in lanes:
                    name, before, after = f"{block}_{lane}", f"way{entering}_{lane}", f"way{leaving}_{lane}"
                    curve = connector(curves[before], curves[after])
                    polygons.append(curve.band(LANE_WIDTH_M))
                    successors[before].append(name)
                    phases[name] = (index, arm % 2)
                    connectors.append(
                        Lane(
                            id=name,
                            centerline=curve.xy,
                            polygon=polygons[-1],
                            is_connector=True,
                            roadblock=block,
                            successors=(after,),
                            intersection=f"junction{index}",
                            speed_limit_mps=SPEED_LIMIT_MPS,
                            signalled=junction.signalled,
                            stop_polygons=(_stop_bar(curve),) if junction.signalled else (),
                        )
                    )
                outline = shapely.MultiPolygon(polygons).convex_hull if len(polygons) > 1 else polygons[0]
                areas.append(Area(id=block, kind=AreaKind.ROADBLOCK_CONNECTOR, polygon=outline))
    road_lanes = [
        Lane(
            id=name,
            centerline=curve.xy,
            polygon=curve.band(LANE_WIDTH_M),
            roadblock=name.partition("_")[0],
            successors=tuple(successors[name]),
            speed_limit_mps=SPEED_LIMIT_MPS,
        )
        for name, curve in curves.items()
    ]
    edges = tuple(range(0, 2 * len(layout.roads), 2))
    return Streets(
        road=RoadMap(lanes=(*road_lanes, *connectors), areas=tuple(areas)),
        sd_graph=tuple(
            SDEdge(
                xy=_centre_to_centre(layout, *way),
                start=way[1],
                end=way[2],
                twin=index ^ 1,
                highway="tertiary",
            )
            for index, way in enumerate(ways)
        ),
        route_edges=edges,
        route_roadblocks=tuple(name for i in edges for name in (f"way{i}", f"link{i}_{i + 2}"))[:-1],
        phases=phases,
    )


def _road(start: Float[np.ndarray, "2"], heading: float, length_m: float, *, bend_rad: float = 0.0) -> Curve:
    """A road that ends on the heading it started with. A bend makes it an S-curve."""
    share = np.linspace(0, 1, 41 if bend_rad else 11)
    headings = heading + bend_rad * np.sin(np.pi * share) ** 2
    steps = direction((headings[1:] + headings[:-1]) / 2) * length_m / (len(share) - 1)
    return Curve(start + np.vstack([np.zeros(2), np.cumsum(steps, axis=0)]), headings)


def _ways(layout: Layout) -> tuple[list[tuple[Curve, int, int]], list[dict[int, int]]]:
    """Directed roads with their nodes, twins side by side; and each junction's exits by quarter turn.

    Junction i is node i + 1, after the route's start.
    """
    roads = [(axis, index, index + 1) for index, axis in enumerate(layout.roads)]
    exits = []
    for index, junction in enumerate(layout.junctions):
        arms = {2: 2 * index + 1, junction.turn % 4: 2 * index + 2}
        for arm in sorted(set(range(4)) - set(arms)):
            heading = junction.heading + arm * np.pi / 2
            arms[arm] = 2 * len(roads)
            branch = _road(junction.xy + JUNCTION_REACH_M * direction(heading), heading, BRANCH_M)
            roads.append((branch, index + 1, len(roads) + 1))
        exits.append(arms)
    ways = [way for axis, a, b in roads for way in ((axis, a, b), (axis.reversed(), b, a))]
    return ways, exits


def _centre_to_centre(layout: Layout, axis: Curve, start: int, end: int) -> Points:
    centres = {index + 1: junction.xy for index, junction in enumerate(layout.junctions)}
    return np.vstack([centres.get(start, np.empty((0, 2))), axis.xy, centres.get(end, np.empty((0, 2)))])


def _outline(junction: Junction) -> shapely.Polygon:
    """The octagon through the ends of the four stop lines."""
    headings = junction.heading + np.arange(4) * np.pi / 2
    mouths = Curve(junction.xy + JUNCTION_REACH_M * direction(headings), headings)
    corners = np.stack([mouths.shifted(-KERB_M).xy, mouths.shifted(KERB_M).xy], axis=1)
    return shapely.Polygon(corners.reshape(-1, 2))


def _stop_bar(curve: Curve) -> shapely.Polygon:
    """The last metre of the lane before a connector."""
    ends = np.stack([curve.xy[0] - direction(curve.heading[0]), curve.xy[0]])
    return Curve(ends, np.full(2, curve.heading[0])).band(LANE_WIDTH_M - 0.2)
