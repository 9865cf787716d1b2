"""The tile rasteriser for CPUs. It uses as many threads as torch does."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from render_bridge.raster import kernels
from render_bridge.raster.threads import workers
from render_bridge.raster.views import TILE, Part, View

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


def rasterize(views: Sequence[View], width: int, height: int) -> Float[torch.Tensor, "views height width 4"]:
    """Threads share out the views if there are enough, and otherwise the work within each."""
    images, threads = torch.empty(len(views), height, width, 4), torch.get_num_threads()
    spread: Map = workers(threads).map if threads > 1 else map
    jobs = list(zip(views, images.numpy(), strict=True))
    if len(views) >= threads:
        list(spread(lambda job: _draw(job[0], job[1], map, 1), jobs))
    else:
        for job in jobs:
            _draw(*job, spread, threads)
    return images


def sorted_splats(view: View, width: int, height: int, spread: Map = map, shares: int = 1) -> kernels.Splats:
    """What touches the image, nearest first. Equal depths keep their order."""
    (fx, _, cx), (_, fy, cy), _ = np.asarray(view.intrinsics, float)
    camera_to_world = np.ascontiguousarray(view.camera_to_world, float)
    world_to_camera = np.linalg.inv(camera_to_world)

    def project(part: Part) -> kernels.Splats:
        arrays = tuple(values.numpy() for values in vars(part.gaussians).values())
        ranges = np.ascontiguousarray(part.ranges.clip(0, len(part.gaussians)), np.int64)
        lens = fx, fy, cx, cy, width, height
        poses = world_to_camera @ part.poses
        return kernels.project(arrays, ranges, poses, camera_to_world, lens, view.blur_px2, view.antialiased)

    parts = [share for part in view.parts for share in _split(part, shares)]
    splats = np.concatenate([np.empty((0, kernels.COLUMNS), np.float32), *spread(project, parts)])
    if view.haze:
        values = torch.from_numpy(splats)
        values[:, kernels.RED :] = view.haze.over(values[:, kernels.RED :], values[:, kernels.DEPTH])
    # Positive floats sort as their bits do. With the index below them, NumPy's fastest sort is stable.
    keys = splats[:, kernels.DEPTH].view(np.int32).astype(np.int64) << 32 | np.arange(len(splats))
    return splats.take(np.sort(keys) & 0xFFFFFFFF, axis=0)


def _draw(view: View, image: Float[np.ndarray, "height width 4"], spread: Map, shares: int) -> None:
    height, width, _ = image.shape
    splats = sorted_splats(view, width, height, spread, shares)
    starts, members = kernels.bin_into_tiles(splats, -(-width // TILE), -(-height // TILE))
    list(
        spread(lambda first: kernels.composite(splats, starts, members, first, shares, image), range(shares))
    )


def _split(part: Part, shares: int) -> list[Part]:
    if shares == 1 or len(part.poses) > 1:
        return [part]
    return [part._replace(ranges=ranges) for ranges in np.array_split(part.ranges, shares)]
