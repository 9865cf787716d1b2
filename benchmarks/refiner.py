"""The figures of docs/refiner-training.md. Run `python -m benchmarks.refiner --help`."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import tyro
from scipy.ndimage import gaussian_filter

import odyssey_jax as oj
from odyssey_jax.campaign.frames import logged_frames
from render_bridge import SplatSensor
from render_bridge.fixer import Fixer, train_refiner
from render_bridge.fixer.pairs.gap import clear_of_tests
from render_bridge.fixer.pairs.index import SHARES, Pair, read_pairs
from render_bridge.fixer.training.scoring import Refine, scores

Folders = tyro.conf.Positional[tuple[Path, ...]]


def unsharp(folders: Folders, *, amounts: tuple[float, ...] = (0.15, 0.5), sigma_px: float = 1.0) -> None:
    """Score an unsharp mask on the test of these pairs."""

    def sharpened(image: torch.Tensor, amount: float) -> torch.Tensor:
        pixels = image.numpy().astype(float)
        pixels += amount * (pixels - gaussian_filter(pixels, (sigma_px, sigma_px, 0)))
        return torch.from_numpy(pixels.round().clip(0, 255).astype(np.uint8))

    _print(_pairs(folders), {f"unsharp {one}": functools.partial(sharpened, amount=one) for one in amounts})


def ablation(folders: Folders, *, steps: int = 100) -> None:
    """Train with everything, without each kind of pair, and without the Gram term."""
    pairs = _pairs(folders)
    refiners = {"everything": _trained(pairs, steps), "no Gram term": _trained(pairs, steps, gram_weight=0)}
    for kind in SHARES:
        refiners[f"no {kind}"] = _trained([pair for pair in pairs if pair.kind != kind], steps)
    _print(pairs, refiners)


def other_log(folders: Folders, *, steps: int = 100) -> None:
    """Train on each log alone, and score on the tests of the others."""
    pairs = _pairs(folders)
    for log in dict.fromkeys(pair.log for pair in pairs):
        refiner = _trained([pair for pair in pairs if pair.log == log], steps)
        _print([pair for pair in pairs if pair.log != log], {f"trained on {log}": refiner})


def speed(street: tyro.conf.Positional[Path], *, weights: Path, camera: str, scale: float = 0.25) -> None:
    """The median CPU time to draw an image along a reconstruction's drive, and to refine it."""
    torch.set_num_threads(1)
    (scene,), sensor = oj.load_scenes(street), SplatSensor(gaussians=street, fixer="off", device="cpu")
    cameras, refiner = sensor.cameras(scene, [camera], scale=scale), Fixer.load(weights, device="cpu")
    frames = list(logged_frames(scene, sensor.open(scene)))[::3]
    images = [sensor.render([frame], cameras).images for frame in frames]

    def milliseconds(call: Callable, arguments: Sequence) -> float:
        times = [time.process_time(), *((call(one), time.process_time())[1] for one in arguments)]
        return 1000 * statistics.median(np.diff(times))

    drawing = milliseconds(lambda frame: sensor.render([frame], cameras), frames)
    refining = milliseconds(refiner, images)
    print(f"{cameras.width}x{cameras.height}: drawing {drawing:.1f} ms, refining {refining:.1f} ms")


def _pairs(folders: Sequence[Path]) -> list[Pair]:
    return clear_of_tests([pair for folder in folders for pair in read_pairs(folder)])


def _trained(pairs: Sequence[Pair], steps: int, gram_weight: float | None = None) -> Fixer:
    with tempfile.TemporaryDirectory() as folder:
        own = [pair for pair in pairs if pair.kind in SHARES]
        return Fixer.load(
            train_refiner(own, folder, steps=steps, gram_weight=gram_weight, progress=False).weights
        )


def _print(pairs: Sequence[Pair], refiners: Mapping[str, Refine]) -> None:
    print(scores(pairs, refiners, lambda *_: None).to_string(index=False), flush=True)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {"unsharp": unsharp, "ablation": ablation, "other-log": other_log, "speed": speed}
    )
