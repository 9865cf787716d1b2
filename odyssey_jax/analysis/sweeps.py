"""Exact scores over a grid of rules, of planners' parameters and of a scripted actor's."""

import functools
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import pandas as pd
from jaxtyping import Array, Float

from odyssey_jax.analysis.avoidance import avoidable
from odyssey_jax.analysis.forks import forked
from odyssey_jax.analysis.grids import Axes, Grid, check_leaves
from odyssey_jax.analysis.settings import with_values
from odyssey_jax.analysis.variants import COLUMNS, Case, Met, opened
from odyssey_jax.campaign.episodes import episode_key
from odyssey_jax.campaign.loading import Loader
from odyssey_jax.campaign.records import DECIMALS
from odyssey_jax.campaign.scene_list import Entry
from odyssey_jax.engine.camera_policy import CameraPolicy
from odyssey_jax.engine.failures import Failure
from odyssey_jax.engine.host_planner import HostPlanner, HostPolicy
from odyssey_jax.engine.policy import JaxPolicy, Policy
from odyssey_jax.engine.pool import Driven, EpisodeSpec, default_width, drive
from odyssey_jax.engine.sensor import Sensor, cameras_of
from odyssey_jax.engine.sensor_choice import Rendering, sensor_for
from odyssey_jax.engine.simulator import is_reactive
from odyssey_jax.episode.compiling import compiling
from odyssey_jax.episode.planner import Planner
from odyssey_jax.episode.prepare import padded
from odyssey_jax.errors import InputError
from odyssey_jax.rules import DT, Rules
from odyssey_jax.scene.scorability import UNSCORABLE
from odyssey_jax.scene.script import NEVER_S
from odyssey_jax.scoring.score import METRICS, NEED_MAP, score_of, scored_tables
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.overflow import TOO_LARGE
from odyssey_jax.world.state import End, Trace
from odyssey_jax.world.tables import World
from odyssey_jax.xla import single_precision

_SCORINGS = 64  # that run together
_MANY, _WIDE = (
    1024,
    128,
)  # so many windows repay compiling for so many rows, which share the cost of each call

Row = dict[str, Any]


@dataclass(eq=False, kw_only=True)
class _Job(Case):
    about: dict[str, Any]  # the first columns of its rows
    order: tuple[int, ...]  # of those rows in the table


@dataclass(frozen=True)
class Sweep:
    """What is the same for all planners."""

    grid: Mapping[str, Sequence[float]]
    entries: Sequence[Entry]
    traffic: Mapping[str, Traffic]
    rules: Rules
    seed: int
    window_s: float | None
    sensor: Sensor | Rendering | None

    def run(self, planners: Mapping[str, Any]) -> pd.DataFrame:
        """A row for each planner, scene, traffic mode and point of the grid."""
        axes, rows, unmapped = Axes.of(self.grid, self.rules), {}, set()
        if self.window_s is not None:
            _check_window(self.window_s, axes)
        for label, given in planners.items() if len(planners) > 1 else ():
            with opened(given, self.seed) as planner:
                check_leaves(label, planner, self.rules, axes)
        for number, (label, given) in enumerate(planners.items()):
            # It is looked up now, so that the modules beside its file are its own.
            with opened(given, self.seed) as planner:
                check_leaves(label, planner, self.rules, axes)
                for job, found in self._rows(planner, axes):
                    place, *rest = job.order
                    rows[place, number, *rest] = [{"planner": label} | job.about | row for row in found]
                    unmapped |= set() if job.legend.has_lane_map else {job.about["scene"]}
        outcomes, metrics = COLUMNS if axes.actor else (), METRICS if self.window_s is None else ()
        table = pd.DataFrame(
            [row for order in sorted(rows) for row in rows[order]],
            columns=["planner", *self.grid, "scene", "react", "end", *outcomes, *metrics],
        )
        if metrics:
            table.loc[table["RouteDS"].isna() & (table["end"] != UNSCORABLE), "RouteDS"] = (
                0.0  # as in a sheet
            )
        if metrics and unmapped:
            table["partial"] = table["scene"].isin(unmapped)
            table[list(NEED_MAP)] = table[list(NEED_MAP)].mask(table["partial"], axis=0)
        return table.astype({"avoidable": "boolean"}) if outcomes else table

    def _rows(self, planner: Planner | HostPlanner, axes: Axes) -> Iterator[tuple[_Job, Iterable[Row]]]:
        policy, width = self._policy(planner, axes.driving.names), default_width(planner)
        if self.window_s and isinstance(policy, JaxPolicy) and len(axes.scripted.points) >= _MANY:
            width = max(width, _WIDE)
        jobs = self._jobs(policy, axes)
        if axes.actor:
            jobs = self._variants(policy, jobs, axes, width)
        if self.window_s is not None:
            yield from (
                (job, _blanks(axes.scoring, UNSCORABLE) if job.legend.unscorable else [{}]) for job in jobs
            )
            return
        for job, outcome in drive(policy, jobs, self.traffic, width):
            if job.legend.unscorable:
                yield job, _blanks(axes.scoring, UNSCORABLE)
                continue
            job.check()
            if axes.actor and isinstance(outcome, Driven):
                job.about |= _outcome(job, Met.of(outcome.trace, job.slot or 0, job.track))
            yield job, _scores(job, outcome, axes.scoring)

    def _policy(self, planner: Planner | HostPlanner, names: tuple[str, ...]) -> Policy:
        policy: Policy = (
            HostPolicy(planner)
            if isinstance(planner, HostPlanner)
            else JaxPolicy(planner, noted=False, vary=functools.partial(_varied, self.rules, names))
        )
        sensor = sensor_for(planner, self.sensor)
        return policy if sensor is None else CameraPolicy(policy, sensor, cameras_of(planner))

    def _jobs(self, policy: Policy, axes: Axes) -> Iterator[_Job]:
        """One for each episode and each point that changes its drive. All scenes are prepared first."""
        loader, scenes = Loader(self.rules, policy.inputs), {}
        for entry, (react, model) in itertools.product(self.entries, self.traffic.items()):
            ready = loader.prepared(entry, reactive=is_reactive(model), with_scene=policy.needs_scenes)
            if isinstance(ready, Failure):
                raise InputError(ready.reason)
            scenes[entry.name, react] = ready
        slots = axes.slots({name: ready.legend for (name, _), ready in scenes.items()})
        return (
            _Job(
                name=f"{entry.name}/{react}",
                key=episode_key(self.seed, entry.name, react),
                scene=scenes[entry.name, react].scene,
                swept=list(point.values()),
                tables=scenes[entry.name, react].tables,
                react=react,
                rules=with_values(None, self.rules, point)[1],
                legend=scenes[entry.name, react].legend,
                slot=slots[entry.name],
                about={"scene": entry.name, "react": react} | point,
                order=(place, mode, index),
            )
            for (place, entry), (mode, react) in itertools.product(
                enumerate(self.entries), enumerate(self.traffic)
            )
            if entry.name in slots
            for index, point in enumerate(axes.driving.rows())
        )

    def _variants(self, policy: Policy, jobs: Iterable[_Job], axes: Axes, width: int) -> Iterator[_Job]:
        """A job for each variant of the actor. With a window, it has been driven."""
        for job, forks in forked(policy, jobs, self.traffic, width):
            variants = job.variants(axes.parameters())
            can_avoid = avoidable(forks.approach(job), job.scripts, job.slot or 0, variants)
            met: list[Met] = []
            if self.window_s and not job.legend.unscorable:
                met = forks.drive(job, variants, max(round(self.window_s / DT), 1))
            for index, point in enumerate(axes.scripted.rows()):
                one = job.varied(variants[index])
                one.order, one.about = (
                    (*job.order, index),
                    job.about | point | {"avoidable": can_avoid[index]},
                )
                if met:
                    one.about |= _outcome(one, met[index]) | {"end": End(met[index].end).name.lower()}
                yield one


