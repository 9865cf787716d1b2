"""Irregular scenes: they repeat, their logs are clean, and they have what towns lack."""

import numpy as np
import pytest
import shapely

import odyssey_jax as oj
from odyssey_jax.generate.irregular import irregular_scene
from odyssey_jax.geometry.polyline import wrap
from odyssey_jax.scene import lane_graph
from odyssey_jax.scene.file import scene_hash
from odyssey_jax.scene.log_infractions import log_infractions
from odyssey_jax.scene.types import ActorKind


@pytest.fixture(scope="module")
def scenes():
    return [irregular_scene(seed) for seed in range(7)]


def test_a_seed_gives_one_scene(scenes):
    assert scene_hash(irregular_scene(0)) == scene_hash(scenes[0])
    assert len({scene.ego.xy[-1].tobytes() for scene in scenes}) == len(scenes)


def test_the_rules_charge_the_logs_nothing(scenes):
    assert not any(log_infractions(scene, oj.Rules.official()) for scene in scenes)


def test_lanes_join_without_gaps_or_kinks(scenes):
    for lanes in (scene.road.lanes for scene in scenes):
        for before, after in lane_graph.links(lanes):
            first, second = lanes[before].centerline, lanes[after].centerline
            np.testing.assert_allclose(first[-1], second[0], atol=1e-9)
            leaving, entering = (
                np.arctan2(*step[::-1]) for step in (first[-1] - first[-2], second[1] - second[0])
            )
            assert abs(wrap(leaving - entering)) < 0.3


def test_they_have_what_towns_lack(scenes):
    lanes = [lane for scene in scenes for lane in scene.road.lanes if not lane.is_connector]
    widths, lengths = (
        lane_graph.widths(lanes),
        shapely.length([shapely.LineString(one.centerline) for one in lanes]),
    )
    assert widths.min() < 3.3 and widths.max() > 5 and lengths.min() < 6
    assert {ActorKind.CONE, ActorKind.PEDESTRIAN} <= {
        track.kind for scene in scenes for track in scene.tracks
    }

    def parked_in_lanes(scene):
        road = shapely.union_all([lane.polygon for lane in scene.road.lanes if not lane.is_connector])
        cars = [track.xy for track in scene.tracks if track.kind == ActorKind.VEHICLE]
        return sum(np.ptp(xy, axis=0).max() < 1 and shapely.contains_xy(road, *xy[0]) for xy in cars)

    assert sum(map(parked_in_lanes, scenes)) >= 10
