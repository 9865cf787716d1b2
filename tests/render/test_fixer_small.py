"""The small refiner works wherever Fixer does."""

import pickle
from pathlib import Path

import pytest
import torch

import odyssey_jax as oj
from odyssey_jax.campaign.frames import logged_frames
from odyssey_jax.cli.main import main
from odyssey_jax.engine.sensor_choice import Rendering
from odyssey_jax.errors import InputError
from render_bridge import SplatSensor
from render_bridge.fixer import Fixer, engines
from render_bridge.fixer.network import identity_weights, random_weights, save_weights
from render_bridge.fixer.small import Small
from tests.render import roads

SIZES = Small((20, 36))
WEIGHTS = random_weights(SIZES)


def pictures(*shape):
    return torch.randint(96, 160, (*shape, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("ODYSSEY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    save_weights(WEIGHTS, path := Path("my:refiner.safetensors").absolute())
    return path


@pytest.mark.parametrize("size", [(1, 1), (20, 36), (27, 49)])
def test_a_new_one_changes_no_image_of_any_size(size):
    fixer, images = Fixer(identity_weights(SIZES), device="cpu"), pictures(2, *size)
    assert torch.equal(pickle.loads(pickle.dumps(fixer))(images), images)
    assert fixer.label.startswith("small refiner (") and fixer.refines and not fixer.is_benchmark


@pytest.mark.slow
def test_a_sensor_takes_a_file_and_keeps_it_in_another_folder(file, monkeypatch):
    sensors = [
        SplatSensor(fixer=one, device="cpu") for one in ("off", f"./{file.name}", file, f"torch:{file.name}")
    ]
    assert Rendering(fixer=f"onnx:{file.name}").fixer == f"onnx:{file}"
    monkeypatch.chdir(file.anchor)
    scene, cameras = roads.bend(rows=10), oj.Cameras(scale=0.03)
    frame = next(iter(logged_frames(scene, sensors[1].open(scene))))
    assert sensors[0].open(scene) == frame.scene
    plain, refined = (sensor.render([frame], cameras).images for sensor in sensors[:2])
    assert torch.equal(refined, Fixer.load(file, device="cpu")(plain)) and not torch.equal(refined, plain)
    assert {sensor.settings()["fixer"] for sensor in sensors[1:]} == {Fixer.load(file).label}


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ("absent.safetensors", "no such file"),
        ("jax:a.safetensors", "one of"),
        ("torch:", "one of"),
        ("on", "one of"),
    ],
)
def test_a_wrong_choice_is_refused_at_once(choice, cause):
    with pytest.raises(InputError, match=cause):
        SplatSensor(fixer=choice)


@pytest.mark.slow
def test_onnx_runtime_matches_torch_at_a_size_of_its_own(file, capsys):
    assert main(["fixer", str(file), "--onnx"]) == 0
    assert "refiner-float32.onnx" in capsys.readouterr().out
    images = pictures(2, 27, 49)
    ours, theirs = (Fixer.load(file, backend=name, device="cpu")(images).int() for name in ("torch", "onnx"))
    assert (ours - theirs).abs().max() <= 1 and (ours - images).abs().max() > 10


@pytest.mark.slow
def test_tensorrt_for_rtx_builds_its_graph(file, monkeypatch):
    library = pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(engines, "library", lambda: library)
    assert [path.stat().st_size > 50_000 for _, path in engines.build(WEIGHTS)] == [True]
