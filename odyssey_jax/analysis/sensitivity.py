"""The gradients of an episode's smooth score and of its factors, as a tidy table."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd

from odyssey_jax.analysis.settings import leaf_name, settings
from odyssey_jax.analysis.slopes import OUTPUTS, PLAN, START, EpisodeGradient, Slopes, Variables
from odyssey_jax.episode.planner import Planner
from odyssey_jax.rules import Rules
from odyssey_jax.scene.script import PARAMETERS
from odyssey_jax.scene.types import Scene

COLUMNS = "output", "parameter", "tick", "actor", "value", "gradient"
EPISODE_COLUMNS = "end", "RouteDS", *(f"smooth_{name}" if name != "surrogate" else name for name in OUTPUTS)


def sensitivities_of(
    episode: EpisodeGradient, planner: Planner, rules: Rules, scene: Scene
) -> tuple[dict, pd.DataFrame]:
    """The episode's scores by `EPISODE_COLUMNS`, and a row for each output and parameter."""
    found = {output: episode.slopes(output) for output in OUTPUTS}
    rows = [(output, *row) for output, one in found.items() for row in _rows(one, planner, rules, scene)]
    score, _, end, _ = found["surrogate"]
    values = end.name.lower(), float(score.exact.RouteDS), *(float(getattr(score, name)) for name in OUTPUTS)
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"tick": "Int64", "actor": "string"})
    return dict(zip(EPISODE_COLUMNS, values, strict=True)), table


def _rows(found: Slopes, planner: Planner, rules: Rules, scene: Scene) -> Iterator[tuple[Any, ...]]:
    gradient: Variables = found.gradient
    slopes = jax.tree.leaves(settings(gradient.planner, gradient.rules))
    for (path, value), slope in zip(jax.tree.leaves_with_path(settings(planner, rules)), slopes, strict=True):
        if slope.dtype == jax.dtypes.float0:
            continue
        if slope.ndim == 0:
            yield leaf_name(path), None, None, float(value), float(slope)
        else:
            yield (
                f"|{leaf_name(path)}|",
                None,
                None,
                float(np.linalg.norm(value)),
                float(np.linalg.norm(slope)),
            )
    for name, slope in zip(START, gradient.start.tolist(), strict=True):
        yield f"start.{name}", None, None, 0.0, slope
    for name, column in zip(PLAN, gradient.plan[: found.steps].T.tolist(), strict=True):
        yield from ((f"plan.{name}", tick, None, 0.0, slope) for tick, slope in enumerate(column))
    for track, slope in zip(scene.tracks, gradient.time_shift_s.tolist(), strict=False):
        if slope:
            yield "actor.time_shift_s", None, track.id, 0.0, slope
    if gradient.scripts is not None:
        scripted = [(track.id, track.script.parameters) for track in scene.tracks if track.script]
        for (actor, values), column in zip(scripted, gradient.scripts.T.tolist(), strict=False):
            for name, slope in zip(PARAMETERS, column, strict=True):
                if slope:
                    yield f"actor.{name}", None, actor, values[name], slope
