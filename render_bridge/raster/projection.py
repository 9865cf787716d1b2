"""From blocks of Gaussians to splats and back again, on a CPU, eight at a time.

Let r_0, r_1 and r_2 be the rows of W R S: a Gaussian's scaled axes in the camera's frame. The rows of J W R S
are U = fx (r_0 - r_2 x/z) / z and V = fy (r_1 - r_2 y/z) / z, and the splat's covariance is
[[U.U, U.V], [U.V, V.V]] plus the blur. Without the blur, its determinant is |U x V|^2.
"""

from typing import Any, NamedTuple

import numpy as np

from render_bridge.gaussians import SH_DC
from render_bridge.raster import blocks
from render_bridge.raster.blocks import HARMONICS, LANES, LOGIT, MEAN, QUAT, SCALE
from render_bridge.raster.lanes import (
    Lanes,
    Triple,
    absolute,
    any_of,
    cross,
    dot,
    exp,
    floor,
    helper,
    kernel,
    load,
    load_three,
    log_at_most,
    maximum,
    minimum,
    mix,
    plus,
    repeat,
    scaled,
    sqrt,
    store,
    store_three,
    times,
    totals,
    transpose,
    where,
)
from render_bridge.raster.views import JACOBIAN_MARGIN, NEAR_M

# A splat is one line of the cache. It reaches the pixels from LEFT and TOP to before RIGHT and BOTTOM.
X, Y, CONIC_XX, CONIC_XY, CONIC_YY, OPACITY, LEFT, RIGHT, RED, GREEN, BLUE, NEARNESS, TOP, BOTTOM = range(14)
DEPTH, COLUMNS = 14, 16
# So are its sums over pixels. With h as the gradient by ln(alpha), and p as the conic times the pixel's
# offset, they are: h, h p_x, h p_y, h p_x p_x, h p_x p_y, h p_y p_y, PULL and BLAME; then the gradients by
# RED to NEARNESS; and a number that is positive if it reached a pixel.
SUM_H, SUM_XX, SUM_PULL, SUM_BLAME, SUM_SEEN = 0, 3, 6, 7, 12
_C1, _C2, _C20, _C22 = 0.4886025119, 1.0925484306, 0.3153915653, 0.5462742153  # of the harmonics
_TINY = 1e-30

Array = np.ndarray


class Optics(NamedTuple):
    """A camera in plain numbers."""

    fx: float
    fy: float
    cx: float
    cy: float
    width: float
    height: float
    rows: float
    blur_px2: float
    antialiased: float  # 0 or 1


@kernel
def project(
    table: Array, pieces: Array, to_camera: Array, to_world: Array, lens: Optics, splats: Array, spare: Array
) -> None:
    """Write a splat for each Gaussian of the pieces. One that reaches no pixel has TOP = BOTTOM = 0.

    A piece is its first block, its end, its body, and its first block among those of the shot.
    `to_camera` is [bodies, 3, 4], `to_world` the camera's rotation, and `spare` has room for 32 x 8 values.
    """
    for piece in range(len(pieces)):
        start, stop, body, first = pieces[piece, 0], pieces[piece, 1], pieces[piece, 2], pieces[piece, 3]
        turn, shift = pose_of(to_camera, body)
        for block in range(start, stop):
            at = block * table.shape[1] * LANES
            (x, y, z), nearness, _, _, _, u, v = _geometry(table, at, turn, shift, lens)
            xx, xy, yy, determinant, _, area = covariance_of(u, v, lens)
            opacity = 1 / (1 + exp(-load(table, at + LOGIT * LANES)))
            if lens.antialiased:
                opacity *= sqrt(area / determinant)
            reach = 2 * log_at_most(255 * opacity)
            column, row = lens.fx * x * nearness + lens.cx, lens.fy * y * nearness + lens.cy
            left, right = pixel_span(column, sqrt(reach * xx), lens.width)
            top, bottom = pixel_span(row, sqrt(reach * yy), lens.rows)
            shown = (z >= NEAR_M) & (opacity >= 1 / 255) & (left < right) & (top < bottom)
            if any_of(shown):
                ray = scaled(1 / sqrt(x * x + y * y + z * z), (x, y, z))
                red, green, blue = _colour(table, at, turned(pose_of(to_world, 0)[0], ray), spare)
                store_three(spare, RED * LANES, (_unit(red), _unit(green), _unit(blue)))
                store_three(spare, CONIC_XX * LANES, scaled(1 / determinant, (yy, -xy, xx)))
                store_three(spare, OPACITY * LANES, (opacity, left, right))
                store(spare, X * LANES, column)
                store(spare, Y * LANES, row)
                store(spare, NEARNESS * LANES, nearness)
            store_three(spare, TOP * LANES, (where(shown, top, 0.0), where(shown, bottom, 0.0), z))
            for half in range(2):
                to = ((first + block - start) * COLUMNS + half) * LANES
                transpose(spare, half * LANES * LANES, LANES, splats, to, COLUMNS)


