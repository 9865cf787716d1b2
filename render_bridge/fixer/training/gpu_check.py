"""Train Fixer for a step at the published size: a stage of `make gpu-check`."""

import dataclasses
import time

import numpy as np
import torch

from render_bridge.fixer import gpu_check
from render_bridge.fixer.refiner import resize
from render_bridge.fixer.training.batches import Batch, Crop
from render_bridge.fixer.training.recipe import FIXER
from render_bridge.fixer.training.trainer import Trainer
from render_bridge.quality.perceptual import Lpips


def check(device: str = "cuda") -> tuple[bool, str]:
    """The costliest step, on one pair: mixed precision, the largest crops, and the Gram term.

    VGG-16 has random weights, so nothing is downloaded. The second step is the one that is timed.
    """
    weights, recipe = gpu_check.weights(), dataclasses.replace(FIXER, batch=1)
    trainer = Trainer(weights, recipe, Lpips.random(torch.device(device)), mixed=True)
    size, coarse = (
        weights.sizes.image_size,
        torch.rand(1, 3, 27, 48, generator=torch.Generator().manual_seed(0)),
    )
    crop = Crop(min(recipe.crops[1], *size), np.zeros((1, 2), int))
    batch = Batch(resize(resize(coarse, (9, 16)), size), resize(coarse, size), crop, crop)
    first, start = trainer.step(recipe.steps - 2, [batch]), time.perf_counter()
    second = trainer.step(recipe.steps - 1, [batch])
    finding = f"{time.perf_counter() - start:.2f} s a pair"
    if device != "cpu":
        finding += f", in {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
    faults = [] if torch.cat([first, second]).isfinite().all() else ["the loss is not finite"]
    for name, now in trainer.network.named_parameters():
        moved = (now.detach() - weights.tensors[name].to(device)).abs().max()
        if now.ndim > 1 and moved < recipe.learning_rate / 5:  # weight decay alone moves it less
            faults.append(f"{name} has not changed")
    return not faults, "; ".join([finding, *faults[:1]])
