"""The stages of the CPU rasteriser, compiled by numba. They release the GIL and check no index."""

import math

import numba
import numpy as np
from jaxtyping import Float, Int
from numba import float32, uint64

from render_bridge.gaussians import SH_DC
from render_bridge.raster.views import JACOBIAN_MARGIN, MAX_SIGMAS, NEAR_M, TILE

# The columns of a splat, which is a Gaussian on the image. LIMIT is the exponent at which alpha is 1/255.
X, Y, RADIUS_X, RADIUS_Y, CONIC_XX, CONIC_XY, CONIC_YY, OPACITY, LIMIT, DEPTH, RED, GREEN, BLUE = range(13)
COLUMNS = BLUE + 1
MAX_ALPHA = 0.999
MIN_TRANSMITTANCE = 1e-4
_PIXELS = TILE * TILE
_CHECK_EVERY = 32  # splats between checks for a tile that is opaque throughout

Splats = Float[np.ndarray, "splats columns"]
Array = np.ndarray

_kernel = numba.njit(nogil=True, cache=True, error_model="numpy")
_vector_kernel = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath=True)
_inline = numba.njit(inline="always")


@_kernel
def project(
    gaussians: tuple[Array, Array, Array, Array, Array],
    ranges: Int[Array, "pieces 2"],
    to_camera: Float[Array, "poses 4 4"],
    camera_to_world: Float[Array, "4 4"],
    lens: tuple[float, float, float, float, int, int],
    blur_px2: float,
    antialiased: bool,
) -> Splats:
    """The splats that touch the image, in input order. `lens` is fx, fy, cx, cy, width and height."""
    means, quats, scales, opacities, harmonics = gaussians
    fx, fy, cx, cy, width, height = lens
    left, right = (-JACOBIAN_MARGIN * width - cx) / fx, ((1 + JACOBIAN_MARGIN) * width - cx) / fx
    top, bottom = (-JACOBIAN_MARGIN * height - cy) / fy, ((1 + JACOBIAN_MARGIN) * height - cy) / fy
    splats, count = np.empty((np.sum(ranges[:, 1] - ranges[:, 0]), COLUMNS), np.float32), 0
    basis = np.empty(16)
    for piece in range(len(ranges)):
        pose = to_camera[min(piece, len(to_camera) - 1)]
        for i in range(uint64(ranges[piece, 0]), uint64(ranges[piece, 1])):
            x, y, z = _turned(pose, means[i, 0], means[i, 1], means[i, 2])
            x, y, z = x + pose[0, 3], y + pose[1, 3], z + pose[2, 3]
            if not (z >= NEAR_M and opacities[i] >= 1 / 255):
                continue
            slope_x, slope_y = min(max(x / z, left), right), min(max(y / z, top), bottom)
            xx, xy, yy = 0.0, 0.0, 0.0
            axes = axes_of(quats[i, 0], quats[i, 1], quats[i, 2], quats[i, 3])
            for k in range(3):
                a, b, c = _turned(pose, axes[k][0], axes[k][1], axes[k][2])
                u = fx * (a - slope_x * c) * (scales[i, k] / z)
                v = fy * (b - slope_y * c) * (scales[i, k] / z)
                xx, xy, yy = xx + u * u, xy + u * v, yy + v * v
            area, xx, yy = xx * yy - xy * xy, xx + blur_px2, yy + blur_px2
            opacity, determinant = opacities[i], xx * yy - xy * xy
            if antialiased:
                opacity *= float32(math.sqrt(area / determinant))
                if not opacity >= 1 / 255:
                    continue
            limit = math.log(float32(255) * opacity)
            sigmas = min(MAX_SIGMAS, math.sqrt(2 * limit))
            radius_x, radius_y = np.ceil(sigmas * math.sqrt(xx)), np.ceil(sigmas * math.sqrt(yy))
            u, v = fx * x / z + cx, fy * y / z + cy
            touches = -radius_x < u < width + radius_x and -radius_y < v < height + radius_y
            if not (touches and determinant > 0 and radius_x + radius_y < 2**31):
                continue
            conic = yy / determinant, -xy / determinant, xx / determinant
            values = (u, v, radius_x, radius_y, *conic, np.float64(opacity), np.float64(limit), z)
            for column in range(RED):
                splats[count, column] = values[column]
            basis[0] = SH_DC
            if harmonics.shape[1] > 1:
                distance = math.sqrt(x * x + y * y + z * z)
                _fill_basis(basis, _turned(camera_to_world, x / distance, y / distance, z / distance))
            red = green = blue = 0.5
            for k in range(harmonics.shape[1]):
                red += basis[k] * harmonics[i, k, 0]
                green += basis[k] * harmonics[i, k, 1]
                blue += basis[k] * harmonics[i, k, 2]
            splats[count, RED], splats[count, GREEN] = min(max(red, 0.0), 1.0), min(max(green, 0.0), 1.0)
            splats[count, BLUE] = min(max(blue, 0.0), 1.0)
            count += 1
    return splats[:count]


@_kernel
def bin_into_tiles(splats: Splats, across: int, down: int) -> tuple[Int[Array, " _"], Int[Array, " _"]]:
    """The splats of tile t, in input order, are `members[starts[t] : starts[t + 1]]`."""
    starts = np.zeros(across * down + 2, np.int64)
    members = np.empty(0, np.uint32)
    for filling in range(2):  # the first pass counts, one place further on than the second one writes
        for i in range(len(splats)):
            left, right = _span(splats[i, X], splats[i, RADIUS_X], TILE, across)
            top, bottom = _span(splats[i, Y], splats[i, RADIUS_Y], TILE, down)
            for row in range(top, bottom):
                for tile in range(row * across + left, row * across + right):
                    if filling:
                        members[starts[tile + 1]] = i
                    starts[tile + 2 - filling] += 1
        if not filling:
            for tile in range(1, len(starts)):
                starts[tile] += starts[tile - 1]
            members = np.empty(starts[-1], np.uint32)
    return starts[:-1], members


