"""These files stand for those of users. They are never written again: a new format adds a new file."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import odyssey_jax as oj
from odyssey_jax import dataset
from odyssey_jax.campaign.frames import logged_frames
from odyssey_jax.scene.file import scene_hash
from odyssey_jax.scene.script import beside_the_log
from odyssey_jax.scene.span import rear_axle

HERE = Path(__file__).parent


def test_a_scene_of_format_1():
    (scene,) = oj.load_scenes(HERE / "scene_1.scene.npz")
    assert (scene.rows, len(scene.tracks), len(scene.signals), len(scene.road.lanes)) == (120, 11, 16, 60)
    np.testing.assert_allclose(scene.ego.xy[-1], [-76.52079845, -175.86374037])
    # Results folders know their scenes by this hash, which covers every field.
    assert scene_hash(scene) == "9bfcbcc32ddc174eb627100bde2a3f380960cef3933128651a879e72b5c1f96a"


def test_a_scene_of_format_2():
    (scene,) = oj.load_scenes(HERE / "scene_2.scene.npz")
    assert [track.script.hazard for track in scene.tracks] == ["unprotected-turn", "", "jaywalker"]
    assert scene_hash(scene) == "99fb8b2edee09d01a7cf417f81bd96e77cb4b942c112698750c4362cb4dbd028"
    for track in scene.tracks:  # its scripts still mean the motion that was stored with them
        np.testing.assert_allclose(beside_the_log(scene, track).xy, track.xy, atol=1e-6)


def test_results_of_format_1(tmp_path):
    results = oj.load_results(shutil.copytree(HERE / "results_1", tmp_path / "results"))
    assert results.runs["status"].tolist() == ["complete", "model_fail"]
    assert results.summary["RouteDS"][0] == pytest.approx(results.runs["RouteDS"][0] / 2, abs=1e-4)
    assert 100 * results.events["factor"].prod() == pytest.approx(results.runs["RouteDS"][0], abs=1e-3)
    assert len(results.drive(results.runs["scene"][0])) == results.runs["steps"][0] + 1


def test_a_data_set_of_format_1():
    rows = dataset.read(HERE / "dataset_1")
    (scene,) = oj.load_scenes(HERE / "scene_1.scene.npz")
    assert rows["tick"].tolist() == [15, 20] and set(rows["scene"]) == {scene.name}
    assert rows["images"].shape == (2, 3, 22, 38, 3) and rows["plan"].shape == (2, 8, 3)
    np.testing.assert_allclose(rows["pose"][0, :2], rear_axle(scene.ego)[15], atol=0.5)
    assert (rows["bev_bits"][:, 95, 64] & 1).all()  # the ego is on the road


def picture_of(version):
    from render_bridge import SplatSensor

    (scene,) = oj.load_scenes(HERE / f"gaussians_{version}.scene.npz")
    sensor = SplatSensor(gaussians=HERE / f"gaussians_{version}.gaussians.npz", fixer="off", device="cpu")
    frames = list(logged_frames(scene, sensor.open(scene)))
    images = sensor.render([frames[7], frames[15]._replace(ego=frames[5].ego)], oj.Cameras(scale=0.1)).images
    return np.vstack(images[:, 0].numpy())


@pytest.mark.parametrize("version", [1, 2])
def test_gaussians_of_each_format(version):
    """Format 1 has every kind of model. Format 2 is a fit, with walkers and a signal head."""
    pytest.importorskip("numba")
    from PIL import Image

    picture = picture_of(version).astype(int)
    assert np.quantile(np.abs(picture - np.array(Image.open(HERE / f"gaussians_{version}.png"))), 0.999) <= 2


def test_a_small_refiner_of_format_1_refines_as_it_did():
    torch = pytest.importorskip("torch")
    from render_bridge.fixer import Fixer

    image = (torch.arange(5 * 7 * 3) * 37 % 101 + 80).byte().view(5, 7, 3)
    refined = Fixer.load(HERE / "small_refiner_1.safetensors", device="cpu")(image)
    np.testing.assert_allclose(
        refined[2, :4].flatten(), [125, 162, 101, 135, 160, 79, 133, 128, 127, 143, 133, 138], atol=1
    )


def test_fixer_weights_of_format_1():
    pytest.importorskip("safetensors")
    from render_bridge.fixer import Fixer

    assert "d05cf941b466" in Fixer.load(HERE / "fixer_1.safetensors", device="cpu").label
