"""The expert: cost every proposal, and hand over the cheapest as its plan.

A proposal is a path with a speed policy. Its cost, in metres of progress, is

    sum over actors of  max over t of  w(t) * (collision * touches + near_miss * nearness)
    + blocking + hard_braking + wrong_lane + lane_change + cut_in + nudge + cut_back + head_on
    - distance driven

Each name is a field of `Costs`, which counts where it applies. The weight w(t) falls as exp(-t / trust_s),
since forecasts grow less certain, and is lower for an ego that stands, which is not at fault.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from odyssey_jax.episode.notes import Lines, Notes, Points
from odyssey_jax.episode.planner import Planner
from odyssey_jax.fingerprint import code_hash
from odyssey_jax.geometry.boxes import Boxes
from odyssey_jax.geometry.frames import Values
from odyssey_jax.inputs.actors import ACTORS
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.loops import take
from odyssey_jax.navsim.pdm.paths import FRONT_M, REAR_M, Motion, Path, Place, clearances, larger
from odyssey_jax.rules import EGO_WIDTH_M
from odyssey_jax.world.interfaces import Plan
from odyssey_jax.xla import single_precision, stored
from planners.expert.forecast import (
    STEP_S,
    TIMES,
    WATCHED,
    Forecast,
    FrenetActors,
    Tracks,
    cuts_in,
    ego_yaw_rate,
    in_frenet_frame,
    no_tracks,
    predict,
    track,
    wary_of_new,
)
from planners.expert.oncoming import keeps_clear, refuge
from planners.expert.parameters import Costs, Style
from planners.expert.passing import find_detour
from planners.expert.paths import NOWHERE_M, Aim, Lane, lag_compensated, path_into, read_lanes
from planners.expert.speeds import SPEED_POLICIES, SpeedPolicy, jerk_limit, roll_out_all
from planners.tracking import MAX_LEAD_RAD, PLAN_TIMES, trajectory

# Which of the nearest lanes each path leads into, and to which side of its centreline.
PATH_LANES, PATH_SIDES = np.array([0, 0, 0, 1, 2, 0]), np.array([0, 1, -1, 0, 0, 0], np.float32)
IS_DETOUR = np.arange(len(PATH_LANES)) == 5  # the last goes round what stands in the ego's lane
NEXT_LANE_M = 1.5, 5.6  # a lane between these distances aside is the next one
SHORT_LANE_M = 30.0  # a lane that ends sooner is not worth moving into
URGENT_M = 120.0  # a lane that ends this soon doubles the cost of being in it
JUNCTION_CHANGE = 4.0  # times the cost of a lane change elsewhere
DETOUR_NUDGES = 3.0  # the widest detour costs as much as so many nudges, and more than a lane change
TOUCH_M = 0.1
SWERVE_LEAD_RAD = 0.5  # in place of `MAX_LEAD_RAD` on a detour, which may need full lock from a standstill
GRACE_M = 2.0  # how far the bumper may come to rest within a junction
ROLLING_MPS = 2.0  # an ego that is slower than this may be about to stand
STANDING_MPS = 0.05  # an ego that is faster than this can be at fault
STANDING_BLAME, CREEPING_BLAME = 0.15, 0.6  # of the cost of a collision
SHOWN_POINTS, SHOWN_STOP_M = slice(0, 31, 3), 100.0  # in its notes: every 6 m of a path's first 60 m


class Memory(NamedTuple):
    """What the last tick leaves to this one."""

    tracks: Tracks
    lane_y: Float[Array, ""]  # how far to the left the lane lay that the ego was heading for [m]
    alarms: Int[Array, ""]  # on how many ticks in a row the best proposal braked hard
    waited_s: Float[Array, ""]  # behind what stands in the lane
    passing: Bool[Array, ""]  # whether the best proposal went round it
    refuge: Float[Array, ""]  # the side away from a car that comes head on, or 0


class Reasons(NamedTuple):
    """The expert's notes. The numbers are those of the proposal that it chose."""

    cost: Float[Array, ""]
    path: Int[Array, ""]  # its place in `PATH_LANES`
    speed_policy: Int[Array, ""]  # and in `SPEED_POLICIES`
    top_speed_mps: Float[Array, ""]
    accel_mps2: Float[Array, ""]
    aside_m: Float[Array, ""]  # how far to the left of its lane's centreline the path leads
    stop_m: Float[Array, ""]  # from the rear axle to where the lane makes it stop, or `SHOWN_STOP_M`
    chosen: Lines  # the next 4 s
    paths: Lines  # each with the cost of its cheapest proposal
    proposals: Points  # where each ends, with its cost


class Choice(NamedTuple):
    """What one tick comes to."""

    memory: Memory
    plan: Plan  # the poses, adjusted to a controller that gets a new plan on every tick
    poses: Plan  # of the best proposal
    reasons: Reasons


