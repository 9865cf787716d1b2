"""A scene of rigid Gaussians with plain colours, such as a schematic one, ready for a CPU."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from jaxtyping import UInt8

from odyssey_jax.engine.sensor import Frame
from odyssey_jax.inputs.cameras import Cameras
from odyssey_jax.scene.types import Scene
from render_bridge import sky
from render_bridge.gaussians import Gaussians, join
from render_bridge.placement import Placement
from render_bridge.raster.packed import Packed
from render_bridge.raster.views import Chunks, Haze
from render_bridge.scene import GaussianScene


class PackedScene(Placement):
    """It gives the images of a `PreparedScene`, to within rounding, and skips what is hidden."""

    def __init__(self, gaussians: GaussianScene, scene: Scene, haze: Haze | None = None) -> None:
        super().__init__(gaussians, scene)
        self._far_m, self._haze = float(gaussians.far_m or np.inf), haze
        scenery, models = (
            Chunks.of(gaussians.scenery),
            [one for one in gaussians.models if isinstance(one, Gaussians)],
        )
        ends = np.cumsum([len(scenery.gaussians), *map(len, models)])
        ranges = np.vstack([scenery.ranges, np.column_stack([ends[:-1], ends[1:]])])
        self._packed = Packed.of(join([scenery.gaussians, *models]), ranges, sky.atlas_of(gaussians.sky))
        self._chunks, self.bytes = len(scenery.ranges), self._packed.bytes

    @staticmethod
    def suits(gaussians: GaussianScene) -> bool:
        """Whether nothing in it changes its shape, or its colour with the view."""
        sets = gaussians.scenery, *gaussians.models
        plain = all(isinstance(one, Gaussians) and one.harmonics.shape[1] == 1 for one in sets)
        return plain and not gaussians.heads and not gaussians.antialiased

    def to(self, device: torch.device) -> Self:
        """It stays on the host."""
        return self

    def draw(
        self, frames: Sequence[Frame], cameras: Cameras, calibration: tuple[np.ndarray, ...]
    ) -> UInt8[torch.Tensor, "views height width 3"]:
        """Each frame's cameras in turn."""
        intrinsics, mounts, exposures = calibration
        images = np.empty((len(frames), len(cameras.names), cameras.height, cameras.width, 3), np.uint8)
        for frame, mount, exposure, own in zip(frames, mounts, exposures, images, strict=True):
            models, _, poses = self.placed(frame)
            pieces = np.concatenate([np.arange(self._chunks), self._chunks + models])
            views = self.ego(frame) @ mount, intrinsics, exposure
            self._packed.draw(pieces, poses, views, own, far_m=self._far_m, haze=self._haze)
        return torch.from_numpy(images).flatten(0, 1)
