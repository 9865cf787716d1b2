"""The release's scene sets, and its options for smoke tests and research."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import odyssey_jax as oj
from odyssey_jax import api
from odyssey_jax.campaign.episodes import CampaignEpisode
from odyssey_jax.campaign.recording import write_tick
from odyssey_jax.campaign.scene_list import Entry
from odyssey_jax.campaign.scene_sets import chosen_scenes
from odyssey_jax.cli.main import main
from odyssey_jax.ego import control, lqr
from odyssey_jax.engine.policy import Request
from odyssey_jax.engine.tap import Exchange
from odyssey_jax.episode.prepare import tables_of
from odyssey_jax.scene.file import save_scene
from odyssey_jax.traffic.replay import Replay
from odyssey_jax.world.bodies import Ego
from odyssey_jax.world.start import Start, fallbacks
from tests.campaign.drivers import Fragile
from tests.planners.crossroads import WIDTH, crossroads

OFFICIAL = oj.Rules.official()
ENTRIES = [Entry(name, None) for name in [*(f"odyssey_scene{n:03d}" for n in range(1, 101)), "my drive", "7"]]


def numbers(selection):
    return [entry.name.removeprefix("odyssey_scene") for entry in chosen_scenes(ENTRIES, selection)]


def test_sets_and_lists():
    mini = "3 7 8 9 10 15 17 18 25 28 29 33 35 36 37 49 51 63 64 67 68 69 76 78 83 84 86 93 96 99"
    assert list(map(int, numbers("mini"))) == list(map(int, mini.split()))
    assert len(numbers("all")) == 100
    assert numbers("odyssey_scene041, scene002 041,3") == ["041", "002", "003"]
    assert numbers("my drive") + numbers(["7", 8]) == ["my drive", "7", "008"]
    with pytest.raises(oj.InputError, match=r"the set mini has odyssey_scene003.*odyssey import odyssey"):
        chosen_scenes(ENTRIES[50:], "mini")
    with pytest.raises(oj.InputError, match="has tiny, which the given scenes lack"):
        numbers("tiny")


def test_a_file_of_names(tmp_path):
    path = tmp_path / "mine.txt"
    path.write_text("\ufeff# mine\r\n041, 2  # two turns\r\n\r\nmy drive\r\n", encoding="utf-8")
    assert numbers(f"@{path}") == ["041", "002", "my drive"]
    for content, cause in ("041".encode("utf-16"), "not UTF-8"), (b"# none\n", "names no scene"):
        path.write_bytes(content)
        with pytest.raises(oj.InputError, match=f"mine.txt.*{cause}"):
            numbers(f"@{path}")


@pytest.mark.slow
def test_the_debug_set_has_one_kind_of_traffic_for_each_scene(scenes, command, tmp_path, capsys, monkeypatch):
    for scene, number in zip(scenes, (2, 11, 75, 76), strict=False):
        about = {"source": "odyssey", "benchmark_scene": number}
        official = dataclasses.replace(scene, name=f"odyssey_scene{number:03d}", provenance=about)
        save_scene(official, tmp_path / f"{number}.scene.npz")
    monkeypatch.setattr(api, "as_modes", lambda _: {"nr": Replay(), "r": Replay()})  # one program serves both
    assert main(command(tmp_path / "out", "--scenes", "debug", scenes=tmp_path)) == 0
    assert "the debug set, not the benchmark" in " ".join(capsys.readouterr().out.split())
    results = oj.load_results(tmp_path / "out")
    assert [*zip(results.runs["scene"].str[-3:], results.runs["react"], strict=True)] == [
        ("011", "nr"),
        ("002", "nr"),
        ("075", "r"),
    ]
    assert (
        results.summary[["scene_set", "benchmark_set", "final"]].values.tolist()
        == [["debug", False, True]] * 2
    )
    assert (tmp_path / "out" / "report.html").is_file()


@pytest.mark.slow
def test_a_recording_has_what_the_planner_saw_and_said(command, folder, unbroken, tmp_path, capsys):
    arguments = command(tmp_path, scenes=folder / "0.scene.npz")
    assert main([*arguments, "--record"]) == 0
    row = pd.read_csv(tmp_path / "runs.csv").iloc[0]
    assert (tmp_path / "runs.csv").read_text() in (unbroken / "runs.csv").read_text()
    ticks = sorted((tmp_path / "recordings" / f"{row['scene']}+nr" / "ticks").iterdir())
    assert len(ticks) == row["steps"]
    seen = dict(np.load(ticks[20]))
    plan = seen.pop("plan")
    np.testing.assert_allclose(Fragile().plan(None, oj.Observation(**seen))[1], plan, atol=1e-4)
    assert seen["speed"] == pytest.approx(oj.load_results(tmp_path).drive(row["scene"])["speed"][20])
    assert main(arguments) == 2 and "holds another run" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 15},
        {"max_steps": 23},
        {"replan_ticks": 0},
        {"lane_shift": 3},
        {"lane_shift": 0.5},
        {"speed_delta_mps": float("nan")},
        {"speed_delta_mps": 1, "accel_delta_mps2": 1},
    ],
)
def test_options_that_are_refused(options):
    with pytest.raises(oj.InputError):
        OFFICIAL.with_options(**options)


@pytest.mark.parametrize(
    ("options", "aside", "speed", "accel"),
    [
        ({"lane_shift": -2}, -2 * WIDTH, 8, 0),
        ({"speed_delta_mps": -3}, 0, 5, 0),
        ({"accel_delta_mps2": 2, "lane_shift": -1}, -WIDTH, 8, 2),
        ({"lane_shift": 1, "accel_delta_mps2": -6}, 0, 8, 0),  # there is no such lane, and no such speed
    ],
)
def test_the_reference_of_a_perturbed_warm_up(options, aside, speed, accel):
    scene, rules = crossroads(), OFFICIAL.with_options(**options)
    start, time = tables_of(scene, rules, reactive=False).parts[Start], 0.1 * np.arange(24)
    expected = [speed * time + accel * time**2 / 2 - 1.461, np.full(24, aside), np.zeros(24)]
    np.testing.assert_allclose(start.reference, expected, atol=1e-4)
    np.testing.assert_allclose(
        [*start.pose[:, 0], *start.motion, start.accel], [-1.461, aside, 0, speed, 0, 0, accel], atol=1e-4
    )
    assert len(fallbacks(scene, rules.episode)) == 2 * (options.get("lane_shift") == 1)


def test_between_plans_the_controller_tracks_the_rest_of_the_last_one():
    rules, log = (
        OFFICIAL.with_options(replan_ticks=3),
        jax.device_put(tables_of(crossroads(), OFFICIAL, reactive=False).log),
    )
    turn = 0.1 * np.arange(1, 5)
    plan = np.column_stack([40 * np.sin(turn), 40 * (1 - np.cos(turn)), turn]).astype(np.float32)
    follow = jax.jit(
        lambda tick, ego, held, plan: control.follow_held(log, tick, ego, held, plan, 0.5, rules)
    )
    _, held = follow(18, Ego.at(np.array([5, 7, 0]), speed=8), control.no_plan(rules), plan)

    reference = np.asarray(lqr.resample(plan, 0.5))
    x, y, heading = reference[2]
    ego = Ego.at(
        np.array([5 + x - 0.3 * np.sin(heading), 7 + y + 0.3 * np.cos(heading), heading + 0.05]), speed=8
    )
    expected = jax.jit(
        lambda: control.bicycle.drive(
            ego,
            *lqr.command(ego, lqr.target_of(reference[2:], rules.controller), 0.3, 0.05, rules),
            rules.vehicle,
        )
    )()
    coasted, kept = follow(20, ego, held, 0 * plan)
    np.testing.assert_allclose([coasted.steer, coasted.accel], [expected.steer, expected.accel], atol=1e-5)
    assert (kept.poses == held.poses).all() and not follow(21, ego, held, 0 * plan)[1].poses.any()
    with pytest.raises(oj.InputError, match=r"held for 3 ticks, a plan must span 0\.5 s"):
        control.follow_held(log, 20, ego, held, plan, 0.1, rules)


@pytest.mark.slow
def test_a_run_with_options_is_labelled_and_keeps_to_its_own_folder(command, tmp_path, capsys):
    save_scene(crossroads(), tmp_path / "crossroads.scene.npz")
    arguments = command(tmp_path / "out", scenes=tmp_path / "crossroads.scene.npz")
    options = (
        "--max-steps",
        "40",
        "--replan-ticks",
        "5",
        "--start-lane-shift",
        "-1",
        "--start-speed-delta",
        "3",
    )
    assert main([*arguments, *options]) == 0
    results = oj.load_results(tmp_path / "out")
    assert (
        results.summary["rules"][0]
        == "official+max_steps=40+replan_ticks=5+lane_shift=-1+speed_delta_mps=3.0"
    )
    assert results.runs[["steps", "term_reason"]].values.tolist() == [[40, "time_limit"]]
    handoff = results.drive("crossroads").loc[15]
    assert (handoff["y"] - crossroads().ego.xy[0, 1], handoff["speed"]) == pytest.approx(
        (-WIDTH, 11), abs=0.01
    )
    assert "not the benchmark" in " ".join(capsys.readouterr().out.split())
    assert main(arguments) == 2 and "episode.max_steps: 40, not null" in capsys.readouterr().err


def test_a_recording_has_each_cameras_image(tmp_path):
    images = np.zeros((2, 2, 16, 16, 3), np.uint8)
    images[1] = np.array([[200, 40, 40], [40, 40, 200]])[:, None, None]
    motion = dict.fromkeys(("speed", "velocity", "acceleration", "history", "command"))
    obs = oj.Observation(tick=np.zeros(2, int), images=images, past_images=images[:, None], **motion)
    about = dict.fromkeys(("name", "key", "tables", "react", "rules", "record_key", "legend"))
    request = Request(None, [None, CampaignEpisode(recording=tmp_path, **about)], None)
    (tmp_path / "of-an-earlier-attempt").touch()
    write_tick(("CAM_F0", "CAM_B0"), Exchange(request, obs, np.zeros((2, 8, 3)), 0.0))
    assert {path.name for path in tmp_path.iterdir()} == {"ticks", "CAM_F0", "CAM_B0"}
    assert set(np.load(tmp_path / "ticks/0000.npz")) == {"tick", "plan"}
    for name, image in zip(("CAM_F0", "CAM_B0"), images[1], strict=True):
        np.testing.assert_allclose(np.asarray(Image.open(tmp_path / name / "0000.jpg"), int), image, atol=2)
