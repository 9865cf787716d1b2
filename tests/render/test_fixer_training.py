"""Both networks learn to undo a blur. VGG-16 is narrow and random here, and KID's features are colours."""

import dataclasses
import functools
import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.ndimage import gaussian_filter

from odyssey_jax.cli.main import main
from odyssey_jax.errors import InputError
from render_bridge.fixer import Fixer, gpu_check, train_refiner
from render_bridge.fixer.architecture import TINY
from render_bridge.fixer.network import load_weights, random_weights, save_weights
from render_bridge.fixer.pairs import index
from render_bridge.fixer.training import gpu_check as training_check
from render_bridge.fixer.training import loop, loss, scoring
from render_bridge.fixer.training.batches import Batches
from render_bridge.fixer.training.recipe import FIXER, SMALL_REFINER
from render_bridge.fixer.training.trainer import Trainer
from render_bridge.quality import psnr
from render_bridge.quality.perceptual import Lpips

NARROW = functools.partial(Lpips.random, widths=(8,) * 5)
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_network(monkeypatch, tmp_path):
    monkeypatch.setattr(Lpips, "load", staticmethod(NARROW))
    monkeypatch.setattr("render_bridge.quality.metrics._has_network", lambda: True)
    monkeypatch.setattr(scoring, "features", lambda image, mask: image.std(axis=(0, 1)) / 255)
    monkeypatch.setenv("ODYSSEY_CACHE_DIR", str(tmp_path / "cache"))


def write_pairs(folder, counts, *, grain=1.0):
    random, entries = np.random.default_rng(0), []
    for kind in (kind for kind, count in counts.items() for _ in range(count)):
        entries.append((kind, "street", "front", len(entries)))
        real = gaussian_filter(random.normal(size=(*TINY.image_size, 3)), (grain, grain, 0))
        real = 128 + 40 * real / real.std()
        pair = index.Pair(folder, *entries[-1])
        for file, image in (pair.photograph, real), (pair.rendering, gaussian_filter(real, (0.8, 0.8, 0))):
            index.write_png(file, image.clip(0, 255).astype(np.uint8))
    (folder / index.RECORD).write_text(
        json.dumps({"format": index.FORMAT, "pairs": entries, "dropped": [], "finished": True})
    )
    return folder


@pytest.fixture
def pairs(tmp_path):
    return write_pairs(tmp_path / "pairs", {"under_trained": 6, "cycle": 2, "held_out": 2, "aside": 2})


@pytest.fixture
def tiny(tmp_path):
    """Its last layer begins small, or most steps would go on taking noise away."""
    weights = random_weights(TINY)
    for part in "weight", "bias":
        weights.tensors[f"decoder.conv_out.{part}"] /= 64
    save_weights(weights, file := tmp_path / "tiny.safetensors")
    return file


def test_the_gram_term_is_its_definition():
    vgg, (first, second) = (
        NARROW(CPU),
        torch.rand(2, 1, 3, 32, 32, generator=torch.Generator().manual_seed(0)),
    )
    expected = 0
    for weight, *both in zip(loss.GRAM_BLOCKS, vgg.features(first), vgg.features(second), strict=True):
        ours, theirs = (np.einsum("cyx,dyx->cd", *[one[0].double().numpy()] * 2) for one in both)
        expected += weight * np.mean((ours - theirs) ** 2) / both[0].numel()
    assert loss.gram_distance(vgg, first, second).item() == pytest.approx(expected, rel=1e-3)


def test_batches_have_the_papers_shares_and_nothing_of_the_test(pairs):
    batches = Batches(index.read_pairs(pairs), dataclasses.replace(SMALL_REFINER, batch=50), (20, 20))
    kinds = pd.Series(pair.kind for step in range(100) for pair in batches.drawn(step))
    assert kinds.value_counts(normalize=True).to_dict() == pytest.approx(
        {"cycle": 4 / 7, "under_trained": 3 / 7}, abs=0.02
    )


def test_a_small_refiner_learns_what_holds_for_unseen_images(pairs, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["fixer", "train", str(pairs), "--out", str(out), "--steps", "44"]) == 0
    before, after = pd.read_csv(out / "quality.csv").itertuples()
    assert after.psnr > before.psnr + 2 and after.lpips < before.lpips / 2
    assert f"street, refined: PSNR {after.psnr:.2f}" in capsys.readouterr().out
    losses = pd.read_csv(out / "losses.csv")
    assert losses["step"][losses["gram"] > 0].tolist() == [41, 42, 43, 44]
    assert Fixer.load(out / "refiner.safetensors").label.startswith("small refiner, trained for 44 steps")
    assert (out / "aside.png").exists() and not (out / "checkpoint.pt").exists()


