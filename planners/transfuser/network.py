"""LTF, as NAVSIM (arXiv 2406.15349) has it, and DiffusionDrive, which differs only in the head that plans.

A backbone gives bird's-eye features. A transformer decoder reads them and the ego's status, with one query
for the plan and the others for vehicles. With the route there is no command, and `RouteAttention` lets LTF's
plan query, or DiffusionDrive's anchors, read the route's tokens in every layer.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from odyssey_jax.scene.types import Command
from planners.encoders import RouteAttention, SegmentEncoder
from planners.training.weights import Weights
from planners.transfuser import motion
from planners.transfuser.config import POSES, Config
from planners.transfuser.diffusion import Context, DiffusionHead, Modes, RouteTokens, published_poses
from planners.transfuser.fusion import FusionBackbone
from planners.transfuser.layers import Attention, Inputs, Mlp, NormedLinear, convolution, enlarged, layer_norm
from planners.transfuser.lifting import LiftingBackbone

BOX_RANGE_M = 32.0
# The published map has the first seven.
CLASSES = (
    "background",
    "road",
    "crosswalks",
    "lanes",
    "objects",
    "vehicles",
    "pedestrians_and_bicycles",
    "stop",
)
SPEED_UNIT_MPS, SPEED_NOISE_MPS = 4.0, 0.4
_ROUTE_UNITS = np.array([[20, 20, 1, 1, 1]], np.float32)
_ROUTE_METRES = np.array([0, 2, 4, 6, 9, 12, 15, 18, 22, 26, 31, 37, 44, 52, 62, 75, 90, 110])
_CELL_SUMMARY = 12  # channels


class Prediction(NamedTuple):
    """All that a network says of one sample."""

    modes: list[Modes]  # of each layer of the head
    boxes: Float[Array, "agents 5"]  # x, y, heading, length and width of vehicles
    box_logits: Float[Array, " agents"]
    semantics: Float[Array, "rows columns classes"]  # logits, on the backbone's `semantic_grid`

    @property
    def plan(self) -> Float[Array, "8 3"]:
        """The last layer's best."""
        return self.modes[-1].poses[jnp.argmax(self.modes[-1].logits)]


