"""CPU time of the rasteriser on one core: `python -m benchmarks.rendering`."""

import time

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from render_bridge.gaussians import Gaussians, join
from render_bridge.raster import rasterize
from render_bridge.raster.views import Chunks, View
from render_bridge.rig import Rig

WIDTH, HEIGHT = 512, 288
IN_VIEW = 200_000
RUNS = 9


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


if __name__ == "__main__":
    torch.set_num_threads(1)
    ahead, behind = street(IN_VIEW, 4, 80), street(10 * IN_VIEW, -800, 0)
    beside = Gaussians(
        behind.means[:, [1, 0, 2]] + torch.tensor([0, -60, 0]), *list(vars(behind).values())[1:]
    )
    print(f"{IN_VIEW:,} Gaussians in view at {WIDTH}x{HEIGHT}: {seconds(ahead):.3f} s")
    print(f"with {len(behind):,} more behind: {seconds(join([ahead, behind])):.3f} s")
    print(f"with {len(beside):,} more to the side: {seconds(join([ahead, beside])):.3f} s")
