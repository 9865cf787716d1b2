"""Section clocks, and the signals that run on them."""

import jax.numpy as jnp
from jaxtyping import Array, Int, Int8

from odyssey_jax.geometry.segments import nearest
from odyssey_jax.loops import stored
from odyssey_jax.scene.types import Light
from odyssey_jax.world.bodies import Ego
from odyssey_jax.world.tables import Sections, World


def open_sections(
    sections: Sections, opened: Int[Array, " sections"], ego: Ego, tick: Int[Array, ""]
) -> Int[Array, " sections"]:
    """Each section's opening tick, once those that `ego` has reached have opened at `tick`."""
    box = ego.box
    reached = sections.opening_arc <= nearest(sections.track, jnp.stack([box.x, box.y])).arc
    return jnp.where(reached, jnp.minimum(opened, tick), opened)


def lights(world: World, section_age: Int[Array, " sections"]) -> Int8[Array, " signals"]:
    """Each signal's `Light`: UNKNOWN before its section opens, and after its clock has passed the log."""
    row = jnp.where(section_age >= 0, world.sections.opening_row + section_age, world.log.rows)
    row = stored(stored(row)[world.signals.section])
    logged = world.signals.state[row, jnp.arange(len(row))]
    return stored(jnp.where(row < world.log.rows, logged, jnp.int8(Light.UNKNOWN)))
