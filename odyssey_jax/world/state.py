"""What changes from tick to tick, and what an episode leaves behind."""

import enum
from typing import Any

from flax import struct
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.world.bodies import Actors, Ego
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.scripts import ScriptState
from odyssey_jax.world.tables import ByType

NEVER = 1 << 24  # the tick of something that has not happened


class End(enum.IntEnum):
    """Why an episode ended. In lower case, the first four reasons are the official `term_reason`."""

    RUNNING = 0
    ROUTE_DEVIATION = 1
    ROUTE_EXHAUSTED = 2
    DESTINATION_ARRIVAL = 3
    TIME_LIMIT = 4
    MODEL_FAIL = 5  # the plan was not finite
    OVERFLOW = 6  # the size class is too small for this episode


class Tally(struct.PyTreeNode):
    """What the rules have seen so far."""

    driven_m: Float[Array, ""]  # by the ego's centre, since the warm-up
    parts: ByType  # the state of each rule that has one


class Guidance(struct.PyTreeNode):
    """How far the route observation and the driving command have come."""

    route_arc: Float[Array, ""]
    log_row: Int[Array, ""]


class Arrival(struct.PyTreeNode):
    """How far the ego has come along the line that leads to the goal."""

    segment: Int[Array, ""]
    progress: Float[Array, ""]


class HeldPlan(struct.PyTreeNode):
    """The last plan that the controller took, for each tick until it takes the next."""

    origin: Float[Array, "3"]  # the ego's pose then, and so the frame of `poses`
    poses: Float[Array, "ticks 3"]
    speeds: Float[Array, " ticks"]  # these two are the controller's target
    curvatures: Float[Array, "ticks horizon"]


class State(struct.PyTreeNode):
    """An episode at one tick. Public: `tick`, `ego`, `actors`, `end`, `done` and `progress`."""

    tick: Int[Array, ""]
    end: Int[Array, ""]  # `End`
    ego: Ego
    history: Float[Array, "16 7"]  # pose, velocity and acceleration of the last ticks, oldest first
    opened: Int[Array, " sections"]  # the tick at which each section opened
    guidance: Guidance
    arrival: Arrival
    traffic: Traffic
    traffic_memory: Any
    actors: Actors
    tally: Tally
    inputs: tuple[str, ...] = struct.field(pytree_node=False)
    input_memory: ByType | None = None  # what those inputs keep of earlier ticks, if any does
    held: HeldPlan | None = None  # only at a lower rate of replanning
    scripts: ScriptState | None = None

    @property
    def done(self) -> Bool[Array, ""]:
        """Whether the episode has ended."""
        return self.end != End.RUNNING

    @property
    def progress(self) -> Float[Array, ""]:
        """The share of the way to the goal that lies behind the ego."""
        return self.arrival.progress


class Frames(struct.PyTreeNode):
    """What is recorded on every tick."""

    ego: Float[Array, "*ticks 7"]  # x, y, heading, speed, acceleration, steering angle, yaw rate
    series: dict[str, Array]  # what the rules record, by name
    actors: ByType | None  # what they record for each slot, until it has been summarised


class Trace(struct.PyTreeNode):
    """An episode from tick 0 to tick `steps`. Later entries are padding."""

    frames: Frames
    plans: Float[Array, "ticks poses 3"] | Float[Array, "ticks 8 2"] | None  # a pool keeps only sketches
    steps: Int[Array, ""]
    end: Int[Array, ""]  # `End`
    opened: Int[Array, " sections"]
    progress: Float[Array, ""]
    tally: Tally
    notes: dict[str, Any] | None = None  # of `rollout`: the planner's, each with a first axis of ticks
    scripts: ScriptState | None = None

    @property
    def ego(self) -> Ego:
        """The ego at each tick."""
        states = self.frames.ego
        speed, accel, steer, yaw_rate = (states[..., column] for column in range(3, 7))
        return Ego.at(states[..., :3], speed=speed, accel=accel, steer=steer, yaw_rate=yaw_rate)

    @property
    def clearance_m(self) -> Float[Array, " ticks"]:
        """The gap to the nearest road user at each tick; negative in contact."""
        return self.frames.series["clearance_m"]
