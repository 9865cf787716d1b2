"""The published backbone: TransFuser's (arXiv 2205.15997, section 3), with a latent in place of the lidar.

One ResNet reads the panorama, and another a learned image. After each of their four stages, both are pooled
to 8 rows of tokens, pass through one transformer, and get its output added. Batch norms use their stored
statistics, and there is no dropout.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from planners.transfuser.config import FUSION_HEADS, Config
from planners.transfuser.layers import (
    Attention,
    Features,
    Grid,
    Inputs,
    Mlp,
    convolution,
    enlarged,
    layer_norm,
)

Map = Float[Array, "rows columns channels"]

CROP_ROWS, CROP_COLUMNS, SHRINK = 28, 416, 4
LATENT_PIXELS, TOKEN_ROWS, IMAGE_TOKEN_COLUMNS = 256, 8, 32
FUSION_LAYERS = 2
_RANGE_M = 32


def panorama(images: UInt8[Array, "3 1080 1920 3"]) -> Float[Array, "256 1024 3"]:
    """The left, front and right images, cropped and side by side, from 0 to 1.

    NAVSIM shrinks them with OpenCV's bilinear filter, which rounds the mean of the middle 4 of 16 pixels.
    """
    left, front, right = images[:, CROP_ROWS:-CROP_ROWS]
    whole = jnp.hstack([left[:, CROP_COLUMNS:-CROP_COLUMNS], front, right[:, CROP_COLUMNS:-CROP_COLUMNS]])
    total = sum(whole[row::SHRINK, column::SHRINK].astype(jnp.int32) for row in (1, 2) for column in (1, 2))
    return jnp.asarray((total + 2) // 4 / 255)


class FusionBackbone(nnx.Module):
    """Gives 8 x 8 coarse and 64 x 64 fine features."""

    coarse_cells = TOKEN_ROWS**2
    # DiffusionDrive reads the fine features as reaching 32 m behind the ego too. The semantic map does not.
    fine_grid = Grid(*[np.arange(-_RANGE_M, _RANGE_M) + 0.5] * 2)
    semantic_grid = Grid(np.arange(0, _RANGE_M, 0.25) + 0.125, np.arange(-_RANGE_M, _RANGE_M, 0.25) + 0.125)

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.latent = nnx.Param(jnp.zeros((LATENT_PIXELS, LATENT_PIXELS, 1)))
        self.image, self.ground = _ResNet(3, config, rngs), _ResNet(1, config, rngs)
        self.fusions = nnx.List([_Fusion(channels, rngs) for channels in config.channels])
        fine = config.channels[0]
        self.lateral = nnx.Linear(config.channels[-1], fine, rngs=rngs)
        self.up_first, self.up_second = (convolution(fine, fine, 3, rngs) for _ in range(2))

    def __call__(self, inputs: Inputs) -> Features:
        image, ground = self.image.stem(panorama(inputs.images)), self.ground.stem(self.latent[...])
        for stage, fusion in enumerate(self.fusions):
            image, ground = fusion(self.image.stage(stage, image), self.ground.stage(stage, ground))
        middle = self.up_first(enlarged(nnx.relu(self.lateral(ground)), 2 * TOKEN_ROWS, 2 * TOKEN_ROWS))
        return Features(
            ground, nnx.relu(self.up_second(enlarged(nnx.relu(middle), *map(len, self.fine_grid))))
        )


class _NormedConv(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, use_running_average=True, epsilon=1e-5, rngs=rngs)

    def __call__(self, image: Map) -> Map:
        return self.norm(self.conv(image))


class _BasicBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.first = _NormedConv(inputs, outputs, 3, stride, rngs)
        self.second = _NormedConv(outputs, outputs, 3, 1, rngs)
        self.shortcut = _NormedConv(inputs, outputs, 1, stride, rngs) if stride > 1 else None

    def __call__(self, image: Map) -> Map:
        kept = image if self.shortcut is None else self.shortcut(image)
        return nnx.relu(kept + self.second(nnx.relu(self.first(image))))


class _ResNet(nnx.Module):
    def __init__(self, inputs: int, config: Config, rngs: nnx.Rngs) -> None:
        before = config.channels[0]
        self.first = _NormedConv(inputs, before, 7, 2, rngs)
        self.stages = nnx.List[nnx.List[_BasicBlock]]()
        for stage, (channels, blocks) in enumerate(zip(config.channels, config.blocks, strict=True)):
            first = _BasicBlock(before, channels, 2 if stage else 1, rngs)
            rest = [_BasicBlock(channels, channels, 1, rngs) for _ in range(blocks - 1)]
            self.stages.append(nnx.List([first, *rest]))
            before = channels

    def stem(self, image: Map) -> Map:
        return nnx.max_pool(nnx.relu(self.first(image)), (3, 3), (2, 2), ((1, 1), (1, 1)))

    def stage(self, index: int, image: Map) -> Map:
        for block in self.stages[index]:
            image = block(image)
        return image


class _EncoderLayer(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention, self.forward = (
            Attention(width, FUSION_HEADS, rngs),
            Mlp(width, 4 * width, width, rngs=rngs),
        )
        self.attention_norm, self.forward_norm = layer_norm(width, rngs), layer_norm(width, rngs)

    def __call__(self, tokens: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        normed = self.attention_norm(tokens)
        tokens += self.attention(normed, normed)
        return tokens + self.forward(self.forward_norm(tokens))


class _Fusion(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.places = nnx.Param(jnp.zeros((TOKEN_ROWS * (IMAGE_TOKEN_COLUMNS + TOKEN_ROWS), width)))
        self.layers = nnx.List([_EncoderLayer(width, rngs) for _ in range(FUSION_LAYERS)])
        self.norm = layer_norm(width, rngs)
        self.from_ground, self.to_ground = (nnx.Linear(width, width, rngs=rngs) for _ in range(2))

    def __call__(self, image: Map, ground: Map) -> tuple[Map, Map]:
        tokens = jnp.concatenate([_pooled(image), self.from_ground(_pooled(ground))]) + self.places[...]
        for layer in self.layers:
            tokens = layer(tokens)
        of_image, of_ground = jnp.split(self.norm(tokens), [TOKEN_ROWS * IMAGE_TOKEN_COLUMNS])
        return _with_tokens(image, of_image), _with_tokens(ground, self.to_ground(of_ground))


def _pooled(image: Map) -> Float[Array, "tokens channels"]:
    side, channels = len(image) // TOKEN_ROWS, image.shape[-1]
    return image.reshape(TOKEN_ROWS, side, -1, side, channels).mean((1, 3)).reshape(-1, channels)


def _with_tokens(image: Map, tokens: Float[Array, "tokens channels"]) -> Map:
    return image + enlarged(tokens.reshape(TOKEN_ROWS, -1, image.shape[-1]), *image.shape[:2])
