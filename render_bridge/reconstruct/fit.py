"""A fit in progress: one image a step, on a schedule that is tied to its budget."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import shapely
import torch

from odyssey_jax.errors import InputError
from odyssey_jax.scene.types import AreaKind, Scene
from render_bridge import sky
from render_bridge.logs import LogScene, SensorLog, log_drive, log_scene
from render_bridge.progress import Report
from render_bridge.raster.blocks import HARMONICS, LOGIT, QUAT, SCALE, Shot
from render_bridge.raster.differentiable import rasteriser_for
from render_bridge.raster.views import Poses, View
from render_bridge.reconstruct import density, sampling, seeds
from render_bridge.reconstruct.actors import ActorModel
from render_bridge.reconstruct.adam import Tuned, between
from render_bridge.reconstruct.cameras import CameraModel
from render_bridge.reconstruct.cloud import Cloud, Rows
from render_bridge.reconstruct.heads import Head, with_heads
from render_bridge.reconstruct.loss_kernels import CpuLoss
from render_bridge.reconstruct.losses import Loss, Picture, Weights, torch_loss
from render_bridge.reconstruct.road import road_of
from render_bridge.reconstruct.settings import Settings
from render_bridge.reconstruct.targets import Target, Targets
from render_bridge.reconstruct.update import Step, update

# Learning rates at the start, and the share of each that is left at the end.
MEAN_RATE_PX, QUAT_RATE, SCALE_RATE, LOGIT_RATE = 0.4, 0.01, 0.025, 0.1
COLOUR_RATE, SHEEN_RATE, SKY_RATE = 0.02, 8e-3, 0.03
MEAN_LEFT, OTHERS_LEFT = 0.03, 0.1
# Against the loss summed over pixels; see `update.Step`. Sheen is what the harmonics add to a plain colour.
SHEEN_DECAY, FADE, IN_FREE_SPACE, EPSILON = 0.01, 0.002, 0.05, 1e-4
WEIGHTS = Weights()
# Shares of the budget.
POSES_FROM, GROW_UNTIL, SETTLE_UNTIL, CONTROL_EVERY, HALF_SIZE_UNTIL = 0.02, 0.6, 0.92, 0.025, 0.25
GROWTH = 2.0  # the most Gaussians for each seed, at the seeds' own scale
VISITS_TO_GROW = 10  # the count grows with the root of the visits to an image, over this
MOST_GAUSSIANS = 16_000_000  # each takes 300 bytes, and four times that during density control
LEAST_CONTROL_STEPS = 50
MOST_PIXELS_A_RETURN = 20
SKY_TEXEL_PX, SKY_TEXELS = 4.0, (8, 256)
CURVE_POINTS = 200


class Fit:
    """Fit a log, or a part of its budget at a time.

    Args:
        log: As it is to be trained on, but for the frames that `settings` holds out.
        device: The default is the GPU, if torch has one.
        state: From `Fit.state`, of the same log and settings.

    Attributes:
        progress: The share of the budget that is spent.
        seconds: The budget of `run`, if the settings have minutes.
        scene: The Scene of the log; or None, and then `no_scene` says why.
        curves: Rows of the step, seconds, PSNR on training images [dB], and the number of Gaussians.
    """

    def __init__(
        self,
        log: SensorLog,
        settings: Settings,
        *,
        device: str | torch.device | None = None,
        state: dict[str, np.ndarray] | None = None,
        report: Report = lambda *_: None,
    ) -> None:
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.settings, self._report = settings, report
        self.log = log = log.without({frame for frame in log.frames.tolist() if settings.holds_out(frame)})
        if not log.photos:
            raise InputError(f"every image of {log.name} is held out: choose more frames")
        self._rasteriser = rasteriser_for(self.device)
        self._loss = CpuLoss() if self.device.type == "cpu" else torch_loss
        try:
            self.drive, self.no_scene = log_scene(log), ""
        except InputError as error:
            self.drive, self.no_scene = log_drive(log), str(error)  # type: ignore[assignment]
        self.scene = self.drive.scene if isinstance(self.drive, LogScene) else None
        self.anchor = np.append(self.drive.drive[0, :2, 3], 0)
        self.cameras, self.actors = CameraModel(log, self.drive, self.anchor), ActorModel(log, self.anchor)
        self.targets = targets = Targets(log, self.actors, self.anchor, self.drive.lidar_to_ego)
        pairs, shares = between(self.drive.times_s, np.array([photo.time_s for photo in log.photos]))
        self._rows = pairs[np.arange(len(pairs)), shares.argmax(axis=1)]

        report("Reading the LiDAR", 0)
        sweeps = (points[owners == 0] for owners, points in map(targets.sweep, log.sweeps))
        self.road = road_of(sweeps, self.cameras.drive(), _road_outline(self.scene, self.anchor))
        self._discs_on = self.road if settings.ground else None
        self._weights = (
            sampling.coverage_weights(targets) if settings.coverage_sampling else np.ones(len(targets))
        )
        self._seed_scale = seeds.seed_scale(targets, settings.scale)
        self._focal = max(photo.lens.fx for photo in log.photos) * settings.scale
        self.seconds = 60 * (settings.minutes or 0)
        self.steps, self.progress, self.spent_s = 0, 0.0, 0.0
        self.curves: list[tuple[float, ...]] = []
        self._errors: list[float] = []
        self._queue: list[int] = []
        self._controlled, self._scale, self._compiled = (0, 0.0), 0.0, False
        if state is None:
            self._begin()
        else:
            self._restore(state)
        heads = np.full((sum(len({*head.bodies}) for head in self.heads), 3), np.inf)
        self._bounds = np.concatenate([self.actors.bounds(), heads])

    def run(self, until: float = 1.0, *, after_step: Callable[[], None] = lambda: None) -> None:
        """Take steps until this share of the budget is spent."""
        steps, last = self.settings.steps_for(len(self.targets)), time.monotonic()
        while self.progress < min(until, 1):
            self._step()
            self.steps, now = self.steps + 1, time.monotonic()
            # The first step waits for the compiler, also when a fit is resumed.
            self.spent_s, last = self.spent_s + (now - last) * self._compiled, now
            self._compiled = True
            self.progress = min(self.spent_s / self.seconds if self.seconds else self.steps / steps, 1)
            self._control_density()
            if self.progress * CURVE_POINTS >= len(self.curves) + 1 or self.progress == 1:
                psnr = -10 * np.log10(np.mean(self._errors) + 1e-10)
                self.curves.append((self.steps, self.spent_s, float(psnr), self.cloud.count))
                self._errors = []
            after_step()

    def loss(self, index: int, scale: float | None = None) -> tuple[Shot, Loss, Target, np.ndarray]:
        """Draw a training image, and compare it with its photograph. The last are the shot's bodies."""
        scale = scale or self.settings.scale
        target, lens = self.targets.target(index, scale), self.targets.lens(index, scale)
        view = View(self.cameras.pose(index), lens.intrinsics, antialiased=True)
        bodies, poses = self._bodies(index)
        shot = self.cloud.shot(view, lens, len(target.labels), bodies, poses)
        picture = self.picture(index, view)
        # The paper's depth loss is a mean over the returns, however few there are.
        weights = WEIGHTS._replace(
            depth=WEIGHTS.depth * min(target.pixels / max(target.returns, 1), MOST_PIXELS_A_RETURN)
        )
        loss = self._loss(self._rasteriser.forward(self.cloud.table, shot), target, picture, weights)
        return shot, loss, target, bodies

    def picture(self, index: int, view: View) -> Picture:
        """The sky and the colours of a training image."""
        rays = view.camera_to_world[:3, :3] @ np.linalg.inv(view.intrinsics)
        return Picture(self.sky.values, rays, self.cameras.exposure(index))

    def state(self) -> dict[str, np.ndarray]:
        """All that a later Fit needs to go on as this one would. The arrays are not copies."""
        cloud = self.cloud
        numbers = self.steps, self.progress, self.spent_s, self.seconds, self._seeds, *self._controlled
        return {
            "table": cloud.table.numpy(force=True),
            "notes": cloud.notes.numpy(force=True),
            "bodies": cloud.bodies,
            "spheres": cloud.spheres,
            "numbers": np.array(numbers),
            "heads": np.array([(head.signal, *head.bodies) for head in self.heads], int),
            "curves": np.array(self.curves),
            "errors": np.array(self._errors),
            "queue": np.array(self._queue, int),
            **{name: tuned.state for name, tuned in self._tuned.items()},
        }

    @property
    def _tuned(self) -> dict[str, Tuned]:
        return self.cameras.tuned | {"actors": self.actors.twists, "sky": self.sky}

    def _begin(self) -> None:
        targets, scale = self.targets, self.settings.scale
        size = int(np.clip(2 * self._focal / SKY_TEXEL_PX, *SKY_TEXELS))
        corrected, advance = self.settings.colour_correction, partial(self._report, "Finding depths")
        found, colours, gains = seeds.start_of(
            targets, self.road, self._seed_scale, size, gains=corrected, advance=advance
        )
        self.cameras.begin_with(gains)
        if not len(found.points):
            raise InputError(f"no camera of {self.log.name} sees a LiDAR return or any texture")
        self.sky = Tuned(sky.filled(colours).astype(np.float32), 1e-2)
        self.heads: list[Head] = []
        if self.scene is not None and self.scene.signals:
            found, self.heads = with_heads(
                found, targets, self.road, self.scene, self.anchor, self._rows, scale
            )
        rows = density.first_rows(found, scale / self._seed_scale, self._discs_on)
        rows = density.settled(rows, self._discs_on, self._focal)
        self.cloud = Cloud.of(Rows(*(column.to(self.device) for column in rows)))
        self._seeds = self.cloud.count

    def _restore(self, state: dict[str, Any]) -> None:
        table, notes = (torch.tensor(state[name], device=self.device) for name in ("table", "notes"))
        self.cloud = Cloud(table, notes, state["bodies"], state["spheres"])
        self.sky = Tuned(state["sky"][:, 0], 1e-2)
        for name, tuned in self._tuned.items():
            tuned.state[:] = state[name]
        steps, self.progress, self.spent_s, self.seconds, count, step, progress = state["numbers"].tolist()
        self.steps, self._seeds, self._controlled = int(steps), int(count), (int(step), progress)
        self.heads = [Head(signal, tuple(bodies)) for signal, *bodies in state["heads"].tolist()]
        self.curves = list(map(tuple, state["curves"].tolist()))
        self._errors, self._queue = state["errors"].tolist(), state["queue"].tolist()

    def _step(self) -> None:
        if not self._queue:
            random = np.random.default_rng([self.settings.seed, self.steps])
            self._queue = sampling.cycle(self._weights, random).tolist()
        index, scale = self._queue.pop(), self._scale_now()
        self.targets.read_ahead(self._queue, scale)
        shot, loss, target, bodies = self.loss(index, scale)
        self._errors.append(loss.squared_error)

        pace = OTHERS_LEFT**self.progress
        self.sky.step(loss.texels, loss.sky, pace * SKY_RATE)
        if self.settings.colour_correction:
            self.cameras.step_colours(index, loss.exposure / target.pixels, pace)
        if not len(shot.ranges):
            return
        gradients = self._rasteriser.backward(loss.image)
        counts = np.diff([0, QUAT, SCALE, LOGIT, HARMONICS, HARMONICS + 3, self.cloud.table.shape[1]])
        others = pace * np.array([QUAT_RATE, SCALE_RATE, LOGIT_RATE, COLOUR_RATE, SHEEN_RATE])
        rates = np.repeat([MEAN_RATE_PX * MEAN_LEFT**self.progress, *others], counts)
        decays = np.repeat([0, 0, 0, 0, 0, SHEEN_DECAY], counts)
        focal = shot.view.intrinsics[0, 0] * self.settings.scale / scale
        step = Step(rates, decays, self._bounds[bodies], target.free_m, focal, FADE, IN_FREE_SPACE, EPSILON)
        update(self.cloud, shot, gradients, step)
        if self.progress >= POSES_FROM:
            placed = self.targets.placements[index]
            self.cameras.step_pose(index, gradients.camera, pace)
            self.actors.step(placed, gradients.bodies[: len(placed.bodies)], pace)

    def _bodies(self, index: int) -> tuple[np.ndarray, Poses]:
        """Those of an image, with each signal head in the light of that time."""
        placed, signals = self.targets.placements[index], self.scene.signals if self.scene else ()
        heads = [head.bodies[signals[head.signal].state[self._rows[index]]] for head in self.heads]
        poses = np.concatenate([self.actors.poses(placed), np.tile(np.eye(4), (len(heads), 1, 1))])
        return np.append(placed.bodies, np.array(heads, int)), poses

    def _scale_now(self) -> float:
        """Large images begin at half their size."""
        scale = self.settings.scale
        scale /= 2 if self.progress < HALF_SIZE_UNTIL and scale / 2 >= self._seed_scale else 1
        if scale not in (self._scale, self._seed_scale):
            self.targets.forget()
        self._scale = scale
        return scale

    def _control_density(self) -> None:
        """This passes over all Gaussians, but only once in as many steps as there are images, or more."""
        step, progress = self._controlled
        waited = self.steps - step >= max(len(self.targets), LEAST_CONTROL_STEPS)
        if not waited or self.progress - progress < CONTROL_EVERY or self.progress > SETTLE_UNTIL:
            return
        rows = density.pruned(self.cloud.rows())
        if self.progress <= GROW_UNTIL:
            visits = self.steps / self.progress / len(self.targets)
            zoom = self.settings.scale / self._seed_scale
            most = min(GROWTH * zoom**2, MOST_GAUSSIANS / self._seeds)
            growth = max(min(zoom * (visits / VISITS_TO_GROW) ** 0.5, most), 1)
            rows = density.grown(rows, int(self._seeds * growth ** (self.progress / GROW_UNTIL)))
        if len(rows.bodies):
            self.cloud = Cloud.of(density.settled(rows, self._discs_on, self._focal))
        self._controlled = self.steps, self.progress


def _road_outline(scene: Scene | None, anchor: np.ndarray) -> shapely.Geometry | None:
    """Where the map has road, if there is a map."""
    if scene is None or not scene.has_lane_map:
        return None
    areas = [area.polygon for area in scene.road.areas if area.kind != AreaKind.WALKWAY]
    polygons = shapely.make_valid(np.array([*(lane.polygon for lane in scene.road.lanes), *areas], object))
    return shapely.transform(shapely.union_all(polygons), lambda xy: xy - anchor[None, :2])
