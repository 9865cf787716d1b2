"""`make gpu-check`: compare all that runs on a GPU with the CPU, and time it. It needs no network.

Each stage has a process of its own, and only those import JAX and torch.
"""

import contextlib
import dataclasses
import faulthandler
import importlib.util
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tyro

import odyssey_jax as oj

PLANNER = "route"
FACTORS = ["RC", "P_SD", "P_col", "P_off", "P_TL", "P_PLC"]  # of RouteDS, each from 0 to 1
TOLERANCE = 0.01
MOST_OFF_SHARE = 1 / 8  # of the episodes: in a closed loop, rounding may tip one over a threshold
GRACE_S = 1.0  # between asking a stage to stop and killing it
SHOWN_LINES = 30  # of the log of a stage that failed
HERE = "benchmarks.gpu_check"

Verdict = tuple[bool | None, str]  # whether it passed, or None if it cannot run here; and what it found


@dataclasses.dataclass(frozen=True)
class Stage:
    """A call of `module:function`, which returns a `Verdict`."""

    name: str
    due: float  # the share of the whole time at which it is stopped; what it leaves goes to later stages
    function: str
    arguments: tuple[Any, ...] = ()  # JSON's values
    needs: tuple[str, ...] = ()  # stages that must have passed
    after: tuple[str, ...] = ()  # stages that must have ended
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)


class Outcome(NamedTuple):
    status: Literal["ok", "not run", "FAILED"]
    finding: str
    seconds: float = 0.0


# The simulator's stages


def jax_device(on_gpu: bool) -> Verdict:
    import jax

    if on_gpu and jax.default_backend() != "gpu":
        return None, "JAX sees no GPU; it needs a driver and the cuda extra"
    return True, f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, Python {sys.version.split()[0]}"


def drive(scenes: str | list[str] | None, traffic: str, width: int | None, file: str) -> Verdict:
    """Keep the rows of a run. It also leaves the scenes' tables and the programs in the cache."""
    runs = oj.evaluate(PLANNER, scenes, traffic=traffic, width=width).runs
    runs.to_pickle(file)
    if len(failed := runs[runs["status"] != "complete"]):
        return False, f"{len(failed)} of {len(runs)} episodes are not complete: {failed['reason'].iloc[0]}"
    return True, f"{len(runs)} episodes, RouteDS {runs['RouteDS'].mean():.3f}"


def compare(expected_file: str, file: str) -> Verdict:
    """Hold each episode, of a scene or of its copy, to the CPU's episode of that scene."""
    import pandas as pd

    runs = pd.read_pickle(file)
    names = runs["scene"].str.replace(r" copy \d+$", "", regex=True)
    expected = pd.read_pickle(expected_file).set_index("scene").loc[names].set_axis(runs.index)
    same = ((runs[FACTORS] - expected[FACTORS]).abs() <= TOLERANCE).all(axis=1)
    same &= runs["term_reason"] == expected["term_reason"]
    largest = (runs["RouteDS"] - expected["RouteDS"]).abs().max()
    finding = f"{same.sum()} of {len(runs)} episodes agree, RouteDS is off by at most {largest:.4f}"
    others = "".join(f"; {name} differs" for name in names[~same].unique()[:4])
    return bool((~same).mean() <= MOST_OFF_SHARE), finding + others


def copy_scenes(scenes: str | None, files: list[str]) -> Verdict:
    """In files, because `evaluate` checks a Scene in memory anew on every call."""
    originals = oj.load_scenes(scenes)

    def save(number: int) -> None:
        scene = originals[number % len(originals)]
        oj.save_scene(dataclasses.replace(scene, name=f"{scene.name} copy {number}"), files[number])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(save, range(len(files))))
    return True, f"{len(files)} files of {len(originals)} scenes"


def speed(files: list[str], traffic: str) -> Verdict:
    """All of `evaluate` with an episode in each row of the pool, the second time."""
    first = oj.evaluate(PLANNER, files, traffic=traffic, width=len(files)).runs
    cpu_s, wall_s = time.process_time(), time.perf_counter()
    runs = oj.evaluate(PLANNER, files, traffic=traffic, width=len(files)).runs
    cpu_s, wall_s = time.process_time() - cpu_s, time.perf_counter() - wall_s
    rate = f"{runs['steps'].sum() / wall_s:,.0f} env-steps/s at width {len(files):,}"
    repeats = runs.equals(first)
    return repeats, f"{rate}, {wall_s:.1f} s, {cpu_s:.1f} CPU-s" + ("" if repeats else "; two runs differ")


