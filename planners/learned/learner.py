"""The training of `learned`: rounds of DAgger, and then fine-tuning."""

from collections.abc import Sequence

import jax
import numpy as np
import optax

from odyssey_jax.campaign.scene_list import Entry
from odyssey_jax.errors import InputError
from odyssey_jax.rules import Rules
from odyssey_jax.training.task import largest_size
from planners.learned.dagger import aggregated, collect
from planners.learned.features import ChoiceFeatures, ControlFeatures, Guidance
from planners.learned.imitation import LOSSES, Sample, imitate
from planners.learned.network import initial_weights
from planners.learned.planner import Learned
from planners.learned.tuning import DRIVES, tune
from planners.training.checkpoints import RunFolder
from planners.training.learner import Learner, Round
from planners.training.optimiser import OPTIMISER, learning_rates
from planners.training.settings import Settings
from planners.training.weights import Weights

EXPERT_SHARES = 1.0, 0.3, 0.1  # of the driving in the first rounds; the last holds from then on
_LAYOUT = Sample._make(
    [ChoiceFeatures._make([0, 0, Guidance._make([0] * 3)]), 0, 0, ControlFeatures._make([0] * 3), 0, 0, 0]
)


class DaggerLearner(Learner):
    """The expert drives in the first round, and corrects the learner in the others."""

    columns = ("loss", *LOSSES, "surrogate")
    start: Learned | None

    def __init__(self, settings: Settings, scenes: Sequence[Entry], start: Learned | None) -> None:
        super().__init__(settings, scenes, start)
        self._type: type[Learned] = settings.planner_type
        self._samples: Sample | None = None  # of all rounds so far

    def begin(self) -> tuple[Weights, optax.OptState]:
        kind, start = self._type.guidance, self.start
        weights = initial_weights(kind, self.settings.seed) if start is None else start.weights
        return weights, OPTIMISER.init(weights)

    def planner(self, weights: Weights) -> Learned:
        return self._type(jax.device_put(weights))

    def round(
        self,
        index: int,
        weights: Weights,
        moments: optax.OptState,
        rng: np.random.Generator,
        folder: RunFolder | None,
    ) -> Round:
        settings, planner = self.settings, self.planner(weights)
        if index >= settings.rounds:
            return self._fine_tune(index, planner, moments)
        if folder and index and self._samples is None:
            self._samples = aggregated([folder.samples(one, _LAYOUT) for one in range(index)])
        new = collect(
            planner,
            self.in_turn(self.tables, settings.drives, index),
            Rules.official(),
            traffic=settings.traffic_of(index),
            expert_share=EXPERT_SHARES[min(index, len(EXPERT_SHARES) - 1) if self.start is None else -1],
            rng=rng,
        )
        samples = self._samples = new if self._samples is None else aggregated([self._samples, new])
        if not len(samples.candidate):
            raise InputError("these scenes give no samples: the expert finds no lane of their routes")
        rates = learning_rates(settings.rounds * settings.steps)[settings.steps_of(index)]
        weights, moments, losses = imitate(planner.guidance, weights, moments, samples, rates, rng)
        if folder:
            folder.save_samples(index, new)
        total = losses.sum(axis=1)
        history = np.column_stack([total, losses, np.full_like(total, np.nan)])
        return Round(
            weights, moments, history, f"{len(samples.candidate):,} samples, loss {total.mean():.3f}"
        )

    def _fine_tune(self, index: int, planner: Learned, moments: optax.OptState) -> Round:
        if index == self.settings.rounds:  # the moments of another loss would mislead
            moments = OPTIMISER.init(planner.weights)
        count = min(self.settings.drives, DRIVES)
        chosen = [tables.load() for tables in self.in_turn(self.tables, count, index)]
        size = largest_size(self.tables)
        weights, moments, surrogate = tune(
            planner, moments, chosen, Rules.official(), size=size, traffic=self.settings.traffic_of(index)
        )
        history = np.append(np.full(len(self.columns) - 1, np.nan), surrogate)[None]
        return Round(weights, moments, history, f"surrogate {surrogate:.1f}")
