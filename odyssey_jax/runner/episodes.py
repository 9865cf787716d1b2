"""Run one planner on a stream of scenes, in as many pools as there are size classes and traffic modes."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from odyssey_jax.episode.prepare import padded, tables_of
from odyssey_jax.metrics.score import Score
from odyssey_jax.rules import Rules
from odyssey_jax.runner.events import Legend
from odyssey_jax.runner.pool import Pool
from odyssey_jax.runner.records import Record, record
from odyssey_jax.scene.types import Scene
from odyssey_jax.world.interfaces import Planner, Traffic
from odyssey_jax.world.sizes import SIZE_CLASSES
from odyssey_jax.world.state import End, Trace
from odyssey_jax.world.tables import World

_NARROWER = {"large": 4, "huge": 16}  # these classes take about so many times the memory of a standard one


@dataclass(frozen=True)
class _Episode:
    scene: str
    react: str
    size: str
    legend: Legend
    tables: World


def default_width() -> int:
    """A CPU is fastest while its episodes fit in the cache. An accelerator needs many to be busy."""
    return 16 if jax.default_backend() == "cpu" else 256


def run_episodes(
    planner: Planner,
    scenes: Iterable[Scene],
    traffic: Mapping[str, Traffic],
    rules: Rules,
    *,
    seed: int,
    width: int,
) -> Iterator[Record]:
    """A record for each scene in each named traffic, in the order in which they end."""
    pools: dict[tuple[str, str], Pool[_Episode]] = {}
    waiting: deque[_Episode] = deque()

    def settle(ended: Iterable[tuple[_Episode, Trace, Score]]) -> Iterator[Record]:
        for episode, trace, score in ended:
            if trace.end == End.OVERFLOW and episode.size != SIZE_CLASSES[-1]:
                waiting.append(replace(episode, size=SIZE_CLASSES[SIZE_CLASSES.index(episode.size) + 1]))
            else:
                yield record(episode.scene, episode.react, episode.legend, trace, score, rules)

    def start_waiting() -> Iterator[Record]:
        while waiting:
            episode = waiting.popleft()
            if (kind := (episode.react, episode.size)) not in pools:
                pools[kind] = Pool(
                    planner, rules, traffic[episode.react], -(-width // _NARROWER.get(episode.size, 1))
                )
            key = episode_key(seed, episode.scene, episode.react)
            yield from settle(pools[kind].add(episode, padded(episode.tables, episode.size), key))

    for scene in scenes:
        tables = tables_of(scene, rules)
        legend = Legend.of(scene, tables)
        waiting.extend(_Episode(scene.name, react, tables.size, legend, tables) for react in traffic)
        yield from start_waiting()
    while pools:
        smallest = min(pools, key=lambda kind: SIZE_CLASSES.index(kind[1]))
        yield from settle(pools.pop(smallest).drain())
        yield from start_waiting()


def episode_key(seed: int, scene: str, react: str) -> PRNGKeyArray:
    """The planner's random key, which depends on nothing else in the run."""
    digest = hashlib.sha256(repr((seed, scene, react)).encode()).digest()
    return jax.random.wrap_key_data(np.frombuffer(digest[:8], np.uint32), impl="threefry2x32")
