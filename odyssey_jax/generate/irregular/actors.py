"""The actors of an irregular scene. One that would touch the logged ego or an earlier actor is left out."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely
from jaxtyping import Float
from scipy.ndimage import gaussian_filter1d

from odyssey_jax.generate.irregular.drive import CRUISE_MPS, Drive, random_timetable, smooth_path
from odyssey_jax.generate.irregular.roads import WIDE_LANE_M, Carriageway, Network
from odyssey_jax.generate.procedural.actors import SIZES_M
from odyssey_jax.generate.procedural.streets import Curve
from odyssey_jax.geometry.polyline import arc_lengths, wrap
from odyssey_jax.rules import DT, EGO_LENGTH_M, EGO_WIDTH_M
from odyssey_jax.scene.log_infractions import box_corners
from odyssey_jax.scene.types import ActorKind, Track

SIGHT_M = 40.0, 80.0  # a log holds the actors within some such distance of the ego
CLEAR_AHEAD_M, CLEAR_ASIDE_M = 1.0, 0.25  # room around the logged ego
CHECK_ROWS = 3  # between the rows on which boxes are compared
MAX_TRACKS = 110
NOISE_M, NOISE_RAD, NOISE_ROWS = 0.08, 0.03, 5  # the most for a box, and for how long an error lasts
TRUCK_M, BARRIER_M = (9.0, 2.6, 3.2), (2.0, 0.6, 1.0)


class _Motion(NamedTuple):
    """A road user on a path, with its arc length on each row. That is NaN while it is absent."""

    kind: ActorKind
    path: Curve
    arc: Float[np.ndarray, " rows"]
    turned_rad: float = 0.0  # from the path's heading


def random_actors(rng: np.random.Generator, network: Network, drive: Drive) -> list[Track]:
    """Cars ahead of the ego and behind it, what stands by the kerbs, pedestrians and other traffic."""
    crowd, tracks = _Crowd(rng, network, drive), list[Track]()
    motions = [*crowd.convoy(), *crowd.standing(), *crowd.pedestrians(), *crowd.traffic()]
    for number, motion in enumerate(motions):
        if track := crowd.admitted(motion, f"{motion.kind.name.lower()}{number:03d}"):
            tracks.append(track)
    return [tracks[index] for index in np.sort(rng.permutation(len(tracks))[:MAX_TRACKS])]


class _Crowd:
    """Draws motions, and keeps the boxes of those that it has admitted."""

    def __init__(self, rng: np.random.Generator, network: Network, drive: Drive) -> None:
        self.rng, self.network, self.drive, self.ego = rng, network, drive, drive.log
        self.time = DT * np.arange(len(self.ego.xy))
        self.sight_m, self.noise = rng.uniform(*SIGHT_M), rng.random()
        self.ways = [way for way in network.carriageways if self._nearest(way.axis)[2] < SIGHT_M[0] / 2]
        room = np.array([[EGO_LENGTH_M + 2 * CLEAR_AHEAD_M, EGO_WIDTH_M + 2 * CLEAR_ASIDE_M]])
        self.boxes = [shapely.polygons(box_corners(self.ego.xy, self.ego.heading, room)[::CHECK_ROWS])]
        self.bounds = [shapely.total_bounds(self.boxes[0])]

    def convoy(self) -> Iterator[_Motion]:
        """They repeat the ego's drive."""
        for side in (-1, 1):
            if self.rng.random() < 0.5:
                arc = self.drive.timetable.at(self.time + side * self.rng.uniform(0.5, 3.0))
                yield _Motion(ActorKind.VEHICLE, self.drive.path, arc + 1.5 + side * 8.0)

    def standing(self) -> Iterator[_Motion]:
        """Rows of parked cars, cones or barriers: beyond the kerb, astride it, or in the outer lane."""
        rng = self.rng
        for way in self.ways:
            if rng.random() < 0.3:
                continue
            has_room = way.lanes > 1 or way.profile.width_m > WIDE_LANE_M[0]
            inside = rng.uniform(0.3, 1.6) if has_room and rng.random() < 0.75 else rng.uniform(-1.8, -0.2)
            kind = ActorKind(
                rng.choice([ActorKind.VEHICLE, ActorKind.CONE, ActorKind.BARRIER], p=[0.8, 0.1, 0.1])
            )
            across = kind == ActorKind.VEHICLE and rng.random() < 0.12  # as in a car park
            spacing = 6.0 if kind == ActorKind.VEHICLE and not across else 3.0
            arcs, taken = np.arange(rng.uniform(0, spacing), way.length_m, spacing), rng.uniform(0.2, 1.0)
            for arc in arcs[rng.random(len(arcs)) < taken][:12]:
                kerb = _kerb(way, (-3.5 if across else inside) + rng.normal(0, 0.15))
                yield _Motion(
                    kind, kerb, np.full(len(self.time), arc), np.pi / 2 * across + rng.normal(0, 0.03)
                )

    def pedestrians(self) -> Iterator[_Motion]:
        """They stand or walk by the kerb, or cross the road."""
        rng = self.rng
        for _ in range(rng.integers(16)):
            way = self.ways[rng.integers(len(self.ways))]
            path, speed = _kerb(way, -rng.uniform(0.3, 4.0)), rng.uniform(0.7, 1.7)
            if rng.random() < 0.25:
                at = rng.integers(len(path.xy))
                far = _kerb(way, 2 * way.profile.half_m + 4).xy[at]
                path = smooth_path(np.stack([_kerb(way, -4.0).xy[at], far]))
            else:
                speed *= rng.random() < 0.7
            path, (_, passing_s, _) = path.reversed() if rng.random() < 0.5 else path, self._nearest(path)
            arc = rng.uniform(0, arc_lengths(path.xy)[-1]) + speed * (
                self.time - passing_s + rng.normal(0, 4)
            )
            yield _Motion(ActorKind.PEDESTRIAN, path, arc)

    def traffic(self) -> Iterator[_Motion]:
        """Each takes random turns, and comes nearest to the ego's path at about the ego's time."""
        rng, lanes = self.rng, self.network.lanes
        starts = [way.lane_id(number) for way in self.ways for number in range(way.lanes)]
        for _ in range(rng.integers(4, 30)):
            chain = [lanes[starts[rng.integers(len(starts))]]]
            while chain[-1].successors and len(chain) < 9:
                chain.append(lanes[chain[-1].successors[rng.integers(len(chain[-1].successors))]])
            path, cycles = smooth_path(np.vstack([lane.centerline for lane in chain])), rng.random() < 0.1
            timetable = random_timetable(rng, path, rng.uniform(*CRUISE_MPS) / (2 if cycles else 1))
            vertex, passing_s, _ = self._nearest(path)
            there_s = np.interp(arc_lengths(path.xy)[vertex], timetable.arc, timetable.time_s)
            arc = timetable.at(self.time - passing_s + there_s + rng.normal(0, 4))
            kind = ActorKind.BICYCLE if cycles else ActorKind.VEHICLE
            yield _Motion(kind, path.shifted(rng.normal(-1.0 * cycles, 0.25)), arc)

    def admitted(self, motion: _Motion, name: str) -> Track | None:
        """The track that a log would hold, unless it is too short or something is in its way."""
        rng, knots = self.rng, arc_lengths(motion.path.xy)
        rows = np.flatnonzero((motion.arc >= 0) & (motion.arc <= knots[-1]))
        xy, heading = motion.path.pose(motion.arc[rows])
        seen = np.hypot(*(xy - self.ego.xy[rows]).T) < self.sight_m
        if seen.sum() < 10:
            return None
        errors = gaussian_filter1d(rng.normal(size=(len(rows), 3)), NOISE_ROWS, axis=0)
        errors *= self.noise * np.sqrt(2 * np.sqrt(np.pi) * NOISE_ROWS)  # undoes the filter's averaging
        xy += NOISE_M * errors[:, :2]
        heading += motion.turned_rad + NOISE_RAD * errors[:, 2]
        truck = motion.kind == ActorKind.VEHICLE and rng.random() < 0.08
        size = np.array(TRUCK_M if truck else SIZES_M.get(motion.kind, BARRIER_M)) * rng.uniform(0.88, 1.1, 3)
        if not self._fits(rows[seen], box_corners(xy[seen], heading[seen], size[None, :2])):
            return None
        return Track(
            id=name,
            kind=motion.kind,
            rows=rows[seen],
            xy=xy[seen],
            heading=wrap(heading[seen]),
            velocity=np.gradient(xy, DT, axis=0)[seen],
            size=np.tile(size, (seen.sum(), 1)),
        )

    def _fits(self, rows: np.ndarray, corners: Float[np.ndarray, "rows 4 2"]) -> bool:
        """Whether these boxes are clear of all that are kept. If so, they are kept too."""
        checked, boxes = rows % CHECK_ROWS == 0, np.full(len(self.boxes[0]), None)
        boxes[rows[checked] // CHECK_ROWS] = shapely.polygons(corners[checked])
        low, high, bounds = corners.min(axis=(0, 1)), corners.max(axis=(0, 1)), np.array(self.bounds)
        near = np.flatnonzero(np.all((bounds[:, :2] < high) & (bounds[:, 2:] > low), axis=1))
        if any(shapely.intersects(self.boxes[other], boxes).any() for other in near):
            return False
        self.boxes.append(boxes)
        self.bounds.append(np.append(low, high))
        return True

    def _nearest(self, path: Curve) -> tuple[int, float, float]:
        """The vertex of a path that is nearest to the log, the log's time there, and their distance."""
        apart = np.linalg.norm(path.xy[:, None] - self.ego.xy[None, ::CHECK_ROWS], axis=-1)
        vertex, row = np.unravel_index(apart.argmin(), apart.shape)
        return int(vertex), float(DT * CHECK_ROWS * row), float(apart.min())


def _kerb(way: Carriageway, inside_m: float) -> Curve:
    """The line this far inside a carriageway's right kerb."""
    return way.axis.shifted(inside_m - way.profile.half_m)
