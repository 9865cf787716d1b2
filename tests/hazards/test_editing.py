"""Editing on a crossroads whose every coordinate is known."""

import dataclasses
import json
import zipfile

import numpy as np
import pytest
import shapely

import odyssey_jax as oj
from odyssey_jax.editing.hazards import HAZARDS
from odyssey_jax.scene.file import scene_hash
from tests.hazards.junction import LANE_Y, PLACES, ROWS, START_X, plain, with_hazard
from tests.reference.staging import actor
from tests.scene import crossroads


def last(scene):
    return scene.tracks[-1]


def walker(velocity=(0, 1.4)):
    xy = np.column_stack([np.full(60, -50.0), -8 + 0.14 * np.arange(60)])
    track = actor("walker", xy, kind=oj.ActorKind.PEDESTRIAN)
    return dataclasses.replace(track, velocity=np.tile(np.array(velocity, float), (60, 1)))


@pytest.mark.parametrize(
    ("place", "y", "heading"),
    [
        ({}, LANE_Y, 0),
        ({"lane": -1}, 3 * LANE_Y, 0),
        ({"lane": 1, "left_m": 0.5}, -LANE_Y + 0.5, np.pi),
        ({"lane": 2}, -3 * LANE_Y, np.pi),
        ({"left_m": -7, "towards": "left"}, LANE_Y - 7, np.pi / 2),
        ({"lane": 2, "towards": "right"}, -3 * LANE_Y, -np.pi / 2),
    ],
)
def test_an_actor_stands_where_distance_and_lane_say(place, y, heading):
    track = last(oj.add_actor(plain(), at_m=40, **place))
    np.testing.assert_allclose(track.xy, np.tile([START_X + 40, y], (ROWS, 1)), atol=0.02)
    assert np.cos(track.heading - heading).min() > 0.9999 and not track.velocity.any()
    moved = last(
        oj.move_actor(
            oj.add_actor(plain(), at_m=20, towards=place.get("towards", "lane")),
            "vehicle",
            at_m=40,
            **{k: v for k, v in place.items() if k != "towards"},
        )
    )
    np.testing.assert_allclose(moved.xy, track.xy, atol=1e-9)


def test_an_actor_without_a_trigger_moves_at_once_and_one_with_a_trigger_waits():
    at_once = last(oj.add_actor(plain(), at_m=20, lane=-1, speed_mps=4))
    np.testing.assert_allclose(at_once.xy[:50, 0], START_X + 20 + 0.4 * np.arange(50), atol=0.01)
    waiting = last(oj.add_actor(plain(), "bicycle", at_m=50, lane=-1, speed_mps=4, trigger_m=10.162))
    assert np.flatnonzero(waiting.velocity[:, 0])[0] == 61  # (50 - 0.95 - 2.588 - 10.162) / 6 = 6.05 s
    assert waiting.velocity[70, 0] == pytest.approx(1.9, abs=0.01)


@pytest.mark.parametrize("hazard", sorted(PLACES.keys() - {"stalled-vehicle"}))
def test_a_hazard_ends_off_the_road(hazard):
    path = last(with_hazard(hazard)).script.path
    road = shapely.union_all([lane.polygon for lane in plain().road.lanes])
    assert road.distance(shapely.Point(path[-1])) > 0.8


def test_the_defaults_are_within_the_ranges_of_a_search():
    for hazard, (_, ranges) in HAZARDS.items():
        values = last(with_hazard(hazard)).script.parameters
        assert all(low <= values[name] <= high for name, (low, high) in ranges.items()), hazard


def test_sides():
    def first_y(hazard, side):
        return last(oj.add_hazard(plain(), hazard, at_m=50, side=side)).xy[0, 1]

    assert first_y("jaywalker", None) == first_y("jaywalker", "right") == pytest.approx(3 * LANE_Y - 4)
    assert first_y("jaywalker", "left") == pytest.approx(-3 * LANE_Y + 4)
    assert first_y("red-light-runner", "left") > 30


def test_a_logged_track_is_added_moved_and_removed():
    scene = oj.add_track(plain(), walker())
    assert last(scene).control == oj.Control.REPLAY and scene.provenance["added"] == ["walker"]
    moved = last(oj.move_actor(scene, "walker", at_m=140, left_m=-6))  # past the turn, the drive goes north
    np.testing.assert_allclose(moved.xy[:, 0], 1.75 + 6 - 0.14 * np.arange(60), atol=0.01)
    np.testing.assert_allclose(moved.velocity, np.tile([-1.4, 0], (60, 1)), atol=0.01)
    assert oj.remove_actors(scene, "walker").tracks == ()


def test_a_parked_car_that_is_moved_stays_parallel_to_the_road():
    car = oj.move_actor(with_hazard("jaywalker"), "jaywalker-parked-car", at_m=30, left_m=-7).tracks[0]
    np.testing.assert_allclose([*car.xy[0], car.heading[0]], [START_X + 30, LANE_Y - 7, 0], atol=0.02)


