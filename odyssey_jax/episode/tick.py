"""Starting an episode, and one tick of it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from odyssey_jax.ego import bicycle, control
from odyssey_jax.episode import termination
from odyssey_jax.errors import InputError
from odyssey_jax.inputs import observation, route
from odyssey_jax.loops import select
from odyssey_jax.rules import DT, WARMUP_TICKS, Rules
from odyssey_jax.scoring.hazards import encountered
from odyssey_jax.scoring.score import first_tally, next_tally, overflows
from odyssey_jax.traffic import scripted, sections
from odyssey_jax.traffic.reactive.traffic import Reactive
from odyssey_jax.traffic.replay import Replay
from odyssey_jax.world.bodies import Actors, Ego
from odyssey_jax.world.interfaces import Moment, Plan, Traffic
from odyssey_jax.world.start import Start
from odyssey_jax.world.state import NEVER, Arrival, End, Guidance, HeldPlan, State
from odyssey_jax.world.tables import World
from odyssey_jax.xla import single_precision, stored

TRAFFIC: dict[str, Callable[[], Traffic]] = {"nr": Replay, "r": Reactive}
ABSURD_MPS = 1000.0  # a plan that drives the ego this fast is as good as infinite
PLAN_SPAN_S = 0.3, 20.0  # the fits need two intervals, and their cost grows with the square of the span


def reset(
    world: World, rules: Rules, *, traffic: str | Traffic = "nr", inputs: tuple[str, ...] = ("route",)
) -> State:
    """The State at tick 0. `inputs` are those that `observe` will give.

    >>> import odyssey_jax as oj
    >>> from odyssey_jax.generate.procedural import procedural_scene
    >>> world, rules = oj.prepare(procedural_scene(0, rows=100, live_actors=2)), oj.Rules.official()
    >>> state = oj.reset(world, rules)
    >>> int(state.tick), bool(state.done)
    (0, False)
    """
    return _first_state(world, rules, as_traffic(traffic), observation.check_inputs(inputs))


def first_state(world: World, rules: Rules, model: Traffic, inputs: tuple[str, ...]) -> State:
    """`reset`, with checked arguments."""
    world.check(rules)
    closed = jnp.full(world.capacity("sections"), NEVER, jnp.int32)
    return initial_state(world, rules, model, inputs, jnp.int32(0), first_ego(world, rules), closed)


def initial_state(
    world: World,
    rules: Rules,
    model: Traffic,
    inputs: tuple[str, ...],
    tick: Int[Array, ""],
    ego: Ego,
    opened: Int[Array, " sections"],
) -> State:
    """An episode that has no past but the openings of its sections. `midway.py` begins one after tick 0."""
    if getattr(model, "opens_at_reset", False):
        opened = sections.open_sections(world.sections, opened, ego, tick)
    now = _moment(world, tick, opened, ego, ego)
    scripts, now = scripted.advance_scripts(world, scripted.first_scripts(world, tick), now)
    memory, actors = model.init(world, rules, now)
    actors = _all_actors(world, model, actors, now)
    return State(
        tick=tick,
        end=jnp.int32(End.RUNNING),
        ego=ego,
        history=jnp.tile(observation.history_row(ego), (observation.HISTORY_TICKS, 1)),
        opened=opened,
        guidance=Guidance(route.start_on_route(world.route, ego), tick),
        arrival=Arrival(jnp.int32(0), jnp.float32(0)),
        traffic=model,
        traffic_memory=memory,
        actors=actors,
        tally=first_tally(world),
        inputs=inputs,
        input_memory=observation.remembered(inputs, None, actors),
        held=control.no_plan(rules),
        scripts=scripts,
    )


_first_state = single_precision(jax.jit(first_state, static_argnames="inputs"))


@single_precision
@functools.partial(jax.jit, static_argnames="plan_dt")
def step(world: World, state: State, plan: Plan, rules: Rules, *, plan_dt: float = 0.5) -> State:
    """The State one tick later. One that has ended stays as it is.

    `plan` is future rear-axle poses (x, y, heading) in the ego's frame, `plan_dt` seconds apart. If it
    is not finite, the episode ends as `End.MODEL_FAIL`.

    In order: the controller and the bicycle move the ego, sections open, the traffic moves, the ways of
    ending are checked, and the rules add to their tally. During the warm-up the ego follows the log, whatever
    the plan.

    >>> import odyssey_jax as oj
    >>> from odyssey_jax.generate.procedural import procedural_scene
    >>> world, rules = oj.prepare(procedural_scene(0, rows=100, live_actors=2)), oj.Rules.official()
    >>> state = oj.step(world, oj.reset(world, rules), jnp.zeros((8, 3)), rules)
    >>> int(state.tick), oj.End(int(oj.step(world, state, jnp.full((8, 3), jnp.nan), rules).end)).name
    (1, 'MODEL_FAIL')
    """
    after, failed = next_state(world, state, plan, rules, plan_dt)
    stopped = state.replace(end=jnp.where(state.done, state.end, End.MODEL_FAIL))
    return select(state.done | failed, stopped, after)


def next_state(
    world: World, state: State, plan: Plan, rules: Rules, plan_dt: float
) -> tuple[State, Bool[Array, ""]]:
    """A running episode one tick later, and whether the plan has failed, and so left the ego where it was."""
    world.check(rules)
    plan, tick = check_plan(plan, plan_dt), state.tick + 1
    reads_route = "route" in state.inputs
    exhausted = (
        reads_route & (state.tick >= WARMUP_TICKS) & route.is_exhausted(world.route, state.guidance.route_arc)
    )
    if state.held is not None:
        exhausted &= control.adopts(state.tick, rules)
    failed = ~exhausted & ~jnp.all(jnp.isfinite(plan))
    ego, held = _driven(world, state, jnp.where(failed | exhausted, 0.0, plan), plan_dt, rules)
    failed |= ~(jnp.abs(ego.speed) < ABSURD_MPS) | ~jnp.isfinite(ego.steer)
    ego = stored(select(failed, state.ego, ego))

    moved, now = advance_traffic(world, state, ego, rules)
    arrival, end = termination.check_end(
        world, state.arrival, ego, tick, exhausted, rules.end, rules.episode.max_steps
    )
    after = follow_ego(world, state, moved, tick).replace(
        end=end,
        arrival=arrival,
        held=held,
        scripts=encountered(moved.scripts, now),
        tally=next_tally(state.tally, world, now, moved.actors, rules),
    )
    too_large = after.actors.overflow | overflows(world, after.tally)
    return after.replace(end=jnp.where(too_large, End.OVERFLOW, end)), failed


def advance_traffic(world: World, state: State, ego: Ego, rules: Rules) -> tuple[State, Moment]:
    """The clocks and the other actors one tick later, when the ego has moved to `ego`. Nothing is scored."""
    tick = state.tick + 1
    opened = sections.open_sections(world.sections, state.opened, state.ego, tick)
    scripts, now = scripted.advance_scripts(
        world, state.scripts, _moment(world, tick, opened, ego, state.ego)
    )
    memory, actors = state.traffic.step(state.traffic_memory, world, rules, now)
    actors = _all_actors(world, state.traffic, actors, now)
    moved = state.replace(
        tick=tick, ego=ego, opened=opened, traffic_memory=memory, actors=actors, scripts=scripts
    )
    return moved.replace(input_memory=observation.remembered(state.inputs, state.input_memory, actors)), now


def follow_ego(world: World, before: State, moved: State, tick: Int[Array, ""]) -> State:
    """The result of `advance_traffic`, with the ego's history and its places on the route and in the log."""
    ego, arc, reads_route = moved.ego, before.guidance.route_arc, "route" in before.inputs
    return moved.replace(
        history=jnp.concatenate([before.history[1:], observation.history_row(ego)[None]]),
        guidance=Guidance(
            route.follow_route(world.route, arc, ego, before.ego) if reads_route else arc,
            observation.follow_log(world.log, before.guidance.log_row, ego, tick),
        ),
    )


