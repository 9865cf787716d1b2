"""Fine-tuning: gradient steps on the smooth score, through the simulator."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
import optax
import pandas as pd
from jaxtyping import Array, Bool, Float

from odyssey_jax.analysis.smooth import smooth_drive
from odyssey_jax.backward import gradient_options
from odyssey_jax.episode.prepare import padded
from odyssey_jax.episode.rollout import begin
from odyssey_jax.rules import Rules
from odyssey_jax.world.overflow import without_overflow
from odyssey_jax.world.state import End
from odyssey_jax.world.tables import World
from planners.learned.planner import Learned
from planners.training.optimiser import stepped
from planners.training.weights import Weights

DRIVES = 8  # the most in one step
RATE = 3e-5
TRUNCATION_TICKS = 64


def tune(
    planner: Learned,
    moments: optax.OptState,
    tables: Sequence[World],
    rules: Rules,
    *,
    size: str,
    traffic: str,
) -> tuple[Weights, optax.OptState, float]:
    """One step on a drive of each scene. Gives the weights, the optimiser's state and the mean surrogate."""

    def attempt(table: World, size: str) -> tuple[Weights, Array] | None:
        gradient, surrogate, overflows = _gradient(planner, _world(table, size, traffic), rules, traffic)
        return None if overflows else (gradient, surrogate)

    gradients, surrogates = zip(
        *(without_overflow(size, functools.partial(attempt, table), "a training drive") for table in tables),
        strict=True,
    )
    # A drive whose gradient is not finite counts as zero.
    gradient = jax.tree.map(lambda *parts: np.nan_to_num(parts).mean(axis=0), *gradients)
    weights, moments = stepped(planner.weights, moments, gradient, np.float32(RATE))
    return weights, moments, float(pd.Series(np.array(surrogates)).mean())  # of those that have a score


def _world(table: World, size: str, traffic: str) -> World:
    """On the device, without the tables that replayed traffic never reads."""
    return jax.device_put(padded(table.replace(reactive=None) if traffic == "nr" else table, size))


@functools.partial(jax.jit, static_argnames="traffic", compiler_options=gradient_options())
def _gradient(
    planner: Learned, world: World, rules: Rules, traffic: str
) -> tuple[Weights, Float[Array, ""], Bool[Array, ""]]:
    """Each drive's gradient is clipped, so that one graze cannot outweigh all the others.

    The last result is whether the drive has overflowed.
    """

    def loss(planner: Learned) -> tuple[Array, tuple[Array, Array]]:
        loop = begin(planner, world, rules, traffic, jax.random.key(0))
        found, trace = smooth_drive(planner, world, rules, loop, 1.0, TRUNCATION_TICKS)
        return -found.log_surrogate, (found.surrogate, trace.end == End.OVERFLOW)

    gradient, (surrogate, overflows) = jax.grad(loss, has_aux=True)(planner)
    return optax.projections.projection_l2_ball(gradient.weights), surrogate, overflows
