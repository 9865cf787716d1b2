"""One compiled program that differentiates an episode's smooth score by everything that can be varied."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from odyssey_jax.analysis.smooth import SmoothScore, smooth_drive
from odyssey_jax.backward import gradient_options
from odyssey_jax.campaign.identity.configuration import program_hash
from odyssey_jax.engine.failures import blaming
from odyssey_jax.engine.programs import is_ours
from odyssey_jax.episode.cache import Recent
from odyssey_jax.episode.compiling import compiling
from odyssey_jax.episode.planner import Planner
from odyssey_jax.episode.prepare import padded
from odyssey_jax.episode.rollout import begin, trace_ticks
from odyssey_jax.episode.tick import check_plan
from odyssey_jax.fingerprint import code_hash
from odyssey_jax.geometry.frames import into_axes
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.rules import Rules
from odyssey_jax.scoring.score import FACTORS
from odyssey_jax.world.interfaces import Plan, Traffic
from odyssey_jax.world.overflow import without_overflow
from odyssey_jax.world.state import End
from odyssey_jax.world.tables import World
from odyssey_jax.xla import anew, single_precision

OUTPUTS = "surrogate", *FACTORS
START = "ahead_m", "left_m", "heading_rad", "speed_mps"
PLAN = "speed_mps", "yaw_rate_radps"

_PROGRAMS: Recent[Callable[..., Any]] = Recent(2)  # each takes over ten thousand memory mappings


class Variables(NamedTuple):
    """The parameters, and changes to the episode that are zero as it is."""

    planner: Planner
    rules: Rules
    start: Float[Array, "4"]  # `START`
    plan: Float[Array, "ticks 2"]  # `PLAN`
    time_shift_s: Float[Array, " tracks"]
    scripts: Float[Array, "14 scripts"] | None = None  # the parameters of the scripted actors


class Weights(NamedTuple):
    """Which sum is differentiated."""

    outputs: Float[Array, " outputs"]  # `OUTPUTS`
    actor_margins: Float[Array, " tracks"]


class Slopes(NamedTuple):
    """An episode's scores and length, and the gradient of the weighted sum."""

    score: SmoothScore
    steps: int
    end: End
    gradient: Variables


def program_for(planner: Planner, tables: World, rules: Rules, traffic: list[Traffic]) -> Callable[..., Any]:
    """What an EpisodeGradient runs. Planners share it only if they have one type and compute the same."""
    if not is_ours(traffic):  # no key covers its code, and `step` remembers its trace
        jax.clear_caches()
    with blaming(planner):
        code = program_hash(planner, padded(tables, tables.size), rules), code_hash(__name__)
    key = code, jax.tree.structure((planner, traffic))
    new = jax.jit(anew(_slopes), static_argnames="truncation", compiler_options=gradient_options())
    return _PROGRAMS.put(key, _PROGRAMS.get(key) or single_precision(new))


class EpisodeGradient:
    """One episode, to be differentiated again and again."""

    def __init__(
        self,
        planner: Planner,
        tables: World,
        rules: Rules,
        traffic: Traffic,
        key: PRNGKeyArray,
        program: Callable[..., Any],
        *,
        temperature: float = 1.0,
        truncation: int | None = None,
    ) -> None:
        self._planner, self._tables, self._rules = planner, tables, rules
        self._run = functools.partial(
            program, traffic=traffic, key=key, temperature=np.float32(temperature), truncation=truncation
        )
        self._world = jax.device_put(padded(tables, tables.size))

    def slopes(self, output: str | None = None, *, margins: Any = (), time_shift_s: Any = ()) -> Slopes:
        """The gradient of one of `OUTPUTS`, plus the tracks' margins with these weights."""

        def attempt(size: str) -> Slopes | None:
            if size != self._world.size:
                self._world = jax.device_put(padded(self._tables, size))
            world = self._world
            weights, shifts = (_filled(one, world.capacity("tracks")) for one in (margins, time_shift_s))
            unchanged: Any = np.zeros(len(START), np.float32), np.zeros((trace_ticks(world), 2), np.float32)
            scripts = None if world.scripts is None else world.scripts.parameters[:]
            variables = Variables(self._planner, self._rules, unchanged[0], unchanged[1], shifts, scripts)
            chosen = Weights(_filled([name == output for name in OUTPUTS], len(OUTPUTS)), weights)
            with (
                blaming(self._planner),
                compiling("the gradient of an episode, which takes minutes on a CPU"),
            ):
                gradient, (found, steps, end) = jax.device_get(self._run(variables, chosen, world))
            return None if end == End.OVERFLOW else Slopes(found, int(steps), End(int(end)), gradient)

        return without_overflow(self._world.size, attempt)


class _Nudged(Planner):
    """A planner whose plan on each tick is so much faster, and turns so much more."""

    planner: Planner
    nudges: Float[Array, "ticks 2"]
    inputs = property(lambda self: self.planner.inputs)
    plan_dt = property(lambda self: self.planner.plan_dt)

    def init(self, key: PRNGKeyArray) -> Any:
        return self.planner.init(key)

    def plan(self, memory: Any, obs: Observation) -> tuple[Any, Plan]:
        memory, plan, _ = self.planner._noted_plan(memory, obs)
        plan = check_plan(plan, self.plan_dt)
        farther, turn = self.nudges[obs.tick][:, None] * (self.plan_dt * jnp.arange(1, len(plan) + 1))[None]
        x, y, heading = plan.T
        # To first order, which is all that a gradient at zero needs.
        x, y = x + farther * jnp.cos(heading) - y * turn / 2, y + farther * jnp.sin(heading) + x * turn / 2
        return memory, jnp.column_stack([x, y, heading + turn])


def _outputs(
    variables: Variables,
    world: World,
    traffic: Traffic,
    key: PRNGKeyArray,
    temperature: Any,
    truncation: int | None,
) -> tuple[SmoothScore, Array, Array]:
    """The scores of an episode with these variables, its length and its `End`."""
    planner = _Nudged(variables.planner, variables.plan)
    world = world.with_time_shift(variables.time_shift_s)
    if world.scripts is not None:
        world = world.replace(scripts=world.scripts.replace(parameters=variables.scripts))
    loop = begin(planner, world, variables.rules, traffic, key)
    ego, (ahead, left, turn, speed) = loop.state.ego, variables.start
    move = jnp.stack(into_axes(ahead, left, jnp.cos(ego.heading), -jnp.sin(ego.heading)))
    ego = ego.replace(xy=ego.xy + move, heading=ego.heading + turn, speed=ego.speed + speed)
    loop = loop._replace(state=loop.state.replace(ego=ego))
    found, trace = smooth_drive(planner, world, variables.rules, loop, temperature, truncation)
    return found, trace.steps, trace.end


@functools.partial(jax.grad, has_aux=True, allow_int=True)
def _slopes(variables: Variables, weights: Weights, world: World, **options: Any) -> tuple[Array, tuple]:
    found, steps, end = _outputs(variables, world, **options)
    values = jnp.stack([getattr(found, name) for name in OUTPUTS])
    total = jnp.sum(weights.outputs * values) + jnp.sum(weights.actor_margins * found.actor_margin_m)
    return total, (found, steps, end)


def _filled(values: Any, length: int) -> Any:
    return np.pad(np.asarray(values, np.float32), (0, length - len(values)))
