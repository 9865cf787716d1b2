"""The programs of a Simulator: pure functions of rows of episodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax import xla
from odyssey_jax.engine.bank import Scenes
from odyssey_jax.engine.packing import Packed, pack
from odyssey_jax.engine.programs import is_ours
from odyssey_jax.engine.view import View
from odyssey_jax.episode.midway import placed, start_tick
from odyssey_jax.episode.rollout import frame_of, trace_of, trace_ticks
from odyssey_jax.episode.tick import first_state, next_state
from odyssey_jax.loops import take
from odyssey_jax.rules import Rules
from odyssey_jax.scoring.score import Score, score_of, scored_tables, summarised
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.state import End, Frames, State, Trace
from odyssey_jax.world.tables import ByType, World

SKETCH_POSES = 8


class Setup(NamedTuple):
    """What the programs are compiled for, beside the shapes of their arguments."""

    rules: PyTreeDef  # with the static values. Each row has its own leaves
    inputs: tuple[str, ...]
    extras: tuple[str, ...]  # of `View`
    scored: bool  # whether frames are recorded


class Carried(NamedTuple):
    """What one row carries from tick to tick."""

    scene: Int[Array, ""]  # in the bank
    rules: Rules
    state: State  # without the traffic, which all rows share, and the actors, which each tick makes anew


class Recorded(NamedTuple):
    """What is recorded of a tick."""

    frame: Packed[tuple[Frames, Float[Array, "8 2"]]]  # with a `sketch` of the plan that led to it
    actors: ByType | None  # `Frames.actors`: kept only for as long as the log, and so apart from the frame


class Rows(NamedTuple):
    """Everything that changes, with a first axis of rows."""

    carried: Packed[Carried]
    view: Packed[View]
    status: Int[Array, "*rows 2"]  # the `End` and the tick
    recorded: Recorded | None


def sketch(plan: Float[Array, "poses 3"]) -> Float[Array, "8 2"]:
    """Evenly spaced points of a plan, with its last one, so that all planners' plans have one shape.

    >>> sketch(np.arange(40)[:, None])[:, 0].tolist()
    [4, 9, 14, 19, 24, 29, 34, 39]
    """
    if len(plan) == SKETCH_POSES:
        return plan[:, :2]
    return plan[(len(plan) * np.arange(1, SKETCH_POSES + 1) - 1) // SKETCH_POSES, :2]


class NewEpisodes(NamedTuple):
    """Which rows start, and with what. An idle one starts as an episode that has ended."""

    fresh: Bool[np.ndarray, " rows"]
    idle: Bool[np.ndarray, " rows"]
    scene: Int[np.ndarray, " rows"]
    rules: Float[np.ndarray, "rows leaves"]
    start: Float[np.ndarray, " rows"] | None = None  # the share of the log that lies before each
    parameters: Float[np.ndarray, "rows 14 scripts"] | None = None  # of scripts; NaN leaves the scene's own


def _row(setup: Setup, world: World, carried: Carried, plan: Float[Array, "poses 3"]) -> Rows:
    """One row on one tick, with the record of that tick alone."""
    _, rules, state = carried
    frame = frame_of(state)
    recorded = Recorded(pack((frame.replace(actors=None), sketch(plan))), frame.actors)
    return Rows(
        pack(carried._replace(state=state.replace(traffic=None, actors=None))),
        pack(View.of(world, state, rules, setup.extras)),
        jnp.stack([state.end, state.tick]),
        recorded if setup.scored else None,
    )


def _first_row(setup: Setup, scenes: Scenes, traffic: Traffic, new: Any) -> Rows:
    world, rules = scenes.world(new.scene), jax.tree.unflatten(setup.rules, new.rules)
    if new.parameters is not None:
        parameters = jnp.where(jnp.isnan(new.parameters), world.scripts.parameters, new.parameters)
        world = world.replace(scripts=world.scripts.replace(parameters=parameters))
    if new.start is None:
        state = first_state(world, rules, traffic, setup.inputs)
    else:
        state = placed(world, rules, traffic, setup.inputs, start_tick(world, rules, new.start))
    state = state.replace(end=jnp.where(new.idle, End.TIME_LIMIT, state.end))
    return _row(setup, world, Carried(new.scene, rules, state), jnp.zeros((SKETCH_POSES, 3)))


def blank(setup: Setup, scenes: Scenes, traffic: Traffic, new: NewEpisodes) -> Rows:
    """Rows of the right shapes."""
    rows = xla.map_rows(lambda one: _first_row(setup, scenes, traffic, one), new, kernel=is_ours(traffic))
    if rows.recorded is None:
        return rows
    world = scenes.world(jnp.int32(0))
    lengths = trace_ticks(world), world.capacity("rows")
    repeated = (
        jax.tree.map(lambda now, ticks=ticks: jnp.repeat(now[:, None], ticks, axis=1), part)
        for part, ticks in zip(rows.recorded, lengths, strict=True)
    )
    return rows._replace(recorded=Recorded(*repeated))


def zeros(shapes: list[jax.ShapeDtypeStruct]) -> list[Array]:
    """The arrays of `blank`, before any episode."""
    return jax.tree.map(jnp.zeros_like, shapes)


def _update(
    update: Callable[[Rows, Any], Rows], rows: Rows, given: Any, needed: Bool[Array, " rows"], kernel: bool
) -> Rows:
    """Update the rows that need it, and record the tick that each running or newly ended one has reached."""
    now = rows._replace(recorded=jax.tree.map(lambda ticks: jnp.zeros_like(ticks[:, 0]), rows.recorded))
    now, _ = xla.update_rows(lambda pair: (update(*pair), pair[1]), (now, given), needed, kernel=kernel)
    end, tick = now.status.T
    written = needed & (end != End.MODEL_FAIL)

    def record(ticks: Array, frame: Array) -> Array:
        place = jnp.arange(len(tick)), jnp.where(written, tick, ticks.shape[1])
        return ticks.at[place].set(frame, mode="drop", unique_indices=True, wrap_negative_indices=False)

    return now._replace(recorded=jax.tree.map(record, rows.recorded, now.recorded))


def start(setup: Setup, scenes: Scenes, traffic: Traffic, rows: Rows, new: Any) -> Rows:
    """Bring the fresh rows to tick 0."""

    def one(_: Rows, new: NewEpisodes) -> Rows:
        return _first_row(setup, scenes, traffic, new)

    return _update(one, rows, new, new.fresh, is_ours(traffic))


def step(static: tuple[Setup, float], scenes: Scenes, traffic: Traffic, rows: Rows, plans: Array) -> Rows:
    """One tick of every running row."""
    setup, plan_dt = static

    def one(row: Rows, plan: Float[Array, "poses 3"]) -> Rows:
        scene, rules, state = row.carried.unpacked()
        world = scenes.world(scene)
        after, failed = next_state(world, state.replace(traffic=traffic), plan, rules, plan_dt)
        after = after.replace(
            end=jnp.where(failed, End.MODEL_FAIL, after.end), tick=jnp.where(failed, state.tick, after.tick)
        )
        return _row(setup, world, Carried(scene, rules, after), plan)

    return _update(one, rows, plans, rows.status[:, 0] == End.RUNNING, is_ours(traffic))


def ended(_: None, scenes: Scenes, traffic: Traffic, rows: Rows, group: Int[Array, " group"]) -> Packed:
    """What scoring needs of some rows. Its shape depends on the size class alone."""
    assert rows.recorded is not None and rows.recorded.actors is not None
    recorded, actors = rows.recorded, rows.recorded.actors

    def episode(row: Int[Array, ""]) -> Packed:
        (scene, rules, state), (end, steps) = take(rows.carried, row).unpacked(), rows.status[row]
        world = scored_tables(scenes.world(scene, copy=True))
        # The ticks past the end still hold an earlier episode.
        frames, plans = take(
            recorded.frame, (row, jnp.minimum(jnp.arange(trace_ticks(world)), steps))
        ).unpacked()
        trace = trace_of(state.replace(end=end), frames, plans[1:])
        return pack((world, summarised(world, trace, take(actors, row)), rules))

    return xla.map_rows(episode, group)


def score(_: None, episodes: Packed) -> Packed[tuple[Trace, Score]]:
    """The Trace and the Score of each result of `ended`."""

    def one(episode: Packed) -> Packed:
        world, trace, rules = xla.stored(episode.unpacked())
        return pack((trace, score_of(world, trace, rules)))

    return xla.map_rows(one, episodes)
