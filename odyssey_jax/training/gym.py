"""Gymnasium environments: `gymnasium.make("odyssey_jax.training.gym:Odyssey-v0")`, and `make_vec`."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from odyssey_jax.api import BUNDLED
from odyssey_jax.episode.cache import keep_compilations
from odyssey_jax.episode.prepare import padded, tables_of
from odyssey_jax.episode.tick import as_traffic, reset, step
from odyssey_jax.errors import InputError, import_extra
from odyssey_jax.loops import select, take
from odyssey_jax.rules import Rules, as_rules
from odyssey_jax.runner.roster import Source, roster
from odyssey_jax.sim.observation import check_inputs, observe
from odyssey_jax.training.rewards import Transition
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.sizes import SIZE_CLASSES
from odyssey_jax.world.state import End, State
from odyssey_jax.world.tables import World

import_extra("gymnasium", "gym")

import gymnasium  # noqa: E402
from gymnasium import spaces, vector  # noqa: E402

Arrays = dict[str, np.ndarray]

# Each of the 8 poses of an action may lie as far away as 40 m/s would take the ego.
_REACH_M = 40.0 * 0.5 * np.arange(1, 9)
_ACTION_LIMIT = np.column_stack([_REACH_M, _REACH_M, np.full(8, np.pi)]).astype(np.float32)


class OdysseyVectorEnv(vector.VectorEnv):
    """Episodes that step in one compiled call. One that has ended draws a new scene on the next step."""

    metadata = {"autoreset_mode": vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 1,
        *,
        scenes: Source | Iterable[Source] | None = None,
        traffic: str | Traffic = "nr",
        rules: str | Rules = "official",
        inputs: tuple[str, ...] = ("route",),
        render_mode: str | None = None,  # Gymnasium's own keyword; nothing is drawn in any mode
    ) -> None:
        keep_compilations()
        self._rules, self._traffic, self._inputs = as_rules(rules), as_traffic(traffic), check_inputs(inputs)
        entries = roster(BUNDLED if scenes is None else scenes)
        if not entries or num_envs < 1:
            raise InputError("an environment needs at least one scene, and num_envs of at least 1")
        self._tables = {entry.name: tables_of(entry.load(), self._rules) for entry in entries}
        self._size = max((tables.size for tables in self._tables.values()), key=SIZE_CLASSES.index)
        self._rules = jax.device_put(self._rules)

        first = self._begun(entries[0].name)
        self._rows = jax.tree.map(lambda leaf: jax.device_put(np.stack([leaf] * num_envs)), first)
        self._scenes = np.full(num_envs, "", object)
        self._ended = np.zeros(num_envs, bool)

        self.num_envs = num_envs
        obs = _observe(*self._rows, self._rules)
        self.single_observation_space = spaces.Dict(
            {name: _space(rows[0]) for name, rows in _host(obs).items()}
        )
        self.single_action_space = spaces.Box(-_ACTION_LIMIT, _ACTION_LIMIT)
        self.observation_space = vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = vector.utils.batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, Arrays]:
        """Draw a scene for each episode, or give them all the one that `options["scene"]` names."""
        super().reset(seed=seed)
        scene = (options or {}).get("scene")
        if scene is not None and scene not in self._tables:
            raise InputError(f"this environment has no scene {scene!r}")
        for row in range(self.num_envs):
            self._begin(row, scene)
        self._ended = np.zeros(self.num_envs, bool)
        return _host(_observe(*self._rows, self._rules)), self._info(np.full(self.num_envs, End.RUNNING))

    def step(self, actions: Any) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, Arrays]:
        """Follow each plan for 0.1 s. The plan of an episode that has just ended is ignored."""
        if not self._scenes[0]:
            raise gymnasium.error.ResetNeeded("call reset before step")
        if (plans := np.asarray(actions, np.float32)).shape != self.action_space.shape:
            raise InputError(f"each action is a plan of shape (8, 3), not {plans.shape[1:]}")
        for row in np.flatnonzero(self._ended).tolist():
            self._begin(row, None)
        worlds, states = self._rows
        states, obs, outcome = _step(worlds, states, plans, self._ended, self._rules)
        reward, terminated, truncated, end = jax.device_get(outcome)
        self._rows, self._ended = (worlds, states), terminated | truncated
        return _host(obs), reward.astype(float), terminated.copy(), truncated.copy(), self._info(end)

    def _begun(self, scene: str) -> tuple[World, State]:
        world = jax.device_put(padded(self._tables[scene], self._size))
        return world, _reset(world, self._rules, self._traffic, self._inputs)

    def _begin(self, row: int, scene: str | None) -> None:
        self._scenes[row] = scene or list(self._tables)[self.np_random.integers(len(self._tables))]
        self._rows = _put(self._rows, row, self._begun(self._scenes[row]))

    def _info(self, end: np.ndarray) -> Arrays:
        values = {"scene": self._scenes.copy(), "end": np.array([End(n).name.lower() for n in end], object)}
        return values | {f"_{name}": np.ones(self.num_envs, bool) for name in values}


class OdysseyEnv(gymnasium.Env):
    """One episode at a time. It takes the keywords of `OdysseyVectorEnv`."""

    def __init__(self, **options: Any) -> None:
        self._one = OdysseyVectorEnv(1, **options)
        self.observation_space = self._one.single_observation_space
        self.action_space = self._one.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Arrays, dict]:
        """Draw a scene, or take the one that `options["scene"]` names."""
        super().reset(seed=seed)
        self._one.np_random = self.np_random
        obs, info = self._one.reset(options=options)
        return take(obs, 0), _single_info(info)

    def step(self, action: Any) -> tuple[Arrays, float, bool, bool, dict]:
        """Follow the plan for 0.1 s."""
        obs, reward, terminated, truncated, info = self._one.step(np.asarray(action)[None])
        return take(obs, 0), float(reward[0]), bool(terminated[0]), bool(truncated[0]), _single_info(info)


def _space(value: np.ndarray) -> spaces.Box:
    if value.dtype == bool:
        return spaces.Box(0, 1, value.shape, value.dtype.type)
    limits = np.finfo(value.dtype) if value.dtype.kind == "f" else np.iinfo(value.dtype)
    return spaces.Box(limits.min / 2, limits.max / 2, value.shape, value.dtype.type)


def _host(obs: Any) -> Arrays:
    """The declared fields of the observations. A scalar gets an axis, which learning libraries need."""
    arrays = {name: np.array(rows) for name, rows in vars(obs).items() if rows is not None}
    return {name: rows[:, None] if rows.ndim == 1 else rows for name, rows in arrays.items()}


def _single_info(info: Arrays) -> dict[str, str]:
    return {name: values[0] for name, values in info.items() if not name.startswith("_")}


@functools.partial(jax.jit, static_argnums=3)
def _reset(world: World, rules: Rules, traffic: Traffic, inputs: tuple[str, ...]) -> State:
    return reset(world, rules, traffic=traffic, inputs=inputs)


@functools.partial(jax.jit, donate_argnums=0)
def _put(rows: Any, row: int, new: Any) -> Any:
    return jax.tree.map(lambda all_rows, one: all_rows.at[row].set(one), rows, new)


_observe = jax.jit(jax.vmap(observe, (0, 0, None)))


@functools.partial(jax.jit, donate_argnums=1)
@functools.partial(jax.vmap, in_axes=(0, 0, 0, 0, None))
def _step(world: World, state: State, plan: Float[Array, "8 3"], fresh: Bool[Array, ""], rules: Rules) -> Any:
    after = select(fresh, state, step(world, state, plan, rules))
    led_to = Transition.between(state, after, rules)
    outcome = jnp.where(fresh, 0.0, led_to.reward), led_to.terminated, led_to.truncated, after.end
    return after, observe(world, after, rules), outcome


gymnasium.register(
    "Odyssey-v0", entry_point=f"{__name__}:OdysseyEnv", vector_entry_point=f"{__name__}:OdysseyVectorEnv"
)
