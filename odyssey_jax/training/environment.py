"""The environment as pure JAX functions, which draw scenes and places inside `jit`."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray

from odyssey_jax import xla
from odyssey_jax.api import BUNDLED
from odyssey_jax.campaign.scene_list import Source, list_scenes
from odyssey_jax.engine.bank import Bank, Scenes
from odyssey_jax.engine.packing import Packed, pack
from odyssey_jax.engine.programs import Programs, is_ours
from odyssey_jax.episode.compiling import compiling
from odyssey_jax.errors import InputError
from odyssey_jax.inputs.observation import observation_of
from odyssey_jax.loops import select, take
from odyssey_jax.rules import Rules
from odyssey_jax.training.features import flat_observation
from odyssey_jax.training.rewards import DenseReward, Transition
from odyssey_jax.training.task import Task, largest_size
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.sizes import SIZE_CLASSES
from odyssey_jax.world.state import NEVER, State
from odyssey_jax.xla import single_precision

PLACES = 32  # of each scene, at which an episode may start at random


class EnvironmentState(State, kw_only=True):
    """A State that knows its scene, and where the next episode comes from."""

    scene: Int[Array, ""]  # in `Environment.scene_names`
    steps: Int[Array, ""]  # actions so far
    key: PRNGKeyArray


class Environment(struct.PyTreeNode):
    """Scenes, each held once, and the functions of one episode in them. `environment` makes it.

    Give it to `jax.jit` as an argument, or its scenes become constants of the program. Under `jax.vmap`, map
    over keys, states and actions, and not over the environment.
    """

    _task: Task
    _scenes: Scenes
    # With axes of scenes and places. They are made once, or a batch would wait for every warm-up in it.
    _starts: Packed[State]
    _most_steps: Int[Array, ""]
    scene_names: tuple[str, ...] = struct.field(pytree_node=False)

    @single_precision
    @jax.jit
    def reset(self, key: PRNGKeyArray) -> EnvironmentState:
        """A new episode, in a scene and at a place that the key draws."""
        key, draw = jax.random.split(key)
        scene, place = jax.random.randint(draw, (2,), 0, np.array(self._starts.words.shape[:2], np.int32))
        state = take(self._starts, (scene, place)).unpacked().replace(traffic=self._task.traffic)
        return EnvironmentState(**vars(state), scene=scene, steps=jnp.int32(0), key=key)

    @single_precision
    @jax.jit
    def observe(self, state: EnvironmentState) -> Any:
        """The Observation, or its flat form."""
        obs = observation_of(self._scenes.world(state.scene), state, self._task.rules)
        return flat_observation(obs) if self._task.flat else obs

    @single_precision
    @jax.jit
    def step(
        self, state: EnvironmentState, action: Float[Array, "..."]
    ) -> tuple[EnvironmentState, Transition]:
        """The next state, which is of a newly drawn episode if this one has ended, and the Transition."""
        world, state = self._scenes.world(state.scene), state.replace(steps=state.steps + 1)
        action = self._task.checked(jnp.asarray(action, jnp.float32))
        led_to = Transition.into(*self._task.step(world, state, action))
        led_to = led_to.replace(truncated=led_to.truncated | (state.steps >= self._most_steps))
        after = cast(EnvironmentState, led_to.state)
        return select(led_to.terminated | led_to.truncated, self.reset(state.key), after), led_to


def environment(
    scenes: Source | Iterable[Source] | None = None,
    *,
    traffic: str | Traffic = "nr",
    rules: str | Rules = "official",
    inputs: tuple[str, ...] = ("route",),
    action: str = "plan",
    observation: str = "fields",
    start: str = "warmup",
    repeat: int = 1,
    reward: str | DenseReward = "score",
    max_episode_steps: int | None = None,
    size: str | None = None,
) -> Environment:
    """An environment for reinforcement learning in JAX.

    Args:
        scenes: Scenes, files or folders. None is the bundled scenes.
        traffic: "nr", "r" or your own.
        rules: A preset or `Rules`.
        inputs: As in a `Planner`. A flat observation adds those that it needs.
        action: "plan", or an acceleration and a curvature as in `control_plan`: "control" or "smooth".
        observation: "fields" for the Observation, or "flat" for `flat_observation`.
        start: "warmup" for tick 0, "after_warmup" for tick 15, or "random" for a place along the log.
        repeat: The ticks for which an action holds.
        reward: "score" for `reward`, "dense", or a `DenseReward` with your own weights.
        max_episode_steps: Truncates an episode after so many actions.
        size: The least size class. An episode that overflows its class is truncated.
    """
    task = Task.of(
        traffic=traffic,
        rules=rules,
        inputs=inputs,
        action=action,
        observation=observation,
        start=start,
        repeat=repeat,
        reward=reward,
    )
    most_steps = NEVER if max_episode_steps is None else max_episode_steps
    if not isinstance(most_steps, Integral) or most_steps < 1:
        raise InputError(f"max_episode_steps is a positive whole number or None, not {max_episode_steps!r}")
    if size is not None and size not in SIZE_CLASSES:
        raise InputError(f"size is one of {SIZE_CLASSES}, not {size!r}")
    if not (entries := list_scenes(BUNDLED if scenes is None else scenes)):
        raise InputError("an environment needs at least one scene")
    tables = task.tables(entries)
    size = largest_size(tables.values(), size or SIZE_CLASSES[0])
    bank = Bank(next(iter(tables.values())).load(), size, len(tables), room=len(tables))
    for name, one in tables.items():
        bank.place(one._replace(key=name), ())
    places = np.linspace(0, 1, PLACES if start == "random" else 1, dtype=np.float32)
    every = np.meshgrid(np.arange(len(tables), dtype=np.int32), places, indexing="ij")
    with compiling("the starts of an environment's episodes"):
        starts = Programs(__name__).compiled(_starts, None, task, bank.scenes, every, quickly=True)
    most_steps = jnp.int32(min(int(most_steps), NEVER))
    return Environment(task, bank.scenes, starts(task, bank.scenes, every), most_steps, tuple(tables))


def _starts(_: None, task: Task, scenes: Scenes, every: Sequence[Array]) -> Packed[State]:
    def begin(one: list[Array]) -> Packed[State]:
        return pack(task.begin(scenes.world(one[0]), one[1]).replace(traffic=None))

    starts = xla.map_rows(begin, [column.ravel() for column in every], kernel=is_ours(task))
    return jax.tree.map(lambda words: words.reshape(*every[0].shape, -1), starts)
