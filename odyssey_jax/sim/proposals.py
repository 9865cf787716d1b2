"""The parts of a planner in the manner of PDM-Closed: paths, forecasts, and drives along the paths.

Each function takes one path and one proposal, in any one frame, and `vmap` adds the others.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float

from odyssey_jax.geometry.boxes import Boxes, separation
from odyssey_jax.geometry.frames import Values, into_axes
from odyssey_jax.rules import EGO_LENGTH_M, EGO_WIDTH_M, REAR_AXLE_TO_CENTER_M

FRONT_M = REAR_AXLE_TO_CENTER_M + EGO_LENGTH_M / 2  # from the rear axle to the bumpers
REAR_M = EGO_LENGTH_M - FRONT_M
_INDEX_BITS = 10  # of a squared distance's 23, which leaves it four digits


class Place(NamedTuple):
    """Where something is by a path: how far along [m], how far to its left [m], and the path's direction."""

    arc: Values
    aside: Values
    cos: Values
    sin: Values


class Path(struct.PyTreeNode):
    """At most 1024 poses, `step_m` apart, with unwrapped headings."""

    x: Float[Array, "*paths points"]
    y: Float[Array, "*paths points"]
    heading: Float[Array, "*paths points"]
    step_m: float = struct.field(pytree_node=False)

    @property
    def arc(self) -> Float[np.ndarray, " points"]:
        """[m]"""
        return self.step_m * np.arange(self.x.shape[-1], dtype=np.float32)

    def sample(self, values: Float[Array, " points"], arc: Values) -> Values:
        """Interpolate one value a point. Beyond the ends, the end's value holds."""
        position = jnp.clip(arc / self.step_m, 0, len(values) - 1)
        index = jnp.minimum(position.astype(jnp.int32), len(values) - 2)
        return values[index] + (position - index) * (values[index + 1] - values[index])

    def locate(self, x: Float[Array, " n"], y: Float[Array, " n"]) -> Place:
        """Points in the axes of their nearest pose, so that the path goes straight on beyond its ends."""
        square = lax.stop_gradient((x[None] - self.x[:, None]) ** 2 + (y[None] - self.y[:, None]) ** 2)
        # With the index in the lowest bits, one integer minimum does the work of a slow `argmin`.
        coarse = lax.bitcast_convert_type(square.astype(jnp.float32), jnp.int32) >> _INDEX_BITS << _INDEX_BITS
        index = jnp.min(coarse | jnp.arange(len(self.x))[:, None], axis=0) & (1 << _INDEX_BITS) - 1
        poses = jnp.stack([self.x, self.y, jnp.cos(self.heading), jnp.sin(self.heading)], axis=1)
        near_x, near_y, cos, sin = poses[index].T
        along, aside = into_axes(x - near_x, y - near_y, cos, sin)
        return Place(self.step_m * index + along, aside, cos, sin)

    def shifted(self, aside: Values, slope: Values | float = 0.0) -> Self:
        """The path `aside` metres to the left, where that offset grows by `slope` a metre."""
        return self.replace(
            x=self.x - aside * jnp.sin(self.heading),
            y=self.y + aside * jnp.cos(self.heading),
            heading=self.heading + jnp.arctan(slope),
        )

    def ego_boxes(self, arc: Values) -> Boxes:
        """The ego's body with its rear axle at these arc lengths."""
        x, y, heading = (self.sample(values, arc) for values in (self.x, self.y, self.heading))
        cos, sin = jnp.cos(heading), jnp.sin(heading)
        x, y = x + REAR_AXLE_TO_CENTER_M * cos, y + REAR_AXLE_TO_CENTER_M * sin
        return Boxes(x, y, cos, sin, jnp.full_like(x, EGO_LENGTH_M), jnp.full_like(x, EGO_WIDTH_M))


class Motion(NamedTuple):
    """Distance along a path [m], speed [m/s] and acceleration [m/s^2]."""

    arc: Values
    speed: Values
    accel: Values


class Leads(NamedTuple):
    """What may be ahead on a path: the arc length of its near end [m], and its speed along the path."""

    arc: Float[Array, "*steps actors"]
    speed: Float[Array, "*steps actors"]
    in_the_way: Bool[Array, "*steps actors"]


def coast(speed: Values, accel: Values, time: Values, *, accel_for_s: Values | float) -> Motion:
    """The motion of something that keeps its acceleration for a while, or until it stands."""
    lasting = jnp.minimum(jnp.minimum(time, accel_for_s), speed / jnp.maximum(-accel, 1e-6))
    after = speed + accel * lasting
    return Motion(after * time - accel * lasting**2 / 2, after, jnp.where(lasting < time, 0.0, accel))


def moved(boxes: Boxes, course: Values, travel: Values, turn: Values) -> Boxes:
    """Boxes that set off along `course` [rad] and go `travel` metres on a circle, turning by `turn`."""
    cos, sin = jnp.cos(turn / 2), jnp.sin(turn / 2)
    chord = travel * (1 - turn**2 / 24)  # within 0.4 % up to a right angle
    dx, dy = into_axes(jnp.cos(course), jnp.sin(course), cos, -sin)
    new_cos, new_sin = into_axes(boxes.cos, boxes.sin, cos * cos - sin * sin, -2 * sin * cos)
    return boxes.replace(x=boxes.x + chord * dx, y=boxes.y + chord * dy, cos=new_cos, sin=new_sin)


def roll_out(
    law: Callable[[Motion, Leads], Values], start: Motion, leads: Leads, *, dt: float, max_jerk: Values
) -> tuple[Motion, Float[Array, " steps"]]:
    """The motion after each step under an acceleration `law`, and what the law asked for on it."""

    def step(now: Motion, leads: Leads) -> tuple[Motion, tuple[Motion, Array]]:
        wanted = law(now, leads)
        accel = now.accel + jnp.clip(wanted - now.accel, -max_jerk * dt, max_jerk * dt)
        speed = jnp.maximum(now.speed + dt * (now.accel + accel) / 2, 0)
        after = Motion(now.arc + dt * (now.speed + speed) / 2, speed, accel)
        return after, (after, wanted)

    return lax.scan(step, start, leads)[1]


def clearances(ego: Boxes, others: Boxes) -> Float[Array, "steps actors"]:
    """The `separation` between the ego at each step and each other box at that step [m].

    It is a loop because XLA would otherwise work out the sines of both boxes anew for every pair.
    """
    return lax.map(lambda pair: separation(*pair), (ego, others))
