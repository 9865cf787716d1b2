"""Actions of acceleration and curvature.

They reach the car as plans, through the benchmark's controller. So a policy that has learned with them drives
in just the same way when it is evaluated as a planner.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from odyssey_jax.ego.arcs import SPEED_LEAD_S, circular_plan
from odyssey_jax.errors import InputError
from odyssey_jax.geometry.frames import Values
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.rules import VehicleRules
from odyssey_jax.world.interfaces import Plan

MAX_ACCEL_MPS2, MAX_BRAKING_MPS2 = 3.0, 6.0
MAX_CURVATURE = 0.25  # 1/m
MAX_LATERAL_MPS2 = 5.0
_STEERING_GAIN = 3.0  # the controller takes about a second to turn the wheel, and with this a third of one
_MAX_PLAN_CURVATURE = 0.5  # 1/m

Control = Float[Array, "2"]


def control_plan(obs: Observation, action: Control) -> Plan:
    """The plan for an action of acceleration and curvature. It needs the input "steering".

    Both are shares of their limits, and are clipped to the range from -1 to 1. The acceleration runs from
    -6 m/s^2 over 0 to 3 m/s^2. The curvature is to the left, and its limit is 0.25 1/m, or less where that
    would exceed a lateral acceleration of 5 m/s^2.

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
    if jnp.shape(action) != (2,):
        raise InputError(f"an action is an acceleration and a curvature, not of shape {jnp.shape(action)}")
    return plan_for(jnp.asarray(action), obs.speed, obs.steering_angle)


def plan_for(action: Control, speed: Float[Array, ""], steer: Float[Array, ""]) -> Plan:
    """`control_plan` at this speed [m/s] and steering angle [rad]."""
    (pedal, wheel), wheelbase = jnp.clip(action, -1, 1), VehicleRules.wheelbase_m
    accel = pedal * jnp.where(pedal > 0, MAX_ACCEL_MPS2, MAX_BRAKING_MPS2)
    wanted = jnp.arctan(wheel * curvature_limit(speed) * wheelbase)
    # The controller takes the steering angle over the wheelbase for the car's curvature.
    curvature = (steer + _STEERING_GAIN * (wanted - steer)) / wheelbase
    # A plan that runs backwards brakes harder than one that stands. It fades as the car stops.
    plan_speed = jnp.maximum(speed + SPEED_LEAD_S * accel, -speed)
    return circular_plan(plan_speed, jnp.clip(curvature, -_MAX_PLAN_CURVATURE, _MAX_PLAN_CURVATURE))


def curvature_limit(speed: Values) -> Values:
    """The curvature of the action 1 [1/m]."""
    return MAX_LATERAL_MPS2 / jnp.maximum(speed**2, MAX_LATERAL_MPS2 / MAX_CURVATURE)
