"""A small planner whose every parameter has a gradient: the subject of analyses and notebooks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from odyssey_jax.episode.planner import Planner
from odyssey_jax.geometry.frames import Values, into_axes, ratio, wrap
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.inputs.route_lanes import GUIDE_STEP_M
from odyssey_jax.navsim.pdm.paths import FRONT_M
from odyssey_jax.rules import EGO_WIDTH_M, IdmRules
from odyssey_jax.scene.types import Light
from odyssey_jax.traffic import idm
from odyssey_jax.world.interfaces import Plan
from odyssey_jax.xla import index_of_min, stored
from planners.tracking import arc, hastened

POINTS = 30  # of a lane, which is 60 m
NOWHERE_M = 1e3
ON_LANE_M = 1.2
FIRM_BRAKING_MPS2 = 3.5


class LaneFollower(Planner):
    """Pursue the lane that needs the fewest changes, and stop by the IDM for lights and for what is in it.

    It yields to nobody, and changes lanes without looking. Every parameter is a leaf of the pytree:

    >>> import jax
    >>> jax.tree.leaves(LaneFollower(speed_mps=9.0))
    [9.0, 2.0, 5.0, 0.0, 1.0, 2.0]
    """

    speed_mps: float = 11.0
    lateral_accel_mps2: float = 2.0
    lookahead_m: float = 5.0
    aside_m: float = 0.0  # to the left of the centreline
    headway_s: float = 1.0
    min_gap_m: float = 2.0
    inputs = ("actors", "signals", "route_lanes")

    def plan(self, memory: None, obs: Observation) -> tuple[None, Plan]:
        lane = stored(_best_lane(obs))
        x, y, heading = lane.T
        metres = GUIDE_STEP_M * jnp.arange(POINTS)
        aim = [
            jnp.interp(self.lookahead_m + 0.3 * obs.speed, metres, values)
            for values in (x - self.aside_m * jnp.sin(heading), y + self.aside_m * jnp.cos(heading))
        ]
        curvature = ratio(2 * aim[1], aim[0] ** 2 + aim[1] ** 2)

        bend = jnp.abs(wrap(heading[2:] - heading[:-2])) / (2 * GUIDE_STEP_M)
        square = jnp.min(self.lateral_accel_mps2 / (bend + 1e-4) + 2 * metres[:-2])
        speed = jnp.sqrt(jnp.clip(square, 0.01, self.speed_mps**2 + 0.01))
        rules = IdmRules(min_gap_m=self.min_gap_m, headway_s=self.headway_s, accel_mps2=1.8)
        accel = jnp.min(idm.acceleration(obs.speed, speed, *_obstacles(obs, lane), rules))
        return memory, arc(obs, accel, hastened(obs, curvature), max_jerk=6.0, min_speed=-obs.speed)


def _best_lane(obs: Observation) -> Float[Array, "points 3"]:
    """Poses along it. Past its end it runs straight on."""
    assert obs.route_lanes is not None and obs.route_lanes_mask is not None
    assert obs.route_lanes_changes is not None
    row = jnp.argmin(jnp.where(obs.route_lanes_changes < 0, NOWHERE_M, obs.route_lanes_changes))
    index, last = jnp.arange(POINTS), jnp.maximum(jnp.sum(obs.route_lanes_mask[row]) - 1, 0)
    x, y, heading = obs.route_lanes[row, jnp.minimum(index, last), :3].T
    beyond = GUIDE_STEP_M * jnp.maximum(index - last, 0)
    return jnp.column_stack([x + beyond * jnp.cos(heading), y + beyond * jnp.sin(heading), heading])


def _obstacles(obs: Observation, lane: Float[Array, "points 3"]) -> tuple[Values, Values]:
    """The gap to each actor and stop line in the lane, and its speed along it."""
    assert obs.actors is not None and obs.actors_mask is not None
    assert obs.signals is not None and obs.signals_light is not None
    along, aside, heading = _locate(lane, obs.actors[:, :2])
    vx, vy, length, width = obs.actors[:, 3:].T
    in_lane = obs.actors_mask & (along > FRONT_M) & (jnp.abs(aside) < (EGO_WIDTH_M + width) / 2 + 0.2)
    speed, _ = into_axes(vx, vy, jnp.cos(heading), jnp.sin(heading))

    (line, off_entry, _), (exit_, off_exit, _) = (_locate(lane, obs.signals[:, at : at + 2]) for at in (0, 3))
    governs = (jnp.abs(off_entry) < ON_LANE_M) & (jnp.abs(off_exit) < ON_LANE_M) & (exit_ > line)
    closed = (obs.signals_light == Light.RED) | (obs.signals_light == Light.YELLOW)
    stops = governs & closed & (obs.speed**2 / (2 * FIRM_BRAKING_MPS2) < line - 1)
    gaps = jnp.where(in_lane, along - length / 2, NOWHERE_M), jnp.where(stops, line, NOWHERE_M)
    return jnp.concatenate(gaps) - FRONT_M, jnp.concatenate([speed, jnp.zeros_like(line)])


def _locate(lane: Float[Array, "points 3"], xy: Float[Array, "n 2"]) -> tuple[Values, Values, Values]:
    """Along the lane, to its left, and its heading there."""
    index = jax.vmap(index_of_min)((xy[:, :1] - lane[None, :, 0]) ** 2 + (xy[:, 1:] - lane[None, :, 1]) ** 2)
    x, y, heading = lane[index].T
    along, aside = into_axes(xy[:, 0] - x, xy[:, 1] - y, jnp.cos(heading), jnp.sin(heading))
    return GUIDE_STEP_M * index + along, aside, heading
