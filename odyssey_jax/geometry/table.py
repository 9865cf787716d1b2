"""Tables: pytrees that are built from NumPy arrays on the host, and read as JAX arrays on the device."""

import math
from typing import TYPE_CHECKING, Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from odyssey_jax.xla import stored

if TYPE_CHECKING:
    Column = Any
else:
    Column = jax.Array


def padded_with(fill: float) -> Any:
    """Declare a field whose padding is not zero."""
    return struct.field(metadata={"fill": fill})


@dataclass_transform(field_specifiers=(padded_with, struct.field))
class Table(struct.PyTreeNode):
    """Its fields are other tables, or `Column`s with their axes, such as `Float[Column, "3 rows"]`."""


class SharedColumn(struct.PyTreeNode):
    """One scene's column, left where it lies among those of other scenes. Index it as if it stood alone.

    The engine hands out the long columns of a World in this form, so code in the tick only ever indexes them.
    `column[:]` gives the whole array.
    """

    values: jax.Array  # of all scenes, with a first axis for them or with no axes but one
    scene: jax.Array
    shape: tuple[int, ...] = struct.field(pytree_node=False)  # of one scene's column

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> jax.Array:
        index = index if isinstance(index, tuple) else (index,)
        places = [part for part in index if not isinstance(part, slice)]
        axes = max(map(jnp.ndim, places), default=0)
        if axes and len(places) == len(index) and self.values.ndim == 1:
            return self._gathered(index)
        values = self.values.reshape(-1, *self.shape)[self.scene, *index]
        # NumPy leaves the axes of an index array in their place, unless a slice parts it from `scene`.
        slices = next((axis for axis, part in enumerate(index) if not isinstance(part, slice)), 0)
        return jnp.moveaxis(values, tuple(range(axes)), tuple(range(slices, slices + axes)))

    def _gathered(self, index: tuple[Any, ...]) -> jax.Array:
        """A CPU gathers several times faster by one index than by a tuple of them."""
        row, rest = self.scene, self.shape[len(index) :]
        for part, length in zip(jnp.broadcast_arrays(*index), self.shape, strict=False):
            row = row * length + jnp.clip(jnp.where(part < 0, part + length, part), 0, length - 1)
        start, size = stored(row[..., None] * math.prod(rest)), math.prod(rest)
        axes = lax.GatherDimensionNumbers((row.ndim,), (), (0,))
        return stored(lax.gather(self.values, start, axes, (size,), mode="promise_in_bounds")).reshape(
            row.shape + rest
        )


def window_of(column: Column, start: jax.Array, size: int, axis: int = 0) -> jax.Array:
    """`lax.dynamic_slice_in_dim` of a column, from a `start` that is not negative."""
    if not isinstance(column, SharedColumn):
        return lax.dynamic_slice_in_dim(column, start, size, axis, allow_negative_indices=False)
    starts: list[Any] = [column.scene, *[np.int32(0)] * len(column.shape)]
    sizes = [1, *column.shape]
    starts[axis + 1], sizes[axis + 1] = start, size
    scenes = column.values.reshape(-1, *column.shape)
    return lax.dynamic_slice(scenes, starts, sizes, allow_negative_indices=False)[0]
