"""Dataset aggregation, or DAgger (Ross, Gordon and Bagnell, 2011): the expert labels the learner's states.

A network that has seen only the expert's drives meets unknown states after its first mistake. So round i
drives with the mixture

    pi_i = beta_i * expert + (1 - beta_i) * learner

and records what the expert would do in the states that this reaches. The network is then trained on the
samples of all rounds so far. Here beta_i is `expert_share`, and the driver is drawn anew for each segment of
`SEGMENT_TICKS` ticks.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from odyssey_jax.engine.bank import SceneTables
from odyssey_jax.engine.packing import Packed, pack
from odyssey_jax.engine.simulator import Simulator
from odyssey_jax.engine.view import View
from odyssey_jax.episode.tick import as_traffic
from odyssey_jax.errors import InputError
from odyssey_jax.inputs.observation import Observation, check_inputs
from odyssey_jax.loops import select
from odyssey_jax.rules import WARMUP_TICKS, Rules
from odyssey_jax.world.overflow import TOO_LARGE, retry_overflows
from odyssey_jax.world.sizes import SIZE_CLASSES
from odyssey_jax.world.state import End
from planners.expert import Expert, Style
from planners.expert.planner import Memory
from planners.learned.augmentation import displaced, mirrored, random_shifts
from planners.learned.features import guide
from planners.learned.imitation import Sample, sample_of
from planners.learned.planner import Decision, Learned, decide, plan_of

WIDTH = 8  # scenes that step together
LEAST_SIZE = "standard"  # short scenes share its programs and its rows
SEGMENT_TICKS = 32  # for this long, one of the two drives
SAMPLE_TICKS = 4  # between samples: nearer ones are nearly the same
FIRST_TICK = WARMUP_TICKS + 3  # until then, `tracking.arc` has another limit of jerk
OVERTIME = 1.25  # times the log's length, after which a drive is given up
LOST_TICKS = 48  # and so is one that has given no sample for this long
TEACHER = Expert(style=Style(max_detour_m=0.95))  # the learner can move at most 1 m from a centreline
INPUTS = check_inputs((*Learned.inputs, *Expert.inputs))


class Tick(NamedTuple):
    """What the host has decided for one tick of all rows."""

    first: Bool[np.ndarray, " rows"]  # a drive begins in this row
    side: Float[np.ndarray, " rows"]  # -1 in a mirror
    shift: Float[np.ndarray, "rows 2"]  # of the route in the sample
    expert_drives: np.bool
    labels: np.bool


@dataclass
class _Drive:
    job: int
    last_tick: int
    tick: int = 0
    sampled: int = 0  # the tick of its last sample
    samples: list[np.ndarray] = field(default_factory=list)  # each one's words


def collect(
    planner: Learned,
    scenes: Sequence[SceneTables],
    rules: Rules,
    *,
    traffic: str,
    expert_share: float,
    rng: np.random.Generator,
) -> Sample:
    """Drive each scene once, half of them in a mirror. The samples are stacked on the host, in float16."""

    def run(jobs: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str, Sample | None]]:
        for size in SIZE_CLASSES:
            if waiting := {job: scenes[job] for job, its_size in jobs if its_size == size}:
                simulator = Simulator(size, rules, as_traffic(traffic), WIDTH, inputs=INPUTS, scored=False)
                for job, samples in _drives(planner, simulator, waiting, rules, expert_share, rng):
                    yield job, size, samples

    # The longest go first, so that the rows end together.
    order = sorted(range(len(scenes)), key=lambda job: -scenes[job].load().log.rows)
    jobs, stacks = [(job, max(scenes[job].size, LEAST_SIZE, key=SIZE_CLASSES.index)) for job in order], []
    for _, samples in retry_overflows(jobs, run):
        if samples is None:
            raise InputError(f"a training drive cannot go on: {TOO_LARGE}")
        stacks.append(samples)
    return aggregated(stacks)


def aggregated(samples: Sequence[Sample]) -> Sample:
    """Several stacks of samples as one."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *samples)


