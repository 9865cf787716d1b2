"""What moves: the ego and the other actors. Positions are in the World's frame."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.boxes import Boxes
from odyssey_jax.geometry.frames import Values, norm
from odyssey_jax.rules import EGO_LENGTH_M, EGO_WIDTH_M, REAR_AXLE_TO_CENTER_M
from odyssey_jax.scene.types import ActorKind
from odyssey_jax.xla import stored


class Ego(struct.PyTreeNode):
    """The bicycle's state at the rear axle, in SI units."""

    xy: Float[Array, "*batch 2"]
    heading: Values
    speed: Values
    accel: Values
    steer: Values
    yaw_rate: Values
    slip: Values  # sideways speed, which only the logged first state has
    xy_lost: Float[Array, "*batch 2"]  # what rounding took from `xy`; the next step gives it back

    @classmethod
    def at(cls, pose: Float[Array, "*batch 3"], **motion: Values | float) -> "Ego":
        """An ego at this rear-axle pose. Whatever `motion` does not give is zero."""
        pose = jnp.asarray(pose, jnp.float32)
        zeros = jnp.zeros_like(pose[..., 2])
        fields = dict.fromkeys(("speed", "accel", "steer", "yaw_rate", "slip"), 0.0) | motion
        values = {name: zeros + value for name, value in fields.items()}
        return cls(xy=pose[..., :2], heading=pose[..., 2], xy_lost=jnp.zeros_like(pose[..., :2]), **values)

    @property
    def pose(self) -> Float[Array, "*batch 3"]:
        """The x, y and heading of the rear axle."""
        return jnp.concatenate([self.xy, self.heading[..., None]], axis=-1)

    @property
    def box(self) -> Boxes:
        """The body."""
        cos, sin = jnp.cos(self.heading), jnp.sin(self.heading)
        x, y = self.xy[..., 0] + REAR_AXLE_TO_CENTER_M * cos, self.xy[..., 1] + REAR_AXLE_TO_CENTER_M * sin
        return Boxes(*stored((x, y, cos, sin)), jnp.asarray(EGO_LENGTH_M), jnp.asarray(EGO_WIDTH_M))

    @property
    def center_speed(self) -> Values:
        """The speed of the box centre, which is what scoring and traffic call the ego's speed."""
        return norm(self.speed, REAR_AXLE_TO_CENTER_M * self.yaw_rate)


class Actors(struct.PyTreeNode):
    """The other actors at one tick. An actor may change its slot; `id` is what follows it."""

    id: Int[Array, " slots"]  # position in `Scene.tracks`
    kind: Int[Array, " slots"]  # `ActorKind`
    box: Boxes
    vx: Float[Array, " slots"]
    vy: Float[Array, " slots"]
    present: Bool[Array, " slots"]
    overflow: Bool[Array, ""]  # whether there were more actors than slots

    @classmethod
    def at(
        cls,
        pose: Float[Array, "slots 3"],
        *,
        speed: Values | float = 0.0,
        length: Values | float = 4.5,
        width: Values | float = 2.0,
        kind: Array | int = ActorKind.VEHICLE,
        present: Array | bool = True,
    ) -> "Actors":
        """Actors with these centres and headings, each moving the way it points. Ids are the slots."""
        x, y, heading = jnp.asarray(pose, jnp.float32).T
        cos, sin = jnp.cos(heading), jnp.sin(heading)
        box = Boxes(x, y, cos, sin, jnp.full_like(x, length), jnp.full_like(x, width))
        kind, present = jnp.full(len(x), kind, jnp.int32), jnp.full(len(x), present, bool)
        return cls(jnp.arange(len(x)), kind, box, speed * cos, speed * sin, present, jnp.array(False))

    @property
    def speed(self) -> Float[Array, " slots"]:
        """[m/s]"""
        return norm(self.vx, self.vy)
