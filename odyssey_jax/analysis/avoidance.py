"""Whether braking avoids a variant of a hazard. It is worked out on the host, without driving the variant.

Until its trigger a scripted actor changes nothing, and after it, it moves in closed form. So the planner's
drive without the hazard, its `Approach`, gives each variant's whole motion. The reference driver follows that
drive, and brakes to a stop a reaction time after the latest of three moments: the actor begins its manoeuvre,
it comes out from behind a parked actor, and the collision is `NOTICE_S` away.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from odyssey_jax.rules import DT, EGO_LENGTH_M, EGO_WIDTH_M, WARMUP_TICKS
from odyssey_jax.scene.script import NEVER_S, Parameters, motion, on_path, trigger_margin
from odyssey_jax.world.scripts import Scripts

NOTICE_S, REACTION_S, BRAKING_MPS2 = 3.0, 0.75, 6.0
MARGIN_M = 0.3  # that the reference driver must keep
_AT_ONCE = 16_384  # variants times ticks, which then stay in the processor's cache

Variants = Float[np.ndarray, "variants 14"]  # the fields of `Parameters`


class Approach(NamedTuple):
    """The planner's drive from tick 0 when one scripted actor is never triggered, in the World's frame."""

    x: Float[np.ndarray, " ticks"]  # of the ego's centre
    y: Float[np.ndarray, " ticks"]
    heading: Float[np.ndarray, " ticks"]
    speed: Float[np.ndarray, " ticks"]
    ahead_m: Float[np.ndarray, " ticks"]  # to the meeting place
    held: Bool[np.ndarray, " ticks"]  # whether a red light holds the trigger

    def margins(self, variants: Variants) -> Float[np.ndarray, "variants ticks"]:
        """The `trigger_margin`, or infinity while the trigger is held."""
        margin = trigger_margin(Parameters(*variants.T[..., None]), self.ahead_m, self.speed, np)
        return np.where(self.held, np.inf, margin)

    def trigger_ticks(self, variants: Variants, slack_m: float = 0.0) -> Int[np.ndarray, " variants"]:
        """The first tick on which each is within some slack of its trigger, or else the number of ticks."""
        return _first(self.margins(variants) <= slack_m)


class Forecast(NamedTuple):
    """The least gaps between each variant's actor and two drivers [m]. A touch is 0 or less."""

    heedless_m: Float[np.ndarray, " variants"]  # who drives as if the actor were not there
    reference_m: Float[np.ndarray, " variants"]  # who brakes, if the heedless one comes within the margin

    @property
    def avoidable(self) -> Bool[np.ndarray, " variants"]:
        """Whether the reference driver stays clear."""
        return self.reference_m > MARGIN_M


class _Box(NamedTuple):
    centre: Any  # these two are complex
    axis: Any
    length: Any
    width: Any


