"""Gymnasium environments: `gymnasium.make("odyssey_jax.training.gym:Odyssey-v0")`, and `make_vec`."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from odyssey_jax.api import BUNDLED
from odyssey_jax.engine.bank import SceneTables
from odyssey_jax.engine.simulator import Simulator, is_reactive
from odyssey_jax.episode.prepare import tables_of
from odyssey_jax.episode.tick import as_traffic
from odyssey_jax.errors import InputError, import_extra
from odyssey_jax.loops import take
from odyssey_jax.rules import Rules, as_rules
from odyssey_jax.runner.roster import Source, roster
from odyssey_jax.scene.types import Scene
from odyssey_jax.sim.observation import check_inputs
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.overflow import without_overflow
from odyssey_jax.world.sizes import SIZE_CLASSES
from odyssey_jax.world.state import End

import_extra("gymnasium", "gym")

import gymnasium  # noqa: E402
from gymnasium import spaces, vector  # noqa: E402

Arrays = dict[str, np.ndarray]

PLAN_DT = 0.5
# Each of the 8 poses of an action may lie as far away as 40 m/s would take the ego.
_REACH_M = 40.0 * PLAN_DT * np.arange(1, 9)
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
        self._rules, self._traffic, self._inputs = as_rules(rules), as_traffic(traffic), check_inputs(inputs)
        entries = roster(BUNDLED if scenes is None else scenes)
        if not entries or num_envs < 1:
            raise InputError("an environment needs at least one scene, and num_envs of at least 1")
        self.num_envs, self._tables = num_envs, {entry.name: self._held(entry.load()) for entry in entries}
        self._scenes = np.full(num_envs, "", object)
        self._plans: list[list[np.ndarray]] = [[] for _ in range(num_envs)]  # of each episode so far
        self._ended, self._running_score = np.zeros(num_envs, bool), np.zeros(num_envs, np.float32)

        self._world = self._simulator(
            max((one.size for one in self._tables.values()), key=SIZE_CLASSES.index)
        )
        self._world.place(0, self._tables[entries[0].name], self._rules)
        self._world.start()
        obs = self._view().obs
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
        self._world.start()
        self._ended, view = np.zeros(self.num_envs, bool), self._view()
        self._running_score = view.running_score
        return _host(view.obs), self._info(np.full(self.num_envs, End.RUNNING))

    def step(self, actions: Any) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, Arrays]:
        """Follow each plan for 0.1 s. The plan of an episode that has just ended is ignored."""
        if not self._scenes[0]:
            raise gymnasium.error.ResetNeeded("call reset before step")
        if (plans := np.asarray(actions, np.float32)).shape != self.action_space.shape:
            raise InputError(f"each action is a plan of shape (8, 3), not {plans.shape[1:]}")
        for earlier, plan in zip(self._plans, plans := plans.copy(), strict=True):
            earlier.append(plan)
        self._world.step(plans, PLAN_DT)
        for row in np.flatnonzero(self._ended).tolist():
            self._begin(row, None)
        self._world.start()
        end, view = without_overflow(self._world.size, self._ends_in), self._view()
        reward = np.where(self._ended, 0.0, view.running_score - self._running_score).astype(float)
        self._ended, self._running_score = end != End.RUNNING, view.running_score
        truncated = end == End.TIME_LIMIT
        return _host(view.obs), reward, self._ended & ~truncated, truncated, self._info(end)

    def _held(self, scene: Scene) -> SceneTables:
        tables = tables_of(scene, self._rules, reactive=is_reactive(self._traffic))
        return SceneTables(scene.name, tables.size, lambda: tables)

    def _simulator(self, size: str) -> Simulator:
        options: Any = {"inputs": self._inputs, "extras": ("running_score",), "scored": False}
        return Simulator(size, self._rules, self._traffic, self.num_envs, **options)

    def _view(self) -> Any:
        return jax.tree.map(np.array, self._world.view).unpacked()

    def _begin(self, row: int, scene: str | None) -> None:
        self._scenes[row] = scene or list(self._tables)[self.np_random.integers(len(self._tables))]
        self._plans[row] = []
        self._world.place(row, self._tables[self._scenes[row]], self._rules)

    def _ends_in(self, size: str) -> np.ndarray | None:
        """Each episode's `End`, unless one overflows. In a new class, all are first driven again."""
        if size != self._world.size:
            self._world, waiting = self._simulator(size), np.zeros_like(_ACTION_LIMIT)
            for left in range(max(map(len, self._plans)), -1, -1):
                for row in [row for row, plans in enumerate(self._plans) if len(plans) == left]:
                    self._world.place(row, self._tables[self._scenes[row]], self._rules)
                self._world.start()
                if left:
                    plans = [plans[-left] if len(plans) >= left else waiting for plans in self._plans]
                    self._world.step(np.stack(plans), PLAN_DT)
        return None if End.OVERFLOW in (ends := self._world.ends()) else ends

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


gymnasium.register(
    "Odyssey-v0", entry_point=f"{__name__}:OdysseyEnv", vector_entry_point=f"{__name__}:OdysseyVectorEnv"
)
