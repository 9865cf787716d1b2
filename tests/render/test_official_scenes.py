import dataclasses
import hashlib
import io
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from odyssey_jax.campaign.frames import logged_frames
from odyssey_jax.errors import InputError
from odyssey_jax.inputs.cameras import Cameras
from odyssey_jax.scene.types import Light
from render_bridge import SplatSensor, ground, load_gaussians, save_gaussians
from render_bridge.files.nodes import Node
from render_bridge.gaussians import quaternion_of
from render_bridge.posing import PreparedScene
from render_bridge.rig import Rig
from render_bridge.scene_cache import SceneCache
from render_bridge.signals import HeadController
from tests.render import checkpoint, plain
from tests.render.checkpoint import ANCHOR, CAST, ROWS
from tests.render.plain_nodes import expected

SCENE = checkpoint.published_scene()
SMALL = Cameras(scale=0.08)


@pytest.fixture(scope="module")
def stored():
    return checkpoint.checkpoint_of(SCENE)


@pytest.fixture(scope="module")
def folder(stored, tmp_path_factory):
    return checkpoint.write_folder(tmp_path_factory.mktemp("published"), SCENE, stored)


@pytest.fixture(scope="module")
def gaussians(folder):
    return load_gaussians(folder, SCENE)


def shifted(opened, *, tick, row):
    """The ego where the log has it at tick 5, and the actors and lights on a section's own clock."""
    frames = list(logged_frames(SCENE, opened))
    return frames[row]._replace(tick=tick, ego=frames[5].ego)


def standing(track, row):
    xy, up = track.xy[row - 2] - ANCHOR[:2], np.append(-checkpoint.SLOPE, 1)
    turn = Rotation.align_vectors([up, [np.cos(0.3), np.sin(0.3), 0]], [[0, 0, 1], [1, 0, 0]], [np.inf, 1])[0]
    return turn.as_quat(scalar_first=True), np.append(xy, checkpoint.road_z(xy) + track.size[0, 2] / 2)


@pytest.mark.parametrize(
    ("tick", "row", "head_rows"), [(7, 15, (3, 5)), (9, 28, (33, 9)), (55, 22, (33, 38))]
)
def test_every_kind_of_node_renders_as_the_release_defines_it(stored, folder, tick, row, head_rows, device):
    sensor = SplatSensor(gaussians=folder.parent, fixer="off", device=device)
    answer = sensor.render([None, shifted(sensor.open(SCENE), tick=tick, row=row)], SMALL)

    nodes = [
        expected(stored[name], row) for name in stored if name not in ("some_object_car", "traffic_lights")
    ]
    nodes.append(expected(stored["some_object_car"], row, pose=standing(SCENE.tracks[0], row)))
    nodes += [expected(stored["traffic_lights"], shown, head=head) for head, shown in enumerate(head_rows)]
    mount, lens = Rig.nominal().camera_to_ego[0, 0], np.diag([0.08, 0.08, 1]) @ Rig.nominal().intrinsics[0]
    columns = [np.concatenate(column) for column in zip(*nodes, strict=True)]
    image = plain.splat(*columns, checkpoint.drive_of(SCENE)[5] @ mount, lens, SMALL.width, SMALL.height)
    exposure = stored["background"]["config"]["omnire_calibration"]["exposure"]
    matrix = (exposure["exposure"][1] + exposure["residual"][1, min(tick, ROWS - 1)]).numpy()
    image = ((image[..., :3] + 0.4 * (1 - image[..., 3:])) @ matrix[:, :3] + matrix[:, 3]).clip(0, 1)

    assert np.abs(answer.images[1, 0].numpy(force=True) - np.floor(255 * image)).max() <= 1
    np.testing.assert_allclose(answer.camera_to_ego[1, 0].cpu(), mount, atol=1e-5)
    np.testing.assert_allclose(answer.intrinsics[1, 0].cpu(), lens, rtol=1e-6)
    assert not answer.images[0].any()


def test_frames_with_several_cameras_get_their_own_colour_corrections(folder, device):
    sensor, cameras = (
        SplatSensor(gaussians=folder, fixer="off", device=device),
        Cameras(names=("CAM_L0", "CAM_F0"), scale=0.05),
    )
    frames = list(logged_frames(SCENE, sensor.open(SCENE)))[5:7]
    alone = torch.cat([sensor.render([frame], cameras).images for frame in frames])
    assert (sensor.render(frames, cameras).images.short() - alone).abs().max() <= 1