class Network(nnx.Module):
    """For one sample. `vmap` adds the batch."""

    def __init__(self, config: Config, diffusion: bool, routed: bool, rngs: nnx.Rngs) -> None:
        width, fine, self.lifted = config.width, config.channels[0], config.lifted
        self.backbone = LiftingBackbone(config, rngs) if config.lifted else FusionBackbone(config, rngs)
        self.downscale = nnx.Linear(config.channels[-1], width, rngs=rngs)
        self.status = nnx.Linear(
            (1 if config.lifted else 4) + (0 if routed else len(Command)), width, rngs=rngs
        )
        self.places = nnx.Param(jnp.zeros((self.backbone.coarse_cells + 1, width)))
        self.queries = nnx.Param(jnp.zeros((1 + config.agents, width)))
        self.overview = _Overview(config, routed, rngs) if config.lifted else None
        self.route = SegmentEncoder(width, frequencies=config.frequencies, rngs=rngs) if routed else None
        self.decoder = nnx.List(
            [_Layer(config, routed and not diffusion, rngs) for _ in range(config.layers)]
        )
        self.box, self.box_score = Mlp(width, config.hidden, 5, rngs=rngs), nnx.Linear(width, 1, rngs=rngs)
        self.semantic_hidden = convolution(fine, fine, 1 if config.lifted else 3, rngs)
        self.semantic_out = nnx.Linear(fine, len(CLASSES) - (not config.lifted), rngs=rngs)
        self.plan = None if diffusion else Mlp(width, config.hidden, 3 * POSES, rngs=rngs)
        self.denoiser = DiffusionHead(config, routed, rngs) if diffusion else None
        self.bev = NormedLinear(width + fine, width, rngs) if diffusion and not config.lifted else None

    def __call__(self, inputs: Inputs, key: PRNGKeyArray, *, training: bool = False) -> Prediction:
        if inputs.route is not None and inputs.route_mask is not None:
            inputs = inputs._replace(route=jnp.where(inputs.route_mask[:, None], inputs.route, 0.0))
        status_key, head_key = jax.random.split(key)
        status, route = self._status(inputs, status_key if training else None), self._route_tokens(inputs)
        coarse, fine = self.backbone(inputs)
        cells = coarse.reshape(-1, coarse.shape[-1])
        memory = jnp.vstack([self.downscale(cells), self.status(status)[None]]) + self.places[...]
        queries = self.queries[...]
        if self.overview is not None:
            queries = jnp.vstack([queries[:1] + self.overview(cells, status, inputs)[None], queries[1:]])
        for layer in self.decoder:
            queries = layer(queries, memory, route)
        ego, agents, velocity = queries[:1], queries[1:], inputs.velocity

        if self.denoiser is not None:
            bev = fine
            if self.bev is not None:
                tokens = enlarged(memory[:-1].reshape(*coarse.shape[:2], -1), *fine.shape[:2])
                bev = self.bev(jnp.concatenate([tokens, fine], axis=-1))
            context = Context(ego, agents, bev, self.backbone.fine_grid, route, velocity)
            modes = self.denoiser(context, head_key, training)
        else:
            assert self.plan is not None
            outputs = self.plan(ego)
            poses = motion.poses_of(outputs[0], velocity)[None] if self.lifted else published_poses(outputs)
            modes = [Modes(poses, jnp.zeros(1), outputs)]

        boxes = self.box(agents)
        bounded = jnp.tanh(boxes[:, :3]) * np.array([[BOX_RANGE_M, BOX_RANGE_M, np.pi]], np.float32)
        semantics = self.semantic_out(nnx.relu(self.semantic_hidden(fine)))
        semantics = enlarged(semantics, *map(len, self.backbone.semantic_grid))
        return Prediction(modes, jnp.hstack([bounded, boxes[:, 3:]]), self.box_score(agents)[:, 0], semantics)

    def _status(self, inputs: Inputs, noise_key: PRNGKeyArray | None) -> Float[Array, " status"]:
        """The small network gets only the speed, and in training a blurred one.

        The acceleration, the yaw rate and the first centimetres a second give away what the teacher has
        already decided. A network that copies them fits well, and then neither pulls away nor stops.
        """
        if self.lifted:
            blur = 0.0 if noise_key is None else SPEED_NOISE_MPS * jax.random.normal(noise_key)
            status = (inputs.velocity[:1] + blur) / SPEED_UNIT_MPS - 1
        else:
            status = jnp.concatenate([inputs.velocity, inputs.acceleration])
        return jnp.concatenate([inputs.command, status]) if self.route is None else status

    def _route_tokens(self, inputs: Inputs) -> RouteTokens | None:
        if self.route is None:
            return None
        assert inputs.route is not None and inputs.route_mask is not None
        return self.route(inputs.route / _ROUTE_UNITS if self.lifted else inputs.route, inputs.route_mask)


class _Layer(nnx.Module):
    """A post-norm decoder layer, in which only the first query reads the route."""

    def __init__(self, config: Config, routed: bool, rngs: nnx.Rngs) -> None:
        width = config.width
        self.own, self.memory = (Attention(width, config.heads, rngs) for _ in range(2))
        self.route = (
            RouteAttention(width, heads=config.heads, hidden=config.hidden, rngs=rngs) if routed else None
        )
        self.forward = Mlp(width, config.hidden, width, rngs=rngs)
        self.own_norm, self.memory_norm, self.forward_norm = (layer_norm(width, rngs) for _ in range(3))

    def __call__(
        self,
        queries: Float[Array, "queries width"],
        memory: Float[Array, "tokens width"],
        route: RouteTokens | None,
    ) -> Float[Array, "queries width"]:
        queries = self.own_norm(queries + self.own(queries, queries))
        queries = self.memory_norm(queries + self.memory(queries, memory))
        if self.route is not None and route is not None:
            queries = jnp.vstack([self.route(queries[:1], *route), queries[1:]])
        return self.forward_norm(queries + self.forward(queries))


