"""Imitation learning: the expert's actions as labels, the loss against them, and gradient steps on it.

With p as the network's softmax over the candidates, the loss of one sample is

    -log(sum of p over the acceptable candidates) + w * huber(acceleration error) + v * huber(offset error)

The acceleration [m/s^2] has a range as its label, and w is larger where the network brakes too little. The
offset is to the left of the centreline [m], and v is larger where the expert moves aside.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.frames import Values, norm
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.inputs.route import ROUTE_POINTS
from odyssey_jax.loops import take
from odyssey_jax.rules import DT
from planners.expert.paths import LANES
from planners.expert.planner import Choice
from planners.expert.speeds import (
    COMFORT_BRAKING_MPS2,
    COMFORT_JERK_MPS3,
    CREEPING,
    FLICKER_TICKS,
    HARD_JERK_MPS3,
)
from planners.learned.candidates import POINTS, Candidate
from planners.learned.features import ChoiceFeatures, ControlFeatures, control_features
from planners.learned.network import Network, network_of
from planners.learned.planner import EMERGENCY_MPS2, Decision
from planners.training.optimiser import stepped
from planners.training.weights import Weights

# By its mean distance from the expert's lane, a candidate is acceptable if within the first of the nearest.
# A tick gives no sample if the nearest is beyond the second.
SAME_LANE_M, NO_LANE_M = 0.1, 1.0
SHOWS_ASIDE_M = 4.0  # a plan that is shorter says little about the place in the lane
UNBOUNDED_MPS2 = 100.0
UNDERBRAKING_WEIGHT = 2.0  # to brake too little costs this many times as much as to brake too much
NUDGE_WEIGHT = 2.0  # of the few samples in which the expert leaves the centreline
LOSSES = ("way", "accel", "aside")  # as the columns of history.csv name them

BATCH = 128


class Sample(NamedTuple):
    """One tick's features, with the expert's labels. Stored samples keep the order of these fields."""

    choice: ChoiceFeatures
    acceptable: Bool[Array, " candidates"]  # the candidates that are as good as the expert's
    candidate: Int[Array, ""]  # the expert's own, to which the rest refers
    control: ControlFeatures
    accel: Float[Array, "2"]  # the range in which the acceleration lies that it wanted
    aside: Float[Array, ""]
    shows_aside: Bool[Array, ""]


def sample_of(obs: Observation, decision: Decision, answer: Choice) -> tuple[Sample, Bool[Array, ""]]:
    """The sample, and whether there is one: off the route's lanes, the expert has nothing to teach."""
    assert obs.route_lanes is not None and obs.route_lanes_mask is not None
    assert obs.route_lanes_reach is not None and obs.route_lanes_changes is not None
    aside = jnp.where(obs.route_lanes_mask[:LANES, 0], obs.route_lanes[:LANES, 0, 1], jnp.inf)
    lane = jnp.argmin(jnp.abs(aside - answer.memory.lane_y))
    apart, from_own = (_apart(decision.candidates, obs, row) for row in (lane, jnp.int32(0)))
    # The expert also changes lanes for turns that lie beyond the route observation.
    changes = obs.route_lanes_changes
    early = (obs.route_lanes_reach[0] > ROUTE_POINTS) & (changes[lane] < changes[0])
    acceptable = apart < jnp.min(apart) + SAME_LANE_M
    acceptable |= early & (from_own < jnp.min(from_own) + SAME_LANE_M)

    candidate = take(decision.candidates, jnp.argmin(apart))
    sample = Sample(
        choice=decision.choice,
        acceptable=acceptable,
        candidate=jnp.argmin(apart),
        control=control_features(obs, decision.tracks, candidate),
        accel=wanted_accel(obs, answer.reasons.accel_mps2, answer.memory.alarms),
        aside=answer.reasons.aside_m,
        shows_aside=answer.poses[-1, 0] > SHOWS_ASIDE_M,
    )
    return sample, jnp.min(apart) < NO_LANE_M


