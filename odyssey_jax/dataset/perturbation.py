"""Bursts of bad driving, so that a teacher's labels show how to recover.

This is the noise injection of Codevilla et al. (2018, arXiv 1710.02410): a smooth disturbance acts on what is
driven, and never on the label. Noise that is added to each new plan does what the planner makes of it: one
that starts its plans from its present acceleration sums the noise, and runs away. So a burst keeps the plan
with which it begins, bends it, and follows that by pure pursuit (Coulter, 1992). At the share u of the
burst's way, the path lies

    offset * (3 u^2 - 2 u^3) + heading * length * (u^3 - u^2)

to the left of the plan, and the first cubic also blends in the factor on the speed. The planner then gets the
ego back with about that offset, heading and speed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from odyssey_jax.errors import InputError
from odyssey_jax.geometry.polyline import arc_lengths, direction
from odyssey_jax.rules import DT

Poses = Float[np.ndarray, "poses 3"]

BURST_S = 1.5, 3.0
RECOVERY_TICKS = 20  # the least between two bursts, or their offsets would add up
LEAST_WAY_M = 10.0  # over which a path bends. An ego that drives less gets only a part of the way aside
LOOK_AHEAD_M, LOOK_AHEAD_S = 4.0, 0.9  # the point that is pursued lies the greater of these ahead
SPEED_LEAD_S = 1.1  # the controller reaches for the speed that a plan has about this far ahead
MOST_BRAKING_MPS2, MOST_CURVATURE = 3.5, 0.3  # of a burst's own making, and [1/m]
MOST_SHARE, MOST_OFFSET_M, MOST_HEADING_RAD, MOST_SPEED = 0.5, 5.0, 0.5, 2.0


class Ego(NamedTuple):
    """What a burst needs to know on each tick."""

    pose: Float[np.ndarray, "3"]
    speed: float
    curvature: float  # at which it turns now


class Disturbance(NamedTuple):
    """How long a burst lasts, and how it leaves the ego."""

    ticks: int
    offset_m: float
    heading_rad: float
    speed: float  # a factor


@dataclass(frozen=True, kw_only=True)
class Perturbation:
    """How often and how far the ego is led off its plan. Each burst draws its own size, uniformly.

    >>> Perturbation(share=0.5, offset_m=1.0).speed
    (0.2, 1.3)
    """

    share: float = 0.3  # of the time
    offset_m: float = 1.2  # a burst ends up to this far to either side
    heading_rad: float = 0.1  # and turned by up to this angle
    speed: tuple[float, float] = (0.2, 1.3)  # the least and the greatest factor on the planned speed

    def __post_init__(self) -> None:
        if not 0 <= self.share <= MOST_SHARE:
            raise InputError(f"the perturbed share of the time is from 0 to {MOST_SHARE}, not {self.share}")
        if not (0 <= self.offset_m <= MOST_OFFSET_M and 0 <= self.heading_rad <= MOST_HEADING_RAD):
            raise InputError(
                f"a perturbation is from 0 to {MOST_OFFSET_M:g} m and from 0 to {MOST_HEADING_RAD:g} rad, "
                f"not {self.offset_m} m and {self.heading_rad} rad"
            )
        if np.shape(self.speed) != (2,) or not 0 <= self.speed[0] <= self.speed[1] <= MOST_SPEED:
            raise InputError(
                f"a perturbation's speed is a least and a greatest factor from 0 to {MOST_SPEED:g}, "
                f"not {self.speed}"
            )

    def schedule(self, rng: np.random.Generator) -> Iterator[Disturbance | None]:
        """For each tick outside a burst, without end: the burst that begins on it, if one does."""
        burst_ticks = np.mean(BURST_S) / DT
        # The chance of a burst on a tick after the recovery, at which a whole cycle has the right length.
        chance = self.share / (burst_ticks * (1 - self.share) - self.share * (RECOVERY_TICKS - 1))
        while True:
            if rng.random() >= chance:
                yield None
                continue
            offset, heading = rng.uniform(-1, 1, 2) * [self.offset_m, self.heading_rad]
            yield Disturbance(round(rng.uniform(*BURST_S) / DT), offset, heading, rng.uniform(*self.speed))
            yield from [None] * RECOVERY_TICKS


class Burst:
    """A disturbance in progress."""

    def __init__(self, disturbance: Disturbance, plan: Poses, plan_dt: float, ego: Ego) -> None:
        self._disturbance, self._plan, self._plan_dt, self._origin = disturbance, plan, plan_dt, ego.pose
        self._ticks, self._driven_m = 0, 0.0
        path = poses_at(plan, plan_dt, plan_dt * np.arange(len(plan) + 1))
        self._path = np.vstack(
            [path, path[-1] + [*(1000 * direction(path[-1, 2])), 0]]
        )  # it goes straight on
        self._arcs = arc_lengths(self._path[:, :2])
        way_m = DT * np.sum(self._speed_at(DT * np.arange(disturbance.ticks)))
        self._way_m = max(way_m, LEAST_WAY_M)

    @property
    def over(self) -> bool:
        """Whether it has had all its ticks."""
        return self._ticks == self._disturbance.ticks

    def next_plan(self, ego: Ego, latest: Poses) -> Poses:
        """The arc to drive on this tick. It brakes when the planner's `latest` plan does."""
        lead_s, factor = DT * self._ticks + SPEED_LEAD_S, self._disturbance.speed
        planned = speed_of(self._plan, self._plan_dt, lead_s)
        gentle = np.minimum(ego.speed - SPEED_LEAD_S * MOST_BRAKING_MPS2, planned)
        safe = max(factor, 1) * speed_of(latest, self._plan_dt, SPEED_LEAD_S)
        speed = np.minimum(np.maximum(self._speed_at(lead_s), gentle), safe)

        x, y = self._seen(self._point_at(self._driven_m + max(LOOK_AHEAD_M, LOOK_AHEAD_S * ego.speed)), ego)
        pursuit = 2 * y / max(x * x + y * y, 1.0)
        # The controller takes a second to turn the wheel. Asking for as much again as is missing halves that.
        curvature = np.clip(2 * pursuit - ego.curvature, -MOST_CURVATURE, MOST_CURVATURE)
        self._ticks, self._driven_m = self._ticks + 1, self._driven_m + DT * ego.speed
        travel = speed * self._plan_dt * np.arange(1, len(latest) + 1)
        turn = curvature * travel
        return np.column_stack([(travel * np.sinc(turn / (2 * np.pi)))[:, None] * direction(turn / 2), turn])

    def _speed_at(self, seconds: Float[np.ndarray, "*times"] | float) -> Float[np.ndarray, "*times"]:
        share = _smoothstep(np.minimum(seconds / (DT * self._disturbance.ticks), 1))
        return speed_of(self._plan, self._plan_dt, seconds) * (1 + (self._disturbance.speed - 1) * share)

    def _point_at(self, arc: float) -> Float[np.ndarray, "2"]:
        """Of the bent path, in the frame of the plan."""
        _, offset, heading, _ = self._disturbance
        u = min(arc / self._way_m, 1)
        aside = offset * _smoothstep(u) + heading * (self._way_m * (u**3 - u**2) + max(arc - self._way_m, 0))
        x, y, course = (np.interp(arc, self._arcs, column) for column in self._path.T)
        return np.array([x, y]) + aside * direction(course + np.pi / 2)

    def _seen(self, point: Float[np.ndarray, "2"], ego: Ego) -> Float[np.ndarray, "2"]:
        """A point in the frame of the plan, as the ego sees it now."""
        then, now = (direction(pose[2] + np.array([0, np.pi / 2])) for pose in (self._origin, ego.pose))
        return now @ (point @ then + self._origin[:2] - ego.pose[:2])


