"""The small backbone. It projects the images into the bird's-eye view, which the published one has to learn.

As in Simple-BEV (arXiv 2206.07959), each point of a grid looks up its pixel, without a guess of depth. Here
that comes before the first layer, and there are two planes: the road, and one at the height of signal heads.
The grid is finest near the ego, as the images are. Every layer is a matrix product, since XLA's gradients of
convolutions are slow on a CPU.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from odyssey_jax.xla import stored
from planners.transfuser.config import Config
from planners.transfuser.layers import Features, Grid, Inputs, layer_norm

Map = Float[Array, "rows columns channels"]
Samples = Float[Array, "12 24 16"]  # a value at each point of each cell

ROWS, COLUMNS, PATCH = 12, 24, 4  # cells, and the points along a side of each
ROAD_Z_M, SIGNAL_Z_M = -0.3, 5.0  # above the rear axle
LANE_HALF_WIDTH_M = 2.0
_DARK = 0.05  # keeps the logarithm of black, and of its noise, in bounds
_GUIDANCE_CHANNELS = 4
_ROUTE_ROWS, _FAR_M = slice(0, 80, 2), 1000.0


def grid(points: int) -> Grid:
    """With this many points along a side of each cell. It reaches from 3 to 56 m ahead, and 20 m aside."""
    ahead = (np.arange(points * ROWS, dtype=np.float32) + 0.5) / (points * ROWS)
    aside = 2 * (np.arange(points * COLUMNS, dtype=np.float32) + 0.5) / (points * COLUMNS) - 1
    return Grid(3 + 21 * ahead + 32 * ahead**2, 9 * aside + 11 * aside**3)


POINTS_X, POINTS_Y = (
    values.reshape(ROWS, PATCH, COLUMNS, PATCH).swapaxes(1, 2).reshape(ROWS, COLUMNS, -1)
    for values in np.meshgrid(*grid(PATCH), indexing="ij")
)


def looked_up(inputs: Inputs, height_m: float) -> tuple[list[Samples], Bool[Array, "12 24 16"]]:
    """Red, green and blue from 0 to 1 at the points of a level plane, and whether a camera sees them.

    Each point is read bilinearly from the camera that faces it most.
    """
    _, height, width, _ = inputs.images.shape
    mounts = inputs.camera_to_ego
    # Sums of products, since a GPU's matrix products have only three digits.
    projection = jnp.sum(inputs.intrinsics[:, :, None] * mounts[:, None, :3, :3], axis=-1)
    shift = height_m * projection[..., 2] - jnp.sum(projection * mounts[:, None, :3, 3], axis=-1)
    projection, shift = stored((projection, shift))

    def seen_by(camera: int) -> list[Array]:
        lines = zip(projection[camera], shift[camera], strict=True)
        return [*(line[0] * POINTS_X + line[1] * POINTS_Y + add for line, add in lines), jnp.array(camera)]

    best = seen_by(0)
    for other in map(seen_by, (1, 2)):
        best = [jnp.where(other[2] > best[2], new, old) for new, old in zip(other, best, strict=True)]
    column, row = (value / jnp.maximum(best[2], 1e-3) for value in best[:2])
    visible = (best[2] > 1e-3) & (column >= 0) & (column <= width) & (row >= 0) & (row <= height)
    column, row = jnp.clip(column - 0.5, 0, width - 1.001), jnp.clip(row - 0.5, 0, height - 1.001)
    corner = (best[3] * height + row.astype(int)) * width + column.astype(int)
    corner, right, down, visible = stored((corner, column - jnp.floor(column), row - jnp.floor(row), visible))

    # One word holds a pixel's three colours, which saves two thirds of the look-ups.
    red, green, blue = (inputs.images[..., colour].astype(jnp.int32).ravel() for colour in range(3))
    pixels = stored(red | green << 8 | blue << 16)
    words = stored([jnp.take(pixels, corner + step, mode="clip") for step in (0, 1, width, width + 1)])

    def colour_at(bit: int) -> Samples:
        a, b, c, d = ((word >> bit & 255).astype(jnp.float32) for word in words)
        return jnp.where(
            visible, ((a + right * (b - a)) * (1 - down) + (c + right * (d - c)) * down) / 255, 0
        )

    return stored([colour_at(bit) for bit in (0, 8, 16)]), visible


def lifted(inputs: Inputs) -> list[Samples]:
    """The road's three colours, and how red, green and yellow it is overhead.

    The road's are logarithms less their means, so the brightness and the tint of the light drop out.
    """
    colours, visible = looked_up(inputs, ROAD_Z_M)
    logs = stored([jnp.where(visible, jnp.log(colour + _DARK), 0) for colour in colours])
    road = [jnp.where(visible, 2 * (log - log.sum() / jnp.maximum(visible.sum(), 1)), 0) for log in logs]
    (red, green, blue), _ = looked_up(inputs, SIGNAL_Z_M)
    hues = red - jnp.maximum(green, blue), green - jnp.maximum(red, blue), jnp.minimum(red, green) - blue
    return stored([*road, *(8 * nnx.relu(hue) for hue in hues)])


def route_map(route: Float[Array, "120 5"], mask: Bool[Array, "120"]) -> Float[Array, "12 24 4"]:
    """Of each cell: how far left of the route it is, whether that is as far as the ego, and the direction."""
    points, valid = route[_ROUTE_ROWS], mask[_ROUTE_ROWS]
    cell_x, cell_y = (values.ravel() for values in np.meshgrid(*grid(1), indexing="ij"))
    far_x, far_y = stored([jnp.where(valid, column, _FAR_M)[:, None] for column in points.T[:2]])
    # The row rides in the low digits of the squared distance. That is far faster than `argmin`.
    squares = ((cell_x[None] - far_x) ** 2 + (cell_y[None] - far_y) ** 2).astype(int)
    nearest = stored(jnp.min(squares * len(points) + np.arange(len(points))[:, None], axis=0) % len(points))
    x, y, along_x, along_y, _ = points[nearest].T
    aside = (cell_y - y) * along_x - (cell_x - x) * along_y
    own = points[0, 0] * points[0, 3] - points[0, 1] * points[0, 2]
    in_lane = jnp.exp(-(((aside - own) / LANE_HALF_WIDTH_M) ** 2))
    channels = [jnp.clip(aside / 4, -3, 3), 3 * in_lane, along_x, 2 * along_y]
    return jnp.stack(stored(channels), axis=-1).reshape(ROWS, COLUMNS, -1)


class LiftingBackbone(nnx.Module):
    """Gives 6 x 12 coarse and 12 x 24 fine features. Each cell is also told of the route or the command."""

    coarse_cells = ROWS * COLUMNS // 4
    fine_grid, semantic_grid = grid(1), grid(2)

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        fine, coarse = config.channels
        self.stem = nnx.Linear(6 * PATCH**2 + _GUIDANCE_CHANNELS, fine, rngs=rngs)
        self.places = nnx.Param(jnp.zeros((ROWS, COLUMNS, fine)))
        self.fine_blocks = nnx.List([_Block(fine, rngs) for _ in range(config.blocks[0])])
        self.down = nnx.Linear(4 * fine, coarse, rngs=rngs)
        self.coarse_blocks = nnx.List([_Block(coarse, rngs) for _ in range(config.blocks[1])])
        self.norm, self.up = layer_norm(coarse, rngs), nnx.Linear(coarse, 4 * fine, rngs=rngs)

    def __call__(self, inputs: Inputs) -> Features:
        if inputs.route is None or inputs.route_mask is None:
            guidance = jnp.tile(inputs.command[None, None], (ROWS, COLUMNS, 1))
        else:
            guidance = route_map(inputs.route, inputs.route_mask)
        fine = nnx.relu(self.stem(jnp.concatenate([*lifted(inputs), guidance], axis=-1)) + self.places[...])
        for block in self.fine_blocks:
            fine = block(fine)
        rows, columns = ROWS // 2, COLUMNS // 2
        coarse = self.down(fine.reshape(rows, 2, columns, -1).swapaxes(1, 2).reshape(rows, columns, -1))
        for block in self.coarse_blocks:
            coarse = block(coarse)
        coarse = self.norm(coarse)
        return Features(
            coarse, fine + self.up(coarse).reshape(rows, columns, 2, -1).swapaxes(1, 2).reshape(fine.shape)
        )


class _Block(nnx.Module):
    """A residual block of a 3 x 1 and a 1 x 3 convolution."""

    def __init__(self, channels: int, rngs: nnx.Rngs) -> None:
        self.along, self.across = (nnx.Linear(3 * channels, channels, rngs=rngs) for _ in range(2))

    def __call__(self, cells: Map) -> Map:
        hidden = nnx.relu(self.along(_with_neighbours(cells, 0)))
        return nnx.relu(cells + self.across(_with_neighbours(hidden, 1)))


def _with_neighbours(cells: Map, axis: int) -> Float[Array, "rows columns 3*channels"]:
    padded = jnp.pad(cells, [(1, 1) if one == axis else (0, 0) for one in range(3)])
    shifted = [lax.slice_in_dim(padded, start, start + cells.shape[axis], axis=axis) for start in (0, 2)]
    return jnp.concatenate([shifted[0], cells, shifted[1]], axis=-1)
