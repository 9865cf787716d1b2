"""What a rasteriser is asked to draw, and how to leave out early what a camera cannot see."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from render_bridge.gaussians import Gaussians

# gsplat's constants, as the benchmark sets them.
TILE = 16  # pixels
NEAR_M = 0.1
BLUR_PX2 = 0.3  # added to each projected variance
FILTER_PX2 = 0.1  # takes its place in an antialiased view: about the variance of a pixel's own square
MAX_SIGMAS = 3.33  # where even an opaque Gaussian falls below 1/255
JACOBIAN_MARGIN = 0.15  # the projection is linearised no further outside the image than this share of it

CHUNK = 512  # Gaussians that are culled together
_BLUR_REACH_PX = 3.0  # covers MAX_SIGMAS * sqrt(BLUR_PX2), and the rounding up of a radius
_CELL_M, _CELL_BITS = 0.5, 16  # of the space-filling curve

Pose = Float[np.ndarray, "4 4"]
Poses = Float[np.ndarray, "count 4 4"]
Spheres = Float[np.ndarray, "count 5"]  # centre, radius, and the largest scale of the Gaussians within


class Part(NamedTuple):
    """Pieces of one set of Gaussians. The set is not copied, however many views and pieces use it."""

    gaussians: Gaussians
    ranges: Int[np.ndarray, "pieces 2"]  # start and stop
    poses: Poses  # into the world: one for each piece, or one for all

    @classmethod
    def whole(cls, gaussians: Gaussians) -> "Part":
        """All of a set, where it is."""
        return cls(gaussians, np.array([[0, len(gaussians)]]), np.eye(4)[None])


class Haze(NamedTuple):
    """Koschmieder's law: a splat at the depth z keeps exp(-z / length_m) of its own colour."""

    colour: tuple[float, float, float]
    length_m: float

    def over(self, colours: Float[Tensor, "*batch 3"], depths_m: Float[Tensor, "*batch"]) -> Tensor:
        """The colours as they are seen."""
        return colours.new_tensor(self.colour).lerp(colours, (depths_m[..., None] / -self.length_m).exp())


class View(NamedTuple):
    """A pinhole camera, with x to the right, y down and z ahead, and what is before it."""

    camera_to_world: Pose
    intrinsics: Float[np.ndarray, "3 3"]
    parts: tuple[Part, ...] = ()
    antialiased: bool = False  # the blur spreads a splat's opacity and adds none (Yu et al., 2024)
    haze: Haze | None = None

    @property
    def blur_px2(self) -> float:
        """What is added to each projected variance."""
        return FILTER_PX2 if self.antialiased else BLUR_PX2

    def sees(
        self, spheres: Spheres, width: int, height: int, far_m: float = np.inf
    ) -> Bool[np.ndarray, " _"]:
        """False only where no Gaussian of a sphere can reach a pixel, or all lie beyond `far_m`."""
        *sideways, ahead = ((spheres[:, :3] - self.camera_to_world[:3, 3]) @ self.camera_to_world[:3, :3]).T
        radius, scale = spheres[:, 3:].T
        seen = (ahead + radius >= NEAR_M) & (ahead - radius <= far_m)
        for axis, size in enumerate((width, height)):
            focal, centre = self.intrinsics[axis, axis], self.intrinsics[axis, 2]
            steepest = (max(abs(centre), abs(size - centre)) + JACOBIAN_MARGIN * size) / focal
            spread = MAX_SIGMAS * np.hypot(1, steepest) * scale
            for sign, pixels in (1, size - centre), (-1, centre):
                slope = (pixels + _BLUR_REACH_PX) / focal
                seen &= sign * sideways[axis] - slope * ahead <= radius * np.hypot(1, slope) + spread
        return seen


@dataclass(frozen=True, eq=False)
class Chunks:
    """Gaussians that stand still, reordered so that each run of `CHUNK` lies close together."""

    gaussians: Gaussians
    ranges: Int[np.ndarray, "chunks 2"]
    spheres: Spheres

    @classmethod
    def of(cls, gaussians: Gaussians) -> "Chunks":
        """Sort them by `place_keys`."""
        keys = place_keys(gaussians.means.numpy(), gaussians.scales.amax(dim=1).numpy())
        order = np.argsort(keys, kind="stable")
        gaussians, starts = gaussians[torch.from_numpy(order)], np.arange(0, len(order), CHUNK)
        ranges = np.column_stack([starts, np.minimum(starts + CHUNK, len(order))])
        return cls(gaussians, ranges, bounding_spheres(gaussians, starts))

    def seen_by(self, view: View, width: int, height: int, far_m: float = np.inf) -> Part:
        """The chunks that may show in a view."""
        return Part(
            self.gaussians, self.ranges[view.sees(self.spheres, width, height, far_m)], np.eye(4)[None]
        )


def place_keys(
    means: Float[np.ndarray, "count 3"], largest_scales: Float[np.ndarray, " count"]
) -> Int[np.ndarray, " count"]:
    """34 bits: the size class, so that a few huge Gaussians widen few chunks, then a Z-order curve."""
    cells = (means[:, :2] / _CELL_M + 2 ** (_CELL_BITS - 1)).clip(0, 2**_CELL_BITS - 1)
    bits = np.arange(_CELL_BITS)
    spread = ((np.arange(2**_CELL_BITS)[:, None] >> bits & 1) << 2 * bits).sum(axis=1)
    x, y = cells.astype(np.int32).T
    return np.searchsorted([1.0, 4.0, 16.0], largest_scales) << 2 * _CELL_BITS | spread[x] << 1 | spread[y]


def bounding_spheres(gaussians: Gaussians, starts: Int[np.ndarray, " count"]) -> Spheres:
    """Around each run of Gaussians from one start to the next. No run may be empty."""
    return spheres_around(gaussians.means.numpy(), gaussians.scales.amax(dim=1).numpy(), starts)


def spheres_around(
    means: Float[np.ndarray, "gaussians 3"],
    largest_scales: Float[np.ndarray, " gaussians"],
    starts: Int[np.ndarray, " count"],
) -> Spheres:
    """`bounding_spheres` of plain arrays."""
    low, high = np.minimum.reduceat(means, starts), np.maximum.reduceat(means, starts)
    scale = np.maximum.reduceat(largest_scales, starts)
    return np.column_stack([(low + high) / 2, np.linalg.norm(high - low, axis=1) / 2, scale]).astype(float)
