"""From an entry of the scene list to tables that a pool can take."""

import dataclasses
import json
import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from odyssey_jax.campaign.scene_list import Entry
from odyssey_jax.engine.bank import SceneTables
from odyssey_jax.engine.failures import Failure
from odyssey_jax.episode.cache import keep_bytes, stored_bytes
from odyssey_jax.episode.prepare import built_tables, stored_world, tables_code, tables_key
from odyssey_jax.errors import InputError, first_few
from odyssey_jax.inputs.observation import built_on_demand
from odyssey_jax.rules import Rules
from odyssey_jax.scene.types import Scene
from odyssey_jax.world.legend import Legend
from odyssey_jax.world.tables import World

T = TypeVar("T")
U = TypeVar("U")

_log = logging.getLogger(__name__)
_AHEAD = 4  # scenes that are read and prepared while the pools step
_LOCKS = [threading.Lock() for _ in range(64)]  # so that two pools do not both build a scene's tables


class Prepared(NamedTuple):
    """A scene that is ready for a pool."""

    tables: SceneTables
    legend: Legend
    scene: Scene | None = None


class Loader:
    """Prepares the scenes of one run.

    Decoding and checking a scene take longer than driving it, so one that is known is not loaded again.
    """

    def __init__(self, rules: Rules, inputs: Collection[str] = ()) -> None:
        self._rules, self._code = rules, tables_code()
        self._inputs = [one.name for one in built_on_demand(inputs)]

    def prepared(
        self, entry: Entry, *, reactive: bool = True, with_scene: bool = False
    ) -> Prepared | Failure:
        """A scene, with the tables of `reactive` traffic if asked. Nothing wrong with it may end the run."""
        found = self._found(entry, reactive, with_scene)
        if isinstance(found, Failure):
            return found

        def load() -> World:
            """An episode holds no tables, so that a wide pool costs little. They are in the cache by now."""
            if tables := stored_world(key, size, self._rules, reactive=reactive, inputs=self._inputs):
                return tables
            return built_tables(entry.load(), self._rules, key, reactive=reactive, inputs=self._inputs)

        key, size, legend, scene = found
        return Prepared(
            SceneTables(key, size, load, bool(legend.scripts)), legend, scene if with_scene else None
        )

    def _found(
        self, entry: Entry, reactive: bool, with_scene: bool
    ) -> tuple[str, str, Legend, Scene | None] | Failure:
        fingerprint, rules = entry.fingerprint(), self._rules
        note = fingerprint and f"{fingerprint} {rules.prepared} {reactive} {self._inputs} {self._code}"
        with _LOCKS[hash(entry.name) % len(_LOCKS)]:
            if note and not with_scene and (known := stored_bytes("notes", note)):
                key, size, legend = json.loads(known)
                if stored_world(key, size, rules, reactive=reactive, inputs=self._inputs):
                    return key, size, _legend(legend), None
            try:
                scene = entry.load()
            except InputError as error:
                return Failure("input_missing", str(error))
            try:
                tables = built_tables(
                    scene,
                    rules,
                    key := tables_key(scene, rules, self._code),
                    reactive=reactive,
                    inputs=self._inputs,
                )
                legend = _plain_legend(scene, tables, key)
            except InputError as error:
                return Failure("infra_fail", str(error))
            except Exception as error:
                return Failure.of("infra_fail", error)
            if note:
                keep_bytes("notes", note, json.dumps([key, tables.size, legend]).encode())
            return key, tables.size, _legend(legend), scene


def scorable(
    entries: Iterable[Entry], rules: Rules, *, reactive: bool = True, inputs: Collection[str] = ()
) -> list[tuple[Entry, SceneTables]]:
    """The scenes that a sheet would count, for work that has no sheet. The others are named in a warning.

    All are prepared now, so that a bad file is an InputError before any time goes into driving. Their
    tables have one form, so that they can share a batch.
    """
    loader, kept, flaws = Loader(rules, inputs), [], []
    for entry in entries:
        if isinstance(ready := loader.prepared(entry, reactive=reactive), Failure):
            raise InputError(ready.reason)
        if ready.legend.unscorable:
            flaws.append(f"{entry.name}: {ready.legend.flaw}")
        else:
            kept.append((entry, ready.tables))
    if not kept:
        raise InputError(f"no planner can score any of these scenes: {first_few(flaws, separator='; ')}")
    for flaw in flaws:
        _log.warning("Left out, since no planner can score it: %s", flaw)
    if any(tables.scripted for _, tables in kept):
        return [(entry, tables.with_room_for_scripts()) for entry, tables in kept]
    return kept


def _plain_legend(scene: Scene, tables: World, key: str) -> dict[str, Any]:
    """A legend as JSON values. It is kept, because scoring the log takes a tenth of a second."""
    if known := stored_bytes("notes", note := f"{key} legend"):
        return json.loads(known)
    legend = Legend.of(scene, tables)
    plain = vars(legend) | {"origin": legend.origin.tolist()}
    keep_bytes("notes", note, json.dumps(plain).encode())
    return plain


def _legend(plain: dict[str, Any]) -> Legend:
    return dataclasses.replace(Legend(**plain), origin=np.array(plain["origin"]))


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
        reader.shutdown(wait=False, cancel_futures=True)
