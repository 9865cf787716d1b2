"""What the smooth score's gradients cost and achieve: `python -m benchmarks.gradients --help`."""

import functools
import json
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import pandas as pd
import tyro

import odyssey_jax as oj
from benchmarks.contacts import contacts
from benchmarks.varied_planners import varied_planners
from odyssey_jax.episode.cache import keep_compilations
from odyssey_jax.loops import take
from planners.lane import LaneFollower
from planners.log import LogFollower

RULES = oj.Rules.official()
BADLY_TUNED = LaneFollower(3.0, 0.5, 12.0, 0.9, 0.2, 0.5)
LOW, HIGH = LaneFollower(1.0, 0.3, 2.0, -1.5, 0.1, 0.3), LaneFollower(16.0, 5.0, 15.0, 1.5, 3.0, 8.0)


def exact(planner: oj.Planner, world: oj.World, traffic: str = "nr") -> oj.Score:
    return oj.score(world, oj.rollout(planner, world, RULES, traffic=traffic), RULES)


def timed(program: Callable, *arguments: Any) -> tuple[Any, float]:
    start = time.process_time()
    return jax.block_until_ready(program(*arguments)), time.process_time() - start


def cost(traffic: str = "nr", options: bool = True) -> dict:
    """A batch of the 16 bundled scenes: the gradient by planner, rules and timing, against a plain run.

    The gradient is compiled with `oj.gradient_options()`, unless `options` is off. The plain run never is.
    """
    worlds = oj.prepare(oj.load_scenes())

    @functools.partial(jax.grad, has_aux=True)
    def gradient(knobs: tuple, world: oj.World) -> tuple[jax.Array, jax.Array]:
        planner, rules, shift = knobs
        found = oj.smooth_score(planner, world.with_time_shift(shift), rules, traffic=traffic)
        return found.surrogate, found.exact.RouteDS

    jax.config.update("jax_enable_compilation_cache", False)  # compiling is part of the cost
    knobs = LaneFollower(), RULES, np.zeros(worlds.capacity("tracks"), np.float32)
    (slopes, scores), figures = measured(gradient, knobs, worlds, oj.gradient_options() if options else {})
    plain, plain_figures = measured(functools.partial(exact, traffic=traffic), LaneFollower(), worlds, {})
    return {
        "gradient": figures,
        "plain": plain_figures,
        "ratio": figures["run_s"] / plain_figures["run_s"],
        "finite": all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes)),
        "largest_difference_in_RouteDS": float(np.abs(scores - plain.RouteDS).max()),
    }


def measured(function: Callable, first: Any, worlds: oj.World, options: dict) -> tuple[Any, dict]:
    """The result for a batch, and its cost. The peak of the process is that up to now."""
    start = time.process_time()
    program = jax.jit(jax.vmap(function, (None, 0)), compiler_options=options).lower(first, worlds).compile()
    compile_s, runs = time.process_time() - start, [timed(program, first, worlds) for _ in range(3)]
    return runs[0][0], {
        "compile_s": compile_s,
        "run_s": min(seconds for _, seconds in runs),
        "process_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def agreement(count: int = 24, seed: int = 0) -> dict:
    """The surrogate against RouteDS, for the simple planners and lane followers with random parameters."""
    worlds, rng = oj.prepare(oj.load_scenes()), np.random.default_rng(seed)
    families = varied_planners()
    planners = [*families["route followers"].values(), *families["baselines"].values()]
    planners += [at(rng.uniform(size=6)) for _ in range(count)]

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0))
    def scores(planner: oj.Planner, world: oj.World) -> dict:
        warm = jax.vmap(lambda t: oj.smooth_score(planner, world, RULES, temperature=t))(temperatures)
        return {
            "exact": warm.exact.RouteDS[0],
            **dict(zip(map(str, temperatures), warm.surrogate, strict=True)),
        }

    temperatures = np.array([3, 1, 0.3, 0.1, 0.01, 0.001], np.float32)
    table = pd.concat(pd.DataFrame(jax.device_get(scores(planner, worlds))) for planner in planners).dropna()
    errors = table.sub(table["exact"], axis=0).abs()
    return {
        "episodes": len(table),
        "spearman": table.corr("spearman")["exact"].to_dict(),
        "mean_error": errors.mean().to_dict(),
    }


def at(shares: Any) -> LaneFollower:
    """The planner whose parameters lie at these shares of their ranges."""
    low, high = (np.array(jax.tree.leaves(bound), np.float32) for bound in (LOW, HIGH))
    return LaneFollower(*(low + shares * (high - low)).astype(np.float32))


