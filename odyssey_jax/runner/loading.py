"""From an entry of the roster to tables that a pool can take."""

import json
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from odyssey_jax.episode.cache import keep_bytes, stored_bytes
from odyssey_jax.episode.prepare import padded, tables_by_key, tables_key, tables_of
from odyssey_jax.errors import InputError
from odyssey_jax.rules import Rules
from odyssey_jax.runner.events import Legend
from odyssey_jax.runner.records import Failure
from odyssey_jax.runner.roster import Entry
from odyssey_jax.scene.types import Scene
from odyssey_jax.world.sizes import SIZE_CLASSES
from odyssey_jax.world.tables import World

T = TypeVar("T")
U = TypeVar("U")

_AHEAD = 4  # scenes that are read and prepared while the pools step
_LOCKS = [threading.Lock() for _ in range(64)]  # so that two pools do not both build a scene's tables


class Prepared(NamedTuple):
    """A scene that is ready for a pool."""

    world: World
    legend: Legend
    scene: Scene | None = None


def prepared(
    entry: Entry,
    rules: Rules,
    *,
    size: str = SIZE_CLASSES[0],
    without: Collection[str] = (),
    with_scene: bool = False,
) -> Prepared | Failure:
    """A scene in at least this size class, `without` some tables. Nothing wrong with it may end the run.

    Decoding and checking a scene take longer than driving it, so one that is known is not loaded again.
    """
    fingerprint = entry.fingerprint()
    key = fingerprint and f"{fingerprint} {rules.prepared}"
    with _LOCKS[hash(entry.name) % len(_LOCKS)]:
        known = _recalled(key, rules, without) if key and not with_scene else None
        found = known or _loaded(entry, key, rules)
    if isinstance(found, Failure):
        return found
    tables = found.world.replace(**dict.fromkeys(without))
    world = padded(tables, max(tables.size, size, key=SIZE_CLASSES.index))
    return Prepared(world, found.legend, found.scene if with_scene else None)


def ahead(items: Iterable[T], prepare: Callable[[T], U]) -> Iterator[tuple[T, U]]:
    """Each item with what a second thread has made of it, while the device was at work."""
    coming: deque[tuple[T, Future[U]]] = deque()
    reader = ThreadPoolExecutor(max_workers=1)
    try:
        for item in items:
            coming.append((item, reader.submit(prepare, item)))
            if len(coming) > _AHEAD:
                item, future = coming.popleft()
                yield item, future.result()
        while coming:
            item, future = coming.popleft()
            yield item, future.result()
    finally:
        reader.shutdown(cancel_futures=True)


def _recalled(key: str, rules: Rules, without: Collection[str]) -> Prepared | None:
    if (note := stored_bytes("notes", key)) is None:
        return None
    content, size, legend = json.loads(note)
    if (world := tables_by_key(content, size, rules, without)) is None:
        return None
    return Prepared(world, Legend(**legend | {"origin": np.array(legend["origin"])}))


def _loaded(entry: Entry, key: str | None, rules: Rules) -> Prepared | Failure:
    try:
        scene = entry.load()
    except InputError as error:
        return Failure("input_missing", str(error))
    try:
        tables = tables_of(scene, rules)
        legend = Legend.of(scene, tables)
    except InputError as error:
        return Failure("infra_fail", str(error))
    except Exception as error:
        return Failure.of("infra_fail", error)
    if key:
        plain = vars(legend) | {"origin": legend.origin.tolist()}
        keep_bytes("notes", key, json.dumps([tables_key(scene, rules), tables.size, plain]).encode())
    return Prepared(tables, legend, scene)
