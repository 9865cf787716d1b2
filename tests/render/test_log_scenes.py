"""From a sensor log to a scene that is driven: the car, its rig, the corridor and the partial score."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import odyssey_jax as oj
from odyssey_jax import api
from odyssey_jax.campaign.frames import logged_frames
from odyssey_jax.cli.main import main
from odyssey_jax.errors import InputError
from odyssey_jax.inputs.cameras import CAMERA_NAMES, Cameras
from odyssey_jax.scene.file import save_scene, scene_hash
from odyssey_jax.scene.span import rear_axle
from odyssey_jax.scene.types import Control
from render_bridge import SplatSensor, save_gaussians, synthetic_gaussians
from render_bridge.logs import check_log, log_drive, log_scene
from render_bridge.logs.poses import upright
from render_bridge.rig import Rig
from tests.render.log_files import CAMERA_TO_EGO, LENS, LIDAR_TO_EGO, ego_at, small_log

OWN = Cameras(names=("left",), size=(64, 48), scale=0.5)


@pytest.fixture(scope="module")
def log():
    return small_log()


@pytest.fixture(scope="module")
def made(log):
    return log_scene(log)


@pytest.fixture(scope="module")
def folder(made, tmp_path_factory):
    """As a reconstruction leaves it, with schematic Gaussians."""
    folder = tmp_path_factory.mktemp("bend")
    save_scene(made.scene, folder / "bend.scene.npz")
    gaussians = dataclasses.replace(synthetic_gaussians(made.scene), rig=made.rig)
    save_gaussians(gaussians, folder / "bend.gaussians.npz")
    return folder


def test_the_rear_axle_is_found_from_the_motion_and_the_road(made):
    np.testing.assert_allclose(made.lidar_to_ego[:3, :3], LIDAR_TO_EGO[:3, :3], atol=3e-3)
    np.testing.assert_allclose(made.lidar_to_ego[:3, 3], LIDAR_TO_EGO[:3, 3], atol=0.05)
    np.testing.assert_allclose(made.drive, ego_at(0.1 * np.arange(51)), atol=0.05)
    np.testing.assert_allclose(rear_axle(made.scene.ego), made.drive[:, :2, 3], atol=1e-9)
    np.testing.assert_allclose(made.rig.camera_to_ego[0], list(CAMERA_TO_EGO.values()), atol=0.05)


def test_a_standing_car_has_a_drive_and_no_scene(log):
    still = dataclasses.replace(log, lidar_to_world=log.lidar_to_world[[0] * 26])
    np.testing.assert_allclose(log_drive(still).drive[0, :3, 0], [1, 0, 0], atol=0.05)
    with pytest.raises(InputError, match="bend gives no scene: the ego stands still"):
        log_scene(still)
    with pytest.raises(InputError, match="a scene needs at least"):
        log_scene(log.select(frames=slice(1)))


@pytest.mark.parametrize("step_s", [0.5, 0.05])
def test_any_rate_in_utm_on_unix_time_from_a_standing_start(log, step_s):
    times_s, utm = np.arange(0, 7.01, step_s), upright(np.array([[6.6e5, 4.0e6, 1600]]), [2.0])
    frames, lidars = np.arange(len(times_s)), utm @ ego_at((times_s - 2).clip(0)) @ LIDAR_TO_EGO
    lidars[:, :2, 3] += np.random.default_rng(0).normal(0, 0.002, (len(frames), 2))
    mount, clock = np.linalg.inv(LIDAR_TO_EGO) @ CAMERA_TO_EGO["left"], 1.7e9 + times_s
    photos = tuple(
        dataclasses.replace(log.photos[0], frame=n, time_s=clock[n], camera_to_world=lidars[n] @ mount)
        for n in frames
    )
    sweeps = {round(s / step_s): log.sweeps[round(max(s - 2, 0) / 0.2)] for s in range(8)}
    own = dataclasses.replace(
        log, frames=frames, times_s=clock, lidar_to_world=lidars, photos=photos, sweeps=sweeps, tracks=()
    )
    check_log(own.without(set(frames) - set(sweeps)))
    truth = utm @ ego_at((0.1 * np.arange(71) - 2).clip(0))
    np.testing.assert_allclose(rear_axle(log_scene(own).scene.ego), truth[:, :2, 3], rtol=0, atol=0.15)


def test_boxes_become_tracks_at_10_hz(made):
    ahead, beside, parked = made.scene.tracks
    assert ahead.rows.tolist() == list(range(19))
    np.testing.assert_allclose(ahead.xy, ego_at(2 + 0.1 * ahead.rows)[:, :2, 3], atol=0.02)
    np.testing.assert_allclose(np.hypot(*ahead.velocity.T), 8, atol=0.02)
    assert beside.rows.tolist() == [*range(9), *range(42, 51)]  # it was lost in between
    assert len(parked.rows) == 51
    assert (ahead.control, beside.control) == (Control.AUTO, Control.REPLAY)


def test_a_log_that_has_a_map_keeps_it(log, made):
    mapped = dataclasses.replace(made.scene, name="mapped", provenance={})
    assert mapped.has_lane_map and not made.scene.has_lane_map
    own = dataclasses.replace(log, scene=mapped)
    assert scene_hash(log_scene(own).scene) == scene_hash(mapped)
    part = log_scene(own.select(frames=slice(5, None)))
    assert part.scene.has_lane_map
    assert [lane.id for lane in part.scene.road.lanes] == [lane.id for lane in mapped.road.lanes]
    np.testing.assert_array_equal(part.scene.ego.xy, mapped.ego.xy[10:])
    np.testing.assert_allclose(part.drive[:, :2, 3], rear_axle(part.scene.ego), atol=0.02)
    assert part.scene.tracks[0].rows.tolist() == list(range(9))
    elsewhere = upright(np.array([[0, 40, 0]]), [0]) @ log.lidar_to_world
    with pytest.raises(InputError, match="one world frame"):
        log_scene(dataclasses.replace(own, lidar_to_world=elsewhere))


def test_navsims_scores_refuse_a_corridor():
    scene = log_scene(small_log(frames=31)).scene
    with pytest.raises(InputError, match="need a lane map"):
        oj.score_plans(scene, np.zeros((1, 8, 3)))


def test_a_planner_gets_the_logs_cameras_or_the_benchmarks(made, folder):
    sensor = SplatSensor(gaussians=folder, fixer="off", device="cpu")
    frame = next(iter(logged_frames(made.scene, sensor.open(made.scene))))
    assert sensor.cameras(made.scene, ["LEFT"], scale=0.5) == OWN
    assert sensor.cameras(made.scene).names == ("left", "right")
    images, intrinsics, mounts = sensor.render([frame], OWN)
    assert images.shape == (1, 1, 24, 32, 3) and images.float().std() > 10
    np.testing.assert_allclose(intrinsics[0, 0], LENS.pinhole(0.5).intrinsics)
    np.testing.assert_allclose(mounts[0, 0], CAMERA_TO_EGO["left"], atol=0.05)

    benchmark, schematic = Cameras(names=CAMERA_NAMES, scale=0.02), SplatSensor(device="cpu")
    theirs = schematic.render([frame._replace(scene=schematic.open(made.scene))], benchmark)
    for ours, expected in zip(sensor.render([frame], benchmark), theirs, strict=True):
        np.testing.assert_array_equal(ours, expected)
    with pytest.raises(InputError, match="no camera 'back'; its cameras are left, right, CAM_F0"):
        sensor.render([frame], dataclasses.replace(OWN, names=("back",)))


@pytest.mark.parametrize("offset", [(12.0, 3.0), (20.0, -4.0)])
def test_a_moved_actor_is_drawn_where_the_logs_camera_projects_it(made, folder, offset):
    sensor, cameras = SplatSensor(gaussians=folder, fixer="off"), dataclasses.replace(OWN, scale=2.0)
    frame = next(iter(logged_frames(made.scene, sensor.open(made.scene))))
    moved = frame._replace(actors=frame.ego[None] + (*offset, 0), actors_id=np.array([0]))
    empty = frame._replace(actors=moved.actors[:0], actors_id=moved.actors_id[:0])
    images = sensor.render([moved, empty], cameras).images[:, 0].numpy(force=True).astype(int)
    rows, columns = np.nonzero(np.abs(images[0] - images[1]).max(axis=2) > 20)
    corners = np.array([*itertools.product((-2, 2), (-0.9, 0.9), (-0.3, 1.3), (1,))]) + np.pad(offset, (0, 2))
    u, v, depth = LENS.pinhole(2).intrinsics @ (np.linalg.inv(CAMERA_TO_EGO["left"]) @ corners.T)[:3]
    expected = [(u / depth).min(), (u / depth).max(), (v / depth).max()]
    np.testing.assert_allclose([columns.min(), columns.max() + 1, rows.max() + 1], expected, atol=2.5)


def test_a_benchmark_camera_takes_the_colours_of_the_one_that_looks_its_way():
    nominal = Rig.nominal()
    exposure = np.array([0.5, 2.0])[None, :, None, None] * np.eye(3, 4)
    rig = Rig(
        nominal.intrinsics[:2], nominal.camera_to_ego[:, [0, 7]], exposure, ("f", "b"), nominal.sizes[:2]
    )
    found = rig.calibration(Cameras(names=("CAM_L0", "CAM_R2")), [3])[2]
    assert found[0, :, 0, 0].tolist() == [0.5, 2.0]


def test_the_command_renders_a_logs_cameras(folder, tmp_path):
    command = ["render", str(folder), "--gaussians", str(folder), "--fixer", "off", "--ticks", "3"]
    assert main([*command, "--cameras", "left,right", "--out", str(tmp_path)]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["left_0003.png", "right_0003.png"]


class Straight(oj.Planner):
    """It leaves the corridor in the bend, by several metres."""

    inputs = ("cameras",)
    cameras = OWN

    def plan(self, memory, obs):
        return memory, jnp.zeros((8, 3)).at[:, 0].set(4.0 * jnp.arange(1, 9))


@pytest.mark.slow
def test_rules_that_need_a_map_are_blank_and_count_as_1(made, folder, tmp_path, capsys):
    mapped = dataclasses.replace(made.scene, name="mapped", provenance={})
    sensor = SplatSensor(gaussians=folder / "bend.gaussians.npz", fixer="off")
    results = oj.evaluate(
        Straight(), [made.scene, mapped], traffic="nr", width=1, sensor=sensor, out=tmp_path / "run"
    )
    partial, whole = results.runs.set_index("scene").loc[["bend", "mapped"]].itertuples()
    assert whole.P_off < 0.9 and whole.reason == ""
    blank = results.runs.columns[results.runs.set_index("scene", drop=False).loc["bend"].isna()]
    assert {"P_off", "P_TL", "P_PLC", "tl_violation_count", "plc_stops"} <= set(blank)
    assert partial.RouteDS == pytest.approx(100 * partial.RC * partial.P_SD * partial.P_col, abs=1e-3)
    assert partial.RouteDS == pytest.approx(whole.RouteDS / whole.P_off, abs=1e-2) and partial.RouteDS > 0
    assert partial.reason.startswith("RouteDS is partial")
    assert results.events[results.events.rule == "off_road"].scene.unique().tolist() == ["mapped"]
    assert results.summary.n_partial.tolist() == [1]
    assert "RouteDS is partial: a corridor stands in for the lane map of bend" in repr(results)
    assert labels(results.by_horizon([4, 10])) == {("bend", True), ("mapped", False)}
    assert main(["export", "official", str(tmp_path / "run"), "--out", str(tmp_path / "release")]) != 0
    assert "the RouteDS of bend is partial" in capsys.readouterr().err
    assert not (tmp_path / "release" / "manifest.json").exists()


def labels(table):
    return set(zip(table.scene, table.partial, strict=True))


@pytest.mark.slow
def test_a_sweep_labels_its_partial_scores(made):
    table = oj.sweep("log", {}, [made.scene, dataclasses.replace(made.scene, name="mapped", provenance={})])
    assert labels(table) == {("bend", True), ("mapped", False)}
    for name in "P_off", "P_TL", "P_PLC":
        assert table[name].isna().tolist() == table.partial.tolist()


def test_gradients_label_their_partial_scores(made, monkeypatch):
    """The gradients themselves take minutes to compile, and have their own tests."""
    row, mapped = {"RouteDS": 60.0}, dataclasses.replace(made.scene, name="mapped", provenance={})
    monkeypatch.setattr(api, "_probes", lambda _, scenes, *__, **___: [(one, "nr", None) for one in scenes])
    monkeypatch.setattr(api, "sensitivities_of", lambda *_: (row, pd.DataFrame({"gradient": [0.0]})))
    monkeypatch.setattr(api.falsification, "falsify_episode", lambda *_: row)
    for table_of in (
        lambda *given: oj.falsify(*given, hazards=False),
        lambda *given: oj.sensitivities(*given).episodes,
    ):
        assert labels(table_of("route", [made.scene, mapped])) == {("bend", True), ("mapped", False)}
        assert "partial" not in table_of("route", [mapped])


class Backwards(Straight):
    cameras = dataclasses.replace(OWN, names=("back",))


@pytest.mark.slow
def test_a_camera_that_the_scene_lacks_stops_the_run(folder, tmp_path, capsys):
    command = ["eval", str(folder), "--gaussians", str(folder), "--traffic", "nr", "--width", "1"]
    command += ["--fixer", "off", "--out", str(tmp_path)]
    assert main([*command, "--planner", f"{__name__}:Backwards"]) != 0
    printed = capsys.readouterr()
    assert "the scene 'bend': it has no camera 'back'; its cameras are left, right, CAM_F0" in printed.err
    assert "RouteDS" not in printed.out
    assert main([*command, "--planner", f"{__name__}:Straight"]) == 0
    assert "RouteDS is partial" in capsys.readouterr().out


def test_the_camera_planner_is_the_default_among_gaussians(folder, monkeypatch, capsys):
    def evaluate(planner, *_, **__):
        raise InputError(f"it drives {planner}")

    monkeypatch.setattr(api, "evaluate", evaluate)
    for options, message in (["--gaussians", str(folder)], "it drives camera"), ([], "--planner is required"):
        assert main(["eval", str(folder), *options]) != 0
        assert message in capsys.readouterr().err
