"""The least separation of two moving boxes, in continuous time and with a steady gradient.

A minimum of `boxes.separation` over ticks is a sawtooth: as one box passes the corner of another, the nearest
tick is decided now by the gap ahead and now by the gap aside. The separating axis test for the whole motion
has no such teeth. Each of the eight sides of the two boxes has an outward normal n and a signed gap g, which
changes by r from tick to tick. The motion is clear of the other box if

- one side's gap stays positive throughout, or
- one gap opens before another closes. For r_i < 0 < r_j, the sum r_j g_i - r_i g_j does not change with time.
  Divided by |r_j n_i - r_i n_j|, it is the distance by which the corner between those sides is missed.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from odyssey_jax.geometry.boxes import Boxes
from odyssey_jax.geometry.frames import Values, into_axes, norm

BLEND_M = 0.1  # sides whose gaps differ by about this much share the gradient
_LEAST_RATE_M = 1e-3  # of two gaps together, over two ticks; less is rounding
_LEAST_NORMAL = 0.05  # opposite sides have no corner between them


def swept_separation(length: Values, width: Values, other: Boxes) -> Float[Array, ""]:
    """By how much `other` misses a box of this size [m], or minus how far its path must move to miss it.

    `other` is in the frame of that box, on an odd number of ticks. The middle one is the nearest.

    >>> x, one = jnp.arange(-5.0, 6.0), jnp.ones(11)
    >>> diagonal = Boxes(x - 1.5, x + 1.5, one, 0 * one, one, one)  # a unit square passes another
    >>> round(float(swept_separation(1.0, 1.0, diagonal)), 3)
    0.707
    """
    gap, x, y = _sides(length, width, other)
    now = gap.shape[1] // 2
    # Aligned boxes have each side twice.
    sides = BLEND_M * (jax.nn.logsumexp(jnp.min(gap, axis=1) / BLEND_M) - math.log(2))

    rate = gap[:, now + 1] - gap[:, now - 1]
    closing, opening = -rate[:, None], rate[None]
    is_corner = (closing > 0) & (opening > 0) & (closing + opening > _LEAST_RATE_M)
    share = opening / jnp.where(is_corner, closing + opening, 1)
    gap, x, y = (share * one[:, None, now] + (1 - share) * one[None, :, now] for one in (gap, x, y))
    corners = gap / jnp.maximum(norm(x, y), _LEAST_NORMAL)
    return jnp.maximum(sides, jnp.max(corners, where=is_corner, initial=-jnp.inf))


def _sides(length: Values, width: Values, other: Boxes) -> tuple[Float[Array, "8 ticks"], ...]:
    """The gap at each side of the two boxes, and the x and y of its normal."""
    one, zero = jnp.ones_like(other.x), jnp.zeros_like(other.x)
    x, y = jnp.stack([one, zero, other.cos, -other.sin]), jnp.stack([zero, one, other.sin, other.cos])
    along, across = into_axes(x, y, other.cos[None], other.sin[None])
    reach = length * jnp.abs(x) + width * jnp.abs(y)
    reach += other.length[None] * jnp.abs(along) + other.width[None] * jnp.abs(across)
    centre = x * other.x[None] + y * other.y[None]
    return jnp.vstack([centre - reach / 2, -centre - reach / 2]), jnp.vstack([x, -x]), jnp.vstack([y, -y])
