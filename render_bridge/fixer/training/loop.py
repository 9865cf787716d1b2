"""All the steps of a run, from its checkpoint to its checkpoint, in one process or in several."""

import dataclasses
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed, multiprocessing

from odyssey_jax.errors import InputError
from odyssey_jax.files import replacing
from render_bridge.fixer.network import Weights, identity_weights, load_weights
from render_bridge.fixer.pairs.index import Pair
from render_bridge.fixer.published import read
from render_bridge.fixer.small import Small
from render_bridge.fixer.training.batches import Batch, Batches
from render_bridge.fixer.training.recipe import Recipe
from render_bridge.fixer.training.trainer import Trainer
from render_bridge.progress import reporting
from render_bridge.quality.perceptual import Lpips

SAVE_EVERY_S, SAVING_SHARE = 20.0, 0.02  # the checkpoint is written this often, unless that takes more time
SHOWN_STEPS = 50  # the progress has their mean LPIPS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """What each process is sent. It holds no tensor.

    Args:
        start: A file of weights, or the sizes of a new small refiner.
        size: Of what the network gets, in rows and columns.
    """

    start: Path | Small
    pairs: Sequence[Pair]
    recipe: Recipe
    size: tuple[int, int]
    checkpoint: Path
    vgg: Callable[[torch.device], Lpips]
    progress: bool


def first_weights(start: Path | Small, seed: int) -> Weights:
    """Any seed will do, though torch's have 64 bits."""
    return identity_weights(start, seed % 2**64) if isinstance(start, Small) else load_weights(start)


def read_checkpoint(path: Path) -> tuple[dict[str, Any], list[list[float]]]:
    """A Trainer's state, and the terms of the loss in each step so far."""
    try:
        state, losses = read(path, "trainer", "losses")
    except InputError as error:
        raise InputError(f"{path}: truncated or damaged; delete it to begin anew") from error
    return state, losses


def train(job: Job, devices: Sequence[torch.device]) -> None:
    """With a process for each device. When this returns, the checkpoint is that of the last step."""
    if len(devices) == 1:
        return _steps(job, devices[0])
    refusals = multiprocessing.get_context("spawn").SimpleQueue()
    threads = max(torch.get_num_threads() // len(devices), 1)
    with tempfile.TemporaryDirectory() as folder:
        arguments = job, devices, Path(folder, "meeting").as_uri(), threads, refusals
        try:
            multiprocessing.spawn(_process, arguments, len(devices), daemon=True)
        except multiprocessing.ProcessRaisedException:
            if refusals.empty():
                raise
            raise InputError(refusals.get()) from None


def _process(
    rank: int, job: Job, devices: Sequence[torch.device], meeting: str, threads: int, refusals: SimpleQueue
) -> None:
    torch.set_num_threads(threads)
    if on_gpu := devices[rank].type == "cuda":
        torch.cuda.set_device(devices[rank])
    distributed.init_process_group("nccl" if on_gpu else "gloo", meeting, rank=rank, world_size=len(devices))
    try:
        _steps(job, devices[rank], rank, len(devices))
    except (InputError, OSError) as error:
        refusals.put(str(error))
        raise
    distributed.destroy_process_group()


def _steps(job: Job, device: torch.device, rank: int = 0, processes: int = 1) -> None:
    recipe, losses = job.recipe, list[list[float]]()
    trainer = Trainer(first_weights(job.start, recipe.seed), recipe, job.vgg(device))
    if job.checkpoint.exists():
        state, losses = read_checkpoint(job.checkpoint)
        trainer.restore(state)
    batches, own = Batches(job.pairs, recipe, job.size), range(rank, recipe.batch, processes)

    def parts(step: int) -> list[Batch]:
        """Whole images go through the network one at a time, so that a batch of any size fits a GPU."""
        return [batches.batch(step, part) for part in ([own] if recipe.window else [[one] for one in own])]

    due = time.monotonic() + SAVE_EVERY_S
    with reporting(job.progress and rank == 0) as report, ThreadPoolExecutor(1) as reader:
        coming = reader.submit(parts, len(losses))
        for step in range(len(losses), recipe.steps):
            now, coming = coming.result(), reader.submit(parts, step + 1)
            losses.append(trainer.step(step, now).tolist())
            if not np.isfinite(losses[-1]).all():
                raise InputError(f"training diverged in step {step + 1:,}: lower the learning rate")
            if rank == 0 and ((start := time.monotonic()) >= due or step + 1 == recipe.steps):
                with replacing(job.checkpoint) as file:
                    torch.save({"trainer": trainer.state(), "losses": losses}, file)
                due = time.monotonic() + max(SAVE_EVERY_S, (time.monotonic() - start) / SAVING_SHARE)
            _, lpips, _ = np.mean(losses[-SHOWN_STEPS:], axis=0)
            report(f"Step {step + 1:,}, LPIPS {lpips:.3f} on its crops", (step + 1) / recipe.steps)