def torch_device() -> Verdict:
    """The checks of the cameras and of Fixer cannot be imported without these."""
    if missing := [name for name in ("torch", "numba", "plyfile") if not importlib.util.find_spec(name)]:
        return None, f"not installed: {', '.join(missing)}"
    import torch

    if not torch.cuda.is_available():
        return None, f"torch {torch.__version__} sees no GPU"
    return True, f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


# What runs when


def simulator_stages(work: Path, scenes: str | None, width: int, on_gpu: bool) -> list[Stage]:
    """All programs compile at the same time. Then each timing is the only one of them on the GPU."""
    cpu = {"JAX_PLATFORMS": "cpu"}
    gpu = {"JAX_PLATFORMS": "cuda,cpu"} if on_gpu else cpu  # once it is named, JAX does not fall back
    files = [str(work / f"{number}.scene.npz") for number in range(width)]
    stages = [
        Stage("jax", 0.1, f"{HERE}:jax_device", (on_gpu,), env={} if on_gpu else cpu),
        Stage("copies", 0.2, f"{HERE}:copy_scenes", (scenes, files), needs=("jax",), env=cpu),
    ]
    # A file is decoded by the first run that meets it, so the two wide runs begin at opposite ends.
    for mode, copies in ("nr", files), ("r", files[::-1]):
        for name, source, pool, needs, env in [
            (f"cpu-{mode}", scenes, None, "jax", cpu),
            (f"gpu-{mode}", scenes, None, "jax", gpu),
            (f"wide-{mode}", copies, width, "copies", gpu),
        ]:
            arguments = source, mode, pool, str(work / name)
            stages.append(Stage(name, 0.47, f"{HERE}:drive", arguments, needs=(needs,), env=env))
        for name, driven in (f"scores-{mode}", f"gpu-{mode}"), (f"wide-scores-{mode}", f"wide-{mode}"):
            rows = str(work / f"cpu-{mode}"), str(work / driven)
            stages.append(Stage(name, 0.49, f"{HERE}:compare", rows, needs=(f"cpu-{mode}", driven)))
    for mode, due in ("nr", 0.59), ("r", 0.71):
        order = (f"wide-{mode}",), _names(stages)
        stages.append(Stage(f"speed-{mode}", due, f"{HERE}:speed", (files, mode), *order, env=gpu))
    return stages


