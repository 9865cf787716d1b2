"""Tags on a staged road: two lanes along +x, then a junction where the left lane turns left."""

from dataclasses import replace

import numpy as np
import pytest

from odyssey_jax.scene.types import ActorKind, Control, Light, Signal
from odyssey_jax.sources.tags import scene_tags
from tests.reference.staging import actor, along, lane, scene

ANGLES = np.linspace(0, np.pi / 2, 10)
CORNER = np.column_stack([300 + 12 * np.sin(ANGLES), 15.4 - 12 * np.cos(ANGLES)])
LANES = (
    lane("right", (0, 0), (300, 0)),
    lane("left", (0, 3.4), (300, 3.4)),
    lane("turn", *CORNER, is_connector=True, roadblock="junction"),
    lane("north", (312, 15.4), (312, 100), roadblock="beyond"),
)


def drive(change_at_m=None, *, wait_rows=0, **facts):
    """At 10 m/s. Row r is at x = r until the wait, 5 m before the junction."""
    start = [(0, 3.4)] if change_at_m is None else [(0, 0), (change_at_m, 0), (change_at_m + 20, 3.4)]
    path = along(*start, *CORNER, (312, 90))
    heading = np.arctan2(*np.gradient(path, axis=0).T[::-1])
    rows = np.sort(np.r_[np.arange(len(path)), np.full(wait_rows, 295)])
    staged = scene(path[rows], lanes=LANES, roadblocks=("road", "junction", "beyond"), **facts)
    return replace(staged, ego=replace(staged.ego, heading=heading[rows]))


@pytest.mark.parametrize(
    ("change_at_m", "expected"),
    [
        (None, set()),
        (200, {"lane-change", "lane-change-before-turn"}),
        (50, {"lane-change", "lane-change-before-turn", "early-lane-change"}),
    ],
)
def test_manoeuvres(change_at_m, expected):
    assert set(scene_tags(drive(change_at_m))) == {"left-turn", "unsignalled-turn", *expected}


@pytest.mark.parametrize(("wait_rows", "stopped"), [(0, False), (30, True)])
def test_a_red_light_counts_only_if_the_ego_waits_for_it(wait_rows, stopped):
    staged = drive(wait_rows=wait_rows)
    state = np.where(np.arange(staged.rows) < 295 + wait_rows, Light.RED, Light.GREEN)
    tags = scene_tags(replace(staged, signals=(Signal(connector="turn", xy=CORNER[0], state=state),)))
    assert "signal" in tags and ("red-light" in tags) == stopped


@pytest.mark.parametrize(
    ("track", "tag"),
    [
        (actor("soon", along((100, -3), (100, 8), step=0.15), kind=ActorKind.PEDESTRIAN), "pedestrians"),
        (actor("long ago", along((280, -3), (280, 8), step=0.15), kind=ActorKind.PEDESTRIAN), None),
        (actor("beside", along((0, -3), (15, -3), step=0.15), kind=ActorKind.PEDESTRIAN), None),
        (actor("passed", along((30, -1), (80, -1), step=0.4), kind=ActorKind.BICYCLE), "cyclists"),
        (actor("distant", along((30, 40), (80, 40), step=0.4), kind=ActorKind.BICYCLE), None),
        (actor("parked", np.tile([50, -3], (100, 1)), control=Control.STATIC), "parked-cars"),
    ],
    ids=lambda value: getattr(value, "id", ""),
)
def test_company(track, tag):
    assert set(scene_tags(drive(tracks=[track]))) - set(scene_tags(drive())) == {tag} - {None}
