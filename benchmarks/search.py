"""Variants of hazards: how fast they are driven, and how well they are searched.

    python -m benchmarks.search speed [PLANNER]
    python -m benchmarks.search compare SCENES PLANNER CPU_SECONDS...

A planner is a name that `evaluate` takes, or `tutorial`. `compare` needs `pip install cma`, and scenes from
`odyssey generate --hazards`.
"""

import sys
import time
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

import odyssey_jax as oj
from benchmarks.hazards import tutorial_planner
from benchmarks.search_methods import METHODS, Timed
from odyssey_jax.analysis.forks import forked
from odyssey_jax.analysis.hazard_search import HazardSearch
from odyssey_jax.analysis.search import BATCH
from odyssey_jax.analysis.variants import Met, opened
from odyssey_jax.api import BUNDLED
from odyssey_jax.campaign.scene_list import list_scenes
from odyssey_jax.engine.policy import JaxPolicy
from odyssey_jax.engine.pool import drive
from odyssey_jax.traffic.replay import Replay


def named(planner: str) -> Any:
    return tutorial_planner() if planner == "tutorial" else planner


def speed(planner: str = "route") -> None:
    """The whole call of `sweep`, the second time."""
    town = oj.load_scenes(BUNDLED / "town-0-0000.scene.npz")[0]
    scene = oj.add_hazard(town, "jaywalker", at_m=60, speed_mps=1.8)
    for count, window_s in (32, 0.1), (64, 10):
        grid = {
            "jaywalker.trigger_s": np.linspace(1, 7, count),
            "jaywalker.speed_mps": np.linspace(0.8, 3, count),
        }
        began = time.process_time()
        table = oj.sweep(named(planner), grid, scene, window_s=window_s)
    print(f"{len(table)} variants in {time.process_time() - began:.1f} CPU-s", table["end"].value_counts())


def compare(scenes: str, planner: str, *cpu_seconds: str) -> None:
    """Every method on every hazard, in replay. The search's finds are then driven as whole episodes."""
    budgets, rows, finds = sorted(map(float, cpu_seconds)), [], []
    with opened(named(planner), 0) as found:
        policy = JaxPolicy(found, noted=False)
        setup = HazardSearch(policy, {"nr": Replay()}, oj.Rules.official(), 0, BATCH)
        hazards, warm = setup.hazards(list_scenes(scenes), ()), set()
        for number, (hazard, forks) in enumerate(forked(policy, hazards, setup.traffic, BATCH)):
            problem = Timed(forks, hazard, hazard.ranges({}))
            row = {
                "scene": hazard.row["scene"],
                "hazard": hazard.row["hazard"],
                "reached": problem.is_reached(),
            }
            if row["reached"] and hazard.tables.size not in warm:
                warm.add(hazard.tables.size)
                problem.compile()
            for name, method in METHODS.items():
                row[name] = problem.run(method, budgets[-1], number) if row["reached"] else np.inf
                if name == "search" and row[name] <= budgets[-1]:
                    finds.append(hazard.varied(problem.variants(problem.found)[0]))
            rows.append(row)
            print(row, flush=True)
        report(pd.DataFrame(rows), budgets)
        ends = drive(policy, finds, setup.traffic, BATCH)
        again = [Met.of(end.trace, one.slot, one.track).charged for one, end in ends]
    print(f"{sum(again)} of the search's {len(again)} finds recur in whole episodes")


def report(table: pd.DataFrame, budgets: list[float]) -> None:
    """Counts, and the two-sided sign test of the search against each other method."""
    print(
        f"{table['reached'].sum()} of {len(table)} hazards are reached, in {table['scene'].nunique()} scenes"
    )
    for seconds in budgets:
        hazards = table[list(METHODS)] <= seconds
        for unit, found in ("hazards", hazards), ("scenes", hazards.groupby(table["scene"]).any()):
            words = [f"{seconds:g} s, {unit}: search {found['search'].sum()}"]
            for name in list(METHODS)[1:]:
                won, lost = (
                    int((found["search"] > found[name]).sum()),
                    int((found["search"] < found[name]).sum()),
                )
                chance = binomtest(won, won + lost).pvalue if won + lost else 1
                words.append(f"{name} {found[name].sum()} (+{won} -{lost}, p = {chance:.2g})")
            print("; ".join(words))
    kinds = hazards.assign(any=hazards.any(axis=1), reached=table["reached"]).groupby(table["hazard"])
    print(kinds.sum(), flush=True)


if __name__ == "__main__":
    {"speed": speed, "compare": compare}[sys.argv[1]](*sys.argv[2:])