def test_actors_are_drawn_where_the_world_has_them_on_or_off_their_logs(folder):
    sensor = SplatSensor(gaussians=folder, fixer="off", device="cpu")
    frame = shifted(sensor.open(SCENE), tick=3, row=12)
    for moved in frame, frame._replace(actors=frame.actors + np.array([1.0, 0.7, 0.5])):
        images, lens, mount = (values[0, 0].numpy() for values in sensor.render([moved], Cameras(scale=0.25)))
        to_camera = np.linalg.inv(checkpoint.drive_of(SCENE)[5] @ mount)
        for (id_, (_, kind, size, colour, _, _)), pose in zip(CAST.items(), moved.actors, strict=True):
            lift = checkpoint.PARKED_LIFT_M * (
                id_ == "parked" and moved is frame
            ) + checkpoint.PERSON_LIFT_M * (kind != "VEHICLE")
            xy = pose[:2] - ANCHOR[:2]
            u, v, depth = lens @ (to_camera @ [*xy, checkpoint.road_z(xy) + size[2] / 2 + lift, 1])[:3]
            rows, columns = np.nonzero(np.abs(images / 255 - colour).max(axis=2) < 0.3)
            off_m = (
                np.hypot(columns.mean() + 0.5 - u / depth, rows.mean() + 0.5 - v / depth) * depth / lens[0, 0]
            )
            assert off_m < 0.15, id_


def test_an_actor_is_drawn_only_if_the_world_and_its_network_have_it(gaussians):
    prepared, frame = PreparedScene(gaussians, SCENE), shifted(None, tick=20, row=3)
    models, rows, _ = prepared.placed(frame._replace(actors=frame.actors[2:], actors_id=frame.actors_id[2:]))
    assert models.tolist() == [2, 3, 4, 5, 6] and rows[:3].tolist() == [3, 3, 3]
    assert gaussians.models[2].at(3) is None and gaussians.models[2].at(4) is not None


def test_one_gaussian_that_is_not_finite_does_not_hide_its_actor(tmp_path, caplog):
    stored, frame = checkpoint.checkpoint_of(SCENE), shifted(None, tick=7, row=15)
    for id_ in "cyclist", "walker":
        stored[f"some_object_{id_}"]["state_dict"]["gauss_params.means"][0] = torch.nan
    prepared = PreparedScene(load_gaussians(checkpoint.write_folder(tmp_path, SCENE, stored), SCENE), SCENE)
    (view,) = prepared.views(
        frame._replace(actors=frame.actors[2::2], actors_id=frame.actors_id[2::2]), SMALL
    )
    assert np.diff(view.parts[-1].ranges)[:2, 0].tolist() == [79, 79]
    assert "2 Gaussians are not finite" in caplog.text


def test_heads_follow_the_lights(gaussians):
    def rows(tick, row, light=None, **changes):
        frame = shifted(None, tick=tick, row=row)
        frame = frame if light is None else frame._replace(lights=np.array([light]))
        return HeadController(dataclasses.replace(gaussians.control, **changes), SCENE).rows(frame)

    assert rows(5, 5) == {"near": 3, "far": 5}
    assert rows(5, 25) == {"near": 33}  # the far head's green is unusable
    assert rows(5, 5, natural=("near",)) == {"far": 5}
    assert rows(4, 5, natural=("near",)) == {"near": 3, "far": 5}
    assert rows(5, 5, Light.UNKNOWN) == {}
    assert rows(ROWS, 25, Light.UNKNOWN) == {"near": 37, "far": 38}
    assert rows(5, 25, Light.UNKNOWN, pinned=True) == {"near": 33, "far": 5}
    assert rows(5, 5, connectors={}, pinned=True) == {"near": 33, "far": 5}


def test_the_ego_takes_the_height_of_the_pass_that_runs_its_way():
    """A drive that crosses itself on a bridge."""
    corners = np.array([[-30, 0, 0], [30, 0, 1], [30, 30, 3], [0, 30, 6], [0, -30, 8], [0, -30, 8.0]])
    drive = np.tile(np.eye(4), (len(corners), 1, 1))
    drive[:, :3, 3] = corners
    heights = [
        ground.lift_ego(drive, np.array(pose))[2, 3]
        for pose in [(0, 0.2, 0), (0.2, 0, -1.5), (-50, 9, 0), (0, -40, 0)]
    ]
    assert heights == pytest.approx([0.5, 7, 0, 8])
    assert ground.lift_ego(drive[-2:], np.zeros(3))[2, 3] == 8


