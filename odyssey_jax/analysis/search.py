"""The search of one hazard's parameters for an avoidable collision.

A `forecast` costs far less than a drive. So many candidates are forecast, the unfair ones are dropped, and a
Gaussian process of the planner's clearance picks the batch to drive, by its lower confidence bound (GP-BUCB:
Desautels, Krause and Burdick, 2014). Before any drive, it expects a planner to fail where the surrogates do.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist

from odyssey_jax.analysis.avoidance import Encounters, Variants, encounters
from odyssey_jax.analysis.forecasts import Forecast, forecast
from odyssey_jax.analysis.forks import Forks, begins_alike
from odyssey_jax.analysis.ranges import Ranges
from odyssey_jax.analysis.variants import Case
from odyssey_jax.scene.script import PARAMETERS

BATCH = 16
_FIRST, _FRESH, _NEARBY = 192, 64, 64  # candidates at first, and then for each batch
_ATTEMPTS = 8  # at the first ones, before it is taken that none is fair
_GRAZING, _BLIND = 2, 2  # of each batch after the first, for planners that are like no surrogate
_PARENTS = 6  # the nearest misses, around which the nearby ones lie
_REMEMBERED, _WAITING = 256, 1024  # drives that the process is fitted to, and candidates that are kept
_PRIOR = np.array([2.0, 2.0, 1.0, 0.5])  # the weight of each gap of a Forecast in the expected clearance
_GAPS = len(_PRIOR)
_LENGTH, _NOISE, _OPTIMISM = 0.25, 0.1, 1.5  # in ranges for each parameter, and in standard deviations
_FAR_M = 8.0  # a larger gap says no more

Points = Float[np.ndarray, "points names"]  # in the unit cube
Features = Float[np.ndarray, "_ features"]  # points, each followed by its compressed gaps


class Tried(NamedTuple):
    """What some drives have shown."""

    collided: Bool[np.ndarray, " points"]  # whether the planner was charged a collision with the actor
    clearance_m: Float[np.ndarray, " points"]  # negative in an overlap


class Problem:
    """One hazard in one episode, as a function of the unit cube."""

    def __init__(self, forks: Forks, case: Case, ranges: Ranges) -> None:
        self.case, self.ranges, self.drives = case, ranges, 0
        self.forks, self.approach = forks, forks.approach(case)
        own, (low, high) = (
            dict(zip(PARAMETERS, case.variants({})[0], strict=True)),
            np.transpose([*ranges.values()]),
        )
        self.own: Points = np.clip(
            ([[own[name] for name in ranges]] - low) / np.maximum(high - low, 1e-9), 0, 1
        )

    def values(self, points: Points) -> dict[str, Float[np.ndarray, " points"]]:
        """The parameters, in numbers that are short to write down."""
        return {
            name: np.clip(np.round(low + (high - low) * shares, 3), low, high)
            for (name, (low, high)), shares in zip(self.ranges.items(), points.T, strict=True)
        }

    def variants(self, points: Points) -> Variants:
        """With the other parameters."""
        return self.case.variants(self.values(points))

    def encounters(self, points: Points) -> Iterator[Encounters]:
        """A few at a time."""
        return encounters(self.approach, self.case.scripts, self.case.slot or 0, self.variants(points))

    def forecast(self, points: Points) -> Forecast:
        """Without driving."""
        return Forecast(*map(np.concatenate, zip(*map(forecast, self.encounters(points)), strict=True)))

    def drive(self, points: Points) -> Tried:
        """For as long as the approach lasts, or until one of them has a collision."""
        self.drives += len(points)
        return self._drive(self.variants(points), hurried=True)

    def recurs(self, point: Float[np.ndarray, " names"]) -> bool:
        """Whether a collision that `drive` has shown is also that of the variant's true episode."""
        variant = self.variants(point[None])
        return bool(begins_alike(self.case, variant)[0] or self._drive(variant, hurried=False).collided[0])

    def _drive(self, variants: Variants, *, hurried: bool) -> Tried:
        ticks = np.maximum(len(self.approach.x) - self.approach.trigger_ticks(variants), 1)
        met = self.forks.drive(self.case, variants, ticks, hurried=hurried)
        return Tried(np.array([one.charged for one in met]), np.array([one.clearance_m for one in met]))


class Result(NamedTuple):
    """The end of a search."""

    point: Float[np.ndarray, " names"] | None  # of the collision, or else of the nearest miss, if any
    collided: bool
    clearance_m: float


