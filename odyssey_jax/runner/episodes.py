"""Run one planner on a stream of scenes, in as many pools as there are size classes and traffic modes."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from odyssey_jax.metrics.score import Score
from odyssey_jax.rules import Rules
from odyssey_jax.runner.camera_pool import CameraPool
from odyssey_jax.runner.events import Legend
from odyssey_jax.runner.host_planner import ABORTED, HostPlanner
from odyssey_jax.runner.host_pool import HostPool
from odyssey_jax.runner.loading import Prepared, ahead, prepared
from odyssey_jax.runner.pool import Pool, unread_tables
from odyssey_jax.runner.records import Failure, Record, failed, record
from odyssey_jax.runner.roster import Entry
from odyssey_jax.runner.sensor import Sensor
from odyssey_jax.scene.types import Scene
from odyssey_jax.world.interfaces import Planner, Traffic
from odyssey_jax.world.sizes import SIZE_CLASSES
from odyssey_jax.world.state import End, Trace

_NARROWER = {"large": 4, "huge": 16}  # these classes take about so many times the memory of a standard one


class Task(NamedTuple):
    """One scene, and the names of the traffic in which it has yet to be driven."""

    entry: Entry
    reacts: tuple[str, ...]
    size: str = SIZE_CLASSES[0]  # the smallest class to try

    def failed(self, failure: Failure) -> list[Record]:
        """The records of its episodes, if they cannot be driven."""
        return [failed(self.entry.name, react, failure) for react in self.reacts]


@dataclass
class _Episode:
    """An episode in a pool. It holds no tables, so that a wide pool costs little on the host."""

    task: Task  # with one kind of traffic, and the size class of the pool
    legend: Legend
    scene: Scene | None
    failure: Failure | None = None

    @property
    def name(self) -> str:
        return f"{self.task.entry.name}/{self.task.reacts[0]}"


def default_width(planner: Planner | HostPlanner) -> int:
    """A CPU is fastest while its episodes fit in the cache. An accelerator needs many to be busy."""
    if "cameras" in planner.inputs:
        return 8  # a reconstructed scene takes gigabytes
    if isinstance(planner, HostPlanner):
        return 32  # the planner's own batch, which must fit beside the world
    return 16 if jax.default_backend() == "cpu" else 256


def run_episodes(
    planner: Planner | HostPlanner,
    tasks: Iterable[Task],
    traffic: Mapping[str, Traffic],
    rules: Rules,
    *,
    seed: int,
    width: int,
    sensor: Sensor | None = None,
) -> Iterator[Record]:
    """A record for each episode of each task, in the order in which they end."""
    pools: dict[tuple[str, str], Pool[_Episode]] = {}
    again: deque[Task] = deque()
    keeps_scenes = sensor is not None or (isinstance(planner, HostPlanner) and bool(planner._privileged))

    def pool_for(react: str, size: str) -> Pool[_Episode]:
        if (react, size) not in pools:
            setup = rules, traffic[react], -(-width // _NARROWER.get(size, 1))
            if sensor is not None:
                pools[react, size] = CameraPool(planner, sensor, *setup)
            elif isinstance(planner, HostPlanner):
                pools[react, size] = HostPool(planner, *setup)
            else:
                pools[react, size] = Pool(planner, *setup)
        return pools[react, size]

    def load(task: Task) -> Prepared | Failure:
        unread = unread_tables(planner.inputs, [traffic[react] for react in task.reacts])
        return prepared(task.entry, rules, size=task.size, without=unread, with_scene=keeps_scenes)

    def settle(ended: Iterable[tuple[_Episode, Trace, Score]]) -> Iterator[Record]:
        for episode, trace, score in ended:
            entry, (react,), size = episode.task
            if trace.end == End.OVERFLOW and size != SIZE_CLASSES[-1]:
                again.append(Task(entry, (react,), SIZE_CLASSES[SIZE_CLASSES.index(size) + 1]))
            elif episode.failure is ABORTED:
                again.append(episode.task)
            else:
                yield record((entry.name, react), episode.legend, trace, score, rules, episode.failure)

    def start(task: Task, ready: Prepared | Failure) -> Iterator[Record]:
        if isinstance(ready, Failure):
            yield from task.failed(ready)
            return
        for react in task.reacts:
            single = Task(task.entry, (react,), ready.world.size)
            episode = _Episode(single, ready.legend, ready.scene)
            key = episode_key(seed, task.entry.name, react)
            yield from settle(pool_for(react, single.size).add(episode, ready.world, key))

    def start_again() -> Iterator[Record]:
        while again:
            task = again.popleft()
            yield from start(task, load(task))

    for task, ready in ahead(tasks, load):
        yield from start(task, ready)
        yield from start_again()
    while pools:
        smallest = min(pools, key=lambda kind: SIZE_CLASSES.index(kind[1]))
        yield from settle(pools.pop(smallest).drain())
        yield from start_again()


def episode_key(seed: int, scene: str, react: str) -> PRNGKeyArray:
    """The planner's random key, which depends on nothing else in the run."""
    digest = hashlib.sha256(repr((seed, scene, react)).encode()).digest()
    return jax.random.wrap_key_data(jnp.asarray(np.frombuffer(digest[:8], np.uint32)), impl="threefry2x32")