def test_no_actor_tilts_by_more_than_eight_degrees():
    x = np.tile(np.arange(20) + 0.5, (20, 1))
    ramp = ground.Surface(np.zeros(2), 1.0, np.dstack([x / 2, 0 * x + 0.5, 0 * x]))
    (pose,) = ground.stand(ramp, np.array([[10, 10, 1.0]]), np.array([[4, 2, 1.5]]))
    np.testing.assert_allclose(
        pose[:3, 2:].T, [[-np.sin(np.radians(8)), 0, np.cos(np.radians(8))], [10, 10, 5.75]], atol=1e-9
    )


def test_quaternions_are_right_in_all_four_branches():
    turns = Rotation.random(200, 0).as_matrix()
    np.testing.assert_allclose(plain.matrices(quaternion_of(torch.tensor(turns))), turns, atol=1e-12)


def test_our_own_file_gives_the_same_images_and_jpeg_is_one_round_trip(gaussians, folder, tmp_path):
    save_gaussians(gaussians, file := tmp_path / f"{SCENE.name}.gaussians.npz")
    assert all(values.dtype != object for values in np.load(file, allow_pickle=False).values())
    sensors = (
        SplatSensor(gaussians=folder),
        SplatSensor(gaussians=tmp_path),
        SplatSensor(gaussians=file, jpeg=True),
    )
    first, again, lossy = (
        one.render([shifted(one.open(SCENE), tick=7, row=15)], SMALL).images[0, 0].cpu() for one in sensors
    )
    assert torch.equal(first, again) and not torch.equal(first, lossy)
    Image.fromarray(first.numpy()).save(stream := io.BytesIO(), "JPEG", quality=95)
    np.testing.assert_array_equal(lossy, Image.open(stream))
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"gaussians\.npz: truncated, damaged"):
        load_gaussians(file, SCENE)


def test_the_shelf_gives_up_closed_scenes_first_and_then_the_one_needed_latest(gaussians):
    prepared, loads = PreparedScene(gaussians, SCENE), []
    cache = SceneCache(torch.device("meta"), budget_bytes=2.5 * prepared.bytes)
    for key in "abcda":
        cache.open(key, lambda key=key: loads.append(key) or prepared)
    a, _, _ = map(cache.resident, "abc")
    assert loads == [*"abcd"] and a.sky.is_meta and cache.resident("a") is a
    cache.close("c")
    cache.resident("d")
    assert cache.resident("a") is a


class Planted:
    def __reduce__(self):
        return os.getcwd, ()


def changed(change):
    def damage(folder):
        content = checkpoint.checkpoint_of(SCENE)
        change(content)
        torch.save(content, folder / "scene.ckpt")

    return damage


def identified(**identity):
    def edit(folder):
        content = pickle.loads((folder / "scenario.pkl").read_bytes())
        content[SCENE.name]["metadata"]["omnire_asset_identity"] = identity
        (folder / "scenario.pkl").write_bytes(pickle.dumps(content))

    return edit


def other_scenario(folder):
    content = pickle.loads((folder / "scenario.pkl").read_bytes())
    content[SCENE.name]["metadata"]["omnire_timestamps_us"] += 1
    (folder / "scenario.pkl").write_bytes(pickle.dumps(content))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: os.truncate(folder / "scene.ckpt", 9000), "scene.ckpt: truncated, damaged"),
        (lambda folder: (folder / "road_surface.npz").unlink(), "road_surface.npz: no such file"),
        (other_scenario, "scene.ckpt: it is of another scene than the scenario.pkl beside it"),
        (changed(lambda c: c.update(extra=Planted())), "getcwd', which would run code"),
        (identified(asset_bytes=5), "another version: it has .* bytes, not 5"),
        (identified(asset_sha256="0" * 64), "another version: its SHA-256 is not 000"),
        (changed(lambda c: c.update(_r5_chunk_bank={})), "baked export"),
        (changed(lambda c: c["ground"]["state_dict"].pop("surface_quats")), "'ground': surface_follow and"),
        (changed(lambda c: c["some_object_car"]["config"].update(type="New")), "its type 'New' is unknown"),
        (changed(lambda c: c["some_object_walker"]["state_dict"].pop("root_joint")), "no entry 'root_joint'"),
        (
            changed(lambda c: c["some_object_cyclist"]["config"].pop("deform_network")),
            "cyclist': it is not as published",
        ),
    ],
)
def test_a_damaged_download_is_refused_with_its_cause(damage, cause, folder, tmp_path):
    damage(copy := shutil.copytree(folder, tmp_path / "copy"))
    with pytest.raises(InputError, match=cause):
        load_gaussians(copy, SCENE)


