import dataclasses
import io
import itertools
from collections import defaultdict
from types import SimpleNamespace

import av
import jax
import numpy as np
import pytest
from PIL import Image

import odyssey_jax as oj
from odyssey_jax.campaign.frames import recorded_frames
from odyssey_jax.campaign.store import Store
from odyssey_jax.cli.main import main
from odyssey_jax.geometry.polyline import point_at, project
from odyssey_jax.rules import EGO_LENGTH_M, EGO_WIDTH_M, REAR_AXLE_TO_CENTER_M
from planners.camera import LaneKeeper
from render_bridge import SplatSensor, save_gaussians, synthetic_gaussians, to_torch
from render_bridge.fixer import Fixer
from tests.reference.staging import actor
from tests.render import roads

pytestmark = pytest.mark.slow

ALONE = {"traffic": "nr", "width": 1}  # with no input but cameras, these tests share one compiled pool
TINY = oj.Cameras(scale=1 / 40)


class Spy(SplatSensor):
    def __init__(self, **options):
        super().__init__(**options)
        self.frames, self.addresses, self.open_scenes = [], [], 0

    def open(self, scene):
        opened = super().open(scene)
        self.open_scenes += 1
        return opened

    def close(self, scene):
        self.open_scenes -= 1
        super().close(scene)

    def render(self, frames, cameras):
        answer = super().render(frames, cameras)
        self.frames.append(frames)
        self.addresses.append(answer.images.data_ptr())
        return answer


class Blind(SplatSensor):
    def render(self, frames, cameras):
        answer = super().render(frames, cameras)
        return answer._replace(images=np.zeros(answer.images.shape, np.uint8))


class Watcher(oj.HostPlanner):
    """Keeps what it is shown, swerves by its episode's seed, and gives up after `ticks`."""

    inputs = ("cameras",)

    def __init__(self, cameras=TINY, ticks=20):
        self.cameras, self.ticks = cameras, ticks
        self._seen, self._addresses, self._busiest = defaultdict(list), [], 0

    def plan(self, memory, batch):
        images, past = to_torch(batch.obs.images), batch.obs.past_images
        self._addresses.append(images.data_ptr())
        self._busiest = max(self._busiest, batch.active.sum())
        for row in np.flatnonzero(batch.active):
            self._seen[batch.episode[row]].append(
                (images[row].numpy(), past is not None and np.asarray(past)[row])
            )
        ahead = np.outer(2 + batch.seed % 5, np.arange(1, 9))
        plans = np.stack([ahead, 0.2 * ahead * (batch.seed[:, None] % 3 - 1.0), 0 * ahead], axis=-1)
        return memory, np.where(np.asarray(batch.obs.tick)[:, None, None] < self.ticks, plans, np.nan)


@pytest.fixture(scope="module")
def scene():
    line = roads.centre_line()
    oncoming = actor(
        "oncoming", point_at(line, 140 - 0.5 * np.arange(220)) + np.array([-3.0, 4.0]), heading=3.6
    )
    return roads.bend(tracks=[oncoming])


@pytest.fixture(scope="module")
def run(scene, tmp_path_factory):
    sensor, out = Spy(), tmp_path_factory.mktemp("run")
    return oj.evaluate(LaneKeeper, scene, sensor=sensor, out=out, **ALONE), sensor, out


def test_the_front_camera_is_enough_to_keep_the_lane_and_stop_at_red(run):
    results, sensor, _ = run
    row, drive = results.runs.iloc[0], results.drive("bend")
    arc, offset = project(roads.centre_line(), drive[["x", "y"]].to_numpy())
    assert (row["term_reason"], row["RouteDS"]) == ("destination_arrival", 100)
    assert offset.max() < (roads.WIDTH_M - EGO_WIDTH_M) / 2
    waiting = 195
    assert drive["speed"][waiting] < 0.1
    assert 0 < roads.STOP_LINE_M - arc[waiting] - REAR_AXLE_TO_CENTER_M - EGO_LENGTH_M / 2 < 3
    labels = results.summary.loc[0, ["inputs", "perception", "sensor", "fixer"]].tolist()
    assert labels == ["cameras", "cameras", "schematic splats", "off"]
    assert sensor.open_scenes == 0


