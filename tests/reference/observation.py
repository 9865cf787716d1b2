"""What the planner is told about its way: the route ahead and the driving command."""

import numpy as np

from odyssey_jax.scene.types import Command

from .ego import logged_poses
from .geometry import Polyline, arc_lengths, bearing, norm, rotate, unit
from .sections import per_scene

ROUTE_POINTS = 120  # 1 m apart
COMMAND_LOOKAHEAD = 20.0  # m


class RouteView:
    """The full route ahead of the ego. Progress along it never decreases."""

    def __init__(self, route_xy):
        self.line = line = Polyline(route_xy)
        self.heading = np.unwrap(bearing(np.gradient(line.xy, line.s, axis=0)))
        self.progress = 0.0
        self.last_xy = None

    @property
    def exhausted(self):
        return self.line.length - self.progress < 1.0

    def observe(self, ego):
        line = self.line
        allowed = line.steps @ unit(ego.heading) >= 0
        if self.last_xy is not None:
            reach = self.progress + 10.0 + 3 * norm(ego.xy - self.last_xy)
            allowed &= (line.s[1:] >= self.progress) & (line.s[:-1] <= reach)
        s, distance = line.feet(ego.xy, allowed if allowed.any() else slice(None))
        self.progress, self.last_xy = max(s[distance.argmin()], self.progress), ego.xy

        s = self.progress + np.arange(ROUTE_POINTS)
        xy = rotate(line.at(s) - ego.xy, -ego.heading)
        heading = np.interp(s, line.s, self.heading) - ego.heading
        mask = np.append(s[1:] <= line.length, False)
        rows = np.column_stack([xy, np.diff(xy, axis=0, append=xy[-1:]), heading])
        return np.where(mask[:, None], rows, 0.0).astype(np.float32), mask


@per_scene
def command_labels(scene):
    """The logged commands, with the unknown ones filled in from the shape of the drive."""
    xy = logged_poses(scene.ego)[:, :2]
    track = Polyline(xy)
    labels = np.full(scene.rows, Command.UNKNOWN) if scene.ego.command is None else scene.ego.command.copy()
    derived = Command.UNKNOWN
    for row, s in enumerate(arc_lengths(xy)):
        if track.length - s >= COMMAND_LOOKAHEAD:
            left = rotate(track.at(s + COMMAND_LOOKAHEAD) - xy[row], -track.chord(s - 2.0, s + 2.0))[1]
            derived = Command.LEFT if left >= 2.0 else Command.RIGHT if left <= -2.0 else Command.STRAIGHT
        if labels[row] == Command.UNKNOWN:
            labels[row] = derived
    return labels


class CommandView:
    """The command of the logged row that the ego has reached."""

    def __init__(self, scene):
        self.labels = command_labels(scene)
        self.xy = logged_poses(scene.ego)[:, :2]
        self.s = arc_lengths(self.xy)
        self.anchor = 0.0

    def observe(self, tick, ego):
        rows = np.flatnonzero((self.s >= self.anchor - 10.0) & (self.s <= self.anchor + 30.0))
        distance = norm(self.xy[rows] - ego.xy)
        rows = rows[distance <= distance.min() + 0.05]
        row = rows[np.abs(rows - min(tick, len(self.s) - 1)).argmin()]
        self.anchor = self.s[row]
        return np.eye(len(Command))[self.labels[row]]
