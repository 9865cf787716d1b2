"""The Frames that a Sensor draws: from a running episode, from a recorded one, or from the log."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.episode.prepare import padded, tables_of
from odyssey_jax.episode.programs import kept_call
from odyssey_jax.episode.tables.frame import origin, rear_axle
from odyssey_jax.episode.tick import advance_traffic, as_traffic, reset
from odyssey_jax.loops import KEEP_BARRIERS, take
from odyssey_jax.rules import Rules
from odyssey_jax.runner.records import Drive
from odyssey_jax.runner.sensor import Frame
from odyssey_jax.scene.types import Scene
from odyssey_jax.sim import sections
from odyssey_jax.sim.replay import Replay
from odyssey_jax.world.bodies import Ego
from odyssey_jax.world.interfaces import Traffic
from odyssey_jax.world.sizes import SIZE_CLASSES
from odyssey_jax.world.state import State
from odyssey_jax.world.tables import World

T = TypeVar("T")

_QUICK_TO_COMPILE = KEEP_BARRIERS | {"xla_backend_optimization_level": 1}  # it runs only a few episodes


class Snapshot(NamedTuple):
    """A Frame as the device has it: padded, and in the World's frame."""

    tick: Int[Array, ""]
    ego: Float[Array, "3"]
    actors: Float[Array, "slots 3"]
    actors_id: Int[Array, " slots"]  # -1 in empty slots
    lights: Int[Array, " signals"]
    light_rows: Int[Array, " signals"]

    @classmethod
    def of(cls, world: World, state: State) -> "Snapshot":
        """What cameras need of a State."""
        age, box = state.tick - state.opened, state.actors.box
        rows = jnp.minimum(world.sections.opening_row + jnp.maximum(age, 0), world.log.rows - 1)
        poses = jnp.column_stack([box.x, box.y, jnp.arctan2(box.sin, box.cos)])
        ids = jnp.where(state.actors.present, state.actors.id, -1)
        return cls(
            state.tick, state.ego.pose, poses, ids, sections.lights(world, age), rows[world.signals.section]
        )

    def frame(self, scene: Scene, opened: Any) -> Frame:
        """On the host. An actor that a user's traffic has made up has no look, and is left out."""
        tick, ego, actors, ids, lights, light_rows = map(np.asarray, self)
        shift, shown, signals = (
            np.append(origin(scene), 0),
            (ids >= 0) & (ids < len(scene.tracks)),
            len(scene.signals),
        )
        actors = actors[shown] + shift
        return Frame(
            opened, int(tick), ego + shift, actors, ids[shown], lights[:signals], light_rows[:signals]
        )


def logged_frames(scene: Scene, opened: Any) -> Iterator[Frame]:
    """The log itself, row by row."""
    egos = np.column_stack([rear_axle(scene) + origin(scene), scene.ego.heading])
    tables = [
        np.column_stack([track.rows, np.full(len(track.rows), index), track.xy, track.heading])
        for index, track in enumerate(scene.tracks)
    ]
    table = np.vstack([np.zeros((0, 5)), *tables])
    for row, ego in enumerate(egos):
        present = table[table[:, 0] == row]
        lights = np.array([signal.state[row] for signal in scene.signals], int)
        yield Frame(
            opened, row, ego, present[:, 2:], present[:, 1].astype(int), lights, np.full_like(lights, row)
        )


def recorded_frames(
    scene: Scene, opened: Any, drive: Drive, rules: Rules, traffic: str | Traffic
) -> list[Frame]:
    """The Frames of a finished episode."""
    snapshots = redriven(tables_of(scene, rules), drive, rules, as_traffic(traffic), Snapshot.of)
    return [take(snapshots, tick).frame(scene, opened) for tick in range(len(drive.states))]


def redriven(
    tables: World, drive: Drive, rules: Rules, traffic: Traffic, look: Callable[[World, State], T]
) -> T:
    """What `look` sees on each tick. Results keep only the ego, so the traffic is driven again around it."""
    ticks = len(drive.states)
    for size in SIZE_CLASSES[SIZE_CLASSES.index(tables.size) :]:
        world = padded(tables, size)
        if isinstance(traffic, Replay):
            world = world.replace(reactive=None)  # as a pool has it
        states = np.pad(drive.states, [(0, 2 * world.capacity("rows") - ticks), (0, 0)], "edge")
        seen, overflow = take(
            jax.device_get(_replay(world, rules, traffic, states, ticks, look)), slice(ticks)
        )
        if not overflow.any():
            break
    return seen


@functools.partial(jax.jit, static_argnames="look", compiler_options=_QUICK_TO_COMPILE)
def _replay(
    world: World,
    rules: Rules,
    traffic: Traffic,
    states: Float[Array, "ticks 8"],
    ticks: int,
    look: Callable[[World, State], T],
) -> tuple[T, Bool[Array, " ticks"]]:
    def view(state: State) -> tuple[T, Bool[Array, ""]]:
        return look(world, state), state.actors.overflow

    def tick(index: Int[Array, ""], carry: tuple[State, Any]) -> tuple[State, Any]:
        (state, seen), row = carry, states[index + 1]
        ego = Ego.at(row[:3], speed=row[3], accel=row[4], steer=row[5], yaw_rate=row[6])
        seen = jax.tree.map(lambda column, now: column.at[index].set(now), seen, view(state))
        return kept_call(_moved, state, world, state, ego, rules), seen

    first = reset(world, rules, traffic=traffic, inputs=())
    first = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), first)  # a weak type would be traced twice
    blank = jax.tree.map(lambda now: jnp.zeros((len(states), *now.shape), now.dtype), view(first))
    return lax.fori_loop(0, ticks, tick, (first, blank))[1]


def _moved(world: World, state: State, ego: Ego, rules: Rules) -> State:
    return advance_traffic(world, state, ego, rules)[0]
