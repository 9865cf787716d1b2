"""Proximal policy optimisation (Schulman et al., arXiv 1707.06347, algorithm 1).

An update lets `WIDTH` episodes take `HORIZON` noisy actions each, and then goes `EPOCHS` times through those
samples in minibatches. A round is as many updates as its gradient steps need.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from odyssey_jax.campaign.scene_list import Entry
from odyssey_jax.engine.bank import SceneTables
from odyssey_jax.training.actions import emergency
from odyssey_jax.training.episodes import Episodes
from odyssey_jax.training.features import FLAT_INPUTS, LANES_LEFT_OF_PATH
from odyssey_jax.training.task import Task, largest_size
from odyssey_jax.world.state import End
from planners.ppo.planner import PPO, initial_weights, perceptron
from planners.training.checkpoints import RunFolder
from planners.training.learner import Learner, Round
from planners.training.optimiser import OPTIMISER, learning_rates, stepped
from planners.training.settings import Settings
from planners.training.weights import Weights

WIDTH, HORIZON = 64, 32
EPOCHS, MINIBATCHES = 4, 8
REPEAT = 4  # ticks for which an action holds
EPISODE_STEPS = 75  # on average. Starting anew every 30 s varies the samples, and ends hopeless episodes
DISCOUNT, GAE_LAMBDA = 0.96, 0.85
# P_SD and P_PLC need the whole drive, so the reward lacks them. In their place, each step costs up to so much
# for being a lane away from the flat observation's path, which is the lane that leads on along the route.
ASTRAY_COST = 0.03
EMERGENCY_COST = 0.1  # of a step with the hardest braking, which gives up comfort
CLIP, PEAK_RATE = 0.2, 1.5e-3


class Samples(NamedTuple):
    """Steps of experience."""

    obs: Float[Array, "samples features"]
    action: Float[Array, "samples 2"]
    log_prob: Float[Array, " samples"]  # under the policy that acted
    advantage: Float[Array, " samples"]
    target: Float[Array, " samples"]  # for the value
    counts: Bool[Array, " samples"]  # false where the step only began a new episode


def log_prob(weights: Weights, obs: Array, action: Array) -> Float[Array, " samples"]:
    """Of a Gaussian around the policy's output, but for a constant."""
    log_std = weights["log_std"][None]
    noise = (action - perceptron(weights["policy"], obs)) * jnp.exp(-log_std)
    return -jnp.sum(noise**2 / 2 + log_std, axis=1)


@jax.jit
def act(weights: Weights, obs: Array, noise: Array) -> tuple[Array, Array, Array]:
    """Actions, their `log_prob`, and the values of the observations."""
    action = perceptron(weights["policy"], obs) + jnp.exp(weights["log_std"])[None] * noise
    return action, log_prob(weights, obs, action), perceptron(weights["value"], obs)[:, 0]


def advantages(
    reward: np.ndarray, value: np.ndarray, terminated: np.ndarray, ended: np.ndarray
) -> np.ndarray:
    """Generalised advantage estimation (Schulman et al., arXiv 1506.02438), with time on the first axis.

    `value` has one row more. After an episode's last step it is of that episode's last observation, so a
    truncated episode is bootstrapped from it.
    """
    advantage = reward + DISCOUNT * value[1:] * ~terminated - value[:-1]
    for step in reversed(range(len(reward) - 1)):
        advantage[step] += DISCOUNT * GAE_LAMBDA * advantage[step + 1] * ~ended[step]
    return advantage


def loss(weights: Weights, batch: Samples) -> tuple[Float[Array, ""], Float[Array, "3"]]:
    """The clipped objective and the value's squared error; both, and how far the policy has moved."""

    def mean(values: Array) -> Array:
        return jnp.mean(values, where=batch.counts)

    advantage = (batch.advantage - mean(batch.advantage)) / (
        jnp.std(batch.advantage, where=batch.counts) + 1e-6
    )
    log_ratio = log_prob(weights, batch.obs, batch.action) - batch.log_prob
    ratio = jnp.exp(log_ratio)
    policy = -mean(jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage))
    value = mean((perceptron(weights["value"], batch.obs)[:, 0] - batch.target) ** 2)
    return policy + value, jnp.stack([policy, value, mean(ratio - 1 - log_ratio)])


@jax.jit
def improved(
    weights: Weights, moments: optax.OptState, batch: Samples, rate: float
) -> tuple[Weights, optax.OptState, Float[Array, "3"]]:
    """After one gradient step, with the terms of its loss."""
    gradient, terms = jax.grad(loss, has_aux=True)(weights, batch)
    return *stepped(weights, moments, gradient, rate), terms


