"""A smooth surrogate of RouteDS, to differentiate. It never enters a result sheet."""

import math
from collections.abc import Callable
from numbers import Integral, Real

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from odyssey_jax.analysis.openings import next_leads, opening_lines, with_leads
from odyssey_jax.episode.planner import Planner, as_planner
from odyssey_jax.episode.rollout import Loop, advance, begin, frame_of, to_the_end, trace_of
from odyssey_jax.errors import InputError
from odyssey_jax.geometry.frames import Values
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.loops import select
from odyssey_jax.rules import Rules
from odyssey_jax.scoring.rule import DrivenPath, SmoothDrive
from odyssey_jax.scoring.score import FACTORS, RULES, Score, score, with_scalars
from odyssey_jax.traffic.scripted import on_their_paths
from odyssey_jax.world.interfaces import Plan, Traffic
from odyssey_jax.world.state import End, Frames, State, Trace
from odyssey_jax.world.tables import ByType, World
from odyssey_jax.xla import single_precision

_Factors = with_scalars(("surrogate", "log_surrogate", *FACTORS))


class SmoothScore(_Factors):  # type: ignore[misc, valid-type]
    """A surrogate of RouteDS from 0 to 100, its logarithm and its factors, beside the exact Score."""

    actor_margin_m: Float[Array, " tracks"] = struct.field(repr=False)
    exact: Score = struct.field(repr=False)


def smooth_score(
    planner: Planner | Callable[[Observation], Plan],
    world: World,
    rules: Rules,
    *,
    traffic: str | Traffic = "nr",
    key: PRNGKeyArray | None = None,
    temperature: Values | float = 1.0,
    truncation: int | None = None,
) -> SmoothScore:
    """Drive one World to its end, and score it smoothly.

    The surrogate tends to RouteDS as `temperature` falls to 0. With `truncation`, the gradient through the
    state is cut every so many ticks.

    It is 100 times the product of the smooth factors. In each, a charge becomes a share of a charge, by the
    signed margin that the ego kept; see `scoring.rule.violation`. Here it is only traced, since it takes a
    while to compile:

    >>> import odyssey_jax as oj
    >>> from odyssey_jax.generate.procedural import procedural_scene
    >>> world, rules = oj.prepare(procedural_scene(0, rows=100, live_actors=2)), oj.Rules.official()
    >>> def log_score(speed):
    ...     plan = jnp.zeros((8, 3)).at[:, 0].set(speed * 0.5 * jnp.arange(1, 9))
    ...     return oj.smooth_score(lambda obs: plan, world, rules).log_surrogate
    >>> jax.eval_shape(log_score, 8.0).shape  # a scalar, for `jax.grad`
    ()
    """
    check_options(temperature, truncation)
    planner = as_planner(planner)
    loop = begin(planner, world, rules, traffic, jax.random.key(0) if key is None else key)
    return smooth_drive(planner, world, rules, loop, temperature, truncation)[0]


def check_options(temperature: Values | float, truncation: int | None) -> None:
    """Refuse what would give NaN. A traced temperature cannot be checked."""
    if not isinstance(temperature, jax.core.Tracer) and not (
        isinstance(temperature, Real | jax.Array) and 0 < float(temperature) < math.inf
    ):
        raise InputError(f"the temperature must be above 0 and finite, not {temperature!r}")
    if truncation is not None and not (isinstance(truncation, Integral) and int(truncation) >= 1):
        raise InputError(f"truncation is a whole number of ticks from 1 up, or None, not {truncation!r}")


@single_precision
def smooth_drive(
    planner: Planner,
    world: World,
    rules: Rules,
    loop: Loop,
    temperature: Values | float,
    truncation: int | None,
) -> tuple[SmoothScore, Trace]:
    """`smooth_score` from a given start."""
    lines = opening_lines(world)

    def tick(loop: Loop) -> tuple[Loop, tuple[Array, Array]]:
        if truncation is not None:
            loop = select(loop.state.tick % truncation == 0, lax.stop_gradient(loop), loop)
        old, (memory, leads) = loop
        # The planner sees the actors where they are. Only the gradient knows that they could be further on.
        seen = with_leads(world, old, leads - lax.stop_gradient(leads))
        (new, memory), _ = advance(planner, world, rules, Loop(seen, memory))
        new = new.replace(tally=new.tally.replace(parts=lax.stop_gradient(new.tally.parts)))
        # Distances are summed tick by tick, so that a truncated gradient still covers all of them.
        distances = new.tally.driven_m - old.tally.driven_m, new.progress - old.progress
        return Loop(new, (memory, next_leads(leads, lines, old, new))), distances

    def watch(loop: Loop) -> tuple[Frames, Float[Array, "4"], ByType, Array]:
        state, (_, leads) = loop
        box, seen = state.ego.box, _not_held(world, with_leads(world, state, leads))
        watched = ByType.of(rule.watch(world, seen, rules) for rule in RULES if rule.watch)
        return lax.stop_gradient(frame_of(state)), jnp.stack([box.x, box.y, box.cos, box.sin]), watched, leads

    loop = Loop(loop.state, (loop.memory, jnp.zeros(world.capacity("sections"))))
    loop, (frames, body, watched, leads), (moved, gained) = to_the_end(tick, watch, world, loop)
    trace = lax.stop_gradient(trace_of(loop.state, frames))
    exact = score(world, trace, lax.stop_gradient(rules))
    x, y, cos, sin = body.T
    path = DrivenPath(x, y, cos, sin, jnp.cumsum(moved) - moved, trace.steps)
    drive = SmoothDrive(trace, exact, path, moved, gained, leads, watched, temperature)

    found = {name: getattr(exact, name) for name in FACTORS}
    for rule in RULES:
        found |= rule.smooth(world, drive, rules) if rule.smooth else {}
    log = jnp.log(100.0) + sum(jnp.log(found[name]) for name in FACTORS)
    log = jnp.select([trace.end == End.MODEL_FAIL, jnp.isnan(exact.RouteDS)], [-jnp.inf, jnp.nan], log)
    return SmoothScore(surrogate=jnp.exp(log), log_surrogate=log, **found, exact=exact), trace


def _not_held(world: World, state: State) -> State:
    """The State with no scripted actor held at the bumper, which would be a step in its margin."""
    if state.scripts is None:
        return state
    free, box = on_their_paths(world, state.scripts, state.tick)[0], state.actors.box
    x, y = (held.at[-len(own) :].set(own) for held, own in ((box.x, free.x), (box.y, free.y)))
    return state.replace(actors=state.actors.replace(box=box.replace(x=x, y=y)))
