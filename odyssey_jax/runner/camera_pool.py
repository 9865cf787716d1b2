"""A pool that renders each tick's images before it asks the planner."""

import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8, UInt32

from odyssey_jax.errors import InputError
from odyssey_jax.loops import select, take
from odyssey_jax.metrics.score import Score
from odyssey_jax.rules import Rules
from odyssey_jax.runner.frames import Snapshot
from odyssey_jax.runner.host_planner import Batch, HostPlanner
from odyssey_jax.runner.host_pool import HostPool, Mask, Plans, Ticket, _View
from odyssey_jax.runner.planner_lookup import blaming
from odyssey_jax.runner.records import Failure
from odyssey_jax.runner.sensor import Sensor, cameras_of
from odyssey_jax.scene.types import Scene
from odyssey_jax.world.interfaces import Observation, Planner, Traffic
from odyssey_jax.world.state import Trace

Pictures = UInt8[Array, "width cameras rows columns 3"]

_snapshots = jax.jit(jax.vmap(Snapshot.of))


class CameraPool(HostPool[Ticket]):
    """Poses go to the sensor through the host, and images come back through DLPack."""

    def __init__(
        self, planner: Planner | HostPlanner, sensor: Sensor, rules: Rules, traffic: Traffic, width: int
    ) -> None:
        super().__init__(
            planner if isinstance(planner, HostPlanner) else _Traced(planner), rules, traffic, width
        )
        self._sensor, self._cameras = sensor, cameras_of(planner)
        self._scenes: dict[int, tuple[Scene, Any]] = {}  # by row, with what the sensor's `open` returned
        # The newest is kept even without history: its memory must not go back to the sensor while in use.
        self._past: deque[Pictures] = deque(maxlen=max(self._cameras.history_ticks, default=0) + 1)
        self._first: Pictures | None = None
        weakref.finalize(self, _close_all, sensor, self._scenes)  # for a run that stops early

    def _advance(self) -> Iterator[tuple[Ticket, Trace, Score]]:
        ended = list(super()._advance())
        for row in [row for row in self._scenes if self._tickets[row] is None]:
            self._sensor.close(self._scenes.pop(row)[1])
        yield from ended

    def _plans(self, view: _View, active: Mask) -> Plans:
        """A row whose scene the sensor refuses gets NaN, which ends its episode."""
        assert self._device is not None
        for row in np.flatnonzero(active).tolist():
            if row not in self._scenes:
                self._open(row)
        seeing = active & np.isin(np.arange(len(active)), list(self._scenes))
        if not seeing.any():
            return np.full(self._shape, np.nan, np.float32)
        worlds, rows = self._device
        obs = self._with_images(view.obs, jax.device_get(_snapshots(worlds, rows.loop.state)), seeing)
        plans = super()._plans(view._replace(obs=obs), seeing)
        plans[active & ~seeing] = np.nan
        return plans

    def _open(self, row: int) -> None:
        ticket = self._tickets[row]
        assert ticket is not None and ticket.scene is not None
        try:
            self._scenes[row] = ticket.scene, self._sensor.open(ticket.scene)
        except InputError as error:
            ticket.failure = Failure("input_missing", str(error))
        except Exception as error:
            ticket.failure = Failure.of("infra_fail", error)

    def _with_images(self, obs: Observation, snapshots: Snapshot, seeing: Mask) -> Observation:
        cameras = self._cameras
        frames = [
            take(snapshots, row).frame(*self._scenes[row]) if sees else None
            for row, sees in enumerate(seeing)
        ]
        images, intrinsics, mounts = (
            _imported(array, obs.tick) for array in self._sensor.render(frames, cameras)
        )
        if images.shape != (wanted := (len(frames), len(cameras.names), cameras.height, cameras.width, 3)):
            raise InputError(f"the sensor gave images of the shape {images.shape}, not {wanted}")
        self._past.append(images)
        obs = obs.replace(images=images, intrinsics=intrinsics, camera_to_ego=mounts)
        if not cameras.history_ticks:
            return obs
        if self._first is None or (snapshots.tick[seeing] == 0).any():
            self._first = _where(snapshots.tick == 0, images, images if self._first is None else self._first)
        past = [self._past[max(len(self._past) - 1 - ago, 0)] for ago in cameras.history_ticks]
        early = snapshots.tick[None] < np.array(cameras.history_ticks)[:, None]
        return obs.replace(past_images=_history(early, self._first, past))


class _Traced(HostPlanner):
    """A JAX planner, compiled for the whole batch and asked once a tick."""

    def __init__(self, planner: Planner) -> None:
        self.plan_dt, self.inputs, self._planner = planner.plan_dt, planner.inputs, jax.device_put(planner)

    def init(self, rows: int) -> Any:
        return _memories(self._planner, np.zeros(rows, np.uint32))

    def plan(self, memory: Any, batch: Batch) -> tuple[Any, Any]:
        if batch.first.any():
            memory = _where(batch.first, _memories(self._planner, batch.seed), memory)
        with blaming(self._planner):
            return _plan(self._planner, memory, batch.obs)


def _imported(array: Any, beside: Array) -> Array:
    """The same memory, if the sensor's device is the world's. Otherwise a copy."""
    (device,) = beside.devices()
    if device.platform == "cpu" and array.__dlpack_device__()[0] != 1:  # DLPack's number for the CPU
        array = np.from_dlpack(array, device="cpu")
    return jax.device_put(array if isinstance(array, np.ndarray) else jax.dlpack.from_dlpack(array), device)


def _close_all(sensor: Sensor, scenes: dict[int, tuple[Scene, Any]]) -> None:
    for _, opened in scenes.values():
        sensor.close(opened)


_where = jax.jit(jax.vmap(select))


@jax.jit
def _history(early: Bool[Array, "times width"], first: Pictures, past: list[Pictures]) -> Array:
    """Times before an episode's start show its first images."""
    return jnp.stack(
        [_where(before, first, images) for before, images in zip(early, past, strict=True)], axis=1
    )


@jax.jit
def _memories(planner: Planner, seeds: UInt32[Array, " width"]) -> Any:
    return jax.vmap(lambda seed: planner.init(jax.random.key(seed)))(seeds)


@jax.jit
def _plan(planner: Planner, memory: Any, obs: Observation) -> tuple[Any, Float[Array, "width poses 3"]]:
    return jax.vmap(planner.plan)(memory, obs)
