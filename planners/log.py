"""A planner that repeats the recorded drive."""

import jax.numpy as jnp

from odyssey_jax.geometry.frames import into_axes, norm, unwrap
from odyssey_jax.rules import DT
from odyssey_jax.sim.observation import LOG_ROWS_BEHIND
from odyssey_jax.world.interfaces import Observation, Plan, Planner
from planners.tracking import arc, hastened, steering

_NOW = LOG_ROWS_BEHIND
_ACCEL_RANGE_MPS2 = -3.8, 2.25  # just within the limits of comfort
_PREVIEW_S = 0.35  # steering follows its command about this much later


class LogFollower(Planner):
    """Be where the recorded driver was, when they were there, by way of the controller.

    It shows what a scene and its rules allow. It reads the future, so its score is no planner's result.
    """

    position_gain_hz2: float = 0.8
    speed_gain_hz: float = 1.8
    inputs = ("log",)

    def plan(self, memory: None, obs: Observation) -> tuple[None, Plan]:
        assert obs.log is not None and obs.log_mask is not None
        x, y, heading, logged_speed = obs.log.T
        heading = unwrap(heading)
        # Past its end the log goes straight on, so that the ego does not stall just short of the goal.
        beyond = DT * jnp.cumsum(~obs.log_mask & (jnp.arange(len(x)) + obs.tick >= _NOW))
        onward = beyond * jnp.maximum(logged_speed, 0.5)
        x, y = x + onward * jnp.cos(heading), y + onward * jnp.sin(heading)
        along = jnp.concatenate(
            [
                jnp.zeros(1),
                jnp.cumsum(
                    into_axes(jnp.diff(x), jnp.diff(y), jnp.cos(heading[1:]), jnp.sin(heading[1:]))[0].clip(0)
                ),
            ]
        )

        nearest = jnp.argmin(norm(x, y))
        ahead, offset = into_axes(
            x[nearest], y[nearest], jnp.cos(heading[nearest]), jnp.sin(heading[nearest])
        )
        here = along[nearest] - ahead
        chord = jnp.maximum(0.3 * obs.speed, 1.0)
        turns = jnp.interp(here + _PREVIEW_S * obs.speed + chord * jnp.array([-1, 1]), along, heading)
        course = jnp.interp(here, along, heading)
        curvature = steering(offset, course, (turns[1] - turns[0]) / (2 * chord), obs.speed)

        speed = (along[_NOW + 2] - along[_NOW - 1]) / (3 * DT)
        accel = (along[_NOW + 8] - 2 * along[_NOW + 3] + along[_NOW - 2]) / (5 * DT) ** 2
        accel += self.position_gain_hz2 * (along[_NOW] - here) + self.speed_gain_hz * (speed - obs.speed)
        return memory, arc(obs, jnp.clip(accel, *_ACCEL_RANGE_MPS2), hastened(obs, curvature))
