"""Exact scores over a grid of rules and planner parameters."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, PRNGKeyArray

from odyssey_jax.analysis.settings import leaf_name, settings, traceable, with_values
from odyssey_jax.episode.cache import keep_compilations
from odyssey_jax.episode.prepare import padded, tables_of
from odyssey_jax.episode.rollout import rollout
from odyssey_jax.errors import InputError
from odyssey_jax.loops import take
from odyssey_jax.metrics.score import score
from odyssey_jax.rules import Rules
from odyssey_jax.runner.episodes import episode_key
from odyssey_jax.runner.manifest import some
from odyssey_jax.runner.planner_lookup import blaming
from odyssey_jax.runner.records import DECIMALS, METRICS
from odyssey_jax.runner.roster import Entry
from odyssey_jax.world.interfaces import Planner, Traffic
from odyssey_jax.world.sizes import SIZE_CLASSES
from odyssey_jax.world.state import End, Trace
from odyssey_jax.world.tables import World

MAX_POINTS = 100_000
_SCORING = ("penalty.", "comfort.", "matcher.")  # no drive depends on these
_DRIVES, _SCORINGS = 8, 64  # that run together


class Grid(NamedTuple):
    """Every combination of some values, a row each."""

    names: tuple[str, ...]
    points: Float[np.ndarray, "points names"]

    @classmethod
    def of(cls, values: Mapping[str, Sequence[float]]) -> "Grid":
        """The grid of no names has one point."""
        return cls(tuple(values), np.array(list(itertools.product(*values.values())), float))

    def batches(self, width: int) -> Iterator[tuple[Float[np.ndarray, "width names"], int]]:
        """Batches of one size, so that they share a program, and how many points of each are real."""
        width = min(width, len(self.points))
        for part in np.split(self.points, range(width, len(self.points), width)):
            yield np.pad(part, [(0, width - len(part)), (0, 0)], "edge"), len(part)


def run_sweep(
    planners: Mapping[str, Any],
    grid: Mapping[str, Sequence[float]],
    entries: Sequence[Entry],
    traffic: Mapping[str, Traffic],
    rules: Rules,
    seed: int,
) -> pd.DataFrame:
    """A row for each planner, scene, traffic mode and point of the grid."""
    keep_compilations()
    values = {name: _numbers(name, given) for name, given in grid.items()}
    if (count := math.prod(map(len, values.values()))) > MAX_POINTS:
        raise InputError(f"the grid has {count:,} points, and the limit is {MAX_POINTS:,}")
    drivers = {label: _sweepable(label, planner, rules, list(values)) for label, planner in planners.items()}
    driving, scoring = (
        Grid.of({name: axis for name, axis in values.items() if name.startswith(_SCORING) == wanted})
        for wanted in (False, True)
    )
    rows = []
    for entry in entries:
        tables = tables_of(entry.load(), rules)
        for (label, planner), (react, model) in itertools.product(drivers.items(), traffic.items()):
            about = {"planner": label, "scene": entry.name, "react": react}
            with blaming(planner):
                drives = _drives(planner, tables, rules, model, episode_key(seed, entry.name, react), driving)
                for point, world, trace in drives:
                    rows += [about | row for row in _scores(world, trace, rules, point, scoring)]
    return pd.DataFrame(rows, columns=["planner", *values, "scene", "react", "end", *METRICS])


def _numbers(name: str, given: Any) -> list[float]:
    try:
        values = np.asarray(given, float)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.ndim != 1 or not len(values) or np.isnan(values).any():
        raise InputError(f"{name}: a sweep takes a list of numbers, not {given!r}")
    return values.tolist()


def _sweepable(label: str, planner: Any, rules: Rules, names: Sequence[str]) -> Planner:
    found = traceable(planner, f"{label}: a sweep")
    known = [
        leaf_name(path)
        for path, leaf in jax.tree.leaves_with_path(settings(found, rules))
        if np.ndim(leaf) == 0 and jax.dtypes.issubdtype(jax.dtypes.result_type(leaf), np.floating)
    ]
    for name in set(names) - set(known):
        near = [other for other in known if other.partition(".")[0] == name.partition(".")[0]]
        raise InputError(f"{name!r} cannot be swept for {label}; these can: {some(near or known, most=40)}")
    return found


def _drives(
    planner: Planner, tables: World, rules: Rules, traffic: Traffic, key: PRNGKeyArray, grid: Grid
) -> Iterator[tuple[dict[str, float], World, Trace]]:
    for points, count in grid.batches(_DRIVES):
        for size in SIZE_CLASSES[SIZE_CLASSES.index(tables.size) :]:
            world = jax.device_put(padded(tables, size))
            traces = jax.device_get(_drive(planner, world, rules, traffic, key, grid.names, points))
            if not np.any(traces.end == End.OVERFLOW):
                break
        for index in range(count):
            yield dict(zip(grid.names, points[index].tolist(), strict=True)), world, take(traces, index)


def _scores(
    world: World, trace: Trace, rules: Rules, driven: Mapping[str, float], grid: Grid
) -> Iterator[dict[str, Any]]:
    end, trace = End(int(trace.end)), trace.replace(plans=None)  # so that all planners share a program
    shown = {End.MODEL_FAIL: ["RouteDS"], End.OVERFLOW: []}.get(end, list(METRICS))
    rules = with_values(None, rules, driven)[1]
    for points, count in grid.batches(_SCORINGS):
        found = jax.device_get(_score(world, trace, rules, grid.names, points))
        for index in range(count):
            metrics = {name: round(found[name][index].item(), DECIMALS) for name in shown}
            yield {
                **driven,
                **dict(zip(grid.names, points[index], strict=True)),
                "end": end.name.lower(),
                **metrics,
            }


@functools.partial(jax.jit, static_argnames="names")
def _drive(
    planner: Planner,
    world: World,
    rules: Rules,
    traffic: Traffic,
    key: PRNGKeyArray,
    names: tuple[str, ...],
    points: Float[Array, "points names"],
) -> Trace:
    def one(point: Float[Array, " names"]) -> Trace:
        varied, its_rules = with_values(planner, rules, dict(zip(names, point, strict=True)))
        return rollout(varied, world, its_rules, traffic=traffic, key=key)

    return jax.vmap(one)(points)


@functools.partial(jax.jit, static_argnames="names")
def _score(
    world: World, trace: Trace, rules: Rules, names: tuple[str, ...], points: Float[Array, "points names"]
) -> dict[str, Array]:
    """`vmap` repeats only what depends on a swept value, so penalty factors cost no map matching."""

    def one(point: Float[Array, " names"]) -> dict[str, Array]:
        found = score(world, trace, with_values(None, rules, dict(zip(names, point, strict=True)))[1])
        return {name: getattr(found, name) for name in METRICS}

    return jax.vmap(one)(points)