class _Overview(nnx.Module):
    """Starts the small network's plan query from all cells and the route at once. Attention learns slowly."""

    def __init__(self, config: Config, routed: bool, rngs: nnx.Rngs) -> None:
        self.cell = nnx.Linear(config.channels[-1], _CELL_SUMMARY, rngs=rngs)
        self.cells = nnx.Linear(LiftingBackbone.coarse_cells * _CELL_SUMMARY, config.hidden, rngs=rngs)
        self.status = nnx.Linear(1 if routed else 1 + len(Command), config.hidden, rngs=rngs)
        self.route = nnx.Linear(4 * len(_ROUTE_METRES), config.hidden, rngs=rngs) if routed else None
        self.out = Mlp(config.hidden, config.hidden, config.width, rngs=rngs)

    def __call__(
        self, cells: Float[Array, "cells channels"], status: Float[Array, " status"], inputs: Inputs
    ) -> Float[Array, " width"]:
        hidden = self.cells(nnx.relu(self.cell(cells)).ravel()) / 2 + self.status(status)
        if self.route is not None and inputs.route is not None and inputs.route_mask is not None:
            hidden += self.route(_route_shape(inputs.route, inputs.route_mask))
        return self.out(nnx.relu(hidden))


def _route_shape(route: Float[Array, "120 5"], mask: Bool[Array, "120"]) -> Float[Array, " features"]:
    """How some points differ from a route straight ahead, in units that grow with their distance.

    Beyond its end the route counts as straight, so the end is no reason to stop.
    """
    x, y, cos, sin, _ = route[_ROUTE_METRES].T
    unit = (2 + 0.2 * _ROUTE_METRES).astype(np.float32)
    features = jnp.stack([(x - _ROUTE_METRES) / unit, y / unit, 2 * (1 - cos), jnp.arcsinh(6 * sin)])
    return jnp.where(mask[None, _ROUTE_METRES], features, 0.0).ravel()


@functools.cache
def blueprint(config: Config, diffusion: bool, routed: bool) -> tuple[nnx.GraphDef, Weights, Weights]:
    """The network's structure, and the shapes of its weights and of its buffers, which are not trained."""
    network = nnx.eval_shape(lambda: Network(config, diffusion, routed, nnx.Rngs(0)))
    structure, *states = nnx.split(network, nnx.Param, ...)
    weights, buffers = map(nnx.to_pure_dict, states)
    return structure, weights, buffers


def initial_values(shapes: Weights, seed: int) -> Weights:
    """Untrained weights or buffers. NumPy draws them, since JAX would compile a program for each shape."""
    rng = np.random.default_rng(seed)

    def drawn(where: tuple, leaf: jax.ShapeDtypeStruct) -> Array:
        name = jax.tree_util.keystr(where, simple=True, separator=".")
        if name.endswith(("scale", "var", "bias", "mean", "gate.kernel")):
            values = np.full(leaf.shape, name.endswith(("scale", "var")))
        elif name.endswith("kernel"):
            # Residual branches start weak, and so does a plan's last layer.
            weak = name.endswith(("across.kernel", "second.conv.kernel", "modulation.kernel"))
            last = "plan." in name and leaf.shape[-1] == 3 * POSES
            gain = 0.05 if last else 0.3 if weak else 1.0
            values = rng.normal(0, gain / np.sqrt(np.prod(leaf.shape[:-1])), leaf.shape)
        else:
            values = rng.normal(0, 0.02 if name.startswith(("backbone", "route")) else 0.5, leaf.shape)
        return jax.device_put(values.astype(np.float32))

    return jax.tree.map_with_path(drawn, shapes)
