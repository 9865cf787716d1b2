"""Data augmentation: the same moment in a mirror, or with its SD route displaced."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from odyssey_jax.geometry.polyline import direction
from odyssey_jax.inputs.observation import Observation

DISPLACED_SHARE, DISPLACED_M = 0.5, 4.0  # of the samples, and by how much on average


def mirrored(obs: Observation, side: Float[Array, ""]) -> Observation:
    """With a `side` of -1, the same moment in a world whose left and right are swapped. With 1, `obs`."""

    def flipped(rows: Any, *columns: int) -> Any:
        if rows is None:
            return None
        signs = jnp.where(np.isin(np.arange(rows.shape[-1]), columns), side, 1.0)
        return rows * jnp.broadcast_to(signs, rows.shape)

    return obs.replace(
        velocity=flipped(obs.velocity, 1),
        acceleration=flipped(obs.acceleration, 1),
        history=flipped(obs.history, 1, 2, 4, 6),
        command=jnp.where(side < 0, obs.command[np.array([2, 1, 0, 3])], obs.command),
        route=flipped(obs.route, 1, 3, 4),
        actors=flipped(obs.actors, 1, 2, 4),
        lanes=flipped(obs.lanes, 1, 2),
        signals=flipped(obs.signals, 1, 2, 4, 5),
        route_lanes=flipped(obs.route_lanes, 1, 2),
    )


def displaced(obs: Observation, shift: Float[Array, "2"]) -> Observation:
    """As if the SD map lay `shift` metres off the lanes. The route still begins beside the ego.

    A route that has moved ahead is continued straight back. One that has moved back loses its last rows.
    """
    if obs.route is None or obs.route_mask is None:
        return obs
    step = obs.route[0, 2:4]
    rows = jnp.arange(len(obs.route)) - jnp.round(jnp.sum(shift * step)).astype(jnp.int32)
    within = jnp.clip(rows, 0, len(rows) - 1)
    route = obs.route[within].at[:, :2].add(shift[None] + jnp.minimum(rows, 0)[:, None] * step[None])
    mask = obs.route_mask[within].at[-1].set(False)
    return obs.replace(route=jnp.where(mask[:, None], route, 0.0), route_mask=mask)


def random_shifts(rng: np.random.Generator, count: int) -> Float[np.ndarray, "count 2"]:
    """For `displaced`. Most are small, since an SD map is mostly right, but a few exceed 15 m."""
    metres = rng.exponential(DISPLACED_M, count) * (rng.random(count) < DISPLACED_SHARE)
    return (metres[:, None] * direction(rng.uniform(-np.pi, np.pi, count))).astype(np.float32)
