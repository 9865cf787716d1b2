import dataclasses
import pickle

import numpy as np
import pytest
import torch

import odyssey_jax as oj
from odyssey_jax.campaign.frames import logged_frames
from odyssey_jax.cli.main import main
from odyssey_jax.scene.types import Light
from render_bridge import SplatSensor
from render_bridge.synthetic.looks import PLAIN, varied_look, with_noise
from tests.reference.staging import actor
from tests.render import roads

SMALL = oj.Cameras(scale=1 / 16)


def first_frame(sensor, scene):
    return next(logged_frames(scene, sensor.open(scene)))


def test_an_image_depends_on_the_seed_the_scene_and_the_tick_alone():
    scene, other = roads.bend(rows=3), roads.bend(rows=3, radius_m=-60)
    alone, pooled = SplatSensor(look_seed=1), pickle.loads(pickle.dumps(SplatSensor(look_seed=np.int64(1))))
    (image,) = alone.render([first_frame(alone, scene)], SMALL).images[0]
    theirs, frame = (first_frame(pooled, one) for one in (other, dataclasses.replace(scene, name="copy")))
    both = dataclasses.replace(SMALL, names=("CAM_B0", "CAM_F0"))
    images = pooled.render([theirs, None, frame._replace(tick=1), frame], both).images[:, 1]
    assert torch.equal(images[3], image) and not images[1].any() and not torch.equal(images[2], image)
    assert len({PLAIN, varied_look(1, scene), varied_look(2, scene), varied_look(1, other)}) == 4


def test_a_variant_with_other_actors_keeps_its_look():
    car = actor("car", [roads.centre_line()[50]] * 3)
    assert varied_look(0, roads.bend(rows=3)) == varied_look(0, roads.bend(rows=3, tracks=[car]))


def test_noise_has_its_size_no_bias_and_no_likeness_between_images():
    grey, shots = torch.full((3, 68, 120, 3), 100, dtype=torch.uint8), [(0, "a"), (1, "a"), (0, "b")]
    noise = with_noise(grey, PLAIN._replace(noise=4.0), shots).flatten(1).float() - 100
    assert noise.mean().abs() < 0.05 and noise.std() == pytest.approx(4, rel=0.02)
    assert (noise.corrcoef() - torch.eye(3)).abs().max() < 0.03
    assert with_noise(0 * grey, PLAIN._replace(noise=4.0), shots).max() < 30


@pytest.mark.parametrize("seed", [None, *range(8)])
def test_a_small_image_shows_a_red_light_a_lead_car_and_the_lines(seed):
    line = roads.centre_line()
    scene = roads.bend(rows=3, tracks=[actor("car", [line[132]] * 3, heading=1.0)])
    sensor = SplatSensor(look_seed=seed)
    frame = first_frame(sensor, scene)._replace(ego=np.append(line[100], 1.0))
    empty = frame._replace(actors=frame.actors[:0], actors_id=frame.actors_id[:0])
    frames = [frame, empty, frame._replace(lights=np.array([Light.GREEN]))]
    red, without_car, green = sensor.render(frames, SMALL).images[:, 0].numpy(force=True).astype(int)
    assert ((red - green)[..., 0] > 60).sum() >= 2 and ((green - red)[..., 1] > 60).sum() >= 2
    assert (np.abs(red - without_car).max(axis=-1) > 8).sum() >= 20
    across = without_car[52:54].mean(axis=(0, 2))
    assert min(across[38:50].max(), across[70:82].max()) > across[55:65].mean() + 15


def test_the_settings_name_the_look():
    plain, varied = (SplatSensor(look_seed=seed).settings() for seed in (None, 0))
    assert plain["look_seed"] is None and plain["name"] == "schematic splats"
    assert varied == plain | {"name": "schematic splats, look seed 0", "look_seed": 0}


@pytest.mark.parametrize("seed", [True, 0.5, "3"])
def test_a_seed_is_a_whole_number(seed):
    with pytest.raises(oj.InputError, match="whole number"):
        SplatSensor(look_seed=seed)


@pytest.mark.parametrize("command", [["eval"], ["render", "--benchmark"]])
def test_a_reconstruction_has_no_varied_look(command, tmp_path, capsys):
    assert main([*command, "--gaussians", str(tmp_path), "--look-seed", "0"]) == 2
    assert "varies schematic scenes" in capsys.readouterr().err
