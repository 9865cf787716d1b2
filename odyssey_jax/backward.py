"""What makes a gradient through an episode cheap. None of it changes a value."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax
from jaxtyping import Array

from odyssey_jax.xla import DECIDED

P = ParamSpec("P")
T = TypeVar("T")

_LONG_TABLE = 2**16  # elements


def gradient_options() -> dict[str, Any]:
    """The `compiler_options` for `jax.jit` of a gradient through an episode, which has thousands of kernels.

    XLA's newer code generator for a CPU keeps over a megabyte for each kernel. These options choose the older
    one. JAX 0.11.1 has dropped it, so from that version on they are empty.

    >>> import jax.numpy as jnp
    >>> float(jax.jit(jax.grad(jnp.square), compiler_options=gradient_options())(3.0))
    6.0
    """
    return {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11, 1) else {}


def keeping_decisions(function: Callable[P, T]) -> Callable[P, T]:
    """A loop's body whose gradient keeps its arguments and what searches found, and recomputes the rest."""
    is_decided = jax.checkpoint_policies.save_only_these_names(DECIDED)

    def is_kept(primitive: Any, *operands: Any, **options: Any) -> bool:
        if primitive is lax.gather_p:  # else a branch would copy the whole table for its backward pass
            return operands[0].size >= _LONG_TABLE
        return primitive in (lax.argmin_p, lax.argmax_p) or is_decided(primitive, *operands, **options)

    return jax.checkpoint(function, prevent_cse=False, policy=is_kept)


@jax.custom_jvp
def with_slope_of(value: Array, twin: Array) -> Array:
    """`value`, with the derivative of `twin`, which is computed only if a derivative is asked for."""
    return value


with_slope_of.defjvp(lambda values, slopes: (values[0], slopes[1]))
