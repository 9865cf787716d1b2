"""Gymnasium environments: `gymnasium.make("odyssey_jax.training.gym:Odyssey-v0")`, and `make_vec`."""

import functools
import operator
import os
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from odyssey_jax.api import BUNDLED
from odyssey_jax.campaign.scene_list import Source, list_scenes
from odyssey_jax.ego.arcs import PLAN_TIMES
from odyssey_jax.errors import InputError, import_extra
from odyssey_jax.loops import take
from odyssey_jax.rules import Rules
from odyssey_jax.training.episodes import Episodes
from odyssey_jax.training.features import FEATURE_LIMIT, FEATURES
from odyssey_jax.training.forks import InProcess, InSubprocess, has_inherited_jax
from odyssey_jax.training.rewards import DenseReward
from odyssey_jax.training.task import Task, largest_size
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.overflow import without_overflow
from odyssey_jax.world.state import End

import_extra("gymnasium", "gym")

import gymnasium  # noqa: E402
from gymnasium import spaces, vector  # noqa: E402
from gymnasium.utils import seeding  # noqa: E402

Arrays = dict[str, np.ndarray]

# Each of the 8 poses of a plan may lie as far away as 40 m/s would take the ego.
_ACTION_LIMITS = {
    "plan": np.column_stack([40 * PLAN_TIMES, 40 * PLAN_TIMES, np.full(8, np.pi)]).astype(np.float32),
    "control": np.ones(2, np.float32),
    "smooth": np.ones(2, np.float32),
}


