"""Control flow that skips work under `vmap`, where `lax.cond` would run both branches.

These serve searches and discrete decisions, so no gradient passes through them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from odyssey_jax.xla import any_in_batch, first_true

T = TypeVar("T")


def select(condition: Bool[Array, ""], if_true: T, if_false: T) -> T:
    """`jnp.where` on whole pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def take(table: T, index: Any) -> T:
    """Index the first axis of every array in a pytree."""
    return jax.tree.map(lambda column: column[index], table)


def for_each(mask: Bool[Array, " n"], visit: Callable[[Int[Array, ""], T], T], initial: T) -> T:
    """Fold `visit` over the true indices of `mask`, in order. A batch takes as long as its fullest mask."""

    def body(carry: tuple[Array, T]) -> tuple[Array, T]:
        index, value = carry
        return first_true(mask & (jnp.arange(mask.size) > index)), lax.stop_gradient(visit(index, value))

    start = (first_true(mask), lax.stop_gradient(initial))
    return lax.while_loop(lambda carry: carry[0] < mask.size, body, start)[1]


def only_if(needed: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `needed`, else `otherwise`. A batch computes it only when some episode needs it."""
    otherwise = lax.stop_gradient(otherwise)
    return lax.cond(
        any_in_batch(needed),
        lambda: select(needed, lax.stop_gradient(compute()), otherwise),
        lambda: otherwise,
    )


def in_blocks(compute: Callable[[Any], T], inputs: Any, count: Int[Array, ""], *, size: int) -> T:
    """Map `compute` over blocks of `size` rows, as far as row `count`. Later blocks come back as zeros."""
    rows = len(jax.tree.leaves(inputs)[0])
    inputs = lax.stop_gradient(inputs)
    shapes = jax.eval_shape(compute, take(inputs, slice(size)))
    zeros = jax.tree.map(lambda block: jnp.zeros((rows, *block.shape[1:]), block.dtype), shapes)

    def body(block: Array, outputs: T) -> T:
        start = jnp.minimum(block * size, rows - size)
        found = compute(jax.tree.map(lambda column: lax.dynamic_slice_in_dim(column, start, size), inputs))
        return jax.tree.map(
            lambda column, part: lax.dynamic_update_slice_in_dim(column, lax.stop_gradient(part), start, 0),
            outputs,
            found,
        )

    return lax.fori_loop(0, -(-count // size), body, zeros)


def scan_first(
    step: Callable[[Any, Any], tuple[Any, T]], carry: Any, inputs: Any, count: Int[Array, ""]
) -> T:
    """The outputs of `lax.scan` over the first `count` rows. Later rows come back as zeros."""
    rows = len(jax.tree.leaves(inputs)[0])
    shapes = jax.eval_shape(step, carry, take(inputs, 0))[1]
    zeros = jax.tree.map(lambda row: jnp.zeros((rows, *row.shape), row.dtype), shapes)

    def body(index: Array, state: tuple[Any, T]) -> tuple[Any, T]:
        carry, found = step(state[0], take(inputs, index))
        write = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return lax.stop_gradient((carry, jax.tree.map(write, state[1], found)))

    return lax.fori_loop(0, count, body, (carry, zeros))[1]
