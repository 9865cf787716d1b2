"""What the parts of the networks share. All of it is for one sample, with channels last."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, UInt8


class Inputs(NamedTuple):
    """The fields of an Observation, and the columns of a data set, that a network reads."""

    images: UInt8[Array, "3 height width 3"]
    intrinsics: Float[Array, "3 3 3"]
    camera_to_ego: Float[Array, "3 4 4"]
    velocity: Float[Array, "2"]
    acceleration: Float[Array, "2"]
    command: Float[Array, "4"]
    route: Float[Array, "120 5"] | None
    route_mask: Bool[Array, "120"] | None


class Features(NamedTuple):
    """What a backbone makes of the images: the ground from above, at two resolutions."""

    coarse: Float[Array, "coarse_rows coarse_columns coarse_channels"]
    fine: Float[Array, "rows columns channels"]


class Grid(NamedTuple):
    """Where the centres of a map's rows and columns lie in the ego's frame [m]. Both ascend."""

    x: Float[np.ndarray, " rows"]
    y: Float[np.ndarray, " columns"]


class Attention(nnx.Module):
    """Multi-head attention."""

    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.query, self.key, self.value, self.out = (nnx.Linear(width, width, rngs=rngs) for _ in range(4))

    def __call__(
        self, queries: Float[Array, "queries width"], memory: Float[Array, "tokens width"]
    ) -> Float[Array, "queries width"]:
        if len(memory) == 1:  # there is nothing to choose from
            return jnp.broadcast_to(self.out(self.value(memory)), queries.shape)
        query, key, value = (
            rows.reshape(len(rows), self.heads, -1)
            for rows in (self.query(queries), self.key(memory), self.value(memory))
        )
        shares = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5)
        return self.out(jnp.einsum("hqk,khd->qhd", shares, value).reshape(queries.shape))


class Mlp(nnx.Module):
    """Linear layers between these sizes, with a ReLU after each but the last."""

    def __init__(self, *sizes: int, rngs: nnx.Rngs) -> None:
        self.linears = nnx.List([nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(sizes)])

    def __call__(self, rows: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        for index, linear in enumerate(self.linears):
            rows = linear(nnx.relu(rows) if index else rows)
        return rows


class NormedLinear(nnx.Module):
    """Linear, ReLU and then layer norm."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.linear, self.norm = nnx.Linear(inputs, outputs, rngs=rngs), layer_norm(outputs, rngs)

    def __call__(self, rows: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        return self.norm(nnx.relu(self.linear(rows)))


def layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    """With PyTorch's epsilon and precision."""
    return nnx.LayerNorm(width, epsilon=1e-5, use_fast_variance=False, rngs=rngs)


def convolution(inputs: int, outputs: int, size: int, rngs: nnx.Rngs) -> nnx.Conv | nnx.Linear:
    """One that keeps a map's shape. At size 1 it is a matrix product, whose gradient is faster on a CPU."""
    if size == 1:
        return nnx.Linear(inputs, outputs, rngs=rngs)
    return nnx.Conv(inputs, outputs, (size, size), padding=size // 2, rngs=rngs)


def enlarged(
    image: Float[Array, "height width channels"], rows: int, columns: int
) -> Float[Array, "rows columns channels"]:
    """Bilinearly, with the outer edges of the pixels kept in place."""

    def shares(old: int, new: int) -> np.ndarray:
        places = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
        return np.maximum(1 - np.abs(places[:, None] - np.arange(old)), 0).astype(np.float32)

    return jnp.einsum("rh,cw,hwk->rck", shares(image.shape[0], rows), shares(image.shape[1], columns), image)
