"""Blending on a CPU that projects no Gaussian behind pixels which have stopped.

Depth is cut into slabs, eight to each doubling, which are drawn from near to far. A group of Gaussians is
projected when its nearest slab comes, and only if a pixel within its bounds is still running. Each splat then
waits in its own slab, which is sorted when its turn comes. So the order is that of a sort of all of them.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from render_bridge.raster import tiles
from render_bridge.raster.blocks import LANES
from render_bridge.raster.lanes import (
    Lanes,
    Triple,
    absolute,
    dot,
    exp,
    helper,
    kernel,
    load,
    load_three,
    log_at_most,
    maximum,
    minimum,
    mix,
    plus,
    prefetch,
    repeat,
    scaled,
    sqrt,
    store,
    store_three,
    transpose,
)
from render_bridge.raster.projection import (
    COLUMNS,
    Optics,
    clamped_slope,
    covariance_of,
    pose_of,
    turned,
)
from render_bridge.raster.tiles import Tiles, Window
from render_bridge.raster.views import MAX_SIGMAS, NEAR_M

GROUP = 32  # Gaussians
AXES, OPACITY, COLOUR, FIELDS = 3, 12, 13, 16  # after the mean: three scaled axes, opacity and colour
BOUNDS = 9  # of a group, on each axis: the middle of its means, half their extent, and the largest sigma
_LINE = 16  # values in a line of the cache
_PIECE, _RUN = tiles.DEPTH + 1, tiles.DEPTH + 2  # a group's last columns
# Positive floats sort as their bits do. The upper bits are the slab, and the rest are sorted in three digits.
_SLAB_SHIFT, _DIGIT_BITS = 20, 7
SLABS = 2 ** (31 - _SLAB_SHIFT)
# Each slab has a linked list of groups and one of splats, which end in 0. Slab 0 takes what cannot show.
_FIRST_GROUP, _NEXT_GROUP, _FIRST_SPLAT, _NEXT_SPLAT, _COUNTS, LISTS = range(6)

Array = np.ndarray


class Work(NamedTuple):
    """One thread's memory."""

    poses: Array  # from each piece to the camera
    groups: Array
    group_bits: Array  # the same as uint32
    splats: Array
    splat_bits: Array
    lists: Array
    keys: Array  # uint64 [2, splats]: the bits of a depth, and then the splat
    tiles: Tiles
    spare: Array


