"""`rollout_trajectory.npz`: a run of the official benchmark, and the result row that lies beside it."""

import csv
import dataclasses
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from jaxtyping import Float, Integer

from odyssey_jax.errors import InputError
from odyssey_jax.rules import DT, REAR_AXLE_TO_CENTER_M, WARMUP_TICKS
from odyssey_jax.scene.types import Light, Scene, Track
from odyssey_jax.scene.validation import validate
from odyssey_jax.sources.odyssey.pickles import load_arrays
from odyssey_jax.sources.odyssey.pinned import Json, pinned_scene
from odyssey_jax.sources.odyssey.release import CLONE, TIMETABLE_ROWS, Release
from odyssey_jax.sources.odyssey.scenario import KINDS

_ARRAYS = (
    "scene",
    "driving_inputs_json",
    "ds_states",
    "ds_sim_steps",
    "route_roadblock_ids",
    "expert_heading",
    "agent_source_mode",
)
_OLD_REASONS = {
    "gt_reached": "destination_arrival",
    "budget_exhausted": "time_limit",
    "sd_route_departed": "route_deviation",
    "log_exhausted": "log_end",
}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Rollout:
    """Frame `i` is tick `WARMUP_TICKS + i`. Positions are in UTM."""

    scene: Scene
    traffic: str  # "nr" or "r"
    term_reason: str
    ego: Float[np.ndarray, "frames 6"]  # the rear axle's x, y, heading, speed, acceleration and yaw rate
    actors: tuple[Track, ...]  # their `rows` are frames
    lights: Integer[np.ndarray, "frames signals"]  # the `Light` that is scored, for each of `scene.signals`
    official: Mapping[str, str] | None  # the release's result row
    warnings: tuple[str, ...]

    @property
    def steps(self) -> int:
        """The last tick."""
        return WARMUP_TICKS + len(self.ego) - 1


def read_rollout(path: Path, *, release: Release | None = None) -> Rollout:
    """A run with a signal timetable needs `release`, for its list of scored signals."""
    official = _official_row(path.parent)
    try:
        return _rollout(load_arrays(path, _ARRAYS), official, release)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, shapely.errors.ShapelyError) as error:
        cause = f"it has no field {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged, or is not an official rollout ({cause})") from error


def _rollout(arrays: Mapping[str, np.ndarray], official: Json | None, release: Release | None) -> Rollout:
    if "scene" in arrays and "driving_inputs_json" not in arrays:
        raise InputError("the release stored no scoring inputs for this run; see its scoring_error")
    inputs = json.loads(str(arrays["driving_inputs_json"]))
    ego, warnings = _ego(arrays, inputs), []
    if not all((inputs.get("rules") or {}).get(rule) for rule in ("tl_set", "lane")):
        warnings.append("the run was not scored under the benchmark's rules for P_TL and P_PLC; here it is")
    scene, lights = pinned_scene(arrays, inputs, warnings), inputs.get("tlc") or {}
    if "signal_patched" in lights:
        if release is None:
            raise InputError(f"only the release knows which signals of {scene.name} are scored: {CLONE}")
        scored = tuple(id_ for id_ in release.scored_signals(scene.name) if id_ in scene.route.roadblocks)
        scene = dataclasses.replace(scene, route=dataclasses.replace(scene.route, scored_signals=scored))
    validate(scene)
    reactive = official["react"] == "r" if official else "idm" in arrays.get("agent_source_mode", ())
    return Rollout(
        scene=scene,
        traffic="r" if reactive else "nr",
        term_reason=_OLD_REASONS.get(inputs["term_reason"], inputs["term_reason"]),
        ego=ego,
        actors=_actors(inputs["actors"]),
        lights=_lights(lights, len(ego)) if scene.route.scored_signals else _dark(scene, len(ego)),
        official=official,
        warnings=tuple(warnings),
    )


def _ego(arrays: Mapping[str, np.ndarray], inputs: Json) -> np.ndarray:
    states = np.asarray(arrays["ds_states"], np.float64)
    ticks = WARMUP_TICKS + np.arange(len(inputs["actors"]))
    if not np.isclose(inputs["sim_dt"], DT) or not np.array_equal(arrays["ds_sim_steps"], ticks):
        raise InputError(f"its frames are not the benchmark's: one each {DT} s from step {WARMUP_TICKS}")
    if len(states) != len(ticks) or not np.isfinite(states).all():
        raise InputError("ds_states must hold one finite state for each step")
    x, y, heading, forward, sideways, accel = states[:, :6].T
    # The release stores the velocity of the centre, with the sign of its sideways part reversed.
    return np.column_stack([x, y, heading, forward, accel, -sideways / REAR_AXLE_TO_CENTER_M])


def _actors(frames: Sequence[Sequence[Sequence[Any]]]) -> tuple[Track, ...]:
    seen = defaultdict(list)
    for frame, boxes in enumerate(frames):
        for token, kind, *values in boxes:
            seen[str(token), kind].append((frame, *values))
    tracks = []
    for (token, kind), entries in seen.items():
        frame, xy, heading, size, velocity = np.split(np.array(entries, np.float64), [1, 3, 4, 7], axis=1)
        rows = frame[:, 0].astype(np.int64)
        tracks.append(
            Track(
                id=token,
                kind=KINDS[kind],
                rows=rows,
                xy=xy,
                heading=heading[:, 0],
                velocity=velocity,
                size=size,
            )
        )
    return tuple(tracks)


def _lights(stored: Json, frames: int) -> np.ndarray:
    """The timetable and the source-signal rule are in these states already."""

    def table(key: str) -> np.ndarray:
        return np.array(stored[key], np.int64).reshape(frames, len(stored["connector_ids"]))

    colours = np.array([Light.__members__.get(name, Light.UNKNOWN) for name in stored["signal_code_table"]])
    row = table("signal_source_rows") // (stored.get("scene_frame_stride") or 1)
    logged = (row >= 0) & (row < TIMETABLE_ROWS) & (table("signal_held") == 0)
    return np.where(logged, colours[table("signal_states")], Light.UNKNOWN).astype(np.int8)


def _dark(scene: Scene, frames: int) -> np.ndarray:
    return np.full((frames, len(scene.signals)), Light.UNKNOWN, np.int8)


def _official_row(folder: Path) -> Json | None:
    """The one row of the one `routeds_NR.csv` or `routeds_R.csv` in the rollout's folder."""
    paths = [path for mode in ("NR", "R") if (path := folder / f"routeds_{mode}.csv").is_file()]
    if len(paths) > 1:
        raise InputError(f"{folder} has result rows for both traffic modes; keep the rollout's own")
    if not paths:
        return None
    try:
        with paths[0].open(encoding="utf-8-sig", newline="") as stream:
            (row,) = (row for row in csv.DictReader(stream, restval="") if any(row.values()))
        return {key: row[key] for key in ("scene", "react", "RouteDS")} | row
    except (ValueError, KeyError, csv.Error) as error:
        raise InputError(
            f"{paths[0]} is not as the release wrote it: UTF-8 text with commas, a header and one row"
        ) from error
