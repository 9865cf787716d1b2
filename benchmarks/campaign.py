"""How a campaign scales: `python -m benchmarks.campaign --scenes DIR`. Pin it to a core with `taskset`."""

import dataclasses
import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import tyro

import odyssey_jax as oj
from odyssey_jax.scene.file import scene_files, scene_hash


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


if __name__ == "__main__":
    tyro.cli(scaling)
