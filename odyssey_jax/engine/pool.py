"""Episodes in lockstep, driven by one Policy. A finished one makes room for the next."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from odyssey_jax import xla
from odyssey_jax.engine.bank import SceneTables
from odyssey_jax.engine.camera_policy import CameraPolicy
from odyssey_jax.engine.camera_views import CameraViews
from odyssey_jax.engine.failures import ABORTED, Failure
from odyssey_jax.engine.host_planner import HostPlanner, HostPolicy
from odyssey_jax.engine.note_log import KeptNotes
from odyssey_jax.engine.policy import Episode, JaxPolicy, Policy, Request
from odyssey_jax.engine.recorder import Recorder
from odyssey_jax.engine.sensor import Sensor, cameras_of
from odyssey_jax.engine.simulator import Simulator
from odyssey_jax.engine.tap import Exchange, TappedPolicy
from odyssey_jax.episode.planner import Planner
from odyssey_jax.errors import InputError
from odyssey_jax.rules import Rules
from odyssey_jax.scoring.score import Score
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.overflow import TOO_LARGE, retry_overflows
from odyssey_jax.world.state import End, Trace

TICKS_AT_ONCE = 16  # that are queued between looks at who has ended, if the Policy is on the device
_NARROWER = {"large": 4, "huge": 16}  # these classes take about so many times the memory of a standard one


@dataclass(eq=False, kw_only=True)
class EpisodeSpec(Episode):
    """An episode to drive."""

    tables: SceneTables
    react: str  # the name of its traffic
    rules: Rules  # those of one run may differ in their leaves
    start: float | None = None  # as in `Simulator.place`
    parameters: np.ndarray | None = None  # of the scene's scripts, as `Simulator.place` takes them


class Driven(NamedTuple):
    """An episode that has ended, on the host."""

    trace: Trace
    score: Score
    size: str  # the class that held it
    notes: KeptNotes | None = None
    views: CameraViews | None = None


Spec = TypeVar("Spec", bound=EpisodeSpec)
Outcome = Driven | Failure


class Pool(Generic[Spec]):
    """The width is fixed and idle rows are padding, so a result does not depend on the other episodes."""

    def __init__(self, policy: Policy, size: str, rules: Rules, traffic: Traffic, width: int) -> None:
        self._policy, self._memory, self._size = policy, policy.begin(width), size
        self._world = Simulator(size, rules, traffic, width, inputs=policy.inputs, extras=policy.extras)
        self._specs: list[Spec | None] = [None] * width
        self._waiting: deque[Spec] = deque()
        self._recorder = Recorder(width)

    def add(self, spec: Spec) -> Iterator[tuple[Spec, str, Outcome | None]]:
        """Start an episode, stepping the others until there is room.

        Gives those that end meanwhile, with the size class, and None for the outcome of one that overflows.
        """
        self._waiting.append(spec)
        yield from self._fill()
        while self._waiting:
            yield from self._advance()

    def drain(self) -> Iterator[tuple[Spec, str, Outcome | None]]:
        """Step until every episode has ended."""
        while any(self._specs):
            yield from self._advance()

    def close(self) -> None:
        """Release what the Policy holds for this pool."""
        self._policy.end(self._memory)

    def _fill(self) -> Iterator[tuple[Spec, str, Failure]]:
        width = len(self._specs)
        while self._waiting and width - self._specs.count(None) < self._policy.most_episodes(
            self._memory, width
        ):
            spec, row = self._waiting.popleft(), self._specs.index(None)
            try:
                self._world.place(row, spec.tables, spec.rules, start=spec.start, parameters=spec.parameters)
            except InputError as error:
                yield spec, self._size, Failure("input_missing", str(error))
            else:
                self._specs[row], spec.failure = spec, None
                self._recorder.begin(row)

    def _advance(self) -> Iterator[tuple[Spec, str, Outcome | None]]:
        """Step until enough episodes have ended to be scored together, and refill their rows."""
        world, policy, taken = self._world, self._policy, np.array(self._specs, bool)
        first: np.ndarray | None = fresh if (fresh := world.start()).any() else None
        running, enough = taken, min(world.group, taken.sum())
        while (taken & ~running).sum() < enough:
            episodes = [
                spec if runs else None for spec, runs in zip(self._specs, running.tolist(), strict=True)
            ]
            for _ in range(1 if policy.on_host else TICKS_AT_ONCE):
                request = Request(world.view, episodes, first, recorder=self._recorder)
                world.step(policy.plan(self._memory, request), policy.plan_dt)
                first, self._recorder.clock = None, self._recorder.clock + 1
            running = (ends := world.ends()) == End.RUNNING

        ended = {row: spec for row, spec in enumerate(self._specs) if spec and not running[row]}
        scored = [
            row for row, spec in ended.items() if ends[row] != End.OVERFLOW and spec.failure is not ABORTED
        ]
        outcomes = dict(zip(scored, world.score(scored), strict=True))
        for row, spec in ended.items():
            self._specs[row] = None
            planned = int(outcomes[row][0].steps + (ends[row] == End.MODEL_FAIL)) if row in outcomes else 0
            kept = self._recorder.end(row, planned)
            if spec.failure is ABORTED:
                self._waiting.append(spec)
            else:
                yield spec, self._size, Driven(*outcomes[row], self._size, *kept) if row in outcomes else None
        yield from self._fill()


def policy_for(
    planner: Planner | HostPlanner,
    sensor: Sensor | None = None,
    *,
    whole_plans: bool = False,
    listen: Callable[[Exchange], None] | None = None,
) -> Policy:
    """The Policy of any planner. `listen` is shown its inputs and plans on every tick."""
    policy: Policy = (
        HostPolicy(planner)
        if isinstance(planner, HostPlanner)
        else JaxPolicy(planner, whole_plans=whole_plans)
    )
    policy = policy if listen is None else TappedPolicy(policy, listen)
    return policy if sensor is None else CameraPolicy(policy, sensor, cameras_of(planner))


def default_width(planner: Planner | HostPlanner) -> int:
    """A CPU is fastest while its episodes fit in the cache. An accelerator needs many to be busy."""
    if "cameras" in planner.inputs:
        return 8  # a reconstructed scene takes gigabytes
    if isinstance(planner, HostPlanner):
        return 32  # the planner's own batch, which must fit beside the world
    return 16 if xla.for_cpu() else 256


def rows_of(width: int, size: str) -> int:
    """Of a pool for one size class, in a run of this width."""
    return -(-width // _NARROWER.get(size, 1))


def drive(
    policy: Policy, specs: Iterable[Spec], traffic: Mapping[str, Traffic], width: int
) -> Iterator[tuple[Spec, Outcome]]:
    """Each spec's outcome as it ends, from a pool for each size class and kind of traffic.

    Scenes with scripted actors have pools of their own, so that the others do not pay for them.
    """

    def run(sized: Iterable[tuple[Spec, str]]) -> Iterator[tuple[Spec, str, Outcome | None]]:
        pools: dict[tuple[str, str, bool], Pool[Spec]] = {}
        with contextlib.ExitStack() as stack:
            for spec, size in sized:
                if (key := (spec.react, size, spec.tables.scripted)) not in pools:
                    pool = Pool[Spec](policy, size, spec.rules, traffic[spec.react], rows_of(width, size))
                    pools[key] = stack.enter_context(contextlib.closing(pool))
                yield from pools[key].add(spec)
            for pool in pools.values():
                yield from pool.drain()

    for spec, outcome in retry_overflows(((spec, spec.tables.size) for spec in specs), run):
        yield spec, outcome or Failure("infra_fail", TOO_LARGE)