def wanted_accel(obs: Observation, accel: Values, alarms: Int[Array, ""]) -> Float[Array, "2"]:
    """The range of accelerations that move the car as the expert's `accel` does.

    The limit of jerk hides how much more it wants than one tick allows, and so does a halt. Until its alarm
    has lasted, it brakes within the limits of comfort, whatever it wants.
    """
    in_earnest = alarms > FLICKER_TICKS
    firmest = jnp.where(in_earnest, -UNBOUNDED_MPS2, -COMFORT_BRAKING_MPS2)
    reach = 2 * DT * jnp.where(in_earnest, HARD_JERK_MPS3, COMFORT_JERK_MPS3)  # a tick closes half the gap
    accel = jnp.maximum(accel, firmest)
    less, more = obs.acceleration[0] - reach, obs.acceleration[0] + reach
    low = jnp.where(accel < less, firmest, jnp.minimum(accel, jnp.maximum(more, firmest)))
    high = jnp.where(accel > more, UNBOUNDED_MPS2, jnp.maximum(accel, less))
    high = jnp.where(in_earnest & (accel < EMERGENCY_MPS2), jnp.minimum(high, EMERGENCY_MPS2), high)
    halts = jnp.maximum(obs.speed, accel) < CREEPING
    return jnp.stack([jnp.where(halts, -UNBOUNDED_MPS2, low), jnp.where(halts, 0.0, high)])


def losses(network: Network, sample: Sample) -> Float[Array, "3"]:
    """Those named in `LOSSES`."""
    logits, embeddings = network.choose(sample.choice)
    choice_loss = jax.nn.logsumexp(logits) - jax.nn.logsumexp(jnp.where(sample.acceptable, logits, -1e9))
    accel, aside = network.drive(embeddings[sample.candidate], sample.control)
    excess = accel - jnp.clip(accel, *sample.accel)
    accel_loss = jnp.where(excess > 0, UNDERBRAKING_WEIGHT, 1.0) * _huber(excess)
    aside_loss = jnp.where(sample.aside != 0, NUDGE_WEIGHT, 1.0) * _huber(aside - sample.aside)
    return jnp.stack([choice_loss, accel_loss, sample.shows_aside * aside_loss])


def _huber(error: Values) -> Values:
    """Nearly the absolute value, so that torn between two answers the network gives the likelier."""
    return 4 * jnp.asarray(optax.huber_loss(error, delta=0.25))


def _apart(candidates: Candidate, obs: Observation, lane: Int[Array, ""]) -> Float[Array, " candidates"]:
    """The mean distance of each candidate from one of the route's lanes [m]."""
    assert obs.route_lanes is not None and obs.route_lanes_mask is not None
    points = obs.route_lanes[lane, :POINTS]
    shared = candidates.known & obs.route_lanes_mask[None, lane, :POINTS]
    distance = norm(candidates.path.x - points[None, :, 0], candidates.path.y - points[None, :, 1])
    return jnp.where(jnp.any(shared, axis=1), jnp.mean(distance, axis=1, where=shared), jnp.inf)


def imitate(
    kind: str,
    weights: Weights,
    moments: optax.OptState,
    samples: Sample,
    rates: Sequence[float],
    rng: np.random.Generator,
) -> tuple[Weights, optax.OptState, Float[np.ndarray, "steps 3"]]:
    """One step for each learning rate. Gives the weights, the optimiser's state and each step's losses."""
    history = []
    for rate in rates:
        batch = take(samples, rng.integers(len(samples.candidate), size=BATCH))
        weights, moments, parts = _update(kind, weights, moments, batch, np.float32(rate))
        history.append(np.asarray(parts))
    return weights, moments, np.stack(history)


@functools.partial(jax.jit, static_argnums=0)
def _update(
    kind: str, weights: Weights, moments: optax.OptState, batch: Sample, rate: Float[Array, ""]
) -> tuple[Weights, optax.OptState, Float[Array, "3"]]:
    batch = jax.tree.map(lambda rows: rows.astype(jnp.float32) if rows.dtype == jnp.float16 else rows, batch)

    def loss(weights: Weights) -> tuple[Array, Array]:
        parts = jnp.mean(jax.vmap(lambda sample: losses(network_of(kind, weights), sample))(batch), axis=0)
        return jnp.sum(parts), parts

    gradient, parts = jax.grad(loss, has_aux=True)(weights)
    return *stepped(weights, moments, gradient, rate), parts
