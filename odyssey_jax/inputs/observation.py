"""The list of inputs, and the observation that they make up."""

import dataclasses
import sys
from collections.abc import Collection

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from odyssey_jax.ego import bicycle
from odyssey_jax.errors import InputError
from odyssey_jax.geometry.frames import scene_to_frame
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.geometry.table import window_of
from odyssey_jax.inputs import (
    actors,
    actors_history,
    bev,
    cameras,
    crosswalks,
    lanes,
    log,
    road_edges,
    route,
    route_lanes,
    route_signals,
    signals,
    steering,
)
from odyssey_jax.inputs.input import Input
from odyssey_jax.rules import REAR_AXLE_TO_CENTER_M, Rules
from odyssey_jax.scene.types import Command
from odyssey_jax.world.bodies import Actors, Ego
from odyssey_jax.world.state import State
from odyssey_jax.world.tables import ByType, Log, World
from odyssey_jax.xla import least, shortcut, single_precision, stored

HISTORY_TICKS = 16
HISTORY_STRIDE = 5
_SEARCH_ROWS = 128  # hold all of `Log.near` unless the log crawls or stands there


class Motion(struct.PyTreeNode):
    """What every planner sees: its own motion, and the driving command."""

    tick: Int[Array, ""]
    speed: Float[Array, ""]  # m/s
    velocity: Float[Array, "2"]  # m/s
    acceleration: Float[Array, "2"]  # m/s^2
    history: Float[Array, "4 7"]  # pose, velocity and acceleration at -1.5, -1, -0.5 and 0 s
    command: Float[Array, "4"]  # one-hot: left, straight, right, unknown


# These bases are the list of inputs. A dataclass takes the fields of its last base first.
class Observation(
    bev.Fields,
    crosswalks.Fields,
    road_edges.Fields,
    route_signals.Fields,
    actors_history.Fields,
    steering.Fields,
    cameras.Fields,
    log.Fields,
    route_lanes.Fields,
    signals.Fields,
    lanes.Fields,
    actors.Fields,
    route.Fields,
    Motion,
):
    """What a planner sees, in the rear-axle frame: x ahead, y to the left. An undeclared input is None.

    The masked rows of what is listed nearest first hold 0, or -1 in integers.
    """


def _input_of(fields: type) -> Input:
    return sys.modules[fields.__module__].INPUT


INPUTS = {one.name: one for one in map(_input_of, reversed(Observation.__bases__[:-1]))}


@single_precision
@jax.jit
def observe(world: World, state: State, rules: Rules) -> Observation:
    """The planner's view of this tick, with the inputs that `reset` was asked for.

    >>> import odyssey_jax as oj
    >>> from odyssey_jax.generate.procedural import procedural_scene
    >>> world, rules = oj.prepare(procedural_scene(0, rows=100, live_actors=2)), oj.Rules.official()
    >>> obs = oj.observe(world, oj.reset(world, rules), rules)
    >>> obs.route.shape, obs.actors is None
    ((120, 5), True)
    """
    return observation_of(world, state, rules)


def observation_of(world: World, state: State, rules: Rules) -> Observation:
    """`observe`, for a caller that is itself being traced."""
    world.check(rules)
    tables = {type(part) for part in world.parts.values()}
    if lacking := [one.name for one in built_on_demand(state.inputs) if one.table not in tables]:
        raise InputError(
            f"this World has no tables for the input {lacking[0]!r}: "
            f"make it with prepare(scenes, inputs={state.inputs})"
        )
    history = state.history[::HISTORY_STRIDE]
    declared = [vars(INPUTS[name].observe(world, state)) for name in state.inputs]
    return Observation(
        tick=state.tick,
        speed=bicycle.driving_speed(state.ego, rules.vehicle),
        velocity=history[-1, 3:5],
        acceleration=history[-1, 5:7],
        history=jnp.concatenate([scene_to_frame(history[:, :3], state.ego.pose), history[:, 3:]], axis=1),
        command=jax.nn.one_hot(world.log.command[state.guidance.log_row], len(Command)),
        **{name: value for fields in declared for name, value in fields.items()},
    )