def test_tags_and_ids_follow_the_hazards():
    twice = oj.add_hazard(with_hazard("cut-in"), "cut-in", at_m=50)
    assert [track.id for track in twice.tracks] == ["cut-in", "cut-in-2"] and twice.tags == ("cut-in",)
    assert oj.remove_actors(twice, "cut-in").tags == ("cut-in",)
    assert oj.remove_actors(twice, ["cut-in", "cut-in-2"]).tags == ()


def test_set_parameters_gives_what_add_hazard_would():
    changed = oj.set_parameters(with_hazard("braking-leader"), "braking-leader", decel_mps2=2)
    assert scene_hash(changed) == scene_hash(oj.add_hazard(plain(), "braking-leader", at_m=30, decel_mps2=2))


def test_a_scene_is_saved_whole_and_only_scripts_need_format_2(tmp_path):
    def saved(scene):
        oj.save_scene(scene, path := tmp_path / "a.scene.npz")
        return oj.load_scenes(path)[0], json.loads(zipfile.ZipFile(path).read("scene.json"))["format_version"]

    scene = oj.add_hazard(oj.add_hazard(plain(125), "unprotected-turn", at_m=30), "jaywalker", at_m=40)
    loaded, version = saved(scene)
    assert version == 2 and scene_hash(loaded) == scene_hash(scene)
    for before, after in zip(scene.tracks, loaded.tracks, strict=True):
        np.testing.assert_equal(vars(after.script), vars(before.script))
    assert saved(oj.add_track(plain(), walker()))[1] == 1


@pytest.mark.parametrize("velocity", [(0, 0), (1.4, 0), (0, -1.4), (0, 1.4 * 3.6)])
def test_a_velocity_that_contradicts_the_positions(velocity, tmp_path, caplog):
    with pytest.raises(oj.InputError, match=r"positions move at \(0.0, 1.4\) m/s"):
        oj.add_track(plain(), walker(velocity))
    stored = dataclasses.replace(plain(), tracks=(walker(velocity),))
    with pytest.raises(oj.InputError, match="contradicts"):
        oj.move_actor(stored, "walker", at_m=20)
    oj.save_scene(stored, tmp_path / "a.scene.npz")
    assert (
        scene_hash(oj.load_scenes(tmp_path)[0]) == scene_hash(stored)
        and "'walker' contradicts" in caplog.text
    )
    assert "'walker' contradicts" in crossroads.scene(tracks=stored.tracks).provenance["warnings"][0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: oj.add_actor(s, "horse", at_m=5), "kind is one of"),
        (lambda s: oj.add_actor(s, at_m=500), "at_m is from 0 to 149,"),
        (lambda s: oj.add_actor(s, at_m=np.nan), "at_m is from"),
        (lambda s: oj.add_actor(s, at_m=40, lane=-2), r"has the lanes \[-1, 0, 1, 2\]"),
        (lambda s: oj.add_actor(s, at_m=40, speed=3), "'speed' is no parameter"),
        (lambda s: oj.add_actor(s, at_m=40, speed_mps=-3), "speed_mps is a number from 0 to 60"),
        (lambda s: oj.add_actor(s, at_m=40, size=(4, 2)), "size is a length"),
        (lambda s: oj.add_actor(s, at_m=40, towards="up"), "towards is"),
        (lambda s: oj.add_actor(s, at_m=40, id="cut-in"), "appears 2 times"),
        (lambda s: oj.add_actor([s], at_m=40), "expected a Scene"),
        (lambda s: oj.add_hazard(s, "cutin", at_m=40), "the hazards are cut-in"),
        (lambda s: oj.add_hazard(s, "cut-in", at_m=40, side="left"), "needs a lane of the same direction"),
        (lambda s: oj.add_hazard(s, "jaywalker", at_m=5), "when the planner takes over"),
        (
            lambda s: oj.add_hazard(s, "unprotected-turn", at_m=130),
            "does not cross an oncoming lane.*it does at",
        ),
        (lambda s: oj.remove_actors(s, "nobody"), "has no actor 'nobody'; it has 'cut-in'"),
        (lambda s: oj.remove_actors(s, s.tracks[0]), "named by its id"),
        (lambda s: oj.move_actor(s, "cut-in", at_m=50), "fitted to its place"),
        (lambda s: oj.set_parameters(oj.add_track(s, walker()), "walker", speed_mps=1), "follows its log"),
        (lambda s: oj.score_plans(s, np.zeros((1, 8, 3))), "has scripted actors"),
    ],
)
def test_bad_input_names_its_cause(edit, message):
    with pytest.raises(oj.InputError, match=message):
        edit(with_hazard("cut-in"))
