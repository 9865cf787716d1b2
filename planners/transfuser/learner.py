"""The training of LTF and DiffusionDrive: imitation of a teacher's recorded plans."""

import contextlib
import dataclasses
import hashlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from odyssey_jax.campaign.scene_list import Entry
from odyssey_jax.dataset import Perturbation, episode_files, read, record
from odyssey_jax.dataset.reading import check_fits
from odyssey_jax.engine.sensor_choice import Rendering
from odyssey_jax.errors import InputError
from odyssey_jax.loops import take
from planners.tracking import PLAN_TIMES
from planners.training.checkpoints import SAMPLES, RunFolder
from planners.training.learner import Learner, Round
from planners.training.optimiser import OPTIMISER, learning_rates, stepped
from planners.training.settings import Settings
from planners.training.weights import Weights
from planners.transfuser.config import SMALL
from planners.transfuser.planner import TransFuser

Rows = dict[str, np.ndarray]  # columns of a data set

BATCH = 16
PEAK_RATE = 1.5e-3
CHANGE_MPS2, TURN_RAD = 0.7, 0.25  # what makes a sample rare
DRIVE_S, THIN_WAITS, PERTURBED_SHARE, TAKEOVER_M = 30.0, 4, 0.4, 3.0  # of a round's own recording


class CameraLearner(Learner):
    """It learns from the given data sets, or else records one in each round (DAgger).

    The loop's `weights` hold the network's buffers too, since DiffusionDrive's anchors come from the data.
    """

    columns = ("loss", "plan", "boxes", "semantics")
    start: TransFuser | None

    def __init__(self, settings: Settings, scenes: Sequence[Entry], start: TransFuser | None) -> None:
        super().__init__(settings, scenes, start)
        self._type: type[TransFuser] = settings.planner_type
        self._config = SMALL if start is None else start.config
        self._files = episode_files(settings.datasets)
        self._recordings: list[Rows] = []
        if settings.datasets:
            check_fits(self._files, self._config.cameras.names, self._type.plan_dt)
            first = take(read(self._files[:1], self._type.columns()), slice(1))
            jax.eval_shape(self.planner(self.begin()[0]).loss, first, jax.random.key(0))  # it may refuse

    def description(self) -> dict[str, Any]:
        about = {"config": dataclasses.asdict(self._config)}  # the same weights may serve larger images
        if not self._files:
            return about
        digest = hashlib.sha256()
        for path in self._files:
            digest.update(path.read_bytes())
        return about | {"datasets": f"{len(self._files)} episodes with the hash {digest.hexdigest()[:16]}"}

    def begin(self) -> tuple[Weights, optax.OptState]:
        """Without a planner to start from these are only shapes, which the first round fills."""
        if self.start is None:
            shapes = self._type.blueprint(self._config)[1:]
            weights, buffers = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        else:
            weights, buffers = self.start.weights, self.start.buffers
        return {"weights": weights, "buffers": buffers}, OPTIMISER.init(weights)

    def planner(self, weights: Weights) -> TransFuser:
        return self._type(**jax.device_put(weights), config=self._config)

    def round(
        self,
        index: int,
        weights: Weights,
        moments: optax.OptState,
        rng: np.random.Generator,
        folder: RunFolder | None,
    ) -> Round:
        settings, planner = self.settings, self.planner(weights)
        untrained = index == 0 and self.start is None
        if not self._files:
            self._record(index, None if untrained else planner, folder)
        elif not self._recordings:
            self._recordings = [read(self._files, planner.columns())]
        if untrained:
            planner = self._type.untrained(settings.seed, plans=self._recordings[0]["plan"])

        history, batches = [], _batches(self._recordings, rng)
        for rate in learning_rates(settings.rounds * settings.steps, PEAK_RATE)[settings.steps_of(index)]:
            seed = np.int32(rng.integers(2**31))
            planner, moments, losses = _update(planner, moments, next(batches), seed, np.float32(rate))
            history.append(np.asarray(losses))
        loss = np.mean(history, axis=0)[0]
        if not np.isfinite(loss):
            raise InputError(f"the loss of round {index + 1} is not finite: look for such values in the data")
        weights = {"weights": planner.weights, "buffers": planner.buffers}
        count = sum(len(rows["plan"]) for rows in self._recordings)
        return Round(weights, moments, np.stack(history), f"{count:,} samples, loss {loss:.3f}")

    def _record(self, index: int, driver: TransFuser | None, folder: RunFolder | None) -> None:
        """Add this round's samples, and after a break those of the rounds before it."""
        with contextlib.ExitStack() as stack:
            scratch = tempfile.TemporaryDirectory
            root = folder.folder / SAMPLES if folder else Path(stack.enter_context(scratch()))
            seed = int(np.random.default_rng([self.settings.seed, index, 2]).integers(2**31))
            chosen = self.in_turn(self.scenes, self.settings.drives, index)
            scenes = list({entry.name: entry for entry in chosen}.values())  # two laps may share one
            episodes = record(
                scenes,
                out=root / str(index),
                driver=driver,
                takeover_m=None if driver is None else TAKEOVER_M,
                perturbation=Perturbation(share=PERTURBED_SHARE),
                random_starts=True,
                duration_s=DRIVE_S,
                thin_waits=THIN_WAITS,
                cameras=self._config.cameras,
                sensor=Rendering(look_seed=seed),
                traffic=self.settings.traffic_of(index),
                seed=seed,
            )
            if len(failed := episodes[episodes["status"].str.endswith("_fail")]):
                raise InputError(f"cannot record {failed['scene'].iloc[0]}: {failed['reason'].iloc[0]}")
            rounds = range(len(self._recordings), index + 1)
            self._recordings += [read(root / str(one), self._type.columns()) for one in rounds]


