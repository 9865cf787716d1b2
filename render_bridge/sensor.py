"""The Sensor: pose, rasterise, add the sky, correct the colours, refine, and hand over."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, UInt8
from PIL import Image
from torch import Tensor

from odyssey_jax.campaign.identity.source_files import file_md5, file_stamp
from odyssey_jax.engine.sensor import Frame, Images
from odyssey_jax.errors import InputError, import_extra, naming
from odyssey_jax.inputs.cameras import Cameras
from odyssey_jax.scene.file import scene_hash
from odyssey_jax.scene.types import Scene
from odyssey_jax.sources.odyssey.download import listed_sums
from render_bridge import dlpack, sky
from render_bridge.files import companions, find_file, load_gaussians
from render_bridge.files.official import CHECKPOINT, COMPANIONS
from render_bridge.fixer import Fixer, choice
from render_bridge.packed_scene import PackedScene
from render_bridge.posing import PreparedScene
from render_bridge.raster import rasterize
from render_bridge.raster.views import View
from render_bridge.scene_cache import Prepared, SceneCache
from render_bridge.synthetic import gaussians_in, with_added_actors
from render_bridge.synthetic.looks import PLAIN, Look, varied_look, with_noise

JPEG_QUALITY = 95  # OpenCV's default, with which the release hands images to planners
BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**24}  # drawn at once: within a CPU's cache, and enough to fill a GPU


class _Key(NamedTuple):
    """Scenes with the same key share their Gaussians."""

    file_stamps: Hashable
    content: str
    look: Look


class SplatSensor:
    """Cameras by Gaussian splatting, for `odyssey_jax.evaluate`.

    Args:
        gaussians: A folder with the scenes' reconstructions, or one such file. None draws schematic scenes.
        fixer: "off", the name of a backend, a file of weights, "BACKEND:FILE", or a `Fixer`. "auto" is
            "torch" if there are `gaussians` and `odyssey fixer` has installed the weights, and else "off".
        jpeg: Whether images go through JPEG once, as in the benchmark. This takes them through the host.
        look_seed: Gives each schematic scene a light, weather, colours and camera noise of its own, which
            depend on this number and on its route. None draws them all in one plain look.
        device: Where to render. The default is the GPU, if torch has one.

    >>> settings = SplatSensor(device="cpu").settings()
    >>> settings["name"], settings["fixer"]
    ('schematic splats', 'off')
    """

    def __init__(
        self,
        *,
        gaussians: str | os.PathLike[str] | None = None,
        fixer: str | os.PathLike[str] | Fixer = "auto",
        jpeg: bool = False,
        look_seed: int | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        if gaussians is not None and not Path(gaussians).exists():
            raise InputError(f"{gaussians}: no such file or folder")
        if look_seed is not None and gaussians is not None:
            raise InputError("a look seed varies schematic scenes, so it does not go with reconstructions")
        if look_seed is not None and (type(look_seed) is bool or not isinstance(look_seed, Integral)):
            raise InputError(f"look_seed is a whole number or None, not {look_seed!r}")
        dlpack.leave_room()
        self._look_seed = None if look_seed is None else int(look_seed)
        self._source = None if gaussians is None else Path(gaussians).absolute()
        self._wanted_fixer, self._wanted_device, self._jpeg = choice.checked(fixer), device, jpeg

    def __getstate__(self) -> dict[str, Any]:
        """Only the options travel to a worker on another machine. The rest is made there, on first use."""
        return {name: value for name, value in vars(self).items() if not hasattr(type(self), name)}

    @functools.cached_property
    def device(self) -> torch.device:
        """Where the images are."""
        device = dlpack.shared_device() if self._wanted_device is None else torch.device(self._wanted_device)
        if device.type == "cuda":
            dlpack.check_exportable(device)
            import_extra("gsplat", "cuda")
            from render_bridge.raster.cuda import load_kernels

            load_kernels()
        return device

    @functools.cached_property
    def _fixer(self) -> Fixer | None:
        return choice.opened(self._wanted_fixer, self.device, reconstructed=self._source is not None)

    @functools.cached_property
    def _cache(self) -> SceneCache:
        return SceneCache(self.device)

    def settings(self) -> dict[str, Any]:
        """What results record."""
        fixer = "off" if self._fixer is None else self._fixer.label
        schematic = "schematic splats" + ("" if self._look_seed is None else f", look seed {self._look_seed}")
        return {
            "name": schematic if self._source is None else "reconstructed splats",
            "fixer": fixer,
            "benchmark_fixer": self._fixer is not None and self._fixer.is_benchmark,
            "jpeg": self._jpeg,
            "look_seed": self._look_seed,
            "device": self.device.type,
        }

    def checksum(self, scene: str) -> dict[str, Any] | None:
        """An MD5 of all the files that a scene is drawn from, and whether they are those of the download."""
        with contextlib.suppress(InputError, OSError):  # `open` will say what is wrong
            if self._source is not None:
                file = find_file(self._source, scene)
                ours = {name: file_md5(path) for name, path in {CHECKPOINT: file, **companions(file)}.items()}
                sums = listed_sums(file.absolute().parent.parent)
                listed = {name: sums.get(f"{scene}/{name}".lower()) for name in (CHECKPOINT, *COMPANIONS)}
                same = all(ours.get(name) == md5 for name, md5 in listed.items() if md5)
                whole = hashlib.md5(repr(ours).encode(), usedforsecurity=False).hexdigest()
                return {
                    "md5": whole if len(ours) > 1 else ours[CHECKPOINT],
                    "published": same and listed[CHECKPOINT] is not None,
                }
        return None

    def open(self, scene: Scene) -> Hashable:
        """Read or make a scene's Gaussians. Scenes that differ only in name share them."""
        file = self._source and find_file(self._source, scene.name)
        stamps = file and tuple(map(file_stamp, (file, *companions(file).values())))
        look = PLAIN if self._look_seed is None else varied_look(self._look_seed, scene)
        key = _Key(stamps, scene_hash(dataclasses.replace(scene, name="")), look)
        self._cache.open(key, lambda: self._prepare(scene, file, look))
        return key

    def close(self, scene: Hashable) -> None:
        """One episode no longer needs this scene."""
        self._cache.close(scene)

    def cameras(self, scene: Scene, names: Sequence[str] | None = None, *, scale: float = 1.0) -> Cameras:
        """What a planner declares to get a scene's own cameras, or those named, at the size of the first."""
        key = self.open(scene)
        try:
            with naming(f"the scene {scene.name!r}"):
                return self._cache.resident(key).rig.cameras(names, scale=scale)
        finally:
            self.close(key)

    @torch.no_grad()
    def render(self, frames: Sequence[Frame | None], cameras: Cameras) -> Images:
        """New torch tensors on `device`. Rows without a frame are zero."""
        shape = len(frames), len(cameras.names)
        images = torch.zeros(
            (*shape, cameras.height, cameras.width, 3), dtype=torch.uint8, device=self.device
        )
        intrinsics, mounts = np.zeros((*shape, 3, 3), np.float32), np.zeros((*shape, 4, 4), np.float32)
        by_scene: dict[_Key, list[tuple[int, Frame]]] = defaultdict(list)
        for row, frame in enumerate(frames):
            if frame is not None:
                by_scene[frame.scene].append((row, frame))
        at_once = max(BATCH_PIXELS[self.device.type] // (shape[1] * cameras.height * cameras.width), 1)
        try:
            for key, numbered in by_scene.items():
                prepared = self._cache.resident(key)
                for first in range(0, len(numbered), at_once):
                    rows, batch = map(list, zip(*numbered[first : first + at_once], strict=True))
                    calibration = prepared.calibration(batch, cameras)
                    intrinsics[rows], mounts[rows], _ = calibration
                    shots = itertools.product((frame.tick for frame in batch), cameras.names)
                    drawn = with_noise(_drawn(prepared, batch, cameras, calibration), key.look, shots)
                    images[rows] = self._finished(drawn).unflatten(0, (len(rows), -1))
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"the GPU has no room for these cameras: lower the width. {dlpack.ADVICE}"
            ) from error
        return Images(images, *(torch.from_numpy(values).to(self.device) for values in (intrinsics, mounts)))

    def _prepare(self, scene: Scene, file: Path | None, look: Look) -> Prepared:
        gaussians = gaussians_in(look, scene) if file is None else load_gaussians(file, scene)
        kind = PackedScene if self.device.type == "cpu" and PackedScene.suits(gaussians) else PreparedScene
        try:
            return kind(with_added_actors(gaussians, scene), scene, look.haze)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None

    def _finished(
        self, images: UInt8[Tensor, "views height width 3"]
    ) -> UInt8[Tensor, "views height width 3"]:
        if self._fixer is not None:
            images = self._fixer(images)
        if not self._jpeg:
            return images
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            decoded = list(threads.map(_through_jpeg, images.cpu().numpy()))
            return torch.from_numpy(np.stack(decoded)).to(self.device)


