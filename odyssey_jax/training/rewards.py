"""A reward for each tick, and a step that starts again when the episode ends."""

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float

from odyssey_jax.episode.tick import reset, step
from odyssey_jax.loops import any_in_batch, select
from odyssey_jax.metrics import tally
from odyssey_jax.rules import Rules
from odyssey_jax.world.interfaces import Plan
from odyssey_jax.world.state import End, State
from odyssey_jax.world.tables import World


class Transition(struct.PyTreeNode):
    """What one tick led to. `state` is from before any reset: observe it to bootstrap a value."""

    reward: Float[Array, ""]
    terminated: Bool[
        Array, ""
    ]  # the ego arrived, left the route or ran out of it, or its plan was not finite
    truncated: Bool[Array, ""]  # the time limit, or the size class overflowed
    state: State

    @classmethod
    def between(cls, before: State, after: State, rules: Rules) -> "Transition":
        """The transition of one `step`."""
        truncated = (after.end == End.TIME_LIMIT) | (after.end == End.OVERFLOW)
        return cls(reward(before, after, rules), after.done & ~truncated, truncated, after)


def reward(before: State, after: State, rules: Rules) -> Float[Array, ""]:
    """The change in the running score, 100 * progress * P_col * P_off * P_TL.

    An episode's rewards add up to its last running score. That is RouteDS without the two factors that
    need the whole drive, map matching and lane preparation, and with progress in the place of RC.
    """
    return _running_score(after, rules) - _running_score(before, rules)


def step_and_reset(
    world: World, state: State, plan: Plan, rules: Rules, *, plan_dt: float = 0.5
) -> tuple[State, Transition]:
    """Like `step`, but an episode that ends gives way to a new one in the same World, at tick 0."""
    after = step(world, state, plan, rules, plan_dt=plan_dt)

    def restarted() -> State:
        return select(after.done, reset(world, rules, traffic=state.traffic, inputs=state.inputs), after)

    following = lax.cond(any_in_batch(after.done), restarted, lambda: after)
    return following, Transition.between(state, after, rules)


def _running_score(state: State, rules: Rules) -> Float[Array, ""]:
    """As in RouteDS, arriving completes the route, and straying from it or failing forfeits everything."""
    p_col, p_off, p_tl = tally.penalties(state, rules)
    forfeited = (state.end == End.ROUTE_DEVIATION) | (state.end == End.MODEL_FAIL)
    progress = jnp.where(state.end == End.DESTINATION_ARRIVAL, 1.0, state.progress)
    return jnp.where(forfeited, 0.0, 100 * progress * p_col * p_off * p_tl)
