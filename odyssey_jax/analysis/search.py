"""The search of one hazard's parameters for an avoidable collision.

A `forecast` costs far less than a drive. So many candidates are forecast, the unavoidable ones are dropped,
and a Gaussian process of the planner's clearance picks the batch to drive, by its lower confidence bound
(GP-BUCB: Desautels, Krause and Burdick, 2014). Before any drive, it expects a planner to come nearest where
the reference driver does.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist

from odyssey_jax.analysis.avoidance import Forecast, Variants, forecast
from odyssey_jax.analysis.forks import Forks
from odyssey_jax.analysis.variants import Case

BATCH = 16
_FIRST, _FRESH, _NEARBY = 256, 32, 96  # candidates at first, and then for each batch
_PARENTS = 6  # the nearest misses, around which the nearby ones lie
_REMEMBERED = 256  # drives that the process is fitted to
_LENGTH, _NOISE, _OPTIMISM = 0.35, 0.1, 1.5  # in ranges, and in standard deviations of the prior
_FAR_M = 8.0  # a larger gap says no more

Ranges = Mapping[str, tuple[float, float]]
Points = Float[np.ndarray, "points names"]  # in the unit cube


class Tried(NamedTuple):
    """What some drives have shown."""

    collided: Bool[np.ndarray, " points"]  # whether the planner was charged a collision with the actor
    clearance_m: Float[np.ndarray, " points"]  # negative in an overlap


class Problem:
    """One hazard in one episode, as a function of the unit cube."""

    def __init__(self, forks: Forks, case: Case, ranges: Ranges) -> None:
        self.case, self.ranges, self.drives = case, ranges, 0
        self._forks, self._approach = forks, forks.approach(case)

    def values(self, points: Points) -> dict[str, Float[np.ndarray, " points"]]:
        """The parameters, in numbers that are short to write down."""
        return {
            name: np.clip(np.round(low + (high - low) * shares, 3), low, high)
            for (name, (low, high)), shares in zip(self.ranges.items(), points.T, strict=True)
        }

    def variants(self, points: Points) -> Variants:
        """With the other parameters."""
        return self.case.variants(self.values(points))

    def forecast(self, points: Points) -> Forecast:
        """Without driving."""
        return forecast(self._approach, self.case.scripts, self.case.slot or 0, self.variants(points))

    def drive(self, points: Points) -> Tried:
        """Each for as long as the approach lasts."""
        variants, self.drives = self.variants(points), self.drives + len(points)
        ticks = np.maximum(len(self._approach.x) - self._approach.trigger_ticks(variants), 1)
        met = self._forks.drive(self.case, variants, ticks)
        return Tried(np.array([one.charged for one in met]), np.array([one.clearance_m for one in met]))


class Result(NamedTuple):
    """The end of a search."""

    point: Float[np.ndarray, " names"] | None  # of the collision, or else of the nearest miss, if any
    collided: bool
    clearance_m: float


def search(problem: Problem, rng: np.random.Generator, drives: int) -> Result:
    """Until a batch has a collision, or so many variants have been driven."""
    names = len(problem.ranges)
    waiting, driven = _candidates(problem, _anywhere(rng, _FIRST, names)), np.zeros((0, names + 2))
    gaps = np.zeros(0)
    while len(waiting) and len(driven) < drives:
        kept = np.argsort(gaps, kind="stable")[:_REMEMBERED]
        chosen = _most_promising(waiting, driven[kept], gaps[kept], min(BATCH, drives - len(driven)))
        batch, waiting = waiting[chosen], np.delete(waiting, chosen, axis=0)[-4 * _FIRST :]
        tried = problem.drive(batch[:, :names])
        if tried.collided.any():  # the one that leaves the reference driver most room is the least excusable
            return Result(batch[np.where(tried.collided, batch[:, -1], -1).argmax(), :names], True, 0.0)
        driven, gaps = np.vstack([driven, batch]), np.append(gaps, tried.clearance_m)
        parents = driven[np.argsort(np.abs(gaps), kind="stable")[:_PARENTS], :names]
        steps = rng.normal(size=(_NEARBY, names)) * rng.choice([0.03, 0.1, 0.2], (_NEARBY, 1))
        points = np.vstack(
            [np.clip(rng.choice(parents, _NEARBY) + steps, 0, 1), _anywhere(rng, _FRESH, names)]
        )
        waiting = np.vstack([waiting, _candidates(problem, points)])
    if not len(driven):
        return Result(None, False, np.nan)
    return Result(driven[gaps.argmin(), :names], False, max(float(gaps.min()), 0.0))


def _anywhere(rng: np.random.Generator, count: int, names: int) -> Points:
    """Planners fail at extremes, so some lie on the cube's faces."""
    return np.clip(rng.uniform(-0.1, 1.1, (count, names)), 0, 1)


def _candidates(problem: Problem, points: Points) -> Float[np.ndarray, "_ features"]:
    """The avoidable ones, each followed by its two forecast gaps."""
    points = np.unique(points, axis=0)
    found = problem.forecast(points)
    return np.column_stack([points, *map(_compressed, found)])[found.avoidable]


def _compressed(gap_m: Float[np.ndarray, " points"]) -> Float[np.ndarray, " points"]:
    """From 0 to 1, with most of that range for small gaps."""
    return np.log1p(np.clip(gap_m, 0, _FAR_M)) / np.log1p(_FAR_M)


def _covariance(
    a: Float[np.ndarray, "a features"], b: Float[np.ndarray, "b features"]
) -> Float[np.ndarray, "a b"]:
    """Matern 3/2, and a linear term in the forecast gaps."""
    distance = np.sqrt(3) * cdist(a, b) / _LENGTH
    return (1 + distance) * np.exp(-distance) + 1 + 4 * a[:, -2:] @ b[:, -2:].T


def _most_promising(
    waiting: Float[np.ndarray, "waiting features"],
    driven: Float[np.ndarray, "driven features"],
    gaps: Float[np.ndarray, " driven"],
    count: int,
) -> Int[np.ndarray, " _"]:
    """Each choice lowers the variance around it as if it had been driven, which spreads the batch."""

    def prior(points: Float[np.ndarray, "_ features"]) -> Float[np.ndarray, " _"]:
        return 4 * points[:, -2] + 2 * points[:, -1]

    mean, basis = prior(waiting), np.zeros((0, len(waiting)))
    if len(driven):
        factor = np.linalg.cholesky(_covariance(driven, driven) + _NOISE**2 * np.eye(len(driven)))
        basis = solve_triangular(factor, _covariance(driven, waiting), lower=True)
        # A contact that is not charged is no nearer to a charge for being deep.
        surprise = 6 * _compressed(np.abs(gaps)) - prior(driven)
        mean += basis.T @ solve_triangular(factor, surprise, lower=True)
    variance = 2 + 4 * np.sum(waiting[:, -2:] ** 2, axis=1) - np.sum(basis**2, axis=0)
    chosen = []
    for _ in range(min(count, len(waiting))):
        chosen.append(best := int(np.argmin(mean - _OPTIMISM * np.sqrt(np.maximum(variance, 0)))))
        shared = _covariance(waiting[[best]], waiting)[0] - basis[:, best] @ basis
        basis = np.vstack([basis, shared / np.sqrt(shared[best] + _NOISE**2)])
        variance, mean[best] = variance - basis[-1] ** 2, np.inf
    return np.array(chosen)
