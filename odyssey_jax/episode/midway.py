"""Episodes that begin anywhere along the logged drive.

The warm-up is moved there. The ego is put on the log 1.5 s earlier, every section that the logged ego had
opened by then is as old as it was in the log, and the ego follows the log up to the wanted tick. Ticks keep
the log's numbers, so the time limit stays where it is, and a start costs 15 ticks wherever it lies.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from odyssey_jax.ego.arcs import PLAN_DT
from odyssey_jax.episode.tick import as_traffic, first_ego, initial_state, next_state
from odyssey_jax.geometry.frames import norm, ratio, wrap
from odyssey_jax.geometry.segments import Segments, nearest
from odyssey_jax.inputs.input import masked_rows, seen_from
from odyssey_jax.inputs.observation import check_inputs
from odyssey_jax.loops import select
from odyssey_jax.rules import DT, WARMUP_TICKS, Rules
from odyssey_jax.world.bodies import Ego
from odyssey_jax.world.interfaces import Plan, Traffic
from odyssey_jax.world.state import NEVER, Arrival, End, State
from odyssey_jax.world.tables import Log, World
from odyssey_jax.xla import single_precision, stored

_PLAN_TICKS = round(PLAN_DT / DT) * np.arange(1, 9)
_SAME_PASS_M, _SAME_PASS_SHARE = 30.0, 0.05  # by which a place's arcs along the log and the route may differ
_CREEPING_MPS = 1.0  # slower than this, a log's headings say little of its steering


def reset_at(
    world: World,
    rules: Rules,
    tick: Int[Array, ""] | int,
    *,
    traffic: str | Traffic = "nr",
    inputs: tuple[str, ...] = ("route",),
) -> State:
    """The State at a tick of the log, as if the ego had followed the log up to there.

    Up to tick 15, the end of the warm-up, that is just the State which `reset` and `step` reach. A tick
    outside the log is moved to its nearest end.

    >>> import odyssey_jax as oj
    >>> from odyssey_jax.generate.procedural import procedural_scene
    >>> world, rules = oj.prepare(procedural_scene(0, rows=100, live_actors=2)), oj.Rules.official()
    >>> state = oj.reset_at(world, rules, 60)
    >>> int(state.tick), bool(0 < state.progress < 1)
    (60, True)
    """
    return _reset_at(world, rules, jnp.asarray(tick, jnp.int32), as_traffic(traffic), check_inputs(inputs))


@single_precision
@functools.partial(jax.jit, static_argnames="inputs")
def _reset_at(
    world: World, rules: Rules, tick: Int[Array, ""], model: Traffic, inputs: tuple[str, ...]
) -> State:
    tick = jnp.clip(tick, 0, world.log.rows - 1)
    state = placed(world, rules, model, inputs, tick)
    return drive_until(world, state, rules, tick, functools.partial(logged_plan, world.log))


def start_tick(world: World, rules: Rules, share: Float[Array, ""]) -> Int[Array, ""]:
    """For a `share` from 0 to 1, a tick from the end of the warm-up to 30 m before the end of the log.

    One at which the log is running into a scripted actor is moved back to 5 s before that.
    """
    log = world.log
    rows = jnp.sum((jnp.arange(len(log.near)) < log.rows) & (log.near[:][:, 1] < log.rows - 1))
    if rules.episode.max_steps is not None:
        rows = jnp.minimum(rows, rules.episode.max_steps)
    tick = WARMUP_TICKS + (share * jnp.maximum(rows - 1 - WARMUP_TICKS, 0)).astype(jnp.int32)
    if world.scripts is None:
        return tick
    has_any = world.scripts.track[0] >= 0  # a scene without any has only padding
    return jnp.where(has_any, jnp.maximum(world.scripts.start_row[tick], WARMUP_TICKS), tick)


def placed(
    world: World, rules: Rules, model: Traffic, inputs: tuple[str, ...], tick: Int[Array, ""]
) -> State:
    """The State from which `logged_plan` leads to the start at `tick`."""
    world.check(rules)
    row = jnp.maximum(tick - WARMUP_TICKS, 0)
    # The controller holds no plan yet, so it must take the first.
    row -= jnp.maximum(row - WARMUP_TICKS, 0) % rules.episode.replan_ticks
    ego = stored(select(row > 0, _logged_ego(world.log, row, rules), first_ego(world, rules)))
    sections, route = world.sections, world.route
    passed = jnp.isfinite(sections.opening_arc[:]) & (sections.opening_row[:] < row)
    opened = jnp.where(passed, sections.opening_row[:] + 1, NEVER)
    state = initial_state(world, rules, model, inputs, row, ego, opened)

    # A route may pass one place twice, so the search keeps near the share that the log has driven.
    driven_m, all_m = _driven_m(world.log, row), _driven_m(world.log, world.log.rows - 1)
    finish, expected = Segments(*route.finish[:]), route.finish_length * ratio(driven_m, all_m)
    slack = _SAME_PASS_M + _SAME_PASS_SHARE * route.finish_length
    near = (finish.arc <= expected + slack) & (finish.arc + finish.length >= expected - slack)
    found, scored = nearest(route.finish, ego.xy, near), row > WARMUP_TICKS
    route_arc = jnp.where(scored & route.trusted, route.span[0] + found.arc, state.guidance.route_arc)
    return state.replace(
        arrival=select(scored, Arrival(found.segment, ratio(found.arc, route.finish_length)), state.arrival),
        guidance=state.guidance.replace(route_arc=route_arc),
        tally=state.tally.replace(driven_m=driven_m),
    )


def logged_plan(log: Log, state: State) -> Plan:
    """The log's next 4 s, as seen from its own pose on this tick. Past its end, it stands."""
    now = Ego.at(log.poses[:, jnp.minimum(state.tick, log.rows - 1)])
    rows = stored(jnp.minimum(state.tick + _PLAN_TICKS, log.rows - 1))
    poses = seen_from(now, *(log.poses[field, rows] for field in range(3)))
    return masked_rows(jnp.ones(len(rows), bool), *poses)


