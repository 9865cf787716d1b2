"""Whether a driver who brakes for a hazard avoids it."""

from collections.abc import Sequence

import numpy as np
import shapely

from odyssey_jax.analysis.avoidance import BRAKING_MPS2, MARGIN_M, NOTICE_S, REACTION_S
from odyssey_jax.editing.overlaps import boxes_of, touches
from odyssey_jax.geometry.polyline import arc_lengths
from odyssey_jax.rules import DT
from odyssey_jax.scene.script import NEVER_S, logged_trigger
from odyssey_jax.scene.types import Scene, Track

AFTER_ROWS = 50  # past the collision, which the log must still have


def braking_row(scene: Scene, actor: Track, props: Sequence[Track], touch: int) -> int:
    """When the reference driver brakes: after the hazard has begun its manoeuvre, and is in sight."""
    assert actor.script is not None
    given = actor.script.parameters
    begins_s = given["brake_s"] if given["brake_s"] < NEVER_S else given["shift_s"] * (given["shift_m"] != 0)
    noticed_s = max(logged_trigger(scene, actor.script)[0] + begins_s, touch * DT - NOTICE_S)
    rows = np.arange(min(int(np.ceil(noticed_s / DT)), touch), touch + 1)
    sight = shapely.linestrings(np.stack([scene.ego.xy[rows], actor.xy[rows - actor.rows[0]]], axis=1))
    hidden = shapely.intersects(sight, shapely.union_all([boxes_of(prop, 0) for prop in props]))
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
    return not touches(actor, rows, np.column_stack([x, y]), heading, MARGIN_M).any()
