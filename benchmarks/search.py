"""Variants of hazards: how fast they are driven, and how well they are searched.

    python -m benchmarks.search speed [PLANNER]
    python -m benchmarks.search compare SCENES [CPU_SECONDS]

`compare` needs `pip install cma`, and scenes from `odyssey generate --hazards`.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import pandas as pd

import odyssey_jax as oj
from odyssey_jax.analysis.forks import forked
from odyssey_jax.analysis.hazard_search import MAX_VARIANTS, HazardSearch, ranges_of
from odyssey_jax.analysis.search import BATCH, Points, Problem, Tried, search
from odyssey_jax.analysis.variants import Met
from odyssey_jax.api import BUNDLED
from odyssey_jax.campaign.scene_list import list_scenes
from odyssey_jax.engine.policy import JaxPolicy
from odyssey_jax.engine.pool import drive
from odyssey_jax.episode.cache import keep_compilations
from odyssey_jax.traffic.replay import Replay
from planners.lane import LaneFollower


def speed(planner: str = "route") -> None:
    """The whole call of `sweep`, the second time."""
    scene = oj.add_hazard(oj.load_scenes(BUNDLED / "town-0-0000.scene.npz")[0], "jaywalker", at_m=60)
    for count, window_s in (32, 0.1), (64, 10):
        grid = {
            "jaywalker.trigger_s": np.linspace(1, 7, count),
            "jaywalker.speed_mps": np.linspace(0.8, 3, count),
        }
        began = time.process_time()
        table = oj.sweep(planner, grid, scene, window_s=window_s)
    print(f"{len(table)} variants in {time.process_time() - began:.1f} CPU-s", table["end"].value_counts())


class Timed(Problem):
    """It ends a method at its first collision or when its time is up. Every method's own work counts."""

    def run(self, method: Callable, seconds: float, seed: int) -> None:
        self.began, self.seconds, self.found, self.found_s = time.process_time(), seconds, None, np.inf
        try:
            method(self, np.random.default_rng(seed))
        except TimeoutError:
            return

    def avoidable(self, draw: Callable[[], Points]) -> Points:
        """A batch of those among the draws that pass the search's own filter."""
        kept = np.zeros((0, len(self.ranges)))
        while len(kept) < BATCH:
            self._check()
            points = np.array(draw())
            kept = np.vstack([kept, points[self.forecast(points).avoidable]])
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


def random(problem: Timed, rng: np.random.Generator) -> None:
    while True:
        problem.drive(problem.avoidable(lambda: rng.random((2 * BATCH, len(problem.ranges)))))


def cma_es(problem: Timed, rng: np.random.Generator) -> None:
    """From the middle of the ranges, on the search's own objective."""
    import cma

    options = {"bounds": [0, 1], "popsize": BATCH, "verbose": -9, "seed": int(rng.integers(1, 2**31))}
    strategy = cma.CMAEvolutionStrategy(np.full(len(problem.ranges), 0.5), 0.3, options)
    while True:
        points = problem.avoidable(lambda: strategy.ask(2 * BATCH))
        strategy.tell(list(points), np.minimum(np.abs(problem.drive(points).clearance_m), 100).tolist())


METHODS = {"search": lambda *given: search(*given, MAX_VARIANTS), "random": random, "CMA-ES": cma_es}


def compare(scenes: str, cpu_seconds: str = "1") -> None:
    """`LaneFollower` in replay, on each scene's first, second or third hazard in turn."""
    import cma  # noqa: F401  (before any clock runs)

    keep_compilations()
    seconds, policy = float(cpu_seconds), JaxPolicy(LaneFollower(), noted=False)
    setup, rows, finds = HazardSearch(policy, {"nr": Replay()}, oj.Rules.official(), 0, BATCH), [], []
    listed = (setup.hazards([entry], ()) for entry in list_scenes(scenes))
    chosen = (own[number % len(own)] for number, own in enumerate(listed))
    for number, (hazard, forks) in enumerate(forked(policy, chosen, setup.traffic, BATCH)):
        if not number:
            forks.drive(hazard, hazard.variants({}), 1)  # compiles
        row = {"hazard": hazard.row["hazard"]}
        for name, method in METHODS.items():
            (problem := Timed(forks, hazard, ranges_of(hazard, {}))).run(method, seconds, number)
            row |= {name: round(problem.found_s, 3), f"{name} drives": problem.drives}
            if problem.found_s <= seconds:
                finds.append(hazard.varied(problem.variants(problem.found)[0]))
        rows.append(row)
        print(hazard.name, row, flush=True)
    table = pd.DataFrame(rows)
    print(pd.DataFrame({limit: (table[list(METHODS)] <= limit).sum() for limit in (seconds / 2, seconds)}))
    print(
        (table.set_index("hazard")[list(METHODS)] <= seconds).assign(scenes=1).groupby("hazard").sum(),
        flush=True,
    )
    again = [
        Met.of(end.trace, one.slot, one.track).charged
        for one, end in drive(policy, finds, setup.traffic, BATCH)
    ]
    print(f"{sum(again)} of {len(again)} finds recur in whole episodes")


if __name__ == "__main__":
    {"speed": speed, "compare": compare}[sys.argv[1]](*sys.argv[2:])
