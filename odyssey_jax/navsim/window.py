"""What NAVSIM calls a scene: one moment of a log, with 1.5 s before it and 4 or 5 s after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from odyssey_jax.errors import InputError, first_few
from odyssey_jax.geometry.polyline import direction, wrap
from odyssey_jax.navsim.lane_index import LaneIndex, Pose, into_frame
from odyssey_jax.navsim.pdm.route import repaired, starting_lane
from odyssey_jax.navsim.scores.metric import FRAME_ROWS, HISTORY_ROWS, STEPS
from odyssey_jax.rules import DT, REAR_AXLE_TO_CENTER_M
from odyssey_jax.scene.levels import is_level
from odyssey_jax.scene.types import ActorKind, Light, Scene

FRAMES = 11  # of the actors, 0.5 s apart from the present on
_TICK_US = 100_000
_SLOPE_ROWS = 3  # accelerations are differences over this many rows to each side


@dataclass(frozen=True, eq=False, kw_only=True)
class ActorFrames:
    """The actors on NAVSIM's 2 Hz frames. `states` are x, y, heading, vx and vy in the scene frame."""

    track: Int[np.ndarray, " actors"]  # positions in `Scene.tracks`
    kind: Int[np.ndarray, " actors"]
    size: Float[np.ndarray, "actors 2"]  # on the first frame that has it
    states: Float[np.ndarray, "actors frames 5"]
    seen: Bool[np.ndarray, "actors frames"]

    @property
    def first_speed(self) -> Float[np.ndarray, " actors"]:
        """On the first frame that has each actor [m/s]. An object has none."""
        first = self.states[np.arange(len(self.seen)), self.seen.argmax(axis=1)]
        return np.where(self.kind <= ActorKind.BICYCLE, np.hypot(first[:, 3], first[:, 4]), 0.0)

    def only(self, index: np.ndarray) -> "ActorFrames":
        """Some of these actors."""
        return ActorFrames(**{name: values[index] for name, values in vars(self).items()})

    def replay(
        self, steps: int
    ) -> tuple[Float[np.ndarray, "actors steps 3"], Bool[np.ndarray, "actors steps"]]:
        """Poses and presence at 10 Hz. As in NAVSIM, an actor that is seen once stands there throughout."""
        poses, present = np.zeros((len(self.seen), steps, 3)), np.zeros((len(self.seen), steps), bool)
        times = np.arange(steps) / FRAME_ROWS
        for actor, seen in enumerate(self.seen[:, : int(times[-1]) + 1]):
            if len(frames := np.flatnonzero(seen)):
                x, y, heading = self.states[actor, frames, :3].T
                poses[actor].T[:] = [
                    np.interp(times, frames, values) for values in (x, y, np.unwrap(heading))
                ]
                present[actor] = (len(frames) == 1) | ((frames[0] <= times) & (times <= frames[-1]))
        return poses, present


@dataclass(frozen=True, eq=False, kw_only=True)
class Window:
    """Everything that one plan is scored against, in the scene frame."""

    scene: Scene
    row: int
    # The rear axle's x, y and heading, vx, vy, ax and ay in its own axes, and its yaw rate. Oldest first.
    past: Float[np.ndarray, "4 8"]
    past_us: Int[np.ndarray, "4"]
    actors: ActorFrames
    route: tuple[str, ...]  # roadblocks in driving order, not yet repaired
    beside: tuple[str, ...]  # more roadblocks that count as on the route
    human: Float[np.ndarray, "8 3"] | None  # the logged future as a plan; a synthetic start has none

    @property
    def pose(self) -> Pose:
        """The rear axle now."""
        return self.past[-1, :3]

    @property
    def start(self) -> Float[np.ndarray, "6"]:
        """For `rollout.track`."""
        return _start(self.past[-1, 3:7])

    @property
    def start_before(self) -> Float[np.ndarray, "6"]:
        """The same, of the frame before."""
        return _start(self.past[-2, 3:7])

    @property
    def history(self) -> Float[np.ndarray, "past 3"]:
        """Heading in the ego's frame, ax and ay at 10 Hz. NAVSIM leaves out the last sample before now."""
        times = np.arange(self.past_us[0], self.past_us[-1], _TICK_US)[:-1]
        heading = np.unwrap(self.past[:, 2])
        columns = heading - heading[-1], self.past[:, 5], self.past[:, 6]
        return np.column_stack([np.interp(times, self.past_us, values) for values in columns])

    @property
    def red(self) -> dict[str, Bool[np.ndarray, " steps"]]:
        """The steps on which connectors are red. A light holds from one frame to the next."""
        rows = self.row + np.arange(STEPS) // FRAME_ROWS * FRAME_ROWS
        lights = {signal.connector: signal.state[rows] == Light.RED for signal in self.scene.signals}
        return {connector: red for connector, red in lights.items() if red.any()}


