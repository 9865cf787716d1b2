"""The samples of an episode: what each holds, and which of them are worth keeping."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from odyssey_jax.dataset.columns import BEV, encoded
from odyssey_jax.engine.view import Snapshot
from odyssey_jax.inputs.observation import Observation

STANDING_MPS = 0.2
STAYING_M = 0.5  # a plan that leads no further says to wait
WAIT_EDGE = 2  # so many samples at each end of a wait are always kept


class Sample(NamedTuple):
    """One tick of one episode, before its images are drawn."""

    columns: dict[str, Any]
    snapshot: Snapshot


def observed_columns(obs: Observation) -> dict[str, Any]:
    """The fields of a batch of observations on the host. The bird's-eye image becomes a PNG of its bits."""
    columns = {name: value for name, value in vars(obs).items() if value is not None}
    if (bev := columns.pop("bev", None)) is not None:
        columns[BEV] = [encoded(bits) for bits in np.packbits(bev, bitorder="little").reshape(bev.shape[:-1])]
    return columns


def worth_keeping(
    samples: Sequence[Sample], clearance_m: Float[np.ndarray, " ticks"], thin_waits: int
) -> list[Sample]:
    """Without those in contact, whose cameras may be inside another vehicle, and with waits thinned."""
    waiting = [
        sample.columns["speed"] < STANDING_MPS and np.abs(sample.columns["plan"][:, :2]).max() < STAYING_M
        for sample in samples
    ]
    return [
        sample
        for sample, kept in zip(samples, thinned(waiting, thin_waits), strict=True)
        if kept and clearance_m[sample.columns["tick"]] >= 0
    ]


def thinned(waiting: Sequence[bool], every: int) -> Bool[np.ndarray, " samples"]:
    """Which samples stay, if of each wait only the two ends and one in `every` do.

    >>> thinned([False] + [True] * 9 + [False], 4).astype(int).tolist()
    [1, 1, 1, 0, 0, 1, 0, 0, 1, 1, 1]
    """
    kept: list[bool] = []
    for waits, run in itertools.groupby(waiting):
        count = len(list(run))
        kept += [
            not waits or at % every == 0 or not WAIT_EDGE <= at < count - WAIT_EDGE for at in range(count)
        ]
    return np.array(kept, bool)
