"""Hazards through the engine: results, reports, variants, and the generator's checks."""

import dataclasses

import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax.api import BUNDLED
from odyssey_jax.campaign.episodes import episode_key
from odyssey_jax.campaign.loading import scorable
from odyssey_jax.campaign.scene_list import list_scenes
from odyssey_jax.cli.main import main
from odyssey_jax.editing.overlaps import first_touch, in_the_way
from odyssey_jax.editing.places import Places
from odyssey_jax.engine.policy import JaxPolicy
from odyssey_jax.engine.pool import EpisodeSpec, drive
from odyssey_jax.generate import scenes as generation
from odyssey_jax.generate.encounters import is_avoidable
from odyssey_jax.generate.hazards import propose
from odyssey_jax.report.clip import Clip
from odyssey_jax.rescore.rollout_file import read_rollout
from odyssey_jax.scene.file import scene_hash
from odyssey_jax.scene.script import PARAMETERS
from odyssey_jax.traffic.replay import Replay
from planners.log import LogFollower
from tests.hazards.junction import LANE_Y, PLACES, RULES, SPEED, TICKS, Meeting, plain, with_hazard
from tests.reference.staging import actor


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenes = [dataclasses.replace(with_hazard(hazard), name=hazard) for hazard in PLACES]
    wide = oj.set_parameters(with_hazard("stalled-vehicle"), "stalled-vehicle", left_m=-3)
    scenes += [dataclasses.replace(wide, name="wide"), plain()]
    oj.evaluate("log", scenes, traffic="nr", width=1, out=(out := tmp_path_factory.mktemp("run")))
    return oj.load_results(out, scenes=scenes)


@pytest.mark.slow
def test_a_planner_that_does_not_react_collides_with_each(results):
    met, runs = results.hazards.set_index("scene"), results.runs.set_index("scene")
    assert met["outcome"].to_dict() == dict.fromkeys(PLACES, "collision") | {"wide": "avoided"}
    assert runs["P_col"].to_dict() == pytest.approx(
        dict.fromkeys(PLACES, 0.6) | {"jaywalker": 0.5, "wide": 1, "crossroads": 1}
    )
    assert met["impact_mps"]["stalled-vehicle"] == pytest.approx(SPEED, abs=0.2)
    assert met["clearance_m"]["wide"] == pytest.approx(3 - (2.297 + 1.712) / 2, abs=0.3)
    assert not results.events["detail"].str.contains("recorded drive").any()


@pytest.mark.slow
def test_the_report_breaks_them_down_and_plays_them(results, tmp_path):
    results.report(tmp_path / "report.html", players=0)
    card = (tmp_path / "report.html").read_text().partition('id="hazards"')[2].partition("</section>")[0]
    assert all(f'data-name="{hazard}"' in card for hazard in PLACES) and ">50.0<" in card
    clip = Clip.unpack(results.episode("jaywalker")._clip)
    assert clip.note == "" and set(clip.tables["boxes"][:, 1]) == {0, 1}


@pytest.mark.slow
def test_waiting_behind_a_stalled_vehicle_scores_only_the_way_there():
    class Waits(LogFollower):
        def plan(self, memory, obs):
            memory, plan = super().plan(memory, obs)
            return memory, plan * (obs.tick < 80)

    scene = oj.add_actor(oj.add_hazard(plain(), "stalled-vehicle", at_m=70), "cone", at_m=30, hazard="cone")
    results = oj.evaluate(Waits(), scene, traffic="nr", width=1)
    assert results.hazards["outcome"].tolist() == ["not passed", "contact"]
    assert 25 < results.runs["RouteDS"].item() < 100 * 70 / 149
    assert results.events["description"].str.endswith("Only road users are charged.").sum() == 1


@pytest.mark.slow
def test_an_official_export_has_their_boxes(tmp_path):
    oj.save_scene(with_hazard("jaywalker"), file := tmp_path / "a.scene.npz")
    oj.evaluate("log", file, traffic="nr", width=1, out=tmp_path / "run")
    assert main(["export", "official", str(tmp_path / "run"), "--out", str(tmp_path / "export")]) == 0
    (rollout,) = (tmp_path / "export").rglob("rollout_trajectory.npz")
    assert set(read_rollout(rollout).tokens) == {"jaywalker", "jaywalker-parked-car"}


