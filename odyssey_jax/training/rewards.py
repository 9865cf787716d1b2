"""Two rewards, and a step that starts again when the episode ends."""

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float

from odyssey_jax.episode.tick import reset, step
from odyssey_jax.loops import select
from odyssey_jax.rules import DT, Rules
from odyssey_jax.scoring.off_road import OffRoad
from odyssey_jax.scoring.score import penalties, running_score
from odyssey_jax.world.interfaces import Plan
from odyssey_jax.world.state import End, State
from odyssey_jax.world.tables import World
from odyssey_jax.xla import any_in_batch


class Transition(struct.PyTreeNode):
    """What one tick led to. `state` is from before any reset: observe it to bootstrap a value."""

    reward: Float[Array, ""]
    terminated: Bool[Array, ""]  # the ego arrived, left the route or ran out of it, or its plan failed
    truncated: Bool[Array, ""]  # the time limit, or the size class overflowed
    state: State

    @classmethod
    def between(cls, before: State, after: State, rules: Rules) -> "Transition":
        """The transition of one `step`."""
        return cls.into(after, reward(before, after, rules))

    @classmethod
    def into(cls, after: State, earned: Float[Array, ""]) -> "Transition":
        """The transition that ends in a State."""
        truncated = (after.end == End.TIME_LIMIT) | (after.end == End.OVERFLOW)
        return cls(earned, after.done & ~truncated, truncated, after)


class DenseReward(struct.PyTreeNode, kw_only=True):
    """The benchmark's terms as a sum, so that an event costs the same wherever in a drive it happens.

        reward = progress * metres gained - off_road * metres off the road
                 + infraction * log(the factor of new collisions and red lights) + arrival - forfeit

    RouteDS gives nothing for haste. So metres count only up to `paid_mps`, or to the log's mean speed if that
    is higher. `forfeit` is for straying from the route, or for a plan that is not finite.
    """

    progress: float = 0.02
    off_road: float = 0.03
    infraction: float = 4.0
    arrival: float = 1.5
    forfeit: float = 2.0
    paid_mps: float = 8.0

    def __call__(self, world: World, before: State, after: State, rules: Rules) -> Float[Array, ""]:
        """The reward from one State to a later one."""

        def log_factor(state: State) -> Float[Array, ""]:
            collisions, _, red_lights = penalties(state, rules)
            return jnp.log(jnp.maximum(collisions * red_lights, 1e-30))

        length_m, seconds = world.route.finish_length, DT * (after.tick - before.tick)
        paid_mps = jnp.maximum(self.paid_mps, length_m / (DT * world.log.rows))
        gained_m = jnp.minimum(length_m * (after.progress - before.progress), paid_mps * seconds)
        off_road_m = after.tally.parts[OffRoad].metres - before.tally.parts[OffRoad].metres
        end = jnp.where(before.done, End.RUNNING, after.end)
        return (
            self.progress * gained_m
            - self.off_road * off_road_m
            + self.infraction * (log_factor(after) - log_factor(before))
            + self.arrival * (end == End.DESTINATION_ARRIVAL)
            - self.forfeit * ((end == End.ROUTE_DEVIATION) | (end == End.MODEL_FAIL))
        )


def reward(before: State, after: State, rules: Rules) -> Float[Array, ""]:
    """The change in the running score, 100 * progress * P_col * P_off * P_TL.

    An episode's rewards add up to its last running score. That is RouteDS without the two factors that
    need the whole drive, map matching and lane preparation, and with progress in the place of RC.

    >>> import jax.numpy as jnp
    >>> import odyssey_jax as oj
    >>> from odyssey_jax.generate.procedural import procedural_scene
    >>> world, rules = oj.prepare(procedural_scene(0, rows=100, live_actors=2)), oj.Rules.official()
    >>> before = oj.reset(world, rules)
    >>> after = oj.step(world, before, jnp.zeros((8, 3)), rules)
    >>> float(oj.reward(before, after, rules))  # the warm-up ends where the scored span begins
    0.0
    """
    return running_score(after, rules) - running_score(before, rules)


def step_and_reset(
    world: World, state: State, plan: Plan, rules: Rules, *, plan_dt: float = 0.5
) -> tuple[State, Transition]:
    """Like `step`, but an episode that ends gives way to a new one in the same World, at tick 0."""
    after = step(world, state, plan, rules, plan_dt=plan_dt)

    def restarted() -> State:
        return select(after.done, reset(world, rules, traffic=state.traffic, inputs=state.inputs), after)

    following = lax.cond(any_in_batch(after.done), restarted, lambda: after)
    return following, Transition.between(state, after, rules)
