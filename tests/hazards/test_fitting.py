"""Hazards in scenes as real logs have them: crowded, short, off the lane's middle, or without a map."""

import dataclasses

import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax.editing.overlaps import boxes_of, first_touch
from odyssey_jax.editing.places import LEFT, RIGHT, Places
from odyssey_jax.rules import EGO_LENGTH_M, EGO_WIDTH_M
from odyssey_jax.scene.corridor import corridor_scene
from odyssey_jax.scene.script import logged_trigger
from odyssey_jax.scene.types import EgoLog, Lane, RoadMap
from tests.hazards.junction import LANE_Y, ROWS, SPEED, START_X, plain, with_hazard
from tests.reference.staging import actor


def car(id_, x, y, speed=0.0):
    return actor(id_, np.column_stack([START_X + x + 0.1 * speed * np.arange(ROWS), np.full(ROWS, y)]))


def ids(scene):
    return [track.id for track in scene.tracks]


def test_logged_actors_make_way_and_your_own_stay():
    tracks = car("leader", 14, LANE_Y, SPEED), car("beside", 14, 3 * LANE_Y, SPEED), car("parked", 57, -8.4)
    scene = dataclasses.replace(plain(), tracks=tracks)
    led = oj.add_hazard(scene, "braking-leader", at_m=30)
    assert ids(led) == ["beside", "parked", "braking-leader"] and led.provenance["removed"] == ["leader"]
    assert "leader" in ids(oj.add_hazard(scene, "braking-leader", at_m=30, make_way=False))
    assert "parked" not in ids(oj.add_hazard(scene, "jaywalker", at_m=60))
    assert "leader" in ids(oj.add_hazard(oj.add_track(plain(), tracks[0]), "braking-leader", at_m=30))


def test_the_jaywalkers_car_is_a_metre_from_a_driver_who_hugs_the_kerb():
    ego = dataclasses.replace(plain().ego, xy=plain().ego.xy + np.array([0, 2 * LANE_Y - 1.5]))
    parked, walker = (
        scene := oj.add_hazard(dataclasses.replace(plain(), ego=ego), "jaywalker", at_m=60)
    ).tracks
    assert boxes_of(parked, 0).bounds[3] == pytest.approx(ego.xy[0, 1] - EGO_WIDTH_M / 2 - 1, abs=0.01)
    assert first_touch(scene, parked) is None and first_touch(scene, walker)


@pytest.mark.parametrize(("oncoming_y", "kerb"), [(103.5, RIGHT), (96.5, LEFT)])
def test_on_a_one_way_road_the_rest_of_the_map_tells_the_kerb(oncoming_y, kerb):
    lines = [[-100, LANE_Y], [0, LANE_Y]], [[0, 100], [50, 100]], [[50, oncoming_y], [0, oncoming_y]]
    lanes = tuple(Lane(id=str(n), centerline=np.array(line, float)) for n, line in enumerate(lines))
    assert Places(dataclasses.replace(plain(), road=RoadMap(lanes=lanes))).kerb == kerb


@pytest.mark.parametrize(
    ("hazard", "given", "reach_m"),
    [
        ("jaywalker", {"trigger_m": 10}, 10),
        ("cut-in", {"trigger_m": 7}, 7),
        ("oncoming-vehicle", {"trigger_m": 24}, 24),
        ("stalled-vehicle", {"trigger_s": 3}, 3 * SPEED),
    ],
)
def test_no_default_overrides_the_trigger_that_is_given(hazard, given, reach_m):
    scene = oj.add_hazard(plain(), hazard, at_m=60, **given)
    script = scene.tracks[-1].script
    assert logged_trigger(scene, script)[0] == pytest.approx(
        (script.meet_m - reach_m - EGO_LENGTH_M / 2) / SPEED, abs=0.01
    )
    assert hazard == "jaywalker" or first_touch(scene, scene.tracks[-1])


def test_no_default_overrides_the_speed_that_is_given():
    leader = oj.add_hazard(plain(), "braking-leader", at_m=30, speed_mps=4).tracks[-1]
    assert leader.velocity[0, 0] == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize("trigger", [{"trigger_s": 2}, {"trigger_m": 9}])
