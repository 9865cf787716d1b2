"""The Cosmos continuous image tokenizer: an autoencoder between images and normalised latents.

Layers carry the names that they have in the published weights, but for a prefix.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from render_bridge.fixer.architecture import NORM_EPSILON, Architecture, Level

NORM_GROUPS = 32
HAAR_SIDE = 4  # two Haar steps turn each 4x4 block of pixels
HAAR_BANDS = 3 * HAAR_SIDE**2  # into this many channels


def haar_filters() -> Float[Tensor, "48 3 4 4"]:
    """The signs of two Haar steps, as one convolution of stride 4.

    A step's bands are the sum, top minus bottom, left minus right, and the diagonal. Output channels are
    ordered by the second step's band, then the first step's, then colour.
    """
    signs = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu")
    step = torch.einsum("ux,vy->uvyx", signs, signs).flatten(0, 1)
    filters = torch.einsum("sYX,fyx,oc->sfocYyXx", step, step, torch.eye(3, device="cpu"))
    return filters.reshape(HAAR_BANDS, 3, HAAR_SIDE, HAAR_SIDE)


def published_key(key: str) -> str | None:
    """The name in `state_dict_vae` of one of a Network's tensors, or None if it does not come from there."""
    half, layer = key.split(".")[:2]
    if half == "transformer" or layer.startswith("latent_"):
        return None
    return key if layer.endswith("quant_conv") else f"{half}.{key}"


def _norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(NORM_GROUPS, width, eps=NORM_EPSILON)


def _conv(width_in: int, width_out: int, side: int = 3) -> nn.Conv2d:
    return nn.Conv2d(width_in, width_out, side, padding=side // 2)


class Residual(nn.Module):
    def __init__(self, width_in: int, width: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm(width_in), _conv(width_in, width)
        self.norm2, self.conv2 = _norm(width), _conv(width, width)
        self.nin_shortcut = nn.Identity() if width_in == width else _conv(width_in, width, 1)

    def forward(self, x: Float[Tensor, "batch before y x"]) -> Float[Tensor, "batch after y x"]:
        inner = self.conv1(functional.silu(self.norm1(x)))
        return self.nin_shortcut(x) + self.conv2(functional.silu(self.norm2(inner)))


class Attention(nn.Module):
    """One head over all positions, in plain products: flash attention has no kernel for so wide a head."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.q, self.k, self.v, self.proj_out = (_conv(width, width, 1) for _ in range(4))
        self.scale = width**-0.5

    def forward(self, x: Float[Tensor, "batch width y x"]) -> Float[Tensor, "batch width y x"]:
        normed = self.norm(x)
        query, key, value = (layer(normed).flatten(2).mT for layer in (self.q, self.k, self.v))
        mixed = torch.softmax((query * self.scale) @ key.mT, dim=-1) @ value
        return x + self.proj_out(mixed.mT.reshape(x.shape))


class Middle(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block_1 = Residual(width, width)
        self.attn_1 = Attention(width)
        self.block_2 = Residual(width, width)


class Downsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    def forward(self, x: Float[Tensor, "batch width y x"]) -> Float[Tensor, "batch width y//2 x//2"]:
        return self.conv(functional.pad(x, (0, 1, 0, 1)))


class Upsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = _conv(width, width)

    def forward(self, x: Float[Tensor, "batch width y x"]) -> Float[Tensor, "batch width 2*y 2*x"]:
        return self.conv(functional.interpolate(x, scale_factor=2.0, mode="nearest"))


def _level(width_in: int, level: Level, resample: type[Downsample | Upsample]) -> nn.Sequential:
    widths_in = [width_in] + [level.width] * (level.blocks - 1)
    layers = nn.Sequential()
    layers.add_module("block", nn.Sequential(*(Residual(width, level.width) for width in widths_in)))
    if level.resamples:
        layers.add_module(resample.__name__.lower(), resample(level.width))
    return layers


class _Half(nn.Module):
    """What both halves hold besides their layers: the Haar filters and the statistics of the latent."""

    haar: Tensor
    latent_mean: Tensor
    latent_std: Tensor

    def __init__(self, haar: Tensor, latent_channels: int) -> None:
        super().__init__()
        self.register_buffer("haar", haar, persistent=False)
        self.register_buffer("latent_mean", torch.zeros(latent_channels, 1, 1))
        self.register_buffer("latent_std", torch.ones(latent_channels, 1, 1))


class Encoder(_Half):
    def __init__(self, sizes: Architecture) -> None:
        super().__init__(haar_filters() / HAAR_SIDE**2, sizes.latent_channels)
        widths = [sizes.stem_width, *(level.width for level in sizes.encoder)]
        self.conv_in = _conv(HAAR_BANDS, widths[0])
        self.down = nn.Sequential(
            *(_level(widths[index], level, Downsample) for index, level in enumerate(sizes.encoder))
        )
        self.mid = Middle(widths[-1])
        self.norm_out, self.conv_out = _norm(widths[-1]), _conv(widths[-1], sizes.latent_channels)
        self.quant_conv = _conv(sizes.latent_channels, sizes.latent_channels, 1)

    def forward(self, image: Float[Tensor, "batch 3 rows columns"]) -> Float[Tensor, "batch latent y x"]:
        """Colours run from -1 to 1."""
        x = self.conv_in(functional.conv2d(image, self.haar, stride=HAAR_SIDE))
        x = self.conv_out(functional.silu(self.norm_out(self.mid(self.down(x)))))
        return (self.quant_conv(x) - self.latent_mean) / self.latent_std


class Decoder(_Half):
    def __init__(self, sizes: Architecture) -> None:
        # The filters are orthogonal, so their transpose takes the bands back to pixels.
        super().__init__(haar_filters().flatten(1).T.contiguous()[:, :, None, None], sizes.latent_channels)
        widths = [*(level.width for level in sizes.decoder), sizes.decoder[-1].width]
        self.post_quant_conv = _conv(sizes.latent_channels, sizes.latent_channels, 1)
        self.conv_in = _conv(sizes.latent_channels, widths[-1])
        self.mid = Middle(widths[-1])
        self.up = nn.ModuleList(
            _level(widths[index + 1], level, Upsample) for index, level in enumerate(sizes.decoder)
        )
        self.norm_out, self.conv_out = _norm(widths[0]), _conv(widths[0], HAAR_BANDS)

    def forward(self, latent: Float[Tensor, "batch latent y x"]) -> Float[Tensor, "batch 3 rows columns"]:
        x = self.mid(self.conv_in(self.post_quant_conv(latent * self.latent_std + self.latent_mean)))
        for level in reversed(self.up):
            x = level(x)
        bands = self.conv_out(functional.silu(self.norm_out(x)))
        return functional.pixel_shuffle(functional.conv2d(bands, self.haar), HAAR_SIDE)