def drive_until(
    world: World, state: State, rules: Rules, tick: Int[Array, ""], plan: Callable[[State], Plan]
) -> State:
    """Step up to a tick or to the episode's end, with plans whose poses are `PLAN_DT` apart."""

    def step(state: State) -> State:
        after, failed = next_state(world, state, stored(plan(state)), rules, PLAN_DT)
        return after.replace(
            end=jnp.where(failed, End.MODEL_FAIL, after.end), tick=jnp.where(failed, state.tick, after.tick)
        )

    return lax.while_loop(lambda state: ~state.done & (state.tick < tick), step, state)


def _logged_ego(log: Log, row: Int[Array, ""], rules: Rules) -> Ego:
    """With the acceleration and the steering that the log has over the next half second."""
    later = jnp.minimum(row + _PLAN_TICKS[0], log.rows - 1)
    pose, speed, seconds = log.poses[:, row], log.speed[row], DT * jnp.maximum(later - row, 1)
    yaw_rate = wrap(log.poses[2, later] - pose[2]) / seconds
    mean_speed = jnp.maximum((speed + log.speed[later]) / 2, _CREEPING_MPS)
    steer = jnp.arctan(rules.vehicle.wheelbase_m * yaw_rate / mean_speed)
    return Ego.at(
        pose, speed=speed, accel=(log.speed[later] - speed) / seconds, steer=steer, yaw_rate=yaw_rate
    )


def _driven_m(log: Log, row: Int[Array, ""]) -> Float[Array, ""]:
    """By the log, from the end of the warm-up to a row."""
    x, y, _ = log.poses[:]
    step = jnp.arange(len(x) - 1)
    return jnp.sum(jnp.where((step >= WARMUP_TICKS) & (step < row), norm(jnp.diff(x), jnp.diff(y)), 0.0))
