"""A Policy that renders each tick's images and passes them to another Policy."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8

from odyssey_jax.engine.failures import Failure
from odyssey_jax.engine.packing import Packed
from odyssey_jax.engine.policy import Episode, Policy, Request
from odyssey_jax.engine.sensor import Sensor, check_images
from odyssey_jax.engine.view import Snapshot, View
from odyssey_jax.errors import InputError
from odyssey_jax.inputs.cameras import Cameras
from odyssey_jax.loops import select, take

Pictures = UInt8[Array, "rows cameras height width 3"]


@dataclass
class _Memory:
    inner: Any
    # The newest images are kept even without history: the sensor must not reuse their memory too soon.
    past: deque[Pictures]
    began: Int[np.ndarray, " rows"]  # the tick of each episode's first images; a start midway is not at 0
    first: Pictures | None = None
    opened: dict[Episode, Any] = field(default_factory=dict)  # what the sensor's `open` returned
    shape: tuple[int, ...] = ()  # of the last plans


class CameraPolicy(Policy[_Memory]):
    """Poses go to the sensor through the host, and images come back through DLPack."""

    needs_scenes = True

    def __init__(self, policy: Policy, sensor: Sensor, cameras: Cameras) -> None:
        self._policy, self._sensor, self._cameras = policy, sensor, cameras
        self.inputs, self.plan_dt, self.extras = policy.inputs, policy.plan_dt, (*policy.extras, "snapshot")

    def begin(self, width: int) -> _Memory:
        past = deque[Pictures](maxlen=max(self._cameras.history_ticks, default=0) + 1)
        return _Memory(self._policy.begin(width), past, np.zeros(width, int), shape=self.plans_shape(width))

    def most_episodes(self, memory: _Memory, width: int) -> int:
        return self._policy.most_episodes(memory.inner, width)

    def plan(self, memory: _Memory, request: Request) -> Any:
        """An episode whose scene the sensor refuses gets NaN."""
        for ended in [episode for episode in memory.opened if episode not in request.episodes]:
            self._sensor.close(memory.opened.pop(ended))
        for episode in request.episodes:
            if episode is not None and episode not in memory.opened:
                self._open(memory, episode)
        seeing = [episode if episode in memory.opened else None for episode in request.episodes]
        if not any(seeing):
            return np.full(memory.shape, np.nan, np.float32)
        request, refused = request._replace(episodes=seeing), seeing != list(request.episodes)
        plans = self._policy.plan(memory.inner, request._replace(images=self._images(memory, request)))
        memory.shape = plans.shape
        return (
            np.where(np.array(seeing, bool)[:, None, None], plans, np.float32(np.nan)) if refused else plans
        )

    def end(self, memory: _Memory) -> None:
        while memory.opened:
            self._sensor.close(memory.opened.popitem()[1])
        self._policy.end(memory.inner)

    def _open(self, memory: _Memory, episode: Episode) -> None:
        assert episode.scene is not None
        try:
            memory.opened[episode] = self._sensor.open(episode.scene)
        except InputError as error:
            episode.failure = Failure("input_missing", str(error))
        except Exception as error:
            episode.failure = Failure.of("infra_fail", error)

    def _images(self, memory: _Memory, request: Request) -> dict[str, Array]:
        cameras, snapshots = self._cameras, jax.device_get(_snapshots(request.view))
        frames = [
            take(snapshots, row).frame(episode.scene, memory.opened[episode]) if episode else None
            for row, episode in enumerate(request.episodes)
        ]
        images, intrinsics, mounts = (
            _imported(array, request.view.words) for array in self._sensor.render(frames, cameras)
        )
        check_images(images.shape, len(frames), cameras)
        memory.past.append(images)
        if request.recorder:
            request.recorder.add_images(cameras.names, images, request.episodes)
        fields = {"images": images, "intrinsics": intrinsics, "camera_to_ego": mounts}
        if not cameras.history_ticks:
            return fields
        if request.first is not None or memory.first is None:
            memory.first = images if memory.first is None else _where(request.first, images, memory.first)
        if request.first is not None:
            memory.began = np.where(request.first, snapshots.tick, memory.began)
        past = [memory.past[max(len(memory.past) - 1 - ago, 0)] for ago in cameras.history_ticks]
        early = (snapshots.tick - memory.began)[None] < np.array(cameras.history_ticks)[:, None]
        return fields | {"past_images": _history(early, memory.first, past)}


def _imported(array: Any, beside: Array) -> Array:
    """The same memory, if the sensor's device is the world's. Otherwise a copy."""
    (device,) = beside.devices()
    if device.platform == "cpu" and array.__dlpack_device__()[0] != 1:  # DLPack's number for the CPU
        array = np.from_dlpack(array, device="cpu")
    return jax.device_put(array if isinstance(array, np.ndarray) else jax.dlpack.from_dlpack(array), device)


@jax.jit
def _snapshots(view: Packed[View]) -> Snapshot | None:
    return view.unpacked().snapshot


_where = jax.jit(jax.vmap(select))


@jax.jit
def _history(early: Bool[Array, "times rows"], first: Pictures, past: list[Pictures]) -> Array:
    """Times before an episode's start show its first images."""
    return jnp.stack(
        [_where(before, first, images) for before, images in zip(early, past, strict=True)], axis=1
    )
