"""Why a score is what it is: one row for each thing that happened."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from odyssey_jax.geometry.polyline import Points, direction
from odyssey_jax.rules import DT, REAR_AXLE_TO_CENTER_M, Rules
from odyssey_jax.scene.log_infractions import LogInfraction
from odyssey_jax.scoring.hazards import hazard_events
from odyssey_jax.scoring.rule import Event, Finding
from odyssey_jax.scoring.score import RULES, Score
from odyssey_jax.world.legend import Legend
from odyssey_jax.world.state import Trace

COLUMNS = (
    "rule",
    "tick",
    "time_s",
    "x",
    "y",
    "other",
    "detail",
    "margin",
    "unit",
    "factor",
    *Finding._fields,
)
SHARED_WITH_LOG = "the recorded drive is charged here too"
LOG_ENDED = "log_ended"
_MARGINS = {  # what the margin is, for events that were stored without a `Finding`
    **dict.fromkeys(("collision", "contact"), "The boxes overlapped by"),
    **dict.fromkeys(("late_lane_change", "wrong_lane"), "The distance in a lane of the route fell short by"),
    **dict.fromkeys(("off_route", "incomplete"), "The route that was left to drive is"),
    "off_road": "The ego was off the road for",
    "red_light": "The light had been red for",
    "discomfort": "The limit was exceeded by",
}


def events(legend: Legend, trace: Trace, score: Score, rules: Rules) -> list[dict]:
    """Rows of `COLUMNS` in time order. RouteDS is 100 times the product of their factors.

    The place is the ego's centre in the scene frame. The margin is how far the rule was missed by.
    """
    found = [event for rule in RULES if rule.events for event in rule.events(legend, trace, score, rules)]
    found = [*_log_ends(legend, trace), *hazard_events(legend, trace), *found]
    found.sort(key=lambda event: (event.tick, event.overall))
    poses = np.asarray(trace.frames.ego)[: trace.steps + 1, :3].astype(float)
    centres = legend.origin + poses[:, :2] + REAR_AXLE_TO_CENTER_M * direction(poses[:, 2])
    charges = [LogInfraction(*fields) for fields in legend.log_charges]
    rows = []
    for event in found:
        rule, tick, other, detail, margin, unit, factor, (measured, limit, description), *_ = event
        if factor < 1 and any(_is_shared(event, charge, centres) for charge in charges):
            detail += f"; {SHARED_WITH_LOG}"
            description += f" {SHARED_WITH_LOG.capitalize()}."
        moment = int(tick), round(tick * DT, 1), *centres[tick].tolist()
        values = rule, *moment, other, detail, float(margin), unit, float(factor)
        rows.append(dict(zip(COLUMNS, (*values, measured, limit, description), strict=True)))
    return rows


def described(event: Mapping[str, Any]) -> Mapping[str, Any]:
    """A stored event with a `description`. One that was stored without has only its margin to tell.

    >>> described({"rule": "discomfort", "detail": "jerk", "margin": 0.62, "unit": "m/s^3"})["description"]
    'Jerk. The limit was exceeded by 0.62 m/s^3.'
    """
    if "description" in event:
        return event
    margin = f"{_MARGINS.get(event['rule'], 'The margin is')} {event['margin']:.2f} {event['unit']}"
    return {**event, "description": f"{event['detail'].replace('_', ' ').capitalize()}. {margin}."}


def _log_ends(legend: Legend, trace: Trace) -> Iterator[Event]:
    """Where a section's clock passes the end of the log: the first's, and that of the one the ego is in.

    The first section has the actors that set out with the ego, and objects vanish with them. The margin is
    how long the episode went on.
    """
    opened = np.asarray(trace.opened)[: len(legend.section_ticks)]
    for section, tick in enumerate((opened + legend.section_ticks).tolist()):
        if tick <= trace.steps and (section == 0 or not np.any(opened[section + 1 :] <= tick)):
            where = f"section {section + 1} of {len(opened)}"
            description = f"The log ran out in {where}. Its replayed actors vanish, and its signals go dark."
            after_s = round((int(trace.steps) - tick) * DT, 1)
            yield Event(LOG_ENDED, tick, "", where, after_s, "s", 1.0, Finding(None, None, description))


def _is_shared(event: Event, charge: LogInfraction, centres: Points) -> bool:
    """Whether the recorded drive is charged for the same thing at the same place."""
    rule, same_place_m = event.in_log
    if (rule, event.other) != (charge.rule, charge.other):
        return False
    distance, _ = KDTree(charge.xy).query(centres[event.tick : event.tick + event.ticks])
    return distance.min() <= same_place_m
