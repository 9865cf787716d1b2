"""Propose paths and speeds, roll them out against a forecast, and drive the first tick of the best."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from odyssey_jax.geometry.boxes import separation
from odyssey_jax.geometry.frames import Values
from odyssey_jax.loops import take
from odyssey_jax.rules import REAR_AXLE_TO_CENTER_M
from odyssey_jax.sim.proposals import FRONT_M, REAR_M, Leads, Motion, Path, Place, crowding, roll_out
from odyssey_jax.sim.surroundings import ACTORS
from odyssey_jax.world.interfaces import Observation, Plan, Planner
from planners.expert.lanes import Lane, read_lanes
from planners.expert.others import STEP_S, TIMES, Others, Tracks, forecast, leads, no_tracks, track
from planners.expert.parameters import Costs, Style
from planners.tracking import SPEED_LEAD_S, arc

COMFORT_BRAKING_MPS2, COMFORT_JERK_MPS3 = 3.8, 3.0  # just within the benchmark's limits
HARD_BRAKING_MPS2, HARD_JERK_MPS3 = 8.0, 15.0
YAW_ACCEL_RADPS2 = 1.2
STEERING_S = 0.25  # the time constant that steering is given
LQR_LAG_S, LQR_LAG_M = 0.6, 3.0  # its own is about the root of the sum of their squares
SPEED_S = 1.0  # the time constant of reaching a speed
LINE_GAP_M = 1.0  # from the bumper to a stop line
BODY_M = 2.0  # in a bend, the point this far ahead of the rear axle keeps to the centreline
NEIGHBOUR_M = 1.5, 5.6  # a lane this far aside is the next one
URGENT_M = 120.0  # a lane that ends this soon doubles the cost of being in it
TOUCH_M = 0.1
ROLLING_MPS = 2.0  # an ego that is slower than this may be about to stand


class Pace(NamedTuple):
    """A way to choose speeds along a path."""

    share: Values  # of the top speed
    waits: Values  # whether it stops before the next junction
    hard: Values  # whether it brakes as hard as it can


# Which of the nearest lanes each path leads into, and to which side of its centreline.
PATH_LANES, PATH_SIDES = np.array([0, 0, 0, 1, 2]), np.array([0, 1, -1, 0, 0], np.float32)
PACES = Pace(*np.array([(1, 0, 0), (1, 1, 0), (0.6, 0, 0), (0.3, 0, 0), (0, 0, 0), (0, 0, 1)], np.float32).T)


class Memory(NamedTuple):
    """The other actors, and how far to the left the lane lay that the ego was heading for [m]."""

    tracks: Tracks
    lane_y: Float[Array, ""]


class Expert(Planner):
    """Follow the route's lanes, change lanes in time for turns, stop at red and yield.

    It sees true boxes, so its score cannot be set beside a camera planner's. It never sees the future.

    >>> Expert(style=Style(limit_share=0.8)).style.limit_share
    0.8
    """

    style: Style = Style()
    costs: Costs = Costs()
    inputs = ("actors", "signals", "route_lanes")

    def init(self, key: PRNGKeyArray) -> Memory:
        return Memory(no_tracks(ACTORS), jnp.zeros(()))

    def plan(self, memory: Memory, obs: Observation) -> tuple[Memory, Plan]:
        yaw_rate = -obs.velocity[1] / REAR_AXLE_TO_CENTER_M
        tracks = track(memory.tracks, obs, yaw_rate)
        others, lanes = forecast(tracks, obs), read_lanes(obs, self.style)
        places = jax.vmap(lambda path: path.locate(others.now.x, others.now.y))(lanes.path)
        lanes, places = take((lanes, places), PATH_LANES)

        def propose(lane: Lane, place: Place, side: Values) -> tuple[Array, Array, Array]:
            offsets, path, curvature = self._join(lane, side, obs.speed)
            ahead = leads(others, place, lane.path, offsets)
            motion, accel = jax.vmap(lambda pace: self._drive(lane, pace, ahead, obs))(PACES)
            cost = jax.vmap(lambda motion: self._judge(lane, path, motion, others))(motion)
            cost += self.costs.hard_braking * PACES.hard + self.costs.nudge * jnp.abs(side)
            return cost + self._lane_cost(lane, memory), accel[:, 0], curvature

        cost, accel, curvature = jax.vmap(propose)(lanes, places, PATH_SIDES)
        is_open = (PATH_LANES == 0) | (lanes.exists & (jnp.abs(lanes.path.y[:, 0]) < NEIGHBOUR_M[1]))
        path, pace = jnp.divmod(jnp.argmin(jnp.where(is_open[:, None], cost, jnp.inf)), len(PACES.share))
        jerk = jnp.where(jnp.asarray(PACES.hard)[pace] > 0, HARD_JERK_MPS3, COMFORT_JERK_MPS3)
        plan = arc(obs, accel[path, pace], _hurried(curvature[path], yaw_rate, obs.speed), max_jerk=jerk)
        return Memory(tracks, lanes.path.y[path, 0]), plan

    def _join(self, lane: Lane, side: Values, speed: Values) -> tuple[Float[Array, " points"], Path, Values]:
        """The critically damped way from the ego into a lane: its offsets, its poses and its first curvature."""
        centre = lane.path
        here = centre.locate(jnp.zeros(1), jnp.zeros(1))
        aim = side * lane.slack_m + lane.curvature * BODY_M**2 / 2
        error, slope = here.aside[0] - aim[0], -jnp.clip(centre.heading[0], -1.0, 1.0)
        settle = (self.style.settle_m + self.style.settle_s * speed) * (1 + 0.15 * jnp.abs(error))
        rate, decay = slope + error / settle, jnp.exp(-centre.arc / settle)
        offsets = aim + (error + rate * centre.arc) * decay
        path = centre.shifted(offsets, (slope - rate * centre.arc / settle) * decay)
        bend = centre.sample(lane.curvature, 0.5 + 1.5 * STEERING_S * speed)
        return offsets, path, bend - (slope + rate) / settle

    def _drive(self, lane: Lane, pace: Pace, ahead: Leads, obs: Observation) -> tuple[Motion, Array]:
        """Towards a share of the top speed, and by the IDM behind whatever is ahead."""
        style = self.style
        ease = jnp.sqrt(style.accel_mps2 * style.braking_mps2)
        stop = jnp.where(pace.waits > 0, jnp.minimum(lane.stop, lane.junction[0]), lane.stop)

        def law(now: Motion, ahead: Leads) -> Values:
            top = lane.path.sample(lane.top_speed, now.arc + SPEED_S * now.speed)
            free = jnp.clip((pace.share * top - now.speed) / SPEED_S, -COMFORT_BRAKING_MPS2, style.accel_mps2)
            free = jnp.where(pace.share > 0, jnp.maximum(free, -style.braking_mps2), -COMFORT_BRAKING_MPS2)
            gap, room = ahead.arc - now.arc - FRONT_M, stop - now.arc - FRONT_M
            traffic = crowding(
                now.speed,
                gap,
                ahead.speed,
                min_gap_m=style.min_gap_m,
                headway_s=style.headway_s,
                ease_mps2=ease,
            )
            line = crowding(
                now.speed, room, 0.0, min_gap_m=LINE_GAP_M, headway_s=SPEED_LEAD_S, ease_mps2=ease
            )
            worst = jnp.maximum(jnp.max(jnp.where(ahead.in_the_way & (gap > -FRONT_M), traffic, 0.0)), line)
            accel = jnp.maximum(jnp.minimum(free, style.accel_mps2 * (1 - worst)), -COMFORT_BRAKING_MPS2)
            # The controller cannot be asked for less than a standstill.
            return jnp.maximum(jnp.where(pace.hard > 0, -HARD_BRAKING_MPS2, accel), -now.speed / SPEED_LEAD_S)

        start = Motion(jnp.zeros(()), obs.speed, obs.acceleration[0])
        jerk = jnp.where(pace.hard > 0, HARD_JERK_MPS3, COMFORT_JERK_MPS3)
        return roll_out(law, start, ahead, dt=STEP_S, max_jerk=jerk)

    def _judge(self, lane: Lane, path: Path, motion: Motion, others: Others) -> Values:
        """The cost of one drive: its dangers less its progress."""
        costs, motion = self.costs, jax.lax.stop_gradient(motion)
        gap = separation(
            jax.tree.map(lambda column: column[:, None], path.ego_boxes(motion.arc)), others.claims
        )
        danger = costs.collision * (gap < TOUCH_M) + costs.near_miss * jnp.clip(
            1 - gap / costs.near_miss_m, 0, 1
        )
        weight = jnp.exp(-TIMES / costs.trust_s) * (0.2 + 0.8 * jnp.tanh(motion.speed / ROLLING_MPS))
        danger = jnp.sum(jnp.where(others.avoidable, jnp.max(danger * weight[:, None], axis=0), 0.0))

        end = motion.arc[-1]
        inside = (end + FRONT_M > lane.junction[0] + GRACE_M) & (end - REAR_M < lane.junction[1])
        return danger + costs.blocking * (inside & (motion.speed[-1] < ROLLING_MPS)) - end

    def _lane_cost(self, lane: Lane, memory: Memory) -> Values:
        urgency = 1 + (URGENT_M / jnp.maximum(lane.reach, URGENT_M / 4)) ** 2
        changes = jnp.abs(lane.path.y[0] - memory.lane_y) > NEIGHBOUR_M[0]
        change = self.costs.lane_change * jnp.where(lane.in_junction, 4.0, 1.0)
        return self.costs.wrong_lane * urgency * lane.changes_due + change * changes


GRACE_M = 2.0


def _hurried(curvature: Values, yaw_rate: Values, speed: Values) -> Values:
    """The curvature to ask of the controller, so that steering reaches this one in `STEERING_S`."""
    speed = jnp.maximum(speed, 0.01)
    now = yaw_rate / speed
    rate = jnp.clip((curvature - now) / STEERING_S, -YAW_ACCEL_RADPS2 / speed, YAW_ACCEL_RADPS2 / speed)
    return now + rate * jnp.hypot(LQR_LAG_S, LQR_LAG_M / jnp.maximum(speed, 1.0))
