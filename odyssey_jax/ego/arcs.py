"""The plan for which the controller commands a given acceleration and steers towards a given curvature."""

import jax.numpy as jnp
import numpy as np

from odyssey_jax.geometry.frames import Values
from odyssey_jax.world.interfaces import Plan

SPEED_LEAD_S = 1.1  # a plan this many seconds of acceleration faster than the ego commands that acceleration
PLAN_DT = 0.5
PLAN_TIMES = PLAN_DT * np.arange(1, 9, dtype=np.float32)


def circular_plan(speed: Values, curvature: Values) -> Plan:
    """Eight poses, 0.5 s apart, on a circle to the left [1/m] that is driven at a constant speed [m/s]."""
    travel = speed * PLAN_TIMES
    turn = curvature * travel
    # The derivative of sinc is NaN where the square of its argument underflows.
    chord = travel * jnp.sinc(jnp.where(jnp.abs(turn) < 1e-4, 0.0, turn) / (2 * jnp.pi))
    return jnp.stack([chord * jnp.cos(turn / 2), chord * jnp.sin(turn / 2), turn], axis=1)
