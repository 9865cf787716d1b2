"""Which parameters of a scripted actor a search varies, and how far."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from odyssey_jax.editing.hazards import HAZARDS
from odyssey_jax.errors import InputError
from odyssey_jax.scene.script import AT_ONCE_M, NEVER_S, PARAMETERS, Parameters
from odyssey_jax.scene.validation import check_parameters

ASIDE_M, SOONER_S = 0.5, 0.5  # the least that an offset, and the moment of a manoeuvre, vary either way
GRIP_MPS2 = 9.0

Ranges = Mapping[str, tuple[float, float]]


def ranges_of(hazard: str, own: Parameters, given: Ranges, *, waits: bool) -> Ranges:
    """Of each parameter that the actor's trigger or motion uses. All but `given` ones hold its value."""
    ready, found = HAZARDS[hazard].ranges if hazard in HAZARDS else {}, {}
    for name in _in_use(own, waits):
        value = float(str(getattr(own, name)))  # the short decimal that was rounded to float32
        low, high = ready.get(name) or _around(name, value)
        found[name] = min(low, value), max(high, value)
    return {**found, **given}


def checked_ranges(ranges: Any) -> Ranges:
    """A user's, each with its lower end first."""
    try:
        ends = [{name: (low, high)[end] for name, (low, high) in ranges.items()} for end in (0, 1)]
    except (AttributeError, TypeError, ValueError):
        raise InputError(f'ranges are a dict such as {{"speed_mps": (1, 3)}}, not {ranges!r}') from None
    low, high = map(check_parameters, ends)
    return {name: (min(low[name], high[name]), max(low[name], high[name])) for name in ranges}


def _in_use(own: Parameters, waits: bool) -> list[str]:
    """No manoeuvre is added: an actor that never brakes does not in any variant."""
    triggered, moves = own.trigger_m < AT_ONCE_M, own.speed_mps > 0 or own.speed_share > 0
    brakes, shifts = moves and own.brake_s < NEVER_S, moves and own.shift_m != 0
    drives_on = brakes and own.stand_s < NEVER_S
    used = Parameters(
        trigger_s=triggered and own.trigger_s > 0,
        trigger_m=triggered and own.trigger_m > 0,
        speed_mps=own.speed_mps > 0,
        speed_share=own.speed_share > 0,
        arrival_s=moves and own.arrival_s > 0,
        accel_mps2=(moves and waits) or drives_on,
        brake_s=brakes,
        decel_mps2=brakes,
        stand_s=drives_on,
        left_m=True,
        shift_m=shifts,
        shift_s=shifts,
        shift_duration_s=shifts,
        return_s=shifts and own.return_s < NEVER_S,
    )
    return [name for name, is_used in used._asdict().items() if is_used]


def _around(name: str, value: float) -> tuple[float, float]:
    limits = PARAMETERS[name]
    spread = {"m": ASIDE_M if limits.low < 0 else value / 2, "s": max(value / 2, SOONER_S)}
    either_way = spread.get(limits.unit, value / 2)
    highest = GRIP_MPS2 if limits.unit == "m/s^2" else limits.high
    low, high = np.clip([value - either_way, value + either_way], limits.low, highest).round(3).tolist()
    return low, high
