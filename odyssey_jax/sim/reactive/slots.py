"""Arrays and pytrees whose last axis is slots, handled in the ways that a CPU vectorises."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.boxes import Boxes

T = TypeVar("T")
Packed = Float[Array, "6 ..."]  # the fields of `Boxes` in one array, which a loop slices in one step


def apart(tree: T) -> T:
    """Compute these arrays once, by themselves. XLA's CPU backend would fuse them into each reader.

    It drops an `optimization_barrier` before it fuses, but it keeps a call that may not be inlined.
    """
    if jax.default_backend() != "cpu":
        return tree
    with set_xla_metadata(inlineable="false"):
        return _identity(tree)


@jax.jit
def _identity(tree: T) -> T:
    return tree


def fold(combine: Callable[[Array, Array], Array], values: Array, axes: int = 1) -> Array:
    """Reduce short leading axes row by row, which is many times faster than XLA's reduction."""
    values = apart(values)
    for _ in range(axes):
        values = functools.reduce(combine, jnp.unstack(values))
    return values


def count_true(mask: Bool[Array, "rows ..."]) -> Int[Array, "..."]:
    """How many rows are true."""
    return apart(functools.reduce(lax.add, jnp.unstack(mask.astype(jnp.int32))))


def first_where(mask: Bool[Array, "rows slots"], values: Int[Array, "rows slots"]) -> Int[Array, " slots"]:
    """The value in each slot's first true row, or -1."""
    found = jnp.full_like(values[0], -1)
    for chosen, row in reversed(list(zip(jnp.unstack(apart(mask)), jnp.unstack(values), strict=True))):
        found = lax.select(chosen, row, found)
    return apart(found)


def pack(boxes: Boxes) -> Packed:
    """The boxes in one array; `Boxes(*packed)` gives them back."""
    return apart(jnp.concatenate(apart(expand(jnp.broadcast_arrays(*jax.tree.leaves(boxes)), 0))))


def row_of(table: Any, row: Int[Array, " slots"]) -> Array:
    """One row's entry for each slot."""
    return jnp.take_along_axis(table, row[None], axis=0, mode="promise_in_bounds")[0]


def pick(tree: T, slot: Any) -> T:
    """Index the slots of every array in a pytree."""
    return jax.tree.map(lambda values: values[..., slot], tree)


def join(*trees: T) -> T:
    """Concatenate pytrees along their slots."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=-1), *trees)


def blend(chosen: Bool[Array, " slots"], if_true: T, if_false: T) -> T:
    """`jnp.where` on the slots of whole pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(jnp.broadcast_to(chosen, b.shape), a, b), if_true, if_false)


def expand(tree: T, axis: int | tuple[int, ...]) -> T:
    """Give every array of a pytree new axes, to broadcast."""
    return jax.tree.map(lambda values: jnp.expand_dims(values, axis), tree)


def fill(vacant: Bool[Array, " slots"], wanting: Bool[Array, " n"]) -> Int[Array, " slots"]:
    """Give the true indices of `wanting` to the vacant slots, in order. Other slots get -1."""
    slots = len(vacant)
    rank = jnp.where(wanting, jnp.cumsum(wanting) - 1, slots)
    queue = jnp.full(slots, -1).at[rank].set(jnp.arange(len(wanting)), mode="drop")
    return apart(jnp.where(vacant, queue[jnp.cumsum(vacant) - 1], -1))
