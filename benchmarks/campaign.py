"""Measure how a campaign scales, and what the tick-by-tick loop costs. Pin it to a core with `taskset`.

python -m benchmarks.campaign scaling --scenes DIR --episodes 200 2000
python -m benchmarks.campaign host-loop --scenes DIR
"""

import dataclasses
import io
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import odyssey_jax as oj
from odyssey_jax.episode.cache import keep_compilations
from odyssey_jax.episode.rollout import CHUNK_TICKS
from odyssey_jax.episode.tick import as_traffic
from odyssey_jax.runner import host_pool, pool
from odyssey_jax.scene.file import scene_files, scene_hash

CREEP = np.outer(0.5 * np.arange(1, 9), [1, 0, 0]).astype(np.float32)  # at 1 m/s no episode ends soon
CHUNKS = 8


def copy_renamed(original: Path, files: list[Path]) -> None:
    """What `save_scene` would write for the scene under each file's name, without packing it each time."""
    (scene,), arrays = oj.load_scenes(original), io.BytesIO()
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(arrays, "w", zipfile.ZIP_DEFLATED) as copy:
        header = json.loads(source.read("scene.json"))
        for name in set(source.namelist()) - {"scene.json"}:
            copy.writestr(name, source.read(name))
    for file in files:
        header["scene"]["name"] = file.name
        header["hash"] = scene_hash(dataclasses.replace(scene, name=file.name))
        file.write_bytes(arrays.getvalue())
        with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as copy:
            copy.writestr("scene.json", json.dumps(header))


def scaling(scenes: Path, episodes: tuple[int, ...] = (200, 2000), width: int | None = None) -> None:
    """CPU time and peak memory of `odyssey eval` on copies of the scenes under other names.

    A first run, which is not reported, fills the caches of programs and of tables.
    """
    originals = scene_files(scenes)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.scene.npz") for number in range(max(episodes))]
        for index, original in enumerate(originals):
            copy_renamed(original, files[index :: len(originals)])
        for run, count in enumerate([len(originals), *episodes]):
            options = [
                "--planner",
                "log",
                "--traffic",
                "nr",
                "--width",
                str(width),
                "--out",
                f"{folder}/{run}",
            ]
            script = "from odyssey_jax.cli.main import main; raise SystemExit(main())"
            command = [sys.executable, "-c", script, "eval", *map(str, files[:count]), *options]
            _, status, used = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            if run:
                cost = f"{used.ru_utime + used.ru_stime:.1f} CPU s, {used.ru_maxrss / 2**20:.2f} GiB"
                print(f"{count} episodes: {cost}, exit code {os.waitstatus_to_exitcode(status)}", flush=True)


class Creep(oj.Planner):
    def plan(self, memory: None, obs: oj.Observation) -> tuple[None, jax.Array]:
        return memory, CREEP + 1e-9 * jnp.sum(obs.route)  # so that the observation is computed


class HostCreep(oj.HostPlanner):
    def __init__(self, width: int) -> None:
        self.plans, self.times = np.tile(CREEP, (width, 1, 1)), list[tuple[float, float]]()

    def plan(self, memory: None, batch: oj.Batch) -> tuple[None, np.ndarray]:
        self.times.append((time.process_time(), time.thread_time()))
        np.from_dlpack(batch.obs.route)
        return memory, self.plans + (np.nan if len(self.times) > CHUNKS * CHUNK_TICKS else 0)


@dataclasses.dataclass
class Ticket:
    name: str
    scene: None = None
    failure: None = None


def host_loop(scenes: Path, width: int = 32, repeats: int = 5) -> None:
    """CPU time of a tick with a HostPlanner that does nothing, and of that tick in a compiled loop."""
    keep_compilations()
    rules, traffic = oj.Rules.official(), as_traffic("nr")
    worlds = [oj.prepare(scene, size="standard") for scene in oj.load_scenes(scenes)]

    def filled(empty: pool.Pool) -> pool.Pool:
        for row, world in zip(range(width), itertools.cycle(worlds)):
            list(empty.add(Ticket(str(row)), world, jax.random.key(0)))
        return empty

    for _ in range(repeats):
        compiled, times = filled(pool.Pool(Creep(), rules, traffic, width)), []
        for _ in range(CHUNKS + 1):
            times.append(time.process_time())
            list(compiled._advance())
        planner = HostCreep(width)
        list(filled(host_pool.HostPool(planner, rules, traffic, width)).drain())
        world = 1e3 * np.median(np.diff(times)) / CHUNK_TICKS
        whole, python = 1e3 * np.median(np.diff(planner.times[::CHUNK_TICKS], axis=0), axis=0) / CHUNK_TICKS
        print(
            f"compiled loop {world:.2f} ms; host loop {whole:.2f} ms, {python:.2f} of it in Python's thread"
        )


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"scaling": scaling, "host-loop": host_loop})
