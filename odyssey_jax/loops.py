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

T = TypeVar("T")

# `compiler_options` for `jax.jit`. The second pass must go too, because it cannot compile a barrier.
KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting"}


def stored(values: T) -> T:
    """The same values, computed once.

    XLA's CPU backend inlines whatever feeds a gather or a concatenation, and computes it again for each
    element. This stops that, in programs compiled with `KEEP_BARRIERS`.
    """
    return lax.optimization_barrier(values)


def select(condition: Bool[Array, ""], if_true: T, if_false: T) -> T:
    """`jnp.where` on whole pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def take(table: T, index: Any) -> T:
    """Index the first axis of every array in a pytree."""
    return jax.tree.map(lambda column: column[index], table)


def first_true(mask: Bool[Array, " n"]) -> Int[Array, ""]:
    """The lowest true index, or `n`. An integer minimum vectorises on a CPU, and `argmax` does not."""
    return jnp.min(jnp.where(mask, jnp.arange(mask.size), mask.size))


def last_true(mask: Bool[Array, " n"]) -> Int[Array, ""]:
    """The highest true index, or -1."""
    return jnp.max(jnp.where(mask, jnp.arange(mask.size), -1))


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


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """The flag itself, or under `vmap` whether any episode has it, so that `lax.cond` stays a branch."""
    return flag


@any_in_batch.def_vmap
def _reduce_over_batch(_size: int, _batched: Any, flags: Bool[Array, " batch"]) -> tuple[Array, bool]:
    return any_in_batch(jnp.any(flags)), False


def one_by_one(search: Callable[..., T]) -> Callable[..., T]:
    """On a CPU, run `search` for one episode of a batch after another, so that each loops only as it needs.

    Arguments are copied for each episode, so they must be small, and `search` must close over no array.
    """

    def run(*arguments: Any) -> T:
        in_turn = jax.custom_batching.sequential_vmap(search) if jax.default_backend() == "cpu" else search
        return in_turn(*lax.stop_gradient(arguments))

    return run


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
