"""From a fit to a GaussianScene, and the sensor's images of that scene at the poses of photographs."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, UInt8

from odyssey_jax.rules import DT
from odyssey_jax.world.log_table import origin, rear_axle
from render_bridge import ground, sky
from render_bridge.gaussians import Gaussians, join
from render_bridge.logs import Photo
from render_bridge.logs.poses import interpolated
from render_bridge.models import Model, Skinned
from render_bridge.raster.views import Chunks, Part, Pose, Poses, View
from render_bridge.reconstruct import density
from render_bridge.reconstruct.fit import Fit
from render_bridge.rig import Rig
from render_bridge.scene import Actor, GaussianScene, Lamps, on_device
from render_bridge.sensor import draw

HALF_A_LEVEL = 0.5 / 255  # the sensor truncates colours, and photographs are rounded


def gaussians_of(fit: Fit) -> GaussianScene:
    """The scene as it stands. The fit can go on afterwards."""
    rows = density.pruned(fit.cloud.rows())
    gaussians, owners = rows.gaussians(), rows.bodies.numpy(force=True)

    def of(body: int) -> Gaussians:
        return gaussians[slice(*np.searchsorted(owners, [body, body + 1]))]

    poses: dict[int, dict[int, Pose]] = {body: {} for body in range(fit.actors.bodies)}
    for row, placed in enumerate(fit.actors.placements(fit.drive.times_s)):
        for body, pose in zip(placed.bodies.tolist(), fit.actors.poses(placed), strict=True):
            poses[body][row] = pose
    models: list[Model] = []
    actors, count = {}, len(fit.drive.times_s)
    for motion in fit.actors.motions:
        parts, own = list(map(of, motion.bodies)), poses[motion.bodies.start]
        if own:
            stored = np.array(list(own)), np.array(list(own.values()))
            actors[motion.id] = Actor(len(models), *stored, static=motion.parked, fitted=True)
            limbs = [np.array(list(poses[body].values())) for body in motion.bodies]
            models.append(
                _walker(parts, limbs, stored[0], count) if len(parts) > 1 and any(parts) else parts[0]
            )

    lamps = None
    if fit.scene is not None and fit.heads:
        bodies = sorted({body for head in fit.heads for body in head.bodies})
        looks = tuple(len(models) + bodies.index(body) for head in fit.heads for body in head.bodies)
        connectors = tuple(fit.scene.signals[head.signal].connector for head in fit.heads)
        lamps = Lamps(looks, connectors, np.tile(np.eye(4), (len(connectors), 1, 1)))
        models += map(of, bodies)
    texels = sky.filled(np.where(fit.sky.touched[:, None], fit.sky.values, np.nan))
    size = round((len(texels) / 6) ** 0.5)
    return GaussianScene(
        anchor=fit.anchor[:2],
        rows=count,
        drive=fit.cameras.drive(),
        scenery=of(0),
        sky=torch.tensor(texels, dtype=torch.float32).view(6, size, size, 3),
        rig=_rig(fit),
        models=tuple(models),
        actors=actors,
        surface=fit.road.surface,
        lamps=lamps,
        antialiased=True,
    )


def _walker(parts: Sequence[Gaussians], limbs: Sequence[Poses], rows: np.ndarray, count: int) -> Skinned:
    """Each Gaussian follows one joint: the trunk, or a leg."""
    joints = np.tile(np.eye(4), (count, len(parts), 1, 1))
    joints[rows] = np.linalg.inv(limbs[0])[:, None] @ np.stack(limbs, axis=1)
    weights = torch.eye(len(parts)).repeat_interleave(torch.tensor(list(map(len, parts))), dim=0)
    return Skinned(join(parts), weights, torch.tensor(joints[:, :, :3], dtype=torch.float32), torch.zeros(3))


def _rig(fit: Fit) -> Rig:
    """The sensor takes the ego's heading from the world, so each row's mounts hold what was refined of it."""
    logged, drive = fit.drive.rig, fit.cameras.drive()
    lifted = drive
    if (scene := fit.scene) is not None:
        egos = np.column_stack([rear_axle(scene) + (origin(scene) - fit.anchor[:2])[None], scene.ego.heading])
        lifted = np.stack([ground.lift_ego(drive, ego) for ego in egos])
    exposure = fit.cameras.exposures()
    exposure[..., 3] += HALF_A_LEVEL
    index = list(map(logged.names.index, fit.log.cameras))
    return Rig(
        logged.intrinsics[index],
        (np.linalg.inv(lifted) @ drive)[:, None] @ fit.cameras.mounts()[None],
        exposure,
        fit.log.cameras,
        tuple(logged.sizes[one] for one in index),
    )


class Painter:
    """Draws a fit's GaussianScene with the sensor's renderer, as the log had it at the time of a photograph.

    It reads a photograph's camera, lens, time and pose, and never its pixels.
    """

    def __init__(self, fit: Fit, gaussians: GaussianScene | None = None) -> None:
        self._fit, self._scene = fit, (scene := gaussians or gaussians_of(fit))
        tensors = Chunks.of(scene.scenery), sky.atlas_of(scene.sky), scene.models
        self._scenery, self._sky, self._models = on_device(tensors, fit.device)

    @torch.no_grad()
    def draw(
        self, photo: Photo, *, left_m: float = 0.0, scale: float | None = None
    ) -> UInt8[np.ndarray, "height width 3"]:
        """`left_m` moves the camera to the ego's left. One that was not fitted gets another's colours."""
        scene, lens = self._scene, photo.lens.pinhole(scale or self._fit.settings.scale)
        pose, row, start_s = self.pose(photo, left_m), self._row(photo), self._fit.drive.times_s[0]
        view = View(pose, lens.intrinsics, antialiased=scene.antialiased)
        parts = (
            self._scenery.seen_by(view, lens.width, lens.height),
            *self._actors((photo.time_s - start_s) / DT),
        )
        alike = (scene.drive[row] @ scene.rig.camera_to_ego[row])[:, :3, 2] @ pose[:3, 2]
        camera = scene.rig.names.index(photo.camera) if photo.camera in scene.rig.names else alike.argmax()
        exposure = scene.rig.exposure[row, camera][None]
        images = draw([view._replace(parts=parts)], self._sky, exposure, width=lens.width, height=lens.height)
        return images[0].numpy(force=True)

    def pose(self, photo: Photo, left_m: float = 0.0) -> Pose:
        """From where `draw` looks: the refined pose, less the fit's anchor."""
        (pose,) = self._fit.cameras.poses_of([photo])
        pose[:3, 3] += left_m * self._scene.drive[self._row(photo), :3, 1]
        return pose

    def _row(self, photo: Photo) -> int:
        since_s = self._fit.log.times_s[self._fit.log.index(photo.frame)] - self._fit.drive.times_s[0]
        return int(np.clip(np.rint(since_s / DT), 0, self._scene.rows - 1))

    def _actors(self, place: float) -> list[Part]:
        """At a time in rows."""
        scene, shown = self._scene, list[tuple[Model, Float[np.ndarray, "4 4"]]]()
        row = int(np.clip(np.rint(place), 0, scene.rows - 1))
        for actor in scene.actors.values():
            if row in actor.rows:
                shown.append(
                    (self._models[actor.model], interpolated(actor.rows, actor.poses, np.array([place]))[0])
                )
        if scene.lamps is not None and (signals := self._fit.scene and self._fit.scene.signals):
            states = {signal.connector: signal.state[row] for signal in signals}
            models = scene.lamps.showing(np.array([states[id_] for id_ in scene.lamps.connectors]))
            shown += zip((self._models[model] for model in models), scene.lamps.poses, strict=True)
        shapes = [
            (model.at(row, pose[:3, :3]) if isinstance(model, Skinned) else model, pose)
            for model, pose in shown
        ]
        return [
            Part.whole(shape)._replace(poses=pose[None])
            for shape, pose in shapes
            if isinstance(shape, Gaussians) and len(shape)
        ]
