"""The methods that `benchmarks.search` compares.

All drive the same windows, 16 at a time and with the scene's own variant among the first, and only variants
that pass the same test of fairness. The others pay only for that test, and not for the search's surrogates.
"""

import contextlib
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from odyssey_jax.analysis.forecasts import is_fair
from odyssey_jax.analysis.hazard_search import MAX_VARIANTS
from odyssey_jax.analysis.search import BATCH, Points, Problem, Tried, search
from odyssey_jax.geometry.boxes import Boxes, rounded_separation
from odyssey_jax.rules import DT
from odyssey_jax.scene.script import PARAMETERS, Parameters, motion, on_path, trigger_margin
from odyssey_jax.world.bodies import Ego

OVERLAP_M, STRIDES = 0.3, (0.4, 0.2, 0.1, 0.05)  # Newton's aim, and its longest steps, in ranges
PATH_STEPS = 1024  # to which each actor's are padded, so that one program serves all


class Timed(Problem):
    """It ends a method at its first collision or when its time is up. Every method's own work counts."""

    def run(self, method: Callable, seconds: float, seed: int) -> float:
        """The CPU time to the first collision, or infinity."""
        self.began, self.seconds, self.found_s = time.process_time(), seconds, np.inf
        with contextlib.suppress(TimeoutError):
            method(self, np.random.default_rng(seed))
        return round(self.found_s, 3)

    def compile(self) -> None:
        import cma  # noqa: F401

        Problem.drive(self, points := np.repeat(self.own, BATCH, axis=0))
        slopes(self, points)

    def is_reached(self) -> bool:
        earliest = self.variants(np.ones_like(self.own))
        return bool(self.approach.trigger_ticks(earliest)[0] < len(self.approach.x))

    def is_fair(self, points: Points) -> np.ndarray:
        self._check()
        return np.concatenate([is_fair(part) for part in self.encounters(points)])

    def batch(self, draw: Callable[[], Points], *, first: bool = False) -> Points:
        """Of the fair ones among the draws."""
        kept = self.own[self.is_fair(self.own)] if first else self.own[:0]
        while len(kept) < BATCH:
            points = np.array(draw())
            kept = np.vstack([kept, points[self.is_fair(points)]])
        return kept[:BATCH]

    def drive(self, points: Points) -> Tried:
        self._check()
        tried = super().drive(points)
        if tried.collided.any():
            self.found, self.found_s = points[tried.collided][:1], time.process_time() - self.began
            raise TimeoutError
        return tried

    def _check(self) -> None:
        if time.process_time() - self.began > self.seconds:
            raise TimeoutError


def uniform(problem: Timed, rng: np.random.Generator, *, first: bool = False) -> Points:
    return problem.batch(lambda: rng.random((2 * BATCH, len(problem.ranges))), first=first)


def random(problem: Timed, rng: np.random.Generator) -> None:
    problem.drive(uniform(problem, rng, first=True))
    while True:
        problem.drive(uniform(problem, rng))


def cma_es(problem: Timed, rng: np.random.Generator) -> None:
    """From the middle of the ranges, on the search's own objective."""
    import cma

    options = {"bounds": [0, 1], "popsize": BATCH, "verbose": -9, "seed": int(rng.integers(1, 2**31))}
    strategy = cma.CMAEvolutionStrategy(np.full(len(problem.ranges), 0.5), 0.3, options)
    while True:
        points = problem.batch(lambda: strategy.ask(2 * BATCH), first=not strategy.countiter)
        strategy.tell(list(points), np.minimum(np.abs(problem.drive(points).clearance_m), 100).tolist())


def gradients(problem: Timed, rng: np.random.Generator) -> None:
    """Newton's method on the clearance, from 16 starts. The planner's drive is held fixed in each derivative.

    Each takes its longest step that is fair. One that has none, or has a contact without a charge, restarts.
    """
    points, rows = uniform(problem, rng, first=True), np.arange(BATCH)
    while True:
        gap, slope = problem.drive(points).clearance_m[:, None], slopes(problem, points)
        slope[((points == 0) & (slope > 0)) | ((points == 1) & (slope < 0))] = 0
        steepness = np.maximum(np.linalg.norm(slope, axis=1, keepdims=True), 1e-6)
        strides = np.minimum((gap + OVERLAP_M) / steepness, STRIDES)
        steps = np.clip(points[:, None] - strides[..., None] * (slope / steepness)[:, None], 0, 1)
        fair = problem.is_fair(steps.reshape(-1, points.shape[1])).reshape(strides.shape)
        fair &= (gap > 0) & (steepness > 1e-3)
        points = np.where(fair.any(axis=1)[:, None], steps[rows, fair.argmax(axis=1)], uniform(problem, rng))


def slopes(problem: Timed, points: Points) -> Points:
    """Of the clearances of the batch that was driven last, whose poses its rows still have."""
    world, scripts, slot = problem.forks._world, problem.case.scripts, problem.case.slot
    variants, approach, frames = problem.variants(points), problem.approach, world.rows.recorded.frame
    state = world.scripts()
    same = np.all(variants[:, None] == state.parameters[None, :, :, slot], axis=2)  # variants by rows
    nearest = state.nearest_tick[rows := same.argmax(axis=1), slot]
    poses = frames.replace(words=np.asarray(frames.words)[rows, nearest]).unpacked()[0].ego[:, :3]
    ticks = np.maximum(approach.trigger_ticks(variants), 1)[:, None] + [-1, 0]
    count = scripts.step_count[slot]
    steps = np.resize(scripts.steps[scripts.first_step[slot] :][:count], (PATH_STEPS, 6))
    actor = (
        steps,
        count,
        scripts.step_m[slot],
        scripts.start_m[slot],
        scripts.waits[slot],
        scripts.size[:, slot],
    )
    found = _slopes(
        variants, poses, nearest - ticks[:, 0], approach.ahead_m[ticks], approach.speed[ticks], actor
    )
    columns = [list(PARAMETERS).index(name) for name in problem.ranges]
    return np.nan_to_num(np.asarray(found)[:, columns] * same.any(axis=1)[:, None]) * np.ptp(
        [*problem.ranges.values()], axis=1
    )


def _gap(variant: Array, pose: Array, ticks: Array, ahead_m: Array, speed: Array, actor: tuple) -> Array:
    """So many ticks after the one before the trigger. `ahead_m` and `speed` are of that tick and the next."""
    given, (steps, count, step_m, start_m, waits, size) = Parameters(*variant), actor
    before, after = trigger_margin(given, ahead_m, speed, jnp)
    late = jnp.clip(before / jnp.maximum(before - after, 1e-3), 0, 1)
    time_s, ego_speed = DT * jnp.maximum(ticks - late, 0), speed[0] + late * (speed[1] - speed[0])
    now = motion(given, waits, start_m, count * step_m, time_s, ego_speed, jnp)
    x, y, heading, *_ = on_path(now, steps, 0, count, step_m, jnp)
    return rounded_separation(Ego.at(pose).box, Boxes(x, y, jnp.cos(heading), jnp.sin(heading), *size))


_slopes = jax.jit(jax.vmap(jax.grad(_gap), (0, 0, 0, 0, 0, None)))

METHODS = {
    "search": lambda *given: search(*given, MAX_VARIANTS),
    "random": random,
    "CMA-ES": cma_es,
    "gradients": gradients,
}