class Collector:
    """Episodes that go on from update to update. One that has ended begins anew in place of its next step."""

    def __init__(
        self, task: Task, scenes: Sequence[SceneTables], size: str, rng: np.random.Generator
    ) -> None:
        self._episodes, self._scenes, self._rng = Episodes(task, scenes, size, WIDTH), scenes, rng
        self._restart(np.ones(WIDTH, bool))
        self._episodes.step()
        self._obs, self._ended = self._episodes.observe(), np.zeros(WIDTH, bool)

    def collect(self, weights: Weights) -> tuple[Samples, float]:
        """The next samples, and their mean reward."""
        steps, values = [], []
        for _ in range(HORIZON):
            obs, counts = self._obs, ~self._ended
            noise = self._rng.standard_normal((WIDTH, 2), np.float32)
            action, log_prob, value = jax.device_get(act(weights, obs, noise))
            self._restart(self._ended)
            reward, end = self._episodes.step(action)
            terminated = ~np.isin(end, [End.RUNNING, End.TIME_LIMIT, End.OVERFLOW])
            self._ended = (end != End.RUNNING) | (self._rng.random(WIDTH) < 1 / EPISODE_STEPS)
            self._obs = self._episodes.observe()
            reward -= ASTRAY_COST * np.minimum(np.abs(self._obs[:, LANES_LEFT_OF_PATH]), 1)
            reward -= EMERGENCY_COST * emergency(action[:, 0])
            steps.append((obs, action, log_prob, counts, reward, terminated, self._ended))
            values.append(value)
        obs, action, log_prob, counts, reward, terminated, ended = map(np.stack, zip(*steps, strict=True))
        value = np.stack([*values, act(weights, self._obs, noise)[2]])
        advantage = advantages(reward, value, terminated, ended)
        columns = obs, action, log_prob, advantage, advantage + value[:-1], counts
        samples = Samples._make(column.reshape(-1, *column.shape[2:]) for column in columns)
        return samples, reward[counts].mean()

    def _restart(self, rows: Bool[np.ndarray, " rows"]) -> None:
        for row in np.flatnonzero(rows).tolist():
            scene = self._scenes[int(self._rng.integers(len(self._scenes)))]
            self._episodes.place(row, scene, self._rng.random())


def minibatches(samples: Samples, rng: np.random.Generator) -> Iterator[Samples]:
    """Those of one update."""
    for _ in range(EPOCHS):
        for rows in rng.permutation(len(samples.obs)).reshape(MINIBATCHES, -1):
            yield Samples._make(column[rows] for column in samples)


class PPOLearner(Learner):
    """Each round begins new episodes, at random places in up to `drives` scenes."""

    columns = ("reward", "policy_loss", "value_loss", "kl")
    inputs = FLAT_INPUTS
    start: PPO | None

    def __init__(self, settings: Settings, scenes: Sequence[Entry], start: PPO | None) -> None:
        super().__init__(settings, scenes, start)
        self._action = PPO.action if start is None else start.action

    def description(self) -> dict[str, Any]:
        return {"action": self._action}

    def begin(self) -> tuple[Weights, optax.OptState]:
        weights = initial_weights(self.settings.seed) if self.start is None else self.start.weights
        return weights, OPTIMISER.init(weights)

    def planner(self, weights: Weights) -> PPO:
        return PPO(jax.device_put(weights), self._action)

    def round(
        self,
        index: int,
        weights: Weights,
        moments: optax.OptState,
        rng: np.random.Generator,
        folder: RunFolder | None,
    ) -> Round:
        settings, traffic = self.settings, self.settings.traffic_of(index)
        task = Task.of(
            traffic=traffic,
            action=self._action,
            observation="flat",
            start="random",
            repeat=REPEAT,
            reward="dense",
        )
        scenes = [task.held(tables) for tables in self.in_turn(self.tables, settings.drives, index)]
        collector = Collector(task, scenes, largest_size(self.tables), rng)
        rates = learning_rates(settings.rounds * settings.steps, PEAK_RATE)[settings.steps_of(index)]
        history: list[list[float]] = []
        while len(history) < settings.steps:
            samples, reward = collector.collect(weights)
            for batch in itertools.islice(minibatches(samples, rng), settings.steps - len(history)):
                weights, moments, terms = improved(weights, moments, batch, rates[len(history)])
                history.append([reward, *np.asarray(terms)])
        rows = np.array(history)
        return Round(weights, moments, rows, f"mean reward {rows[:, 0].mean():.4f} in traffic {traffic}")
