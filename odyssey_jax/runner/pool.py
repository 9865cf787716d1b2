"""Episodes of one size class and kind of traffic, in lockstep. A finished one makes room for the next."""

import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from odyssey_jax.episode.programs import kept_call, outline
from odyssey_jax.episode.rollout import CHUNK_TICKS, Loop, begin, decide, frame_of, trace_of, trace_ticks
from odyssey_jax.episode.tick import step
from odyssey_jax.loops import KEEP_BARRIERS, take
from odyssey_jax.metrics.score import SCORED_TABLES, Score, score
from odyssey_jax.rules import Rules
from odyssey_jax.runner.records import SKETCH_POSES, sketch
from odyssey_jax.sim.replay import Replay
from odyssey_jax.world.interfaces import Planner, Traffic
from odyssey_jax.world.lanes import LANE_MAP_INPUTS
from odyssey_jax.world.state import End, Frames, State, Trace
from odyssey_jax.world.tables import World

Ticket = TypeVar("Ticket")

_COMPILER = ThreadPoolExecutor(max_workers=1)  # compiles the score while the caller compiles the tick


class Rows(NamedTuple):
    """What changes, with one row for each episode."""

    loop: Loop
    frames: Frames
    recorded: Int[Array, " width"]  # how many frames each row has
    plans: Float[Array, "width ticks 8 3"]  # a `sketch` of each


class Pool(Generic[Ticket]):
    """The width is fixed and idle rows are padding, so a result does not depend on the other episodes."""

    def __init__(self, planner: Planner, rules: Rules, traffic: Traffic, width: int) -> None:
        # Results of a `kept_call` are committed to the device. So all must be, or they would compile twice.
        self._setup = jax.device_put((planner, rules, traffic), jnp.zeros(()).device)
        self._tickets: list[Ticket | None] = [None] * width
        self._device: tuple[World, Rows] | None = None
        # Scoring is made of short loops. A CPU runs them best one episode at a time, an accelerator in bulk.
        self._group = 1 if jax.default_backend() == "cpu" else -(-width // 4)
        self._scorer_compiled: Future | None = None

    def add(self, ticket: Ticket, world: World, key: PRNGKeyArray) -> Iterator[tuple[Ticket, Trace, Score]]:
        """Start an episode, stepping the others until there is room. Gives those that end meanwhile."""
        while None not in self._tickets:
            yield from self._advance()
        world = world.replace(**dict.fromkeys(unread_tables(self._setup[0].inputs, [self._setup[2]])))
        if jax.default_backend() != "cpu":  # a CPU reads the tables where they are
            world = jax.device_put(world)
        loop = _begin(*self._setup, world, key)
        if self._device is None:
            self._device = _idle(world, loop, len(self._tickets))
            idle = _episodes(*self._device, np.zeros(self._group, int))
            # With another default device than this thread's, the score would be traced a second time.
            alike = jax.default_device(jax.config.jax_default_device)  # type: ignore[attr-defined]
            self._scorer_compiled = _COMPILER.submit(alike(_score), self._setup[1], *idle)
        row = self._tickets.index(None)
        self._device, self._tickets[row] = _put(self._device, row, world, loop), ticket

    def drain(self) -> Iterator[tuple[Ticket, Trace, Score]]:
        """Step until every episode has ended."""
        while any(ticket is not None for ticket in self._tickets):
            yield from self._advance()

    def _advance(self) -> Iterator[tuple[Ticket, Trace, Score]]:
        assert self._device is not None
        (planner, rules, _), (worlds, rows) = self._setup, self._device
        rows, finished = _drive(planner, rules, worlds, rows)
        self._device = worlds, rows
        taken = np.array([ticket is not None for ticket in self._tickets])
        ended = np.flatnonzero(taken & np.asarray(finished))
        if len(ended) >= min(self._group, taken.sum()):
            yield from self._finish(ended)

    def _finish(self, ended: Int[np.ndarray, " rows"]) -> Iterator[tuple[Ticket, Trace, Score]]:
        """Score these rows, and free them."""
        assert self._device is not None and self._scorer_compiled is not None
        self._scorer_compiled.result()
        for group in np.split(ended, range(self._group, len(ended), self._group)):
            episodes = _episodes(*self._device, np.resize(group, self._group))
            scored = jax.tree.map(np.asarray, _score(self._setup[1], *episodes))
            for place, row in enumerate(group):
                ticket, self._tickets[row] = self._tickets[row], None
                assert ticket is not None
                yield ticket, *take(scored, place)


def unread_tables(inputs: Iterable[str], traffic: Iterable[Traffic]) -> list[str]:
    """The fields of a World that neither a planner with these inputs nor any of this traffic needs."""
    unread = ["reactive"] if all(isinstance(model, Replay) for model in traffic) else []
    return unread + (["lane_map"] if LANE_MAP_INPUTS.isdisjoint(inputs) else [])


@jax.jit
def _begin(planner: Planner, rules: Rules, traffic: Traffic, world: World, key: PRNGKeyArray) -> Loop:
    return jax.tree.map(_strongly_typed, begin(planner, world, rules, traffic, key))


@functools.partial(jax.jit, static_argnums=2)
def _idle(world: World, loop: Loop, width: int) -> tuple[World, Rows]:
    def repeated(tree: Any, count: int) -> Any:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), tree)

    loop = loop._replace(state=loop.state.replace(end=jnp.int32(End.TIME_LIMIT)))
    # Rows that wait to be scored write to one more chunk, past the end of their Trace.
    frames = repeated(frame_of(loop.state), trace_ticks(world) + CHUNK_TICKS)
    plans = jnp.zeros((len(frames.ego), SKETCH_POSES, 3))
    return repeated((world, Rows(loop, frames, jnp.int32(0), plans)), width)


