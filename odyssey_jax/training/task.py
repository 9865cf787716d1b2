"""What an environment's options mean for one episode. The JAX and the Gymnasium form both build on this."""

import functools
import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.campaign.loading import scorable
from odyssey_jax.campaign.scene_list import Entry
from odyssey_jax.ego.bicycle import driving_speed
from odyssey_jax.engine.bank import SceneTables
from odyssey_jax.engine.simulator import is_reactive
from odyssey_jax.episode import midway
from odyssey_jax.episode.tick import as_traffic, first_state
from odyssey_jax.errors import InputError
from odyssey_jax.inputs.observation import check_inputs, tables_for
from odyssey_jax.loops import only_if, select
from odyssey_jax.rules import WARMUP_TICKS, Rules, as_rules
from odyssey_jax.training import rewards
from odyssey_jax.training.actions import plan_for
from odyssey_jax.training.features import FLAT_INPUTS
from odyssey_jax.training.rewards import DenseReward
from odyssey_jax.world.interfaces import Plan, Traffic
from odyssey_jax.world.sizes import SIZE_CLASSES
from odyssey_jax.world.state import State
from odyssey_jax.world.tables import World
from odyssey_jax.xla import any_in_batch

ACTION_SHAPES = {"plan": (8, 3), "control": (2,), "smooth": (2,)}
OBSERVATIONS = "fields", "flat"
STARTS = "warmup", "after_warmup", "random"
MAX_REPEAT = 100


class Task(struct.PyTreeNode):
    """The options of an environment, checked. The manual's page on training describes them."""

    rules: Rules
    traffic: Traffic
    dense: DenseReward | None  # None is the change in the running score
    repeat: Int[Array, ""]
    inputs: tuple[str, ...] = struct.field(pytree_node=False)
    action: str = struct.field(pytree_node=False)
    flat: bool = struct.field(pytree_node=False)
    start: str = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls,
        *,
        traffic: str | Traffic,
        rules: str | Rules = "official",
        inputs: tuple[str, ...] = (),
        action: str,
        observation: str,
        start: str,
        repeat: int,
        reward: str | DenseReward,
    ) -> "Task":
        """From a user's keywords."""
        chosen = [("action", action, tuple(ACTION_SHAPES)), ("observation", observation, OBSERVATIONS)]
        chosen += [("start", start, STARTS)]
        chosen += [] if isinstance(reward, DenseReward) else [("reward", reward, ("score", "dense"))]
        for name, value, allowed in chosen:
            if not isinstance(value, str) or value not in allowed:
                raise InputError(f"{name} is one of {allowed}, not {value!r}")
        if not isinstance(repeat, Integral) or not 1 <= int(repeat) <= MAX_REPEAT:
            raise InputError(f"repeat is a whole number of ticks from 1 to {MAX_REPEAT}, not {repeat!r}")
        flat, inputs = observation == "flat", check_inputs(inputs)
        dense = {"score": None, "dense": DenseReward()}[reward] if isinstance(reward, str) else reward
        for name, weight in vars(dense).items() if dense else ():
            if np.ndim(weight) or np.asarray(weight).dtype.kind not in "iuf" or not np.isfinite(weight):
                raise InputError(f"the reward's {name} is a finite number, not {weight!r}")
        with jax.enable_x64(False):
            return cls(
                rules=jax.tree.map(jnp.float32, as_rules(rules)),
                traffic=jax.tree.map(jnp.asarray, as_traffic(traffic)),
                dense=jax.tree.map(jnp.float32, dense),
                repeat=jnp.int32(repeat),
                inputs=check_inputs(inputs + FLAT_INPUTS) if flat else inputs,
                action=action,
                flat=flat,
                start=start,
            )

    def tables(self, entries: Iterable[Entry]) -> dict[str, SceneTables]:
        """The scenes that a planner can score, each `held`."""
        rules = jax.tree.map(float, self.rules)
        kept = scorable(entries, rules, reactive=is_reactive(self.traffic), inputs=self.inputs)
        return {entry.name: self.held(tables) for entry, tables in kept}

    def held(self, tables: SceneTables) -> SceneTables:
        """What this task reads of a scene, in memory, so that training outlasts its file."""
        world = tables_for(tables.load(), self.inputs)
        return tables._replace(load=lambda: world)

    def checked(self, actions: Any, *rows: int) -> Any:
        """The actions, if they have the right shape."""
        if actions.shape != (*rows, *(shape := ACTION_SHAPES[self.action])):
            if math.prod(rows) > 1:
                raise InputError(f"the actions are of shape {(*rows, *shape)}, not {actions.shape}")
            raise InputError(f"an action is of shape {shape}, not {actions.shape[len(rows) :]}")
        return actions

    def begin(self, world: World, place: Float[Array, ""]) -> State:
        """The State of an episode's first observation. `place`, from 0 to 1, says where a random start is."""
        tick = self._first_tick(world, place)
        state, plan = self.placed(world, tick), functools.partial(midway.logged_plan, world.log)
        return state if self.start == "warmup" else midway.drive_until(world, state, self.rules, tick, plan)

    def step(self, world: World, state: State, action: Array) -> tuple[State, Float[Array, ""]]:
        """The State after an action, and its reward."""
        plan = functools.partial(self._plan, action)
        after = midway.drive_until(world, state, self.rules, state.tick + self.repeat, plan)
        return after, self._reward(world, state, after)

    def begin_or_step(
        self, world: World, state: State, action: Array, begins: Bool[Array, ""], place: Float[Array, ""]
    ) -> tuple[State, Float[Array, ""]]:
        """`begin`, with no reward, or else `step`. They share one loop, so the tick is compiled once."""

        def anew() -> tuple[State, Int[Array, ""]]:
            tick = self._first_tick(world, place)
            return select(begins, (self.placed(world, tick), tick), going_on)

        def plan(now: State) -> Plan:
            logged = functools.partial(midway.logged_plan, world.log, now)
            return only_if(begins, logged, self._plan(action, now), small=True)

        going_on = state, state.tick + self.repeat
        state, until = jax.lax.cond(any_in_batch(begins), anew, lambda: going_on)
        after = midway.drive_until(world, state, self.rules, until, plan)
        return after, jnp.where(begins, 0.0, self._reward(world, state, after))

    def placed(self, world: World, tick: Int[Array, ""]) -> State:
        """The State before the warm-up that ends at this tick."""
        if self.start == "random":
            return midway.placed(world, self.rules, self.traffic, self.inputs, tick)
        return first_state(world, self.rules, self.traffic, self.inputs)

    def _first_tick(self, world: World, place: Float[Array, ""]) -> Int[Array, ""]:
        if self.start == "random":
            return midway.start_tick(world, self.rules, place)
        return jnp.int32(WARMUP_TICKS if self.start == "after_warmup" else 0)

    def _plan(self, action: Array, state: State) -> Plan:
        if self.action == "plan":
            return action
        ego, smooth = state.ego, self.action == "smooth"
        return plan_for(action, driving_speed(ego, self.rules.vehicle), ego.accel, ego.steer, smooth=smooth)

    def _reward(self, world: World, before: State, after: State) -> Float[Array, ""]:
        if self.dense is None:
            return rewards.reward(before, after, self.rules)
        return self.dense(world, before, after, self.rules)


def largest_size(tables: Iterable[SceneTables], least: str = SIZE_CLASSES[0]) -> str:
    """The size class that holds all of some scenes."""
    return max([least, *(one.size for one in tables)], key=SIZE_CLASSES.index)
