"""AdamW with clipped gradients, and its schedule."""

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from planners.training.weights import Weights

PEAK_RATE, LAST_RATE, WARM_STEPS = 3e-3, 3e-5, 50
# The rate is applied by `stepped`, so that one compiled program serves runs of every length.
OPTIMISER = optax.chain(
    optax.clip_by_global_norm(1.0), optax.scale_by_adam(), optax.add_decayed_weights(0.05)
)


def learning_rates(steps: int, peak: float = PEAK_RATE) -> list[float]:
    """For a whole run: a short rise, and then half a cosine."""
    step = np.arange(steps)
    falling = LAST_RATE + (peak - LAST_RATE) * (1 + np.cos(np.pi * step / steps)) / 2
    return (falling * np.minimum((step + 1) / WARM_STEPS, 1)).tolist()


@jax.jit
def stepped(
    weights: Weights, moments: optax.OptState, gradient: Weights, rate: Float[Array, ""]
) -> tuple[Weights, optax.OptState]:
    """The weights and the optimiser's state after one step against a gradient."""
    direction, moments = OPTIMISER.update(gradient, moments, weights)
    return jax.tree.map(lambda weight, step: weight - rate * step, weights, direction), moments
