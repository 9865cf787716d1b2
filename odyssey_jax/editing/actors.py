"""Add, remove and move actors. Each function gives a changed copy of the scene."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from odyssey_jax.editing.overlaps import first_touch
from odyssey_jax.editing.places import LEFT, PULL_OVER_M, RIGHT, ROADSIDE_M, Path, Places
from odyssey_jax.errors import InputError, first_few
from odyssey_jax.geometry.polyline import direction, project, wrap
from odyssey_jax.rules import DT, WARMUP_TICKS
from odyssey_jax.scene.assembly import noted
from odyssey_jax.scene.levels import OTHER_LEVEL
from odyssey_jax.scene.script import AT_ONCE_M, PARAMETERS, beside_the_log
from odyssey_jax.scene.types import ActorKind, Control, Scene, Script, Track
from odyssey_jax.scene.validation import check_parameters, validate_tracks
from odyssey_jax.scene.velocities import contradiction
from odyssey_jax.traffic.replay import STANDING, class_of

ADDED, MOVED, REMOVED = "added", "moved", "removed"  # lists of ids in the provenance
SIZES = {  # length, width and height; the first two are those of Euro NCAP's targets
    ActorKind.VEHICLE: (4.023, 1.712, 1.427),
    ActorKind.PEDESTRIAN: (0.6, 0.5, 1.8),
    ActorKind.BICYCLE: (1.9, 0.6, 1.8),
    ActorKind.CONE: (0.4, 0.4, 0.7),
    ActorKind.BARRIER: (0.5, 2.0, 1.0),
    ActorKind.SIGN: (0.3, 0.8, 1.5),
    ActorKind.OBJECT: (1.0, 1.0, 1.0),
}
DRIVES_M = 300.0  # along its lane, before an actor leaves the road
SIDES = {"left": LEFT, "right": RIGHT}
TRIGGERS = {"trigger_s", "trigger_m"}


def add_actor(
    scene: Scene,
    kind: str | ActorKind = "vehicle",
    *,
    at_m: float,
    lane: int = 0,
    left_m: float = 0.0,
    towards: Literal["lane", "left", "right"] = "lane",
    id: str | None = None,
    size: Sequence[float] | None = None,
    waits: bool = True,
    hazard: str = "",
    **parameters: float,
) -> Scene:
    """The scene with a scripted actor, which is the same in all traffic and stays until the episode ends.

    Args:
        kind: "vehicle", "pedestrian", "bicycle", "cone", "barrier", "sign" or "object".
        at_m: Where its centre is, in metres along the recorded drive.
        lane: 0 is the recorded driver's way, 1 the next lane to the left, and -1 the next to the right.
        left_m: How much further it is to the driver's left.
        towards: It follows its lane, in that lane's direction, or crosses to the driver's left or right.
        id: By default its kind, with a number if that is taken.
        size: Length, width and height.
        waits: Whether it stands there until its trigger. Otherwise it appears then, at its speed.
        hazard: A name under which results report how the ego fared with it.
        parameters: Such as `speed_mps`. With `trigger_s` or `trigger_m`, it starts once the ego is that near.

    Example:
        A cyclist crosses from the right when the ego is 3 s away.

        >>> import odyssey_jax as oj
        >>> scene = oj.load_scenes()[0]
        >>> scene = add_actor(scene, "bicycle", at_m=80, left_m=-8, towards="left", speed_mps=4, trigger_s=3)
        >>> scene.tracks[-1].id
        'bicycle'
    """
    places, kind, values = Places(scene), _kind(kind), check_parameters(parameters)
    if not values.keys() & TRIGGERS:
        values["trigger_m"], waits = AT_ONCE_M, False
    size = SIZES[kind] if size is None else _size(size)
    path, meet_m = _placed(places, at_m, lane, left_m, towards, size)
    id_ = free_id(scene, kind.name.lower()) if id is None else id
    track = scripted(id_, kind, path, meet_m, values, size=size, waits=waits, hazard=hazard)
    return with_tracks(scene, [track])


def add_track(scene: Scene, track: Track) -> Scene:
    """The scene with a track of your own. Unless its `control` is STATIC, it follows its rows in all traffic.

    >>> import dataclasses, odyssey_jax as oj
    >>> scene = oj.load_scenes()[0]
    >>> twin = dataclasses.replace(scene.tracks[0], id="twin", xy=scene.tracks[0].xy + (0, 4))
    >>> len(add_track(scene, twin).tracks) - len(scene.tracks)
    1
    """
    if not isinstance(scene, Scene) or not isinstance(track, Track):
        raise InputError(
            f"expected a Scene and a Track, not {type(scene).__name__} and {type(track).__name__}"
        )
    validate_tracks(replace(scene, tracks=(track,)))
    return with_tracks(scene, [track if track.script else _replayed(scene, track)])


def remove_actors(scene: Scene, ids: str | Iterable[str]) -> Scene:
    """The scene without the actors of these ids.

    >>> import odyssey_jax as oj
    >>> scene = oj.load_scenes()[0]
    >>> remove_actors(scene, [track.id for track in scene.tracks]).tracks
    ()
    """
    gone = {
        track_of(scene, id_).id
        for id_ in (ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids])
    }
    kept = tuple(track for track in scene.tracks if track.id not in gone)
    provenance, logged = _on_this_level(scene, gone), gone - set(scene.provenance.get(ADDED, ()))
    for key in provenance.keys() & {ADDED, MOVED}:
        provenance[key] = [id_ for id_ in provenance[key] if id_ not in gone]
    tags = tuple(tag for tag in scene.tags if tag not in _hazards(scene.tracks) - _hazards(kept))
    scene = replace(scene, tracks=kept, tags=tags, provenance=provenance)
    return noted(scene, **{REMOVED: sorted(logged)}) if logged else scene


def move_actor(scene: Scene, id: str, *, at_m: float, lane: int = 0, left_m: float = 0.0) -> Scene:
    """The scene with an actor at another place, which is given as for `add_actor`.

    A logged track moves as a whole and keeps its times: its first box goes there, and turns as the road does.

    >>> import odyssey_jax as oj
    >>> scene = add_actor(oj.load_scenes()[0], "cone", at_m=50)
    >>> round(move_actor(scene, "cone", at_m=90).tracks[-1].script.meet_m)
    90
    """
    places, track = Places(scene), track_of(scene, id)
    if track.script:
        track = beside_the_log(scene, _rescripted(places, track, track.script, at_m, lane, left_m))
        return _in_place(scene, _clear_of_the_warm_up(scene, track))
    left_m = places.lane(places.checked(at_m), lane).left_m + check_parameters({"left_m": left_m})["left_m"]
    (centre, heading), (was_m,) = places.pose(at_m, left_m), project(places.line, track.xy[:1])[0]
    turn = heading - places.pose(was_m)[1]
    axes = direction(turn + np.array([0, np.pi / 2]))
    moved = replace(
        track,
        xy=centre + (track.xy - track.xy[0]) @ axes,
        heading=wrap(track.heading + turn),
        velocity=track.velocity @ axes,
    )
    scene = _in_place(scene, _clear_of_the_warm_up(scene, _replayed(scene, moved)))
    return noted(replace(scene, provenance=_on_this_level(scene, {id})), **{MOVED: [id]})


def set_parameters(scene: Scene, id: str, **parameters: float) -> Scene:
    """The scene with other values of some parameters of a scripted actor. The others stay as they are.

    One that was added without a trigger, and is given one, waits for it.

    >>> import odyssey_jax as oj
    >>> scene = add_actor(oj.load_scenes()[0], at_m=50, speed_mps=5)
    >>> set_parameters(scene, "vehicle", speed_mps=3).tracks[-1].script.parameters["speed_mps"]
    3.0
    """
    if (script := (track := track_of(scene, id)).script) is None:
        raise InputError(f"{id!r} follows its log, and so has no parameters")
    values, given = dict(script.parameters), check_parameters(parameters)
    if values["trigger_m"] == AT_ONCE_M != given.get("trigger_m") and given.keys() & TRIGGERS:
        values["trigger_m"], script = 0.0, replace(script, waits=True)
    track = replace(track, script=replace(script, parameters=values | given))
    return _in_place(scene, beside_the_log(scene, track))


def scripted(
    id_: str,
    kind: ActorKind,
    path: Path,
    meet_m: float,
    values: Mapping[str, float],
    *,
    size: Sequence[float] | None = None,
    **script: Any,
) -> Track:
    """A track that has no true rows yet. `with_tracks` gives it those."""
    parameters = {name: float(values.get(name, one.default)) for name, one in PARAMETERS.items()}
    return Track(
        id=id_,
        kind=kind,
        rows=np.zeros(1, int),
        xy=path.xy[:1],
        heading=np.zeros(1),
        velocity=np.zeros((1, 2)),
        size=np.array([SIZES[kind] if size is None else size], float),
        control=Control.REPLAY,
        script=Script(path=path.xy, start_m=path.start_m, meet_m=meet_m, parameters=parameters, **script),
    )


def with_tracks(scene: Scene, tracks: Sequence[Track]) -> Scene:
    """The scene with more tracks after its own, and with the tags of those that are hazards."""
    for track in tracks:
        _check_name("an id", track.id)
        if track.script and track.script.hazard != "":
            _check_name("a hazard's name", track.script.hazard)
    validate_tracks(replace(scene, tracks=(*scene.tracks, *tracks)))
    added = [beside_the_log(scene, track) if track.script else track for track in tracks]
    added = [_clear_of_the_warm_up(scene, track) for track in added]
    tags = *scene.tags, *sorted(_hazards(added) - set(scene.tags))
    scene = replace(scene, tracks=(*scene.tracks, *added), tags=tags)
    return noted(scene, **{ADDED: [track.id for track in added]})


def track_of(scene: Scene, id_: str) -> Track:
    """The track of this id."""
    if not isinstance(scene, Scene):
        raise InputError(f"expected a Scene, as load_scenes gives, not {type(scene).__name__}")
    if not isinstance(id_, str):
        raise InputError(f"an actor is named by its id, which is text, and not by a {type(id_).__name__}")
    for track in scene.tracks:
        if track.id == id_:
            return track
    known = first_few([repr(track.id) for track in reversed(scene.tracks)])
    raise InputError(f"scene {scene.name!r} has no actor {id_!r}; it has {known or 'none'}")


def free_id(scene: Scene, name: str) -> str:
    """The name, with a number if a track has it already."""
    taken = {track.id for track in scene.tracks}
    ids = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(id_ for id_ in ids if id_ not in taken)


def crossing_path(places: Places, at_m: float, left_m: float, side: int, size: Sequence[float]) -> Path:
    """From a point beside the drive, straight across to the first free place on that `side` of it."""
    (centre, heading), offsets = places.pose(at_m), max(side * left_m, 0) + 1 + ROADSIDE_M
    way = direction(heading := heading + side * np.pi / 2)
    free = places.is_free(centre + offsets[:, None] * way, np.full(len(offsets), heading), size)
    return Path(
        centre + np.array([[side * left_m], [offsets[free.argmax() if free.any() else -1]]]) * way, 0.0
    )


def _placed(
    places: Places, at_m: float, lane: int, left_m: float, towards: str, size: Sequence[float]
) -> tuple[Path, float]:
    """An actor's path, and the place along the drive of its side that faces the ego."""
    beside = places.lane(at_m := places.checked(at_m), lane)
    left_m = check_parameters({"left_m": left_m})["left_m"]
    if towards in tuple(SIDES):
        return crossing_path(places, at_m, beside.left_m + left_m, SIDES[towards], size), at_m - size[1] / 2
    if towards != "lane":
        raise InputError(f"towards is 'lane', 'left' or 'right', not {towards!r}")
    path = places.along(at_m, beside, 0, DRIVES_M + PULL_OVER_M[-1])
    path = path.aside(-left_m if beside.oncoming else left_m)
    return places.parked(path, DRIVES_M, size, places.kerb), at_m - size[0] / 2


