"""The search for one actor whose timing, shifted a little, gets the planner charged with a collision."""

from typing import Any

import numpy as np

from odyssey_jax.analysis.slopes import EpisodeGradient
from odyssey_jax.scene.types import Scene

COLUMNS = "falsified", "actor", "time_shift_s", "RouteDS", "shifted_RouteDS", "drives"
NEAR_M = 25.0  # an actor that never comes this near is not tried
OVERLAP_M = 0.7  # what a Newton step aims at, so that it does not end on a graze between two ticks
STEPS_PER_ACTOR = 3


def falsify_episode(
    episode: EpisodeGradient, scene: Scene, max_shift_s: float, drives: int
) -> dict[str, Any]:
    """Newton's method on the margins, for one actor after another, with at most so many drives.

    Actors are tried in the order of the shift that their margin and its slope predict. Every drive is also
    scored exactly, and only that score decides.
    """
    count = len(scene.tracks)
    before = episode.slopes().score
    margin = before.actor_margin_m[:count]
    near = (margin > 0) & (margin < NEAR_M)
    # An actor's timing moves its own margin far more than the others', so one gradient ranks them all.
    slope = episode.slopes(margins=near).gradient.time_shift_s[:count]
    predicted = np.divide(-(margin + OVERLAP_M), slope, out=np.full(count, np.inf), where=near & (slope != 0))

    row, used = {"falsified": False, "RouteDS": float(before.exact.RouteDS)}, 2
    for track in np.argsort(np.abs(predicted), kind="stable")[: np.sum(np.isfinite(predicted))]:
        only, wanted, tried = np.arange(count) == track, predicted[track], [0.0]
        while len(tried) <= STEPS_PER_ACTOR and used < drives:
            shift = round(float(np.clip(wanted, -max_shift_s, max_shift_s)), 3)
            if shift in tried:
                break
            tried, used = [*tried, shift], used + 1
            after, _, _, gradient = episode.slopes(margins=only, time_shift_s=shift * only)
            worse = after.exact.RouteDS < before.exact.RouteDS
            if worse and after.exact.collision_count > before.exact.collision_count:
                found = True, scene.tracks[track].id, shift, row["RouteDS"], float(after.exact.RouteDS), used
                return dict(zip(COLUMNS, found, strict=True))
            if not abs(gradient.time_shift_s[track]) > 0:
                break
            wanted = shift - (after.actor_margin_m[track] + OVERLAP_M) / gradient.time_shift_s[track]
    return row | {"drives": used}