def forecast(approach: Approach, scripts: Scripts, slot: int, variants: Variants) -> Forecast:
    """Of the actor in one slot, up to the end of the approach. `scripts` are on the host."""
    first = max(min(approach.trigger_ticks(variants).min() - 1, len(approach.x) - 1), 0)
    approach = Approach(*(column[first:] for column in approach))
    scripts = scripts.replace(steps=np.asarray(scripts.steps, np.float32))
    drives, count = _drives(approach), max(_AT_ONCE // len(approach.x), 1)
    parts = np.split(variants.astype(np.float32), range(count, len(variants), count))
    return Forecast(*np.hstack([_gaps(approach, drives, first, scripts, slot, part) for part in parts]))


def _gaps(
    approach: Approach, drives: _Box, first: int, scripts: Scripts, slot: int, variants: Variants
) -> Float[np.ndarray, "2 variants"]:
    """Ticks count from the one on which this part of the approach begins, which is `first`."""
    ticks, given = np.arange(len(approach.x), dtype=np.float32), Parameters(*variants.T[..., None])
    trigger = _trigger(approach.margins(variants))[:, None]
    speed = np.interp(trigger, ticks, approach.speed).astype(np.float32)
    actor = _actor(scripts, slot, given, DT * np.maximum(ticks - trigger, 0), speed)
    counts = (scripts.waits[slot] | (ticks >= trigger)) & (first + ticks >= WARMUP_TICKS)

    def gaps(braking: Any) -> Float[np.ndarray, "variants ticks"]:
        ego = drives._replace(centre=drives.centre[braking], axis=drives.axis[braking])
        return np.where(counts, _gap(ego, actor), np.inf)

    heedless = gaps(-1)
    touch = np.where(heedless.min(axis=1) <= 0, _first(heedless <= 0), heedless.argmin(axis=1))
    begins_s = np.where(given.brake_s < NEVER_S, given.brake_s, given.shift_s * (given.shift_m != 0))
    noticed = np.ceil(np.maximum(trigger + begins_s / DT, touch[:, None] - NOTICE_S / DT))
    hidden = _is_hidden(scripts, slot, drives.centre[-1], actor.centre) & (ticks <= touch[:, None])
    seen = np.maximum(noticed[:, 0], np.max(hidden * (ticks + 1), axis=1))
    braking = np.minimum(seen + np.ceil(REACTION_S / DT), ticks[-1]).astype(int)
    least = heedless.min(axis=1)
    return np.array([least, np.where(least > MARGIN_M, least, gaps(braking).min(axis=1))])


def _first(flags: Bool[np.ndarray, "variants ticks"]) -> Int[np.ndarray, " variants"]:
    return np.where(flags.any(axis=1), flags.argmax(axis=1), flags.shape[1])


def _trigger(margins: Float[np.ndarray, "variants ticks"]) -> Float[np.ndarray, " variants"]:
    """In ticks, and between two of them, as in `traffic/scripted.py`."""
    tick, rows = _first(margins <= 0), np.arange(len(margins))
    now, before = (margins[rows, np.clip(at, 0, margins.shape[1] - 1)] for at in (tick, tick - 1))
    crossed = (now <= 0) & (before > 0)
    return (
        tick - np.where(crossed, now, 0) / np.subtract(now, before, out=np.ones_like(now), where=crossed)
    ).astype(np.float32)


def _drives(approach: Approach) -> _Box:
    """The ego on each tick (columns), if it brakes from each tick on (rows). The last row never brakes."""
    centre, ticks = approach.x + 1j * approach.y, np.arange(len(approach.x))
    driven, speed = np.cumsum(np.abs(np.diff(centre, prepend=centre[0]))), approach.speed[:, None]
    time_s = np.clip(DT * (ticks - ticks[:, None]), 0, speed / BRAKING_MPS2)
    arcs = np.minimum(driven, driven[:, None] + speed * time_s - BRAKING_MPS2 * time_s**2 / 2)
    axis = np.interp(arcs, driven, np.exp(1j * approach.heading)).astype(np.complex64)
    return _Box(np.interp(arcs, driven, centre).astype(np.complex64), axis, EGO_LENGTH_M, EGO_WIDTH_M)


def _actor(scripts: Scripts, slot: int, given: Parameters, time_s: Any, ego_speed: Any) -> _Box:
    count, step_m = int(scripts.step_count[slot]), float(scripts.step_m[slot])
    waits, start_m = scripts.waits[slot], float(scripts.start_m[slot])
    now = motion(given, waits, start_m, count * step_m, time_s, ego_speed, np)
    flat = type(now)(*map(np.ravel, now))
    x, y, heading, *_ = on_path(flat, scripts.steps, scripts.first_step[slot], count, step_m, np)
    centre, axis = (
        np.reshape(z, np.shape(now.arc)) for z in (x + 1j * y, np.cos(heading) + 1j * np.sin(heading))
    )
    return _Box(centre, axis, *scripts.size[:, slot].tolist())


def _is_hidden(scripts: Scripts, slot: int, eye: Any, target: Any) -> Bool[np.ndarray, "variants ticks"]:
    """Whether the line of sight crosses another scripted actor that stands there throughout."""
    own, hidden = Parameters(*scripts.parameters), np.zeros(target.shape, bool)
    for other in np.flatnonzero(scripts.waits & (own.speed_mps == 0) & (own.speed_share == 0)).tolist():
        if other != slot:
            parked = _actor(
                scripts,
                other,
                Parameters(*scripts.parameters[:, other].astype(np.float32)),
                np.float32(0),
                np.float32(0),
            )
            length = np.maximum(np.abs(target - eye), 1e-6)
            hidden |= _gap(_Box((eye + target) / 2, (target - eye) / length, length, 0.0), parked) <= 0
    return hidden


def _gap(a: _Box, b: _Box) -> Float[np.ndarray, "..."]:
    """`rounded_separation`, in NumPy."""
    turn = b.axis * np.conj(a.axis)
    cos, sin = np.abs(turn.real), np.abs(turn.imag)

    def on_axes(a: _Box, b: _Box) -> Float[np.ndarray, "..."]:
        offset = (b.centre - a.centre) * np.conj(a.axis)
        ahead = np.abs(offset.real) - (a.length + b.length * cos + b.width * sin) / 2
        aside = np.abs(offset.imag) - (a.width + b.length * sin + b.width * cos) / 2
        return np.where((ahead > 0) & (aside > 0), np.sqrt(ahead**2 + aside**2), np.maximum(ahead, aside))

    return np.maximum(on_axes(a, b), on_axes(b, a))
