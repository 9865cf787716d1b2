"""From a frame of the world to poses in 3D: those of the ego, the actors and the signals."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from odyssey_jax.editing.actors import ADDED, MOVED
from odyssey_jax.engine.sensor import Frame
from odyssey_jax.errors import InputError, naming
from odyssey_jax.geometry import polyline
from odyssey_jax.inputs.cameras import Cameras
from odyssey_jax.scene.types import ActorKind, Scene, Track
from odyssey_jax.world.log_table import origin, rear_axle
from render_bridge import ground
from render_bridge.gaussians import Gaussians
from render_bridge.raster.views import Pose, Poses
from render_bridge.scene import Actor, GaussianScene
from render_bridge.signals import HeadController

SAME_DRIVE_M = 5.0  # the median gap between the logged and the reconstructed drive of one scene is far less
PARKED_WITHIN_M = 0.05  # of its logged place
SAME_PLACE_M = 2e-4  # what float32 does to a position 2 km from the origin


class Placement:
    """Where the models of a GaussianScene stand. Its heads count as models, after the actors'."""

    def __init__(self, gaussians: GaussianScene, scene: Scene) -> None:
        _check_match(gaussians, scene)
        self._scene, self._anchor, self.rig = scene, np.append(gaussians.anchor, 0), gaussians.rig
        self._drive, self._surface = gaussians.drive, gaussians.surface
        self._level = bool((self._drive[:, 2] == (0, 0, 1, self._drive[0, 2, 3])).all())
        self._controller = gaussians.control and HeadController(gaussians.control, scene)
        self._heads = {
            id_: (len(gaussians.models) + index, len(head.times), head.pose)
            for index, (id_, head) in enumerate(gaussians.heads.items())
        }
        self._shaped = {
            index for index, model in enumerate(gaussians.models) if not isinstance(model, Gaussians)
        }
        self._actors = [gaussians.actors.get(track.id, Actor(-1)) for track in scene.tracks]
        self._models = np.array([actor.model for actor in self._actors], int)
        self._posed = np.array(
            [actor.static or actor.fitted or actor.model in self._shaped for actor in self._actors], bool
        )
        # An edit has taken these from where they were reconstructed, so no stored pose is theirs.
        # An added actor has a reconstruction if it takes the id of one that was removed.
        edited = [*scene.provenance.get(MOVED, ()), *scene.provenance.get(ADDED, ())]
        self._edited = np.isin([track.id for track in scene.tracks], edited)
        self._parked = [
            index
            for index, actor in enumerate(self._actors)
            if actor.static and actor.fitted and not self._edited[index]
        ]
        self._sizes = np.reshape([np.median(track.size, axis=0) for track in scene.tracks], (-1, 3))
        self._lamps = gaussians.lamps
        signals = {signal.connector: index for index, signal in enumerate(scene.signals)}
        self._lamp_signals = [signals[id_] for id_ in self._lamps.connectors] if self._lamps else []

    def calibration(self, frames: Sequence[Frame], cameras: Cameras) -> tuple[np.ndarray, ...]:
        """The cameras' intrinsics, and for each frame their poses on the ego and colour corrections."""
        with naming(f"the scene {self._scene.name!r}"):
            return self.rig.calibration(cameras, [frame.tick for frame in frames])

    def ego(self, frame: Frame) -> Pose:
        """The pose of the rear axle."""
        planar = frame.ego - self._anchor
        if self._level:
            return ground.level(planar[None], self._drive[0, 2, 3])[0]
        return ground.lift_ego(self._drive, planar)

    def placed(self, frame: Frame) -> tuple[Int[np.ndarray, " count"], Int[np.ndarray, " count"], Poses]:
        """The model, the row of the log and the pose of each actor and signal that is drawn."""
        known = self._models[frame.actors_id] >= 0
        tracks, planar = frame.actors_id[known], frame.actors[known]
        models, rows = self._models[tracks], np.zeros(len(tracks), int)
        poses = ground.stand(self._surface, planar - self._anchor, self._sizes[tracks])
        drawn = np.ones(len(tracks), bool)
        for index in np.flatnonzero(self._posed[tracks]):
            track, actor = self._scene.tracks[tracks[index]], self._actors[tracks[index]]
            at, gap_m = _place_in_log(track, planar[index], frame.tick)
            rows[index] = track.rows[at]
            if self._edited[tracks[index]]:
                rows[index] = actor.rows[np.abs(actor.rows - rows[index]).argmin()] if len(actor.rows) else 0
            elif actor.fitted:
                poses[index] = self._as_fitted(track, at, actor, planar[index])
            elif actor.model in self._shaped or gap_m <= PARKED_WITHIN_M:
                pose = self._as_reconstructed(track, at, actor, planar[index])
                drawn[index], poses[index] = pose is not None, np.nan if pose is None else pose
        groups = (models[drawn], rows[drawn], poses[drawn]), *self._unboxed(frame), *self._signals(frame)
        models, rows, poses = (np.concatenate(column) for column in zip(*groups, strict=True))
        return models, rows, poses

    def _as_reconstructed(self, track: Track, at: int, actor: Actor, planar: np.ndarray) -> Pose | None:
        """A stored pose, moved and turned in the plane to where the world has the actor."""
        if not len(actor.rows):
            return None
        if track.kind == ActorKind.VEHICLE and actor.model not in self._shaped:
            target = planar - self._anchor
            pose = actor.poses[np.linalg.norm(actor.poses[:, :2, 3] - target[:2], axis=1).argmin()]
            change = target - (*pose[:2, 3], np.arctan2(pose[1, 0], pose[0, 0]))
        else:  # a person's root is not the centre of the box, so only a departure from the log moves it
            if not len(stored := actor.poses[actor.rows == track.rows[at]]):
                return None
            pose, change = stored[0], planar - (*track.xy[at], track.heading[at])
        return _moved(pose, change)

    def _as_fitted(self, track: Track, at: int, actor: Actor, planar: np.ndarray) -> Pose:
        """The pose of a row, moved as the world has moved the actor from there, up and down with the road."""
        stored = actor.poses[np.abs(actor.rows - track.rows[at]).argmin()]
        pose = _moved(stored, change := planar - (*track.xy[at], track.heading[at]))
        if self._surface is not None and np.hypot(*change[:2]) > SAME_PLACE_M:
            pose[2, 3] += np.diff(self._surface.height(np.array([stored[:2, 3], pose[:2, 3]])))[0]
        return pose

    def _unboxed(self, frame: Frame) -> Iterator[tuple[Any, Any, Poses]]:
        """Parked actors that the world lacks only because the log has no box for them on this row."""
        for index in self._parked:
            if index not in frame.actors_id and frame.tick not in self._scene.tracks[index].rows:
                yield [self._actors[index].model], [0], self._actors[index].poses[:1]

    def _signals(self, frame: Frame) -> Iterator[tuple[Any, Any, Poses]]:
        if self._lamps:
            lights = frame.lights[self._lamp_signals]
            yield self._lamps.showing(lights), np.zeros_like(lights), self._lamps.poses
        chosen = self._controller.rows(frame) if self._controller else {}
        for id_, (model, rows, pose) in self._heads.items():
            yield [model], [min(chosen.get(id_, frame.tick), rows - 1)], pose[None]