@kernel
def blend(
    scene: tuple[Array, ...],
    pieces: Array,
    to_camera: Array,
    lens: Optics,
    window: Window,
    air: tuple[float, ...],
    work: Work,
) -> None:
    """Fill `work.tiles`. `air` is the haze's colour and density [1/m], and how far pieces are drawn [m]."""
    table, bounds, starts, spheres = scene
    lists, count = work.lists, LANES
    tiles.clear(work.tiles, window)
    for slab in range(SLABS):
        lists[_FIRST_GROUP, slab] = lists[_FIRST_SPLAT, slab] = 0
    for place in range(len(pieces)):
        piece, body = pieces[place], max(place - len(pieces) + len(to_camera), 0)
        for row in range(3):
            shift = to_camera[body, row, 3]
            for axis in range(3):
                work.poses[place, row, axis] = to_camera[body, row, axis]
                shift += to_camera[body, row, axis] * spheres[piece, axis]
            work.poses[place, row, 3] = shift
        if NEAR_M - spheres[piece, 3] <= shift <= air[4] + spheres[piece, 3]:
            for run in range(starts[piece], starts[piece + 1]):
                if _bound(bounds, run, place, lens, window, work, count):
                    _enlist(work.group_bits, count, work, _FIRST_GROUP)
                    count += LANES
    count = LANES
    for slab in range(1, SLABS):
        group = lists[_FIRST_GROUP, slab]
        while group:
            if tiles.shows(work.tiles, work.group_bits, group):
                first, coming = _first_block(work, group), _first_block(work, lists[_NEXT_GROUP, group])
                pose, begin = pose_of(work.poses, int(work.groups[group, _PIECE])), count
                for block in range(first, first + GROUP // LANES):
                    for line in range(0, FIELDS * LANES, _LINE):
                        prefetch(table, (coming + block - first) * FIELDS * LANES + line)
                    count += LANES * _project(table, block, pose, lens, window, air, work, count)
                for block in range(begin, count, LANES):
                    _enlist(work.splat_bits, block, work, _FIRST_SPLAT)
            group = lists[_NEXT_GROUP, group]
        if lists[_FIRST_SPLAT, slab]:
            tiles.blend(work.tiles, work.splats, work.splat_bits, work.keys[1], _sort(slab, work))


@helper
def _first_block(work: Work, group: int) -> int:
    return (int(work.groups[group, _RUN]) * LANES + group % LANES) * (GROUP // LANES)


@helper
def _bound(bounds: Array, run: int, place: int, lens: Optics, window: Window, work: Work, to: int) -> bool:
    """Write the tiles that the splats of eight groups may reach, and tell whether there are any."""
    at, (turn, shift) = run * BOUNDS * LANES, pose_of(work.poses, place)
    x, y, z = plus(turned(turn, load_three(bounds, at)), shift)
    half, sigmas = load_three(bounds, at + 3 * LANES), load_three(bounds, at + 6 * LANES)
    depth = _extent(turn[2], half)
    depth += 1e-3 + 1e-5 * (depth + absolute(z) + absolute(shift[2]))  # more than any rounding
    near, box = maximum(z - depth, NEAR_M), (z, depth, half, sigmas)
    left, right = _reach(x, turn[0], turn[2], box, lens.fx, lens.cx, lens.width, lens.blur_px2)
    top, bottom = _reach(y, turn[1], turn[2], box, lens.fy, lens.cy, lens.height, lens.blur_px2)
    if not tiles.store_reach((left, right), (top, bottom), z + depth >= NEAR_M, near, window, work.spare):
        return False
    store(work.spare, _PIECE * LANES, repeat(place))
    store(work.spare, _RUN * LANES, repeat(run))
    transpose(work.spare, 0, LANES, work.groups, to * LANES, LANES)
    return True


@helper
def _reach(
    side: Lanes,
    sideways: Triple,
    ahead: Triple,
    box: Any,
    focal: float,
    centre: float,
    size: float,
    blur: float,
) -> tuple[Lanes, Lanes]:
    """The middle and the radius [pixels] of a group's splats along one axis of the image.

    For any slope s, a mean at the offset d from the group's middle (x, z) has the slope
    s + (x - s z + (sideways - s ahead) . d) / its depth.
    """
    z, depth, half, sigmas = box
    near, far = maximum(z - depth, NEAR_M), maximum(z + depth, NEAR_M)
    slope = clamped_slope(side / maximum(z, NEAR_M), focal, centre, size)
    across = mix(repeat(1.0), sideways, -slope, ahead)
    off, spread = side - slope * z, _extent(across, half)
    low = minimum((off - spread) / near, (off - spread) / far)
    high = maximum((off + spread) / near, (off + spread) / far)
    tilt = maximum(
        clamped_slope(slope + high, focal, centre, size) - slope,
        slope - clamped_slope(slope + low, focal, centre, size),
    )
    sigma = focal / near * (_extent(across, sigmas) + tilt * _extent(ahead, sigmas))
    radius = (MAX_SIGMAS + 0.01) * sqrt(sigma * sigma + blur)
    return centre + focal * (slope + (low + high) * 0.5), radius + focal * (high - low) * 0.5


@helper
def _project(
    table: Array, block: int, pose: Any, lens: Optics, window: Window, air: Any, work: Work, to: int
) -> bool:
    """Write eight splats, as `projection.py` finds them, and tell whether any reaches the window."""
    at, (turn, shift), spare = block * FIELDS * LANES, pose, work.spare
    x, y, z = plus(turned(turn, load_three(table, at)), shift)
    nearness = 1 / maximum(z, NEAR_M)
    fx, fy = lens.fx * nearness, lens.fy * nearness
    across = mix(fx, turn[0], -fx * clamped_slope(x * nearness, lens.fx, lens.cx, lens.width), turn[2])
    down = mix(fy, turn[1], -fy * clamped_slope(y * nearness, lens.fy, lens.cy, lens.height), turn[2])
    first = at + AXES * LANES
    axes = (
        load_three(table, first),
        load_three(table, first + 3 * LANES),
        load_three(table, first + 6 * LANES),
    )
    xx, xy, yy, determinant, _, _ = covariance_of(turned(axes, across), turned(axes, down), lens)
    opacity = load(table, at + OPACITY * LANES)
    reach, column, row = 2 * log_at_most(255 * opacity), fx * x + lens.cx, fy * y + lens.cy
    shown = (z >= NEAR_M) & (opacity >= 1 / 255)
    if not tiles.store_reach((column, sqrt(reach * xx)), (row, sqrt(reach * yy)), shown, z, window, spare):
        return False
    colour = load_three(table, at + COLOUR * LANES)
    if air[3]:
        clear = exp(-air[3] * z)
        colour = mix(clear, colour, 1 - clear, (repeat(air[0]), repeat(air[1]), repeat(air[2])))
    # u^2 + v^2 is half the squared Mahalanobis distance: of y alone, and of x given y.
    column, row, slant = column - window[0], row - window[1], xy / yy
    narrow, low = sqrt(0.5 * yy / determinant), sqrt(0.5 / yy)
    store_three(spare, tiles.U * LANES, scaled(narrow, (repeat(1.0), -slant, slant * row - column)))
    store_three(spare, tiles.V * LANES, (low, -low * row, opacity))
    store_three(spare, tiles.RED * LANES, colour)
    for half in range(2):
        transpose(spare, half * LANES * LANES, LANES, work.splats, to * COLUMNS + half * LANES, COLUMNS)
    return True


@helper
def _enlist(bits: Array, first: int, work: Work, heads: int) -> None:
    """Put each of eight groups or splats on its slab's list."""
    for i in range(uint64(first), uint64(first + LANES)):
        slab = uint64(bits[i, tiles.DEPTH] >> _SLAB_SHIFT) * uint64(tiles.may_show(work.tiles, bits, i))
        work.lists[heads + 1, i], work.lists[heads, slab] = work.lists[heads, slab], i


@helper
def _sort(slab: int, work: Work) -> int:
    """Write a slab's splats to `keys[1]` by depth, with a radix sort, and give their number."""
    lists, count, i = work.lists, 0, work.lists[_FIRST_SPLAT, slab]
    source, target, counts, digits = work.keys[0], work.keys[1], lists[_COUNTS], 2**_DIGIT_BITS
    for place in range(3 * digits):
        counts[place] = 0
    while i:
        source[uint64(count)] = key = np.int64(work.splat_bits[i, tiles.DEPTH]) << 32 | i
        for digit in range(3):
            counts[_bucket(key, digit)] += 1
        i, count = lists[_NEXT_SPLAT, i], count + 1
    for digit in range(3):
        total = 0
        for place in range(digit * digits, (digit + 1) * digits):
            counts[place], total = total, total + counts[place]
        for member in range(count):
            bucket = _bucket(np.int64(source[member]), digit)
            target[counts[bucket]] = source[member]
            counts[bucket] += 1
        source, target = target, source
    return count


@helper
def _bucket(key: int, digit: int) -> Any:
    return uint64(digit << _DIGIT_BITS | key >> 32 + digit * _DIGIT_BITS & 2**_DIGIT_BITS - 1)


@helper
def _extent(direction: Triple, half: Triple) -> Lanes:
    """Of a box along a direction."""
    return dot((absolute(direction[0]), absolute(direction[1]), absolute(direction[2])), half)