class Settings(dict):
    """A class that the reader does not know."""


class Spy:
    def __reduce__(self):
        return pytest.fail, ("a checkpoint ran code",)


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}])
def test_a_checkpoint_that_the_release_would_load_loads(options, gaussians, folder, tmp_path):
    copy, content = shutil.copytree(folder, tmp_path / "copy"), checkpoint.checkpoint_of(SCENE)
    content["background"]["config"].update(trainer=Spy(), root=tmp_path, device=torch.device("cpu"))
    car = content["some_object_car"]
    car["config"] = Settings(car["config"])
    for key in "instance_trans", "instance_quats", "instance_valid":
        del car["state_dict"][key]
    torch.save(content, copy / "scene.ckpt", **options)
    other_scenario(copy)  # the checksum decides, and not the timestamps
    identified(asset_sha256=hashlib.sha256((copy / "scene.ckpt").read_bytes()).hexdigest())(copy)
    loaded = load_gaussians(copy, SCENE)
    assert torch.equal(loaded.scenery.means, gaussians.scenery.means)
    assert len(loaded.actors["car"].rows) == 0 < len(gaussians.actors["car"].rows)


def test_colours_with_a_fourier_series_are_summed_at_the_scenes_time():
    state = {"means": torch.zeros(2, 3), "scales": torch.zeros(2, 3), "quats": torch.ones(2, 4)}
    series = torch.arange(24.0).reshape(2, 4, 3) / 24
    state |= {"opacities": torch.zeros(2, 1), "features_dc": series, "features_rest": torch.zeros(2, 3, 3)}
    config = {
        "type": "RigidSubModel",
        "sh_degree": 1,
        "fourier_features_dim": 4,
        "fourier_features_scale": 0.1,
    }
    model = Node({"config": config, "state_dict": {"gauss_params": state}}, np.array([2, 3, 4])).model()
    angle = 2 * np.pi * 0.3 / 4
    weights = [1, np.sin(2 * angle), np.cos(2 * angle), np.sin(4 * angle)]
    np.testing.assert_allclose(model.harmonics[:, 0], np.einsum("gkc,k->gc", series, weights), atol=1e-6)


def test_the_checkpoint_of_another_scene_is_refused(folder):
    elsewhere = dataclasses.replace(
        SCENE, ego=dataclasses.replace(SCENE.ego, xy=SCENE.ego.xy + np.array([0, 700]))
    )
    with pytest.raises(InputError, match=r"scene\.ckpt: these Gaussians are of another scene .* 700 m"):
        SplatSensor(gaussians=folder).open(elsewhere)


def test_an_added_actor_is_drawn_and_a_moved_one_leaves_its_place(folder, gaussians):
    frame = shifted(None, tick=7, row=7)
    ahead = frame.ego[:2] + 12 * np.array([np.cos(frame.ego[2]), np.sin(frame.ego[2])])
    added = dataclasses.replace(SCENE.tracks[0], id="new", xy=0 * SCENE.tracks[0].xy + ahead)
    images, sensor = [], SplatSensor(gaussians=folder, fixer="off")
    for provenance in {}, {"added": ["new"]}:
        scene = dataclasses.replace(SCENE, tracks=(*SCENE.tracks, added), provenance=provenance)
        images.append(sensor.render([list(logged_frames(scene, sensor.open(scene)))[7]], SMALL).images)
    assert (images[0] != images[1]).any(dim=-1).sum() > 100

    tracks = tuple(dataclasses.replace(track, xy=track.xy + 3) for track in SCENE.tracks)
    scene = dataclasses.replace(SCENE, tracks=tracks, provenance={"moved": [track.id for track in tracks]})
    frame = list(logged_frames(scene, None))[7]
    poses = PreparedScene(gaussians, scene).placed(frame)[2][: len(frame.actors)]
    np.testing.assert_allclose(poses[:, :2, 3] + gaussians.anchor, frame.actors[:, :2], rtol=0, atol=1e-6)
