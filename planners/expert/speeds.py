"""The expert's speed policies, and their rollouts along a path.

A policy aims at a share of the lane's top speed. Its acceleration [m/s^2] is the least of three: the one that
reaches that speed in `SPEED_S`, the IDM's towards the next place to stop, and the IDM's behind each actor on
the path. Braking and jerk stay within the benchmark's limits of comfort, except in the one hard policy.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.frames import Values
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.loops import take
from odyssey_jax.navsim.pdm.paths import FRONT_M, Motion, roll_out
from odyssey_jax.rules import IdmRules
from odyssey_jax.traffic.idm import raw_acceleration
from odyssey_jax.xla import stored
from planners.expert.forecast import STEP_S, Forecast, FrenetActors
from planners.expert.parameters import Style
from planners.expert.paths import Lane
from planners.tracking import SPEED_LEAD_S

COMFORT_BRAKING_MPS2, COMFORT_JERK_MPS3 = 3.8, 3.0  # just within the benchmark's limits
HARD_BRAKING_MPS2, HARD_JERK_MPS3 = 8.0, 15.0
FLICKER_TICKS = 2  # an alarm that lasts no longer is met in comfort
SPEED_S = 1.0  # the time constant of reaching a speed
HALT_S = 0.35  # and that of the very end of a stop
LAST_BRAKING_MPS2 = 0.5  # left to itself, the controller would creep on for seconds
FADING_MPS3 = 1.6  # the jerk with which a firm stop lets go of the brakes, so as to stand soon
BOUNCE_MPS2 = 1.0  # by which braking may exceed what fades in that time
CREEPING = 0.4  # m/s and m/s^2; below both the ego halts, for only one that stands is never at fault
LINE_GAP_M = 1.0  # from the bumper to a stop line
STOPPING_MPS = 3.0  # a lead that slows below this gets up to twice the least gap, since it may have stalled
PULLING_AWAY_MPS = 3.0  # behind a lead that is faster by more, the IDM's wanted gap would turn negative


class SpeedPolicy(NamedTuple):
    """A rule for choosing speeds along a path."""

    share: Values  # of the top speed; zero brakes to a halt
    waits: Values  # whether it stops before the next junction
    hard: Values | Bool[Array, "..."]  # whether it gives up comfort

    @property
    def jerk(self) -> Values:
        """The limit [m/s^3]."""
        return jnp.where(self.hard, HARD_JERK_MPS3, COMFORT_JERK_MPS3)

    def firmest(self, speed: Values) -> Values:
        """The limit of braking [m/s^2]."""
        hard = jnp.minimum(speed / HALT_S, HARD_BRAKING_MPS2)
        gentle = jnp.clip(speed / SPEED_LEAD_S, LAST_BRAKING_MPS2, COMFORT_BRAKING_MPS2)
        fading = jnp.sqrt(2 * FADING_MPS3 * jnp.maximum(speed, 1e-3))
        gentle = jnp.where(self.share == 0, jnp.minimum(fading, COMFORT_BRAKING_MPS2), gentle)
        return jnp.where(self.hard, hard, jnp.minimum(hard, gentle))


SPEED_POLICIES = SpeedPolicy(
    *np.array([(1, 0, 0), (1, 1, 0), (0.6, 0, 0), (0.3, 0, 0), (0, 0, 0), (0, 0, 1)], np.float32).T
)


def jerk_limit(alarms: Int[Array, ""], obs: Observation) -> Values:
    """For this tick [m/s^3], where the hard policy has been the best on so many ticks in a row.

    A short alarm is often a flicker of the forecast, so comfort is given up only on the third tick. The
    brakes must also let go in time: the car cannot reverse, and would bounce off a standstill.
    """
    hard = (alarms > FLICKER_TICKS) | _bounces(obs)
    return jnp.where(hard, HARD_JERK_MPS3, COMFORT_JERK_MPS3 * jnp.maximum(alarms, 1))


def _bounces(obs: Observation) -> Bool[Array, ""]:
    return obs.acceleration[0] < -obs.speed / HALT_S - BOUNCE_MPS2


def roll_out_all(
    lanes: Lane, ahead: FrenetActors, forecast: Forecast, obs: Observation, style: Style
) -> tuple[Motion, Float[Array, "paths policies steps"]]:
    """Each of `SPEED_POLICIES` along each path. The pairs share one axis, which then vectorises."""
    paths, policies = np.indices((len(lanes.stop), len(SPEED_POLICIES.share)))
    paths[:, SPEED_POLICIES.share == 0] = 0  # braking to a halt is the same on every path
    (paths, policies), rows = np.unique([paths.ravel(), policies.ravel()], axis=1, return_inverse=True)
    lanes, ahead = stored(take((lanes, ahead), paths))
    drive = jax.vmap(lambda lane, policy, ahead: _drive(lane, policy, ahead, forecast, obs, style))
    found = drive(lanes, take(SPEED_POLICIES, policies), ahead)
    return stored(take(found, rows.reshape(-1, len(SPEED_POLICIES.share))))


def _drive(
    lane: Lane, policy: SpeedPolicy, ahead: FrenetActors, forecast: Forecast, obs: Observation, style: Style
) -> tuple[Motion, Float[Array, " steps"]]:
    """Towards a share of the top speed, and by the IDM behind whatever is ahead."""
    following = IdmRules(
        min_gap_m=style.min_gap_m,
        headway_s=style.headway_s,
        accel_mps2=style.accel_mps2,
        comfortable_decel_mps2=style.braking_mps2,
    )
    stopping = following.replace(min_gap_m=LINE_GAP_M, headway_s=SPEED_LEAD_S)
    unhindered = jnp.asarray(jnp.inf)  # as the desired speed, which leaves only the IDM's reaction to a lead
    stop = jnp.where(policy.waits, jnp.minimum(lane.stop, lane.junction[0]), lane.stop)

    def law(now: Motion, step: tuple[Values, Values, Values]) -> Values:
        speed, front, leads = now.speed, now.arc + FRONT_M, ahead.leads(*step)
        wanted = policy.share * lane.path.sample(lane.top_speed, now.arc + SPEED_S * speed)
        accel = jnp.clip((wanted - speed) / SPEED_S, -style.braking_mps2, style.accel_mps2)
        accel = jnp.minimum(accel, raw_acceleration(speed, unhindered, stop - front, jnp.zeros(()), stopping))
        lead_speed = jnp.minimum(leads.speed, speed + PULLING_AWAY_MPS)
        gap = leads.arc - front - style.min_gap_m * jnp.maximum(1 - jnp.abs(leads.speed) / STOPPING_MPS, 0)
        behind = raw_acceleration(speed, unhindered, gap, lead_speed, following)
        ahead_on_path = leads.in_the_way & (leads.arc > now.arc)
        accel = jnp.minimum(accel, jnp.min(jnp.where(ahead_on_path, behind, jnp.inf)))
        halts = (policy.share == 0) | (jnp.maximum(speed, accel) < CREEPING)
        return jnp.where(halts, -policy.firmest(speed), jnp.maximum(accel, -policy.firmest(speed)))

    start = Motion(jnp.zeros_like(obs.speed), obs.speed, obs.acceleration[0])
    # As in `jerk_limit`. If it let go of the brakes gently, a policy that drives on would seem to stop.
    jerk = jnp.where(_bounces(obs), HARD_JERK_MPS3, policy.jerk)
    return roll_out(law, start, forecast.steps, dt=STEP_S, max_jerk=jerk)