def as_traffic(traffic: str | Traffic) -> Traffic:
    """The traffic of this name, or a user's own."""
    if isinstance(traffic, str) and traffic in TRAFFIC:
        return TRAFFIC[traffic]()
    if isinstance(traffic, str | type) or not (hasattr(traffic, "init") and hasattr(traffic, "step")):
        raise InputError(
            f"traffic is one of {tuple(TRAFFIC)} or a pytree with init and step, not {traffic!r}"
        )
    if jax.tree_util.all_leaves([traffic]):
        raise InputError(
            f"the traffic {type(traffic).__name__} is not a pytree: "
            "make it a NamedTuple or a flax.struct.PyTreeNode"
        )
    return traffic


def as_modes(traffic: Any) -> dict[str, Traffic]:
    """One kind of traffic or a list of them, by the names that results give them."""
    kinds = traffic if type(traffic) in (list, tuple) else [traffic]
    modes = {kind if isinstance(kind, str) else type(kind).__name__: as_traffic(kind) for kind in kinds}
    if len(modes) < len(kinds):
        raise InputError("two kinds of traffic have the same name; your own are named by their class")
    return modes


def check_plan(plan: Any, plan_dt: float) -> Plan:
    """The plan in float32, if its shape and its span are usable."""
    shape = getattr(plan, "shape", None)
    if shape is None or len(shape) != 2 or shape[1] != 3:
        given = f"a {type(plan).__name__}" if shape is None else f"one of shape {tuple(shape)}"
        raise InputError(
            f"a plan is an array of shape (poses, 3), with x, y and heading; the planner gave {given}"
        )
    if not PLAN_SPAN_S[0] - DT / 100 <= shape[0] * plan_dt <= PLAN_SPAN_S[1]:
        low, high = PLAN_SPAN_S
        raise InputError(
            f"a plan must span {low} to {high} s, not {shape[0]} poses that are {plan_dt} s apart"
        )
    return jnp.asarray(plan, jnp.float32)


def first_ego(world: World, rules: Rules) -> Ego:
    """The ego at tick 0."""
    if not rules.episode.perturbs_start:
        return bicycle.start(world.log)
    start = world.parts[Start]
    ego = bicycle.start(world.log.replace(poses=start.pose, start=start.motion))
    return ego.replace(accel=ego.accel + start.accel)


def _driven(
    world: World, state: State, plan: Plan, plan_dt: float, rules: Rules
) -> tuple[Ego, HeldPlan | None]:
    """The ego one tick later, and the plan that it holds."""
    log = world.log.replace(poses=world.parts[Start].reference) if rules.episode.perturbs_start else world.log
    if state.held is None:
        return control.follow(log, state.tick, state.ego, plan, plan_dt, rules), None
    return control.follow_held(log, state.tick, state.ego, state.held, plan, plan_dt, rules)


def _all_actors(world: World, model: Traffic, actors: Actors, now: Moment) -> Actors:
    if now.scripted is not None and type(model) not in TRAFFIC.values():
        actors = scripted.numbered_apart(actors, world)
    return scripted.with_scripted(actors, now)


def _moment(
    world: World, tick: Int[Array, ""], opened: Int[Array, " sections"], ego: Ego, previous: Ego
) -> Moment:
    return Moment(tick, ego, previous, tick - opened, sections.lights(world, tick - opened))
