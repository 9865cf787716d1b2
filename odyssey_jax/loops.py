"""Control flow that skips work under `vmap`, where `lax.cond` would run both branches.

These serve searches and discrete decisions, so no gradient passes through them. Some have two forms, which
give the same results: a CPU runs a plain loop for one episode, and an accelerator steps the whole batch and
masks the episodes that are done. `xla.for_cpu` decides between the forms, so that their callers never do.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from odyssey_jax.xla import any_in_batch, decided, first_true, for_cpu, while_any

T = TypeVar("T")


def select(condition: Bool[Array, "*rows"], if_true: T, if_false: T) -> T:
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

    def strike_first(carry: tuple[Array, T]) -> tuple[Array, T]:
        (left, value), index = carry, first_true(carry[0])
        value = select(index < mask.size, lax.stop_gradient(visit(index, value)), value)
        return left & (jnp.arange(mask.size) > index), value

    if not for_cpu():
        unvisited = mask, lax.stop_gradient(initial)
        return decided(while_any(lambda carry: jnp.any(carry[0]), strike_first, unvisited)[1])
    start = (first_true(mask), lax.stop_gradient(initial))
    return decided(lax.while_loop(lambda carry: carry[0] < mask.size, body, start)[1])


def for_range(
    first: Int[Array, ""], end: Int[Array, ""], visit: Callable[[Int[Array, ""], T], T], initial: T
) -> T:
    """`lax.fori_loop` between bounds that differ from episode to episode."""
    if for_cpu():
        return lax.fori_loop(first, end, visit, initial)

    def body(carry: tuple[Array, T]) -> tuple[Array, T]:
        index, value = carry
        return index + 1, select(index < end, visit(index, value), value)

    return while_any(lambda carry: carry[0] < end, body, (first, initial))[1]


def for_range_each(
    first: Int[Array, ""], end: Int[Array, ""], *folds: tuple[Callable[[Int[Array, ""], Any], Any], Any]
) -> list[Any]:
    """`for_range` of each pair of `visit` and `initial`. An accelerator does them all in one loop."""
    if for_cpu():
        return [for_range(first, end, *fold) for fold in folds]

    def visit_all(index: Int[Array, ""], values: list[Any]) -> list[Any]:
        return [visit(index, value) for (visit, _), value in zip(folds, values, strict=True)]

    return for_range(first, end, visit_all, [initial for _, initial in folds])


def only_if(needed: Bool[Array, ""], compute: Callable[[], T], otherwise: T, *, small: bool = False) -> T:
    """`compute()` if `needed`, else `otherwise`. A batch computes it only when some episode needs it.

    An accelerator always computes what is `small`: about as many launches as the branch itself would take.
    """
    otherwise = lax.stop_gradient(otherwise)
    if small and not for_cpu():
        return select(needed, lax.stop_gradient(compute()), otherwise)
    found = lax.cond(
        any_in_batch(needed),
        lambda: select(needed, lax.stop_gradient(compute()), otherwise),
        lambda: otherwise,
    )
    return decided(found)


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
