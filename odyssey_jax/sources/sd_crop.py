"""The part of a city's SD graph that one scene needs."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from odyssey_jax.geometry.polyline import Points
from odyssey_jax.scene.types import SDEdge

# The ego stays within 30 m of its route, and the matcher looks 35 m around it and 300 m along roads.
MARGIN_M = 400.0


def crop_graph(
    graph: Sequence[SDEdge], points: Points, *, closed: Collection[int] = ()
) -> tuple[tuple[SDEdge, ...], dict[int, int]]:
    """The edges around these points that are not closed, in their old order, and each one's new id."""
    xy = np.concatenate([edge.xy for edge in graph])
    starts = np.cumsum([0, *(len(edge.xy) for edge in graph[:-1])])
    near = (np.minimum.reduceat(xy, starts) <= points.max(axis=0) + MARGIN_M).all(axis=1)
    near &= (np.maximum.reduceat(xy, starts) >= points.min(axis=0) - MARGIN_M).all(axis=1)
    kept = [id_ for id_ in np.flatnonzero(near).tolist() if id_ not in closed]
    new = {id_: position for position, id_ in enumerate(kept)}
    return tuple(dataclasses.replace(graph[id_], twin=new.get(graph[id_].twin, -1)) for id_ in kept), new
