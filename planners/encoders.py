"""How the planners of Odyssey (arXiv 2610.06469) take in the SD route: as tokens, as one token, or in words.

Each takes one episode's `route` and `route_mask`. A row of the route is x, y, dx, dy [m] and a heading [rad]
in the ego's rear-axle frame, and rows are 1 m apart. The networks are Flax modules, and `vmap` adds the
batch. They describe a point by f = (x - x0, y - y0, dx, dy, cos heading, sin heading), where (x0, y0) is the
first point. A pose is embedded by Fourier features: each z of x, y and heading gives cos(2 pi w z),
sin(2 pi w z) and z itself, for learned frequencies w. Then

    token_i = LayerNorm(max over the 5 points of segment i of Linear(f) + Fourier(first pose) + order_i)

and `RouteAttention` lets the queries q of a decoder read the tokens, through the gates G1 and G2:

    q += G1(Attention(LayerNorm(q), tokens))
    q += G2(FeedForward(LayerNorm(q)))

`navigation_sentence` is for planners that take a prompt. It runs on the host, and its angles are in degrees.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from odyssey_jax.errors import InputError
from odyssey_jax.geometry.polyline import arc_lengths
from odyssey_jax.inputs.route import ROUTE_POINTS

GROUP_POINTS = 5
TOKENS = ROUTE_POINTS // GROUP_POINTS
_POINT_FEATURES = 6
_POSE = (0, 1, 4)  # the columns of x, y and heading
_SMALL = nnx.initializers.normal(0.02)

FOLLOW = "follow the road"
MIN_POINTS, MIN_LENGTH_M = 10, 10.0
SMOOTHING_POINTS = 7
BENDING_DEG_PER_M = 1.0
MERGE_M = 8  # bends to one side that are nearer than this are one bend
MEASURED_M = 40  # of a bend count towards its angle
BEND_DEG, TURN_DEG = 15.0, 35.0
JOG_M, JOG_DEG = 25, 20.0  # opposite bends this near, which leave less than this angle, cancel
NOW_M = 5


class SegmentEncoder(nnx.Module):
    """A token for every 5 m of the route: the shape of its points, its pose and its place in the order.

    >>> encoder = SegmentEncoder(16, rngs=nnx.Rngs(0))
    >>> tokens, valid = encoder(jnp.zeros((120, 5)), jnp.arange(120) < 12)
    >>> tokens.shape, int(valid.sum())
    ((24, 16), 3)
    """

    def __init__(self, width: int, *, frequencies: int = 64, rngs: nnx.Rngs) -> None:
        self.point = nnx.Linear(_POINT_FEATURES, width, rngs=rngs)
        self.pose = _Fourier(width, frequencies, rngs)
        self.order = nnx.Param(_SMALL(rngs.params(), (TOKENS, width)))
        self.norm = _layer_norm(width, rngs)

    def __call__(
        self, route: Float[Array, "120 5"], mask: Bool[Array, "120"]
    ) -> tuple[Float[Array, "24 width"], Bool[Array, "24"]]:
        """The tokens, and which of them have a valid point."""
        route = jnp.where(mask[:, None], route, 0.0)
        points = jnp.where(mask[:, None], self.point(_point_features(route)), -jnp.inf)
        valid = jnp.any(mask.reshape(TOKENS, GROUP_POINTS), axis=1)
        shape = jnp.max(points.reshape(TOKENS, GROUP_POINTS, -1), axis=1)
        tokens = jnp.where(valid[:, None], shape + self.pose(route[::GROUP_POINTS, _POSE]), 0.0)
        return self.norm(tokens + self.order[...]), valid


class RouteAttention(nnx.Module):
    """Lets a decoder's queries read the route's tokens.

    Its two gates start at zero, so it can be added to a trained model without changing what that does.
    A learned "no route" token is always visible, so an empty route is no special case.

    >>> attention, queries = RouteAttention(16, rngs=nnx.Rngs(0)), jnp.ones((3, 16))
    >>> bool((attention(queries, jnp.ones((24, 16)), jnp.ones(24, bool)) == queries).all())
    True
    """

    def __init__(self, width: int, *, heads: int = 8, hidden: int | None = None, rngs: nnx.Rngs) -> None:
        if heads < 1 or width % heads:
            raise InputError(f"a width of {width} cannot be shared among {heads} heads")
        hidden = hidden or 4 * width
        self.heads = heads
        self.no_route = nnx.Param(_SMALL(rngs.params(), (1, width)))
        self.query, self.key, self.value, self.out = (nnx.Linear(width, width, rngs=rngs) for _ in range(4))
        self.expand, self.reduce = nnx.Linear(width, hidden, rngs=rngs), nnx.Linear(hidden, width, rngs=rngs)
        self.attention_norm, self.forward_norm = _layer_norm(width, rngs), _layer_norm(width, rngs)
        self.attention_gate, self.forward_gate = (
            nnx.Linear(width, width, kernel_init=nnx.initializers.zeros, rngs=rngs) for _ in range(2)
        )

    def __call__(
        self,
        queries: Float[Array, "queries width"],
        tokens: Float[Array, "tokens width"],
        valid: Bool[Array, " tokens"],
    ) -> Float[Array, "queries width"]:
        memory = jnp.concatenate([self.no_route[...], tokens])
        visible = jnp.concatenate([jnp.ones(1, bool), valid])
        query, key, value = (
            rows.reshape(len(rows), self.heads, -1)
            for rows in (self.query(self.attention_norm(queries)), self.key(memory), self.value(memory))
        )
        logits = jnp.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(visible[None, None], logits, -jnp.inf))
        read = jnp.einsum("hqk,khd->qhd", weights, value).reshape(queries.shape)
        queries += self.attention_gate(self.out(read))
        return queries + self.forward_gate(self.reduce(nnx.relu(self.expand(self.forward_norm(queries)))))


class SingleTokenEncoder(nnx.Module):
    """The whole route as one token, to be added to the embedding of the ego's status. No route gives zero.

    >>> token = SingleTokenEncoder(16, rngs=nnx.Rngs(0))(jnp.ones((120, 5)), jnp.zeros(120, bool))
    >>> token.shape, bool(token.any())
    ((16,), False)
    """

    def __init__(self, width: int, *, frequencies: int = 64, rngs: nnx.Rngs) -> None:
        self.local = _Block(_POINT_FEATURES, 128, 256, rngs)
        self.joint = _Block(512, 256, width, rngs)
        self.pose = _Fourier(width, frequencies, rngs)

    def __call__(self, route: Float[Array, "120 5"], mask: Bool[Array, "120"]) -> Float[Array, " width"]:
        # Invalid points are zeros that take part in both maxima, as in the benchmark's own encoder.
        route = jnp.where(mask[:, None], route, 0.0)
        local = jnp.where(mask[:, None], self.local(_point_features(route)), 0.0)
        whole = jnp.broadcast_to(jnp.max(local, axis=0), local.shape)
        joint = jnp.where(mask[:, None], self.joint(jnp.concatenate([local, whole], axis=1)), 0.0)
        return jnp.where(jnp.any(mask), jnp.max(joint, axis=0) + self.pose(route[:1, _POSE])[0], 0.0)


class _Block(nnx.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.first, self.norm = nnx.Linear(inputs, hidden, rngs=rngs), _layer_norm(hidden, rngs)
        self.second = nnx.Linear(hidden, outputs, rngs=rngs)

    def __call__(self, rows: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        return self.second(nnx.relu(self.norm(self.first(rows))))


class _Fourier(nnx.Module):
    """Each of x, y and heading has its own learned frequencies and its own network."""

    def __init__(self, width: int, frequencies: int, rngs: nnx.Rngs) -> None:
        self.frequencies = nnx.Param(_SMALL(rngs.params(), (len(_POSE), frequencies)))
        self.blocks = nnx.List([_Block(2 * frequencies + 1, width, width, rngs) for _ in _POSE])
        self.norm, self.out = _layer_norm(width, rngs), nnx.Linear(width, width, rngs=rngs)

    def __call__(self, poses: Float[Array, "rows 3"]) -> Float[Array, "rows width"]:
        parts = []
        for column, block in enumerate(self.blocks):
            value = poses[:, column, None]
            phase = value * self.frequencies[...][None, column] * (2 * jnp.pi)  # rounds as the release does
            parts.append(block(jnp.concatenate([jnp.cos(phase), jnp.sin(phase), value], axis=1)))
        return self.out(nnx.relu(self.norm(sum(parts[1:], parts[0]))))


def _layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)  # PyTorch's, in which the originals are written


def _point_features(route: Float[Array, "120 5"]) -> Float[Array, "120 6"]:
    heading = route[:, 4:]
    columns = route[:, :2] - route[:1, :2], route[:, 2:4], jnp.cos(heading), jnp.sin(heading)
    return jnp.concatenate(columns, axis=1)


class _Bend(NamedTuple):
    start_m: int
    end_m: int
    angle: float  # left is positive


def navigation_sentence(route: ArrayLike, mask: ArrayLike) -> str | None:
    """The next two turns of an observation's route. None if too little is left: use the driving command.

    >>> metres = np.arange(120.0)
    >>> corner = np.column_stack([np.minimum(metres, 35), np.maximum(metres - 35, 0)])
    >>> navigation_sentence(corner, metres < 119)
    'turn left in 30 m, then follow the road'
    """
    rows, valid = np.asarray(route, float), np.asarray(mask, bool)
    if rows.ndim != 2 or rows.shape[1] < 2 or valid.shape != rows.shape[:1]:
        raise InputError(
            f"a route is rows that begin with x and y, and its mask has a flag for each; "
            f"these have the shapes {rows.shape} and {valid.shape}"
        )
    points = rows[valid, :2]
    if not np.isfinite(points).all():
        raise InputError("the route has a valid point that is not finite")
    if len(points) < MIN_POINTS or not valid[: len(points)].all() or arc_lengths(points)[-1] < MIN_LENGTH_M:
        return None
    turns = [bend for bend in _without_jogs(_bends(_directions(points))) if abs(bend.angle) >= TURN_DEG]
    if not turns:
        return FOLLOW
    first, then = [*("turn left" if turn.angle > 0 else "turn right" for turn in turns), FOLLOW][:2]
    ahead = turns[0].start_m
    unit = 5 if ahead < 50 else 10
    when = "now" if ahead < NOW_M else f"in {unit * round(ahead / unit)} m"
    return f"{first} {when}, then {then}"


def _directions(points: Float[np.ndarray, "points 2"]) -> Float[np.ndarray, " metres"]:
    """Of each metre. The first three lead from the ego's own heading into the route's."""
    arc = arc_lengths(points)
    x, y = (np.interp(np.arange(arc[-1]), arc, column) for column in points.T)
    if len(x) > 2 * SMOOTHING_POINTS:
        mean = np.full(SMOOTHING_POINTS, 1 / SMOOTHING_POINTS)
        x, y = (np.convolve(np.pad(one, SMOOTHING_POINTS // 2, "edge"), mean, "valid") for one in (x, y))
    direction = np.degrees(np.unwrap(np.arctan2(np.diff(y), np.diff(x))))
    direction -= 360 * np.round(direction[3] / 360)
    direction[:3] = direction[3] * np.arange(3) / 3
    return direction


def _bends(direction: Float[np.ndarray, " metres"]) -> list[_Bend]:
    rate = np.gradient(direction)
    runs: list[list[int]] = []
    for metre in np.flatnonzero(np.abs(rate) > BENDING_DEG_PER_M).tolist():
        if runs and rate[metre] * rate[runs[-1][1]] > 0 and metre - runs[-1][1] < MERGE_M:
            runs[-1][1] = metre
        else:
            runs.append([metre, metre])
    widened = [(max(first - 1, 0), min(last + 1, len(direction) - 1)) for first, last in runs]
    bends = [_Bend(a, b, direction[min(b, a + MEASURED_M)] - direction[a]) for a, b in widened]
    return [bend for bend in bends if abs(bend.angle) >= BEND_DEG]


def _without_jogs(bends: list[_Bend]) -> list[_Bend]:
    if len(bends) < 2:
        return bends
    first, second = bends[:2]
    near = second.start_m - first.end_m < JOG_M
    if near and first.angle * second.angle < 0 and abs(first.angle + second.angle) < JOG_DEG:
        return _without_jogs(bends[2:])
    return [first, *_without_jogs(bends[1:])]
