"""A whole training run: check the pairs and the folder, train, and write the weights with their scores."""

import dataclasses
import hashlib
import io
import json
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from odyssey_jax.errors import InputError
from odyssey_jax.files import DRAFTS, OVERWRITE, locked, write_file
from render_bridge import quality
from render_bridge.fixer.conversion import UNVERIFIED
from render_bridge.fixer.network import RANDOM, Weights, default_weights, save_weights
from render_bridge.fixer.pairs.gap import clear_of_tests
from render_bridge.fixer.pairs.index import ASIDE, HELD_OUT, SHARES, Pair, read_pairs
from render_bridge.fixer.refiner import Fixer
from render_bridge.fixer.small import Small
from render_bridge.fixer.training import loop, scoring
from render_bridge.fixer.training.loss import TERMS
from render_bridge.fixer.training.recipe import FIXER, SMALL_REFINER
from render_bridge.logs.image_files import opened
from render_bridge.progress import reporting
from render_bridge.quality.perceptual import Lpips

FORMAT = "odyssey-jax refiner training 1"
RECORD, CHECKPOINT, WEIGHTS = "training.json", "checkpoint.pt", "refiner.safetensors"
LOSSES, QUALITY, PICTURES = "losses.csv", "quality.csv", {HELD_OUT: "held_out.png", ASIDE: "aside.png"}
_FILES = RECORD, CHECKPOINT, WEIGHTS, LOSSES, QUALITY, *PICTURES.values()

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedRefiner:
    """The files of a finished run.

    Attributes:
        weights: For `Fixer.load` and `--fixer`.
        quality: A row for each log of the test and each kind of image. It is empty if there is no test.
        pictures: Of the test, before and after.
    """

    weights: Path
    quality: pd.DataFrame
    pictures: tuple[Path, ...]


