"""The actors of a procedural scene. Each has a fixed timetable; one that would meet another is redrawn."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Integer

from odyssey_jax.generate.procedural.drive import CYCLE_S, GREEN_S, Drive
from odyssey_jax.generate.procedural.streets import JUNCTION_REACH_M, KERB_M, Curve, Layout, Streets
from odyssey_jax.geometry.polyline import Points, arc_lengths, direction, point_at, without_repeats, wrap
from odyssey_jax.rules import DT, EGO_LENGTH_M, EGO_WIDTH_M, SectionRules
from odyssey_jax.scene.types import ActorKind, Control, EgoLog, Track

SIGHT_M = 100.0  # the log holds a moving actor while it is this near the ego
CLEAR_AHEAD_M, CLEAR_ASIDE_M = 2.0, 0.7  # room around the logged ego
CLEAR_ROWS = (-10, -5, 0, 5, 10)  # that room is kept for an ego up to 1 s early or late
CELL_M, CELL_ROWS = 2.0, 5  # two actors never hold one cell of space and time
GAP_SHARE = 0.1  # of tracks lose some rows, as if occluded
MAX_FAILURES = 60  # draws in a row that do not fit, after which the streets count as full
SIZES_M = {
    ActorKind.VEHICLE: (4.6, 1.9, 1.6),
    ActorKind.PEDESTRIAN: (0.7, 0.7, 1.75),
    ActorKind.BICYCLE: (1.8, 0.6, 1.6),
    ActorKind.CONE: (0.4, 0.4, 0.7),
}


@dataclass(frozen=True)
class _Motion:
    kind: ActorKind
    rows: Integer[np.ndarray, " valid"]
    xy: Float[np.ndarray, "valid 2"]
    heading: Float[np.ndarray, " valid"]
    control: Control = Control.AUTO


def random_actors(
    rng: np.random.Generator, layout: Layout, streets: Streets, drive: Drive, ego: EgoLog, *, live: int
) -> tuple[Track, ...]:
    """Actors of which about `live` are present on an average tick of the logged drive."""
    crowd = _Crowd(rng, layout, streets, drive, ego)
    shares = (
        (crowd.parked_car, 0.24),
        (crowd.cone, 0.04),
        (crowd.slow_car, 0.03),
        (crowd.convoy_car, 0.02),
        (crowd.crossing_pedestrian, 0.02),
        (crowd.car, 0.25),
        (crowd.cyclist, 0.015),
        (crowd.walking_pedestrian, 0.385),
    )
    wanted = 0.0
    for draw, share in shares:
        wanted += share * live * len(ego.xy)
        failures = 0
        while crowd.live_rows < wanted and failures < MAX_FAILURES:
            failures = 0 if crowd.admit(draw()) else failures + 1
    return tuple(crowd.tracks)


class _Crowd:
    """Draws motions, and keeps those that fit among the earlier ones."""

    def __init__(
        self, rng: np.random.Generator, layout: Layout, streets: Streets, drive: Drive, ego: EgoLog
    ) -> None:
        self.rng, self.layout, self.streets, self.drive, self.ego = rng, layout, streets, drive, ego
        self.rows = np.arange(len(ego.xy))
        self.lanes = {lane.id: lane for lane in streets.road.lanes}
        self.approaches = [lane for lane in streets.road.lanes if lane.successors and not lane.is_connector]
        self.tracks: list[Track] = []
        self.cells: set[int] = set()
        self.live_rows = 0
        # A section begins halfway between two junctions. Its actors wait unseen until it opens.
        self.boundaries = np.concatenate(
            [[0.0], (drive.entries[1:] + drive.entries[:-1]) / 2 + JUNCTION_REACH_M]
        )
        self.opening_rows = np.searchsorted(drive.arc, self.boundaries - SectionRules().lead_m)

    def parked_car(self) -> _Motion:
        return self._standing(ActorKind.VEHICLE, KERB_M + 1.5, Control.STATIC)

    def cone(self) -> _Motion:
        return self._standing(ActorKind.CONE, KERB_M + 0.2, Control.AUTO)

    def slow_car(self) -> _Motion:
        """Creeps a few metres along a lane during the whole log."""
        lane = self._roadside(KERB_M * self.rng.choice([0.25, 0.75]))
        arc = self.rng.uniform(20, 70) + np.linspace(0, self.rng.uniform(0, 6), len(self.rows))
        return self._along(ActorKind.VEHICLE, lane.xy, arc)

    def convoy_car(self) -> _Motion:
        """Repeats a part of the ego's drive, a few seconds ahead of it or behind it."""
        shift = int(self.rng.choice([-1, 1]) * self.rng.integers(28, 45))
        first = self.rng.integers(-100, len(self.rows))
        rows = self.rows[max(first, 0) : max(first + 250, 0)]
        rows = rows[(rows + shift >= 0) & (rows + shift < len(self.rows))]
        return _Motion(ActorKind.VEHICLE, rows, *self.drive.path.pose(self.drive.arc[rows + shift]))

    def car(self) -> _Motion:
        """Goes through one junction, and waits there if its light is not green."""
        lane = self.approaches[self.rng.integers(len(self.approaches))]
        link = self.lanes[lane.successors[0 if self.rng.random() < 0.75 else -1]]
        line = np.vstack([lane.centerline, link.centerline, self.lanes[link.successors[0]].centerline])
        speed = self.rng.uniform(6, 11) if link.id == lane.successors[0] else self.rng.uniform(4, 6)
        junction, across = self.streets.phases[link.id]
        arrival = self._passing_s(link.centerline[0]) + self.rng.uniform(-10, 15)
        phase = float(self.drive.phase_s(junction, across, arrival))
        time, halt = self.rows * DT - arrival, arc_lengths(lane.centerline)[-1] - 4.0
        if link.signalled and phase > GREEN_S - 4:
            place = self.rng.integers(4)  # in the queue
            wait = CYCLE_S - phase + 2 + place
            time = np.logaddexp(0, time - wait) - np.logaddexp(0, -time)  # eases into and out of the wait
            halt -= 7.5 * place
        return self._along(ActorKind.VEHICLE, without_repeats(line, tolerance_m=1e-6), halt + speed * time)

    def cyclist(self) -> _Motion:
        return self._travelling(ActorKind.BICYCLE, self._roadside(KERB_M - 0.45).xy, self.rng.uniform(3, 5))

    def walking_pedestrian(self) -> _Motion:
        line = self._roadside(KERB_M + self.rng.uniform(3.5, 7.0)).xy[:: self.rng.choice([-1, 1])]
        return self._travelling(ActorKind.PEDESTRIAN, line, self.rng.uniform(0.9, 1.6))

    def crossing_pedestrian(self) -> _Motion:
        """Crosses one of the route's roads, near either end."""
        axis = self._roadside(0.0)
        along = self.rng.uniform(1, 12) * direction(axis.heading[0])
        line = np.stack([axis.shifted(side * (KERB_M + 4)).xy[0] + along for side in (-1, 1)])
        return self._travelling(ActorKind.PEDESTRIAN, line[:: self.rng.choice([-1, 1])], 1.4)

    def admit(self, motion: _Motion) -> bool:
        """Add a track, unless it is too short to see or would meet the ego or an earlier actor."""
        rows, xy, heading = motion.rows, motion.xy, motion.heading
        if len(rows) < 2:
            return False
        moving = np.hypot(*(xy[-1] - xy[0])) > 10.0
        seen = np.hypot(*(xy - self.ego.xy[rows]).T) < (SIGHT_M if moving else np.inf)
        if moving and self.rng.random() < GAP_SHARE:
            first = self.rng.integers(len(rows))
            seen[first : first + self.rng.integers(2, 20)] = False
        if seen.sum() < min(10, len(self.rows)):
            return False
        rows, xy, heading = rows[seen], xy[seen], heading[seen]
        size = np.array(SIZES_M[motion.kind]) * self.rng.uniform(0.92, 1.08)
        cells = _cells(rows, xy, heading, size[0])
        if not self.cells.isdisjoint(cells) or self._meets_ego(rows, xy, heading, size):
            return False
        self.cells.update(cells)
        self.live_rows += int(np.sum(rows >= (self._opening_row(xy) if moving else 0)))
        self.tracks.append(
            Track(
                id=f"{motion.kind.name.lower()}{len(self.tracks):04d}",
                kind=motion.kind,
                rows=rows,
                xy=xy,
                heading=wrap(heading),
                velocity=np.gradient(motion.xy, DT, axis=0)[seen],
                size=np.tile(size, (len(rows), 1)),
                control=motion.control,
            )
        )
        return True

    def _roadside(self, right_m: float) -> Curve:
        """A line along one of the route's roads, in either direction."""
        road = self.layout.roads[self.rng.integers(len(self.layout.roads))]
        return (road if self.rng.random() < 0.5 else road.reversed()).shifted(-right_m)

    def _standing(self, kind: ActorKind, right_m: float, control: Control) -> _Motion:
        arc = np.full(len(self.rows), self.rng.uniform(15, 70))
        motion = self._along(kind, self._roadside(right_m).xy, arc)
        return _Motion(kind, motion.rows, motion.xy, motion.heading, control)

    def _travelling(self, kind: ActorKind, line: Points, speed_mps: float) -> _Motion:
        """At a steady speed, somewhere on the line at about the time that the ego comes by."""
        arc = self.rng.uniform(0, arc_lengths(line)[-1])
        time = self._passing_s(point_at(line, arc)) + self.rng.uniform(-6, 10)
        return self._along(kind, line, arc + speed_mps * (self.rows * DT - time))

    def _along(self, kind: ActorKind, line: Points, arc: Float[np.ndarray, " rows"]) -> _Motion:
        knots = arc_lengths(line)
        rows = np.flatnonzero((arc >= 0) & (arc <= knots[-1]))
        dx, dy = np.diff(line, axis=0).T
        heading = np.interp(arc[rows], (knots[1:] + knots[:-1]) / 2, np.unwrap(np.arctan2(dy, dx)))
        return _Motion(kind, rows, point_at(line, arc[rows]), heading)

    def _passing_s(self, xy: Float[np.ndarray, "2"]) -> float:
        return float(np.argmin(np.hypot(*(self.ego.xy[::5] - xy).T))) * 5 * DT

    def _opening_row(self, xy: Points) -> int:
        first = min(self._passing_s(xy[0]), self._passing_s(xy[-1]))
        section = np.searchsorted(self.boundaries, self.drive.arc[round(first / DT)], side="right") - 1
        return int(self.opening_rows[section])

    def _meets_ego(self, rows: np.ndarray, xy: Points, heading: np.ndarray, size: np.ndarray) -> bool:
        """Whether the box, squared up to the ego's axes, enters the room that is kept around the ego."""
        near = np.hypot(*(xy - self.ego.xy[rows]).T) < 25.0
        if not near.any():
            return False
        ego_rows = np.clip(rows[near] + np.array(CLEAR_ROWS)[:, None], 0, len(self.rows) - 1)
        dx, dy = np.moveaxis(xy[near] - self.ego.xy[ego_rows], -1, 0)
        local = (dx + 1j * dy) * np.exp(-1j * self.ego.heading[ego_rows])
        angle = heading[near] - self.ego.heading[ego_rows]
        cos, sin = np.abs(np.cos(angle)), np.abs(np.sin(angle))
        ahead = np.abs(local.real) - (EGO_LENGTH_M + size[0] * cos + size[1] * sin) / 2
        aside = np.abs(local.imag) - (EGO_WIDTH_M + size[0] * sin + size[1] * cos) / 2
        return bool(np.any((ahead < CLEAR_AHEAD_M) & (aside < CLEAR_ASIDE_M)))


def _cells(rows: np.ndarray, xy: Points, heading: np.ndarray, length_m: float) -> list[int]:
    """Keys of the cells of space and time that an actor's long axis passes through."""
    sampled = rows % CELL_ROWS == 0
    reach = np.arange(-int(length_m / 2), int(length_m / 2) + 1)[:, None, None]  # a point every metre
    cell = ((xy[sampled] + reach * direction(heading[sampled])) // CELL_M).astype(np.int64)
    return ((rows[sampled] << 40) + (cell[..., 0] << 20) + cell[..., 1]).ravel().tolist()
