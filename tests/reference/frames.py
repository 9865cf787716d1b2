"""The ticks that are scored, from the hand-off to the end, as the metrics see them."""

import numpy as np
import shapely

from . import ego as vehicle
from .actors import speeds
from .geometry import HANDOFF, corners, norm, unit


class Frames:
    """Frame `i` is tick `HANDOFF + i`. `actors` holds all frames' boxes, and `actor_frame` their frames."""

    def __init__(self, episode):
        states = episode.ego[HANDOFF:]
        self.count = len(states)
        self.rear, self.heading, self.acceleration = states[:, :2], states[:, 2], states[:, 4]
        self.speed = np.hypot(states[:, 3], vehicle.REAR_TO_CENTRE * episode.yaw_rate[HANDOFF:])
        self.centre = self.rear + vehicle.REAR_TO_CENTRE * unit(self.heading)
        self.corners = corners(self.centre, self.heading, vehicle.LENGTH, vehicle.WIDTH)
        self.boxes = shapely.polygons(self.corners)
        self.lights = episode.lights[HANDOFF:]

        per_frame = episode.actors[HANDOFF:]
        actors = np.concatenate([episode.actors[0][:0], *per_frame], dtype=episode.actors[0].dtype)
        frame = np.repeat(np.arange(self.count), [len(boxes) for boxes in per_frame])
        kept = ~_unset_last_poses(actors)
        self.actors, self.actor_frame = actors[kept], frame[kept]


def _unset_last_poses(actors):
    """Flags an actor's last box if it stands still far from the box before it."""
    order = np.argsort(actors["track"], kind="stable")
    track, xy = actors["track"][order], actors["xy"][order]
    is_last = np.diff(track, append=-1) != 0
    jumped = (np.diff(track, prepend=-1) == 0) & (norm(np.diff(xy, axis=0, prepend=xy[:1])) > 10.0)
    flags = np.zeros(len(actors), dtype=bool)
    flags[order] = is_last & jumped & (speeds(actors)[order] == 0)
    return flags
