"""A left turn at a crossroads, with each hazard, and an ego that is carried along it at any speed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import odyssey_jax as oj
from odyssey_jax.episode.tick import advance_traffic, as_traffic, first_state
from odyssey_jax.scene.types import Light, Signal
from odyssey_jax.scoring.hazards import encountered
from odyssey_jax.world.bodies import Ego
from tests.scene import crossroads
from tests.traffic.stage import QUICK

SPEED, ROWS, TICKS = 6.0, 250, 500
LINE = crossroads.path(crossroads.LEFT_TURN)
LANE_Y = -crossroads.WIDTH / 2
START_X = -crossroads.REACH + 1 + 1.461  # of the ego's centre, which drives along +x to the junction at -12
PLACES = {
    "cut-in": 30,
    "braking-leader": 30,
    "stalled-vehicle": 135,
    "jaywalker": 60,
    "red-light-runner": 30,
    "oncoming-vehicle": 60,
    "unprotected-turn": 30,
}
RULES = oj.Rules.official()


@functools.cache
def plain(red_until=0):
    """With `red_until`, the turn has a light."""
    state = np.where(np.arange(ROWS) < red_until, Light.RED, Light.GREEN).astype(np.int8)
    signals = [Signal(connector="west-left", xy=np.array([-12.0, 0]), state=state)] * bool(red_until)
    return crossroads.scene(crossroads.drive(LINE, start_m=1, speed=SPEED, rows=ROWS), signals=signals)


@functools.cache
def with_hazard(hazard):
    return oj.add_hazard(plain(), hazard, at_m=PLACES[hazard])


def carried(speeds):
    """The ego's rear axle and speed on each tick, in the World's frame. It stops at the end of the road."""
    speeds = np.broadcast_to(speeds, TICKS)
    arc = np.minimum(1 + 0.1 * (np.cumsum(speeds) - (speeds + speeds[0]) / 2), 190)
    dx, dy = (crossroads.point_at(LINE, arc + 1) - crossroads.point_at(LINE, arc - 1)).T
    xy = crossroads.point_at(LINE, arc) - plain().ego.xy[0]
    return np.column_stack([xy, np.arctan2(dy, dx), speeds * (arc < 190)]).astype(np.float32)


def follow(world, egos, traffic):
    """The last state of the scripts, and the actors from tick 1 on."""

    def tick(state, row):
        state, now = advance_traffic(world, state, Ego.at(row[:3], speed=row[3]), RULES)
        return state.replace(scripts=encountered(state.scripts, now)), state.actors

    state = first_state(world, RULES, traffic, ())
    state = state.replace(ego=state.ego.replace(speed=jnp.asarray(egos[0, 3])))
    state, actors = jax.lax.scan(tick, state, egos[1:])
    return state.scripts, actors


_follow = jax.jit(follow, compiler_options=QUICK)


class Meeting:
    """A scene's last scripted actor, and the ego at these speeds."""

    def __init__(self, scene, speeds=SPEED, traffic="nr"):
        self.scene, self.egos = scene, carried(speeds)
        state, self.actors = jax.device_get(_follow(oj.prepare(scene), self.egos, as_traffic(traffic)))
        slot = sum(track.script is not None for track in scene.tracks) - 1
        self.started_s, self.clearance_m, self.impact_mps, self.nearest_tick = (
            getattr(state, name)[slot] for name in ("started_s", "clearance_m", "impact_mps", "nearest_tick")
        )

    def life(self, id_):
        """Columns of the tick, x, y, vx and vy, in the scene frame."""
        actors, number = self.actors, [track.id for track in self.scene.tracks].index(id_)
        shown = actors.present & (actors.id == number)
        assert shown.sum(axis=1).max() <= 1
        xy = np.column_stack([actors.box.x[shown], actors.box.y[shown]]) + self.scene.ego.xy[0]
        return np.column_stack([1 + np.nonzero(shown)[0], xy, actors.vx[shown], actors.vy[shown]])
