"""The gap that a gradient follows is the gap that the search for leaders finds."""

import jax
import jax.numpy as jnp
import numpy as np
from pytest import approx

from odyssey_jax.traffic.reactive.corridors import chain_distance, nearest_pair_distance
from odyssey_jax.xla import as_accelerator


def test_the_nearest_two_boxes_give_the_distance_of_two_chains_and_its_gradient():
    rng = np.random.default_rng(0)
    x, y, heading = rng.uniform(-20, 20, (3, 3, 12))
    chains = np.float32([x, y, np.cos(heading), np.sin(heading), *rng.uniform(1, 4, (2, 3, 12))])
    chains[5, 2, ::2] = -1  # boxes without a length
    column = rng.integers(6, 12, 6)

    def value_and_gradient(distance):
        with as_accelerator():  # which compiles fewer kernels
            return jax.jit(jax.value_and_grad(lambda chains: jnp.sum(distance(chains))))(chains)

    whole = value_and_gradient(lambda chains: chain_distance(chains[..., :6], chains[..., column]))
    pair = value_and_gradient(lambda chains: nearest_pair_distance(chains[..., :6], chains, column))
    assert whole[0] > 0 and pair[0] == approx(whole[0])
    assert np.asarray(pair[1]) == approx(np.asarray(whole[1]), abs=1e-4)
