"""A whole training run: its rounds, their checkpoints, and its result."""

import contextlib
import dataclasses
import hashlib
import os
import pkgutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from odyssey_jax.api import BUNDLED
from odyssey_jax.campaign.scene_list import Entry, Source, list_scenes
from odyssey_jax.dataset.reading import Paths
from odyssey_jax.episode.cache import keep_compilations
from odyssey_jax.episode.compiling import compiling
from odyssey_jax.episode.planner import Planner
from odyssey_jax.errors import InputError
from odyssey_jax.files import replacing, sparing
from planners.training.checkpoints import HISTORY, PLANNER, Progress, RunFolder, run_folder
from planners.training.learner import Learner
from planners.training.settings import METHODS, Settings


@compiling("a step of training")
def train(
    scenes: Source | Iterable[Source] | None = None,
    *,
    planner: str = Settings.planner,
    datasets: Paths = (),
    rounds: int = Settings.rounds,
    drives: int = Settings.drives,
    steps: int = Settings.steps,
    fine_tune: int = Settings.fine_tune,
    traffic: str | Sequence[str] = Settings.traffic,
    seed: int = Settings.seed,
    start: Planner | None = None,
    out: str | os.PathLike | None = None,
    progress: bool = False,
) -> tuple[Any, pd.DataFrame]:
    """Train a planner. Gives it, and a row of losses for each gradient step.

    Args:
        scenes: Scenes, files or folders. None is the bundled scenes.
        planner: "learned", "ltf" or "diffusion-drive", any of those with "-command", or "ppo".
        datasets: Folders of `odyssey dataset`, from which a camera planner learns in the place of scenes.
        rounds: Of driving and learning. In imitation the expert drives first, and then corrects the learner.
        drives: The most scenes that a round drives. Rounds take the scenes in turn.
        steps: Gradient steps in each round, on the samples of all rounds so far.
        fine_tune: Gradient steps on the smooth score through the simulator, after the last round.
        traffic: "nr", "r" or both, which rounds take in turn.
        seed: For the first weights, and for every random choice.
        start: A trained planner to go on from, in the place of random weights.
        out: A folder for checkpoints and the result. The same call with the same folder resumes.
        progress: Whether to print a line after each round.
    """
    settings = Settings(
        planner=planner,
        rounds=rounds,
        drives=drives,
        steps=steps,
        fine_tune=fine_tune,
        traffic=tuple(traffic) if isinstance(traffic, list | tuple) else (traffic,),  # type: ignore[arg-type]
        seed=seed,
        datasets=tuple(map(os.fsdecode, [datasets] if isinstance(datasets, str | os.PathLike) else datasets)),
    )
    if settings.datasets and scenes is not None:
        raise InputError("a data set stands in the place of scenes: give one or the other")
    entries = [] if settings.datasets else list_scenes(BUNDLED if scenes is None else scenes)
    if not (entries or settings.datasets):
        raise InputError("training needs at least one scene")
    check_start(settings, start)
    keep_compilations()
    learner: Learner = pkgutil.resolve_name(METHODS[planner].learner)(settings, entries, start)

    run = _description(settings, entries, start) | learner.description()
    with contextlib.nullcontext() if out is None else run_folder(Path(out), run) as folder:
        state = _run(learner, folder, progress)
        trained: Any = learner.planner(state.weights)
        history = _table(learner, state.history)
        if folder:
            advice = "move it away to get this run's own"
            with sparing(folder.folder / PLANNER, advice=advice) as path:
                trained.save(path)
            with sparing(folder.folder / HISTORY, advice=advice) as path, replacing(path) as file:
                history.to_csv(file, float_format="%.5g")
            folder.drop_samples()
    return trained, history


def check_start(settings: Settings, start: Planner | None) -> None:
    """Refuse to start from a planner of the other kind, or to fine-tune random weights."""
    wanted = settings.planner_type
    if start is not None and type(start) is not wanted:
        raise InputError(f"{settings.planner} starts from a {wanted.__name__}, not a {type(start).__name__}")
    if start is None and not settings.rounds:
        raise InputError(
            "fine-tuning needs rounds of imitation before it, or a trained planner to start from"
        )


def _run(learner: Learner, folder: RunFolder | None, progress: bool) -> Progress:
    """Every round that is still to do. A step of fine-tuning is a round of its own."""
    settings = learner.settings
    total = settings.rounds + settings.fine_tune
    history = np.full((settings.steps_of(total - 1).stop, len(learner.columns)), np.nan, np.float32)
    state = Progress(*learner.begin(), history)
    done, state = folder.restore(state) if folder else (0, state)
    if progress and done:
        print(f"Resuming after round {done} of {total}", flush=True)

    for index in range(done, total):
        # From the host, fresh and restored arrays are of one kind, and so share their compiled programs.
        weights, moments, history = jax.tree.map(np.array, state)
        outcome = learner.round(
            index, weights, moments, np.random.default_rng([settings.seed, index]), folder
        )
        history[settings.steps_of(index)] = outcome.history
        state = Progress(outcome.weights, outcome.moments, history)
        if folder:
            folder.save(index + 1, state)
        if progress:
            print(f"Round {index + 1} of {total}: {outcome.summary}", flush=True)
    return state


def _description(settings: Settings, entries: Sequence[Entry], start: Planner | None) -> dict[str, Any]:
    """What decides the weights, as JSON."""

    def digest(parts: Iterable[bytes]) -> str:
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

    return dataclasses.asdict(settings) | {
        "scenes": f"{len(entries)} with the hash {digest(str(entry.hash).encode() for entry in entries)}",
        "start": start and digest(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(start)),
    }


def _table(learner: Learner, history: np.ndarray) -> pd.DataFrame:
    settings = learner.settings
    table = pd.DataFrame(history, columns=list(learner.columns)).rename_axis("step")
    lengths = [settings.steps] * settings.rounds + [1] * settings.fine_tune
    table.insert(0, "round", np.repeat(np.arange(1, len(lengths) + 1), lengths))
    return table
