"""What the world shows on each tick: the planner's observation, and what adapters and sensors need."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int8

from odyssey_jax.engine.sensor import Frame
from odyssey_jax.inputs.observation import Observation, observation_of
from odyssey_jax.rules import Rules
from odyssey_jax.scene.types import Scene
from odyssey_jax.traffic import sections
from odyssey_jax.world.bodies import Actors, Ego
from odyssey_jax.world.log_table import origin
from odyssey_jax.world.state import State
from odyssey_jax.world.tables import World


class Truth(NamedTuple):
    """The world itself on one tick, in the World's frame: what an adapter works from."""

    ego: Ego
    actors: Actors
    lights: Int8[Array, "*rows signals"]

    @classmethod
    def of(cls, world: World, state: State) -> "Truth":
        """What adapters need of a State."""
        return cls(state.ego, state.actors, sections.lights(world, state.tick - state.opened))


class Snapshot(NamedTuple):
    """A Frame as the device has it: padded, and in the World's frame."""

    tick: Int[Array, ""]
    ego: Float[Array, "3"]
    actors: Float[Array, "slots 3"]
    actors_id: Int[Array, " slots"]  # -1 in empty slots
    lights: Int[Array, " signals"]
    light_rows: Int[Array, " signals"]

    @classmethod
    def of(cls, world: World, state: State) -> "Snapshot":
        """What cameras need of a State."""
        age, box = state.tick - state.opened, state.actors.box
        rows = jnp.minimum(world.sections.opening_row + jnp.maximum(age, 0), world.log.rows - 1)
        poses = jnp.column_stack([box.x, box.y, jnp.arctan2(box.sin, box.cos)])
        ids = jnp.where(state.actors.present, state.actors.id, -1)
        return cls(
            state.tick, state.ego.pose, poses, ids, sections.lights(world, age), rows[world.signals.section]
        )

    def frame(self, scene: Scene, opened: Any) -> Frame:
        """On the host. An actor that a user's traffic has made up has no look, and is left out."""
        tick, ego, actors, ids, lights, light_rows = map(np.asarray, self)
        shift, shown, signals = (
            np.append(origin(scene), 0),
            (ids >= 0) & (ids < len(scene.tracks)),
            len(scene.signals),
        )
        actors = actors[shown] + shift
        return Frame(
            opened, int(tick), ego + shift, actors, ids[shown], lights[:signals], light_rows[:signals]
        )


class View(NamedTuple):
    """The observation, and those of the other fields that were asked for."""

    obs: Observation
    truth: Truth | None = None
    snapshot: Snapshot | None = None

    @classmethod
    def of(cls, world: World, state: State, rules: Rules, extras: Collection[str]) -> "View":
        """`extras` names the other fields."""
        return cls(
            observation_of(world, state, rules),
            Truth.of(world, state) if "truth" in extras else None,
            Snapshot.of(world, state) if "snapshot" in extras else None,
        )
