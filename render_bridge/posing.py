"""From a frame of the world to what each camera draws, for Gaussians of any kind on any device."""

import copy
import functools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch

from odyssey_jax.engine.sensor import Frame
from odyssey_jax.inputs.cameras import Cameras
from odyssey_jax.scene.types import Scene
from render_bridge import sky
from render_bridge.gaussians import Gaussians, join
from render_bridge.models import Blend, Deformable, Head, Skinned
from render_bridge.placement import Placement
from render_bridge.raster.views import Chunks, Haze, Part, Pose, Spheres, View, bounding_spheres
from render_bridge.scene import GaussianScene, on_device, tensors_in

LIMB_REACH_M = 1.5  # how far a deformation may carry a Gaussian beyond the body at rest
KEPT_SHAPES = 256

Animated = Deformable | Blend | Skinned | Head


class PreparedScene(Placement):
    """A GaussianScene tied to its Scene. Posing is done on the host; the Gaussians stay on their device."""

    def __init__(self, gaussians: GaussianScene, scene: Scene, haze: Haze | None = None) -> None:
        super().__init__(gaussians, scene)
        self._far_m, self._antialiased, self._haze = gaussians.far_m or np.inf, gaussians.antialiased, haze
        self._scenery, self.sky = Chunks.of(gaussians.scenery), sky.atlas_of(gaussians.sky)

        # Rigid models lie side by side in one set.
        models = (*gaussians.models, *gaussians.heads.values())
        self._animated = {
            index: model for index, model in enumerate(models) if not isinstance(model, Gaussians)
        }
        self._rigid = join([model for model in models if isinstance(model, Gaussians)])
        ends = np.cumsum([0, *(len(model) if isinstance(model, Gaussians) else 0 for model in models)])
        self._ranges = np.column_stack([ends[:-1], ends[1:]])
        self._spheres = np.reshape([_sphere(model) for model in models], (-1, 5))
        self._shape = functools.lru_cache(KEPT_SHAPES)(_shape)

    @functools.cached_property
    def bytes(self) -> int:
        """The memory that it takes on a device."""
        return sum({id(tensor): tensor.nbytes for tensor in tensors_in(self._tensors)}.values())

    def to(self, device: torch.device) -> Self:
        """A copy whose Gaussians are on a device."""
        moved = copy.copy(self)
        moved._scenery, moved.sky, moved._rigid, moved._animated = on_device(self._tensors, device)
        moved._shape = functools.lru_cache(KEPT_SHAPES)(_shape)
        return moved

    def views(self, frame: Frame, cameras: Cameras) -> list[View]:
        """One for each camera, with only what may show in it."""
        intrinsics, (mounts,), _ = self.calibration([frame], cameras)
        view_at = functools.partial(View, antialiased=self._antialiased, haze=self._haze)
        bare = list(map(view_at, self.ego(frame) @ mounts, intrinsics))
        bounds = cameras.width, cameras.height, self._far_m
        models, rows, poses = self.placed(frame)
        spheres = self._spheres[models]
        spheres[:, :3] = (poses[:, :3, :3] @ spheres[:, :3, None])[..., 0] + poses[:, :3, 3]
        seen = np.stack([view.sees(spheres, *bounds) for view in bare])

        ranges, animated = self._ranges[models], np.isin(models, list(self._animated))
        wanted = np.flatnonzero(animated & seen.any(axis=0))
        shapes = [self._animated_at(models[index], rows[index], poses[index]) for index in wanted]
        ends = np.cumsum([0, *(len(shape or ()) for shape in shapes)])
        ranges[wanted] = np.column_stack([ends[:-1], ends[1:]])
        sets = (self._rigid, ~animated), (join(list(filter(None, shapes))), animated)

        def parts(view: View, sees: np.ndarray) -> Iterator[Part]:
            yield self._scenery.seen_by(view, *bounds)
            for gaussians, members in sets:
                if len(gaussians) and (shown := sees & members).any():
                    yield Part(gaussians, ranges[shown], poses[shown])

        return [view._replace(parts=tuple(parts(view, sees))) for view, sees in zip(bare, seen, strict=True)]

    @property
    def _tensors(self) -> tuple[Any, ...]:
        return self._scenery, self.sky, self._rigid, self._animated

    def _animated_at(self, index: int, row: int, pose: Pose) -> Gaussians | None:
        model = self._animated[index]
        return model.at(row, pose[:3, :3]) if isinstance(model, Skinned) else self._shape(model, row)


def _shape(model: Deformable | Blend | Head, row: int) -> Gaussians | None:
    return model.at(row)


def _sphere(model: Gaussians | Animated) -> Spheres:
    """Around a model in its own frame, whatever shape it takes."""
    if isinstance(model, Gaussians):
        return bounding_spheres(model, np.zeros(1, int)) if len(model) else np.zeros((1, 5))
    rest = join([part.gaussians for part in (model.parts if isinstance(model, Blend) else [model])])
    return _sphere(rest) * [1, 1, 1, 1, 1.25] + [0, 0, 0, LIMB_REACH_M, 0]
