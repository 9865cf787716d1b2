"""The rasteriser for CUDA: gsplat's kernels, run once for all the views of a batch.

`gsplat.rasterization` shows every camera the same Gaussians. Here each view has its own chunks and
actors, so the pieces are gathered into camera frames first, and only what lands on an image is coloured.
"""

import importlib
import os
import shutil
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import gsplat
import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.utils.cpp_extension import get_default_build_root

from odyssey_jax.errors import InputError
from render_bridge.gaussians import Gaussians
from render_bridge.raster.views import NEAR_M, TILE, Haze, Part, View

MAX_BATCH_GAUSSIANS = 2**24  # about 5 GB of temporary arrays; a larger view still goes through, alone


class _Splats(NamedTuple):
    view: Int[Tensor, " splats"]
    centres: Float[Tensor, "splats 2"]
    radii: Int[Tensor, "splats 2"]
    depths: Float[Tensor, " splats"]
    conics: Float[Tensor, "splats 3"]
    colours: Float[Tensor, "splats 3"]
    opacities: Float[Tensor, " splats"]


def load_kernels() -> None:
    """gsplat compiles them on first use. Without a compiler it only prints a line, and fails later."""
    if not shutil.which("ninja"):  # pip puts it beside Python, whose environment need not be activated
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    # The import deletes torch's own lock, and any unfinished build. So processes take turns.
    builds = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    builds.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(builds / "gsplat.lock"):
        backend = importlib.import_module("gsplat.cuda._backend")
    if backend._C is None:
        raise InputError(
            "gsplat needs the CUDA toolkit to compile its kernels: put nvcc on PATH or set CUDA_HOME. "
            "To render on the CPU instead, set CUDA_VISIBLE_DEVICES to nothing"
        )


def rasterize(views: Sequence[View], width: int, height: int) -> Float[Tensor, "views height width 4"]:
    """Colour and coverage, on the device of the Gaussians."""
    device = next(part.gaussians.means.device for view in views for part in view.parts)
    images = torch.zeros(len(views), height, width, 4, device=device)
    for batch in _batches(views):
        _draw(views[batch], images[batch])
    return images


def _batches(views: Sequence[View]) -> Iterator[slice]:
    first = total = 0
    for index, view in enumerate(views):
        count = sum(np.diff(part.ranges).sum() for part in view.parts)
        if total and total + count > MAX_BATCH_GAUSSIANS:
            yield slice(first, index)
            first, total = index, 0
        total += count
    yield slice(first, None)


def _draw(views: Sequence[View], images: Float[Tensor, "views height width 4"]) -> None:
    count, height, width, _ = images.shape
    groups: dict[tuple[Gaussians, bytes, bool, Haze | None], list[tuple[int, Part]]] = defaultdict(list)
    for index, view in enumerate(views):
        for part in view.parts:
            if np.diff(part.ranges).any():
                groups[part.gaussians, view.intrinsics.tobytes(), view.antialiased, view.haze].append(
                    (index, part)
                )
    projected = [_project(views, parts, width, height) for parts in groups.values()]
    if not any(len(splats.view) for splats in projected):
        return
    splats = _Splats(*map(torch.cat, zip(*projected, strict=True)))
    across, down = -(-width // TILE), -(-height // TILE)
    ids = {"image_ids": splats.view, "gaussian_ids": splats.view}  # the second is required, but not read
    _, keys, members = gsplat.isect_tiles(
        splats.centres, splats.radii, splats.depths, TILE, across, down, packed=True, n_images=count, **ids
    )
    starts = gsplat.isect_offset_encode(keys, count, across, down)
    looks = splats.centres, splats.conics, splats.colours, splats.opacities
    images[..., :3], images[..., 3:] = gsplat.rasterize_to_pixels(
        *looks, width, height, TILE, starts, members, packed=True
    )


def _project(views: Sequence[View], parts: Sequence[tuple[int, Part]], width: int, height: int) -> _Splats:
    """The splats of parts that share their Gaussians, their intrinsics, their blur and their haze."""
    gaussians, lens = parts[0][1].gaussians, views[parts[0][0]]
    floats, device = gaussians.means.new_tensor, gaussians.means.device
    to_camera = np.concatenate(
        [np.linalg.inv(views[view].camera_to_world) @ part.poses for view, part in parts]
    )
    poses_of_part = [len(part.poses) for _, part in parts]
    pose_of_piece = np.concatenate(
        [
            first + np.arange(len(part.ranges)) % len(part.poses)
            for first, (_, part) in zip(np.cumsum([0, *poses_of_part]), parts, strict=False)
        ]
    )
    index, pose = _expanded(np.concatenate([part.ranges for _, part in parts]), pose_of_piece, device)

    moved = floats(to_camera[:, :3])[pose]
    means = (moved[..., :3] * gaussians.means[index][:, None]).sum(dim=2) + moved[..., 3]
    quats = (floats(_product_matrices(to_camera))[pose] * gaussians.quats[index][:, None]).sum(dim=2)
    opacities, camera = gaussians.opacities[index], (floats(np.eye(4)[None]), floats(lens.intrinsics[None]))
    options = {
        "eps2d": lens.blur_px2,
        "calc_compensations": lens.antialiased,
        "near_plane": NEAR_M,
        "opacities": opacities,
    }
    (radii,), (centres,), (depths,), (conics,), fading = gsplat.fully_fused_projection(
        means, None, quats, gaussians.scales[index], *camera, width, height, **options
    )

    opacities = opacities * fading[0] if lens.antialiased else opacities
    (kept,) = (radii > 0).all(dim=1).nonzero(as_tuple=True)
    view = torch.as_tensor(np.repeat([view for view, _ in parts], poses_of_part), device=device)[pose[kept]]
    to_world = floats(np.stack([one.camera_to_world[:3, :3] for one in views]))
    directions = (to_world[view] * means[kept][:, None]).sum(dim=2)
    degree = int(gaussians.harmonics.shape[1] ** 0.5) - 1
    shaded = gsplat.spherical_harmonics(degree, directions, gaussians.harmonics[index[kept]])
    colours = (shaded + 0.5).clamp_(0, 1)
    colours = lens.haze.over(colours, depths[kept]) if lens.haze else colours
    return _Splats(view, centres[kept], radii[kept], depths[kept], conics[kept], colours, opacities[kept])


def _expanded(
    ranges: Int[np.ndarray, "pieces 2"], labels: Int[np.ndarray, " pieces"], device: torch.device
) -> tuple[Int[Tensor, " gaussians"], Int[Tensor, " gaussians"]]:
    """Every index within the ranges, and the label of its range."""
    lengths = ranges[:, 1] - ranges[:, 0]
    ends = np.cumsum(lengths)
    table = torch.as_tensor(np.stack([ends, ranges[:, 1] - ends, labels]), device=device)
    place = torch.arange(ends[-1], device=device)
    piece = torch.searchsorted(table[0], place, right=True)
    return place + table[1][piece], table[2][piece]


def _product_matrices(poses: Float[np.ndarray, "poses 4 4"]) -> Float[np.ndarray, "poses 4 4"]:
    """The matrices that turn a quaternion by each pose's rotation."""
    x, y, z, w = Rotation.from_matrix(poses[:, :3, :3]).as_quat().T
    return np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]]).transpose(2, 0, 1)
