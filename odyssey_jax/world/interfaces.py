"""What moves the world: a planner's plan, and the traffic."""

from typing import Any, Protocol

from flax import struct
from jaxtyping import Array, Float, Int, Int8

from odyssey_jax.rules import Rules
from odyssey_jax.world.bodies import Actors, Ego
from odyssey_jax.world.tables import World

Plan = Float[Array, "poses 3"]


class Moment(struct.PyTreeNode):
    """What traffic is told about the tick that it moves to."""

    tick: Int[Array, ""]
    ego: Ego
    previous_ego: Ego
    section_age: Int[Array, " sections"]  # ticks since each section opened; negative while it is closed
    lights: Int8[Array, " signals"]  # `Light`, in the order of `Scene.signals`
    scripted: Actors | None = None  # the scene's scripted actors, if it has any. They join the traffic's own


class Traffic(Protocol):
    """A pytree that moves the other actors."""

    def init(self, world: World, rules: Rules, now: Moment) -> tuple[Any, Actors]:
        """The memory and the actors at tick 0."""

    def step(self, memory: Any, world: World, rules: Rules, now: Moment) -> tuple[Any, Actors]:
        """The memory and the actors at the next tick."""
