"""Compile the programs that a user can reach for an H100, on a machine without a GPU. See docs/gpu.md."""

import functools
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import tyro

from benchmarks.cross_compiler import Cost, Program, cost_of
from odyssey_jax import xla
from odyssey_jax.analysis import slopes, sweeps
from odyssey_jax.api import BUNDLED
from odyssey_jax.campaign import frames
from odyssey_jax.engine import policy, rows
from odyssey_jax.engine.bank import Bank
from odyssey_jax.episode.planner import Planner
from odyssey_jax.episode.prepare import padded, tables_of
from odyssey_jax.episode.rollout import trace_ticks
from odyssey_jax.episode.tick import as_traffic
from odyssey_jax.inputs.observation import INPUTS, tables_for, without_cameras
from odyssey_jax.loops import take
from odyssey_jax.navsim.scores import collisions, comfort, road, rollout, scorer, tables, traffic
from odyssey_jax.navsim.scores.fleet import reactive_tables
from odyssey_jax.navsim.scores.tables import ego_route_of, road_table
from odyssey_jax.navsim.window import cut
from odyssey_jax.report import clip
from odyssey_jax.rules import Rules, as_rules
from odyssey_jax.scene.file import load_scene, scene_files
from odyssey_jax.scene.types import Scene
from odyssey_jax.scoring.score import scored_tables
from odyssey_jax.world.tables import World
from planners.camera import LaneKeeper
from planners.expert import Expert
from planners.learned import dagger, imitation, tuning
from planners.learned.planner import Learned, LearnedCommand
from planners.log import LogFollower
from planners.route import RouteFollower
from planners.training.optimiser import OPTIMISER

WIDTH, SIZE = 256, "standard"
PLANS = 4096  # that NAVSIM's scoring judges together on an accelerator
# `stand` is left out: its plan is a constant, and without an argument JAX compiles for the default device.
PLANNERS = {
    "route": RouteFollower,
    "expert": Expert,
    "learned": Learned,
    "learned-command": LearnedCommand,
    "camera": LaneKeeper,
    "log": LogFollower,
}


class Pool(NamedTuple):
    """The world's side of a pool in which each row has a scene of its own."""

    react: str
    inputs: tuple[str, ...] = ("route",)
    extras: tuple[str, ...] = ()
    rules: str = "official"

    def program(self, function: Callable, static: Any, *more: Any, donate: tuple[int, ...] = (2,)) -> Program:
        """One that takes the scenes, the traffic and the rows."""
        return _ours(functools.partial(function, static), *_shapes(self)[1:4], *more, donate=donate)


class Shapes(NamedTuple):
    """The arguments of a pool's programs."""

    setup: rows.Setup
    scenes: Any
    traffic: Any
    rows: rows.Rows
    new: rows.NewEpisodes


def start(pool: Pool) -> Iterator[Program]:
    """Rows begin their episodes."""
    yield pool.program(rows.start, _shapes(pool).setup, _shapes(pool).new)


def tick(pool: Pool) -> Iterator[Program]:
    """The `route` planner's program and the world's."""
    yield _planning(RouteFollower(), pool)
    yield pool.program(rows.step, (_shapes(pool).setup, RouteFollower.plan_dt), _floats(WIDTH, 8, 3))


def scoring(pool: Pool) -> Iterator[Program]:
    """Of a quarter of the rows."""
    yield (ended := _ended(pool))
    yield _ours(functools.partial(rows.score, None), _result(ended))


def planning(name: str) -> Iterator[Program]:
    """A shipped planner's own program."""
    planner = PLANNERS[name]()
    yield _planning(planner, Pool("nr", without_cameras(planner.inputs)))


def sweep() -> Iterator[Program]:
    """The scores of one drive at many values of the rules. Its drives are ordinary ticks."""
    _, trace, rules = jax.eval_shape(lambda found: take(found, 0).unpacked(), _result(_ended(Pool("nr"))))
    names = "penalty.red_light", "penalty.vehicle_collision"
    yield Program(
        lambda world, trace, rules, points: sweeps._score(world, trace, rules, names, points),
        (scored_tables(_world()), trace, rules, _floats(sweeps._SCORINGS, len(names))),
    )


