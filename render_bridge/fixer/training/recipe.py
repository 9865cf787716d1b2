"""The numbers of a training run, and their defaults for each kind of network."""

import math
from dataclasses import dataclass

from odyssey_jax.errors import InputError

GRAM_SHARE = 1 / 11  # of the steps, at the end: the paper's last 1,000 of 11,000
WARM_UP_SHARE = 0.04


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Sizes are in pixels, and shrink to fit smaller images.

    Args:
        batch: Pairs in a step, over all processes.
        window: The side of the random square of a pair that the network gets. None resizes the whole pair.
        crops: The least and the greatest side of the square on which LPIPS is taken. Gram's is the greatest.
        decay_share: Of the steps, at the end, in which the learning rate falls to a twentieth.
    """

    steps: int
    batch: int
    learning_rate: float
    window: int | None
    crops: tuple[int, int]
    decay_share: float
    lpips_weight: float = 1.0
    gram_weight: float = 0.02
    seed: int = 0

    def __post_init__(self) -> None:
        for name in "steps", "batch", "learning_rate":
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise InputError(f"{name} is positive, not {value}")
        for name in "lpips_weight", "gram_weight", "seed":
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise InputError(f"{name} is 0 or more, not {value}")

    def gram_weight_at(self, step: int) -> float:
        """Steps count from 0.

        >>> FIXER.gram_weight_at(9_999), FIXER.gram_weight_at(10_000)
        (0.0, 0.02)
        """
        return self.gram_weight * (step >= self.steps - math.ceil(GRAM_SHARE * self.steps))

    def learning_rate_at(self, step: int) -> float:
        """It rises, stays, and may fall."""
        done = (step + 1) / self.steps
        falling = 0.05 + 0.95 * (1 - done) / self.decay_share if self.decay_share else 1
        return self.learning_rate * min(done / WARM_UP_SHARE, 1, falling)


# The paper gives the crops and the weights, and its checkpoint's name the steps and the batch. The constant
# learning rate is the one that NVIDIA recommends.
FIXER = Recipe(steps=11_000, batch=16, learning_rate=2e-5, window=None, crops=(128, 512), decay_share=0.0)
# A small network cannot make up detail that fits, so the paper's weights would cost it 0.3 dB and more.
SMALL_REFINER = Recipe(
    steps=1_300,
    batch=2,
    learning_rate=4e-3,
    window=88,
    crops=(48, 64),
    decay_share=0.65,
    lpips_weight=0.15,
    gram_weight=0.003,
)
