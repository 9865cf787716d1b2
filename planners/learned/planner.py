"""The learned planners: the network picks a path along the lanes, an acceleration and a place in the lane."""

import os
from pathlib import Path
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import PRNGKeyArray

from odyssey_jax.episode.planner import Planner
from odyssey_jax.geometry.frames import Values
from odyssey_jax.inputs.actors import ACTORS
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.loops import take
from odyssey_jax.navsim.pdm.paths import coast
from odyssey_jax.world.interfaces import Plan
from planners.expert.forecast import Tracks, ego_yaw_rate, no_tracks, track
from planners.expert.paths import lag_compensated
from planners.expert.speeds import COMFORT_BRAKING_MPS2, CREEPING, SpeedPolicy
from planners.learned.candidates import Candidate, find_candidates, steering_into
from planners.learned.features import ChoiceFeatures, choice_features, control_features
from planners.learned.network import blueprint, network_of
from planners.tracking import PLAN_TIMES, arc
from planners.training.weights import Weights, WeightsFile, save_weights

SHIPPED = Path(__file__).parent / "trained"
MAX_ACCEL_MPS2 = 1.8
EMERGENCY_MPS2 = -COMFORT_BRAKING_MPS2 - 0.7  # to ask for less than this is to give up comfort
ACCEL_FOR_S = 2.0  # in a plan that is not revised


class Decision(NamedTuple):
    """What the planner saw on one tick, and what it chose."""

    tracks: Tracks
    candidates: Candidate
    choice: ChoiceFeatures
    candidate: Candidate
    accel: Values
    aside: Values


class Learned(Planner):
    """Guided by the SD route. Without `weights`, it has the shipped ones.

    It sees true boxes and lanes, so its score cannot be set beside a camera planner's.

    >>> Learned().inputs
    ('actors', 'lanes', 'signals', 'route')
    """

    weights: Weights = struct.field(default_factory=lambda: _shipped("route"), repr=False)
    guidance: ClassVar[str] = "route"
    inputs: ClassVar[tuple[str, ...]] = ("actors", "lanes", "signals", "route")

    def save(self, path: str | os.PathLike) -> None:
        """Write a file for `load`. If its name ends in .npz, it also serves as a planner's name."""
        save_weights(path, self.weights, guidance=self.guidance)

    def init(self, key: PRNGKeyArray) -> Tracks:
        return no_tracks(ACTORS)

    def plan(self, memory: Tracks, obs: Observation) -> tuple[Tracks, Plan]:
        decision = decide(self, memory, obs)
        return decision.tracks, plan_of(decision, obs)

    def _whole_plan(self, memory: Tracks, obs: Observation) -> Plan:
        decision = decide(self, memory, obs)
        accel = jnp.minimum(decision.accel, MAX_ACCEL_MPS2)
        travel = coast(obs.speed, accel, jnp.asarray(PLAN_TIMES), accel_for_s=ACCEL_FOR_S).arc
        offsets = steering_into(decision.candidate, decision.aside, obs.speed)[0]
        centre = decision.candidate.path
        path = centre.shifted(offsets, jnp.asarray(jnp.gradient(offsets, centre.step_m)))
        return jnp.stack([path.sample(values, travel) for values in (path.x, path.y, path.heading)], axis=1)


class LearnedCommand(Learned):
    """Guided only by the driving command: left, straight or right.

    >>> "route" in LearnedCommand().inputs
    False
    """

    weights: Weights = struct.field(default_factory=lambda: _shipped("command"), repr=False)
    guidance: ClassVar[str] = "command"
    inputs: ClassVar[tuple[str, ...]] = ("actors", "lanes", "signals")


GUIDED_BY: dict[str, type[Learned]] = {"route": Learned, "command": LearnedCommand}


def planner_in(file: WeightsFile) -> Learned:
    """The planner that `save` wrote."""
    kind = file.text("guidance")
    if kind not in GUIDED_BY:
        raise file.damaged(f"its guidance is {kind!r}")
    return GUIDED_BY[kind](file.weights(blueprint(kind)[1]))


def _shipped(kind: str) -> Weights:
    return WeightsFile(SHIPPED / f"{kind}.npz").weights(blueprint(kind)[1])


def decide(planner: Learned, memory: Tracks, obs: Observation) -> Decision:
    """Run the network."""
    network = network_of(planner.guidance, planner.weights)
    tracks, candidates = track(memory, obs, ego_yaw_rate(obs)), find_candidates(obs)
    features = choice_features(obs, candidates, planner.guidance)
    logits, embeddings = network.choose(features)
    candidate, embedding = take((candidates, embeddings), jnp.argmax(logits))
    accel, aside = network.drive(embedding, control_features(obs, tracks, candidate))
    return Decision(tracks, candidates, features, candidate, accel, aside)


def plan_of(decision: Decision, obs: Observation) -> Plan:
    """The arc that carries out a decision, within the expert's limits of braking, jerk and steering."""
    policy = SpeedPolicy(jnp.ones(()), jnp.zeros(()), decision.accel < EMERGENCY_MPS2)
    firmest = -policy.firmest(obs.speed)
    halts = jnp.maximum(obs.speed, decision.accel) < CREEPING
    accel = jnp.where(halts, firmest, jnp.clip(decision.accel, firmest, MAX_ACCEL_MPS2))
    _, curvature = steering_into(decision.candidate, decision.aside, obs.speed)
    curvature = lag_compensated(curvature, ego_yaw_rate(obs), obs.speed)
    return arc(obs, accel, curvature, max_jerk=policy.jerk, min_speed=-jnp.inf)
