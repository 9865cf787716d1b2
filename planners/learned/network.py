"""The network, which chooses a candidate path and then how to drive along it."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from odyssey_jax.geometry.frames import Values
from odyssey_jax.scene.types import Command
from planners.encoders import RouteAttention, SegmentEncoder
from planners.learned.features import (
    ACTOR_FEATURES,
    CANDIDATE_FEATURES,
    FIT_FEATURES,
    ROAD_FEATURES,
    ChoiceFeatures,
    ControlFeatures,
)
from planners.training.weights import Weights

CANDIDATE_WIDTH, TOKEN_WIDTH, WIDTH = 48, 16, 64
UNHINDERED_MPS2 = 3.0  # what an actor allows before the network has learned anything
SOFTNESS_MPS2 = 0.25  # of the minimum over what the road and each actor allow


class Network(nnx.Module):
    """The same for both kinds of guidance, but for the layers that read it."""

    def __init__(self, kind: str, rngs: nnx.Rngs) -> None:
        self.kind = kind
        self.encoder = (
            SegmentEncoder(TOKEN_WIDTH, frequencies=4, rngs=rngs)
            if kind == "route"
            else _CommandEncoder(TOKEN_WIDTH, rngs)
        )
        self.attention = RouteAttention(TOKEN_WIDTH, heads=1, hidden=2 * TOKEN_WIDTH, rngs=rngs)
        # The names of these layers are the keys of stored weights. `way` embeds a candidate.
        self.way = _Layers(CANDIDATE_FEATURES + FIT_FEATURES[kind], WIDTH, CANDIDATE_WIDTH, rngs)
        self.rivals = nnx.Linear(CANDIDATE_WIDTH, CANDIDATE_WIDTH, rngs=rngs)
        self.choice = _Layers(CANDIDATE_WIDTH, CANDIDATE_WIDTH, 1, rngs)
        self.road = _Layers(ROAD_FEATURES + CANDIDATE_WIDTH, 2 * WIDTH, WIDTH, rngs)
        self.actor = _Layers(ACTOR_FEATURES, WIDTH, WIDTH, rngs)
        self.setting = nnx.Linear(ROAD_FEATURES, WIDTH, rngs=rngs)
        self.allowance = _Layers(WIDTH, WIDTH // 2, 1, rngs)
        self.control = _Layers(2 * WIDTH, WIDTH, 2, rngs)

    def choose(
        self, choice: ChoiceFeatures
    ) -> tuple[Float[Array, " candidates"], Float[Array, "candidates width"]]:
        """A logit for each candidate, and what the network makes of that candidate."""
        guidance = choice.guidance
        candidates = self.way(jnp.concatenate([choice.candidates, guidance.fit], axis=1))
        guided = self.attention(candidates[:, :TOKEN_WIDTH], *self.encoder(guidance.rows, guidance.mask))
        candidates = jnp.concatenate([guided, candidates[:, TOKEN_WIDTH:]], axis=1)
        candidates = nnx.relu(candidates + self.rivals(_pooled(candidates, choice.exists))[None])
        return jnp.where(choice.exists, self.choice(candidates)[:, 0], -1e9), candidates

    def drive(self, candidate: Float[Array, " width"], control: ControlFeatures) -> tuple[Values, Values]:
        """The acceleration [m/s^2], and how far to keep to the left of the centreline [m].

        The acceleration is the least that the road or any one actor allows, so what is learned from one
        actor holds in a crowd.
        """
        road = nnx.relu(self.road(jnp.concatenate([control.road, candidate])))
        actors = nnx.relu(self.actor(control.actors) + self.setting(control.road)[None])
        free, aside = self.control(jnp.concatenate([road, _pooled(actors, control.present)]))
        allowed = jnp.where(control.present, UNHINDERED_MPS2 + 2 * self.allowance(actors)[:, 0], 1e3)
        accel = -SOFTNESS_MPS2 * jax.nn.logsumexp(-jnp.append(allowed, free) / SOFTNESS_MPS2)
        return accel, jnp.tanh(aside)


def initial_weights(kind: str, seed: int) -> Weights:
    """Those of an untrained network."""
    return _split(kind, jax.random.key(seed))[1]


def network_of(kind: str, weights: Weights) -> Network:
    """The network that has these weights."""
    return nnx.merge(blueprint(kind)[0], weights)


@functools.cache
def blueprint(kind: str) -> tuple[nnx.GraphDef, Weights]:
    """The network's structure, and the shapes of its weights."""
    return jax.eval_shape(lambda: _split(kind, jax.random.key(0)))


def _split(kind: str, key: Array) -> tuple[nnx.GraphDef, Weights]:
    structure, state = nnx.split(Network(kind, nnx.Rngs(key)))
    return structure, nnx.to_pure_dict(state)


class _Layers(nnx.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Linear(inputs, hidden, rngs=rngs)
        self.second = nnx.Linear(hidden, outputs, rngs=rngs)

    def __call__(self, rows: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        return self.second(nnx.relu(self.first(rows)))


class _CommandEncoder(nnx.Module):
    """The command as one token."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Linear(len(Command), width, rngs=rngs)

    def __call__(
        self, command: Float[Array, "1 4"], mask: Bool[Array, "1"]
    ) -> tuple[Float[Array, "1 width"], Bool[Array, "1"]]:
        return self.embedding(command), mask


def _pooled(rows: Float[Array, "rows width"], mask: Bool[Array, " rows"]) -> Float[Array, " width"]:
    return jnp.max(jnp.where(mask[:, None], nnx.relu(rows), 0.0), axis=0)