def search(problem: Problem, rng: np.random.Generator, drives: int) -> Result:
    """Until a batch has a collision, or so many variants have been driven, from the scene's own on."""
    names = len(problem.ranges)
    drawn = (_candidates(problem, _anywhere(rng, _FIRST, names)) for _ in range(_ATTEMPTS))
    own = _candidates(problem, problem.own)
    waiting = np.vstack([own, next(filter(len, drawn), own[:0])])
    driven, gaps = waiting[:0], np.zeros(0)
    parents = waiting[np.argsort(_prior(waiting), kind="stable")[:_PARENTS], :names]
    while len(waiting) and len(driven) < drives:
        waiting = np.vstack([waiting[-_WAITING:], _candidates(problem, _around(rng, parents))])
        kept, count = np.argsort(gaps, kind="stable")[:_REMEMBERED], min(BATCH, drives - len(driven))
        forced = _unlikely(rng, waiting) if len(driven) else np.arange(len(own))
        chosen = _most_promising(waiting, driven[kept], gaps[kept], count, forced)
        batch, waiting = waiting[chosen], np.delete(waiting, chosen, axis=0)
        tried = problem.drive(batch[:, :names])
        # The collision that leaves the reference driver most room is the least excusable.
        for found in sorted(batch[tried.collided], key=lambda features: -features[-1]):
            if problem.recurs(found[:names]):
                return Result(found[:names], True, 0.0)
        driven, gaps = np.vstack([driven, batch]), np.append(gaps, tried.clearance_m)
        parents = driven[np.argsort(np.abs(gaps), kind="stable")[:_PARENTS], :names]
        waiting = waiting if len(waiting) else batch  # a small fair region must not end the search
    if not len(driven):
        return Result(None, False, np.nan)
    return Result(driven[gaps.argmin(), :names], False, max(float(gaps.min()), 0.0))


def _anywhere(rng: np.random.Generator, count: int, names: int) -> Points:
    """Planners fail at extremes, so some lie on the cube's faces."""
    return np.clip(rng.uniform(-0.1, 1.1, (count, names)), 0, 1)


def _around(rng: np.random.Generator, parents: Points) -> Points:
    """Most are near some parents, and the others anywhere."""
    steps = rng.normal(size=(_NEARBY, parents.shape[1])) * rng.choice([0.03, 0.1, 0.25], (_NEARBY, 1))
    return np.vstack(
        [np.clip(rng.choice(parents, _NEARBY) + steps, 0, 1), _anywhere(rng, _FRESH, parents.shape[1])]
    )


def _unlikely(rng: np.random.Generator, waiting: Features) -> Int[np.ndarray, " forced"]:
    """Some that a heedless driver only grazes, which a planner may take for clear, and some at random."""
    heedless = waiting[:, -2]
    grazing = np.argsort(np.where(heedless < 0, -heedless, 1 + heedless), kind="stable")[:_GRAZING]
    return np.append(grazing, rng.integers(len(waiting), size=_BLIND))


def _candidates(problem: Problem, points: Points) -> Features:
    """The fair ones."""
    found = problem.forecast(points := np.unique(points, axis=0))
    return np.column_stack([points, _compressed(found.gaps_m)])[found.fair]


def _compressed(gap_m: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    """From -1 to 1, with most of that range for small gaps."""
    return np.sign(gap_m) * np.log1p(np.minimum(np.abs(gap_m), _FAR_M)) / np.log1p(_FAR_M)


def _prior(features: Features) -> Float[np.ndarray, " _"]:
    return features[:, -_GAPS:] @ _PRIOR


def _covariance(
    a: Float[np.ndarray, "a features"], b: Float[np.ndarray, "b features"]
) -> Float[np.ndarray, "a b"]:
    """Matern 3/2, and a linear term in the gaps, which learns whom of those drivers the planner resembles."""
    distance = np.sqrt(3 / a.shape[1]) * cdist(a, b) / _LENGTH
    return (1 + distance) * np.exp(-distance) + 1 + 4 * a[:, -_GAPS:] @ b[:, -_GAPS:].T


def _most_promising(
    waiting: Float[np.ndarray, "waiting features"],
    driven: Float[np.ndarray, "driven features"],
    gaps: Float[np.ndarray, " driven"],
    count: int,
    forced: Int[np.ndarray, " forced"],
) -> Int[np.ndarray, " _"]:
    """Each choice lowers the variance around it as if it had been driven, which spreads the batch."""
    mean, basis = _prior(waiting), np.zeros((0, len(waiting)))
    if len(driven):
        factor = np.linalg.cholesky(_covariance(driven, driven) + _NOISE**2 * np.eye(len(driven)))
        basis = solve_triangular(factor, _covariance(driven, waiting), lower=True)
        # A contact that is not charged is no nearer to a charge for being deep.
        surprise = _PRIOR.sum() * _compressed(np.abs(gaps)) - _prior(driven)
        mean += basis.T @ solve_triangular(factor, surprise, lower=True)
    variance = 2 + 4 * np.sum(waiting[:, -_GAPS:] ** 2, axis=1) - np.sum(basis**2, axis=0)
    mean[forced], chosen = -np.inf, []
    for _ in range(min(count, len(waiting))):
        chosen.append(best := int(np.argmin(mean - _OPTIMISM * np.sqrt(np.maximum(variance, 0)))))
        shared = _covariance(waiting[[best]], waiting)[0] - basis[:, best] @ basis
        basis = np.vstack([basis, shared / np.sqrt(shared[best] + _NOISE**2)])
        variance, mean[best] = variance - basis[-1] ** 2, np.inf
    return np.array(chosen)
