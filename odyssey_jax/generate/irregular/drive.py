"""The logged drive of an irregular scene. The map grows ahead of it, and it takes any way that is open."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter1d

from odyssey_jax.errors import InputError
from odyssey_jax.generate.irregular.roads import LANE_WIDTH_M, Link, Network
from odyssey_jax.generate.procedural.drive import ego_log
from odyssey_jax.generate.procedural.streets import Curve
from odyssey_jax.geometry.polyline import Points, arc_lengths, point_at, without_repeats
from odyssey_jax.rules import DT
from odyssey_jax.scene.types import EgoLog

ROWS = 250  # the most, which fits the size class "short"
ROUTE_M = 110.0, 300.0  # from the first road's start to the map's end
MARGIN_M = 5.0  # that the log keeps from both
CHANGE_M = 30.0  # of road for each lane change
WINDING_RAD = 2.2  # the most that the route turns from its first heading, so that it seldom meets itself
STRAIGHT_ON = 3.0  # times as likely as a turn
BRANCHING_SHARE, BRANCHING_M = 0.4, 15.0  # of the side roads of at least this length end in a junction too
LEAN_M = 0.8  # the most that the log keeps to the left in a wide lane
STEP_M = 0.5
ACCEL_MPS2, LATERAL_MPS2 = 1.4, 2.0
CRUISE_MPS = 6.0, 14.0


class Timetable(NamedTuple):
    """When a road user reaches each arc length of its path."""

    time_s: Float[np.ndarray, " knots"]
    arc: Float[np.ndarray, " knots"]

    def at(self, time_s: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
        """Its arc lengths. Before and after its drive, they are NaN."""
        return np.interp(time_s, self.time_s, self.arc, left=np.nan, right=np.nan)


class Drive(NamedTuple):
    """The path of the rear axle to the map's end, its timetable, and the part of both that is logged."""

    path: Curve
    timetable: Timetable
    log: EgoLog


def random_drive(rng: np.random.Generator, network: Network) -> Drive:
    """Add junctions to a new network until the route is long enough, and drive along it."""
    way, lane, wanted = network.first, int(rng.integers(network.first.lanes)), rng.uniform(*ROUTE_M)
    pieces: list[Points] = []
    leans = []
    while True:
        before = arc_lengths(np.vstack(pieces))[-1] if pieces else 0.0
        lean = np.clip((way.profile.width_m - LANE_WIDTH_M[1]) / 2, 0, LEAN_M) * rng.random()
        leans.append((before + way.length_m / 2, lean + rng.normal(0, 0.2)))
        links = network.add_junction(way) if before + way.length_m < wanted else []
        link = _chosen(rng, links, lane, way.length_m, network.first.axis.heading[0])
        share = np.sin(np.linspace(0, np.pi / 2, len(way.axis.xy))) ** 2
        pieces.append(way.lane(lane + ((link.source if link else lane) - lane) * share).xy)
        if link is None:
            break
        for side in {other.into.end: other.into for other in links if other.into.end > way.end}.values():
            if side is not link.into and side.length_m > BRANCHING_M and rng.random() < BRANCHING_SHARE:
                network.add_junction(side)
        pieces.append(link.xy)
        way, lane = link.into, link.target

    centre = smooth_path(np.vstack(pieces))
    path = smooth_path(centre.shifted(np.interp(arc_lengths(centre.xy), *np.transpose(leans))).xy)
    timetable = random_timetable(rng, path, rng.uniform(*CRUISE_MPS))
    timetable = timetable._replace(time_s=timetable.time_s - np.interp(MARGIN_M, *timetable[::-1]))
    arc = timetable.at(DT * np.arange(ROWS))
    arc = arc[arc < timetable.arc[-1] - MARGIN_M]
    if len(arc) < ROWS // 4:
        raise InputError("the route ends too soon")
    return Drive(path, timetable, ego_log(path, arc))


def smooth_path(line: Points) -> Curve:
    """A line with even vertices and no steps in its curvature."""
    line = without_repeats(line, tolerance_m=1e-6)
    even = point_at(line, np.arange(0, arc_lengths(line)[-1], STEP_M))
    xy = gaussian_filter1d(even, 1 / STEP_M, axis=0, mode="nearest")
    dx, dy = np.gradient(xy, axis=0).T
    return Curve(xy, np.unwrap(np.arctan2(dy, dx)))


def random_timetable(rng: np.random.Generator, path: Curve, cruise_mps: float) -> Timetable:
    """As fast as the bends allow. Some drives halt once, and half of those near their start."""
    arc = arc_lengths(path.xy)
    limit = np.minimum(LATERAL_MPS2 / (np.abs(np.gradient(path.heading, arc)) + 1e-6), cruise_mps**2)
    wait_s = rng.uniform(0.5, 4.0) * (rng.random() < 0.4)
    halt = min(int(rng.choice([MARGIN_M + 1, rng.uniform(0, arc[-1])]) / STEP_M), len(arc) - 1)
    limit[halt] *= not wait_s
    # The square of the speed changes by at most twice the acceleration for each metre.
    square = np.min(limit[None] + 2 * ACCEL_MPS2 * np.abs(arc[:, None] - arc[None]), axis=1)
    speed = np.sqrt(square)
    time = np.append(0, np.cumsum(2 * np.diff(arc) / (speed[1:] + speed[:-1])))
    return Timetable(np.append(time[: halt + 1], time[halt:] + wait_s), np.insert(arc, halt, arc[halt]))


def _chosen(
    rng: np.random.Generator, links: list[Link], lane: int, length_m: float, first_heading: float
) -> Link | None:
    """One of the connectors that a car in this lane has the room to reach."""
    links = [
        link
        for link in links
        if abs(link.source - lane) * CHANGE_M <= length_m
        and abs(link.into.axis.heading[0] - first_heading) < WINDING_RAD
        and link.into.end > link.into.start  # no U-turn
    ]
    if not links:
        return None
    into = np.array([link.into.end for link in links])
    weights = np.array([STRAIGHT_ON if link.straight else 1.0 for link in links])
    weights /= np.sum(into[:, None] == into[None], axis=1)
    return links[rng.choice(len(links), p=weights / weights.sum())]
