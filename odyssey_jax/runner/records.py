"""One episode's outcome on the host: its official result row, and its events."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from odyssey_jax.metrics.score import Score
from odyssey_jax.rules import Rules
from odyssey_jax.runner.events import Legend, events
from odyssey_jax.world.state import End, Trace

METRICS = tuple(column.name for column in dataclasses.fields(Score) if column.name != "evidence")
OFFICIAL_COLUMNS = ("scene", "react", "steps", "term_reason", *METRICS, "tl_set", "plc_rule", "scoring_error")
COLUMNS = (*OFFICIAL_COLUMNS, "status", "reason")
RULE_LABELS = {"tl_set": "tlc_timetable", "plc_rule": "plc"}
DECIMALS = 5


@dataclass(frozen=True)
class Record:
    """A row with some of `COLUMNS`, and rows of `events.COLUMNS`. All values are JSON's."""

    row: dict[str, Any]
    events: list[dict[str, Any]] = field(default_factory=list)


def failure(scene: str, react: str, status: str, reason: str, **known: Any) -> Record:
    """An episode without metrics. The planner's own failure scores 0; any other leaves RouteDS blank."""
    blame = {"RouteDS": 0.0} if status == "model_fail" else {}
    return Record({"scene": scene, "react": react, **blame, **known, "status": status, "reason": reason})


def record(scene: str, react: str, legend: Legend, trace: Trace, score: Score, rules: Rules) -> Record:
    """The record of an episode that has ended."""
    end, steps = End(int(trace.end)), int(trace.steps)
    if end == End.MODEL_FAIL:
        return failure(
            scene,
            react,
            "model_fail",
            f"the plan at tick {steps} is not finite, or absurdly large",
            steps=steps,
        )
    if end == End.OVERFLOW:
        return failure(
            scene, react, "infra_fail", "the episode overflows the largest size class", steps=steps
        )
    values = {name: getattr(score, name).item() for name in METRICS}
    row = {"scene": scene, "react": react, "steps": steps, "term_reason": end.name.lower(), **RULE_LABELS}
    row |= {name: round(value, DECIMALS) for name, value in values.items() if not math.isnan(value)}
    if "RouteDS" not in row:
        return Record(row | {"status": "unscored", "reason": "the drive begins near no road of the SD graph"})
    reason = (
        ""
        if legend.span_m
        else "the log covers less than 0.5 m of the route, so there is nothing to complete"
    )
    return Record(row | {"status": "complete", "reason": reason}, events(legend, trace, score, rules))
