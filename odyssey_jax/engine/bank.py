"""The scenes of a pool, each held once however many rows drive it."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Int

from odyssey_jax import xla
from odyssey_jax.engine.packing import Packed, pack
from odyssey_jax.geometry.table import SharedColumn
from odyssey_jax.world.sizes import Padding, aligned_zeros, paddings
from odyssey_jax.world.tables import World

LONG = 512  # entries in the class "standard". A longer table is indexed where it lies, and never copied
_ROOM_AT_ONCE = 64  # a pool up to this width has room for a scene in each row; a wider one grows as it needs
_LEAST_ROOM, _GROWTH = 16, 4


class SceneTables(NamedTuple):
    """A scene as the engine takes it."""

    key: str  # equal only for equal tables
    size: str  # the smallest class that holds them
    load: Callable[[], World]  # gives them on the host, not padded
    scripted: bool = False  # whether they have `World.scripts`. Only those that agree in this share a bank

    def with_room_for_scripts(self) -> "SceneTables":
        """The same scene, for a bank of scenes with scripted actors."""
        return self._replace(load=lambda: self.load().with_room_for_scripts(), scripted=True)


class Scenes(struct.PyTreeNode):
    """Worlds with a first axis of scenes."""

    short: Packed[list[Array]]
    long: tuple[Array, ...]
    tree: PyTreeDef = struct.field(pytree_node=False)
    shapes: tuple[tuple[int, ...] | None, ...] = struct.field(pytree_node=False)  # None for the short leaves

    def world(self, scene: Int[Array, ""], *, copy: bool = False) -> World:
        """One of them. Unless it is a `copy`, its long tables are `SharedColumn`s."""
        short = iter(self.short.replace(words=self.short.words[scene]).unpacked())  # type: ignore[attr-defined]
        tables = zip(self.long, filter(None, self.shapes), strict=True)
        columns = (SharedColumn(values, scene, shape) for values, shape in tables)
        long = (column[:] if copy else column for column in columns)
        return jax.tree.unflatten(self.tree, [next(long if shape else short) for shape in self.shapes])


class Bank:
    """Room for scenes of one size class. The one that was used longest ago gives way to a new one."""

    def __init__(self, like: World, size: str, width: int, *, room: int | None = None) -> None:
        like = like.replace(size=size)
        self._size, self._width = size, width
        self._paddings = paddings(like, size)
        self._is_long = tuple(math.prod(one.shape) > LONG for one in paddings(like, "standard"))
        self._tree = jax.tree.structure(like)
        self._written: set[int] = set()
        self._places: dict[str, int] = {}
        self.room = room or (width if width <= _ROOM_AT_ONCE else _LEAST_ROOM)
        self._held = self._blank(self.room) if xla.for_cpu() else jax.device_put(self._blank(self.room))
        self._on_device: Scenes | None = None

    @property
    def scenes(self) -> Scenes:
        """On the device. A CPU reads the host's aligned arrays in place."""
        if self._on_device is None:
            long = (t.ravel() if xla.for_cpu() and t.size < 2**31 else t for t in self._held.long)
            self._on_device = jax.device_put(self._held.replace(long=tuple(long)))
        return self._on_device

    def place(self, scene: SceneTables, in_use: Collection[int]) -> int:
        """The index of a scene, which is loaded if it is not here. No program may be running."""
        if (index := self._places.pop(scene.key, None)) is None:
            tables = scene.load()
            self._write(index := self._vacancy(in_use), tables)
        self._places[scene.key] = index
        return index

    def _vacancy(self, in_use: Collection[int]) -> int:
        if len(self._places) == self.room:
            for key, index in self._places.items():
                if index not in in_use:
                    return self._places.pop(key)
            old, self.room = self._held, min(_GROWTH * self.room, self._width)
            self._held = self._put(self._blank(self.room), 0, old)
        return len(self._places)

    def _write(self, index: int, tables: World) -> None:
        on_cpu = xla.for_cpu()
        held, row = (self._held, index) if on_cpu else (self._blank(1), 0)
        long, short, zeroed = iter(held.long), [], not (on_cpu and index in self._written)
        for table, padding, shape in zip(jax.tree.leaves(tables), self._paddings, held.shapes, strict=True):
            if shape:
                padding.write(table, np.asarray(next(long))[row], zeroed=zeroed)
            else:
                short.append(padding.write(table, np.zeros(padding.shape, padding.dtype)))
        held.short.words[row] = pack(short).words
        self._written.add(index)
        self._held, self._on_device = held if on_cpu else self._put(self._held, index, held), None

    def _put(self, held: Scenes, start: int, new: Scenes) -> Scenes:
        if not xla.for_cpu():
            return _put_on_device(held, start, new)
        for table, part in zip(jax.tree.leaves(held), jax.tree.leaves(new), strict=True):
            table[start : start + len(part)] = part
        return held

    def _blank(self, room: int) -> Scenes:
        def of(wanted: bool) -> list[Padding]:
            return [one for one, long in zip(self._paddings, self._is_long, strict=True) if long == wanted]

        short: Any = pack([np.zeros(one.shape, one.dtype) for one in of(False)])
        short = short.replace(words=aligned_zeros((room, len(short.words)), np.dtype(np.uint32)))
        long: Any = tuple(aligned_zeros((room, *one.shape), one.dtype) for one in of(True))
        shapes = (
            one.shape if long else None for one, long in zip(self._paddings, self._is_long, strict=True)
        )
        return Scenes(short, long, self._tree, tuple(shapes))


@functools.partial(jax.jit, donate_argnums=0)
def _put_on_device(held: Scenes, start: int, new: Scenes) -> Scenes:
    return jax.tree.map(
        lambda a, b: jax.lax.dynamic_update_slice_in_dim(a, b, jnp.int32(start), 0), held, new
    )
