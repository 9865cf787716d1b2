"""Planners and a sensor that cost next to nothing. With them, all tests share one compiled world."""

import numpy as np

import odyssey_jax as oj
from odyssey_jax import dataset

CAMERAS = oj.Cameras(names=("CAM_L0", "CAM_F0"), scale=0.01)
TIMES = 0.5 * np.arange(1, 9)


class Clock:
    """Its images show the tick, the camera's number and how many actors there are."""

    def __init__(self, refuses=(), dies_after=np.inf):
        self._refuses, self._dies_after, self._drawn, self._open = refuses, dies_after, [], 0

    def open(self, scene):
        if scene.name in self._refuses:
            raise oj.InputError(f"no Gaussians for {scene.name}")
        self._open += 1
        return scene.name

    def close(self, scene):
        self._open -= 1

    def settings(self):
        return {"name": "clock"}

    def render(self, frames, cameras):
        if len(self._drawn) > self._dies_after:
            raise KeyboardInterrupt
        self._drawn += [(frame.scene, frame.tick) for frame in frames if frame]
        shape = len(frames), len(cameras.names)
        images = np.zeros((*shape, cameras.height, cameras.width, 3), np.uint8)
        for row, camera in np.ndindex(shape):
            if frame := frames[row]:
                images[row, camera] = frame.tick % 256, camera, len(frame.actors)
        return oj.Images(images, *(np.tile(np.eye(n, dtype=np.float32), (*shape, 1, 1)) for n in (3, 4)))


class Straight(oj.HostPlanner):
    """Keeps one speed, and notes which fields it was shown."""

    inputs = ()

    def __init__(self, speed_mps=3.0, inputs=(), plan_dt=0.5, fails_in=""):
        self.speed_mps, self.inputs, self.plan_dt, self.fails_in = speed_mps, inputs, plan_dt, fails_in
        self._shown = set()

    def plan(self, memory, batch):
        if any(self.fails_in == name.partition("/")[0] for name in filter(None, batch.episode)):
            raise ValueError("it cannot drive here")
        self._shown |= {name for name, value in vars(batch.obs).items() if value is not None}
        ahead = self.speed_mps * self.plan_dt * np.arange(1, round(4 / self.plan_dt) + 1)
        return memory, np.tile(np.outer(ahead, [1, 0, 0]), (len(batch.active), 1, 1))


def record(scenes, **options):
    sensor = {} if options.get("cameras", CAMERAS) is None else {"sensor": Clock()}
    return dataset.record(scenes, **{"teacher": "route", "cameras": CAMERAS, "width": 2} | sensor | options)


def contents(folder):
    return {file.name: file.read_bytes() for file in dataset.episode_files(folder)}
