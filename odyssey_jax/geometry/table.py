"""Tables: pytrees that are built from NumPy arrays on the host, and read as JAX arrays on the device."""

from typing import TYPE_CHECKING, Any, dataclass_transform

import jax
from flax import struct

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