def draw(
    views: Sequence[View],
    sky_atlas: Tensor,
    exposure: Float[np.ndarray, "*views 3 4"],
    *,
    width: int,
    height: int,
) -> UInt8[Tensor, "views height width 3"]:
    """Rasterise, add the sky (`PreparedScene.sky`), and correct the colours."""
    splats = rasterize(views, width=width, height=height)
    rays = splats.new_tensor(
        np.stack([view.camera_to_world[:3, :3] @ np.linalg.inv(view.intrinsics) for view in views])
    )
    behind = sky.sample(sky_atlas, rays, width, height)
    colours = splats[..., :3] + (1 - splats[..., 3:]) * behind
    if (exposure != np.eye(3, 4)).any():
        matrices = colours.new_tensor(exposure).reshape(-1, 1, 1, 3, 4)
        colours = sum((colours[..., i, None] * matrices[..., i, :3] for i in range(3)), matrices[..., 3])
    return (255 * colours.clamp_(0, 1)).to(torch.uint8)  # truncated, as in the release


def _drawn(
    prepared: Prepared, frames: Sequence[Frame], cameras: Cameras, calibration: tuple[np.ndarray, ...]
) -> UInt8[Tensor, "views height width 3"]:
    if isinstance(prepared, PackedScene):
        return prepared.draw(frames, cameras, calibration)
    views = [view for frame in frames for view in prepared.views(frame, cameras)]
    return draw(views, prepared.sky, calibration[2], width=cameras.width, height=cameras.height)


def _through_jpeg(image: UInt8[np.ndarray, "height width 3"]) -> UInt8[np.ndarray, "height width 3"]:
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "JPEG", quality=JPEG_QUALITY, subsampling="4:2:0")
    return np.asarray(Image.open(stream))
