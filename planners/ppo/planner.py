"""The networks of PPO, and the planner that takes the policy's mean action on every tick."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float

from odyssey_jax.episode.planner import Planner
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.training.actions import control_plan
from odyssey_jax.training.features import FEATURES, FLAT_INPUTS, flat_observation
from odyssey_jax.world.interfaces import Plan
from planners.training.weights import Weights, WeightsFile, save_weights

ACTIONS = "control", "smooth"  # as in an environment
HIDDEN = 64, 64
FIRST_STD = 0.4, 0.2  # of the acceleration and the curvature, as shares of their limits


class PPO(Planner):
    """What `odyssey train --planner ppo` gives. It sees true boxes, lanes and signals."""

    weights: Weights
    action: str = struct.field(pytree_node=False, default="smooth")  # one of `ACTIONS`
    inputs = FLAT_INPUTS

    def plan(self, memory: None, obs: Observation) -> tuple[None, Plan]:
        mean = perceptron(self.weights["policy"], flat_observation(obs))
        return memory, control_plan(obs, mean, smooth=self.action == "smooth")

    def save(self, path: str | os.PathLike) -> None:
        """Write a file that `planners.learned.load` reads, and whose path serves as a planner's name."""
        save_weights(path, self.weights, network="ppo", action=self.action)

    def __repr__(self) -> str:
        return "PPO()"


def planner_in(file: WeightsFile) -> PPO:
    """The planner that a file holds."""
    if (action := str(file.arrays.get("action", "control"))) not in ACTIONS:
        raise file.damaged(f"its action is {action!r}, and not one of {ACTIONS}")
    return PPO(file.weights(initial_weights(0)), action)


def perceptron(layers: Weights, features: Float[Array, "*batch features"]) -> Float[Array, "*batch outputs"]:
    """Linear layers with tanh between them."""
    for index, name in enumerate(sorted(layers)):
        features = (jnp.tanh(features) if index else features) @ layers[name]["kernel"]
        features += jnp.broadcast_to(layers[name]["bias"], features.shape)
    return features


def initial_weights(seed: int) -> Weights:
    """A policy whose mean action is near zero, its noise, and a network for the value."""
    rng = np.random.default_rng(seed)

    def layers(outputs: int) -> Weights:
        shapes = list(itertools.pairwise([FEATURES, *HIDDEN, outputs]))
        gains = [1.0] * len(HIDDEN) + [0.01]
        return {
            str(index): {"kernel": rng.normal(0, gain / shape[0] ** 0.5, shape), "bias": np.zeros(shape[1])}
            for index, (shape, gain) in enumerate(zip(shapes, gains, strict=True))
        }

    weights = {"policy": layers(len(FIRST_STD)), "log_std": np.log(FIRST_STD), "value": layers(1)}
    return jax.tree.map(lambda array: array.astype(np.float32), weights)
