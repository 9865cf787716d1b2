"""How a scripted actor moves: in closed form, from its parameters and the time since its trigger.

It is triggered once the ego's front is within max(trigger_m, trigger_s * the ego's speed) of the place where
they meet, measured along the recorded drive. Its speed is max(speed_mps, speed_share * the ego's then).
It gets up to that if it has waited, brakes to a stop at `brake_s`, stands, and drives on to its path's end.

The host runs these functions with NumPy, and the device with `jax.numpy`, where they have gradients.
"""

from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from odyssey_jax.geometry.polyline import Points, arc_lengths, direction, point_at
from odyssey_jax.rules import DT, EGO_LENGTH_M
from odyssey_jax.scene.routing import forward_rows
from odyssey_jax.scene.types import EgoLog, Light, Scene, Script, Track

NEVER_S = 1000.0  # longer than any episode
AT_ONCE_M = 1e5  # a trigger distance that is longer than any drive
ONWARD_M = 120.0  # the line of the drive runs straight on beyond the log
STEP_M = 1.0  # at most, between the knots of a path
PARKING_MPS2 = 2.5  # it brakes so for the end of its path
_TINY = 1e-3


class Parameter(NamedTuple):
    """One number of a script."""

    unit: str
    default: float
    low: float
    high: float


class Parameters(NamedTuple):
    """The numbers of one script, or an array of each for several. Times count from the trigger."""

    trigger_s: Any
    trigger_m: Any
    speed_mps: Any
    speed_share: Any  # of the ego's speed at the trigger
    arrival_s: Any  # it sets out so far back along its path that it gets to its place in this time
    accel_mps2: Any
    brake_s: Any
    decel_mps2: Any
    stand_s: Any
    left_m: Any  # of its path
    shift_m: Any  # it moves so much further to the left at `shift_s`, and back at `return_s`
    shift_s: Any
    shift_duration_s: Any
    return_s: Any


PARAMETERS: dict[str, Parameter] = Parameters(
    trigger_s=Parameter("s", 0.0, 0.0, 60.0),
    trigger_m=Parameter("m", 0.0, 0.0, AT_ONCE_M),
    speed_mps=Parameter("m/s", 0.0, 0.0, 60.0),
    speed_share=Parameter("", 0.0, 0.0, 3.0),
    arrival_s=Parameter("s", 0.0, 0.0, 60.0),
    accel_mps2=Parameter("m/s^2", 2.0, 0.1, 20.0),
    brake_s=Parameter("s", NEVER_S, 0.0, NEVER_S),
    decel_mps2=Parameter("m/s^2", 6.0, 0.1, 20.0),
    stand_s=Parameter("s", NEVER_S, 0.0, NEVER_S),
    left_m=Parameter("m", 0.0, -20.0, 20.0),
    shift_m=Parameter("m", 0.0, -20.0, 20.0),
    shift_s=Parameter("s", 0.0, 0.0, NEVER_S),
    shift_duration_s=Parameter("s", 3.0, 0.2, 60.0),
    return_s=Parameter("s", NEVER_S, 0.0, NEVER_S),
)._asdict()


class Motion(NamedTuple):
    """Where an actor is, in the frame of its path."""

    arc: Any  # [m]
    speed: Any  # along the path [m/s]
    left: Any  # [m]
    slope: Any  # of `left`, per metre of the path


def trigger_margin(given: Parameters, ahead_m: Any, ego_speed: Any, xp: ModuleType) -> Any:
    """How much further the ego must come, whose centre is `ahead_m` short of the meeting place [m]."""
    return ahead_m - EGO_LENGTH_M / 2 - xp.maximum(given.trigger_m, given.trigger_s * ego_speed)


def motion(
    given: Parameters, waits: Any, start_m: Any, length_m: Any, time_s: Any, ego_speed: Any, xp: ModuleType
) -> Motion:
    """At a time since the trigger that is not negative. `ego_speed` is that at the trigger."""
    cruise = xp.maximum(given.speed_mps, given.speed_share * ego_speed)

    def ramp(time_s: Any, change_mps: Any, rate_mps2: Any) -> tuple[Any, Any, Any]:
        """Of a speed that rises from 0 to 1 and stays: its value, its integral, and how long it rises."""
        duration = xp.maximum(change_mps / xp.maximum(rate_mps2, _TINY), _TINY)
        rising = xp.clip(time_s, 0, duration)
        return rising / duration, rising**2 / (2 * duration) + xp.maximum(time_s - duration, 0), duration

    before, after = xp.minimum(time_s, given.brake_s), xp.maximum(time_s - given.brake_s, 0)
    share, seconds, _ = ramp(before, cruise, given.accel_mps2)
    speed, travel = cruise * xp.where(waits, share, 1), cruise * xp.where(waits, seconds, before)
    braked, _, braking_s = ramp(after, speed, given.decel_mps2)
    share, seconds, _ = ramp(after - braking_s - given.stand_s, cruise, given.accel_mps2)
    travel += speed * braking_s * braked * (1 - braked / 2) + cruise * seconds
    speed = speed * (1 - braked) + cruise * share

    first = start_m - xp.where(waits, given.speed_mps, cruise) * given.arrival_s
    room = xp.maximum(length_m - first, _TINY)
    parking_m = xp.clip(cruise**2 / (2 * PARKING_MPS2), _TINY, room)
    parked = xp.clip((travel - room + parking_m) / (2 * parking_m), 0, 1)
    travel = xp.minimum(travel, room - parking_m) + parking_m * parked * (2 - parked)

    # It shifts by the metre and not by the second, so that it never slides sideways.
    over_m = xp.maximum(cruise * given.shift_duration_s, _TINY)
    out, back = (
        xp.pi * xp.clip((travel - cruise * moment) / over_m, 0, 1)
        for moment in (given.shift_s, xp.maximum(given.return_s, given.shift_s))
    )
    left = given.left_m + given.shift_m * (xp.cos(back) - xp.cos(out)) / 2
    slope = given.shift_m * xp.pi * (xp.sin(out) - xp.sin(back)) / (2 * over_m)
    return Motion(first + travel, speed * (1 - parked), left, slope)


