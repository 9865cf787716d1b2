"""Fit a ready hazard into a scene: among its traffic, and in time for its ego."""

import logging
from typing import Literal

import numpy as np

from odyssey_jax.editing.actors import ADDED, MOVED, SIDES, free_id, remove_actors, with_tracks
from odyssey_jax.editing.hazards import HAZARDS, Request, hazard_tracks
from odyssey_jax.editing.overlaps import first_touch, in_the_way
from odyssey_jax.editing.places import Places
from odyssey_jax.errors import InputError, naming
from odyssey_jax.rules import DT, EGO_LENGTH_M
from odyssey_jax.scene.script import logged_trigger
from odyssey_jax.scene.types import Scene, Script
from odyssey_jax.scene.validation import check_parameters

SIDED = "cut-in", "jaywalker", "red-light-runner"
# The larger of each pair counts, so a default of the second would override a given first.
RELATIVE = {"trigger_m": "trigger_s", "speed_mps": "speed_share"}

_log = logging.getLogger(__name__)


def add_hazard(
    scene: Scene,
    hazard: str,
    *,
    at_m: float,
    side: Literal["left", "right"] | None = None,
    id: str | None = None,
    make_way: bool = True,
    **parameters: float,
) -> Scene:
    """The scene with a ready hazard, and with its name among the tags.

    Args:
        hazard: "cut-in", "braking-leader", "stalled-vehicle", "jaywalker", "red-light-runner",
            "oncoming-vehicle" or "unprotected-turn".
        at_m: Its place, in metres along the recorded drive. One of a junction takes the first from there on.
        side: Where a cut-in, a jaywalker or a red-light runner comes from. By default the map decides.
        id: Its actor's. By default the hazard's name, with a number if that is taken.
        make_way: Whether to remove the logged actors that it would overlap, on its way to the ego.
        parameters: Values in the place of its defaults, such as `speed_mps` or `trigger_s`.

    Example:
        >>> import odyssey_jax as oj
        >>> scene = add_hazard(oj.load_scenes()[0], "jaywalker", at_m=120, speed_mps=2)
        >>> [track.id for track in scene.tracks[-2:]], scene.tags[-1]
        (['jaywalker-parked-car', 'jaywalker'], 'jaywalker')
    """
    places = Places(scene)
    if not isinstance(hazard, str) or hazard not in HAZARDS:
        raise InputError(f"the hazards are {', '.join(HAZARDS)}, and not {hazard!r}")
    if side not in (None, *SIDES):
        raise InputError(f"side is 'left' or 'right', not {side!r}")
    if side and hazard not in SIDED:
        raise InputError(f"only {', '.join(SIDED)} come from a side, and not {hazard}")
    with naming(label := f"scene {scene.name!r}, {hazard}"):
        id_, given = free_id(scene, hazard) if id is None else id, check_parameters(parameters)
        given = {RELATIVE[name]: 0.0 for name in given.keys() & RELATIVE.keys()} | given
        tracks = hazard_tracks(
            Request(places, hazard, id_, places.checked(at_m), SIDES.get(side or ""), given)
        )
    edited = with_tracks(scene, tracks)
    added = edited.tracks[len(scene.tracks) :]
    script = added[-1].script
    assert script is not None
    trigger = min(int(logged_trigger(scene, script)[0] / DT), scene.rows - 1)
    if (meeting := first_touch(scene, added[-1])) is None:
        meeting = max(places.row_at(script.meet_m), trigger)
        _check_room(label, scene, script)
        speeds = np.hypot(*scene.ego.velocity[trigger : meeting + 1].T)
        _log.warning(
            "%s: the recorded driver, who approaches at %.1f to %.1f m/s, does not touch it within the log. "
            "Its defaults are timed for an ego that keeps its speed",
            *(label, speeds.min(), speeds.max()),
        )
    edits = {*scene.provenance.get(ADDED, ()), *scene.provenance.get(MOVED, ())}
    logged = set(in_the_way(scene, added, trigger, meeting)) - edits if make_way else ()
    return remove_actors(edited, logged)


def _check_room(label: str, scene: Scene, script: Script) -> None:
    """An actor whose trigger lies before the start of the log is late for every ego."""
    ahead_m, needed_s = script.meet_m - EGO_LENGTH_M / 2, script.parameters["trigger_s"]
    if ahead_m < (needed_m := needed_s * float(np.hypot(*scene.ego.velocity[0]))):
        raise InputError(
            f"{label}: it starts {needed_s:.1f} s before the ego gets there, which is before the log begins; "
            f"place it {np.ceil(needed_m - ahead_m):.0f} m further on"
        )
