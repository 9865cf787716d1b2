"""A pool that stops on every tick to ask a HostPlanner."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from odyssey_jax.episode.rollout import frame_of
from odyssey_jax.episode.tick import check_plan
from odyssey_jax.errors import InputError
from odyssey_jax.loops import take
from odyssey_jax.metrics.score import Score
from odyssey_jax.rules import Rules
from odyssey_jax.runner.host_planner import Batch, HostPlanner, Truth
from odyssey_jax.runner.pool import Pool, Rows, step_all
from odyssey_jax.runner.records import Failure, sketch
from odyssey_jax.scene.types import Scene
from odyssey_jax.sim import sections
from odyssey_jax.sim.observation import observe, without_cameras
from odyssey_jax.world.interfaces import Observation, Planner, Traffic
from odyssey_jax.world.state import State, Trace
from odyssey_jax.world.tables import World

Mask = Bool[np.ndarray, " width"]
Plans = Float[np.ndarray, "width poses 3"]

# How PyTorch, CUDA and XLA say it, often in a plain RuntimeError.
_NO_MEMORY = re.compile("OutOfMemoryError|out of memory|can't allocate memory|RESOURCE_EXHAUSTED")


class Passenger(Protocol):
    """The ticket of a HostPool, on which it notes why the planner failed."""

    scene: Scene | None
    failure: Failure | None

    @property
    def name(self) -> str:
        """The id of the episode."""


Ticket = TypeVar("Ticket", bound=Passenger)


class _StandIn(Planner):
    """What the device knows of a HostPlanner. Its memory is the episode's seed."""

    inputs: tuple[str, ...] = struct.field(pytree_node=False)  # type: ignore[misc]
    plan_dt: float = struct.field(pytree_node=False)  # type: ignore[misc]
    privileged: bool = struct.field(pytree_node=False)

    def init(self, key: PRNGKeyArray) -> UInt32[Array, ""]:
        return jax.random.bits(key, dtype=jnp.uint32)


class _View(NamedTuple):
    obs: Observation
    truth: Truth | None
    status: UInt32[Array, "3 width"]  # running, tick and seed, in one array to make one transfer


class HostPool(Pool[Ticket]):
    """The rows, the step and the scoring are those of any Pool."""

    def __init__(self, planner: HostPlanner, rules: Rules, traffic: Traffic, width: int) -> None:
        stand_in = _StandIn(
            inputs=without_cameras(planner.inputs),
            plan_dt=float(planner.plan_dt),
            privileged=bool(planner._privileged),
        )
        super().__init__(stand_in, rules, traffic, width)
        self._planner, self._memory = planner, planner.init(width)
        self._shape = (width, round(4 / planner.plan_dt), 3)  # of the last plans, for a tick that has none

    def _advance(self) -> Iterator[tuple[Ticket, Trace, Score]]:
        """Step until an episode ends."""
        assert self._device is not None
        (stand_in, rules, _), (worlds, rows) = self._setup, self._device
        taken = np.array([ticket is not None for ticket in self._tickets])
        view = _look(stand_in, rules, worlds, rows)
        while (running := np.asarray(view.status)[0] > 0)[taken].all():
            rows, view = _tick(stand_in, rules, worlds, rows, self._plans(view, running))
            self._device = worlds, rows
        yield from self._finish(np.flatnonzero(taken & ~running))

    def _plans(self, view: _View, active: Mask) -> Plans:
        """Every row's plan. That of a row which failed is NaN, which ends its episode."""
        failures: dict[int, Failure] = {}
        answer = self._ask(view, active)
        if isinstance(answer, Exception):
            failures = self._culprits(view, active, answer)
            active = active & ~np.isin(np.arange(len(active)), list(failures))
            answer = self._ask(_narrowed(view, active), active) if active.any() else answer
        if isinstance(answer, Exception):
            failures |= dict.fromkeys(np.flatnonzero(active).tolist(), _blamed(answer))
            plans = np.zeros(self._shape, np.float32)
        else:
            self._memory, plans, reported = answer
            self._shape, failures = plans.shape, failures | reported
        for row, failure in failures.items():
            ticket = self._tickets[row]
            assert ticket is not None
            ticket.failure, plans[row] = failure, np.nan
        return plans

    def _culprits(self, view: _View, suspects: Mask, error: Exception) -> dict[int, Failure]:
        """The rows that raise on their own, found by halving those that raised together."""
        rows = np.flatnonzero(suspects)
        if len(rows) == 1:
            return {int(rows[0]): _blamed(error)}
        found: dict[int, Failure] = {}
        for half in np.array_split(rows, 2):
            active = np.isin(np.arange(len(suspects)), half)
            if isinstance(answer := self._ask(_narrowed(view, active), active), Exception):
                found |= self._culprits(view, active, answer)
        return found

    def _ask(self, view: _View, active: Mask) -> tuple[Any, Plans, dict[int, Failure]] | Exception:
        _, tick, seed = np.asarray(view.status)
        tickets = [
            ticket if used else None for ticket, used in zip(self._tickets, active.tolist(), strict=True)
        ]
        batch = Batch(
            obs=view.obs,
            episode=tuple(ticket.name if ticket else "" for ticket in tickets),
            first=active & (tick == 0),
            active=active.copy(),
            seed=seed.copy(),
            _truth=view.truth,
            _scenes=[ticket.scene if ticket else None for ticket in tickets],
        )
        try:
            answer = self._planner.plan(self._memory, batch)
            if not isinstance(answer, tuple) or len(answer) != 2:
                raise TypeError(f"plan returns (memory, plans), not a {type(answer).__name__}")
            return answer[0], _checked(answer[1], len(active), self._planner.plan_dt), batch._failures
        except InputError:  # the planner cannot be used at all
            raise
        except Exception as error:
            return error


