"""The pairs and the crops of each step. They depend on the seed and the step alone, so a run can be resumed,
and can be spread over any number of processes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from render_bridge.fixer.pairs.index import Pair, repeats
from render_bridge.fixer.refiner import resize
from render_bridge.fixer.training.recipe import Recipe

Images = Float[Tensor, "pairs 3 rows columns"]  # with colours from 0 to 1


class Crop(NamedTuple):
    """A square of each image."""

    side: int
    corners: Int[np.ndarray, "pairs 2"]  # the first row and column

    def of(self, images: Images) -> Images:
        return torch.stack(
            [
                image[:, top : top + self.side, left : left + self.side]
                for image, (top, left) in zip(images, self.corners.tolist(), strict=True)
            ]
        )


class Batch(NamedTuple):
    renderings: Images
    photographs: Images
    lpips_crop: Crop
    gram_crop: Crop


class Batches:
    """Kinds of pair are drawn by the paper's shares.

    Args:
        size: Of what the network gets, in rows and columns.
    """

    def __init__(self, pairs: Sequence[Pair], recipe: Recipe, size: tuple[int, int]) -> None:
        often = repeats(pairs)
        self._pairs, weights = list(often), np.array(list(often.values()))
        self._chances, self._recipe, self._size = weights / weights.sum(), recipe, size

    def drawn(self, step: int) -> list[Pair]:
        """The pairs of a step."""
        random = np.random.default_rng([self._recipe.seed, step, 0])
        return [
            self._pairs[at] for at in random.choice(len(self._pairs), self._recipe.batch, p=self._chances)
        ]

    def batch(self, step: int, members: Sequence[int]) -> Batch:
        """Some of the pairs of a step, by their positions in it."""
        recipe, pairs, members = self._recipe, self.drawn(step), list(members)
        random = np.random.default_rng([recipe.seed, step, 1])
        places = random.random((recipe.batch, 2))
        both = torch.stack([self._read(pairs[member], places[member]) for member in members], dim=1)
        least, most = np.minimum(recipe.crops, min(self._size)).tolist()
        crops = [
            Crop(side, random.integers(np.subtract(self._size, side - 1), size=(recipe.batch, 2))[members])
            for side in (int(random.integers(least, most + 1)), most)
        ]
        return Batch(both[0], both[1], *crops)

    def _read(self, pair: Pair, place: Float[np.ndarray, "2"]) -> Float[Tensor, "2 3 rows columns"]:
        both = np.stack(pair.images())
        if self._recipe.window is not None:
            top, left = (place * (np.subtract(both.shape[1:3], self._size) + 1)).astype(int)
            both = both[:, top : top + self._size[0], left : left + self._size[1]]
        return resize(torch.from_numpy(both).permute(0, 3, 1, 2) / 255, self._size)
