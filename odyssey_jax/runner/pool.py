"""Episodes of one size class and kind of traffic, in lockstep. A finished one makes room for the next."""

import functools
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from odyssey_jax.episode.rollout import CHUNK_TICKS, Loop, begin, drive, frame_of, trace_of, trace_ticks
from odyssey_jax.loops import take
from odyssey_jax.metrics.score import Score, score
from odyssey_jax.rules import Rules
from odyssey_jax.world.interfaces import Planner, Traffic
from odyssey_jax.world.state import End, Frames, Trace
from odyssey_jax.world.tables import World

Ticket = TypeVar("Ticket")


class Rows(NamedTuple):
    """What changes, with one row for each episode."""

    loop: Loop
    frames: Frames
    recorded: Int[Array, " width"]  # how many frames each row has


class Pool(Generic[Ticket]):
    """The width is fixed and idle rows are padding, so a result does not depend on the other episodes."""

    def __init__(self, planner: Planner, rules: Rules, traffic: Traffic, width: int) -> None:
        self._setup = jax.device_put((planner, rules, traffic))
        self._tickets: list[Ticket | None] = [None] * width
        self._device: tuple[World, Rows] | None = None

    def add(self, ticket: Ticket, world: World, key: PRNGKeyArray) -> Iterator[tuple[Ticket, Trace, Score]]:
        """Start an episode, stepping the others until there is room. Gives those that end meanwhile."""
        while None not in self._tickets:
            yield from self._advance()
        world = jax.device_put(world)
        loop = _begin(*self._setup, world, key)
        row = self._tickets.index(None)
        self._device = _put(self._device or _idle(world, loop, len(self._tickets)), row, world, loop)
        self._tickets[row] = ticket

    def drain(self) -> Iterator[tuple[Ticket, Trace, Score]]:
        """Step until every episode has ended."""
        while any(ticket is not None for ticket in self._tickets):
            yield from self._advance()

    def _advance(self) -> Iterator[tuple[Ticket, Trace, Score]]:
        assert self._device is not None
        (planner, rules, _), (worlds, rows) = self._setup, self._device
        rows, finished = _drive(planner, rules, worlds, rows)
        self._device = worlds, rows
        ended = [row for row in np.flatnonzero(finished) if self._tickets[row] is not None]
        outcomes = jax.device_get([_score(rules, *_episode(worlds, rows, row)) for row in ended])
        for row, outcome in zip(ended, outcomes, strict=True):
            ticket, self._tickets[row] = self._tickets[row], None
            assert ticket is not None
            yield ticket, *outcome


@jax.jit
def _begin(planner: Planner, rules: Rules, traffic: Traffic, world: World, key: PRNGKeyArray) -> Loop:
    return jax.tree.map(_strongly_typed, begin(planner, world, rules, traffic, key))


@functools.partial(jax.jit, static_argnums=2)
def _idle(world: World, loop: Loop, width: int) -> tuple[World, Rows]:
    def repeated(tree: Any, count: int) -> Any:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), tree)

    loop = loop._replace(state=loop.state.replace(end=jnp.int32(End.TIME_LIMIT)))
    return repeated(
        (world, Rows(loop, repeated(frame_of(loop.state), trace_ticks(world)), jnp.int32(0))), width
    )


@functools.partial(jax.jit, donate_argnums=0)
def _put(device: tuple[World, Rows], row: int, world: World, loop: Loop) -> tuple[World, Rows]:
    worlds, rows = device
    worlds, loops, recorded = jax.tree.map(
        lambda all_rows, new: lax.dynamic_update_index_in_dim(all_rows, new, row, 0),
        (worlds, rows.loop, rows.recorded),
        (world, loop, jnp.int32(0)),
    )
    return worlds, Rows(loops, rows.frames, recorded)


@functools.partial(jax.jit, donate_argnums=3)
def _drive(planner: Planner, rules: Rules, worlds: World, rows: Rows) -> tuple[Rows, Bool[Array, " width"]]:
    def one(world: World, row: Rows) -> tuple[Rows, Bool[Array, ""]]:
        loop, (chunk, _) = drive(planner, world, rules, row.loop)
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=row.recorded, axis=0)
        recorded = row.recorded + CHUNK_TICKS
        return Rows(loop, jax.tree.map(write, row.frames, chunk), recorded), loop.state.done & (
            loop.state.tick < recorded
        )

    return jax.vmap(one)(worlds, rows)


@jax.jit
def _episode(worlds: World, rows: Rows, row: int) -> tuple[World, Trace]:
    """One row, without the logged boxes, which scoring does not read, or an earlier episode's frames."""
    world, state, frames = take(
        (worlds.replace(poses=None, replay=None, reactive=None), rows.loop.state, rows.frames), row
    )
    return world, trace_of(state, take(frames, jnp.minimum(jnp.arange(trace_ticks(world)), state.tick)))


@jax.jit
def _score(rules: Rules, world: World, trace: Trace) -> tuple[Trace, Score]:
    return trace.replace(frames=trace.frames.replace(vehicles=None)), score(world, trace, rules)


def _strongly_typed(leaf: Any) -> Array:
    """A weak type in the first State would compile the pool a second time."""
    leaf = jnp.asarray(leaf)
    return lax.convert_element_type(leaf, leaf.dtype) if leaf.weak_type else leaf
