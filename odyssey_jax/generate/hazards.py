"""Hazards for a finished scene: at places that suit them, and only such as are dangerous and avoidable."""

import numbers
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from odyssey_jax.api import evaluate
from odyssey_jax.editing.actors import free_id, remove_actors, with_tracks
from odyssey_jax.editing.hazards import HAZARDS, KPH, Request, hazard_tracks
from odyssey_jax.editing.junctions import crossings
from odyssey_jax.editing.overlaps import first_touch, in_the_way
from odyssey_jax.editing.places import LEFT, RIGHT, Places
from odyssey_jax.errors import InputError
from odyssey_jax.generate.encounters import is_avoidable
from odyssey_jax.rules import DT, WARMUP_TICKS
from odyssey_jax.scene.script import beside_the_log, logged_trigger
from odyssey_jax.scene.types import Light, Scene, Track
from odyssey_jax.scoring.hazards import COLLISION

SPACING_M = 10.0  # of the places that are tried
ENDS_M = 40.0  # none lies nearer to an end of the drive
MIN_SPEED_MPS = 3.0  # of the recorded driver, from the trigger to the collision
CENTRED_M = 0.7  # a driver who is further from the middle of the lane is changing lanes
TAKEN_M = 90.0  # past the place of a hazard that a scene has already
MAX_REMOVED = 6  # logged actors that make way for one hazard


class Recipe(NamedTuple):
    """How a hazard varies from scene to scene, and the road that it needs."""

    drawn: dict[str, tuple[float, float]]  # uniformly
    plain_m: tuple[float, ...] = ()  # so far from its place, the driver keeps to a lane outside junctions
    beside: str = ""  # what lies next to that lane there: a "lane" of the same way, "oncoming" or the "kerb"
    clears_m: float = 15.0  # so far past the collision, it is out of the ego's way
    weight: float = 1.0  # one that few roads suit is tried sooner, so that all are about equally common


_SPEED = {"speed_mps": (30 * KPH, 50 * KPH)}
RECIPES = {
    "cut-in": Recipe(
        {"trigger_s": (1.5, 2.5), "speed_share": (0.4, 0.6), "shift_duration_s": (2, 3)}, (0, 20), "lane", 50
    ),
    "braking-leader": Recipe({"trigger_s": (1, 2), "decel_mps2": (4, 6)}, (0, 20, 40), "", 50),
    "stalled-vehicle": Recipe({"left_m": (-0.5, 0.5)}, (-30, -15, 0, 20, 40), "lane", 40, 3),
    "jaywalker": Recipe({"speed_mps": (4 * KPH, 8 * KPH)}, (-10, 0, 5), "kerb"),
    "red-light-runner": Recipe(_SPEED, weight=3),
    "oncoming-vehicle": Recipe(_SPEED, (-10, 10, 30, 50), "oncoming"),
    "unprotected-turn": Recipe(_SPEED, weight=3),
}


class Placed(NamedTuple):
    """A hazard that has passed the checks on the host."""

    tracks: Sequence[Track]  # the hazard itself is the last
    span_m: tuple[float, float]  # of the drive, which no other may share
    removed: Sequence[str]


def add_hazards(scene: Scene, *, count: int = 3, seed: int = 0) -> Scene:
    """The scene with up to `count` different hazards, at random places and with random parameters.

    Each is avoidable by braking, and the `log` planner, which does not react, is charged a collision with it.
    Logged actors that are in its way are removed. If no hazard fits the scene, that is an InputError.

    >>> import odyssey_jax as oj
    >>> scene = add_hazards(oj.load_scenes()[0])
    >>> set(oj.evaluate("log", scene, traffic="nr", width=1).hazards["outcome"])
    {'collision'}
    """
    places = Places(scene)
    if not isinstance(count, numbers.Integral) or not 1 <= count <= len(HAZARDS):
        raise InputError(f"count is from 1 to {len(HAZARDS)}, not {count!r}")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"seed is a whole number that is not negative, not {seed!r}")
    placed = propose(places, count, np.random.default_rng([seed, zlib.crc32(scene.name.encode())]))
    if placed:
        met = evaluate("log", [_with(scene, placed)], traffic="nr", width=1).hazards
        caught = set(met.loc[met["outcome"] == COLLISION, "actor"])
        placed = [one for one in placed if one.tracks[-1].id in caught]
    if not placed:
        raise InputError(f"scene {scene.name!r} has no place for a hazard that is dangerous and avoidable")
    return _with(scene, placed)


