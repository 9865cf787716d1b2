"""The smooth score's gradient on both sides of real contacts, against the exact score's step there."""

import resource
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

import odyssey_jax as oj
from odyssey_jax.analysis.slopes import EpisodeGradient, program_for
from odyssey_jax.episode.prepare import tables_of
from odyssey_jax.episode.tick import as_traffic
from planners.lane import LaneFollower

RULES = oj.Rules.official()
SPEED = "planner.speed_mps"
SLOWEST_MPS, STEP_MPS, STEPS = 8.0, 0.02, 16


class Contact(NamedTuple):
    """Two neighbouring speeds, of which one is charged a collision more."""

    scene: oj.Scene
    speeds_mps: np.ndarray
    step: float  # of the exact P_col, across the coarse interval that holds them


def contacts(traffic: str = "nr") -> dict:
    """`LaneFollower` on the bundled scenes, wherever its speed decides a collision."""
    table = pd.DataFrame(measured(contact, traffic) for contact in list(found(traffic)))
    return {
        "contacts": len(table),
        "share_with_the_right_sign": table["right"].mean(),
        "median_factor": float(table["factor"].median()),
        "largest_factor": float(table["factor"].max()),
        "process_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def found(traffic: str) -> Iterator[Contact]:
    """A coarse sweep finds where the count of collisions changes by one, and a fine one finds the place."""

    def swept(scene: oj.Scene, speeds: np.ndarray) -> pd.DataFrame:
        return oj.sweep(LaneFollower(), {SPEED: speeds.tolist()}, scene, traffic=traffic)

    coarse = SLOWEST_MPS + STEPS * STEP_MPS * np.arange(STEPS)
    for scene in oj.load_scenes():
        steps = swept(scene, coarse)[["collision_count", "P_col"]].astype(float).diff().iloc[1:]
        for low, (more, step) in zip(coarse, steps.to_numpy(), strict=False):
            if abs(more) == 1:
                fine = low + STEP_MPS * np.arange(STEPS + 1)
                first = np.flatnonzero(np.diff(swept(scene, fine)["collision_count"]) * more > 0)[0]
                yield Contact(scene, fine[first : first + 2], step)


def measured(contact: Contact, traffic: str) -> dict:
    """The gradient of the smooth P_col at the two speeds, by the program of `oj.sensitivities`."""
    tables, model = tables_of(contact.scene, RULES), as_traffic(traffic)
    given = tables, RULES, model, jax.random.key(0), program_for(LaneFollower(), tables, RULES, [model])
    low, high = (
        EpisodeGradient(LaneFollower(float(speed)), *given).slopes("P_col") for speed in contact.speeds_mps
    )
    slopes = np.array([one.gradient.planner.speed_mps for one in (low, high)])
    return {
        "right": np.mean(slopes * contact.step > 0),
        "factor": np.abs(slopes).max() / max(np.abs(slopes).min(), 1e-12),
    }
