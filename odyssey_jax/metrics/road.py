"""Where on the map the ego is."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from odyssey_jax.geometry.boxes import Boxes
from odyssey_jax.geometry.shapes import bounds_hold, bounds_of
from odyssey_jax.loops import for_each
from odyssey_jax.world.tables import DRIVABLE, LAWFUL, World

_REGIONS = np.array([DRIVABLE] * 4 + [LAWFUL])


def is_off_road(world: World, ego: Boxes) -> Bool[Array, ""]:
    """Whether a corner is off the road, or the centre is in neither a route lane nor a junction."""
    x, y = ego.corners()
    return ~jnp.all(
        world.road.grid.contains(jnp.asarray(_REGIONS), jnp.append(x, ego.x), jnp.append(y, ego.y))
    )


def is_straddling(world: World, ego: Boxes) -> Bool[Array, ""]:
    """Whether no single lane, roadblock, junction or car park holds all four corners."""
    x, y = ego.corners()

    def holds(shape: Int[Array, ""], held: Bool[Array, ""]) -> Bool[Array, ""]:
        return held | jnp.all(world.shapes.contains(shape, x, y))

    around = world.road.is_lane_level & bounds_hold(world.shapes.bounds, bounds_of(x, y))
    return ~for_each(around, holds, jnp.array(False))