def navsim() -> Iterator[Program]:
    """Each stage of scoring one chunk of plans, in reactive traffic and then in replayed traffic."""
    window = cut(_scene(), 100)
    map_ = tables.padded(road_table(window, ego_route_of(window), junctions_allowed=True))
    replayed, fleet = map(tables.padded, reactive_tables(window)[:2])
    yield (references := Program(functools.partial(rollout.references, plan_dt=0.5), (_floats(PLANS, 8, 3),)))
    yield (track := Program(rollout.track, (_result(references), _floats(6))))
    motion = _result(track)
    yield (on_road := Program(road.score_road, (map_, motion)))
    yield (reaction := Program(traffic.react, (fleet, motion)))
    off_road = _result(on_road).off_road
    yield Program(collisions.score_contacts, (map_, replayed, motion, off_road, (fleet, _result(reaction))))
    yield Program(comfort.history_comfort, (motion, np.float32(window.history)))
    yield Program(comfort.extended_comfort, (motion, motion))
    replayed = tables.padded(scorer.replay_table(window, scorer.PDMS))
    yield Program(collisions.score_contacts, (map_, replayed, motion, off_road))
    yield Program(comfort.plain_comfort, (motion,))


def gradient(react: str) -> Iterator[Program]:
    """Of one episode, for `sensitivities` and `falsify`."""
    world = _world()
    tracks = _floats(world.capacity("tracks"))
    variables = slopes.Variables(
        RouteFollower(), Rules.official(), _floats(4), _floats(trace_ticks(world), 2), tracks
    )
    options = {"traffic": as_traffic(react), "key": jax.random.key(0), "temperature": np.float32(1)}
    yield Program(
        lambda *given: slopes._slopes(*given[:-1], **given[-1], truncation=None),
        (variables, slopes.Weights(_floats(len(slopes.OUTPUTS)), tracks), world, options),
    )


def imitating() -> Iterator[Program]:
    """The planners' part of a tick beside the expert, and a gradient step on its samples."""
    planner, view = Learned(), _shapes(Pool("nr", dagger.INPUTS)).rows.view
    view = jax.eval_shape(lambda view: take(view, slice(dagger.WIDTH)), view)
    flags, yes = np.ones(dagger.WIDTH, bool), np.bool(True)
    given = dagger.Tick(flags, _floats(dagger.WIDTH), _floats(dagger.WIDTH, 2), yes, yes)
    yield (act := Program(dagger.act, (planner, jax.eval_shape(dagger.first_memory), view, given)))
    samples = _batch(
        jax.eval_shape(lambda found: take(found, 0).unpacked(), _result(act)[2]), imitation.BATCH
    )
    moments = jax.eval_shape(OPTIMISER.init, planner.weights)
    yield Program(
        functools.partial(imitation._update, planner.guidance), (planner.weights, moments, samples, _floats())
    )


def fine_tuning(react: str) -> Iterator[Program]:
    """The gradient of one drive by the learned planner's weights."""
    given = Learned(), _world(react), Rules.official()
    yield Program(functools.partial(tuning._gradient.__wrapped__, traffic=react), given)


def replay(react: str) -> Iterator[Program]:
    """The traffic of a finished episode, for the report."""
    world = tables_for(_world(react), ())
    given = world, Rules.official(), as_traffic(react), _floats(trace_ticks(world), 8), np.int32(0)
    yield _ours(functools.partial(frames._replay, frames._Extractor(clip._Moment.of)), *given)


def _full(react: str) -> Pool:
    return Pool(react, without_cameras(tuple(INPUTS)), ("truth", "snapshot"), "paper")


# The slowest come first, so that the processes end together.
CASES: dict[str, Callable[[], Iterator[Program]]] = {
    **{f"gradient-{react}": functools.partial(gradient, react) for react in ("r", "nr")},
    "imitation": imitating,
    "fine-tuning": functools.partial(fine_tuning, "nr"),
    **{f"tick-full-{react}": functools.partial(tick, _full(react)) for react in ("r", "nr")},
    **{f"tick-{react}": functools.partial(tick, Pool(react)) for react in ("r", "nr")},
    **{f"replay-{react}": functools.partial(replay, react) for react in ("r", "nr")},
    "navsim": navsim,
    "scoring": functools.partial(scoring, Pool("nr")),
    "sweep": sweep,
    **{f"start-{react}": functools.partial(start, Pool(react)) for react in ("r", "nr")},
    **{f"planner-{name}": functools.partial(planning, name) for name in PLANNERS},
}


