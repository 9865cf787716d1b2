"""A planner in the loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from odyssey_jax.backward import keeping_decisions
from odyssey_jax.episode.notes import traced_notes
from odyssey_jax.episode.planner import Planner, as_planner
from odyssey_jax.episode.tick import check_plan, reset, step
from odyssey_jax.inputs.observation import Observation, observe
from odyssey_jax.rules import Rules
from odyssey_jax.scoring.score import frame
from odyssey_jax.world.interfaces import Plan, Traffic
from odyssey_jax.world.state import Frames, State, Trace
from odyssey_jax.world.tables import World
from odyssey_jax.xla import any_in_batch

T = TypeVar("T")
U = TypeVar("U")

CHUNK_TICKS = 32  # between checks for the end, and between the checkpoints of a gradient


class Loop(NamedTuple):
    """The world's state and the planner's memory."""

    state: State
    memory: Any


def rollout(
    planner: Planner | Callable[[Observation], Plan],
    world: World,
    rules: Rules,
    *,
    traffic: str | Traffic = "nr",
    key: PRNGKeyArray | None = None,
) -> Trace:
    """Drive one World to its end. `key` is for the planner's `init`.

    >>> import odyssey_jax as oj
    >>> from odyssey_jax.generate.procedural import procedural_scene
    >>> world, rules = oj.prepare(procedural_scene(0, rows=100, live_actors=2)), oj.Rules.official()
    >>> trace = oj.rollout(lambda obs: jnp.zeros((8, 3)), world, rules)  # brake, and stand
    >>> oj.End(int(trace.end)).name, int(trace.steps)
    ('TIME_LIMIT', 195)
    """
    planner = as_planner(planner)
    loop = begin(planner, world, rules, traffic, jax.random.key(0) if key is None else key)
    tick = functools.partial(advance, planner, world, rules)
    loop, frames, given = to_the_end(tick, lambda loop: frame_of(loop.state), world, loop)
    plans, notes = given
    return trace_of(loop.state, frames, plans).replace(notes=notes)


def to_the_end(
    tick: Callable[[Loop], tuple[Loop, T]], watch: Callable[[Loop], U], world: World, loop: Loop
) -> tuple[Loop, U, T]:
    """The last Loop, what `watch` sees as each tick starts, and what each tick gives.

    Once a whole batch has ended no tick runs: `watch` sees the last Loop, and ticks give zeros.
    """

    @keeping_decisions
    def watched(loop: Loop, _: None) -> tuple[Loop, tuple[U, T]]:
        after, given = tick(loop)
        return after, (watch(loop), given)

    def run(loop: Loop) -> tuple[Loop, tuple[U, T]]:
        return lax.scan(watched, loop, length=CHUNK_TICKS)

    def skip(loop: Loop) -> tuple[Loop, tuple[U, T]]:
        seen, given = jax.eval_shape(run, loop)[1]
        seen = jax.tree.map(lambda value, like: jnp.broadcast_to(value, like.shape), watch(loop), seen)
        return loop, (seen, jax.tree.map(jnp.zeros_like, given))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(loop: Loop, _: None) -> tuple[Loop, tuple[U, T]]:
        return lax.cond(any_in_batch(~loop.state.done), run, skip, loop)

    loop, chunks = lax.scan(chunk, loop, length=trace_ticks(world) // CHUNK_TICKS)
    seen, given = jax.tree.map(lambda values: values.reshape(-1, *values.shape[2:]), chunks)
    return loop, seen, given


def begin(planner: Planner, world: World, rules: Rules, traffic: str | Traffic, key: PRNGKeyArray) -> Loop:
    """World and planner at tick 0."""
    return Loop(reset(world, rules, traffic=traffic, inputs=planner.inputs), planner.init(key))


def advance(planner: Planner, world: World, rules: Rules, loop: Loop) -> tuple[Loop, tuple[Plan, dict]]:
    """One tick, with its plan and notes."""
    memory, plan, notes = decide(planner, world, rules, loop)
    return Loop(step(world, loop.state, plan, rules, plan_dt=planner.plan_dt), memory), (plan, notes)


def decide(planner: Planner, world: World, rules: Rules, loop: Loop) -> tuple[Any, Plan, dict]:
    """The planner's new memory, its plan, which is zero once the episode has ended, and its notes."""
    memory, plan, notes = planner._noted_plan(loop.memory, observe(world, loop.state, rules))
    return memory, jnp.where(loop.state.done, 0.0, check_plan(plan, planner.plan_dt)), traced_notes(notes)


def trace_ticks(world: World) -> int:
    """How many frames a Trace of this size class has."""
    return 2 * world.capacity("rows")


def frame_of(state: State) -> Frames:
    """What is recorded of one tick."""
    return frame(state.tally, state.ego, state.actors)


def trace_of(
    state: State,
    frames: Frames,
    plans: Float[Array, "ticks poses 3"] | Float[Array, "ticks 8 2"] | None = None,
) -> Trace:
    """The Trace of an episode that ended in `state`."""
    return Trace(
        frames, plans, state.tick, state.end, state.opened, state.progress, state.tally, scripts=state.scripts
    )