@kernel
def project_back(
    table: Array,
    pieces: Array,
    to_camera: Array,
    to_world: Array,
    lens: Optics,
    slots: Array,
    sums: Array,
    gradients: Array,
    facts: Array,
    wrenches: Array,
    spare: Array,
) -> None:
    """The chain rule, from the `sums` of splat i, which are the rows `slots[i]` to `slots[i + 1]`.

    A piece's row of `wrenches` gets the gradient by a twist of it in the camera's frame, and from column 8
    on the part of that torque which comes from the harmonics, since those do not turn with the camera.
    """
    zero = repeat(0.0)
    for piece in range(len(pieces)):
        start, stop, body, first = pieces[piece, 0], pieces[piece, 1], pieces[piece, 2], pieces[piece, 3]
        turn, shift = pose_of(to_camera, body)
        force = torque = shading = (zero, zero, zero)
        for block in range(start, stop):
            place = first + block - start
            at, to = block * table.shape[1] * LANES, place * table.shape[1] * LANES
            _gather(slots, sums, place * LANES, spare)
            seen, told = load(spare, SUM_SEEN * LANES) > 0, place * blocks.FACTS * LANES
            pull, blame = load(spare, SUM_PULL * LANES), load(spare, SUM_BLAME * LANES)
            store_three(facts, told + blocks.SEEN * LANES, (where(seen, 1.0, 0.0), pull, blame))
            if not any_of(seen):
                continue
            point, nearness, slopes, quat, (r0, r1, r2), u, v = _geometry(table, at, turn, shift, lens)
            xx, xy, yy, determinant, normal, area = covariance_of(u, v, lens)
            h, by_column, by_row = load_three(spare, SUM_H * LANES)
            hxx, hxy, hyy = load_three(spare, SUM_XX * LANES)
            by_u, by_v = mix(hxx, u, hxy, v), mix(hxy, u, hyy, v)
            if lens.antialiased:  # ln(opacity) has the term (ln(area) - ln(determinant)) / 2
                sharp, soft = h / area, -h / determinant
                by_u = plus(by_u, mix(sharp, cross(v, normal), soft, mix(yy, u, -xy, v)))
                by_v = plus(by_v, mix(sharp, cross(normal, u), soft, mix(-xy, u, xx, v)))
            by_scale = plus(times(by_u, u), times(by_v, v))
            g0, g1 = scaled(lens.fx * nearness, by_u), scaled(lens.fy * nearness, by_v)
            g2 = mix(-slopes[0], g0, -slopes[1], g1)
            spin = dot(r1, g2) - dot(r2, g1), dot(r2, g0) - dot(r0, g2), dot(r0, g1) - dot(r1, g0)

            across, down = point[0] * nearness, point[1] * nearness
            by_across = lens.fx * by_column - where(absolute(across - slopes[0]) < 1e-6, dot(g0, r2), 0.0)
            by_down = lens.fy * by_row - where(absolute(down - slopes[1]) < 1e-6, dot(g1, r2), 0.0)
            by_depth = by_scale[0] + by_scale[1] + by_scale[2] + nearness * load(spare, NEARNESS * LANES)
            push = scaled(nearness, (by_across, by_down, -(by_depth + by_across * across + by_down * down)))

            distance = sqrt(maximum(dot(point, point), _TINY))
            ray, world = scaled(1 / distance, point), pose_of(to_world, 0)[0]
            by_ray = _unturned(world, _colour_back(table, at, turned(world, ray), gradients, to, spare))
            sideways = mix(1 / distance, by_ray, -dot(by_ray, ray) / distance, ray)
            push = plus(push, sideways)

            store_three(gradients, to + MEAN * LANES, _unturned(turn, push))
            # A turn by the angles t changes a unit quaternion q by (0, t / 2) q.
            w, axis, shrink = quat
            own = scaled(2 * shrink, _unturned(turn, spin))
            store(gradients, to + QUAT * LANES, -dot(own, axis))
            store_three(gradients, to + (QUAT + 1) * LANES, plus(scaled(w, own), cross(own, axis)))
            store_three(gradients, to + SCALE * LANES, by_scale)
            store(gradients, to + LOGIT * LANES, h / (1 + exp(load(table, at + LOGIT * LANES))))
            centre = lens.fx * across + lens.cx, lens.fy * down + lens.cy, point[2]
            store_three(facts, told + blocks.COLUMN * LANES, centre)
            store(facts, told + blocks.DISTANCE * LANES, distance)
            force, torque = plus(force, push), plus(torque, plus(spin, cross(point, push)))
            shading = plus(shading, cross(point, sideways))
        store(wrenches, piece * COLUMNS, totals(force + torque))
        store(wrenches, piece * COLUMNS + LANES, totals(shading))


