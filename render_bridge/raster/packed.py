"""Gaussians of plain colours, laid out once so that a CPU can skip those that are hidden.

A street shows mostly its nearest walls, and in a small image the rest would be nearly all of the work.
`occlusion.py` draws these tables. Its images are those of `cpu.py`, to within rounding.
"""

import itertools
import threading
from dataclasses import dataclass

import numba
import numpy as np
from jaxtyping import Float, Int, UInt8
from torch import Tensor

from render_bridge.gaussians import SH_DC, Gaussians
from render_bridge.raster import occlusion, tiles
from render_bridge.raster.blocks import LANES
from render_bridge.raster.finishing import finish
from render_bridge.raster.kernels import axes_of
from render_bridge.raster.occlusion import AXES, BOUNDS, COLOUR, FIELDS, GROUP, OPACITY
from render_bridge.raster.projection import COLUMNS, Optics
from render_bridge.raster.threads import Buffers, share_out
from render_bridge.raster.tiles import WINDOW
from render_bridge.raster.views import BLUR_PX2, Haze, Poses, Spheres, spheres_around

_RUN = GROUP * LANES  # Gaussians whose groups are culled by one instruction
_CLEAR = Haze((0.0, 0.0, 0.0), np.inf)
_local = threading.local()


@dataclass(frozen=True, eq=False)
class Packed:
    """Rigid pieces, each in groups of neighbours. Positions are relative to the centre of their piece."""

    table: Float[np.ndarray, "blocks fields 8"]
    bounds: Float[np.ndarray, "runs bounds 8"]  # of each group
    starts: Int[np.ndarray, " pieces+1"]  # the first run of each piece, and the end of the last
    spheres: Spheres
    sky: Float[np.ndarray, "rows columns 3"]  # with a spare row, into which a vector may reach

    @classmethod
    def of(cls, gaussians: Gaussians, ranges: Int[np.ndarray, "pieces 2"], sky_atlas: Tensor) -> "Packed":
        """The ranges follow each other from the first Gaussian to the last. Only degree 0 is kept."""
        means, quats, scales, opacities, harmonics = (values.numpy() for values in vars(gaussians).values())
        lengths, spheres = ranges[:, 1] - ranges[:, 0], np.zeros((len(ranges), 5))
        spheres[lengths > 0] = spheres_around(means, scales.max(axis=1), ranges[lengths > 0, 0])
        starts = np.cumsum([0, *-(-lengths // _RUN)])
        table = np.zeros((starts[-1] * GROUP, FIELDS, LANES), np.float32)
        bounds = np.full((starts[-1], BOUNDS, LANES), np.nan, np.float32)
        colours = (SH_DC * harmonics[:, 0] + 0.5).clip(0, 1)
        _fill((means, quats, scales, opacities, colours), ranges, starts, spheres, table, bounds)
        sky = np.pad(sky_atlas.permute(1, 2, 0).numpy(), [(0, 1), (0, 0), (0, 0)])
        return cls(table, bounds, starts, spheres, np.ascontiguousarray(sky))

    @property
    def bytes(self) -> int:
        """The memory that it takes."""
        return sum(values.nbytes for values in vars(self).values())

    def draw(
        self,
        pieces: Int[np.ndarray, " count"],
        poses: Poses,
        cameras: tuple[Poses, Float[np.ndarray, "views 3 3"], Float[np.ndarray, "views 3 4"]],
        images: UInt8[np.ndarray, "views height width 3"],
        *,
        far_m: float = np.inf,
        haze: Haze | None = None,
    ) -> None:
        """Write finished images, as `sensor.draw` gives them. Threads share out windows of them.

        `poses` are those of the last pieces; the ones before stand where they are. `cameras` are poses,
        intrinsics and colour corrections.
        """
        _, height, width, _ = images.shape
        colour, length_m = haze or _CLEAR
        air, runs = (*colour, 1 / length_m, far_m), int((self.starts[pieces + 1] - self.starts[pieces]).sum())
        mounts, lenses, exposures = (np.ascontiguousarray(values, float) for values in cameras)
        bodies = np.concatenate([np.eye(4)[None], poses])
        to_camera = np.linalg.inv(mounts)[:, None] @ bodies
        corners = range(len(images)), range(0, width, WINDOW[0]), range(0, height, WINDOW[1])
        windows = list(itertools.product(*corners))

        def task(number: int) -> None:
            view, left, top = windows[number]
            (fx, _, cx), (_, fy, cy), _ = lenses[view].tolist()
            lens = Optics(fx, fy, cx, cy, float(width), float(height), float(height), BLUR_PX2, 0.0)
            window = left, top, min(width - left, WINDOW[0]), min(height - top, WINDOW[1])
            scene = self.table, self.bounds, self.starts, self.spheres
            work = _work(len(pieces), runs)
            occlusion.blend(scene, pieces, to_camera[view], lens, window, air, work)
            finish(
                work.tiles, window, lens, mounts[view:], self.sky, exposures[view], work.spare, images[view]
            )

        share_out(task, len(windows))


def _work(pieces: int, runs: int) -> occlusion.Work:
    """This thread's, with room for every Gaussian. The system gives pages only to what gets written."""
    work = getattr(_local, "work", None)
    if work is None or len(work.poses) < pieces or len(work.groups) <= runs * LANES:
        new, pieces, runs = Buffers(), 2 * pieces, 2 * runs + 1
        groups, splats = new("groups", runs * LANES, LANES), new("splats", runs * _RUN, COLUMNS)
        work = _local.work = occlusion.Work(
            new("poses", pieces, 3, 4),
            groups,
            groups.view(np.uint32),
            splats,
            splats.view(np.uint32),
            new("lists", occlusion.LISTS, max(runs * _RUN, occlusion.SLABS), dtype=np.uint32),
            new("keys", 2, runs * _RUN, dtype=np.uint64),
            tiles.Tiles(
                new("values", tiles.VALUES),
                new("running", tiles.SIDE + 1, dtype=np.uint64),
                new("centres", 2 * tiles.SIDE, LANES),
                new("pairs", tiles.MAX_PAIRS, dtype=np.uint64),
                new("alphas", tiles.MAX_PAIRS, LANES),
            ),
            new("spare", 2 * COLUMNS, LANES).ravel(),
        )
    return work


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _fill(
    gaussians: tuple[np.ndarray, ...],
    ranges: np.ndarray,
    starts: np.ndarray,
    spheres: np.ndarray,
    table: np.ndarray,
    bounds: np.ndarray,
) -> None:
    means, quats, scales, opacities, colours = gaussians
    for piece in range(len(ranges)):
        first, stop = ranges[piece, 0], ranges[piece, 1]
        for start in range(first, stop, GROUP):
            group = starts[piece] * LANES + (start - first) // GROUP
            for axis in range(3):
                low, high, widest = np.inf, -np.inf, 0.0
                for i in range(start, min(start + GROUP, stop)):
                    block, lane = divmod(group * GROUP + i - start, LANES)
                    axes, variance = axes_of(quats[i, 0], quats[i, 1], quats[i, 2], quats[i, 3]), 0.0
                    for k in range(3):
                        table[block, AXES + 3 * k + axis, lane] = part = axes[k][axis] * scales[i, k]
                        variance += part * part
                    table[block, axis, lane] = place = means[i, axis] - spheres[piece, axis]
                    table[block, OPACITY, lane], table[block, COLOUR + axis, lane] = (
                        opacities[i],
                        colours[i, axis],
                    )
                    low, high, widest = min(low, place), max(high, place), max(widest, variance)
                run, lane = divmod(group, LANES)
                bounds[run, axis, lane], bounds[run, 3 + axis, lane] = (low + high) / 2, (high - low) / 2
                bounds[run, 6 + axis, lane] = np.sqrt(widest)