class Expert(Planner):
    """Follow the route's lanes, change them in time for turns, stop at red, yield and pass what stands.

    It sees true boxes, so its score cannot be set beside a camera planner's. It never sees the future.

    >>> Expert(style=Style(limit_share=0.8)).style.limit_share
    0.8
    """

    style: Style = Style()
    costs: Costs = Costs()
    inputs = ("actors", "lanes", "signals", "route_lanes")

    @single_precision
    def init(self, key: PRNGKeyArray) -> Memory:
        zero = jnp.zeros(())
        return Memory(no_tracks(ACTORS), zero, jnp.int32(0), zero, jnp.array(False), zero)

    def plan(self, memory: Memory, obs: Observation) -> tuple[Memory, Plan]:
        return self._choose(memory, obs)[:2]

    def _noted_plan(self, memory: Memory, obs: Observation) -> tuple[Memory, Plan, Notes]:
        if type(self).plan is not Expert.plan:  # a subclass may drive something else
            return super()._noted_plan(memory, obs)
        memory, plan, _, reasons = self._choose(memory, obs)
        return memory, plan, reasons._asdict()

    def _whole_plan(self, memory: Memory, obs: Observation) -> Plan:
        return self._choose(memory, obs).poses

    @single_precision
    def _choose(self, memory: Memory, obs: Observation) -> Choice:
        if type(self) is Expert:
            return _traced_once(code_hash(__name__), self, memory, obs)
        return self._best_proposal(memory, obs)

    def _best_proposal(self, memory: Memory, obs: Observation) -> Choice:
        yaw_rate = ego_yaw_rate(obs)
        tracks, lanes = track(memory.tracks, obs, yaw_rate), read_lanes(obs, self.style)
        # In the middle of a pass, the next lane may be the nearest.
        swaps = (
            memory.passing & (jnp.argmin(jnp.abs(lanes.path.y[:2, 0] - memory.lane_y)) == 1) & lanes.exists[1]
        )
        lanes = stored(take(lanes, jnp.where(swaps, np.array([1, 0, 2]), np.arange(3))))
        forecast, places = predict(wary_of_new(tracks, memory.tracks, obs), obs, lanes)
        own_lane, own_place = take((lanes, places), 0)
        detour, waited_s = find_detour(obs, own_lane, forecast, own_place, memory.waited_s, self.style)
        side = refuge(memory.refuge, forecast, own_place, own_lane, obs.speed)
        lanes, places = stored(take((lanes, places), PATH_LANES))
        aims = Aim(
            aside=jnp.where(IS_DETOUR, detour.aside, PATH_SIDES * lanes.slack_m),
            within=jnp.where(IS_DETOUR, detour.start, NOWHERE_M),
            until=jnp.where(IS_DETOUR, detour.end, NOWHERE_M),
        )

        def propose(lane: Lane, place: Place, aim: Aim) -> tuple[Path, Array, FrenetActors, Array]:
            offsets, path, curvature = path_into(lane, aim, obs.speed, self.style)
            cutting_in = cuts_in(forecast, place, obs.speed, self.style.headway_s / 2)
            ahead = in_frenet_frame(forecast, place, lane.path, offsets)
            return path, curvature, ahead, self._path_cost(lane, aim.aside, cutting_in, memory)

        def costs_of(lane: Lane, path: Path, aside: Values, motions: Motion) -> Array:
            avoidable = forecast.avoidable & ~keeps_clear(forecast, own_place, own_lane, aside)
            watched = forecast._replace(avoidable=avoidable)
            risk = jax.vmap(lambda motion: self._collision_cost(path, motion, watched))(motions)
            cost_of = jax.vmap(lambda policy, motion: self._policy_cost(lane, policy, motion))
            return risk + cost_of(SPEED_POLICIES, motions)

        paths, curvature, ahead, path_cost = stored(jax.vmap(propose)(lanes, places, aims))
        ahead = ahead._replace(reach=jnp.where(IS_DETOUR[:, None] & detour.clears[None], 0.0, ahead.reach))
        motions, accel = roll_out_all(lanes, ahead, forecast, obs, self.style)
        # Once close to an obstacle, it keeps to the detour, which leads back after it.
        committed = memory.passing & detour.is_close
        path_cost += self.costs.cut_back * (committed & ~IS_DETOUR & (PATH_LANES == 0))
        cost = jax.vmap(costs_of)(lanes, paths, aims.aside, motions) + path_cost[:, None]
        lane_y = lanes.path.y[:, 0]
        cost += self._head_on_cost(side, lane_y - lane_y[0] + aims.aside)
        is_next = lanes.exists & (jnp.abs(lane_y) < NEXT_LANE_M[1])
        is_next &= (lanes.reach > SHORT_LANE_M) | (lanes.changes_due < own_lane.changes_due)
        is_open = jnp.where(IS_DETOUR, detour.is_open, (PATH_LANES == 0) | is_next)
        path, row = jnp.divmod(jnp.argmin(jnp.where(is_open[:, None], cost, jnp.inf)), cost.shape[1])
        policy = take(jax.tree.map(jnp.asarray, SPEED_POLICIES), row)
        curvature = lag_compensated(curvature[path], yaw_rate, obs.speed)
        alarms = jnp.where(policy.hard, memory.alarms + 1, 0)
        best, travel = take(paths, path), jnp.interp(PLAN_TIMES, TIMES, motions.arc[path, row])
        passing = jnp.asarray(IS_DETOUR)[path]
        lead = jnp.where(passing, SWERVE_LEAD_RAD, MAX_LEAD_RAD)
        jerk = jerk_limit(alarms, obs)
        plan = trajectory(obs, best, travel, accel[path, row, 0], curvature, max_jerk=jerk, max_lead=lead)
        poses = jnp.stack([best.sample(values, travel) for values in (best.x, best.y, best.heading)], axis=1)
        xy = jnp.stack([paths.x, paths.y], axis=-1)
        ends = jax.vmap(Path.sample)(paths, xy, motions.arc[..., -1])
        reasons = Reasons(
            cost=cost[path, row],
            path=path,
            speed_policy=row,
            top_speed_mps=lanes.top_speed[path, 0],
            accel_mps2=accel[path, row, 0],
            aside_m=aims.aside[path],
            stop_m=jnp.minimum(lanes.stop[path], SHOWN_STOP_M),
            chosen=Lines(poses),
            paths=Lines(xy[:, SHOWN_POINTS], cost.min(axis=1), is_open),
            proposals=Points(ends, cost, is_open[:, None]),
        )
        memory = Memory(tracks, lane_y[path], alarms, waited_s, passing, side)
        return Choice(memory, plan, poses, lax.stop_gradient(reasons))

    def _collision_cost(self, path: Path, motion: Motion, forecast: Forecast) -> Values:
        """The worst moment with each actor, added up. Sooner and faster is worse."""
        costs = self.costs

        def worse(worst: Array, step: tuple[Boxes, Boxes, Array]) -> tuple[Array, None]:
            ego, occupancy, weight = step
            gap = clearances(ego, occupancy)
            nearness = jnp.where(gap > 0, larger(1 - gap / costs.near_miss_m, 0.0), 1.0)
            risk = costs.collision * (gap < TOUCH_M) + costs.near_miss * nearness
            return larger(weight * risk, worst), None

        blame = CREEPING_BLAME + (1 - CREEPING_BLAME) * stored(jnp.tanh(motion.speed / ROLLING_MPS))
        blame = jnp.where(jnp.diff(motion.arc, prepend=0) > STANDING_MPS * STEP_S, blame, STANDING_BLAME)
        boxes = lax.stop_gradient((path.ego_boxes(motion.arc), forecast.occupancy))
        weights = stored(blame * stored(jnp.exp(-TIMES / costs.trust_s)))
        worst = lax.scan(worse, jnp.full(WATCHED, -jnp.inf, weights.dtype), (*boxes, weights))[0]
        return jnp.sum(jnp.where(forecast.avoidable, worst, 0.0))

    def _policy_cost(self, lane: Lane, policy: SpeedPolicy, motion: Motion) -> Values:
        """Lingering in a junction and braking hard, less the progress."""
        end, (entry, exit_) = motion.arc[-1], lane.junction
        inside = (end > jnp.maximum(entry - FRONT_M, 0) + GRACE_M) & (end - REAR_M < exit_)
        lingers = inside & ((motion.speed[-1] < ROLLING_MPS) | (policy.share < 1))
        return self.costs.blocking * lingers + self.costs.hard_braking * policy.hard - end

    def _head_on_cost(self, side: Values, aside: Float[Array, " paths"]) -> Float[Array, "paths policies"]:
        """Not keeping to the `refuge`, and driving on."""
        faults = (side * aside <= 0)[:, None].astype(aside.dtype) + (SPEED_POLICIES.share > 0)[None]
        return self.costs.head_on * jnp.abs(side) * faults

    def _path_cost(self, lane: Lane, aside: Values, cutting_in: Bool[Array, ""], memory: Memory) -> Values:
        """Being in a lane that does not lead on, changing lanes, and leaving the centreline."""
        costs = self.costs
        urgency = 1 + (URGENT_M / jnp.maximum(lane.reach, URGENT_M / 4)) ** 2
        changes = jnp.abs(lane.path.y[0] - memory.lane_y) > NEXT_LANE_M[0]
        change = costs.lane_change * jnp.where(lane.in_junction, JUNCTION_CHANGE, 1.0)
        cut_in = costs.cut_in * (cutting_in & (jnp.abs(lane.path.y[0]) > EGO_WIDTH_M))
        wrong_lane = costs.wrong_lane * urgency * lane.changes_due
        return (
            wrong_lane
            + change * changes
            + cut_in
            + costs.nudge * jnp.minimum(jnp.abs(aside) / lane.slack_m, DETOUR_NUDGES)
        )


@functools.partial(jax.jit, static_argnums=0)
def _traced_once(code: str, expert: Expert, memory: Memory, obs: Observation) -> Choice:
    """Tracing takes as long as driving several scenes, so it is done again only when the `code` changes."""
    return expert._best_proposal(memory, obs)
