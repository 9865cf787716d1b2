"""The World: one scene as fixed tables, in float32, with the ego's first logged centre as the origin."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self, TypeVar

import jax.numpy as jnp
import shapely
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Int8

from odyssey_jax.errors import InputError
from odyssey_jax.geometry.polyline import Points
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.geometry.shapes import Shapes, ShapesBuilder
from odyssey_jax.geometry.table import Column, Table, padded_with
from odyssey_jax.rules import Rules
from odyssey_jax.scene.span import Span
from odyssey_jax.scene.types import Scene
from odyssey_jax.world.fleet_tables import Baselines, Candidates, HandOff, Intents, Starts
from odyssey_jax.world.scripts import Scripts
from odyssey_jax.world.sizes import capacity

BLOCK_ROWS = 16
VERTICES_PER_METRE = 2  # `prepare` thins denser routes, which bounds every search along one
NEAR_M = 10.0, 30.0

T = TypeVar("T")


class ByType(struct.PyTreeNode):
    """Pytrees that are looked up by their type. Rules and inputs keep their own tables and states in one.

    >>> ByType.of([1.5, "text"])[float]
    1.5
    """

    by_name: dict[str, Any]

    @classmethod
    def of(cls, parts: Iterable[Any]) -> Self:
        """No two of them may have types of the same name."""
        named = [(type(part).__name__, part) for part in parts]
        assert len(dict(named)) == len(named), [name for name, _ in named]
        return cls(dict(named))

    def __getitem__(self, kind: type[T]) -> T:
        return self.by_name[kind.__name__]

    def values(self) -> Iterable[Any]:
        """All of them."""
        return self.by_name.values()


class Log(Table):
    """The recorded drive."""

    rows: Int[Column, ""]
    poses: Float[Column, "3 rows"]  # of the rear axle
    speed: Float[Column, " rows"]
    near: Int[Column, "rows 2"]  # the first and the last row within `NEAR_M` behind and ahead of each
    command: Int[Column, " rows"]
    start: Float[Column, "3"]  # the first velocity of the centre along and across the body, and the yaw rate


class Sections(Table):
    """A section opens once the ego's centre projects onto `track` at its `opening_arc` or beyond."""

    track: Float[Column, "6 rows"] = padded_with(FAR)
    # Runs of `BLOCK_ROWS` segments: a point on each, the radius that holds all of it, and its last arc.
    blocks: Float[Column, "4 track_blocks"] = padded_with(FAR)
    opening_arc: Float[Column, " sections"] = padded_with(jnp.inf)
    opening_row: Int[Column, " sections"]


class Signals(Table):
    """Logged lights, in the order of `Scene.signals`."""

    state: Int8[Column, "rows signals"]
    section: Int[Column, " signals"]


class Poses(Table):
    """Logged boxes, track after track."""

    rows: Float[Column, "poses 8"]  # the fields of `Boxes`, then the velocity
    span: Int[Column, "tracks 2"]  # each track's first and last row here


class Playback(Table):
    """What each clock shows at each age: the entries from `start[clock, age]` up to that of the next age.

    Clock 0 is the log's own time, and clock k + 1 is that of section k. A clock stays at `last_age`.
    """

    start: Int[Column, "clocks ages"]
    last_age: Int[Column, ""]
    entries: Int[Column, "entries 2"]  # the row of `Poses`, and track * 16 + kind * 2 + whether it spawns


class Route(Table):
    """The SD route, and the part of it that is scored."""

    line: Float[Column, "6 route_vertices"] = padded_with(FAR)
    heading: Float[Column, "2 route_vertices"]  # unwrapped, at each segment's start, and its change per metre
    segment_at: Int[Column, " route_metres"]  # the segment at each whole metre
    length: Float[Column, ""]
    span: Float[Column, "2"]  # arc lengths of the scored part; equal if there is none
    trusted: Bool[Column, ""]  # whether the span fits the log
    course: Float[Column, "6 route_vertices"] = padded_with(FAR)  # the ego must stay near this line
    finish: Float[Column, "6 route_vertices"] = padded_with(FAR)  # and arrives at the end of this one
    finish_length: Float[Column, ""]
    goal: Float[Column, "2"]


class Reactive(Table):
    """The tables of reactive traffic."""

    logged: Playback  # the actors that still follow the log
    obstacles: Playback  # those of them that come near a baseline, as the fleet sees them
    baselines: Baselines
    intents: Intents
    candidates: Candidates
    starts: Starts
    hand_off: HandOff
    is_candidate: Bool[Column, " tracks"]
    gates_ahead: Bool[Column, ""]  # whether the ego gate drops an actor that is tight ahead


class BuildContext(NamedTuple):
    """What the rules and the inputs build their tables from, on the host."""

    scene: Scene
    rules: Rules
    reach: shapely.Geometry  # where the ego can get to, in the scene frame
    shapes: ShapesBuilder  # takes polygons and lines in the scene frame, for `World.shapes`
    signals: Signals
    line: Points  # the route, in the World's frame
    span: Span  # its scored part


class World(Table):
    """A prepared scene. Its fields are private, and may change in any release."""

    log: Log
    sections: Sections
    signals: Signals
    poses: Poses
    replay: Playback
    reactive: Reactive
    route: Route
    shapes: Shapes
    parts: ByType  # the tables that belong to one rule or to one input
    slots_wanted: Int[Column, ""]
    time_shift: Float[Column, " tracks"] | None = None
    scripts: Scripts = None  # type: ignore[assignment]
    size: str = struct.field(pytree_node=False, default="")
    prepared_with: tuple[tuple[str, Any], ...] = struct.field(pytree_node=False, default=())

    def capacity(self, axis: str) -> int:
        """The length of an axis in this World's size class."""
        return capacity(self.size, axis)

    def with_time_shift(self, seconds: Float[Array, " _"]) -> Self:
        """This World with each of `Scene.tracks` running so much earlier along its own log.

        Poses are interpolated between rows, so they have a gradient. Who is present when does not change.
        """
        seconds = jnp.asarray(seconds)
        if seconds.ndim != 1 or len(seconds) > self.capacity("tracks"):
            raise InputError(f"a time shift has a number for each track, and not the shape {seconds.shape}")
        return self.replace(time_shift=jnp.zeros(self.capacity("tracks")).at[: len(seconds)].set(seconds))

    def with_room_for_scripts(self) -> Self:
        """An unpadded World in the form of one with scripted actors, so that the two can be batched."""
        return self if self.scripts is not None else self.replace(scripts=Scripts.empty())

    def check(self, rules: Rules) -> None:
        """Refuse a batch, and rules that differ from the ones built into the tables."""
        if jnp.ndim(self.log.rows) > 0:
            raise InputError("this function takes one World, not a batch: wrap the call in jax.vmap")
        for (name, built), (_, given) in zip(self.prepared_with, rules.prepared, strict=True):
            if built != given:
                raise InputError(
                    f"this World was prepared with {name}={built}, not {given}: prepare it again"
                )