def _rescripted(places: Places, track: Track, script: Script, at_m: float, lane: int, left_m: float) -> Track:
    if script.hazard:
        raise InputError(
            f"the hazard {track.id!r} is fitted to its place: remove it, and add it at the new one"
        )
    dx, dy = script.path[1] - script.path[0]
    across = np.sin(np.arctan2(dy, dx) - places.pose(script.meet_m)[1])
    towards = "lane" if abs(across) < 0.7 else "left" if across > 0 else "right"
    path, meet_m = _placed(places, at_m, lane, left_m, towards, track.size[0])
    return replace(track, script=replace(script, path=path.xy, start_m=path.start_m, meet_m=meet_m))


def _in_place(scene: Scene, track: Track) -> Scene:
    return replace(scene, tracks=tuple(track if one.id == track.id else one for one in scene.tracks))


def _clear_of_the_warm_up(scene: Scene, track: Track) -> Track:
    if (row := first_touch(scene, track)) is not None and row <= WARMUP_TICKS:
        raise InputError(
            f"{track.id!r} would touch the ego at {row * DT:.1f} s, before the planner takes over; "
            "place it further on, or further aside"
        )
    return track


def _on_this_level(scene: Scene, ids: set[str]) -> dict[str, Any]:
    """The provenance, in which these actors no longer pass over or under the drive."""
    provenance = dict(scene.provenance)
    if OTHER_LEVEL in provenance:
        provenance[OTHER_LEVEL] = {id_: on for id_, on in provenance[OTHER_LEVEL].items() if id_ not in ids}
    return provenance


def _check_name(what: str, name: Any) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(f"{what} is printable text that is not empty, not {name!r}")


def _replayed(scene: Scene, track: Track) -> Track:
    """Reactive traffic would drive a vehicle along its lane instead, or find no room for it."""
    if why := contradiction(track):
        raise InputError(f"the velocity of {track.id!r} contradicts its positions: {why}")
    return track if class_of(track, scene.rows) in STANDING else replace(track, control=Control.REPLAY)


def _hazards(tracks: Iterable[Track]) -> set[str]:
    return {track.script.hazard for track in tracks if track.script and track.script.hazard}


def _kind(kind: str | ActorKind) -> ActorKind:
    for one in ActorKind:
        if kind in (one, one.name.lower()):
            return one
    raise InputError(f"kind is one of {[one.name.lower() for one in ActorKind]}, not {kind!r}")


def _size(size: Any) -> Sequence[float]:
    try:
        length, width, height = map(float, size)
    except (TypeError, ValueError):
        length = width = height = 0.0
    if not all(0 < side <= 50 for side in (length, width, height)):
        raise InputError(f"size is a length, a width and a height, each above 0 and up to 50 m, not {size!r}")
    return length, width, height
