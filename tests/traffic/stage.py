"""Staged scenes for reactive traffic, and one compiled loop that records every actor."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import shapely

import odyssey_jax as oj
from odyssey_jax.scene.types import Area, AreaKind, Signal
from tests.parity.twins import with_roadblocks
from tests.reference import staging
from tests.reference.staging import actor, along, lane

ROWS, TICKS = 251, 400
MAIN, SIDE = lane("main", (-150, 0), (150, 0)), lane("side", (-150, 6), (150, 6))
# Compiling takes far longer than running a few staged scenes.
QUICK = {"xla_backend_optimization_level": 0}


class Life(NamedTuple):
    """A track on the ticks on which it is shown."""

    tick: np.ndarray
    x: np.ndarray
    y: np.ndarray
    speed: np.ndarray


def scene(*, ego=None, **parts):
    """By default the logged ego stands at the origin."""
    return with_roadblocks(staging.scene(np.zeros((ROWS, 2)) if ego is None else ego, **parts))


def car(id_, x, y=6, *, rows=ROWS, speed=5, **facts):
    """Logged along +x."""
    return actor(id_, np.column_stack([x + 0.1 * speed * np.arange(rows), np.full(rows, y)]), **facts)


def fork(tracks, *, light=None):
    """At x = 0 the lane `on` goes straight on behind a stop line, and `left` turns off."""
    stop, lit = (shapely.box(-0.5, 4.3, 0, 7.7),), light is not None
    lanes = [
        lane("in", (-90, 6), (0, 6), successors=("left", "on")),
        lane("left", (0, 6), (2, 6), (8, 10), (8, 60), is_connector=True, signalled=lit),
        lane("on", (0, 6), (40, 6), is_connector=True, signalled=lit, stop_polygons=stop),
    ]
    signals = [Signal(connector="on", xy=np.zeros(2), state=light)] if lit else []
    return scene(lanes=lanes, tracks=tracks, signals=signals)


def crossroads(distances, *, speed=5, centre=(20, 20), rows=ROWS):
    """A junction without lights, and on each of its four arms a car that is logged going straight over."""
    lanes, tracks = [], []
    for arm, distance in enumerate(distances):
        heading = arm * np.pi / 2
        turn = np.array([[np.cos(heading), np.sin(heading)], [-np.sin(heading), np.cos(heading)]])
        start, entry, exit_, end = np.array([(x, -1.75) for x in (-70, -6, 6, 70)]) @ turn + centre
        lanes += [
            lane(f"in{arm}", start, entry, successors=(f"over{arm}",)),
            lane(f"over{arm}", entry, exit_, is_connector=True, intersection="x", successors=(f"out{arm}",)),
            lane(f"out{arm}", exit_, end),
        ]
        xy = car("", -distance, -1.75, speed=speed, rows=rows).xy @ turn + centre
        tracks.append(actor(str(arm), xy, heading=heading))
    square = Area(
        id="x", kind=AreaKind.INTERSECTION, polygon=shapely.Point(centre).buffer(6, cap_style="square")
    )
    return scene(lanes=lanes, areas=[square], tracks=tracks)


def straight_log(speed):
    return along((0, 0), (0.1 * speed * (ROWS - 1), 0), step=0.1 * speed)


@jax.jit(compiler_options=QUICK)
def _record(world, rules, speed):
    plan = jnp.zeros((8, 3)).at[:, 0].set(0.5 * speed * jnp.arange(1, 9))

    def tick(state, _):
        return oj.step(world, state, plan, rules), (state.actors, state.ego.box, state.end)

    return jax.lax.scan(tick, oj.reset(world, rules, traffic="r"), length=TICKS)[1]


class Run:
    """The ego drives straight on at `speed`, in reactive traffic."""

    def __init__(self, staged, *, speed=0.0, rules=None, size="short"):
        rules, self.scene = rules or oj.Rules.official(), staged
        world = oj.prepare(staged, rules=rules, size=size)
        assert world.size == size
        self.actors, self.ego, self.end = jax.device_get(_record(world, rules, float(speed)))

    def __getitem__(self, id_):
        actors, number = self.actors, [track.id for track in self.scene.tracks].index(id_)
        shown = actors.present & (actors.id == number) & (self.end == oj.End.RUNNING)[:, None]
        assert shown.sum(axis=1).max() <= 1
        x, y = actors.box.x[shown] + self.scene.ego.xy[0, 0], actors.box.y[shown] + self.scene.ego.xy[0, 1]
        return Life(np.nonzero(shown)[0], x, y, np.hypot(actors.vx, actors.vy)[shown])