@pytest.mark.slow
def test_variants_share_one_scenes_tables_and_equal_the_edited_scenes(results):
    ((_, tables),) = scorable(list_scenes(with_hazard("stalled-vehicle")), RULES, reactive=False)

    def spec(left_m):
        parameters = np.full((len(PARAMETERS), 1), np.nan)
        parameters[list(PARAMETERS).index("left_m")] = left_m
        key = episode_key(0, "", "")
        return EpisodeSpec(name="", key=key, tables=tables, react="nr", rules=RULES, parameters=parameters)

    driven = drive(JaxPolicy(LogFollower()), map(spec, (-3, np.nan)), {"nr": Replay()}, 1)
    wide, own = (outcome.trace.scripts for _, outcome in driven)
    met = results.hazards.set_index("scene")
    assert wide.clearance_m[0] == met["clearance_m"]["wide"]
    assert own.impact_mps[0] == met["impact_mps"]["stalled-vehicle"]


@pytest.mark.parametrize(("trigger_m", "avoidable"), [(8.5, True), (7.5, False)])
def test_avoidable_means_that_reacting_and_braking_leave_a_margin(trigger_m, avoidable):
    """At 6 m/s that takes 0.8 s * 6 + 36 / 12 + 0.3 = 8.1 m, if the trigger falls on a tick."""
    at_m = 40.01 + trigger_m + (4.023 + 5.176) / 2 - 0.42
    scene = oj.add_hazard(plain(), "stalled-vehicle", at_m=at_m, trigger_m=trigger_m)
    assert is_avoidable(scene, scene.tracks[-1], [], first_touch(scene, scene.tracks[-1])) == avoidable
    tick = np.arange(TICKS) - scene.tracks[-1].rows[0] - 8
    assert (Meeting(scene, np.clip(SPEED - 0.6 * tick, 0, SPEED)).clearance_m > 0.3) == avoidable


def test_the_parked_car_hides_a_fast_jaywalker_for_too_long():
    ego = dataclasses.replace(plain().ego, xy=plain().ego.xy + np.array([0, 2 * LANE_Y]))
    scene = oj.add_hazard(dataclasses.replace(plain(), ego=ego), "jaywalker", at_m=60, speed_mps=2.5)
    car, walker = scene.tracks
    touch = first_touch(scene, walker)
    assert is_avoidable(scene, walker, [], touch) and not is_avoidable(scene, walker, [car], touch)


def test_only_actors_that_would_overlap_with_a_hazard_are_in_its_way():
    x, scene = -80 + 0.6 * np.arange(100), with_hazard("braking-leader")
    lanes = {"leader": LANE_Y, "neighbour": 3 * LANE_Y}
    tracks = [actor(id_, np.column_stack([x, 0 * x + y])) for id_, y in lanes.items()]
    crowded, leader = dataclasses.replace(scene, tracks=tuple(tracks)), scene.tracks[-1]
    assert in_the_way(crowded, [leader], leader.rows[0], first_touch(scene, leader)) == ["leader"]


def test_a_town_gets_three_different_hazards_apart_from_each_other():
    places = Places(oj.load_scenes(BUNDLED / "town-0-0003.scene.npz")[0])
    placed = propose(places, 3, np.random.default_rng(0))
    assert len({one.tracks[-1].script.hazard for one in placed}) == 3
    assert (np.diff(np.ravel([one.span_m for one in placed])) > 0).all()
    assert propose(Places(with_hazard("braking-leader")), 3, np.random.default_rng(0)) == []  # it is full


@pytest.mark.slow
def test_add_hazards_repeats_itself():
    first, again, other = (oj.add_hazards(plain(), seed=seed) for seed in (1, 1, 2))
    assert scene_hash(first) == scene_hash(again) != scene_hash(other)


@pytest.mark.slow
def test_the_command_names_and_tags_its_scenes_and_leaves_out_those_without_a_place(
    tmp_path, monkeypatch, capsys
):
    towns = iter([with_hazard("braking-leader"), plain()])
    monkeypatch.setattr(generation, "generate_scenes", lambda *_, **__: towns)
    assert main(["generate", "--hazards", "--count", "1", "--out", str(tmp_path)]) == 0
    (scene,) = oj.load_scenes(tmp_path)
    assert scene.name == "crossroads-hazards" and "Left out" in capsys.readouterr().out
    assert set(scene.tags) == {track.script.hazard for track in scene.tracks} - {""} != set()
