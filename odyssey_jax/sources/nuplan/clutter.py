"""Busy nuPlan logs track thousands of fleeting objects, more than a Scene may hold."""

from collections.abc import Sequence

import numpy as np
import shapely

from odyssey_jax.geometry.polyline import Points
from odyssey_jax.scene.types import ActorKind, Track
from odyssey_jax.scene.validation import MAX_TRACKS


def within_limit(tracks: Sequence[Track], drive: Points, warnings: list[str]) -> tuple[Track, ...]:
    """Beyond the limit, the objects farthest from the drive go, with a warning. Road users never do."""
    objects = [track for track in tracks if track.kind > ActorKind.BICYCLE]
    if len(tracks) <= MAX_TRACKS or not objects:
        return tuple(tracks)
    gaps = shapely.distance(shapely.LineString(drive), [shapely.multipoints(track.xy) for track in objects])
    farthest = np.argsort(-gaps)[: len(tracks) - MAX_TRACKS]
    dropped = {objects[index].id for index in farthest}
    warnings.append(
        f"{len(dropped)} static objects, {gaps[farthest].min():.0f} m or more from the drive, "
        f"are left out to stay within {MAX_TRACKS} tracks"
    )
    return tuple(track for track in tracks if track.id not in dropped)
