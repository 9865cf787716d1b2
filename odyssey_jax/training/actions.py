"""Actions of acceleration and curvature.

They reach the car as plans, through the benchmark's controller. So a policy that has learned with them drives
in just the same way when it is evaluated as a planner.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from odyssey_jax.ego.arcs import SPEED_LEAD_S, circular_plan
from odyssey_jax.errors import InputError
from odyssey_jax.geometry.frames import Values
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.rules import DT, VehicleRules
from odyssey_jax.world.interfaces import Plan

MAX_ACCEL_MPS2, MAX_BRAKING_MPS2 = 3.0, 6.0
MAX_CURVATURE = 0.25  # 1/m
MAX_LATERAL_MPS2 = 5.0
_STEERING_GAIN = 3.0  # the controller takes about a second to turn the wheel, and with this a third of one
_MAX_PLAN_CURVATURE = 0.5  # 1/m

# Smooth actions keep a margin to `ComfortRules`. Trained planners depend on these numbers.
_SMOOTH_ACCEL_MPS2, _SMOOTH_BRAKING_MPS2, _SMOOTH_JERK_MPS3 = 2.2, 3.8, 3.1
_EASING_HZ = 1.0  # the most braking for each m/s of speed
_SMOOTH_YAW_RADPS = 0.8
_YAW_LEAD_RADPS = 0.33  # of the wanted yaw rate over the present one, which limits the yaw acceleration
_EMERGENCY_PEDAL = -0.75

Control = Float[Array, "2"]


def control_plan(obs: Observation, action: Control, *, smooth: bool = False) -> Plan:
    """The plan for an action of acceleration and curvature. It needs the input "steering".

    Both are shares of their limits, and are clipped to the range from -1 to 1. The acceleration runs from
    -6 m/s^2 over 0 to 3 m/s^2. The curvature is to the left, and its limit is 0.25 1/m, or less where that
    would exceed a lateral acceleration of 5 m/s^2.

    A `smooth` action is kept within the limits of Comf, unless it asks for more than 4.5 m/s^2 of braking.

    >>> obs = Observation(
    ...     tick=jnp.array(50), speed=jnp.array(10.0), velocity=jnp.array([10.0, 0.0]),
    ...     acceleration=jnp.zeros(2), history=jnp.zeros((4, 7)), command=jnp.zeros(4),
    ...     steering_angle=jnp.array(0.0),
    ... )
    >>> control_plan(obs, jnp.zeros(2))[-1].tolist()
    [40.0, 0.0, 0.0]
    """
    if obs.steering_angle is None:
        raise InputError('control_plan needs an observation with the input "steering"')
    if np.shape(action) != (2,):
        raise InputError(f"an action is an acceleration and a curvature, not of shape {np.shape(action)}")
    return plan_for(jnp.asarray(action), obs.speed, obs.acceleration[0], obs.steering_angle, smooth=smooth)


def plan_for(action: Control, speed: Values, accel_now: Values, steer: Values, *, smooth: bool) -> Plan:
    """`control_plan` at this speed [m/s], acceleration [m/s^2] and steering angle [rad]."""
    (pedal, wheel), wheelbase = jnp.clip(action, -1, 1), VehicleRules.wheelbase_m
    accel = pedal * jnp.where(pedal > 0, MAX_ACCEL_MPS2, MAX_BRAKING_MPS2)
    curvature = wheel * curvature_limit(speed)
    if smooth:
        accel += (1 - emergency(pedal)) * (_comfortable_accel(accel, speed, accel_now) - accel)
        curvature = _comfortable_curvature(curvature, speed, jnp.tan(steer) / wheelbase)
    # The controller takes the steering angle over the wheelbase for the car's curvature.
    curvature = (steer + _STEERING_GAIN * (jnp.arctan(curvature * wheelbase) - steer)) / wheelbase
    # A plan that runs backwards brakes harder than one that stands. It fades as the car stops.
    plan_speed = jnp.maximum(speed + SPEED_LEAD_S * accel, -speed)
    return circular_plan(plan_speed, jnp.clip(curvature, -_MAX_PLAN_CURVATURE, _MAX_PLAN_CURVATURE))


def curvature_limit(speed: Values) -> Values:
    """The curvature of the action 1 [1/m]."""
    return MAX_LATERAL_MPS2 / jnp.maximum(speed**2, MAX_LATERAL_MPS2 / MAX_CURVATURE)


def emergency(pedal: Any) -> Any:
    """How far a smooth action gives up comfort: from 0 at 4.5 m/s^2 of braking to 1 at the hardest."""
    return ((pedal - _EMERGENCY_PEDAL) / (-1 - _EMERGENCY_PEDAL)).clip(0, 1)


def _comfortable_accel(wanted: Values, speed: Values, now: Values) -> Values:
    """Braking eases off before a stop, since the jerk would otherwise come all at once."""
    wanted = jnp.clip(wanted, -jnp.minimum(_EASING_HZ * speed, _SMOOTH_BRAKING_MPS2), _SMOOTH_ACCEL_MPS2)
    most = _SMOOTH_JERK_MPS3 * (DT + VehicleRules.accel_lag_s)
    return jnp.clip(wanted, now - most, now + most)


def _comfortable_curvature(wanted: Values, speed: Values, now: Values) -> Values:
    """Both limits are on the yaw rate, which is speed times curvature."""
    speed = jnp.maximum(speed, 1.0)
    yaw_rate = jnp.clip(speed * wanted, -_SMOOTH_YAW_RADPS, _SMOOTH_YAW_RADPS)
    return jnp.clip(yaw_rate / speed, now - _YAW_LEAD_RADPS / speed, now + _YAW_LEAD_RADPS / speed)
