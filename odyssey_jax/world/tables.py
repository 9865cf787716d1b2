"""The World: one scene as fixed tables, in float32, with the ego's first logged centre as the origin."""

from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Int8, Int16

from odyssey_jax.errors import InputError
from odyssey_jax.geometry.grid import RegionGrid
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.geometry.shapes import Shapes
from odyssey_jax.rules import Rules
from odyssey_jax.world.fleet_tables import Candidates, HandOff, Intents, Rails, Starts
from odyssey_jax.world.lanes import LaneMap
from odyssey_jax.world.sizes import capacity, padded_with

DRIVABLE, LAWFUL = 0, 1  # the regions of `Road.grid`: anywhere on the road; route lanes and junctions


class Log(struct.PyTreeNode):
    """The recorded drive."""

    rows: Int[Array, ""]
    poses: Float[Array, "3 rows"]  # of the rear axle
    speed: Float[Array, " rows"]
    arc: Float[Array, " rows"] = padded_with(FAR)
    command: Int[Array, " rows"]
    start: Float[Array, "3"]  # the first velocity of the centre along and across the body, and the yaw rate


class Sections(struct.PyTreeNode):
    """A section opens once the ego's centre projects onto `track` at its `opening_arc` or beyond."""

    track: Float[Array, "6 rows"] = padded_with(FAR)
    opening_arc: Float[Array, " sections"] = padded_with(jnp.inf)
    opening_row: Int[Array, " sections"]


class Signals(struct.PyTreeNode):
    """Logged lights, in the order of `Scene.signals`."""

    state: Int8[Array, "rows signals"]
    section: Int[Array, " signals"]


class Poses(struct.PyTreeNode):
    """Logged boxes, track after track."""

    rows: Float[Array, "poses 8"]  # the fields of `Boxes`, then the velocity
    span: Int[Array, "tracks 2"]  # each track's first and last row here


class Reel(struct.PyTreeNode):
    """What each clock shows at each age: the entries from `start[clock, age]` up to that of the next age.

    Clock 0 is the log's own time, and clock k + 1 is that of section k. A clock stays at `last_age`.
    """

    start: Int[Array, "clocks ages"]
    last_age: Int[Array, ""]
    entries: Int[Array, "entries 2"]  # the row of `Poses`, and track * 16 + kind * 2 + whether it spawns


class Route(struct.PyTreeNode):
    """The SD route, and the part of it that is scored."""

    line: Float[Array, "6 route_vertices"] = padded_with(FAR)
    heading: Float[Array, "2 route_vertices"]  # unwrapped, at each segment's start, and its change per metre
    segment_at: Int[Array, " route_metres"]  # the segment at each whole metre
    length: Float[Array, ""]
    span: Float[Array, "2"]  # arc lengths of the scored part; equal if there is none
    trusted: Bool[Array, ""]  # whether the span fits the log
    fence: Float[Array, "6 route_vertices"] = padded_with(FAR)  # the ego must stay near this line
    finish: Float[Array, "6 route_vertices"] = padded_with(FAR)  # and arrives at the end of this one
    finish_length: Float[Array, ""]
    goal: Float[Array, "2"]


class Edges(struct.PyTreeNode):
    """Directed edges of the SD graph."""

    shape: Int[Array, " edges"] = padded_with(-1)
    length: Float[Array, " edges"]
    start: Int[Array, " edges"]  # nodes
    end: Int[Array, " edges"]
    ends: Float[Array, "edges 2 2"]  # the positions of both
    on_route: Bool[Array, " edges"]
    against_route: Bool[Array, " edges"]  # the reverse twin of a route edge
    entry: Int[Array, " edges"]  # where in the route a drive that begins on it is; -1 if too far along


class Graph(struct.PyTreeNode):
    """The SD graph around the route, with its shortest paths."""

    edges: Edges
    distance: Float[Array, "nodes nodes"]  # infinite beyond the matcher's reach
    next_edge: Int16[Array, "nodes nodes"]
    stays_on_route: Bool[Array, "nodes nodes"]
    route_leaves: Bool[Array, " nodes"]
    route_enters: Bool[Array, " nodes"]
    route_edges: Int[Array, " route_edges"] = padded_with(-1)
    route_offsets: Float[Array, " route_edges"]  # where each starts, along the route's edges joined
    knots: Float[Array, "2 route_vertices"] = padded_with(
        FAR
    )  # positions along those edges, and on the route


