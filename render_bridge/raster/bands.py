"""Blending and its gradient on a CPU, in bands of rows that threads share out.

A fit's splats are mostly far smaller than a tile, so each visits only its own pixels, eight of a row at once.
Both passes go front to back. Let w_i = alpha_i T_i be a splat's weight in a pixel, and s_i the product of its
values with the pixel's gradient. Then

    dL / d alpha_i = T_i s_i - (sum over j > i of w_j s_j) / (1 - alpha_i)

The sum over all j is the image times its gradient, so the rest follows by subtraction and nothing is stored.
A pixel that has stopped keeps its transmittance T with the sign turned.
"""

import numpy as np

from render_bridge.raster.blocks import COVERAGE, ERROR, LANES, PLANES
from render_bridge.raster.kernels import MAX_ALPHA, MIN_TRANSMITTANCE
from render_bridge.raster.lanes import (
    Lanes,
    absolute,
    any_of,
    helper,
    kernel,
    lane_numbers,
    load,
    maximum,
    minimum,
    prefetch,
    repeat,
    store,
    totals,
    where,
)
from render_bridge.raster.projection import (
    BLUE,
    BOTTOM,
    COLUMNS,
    CONIC_XX,
    CONIC_XY,
    CONIC_YY,
    DEPTH,
    GREEN,
    LEFT,
    NEARNESS,
    OPACITY,
    RED,
    RIGHT,
    TOP,
    X,
    Y,
)

# `work` is [rows, WORK_PLANES, width + 8]. It holds an image or its gradient, then T, then the sum behind.
_LIGHT, _BEHIND, WORK_PLANES = 6, 7, 8
_AHEAD = 8  # splats between a prefetch and its use
_INDEX = 2**32 - 1  # the low half of a key; the high half is the bits of the depth, which sort as it does
_SPLAT_COST = 6  # of fetching a splat, in runs of eight pixels

Array = np.ndarray


@kernel
def row_costs(splats: Array, costs: Array) -> None:
    """Add up the change, from each row to the next, of the runs of eight pixels that splats visit."""
    for i in range(len(splats)):
        top, bottom = int(splats[i, TOP]), int(splats[i, BOTTOM])
        runs = int(splats[i, RIGHT] - splats[i, LEFT] + LANES - 1) // LANES if bottom else 0
        costs[top] += runs + (_SPLAT_COST if bottom else 0)
        costs[top + 1] -= _SPLAT_COST if bottom else 0
        costs[bottom] -= runs


@kernel
def count_members(splats: Array, band_of: Array, slots: Array, counts: Array) -> None:
    """Give each splat a slot for every band that it reaches, and count the splats of each band."""
    slots[0] = total = 0
    for i in range(len(splats)):
        if splats[i, BOTTOM]:
            for band in range(band_of[int(splats[i, TOP])], band_of[int(splats[i, BOTTOM]) - 1] + 1):
                counts[band] += 1
                total += 1
        slots[i + 1] = total


@kernel
def list_members(splats: Array, bits: Array, top: int, bottom: int, keys: Array) -> None:
    """The keys of the splats that reach a band. `bits` is `splats` as int32."""
    count = 0
    for i in range(len(splats)):
        if splats[i, TOP] < bottom and splats[i, BOTTOM] > top:
            keys[count] = np.int64(bits[i, DEPTH]) << 32 | i
            count += 1


@kernel
def blend(splats: Array, keys: Array, top: int, bottom: int, work: Array, image: Array, hits: Array) -> None:
    """Draw a band from its sorted keys, and note in `hits` which splats met a pixel that had not stopped."""
    width, stride = image.shape[2], work.shape[2]
    for row in range(top, bottom):
        for column in range(stride):
            work[row, 0, column] = work[row, 1, column] = work[row, 2, column] = work[row, 3, column] = 0
            work[row, _LIGHT, column] = 1 if column < width else -1
    for member in range(len(keys)):
        prefetch(splats, (keys[min(member + _AHEAD, len(keys) - 1)] & _INDEX) * COLUMNS)
        i, most = keys[member] & _INDEX, repeat(0.0)
        first, last = max(int(splats[i, TOP]), top), min(int(splats[i, BOTTOM]), bottom)
        xx, xy, yy, opacity = (
            splats[i, CONIC_XX],
            splats[i, CONIC_XY],
            splats[i, CONIC_YY],
            splats[i, OPACITY],
        )
        red, green, blue, nearness = splats[i, RED], splats[i, GREEN], splats[i, BLUE], splats[i, NEARNESS]
        for column in range(int(splats[i, LEFT]), int(splats[i, RIGHT]), LANES):
            dx, dy = _offsets(splats, i, column, first)
            for row in range(first, last):
                at = row * WORK_PLANES * stride + column
                alpha = alpha_at(opacity, dx * (xx * dx + xy * dy) + dy * (xy * dx + yy * dy))
                light = load(work, at + _LIGHT * stride)
                most = maximum(most, alpha * light)
                weight = dim(work, at + _LIGHT * stride, light, alpha)
                store(work, at, load(work, at) + weight * red)
                store(work, at + stride, load(work, at + stride) + weight * green)
                store(work, at + 2 * stride, load(work, at + 2 * stride) + weight * blue)
                store(work, at + 3 * stride, load(work, at + 3 * stride) + weight * nearness)
                dy += 1
        hits[member] = any_of(most > 0)
    for row in range(top, bottom):
        for plane in range(COVERAGE):
            for column in range(width):
                image[plane, row, column] = work[row, plane, column]
        for column in range(width):
            image[COVERAGE, row, column] = 1 - abs(work[row, _LIGHT, column])


