"""What a method of training gives to the loop."""

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import optax
from jaxtyping import Float

from odyssey_jax.campaign.loading import scorable
from odyssey_jax.campaign.scene_list import Entry
from odyssey_jax.episode.planner import Planner
from odyssey_jax.rules import Rules
from planners.training.settings import Settings
from planners.training.weights import Weights

if TYPE_CHECKING:
    from planners.training.checkpoints import RunFolder

T = TypeVar("T")


class Round(NamedTuple):
    """The outcome of one round."""

    weights: Weights
    moments: optax.OptState
    history: Float[np.ndarray, "steps columns"]  # a row for each gradient step, with NaN where none applies
    summary: str  # for the line that is printed


class Learner(abc.ABC):
    """A method of training. The loop keeps its checkpoints and its history.

    A run that resumes must reach the same weights. So a round may depend only on its arguments, on what the
    constructor was given, and on the samples in the folder. The constructor runs before anything is written,
    and is the place to refuse bad input. It keeps the `scenes` that a planner can score, and their `tables`.
    """

    columns: ClassVar[tuple[str, ...]]  # of the history
    inputs: ClassVar[tuple[str, ...]] = ()  # that `tables` must serve

    def __init__(self, settings: Settings, scenes: Sequence[Entry], start: Planner | None) -> None:
        reactive = "r" in settings.traffic
        ready = scorable(scenes, Rules.official(), reactive=reactive, inputs=self.inputs) if scenes else []
        self.settings, self.start = settings, start
        self.scenes, self.tables = [entry for entry, _ in ready], [tables for _, tables in ready]

    def description(self) -> dict[str, Any]:
        """What else decides the weights, as JSON, besides the constructor's arguments."""
        return {}

    def in_turn(self, scenes: Sequence[T], count: int, turn: int) -> list[T]:
        """The next `count` of a sequence that goes through all the scenes again and again, in new orders."""
        count, seed = min(count, len(scenes)), self.settings.seed
        lap, first = divmod(turn * count, len(scenes))
        orders = [np.random.default_rng([seed, one, 1]).permutation(len(scenes)) for one in (lap, lap + 1)]
        return [scenes[index] for index in np.concatenate(orders)[first : first + count]]

    @abc.abstractmethod
    def begin(self) -> tuple[Weights, optax.OptState]:
        """The weights and the optimiser's state before the first round. Any pytrees of arrays will do."""

    @abc.abstractmethod
    def round(
        self,
        index: int,
        weights: Weights,
        moments: optax.OptState,
        rng: np.random.Generator,
        folder: "RunFolder | None",
    ) -> Round:
        """`settings.steps` gradient steps. From `settings.rounds` on, a round is one step of fine-tuning."""

    @abc.abstractmethod
    def planner(self, weights: Weights) -> Planner:
        """The planner that has these weights. It has a method `save(path)`."""
