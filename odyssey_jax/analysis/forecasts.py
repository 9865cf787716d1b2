"""What the host can tell of a variant before it is driven: whether it is fair, and how dangerous.

The danger is that to two surrogate drivers. They follow the planner's approach, and brake later and more
gently than the reference driver, as planners do that fail.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from odyssey_jax.analysis.avoidance import MARGIN_M, NOTICE_S, Encounters, first_true
from odyssey_jax.rules import DT, EGO_WIDTH_M

_STEP_M = 3.0  # between the points that stand for the ego's way
_WATCHED_M, _WATCHED_S = (2.0, 8.0), 3.0  # of that way: from the first distance to the second plus this time
_BESIDE_M = 0.2


class Surrogate(NamedTuple):
    """A driver who brakes to a stop once the actor is in its way, or will be at its present velocity."""

    foresight_s: float
    reaction_s: float
    braking_mps2: float


SURROGATES = Surrogate(0.0, 1.0, 4.0), Surrogate(1.0, 0.5, 3.0)


class Forecast(NamedTuple):
    """Gaps are the least ones to the actor, and are negative in an overlap."""

    fair: Bool[np.ndarray, " variants"]
    gaps_m: Float[np.ndarray, "variants 4"]  # of the surrogates, a heedless driver, and the reference driver


def is_fair(met: Encounters) -> Bool[np.ndarray, " variants"]:
    """Whether each is triggered, plausible and avoidable."""
    return (met.trigger[:, 0] <= met.ticks[-1]) & met.plausible() & (met.reference_m > MARGIN_M)


def forecast(met: Encounters) -> Forecast:
    """Up to the end of the approach."""
    gaps, noticed = [], np.full(len(met.touch), len(met.ticks))
    for driver in SURROGATES:  # by rising foresight, so that each also notices what the last one does
        noticed = np.minimum(noticed, _in_the_way(met, driver.foresight_s))
        gaps.append(met.least_gap(noticed + round(driver.reaction_s / DT), driver.braking_mps2))
    return Forecast(is_fair(met), np.column_stack([*gaps, met.heedless_m, met.reference_m]))


def _in_the_way(met: Encounters, foresight_s: float) -> Int[np.ndarray, " variants"]:
    """The first tick on which the actor, so much later, lies on the way just ahead of a heedless driver."""
    ego, driven, arcs = met.heedless, met.driven_m, np.arange(0, met.driven_m[-1] + _STEP_M, _STEP_M)
    way, axis = (
        np.interp(arcs, driven, part).astype(np.complex64) for part in (ego.centre - ego.centre[0], ego.axis)
    )
    actor = met.actor.centre - ego.centre[0]
    actor = (actor + np.diff(actor, prepend=actor[:, :1]) * (foresight_s / DT)).astype(np.complex64)
    # The nearest point has the greatest dot product, less half its square.
    products = actor.view(np.float32).reshape(-1, 2) @ np.stack([way.real, way.imag])
    nearest = np.argmax(products - np.abs(way) ** 2 / 2, axis=1).reshape(actor.shape)
    offset = (actor - way[nearest]) * np.conj(axis[nearest])
    ahead_m = arcs[nearest] + offset.real - driven
    watched = (ahead_m > _WATCHED_M[0]) & (ahead_m < _WATCHED_M[1] + _WATCHED_S * met.approach.speed)
    on_it = np.abs(offset.imag) < (EGO_WIDTH_M + met.actor.width) / 2 + _BESIDE_M
    soon = met.ticks >= met.touch[:, None] - NOTICE_S / DT  # or it would stop for a car that it could follow
    return first_true(met.counts & watched & on_it & soon)