def main(names: tyro.conf.Positional[tuple[str, ...]] = (), *, processes: int = 2) -> int:
    """Print a row of costs for each case.

    Args:
        names: The cases, or their beginnings, such as `tick`. The default is all.
        processes: How many compile at once.
    """
    if unknown := [name for name in names if not any(case.startswith(name) for case in CASES)]:
        raise SystemExit(f"there is no case {unknown[0]!r}; there are {', '.join(CASES)}")
    chosen, failures = [case for case in CASES if case.startswith(names or "")], 0
    print(
        "| Case | Launches | Round trips | Memory, MB | Compile, CPU-s |\n|---|--:|--:|--:|--:|", flush=True
    )
    with ThreadPoolExecutor(max(processes, 1)) as threads:
        for case, cost in zip(chosen, threads.map(_apart, chosen), strict=True):
            failures += cost is None
            cells = "FAILED | | |"
            if cost is not None:
                megabytes = cost.memory_bytes / 1e6
                cells = f"{cost.launches:,} | {cost.round_trips:,} | {megabytes:,.0f} | {cost.compile_s:.0f}"
            print(f"| `{case}` | {cells} |", flush=True)
    return int(failures > 0)


def _apart(case: str) -> Cost | None:
    """In a process of its own, because a failed check in XLA ends the process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_measured, case).result()
        except Exception:
            print(f"{case}: {traceback.format_exc()}", file=sys.stderr)
            return None


def _measured(case: str) -> Cost:
    """The sum over the programs of a case. They run in turn, so their memory is that of the largest."""
    with xla.as_accelerator():
        launches, round_trips, memory, seconds = zip(*map(cost_of, CASES[case]()), strict=True)
    return Cost(sum(launches), sum(round_trips), max(memory), sum(seconds))


def _ours(function: Callable, *arguments: Any, donate: tuple[int, ...] = ()) -> Program:
    """As `Programs` compiles it."""
    return Program(function, arguments, donate, xla.compiler_options("gpu"))


def _planning(planner: Planner, pool: Pool) -> Program:
    """What a `JaxPolicy` would compile."""

    def kept(function: Callable, *arguments: Any, options: Any = None) -> Program:
        return Program(function, arguments, (), options)

    view, images = _shapes(pool).rows.view, {}
    if "cameras" in planner.inputs:
        cameras = planner.cameras
        each = WIDTH, len(cameras.names)
        pictures = jax.ShapeDtypeStruct((*each, cameras.height, cameras.width, 3), np.uint8)
        images = {
            "images": pictures,
            "intrinsics": _floats(*each, 3, 3),
            "camera_to_ego": _floats(*each, 4, 4),
        }
    starts = policy._Starts(np.ones(WIDTH, bool), jnp.zeros((WIDTH, 2), np.uint32), _floats(WIDTH, 0))
    with mock.patch.object(policy, "traced", kept):
        found = policy.JaxPolicy(planner)._program(jax.tree.leaves(planner), view, starts, view.words, images)
    return found[0]._replace(options=xla.planner_options("gpu"))


def _ended(pool: Pool) -> Program:
    return pool.program(rows.ended, None, np.zeros(WIDTH // 4, np.int32), donate=())


@functools.cache
def _shapes(pool: Pool) -> Shapes:
    rules, model = as_rules(pool.rules), as_traffic(pool.react)
    world = tables_of(_scene(), rules, reactive=pool.react == "r", inputs=pool.inputs)
    world = tables_for(world, pool.inputs)
    scenes = _batch(jax.eval_shape(lambda held: take(held, 0), Bank(world, SIZE, 1).scenes), WIDTH)
    setup, flags = rows.Setup(jax.tree.structure(rules), pool.inputs, pool.extras, True), np.ones(WIDTH, bool)
    new = rows.NewEpisodes(flags, flags, np.zeros(WIDTH, np.int32), _floats(WIDTH, setup.rules.num_leaves))
    blank = jax.eval_shape(functools.partial(rows.blank, setup), scenes, model, new)
    return Shapes(setup, scenes, model, blank, new)


@functools.cache
def _scene() -> Scene:
    return load_scene(scene_files(BUNDLED)[0])


def _world(react: str = "r") -> World:
    return padded(tables_of(_scene(), Rules.official(), reactive=react == "r"), SIZE)


def _result(program: Program) -> Any:
    return jax.eval_shape(program.function, *program.arguments)


def _batch(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), tree)


def _floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.float32)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
