"""The one crossing from the host to the device."""

import dataclasses
from collections.abc import Collection, Iterable

import jax
import numpy as np

from odyssey_jax.episode.cache import cached_tables, stored_tables
from odyssey_jax.episode.tables.build import build_world
from odyssey_jax.errors import InputError
from odyssey_jax.rules import Rules, as_rules
from odyssey_jax.scene.file import scene_hash
from odyssey_jax.scene.types import Scene
from odyssey_jax.scene.validation import validate
from odyssey_jax.world.sizes import SIZE_CLASSES, axis_lengths, capacity, pad
from odyssey_jax.world.tables import World


def prepare(
    scenes: Scene | Iterable[Scene], *, rules: str | Rules = "official", size: str | None = None
) -> World:
    """The World of one scene, or a batch of Worlds for `jax.vmap`.

    A batch is padded to the smallest size class that holds all of its scenes. `size` asks for at least
    that class, which is the cure for an episode that ends as `End.OVERFLOW`.
    """
    rules = as_rules(rules)
    if size is not None and size not in SIZE_CLASSES:
        raise InputError(f"size is one of {SIZE_CLASSES}, not {size!r}")
    tables = [tables_of(scene, rules) for scene in ([scenes] if isinstance(scenes, Scene) else scenes)]
    if not tables:
        raise InputError("prepare needs at least one scene")
    size = max([size or SIZE_CLASSES[0], *(table.size for table in tables)], key=SIZE_CLASSES.index)
    worlds = [padded(table, size) for table in tables]
    return jax.device_put(
        worlds[0] if isinstance(scenes, Scene) else jax.tree.map(lambda *rows: np.stack(rows), *worlds)
    )


def tables_of(scene: Scene, rules: Rules) -> World:
    """A scene's World on the host, not yet padded, with the smallest size class that holds it."""
    world = cached_tables(World, "worlds", tables_key(scene, rules), lambda: build_world(scene, rules))
    standing = int(np.diff(world.reactive.obstacles.start[0]).max())  # those on the log's own clock
    needs = [*axis_lengths(world), ("slots", int(world.slots_wanted)), ("obstacles", standing)]
    for size in SIZE_CLASSES:
        if not (excess := [(axis, length) for axis, length in needs if length > capacity(size, axis)]):
            return world.replace(size=size, prepared_with=rules.prepared)
    axis, length = excess[0]
    raise InputError(
        f"scene {scene.name!r} is too large: {length:,} {axis}, and the limit is {capacity(size, axis):,}"
    )


def tables_key(scene: Scene, rules: Rules) -> str:
    """The name of a valid scene's tables in the cache."""
    if not isinstance(scene, Scene):
        raise InputError(f"expected a Scene, as load_scenes gives, not {type(scene).__name__}")
    validate(scene)
    content = scene_hash(dataclasses.replace(scene, name="", tags=()))  # neither shapes the tables
    return f"{content} {rules.prepared}"


def tables_by_key(key: str, size: str, rules: Rules, without: Collection[str]) -> World | None:
    """What `tables_of` once gave in this size class, if the cache still has it, without some fields."""
    world = stored_tables(World, "worlds", key, without=without)
    return world and world.replace(size=size, prepared_with=rules.prepared)


def padded(tables: World, size: str) -> World:
    """The result of `tables_of`, filled up to a size class."""
    return pad(tables, size).replace(size=size)