def test_a_trigger_that_is_set_later_is_that_of_add_actor(trigger):
    later = oj.set_parameters(oj.add_actor(plain(), at_m=50, lane=-1, speed_mps=4), "vehicle", **trigger)
    at_once = oj.add_actor(plain(), at_m=50, lane=-1, speed_mps=4, **trigger)
    np.testing.assert_equal(vars(later.tracks[0].script), vars(at_once.tracks[0].script))
    np.testing.assert_equal(later.tracks[0].xy, at_once.tracks[0].xy)


def test_a_hazard_too_near_the_start_is_refused_with_the_place_that_works():
    """The walker takes 7.5 m / 5 km/h + 0.72 s = 6.12 s, in which the ego's front comes to 39.3 m."""
    with pytest.raises(oj.InputError, match=r"starts 6.1 s before .* place it 20 m further on"):
        oj.add_hazard(plain(), "jaywalker", at_m=20)
    assert first_touch(plain(), oj.add_hazard(plain(), "jaywalker", at_m=40).tracks[-1])


def test_a_hazard_that_misses_the_recorded_driver_says_so(caplog):
    oj.add_hazard(plain(), "stalled-vehicle", at_m=60)
    assert not caplog.text
    oj.add_hazard(plain(), "stalled-vehicle", at_m=60, left_m=-3)
    assert "approaches at 6.0 to 6.0 m/s, does not touch it" in caplog.text


def test_an_actor_that_is_moved_off_a_bridge_is_on_the_drives_level():
    bridge = {"other_level": {"a": [[0, 99]], "b": [[0, 99]]}}
    scene = dataclasses.replace(plain(), tracks=(car("a", 50, 9), car("b", 70, 9)), provenance=bridge)
    assert oj.move_actor(scene, "a", at_m=60).provenance["other_level"] == {"b": [[0, 99]]}


def looping():
    """Without a map: 90 m east, three quarters of a circle to the left, and south over its own way."""
    heading = np.clip((0.8 * np.arange(320) - 90) / 20, 0, 1.5 * np.pi)
    velocity = 8 * np.column_stack([np.cos(heading), np.sin(heading)])
    ego = EgoLog(xy=0.1 * np.cumsum(velocity, axis=0), heading=heading, velocity=velocity)
    return corridor_scene(name="loop", ego=ego, tracks=(), provenance={})


@pytest.mark.parametrize(
    ("hazard", "given"),
    [("stalled-vehicle", {}), ("braking-leader", {}), ("cut-in", {"left_m": 3.5})],
)
def test_without_a_map_a_hazard_waits_for_the_second_pass_of_a_loop(hazard, given):
    scene = oj.add_hazard(looping(), hazard, at_m=204, **given)
    assert 240 < first_touch(scene, scene.tracks[-1]) < 300


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: oj.add_actor(s, at_m=8), "would touch the ego at 0.6 s, before the planner takes over"),
        (lambda s: oj.add_track(s, car("own", 0, LANE_Y)), "would touch the ego at 0.0 s"),
        (lambda s: oj.move_actor(oj.add_actor(s, "cone", at_m=50), "cone", at_m=1), "would touch the ego"),
        (lambda s: oj.add_actor(s, at_m=40, id=""), "an id is printable text"),
        (lambda s: oj.add_actor(s, at_m=40, id=["a"]), "an id is printable text"),
        (lambda s: oj.add_hazard(s, "cut-in", at_m=40, id="a\nb"), "an id is printable text"),
        (lambda s: oj.add_actor(s, at_m=40, hazard=" "), "a hazard's name is printable text"),
        (lambda s: oj.add_actor(s, at_m=40, hazard=True), "a hazard's name is printable text"),
        (lambda s: oj.add_actor(s, at_m=40, towards=["left"]), "towards is"),
        (lambda s: oj.add_hazard(s, "braking-leader", at_m=40, side="left"), "come from a side"),
        (
            lambda s: oj.add_hazard(looping(), "jaywalker", at_m=204),
            "in the way of another part of the drive",
        ),
        (lambda s: oj.add_hazard(looping(), "cut-in", at_m=40), "with left_m, such as 3.5"),
    ],
)
def test_bad_input_names_its_cause(edit, message):
    with pytest.raises(oj.InputError, match=message):
        edit(with_hazard("cut-in"))