def _drives(
    planner: Learned,
    simulator: Simulator,
    scenes: dict[int, SceneTables],
    rules: Rules,
    expert_share: float,
    rng: np.random.Generator,
) -> Iterator[tuple[int, Sample | None]]:
    """Each scene's samples, or None if its drive overflows. A row that is free takes the next scene."""
    waiting, drives = list(scenes), dict[int, _Drive]()
    memory, sides, clock = first_memory(), np.ones(WIDTH, np.float32), 0
    while waiting or drives:
        for row in [row for row in range(WIDTH) if row not in drives][: len(waiting)]:
            scene = scenes[job := waiting.pop(0)]
            drives[row], sides[row] = _Drive(job, int(OVERTIME * scene.load().log.rows)), rng.choice([-1, 1])
            simulator.place(row, scene, rules)
        if clock % SEGMENT_TICKS == 0:
            expert_drives = np.bool(rng.random() < expert_share)
        labels = np.bool(clock % SAMPLE_TICKS == 0)
        tick = Tick(simulator.start(), sides.copy(), random_shifts(rng, WIDTH), expert_drives, labels)
        memory, plans, samples, usable = act(planner, memory, simulator.view, tick)
        words, usable = np.array(samples.words), np.asarray(usable)
        simulator.step(plans, planner.plan_dt)
        ends, clock = simulator.ends(), clock + 1

        for row, drive in list(drives.items()):
            if usable[row]:
                drive.samples.append(words[row])
                drive.sampled = drive.tick
            drive.tick += 1
            if ends[row] != End.RUNNING or drive.tick > min(drive.last_tick, drive.sampled + LOST_TICKS):
                del drives[row]
                stack = samples.replace(words=np.array(drive.samples, np.uint32).reshape(-1, words.shape[1]))
                yield drive.job, None if ends[row] == End.OVERFLOW else _stored(stack)


def _stored(samples: Packed[Sample]) -> Sample:
    columns = samples.unpacked()
    return jax.tree.map(lambda rows: rows.astype(np.float16) if rows.dtype == np.float32 else rows, columns)


@jax.jit
def first_memory() -> Memory:
    """Of all rows. The learner's own memory is the `tracks` in it."""
    memory = jax.vmap(TEACHER.init)(jax.random.split(jax.random.key(0), WIDTH))
    # A weak type would compile `act` a second time.
    return jax.tree.map(lambda leaf: lax.convert_element_type(leaf, leaf.dtype), memory)


@jax.jit
def act(
    planner: Learned, memory: Memory, view: Packed[View], tick: Tick
) -> tuple[Memory, Float[Array, "rows 8 3"], Packed[Sample], Bool[Array, " rows"]]:
    """One tick of all rows: their next memory, their plans, their samples, and which of those are usable."""
    memory = jax.vmap(select)(jnp.asarray(tick.first), first_memory(), memory)
    obs = jax.vmap(mirrored)(view.unpacked().obs, jnp.asarray(tick.side))
    decision = jax.vmap(decide, (None, 0, 0))(planner, memory.tracks, obs)

    # The expert takes most of a tick's time, so it is asked only if it drives or labels.
    query = planner, memory, obs, decision, tick.shift
    blank = jax.tree.map(jnp.zeros_like, _query_expert.eval_shape(*query)[1:])
    memory, plans, samples, usable = lax.cond(
        tick.expert_drives | tick.labels, lambda: _query_expert(*query), lambda: (memory, *blank)
    )
    plans = jnp.where(tick.expert_drives, plans, jax.vmap(plan_of)(decision, obs))
    plans *= jnp.stack([jnp.ones(WIDTH), tick.side, tick.side], axis=1)[:, None]
    usable &= tick.labels & (obs.tick >= FIRST_TICK)
    return memory._replace(tracks=decision.tracks), plans, samples, usable


@jax.jit
def _query_expert(
    planner: Learned, memory: Memory, obs: Observation, decision: Decision, shift: Float[Array, "rows 2"]
) -> tuple[Memory, Array, Packed[Sample], Array]:
    def one(memory: Memory, obs: Observation, decision: Decision, shift: Array) -> tuple:
        answer = TEACHER._choose(memory, obs)
        guidance = guide(displaced(obs, shift), decision.candidates, planner.guidance)
        seen = decision._replace(choice=decision.choice._replace(guidance=guidance))
        sample, usable = sample_of(obs, seen, answer)
        return answer.memory, answer.plan, pack(sample), usable

    return jax.vmap(one)(memory, obs, decision, shift)
