"""How near the expert's plans are to where it goes: `python -m benchmarks.expert_plans`.

Every half second, the last pose of the plan is compared with the ego's place 4 s later, in replayed traffic.
Nothing counts as unforeseen if for those 4 s the expert keeps its speed policy and its place to stop.
"""

from pathlib import Path

import numpy as np
import tyro

import odyssey_jax as oj
from odyssey_jax.campaign.records import SKETCH_TICKS, Drive
from odyssey_jax.geometry.frames import into_axes
from odyssey_jax.rules import WARMUP_TICKS

AHEAD_TICKS = 40
JUMP_M = 5.0  # in one tick, the place to stop moves farther than this only if it is another one


def errors(drive: Drive) -> np.ndarray:
    """For each plan that the drive outlasts: its error [m], and 1 if nothing unforeseen happened."""
    assert drive.plans is not None and drive.notes is not None
    ticks = np.arange(WARMUP_TICKS, len(drive.states) - AHEAD_TICKS, SKETCH_TICKS)
    now, later = drive.states[ticks], drive.states[ticks + AHEAD_TICKS]
    went = into_axes(*(later - now)[:, :2].T, np.cos(now[:, 2]), np.sin(now[:, 2]))
    apart = np.linalg.norm(np.column_stack(went) - drive.plans[ticks // SKETCH_TICKS, -1], axis=1)
    notes = dict(zip(drive.notes.names, drive.notes.values.T, strict=True))
    during = ticks[:, None] + np.arange(AHEAD_TICKS)[None]
    same_stop = (np.abs(np.diff(notes["stop_m"][during])) < JUMP_M).all(axis=1)
    return np.column_stack([apart, same_stop & (np.ptp(notes["speed_policy"][during], axis=1) == 0)])


def main(scenes: Path | None = None) -> None:
    """Print the mean and the median.

    Args:
        scenes: A file or a folder. The default is the bundled scenes.
    """
    results = oj.evaluate("expert", scenes, traffic="nr")
    driven = results.runs.query("status == 'complete'").scene
    apart, foreseen = np.vstack([errors(results._reader.drive((scene, "nr"))) for scene in driven]).T
    for name, found in {"all": apart, "nothing unforeseen": apart[foreseen > 0]}.items():
        print(f"{name}: {len(found)} plans, mean {found.mean():.2f} m, median {np.median(found):.2f} m")


if __name__ == "__main__":
    tyro.cli(main)