def _checked(plans: Any, width: int, plan_dt: float) -> Plans:
    """A copy on the host. Plans are small, and the planner's device need not be the world's."""
    if hasattr(plans, "detach"):  # PyTorch exports no tensor that requires grad, and NumPy has no bfloat16
        plans = plans.detach().float()
    foreign = hasattr(plans, "__dlpack__") and not isinstance(plans, np.ndarray | jax.Array)
    plans = np.array(np.from_dlpack(plans, device="cpu") if foreign else plans, np.float32)
    if plans.ndim != 3 or len(plans) != width:
        raise ValueError(f"the plans must have the shape ({width}, poses, 3), not {plans.shape}")
    if problem := _unusable(plans.shape[1:], plan_dt):
        raise ValueError(problem)
    return plans


@functools.cache
def _unusable(shape: tuple[int, ...], plan_dt: float) -> str:
    try:
        check_plan(np.zeros(shape), plan_dt)
    except InputError as error:
        return str(error)
    return ""


def _blamed(error: Exception) -> Failure:
    """Running out of memory is the machine's failure. Any other exception is the planner's."""
    machine = isinstance(error, MemoryError) or _NO_MEMORY.search(f"{type(error).__name__}: {error}")
    return Failure.of("infra_fail" if machine else "model_fail", error)


@jax.jit
def _look(stand_in: _StandIn, rules: Rules, worlds: World, rows: Rows) -> _View:
    state, seed = rows.loop
    obs, truth = jax.vmap(observe, (0, 0, None))(worlds, state, rules), None
    if stand_in.privileged:
        truth = Truth(
            state.ego, state.actors, jax.vmap(sections.lights)(worlds, state.tick[:, None] - state.opened)
        )
    status = jnp.stack([values.astype(jnp.uint32) for values in (~state.done, state.tick, seed)])
    return _narrowed(_View(obs, truth, status), ~state.done)


@jax.jit
def _narrowed(view: _View, active: Bool[Array, " width"]) -> _View:
    """Fill the other rows from an active one, so that a planner which ignores `active` sees no stale row."""
    source: Int[Array, " width"] = jnp.where(active, jnp.arange(len(active)), jnp.argmax(active))
    return view._replace(obs=take(view.obs, source))


@functools.partial(jax.jit, donate_argnums=3)
def _tick(stand_in: _StandIn, rules: Rules, worlds: World, rows: Rows, plans: Array) -> tuple[Rows, _View]:
    def record(row: Rows, after: State, plan: Array) -> Rows:
        before, frames = row.loop.state, row.frames
        for state in before, after:  # no tick comes before the first, and none after the last
            write = functools.partial(lax.dynamic_update_index_in_dim, index=state.tick, axis=0)
            frames = jax.tree.map(write, frames, frame_of(state))
        plans = lax.dynamic_update_index_in_dim(row.plans, sketch(plan), before.tick, 0)
        return row._replace(loop=row.loop._replace(state=after), frames=frames, plans=plans)

    rows = jax.vmap(record)(rows, step_all(worlds, rows.loop.state, plans, rules, stand_in.plan_dt), plans)
    return rows, _look(stand_in, rules, worlds, rows)
