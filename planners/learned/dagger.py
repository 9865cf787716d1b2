"""Dataset aggregation, or DAgger (Ross, Gordon and Bagnell, 2011): the expert labels the learner's states.

A network that has seen only the expert's drives meets unknown states after its first mistake. So round i
drives with the mixture

    pi_i = beta_i * expert + (1 - beta_i) * learner

and records what the expert would do in the states that this reaches. The network is then trained on the
samples of all rounds so far. Here beta_i is `expert_share`, and the driver is drawn anew for each segment of
`SEGMENT_TICKS` ticks.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from odyssey_jax.episode.prepare import padded
from odyssey_jax.episode.tick import reset, step
from odyssey_jax.inputs.observation import Observation, observe
from odyssey_jax.loops import take
from odyssey_jax.rules import WARMUP_TICKS, Rules
from odyssey_jax.world.interfaces import Plan
from odyssey_jax.world.overflow import without_overflow
from odyssey_jax.world.state import End, State
from odyssey_jax.world.tables import World
from planners.expert import Expert
from planners.expert.forecast import Tracks
from planners.expert.planner import Memory
from planners.expert.speeds import COMFORT_JERK_MPS3, HARD_JERK_MPS3
from planners.learned.imitation import ExpertAction, Sample, sample_of
from planners.learned.planner import Decision, Learned, decide, plan_of
from planners.tracking import arc

WIDTH = 4  # scenes that step together
SEGMENT_TICKS = 32  # for this long, one of the two drives
SAMPLE_TICKS = 4  # between samples: nearer ones are nearly the same
FIRST_TICK = WARMUP_TICKS + 3  # until then, `tracking.arc` has another limit of jerk
OVERTIME = 1.25  # times the log's length, after which a drive is given up


class _Drive(NamedTuple):
    state: State
    learner: Tracks
    expert: Memory


def collect(
    planner: Learned,
    tables: Sequence[World],
    rules: Rules,
    *,
    size: str,
    traffic: str,
    expert_share: float,
    rng: np.random.Generator,
) -> Sample:
    """Drive each scene once, half of them in a mirror. The samples are stacked on the host, in float16."""
    samples = []
    for first in range(0, len(tables), WIDTH):
        chosen = tables[first : first + WIDTH]
        attempt = functools.partial(_drive, planner, chosen, rules, traffic, expert_share, rng)
        samples += without_overflow(size, attempt, "a training drive")
    return aggregated(samples)


def aggregated(samples: Sequence[Sample]) -> Sample:
    """Several stacks of samples as one."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *samples)


