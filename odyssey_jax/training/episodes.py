"""Rows of training episodes that the host steps, in the engine's kernel and with its kept programs."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax import xla
from odyssey_jax.engine.bank import Bank, Scenes, SceneTables
from odyssey_jax.engine.packing import Packed, pack
from odyssey_jax.engine.programs import Programs, is_ours
from odyssey_jax.engine.rows import zeros
from odyssey_jax.episode.compiling import compiling
from odyssey_jax.inputs.observation import Observation, observation_of
from odyssey_jax.training.features import flat_observation
from odyssey_jax.training.task import ACTION_SHAPES, Task
from odyssey_jax.world.state import State

_ROOM = 128  # scenes, even for a few rows: putting one on the device takes as long as 20 steps of one row


class Rows(NamedTuple):
    """Everything that changes, with a first axis of rows."""

    state: Packed[State]  # without the traffic, which all rows share
    obs: Packed[Observation]
    reward: Float[Array, "*rows"]
    end: Int[Array, "*rows"]


class Request(NamedTuple):
    """What each row is to do."""

    active: Bool[np.ndarray, "*rows"]
    begins: Bool[np.ndarray, "*rows"]
    scene: Int[np.ndarray, "*rows"]  # in the bank
    place: Float[np.ndarray, "*rows"]
    action: Float[np.ndarray, "..."]


class Episodes:
    """So many rows in one size class. A scene is on the device once, however many rows drive it."""

    def __init__(self, task: Task, scenes: Collection[SceneTables], size: str, width: int) -> None:
        self.size, self._task = size, task
        # Room in powers of two lets other sets of scenes share the programs.
        room = min(max(width, _ROOM), 1 << (len(scenes) - 1).bit_length())
        self._bank = Bank(next(iter(scenes)).load(), size, width, room=room)
        self._programs = Programs(__name__)
        self._step: Callable | None = None
        kinds = bool, bool, np.int32, np.float32
        idle = np.zeros((width, *ACTION_SHAPES[task.action]), np.float32)
        self._request = Request._make([*(np.zeros(width, kind) for kind in kinds), idle])
        self._placed, self._flat = np.zeros(width, bool), None
        leaves, tree = jax.tree.flatten(
            self._programs.shapes(_blank, None, task, self._bank.scenes, self._request)
        )
        self._rows = jax.tree.unflatten(tree, self._programs.compiled(zeros, leaves)())

    def place(self, row: int, scene: SceneTables, place: float = 0.0) -> None:
        """Let the next `step` begin a new episode in a row. `place` is as in `Task.begin`."""
        request, self._placed[row] = self._request, False
        request.scene[row] = self._bank.place(scene, set(request.scene[self._placed].tolist()))
        request.place[row], request.begins[row], self._placed[row] = place, True, True

    def step(
        self, actions: Float[np.ndarray, "rows ..."] | None = None
    ) -> tuple[Float[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
        """Begin the episodes that were placed, and let the others act, if there are actions.

        Gives each row's last reward, and its `End`.
        """
        request = self._request
        if actions is not None:
            request.action[:] = actions
        request.active[:] = request.begins if actions is None else self._placed
        arguments = self._task, self._bank.scenes, self._rows, request
        if self._step is None:
            with compiling(f"an environment for {self.size} scenes"):
                self._step = self._programs.compiled(_step, None, *arguments, donate=(2,))
        self._rows, self._flat = self._step(*arguments)
        outcome = np.array(self._rows.reward), np.array(self._rows.end)  # which waits for the device
        request.begins[:] = False
        return outcome

    def observe(self) -> Any:
        """Each row's Observation or its flat form, in new arrays on the host."""
        if self._task.flat:
            return np.array(self._flat)
        return jax.tree.map(np.array, self._rows.obs).unpacked()


def _row(task: Task, scenes: Scenes, scene: Int[Array, ""], state: State, reward: Float[Array, ""]) -> Rows:
    obs = observation_of(scenes.world(scene), state, task.rules)
    return Rows(pack(state.replace(traffic=None)), pack(obs), reward, state.end)


def _blank(_: None, task: Task, scenes: Scenes, request: Request) -> Rows:
    """Rows of the right shapes."""

    def one(scene: Int[Array, ""]) -> Rows:
        return _row(task, scenes, scene, task.placed(scenes.world(scene), jnp.int32(0)), jnp.float32(0))

    return xla.map_rows(one, jnp.asarray(request.scene), kernel=is_ours(task))


def _step(_: None, task: Task, scenes: Scenes, rows: Rows, request: Request) -> tuple[Rows, Array | None]:
    """With the flat observations, if the task has those: a call of their own would cost more than they do."""

    def one(pair: tuple[Rows, Any]) -> tuple[Rows, Any]:
        row, asked = pair
        state = row.state.unpacked().replace(traffic=task.traffic)
        outcome = task.begin_or_step(
            scenes.world(asked.scene), state, asked.action, asked.begins, asked.place
        )
        return _row(task, scenes, asked.scene, *outcome), asked

    rows, _asked = xla.update_rows(one, (rows, request), jnp.asarray(request.active), kernel=is_ours(task))
    return rows, jax.vmap(flat_observation)(rows.obs.unpacked()) if task.flat else None
