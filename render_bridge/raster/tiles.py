"""A window of an image while `occlusion.py` draws it.

Its pixels lie in tiles of 4 x 2, which are one vector each. Each row of tiles has a word with a bit for every
tile that is still running. A tile stops once all that lies behind could change no pixel by half of 1/255.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from render_bridge.raster.bands import dim
from render_bridge.raster.blocks import LANES
from render_bridge.raster.kernels import MAX_ALPHA
from render_bridge.raster.lanes import (
    Lanes,
    any_of,
    floor,
    helper,
    lane_numbers,
    load,
    load_three,
    minimum,
    plus,
    repeat,
    scaled,
    store,
    store_three,
    where,
)
from render_bridge.raster.projection import pixel_span

WIDTH, HEIGHT = 4, 2  # [pixels]
SIDE = 64  # of the largest window [tiles]
WINDOW = SIDE * WIDTH, SIDE * HEIGHT
LIGHT = 3 * LANES  # a tile holds red, green and blue, and then the transmittance
VALUES = SIDE * (SIDE + 1) * 4 * LANES  # a spare tile keeps the rows apart in the cache
MIN_LIGHT = 0.5 / 255
BATCH = 96  # pairs of a splat and a tile that are listed before they are blended
MAX_PAIRS = BATCH + SIDE * SIDE + 2

# Splats, and groups of them, begin with the tiles that they reach and their depth.
_LEFT, _NARROWING, _TOP, _LAST, DEPTH = range(5)
# At the pixel (x, y), a splat's alpha is OPACITY exp(-u^2 - v^2), where u = U . (x, y, 1) and v = V . (y, 1).
U, V, OPACITY, RED = 5, 8, 10, 11
_AS_BITS = 2.0**23  # added to a small whole number, it puts that into a float's lowest bits

Array = np.ndarray
Window = tuple[int, int, int, int]  # left, top, width and height [pixels]


class Tiles(NamedTuple):
    """One thread's memory for pixels."""

    values: Array
    running: Array  # uint64 [SIDE + 1]. The last row never runs
    centres: Array  # of the pixels: x for each column of tiles, then y for each row
    pairs: Array  # uint64: the splat, then six bits each for the tile's row and column
    alphas: Array  # of each pair


@helper
def start(row: int, column: int) -> int:
    """Where a tile's values begin."""
    return (row * (SIDE + 1) + column) * 4 * LANES


@helper
def centres(tiles: Tiles, row: int, column: int) -> tuple[Lanes, Lanes]:
    """Of a tile's pixels, in its window."""
    return load(tiles.centres, column * LANES), load(tiles.centres, (SIDE + row) * LANES)


