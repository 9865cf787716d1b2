"""The logged drive of a procedural scene, and lights that are timed to suit it."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Integer
from scipy.ndimage import gaussian_filter1d, minimum_filter1d, uniform_filter1d

from odyssey_jax.generate.procedural.streets import TURN_LANES, Curve, Layout, connector
from odyssey_jax.geometry.polyline import arc_lengths, direction, point_at, without_repeats, wrap
from odyssey_jax.rules import DT, REAR_AXLE_TO_CENTER_M
from odyssey_jax.scene.types import EgoLog, Light

STEP_M = 0.25  # spacing of the path
START_M = 25.0  # where on the first road the log begins
ACCEL_MPS2 = 1.3
LATERAL_MPS2 = 1.8
CRUISE_MPS = (11.0, 12.5)
EASING_ROWS = 15  # the speed is averaged over this many rows, which bounds the jerk
HALT_M = 6.0  # from the waiting rear axle to the stop line
LANE_CHANGE = (0.2, 0.7)  # the part of a road, as shares of its length, that a lane change takes
GREEN_S, YELLOW_S, CYCLE_S = 17.0, 3.0, 42.0  # two phases, each followed by 1 s of red for all


@dataclass(frozen=True, kw_only=True)
class Drive:
    """The rear axle's path, its arc length on each row, and when each junction lets the ego in."""

    path: Curve
    arc: Float[np.ndarray, " rows"]
    entries: Float[np.ndarray, " junctions"]  # arc length of each stop line
    green_from_s: Float[np.ndarray, " junctions"]

    def phase_s(self, junction: int, across: int, time_s: np.ndarray | float) -> np.ndarray:
        """Time since the green of a junction's first or crossing phase last began."""
        return np.mod(time_s - self.green_from_s[junction] - across * CYCLE_S / 2, CYCLE_S)

    def lights(self, junction: int, across: int) -> Integer[np.ndarray, " rows"]:
        """The colour of that phase on each row."""
        phase = self.phase_s(junction, across, np.arange(len(self.arc)) * DT)
        colours = np.array([Light.GREEN, Light.YELLOW, Light.RED], np.int8)
        return colours[np.digitize(phase, [GREEN_S, GREEN_S + YELLOW_S])]


def random_drive(rng: np.random.Generator, layout: Layout, rows: int) -> Drive:
    """Drive as fast as the curves allow, with one wait at a red light."""
    path, entries = _path(layout, lane=int(rng.integers(2)))
    knots = arc_lengths(path.xy)
    curvature = np.maximum(np.abs(np.gradient(path.heading, knots)), 1e-6)
    limit = np.minimum(LATERAL_MPS2 / curvature, rng.uniform(*CRUISE_MPS) ** 2)  # of the speed, squared
    limit = minimum_filter1d(limit, int(6 / STEP_M))  # easing must not carry speed into a curve
    red = rng.choice([index for index, junction in enumerate(layout.junctions[:4]) if junction.signalled])
    halt = np.searchsorted(knots, entries[red] - HALT_M)
    limit[halt] = 0.0
    gain = 2 * ACCEL_MPS2 * knots
    rising = np.minimum.accumulate(limit - gain) + gain
    falling = np.minimum.accumulate((limit + gain)[::-1])[::-1] - gain
    speed = np.sqrt(np.maximum(np.minimum(rising, falling), 0.0))
    time = np.concatenate([[0.0], np.cumsum(2 * np.diff(knots) / (speed[1:] + speed[:-1]))])
    time -= np.interp(START_M, knots, time)
    wait = rng.uniform(3.0, 6.0)
    time = np.concatenate([time[: halt + 1], time[halt:] + wait])
    knots = np.insert(knots, halt, knots[halt])
    padded = np.interp(np.arange(-EASING_ROWS, rows + EASING_ROWS) * DT, time, knots)
    green_from = np.interp(entries, knots, time) - rng.uniform(5.0, 9.0, len(entries))
    green_from[red] = time[halt + 1] - 1.0
    arc = uniform_filter1d(padded, EASING_ROWS)[EASING_ROWS:-EASING_ROWS]
    return Drive(path=path, arc=np.maximum.accumulate(arc), entries=entries, green_from_s=green_from)


def ego_log(path: Curve, arc: Float[np.ndarray, " rows"]) -> EgoLog:
    """The box centre, which swings out ahead of a rear axle at these arc lengths, as a car's does."""
    axle, heading = path.pose(arc)
    xy = axle + REAR_AXLE_TO_CENTER_M * direction(heading)
    velocity = np.gradient(xy, DT, axis=0, edge_order=2 if len(xy) > 2 else 1)
    return EgoLog(xy=xy, heading=wrap(heading), velocity=velocity)


def _path(layout: Layout, *, lane: int) -> tuple[Curve, Float[np.ndarray, " junctions"]]:
    """The lanes and connectors of the route, with a lane change wherever the next turn needs one."""
    pieces: list[np.ndarray] = []
    entries = []
    for index, road in enumerate(layout.roads):
        allowed = TURN_LANES[layout.junctions[index].turn if index < len(layout.junctions) else 0]
        target = lane if lane in allowed else allowed[0]
        knots = arc_lengths(road.xy)
        arc = np.linspace(0, knots[-1], 100)
        dense = Curve(point_at(road.xy, arc), np.interp(arc, knots, road.heading))
        share = np.interp(arc / knots[-1], LANE_CHANGE, (0.0, 1.0))
        pieces.append(dense.lane(lane + (target - lane) * np.sin(np.pi / 2 * share) ** 2).xy)
        lane = target
        if index < len(layout.junctions):
            entries.append(arc_lengths(np.vstack(pieces))[-1])
            pieces.append(connector(road.lane(lane), layout.roads[index + 1].lane(lane)).xy)
    line = without_repeats(np.vstack(pieces), tolerance_m=1e-6)
    even = point_at(line, np.arange(0, arc_lengths(line)[-1], STEP_M))
    xy = gaussian_filter1d(even, 1.5 / STEP_M, axis=0, mode="nearest")  # no steps in curvature
    dx, dy = np.gradient(xy, axis=0).T
    steps = np.arange(len(xy)) * STEP_M
    return Curve(xy, np.unwrap(np.arctan2(dy, dx))), np.interp(entries, steps, arc_lengths(xy))