def with_rendering(simulator: list[Stage], work: Path) -> list[Stage]:
    """Slow preparations run beside the simulator's stages, and the rest after them."""
    cameras, fixer, image = "render_bridge.gpu_check", "render_bridge.fixer.gpu_check", str(work / "fixer.pt")
    jobs = os.environ.get("MAX_JOBS") or str(max(1, (os.cpu_count() or 1) // 2))
    # An empty list is the GPU at hand. Every stage needs the same one, or gsplat builds again.
    build, two_cores = {"TORCH_CUDA_ARCH_LIST": "", "MAX_JOBS": jobs}, {"OMP_NUM_THREADS": "2"}
    stages = [
        *simulator,
        Stage("torch", 0.2, f"{HERE}:torch_device", needs=("jax",)),
        Stage("gsplat", 0.71, f"{cameras}:build", needs=("torch",), env=build),
        Stage("fixer-cpu", 0.71, f"{fixer}:reference", (image,), needs=("torch",), env=two_cores),
        Stage("fixer-compile", 0.71, f"{fixer}:compile_ahead", needs=("torch",)),
    ]
    earlier = _names(stages)
    for name, needs in ("images", "gsplat"), ("handover", "torch"), ("loop", "gsplat"):
        stages.append(Stage(name, 0.83, f"{cameras}:{name}", needs=(needs,), after=earlier, env=build))
    fit = "render_bridge.reconstruct.gpu_check:check"
    stages.append(Stage("reconstruct", 0.83, fit, needs=("gsplat",), after=earlier, env=build | two_cores))
    earlier = _names(stages)
    stages.append(Stage("camera-speed", 0.9, f"{cameras}:speed", needs=("gsplat",), after=earlier, env=build))
    training = "render_bridge.fixer.training.gpu_check:check"
    stages.append(Stage("fixer-train", 0.93, training, needs=("torch",), after=_names(stages)))
    for backend, due in ("torch", 0.95), ("compiled", 0.98), ("tensorrt", 0.99), ("onnx", 1.0):
        order = ("fixer-cpu",), _names(stages)
        stages.append(Stage(f"fixer-{backend}", due, f"{fixer}:check", (backend, image), *order))
    return stages


def _names(stages: Sequence[Stage]) -> tuple[str, ...]:
    return tuple(stage.name for stage in stages)


# Running them


def perform() -> None:
    """A stage's process. It reads the call from a file, and writes the verdict to another."""
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # so that the log shows where it hung
    call_file, verdict_file = map(Path, sys.argv[1:])
    function, arguments = json.loads(call_file.read_text())
    try:
        verdict = pkgutil.resolve_name(function)(*arguments)
    except Exception as error:
        traceback.print_exc()
        verdict = False, f"{type(error).__name__}: {error}".splitlines()[0]
    verdict_file.write_text(json.dumps(verdict))


class _Process:
    def __init__(self, stage: Stage, work: Path, logs: Path) -> None:
        call, self._verdict = work / f"{stage.name}.call", work / f"{stage.name}.verdict"
        call.write_text(json.dumps([stage.function, stage.arguments]))
        self.log, self._start = logs / f"{stage.name}.log", time.monotonic()
        with self.log.open("w") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-u", "-c", f"import {HERE}; {HERE}.perform()", call, self._verdict],
                cwd=Path(__file__).parents[1],
                env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **stage.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def outcome(self, overdue: bool) -> Outcome | None:
        """None while it runs."""
        code, seconds = self._child.poll(), time.monotonic() - self._start
        if code is None:
            return Outcome("FAILED", "out of time", seconds) if overdue else None
        if code < 0:
            return Outcome("FAILED", f"ended by signal {-code}", seconds)
        if code or not self._verdict.exists():
            return Outcome("FAILED", f"ended with exit code {code}", seconds)
        passed, finding = json.loads(self._verdict.read_text())
        return Outcome("not run" if passed is None else "ok" if passed else "FAILED", finding, seconds)

    def stop(self) -> None:
        """End it with all that it started. Ninja ends its compilers only if it is asked first."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGTERM)
            time.sleep(GRACE_S)
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.poll()


def run(stages: Sequence[Stage], seconds: float, work: Path, logs: Path) -> dict[str, Outcome]:
    """Start each stage as soon as it may, and print its outcome when it ends."""
    logs.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    running: dict[str, _Process] = {}
    ended: dict[str, Outcome] = {}
    try:
        while left := [stage for stage in stages if stage.name not in ended]:
            for stage in left:
                if process := running.get(stage.name):
                    if outcome := process.outcome(time.monotonic() - start > stage.due * seconds):
                        running.pop(stage.name).stop()
                        ended[stage.name] = outcome
                        print(_line(stage.name, outcome), flush=True)
                        if outcome.status == "FAILED":
                            for line in process.log.read_text(errors="replace").splitlines()[-SHOWN_LINES:]:
                                print(f"    {line[:200]}", flush=True)
                elif ended.keys() >= {*stage.needs, *stage.after}:
                    if lacking := [name for name in stage.needs if ended[name].status != "ok"]:
                        ended[stage.name] = Outcome("not run", f"needs {', '.join(lacking)}")
                    else:
                        running[stage.name] = _Process(stage, work, logs)
            time.sleep(0.1)
    finally:
        for process in running.values():
            process.stop()
    return {stage.name: ended[stage.name] for stage in stages}


def _line(name: str, outcome: Outcome) -> str:
    return f"{name:<15} {outcome.status:<7} {outcome.seconds:4.0f} s  {outcome.finding}"


def main(
    minutes: float = 9.5,
    width: int = 1024,
    scenes: Path | None = None,
    logs: Path = Path("build/gpu-check"),
    rehearse: bool = False,
) -> int:
    """Exit with 0 if all that ran passed, 1 if a stage failed, and 2 if JAX sees no GPU.

    Args:
        minutes: For the whole check.
        width: Of the pool whose speed is measured.
        scenes: A file or folder for the simulator's stages. The default is the bundled scenes.
        logs: A folder for each stage's output.
        rehearse: Run only the simulator's stages, with the CPU in the place of the GPU.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the stages end with this process
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        stages = simulator_stages(work, str(scenes.absolute()) if scenes else None, width, not rehearse)
        outcomes = run(stages if rehearse else with_rendering(stages, work), 60 * minutes, work, logs)
    if outcomes["jax"].status == "not run":
        return 2
    print("\nSummary", *(_line(*item) for item in outcomes.items()), sep="\n")
    failed = [name for name, outcome in outcomes.items() if outcome.status == "FAILED"]
    print(f"FAILED: {', '.join(failed)}. The logs are in {logs}." if failed else "All that ran passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