def _check_window(window_s: Any, axes: Axes) -> None:
    if not isinstance(window_s, numbers.Real) or not 0 < float(window_s) < NEVER_S:
        raise InputError(f"window_s is a number of seconds above 0 and below {NEVER_S:g}, not {window_s!r}")
    if not axes.actor:
        raise InputError(
            'a window begins at a trigger, so the grid needs a name such as "jaywalker.speed_mps"'
        )
    if axes.scoring.names:
        raise InputError(f"a window has no score, so {axes.scoring.names[0]!r} would change nothing")


def _outcome(job: _Job, met: Met) -> Row:
    return job.outcome(met) | ({} if met.charged else {"avoidable": None})


def _varied(rules: Rules, names: tuple[str, ...], planner: Planner, point: Float[Array, " names"]) -> Planner:
    return with_values(planner, rules, dict(zip(names, point, strict=True)))[0]


def _blanks(grid: Grid, end: str) -> Iterator[dict[str, Any]]:
    return (point | {"end": end, "avoidable": None} for point in grid.rows())


def _scores(job: EpisodeSpec, outcome: Driven | Failure, grid: Grid) -> Iterator[dict[str, Any]]:
    if isinstance(outcome, Failure):
        if outcome.reason != TOO_LARGE:
            raise InputError(outcome.reason)
        yield from _blanks(grid, "overflow")
        return
    end = End(int(outcome.trace.end))
    shown = ["RouteDS"] if end == End.MODEL_FAIL else METRICS
    for points, count in grid.batches(_SCORINGS):
        if grid.names:
            world = padded(scored_tables(job.tables.load()), outcome.size)
            with compiling("the score for a sweep of its rules"):
                found = jax.device_get(_score(world, outcome.trace, job.rules, grid.names, points))
        else:
            found = {name: getattr(outcome.score, name)[None] for name in METRICS}
        for index in range(count):
            metrics = {name: round(found[name][index].item(), DECIMALS) for name in shown}
            yield {**dict(zip(grid.names, points[index], strict=True)), "end": end.name.lower(), **metrics}


@single_precision
@functools.partial(jax.jit, static_argnames="names")
def _score(
    world: World,
    trace: Trace,
    rules: Rules,
    names: tuple[str, ...],
    points: Float[Array, "points names"],
) -> dict[str, Array]:
    """`vmap` repeats only what depends on a swept value, so penalty factors cost no map matching."""

    def one(point: Float[Array, " names"]) -> dict[str, Array]:
        found = score_of(world, trace, with_values(None, rules, dict(zip(names, point, strict=True)))[1])
        return {name: getattr(found, name) for name in METRICS}

    return jax.vmap(one)(points)
