"""The `.ply` files of 3D Gaussian Splatting."""

from pathlib import Path

import numpy as np
import plyfile
import torch
from torch.nn.functional import normalize

from odyssey_jax.errors import InputError
from odyssey_jax.scene.file import check_file
from render_bridge.gaussians import Gaussians

MAX_BYTES = 16 * 2**30


def read_ply(path: Path | str) -> Gaussians:
    """The Gaussians of a file in the layout of the original trainer, with harmonics of degree 0 to 3."""
    try:
        check_file(Path(path), max_bytes=MAX_BYTES)
        return _gaussians(plyfile.PlyData.read(path)["vertex"].data)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (plyfile.PlyParseError, KeyError, TypeError, ValueError, MemoryError, OverflowError) as error:
        raise InputError(f"{path}: truncated, damaged or not a .ply file of vertices ({error})") from error


def _gaussians(vertices: np.ndarray) -> Gaussians:
    names = vertices.dtype.names or ()

    def columns(*wanted: str) -> torch.Tensor:
        if missing := [name for name in wanted if name not in names]:
            raise InputError(
                f"its vertices have no {missing[0]!r}, so they are not uncompressed 3D Gaussians"
            )
        return torch.from_numpy(np.stack([vertices[name] for name in wanted], axis=1, dtype=np.float32))

    def numbered(stem: str, count: int) -> torch.Tensor:
        return columns(*(f"{stem}_{index}" for index in range(count)))

    harmonics = numbered("f_dc", 3)[:, None]
    if rest := sum(name.startswith("f_rest_") for name in names):  # all the red ones come first
        harmonics = torch.cat(
            [harmonics, numbered("f_rest", rest + -rest % 3).unflatten(1, (3, -1)).mT], dim=1
        )
    quats, scales = normalize(numbered("rot", 4), dim=1), numbered("scale", 3).exp()
    gaussians = Gaussians(
        columns(*"xyz"), quats, scales, columns("opacity")[:, 0].sigmoid(), harmonics
    ).finite()
    if not len(gaussians):
        raise InputError("it holds no Gaussian with finite values")
    return gaussians
