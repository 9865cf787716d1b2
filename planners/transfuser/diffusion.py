"""The head of DiffusionDrive (arXiv 2411.15139, sections 3.3 and 3.4): truncated diffusion from anchors.

With a_t as the product of the first t + 1 values of 1 - beta, an anchor x is noised to

    x_t = sqrt(a_t) x + sqrt(1 - a_t) noise

A cascade of layers turns each into a plan and a score. Training draws t below 50. Driving noises to t = 8 and
denoises at 10 and at 0, with one DDIM step, from 10 to 9, between them. Those numbers are the public code's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from numpy.typing import ArrayLike
from scipy.cluster.vq import kmeans, vq

from odyssey_jax.errors import InputError
from planners.encoders import RouteAttention
from planners.transfuser import motion
from planners.transfuser.config import POSES, Config
from planners.transfuser.layers import Attention, Grid, Mlp, NormedLinear, convolution, layer_norm

Paths = Float[Array, "modes 8 2"]
RouteTokens = tuple[Float[Array, "24 width"], Bool[Array, "24"]]

TRAINING_STEPS, NOISED_STEP, DENOISING_STEPS = 50, 8, (10, 0)
_BETAS = np.linspace(1e-4**0.5, 0.02**0.5, 1000, dtype=np.float32) ** 2
_KEPT = np.cumprod(1 - _BETAS[:TRAINING_STEPS], dtype=np.float64).astype(np.float32)  # a_t
_SIGNAL, _NOISE = np.sqrt(_KEPT), np.sqrt(1 - _KEPT)
_LEAST_M, _SPAN_M = np.array(
    [[[[-1.2, -20]]], [[[56.9, 46]]]], np.float32
)  # of x and y, which become -1 to 1
_SINES = 16  # frequencies for each coordinate
_MOST_CLUSTERED = 10_000


class Modes(NamedTuple):
    """The plans that a layer proposes. LTF has one."""

    poses: Float[Array, "modes 8 3"]
    logits: Float[Array, " modes"]
    outputs: Float[Array, "modes 24"]  # of the last linear layer


class Context(NamedTuple):
    """What the anchors read."""

    ego: Float[Array, "1 width"]
    agents: Float[Array, "agents width"]
    bev: Float[Array, "rows columns channels"]
    grid: Grid
    route: RouteTokens | None
    velocity: Float[Array, "2"]


class DiffusionHead(nnx.Module):
    """Its anchors are no parameters, so training leaves them alone."""

    def __init__(self, config: Config, routed: bool, rngs: nnx.Rngs) -> None:
        width, self.lifted = config.width, config.lifted
        self.anchors = nnx.Variable(jnp.zeros((config.anchors, POSES, 2)))
        self.embed = NormedLinear(2 * POSES * (1 if config.lifted else 2 * _SINES), width, rngs)
        self.embed_out = nnx.Linear(width, width, rngs=rngs)
        self.time_in, self.time_out = (
            nnx.Linear(width, 4 * width, rngs=rngs),
            nnx.Linear(4 * width, width, rngs=rngs),
        )
        self.layers = nnx.List([_Layer(config, routed, rngs) for _ in range(config.denoiser_layers)])

    def __call__(self, context: Context, key: PRNGKeyArray, training: bool) -> list[Modes]:
        """Each layer's proposals: in training at a random step, and otherwise at the last."""
        step_key, noise_key = jax.random.split(key)
        step = jax.random.randint(step_key, (), 0, TRAINING_STEPS) if training else None
        return self.from_noise(context, jax.random.normal(noise_key, self.anchors.shape), step)

    def from_noise(self, context: Context, noise: Paths, step: Int[Array, ""] | None) -> list[Modes]:
        """The same, with the random numbers given."""
        level = NOISED_STEP if step is None else step
        sample = (
            jnp.asarray(_SIGNAL)[level] * _normalised(self.anchors[...]) + jnp.asarray(_NOISE)[level] * noise
        )
        if step is not None:
            return self._denoised(context, sample, step)
        first, last = DENOISING_STEPS
        guess = _normalised(self._denoised(context, sample, jnp.array(first))[-1].poses[..., :2])
        left = (sample - _SIGNAL[first] * guess) / _NOISE[first]
        sample = _SIGNAL[first - 1] * jnp.clip(guess, -1, 1) + _NOISE[first - 1] * left
        return self._denoised(context, sample, jnp.array(last))

    def _denoised(self, context: Context, sample: Paths, step: Int[Array, ""]) -> list[Modes]:
        paths = (jnp.clip(sample, -1, 1) + 1) / 2 * _SPAN_M + _LEAST_M
        queries = self.embed_out(
            self.embed((2 * sample if self.lifted else _sines(paths)).reshape(len(paths), -1))
        )
        half = queries.shape[1] // 2
        phase = step * np.exp(-np.log(1e4) * np.arange(half) / (half - 1)).astype(np.float32)
        time = self.time_out(jax.nn.mish(self.time_in(jnp.concatenate([jnp.sin(phase), jnp.cos(phase)]))))
        proposals = []
        for layer in self.layers:  # each starts from the same queries, and from the paths of the one before
            proposals.append(layer(queries, paths, time, context))
            paths = lax.stop_gradient(proposals[-1].poses[..., :2])
        return proposals


