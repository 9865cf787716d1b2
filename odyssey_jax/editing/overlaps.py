"""Where an added actor's box meets the recorded driver's, and those of the logged traffic."""

from collections.abc import Sequence

import numpy as np
import shapely

from odyssey_jax.geometry.polyline import Points
from odyssey_jax.rules import EGO_LENGTH_M, EGO_WIDTH_M
from odyssey_jax.scene.types import Scene, Track
from odyssey_jax.traffic.reactive.tables.hand_off import outlines

SLACK_ROWS = 20  # by which the traffic may be early or late for another ego


def first_touch(scene: Scene, actor: Track) -> int | None:
    """The row on which the recorded driver first touches an actor."""
    rows = actor.rows[touches(actor, actor.rows, scene.ego.xy[actor.rows], scene.ego.heading[actor.rows], 0)]
    return int(rows[0]) if len(rows) else None


def in_the_way(scene: Scene, added: Sequence[Track], trigger: int, touch: int) -> list[str]:
    """The logged actors that would overlap with some new ones, from their trigger to the collision."""
    rows = np.concatenate([np.arange(max(trigger, one.rows[0]), touch + 1, 2) for one in added])
    boxes = [boxes_of(one, np.arange(max(trigger, one.rows[0]), touch + 1, 2) - one.rows[0]) for one in added]
    if not len(rows):
        return []
    swept, found = shapely.STRtree(np.concatenate(boxes)), []
    low, high = np.reshape(shapely.total_bounds(swept.geometries), (2, 2))
    for track in scene.tracks:
        then = (track.rows >= trigger - SLACK_ROWS) & (track.rows <= touch + SLACK_ROWS)
        reach_m = track.size[0, 0]
        near = np.flatnonzero(then & np.all((track.xy > low - reach_m) & (track.xy < high + reach_m), axis=1))
        if len(near) and not track.script:
            theirs, ours = swept.query(boxes_of(track, near), "intersects")
            found += [track.id] * bool(np.any(np.abs(track.rows[near[theirs]] - rows[ours]) <= SLACK_ROWS))
    return found


def touches(actor: Track, rows: np.ndarray, xy: Points, heading: np.ndarray, margin_m: float) -> np.ndarray:
    """Whether an ego with these poses comes within a margin of the actor, on each of some of its rows."""
    index, size = rows - actor.rows[0], np.array([[EGO_LENGTH_M, EGO_WIDTH_M]])
    near = np.hypot(*(actor.xy[index] - xy).T) < EGO_LENGTH_M + actor.size[0, 0]
    near[near] = shapely.dwithin(
        boxes_of(actor, index[near]), outlines(xy[near], heading[near], size), margin_m
    )
    return near


def boxes_of(track: Track, index: np.ndarray | int) -> np.ndarray:
    """Its outlines on some of its valid rows."""
    return outlines(track.xy[index], track.heading[index], track.size[index, :2])