def _drive(
    planner: Learned,
    tables: Sequence[World],
    rules: Rules,
    traffic: str,
    expert_share: float,
    rng: np.random.Generator,
    size: str,
) -> list[Sample] | None:
    """The samples of up to `WIDTH` drives. If one overflows, there are none, and `rng` is as it was."""
    worlds = batch_of([tables[row % len(tables)] for row in range(WIDTH)], size, traffic)
    before = rng.bit_generator.state
    drives, sides = _begin(planner, worlds, rules, traffic), rng.choice(np.array([-1, 1], np.float32), WIDTH)
    samples, running = [], np.arange(WIDTH) < len(tables)
    for _ in range(int(OVERTIME * max(table.log.rows for table in tables)) // SEGMENT_TICKS + 1):
        expert_drives = np.bool(rng.random() < expert_share)
        drives, (segment, usable) = _segment(planner, worlds, rules, drives, sides, expert_drives)
        if np.any(running & (np.asarray(drives.state.end) == End.OVERFLOW)):
            rng.bit_generator.state = before
            return None
        samples.append(take(jax.device_get(segment), np.asarray(usable) & running[:, None]))
        running &= ~np.asarray(drives.state.done) & np.any(usable, axis=1)
        if not running.any():
            break
    return samples


def batch_of(tables: Sequence[World], size: str, traffic: str) -> World:
    """Unpadded Worlds as one batch on the device, without the tables that replayed traffic never reads."""
    worlds = [padded(table.replace(reactive=None) if traffic == "nr" else table, size) for table in tables]
    return jax.device_put(jax.tree.map(lambda *rows: np.stack(rows), *worlds))


def mirrored(obs: Observation, side: Float[Array, ""]) -> Observation:
    """With a `side` of -1, the same moment in a world whose left and right are swapped. With 1, `obs`."""

    def flipped(rows: Any, *columns: int) -> Any:
        if rows is None:
            return None
        signs = jnp.where(np.isin(np.arange(rows.shape[-1]), columns), side, 1.0)
        return rows * jnp.broadcast_to(signs, rows.shape)

    return obs.replace(
        velocity=flipped(obs.velocity, 1),
        acceleration=flipped(obs.acceleration, 1),
        history=flipped(obs.history, 1, 2, 4, 6),
        command=jnp.where(side < 0, obs.command[np.array([2, 1, 0, 3])], obs.command),
        route=flipped(obs.route, 1, 3, 4),
        actors=flipped(obs.actors, 1, 2, 4),
        lanes=flipped(obs.lanes, 1, 2),
        signals=flipped(obs.signals, 1, 2, 4, 5),
        route_lanes=flipped(obs.route_lanes, 1, 2),
    )


@functools.partial(jax.jit, static_argnames="traffic")
def _begin(planner: Learned, worlds: World, rules: Rules, traffic: str) -> _Drive:
    def one(world: World) -> _Drive:
        state = reset(world, rules, traffic=traffic, inputs=(*planner.inputs, *Expert.inputs))
        return _Drive(state, planner.init(jax.random.key(0)), Expert().init(jax.random.key(0)))

    # A weak type would compile `_segment` a second time.
    return jax.tree.map(lambda leaf: lax.convert_element_type(leaf, leaf.dtype), jax.vmap(one)(worlds))


@jax.jit
def _segment(
    planner: Learned,
    worlds: World,
    rules: Rules,
    drives: _Drive,
    sides: Float[Array, " width"],
    expert_drives: Bool[Array, ""],
) -> tuple[_Drive, tuple[Sample, Bool[Array, "width samples"]]]:
    def one(world: World, drive: _Drive, side: Array) -> tuple[_Drive, tuple[Sample, Array]]:
        def tick(drive: _Drive, labels: Array) -> tuple[_Drive, tuple[Sample, Array]]:
            obs = mirrored(observe(world, drive.state, rules), side)
            decision = decide(planner, drive.learner, obs)
            # The expert takes most of a tick's time, so it is asked only if it drives or labels.
            query = obs, decision, drive.expert._replace(tracks=drive.learner)
            blank = jax.tree.map(jnp.zeros_like, _query_expert.eval_shape(*query)[1:])
            expert, plan, sample, usable = lax.cond(
                expert_drives | labels, lambda: _query_expert(*query), lambda: (drive.expert, *blank)
            )
            plan = jnp.where(expert_drives, plan, plan_of(decision, obs)) * jnp.array([[1, side, side]])
            after = _Drive(step(world, drive.state, plan, rules), decision.tracks, expert)
            return after, (sample, usable & (obs.tick >= FIRST_TICK) & ~drive.state.done)

        drive, labelled = lax.scan(tick, drive, jnp.arange(SEGMENT_TICKS) % SAMPLE_TICKS == 0)
        return drive, jax.tree.map(_stored, labelled)

    return jax.vmap(one)(worlds, drives, sides)


@jax.jit
def _query_expert(obs: Observation, decision: Decision, memory: Memory) -> tuple[Memory, Plan, Sample, Array]:
    after, plan, poses, reasons = Expert()._choose(memory, obs)
    jerk = jnp.where(memory.braked_hard & after.braked_hard, HARD_JERK_MPS3, COMFORT_JERK_MPS3)
    wanted = arc(obs, reasons.accel_mps2, jnp.zeros(()), max_jerk=jerk, min_speed=-jnp.inf)
    action = ExpertAction(memory, after, wanted, poses)
    return after, plan, *sample_of(obs, decision, action)


def _stored(column: Array) -> Array:
    return column[::SAMPLE_TICKS].astype(jnp.float16 if column.dtype == jnp.float32 else column.dtype)
