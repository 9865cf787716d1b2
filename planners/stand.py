"""The planner that goes nowhere."""

import jax.numpy as jnp

from odyssey_jax.world.interfaces import Observation, Plan, Planner


class Stand(Planner):
    """Brake to a halt and stay there. Its score is the floor of the benchmark."""

    inputs = ()

    def plan(self, memory: None, obs: Observation) -> tuple[None, Plan]:
        return memory, jnp.zeros((8, 3))