def test_a_run_that_is_cut_short_resumes_to_the_same_weights(pairs, tmp_path, monkeypatch):
    whole, step, steps = train_refiner(pairs, tmp_path / "whole", steps=6), Trainer.step, []

    def failing(trainer, number, parts):
        steps.append(number)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return step(trainer, number, parts)

    monkeypatch.setattr(Trainer, "step", failing)
    monkeypatch.setattr(loop, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(loop, "SAVING_SHARE", np.inf)
    with pytest.raises(KeyboardInterrupt):
        train_refiner(pairs, tmp_path / "cut", steps=6)
    (draft := tmp_path / "cut" / ".killed.part").touch()
    for _ in range(2):
        resumed = train_refiner(pairs, tmp_path / "cut", steps=6)
        assert steps == [0, 1, 2, 3, 3, 4, 5]
    assert load_weights(resumed.weights).digest == load_weights(whole.weights).digest and not draft.exists()


def test_bad_input_is_refused_and_costs_no_file(pairs, tmp_path):
    kept = train_refiner(pairs, out := tmp_path / "out", steps=1).weights.read_bytes()
    for options, cause in [
        ({"steps": 2}, "other settings"),
        ({"steps": 0, "overwrite": True}, "steps is positive"),
        ({"steps": 1, "seed": 2**70}, "other settings"),
        ({"seed": -1, "overwrite": True}, "seed is 0 or more"),
        ({"network": "fixer", "overwrite": True}, "`odyssey fixer` makes one"),
        ({"network": out / "refiner.safetensors", "overwrite": True}, "would be replaced"),
    ]:
        with pytest.raises(InputError, match=cause):
            train_refiner(pairs, out, **options)
    with pytest.raises(InputError, match="no readable pairs"):
        train_refiner(tmp_path, out, overwrite=True)
    (out / "training.json").unlink()
    with pytest.raises(InputError, match="not of a refiner's training"):
        train_refiner(pairs, out, steps=1)
    assert (out / "refiner.safetensors").read_bytes() == kept
    with pytest.raises(InputError, match="diverged"):
        train_refiner(pairs, tmp_path / "wild", steps=5, learning_rate=1e12)


@pytest.mark.slow
def test_a_tiny_fixer_overfits_and_gives_the_same_images_from_its_file_and_through_onnx(
    tiny, tmp_path, monkeypatch
):
    pairs, trainers, step = write_pairs(tmp_path / "few", {"cycle": 2}, grain=8), [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: trainers.append(given[0]) or step(*given))
    options = {"steps": 80, "batch": 2, "learning_rate": 2e-4, "lpips_weight": 0.01, "gram_weight": 0}
    made = train_refiner(pairs, tmp_path / "out", network=tiny, **options)
    renderings, real = torch.tensor(np.array([pair.images() for pair in index.read_pairs(pairs)])).unbind(1)
    before, after = Fixer.load(tiny)(renderings), (fixer := Fixer.load(made.weights))(renderings)
    assert psnr(before.flatten(0, 1), real.flatten(0, 1)) < 17  # as plain grey is
    assert psnr(after.flatten(0, 1), real.flatten(0, 1)) > 24
    assert fixer.label.startswith("random weights, trained for 80 steps") and not fixer.is_benchmark

    trained = 127.5 * (trainers[0].network(renderings.permute(0, 3, 1, 2) / 127.5 - 1).clamp(-1, 1) + 1)
    assert (trained.permute(0, 2, 3, 1) - after).abs().max() <= 2  # the file holds bfloat16
    assert (Fixer.load(made.weights, backend="onnx")(renderings).int() - after).abs().max() <= 1


@pytest.mark.slow
def test_two_processes_reach_the_weights_of_one(pairs, tiny, tmp_path, monkeypatch):
    """The batch is odd, so the processes get unequal parts."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    recipe, reached = dataclasses.replace(FIXER, steps=4, batch=3, crops=(16, 32)), []
    for count in 1, 2:
        options = {
            "size": TINY.image_size,
            "vgg": NARROW,
            "progress": False,
            "checkpoint": tmp_path / str(count),
        }
        loop.train(
            loop.Job(start=tiny, pairs=index.read_pairs(pairs), recipe=recipe, **options), [CPU] * count
        )
        state, losses = loop.read_checkpoint(options["checkpoint"])
        moved = [(state["network"][key] - one).flatten() for key, one in load_weights(tiny).tensors.items()]
        reached.append((torch.cat(moved), np.array(losses)))
    (alone, its_losses), (shared, their_losses) = reached
    assert (shared - alone).norm() < 0.002 * alone.norm()
    np.testing.assert_allclose(their_losses, its_losses, rtol=1e-4)


@pytest.mark.slow
def test_the_gpu_check_trains_in_mixed_precision_and_notices_a_step_that_does_nothing(device, monkeypatch):
    monkeypatch.setattr(gpu_check, "weights", lambda: random_weights(TINY))
    monkeypatch.setattr(Lpips, "random", NARROW)
    passed, finding = training_check.check(device.type)
    assert passed, finding
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda *_: None)
    assert "has not changed" in training_check.check(device.type)[1]
