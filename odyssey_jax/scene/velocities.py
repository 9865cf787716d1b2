"""Tracks whose velocity contradicts their positions. Planners and the rule of fault believe the velocity."""

from collections.abc import Sequence

import numpy as np

from odyssey_jax.errors import first_few
from odyssey_jax.rules import DT
from odyssey_jax.scene.types import ActorKind, Scene, Track

WINDOW_ROWS = 10  # a second, which averages away the jitter of labelled boxes
MOVING_MPS = 1.0
WRONG_MPS, WRONG_SHARE = 0.5, 0.3  # they may differ by so much, plus this share of the larger speed


def contradiction(track: Track) -> str:
    """Says so if velocity and positions disagree in most of the seconds in which either shows motion."""
    lag = min(WINDOW_ROWS, len(track.rows) - 1)
    return _contradictions([track], lag, least=1).get(track.id, "") if lag else ""


def velocity_warning(scene: Scene) -> str:
    """Names the road users that have such a fault for some seconds, if there are any."""
    users = [track for track in scene.tracks if track.kind <= ActorKind.BICYCLE]
    if not users or not (found := _contradictions(users, WINDOW_ROWS, least=2 * WINDOW_ROWS)):
        return ""
    first, names = next(iter(found)), first_few([repr(id_) for id_ in found])
    return f"the velocity of {names} contradicts the positions. For {first!r}, {found[first]}"


def _contradictions(tracks: Sequence[Track], lag: int, *, least: int) -> dict[str, str]:
    """Over each window of `lag` rows without a gap. A track needs `least` windows that are wrong."""
    rows = np.concatenate([track.rows for track in tracks]).astype(int)
    xy, velocity = (
        np.concatenate([getattr(t, name) for t in tracks]) @ [1, 1j] for name in ("xy", "velocity")
    )
    owner = np.repeat(np.arange(len(tracks)), [len(track.rows) for track in tracks])
    summed = np.cumsum(velocity) - velocity / 2  # its differences are the trapezoid rule
    moved, stated = (xy[lag:] - xy[:-lag]) / (lag * DT), (summed[lag:] - summed[:-lag]) / lag
    speed, error = np.maximum(np.abs(moved), np.abs(stated)), np.abs(moved - stated)
    moving = (
        (rows[lag:] - rows[:-lag] == lag) & (owner[lag:] == (owner := owner[:-lag])) & (speed > MOVING_MPS)
    )
    wrong = moving & (error > WRONG_MPS + WRONG_SHARE * speed)
    wrongs, windows = (np.bincount(owner[mask], minlength=len(tracks)) for mask in (wrong, moving))
    found = {}
    for number in np.flatnonzero(wrongs >= np.maximum(least, windows / 2)).tolist():
        at = np.argmax(error * (wrong & (owner == number)))
        both = (f"({one.real:z.1f}, {one.imag:z.1f})" for one in (moved[at], stated[at]))
        found[tracks[number].id] = "from row {} its positions move at {} m/s, and its velocity is {}".format(
            rows[at], *both
        )
    return found
