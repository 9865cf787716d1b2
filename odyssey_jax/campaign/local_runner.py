"""Runs episodes on the devices of this machine."""

import contextlib
import functools
import itertools
import os
import queue
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax

from odyssey_jax.campaign.episodes import Task, run_episodes
from odyssey_jax.campaign.identity import spot_check
from odyssey_jax.campaign.identity.configuration import describe_planner, plain, recorded, versions
from odyssey_jax.campaign.identity.dependencies import Dependencies, dependencies_of
from odyssey_jax.campaign.identity.spot_check import Repeats
from odyssey_jax.campaign.loading import Loader, Prepared
from odyssey_jax.campaign.planner_lookup import resolve_planner
from odyssey_jax.campaign.recording import write_tick
from odyssey_jax.campaign.records import Key, Record
from odyssey_jax.campaign.scene_list import Entry
from odyssey_jax.engine.failures import blaming
from odyssey_jax.engine.host_planner import HostPlanner
from odyssey_jax.engine.policy import Policy
from odyssey_jax.engine.pool import default_width, policy_for
from odyssey_jax.engine.sensor import Sensor, cameras_of
from odyssey_jax.engine.sensor_choice import Rendering, sensor_for
from odyssey_jax.episode.cache import keep_compilations
from odyssey_jax.episode.prepare import padded
from odyssey_jax.episode.tick import TRAFFIC
from odyssey_jax.fingerprint import code_hash
from odyssey_jax.inputs.observation import check_inputs
from odyssey_jax.rules import Rules
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.tables import World
from odyssey_jax.xla import for_cpu

SAMPLES = 8  # scenes that are tried in order to trace the planner once
_MOST_POOLS = 4  # of one kind of traffic on a CPU. More would only wait for Python's lock
_READERS = 4  # threads that hash a sensor's files


@dataclass(frozen=True)
class RunConfig:
    """What is done with every scene. A planner's name is looked up on the machine that drives."""

    planner: Any
    traffic: Mapping[str, Traffic]
    rules: Rules
    seed: int
    width: int | None  # None is the default of the device
    sensor: Sensor | Rendering | None = None  # None is the default, if the planner has cameras


class LocalRunner:
    """Drives the episodes of a RunConfig in this process."""

    def __init__(self, config: RunConfig) -> None:
        keep_compilations()
        self._config, self._planner = config, resolve_planner(config.planner)
        if isinstance(self._planner, HostPlanner):
            self._planner._take_seed(config.seed)
        self._sensor = sensor_for(self._planner, config.sensor)
        self._width = config.width or default_width(self._planner)
        self._runs_python = isinstance(self._planner, HostPlanner)  # `describe` also finds callbacks

    def describe(self, samples: Sequence[Entry] | None) -> dict[str, Any]:
        """The configuration. To be stored it needs `samples`, scenes on which to trace the planner."""
        config, planner, sensor = self._config, self._planner, self._sensor
        described = simulator = None
        if samples is not None:
            world = (
                None
                if isinstance(planner, HostPlanner)
                else sample_world(samples[:SAMPLES], config.rules, planner.inputs)
            )
            described, self._runs_python = describe_planner(planner, world, config.rules)
            simulator = code_hash(Task.__module__)
        rendering = {} if sensor is None else {"cameras": cameras_of(planner), "sensor": sensor.settings()}
        return {
            "versions": versions(),
            "simulator": simulator,
            "rules": {"name": config.rules.name, "values": plain(config.rules)},
            "planner": described,
            "inputs": sorted({*check_inputs(planner.inputs), *getattr(planner, "_privileged", ())}),
            "traffic": {react: recorded(model) for react, model in config.traffic.items()},
            "seed": config.seed,
            "device": jax.local_devices()[0].device_kind,
            "width": self._width,
            **recorded(rendering),
        }

    def dependencies(self) -> Dependencies:
        """What the configuration does not cover. It is empty for a JAX planner in built-in traffic."""
        subjects: dict[str, Any] = {
            f"traffic {react}": model
            for react, model in self._config.traffic.items()
            if type(model) not in TRAFFIC.values()
        }
        subjects |= {"planner": self._planner} if self._runs_python else {}
        return dependencies_of(subjects | ({} if self._sensor is None else {"sensor": self._sensor}))

    def sensor_files(self, scenes: Sequence[str]) -> dict[str, Any]:
        """Those of this run's sensor."""
        return sensor_files(self._sensor, scenes)

    def prefix_tasks(self, entries: Sequence[Entry]) -> list[Task]:
        """The episodes whose prefixes all shards and workers of a run drive: the first that can be scored."""
        loader, reacts = Loader(self._config.rules), tuple(self._config.traffic)
        ready = ((entry, loader.prepared(entry, reactive=False)) for entry in entries if entry.hash)
        scorable = (entry for entry, one in ready if isinstance(one, Prepared) and not one.legend.unscorable)
        return [Task(entry, reacts) for entry in itertools.islice(scorable, spot_check.EPISODES)]

    def prefixes(self, entries: Sequence[Entry]) -> Repeats:
        """The first ticks of the `prefix_tasks`, driven several times. Drives that raise are left out."""
        tasks = self.prefix_tasks(entries)
        policy = spot_check.TruncatedPolicy(policy_for(self._planner, self._sensor))

        def drive(tasks: Sequence[Task]) -> Iterator[Record]:
            return (record for record in self._drive(policy, tasks) if not record.traceback)

        return [*itertools.islice(spot_check.rounds(drive, tasks, (), whole=False), spot_check.REPEATS)][-1]

    def changed(
        self, earlier: Repeats, tasks: Sequence[Task], others: Sequence[Task] = (), whole: bool = False
    ) -> list[Key]:
        """Those episodes of the tasks that no longer go as they did. `others` fill more rows of the batch."""
        policy = policy_for(self._planner, self._sensor)
        drive = functools.partial(self._drive, policy if whole else spot_check.TruncatedPolicy(policy))
        return spot_check.changed(earlier, spot_check.rounds(drive, tasks, others, whole=whole))

    def run(self, tasks: Sequence[Task], *, cores: int | None = None) -> Iterator[Record]:
        """Share the tasks among the devices, or among so many `cores` of a CPU. The default is all."""
        config, planner, sensor = self._config, self._planner, self._sensor
        cameras = () if sensor is None else cameras_of(planner).names
        listen = functools.partial(write_tick, cameras) if any(task.recordings for task in tasks) else None
        drive = functools.partial(self._drive, policy_for(planner, sensor, listen=listen))
        devices = jax.local_devices()
        if isinstance(planner, HostPlanner) or sensor is not None:  # one object, which gets the first device
            shares = [tasks]
        elif len(devices) == 1 and devices[0].platform == "cpu":
            shares = _among_cores(tasks, list(config.traffic), self._width, cores or _cores())
        else:
            shares = [tasks[index :: len(devices)] for index in range(min(len(devices), len(tasks)))]
        if len(shares) < 2 or _bound_to_this_thread():
            return drive(tasks)
        return _in_threads(list(zip(itertools.cycle(devices), map(drive, shares))))

    def close(self) -> None:
        """Release a planner that was made from its name. One that the caller made stays the caller's."""
        if isinstance(self._planner, HostPlanner) and self._planner is not self._config.planner:
            self._planner.close()

    def _drive(self, policy: Policy, tasks: Sequence[Task]) -> Iterator[Record]:
        config = self._config
        with blaming(self._planner):
            yield from run_episodes(
                policy, tasks, config.traffic, config.rules, seed=config.seed, width=self._width
            )


