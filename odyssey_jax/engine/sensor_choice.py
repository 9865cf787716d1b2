"""Which sensor a run gets. The benchmark's own agents get the benchmark's cameras, or the run stops.

Source: Odyssey (arXiv 2610.06469). Its planners see a scene's reconstruction, refined by Fixer, after one
pass through JPEG. Their scores on any other images say nothing about them, so those must be asked for.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from odyssey_jax.engine.sensor import Sensor, default_sensor
from odyssey_jax.errors import InputError

SCENES_ROOT = "ODYSSEY_SCENES_ROOT"  # the release's variable for the download


@dataclass(frozen=True, kw_only=True)
class Rendering:
    """What a user has asked of the default sensor. The planner decides the rest."""

    gaussians: Path | None = None
    fixer: str | None = None
    jpeg: bool = False
    schematic: bool = False
    look_seed: int | None = None

    def __post_init__(self) -> None:
        if self.schematic and self.gaussians is not None:
            raise InputError("--schematic draws no reconstruction, so it does not go with --gaussians")
        if self.look_seed is not None and self.gaussians is not None:
            raise InputError("--look-seed varies schematic scenes, so it does not go with --gaussians")
        object.__setattr__(self, "gaussians", self.gaussians and self.gaussians.absolute())
        object.__setattr__(self, "fixer", self.fixer and refiner_file(self.fixer))


def refiner_file(choice: str) -> str:
    """FILE or BACKEND:FILE as BACKEND:ABSOLUTE_PATH, for workers in other folders. Other choices stay."""
    if not (match := re.fullmatch(r"(?is)(?:([a-z]{2,}):)?(.+\.safetensors)", choice)):
        return choice
    return f"{match[1] or 'torch'}:{Path(match[2]).expanduser().absolute()}"


def sensor_for(planner: Any, wanted: Sensor | Rendering | None) -> Sensor | None:
    """The given sensor or the default one, if the planner has the input "cameras"."""
    wanted = Rendering() if wanted is None else wanted
    if "cameras" not in planner.inputs:
        if wanted != Rendering():
            raise InputError("there is nothing to render: the planner's inputs do not include 'cameras'")
        return None
    if not isinstance(wanted, Rendering):
        return wanted
    if getattr(planner, "_benchmark_cameras", False):
        return _benchmark_sensor(wanted, gaussians_for(planner, wanted))
    return default_sensor(
        gaussians=wanted.gaussians, fixer=wanted.fixer or "auto", jpeg=wanted.jpeg, look_seed=wanted.look_seed
    )


def gaussians_for(planner: Any, wanted: Rendering) -> Path | None:
    """The reconstructions that the default sensor draws."""
    if wanted.gaussians or wanted.schematic or not getattr(planner, "_benchmark_cameras", False):
        return wanted.gaussians
    return Path(root).expanduser().absolute() if (root := os.environ.get(SCENES_ROOT)) else None


def _benchmark_sensor(wanted: Rendering, gaussians: Path | None) -> Sensor:
    if not (gaussians or wanted.schematic):
        raise InputError(
            "this agent gets the benchmark's cameras, which draw the scenes' reconstructions. Download them "
            "with `hf download ADRLAB/odyssey-scenes --repo-type dataset --local-dir FOLDER`, and give "
            f"--gaussians FOLDER or set {SCENES_ROOT}. For a run that is not the benchmark's, "
            "give --schematic, or in Python a `sensor`."
        )
    sensor = default_sensor(
        gaussians=gaussians, fixer=wanted.fixer or "auto", jpeg=True, look_seed=wanted.look_seed
    )
    if not (wanted.schematic or wanted.fixer not in (None, "auto") or sensor.settings()["benchmark_fixer"]):
        raise InputError(
            "this agent gets the benchmark's cameras, whose images pass through the benchmark's Fixer. "
            "Install its weights with `odyssey fixer`. For a run that is not the benchmark's, give "
            "--fixer off, or --fixer torch for other weights, or in Python a `sensor`."
        )
    return sensor