@helper
def _gather(slots: Array, sums: Array, first: int, spare: Array) -> None:
    """The sums of eight splats, each over its bands, as the first 16 x 8 values of `spare`."""
    for lane in range(LANES):
        low = high = repeat(0.0)
        for slot in range(slots[first + lane], slots[first + lane + 1]):
            low, high = low + load(sums, slot * COLUMNS), high + load(sums, slot * COLUMNS + LANES)
        store(spare, (LANES + lane) * COLUMNS, low)
        store(spare, (LANES + lane) * COLUMNS + LANES, high)
    for half in range(2):
        transpose(spare, (COLUMNS + half) * LANES, COLUMNS, spare, half * LANES * LANES, LANES)


@helper
def _geometry(table: Array, at: int, turn: Any, shift: Triple, lens: Optics) -> Any:
    """The mean in the camera's frame, 1 / z, the slopes of J, the quaternion, the rows r, U and V."""
    point = plus(turned(turn, load_three(table, at + MEAN * LANES)), shift)
    nearness = 1 / maximum(point[2], NEAR_M)
    across = clamped_slope(point[0] * nearness, lens.fx, lens.cx, lens.width)
    down = clamped_slope(point[1] * nearness, lens.fy, lens.cy, lens.height)
    w, axis = load(table, at + QUAT * LANES), load_three(table, at + (QUAT + 1) * LANES)
    shrink = 1 / sqrt(maximum(w * w + dot(axis, axis), _TINY))
    w, axis = w * shrink, scaled(shrink, axis)
    logs = load_three(table, at + SCALE * LANES)
    scales = exp(logs[0]), exp(logs[1]), exp(logs[2])
    r0, r1 = times(scales, _in_own_axes(w, axis, turn[0])), times(scales, _in_own_axes(w, axis, turn[1]))
    r2, fx, fy = times(scales, _in_own_axes(w, axis, turn[2])), lens.fx * nearness, lens.fy * nearness
    u, v = mix(fx, r0, -fx * across, r2), mix(fy, r1, -fy * down, r2)
    return point, nearness, (across, down), (w, axis, shrink), (r0, r1, r2), u, v


@helper
def covariance_of(u: Triple, v: Triple, lens: Optics) -> Any:
    """Its three entries and its determinant; then U x V, and the determinant without the blur."""
    xx, yy, normal, blur = dot(u, u), dot(v, v), cross(u, v), lens.blur_px2
    area = dot(normal, normal) + _TINY
    return xx + blur, dot(u, v), yy + blur, area + blur * (xx + yy + blur), normal, area


