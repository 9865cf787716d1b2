"""Compare Fixer's GPU backends with the CPU's float32, and time them. `make gpu-check` calls `check`."""

import statistics
import time
from collections.abc import Sequence

import torch
from jaxtyping import UInt8
from torch import Tensor
from torch.nn import functional

from odyssey_jax.errors import InputError
from render_bridge.fixer.architecture import PUBLISHED
from render_bridge.fixer.backends import BackendName
from render_bridge.fixer.network import Weights, load_weights, random_weights
from render_bridge.fixer.refiner import Fixer
from render_bridge.fixer.store import default_weights

IMAGE_SIZE = (1080, 1920)
CAMERAS = 3
TIMED_RUNS = 10
# Mean absolute difference in levels of 255. bfloat16 keeps 8 bits, and a wrong layer gives tens of levels.
TOLERANCE_LEVELS = 3.0


def check(
    *,
    backends: Sequence[BackendName] = ("torch", "tensorrt", "onnx", "compiled"),
    weights: Weights | None = None,
    device: str = "cuda",
    image_size: tuple[int, int] = IMAGE_SIZE,
) -> bool:
    """Print a line for each backend, and say whether all that ran agree with the CPU, and at least one ran.

    It takes the converted weights if there are any, and otherwise random ones of the published size.
    """
    if weights is None:
        weights = load_weights(default_weights()) if default_weights().exists() else random_weights(PUBLISHED)
    images = _pictures(image_size)
    print(
        f"Fixer, {weights.origin}: {CAMERAS} images of {image_size[1]}x{image_size[0]} on {device}",
        flush=True,
    )
    expected = Fixer(weights, device="cpu")(images[0])
    images = images.to(device)
    verdicts, milliseconds = [], {}
    for backend in backends:
        start = time.perf_counter()
        try:
            fixer = Fixer(weights, backend=backend, device=device)
        except InputError as error:
            print(f"  {backend:<9} not run: {error}", flush=True)
            continue
        ready_s = time.perf_counter() - start
        agrees, accuracy = _compare(fixer, images, expected)
        verdicts.append(agrees)
        each = milliseconds[backend] = _milliseconds(fixer, images)
        gain = f" ({milliseconds['torch'] / each:.1f}x torch's speed)" if "torch" in milliseconds else ""
        speed = f"{each:.1f} ms an image{gain}, ready in {ready_s:.0f} s"
        print(f"  {backend:<9} {'ok' if agrees else 'FAILED'}: {speed}; {accuracy}", flush=True)
    return bool(verdicts) and all(verdicts)


def _compare(fixer: Fixer, images: Tensor, expected_first: Tensor) -> tuple[bool, str]:
    refined = fixer(images)
    difference = (refined[0].cpu().float() - expected_first).abs()
    mean, largest = float(difference.mean()), float(difference.max())
    repeats = torch.equal(fixer(images.flip(0)).flip(0), refined)
    accuracy = f"off the CPU's by {mean:.2f}/255 on average and {largest:.0f} at most"
    return repeats and mean <= TOLERANCE_LEVELS, accuracy + ("" if repeats else "; order changes the images")


def _pictures(size: tuple[int, int]) -> UInt8[Tensor, "cameras rows columns 3"]:
    coarse = torch.rand(CAMERAS, 3, 27, 48, generator=torch.Generator().manual_seed(0))
    return (
        (255 * functional.interpolate(coarse, size, mode="bilinear")).byte().permute(0, 2, 3, 1).contiguous()
    )


def _milliseconds(fixer: Fixer, images: Tensor) -> float:
    """The median wall time for one image, with both resizes."""
    seconds = []
    for _ in range(TIMED_RUNS):
        start = time.perf_counter()
        fixer(images)[-1, -1, -1, -1].item()  # reading a pixel waits for the device
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds) / len(images)