def sensor_files(sensor: Sensor | None, scenes: Sequence[str]) -> dict[str, Any]:
    """What a sensor says of the files from which it draws each scene, if it has any."""
    if (checksum := getattr(sensor, "checksum", None)) is None:
        return {}
    with ThreadPoolExecutor(_READERS) as readers:
        checksums = zip(scenes, readers.map(checksum, scenes), strict=True)
        return {name: found for name, found in checksums if found}


def sample_world(entries: Sequence[Entry], rules: Rules, inputs: Sequence[str] = ()) -> World | None:
    """That of the first scene which can be prepared."""
    ready = (Loader(rules, inputs).prepared(entry, reactive=False) for entry in entries)
    tables = next((one.tables for one in ready if isinstance(one, Prepared)), None)
    return None if tables is None else padded(tables.load(), tables.size)


def _bound_to_this_thread() -> bool:
    """Whether the caller is within a block such as `jax.disable_jit()`, which other threads would not see."""

    def settings() -> Any:
        return jax.config.values, for_cpu()

    with ThreadPoolExecutor(1) as other:
        return settings() != other.submit(settings).result()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _among_cores(
    tasks: Sequence[Task], reacts: Sequence[str], width: int, cores: int
) -> list[Sequence[Task]]:
    """A pool keeps one core busy. Each kind of traffic gets its own pool, and more if it can fill them."""
    if cores == 1:
        return [tasks]
    shares: list[Sequence[Task]] = []
    for react in reacts:
        mine = [task._replace(reacts=(react,)) for task in tasks if react in task.reacts]
        pools = min(cores, _MOST_POOLS, max(len(mine) // width, 1), len(mine))
        shares += [mine[index::pools] for index in range(pools)]
    return shares


def _in_threads(shares: Sequence[tuple[Any, Iterator[Record]]]) -> Iterator[Record]:
    """Run each share on its device in a thread of its own, and give the records as they come."""
    ended: queue.SimpleQueue[Record | int] = queue.SimpleQueue()  # a number says that this thread is done
    stop = threading.Event()

    def work(index: int) -> None:
        device, records = shares[index]
        try:
            with jax.default_device(device), contextlib.closing(records):  # type: ignore[type-var]
                for record in records:
                    ended.put(record)
                    if stop.is_set():
                        break
        finally:
            ended.put(index)

    threads = ThreadPoolExecutor(len(shares))
    try:
        running = {index: threads.submit(work, index) for index in range(len(shares))}
        while running:
            if isinstance(item := ended.get(), Record):
                yield item
            else:
                running.pop(item).result()
    finally:
        stop.set()
        threads.shutdown(wait=False)  # one may be compiling
