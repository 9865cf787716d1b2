"""A training run's folder: what the run is, its last checkpoint, its samples so far, and its result."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jaxtyping import Float

from odyssey_jax.errors import InputError
from odyssey_jax.files import DRAFTS, locked, replacing
from planners.training.settings import Settings
from planners.training.weights import DAMAGE, FORMAT, Weights

MANIFEST, CHECKPOINTS, SAMPLES = "training.json", "checkpoints", "lessons"
PLANNER, HISTORY = "planner.npz", "history.csv"


class Progress(NamedTuple):
    """All that a round hands to the next, besides samples. Random numbers come from the round's number."""

    weights: Weights
    moments: optax.OptState
    history: Float[np.ndarray, "steps columns"]  # of the whole run, and NaN where it has not been


class RunFolder:
    """Every file in it appears whole or not at all, so a run may be killed at any time."""

    def __init__(self, folder: Path, manager: ocp.CheckpointManager) -> None:
        self.folder, self._manager = folder, manager

    def restore(self, start: Progress) -> tuple[int, Progress]:
        """How many rounds are done, and their outcome. With none done, that is `start`."""
        done = self._manager.latest_step()
        if done is None:
            return 0, start
        try:
            return done, self._manager.restore(done, args=ocp.args.StandardRestore(start))
        except Exception as error:  # orbax and TensorStore raise many kinds, a bare Exception among them
            raise self._damaged(self.folder / CHECKPOINTS / str(done)) from error

    def save(self, done: int, progress: Progress) -> None:
        """Replace the checkpoint by that after `done` rounds."""
        self._manager.save(done, args=ocp.args.StandardSave(progress))

    def save_samples(self, round_: int, samples: Any) -> None:
        """Keep a round's samples, a pytree of arrays. This comes before its checkpoint."""
        (self.folder / SAMPLES).mkdir(exist_ok=True)
        with replacing(self.folder / SAMPLES / f"{round_}.npz") as file:
            np.savez(file, *jax.tree.leaves(samples), allow_pickle=False)

    def samples(self, round_: int, layout: Any) -> Any:
        """Those of a round that is done, as a pytree with the structure of `layout`."""
        path = self.folder / SAMPLES / f"{round_}.npz"
        try:
            with np.load(path, allow_pickle=False) as archive:
                return jax.tree.unflatten(jax.tree.structure(layout), list(archive.values()))
        except (FileNotFoundError, *DAMAGE) as error:
            raise self._damaged(path) from error

    def drop_samples(self) -> None:
        """They are large, and of no use once imitation is over."""
        shutil.rmtree(self.folder / SAMPLES, ignore_errors=True)

    def _damaged(self, path: Path) -> InputError:
        return InputError(f"{path} is missing or damaged, so this run cannot resume: choose another folder")


@contextlib.contextmanager
def run_folder(folder: Path, run: dict[str, Any]) -> Iterator[RunFolder]:
    """The folder of this run, new or to be resumed, which no other process can write to meanwhile."""
    with locked(folder):
        manifest = json.dumps({"format": FORMAT, **run}, indent=1)
        _check_same_run(folder, json.loads(manifest))
        for draft in (*folder.glob(DRAFTS), *(folder / SAMPLES).glob(DRAFTS)):
            draft.unlink()
        with replacing(folder / MANIFEST) as file:
            file.write(manifest.encode())
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        with ocp.CheckpointManager((folder / CHECKPOINTS).absolute(), options=options) as manager:
            yield RunFolder(folder, manager)


def _check_same_run(folder: Path, wanted: dict[str, Any]) -> None:
    if not (folder / MANIFEST).exists():
        if taken := [name for name in (CHECKPOINTS, SAMPLES, PLANNER, HISTORY) if (folder / name).exists()]:
            raise InputError(f"{folder} has {taken[0]} but no {MANIFEST}: choose another folder")
        return
    try:
        found = json.loads((folder / MANIFEST).read_bytes())
        version = found["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged: choose another folder") from error
    if version != FORMAT:
        raise InputError(
            f"{folder} has checkpoints of format {version}, and this version reads format {FORMAT}: "
            "upgrade odyssey-jax"
        )
    found = json.loads(json.dumps(dataclasses.asdict(Settings()))) | found  # for options that came later
    if other := [
        f"{name} {found.get(name)}, not {value}" for name, value in wanted.items() if found.get(name) != value
    ]:
        raise InputError(f"{folder} holds another run, so choose another folder. It has {'; '.join(other)}")
