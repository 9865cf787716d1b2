"""Variants of a hazard, driven from the last moment at which they are all the same episode.

The planner first drives its `Approach`, and the world and its own memory are saved on the way. A variant goes
on from the last save before its trigger, so each of its ticks is that of its whole episode. It starts at tick
0 instead if the planner's memory cannot be saved, or if its actor waits in another place.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.analysis.avoidance import Approach, Variants
from odyssey_jax.analysis.variants import Case, Met
from odyssey_jax.engine.failures import ABORTED
from odyssey_jax.engine.packing import Packed
from odyssey_jax.engine.policy import JaxPolicy, Policy, Request
from odyssey_jax.engine.pool import rows_of
from odyssey_jax.engine.rows import Carried, Rows
from odyssey_jax.engine.simulator import Simulator
from odyssey_jax.errors import InputError
from odyssey_jax.loops import take
from odyssey_jax.rules import DT, EGO_LENGTH_M
from odyssey_jax.scene.script import NEVER_S, Parameters
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.overflow import TOO_LARGE
from odyssey_jax.world.sizes import SIZE_CLASSES
from odyssey_jax.world.state import End
from odyssey_jax.xla import single_precision

AFTER_TICKS = 80  # for which an approach goes on, once the ego's front is at the meeting place
_SAVE_TICKS = 5
_LOOK_TICKS = 10  # between the looks for a collision in a hurried batch
_TOGETHER = 16  # approaches, whose saves are all held at once
_SLACK_M = 0.01  # far more than the host's and the device's margins differ
_OUT_OF_REACH = dict.fromkeys(("trigger_s", "trigger_m"), np.array([-1e9]))

_log = logging.getLogger(__name__)

T = TypeVar("T")
C = TypeVar("C", bound=Case)


class _Save(NamedTuple):
    world: Rows
    planner: Any


class _TooSmallError(Exception):
    """An episode has outgrown the size class."""


class Forks:
    """Rows that step in lockstep, for a few cases of one kind of traffic."""

    def __init__(self, policy: Policy, cases: Sequence[Case], traffic: Traffic, width: int) -> None:
        self._policy, self._cases, self._traffic, self._width = policy, cases, traffic, width
        self._size, self._ready = cases[0].tables.size, False
        self._memory: Any = None
        self._approaches: dict[Case, Approach] = {}
        self._saves: list[_Save] = []  # of the ticks 5, 10 and so on, with a row for each case

    def approach(self, case: Case) -> Approach:
        """It ends with the episode, or `AFTER_TICKS` past the meeting place."""
        return self._sized(lambda: self._approaches[case])

    def drive(
        self,
        case: Case,
        variants: Variants,
        ticks: int | Int[np.ndarray, " variants"],
        *,
        hurried: bool = False,
    ) -> list[Met]:
        """Each variant so many ticks after its trigger, or at the end of its episode.

        A `hurried` batch ends soon after its first collision, and an actor that waits in another place jumps
        there just before its trigger.
        """
        return self._sized(
            lambda: self._drive(case, variants, np.broadcast_to(ticks, len(variants)), hurried)
        )

    def close(self) -> None:
        """Release what the Policy holds."""
        if self._memory is not None:
            self._policy.end(self._memory)
        self._memory, self._ready, self._saves = None, False, []

    def _sized(self, work: Callable[[], T]) -> T:
        for size in SIZE_CLASSES[SIZE_CLASSES.index(self._size) :]:
            try:
                if not self._ready:
                    self._begin(size)
                return work()
            except _TooSmallError:
                self.close()
        raise InputError(f"{self._cases[0].name}, or a scene beside it: {TOO_LARGE}")

    def _begin(self, size: str) -> None:
        policy, rules, self._size = self._policy, self._cases[0].rules, size
        width = max(rows_of(self._width, size), len(self._cases))
        self._world = Simulator(size, rules, self._traffic, width, inputs=policy.inputs, extras=policy.extras)
        self._memory = policy.begin(width)
        self._approaches = dict(self._in_turns(self._cases, self._approach))
        self._ready = True

    def _in_turns(self, items: Sequence[Any], run: Callable[[Sequence], Iterable[T]]) -> list[T]:
        """A host planner that has raised may want its episodes again, and fewer at a time."""
        done: list[T] = []
        while len(done) < len(items):
            count = self._policy.most_episodes(self._memory, self._world.width)
            done += run(items[len(done) : len(done) + count])
        return done

    def _approach(self, cases: Sequence[Case]) -> list[tuple[Case, Approach]]:
        episodes = [case.varied(case.variants(_OUT_OF_REACH)[0]) for case in cases]
        slots = np.resize([case.slot for case in cases], self._world.width)
        first: np.ndarray | None = self._start(episodes)
        meet_m, rows = np.array([case.scripts.meet_m[case.slot] for case in cases]), np.arange(len(cases))
        seen, last = [_seen(self._world.rows.carried, slots)], np.full(len(cases), np.inf)
        while (running := last >= len(seen)).any():
            self._world.stop(rows[~running])
            for _ in range(_SAVE_TICKS):
                self._step(episodes, running, first)
                seen.append(_seen(self._world.rows.carried, slots))
                first = None
            if self._aborted(episodes):
                return []
            end, tick = np.asarray(self._world.rows.status)[rows].T
            there = np.asarray(seen[-1])[4, rows] + EGO_LENGTH_M / 2 >= meet_m
            last = np.minimum(
                last, np.where(end != End.RUNNING, tick, np.where(there, tick + AFTER_TICKS, np.inf))
            )
            if isinstance(self._policy, JaxPolicy):
                self._saves.append(_Save(self._world.saved(rows), _taken(self._memory.rows, rows)))
        for row in np.flatnonzero(self._world.ends()[rows] == End.MODEL_FAIL).tolist():
            why = failure.reason if (failure := episodes[row].failure) else "its plan is not finite"
            _log.warning("%s: the planner fails even without the hazard: %s", cases[row].name, why)
        x, y, heading, speed, ego_m, margin_m = np.transpose(jax.device_get(seen), (1, 2, 0))[:, rows]
        columns = x, y, heading, speed, (meet_m[:, None] - ego_m).astype(np.float32), margin_m == 0
        return [
            (case, Approach(*(column[row, : int(last[row]) + 1] for column in columns)))
            for row, case in enumerate(cases)
        ]

    def _drive(
        self, case: Case, variants: Variants, ticks: Int[np.ndarray, " variants"], hurried: bool
    ) -> list[Met]:
        # The tick before a trigger is driven too, since the trigger's time is interpolated from its margin.
        latest = (self._approaches[case].trigger_ticks(variants, _SLACK_M) - 2) // _SAVE_TICKS
        saves = np.clip(latest, 0, len(self._saves)) * (begins_alike(case, variants) | hurried)

        def run(chosen: Sequence[int]) -> list[Met]:
            episodes = [case.varied(variants[index]) for index in chosen]
            if saves[chosen[0]]:
                first = self._fork(case, variants[chosen], saves[chosen])
            else:
                first = self._start(episodes)
            return self._window(episodes, first, ticks[chosen], hurried)

        found: dict[int, Met] = {}
        for indices in np.flatnonzero(saves == 0).tolist(), np.flatnonzero(saves).tolist():
            found |= zip(indices, self._in_turns(indices, run), strict=True)
        return [found[index] for index in range(len(variants))]

    def _start(self, episodes: Sequence[Case]) -> Bool[np.ndarray, " rows"]:
        for row, one in enumerate(episodes):
            self._world.place(row, one.tables, one.rules, parameters=one.parameters)
        return self._world.start()

    def _fork(
        self, case: Case, variants: Variants, saves: Int[np.ndarray, " variants"]
    ) -> Bool[np.ndarray, " rows"]:
        row, width = self._cases.index(case), self._world.width
        chosen = [self._saves[save - 1] for save in np.resize(saves, width)]
        rows = jax.tree.map(
            lambda *parts: np.stack([part[row] for part in parts]), *(one.world for one in chosen)
        )
        places = self._parameter_words[:, case.slot]
        rows.carried.words[: len(variants), places] = np.ascontiguousarray(variants).view(np.uint32)
        self._world.resume(rows)
        self._memory.rows = _stacked([one.planner for one in chosen], row)
        return np.zeros(width, bool)

    @property
    def _parameter_words(self) -> Int[np.ndarray, "14 scripts"]:
        carried = self._world.rows.carried
        return _parameter_words(carried.tree, carried.leaves, carried.words.shape[1])

    def _window(
        self, episodes: Sequence[Case], first: Any, ticks: Int[np.ndarray, " _"], hurried: bool
    ) -> list[Met]:
        found: dict[int, Met] = {}
        running, case = np.ones(len(episodes), bool), episodes[0]
        while True:
            end, tick = np.asarray(self._world.rows.status)[: len(episodes)].T
            met = jax.device_get(_met(self._world.rows.carried, case.slot, case.track))
            met = take(met, slice(len(episodes)))._replace(end=end)
            begun = np.where(met.started_s < NEVER_S, np.ceil(met.started_s / DT - 1e-3).astype(int), tick)
            left = (begun + ticks - tick) * (end == End.RUNNING) * (not (hurried and met.charged.any()))
            ended = np.flatnonzero(running & (left <= 0)).tolist()
            found |= {row: Met(*(part[row] for part in met)) for row in ended}
            if not (running := running & (left > 0)).any():
                return [found[row] for row in range(len(episodes))]
            self._world.stop(np.setdiff1d(np.arange(self._world.width), np.flatnonzero(running)))
            count = left[running].min()
            for _ in range(min(count, _LOOK_TICKS) if hurried else count):
                self._step(episodes, running, first)
                first = None
            if self._aborted(episodes):
                return []

    def _step(self, episodes: Sequence[Case], running: Bool[np.ndarray, " _"], first: Any) -> None:
        policy, world = self._policy, self._world
        if policy.on_host:
            running = running & (world.ends()[: len(running)] == End.RUNNING)
            world.stop(np.setdiff1d(np.arange(world.width), np.flatnonzero(running)))
        if running.any():
            asked = [one if runs else None for one, runs in zip(episodes, running.tolist(), strict=True)]
            request = Request(world.view, asked + [None] * (world.width - len(asked)), first)
            world.step(policy.plan(self._memory, request), policy.plan_dt)

    def _aborted(self, episodes: Sequence[Case]) -> bool:
        if any(one.failure is ABORTED for one in episodes):
            return True
        for one in episodes:
            one.check()
        if End.OVERFLOW in self._world.ends()[: len(episodes)]:
            raise _TooSmallError
        return False


def forked(
    policy: Policy, cases: Iterable[C], traffic: Mapping[str, Traffic], width: int
) -> Iterator[tuple[C, Forks]]:
    """Each case, in any order, with rows that serve it until the next is asked for."""

    def served(group: list[C]) -> Iterator[tuple[C, Forks]]:
        with contextlib.closing(Forks(policy, group, traffic[group[0].react], width)) as forks:
            yield from ((case, forks) for case in group)

    groups: dict[tuple[str, str], list[C]] = {}
    for case in cases:
        groups.setdefault(key := (case.react, case.tables.size), []).append(case)
        if len(groups[key]) == min(rows_of(width, case.tables.size), _TOGETHER):
            yield from served(groups.pop(key))
    for group in groups.values():
        yield from served(group)


def begins_alike(case: Case, variants: Variants) -> Bool[np.ndarray, " variants"]:
    """Whether each is like the scene's own actor until its trigger."""
    own, given = Parameters(*case.variants({}).T), Parameters(*variants.T)
    back_m = given.speed_mps * given.arrival_s, own.speed_mps * own.arrival_s
    return ~case.scripts.waits[case.slot] | ((given.left_m == own.left_m) & np.equal(*back_m))


@functools.lru_cache(maxsize=8)
def _parameter_words(tree: Any, leaves: Any, count: int) -> Int[np.ndarray, "14 scripts"]:
    """Where the scripts' parameters lie among a row's words."""
    numbered = Packed[Any](np.arange(count, dtype=np.uint32), tree, leaves)  # type: ignore[arg-type]
    return numbered.unpacked().state.scripts.parameters.view(np.uint32)


@single_precision
@jax.jit
def _seen(carried: Packed[Carried], slots: Int[Array, " rows"]) -> Float[Array, "6 rows"]:
    ego, scripts = (state := carried.unpacked().state).ego, state.scripts
    assert scripts is not None
    margin_m = scripts.margin_m[jnp.arange(len(slots)), slots]
    return jnp.stack([ego.box.x, ego.box.y, ego.heading, ego.center_speed, scripts.ego_m, margin_m])


@single_precision
@jax.jit
def _met(carried: Packed[Carried], slot: int, track: int) -> Met:
    return Met.of(carried.unpacked().state, slot, track)


_taken = jax.jit(take)


@jax.jit
def _stacked(memories: Sequence[Any], row: int) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack([leaf[row] for leaf in leaves]), *memories)
