"""The one crossing from the host to the device."""

import dataclasses
import functools
from collections.abc import Collection, Iterable
from typing import Any

import jax
import numpy as np

from odyssey_jax.episode.build import SceneAnalysis, build_input, build_reactive, build_world
from odyssey_jax.episode.cache import cached_tables, stored_tables
from odyssey_jax.errors import InputError
from odyssey_jax.fingerprint import code_hash
from odyssey_jax.inputs.observation import built_on_demand, check_inputs
from odyssey_jax.rules import Rules, as_rules
from odyssey_jax.scene.file import scene_hash
from odyssey_jax.scene.types import Scene
from odyssey_jax.scene.validation import validate
from odyssey_jax.world.legend import Legend
from odyssey_jax.world.sizes import SIZE_CLASSES, axis_lengths, capacity, pad, pad_together
from odyssey_jax.world.tables import ByType, Reactive, World


def prepare(
    scenes: Scene | Iterable[Scene],
    *,
    rules: str | Rules = "official",
    size: str | None = None,
    inputs: tuple[str, ...] = (),
) -> World:
    """The World of one scene, or a batch of Worlds for `jax.vmap`.

    A batch is padded to the smallest size class that holds all of its scenes. `size` asks for at least
    that class, which is the cure for an episode that ends as `End.OVERFLOW`. `inputs` are the planner's:
    the tables of "road_edges", "crosswalks", "route_signals" and "bev" are built only if they are named.

    >>> from odyssey_jax.generate.procedural import procedural_scene
    >>> scene = procedural_scene(0, rows=100, live_actors=2)
    >>> prepare(scene).size, prepare([scene, scene], size="standard").size
    ('short', 'standard')
    """
    rules, inputs = as_rules(rules), check_inputs(inputs)
    if size is not None and size not in SIZE_CLASSES:
        raise InputError(f"size is one of {SIZE_CLASSES}, not {size!r}")
    listed = [scenes] if isinstance(scenes, Scene) else scenes
    tables = [tables_of(scene, rules, inputs=inputs) for scene in listed]
    if not tables:
        raise InputError("prepare needs at least one scene")
    if any(table.scripts is not None for table in tables):
        tables = [table.with_room_for_scripts() for table in tables]
    size = max([size or SIZE_CLASSES[0], *(table.size for table in tables)], key=SIZE_CLASSES.index)
    if isinstance(scenes, Scene):
        return jax.device_put(padded(tables[0], size))
    return jax.device_put(pad_together([table.replace(size=size) for table in tables], size))


def tables_of(scene: Scene, rules: Rules, *, reactive: bool = True, inputs: Collection[str] = ()) -> World:
    """A scene's World on the host, not yet padded, with the smallest size class that holds it."""
    return built_tables(
        scene, rules, tables_key(scene, rules, tables_code()), reactive=reactive, inputs=inputs
    )


def built_tables(
    scene: Scene, rules: Rules, key: str, *, reactive: bool, inputs: Collection[str] = ()
) -> World:
    """`tables_of`, given the scene's `tables_key`. Those of reactive traffic take half the time to build."""
    analysis = functools.cache(lambda: SceneAnalysis.of(scene, rules))
    world = cached_tables(World, "worlds", key, lambda: build_world(scene, rules, analysis()))
    for one in built_on_demand(inputs):
        assert one.table is not None
        build = functools.partial(lambda one: build_input(scene, rules, analysis(), one), one)
        world = _with_parts(world, cached_tables(one.table, "worlds", f"{key} {one.name}", build))
    if reactive:
        fleet = cached_tables(
            Reactive, "worlds", _reactive_key(key), lambda: build_reactive(scene, rules, analysis())
        )
        world = world.replace(reactive=fleet)
    needs = needs_of(world)
    for size in SIZE_CLASSES:
        if not (
            excess := [(axis, length) for axis, length in needs.items() if length > capacity(size, axis)]
        ):
            return world.replace(size=size, prepared_with=rules.prepared)
    axis, length = excess[0]
    raise InputError(
        f"scene {scene.name!r} is too large: {length:,} {axis}, and the limit is {capacity(size, axis):,}"
    )


def needs_of(tables: World) -> dict[str, int]:
    """The length that each axis must have at least, in order to hold a World that is not padded."""
    needs = [*axis_lengths(tables), ("slots", int(tables.slots_wanted))]
    if tables.reactive is not None:  # its obstacles are counted on the log's own clock
        needs.append(("obstacles", int(np.diff(tables.reactive.obstacles.start[0]).max())))
    longest: dict[str, int] = {}
    for axis, length in needs:
        longest[axis] = max(length, longest.get(axis, 0))
    return longest


def why_this_size(tables: World) -> str:
    """The size class of a result of `tables_of`, with the axis that exceeds the class below by most."""
    if (index := SIZE_CLASSES.index(tables.size)) == 0:
        return tables.size
    below, needs = SIZE_CLASSES[index - 1], needs_of(tables)
    axis = max(needs, key=lambda axis: needs[axis] / capacity(below, axis))
    name = "actors at once" if axis == "slots" else axis.replace("_", " ")
    return f"{tables.size} ({needs[axis]:,} {name} > {capacity(below, axis):,})"


def stored_world(
    key: str, size: str, rules: Rules, *, reactive: bool, inputs: Collection[str] = ()
) -> World | None:
    """What `built_tables` once gave in this size class, if the cache still has it."""
    world = stored_tables(World, "worlds", key)
    fleet = stored_tables(Reactive, "worlds", _reactive_key(key)) if reactive else None
    parts = [
        stored_tables(one.table, "worlds", f"{key} {one.name}")
        for one in built_on_demand(inputs)
        if one.table
    ]
    if world is None or (reactive and fleet is None) or any(part is None for part in parts):
        return None
    return _with_parts(world, *parts).replace(reactive=fleet, size=size, prepared_with=rules.prepared)


def tables_code() -> str:
    """The hash of the code that makes tables and their `Legend`."""
    return code_hash(__name__, Legend.__module__)


def tables_key(scene: Scene, rules: Rules, code: str) -> str:
    """The name of a valid scene's tables in the cache."""
    if not isinstance(scene, Scene):
        raise InputError(f"expected a Scene, as load_scenes gives, not {type(scene).__name__}")
    validate(scene)
    content = scene_hash(dataclasses.replace(scene, name="", tags=()))  # neither shapes the tables
    return f"{content} {rules.prepared} {code}"


def padded(tables: World, size: str) -> World:
    """The result of `tables_of`, filled up to a size class."""
    return pad(tables, size).replace(size=size)


def _with_parts(world: World, *parts: Any) -> World:
    return world.replace(parts=ByType.of([*world.parts.values(), *parts]))


def _reactive_key(key: str) -> str:
    return f"{key} reactive"
