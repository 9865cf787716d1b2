"""A set of 3D Gaussians, and the quaternions (w, x, y, z) that turn them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from odyssey_jax.errors import InputError

SH_DC = 0.28209479177387814  # the constant spherical harmonic, 1 / (2 sqrt(pi))
SH_COUNTS = (1, 4, 9, 16)  # coefficients of degrees 0 to 3
_ODD_IN_Y = (1, 4, 5, 9, 10, 11)  # the harmonics that change sign with y


@dataclass(frozen=True, eq=False)
class Gaussians:
    """Float32 tensors on one device, with every activation applied.

    The colour seen along a direction, in world axes, is the harmonics' sum plus 0.5, clamped to [0, 1].
    """

    means: Float[Tensor, "gaussians 3"]  # m
    quats: Float[Tensor, "gaussians 4"]  # of unit length
    scales: Float[Tensor, "gaussians 3"]  # standard deviations [m]
    opacities: Float[Tensor, " gaussians"]
    harmonics: Float[Tensor, "gaussians coefficients 3"]

    def __post_init__(self) -> None:
        """The CPU kernels check no index, so a wrong shape must not reach them."""
        count, coefficients = len(self.means), self.harmonics.shape[1:2]
        if not coefficients or coefficients[0] not in SH_COUNTS:
            raise InputError(f"harmonics of shape {tuple(self.harmonics.shape)} are not of degree 0 to 3")
        shapes = ((count, 3), (count, 4), (count, 3), (count,), (count, *coefficients, 3))
        for (name, values), shape in zip(vars(self).items(), shapes, strict=True):
            if values.shape != shape:
                raise InputError(f"the Gaussians' {name} have the shape {tuple(values.shape)}, not {shape}")
            object.__setattr__(self, name, values.detach().float().contiguous())

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, index: Any) -> "Gaussians":
        return Gaussians(*(values[index] for values in vars(self).values()))

    def are_finite(self) -> Bool[Tensor, " gaussians"]:
        """Which hold neither NaN nor infinity."""
        sums = (values.sum(tuple(range(1, values.ndim))) for values in vars(self).values() if values.ndim > 1)
        return sum(sums, self.opacities).isfinite()

    def finite(self) -> "Gaussians":
        """Without those that hold NaN or infinity. Training leaves a few, and they would draw nothing."""
        keep = self.are_finite()
        return self if keep.all() else self[keep]

    def with_mirror_image(self) -> "Gaussians":
        """These, and their reflection in the plane y = 0."""
        odd = [-1.0 if index in _ODD_IN_Y else 1.0 for index in range(self.harmonics.shape[1])]
        reflected = replace(
            self,
            means=self.means * self.means.new_tensor([1, -1, 1]),
            quats=self.quats * self.quats.new_tensor([1, -1, 1, -1]),
            harmonics=self.harmonics * self.harmonics.new_tensor(odd)[:, None],
        )
        return join([self, reflected])


def plain_harmonics(colours: Float[Tensor, "gaussians 3"]) -> Float[Tensor, "gaussians 1 3"]:
    """The harmonics of colours that look the same from every side."""
    return ((colours - 0.5) / SH_DC)[:, None]


def join(sets: Sequence[Gaussians]) -> Gaussians:
    """One set, with the highest degree of harmonics among them."""
    if len(sets) == 1:
        return sets[0]
    if not sets:
        return Gaussians(*(torch.zeros(0, *shape) for shape in ((3,), (4,), (3,), (), (1, 3))))
    widest = max(one.harmonics.shape[1] for one in sets)
    geometry = (torch.cat([getattr(one, name) for one in sets]) for name in list(vars(sets[0]))[:4])
    harmonics = [pad(one.harmonics, (0, 0, 0, widest - one.harmonics.shape[1])) for one in sets]
    return Gaussians(*geometry, torch.cat(harmonics))  # type: ignore[call-arg]


def multiply(
    first: Float[Tensor, "*batch 4"], second: Float[Tensor, "*batch 4"]
) -> Float[Tensor, "*batch 4"]:
    """Hamilton's product: the rotation `second`, and then `first`."""
    (a, b, c, d), (w, x, y, z) = first.unbind(-1), second.unbind(-1)
    parts = [
        a * w - b * x - c * y - d * z,
        a * x + b * w + c * z - d * y,
        a * y - b * z + c * w + d * x,
        a * z + b * y - c * x + d * w,
    ]
    return torch.stack(parts, dim=-1)


def quaternion_of(matrix: Float[Tensor, "count 3 3"]) -> Float[Tensor, "count 4"]:
    """Shepperd's four branches. A skinning matrix is not a rotation, so the choice of branch matters."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = (row.unbind(-1) for row in matrix.unbind(-2))
    branches = [
        (1 + xx + yy + zz, zy - yz, xz - zx, yx - xy),
        (zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx),
        (xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy),
        (yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz),
    ]
    candidates = torch.stack([torch.stack(branch, dim=-1) for branch in branches], dim=1)
    branch = torch.where(xx + yy + zz > 0, 0, 1 + matrix.diagonal(dim1=1, dim2=2).argmax(dim=1))
    return normalize(candidates.take_along_dim(branch[:, None, None], dim=1)[:, 0], dim=1)