@_vector_kernel
def composite(
    splats: Splats,
    starts: Array,
    members: Array,
    first: int,
    step: int,
    image: Float[Array, "height width 4"],
) -> None:
    """Blend every `step`th tile from `first` on, front to back.

    A splat visits only its own rows of a tile, in a loop without branches that the compiler vectorises.
    A pixel that has stopped keeps its transmittance with the sign turned.
    """
    height, width, _ = image.shape
    across = (width + TILE - 1) // TILE
    red, green = np.empty(_PIXELS, np.float32), np.empty(_PIXELS, np.float32)
    blue, light = np.empty(_PIXELS, np.float32), np.empty(_PIXELS, np.float32)
    columns, rows = np.empty(_PIXELS, np.float32), np.empty(_PIXELS, np.float32)
    for p in range(_PIXELS):
        columns[p], rows[p] = p % TILE + 0.5, p // TILE + 0.5
    for tile in range(first, len(starts) - 1, step):
        left, top = tile % across * TILE, tile // across * TILE
        for p in range(_PIXELS):
            red[p] = green[p] = blue[p] = 0
            light[p] = 1 if left + p % TILE < width and top + p // TILE < height else -1
        for member in range(starts[tile], starts[tile + 1]):
            i = members[member]
            x, y = splats[i, X] - float32(left), splats[i, Y] - float32(top)
            xx, yy = splats[i, CONIC_XX] * float32(0.5), splats[i, CONIC_YY] * float32(0.5)
            xy, opacity, limit = splats[i, CONIC_XY], splats[i, OPACITY], splats[i, LIMIT]
            r, g, b = splats[i, RED], splats[i, GREEN], splats[i, BLUE]
            begin, end = _span(y, splats[i, RADIUS_Y], 2, TILE // 2)  # pairs of rows fill whole vectors
            for p in range(uint64(begin * 2 * TILE), uint64(end * 2 * TILE)):
                dx, dy = columns[p] - x, rows[p] - y
                exponent = dx * (xx * dx + xy * dy) + yy * dy * dy
                alpha = min(opacity * _decay(exponent), float32(MAX_ALPHA))
                weight = alpha * light[p] if exponent <= limit else float32(0)
                goes_on = light[p] - weight > float32(MIN_TRANSMITTANCE)
                light[p] = light[p] - weight if goes_on else -abs(light[p])
                weight = weight if goes_on else float32(0)
                red[p] += r * weight
                green[p] += g * weight
                blue[p] += b * weight
            if member % _CHECK_EVERY == 0:
                running = 0
                for p in range(_PIXELS):
                    running += light[p] > 0
                if not running:
                    break
        for p in range(_PIXELS):
            row, column = top + p // TILE, left + p % TILE
            if row < height and column < width:
                image[row, column, 0], image[row, column, 1] = red[p], green[p]
                image[row, column, 2], image[row, column, 3] = blue[p], 1 - abs(light[p])


@_inline
def _span(centre: float, radius: float, size: int, count: int) -> tuple[int, int]:
    """Which of `count` cells of this size an interval touches."""
    low, high = np.floor((centre - radius) / size), np.ceil((centre + radius) / size)
    return int(min(max(low, 0), count)), int(min(max(high, 0), count))


@_inline
def _decay(exponent: np.float32) -> np.float32:
    """exp(-x) within 1e-4 of its value for x up to ln 255. The library's exp would not vectorise."""
    x = min(exponent, float32(6)) * float32(-1 / 16)
    tail = float32(1 / 6) + x * (float32(1 / 24) + x * float32(1 / 120))
    value = float32(1) + x * (float32(1) + x * (float32(1 / 2) + x * tail))
    value *= value
    value *= value
    value *= value
    return value * value


@_inline
def _turned(pose: Array, x: float, y: float, z: float) -> tuple[float, float, float]:
    return (
        pose[0, 0] * x + pose[0, 1] * y + pose[0, 2] * z,
        pose[1, 0] * x + pose[1, 1] * y + pose[1, 2] * z,
        pose[2, 0] * x + pose[2, 1] * y + pose[2, 2] * z,
    )


@_inline
def axes_of(w: float, x: float, y: float, z: float) -> tuple[tuple[float, float, float], ...]:
    """The columns of a quaternion's matrix."""
    return (
        (1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)),
        (2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)),
        (2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)),
    )


@_kernel
def _fill_basis(basis: Array, direction: tuple[float, float, float]) -> None:
    """Real spherical harmonics of degrees 1 to 3, with the Condon-Shortley sign."""
    x, y, z = direction
    xx, yy, zz = x * x, y * y, z * z
    basis[1], basis[2], basis[3] = -0.4886025119 * y, 0.4886025119 * z, -0.4886025119 * x
    basis[4], basis[5], basis[7] = 1.0925484306 * x * y, -1.0925484306 * y * z, -1.0925484306 * x * z
    basis[6], basis[8] = 0.3153915653 * (3 * zz - 1), 0.5462742153 * (xx - yy)
    basis[9], basis[15] = -0.5900435899 * y * (3 * xx - yy), -0.5900435899 * x * (xx - 3 * yy)
    basis[10], basis[14] = 2.8906114426 * x * y * z, 1.4453057213 * z * (xx - yy)
    basis[11], basis[13] = -0.4570457995 * y * (5 * zz - 1), -0.4570457995 * x * (5 * zz - 1)
    basis[12] = 0.3731763326 * z * (5 * zz - 3)
