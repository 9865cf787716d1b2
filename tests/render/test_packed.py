import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import odyssey_jax as oj
from odyssey_jax.api import BUNDLED
from odyssey_jax.campaign.frames import logged_frames
from odyssey_jax.scene.file import load_scene, scene_files
from render_bridge import SplatSensor, sky, synthetic_gaussians
from render_bridge.gaussians import join
from render_bridge.posing import PreparedScene
from render_bridge.raster.packed import Packed
from render_bridge.raster.views import Chunks, Haze, Part, View
from render_bridge.rig import Rig, rigid
from render_bridge.sensor import draw
from tests.render import plain


def assert_alike(images, expected):
    """A rare value differs by more, where a splat lies within rounding of a threshold."""
    off = np.abs(np.asarray(images, int) - np.asarray(expected))
    assert off.mean() < 0.03 and (off > 1).mean() < 1e-4


def drawn(still, model, poses, views, width, height, *, cube, exposure, haze=None):
    """The model's first piece is empty, and its second is the whole."""
    chunks, atlas = Chunks.of(still), sky.atlas_of(cube)
    ranges = np.vstack([chunks.ranges, len(still) + np.array([[0, 0], [0, len(model)]])])
    pieces = np.append(np.arange(len(ranges) - 1), np.full(len(poses) - 1, len(ranges) - 1))
    cameras = *(np.stack([view[field] for view in views]) for field in (0, 1)), exposure
    images = np.zeros((len(views), height, width, 3), np.uint8)
    Packed.of(join([chunks.gaussians, model]), ranges, atlas).draw(pieces, poses, cameras, images, haze=haze)
    return images


@pytest.mark.parametrize(
    ("width", "height", "scale_m", "threads", "haze"),
    [(75, 43, 0.25, 1, None), (3, 1, 0.25, 1, None), (301, 131, 0.04, 3, Haze((0.9, 0.5, 0.1), 20))],
)
def test_any_cloud_from_any_side_gives_the_general_rasterisers_image(width, height, scale_m, threads, haze):
    rng = np.random.default_rng(width)
    still = plain.cloud(12_000, scale_m=scale_m, coefficients=1)
    model = plain.cloud(90, seed=1, reach_m=1, coefficients=1)
    poses, mounts = (
        rigid(rng.uniform(-4, 4, (count, 3)), Rotation.random(count, rng).as_quat()) for count in (9, 8)
    )
    parts = Part.whole(still), Part(model, np.tile([0, 90], (8, 1)), poses[1:])
    lens = np.array([[0.8 * width, 0, 0.47 * width], [0, 0.85 * width, 0.55 * height], [0, 0, 1]])
    views = [View(mount, lens, parts, haze=haze) for mount in mounts]
    cube, exposure = torch.from_numpy(rng.random((6, 4, 4, 3))), np.eye(3, 4) + rng.normal(0, 0.1, (8, 3, 4))
    expected = draw(views, sky.atlas_of(cube), exposure, width=width, height=height)
    torch.set_num_threads(threads)
    images = drawn(still, model, poses, views, width, height, cube=cube, exposure=exposure, haze=haze)
    torch.set_num_threads(1)
    assert_alike(images, expected)


def test_haze_follows_koschmieders_law_in_the_brute_force_compositor():
    cloud, haze = plain.cloud(600, coefficients=1), Haze((0.9, 0.5, 0.1), 8)
    view = View(Rig.nominal().camera_to_ego[0, 0], np.array([[30.0, 0, 20], [0, 30, 12], [0, 0, 1]]))
    means, spreads, opacities, harmonics = plain.in_world([Part.whole(cloud)])
    clear = np.exp(-((means - view.camera_to_world[:3, 3]) @ view.camera_to_world[:3, 2:3]).clip(0) / 8)
    colours = clear * plain.colours(harmonics, means) + (1 - clear) * haze.colour
    harmonics[:, 0] = (colours - 0.5) * 2 * np.pi**0.5
    expected = plain.splat(means, spreads, opacities, harmonics, *view[:2], 40, 24)[..., :3]
    black = {"cube": torch.zeros(6, 2, 2, 3), "exposure": np.eye(3, 4)[None]}
    (image,) = drawn(cloud, cloud[:0], np.eye(4)[None], [view], 40, 24, haze=haze, **black)
    assert expected.max() > 0.5 and np.abs(image + 0.5 - 255 * expected).max() <= 1


def test_a_town_looks_as_it_does_when_nothing_hidden_is_skipped():
    scene, sensor = load_scene(scene_files(BUNDLED)[0]), SplatSensor(device="cpu")
    frames = list(logged_frames(scene, sensor.open(scene)))[::200]
    cameras = oj.Cameras(names=("CAM_L0", "CAM_F0", "CAM_B0"), scale=1 / 16)
    prepared = PreparedScene(synthetic_gaussians(scene), scene)
    views = [view for frame in frames for view in prepared.views(frame, cameras)]
    expected = draw(views, prepared.sky, np.eye(3, 4), width=120, height=68)
    assert_alike(sensor.render(frames, cameras).images.flatten(0, 1), expected)