class _Episode(NamedTuple):
    """All that it takes to drive an episode again."""

    scene: str
    place: float
    actions: list[np.ndarray]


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
        max_episode_steps: int | None = None,  # as in `gymnasium.make`, where -1 is no limit too
        action: str = "plan",  # these five are as in `odyssey_jax.environment`
        observation: str = "fields",
        start: str = "warmup",
        repeat: int = 1,
        reward: str | DenseReward = "score",
    ) -> None:
        if has_inherited_jax():
            raise InputError(
                "JAX cannot run in a process that was forked after it had started: "
                "start the process with multiprocessing's method 'spawn'"
            )
        self._most_steps = np.inf if max_episode_steps in (None, -1) else max_episode_steps
        if not isinstance(self._most_steps, int | float | np.integer) or not self._most_steps >= 1:
            raise InputError(f"max_episode_steps is a positive number or None, not {max_episode_steps!r}")
        self._task = Task.of(
            traffic=traffic,
            rules=rules,
            inputs=inputs,
            action=action,
            observation=observation,
            start=start,
            repeat=repeat,
            reward=reward,
        )
        entries = list_scenes(BUNDLED if scenes is None else scenes)
        if not entries or not isinstance(num_envs, int | np.integer) or num_envs < 1:
            raise InputError("an environment needs at least one scene, and a whole num_envs of at least 1")
        self.num_envs, self._tables = num_envs, self._task.tables(entries)
        self.scene_names, self._ended = tuple(self._tables), np.zeros(num_envs, bool)
        self._generators: dict[int, np.random.Generator] = {}  # each row draws its own scenes
        self._episodes: dict[int, _Episode] = {}
        self._world = self._rows_of(largest_size(self._tables.values()))
        self.single_observation_space = (
            spaces.Box(-FEATURE_LIMIT, FEATURE_LIMIT, (FEATURES,))
            if self._task.flat
            else spaces.Dict({name: _space(rows[0]) for name, rows in self._observe().items()})
        )
        self.single_action_space = spaces.Box(-_ACTION_LIMITS[action], _ACTION_LIMITS[action])
        self.observation_space = vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = vector.utils.batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Arrays]:
        """Begin an episode in each row, or in those of `options["reset_mask"]`.

        Each draws a scene, or takes the one that `options["scene"]` names. With random starts it draws a
        place too, or takes `options["place"]`. A single seed stands for `seed`, `seed + 1` and so on.
        """
        options = options or {}
        scene, place, chosen = (
            options.get("scene"),
            options.get("place"),
            self._chosen(options.get("reset_mask")),
        )
        if scene is not None and scene not in self._tables:
            raise InputError(f"this environment has no scene {scene!r}")
        if place is not None and not (
            self._task.start == "random" and isinstance(place, Real) and 0 <= float(place) <= 1
        ):
            raise InputError(f'a place needs start="random", and is a number from 0 to 1, not {place!r}')
        seeds: Any = seed
        if np.ndim(seeds) == 0:
            super().reset(seed=None if seed is None else operator.index(seeds))
            seeds = [None if seed is None else seeds + row for row in range(self.num_envs)]
        if len(seeds) != self.num_envs:
            raise InputError(f"a list of seeds must have {self.num_envs} entries, not {len(seeds)}")
        rows = np.flatnonzero(chosen).tolist()
        self._generators |= {
            row: seeding.np_random(operator.index(seeds[row]))[0] for row in rows if seeds[row] is not None
        }
        for row in rows:
            self._begin(row, scene, None if place is None else float(place))
        self._ended, (_, end) = self._ended & ~chosen, self._outcome(None)
        return self._observe(), self._info(end, chosen)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Arrays]:
        """Hold each action for `repeat` ticks. That of an episode that has just ended is ignored."""
        if not self._episodes:
            raise gymnasium.error.ResetNeeded("call reset before step")
        actions = self._task.checked(np.array(actions, np.float32), self.num_envs)
        for row, action in enumerate(actions):
            if self._ended[row]:
                self._begin(row)
            else:
                self._episodes[row].actions.append(action)
        reward, end = self._outcome(actions)
        steps = np.array([len(self._episodes[row].actions) for row in range(self.num_envs)])
        terminated = (end != End.RUNNING) & (end != End.TIME_LIMIT)
        truncated = (end == End.TIME_LIMIT) | (steps >= self._most_steps)
        self._ended, info = terminated | truncated, self._info(end, np.ones(self.num_envs, bool))
        return self._observe(), reward.astype(float), terminated, truncated, info

    def _chosen(self, reset_mask: Any) -> np.ndarray:
        mask = np.ones(self.num_envs, bool) if reset_mask is None else np.asarray(reset_mask)
        if mask.dtype != bool or mask.shape != (self.num_envs,) or not mask.any():
            raise InputError(f"reset_mask is {self.num_envs} booleans, with one true at least, not {mask!r}")
        if not (mask.all() or self._episodes):
            raise gymnasium.error.ResetNeeded("reset all episodes before some of them")
        return mask

    def _rows_of(self, size: str) -> Episodes:
        return Episodes(self._task, self._tables.values(), size, self.num_envs)

    def _observe(self) -> Any:
        return self._world.observe() if self._task.flat else _host(self._world.observe())

    def _begin(self, row: int, scene: str | None = None, place: float | None = None) -> None:
        generator = self._generators.get(row, self.np_random)
        scene, place = _drawn(self.scene_names, self._task.start, generator, scene, place)
        self._episodes[row] = _Episode(scene, place or 0.0, [])
        self._world.place(row, self._tables[scene], place or 0.0)

    def _outcome(self, actions: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Each row's reward and `End`. If an episode overflows, all are driven again in a larger class."""

        def attempt(size: str) -> tuple[np.ndarray, np.ndarray] | None:
            reward, end = self._world.step(actions) if size == self._world.size else self._again(size)
            return None if End.OVERFLOW in end else (reward, end)

        return without_overflow(self._world.size, attempt)

    def _again(self, size: str) -> tuple[np.ndarray, np.ndarray]:
        """Each episode begins just so early that all reach their last actions together."""
        self._world, actions = self._rows_of(size), np.zeros(self.action_space.shape or (), np.float32)
        for left in range(max(len(episode.actions) for episode in self._episodes.values()), -1, -1):
            for row, (scene, place, taken) in self._episodes.items():
                if len(taken) == left:
                    self._world.place(row, self._tables[scene], place)
                elif len(taken) > left:
                    actions[row] = taken[-left - 1]
            outcome = self._world.step(actions)
        return outcome

    def _info(self, end: np.ndarray, given: np.ndarray) -> Arrays:
        scenes = np.array([self._episodes[row].scene for row in range(self.num_envs)], object)
        values = {"scene": scenes, "end": np.array([End(n).name.lower() for n in end], object)}
        return values | {f"_{name}": given.copy() for name in values}


class OdysseyEnv(gymnasium.Env):
    """One episode at a time. It takes the keywords of `OdysseyVectorEnv`."""

    def __init__(self, **options: Any) -> None:
        self._options, self._ended, self._process = options, False, 0
        self._open()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        """Draw a scene and a place, or take `options["scene"]` and `options["place"]`."""
        super().reset(seed=seed)
        if self._process != os.getpid():
            self._open()
        options, start = options or {}, self._options.get("start", "warmup")
        scene, place = _drawn(self._names, start, self.np_random, options.get("scene"), options.get("place"))
        obs, info = self._one.call(OdysseyVectorEnv.reset, options={"scene": scene, "place": place})
        self._ended = False
        return take(obs, 0), _single_info(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        """Hold the action for `repeat` ticks. After an episode's end, begin another."""
        if self._process != os.getpid():
            raise gymnasium.error.ResetNeeded("call reset before step, in a new process and after close")
        if self._ended:
            obs, info = self.reset()
            return obs, 0.0, False, False, info
        obs, reward, terminated, truncated, info = self._one.call(
            OdysseyVectorEnv.step, np.asarray(action)[None]
        )
        self._ended = bool(terminated[0] or truncated[0])
        return take(obs, 0), float(reward[0]), bool(terminated[0]), bool(truncated[0]), _single_info(info)

    def close(self) -> None:
        """End the process that the environment may have started."""
        if self._process == os.getpid() and isinstance(self._one, InSubprocess):
            self._one.close()
            self._process = 0

    def _open(self) -> None:
        make = functools.partial(OdysseyVectorEnv, 1, **self._options)
        self._one: InProcess | InSubprocess = InSubprocess(make) if has_inherited_jax() else InProcess(make)
        self._process = os.getpid()
        self._names, self.observation_space, self.action_space = self._one.call(
            operator.attrgetter("scene_names", "single_observation_space", "single_action_space")
        )


def _drawn(
    names: Sequence[str], start: str, generator: np.random.Generator, scene: str | None, place: float | None
) -> tuple[str, float | None]:
    """A scene and, for a random start, a place, unless they are given."""
    scene = names[int(generator.integers(len(names)))] if scene is None else scene
    return scene, generator.random() if place is None and start == "random" else place


def _space(value: np.ndarray) -> spaces.Box:
    if value.dtype == bool:
        return spaces.Box(0, 1, value.shape, value.dtype.type)
    if value.dtype == np.uint8:  # an image
        return spaces.Box(0, 255, value.shape, value.dtype.type)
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
