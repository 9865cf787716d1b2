"""What the expert makes of oncoming traffic, in the Frenet frame of its own lane.

Such traffic keeps to its side unless it can turn off. If it strays into the ego's lane all the same, the ego
brakes and keeps to the far side, which leaves it the most time and room to go back.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from odyssey_jax.geometry.frames import Values
from odyssey_jax.navsim.pdm.paths import Place
from odyssey_jax.rules import EGO_WIDTH_M
from planners.expert.forecast import PASSING_M, Forecast, aside_soon, is_oncoming
from planners.expert.paths import Lane

TURNING_MPS = 8.5  # nobody turns off faster than this
HEAD_ON_S = 5.0  # the ego gives way to a car that it would meet within this time
DRIVING_MPS = 3.0  # a slower one can stop at once, and is left to the IDM


def keeps_clear(forecast: Forecast, place: Place, lane: Lane, aside: Values) -> Bool[Array, " actors"]:
    """Oncoming traffic that cannot turn off keeps to its side, whatever a bend makes it seem to do.

    It is clear of an ego that goes to `aside` metres left of its lane's centreline.
    """
    side = jnp.sign(place.aside)
    towards = jnp.maximum(jnp.maximum(side * aside, -side * lane.path.y[0]), lane.slack_m)
    clear = jnp.abs(aside_soon(forecast, place)) > _abreast_m(forecast) + towards
    return _cannot_turn_off(forecast, place, lane) & clear


def refuge(before: Values, forecast: Forecast, place: Place, lane: Lane, speed: Values) -> Values:
    """The side away from a car that comes head on: 1 is left, -1 is right, and 0 means that none comes.

    It stays what it was `before`, since a car in the middle of the lane no longer shows where it came from.
    """
    theirs = forecast.speed[0]
    soon = (place.arc > 0) & (place.arc < HEAD_ON_S * (speed + theirs)) & (theirs > DRIVING_MPS)
    in_lane = jnp.abs(aside_soon(forecast, place)) < _abreast_m(forecast) - PASSING_M
    comes = forecast.avoidable & _cannot_turn_off(forecast, place, lane) & soon & in_lane
    away = -jnp.sign(jnp.sum(jnp.where(comes, place.aside, 0.0)))
    return jnp.where(jnp.any(comes) & (before != 0), before, away)


def _abreast_m(forecast: Forecast) -> Values:
    """How far apart the centres are when each passes the ego with just enough room."""
    return (forecast.now.width + EGO_WIDTH_M) / 2 + PASSING_M


def _cannot_turn_off(forecast: Forecast, place: Place, lane: Lane) -> Bool[Array, " actors"]:
    between_junctions = ~lane.in_junction & (place.arc < lane.junction[0] - forecast.now.length)
    return is_oncoming(forecast.now, place) & (between_junctions | (forecast.speed[0] > TURNING_MPS))