class Road(struct.PyTreeNode):
    """Where the ego may drive."""

    grid: RegionGrid
    is_lane_level: Bool[Array, " shapes"]  # an ego within one of these polygons is not straddling
    centerline: Int[Array, " shapes"] = padded_with(-1)  # of each lane's outline, where heading is tested


class RedZones(struct.PyTreeNode):
    """The area that is forbidden while a set of one roadblock's connectors is red."""

    shape: Int[Array, " zones"]
    bounds: Float[Array, "4 zones"]
    signals: Int[Array, "zone_signals zones"] = padded_with(-1)
    roadblock: Int[Array, " zones"] = padded_with(-1)  # position in the route's roadblocks


class Approaches(struct.PyTreeNode):
    """Route lanes from which the ego reads other signals than those of the route's connectors."""

    centerline: Int[Array, " approaches"]
    bounds: Float[Array, "4 approaches"] = padded_with(FAR)
    end: Float[Array, "approaches 2"]
    source: Int[Array, "approaches signals"]  # the signal that each one shows from this lane; -1 is UNKNOWN


class StopLines(struct.PyTreeNode):
    """Ends of roadblocks where only some lanes lead on along the route."""

    pose: Float[Array, "stop_lines 4"]  # point and unit direction
    roadblock: Int[Array, " stop_lines"] = padded_with(-1)  # position in the route's roadblocks
    compatible: Bool[Array, "stop_lines route_lanes"]
    approach: Bool[Array, "stop_lines route_lanes"]


class RouteLanes(struct.PyTreeNode):
    """The lanes and lane connectors of the route's roadblocks."""

    outline: Int[Array, " route_lanes"] = padded_with(-1)
    centerline: Int[Array, " route_lanes"]
    roadblock: Int[Array, " route_lanes"]  # position in the route's roadblocks


class Reactive(struct.PyTreeNode):
    """The tables of reactive traffic."""

    logged: Reel  # the actors that still follow the log
    obstacles: Reel  # those of them that come near a rail, as the fleet sees them
    rails: Rails
    intents: Intents
    candidates: Candidates
    starts: Starts
    hand_off: HandOff
    is_candidate: Bool[Array, " tracks"]
    gates_ahead: Bool[Array, ""]  # whether the ego gate drops an actor that is tight ahead


class World(struct.PyTreeNode):
    """A prepared scene. Its fields are private, and may change in any release."""

    log: Log
    sections: Sections
    signals: Signals
    poses: Poses
    replay: Reel
    reactive: Reactive
    route: Route
    graph: Graph
    shapes: Shapes
    road: Road
    red_zones: RedZones
    approaches: Approaches
    route_lanes: RouteLanes
    stop_lines: StopLines
    lane_map: LaneMap
    slots_wanted: Int[Array, ""]
    time_shift: Float[Array, " tracks"] | None = None
    size: str = struct.field(pytree_node=False, default="")
    prepared_with: tuple[tuple[str, Any], ...] = struct.field(pytree_node=False, default=())

    def capacity(self, axis: str) -> int:
        """The length of an axis in this World's size class."""
        return capacity(self.size, axis)

    def with_time_shift(self, seconds: Float[Array, " _"]) -> Self:
        """This World with each of `Scene.tracks` running so much earlier along its own log.

        Poses are interpolated between rows, so they have a gradient. Who is present when does not change.
        """
        return self.replace(time_shift=jnp.zeros(self.capacity("tracks")).at[: len(seconds)].set(seconds))

    def check(self, rules: Rules) -> None:
        """Refuse a batch, and rules that differ from the ones built into the tables."""
        if jnp.ndim(self.log.rows) > 0:
            raise InputError("this function takes one World, not a batch: wrap the call in jax.vmap")
        for (name, built), (_, given) in zip(self.prepared_with, rules.prepared, strict=True):
            if built != given:
                raise InputError(
                    f"this World was prepared with {name}={built}, not {given}: prepare it again"
                )