def train_refiner(
    pairs: PathLike | Sequence[PathLike | Pair],
    out: PathLike,
    *,
    network: PathLike = "small",
    steps: int | None = None,
    batch: int | None = None,
    learning_rate: float | None = None,
    lpips_weight: float | None = None,
    gram_weight: float | None = None,
    seed: int = 0,
    devices: Sequence[str | torch.device] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> TrainedRefiner:
    """Train a refiner on pairs, and score it on their test.

    The same call resumes a run that was cut short, and returns a finished one at once.

    Args:
        pairs: A folder that `make_pairs` wrote, several, or some of the pairs that it returned.
        network: "small" for a new small refiner, "fixer" for Fixer's converted weights, or a file of either.
        steps: This and the next four have a default for each kind of network.
        batch: Pairs in a step, over all devices.
        devices: Each gets a process. The default is the CPU, or with GPUs one for a small refiner and all
            for Fixer.
        overwrite: Begin anew, in place of the run that the folder holds.
    """
    out, listed = Path(out), _listed([pairs] if isinstance(pairs, str | os.PathLike) else pairs)
    sizes = [_size(pair) for pair in listed if pair.kind in SHARES]
    if not sizes:
        raise InputError("there is no pair to train on")
    starts: dict[PathLike, Path | Small] = {
        "small": Small(statistics.mode(sizes)),
        "fixer": default_weights(),
    }
    start = starts.get(network) or Path(network).absolute()
    if isinstance(start, Path) and start.resolve() == (out / WEIGHTS).resolve():
        raise InputError(f"{network} would be replaced by what is trained from it: write somewhere else")
    first = loop.first_weights(start, seed)
    given = {"steps": steps, "batch": batch, "learning_rate": learning_rate, "seed": seed}
    given |= {"lpips_weight": lpips_weight, "gram_weight": gram_weight}
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    recipe = dataclasses.replace(SMALL_REFINER if isinstance(first.sizes, Small) else FIXER, **chosen)
    window = recipe.window and min(recipe.window, *map(min, sizes))
    if devices is None:
        gpus = range(torch.cuda.device_count())[: 1 if window else None]
        devices = [f"cuda:{gpu}" for gpu in gpus] or ["cpu"]
    job = loop.Job(
        start=start,
        pairs=listed,
        recipe=recipe,
        size=(window, window) if window else first.sizes.image_size,
        checkpoint=out / CHECKPOINT,
        vgg=Lpips.load,
        progress=progress,
    )
    job.vgg(torch.device("cpu"))  # one download for all processes, and its failure costs no earlier run
    record = {"format": FORMAT, "pairs": _digest(listed), "weights": first.digest}
    record["settings"] = json.dumps(dataclasses.asdict(recipe))
    with locked(out):
        if not _begun(out, record, overwrite):
            if job.checkpoint.exists() or not (out / WEIGHTS).exists():
                loop.train(job, [torch.device(device) for device in devices][: recipe.batch])
                _write_weights(out, first, recipe.steps)
            _write_scores(out, job, first)
            write_file(out / RECORD, json.dumps(record | {"finished": True}, indent=1))
    pictures = tuple(out / name for name in PICTURES.values() if (out / name).exists())
    return TrainedRefiner(out / WEIGHTS, pd.read_csv(out / QUALITY, converters={"log": str}), pictures)


def _listed(sources: Sequence[PathLike | Pair]) -> list[Pair]:
    each = ([one] if isinstance(one, Pair) else read_pairs(Path(one).resolve()) for one in sources)
    return clear_of_tests(list(dict.fromkeys(pair for own in each for pair in own)))


def _size(pair: Pair) -> tuple[int, int]:
    with opened(pair.rendering) as image:
        return image.height, image.width


def _digest(pairs: Sequence[Pair]) -> str:
    """Of the images, wherever they lie. It also finds a missing one before any step is taken."""
    digest = hashlib.sha256()
    for pair in pairs:
        digest.update(pair.kind.encode() + pair.rendering.read_bytes() + pair.photograph.read_bytes())
    return digest.hexdigest()


def _begun(out: Path, record: dict[str, Any], overwrite: bool) -> bool:
    """Make the folder this run's, and say whether it is finished."""
    try:
        old = json.loads((out / RECORD).read_bytes())
    except (FileNotFoundError, ValueError):
        old = None
    for draft in out.glob(DRAFTS):  # that of a checkpoint of Fixer has gigabytes
        draft.unlink()
    if not overwrite and isinstance(old, dict) and old.get("format") == FORMAT:
        for key in (key for key in record if old.get(key) != record[key]):
            raise InputError(f"{out} holds a run with other {key}: {OVERWRITE}")
        return bool(old.get("finished")) and (out / WEIGHTS).exists() and (out / QUALITY).exists()
    for file in filter(os.path.lexists, (out / name for name in _FILES)):
        if not overwrite:
            raise InputError(f"{file} exists, and is not of a refiner's training: {OVERWRITE}")
        file.unlink()
    write_file(out / RECORD, json.dumps(record, indent=1))
    return False


def _write_weights(out: Path, first: Weights, steps: int) -> None:
    state, losses = loop.read_checkpoint(out / CHECKPOINT)
    tensors = {key: tensor.bfloat16().contiguous() for key, tensor in state["network"].items()}
    name = first.origin.removesuffix(UNVERIFIED).replace(RANDOM, "random weights")
    origin = f"{name}, trained for {steps:,} steps" + UNVERIFIED * first.origin.endswith(UNVERIFIED)
    table = pd.DataFrame(losses, pd.RangeIndex(1, steps + 1, name="step"), list(TERMS))
    write_file(out / LOSSES, table.to_csv(float_format="%.6g"))
    save_weights(Weights(first.sizes, tensors, origin), out / WEIGHTS)
    (out / CHECKPOINT).unlink()


def _write_scores(out: Path, job: loop.Job, first: Weights) -> None:
    """Of the weights as they were saved."""
    refiners: dict[str, scoring.Refine] = {"rendering": torch.clone}
    if isinstance(job.start, Path):
        refiners["before training"] = Fixer(first)
    refiners["refined"] = Fixer.load(out / WEIGHTS)
    for kind, name in PICTURES.items():
        if sheet := scoring.picture(job.pairs, kind, refiners):
            sheet.save(stream := io.BytesIO(), "PNG")
            write_file(out / name, stream.getvalue())
    with reporting(job.progress) as report:
        table = scoring.scores(job.pairs, refiners, report)
    networks = {"lpips_network": quality.LPIPS_NETWORK, "kid_network": quality.KID_NETWORK}
    write_file(out / QUALITY, table.assign(**networks).to_csv(index=False))
