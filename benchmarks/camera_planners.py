"""The small camera planners, with the route and with commands: `python -m benchmarks.camera_planners SCENES`.

It prints the table of docs/camera-planners.md. Each interval is the 95% bootstrap interval over the scenes.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tyro

import odyssey_jax as oj
from odyssey_jax.campaign.results import counted
from odyssey_jax.report.comparison import interval
from render_bridge import SplatSensor

PLANNERS = "ltf-command", "ltf", "diffusion-drive"
MEANS = "SDC", "RC", "P_col", "P_off", "P_TL", "P_PLC"


class Black(SplatSensor):
    """The cameras' true calibration, and black images."""

    _first: oj.Images | None = None  # schematic scenes share one rig

    def render(self, frames: Sequence[oj.Frame | None], cameras: oj.Cameras) -> oj.Images:
        self._first = self._first or super().render([next(filter(None, frames))], cameras)
        images, *calibration = (np.repeat(part.cpu().numpy(), len(frames), axis=0) for part in self._first)
        return oj.Images(np.zeros_like(images), *calibration)


def with_interval(values: pd.Series) -> str:
    low, high = interval(values.to_numpy())
    return f"{values.mean():.1f} ({low:.0f} to {high:.0f})"


def main(
    scenes: tyro.conf.Positional[Path], planners: tuple[str, ...] = PLANNERS, out: Path | None = None
) -> None:
    """All are compared with the first planner, and the second also drives blind. `out` keeps the runs."""
    runs: dict[str, Any] = {name: (name, None) for name in planners}
    runs |= {f"{name}, black images": (name, Black()) for name in planners[1:2]}
    rows, first = {}, None
    for label, (planner, sensor) in runs.items():
        results = oj.evaluate(planner, scenes, traffic="nr", sensor=sensor, out=out and out / label)
        scores = counted(results.runs).set_index("scene")["RouteDS"]
        first = scores if first is None else first
        rows[label] = {"RouteDS": with_interval(scores), "gain": with_interval(scores - first)}
        rows[label] |= results.summary.iloc[0][list(MEANS)].astype(float).round(2).to_dict()
        print(label, rows[label], flush=True)
    print(pd.DataFrame(rows).T.to_string())


if __name__ == "__main__":
    tyro.cli(main)
