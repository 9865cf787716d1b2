"""Public nuScenes and Argoverse 2 logs, imported and then driven by the planner that follows them."""

import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax.cli.main import main
from odyssey_jax.geometry.polyline import direction
from odyssey_jax.scene.types import ActorKind, EgoLog
from odyssey_jax.sources import scenarionet
from odyssey_jax.sources.sd_graph import graph_source
from tests.scene import crossroads
from tests.scene.replay import replayed

pytestmark = pytest.mark.slow

STANDING = "scene-1100"


@pytest.fixture(scope="module")
def scenes(data_dir, tmp_path_factory):
    out = tmp_path_factory.mktemp("real")
    for format_ in ("scenarionet", "av2"):
        assert main(["import", format_, str(data_dir / format_), "--out", str(out)]) == 0
    return {scene.name: scene for scene in oj.load_scenes(out)}


@pytest.fixture(scope="module")
def runs(scenes):
    return oj.evaluate("log", scenes.values(), traffic="nr").runs.set_index("scene")


def test_following_a_log_keeps_to_its_route_and_hits_nobody(runs):
    moving = runs.drop(STANDING)
    assert len(moving) == 11
    assert (moving.status == "complete").all()
    assert (moving.P_SD == 1).all()
    assert (moving.collision_count == 0).all()
    assert moving.RouteDS.mean() >= 95


def test_only_the_standing_log_and_the_forecasting_scenario_have_warnings(scenes):
    """That has no sizes, and two of its tracks move while their velocity is zero."""
    for name, scene in scenes.items():
        guessed = scene.provenance.get("dataset") == "motion-forecasting"
        expected = ["have no size", "contradicts"] if guessed else ["stands still"] * (name == STANDING)
        warnings = scene.provenance["warnings"]
        assert len(warnings) == len(expected) and all(map(str.__contains__, warnings, expected)), name


def test_the_standing_log_is_left_out_with_a_reason(runs):
    row = runs.loc[STANDING]
    assert row.status == "unscorable" and np.isnan(row.RouteDS)
    assert "stands still" in row.reason


def test_the_expert_completes_a_log_that_ends_just_past_a_fork(scenes):
    (scene,) = [scene for name, scene in scenes.items() if name.startswith("7fab2350")]
    assert oj.evaluate("expert", scene, traffic="nr").runs.RC.tolist() == [1]


def test_no_ego_steps_backwards_or_slides_sideways_at_the_rear_axle(scenes):
    for ego in (scene.ego for scene in scenes.values()):
        steps = np.diff(ego.xy - 1.461 * direction(ego.heading), axis=0)
        assert (steps * direction(ego.heading[1:])).sum(axis=1).min() > -0.02
        assert np.abs((steps * direction(ego.heading[1:] + np.pi / 2)).sum(axis=1)).mean() < 0.02


def test_the_other_cars_drives_get_routes_that_they_keep_to(scenes):
    """Each map has one logged ego. Its traffic takes the other lanes and turns, and leaves the map."""
    verdicts = []
    for scene in scenes.values():
        cars = [
            track
            for track in scene.tracks
            if track.kind == ActorKind.VEHICLE
            and np.ptp(track.rows) + 1 == len(track.rows) >= 50
            and np.hypot(*(track.xy[-1] - track.xy[15])) > 30
        ]
        for car in cars[:2]:
            ego = EgoLog(xy=car.xy, heading=car.heading, velocity=car.velocity)
            verdicts.append(replayed(crossroads.scene(ego, scene.road))["P_SD"])
    assert len(verdicts) >= 12
    assert all(verdicts)


@pytest.mark.parametrize(("log", "city"), [("0061", "singapore-onenorth"), ("0103", "boston-seaport")])
def test_a_log_keeps_to_its_route_on_openstreetmap(data_dir, log, city):
    scene = scenarionet.read_scene(
        data_dir / "scenarionet" / "nuscenes" / f"sd_nuscenes_v1.0-mini_scene-{log}.pkl",
        graph_for=graph_source(data_dir / "osm" / "xml" / f"{city}.osm.gz"),
    )
    assert all(scene.sd_graph[edge].highway for edge in scene.route.edges)
    assert oj.evaluate("log", scene, traffic="nr").runs.P_SD.tolist() == [1]
