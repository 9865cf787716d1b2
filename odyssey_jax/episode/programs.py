"""Traced programs, kept on disk.

JAX's own cache finds a compiled program only once it has been traced and lowered again. For the tick and
the score, that takes longer than driving a hundred scenes.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jaxlib
from jax import export
from jax.tree_util import PyTreeDef

from odyssey_jax.episode.cache import keep_bytes, stored_bytes

T = TypeVar("T")


def kept_call(function: Callable[..., T], like: Any, *arguments: Any, **static: float) -> T:
    """`function(*arguments, **static)` within `jit`, traced once for all runs of this very code.

    It cannot be batched or differentiated. `function` must be one of this package's, and close over nothing.
    `like` is a pytree with the structure of the result.
    """
    leaves, tree = jax.tree.flatten(arguments)
    debugging = jax.config.jax_disable_jit or jax.config.jax_debug_nans  # type: ignore[attr-defined]
    if debugging or jax.default_backend() != "cpu" or not _all_ours(tree):
        return function(*arguments, **static)

    types, result = [jax.typeof(leaf) for leaf in leaves], jax.tree.structure(like)
    settings = jax.__version__, jaxlib.__version__, jax.config.values | {"jax_default_device": None}
    key = repr((function.__module__, function.__name__, static, tree, types, settings))

    def flat(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves), **static))

    if (program := stored_bytes("traces", key)) is None:
        shapes = [jax.ShapeDtypeStruct(one.shape, one.dtype, weak_type=one.weak_type) for one in types]
        keep_bytes("traces", key, program := bytes(export.export(jax.jit(flat))(*shapes).serialize()))
    return jax.tree.unflatten(result, export.deserialize(bytearray(program)).call(*leaves))


@functools.cache
def outline(kind: Any) -> Any:
    """A pytree with the structure that the annotations of a dataclass or a NamedTuple spell out."""
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        return kind(**{name: outline(part) for name, part in typing.get_type_hints(kind).items()})
    return 0


def _all_ours(tree: PyTreeDef) -> bool:
    """A user's traffic brings code that no key covers."""
    node = tree.node_data()
    known = node is None or node[0].__module__.partition(".")[0] in ("builtins", "odyssey_jax")
    return known and all(map(_all_ours, tree.children()))
