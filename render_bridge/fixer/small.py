"""The small refiner: a U-Net that adds a correction to an image of any size, at the speed of a rasteriser."""

import dataclasses

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

DETAIL_GAIN = 8.0  # fine detail is about so much fainter than colour, and the first layer should see both
CORRECTION = 0.1  # the unit of the last layer's colours

Planes = Float[Tensor, "batch channels y x"]


@dataclasses.dataclass(frozen=True)
class Small:
    """The sizes of a small refiner."""

    image_size: tuple[int, int]  # rows and columns, as trained, and of the graphs that are exported ahead
    width: int = 24  # at half the image's size; there are twice as many channels at a quarter

    @classmethod
    def from_dict(cls, fields: dict) -> "Small":
        return cls(**{**fields, "image_size": tuple(fields["image_size"])})


class Conv(nn.Module):
    """A convolution whose kernel is held as a matrix, as the optimiser Muon takes it."""

    def __init__(
        self, width_in: int, width: int, side: int = 3, *, stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, side * side * width_in))
        self.bias = nn.Parameter(torch.zeros(width))
        self._side, self._stride, self._dilation = side, stride, dilation

    def forward(self, x: Planes) -> Planes:
        kernel = self.weight.unflatten(1, (self._side, self._side, -1)).permute(0, 3, 1, 2)
        padding = self._side // 2 * self._dilation
        return functional.conv2d(x, kernel, self.bias, self._stride, padding, self._dilation)


class SmallNetwork(nn.Module):
    """image + gain x detail + correction, where the detail is the image less its mean over 3 x 3 pixels.

    The gain and the correction are the network's, for each pixel. It is the identity while `last` is zero.
    """

    def __init__(self, sizes: Small) -> None:
        super().__init__()
        width = sizes.width
        self.first, self.fine = Conv(6, width, stride=2), Conv(width, width)
        self.down = Conv(width, 2 * width, stride=2)
        self.coarse = nn.ModuleList(Conv(2 * width, 2 * width, dilation=one) for one in (1, 2))
        self.up, self.merge = Conv(2 * width, 4 * width, 1), Conv(width, width)
        self.last = Conv(width, 4 * 4)

    def forward(self, image: Float[Tensor, "batch 3 rows columns"]) -> Float[Tensor, "batch 3 rows columns"]:
        """Colours run from -1 to 1."""
        detail = image - functional.avg_pool2d(image, 3, 1, 1, count_include_pad=False)
        x = torch.cat([image, DETAIL_GAIN * detail], dim=1).contiguous(memory_format=torch.channels_last)
        fine = self.first(x)
        fine = fine + self.fine(fine.relu())
        coarse = self.down(fine.relu())
        for layer in self.coarse:
            coarse = coarse + layer(coarse.relu())
        fine = fine + _doubled(self.up(coarse.relu()), fine)
        fine = fine + self.merge(fine.relu())
        gain, correction = _doubled(self.last(fine), image).split([1, 3], dim=1)
        return image + gain * detail + CORRECTION * correction


def _doubled(x: Planes, like: Planes) -> Planes:
    return functional.pixel_shuffle(x, 2)[:, :, : like.shape[2], : like.shape[3]]