@kernel
def blend_back(
    splats: Array,
    keys: Array,
    top: int,
    bottom: int,
    work: Array,
    image: Array,
    hits: Array,
    gradient: Array,
    band_of: Array,
    slots: Array,
    sums: Array,
) -> None:
    """Write each splat's sums over this band into its own slot, so that no two threads write to one."""
    stride, zero = work.shape[2], repeat(0.0)
    _start_back(top, bottom, work, image, gradient)
    for member in range(len(keys)):
        coming = keys[min(member + _AHEAD, len(keys) - 1)] & _INDEX
        prefetch(splats, coming * COLUMNS)
        prefetch(sums, slots[coming] * COLUMNS)
        i = keys[member] & _INDEX
        slot = (slots[i] + band_of[top] - band_of[int(splats[i, TOP])]) * COLUMNS
        if not hits[member]:
            store(sums, slot, zero)
            store(sums, slot + LANES, zero)
            continue
        first, last = max(int(splats[i, TOP]), top), min(int(splats[i, BOTTOM]), bottom)
        xx, xy, yy, opacity = (
            splats[i, CONIC_XX],
            splats[i, CONIC_XY],
            splats[i, CONIC_YY],
            splats[i, OPACITY],
        )
        red, green, blue, nearness = splats[i, RED], splats[i, GREEN], splats[i, BLUE], splats[i, NEARNESS]
        total = hx = hy = hxx = hxy = hyy = pull = blame = by_red = by_green = by_blue = by_nearness = zero
        for column in range(int(splats[i, LEFT]), int(splats[i, RIGHT]), LANES):
            dx, dy = _offsets(splats, i, column, first)
            for row in range(first, last):
                at = row * WORK_PLANES * stride + column
                px, py = xx * dx + xy * dy, xy * dx + yy * dy
                alpha = alpha_at(opacity, dx * px + dy * py)
                weight = dim(work, at + _LIGHT * stride, load(work, at + _LIGHT * stride), alpha)
                r, g = weight * load(work, at), weight * load(work, at + stride)
                b, n = weight * load(work, at + 2 * stride), weight * load(work, at + 3 * stride)
                by_red, by_green, by_blue, by_nearness = (
                    by_red + r,
                    by_green + g,
                    by_blue + b,
                    by_nearness + n,
                )
                own = (
                    weight * load(work, at + COVERAGE * stride)
                    + r * red
                    + g * green
                    + b * blue
                    + n * nearness
                )
                behind = load(work, at + _BEHIND * stride) - own
                store(work, at + _BEHIND * stride, behind)
                h = where((weight > 0) & (alpha < MAX_ALPHA), own - behind * (alpha / (1 - alpha)), 0.0)
                along_x, along_y = h * px, h * py
                total, hx, hy = total + h, hx + along_x, hy + along_y
                hxx, hxy, hyy = hxx + along_x * px, hxy + along_x * py, hyy + along_y * py
                pull += absolute(along_x) + absolute(along_y)
                blame += weight * load(work, at + ERROR * stride)
                dy += 1
        store(sums, slot, totals((total, hx, hy, hxx, hxy, hyy, pull, blame)))
        store(sums, slot + LANES, totals((by_red, by_green, by_blue, by_nearness, repeat(1.0))))


@helper
def _start_back(top: int, bottom: int, work: Array, image: Array, gradient: Array) -> None:
    width, stride = image.shape[2], work.shape[2]
    for row in range(top, bottom):
        for column in range(stride):
            work[row, _LIGHT, column], work[row, _BEHIND, column] = 1 if column < width else -1, 0
        for plane in range(PLANES + 1):
            for column in range(width):
                work[row, plane, column] = gradient[plane, row, column]
            for column in range(width, stride):
                work[row, plane, column] = 0
        for plane in range(PLANES):
            for column in range(width):
                work[row, _BEHIND, column] += gradient[plane, row, column] * image[plane, row, column]


@helper
def _offsets(splats: Array, i: int, column: int, row: int) -> tuple[Lanes, Lanes]:
    """From a splat's centre to the centres of eight pixels."""
    return lane_numbers() + 0.5 + column - splats[i, X], repeat(0.5) + row - splats[i, Y]


@helper
def alpha_at(opacity: float, squared_distance: Lanes) -> Lanes:
    """The exponential is the series of `kernels._decay`."""
    x = minimum(squared_distance, 12.0) * (-1 / 32)
    value = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    value *= value
    value *= value
    value *= value
    alpha = minimum(value * value * opacity, MAX_ALPHA)
    return where(alpha >= 1 / 255, alpha, 0.0)


@helper
def dim(work: Array, at: int, light: Lanes, alpha: Lanes) -> Lanes:
    """Store the transmittance behind a splat, and give its weight."""
    weight = alpha * light
    goes_on = light - weight > MIN_TRANSMITTANCE
    store(work, at, where(goes_on, light - weight, -absolute(light)))
    return where(goes_on, weight, 0.0)
