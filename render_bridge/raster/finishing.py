"""From blended tiles to bytes: the sky and the colour correction, as in `sensor.draw`."""

import numpy as np
from numba import uint64

from render_bridge.raster.blocks import LANES
from render_bridge.raster.lanes import (
    Triple,
    absolute,
    dot,
    floor,
    helper,
    kernel,
    load,
    load_three,
    maximum,
    minimum,
    mix,
    repeat,
    store,
    store_three,
    transpose,
    where,
)
from render_bridge.raster.projection import Optics, pose_of, turned
from render_bridge.raster.tiles import HEIGHT, LIGHT, WIDTH, Tiles, Window, centres, start

Array = np.ndarray


@kernel
def finish(
    tiles: Tiles,
    window: Window,
    lens: Optics,
    poses: Array,
    sky: Array,
    exposure: Array,
    spare: Array,
    image: Array,
) -> None:
    """Write a window of the image. The first of `poses` is the camera's."""
    (left, top, width, height), to_world = window, pose_of(poses, 0)[0]
    for row in range(-(-height // HEIGHT)):
        for column in range(-(-width // WIDTH)):
            at, (x, y) = start(row, column), centres(tiles, row, column)
            ray = (x + (left - lens.cx)) / lens.fx, (y + (top - lens.cy)) / lens.fy, repeat(1.0)
            behind, light = _sky(sky, turned(to_world, ray), spare), absolute(load(tiles.values, at + LIGHT))
            colour = mix(repeat(1.0), load_three(tiles.values, at), light, behind)
            for j in range(3):
                gains = repeat(exposure[0, j]), repeat(exposure[1, j]), repeat(exposure[2, j])
                store(spare, j * LANES, 255 * minimum(maximum(dot(colour, gains) + exposure[j, 3], 0.0), 1.0))
            for lane in range(LANES):
                down, across = row * HEIGHT + lane // WIDTH, column * WIDTH + lane % WIDTH
                if down < height and across < width:
                    for j in range(3):
                        image[uint64(top + down), uint64(left + across), j] = np.int32(
                            spare[j * LANES + lane]
                        )


@helper
def _sky(atlas: Array, ray: Triple, spare: Array) -> Triple:
    """`sky.sample` for eight rays. A load holds two texels that are side by side."""
    (x, y, z), size = ray, atlas.shape[1]
    largest = maximum(maximum(absolute(x), absolute(y)), absolute(z))
    on_x, on_z = absolute(x) >= largest, absolute(z) >= largest
    main = where(on_x, x, where(on_z, z, -y))
    face = where(on_x, 0.0, where(on_z, 2.0, 4.0)) + where(main < 0, 1.0, 0.0)
    across = where(on_x, y, x) / where(on_x, main, where(on_z, largest, main))
    down = where(on_x, -z / largest, where(on_z, -y / main, -z / largest))
    # The clamps turn NaN into a place within the atlas.
    column = minimum(maximum(across, -1.0), 1.0) * (size / 2 - 1) + (size - 1) / 2
    row = minimum(maximum(down, -1.0), 1.0) * (size / 2 - 1) + (size - 1) / 2 + face * size
    store_three(spare, 0, (floor(column), floor(row), row - floor(row)))
    for lane in range(LANES):
        at, share = 3 * (int(spare[LANES + lane]) * size + int(spare[lane])), spare[2 * LANES + lane]
        above = load(atlas, at)
        store(spare, (LANES + lane) * LANES, above + (load(atlas, at + 3 * size) - above) * share)
    transpose(spare, LANES * LANES, LANES, spare, 0, LANES)
    right = column - floor(column)
    return mix(1 - right, load_three(spare, 0), right, load_three(spare, 3 * LANES))