def propose(places: Places, count: int, rng: np.random.Generator) -> list[Placed]:
    """The first hazards of a random order that fit beside each other, in the order of the drive."""
    placed, taken = list[Placed](), list(_taken(places))
    weights = np.array([recipe.weight for recipe in RECIPES.values()])
    for hazard in rng.choice(list(RECIPES), len(RECIPES), replace=False, p=weights / weights.sum()).tolist():
        if len(placed) < count:
            spans = [*taken, *(one.span_m for one in placed)]
            found = (_checked(request, spans) for request in _requests(places, hazard, rng))
            placed += filter(None, [next(filter(None, found), None)])
    return sorted(placed, key=lambda one: one.span_m)


def _taken(places: Places) -> Iterator[tuple[float, float]]:
    """The stretches of the hazards that the scene has already."""
    for track in places.scene.tracks:
        if track.script and track.script.hazard:
            row = min(int(logged_trigger(places.scene, track.script)[0] / DT), places.scene.rows - 1)
            yield places.logged_m[row], track.script.meet_m + TAKEN_M


def _with(scene: Scene, placed: Sequence[Placed]) -> Scene:
    scene = remove_actors(scene, [id_ for one in placed for id_ in one.removed])
    return with_tracks(scene, [track for one in placed for track in one.tracks])


def _requests(places: Places, hazard: str, rng: np.random.Generator) -> Iterator[Request]:
    recipe, wanted = RECIPES[hazard], np.arange(ENDS_M, places.length_m - ENDS_M, SPACING_M)
    if not recipe.plain_m:
        lit = (one for one in crossings(places) if hazard != "red-light-runner" or one.light == Light.RED)
        wanted = np.array([one.at_m for one in lit if one.at_m < places.length_m - ENDS_M])
    for at_m in rng.permutation(wanted).tolist():
        sides = [LEFT, RIGHT][:: rng.choice([1, -1])] if recipe.beside != "kerb" else [places.kerb]
        sides = [
            side for side in sides if all(_suits(places, at_m + m, recipe, side) for m in recipe.plain_m)
        ]
        if sides:
            given = {name: round(rng.uniform(*limits), 2) for name, limits in recipe.drawn.items()}
            yield Request(
                places,
                hazard,
                free_id(places.scene, hazard),
                at_m,
                sides[0] if recipe.beside else None,
                given,
            )


def _suits(places: Places, at_m: float, recipe: Recipe, side: int) -> bool:
    lanes = places.across(at_m)
    if lanes[0].lane is None or lanes[0].lane.is_connector or abs(lanes[0].left_m) > CENTRED_M:
        return False
    beside = "kerb" if side not in lanes else "oncoming" if lanes[side].oncoming else "lane"
    return recipe.beside in ("", beside)


def _checked(request: Request, spans: Sequence[tuple[float, float]]) -> Placed | None:
    places, scene = request.places, request.places.scene
    if any(first <= request.at_m <= last for first, last in spans):
        return None
    try:
        *props, actor = tracks = [beside_the_log(scene, track) for track in hazard_tracks(request)]
    except InputError:
        return None
    assert actor.script is not None
    trigger, touch = int(logged_trigger(scene, actor.script)[0] / DT), first_touch(scene, actor)
    is_here = actor.script.meet_m <= request.at_m  # and not at a later junction
    if not is_here or touch is None or not WARMUP_TICKS <= trigger < touch:
        return None
    span_m = places.logged_m[trigger], places.logged_m[touch] + RECIPES[request.hazard].clears_m
    if (
        any(span_m[0] < last and first < span_m[1] for first, last in spans)
        or np.hypot(*scene.ego.velocity[trigger:touch].T).min() < MIN_SPEED_MPS
        or not is_avoidable(scene, actor, props, touch)
    ):
        return None
    removed = in_the_way(scene, tracks, trigger, touch)
    return Placed(tracks, span_m, removed) if len(removed) <= MAX_REMOVED else None