@helper
def clear(tiles: Tiles, window: Window) -> None:
    """Pixels beyond the window have stopped from the start."""
    across, zero, lower = -(-window[2] // WIDTH), repeat(0.0), floor(lane_numbers() * (1 / WIDTH))
    for place in range(SIDE):
        store(tiles.centres, place * LANES, lane_numbers() - WIDTH * lower + (place * WIDTH + 0.5))
        store(tiles.centres, (SIDE + place) * LANES, lower + (place * HEIGHT + 0.5))
    tiles.running[SIDE] = 0
    for row in range(-(-window[3] // HEIGHT)):
        tiles.running[row] = ~uint64(0) >> uint64(SIDE - across)
        for column in range(across):
            at, (x, y) = start(row, column), centres(tiles, row, column)
            store_three(tiles.values, at, (zero, zero, zero))
            store(tiles.values, at + LIGHT, where((x < window[2]) & (y < window[3]), 1.0, -1.0))


@helper
def store_reach(across: Any, down: Any, shown: Any, depth: Lanes, window: Window, spare: Array) -> bool:
    """Write the first columns of eight splats or groups, from a middle and a radius on each axis.

    One that reaches no pixel gets the row that never runs. It tells whether any does reach one.
    """
    left, right = pixel_span(across[0] - window[0], across[1], window[2])
    top, bottom = pixel_span(down[0] - window[1], down[1], window[3])
    shown, first = shown & (left < right) & (top < bottom), floor(left * (1 / WIDTH))
    store(spare, _LEFT * LANES, first + _AS_BITS)
    store(spare, _NARROWING * LANES, first + floor(right * (-1 / WIDTH)) + (SIDE + _AS_BITS))
    store(spare, _TOP * LANES, where(shown, floor(top * (1 / HEIGHT)), SIDE) + _AS_BITS)
    store(spare, _LAST * LANES, where(shown, floor((bottom - 1) * (1 / HEIGHT)), SIDE) + _AS_BITS)
    store(spare, DEPTH * LANES, where(shown, depth, 0.0))
    return any_of(shown)


@helper
def shows(tiles: Tiles, bits: Array, i: int) -> bool:
    """Whether row i of a table, read as uint32, reaches a running tile."""
    (columns, top, last), running = _reach(bits, i), uint64(0)
    for row in range(top, last + 1):
        running |= tiles.running[row]
    return running & columns != 0


@helper
def may_show(tiles: Tiles, bits: Array, i: int) -> bool:
    """`shows` without a branch, and true of anything over three tiles high."""
    (columns, top, last), running = _reach(bits, i), tiles.running
    return ((running[top] | running[(top + last) >> 1] | running[last]) & columns != 0) | (last - top > 2)


@helper
def blend(tiles: Tiles, splats: Array, bits: Array, keys: Array, count: int) -> None:
    """Blend the splats that the low halves of the first keys name.

    Tiles are listed in batches, so that no branch has to wait for the arithmetic of the splat before.
    """
    listed = 0
    for member in range(count):
        i = keys[member] & uint64(2**32 - 1)
        columns, top, last = _reach(bits, i)
        for row in range(top, last + 1):
            wanted = tiles.running[row] & columns
            name = uint64(i) << uint64(12) | uint64(row * SIDE)
            while True:
                for _ in range(2):  # enough for most splats
                    tiles.pairs[uint64(listed)] = name | trailing_zeros(wanted)  # type: ignore[call-arg]
                    listed, wanted = listed + (wanted != 0), wanted & (wanted - uint64(1))
                if not wanted:
                    break
        if listed >= BATCH or member == count - 1:
            for pair in range(listed):
                store(tiles.alphas, pair * LANES, _alpha(tiles, splats, tiles.pairs[pair]))
            for pair in range(listed):
                _add(tiles, splats, tiles.pairs[pair], load(tiles.alphas, pair * LANES))
            listed = 0


@helper
def _alpha(tiles: Tiles, splats: Array, pair: Any) -> Lanes:
    """The exponential is a cubic to the eighth power, which is within 7e-04 of its value."""
    i, row, column = _parts(pair)
    x, y = centres(tiles, row, column)
    u, v = splats[i, U] * x + (splats[i, U + 1] * y + splats[i, U + 2]), splats[i, V] * y + splats[i, V + 1]
    q = minimum(u * u + v * v, 6.0)
    value = 1 + q * (-0.12471063 + q * (0.0075122096 - q * 0.00023155192))
    value *= value
    value *= value
    alpha = minimum(value * (value * splats[i, OPACITY]), MAX_ALPHA)
    return where(alpha >= 1 / 255, alpha, 0.0)


@helper
def _add(tiles: Tiles, splats: Array, pair: Any, alpha: Lanes) -> None:
    i, row, column = _parts(pair)
    at, values = start(row, column), tiles.values
    weight = dim(values, at + LIGHT, load(values, at + LIGHT), alpha)
    colour = repeat(splats[i, RED]), repeat(splats[i, RED + 1]), repeat(splats[i, RED + 2])
    store_three(values, at, plus(load_three(values, at), scaled(weight, colour)))
    tiles.running[row] &= ~(uint64(not any_of(load(values, at + LIGHT) > MIN_LIGHT)) << uint64(column))


@helper
def _parts(pair: Any) -> tuple[Any, Any, Any]:
    return pair >> uint64(12), np.int64(pair) >> 6 & SIDE - 1, np.int64(pair) & SIDE - 1


@helper
def _reach(bits: Array, i: int) -> tuple[Any, Any, Any]:
    """A bit for each column of tiles, the first row and the last."""
    columns = ~uint64(0) >> uint64(bits[i, _NARROWING] & SIDE - 1) << uint64(bits[i, _LEFT] & SIDE - 1)
    return columns, np.int64(bits[i, _TOP]) & 0xFF, np.int64(bits[i, _LAST]) & 0xFF
