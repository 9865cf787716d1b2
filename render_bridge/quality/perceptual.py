"""LPIPS (Zhang et al., 2018), version 0.1, on VGG-16.

The `lpips` package and torchmetrics build their network with torchvision, which does not load beside every
build of torch, and fetch it from outside the hub. So the five blocks are applied here.
"""

import functools
import importlib.metadata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from render_bridge.quality import LPIPS_NETWORK, weights
from render_bridge.quality.images import Picture, batch_of, pair

_LINEAR_LAYERS = "torchmetrics/functional/image/lpips_models/vgg.pth"  # the authors' file, in that package
_BLOCKS = (0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)  # the numbers of the convolutions
_WIDTHS = 64, 128, 256, 512, 512
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's colours
MIN_SIDE = 16  # [pixels]: the last block is at a sixteenth of the size

Batch = Float[Tensor, "images 3 height width"]


@dataclass(frozen=True, eq=False)
class Lpips:
    """d = the sum over blocks l of the mean over pixels of w_l . (f_l / |f_l| - g_l / |g_l|)^2.

    f_l and g_l are the two images' features, and w_l was fitted to people's judgements. It has gradients.
    """

    convolutions: dict[str, Tensor]
    channel_weights: tuple[Float[Tensor, "1 channels 1 1"], ...]

    @staticmethod
    @functools.cache
    def load(device: torch.device) -> "Lpips":
        """The published network, read once."""
        path = importlib.metadata.distribution("torchmetrics").locate_file(_LINEAR_LAYERS)
        linear = torch.load(str(path), map_location=device, weights_only=True)
        layers = tuple(linear[f"lin{block}.model.1.weight"] for block in range(len(_BLOCKS)))
        convolutions = weights.from_hub(LPIPS_NETWORK, "features.", device)
        for name in (name for name in convolutions if name.endswith("weight")):
            convolutions[name] = convolutions[name].contiguous(memory_format=torch.channels_last)
        return Lpips(convolutions, layers)

    @staticmethod
    def random(device: torch.device, widths: Sequence[int] = _WIDTHS) -> "Lpips":
        """The same layers with random weights, for checks that have no network to download from."""
        generator, convolutions, before = torch.Generator().manual_seed(0), {}, 3
        for width, layer in ((width, one) for width, own in zip(widths, _BLOCKS, strict=True) for one in own):
            kernel = torch.randn(width, before, 3, 3, generator=generator) * (2 / (9 * before)) ** 0.5
            convolutions[f"features.{layer}.weight"] = kernel.to(device)
            convolutions[f"features.{layer}.bias"], before = torch.zeros(width, device=device), width
        return Lpips(convolutions, tuple(torch.full((1, one, 1, 1), 0.1, device=device) for one in widths))

    @property
    def device(self) -> torch.device:
        return self.channel_weights[0].device

    def __call__(
        self, first: Batch, second: Batch, mask: Float[Tensor, "height width"] | None = None
    ) -> Float[Tensor, " images"]:
        """Colours are from 0 to 1. A feature's pixel counts by the share of it that is inside the mask."""
        share = (torch.ones_like(first[0, 0]) if mask is None else mask)[None, None]
        distance = first.new_zeros(len(first))
        blocks = zip(self.features(first), self.features(second), self.channel_weights, strict=True)
        for block, (*both, weight) in enumerate(blocks):
            share = functional.avg_pool2d(share, 2) if block else share
            ours, theirs = (functional.normalize(one.float(), dim=1, eps=1e-10) for one in both)
            gaps = functional.conv2d((ours - theirs) ** 2, weight)
            distance = distance + (gaps * share).sum(dim=(1, 2, 3)) / share.sum().clamp_min(1e-12)
        return distance

    def features(self, images: Batch) -> Iterator[Float[Tensor, "images channels y x"]]:
        """What each of VGG-16's five blocks gives."""
        x = (images - images.new_tensor(_MEAN).view(1, 3, 1, 1)) / images.new_tensor(_DEVIATION).view(
            1, 3, 1, 1
        )
        x = x.contiguous(memory_format=torch.channels_last)
        for block, layers in enumerate(_BLOCKS):
            x = functional.max_pool2d(x, 2) if block else x
            for layer in layers:
                kernel, bias = (self.convolutions[f"features.{layer}.{part}"] for part in ("weight", "bias"))
                x = functional.conv2d(x, kernel, bias, padding=1).relu_()
            yield x


def lpips(rendered: Picture, real: Picture, mask: Picture | None = None) -> float:
    """The perceptual distance of two images: 0 for equal ones, and about 0.7 for unrelated ones."""
    first, second, kept = pair(rendered, real, mask, metric="LPIPS", least=MIN_SIDE)
    device = weights.default_device()
    share = torch.tensor(kept, dtype=torch.float32, device=device)
    with weights.measuring():
        return Lpips.load(device)(batch_of(first, device), batch_of(second, device), share).item()