def test_a_folder_keeps_small_pictures_of_what_the_planner_saw(scene, tmp_path):
    watcher = Watcher(oj.Cameras(names=("CAM_L0", "CAM_F0"), scale=1 / 20), ticks=32)
    oj.evaluate(watcher, scene, out=tmp_path, **ALONE)
    views = oj.load_results(tmp_path)._reader.camera_views(("bend", "nr"))
    assert (views.names, views.every, len(views.jpegs)) == (("CAM_L0", "CAM_F0"), 5, 7)
    shown = np.array([np.hstack(images) for images, _ in watcher._seen["bend/nr"]], float)
    for number, content in enumerate(views.jpegs):
        error = np.abs(shown - np.asarray(Image.open(io.BytesIO(content)))).mean(axis=(1, 2, 3))
        assert error.argmin() == 5 * number and error.min() < 6


def test_one_tick_is_rendered_again_by_the_sensor_of_the_run(scene):
    watcher = Watcher(oj.Cameras(scale=1 / 40, history_s=(0.5,)))
    results = oj.evaluate(watcher, scene, sensor=(sensor := Spy(jpeg=True)), **ALONE)
    images, past = watcher._seen["bend/nr"][18]
    obs = results.plan_at(watcher, "bend", tick=18, sensor=sensor).obs
    assert np.array_equal(obs.images[0], images) and np.array_equal(obs.past_images[0], past)
    assert sensor.open_scenes == 0
    with pytest.raises(oj.InputError, match="give `sensor`"):
        results.plan_at(watcher, "bend", tick=18)


def test_a_folder_keeps_its_look_and_render_shows_that_look(scene, tmp_path):
    watcher, out = Watcher(ticks=3), tmp_path / "run"
    oj.evaluate(watcher, scene, sensor=SplatSensor(look_seed=3), out=out, **ALONE)
    assert oj.load_results(out).summary["sensor"][0] == "schematic splats, look seed 3"
    for seed in 4, None:
        with pytest.raises(oj.InputError, match="look_seed: 3, not"):
            oj.evaluate(Watcher(ticks=3), scene, sensor=SplatSensor(look_seed=seed), out=out, **ALONE)
    oj.save_scene(scene, file := tmp_path / "bend.scene.npz")
    options = ["--results", str(out), "--scale", "0.025", "--ticks", "2", "--out", str(tmp_path)]
    assert main(["render", str(file), *options]) == 0
    again = np.asarray(Image.open(tmp_path / "CAM_F0_0002.png"), int)
    assert np.abs(again - watcher._seen["bend/nr"][2][0][0]).mean() < 0.1


def test_it_leaves_the_road_when_the_images_are_blank(scene):
    row = oj.evaluate(LaneKeeper, scene, sensor=Blind(), **ALONE).runs.iloc[0]
    assert row["term_reason"] == "route_deviation" and row["P_off"] < 1 and row["RouteDS"] < 30


def test_its_geometry_keeps_full_precision_on_a_gpu():
    def plan(seen):
        return LaneKeeper().plan(None, SimpleNamespace(speed=5.0, **seen))

    lines = jax.jit(plan).lower(LaneKeeper.cameras.shapes()).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_a_recorded_episode_gives_the_frames_that_the_planner_was_shown(scene, run):
    _, sensor, out = run
    again = recorded_frames(scene, None, Store(out).read(("bend", "nr")).drive, oj.Rules.official(), "nr")
    assert len(again) == len(sensor.frames) + 1 and any(len(frame.actors) for frame in again)
    for replayed, (shown,) in zip(again, sensor.frames, strict=False):
        for ours, theirs in zip(replayed[1:], shown[1:], strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def test_render_writes_images_and_a_video(scene, run, tmp_path, capsys):
    oj.save_scene(scene, file := tmp_path / "bend.scene.npz")
    small = ["render", str(file), "--scale", "0.05", "--cameras", "cam_l0,CAM_F0"]
    assert main([*small, "--ticks", "3", "--out", str(tmp_path / "png"), "--benchmark"]) == 0
    assert "ms an image: 96x54, schematic splats, refiner: off" in capsys.readouterr().out
    assert Image.open(tmp_path / "png" / "CAM_L0_0003.png").size == (96, 54)
    for out in "png", "b.mp4":
        again = [*small, "--ticks", "3:5", "--out", str(tmp_path / out)]
        larger = [*again, "--scale", "0.06"]
        assert [*map(main, [again, again, larger, [*larger, "--overwrite"]])] == [0, 0, 2, 0]
    assert (
        main([*small, "--ticks", ":200:10", "--results", str(run[2]), "--out", str(tmp_path / "a.mp4")]) == 0
    )
    with av.open(tmp_path / "a.mp4") as video:
        assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(192, 54)] * 20
        assert video.duration == 20 * av.time_base
    for more, cause in [
        (["--ticks", "900"], "from 0 to 219"),
        (["--ticks", "a:b"], "START:STOP"),
        (["--cameras", "front"], "CAM_F0, CAM_L0"),
        (["--results", str(run[2]), "--traffic", "r"], "has no drive"),
    ]:
        assert main([*small, "--benchmark", *more]) == 2
        assert cause in capsys.readouterr().err