def recorded(scene: Scene) -> Mapping[str, Any]:
    """What an imported NAVSIM scene keeps beyond a Scene's own fields. Other scenes have nothing."""
    return scene.provenance.get("navsim", {})


def check_row(scene: Scene, row: int, steps: int) -> None:
    """Refuse a moment that lacks its history, or `steps` rows from there on."""
    if scripted := [repr(track.id) for track in scene.tracks if track.script]:
        raise InputError(
            f"scene {scene.name!r} has scripted actors ({first_few(scripted)}), which the ego triggers in a "
            "closed loop. NAVSIM's scores have none: use `evaluate`, or take them out with `remove_actors`"
        )
    if not HISTORY_ROWS <= row <= scene.rows - steps:
        raise InputError(
            f"scene {scene.name!r} has {scene.rows} rows, so row {row} cannot be scored: "
            f"that takes {HISTORY_ROWS} rows before it and {steps - 1} after it"
        )


def cut(scene: Scene, row: int) -> Window:
    """The window whose present is this row of the log."""
    check_row(scene, row, STEPS)
    states = motion_states(scene.ego.xy, scene.ego.heading, scene.ego.velocity)
    past = states[row - HISTORY_ROWS : row + 1 : FRAME_ROWS].copy()
    past_us = _TICK_US * np.arange(0, HISTORY_ROWS + 1, FRAME_ROWS)
    human = into_frame(states[row + FRAME_ROWS : row + STEPS : FRAME_ROWS, :3], past[-1, :3])
    if (facts := recorded(scene)) and row == HISTORY_ROWS:
        past[:, 3:7], past[:, 7], past_us = facts["motion"], 0, np.array(facts["times_us"])
        route, beside = tuple(facts["roadblocks"]), ()
    else:
        route, beside = _route_from(scene, past[-1, :3], states[-1, :3])  # type: ignore[assignment]
    return Window(
        scene=scene,
        row=row,
        past=past,
        past_us=past_us,
        actors=_actor_frames(scene, row),
        route=route,
        beside=beside,
        human=None if facts.get("synthetic") else human,
    )


def _start(motion: Any) -> Float[np.ndarray, "6"]:
    """NAVSIM starts with straight wheels and no yaw rate, even in a turn."""
    return np.array([*motion, 0, 0], np.float32)


def motion_states(
    centre: Float[np.ndarray, "rows 2"],
    heading: Float[np.ndarray, " rows"],
    velocity: Float[np.ndarray, "rows 2"],
) -> Float[np.ndarray, "rows 8"]:
    """The columns of `Window.past` for a car that rolls without slip."""
    rows = np.arange(len(heading))
    before, after = np.maximum(rows - _SLOPE_ROWS, 0), np.minimum(rows + _SLOPE_ROWS, rows[-1])
    span, speed = DT * np.maximum(after - before, 1), np.sum(velocity * direction(heading), axis=1)
    accel, yaw_rate = (speed[after] - speed[before]) / span, wrap(heading[after] - heading[before]) / span
    rear = centre - REAR_AXLE_TO_CENTER_M * direction(heading)
    return np.column_stack([rear, heading, speed, np.zeros(len(rows)), accel, speed * yaw_rate, yaw_rate])


def _actor_frames(scene: Scene, row: int) -> ActorFrames:
    rows, found = row + FRAME_ROWS * np.arange(FRAMES), []
    for number, track in enumerate(scene.tracks):
        if track.rows[0] <= rows[-1] and track.rows[-1] >= row:
            at = np.minimum(np.searchsorted(track.rows, rows), len(track.rows) - 1)
            if (seen := (track.rows[at] == rows) & is_level(scene, track)[at]).any():
                states = np.column_stack([track.xy[at], track.heading[at], track.velocity[at]])
                found.append((number, track.kind, track.size[at[seen.argmax()], :2], states, seen))
    numbers, kinds, sizes, states_of, seen_of = zip(*found, strict=True) if found else [()] * 5
    return ActorFrames(
        track=np.array(numbers, int),
        kind=np.array(kinds, int),
        size=np.reshape(sizes, (-1, 2)),
        states=np.reshape(states_of, (-1, FRAMES, 5)),
        seen=np.array(seen_of, bool).reshape(-1, FRAMES),
    )


def _route_from(scene: Scene, now: Pose, last: Pose) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A long route from the ego's roadblock on, and the rest of it.

    NAVSIM cuts a route where it crosses itself, which must not happen behind the ego.
    """
    lane_map = LaneIndex.of(scene)
    route = [block for block in scene.route.roadblocks if block in lane_map.blocks] or repaired(
        lane_map, (), now
    )
    first, end = (route.index(str(starting_lane(lane_map, route, pose).roadblock)) for pose in (now, last))
    end = max(first, end) + 1
    while end < len(route) and route[end] in lane_map.after[route[end - 1]]:
        end += 1
    return tuple(route[first:end]), (*route[:first], *route[end:])
