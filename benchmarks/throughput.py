"""Env-steps per second, scoring included and compilation excluded: `python -m benchmarks.throughput`.

For the figure per CPU-second on one core, run it under `taskset -c 0`.
"""

import itertools
import json
import os
import platform
import resource
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import tyro

import odyssey_jax as oj
from odyssey_jax.episode.prepare import padded, tables_of
from odyssey_jax.episode.tick import as_traffic
from odyssey_jax.runner.episodes import default_width
from odyssey_jax.runner.planner_lookup import find_planner
from odyssey_jax.runner.pool import Pool
from odyssey_jax.sources.procedural import procedural_scene
from odyssey_jax.world.interfaces import as_planner

RULES = oj.Rules.official()

Run = Callable[[], int]  # drives and scores some episodes, and returns their steps


def pooled(planner: oj.Planner, scenes: list[oj.Scene], traffic: str, width: int, episodes: int) -> Run:
    """The episode pool, fed with scenes that are already prepared."""
    worlds = [padded(tables_of(scene, RULES), "standard") for scene in scenes]

    def run() -> int:
        pool, key = Pool(planner, RULES, as_traffic(traffic), width), jax.random.key(0)
        started = (pool.add(number, worlds[number % len(worlds)], key) for number in range(episodes))
        ended = itertools.chain(itertools.chain.from_iterable(started), pool.drain())
        return sum(int(trace.steps) for _, trace, _ in ended)

    return run


def evaluated(planner: oj.Planner, scenes: list[oj.Scene], traffic: str, width: int, episodes: int) -> Run:
    """All of `evaluate`, with its cache of prepared scenes warm."""
    copies = [replace(scenes[number % len(scenes)], name=str(number)) for number in range(episodes)]
    return lambda: int(oj.evaluate(planner, copies, traffic=traffic, width=width).runs["steps"].sum())


def vmapped(planner: oj.Planner, scenes: list[oj.Scene], traffic: str, width: int, _episodes: int) -> Run:
    """`rollout` and `score` under `vmap`, on one batch that is already on the device."""
    worlds = jax.tree.map(lambda table: table[np.arange(width) % len(scenes)], oj.prepare(scenes))

    @jax.jit
    @jax.vmap
    def episode(world: oj.World) -> tuple[jax.Array, oj.Score]:
        trace = oj.rollout(planner, world, RULES, traffic=traffic)
        return trace.steps, oj.score(world, trace, RULES)

    return lambda: int(np.sum(jax.block_until_ready(episode(worlds))[0]))


PATHS = {"pool": pooled, "evaluate": evaluated, "vmap": vmapped}


def timed(run: Run) -> tuple[int, float, float]:
    """Steps, CPU time and wall time [s]."""
    cpu, wall = time.process_time(), time.perf_counter()
    return run(), time.process_time() - cpu, time.perf_counter() - wall


def main(
    scenes: Literal["bundled", "procedural"] = "bundled",
    planner: str = "route",
    traffic: tuple[str, ...] = ("nr", "r"),
    paths: tuple[Literal["pool", "evaluate", "vmap"], ...] = ("pool", "evaluate"),
    width: int | None = None,
    episodes: int = 128,
    repeats: int = 3,
    out: Path | None = None,
) -> None:
    """Print the best of some repeats, and write all of it to `out` as JSON."""
    loaded = oj.load_scenes() if scenes == "bundled" else [procedural_scene(seed) for seed in range(16)]
    driver = as_planner(find_planner(planner))
    width = width or default_width(driver)
    live = [sum(len(track.rows) for track in scene.tracks) / scene.rows for scene in loaded]
    report: dict = {
        "device": jax.devices()[0].device_kind,
        "machine": platform.platform(),
        "cores": len(os.sched_getaffinity(0)),
        "versions": f"Python {platform.python_version()}, JAX {jax.__version__}",
        "scenes": f"{len(loaded)} {scenes}, {np.mean(live):.0f} live actors on average, standard size class",
        "planner": planner,
        "width": width,
    }
    print(*(f"{name}: {value}" for name, value in report.items()), sep="\n")
    for mode, path in itertools.product(traffic, paths):
        run = PATHS[path](driver, loaded, mode, width, episodes)
        first = timed(run)[2]
        steps, cpu, wall = np.min([timed(run) for _ in range(repeats)], axis=0)
        found = report[f"{mode} {path}"] = {
            "env-steps per CPU-second": round(steps / cpu),
            "env-steps per second": round(steps / wall),
            "first run's extra seconds (compilation)": round(first - wall, 1),
        }
        print(f"{mode} {path}:", ", ".join(f"{value:,} {name}" for name, value in found.items()), flush=True)
    report["peak host memory MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"peak host memory: {report['peak host memory MB']:,} MB")
    if out:
        out.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    tyro.cli(main)