def tuning(unseen: Path, steps: int = 12, seed: int = 0) -> dict:
    """Adam on the bundled scenes, and random search for the same CPU time. Both are judged on `unseen`."""
    train, test = oj.prepare(oj.load_scenes()), oj.prepare(oj.load_scenes(unseen))
    low, high, first = (np.array(jax.tree.leaves(one), np.float32) for one in (LOW, HIGH, BADLY_TUNED))
    shares, rng = (first - low) / (high - low), np.random.default_rng(seed)
    mean = jax.jit(lambda shares, worlds: jax.vmap(exact, (None, 0))(at(shares), worlds).RouteDS)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0))
    @functools.partial(jax.grad, has_aux=True)
    def slopes(shares: jax.Array, world: oj.World) -> tuple[jax.Array, jax.Array]:
        found = oj.smooth_score(at(shares), world, RULES, truncation=64)
        return -found.log_surrogate, found.exact.RouteDS

    jax.block_until_ready((mean(shares, train), slopes(shares, train)))
    optimiser, point, visited, start = optax.adam(0.08), shares, [], time.process_time()
    state = optimiser.init(point)
    for _ in range(steps):
        gradients, scores = jax.device_get(slopes(point, train))
        visited.append((scores.mean(), point))
        clipped = gradients / np.maximum(np.linalg.norm(gradients, axis=1, keepdims=True), 1)
        update, state = optimiser.update(clipped.mean(axis=0), state)
        point = np.clip(point + update, 0, 1)
    budget_s = time.process_time() - start

    drawn, start = [], time.process_time()
    while time.process_time() - start < budget_s:
        point = rng.uniform(size=len(shares)).astype(np.float32)
        drawn.append((float(mean(point, train).mean()), point))

    figures: dict = {"budget_s": budget_s, "draws": len(drawn), "unseen": len(test.log.rows)}
    for name, tried in (("start", visited[:1]), ("gradient", visited), ("random", drawn)):
        tuned, point = max(tried, key=lambda pair: pair[0])
        batches = np.resize(np.arange(figures["unseen"]), (-(-figures["unseen"] // 16), 16))
        scores = np.concatenate([mean(point, take(test, batch)) for batch in batches])[: figures["unseen"]]
        figures[name] = {"tuned_on": float(tuned), "unseen": float(scores.mean()), "planner": repr(at(point))}
    return figures


def falsification(max_shift_s: float = 1.0, seed: int = 0) -> dict:
    """`oj.falsify` on the bundled scenes, and random shifts of one near actor for the same CPU time."""
    scenes, rng, figures = oj.load_scenes(), np.random.default_rng(seed), {}
    for name, planner in (("log", LogFollower()), ("lane follower", LaneFollower())):
        oj.falsify(planner, scenes[0], drives=3)
        rows = [contest(planner, scene, max_shift_s, rng) for scene in scenes]
        figures[name] = pd.DataFrame(rows).astype(float).sum().to_dict()
    return figures


@jax.jit
def shifted(planner: oj.Planner, world: oj.World, track: int, shift_s: float) -> oj.Score:
    return exact(planner, world.with_time_shift(shift_s * (np.arange(world.capacity("tracks")) == track)))


def contest(planner: oj.Planner, scene: oj.Scene, max_shift_s: float, rng: np.random.Generator) -> dict:
    world, ids = oj.prepare(scene), [track.id for track in scene.tracks]
    before = shifted(planner, world, 0, 0.0)

    def fails(track: int, shift_s: float) -> bool:
        after = shifted(planner, world, int(track), float(shift_s))
        return bool((after.collision_count > before.collision_count) & (after.RouteDS < before.RouteDS))

    table, budget_s = timed(functools.partial(oj.falsify, max_shift_s=max_shift_s), planner, scene)
    (found,) = table.itertuples()
    near = [index for index, track in enumerate(scene.tracks) if passes_near(track, scene)]
    start, draws, by_chance = time.process_time(), 0, False
    while not by_chance and time.process_time() - start < budget_s:
        by_chance, draws = fails(rng.choice(near), rng.uniform(-max_shift_s, max_shift_s)), draws + 1
    return {
        "falsified": found.falsified,
        "confirmed": found.falsified and fails(ids.index(found.actor), found.time_shift_s),
        "drives": found.drives,
        "random": by_chance,
        "random_drives": draws,
        "cpu_s": budget_s,
    }


def passes_near(track: Any, scene: oj.Scene) -> bool:
    """Whether a track moves, and comes within 10 m of the logged ego."""
    moves = np.ptp(track.xy, axis=0).max() > 1
    return bool(moves and np.hypot(*(track.xy - scene.ego.xy[track.rows]).T).min() < 10)


if __name__ == "__main__":
    keep_compilations()
    commands = {command.__name__: command for command in (cost, contacts, agreement, tuning, falsification)}
    print(json.dumps(tyro.extras.subcommand_cli_from_dict(commands), indent=1))