@functools.partial(jax.jit, donate_argnums=0)
def _put(device: tuple[World, Rows], row: int, world: World, loop: Loop) -> tuple[World, Rows]:
    worlds, rows = device
    worlds, loops, recorded = jax.tree.map(
        lambda all_rows, new: lax.dynamic_update_index_in_dim(all_rows, new, row, 0),
        (worlds, rows.loop, rows.recorded),
        (world, loop, jnp.int32(0)),
    )
    return worlds, rows._replace(loop=loops, recorded=recorded)


@functools.partial(jax.jit, donate_argnums=3, compiler_options=KEEP_BARRIERS)
def _drive(planner: Planner, rules: Rules, worlds: World, rows: Rows) -> tuple[Rows, Bool[Array, " width"]]:
    """Run `CHUNK_TICKS` ticks, record the frame and the plan that each started from, and say who is done."""

    def tick(loops: Loop, _: None) -> tuple[Loop, tuple[Frames, Array]]:
        memory, plans = jax.vmap(decide, (None, 0, None, 0))(planner, worlds, rules, loops)
        states = step_all(worlds, loops.state, plans, rules, planner.plan_dt)
        return Loop(states, memory), (jax.vmap(frame_of)(loops.state), plans)

    def record(row: Rows, loop: Loop, chunk: Frames, plans: Array) -> tuple[Rows, Bool[Array, ""]]:
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=row.recorded, axis=0)
        recorded = jnp.minimum(row.recorded + CHUNK_TICKS, trace_ticks(worlds))
        finished = loop.state.done & (loop.state.tick < recorded)
        frames, plans = jax.tree.map(write, (row.frames, row.plans), (chunk, sketch(plans)))
        return Rows(loop, frames, recorded, plans), finished

    loops, (chunks, plans) = lax.scan(tick, rows.loop, length=CHUNK_TICKS)
    return jax.vmap(record, (0, 0, 1, 1))(rows, loops, chunks, plans)


def step_all(
    worlds: World, states: State, plans: Float[Array, "width poses 3"], rules: Rules, plan_dt: float
) -> State:
    """`step` for every row. It does not depend on the planner's code, so a new planner need not trace it."""
    return kept_call(_steps, states, worlds, states, plans, rules, plan_dt=float(plan_dt))


def _steps(worlds: World, states: State, plans: Array, rules: Rules, *, plan_dt: float) -> State:
    return jax.vmap(functools.partial(step, rules=rules, plan_dt=plan_dt))(worlds, states, plans)


@jax.jit
def _episodes(worlds: World, rows: Rows, group: Int[Array, " group"]) -> tuple[World, Trace]:
    """Some rows, without the tables that scoring does not read, or an earlier episode's ego."""

    def trace(state: State, frames: Frames, plans: Array) -> Trace:
        ticks = trace_ticks(worlds)
        ego = frames.ego[jnp.minimum(jnp.arange(ticks), state.tick)]
        return trace_of(state, take(frames, slice(ticks)).replace(ego=ego), plans[:ticks])

    unread = dict.fromkeys(vars(worlds).keys() - {*SCORED_TABLES, "size", "prepared_with"})
    return take(worlds.replace(**unread), group), jax.vmap(trace)(
        *take((rows.loop.state, rows.frames, rows.plans), group)
    )


@jax.jit
def _score(rules: Rules, worlds: World, traces: Trace) -> tuple[Trace, Score]:
    scores = kept_call(_scores, outline(Score), rules, worlds, traces.replace(plans=None))
    return traces.replace(frames=traces.frames.replace(vehicles=None)), scores


def _scores(rules: Rules, worlds: World, traces: Trace) -> Score:
    one = functools.partial(score, rules=rules)
    if len(traces.steps) == 1:  # under `vmap`, every loop would carry a mask
        return take(one(*take((worlds, traces), 0)), None)
    return jax.vmap(one)(worlds, traces)


def _strongly_typed(leaf: Any) -> Array:
    """A weak type in the first State would compile the pool a second time."""
    leaf = jnp.asarray(leaf)
    return lax.convert_element_type(leaf, leaf.dtype) if leaf.weak_type else leaf