def test_128_episodes_in_one_pool_see_what_each_sees_alone():
    def standing(index):
        return actor("car", np.tile(roads.centre_line()[45 + index] + [0, 4], (30, 1)))

    scenes = [roads.bend(radius_m=40 + 5 * index, rows=30, tracks=[standing(index)]) for index in range(16)]
    copies = [dataclasses.replace(scenes[index % 16], name=f"copy{index}") for index in range(128)]
    sensor, together, alone = SplatSensor(fixer=Fixer.random()), Watcher(), Watcher()
    results = oj.evaluate(together, copies, sensor=sensor, traffic="nr", width=128)
    assert together._busiest == 128 and results.summary["fixer"][0].startswith("random")
    oj.evaluate(alone, copies[::9], sensor=sensor, **ALONE)
    for episode, seen in alone._seen.items():
        for (own, _), (pooled, _) in zip(seen, together._seen[episode], strict=True):
            assert np.abs(own.astype(int) - pooled).max() <= 1
    assert len({seen[-1][0].tobytes() for seen in together._seen.values()}) > 64


def test_history_repeats_the_first_images_and_nothing_is_copied_or_reused(scene):
    sensor, planner = (
        Spy(),
        Watcher(oj.Cameras(names=("CAM_B0", "CAM_F0"), scale=1 / 40, history_s=(1.0, 0.3))),
    )
    oj.evaluate(planner, [scene, roads.bend("other", radius_m=-50)], sensor=sensor, **ALONE)
    assert planner._addresses == sensor.addresses and len(set(sensor.addresses)) == 42
    for seen in planner._seen.values():
        assert all((before != after).any() for (before, _), (after, _) in itertools.pairwise(seen))
        for tick, (_, past) in enumerate(seen):
            np.testing.assert_array_equal(past, [seen[max(tick - ago, 0)][0] for ago in (10, 3)])


def test_a_scene_without_its_gaussians_fails_alone(scene, tmp_path):
    scenes = [dataclasses.replace(scene, name=name) for name in ("absent", "right", "wrong")]
    save_gaussians(synthetic_gaussians(scene), tmp_path / "right.gaussians.npz")
    save_gaussians(synthetic_gaussians(roads.bend(radius_m=-50)), tmp_path / "wrong.gaussians.npz")
    runs = oj.evaluate(Watcher(ticks=2), scenes, sensor=SplatSensor(gaussians=tmp_path), **ALONE).runs
    assert runs["status"].tolist() == ["input_missing", "model_fail", "input_missing"]
    assert "has no Gaussians for the scene 'absent'" in runs["reason"][0]
    assert "wrong.gaussians.npz: these Gaussians are of another scene" in runs["reason"][2]


def test_cameras_need_evaluate_and_a_sensor_needs_cameras(scene):
    with pytest.raises(oj.InputError, match="only evaluate"):
        jax.eval_shape(lambda world: oj.rollout(LaneKeeper(), world, oj.Rules.official()), oj.prepare(scene))
    with pytest.raises(oj.InputError, match="nothing to render"):
        oj.evaluate("log", scene, sensor=SplatSensor())
