"""How a hazard meets the recorded driver, a driver who brakes for it, and the logged traffic."""

from collections.abc import Sequence

import numpy as np
import shapely

from odyssey_jax.analysis.avoidance import BRAKING_MPS2, MARGIN_M, NOTICE_S, REACTION_S
from odyssey_jax.geometry.polyline import Points, arc_lengths
from odyssey_jax.rules import DT, EGO_LENGTH_M, EGO_WIDTH_M
from odyssey_jax.scene.script import NEVER_S, logged_trigger
from odyssey_jax.scene.types import Scene, Track
from odyssey_jax.traffic.reactive.tables.hand_off import outlines

AFTER_ROWS = 50  # past the collision, which the log must still have
SLACK_ROWS = 20  # by which the traffic may be early or late for another ego


def first_touch(scene: Scene, actor: Track) -> int | None:
    """The row on which the recorded driver first touches an actor."""
    rows = actor.rows[_touches(actor, actor.rows, scene.ego.xy[actor.rows], scene.ego.heading[actor.rows], 0)]
    return int(rows[0]) if len(rows) else None


def braking_row(scene: Scene, actor: Track, props: Sequence[Track], touch: int) -> int:
    """When the reference driver brakes: after the hazard has begun its manoeuvre, and is in sight."""
    assert actor.script is not None
    given = actor.script.parameters
    begins_s = given["brake_s"] if given["brake_s"] < NEVER_S else given["shift_s"] * (given["shift_m"] != 0)
    noticed_s = max(logged_trigger(scene, actor.script)[0] + begins_s, touch * DT - NOTICE_S)
    rows = np.arange(min(int(np.ceil(noticed_s / DT)), touch), touch + 1)
    sight = shapely.linestrings(np.stack([scene.ego.xy[rows], actor.xy[rows - actor.rows[0]]], axis=1))
    hidden = shapely.intersects(sight, shapely.union_all([_boxes(prop, 0) for prop in props]))
    return int(rows[hidden].max(initial=rows[0] - 1) + 1 + np.ceil(REACTION_S / DT))


def is_avoidable(scene: Scene, actor: Track, props: Sequence[Track], touch: int) -> bool:
    """Whether the reference driver, who drives as recorded until it brakes to a stop, stays clear of it."""
    ego, first = scene.ego, braking_row(scene, actor, props, touch)
    if first >= touch or touch + AFTER_ROWS >= scene.rows:
        return False
    rows, speed, driven = np.arange(first, scene.rows), np.hypot(*ego.velocity[first]), arc_lengths(ego.xy)
    time_s = np.minimum(DT * (rows - first), speed / BRAKING_MPS2)
    arcs = driven[first] + speed * time_s - BRAKING_MPS2 * time_s**2 / 2
    x, y, heading = (np.interp(arcs, driven, column) for column in (*ego.xy.T, np.unwrap(ego.heading)))
    return not _touches(actor, rows, np.column_stack([x, y]), heading, MARGIN_M).any()


def in_the_way(scene: Scene, added: Sequence[Track], trigger: int, touch: int) -> list[str]:
    """The logged actors that would overlap with some new ones, from their trigger to the collision."""
    rows = np.concatenate([np.arange(max(trigger, one.rows[0]), touch + 1, 2) for one in added])
    boxes = [_boxes(one, np.arange(max(trigger, one.rows[0]), touch + 1, 2) - one.rows[0]) for one in added]
    swept, found = shapely.STRtree(np.concatenate(boxes)), []
    low, high = np.reshape(shapely.total_bounds(swept.geometries), (2, 2))
    for track in scene.tracks:
        then = (track.rows >= trigger - SLACK_ROWS) & (track.rows <= touch + SLACK_ROWS)
        reach_m = track.size[0, 0]
        near = np.flatnonzero(then & np.all((track.xy > low - reach_m) & (track.xy < high + reach_m), axis=1))
        if len(near) and not track.script:
            theirs, ours = swept.query(_boxes(track, near), "intersects")
            found += [track.id] * bool(np.any(np.abs(track.rows[near[theirs]] - rows[ours]) <= SLACK_ROWS))
    return found


def _touches(actor: Track, rows: np.ndarray, xy: Points, heading: np.ndarray, margin_m: float) -> np.ndarray:
    """Whether an ego with these poses comes within a margin of the actor, on each of some of its rows."""
    index, size = rows - actor.rows[0], np.array([[EGO_LENGTH_M, EGO_WIDTH_M]])
    near = np.hypot(*(actor.xy[index] - xy).T) < EGO_LENGTH_M + actor.size[0, 0]
    near[near] = shapely.dwithin(
        _boxes(actor, index[near]), outlines(xy[near], heading[near], size), margin_m
    )
    return near


def _boxes(track: Track, index: np.ndarray | int) -> np.ndarray:
    return outlines(track.xy[index], track.heading[index], track.size[index, :2])