def path_steps(path: Points) -> tuple[Float[np.ndarray, "steps 6"], float]:
    """Equal steps along a path, each as its first x, y and heading and their changes, and their length."""
    length_m = arc_lengths(path)[-1]
    count = int(np.ceil(length_m / STEP_M))
    knots = point_at(path, np.linspace(0, length_m, count + 1))
    dx, dy = np.gradient(knots, axis=0).T
    poses = np.column_stack([knots, np.unwrap(np.arctan2(dy, dx))])
    return np.hstack([poses[:-1], np.diff(poses, axis=0)]), length_m / count


def on_path(now: Motion, steps: Any, first: Any, count: Any, step_m: Any, xp: ModuleType) -> tuple[Any, ...]:
    """The x, y, heading, vx and vy. Before its first step, a path comes straight on."""
    index = xp.clip(xp.floor(now.arc / step_m), 0, count - 1)
    x, y, course, dx, dy, turn = steps[first + index.astype(int)].T
    share = now.arc / step_m - index
    course, bend = course + xp.maximum(share, 0) * turn, xp.where(share < 0, 0, turn / step_m)
    cos, sin = xp.cos(course), xp.sin(course)
    ahead, aside = now.speed * (1 - now.left * bend), now.speed * now.slope
    x, y = x + share * dx - now.left * sin, y + share * dy + now.left * cos
    return x, y, course + xp.arctan(now.slope), ahead * cos - aside * sin, ahead * sin + aside * cos


def drive_line(ego: EgoLog) -> tuple[Points, Float[np.ndarray, " rows"]]:
    """The recorded drive without its standstills, along which places are measured, and each row's place."""
    rows = forward_rows(ego)
    line = np.vstack([ego.xy[rows], ego.xy[rows[-1]] + ONWARD_M * direction(ego.heading[rows[-1]])])
    vertex = np.searchsorted(rows, np.arange(len(ego.xy)), side="right") - 1
    beyond = np.sum((ego.xy - line[vertex]) * direction(ego.heading), axis=1)
    return line, arc_lengths(line)[vertex] + beyond


def logged_trigger(scene: Scene, script: Script) -> tuple[float, float]:
    """The time at which the recorded driver triggers a script, or `NEVER_S`, and that driver's speed then."""
    place, speed = drive_line(scene.ego)[1], np.hypot(*scene.ego.velocity.T)
    margin = trigger_margin(Parameters(**script.parameters), script.meet_m - place, speed, np)
    held = np.zeros(scene.rows, bool)
    for signal in scene.signals:
        if signal.connector == script.signal:
            held = (signal.state == Light.RED) & (place + EGO_LENGTH_M / 2 < script.line_m)
    if not len(rows := np.flatnonzero((margin <= 0) & ~held)):
        return NEVER_S, 0.0
    row = rows[0]
    late = margin[row] / (margin[row] - margin[row - 1]) if row and not held[row - 1] else 0.0
    return float((row - late) * DT), float(speed[row] - late * (speed[row] - speed[row - 1]))


def beside_the_log(scene: Scene, track: Track) -> Track:
    """A scripted track with the rows that it has if the ego drives as recorded. Episodes do not read them."""
    script = track.script
    assert script is not None
    (started_s, ego_speed), (steps, step_m) = logged_trigger(scene, script), path_steps(script.path)
    first_row = 0 if script.waits else min(int(np.ceil(started_s / DT - 1e-9)), scene.rows - 1)
    rows = np.arange(first_row, scene.rows)
    time_s = np.maximum(rows * DT - started_s, 0)
    given, length_m = Parameters(**script.parameters), len(steps) * step_m
    now = motion(given, script.waits, script.start_m, length_m, time_s, ego_speed, np)
    x, y, heading, vx, vy = on_path(now, steps, 0, len(steps), step_m, np)
    return replace(
        track,
        rows=rows,
        xy=np.column_stack([x, y]),
        heading=heading,
        velocity=np.column_stack([vx, vy]),
        size=np.tile(track.size[0], (len(rows), 1)),
    )