class _Layer(nnx.Module):
    def __init__(self, config: Config, routed: bool, rngs: nnx.Rngs) -> None:
        width, self.lifted = config.width, config.lifted
        channels, size = (config.channels[0], 1) if config.lifted else (width, 3)
        self.bev_value = convolution(channels, width, size, rngs)
        self.bev_shares, self.bev_out = (
            nnx.Linear(width, POSES, rngs=rngs),
            nnx.Linear(width, width, rngs=rngs),
        )
        self.agents, self.ego = (Attention(width, config.heads, rngs) for _ in range(2))
        self.agents_norm, self.ego_norm, self.forward_norm = (layer_norm(width, rngs) for _ in range(3))
        self.route = (
            RouteAttention(width, heads=config.heads, hidden=config.hidden, rngs=rngs) if routed else None
        )
        self.forward = Mlp(width, config.hidden, width, rngs=rngs)
        self.modulation = nnx.Linear(width, 2 * width, rngs=rngs)
        self.score_first, self.score_second = (NormedLinear(width, width, rngs) for _ in range(2))
        self.score_out = nnx.Linear(width, 1, rngs=rngs)
        self.plan = Mlp(width, width, width, 3 * POSES, rngs=rngs)

    def __call__(
        self,
        queries: Float[Array, "modes width"],
        paths: Paths,
        time: Float[Array, " width"],
        context: Context,
    ) -> Modes:
        shares = jax.nn.softmax(self.bev_shares(queries))
        if self.lifted:  # there are far fewer paths than cells
            read = nnx.relu(self.bev_value(along_paths(context.bev, context.grid, paths, shares)))
        else:
            read = along_paths(nnx.relu(self.bev_value(context.bev)), context.grid, paths, shares)
        queries += self.bev_out(read)
        queries = self.agents_norm(queries + self.agents(queries, context.agents))
        queries = self.ego_norm(queries + self.ego(queries, context.ego))
        if self.route is not None and context.route is not None:
            queries = self.route(queries, *context.route)
        scale, shift = jnp.split(self.modulation(jax.nn.mish(time))[None], 2, axis=1)
        queries = (
            self.forward_norm(self.forward(queries)) * (1 + scale) + shift
        )  # published without a residual
        logits, outputs = (
            self.score_out(self.score_second(self.score_first(queries)))[:, 0],
            self.plan(queries),
        )
        if self.lifted:
            return Modes(jax.vmap(motion.poses_of, (0, None))(outputs, context.velocity), logits, outputs)
        return Modes(published_poses(outputs).at[..., :2].add(paths), logits, outputs)


def published_poses(outputs: Float[Array, "modes 24"]) -> Float[Array, "modes 8 3"]:
    """Positions in metres, and headings as pi tanh."""
    poses = outputs.reshape(-1, POSES, 3)
    return poses.at[..., 2].set(jnp.pi * jnp.tanh(poses[..., 2]))


def along_paths(
    values: Float[Array, "rows columns width"], grid: Grid, paths: Paths, shares: Float[Array, "modes 8"]
) -> Float[Array, "modes width"]:
    """The weighted sum of a map's bilinear samples on each path. Beyond the map are zeros."""

    def nearness(places: Float[Array, "modes 8"], centres: np.ndarray) -> Float[Array, "modes 8 cells"]:
        gaps = np.pad(np.diff(centres), 1, "edge").astype(np.float32)[None, None]
        beyond = places[..., None] - centres.astype(np.float32)[None, None]
        return nnx.relu(1 - jnp.maximum(beyond / gaps[..., 1:], -beyond / gaps[..., :-1]))

    rows, columns = nearness(paths[..., 0], grid.x), nearness(paths[..., 1], grid.y)
    return jnp.einsum("mrc,rcw->mw", jnp.einsum("mpr,mpc->mrc", rows * shares[..., None], columns), values)


def _normalised(paths: Paths) -> Paths:
    return 2 * (paths - _LEAST_M) / _SPAN_M - 1


def _sines(paths: Paths) -> Float[Array, "modes 8 2 16 2"]:
    """Of y and then of x."""
    periods = (1e4 ** (np.arange(_SINES) / _SINES)).astype(np.float32)
    phase = 2 * jnp.pi * paths[..., ::-1, None] / periods[None, None, None]
    return jnp.stack([jnp.sin(phase), jnp.cos(phase)], axis=-1)


def cluster_anchors(plans: ArrayLike, count: int, seed: int = 0) -> Float[np.ndarray, "count 8 2"]:
    """The k-means centres of recorded plans and their mirror images, shortest first."""
    given, rng = np.asarray(plans, np.float64), np.random.default_rng(seed)
    if given.shape[1:] != (POSES, 3) or not np.isfinite(given).all():
        raise InputError(f"anchors come from finite plans of the shape (rows, {POSES}, 3), not {given.shape}")
    paths = rng.permutation(np.concatenate([given[..., :2], given[..., :2] * (1, -1)]))[:_MOST_CLUSTERED]
    rows = paths.reshape(len(paths), 2 * POSES)
    if (different := len(np.unique(rows, axis=0))) < count:
        raise InputError(f"{count} anchors need as many different plans, and there are only {different}")
    centres = kmeans(rows, count, iter=4, thresh=1e-3, seed=rng)[0]
    while len(centres) < count:  # it drops empty clusters, so the worst served plans stand in for them
        centres = np.vstack([centres, rows[vq(rows, centres)[1].argmax()]])
    return centres[np.argsort(np.linalg.norm(centres, axis=1))].reshape(count, POSES, 2).astype(np.float32)
