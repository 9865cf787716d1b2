"""The Scene and its parts.

All positions are float64 metres in the scene frame, which is the source's own plane (UTM is fine).
Headings are radians, counter-clockwise from +x. Rows are 0.1 s apart.
"""

import enum
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely
from jaxtyping import Float, Integer

CORRIDOR = "corridor"  # among a provenance's "derived": the lanes only stand in for a map


class ActorKind(enum.IntEnum):
    """Road users come first. The other kinds are never scored, though reactive traffic stops for them."""

    VEHICLE = 0
    PEDESTRIAN = 1
    BICYCLE = 2
    CONE = 3
    BARRIER = 4
    SIGN = 5
    OBJECT = 6


class Control(enum.IntEnum):
    """How the source wants a track to move. AUTO leaves that to its kind and its motion."""

    AUTO = 0
    REPLAY = 1
    STATIC = 2


class Light(enum.IntEnum):
    """The benchmark has no yellow, so scoring and traffic read YELLOW as GREEN."""

    UNKNOWN = 0
    GREEN = 1
    YELLOW = 2
    RED = 3


class Command(enum.IntEnum):
    """The driving command, in the order of its one-hot form."""

    LEFT = 0
    STRAIGHT = 1
    RIGHT = 2
    UNKNOWN = 3


class AreaKind(enum.IntEnum):
    """ROADBLOCK, INTERSECTION and CARPARK are the benchmark's drivable areas, beside the lanes.

    DRIVABLE is a source's outline of its whole road surface. It keeps a corner on the road, but a
    box inside it still counts as straddling. The last three kinds are not drivable.
    """

    ROADBLOCK = 0
    INTERSECTION = 1
    CARPARK = 2
    DRIVABLE = 3
    ROADBLOCK_CONNECTOR = 4
    CROSSWALK = 5
    WALKWAY = 6


@dataclass(frozen=True, eq=False, kw_only=True)
class EgoLog:
    """The recorded drive. `xy` is the centre of the benchmark's ego box and `velocity` is in world axes."""

    xy: Float[np.ndarray, "rows 2"]
    heading: Float[np.ndarray, " rows"]
    velocity: Float[np.ndarray, "rows 2"]
    yaw_rate: Float[np.ndarray, " rows"] | None = None
    command: Integer[np.ndarray, " rows"] | None = None  # `Command`; None means UNKNOWN throughout


@dataclass(frozen=True, eq=False, kw_only=True)
class Script:
    """What moves an actor in the place of a log, from when the ego comes near. See `script.py`."""

    path: Float[np.ndarray, "vertices 2"]  # of its centre, in its order of travel
    start_m: float  # its place along that path
    meet_m: float  # the place along the recorded drive to which its trigger measures
    parameters: Mapping[str, float]  # all of `script.PARAMETERS`
    waits: bool  # whether it stands there until the trigger. Otherwise it appears then, at its speed
    hazard: str = ""  # the name under which results report how the ego fared with it
    signal: str | None = None  # a connector. While that is red, an ego short of `line_m` triggers nothing
    line_m: float = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Track:
    """One actor on its valid rows only. `rows` rises strictly, may have gaps and is never empty.

    With a `script`, the rows only show what the actor does if the ego drives as recorded.
    """

    id: str
    kind: ActorKind
    rows: Integer[np.ndarray, " valid"]
    xy: Float[np.ndarray, "valid 2"]  # box centre
    heading: Float[np.ndarray, " valid"]
    velocity: Float[np.ndarray, "valid 2"]  # world axes
    size: Float[np.ndarray, "valid 3"]  # length, width, height
    control: Control = Control.AUTO
    script: Script | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Lane:
    """A lane or a lane connector. Map completion fills in `polygon`, `roadblock` and `successors`."""

    id: str
    centerline: Float[np.ndarray, "vertices 2"]  # in driving order
    polygon: shapely.Polygon | None = None
    is_connector: bool = False
    roadblock: str | None = None  # the id of an Area of kind ROADBLOCK or ROADBLOCK_CONNECTOR
    successors: tuple[str, ...] = ()
    intersection: str | None = None  # connectors only: the id of an Area of kind INTERSECTION
    speed_limit_mps: float | None = None
    signalled: bool = False  # true even if the log never saw its light
    stop_polygons: tuple[shapely.Polygon, ...] = ()  # where traffic waits while this connector is red


@dataclass(frozen=True, eq=False, kw_only=True)
class Area:
    """A map polygon that is not a lane. Ids are unique within a kind, and across both roadblock kinds."""

    id: str
    kind: AreaKind
    polygon: shapely.Polygon


@dataclass(frozen=True, eq=False, kw_only=True)
class RoadMap:
    """The lane-level map. The order of lanes and of their successors breaks ties."""

    lanes: tuple[Lane, ...]
    areas: tuple[Area, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Signal:
    """The light of one connector. `xy` decides its section; without one it is always UNKNOWN."""

    connector: str
    xy: Float[np.ndarray, "2"] | None
    state: Integer[np.ndarray, " rows"]  # `Light`


@dataclass(frozen=True, eq=False, kw_only=True)
class SDEdge:
    """A directed road of the standard-definition map. Its id is its position in `Scene.sd_graph`."""

    xy: Float[np.ndarray, "vertices 2"]  # in travel order
    start: int  # node ids
    end: int
    twin: int = -1  # the same road the other way, if there is one
    highway: str = ""  # OpenStreetMap's road class
    name: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class Route:
    """Where the planner is asked to go: on the SD map (`xy`, `edges`) and on the lane map (`roadblocks`)."""

    xy: Float[np.ndarray, "vertices 2"]  # about 1 m apart; may run past the logged drive
    edges: tuple[int, ...]  # in driving order; may repeat
    roadblocks: tuple[str, ...]  # in driving order, without repeats; any that lie beside the route come last
    scored_signals: tuple[str, ...] | None = None  # roadblock ids; None scores every signalled one


@dataclass(frozen=True, eq=False, kw_only=True)
class Scene:
    """The facts of one drive: a log, its map and a route. Make a changed copy with `dataclasses.replace`."""

    name: str
    ego: EgoLog
    tracks: tuple[Track, ...]
    road: RoadMap
    signals: tuple[Signal, ...]
    sd_graph: tuple[SDEdge, ...]
    route: Route
    tags: tuple[str, ...] = ()
    # JSON values. "source" names the format, "derived" lists what map completion made up, and
    # "warnings" lists what a user should know before trusting a score.
    provenance: Mapping[str, Any] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        """Length of the log."""
        return len(self.ego.heading)

    @property
    def has_lane_map(self) -> bool:
        """False if its lanes are only a corridor along the drive. Its RouteDS is then partial."""
        return CORRIDOR not in self.provenance.get("derived", ())

    def __repr__(self) -> str:
        return f"Scene({self.name!r}, {self.rows / 10:g} s, {len(self.tracks)} tracks)"

    def _repr_html_(self) -> str:
        """A notebook plays the log. Drawing belongs to a higher layer, which is loaded only now."""
        return importlib.import_module("odyssey_jax").Episode.from_log(self)._repr_html_()


def benchmark_number(provenance: Mapping[str, Any]) -> int | None:
    """A scene's number among the official ones, if it was imported as one."""
    return provenance.get("benchmark_scene") if provenance.get("source") == "odyssey" else None