def chances(rows: Rows) -> Float[np.ndarray, " rows"]:
    """How often each sample is drawn. Most only carry on, so those that change speed or turn count more."""
    plan, (before, after) = rows["plan"], PLAN_TIMES[3:5]
    speed = np.linalg.norm(plan[:, 4, :2] - plan[:, 3, :2], axis=1) / (after - before)
    changes = np.abs(speed - rows["velocity"][:, 0]) > CHANGE_MPS2 * (before + after) / 2
    return 1.0 + changes + (np.abs(plan[:, 3, 2]) > TURN_RAD)


def _batches(recordings: Sequence[Rows], rng: np.random.Generator) -> Iterator[Rows]:
    """Random rows of all the recordings, which are too large to be joined."""
    starts = np.cumsum([0, *(len(rows["plan"]) for rows in recordings)])
    cumulative = np.cumsum(np.concatenate([chances(rows) for rows in recordings]))
    while True:
        drawn = np.sort(np.searchsorted(cumulative, cumulative[-1] * rng.random(BATCH)))
        shares = np.split(drawn, np.searchsorted(drawn, starts[1:-1]))
        parts = [
            take(rows, own - start) for rows, own, start in zip(recordings, shares, starts, strict=False)
        ]
        yield jax.tree.map(lambda *columns: np.concatenate(columns), *parts)


@jax.jit
def _update(
    planner: TransFuser,
    moments: optax.OptState,
    batch: Mapping[str, Array],
    seed: Array,
    rate: Float[Array, ""],
) -> tuple[TransFuser, optax.OptState, Float[Array, "4"]]:
    """One gradient step, and the history's columns before it."""

    def loss(weights: Weights, key: PRNGKeyArray) -> tuple[Array, Array]:
        parts = planner.replace(weights=weights).loss(batch, key)
        total, boxes = jnp.stack([*parts.values()]).sum(), parts["agent_class"] + parts["agent_box"]
        semantics = parts["bev_semantic"]
        return total, jnp.stack([total, total - boxes - semantics, boxes, semantics])

    gradient, losses = jax.grad(loss, has_aux=True)(planner.weights, jax.random.key(seed))
    weights, moments = stepped(planner.weights, moments, gradient, rate)
    return planner.replace(weights=weights), moments, losses