@helper
def _colour(table: Array, at: int, ray: Triple, spare: Array) -> Triple:
    """Before the clamp. It leaves the basis in `spare`, from row 16 on."""
    x, y, z = ray
    store_three(spare, COLUMNS * LANES, (repeat(SH_DC), -_C1 * y, _C1 * z))
    store_three(spare, (COLUMNS + 3) * LANES, (-_C1 * x, _C2 * x * y, -_C2 * y * z))
    store_three(spare, (COLUMNS + 6) * LANES, (_C20 * (3 * z * z - 1), -_C2 * x * z, _C22 * (x * x - y * y)))
    colour = repeat(0.5), repeat(0.5), repeat(0.5)
    for k in range((table.shape[1] - HARMONICS) // 3):
        own = load_three(table, at + (HARMONICS + 3 * k) * LANES)
        colour = plus(colour, scaled(load(spare, (COLUMNS + k) * LANES), own))
    return colour


@helper
def _colour_back(table: Array, at: int, ray: Triple, gradients: Array, to: int, spare: Array) -> Triple:
    """Write the gradients of the harmonics, and give that of the ray."""
    (red, green, blue), given = _colour(table, at, ray, spare), load_three(spare, RED * LANES)
    by_colour = _unclamped(red, given[0]), _unclamped(green, given[1]), _unclamped(blue, given[2])
    for k in range(9):
        column, place, by_basis = (HARMONICS + 3 * k) * LANES, (COLUMNS + k) * LANES, repeat(0.0)
        if HARMONICS + 3 * k < table.shape[1]:
            store_three(gradients, to + column, scaled(load(spare, place), by_colour))
            by_basis = dot(by_colour, load_three(table, at + column))
        store(spare, place, by_basis)
    x, y, z = ray
    _, b1, b2 = load_three(spare, COLUMNS * LANES)
    b3, b4, b5 = load_three(spare, (COLUMNS + 3) * LANES)
    b6, b7, b8 = load_three(spare, (COLUMNS + 6) * LANES)
    return (
        _C2 * (b4 * y - b7 * z + b8 * x) - _C1 * b3,
        _C2 * (b4 * x - b5 * z - b8 * y) - _C1 * b1,
        6 * _C20 * b6 * z - _C2 * (b5 * y + b7 * x) + _C1 * b2,
    )


@helper
def pose_of(poses: Array, index: int) -> Any:
    """The three rows of a rotation, and a shift."""
    rows = _row(poses, index, 0), _row(poses, index, 1), _row(poses, index, 2)
    return rows, (repeat(poses[index, 0, 3]), repeat(poses[index, 1, 3]), repeat(poses[index, 2, 3]))


@helper
def _row(poses: Array, index: int, row: int) -> Triple:
    return repeat(poses[index, row, 0]), repeat(poses[index, row, 1]), repeat(poses[index, row, 2])


@helper
def turned(rows: Any, vector: Triple) -> Triple:
    return dot(rows[0], vector), dot(rows[1], vector), dot(rows[2], vector)


@helper
def _unturned(rows: Any, vector: Triple) -> Triple:
    return plus(mix(vector[0], rows[0], vector[1], rows[1]), scaled(vector[2], rows[2]))


@helper
def _in_own_axes(w: Lanes, axis: Triple, vector: Triple) -> Triple:
    """R^T times a vector, for the unit quaternion (w, axis)."""
    once = cross(axis, vector)
    return plus(vector, mix(-2 * w, once, repeat(2.0), cross(axis, once)))


@helper
def clamped_slope(slope: Lanes, focal: float, centre: float, size: float) -> Lanes:
    margin = JACOBIAN_MARGIN * size
    return minimum(maximum(slope, (-margin - centre) / focal), (size + margin - centre) / focal)


@helper
def pixel_span(centre: Lanes, radius: Lanes, size: float) -> tuple[Lanes, Lanes]:
    """The first pixel whose centre is within the radius, and the one after the last."""
    return maximum(floor(centre - radius + 0.5), 0.0), minimum(size, floor(centre + radius + 0.5))


@helper
def _unit(value: Lanes) -> Lanes:
    return minimum(maximum(value, 0.0), 1.0)


@helper
def _unclamped(value: Lanes, gradient: Lanes) -> Lanes:
    return where((value >= 0) & (value <= 1), gradient, 0.0)