def poses_at(plan: Poses, plan_dt: float, times: Float[np.ndarray, " times"]) -> Float[np.ndarray, "times 3"]:
    """A plan at other times [s]. It begins at the ego's own pose, and keeps its last velocity beyond its end.

    >>> poses_at(np.array([[1.0, 0, 0], [3.0, 0, 0]]), 1.0, np.array([0.5, 1.5, 3.0]))[:, 0].tolist()
    [0.5, 2.0, 5.0]
    """
    poses = np.vstack([np.zeros(3), plan])
    poses[:, 2] = np.unwrap(poses[:, 2])
    before = np.minimum(times // plan_dt, len(plan) - 1).astype(int)
    return poses[before] + (times / plan_dt - before)[:, None] * np.diff(poses, axis=0)[before]


def speed_of(
    plan: Poses, plan_dt: float, seconds: Float[np.ndarray, "*times"] | float
) -> Float[np.ndarray, "*times"]:
    """A plan's forward speed at some times. It is 0 where the plan leads backwards."""
    steps = np.diff(plan[:, :2], axis=0, prepend=0)
    speeds = np.sum(steps * direction(plan[:, 2]), axis=1) / plan_dt
    return np.maximum(np.interp(seconds, plan_dt * (np.arange(len(plan)) + 0.5), speeds), 0)


def _smoothstep(u: Float[np.ndarray, "*batch"] | float) -> Float[np.ndarray, "*batch"] | float:
    return u * u * (3 - 2 * u)
