"""An observation that is written out by hand, with the inputs of the flat observation."""

import jax
import numpy as np

import odyssey_jax as oj


def straight_road(*, actor=None, light=None):
    """At 8 m/s, 0.5 m right of a straight lane. An actor is a row of `actors`, and a light is 30 m ahead."""
    lanes, route, actors, signals = (np.zeros(shape) for shape in ((6, 60, 6), (120, 5), (64, 7), (6, 4)))
    lanes[0], lanes[0, :, 0] = [0, 0.5, 0, 3.2, 13.9, 0], 2 * np.arange(60)
    route[:], route[:, 0] = [0, 0.5, 1, 0, 0], np.arange(120)
    actors[0], signals[0] = actor or 0, [30, 0.5, 0, 30]
    first, seen = np.arange(6) == 0, np.arange(64) < (actor is not None)
    obs = oj.Observation(
        tick=50,
        speed=8.0,
        velocity=np.array([8.0, 0]),
        acceleration=np.zeros(2),
        history=np.zeros((4, 7)),
        command=np.zeros(4),
        route=route,
        route_mask=np.arange(120) < 119,
        actors=actors,
        actors_kind=seen - 1,
        actors_id=seen - 1,
        actors_mask=seen,
        route_lanes=lanes,
        route_lanes_reach=200.0 * first,
        route_lanes_changes=first - 1,
        route_lanes_mask=np.tile(first[:, None], 60),
        route_signals=signals,
        route_signals_light=np.where(first & (light is not None), light or 0, -1),
        route_signals_mask=first & (light is not None),
        yaw_rate=0.0,
        steering_angle=0.0,
    )
    return jax.tree.map(jax.numpy.asarray, obs)
