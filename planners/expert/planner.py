"""Propose paths and speeds, roll them out against a forecast, and drive the first tick of the best."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from odyssey_jax.geometry.frames import Values
from odyssey_jax.loops import take
from odyssey_jax.rules import REAR_AXLE_TO_CENTER_M, IdmRules
from odyssey_jax.sim import idm
from odyssey_jax.sim.proposals import FRONT_M, REAR_M, Leads, Motion, Path, Place, clearances, roll_out
from odyssey_jax.sim.surroundings import ACTORS
from odyssey_jax.world.interfaces import Observation, Plan, Planner
from planners.expert.lanes import Lane, read_lanes
from planners.expert.others import STEP_S, TIMES, Others, Tracks, leads, no_tracks, track, watch
from planners.expert.parameters import Costs, Style
from planners.tracking import SPEED_LEAD_S, arc

COMFORT_BRAKING_MPS2, COMFORT_JERK_MPS3 = 3.8, 3.0  # just within the benchmark's limits
HARD_BRAKING_MPS2, HARD_JERK_MPS3 = 8.0, 15.0
YAW_ACCEL_RADPS2 = 1.2
STEERING_S = 0.25  # the time constant that steering is given
LQR_LAG_S, LQR_LAG_M = 0.6, 3.0  # its own is about the root of the sum of their squares
SPEED_S = 1.0  # the time constant of reaching a speed
HALT_S = 0.4  # and that of the end of a hard stop
CREEPING = 0.4  # m/s and m/s^2; below both the ego halts, for only one that stands is never at fault
LINE_GAP_M = 1.0  # from the bumper to a stop line
BODY_M = 2.0  # in a bend, the point this far ahead of the rear axle keeps to the centreline
NEIGHBOUR_M = 1.5, 5.6  # a lane this far aside is the next one
URGENT_M = 120.0  # a lane that ends this soon doubles the cost of being in it
TOUCH_M = 0.1
GRACE_M = 2.0  # how far the bumper may come to rest within a junction
ROLLING_MPS = 2.0  # an ego that is slower than this may be about to stand


class Pace(NamedTuple):
    """A way to choose speeds along a path."""

    share: Values  # of the top speed
    waits: Values  # whether it stops before the next junction
    hard: Values  # whether it brakes as hard as it can

    @property
    def jerk(self) -> Values:
        """The limit [m/s^3]."""
        return jnp.where(self.hard, HARD_JERK_MPS3, COMFORT_JERK_MPS3)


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
        lanes = read_lanes(obs, self.style)
        others, places = watch(tracks, obs, lanes)
        lanes, places = take((lanes, places), PATH_LANES)

        def propose(lane: Lane, place: Place, side: Values) -> tuple[Array, Array, Array]:
            offsets, path, curvature = self._join(lane, side, obs.speed)
            ahead = leads(others, place, lane.path, offsets)
            motion, accel = jax.vmap(lambda pace: self._drive(lane, pace, ahead, obs))(PACES)
            cost = jax.vmap(lambda *drive: self._judge(lane, path, *drive, others))(PACES, motion)
            cost += self.costs.nudge * jnp.abs(side)
            return cost + self._lane_cost(lane, memory), accel[:, 0], curvature

        cost, accel, curvature = jax.vmap(propose)(lanes, places, PATH_SIDES)
        is_open = (PATH_LANES == 0) | (lanes.exists & (jnp.abs(lanes.path.y[:, 0]) < NEIGHBOUR_M[1]))
        path, row = jnp.divmod(jnp.argmin(jnp.where(is_open[:, None], cost, jnp.inf)), len(PACES.share))
        pace = take(jax.tree.map(jnp.asarray, PACES), row)
        curvature = _hurried(curvature[path], yaw_rate, obs.speed)
        backwards = jnp.where(pace.hard, -SPEED_LEAD_S * HARD_BRAKING_MPS2, 0.0)
        plan = arc(obs, accel[path, row], curvature, max_jerk=pace.jerk, min_speed=backwards)
        return Memory(tracks, lanes.path.y[path, 0]), plan

    def _join(self, lane: Lane, side: Values, speed: Values) -> tuple[Float[Array, " points"], Path, Values]:
        """The critically damped way into a lane: its offsets, its poses and its first curvature."""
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
        gentle = {"accel_mps2": style.accel_mps2, "comfortable_decel_mps2": style.braking_mps2}
        following = IdmRules(min_gap_m=style.min_gap_m, headway_s=style.headway_s, **gentle)
        stopping = IdmRules(min_gap_m=LINE_GAP_M, headway_s=SPEED_LEAD_S, **gentle)
        stop = jnp.where(pace.waits, jnp.minimum(lane.stop, lane.junction[0]), lane.stop)

        def law(now: Motion, ahead: Leads) -> Values:
            top = lane.path.sample(lane.top_speed, now.arc + SPEED_S * now.speed)
            free = jnp.clip((pace.share * top - now.speed) / SPEED_S, -style.braking_mps2, style.accel_mps2)
            gap, room = ahead.arc - now.arc - FRONT_M, stop - now.arc - FRONT_M
            # The IDM's wanted gap would turn negative behind a much faster lead.
            behind = idm.raw_acceleration(
                now.speed, jnp.inf, gap, jnp.minimum(ahead.speed, now.speed + 3), following
            )
            accel = jnp.min(jnp.where(ahead.in_the_way & (gap > -FRONT_M), behind, free))
            accel = jnp.minimum(
                jnp.minimum(accel, free), idm.raw_acceleration(now.speed, jnp.inf, room, 0.0, stopping)
            )
            halts = (pace.share == 0) | (jnp.maximum(now.speed, accel) < CREEPING)
            firmest = jnp.where(
                pace.hard,
                jnp.minimum(now.speed / HALT_S, HARD_BRAKING_MPS2),
                jnp.minimum(now.speed / SPEED_LEAD_S, COMFORT_BRAKING_MPS2),
            )
            return jnp.where(halts, -firmest, jnp.maximum(accel, -firmest))

        start = Motion(jnp.zeros(()), obs.speed, obs.acceleration[0])
        return roll_out(law, start, ahead, dt=STEP_S, max_jerk=pace.jerk)

    def _judge(self, lane: Lane, path: Path, pace: Pace, motion: Motion, others: Others) -> Values:
        """The cost of one drive: its dangers less its progress."""
        costs = self.costs
        gap = clearances(*lax.stop_gradient((path.ego_boxes(motion.arc), others.claims)))
        danger = costs.collision * (gap < TOUCH_M) + costs.near_miss * jnp.clip(
            1 - gap / costs.near_miss_m, 0, 1
        )
        weight = jnp.exp(-TIMES / costs.trust_s) * (0.2 + 0.8 * jnp.tanh(motion.speed / ROLLING_MPS))
        danger = jnp.sum(jnp.where(others.avoidable, jnp.max(danger * weight[:, None], axis=0), 0.0))

        end, (entry, exit_) = motion.arc[-1], lane.junction
        inside = (end > jnp.maximum(entry - FRONT_M, 0) + GRACE_M) & (end - REAR_M < exit_)
        lingers = inside & ((motion.speed[-1] < ROLLING_MPS) | (pace.share < 1))
        return danger + costs.blocking * lingers + costs.hard_braking * pace.hard - end

    def _lane_cost(self, lane: Lane, memory: Memory) -> Values:
        urgency = 1 + (URGENT_M / jnp.maximum(lane.reach, URGENT_M / 4)) ** 2
        changes = jnp.abs(lane.path.y[0] - memory.lane_y) > NEIGHBOUR_M[0]
        change = self.costs.lane_change * jnp.where(lane.in_junction, 4.0, 1.0)
        return self.costs.wrong_lane * urgency * lane.changes_due + change * changes


def _hurried(curvature: Values, yaw_rate: Values, speed: Values) -> Values:
    """The curvature to ask of the controller, so that steering reaches this one in `STEERING_S`."""
    speed = jnp.maximum(speed, 0.01)
    now = yaw_rate / speed
    rate = jnp.clip((curvature - now) / STEERING_S, -YAW_ACCEL_RADPS2 / speed, YAW_ACCEL_RADPS2 / speed)
    return now + rate * jnp.hypot(LQR_LAG_S, LQR_LAG_M / jnp.maximum(speed, 1.0))
