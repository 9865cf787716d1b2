"""What the rows hold, and who drives."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import shapely

import odyssey_jax as oj
from odyssey_jax.dataset import Perturbation, read
from odyssey_jax.geometry.polyline import direction
from odyssey_jax.inputs.bev import CHANNELS
from odyssey_jax.inputs.observation import Motion
from odyssey_jax.rules import REAR_AXLE_TO_CENTER_M
from odyssey_jax.scene.span import rear_axle
from odyssey_jax.scene.types import ActorKind, Track
from planners.route import RouteFollower
from tests.dataset.stand_ins import CAMERAS, TIMES, Clock, Straight, contents, record

MOTION = {field.name for field in dataclasses.fields(Motion)}


def in_scene(xy, pose):
    return pose[:2] + xy @ direction(pose[2] + np.array([0, np.pi / 2]))


def test_a_row_is_one_moment_of_the_scene(plain, scenes):
    rows, by_name = read(plain), {scene.name: scene for scene in scenes}
    for name in by_name:
        ticks = rows["tick"][rows["scene"] == name]
        assert ticks[0] == 15 and set(ticks % 5) == {0} and len(ticks) > 15
    assert rows["images"].shape[1:] == (2, CAMERAS.height, CAMERAS.width, 3)
    np.testing.assert_array_equal(rows["images"][:, :, 0, 0, 0].T, [rows["tick"] % 256] * 2)
    assert (rows["images"][:, :, 0, 0, 1] == [0, 1]).all()
    assert rows["teacher_drives"].all() and not rows["perturbed"].any()
    for at, (name, pose) in enumerate(zip(rows["scene"], rows["pose"], strict=True)):
        scene, route = by_name[name], in_scene(rows["route"][at, rows["route_mask"][at], :2], pose)
        assert (shapely.distance(shapely.LineString(scene.route.xy), shapely.points(route)) < 0.2).all()
        for box, number in zip(
            rows["actors"][at], rows["actors_id"][at, rows["actors_mask"][at]], strict=False
        ):
            assert np.hypot(*(scene.tracks[number].xy - in_scene(box[:2], pose)).T).min() < 0.01


def test_the_map_has_a_vehicle_wherever_the_boxes_do(plain):
    rows = read(plain, ["bev_bits", "actors", "actors_kind"])
    sample, slot = np.nonzero(rows["actors_kind"] == ActorKind.VEHICLE)
    pixel = np.floor(([48, 32] - rows["actors"][sample, slot, :2]) / 0.5).astype(int)
    inside = ((pixel >= 0) & (pixel < 128)).all(axis=1)
    vehicles = rows["bev_bits"] >> CHANNELS.index("vehicles") & 1
    assert inside.sum() > 20 and vehicles[sample[inside], *pixel[inside].T].all() and vehicles.mean() < 0.05


def test_the_label_is_the_teachers_plan_for_that_row_whoever_drives(scenes, tmp_path):
    record(scenes, out=tmp_path, driver=Straight(), perturbation=Perturbation(share=0.5), duration_s=8)
    rows = read(tmp_path)
    obs = oj.Observation(**{name: rows[name] for name in (*MOTION, "route", "route_mask")})
    plans = jax.jit(jax.vmap(lambda obs: RouteFollower().plan(None, obs)[1]))(obs)
    np.testing.assert_allclose(rows["plan"], plans, atol=1e-3)
    assert not rows["teacher_drives"].any() and 0.2 < rows["perturbed"].mean() < 0.8
    assert rows["speed"][rows["tick"] > 70].max() < 5  # the driver's, and not the teacher's 8 m/s


def test_each_planner_sees_only_its_own_inputs(scenes, tmp_path):
    teacher, driver = Straight(inputs=("actors",)), Straight(inputs=("route", "cameras"))
    driver.cameras = oj.Cameras(scale=0.02)
    record(scenes[0], out=tmp_path, teacher=teacher, driver=driver, duration_s=1, sensor=(sensor := Clock()))
    assert teacher._shown - MOTION == {"actors", "actors_kind", "actors_id", "actors_mask"}
    assert driver._shown - MOTION == {"route", "route_mask", "images", "intrinsics", "camera_to_ego"}
    stated = json.loads((tmp_path / "dataset.json").read_text())["configuration"]
    assert (stated["teacher"]["perception"], stated["driver"]["perception"]) == ("true boxes", "cameras")
    assert read(tmp_path, "images")["images"].shape[:3] == (2, 2, CAMERAS.height) and sensor._open == 0


def test_the_teacher_drives_its_share_also_with_plans_of_another_spacing(scenes, tmp_path):
    both = {"teacher": Straight(6.0, plan_dt=0.25), "driver": Straight(2.0), "duration_s": 9, "period_s": 0.1}
    record(scenes, out=tmp_path, teacher_share=0.5, drives=3, cameras=None, **both)
    rows = read(tmp_path)
    assert rows["plan"].shape[1:] == (16, 3) and 0.25 < rows["teacher_drives"].mean() < 0.75
    turn_ends = (rows["tick"] - 15) % 30 == 29
    np.testing.assert_allclose(
        rows["speed"][turn_ends], np.where(rows["teacher_drives"], 6, 2)[turn_ends], atol=0.7
    )


@pytest.mark.parametrize(("takeover_m", "taken"), [(5.9, True), (6.1, False)])
def test_the_teacher_takes_over_where_the_plans_disagree(scenes, tmp_path, takeover_m, taken):
    record(
        scenes[0], out=tmp_path, teacher=Straight(5), driver=Straight(2), takeover_m=takeover_m, duration_s=2
    )
    assert (read(tmp_path, "teacher_drives")["teacher_drives"] == taken).all()


def test_waits_are_thinned_and_only_kept_rows_are_drawn(scenes, tmp_path):
    alone = dataclasses.replace(scenes[0], tracks=())
    record(alone, out=tmp_path / "all", teacher=Straight(0.0))
    record(alone, out=tmp_path / "thin", teacher=Straight(0.0), thin_waits=5, sensor=(sensor := Clock()))
    whole, thin = read(tmp_path / "all"), read(tmp_path / "thin")
    moving, waiting = whole["tick"][whole["speed"] >= 0.2], whole["tick"][whole["speed"] < 0.2]
    assert len(waiting) > 20
    assert thin["tick"].tolist() == sorted({*moving, *waiting[:2], *waiting[::5], *waiting[-2:]})
    assert [tick for _, tick in sensor._drawn] == thin["tick"].tolist()


def test_a_standstill_is_kept_if_the_teacher_would_go(scenes, tmp_path):
    alone = dataclasses.replace(scenes[0], tracks=())
    record(alone, out=tmp_path, teacher=Straight(3.0), driver=Straight(0.0), thin_waits=5)
    rows = read(tmp_path)
    assert set(np.diff(rows["tick"])) == {5} and rows["speed"][-1] < 0.01
    np.testing.assert_allclose(rows["plan"][-1, :, 0], 3 * TIMES)


def test_rows_in_contact_are_left_out(scenes, tmp_path):
    scene = dataclasses.replace(scenes[0], tracks=())
    record(scene, out=tmp_path / "free")
    free, count = read(tmp_path / "free"), scene.rows
    pose = free["pose"][12]
    parked = Track(
        id="parked",
        kind=ActorKind.VEHICLE,
        rows=np.arange(count),
        xy=np.tile(pose[:2] + REAR_AXLE_TO_CENTER_M * direction(pose[2]), (count, 1)),
        heading=np.full(count, pose[2]),
        velocity=np.zeros((count, 2)),
        size=np.tile([4.0, 2.0, 1.5], (count, 1)),
    )
    record(dataclasses.replace(scene, tracks=(parked,)), out=tmp_path / "blocked")
    gone = ~np.isin(free["tick"], read(tmp_path / "blocked", "tick")["tick"])
    assert gone[12] and (np.hypot(*(free["pose"][gone, :2] - pose[:2]).T) < 5).all()


@pytest.mark.slow
def test_random_starts_lie_all_along_the_log(scenes, tmp_path):
    scene = dataclasses.replace(scenes[2], tracks=())
    episodes = record(scene, out=tmp_path, teacher=Straight(6), random_starts=True, drives=5, duration_s=0.5)
    rows = read(tmp_path)
    assert (episodes["end"] == "duration").all() and rows["drive"].tolist() == [0, 1, 2, 3, 4]
    assert np.diff(np.sort(rows["tick"])).min() > 5
    placed = rear_axle(scene.ego)[rows["tick"] - 15]
    assert (np.hypot(*(rows["pose"][:, :2] - placed).T) < 1.5 * 15).all()
    assert np.ptp(rows["pose"][:, :2], axis=0).max() > 30


class Remembering(Straight):
    cameras = dataclasses.replace(CAMERAS, history_s=(2.0,))

    def __init__(self):
        super().__init__(inputs=("cameras",))
        self._ticks = []  # of each episode: the tick that its past image shows, by the present one

    def plan(self, memory, batch):
        if batch.first[0]:
            self._ticks.append({})
        if batch.active[0]:
            self._ticks[-1][int(batch.obs.tick[0])] = int(np.asarray(batch.obs.past_images)[0].flat[0])
        return super().plan(memory, batch)


@pytest.mark.slow
def test_past_images_after_a_random_start_are_of_the_same_episode(scenes, tmp_path):
    scene, driver = dataclasses.replace(scenes[2], tracks=()), Remembering()
    record(scene, out=tmp_path, teacher=Straight(), driver=driver, random_starts=True, drives=5, duration_s=1)
    assert len(driver._ticks) > 1
    for shown in driver._ticks:
        assert shown == {tick: max(tick - 20, min(shown)) for tick in shown}


def test_an_episode_depends_on_its_seed_and_not_on_the_others(scenes, tmp_path):
    noisy = {"teacher": Straight(), "perturbation": Perturbation(share=0.5), "duration_s": 5, "cameras": None}
    record(scenes, out=tmp_path / "all", drives=2, **noisy)
    record(scenes[2], out=tmp_path / "one", **noisy)
    record(scenes[2], out=tmp_path / "other", seed=1, **noisy)
    assert contents(tmp_path / "one").items() <= contents(tmp_path / "all").items()
    assert contents(tmp_path / "one") != contents(tmp_path / "other")
    rows = read(tmp_path / "all", ["drive", "pose"])
    assert not np.array_equal(*(rows["pose"][rows["drive"] == number] for number in (0, 1)))


@pytest.mark.parametrize("role", ["teacher", "driver"])
def test_a_planner_that_raises_costs_only_its_own_episode(scenes, tmp_path, role):
    planners = {"teacher": Straight(), "driver": Straight()} | {role: Straight(fails_in=scenes[1].name)}
    episodes = record(scenes, out=tmp_path, duration_s=1, **planners)
    assert episodes["status"].tolist() == ["complete", "model_fail", "complete"]
    assert "it cannot drive here" in episodes["reason"][1] and len(contents(tmp_path)) == 2


def test_a_label_that_is_not_finite_is_never_recorded(scenes, tmp_path):
    episodes = record(scenes[0], out=tmp_path, teacher=Straight(np.nan), driver=Straight())
    assert episodes["status"].tolist() == ["model_fail"] and not contents(tmp_path)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"period_s": 0.25}, "multiple of 0.1"),
        ({"duration_s": np.inf}, "duration"),
        ({"drives": 0}, "drives"),
        ({"drives": 10**9}, "episodes"),
        ({"thin_waits": 0.5}, "thin_waits"),
        ({"teacher_share": 0.5}, "without a driver"),
        ({"driver": "stand", "teacher_share": 2}, "from 0 to 1"),
        ({"driver": "stand", "takeover_m": -1}, "takes over"),
        ({"teacher": "nobody"}, "no planner 'nobody'"),
        ({"inputs": ("boxes",)}, "inputs are"),
        ({"cameras": oj.Cameras(history_s=(0.5,))}, "history_s"),
        ({"cameras": None, "sensor": Clock()}, "nothing to render"),
        ({"jpeg_quality": 0}, "JPEG"),
        ({"perturbation": 0.3}, "Perturbation"),
        ({"shard": (3, 2)}, "no shard"),
    ],
)
def test_wrong_options_are_refused_before_a_folder_is_made(scenes, tmp_path, wrong, message):
    with pytest.raises(oj.InputError, match=message):
        record(scenes, out=tmp_path / "out", **wrong)
    assert not (tmp_path / "out").exists()
