"""How each hazard went. This adds no factor: a collision with one is charged like any other.

The speed of impact is NeuroNCAP's: the magnitude of the relative velocity as the boxes first touch.
"""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from odyssey_jax.geometry.boxes import rounded_separation
from odyssey_jax.geometry.frames import norm
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.rules import DT, REAR_AXLE_TO_CENTER_M, WARMUP_TICKS
from odyssey_jax.scene.script import NEVER_S
from odyssey_jax.scoring.collisions import Collisions
from odyssey_jax.scoring.rule import Event, Finding
from odyssey_jax.world.interfaces import Moment
from odyssey_jax.world.legend import Legend
from odyssey_jax.world.scripts import ScriptState
from odyssey_jax.world.state import Trace

HAZARD = "hazard"  # the rule of its events, whose detail is the hazard's name and one of the outcomes
COLLISION, CONTACT, AVOIDED, NOT_PASSED, NOT_REACHED = OUTCOMES = (
    "collision",
    "contact",
    "avoided",
    "not passed",
    "not reached",
)


def encountered(state: ScriptState | None, now: Moment) -> ScriptState | None:
    """With this tick's clearances, and the speeds of impact of the contacts that begin."""
    if state is None or now.scripted is None:
        return state
    ego, box, actors = now.ego, now.ego.box, now.scripted
    gap = jnp.where(actors.present & (now.tick >= WARMUP_TICKS), rounded_separation(box, actors.box), FAR)
    sideways = REAR_AXLE_TO_CENTER_M * ego.yaw_rate
    vx, vy = ego.speed * box.cos - sideways * box.sin, ego.speed * box.sin + sideways * box.cos
    nearer = (gap < state.clearance_m) & (state.clearance_m > 0)
    return state.replace(
        clearance_m=jnp.minimum(gap, state.clearance_m),
        nearest_tick=jnp.where(nearer, now.tick, state.nearest_tick),
        impact_mps=jnp.where(nearer, norm(actors.vx - vx, actors.vy - vy), state.impact_mps),
    )


def hazard_events(legend: Legend, trace: Trace) -> Iterator[Event]:
    """One for each hazard, as it begins. It measures the speed of impact, or else the least clearance."""
    if (state := trace.scripts) is None:
        return
    for slot, (track, hazard, meet_m) in enumerate(legend.scripts):
        if hazard:
            outcome, measured, unit, what = _outcome(trace, state, slot, track, meet_m)
            tick = min(math.ceil(float(state.started_s[slot]) / DT - 1e-3), int(trace.steps))
            finding = Finding(measured, None, f"{hazard[0].upper()}{hazard[1:].replace('-', ' ')}: {what}")
            yield Event(
                HAZARD, tick, legend.track(track), f"{hazard}, {outcome}", measured or 0, unit, 1, finding
            )


def _outcome(
    trace: Trace, state: ScriptState, slot: int, track: int, meet_m: float
) -> tuple[str, float | None, str, str]:
    """One of `OUTCOMES`, what was measured, its unit, and the same in words."""
    clearance_m, when = float(state.clearance_m[slot]), f"at {int(state.nearest_tick[slot]) * DT:.1f} s"
    if clearance_m <= 0:
        contacts, impact_mps = trace.tally.parts[Collisions].contacts, float(state.impact_mps[slot])
        scored = contacts.actor == track
        charged = np.any(contacts.charged & scored)
        blame = "The ego is not at fault" if np.any(scored) else "Only road users are charged"
        what = f"an impact of {impact_mps:.1f} m/s {when}. {'The ego is at fault' if charged else blame}."
        return COLLISION if charged else CONTACT, impact_mps, "m/s", what
    if state.started_s[slot] == NEVER_S or clearance_m >= FAR:
        return NOT_REACHED, None, "m", "the episode ended before it began."
    if state.ego_m < meet_m:
        return NOT_PASSED, clearance_m, "m", f"the ego kept {clearance_m:.1f} m clear, but never got past it."
    return AVOIDED, clearance_m, "m", f"avoided by {clearance_m:.1f} m, {when}."