def _moved(pose: Pose, change: Float[np.ndarray, "3"]) -> Pose:
    """Shifted along x and y, and turned about z."""
    moved, (cos, sin) = pose.astype(float), polyline.direction(change[2])
    moved[:2, :3] = np.array([[cos, -sin], [sin, cos]]) @ pose[:2, :3]
    moved[:2, 3] += change[:2]
    return moved


def _place_in_log(track: Track, planar: Float[np.ndarray, "3"], tick: int) -> tuple[int, float]:
    """Which of a track's rows the world shows, and how far from it the actor is.

    Sections shift each actor's clock, and traffic of the user's own may have no clock at all. The position
    tells the row in either case. Where the actor stood exactly still, the row nearest the tick is taken.
    """
    gaps = np.linalg.norm(track.xy - planar[:2], axis=1)
    ties = np.flatnonzero(gaps <= gaps.min() + SAME_PLACE_M)
    return ties[np.abs(track.rows[ties] - tick).argmin()], gaps.min()


def _check_match(gaussians: GaussianScene, scene: Scene) -> None:
    other = f"these Gaussians are of another scene than {scene.name!r}"
    if gaussians.rows != scene.rows:
        raise InputError(f"{other}: they have {gaussians.rows} rows, and it has {scene.rows}")
    gaps = gaussians.drive[:, :2, 3] + gaussians.anchor - rear_axle(scene) - origin(scene)
    if not (gap := np.median(np.linalg.norm(gaps, axis=1))) <= SAME_DRIVE_M:
        raise InputError(f"{other}: their drive lies {gap:,.0f} m from its own")
    added = set(scene.provenance.get(ADDED, ()))
    theirs, own = gaussians.actors.keys() - added, {track.id for track in scene.tracks} - added
    if theirs and own and not theirs & own:
        raise InputError(f"{other}: they share no actor with it")
    if gaussians.lamps and not {*gaussians.lamps.connectors} <= {
        signal.connector for signal in scene.signals
    }:
        raise InputError(f"{other}: they have signals that it lacks")
