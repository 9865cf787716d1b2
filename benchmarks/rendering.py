"""CPU time of the rasteriser and of schematic cameras on one core: `python -m benchmarks.rendering`."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from odyssey_jax.api import BUNDLED
from odyssey_jax.campaign.frames import logged_frames
from odyssey_jax.engine.sensor import Frame
from odyssey_jax.inputs.cameras import Cameras
from odyssey_jax.scene.file import load_scene, scene_files
from render_bridge.gaussians import Gaussians, join
from render_bridge.posing import PreparedScene
from render_bridge.raster import rasterize
from render_bridge.raster.views import Chunks, View
from render_bridge.rig import Rig
from render_bridge.sensor import SplatSensor, draw
from render_bridge.synthetic import synthetic_gaussians

WIDTH, HEIGHT = 512, 288
IN_VIEW = 200_000
RUNS = 9
TOWNS, TICKS = 8, 10
SMALL = Cameras(names=("CAM_L0", "CAM_F0", "CAM_R0"), scale=1 / 16)


def street(count: int, start_m: float, end_m: float) -> Gaussians:
    """Gaussians of degree 3, about 6 cm across, in a wedge along x that the front camera would see whole."""
    rng = np.random.default_rng(count)
    x = rng.uniform(start_m, end_m, count)
    reach = np.minimum(np.abs(x - 2), 80)
    means = np.column_stack(
        [x, rng.uniform(-0.6, 0.6, count) * reach, 1.5 + rng.uniform(-0.35, 0.3, count) * reach]
    )
    scales, opacities = 0.06 * np.exp(rng.normal(0, 0.6, (count, 3))), rng.uniform(0.05, 1, count)
    harmonics = 0.3 * rng.standard_normal((count, 16, 3), np.float32)
    return Gaussians(
        *map(torch.from_numpy, (means, Rotation.random(count, rng).as_quat(), scales, opacities, harmonics))
    )


def seconds(gaussians: Gaussians) -> float:
    """The median time to cull and to rasterise."""
    rig, chunks, times = Rig.nominal(), Chunks.of(gaussians), []
    view = View(rig.camera_to_ego[0, 0], np.diag([WIDTH / 1920, HEIGHT / 1080, 1]) @ rig.intrinsics[0])
    for _ in range(RUNS):
        start = time.process_time()
        rasterize([view._replace(parts=(chunks.seen_by(view, WIDTH, HEIGHT),))], width=WIDTH, height=HEIGHT)
        times.append(time.process_time() - start)
    return float(np.median(times))


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """A result, and its CPU time [s]."""
    start = time.process_time()
    return work(*arguments), time.process_time() - start


def drawn_whole(prepared: PreparedScene, frame: Frame) -> torch.Tensor:
    """By the general rasteriser, which skips nothing that is hidden."""
    return draw(
        prepared.views(frame, SMALL), prepared.sky, np.eye(3, 4), width=SMALL.width, height=SMALL.height
    )


def towns() -> None:
    """A pool with one episode in each of the first bundled towns, at ticks all along their logs."""
    scenes = [load_scene(file) for file in scene_files(BUNDLED)[:TOWNS]]
    logs = [list(logged_frames(scene, None))[:: scene.rows // TICKS][:TICKS] for scene in scenes]
    for seed in 0, None:
        sensor = SplatSensor(look_seed=seed, device="cpu")
        keys, opening = zip(*(timed(sensor.open, scene) for scene in scenes), strict=True)
        pools = [
            [frame._replace(scene=key) for frame, key in zip(frames, keys, strict=True)]
            for frames in zip(*logs, strict=True)
        ]
        answers, times = zip(*(timed(sensor.render, pool, SMALL) for pool in pools * RUNS), strict=True)
        tick_ms = 1000 * np.median(np.reshape(times, (RUNS, -1)).mean(axis=1)) / TOWNS
        print(f"look seed {seed}: {np.median(opening):.2f} s to open a town, {tick_ms:.1f} ms a tick")
    large = [timed(sensor.render, [frame], Cameras())[1] for frame in pools[0]]
    print(f"one image at 1920x1080: {1000 * np.mean(large):.0f} ms")
    prepared = [PreparedScene(synthetic_gaussians(scene), scene) for scene in scenes]
    pairs = [pair for pool in pools for pair in zip(prepared, pool, strict=True)]
    whole, times = zip(*(timed(drawn_whole, *pair) for pair in pairs), strict=True)
    off = (torch.cat([answer.images for answer in answers[:TICKS]]).int() - torch.stack(whole)).abs()
    shares = ", ".join(f"{(off > least).float().mean():.1e} by over {least}" for least in (0, 1))
    print(f"the general rasteriser: {1000 * np.mean(times[1:]):.0f} ms a tick")
    print(f"its values differ: {shares}, and at most by {off.max()}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    towns()
    ahead, behind = street(IN_VIEW, 4, 80), street(10 * IN_VIEW, -800, 0)
    beside = Gaussians(
        behind.means[:, [1, 0, 2]] + torch.tensor([0, -60, 0]), *list(vars(behind).values())[1:]
    )
    print(f"{IN_VIEW:,} Gaussians in view at {WIDTH}x{HEIGHT}: {seconds(ahead):.3f} s")
    print(f"with {len(behind):,} more behind: {seconds(join([ahead, behind])):.3f} s")
    print(f"with {len(beside):,} more to the side: {seconds(join([ahead, beside])):.3f} s")