def remembered(inputs: tuple[str, ...], memory: ByType | None, now: Actors) -> ByType | None:
    """`State.input_memory`, from that of the tick before and this tick's actors."""
    parts = [
        one.remember(memory and memory[one.memory], now)
        for one in map(INPUTS.__getitem__, inputs)
        if one.remember and one.memory
    ]
    return ByType.of(parts) if parts else None


def history_row(ego: Ego) -> Float[Array, "7"]:
    """Pose, velocity and acceleration. The sideways velocity has the release's sign: the wrong one."""
    motion = [ego.speed, -REAR_AXLE_TO_CENTER_M * ego.yaw_rate, ego.accel, ego.speed * ego.yaw_rate]
    return stored(jnp.stack([*ego.xy, ego.heading, *motion]))


def follow_log(log: Log, row: Int[Array, ""], ego: Ego, tick: Int[Array, ""]) -> Int[Array, ""]:
    """The logged row that the ego has reached, whose driving command it is given.

    The search runs over `Log.near` of the last row. Among rows within 5 cm of the
    nearest, the one closest in time wins, so a standing ego sees the commands of a standing log.
    """
    xy, now, (first, last) = lax.stop_gradient(ego.xy), jnp.minimum(tick, log.rows - 1), log.near[row]

    def among(start: Int[Array, ""], size: int) -> Float[Array, ""]:
        (x, y, _), rows = window_of(log.poses, start, size, axis=1), start + jnp.arange(size)
        square = stored(
            jnp.where((rows >= first) & (rows <= last), (x - xy[0]) ** 2 + (y - xy[1]) ** 2, jnp.inf)
        )
        near = square <= (jnp.sqrt(least(square)) + 0.05) ** 2
        return least(
            jnp.where(near, jnp.abs(rows - now + 0.25), FAR)
        )  # the quarter lets the earlier row win a tie

    rank = shortcut(
        lambda: last - first < _SEARCH_ROWS,
        lambda: among(jnp.minimum(first, len(log.near) - _SEARCH_ROWS), _SEARCH_ROWS),
        lambda: among(jnp.int32(0), len(log.near)),
    )
    return now + jnp.round(jnp.where(rank % 1 < 0.5, rank, -rank) - 0.25).astype(jnp.int32)


def check_inputs(inputs: tuple[str, ...]) -> tuple[str, ...]:
    """The names, with those that they come with, sorted, if all of them exist.

    >>> check_inputs(("route_signals", "route"))
    ('route', 'route_lanes', 'route_signals')
    """
    if isinstance(inputs, str) or not set(inputs) <= set(INPUTS):
        raise InputError(f"a planner's inputs are a tuple of names among {tuple(INPUTS)}, not {inputs!r}")
    return tuple(sorted({*inputs, *(INPUTS[name].comes_with or name for name in inputs)}))


def built_on_demand(inputs: Collection[str]) -> list[Input]:
    """Those among some inputs whose tables a World has only if it was prepared for them."""
    return [one for name, one in INPUTS.items() if one.on_demand and name in inputs]


def without_cameras(inputs: tuple[str, ...]) -> tuple[str, ...]:
    """The checked inputs that `observe` computes."""
    return tuple(name for name in check_inputs(inputs) if name != "cameras")


def with_only(obs: Observation, inputs: Collection[str]) -> Observation:
    """The observation of a planner that has declared only these inputs."""
    others = (base for base in Observation.__bases__[:-1] if _input_of(base).name not in inputs)
    return obs.replace(**{field.name: None for base in others for field in dataclasses.fields(base)})


def tables_for(world: World, inputs: Collection[str]) -> World:
    """The World without the tables of the other inputs."""
    unread = {one.table for name, one in INPUTS.items() if name not in inputs}
    return world.replace(parts=ByType.of(part for part in world.parts.values() if type(part) not in unread))


def perception(inputs: Collection[str]) -> str:
    """What a planner is shown of the world, beyond its own motion and the route.

    True boxes stand for the true map and signals too.

    >>> perception(["route"]), perception(["lanes", "cameras"]), perception(["log", "actors", "signals"])
    ('none', 'cameras and true map', 'true boxes and recorded future')
    """
    shown = {
        one.perception for name, one in INPUTS.items() if name in inputs and one.implied_by not in inputs
    }
    labels = dict.fromkeys(one.perception for one in (cameras.INPUT, *INPUTS.values()) if one.perception)
    return " and ".join(label for label in labels if label in shown) or "none"
