"""Whether braking avoids a variant of a hazard. It is worked out on the host, without driving the variant.

Until its trigger a scripted actor changes nothing, and after it, it moves in closed form. So the planner's
drive without the hazard, its `Approach`, gives each variant's whole motion. The reference driver follows that
drive, and brakes to a stop a reaction time after the latest of three moments: the actor begins its manoeuvre,
it comes out from behind a parked actor, and the collision is `NOTICE_S` away. Like the planner, it
cannot brake during the warm-up.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from odyssey_jax.rules import DT, EGO_LENGTH_M, EGO_WIDTH_M, WARMUP_TICKS
from odyssey_jax.scene.script import NEVER_S, Motion, Parameters, motion, on_path, trigger_margin
from odyssey_jax.scene.types import ActorKind
from odyssey_jax.world.scripts import Scripts

NOTICE_S, REACTION_S, BRAKING_MPS2 = 3.0, 0.75, 6.0
MARGIN_M = 0.3  # that the reference driver must keep
SWERVE_MPS2, SWERVE_RADIUS_M = 4.0, 5.0  # of a vehicle that moves sideways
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
        return first_true(self.margins(variants) <= slack_m)


class _Box(NamedTuple):
    """Any number of them."""

    centre: Any  # these two are complex
    axis: Any
    length: Any
    width: Any


class Encounters:
    """Some variants on each tick of a part of an approach, which begins at the tick `first`.

    `heedless` is the ego as it drives without the actor, and `touch` the tick on which it touches the actor,
    or else is nearest. `heedless_m` is its least gap, and `reference_m` that of the reference driver, who
    brakes only if the heedless one comes within the margin. Ticks count from `first`.
    """

    def __init__(
        self, approach: Approach, first: int, scripts: Scripts, slot: int, variants: Variants
    ) -> None:
        self.approach, self._given = approach, Parameters(*variants.T[..., None])
        self._waits, self._kind = scripts.waits[slot], scripts.kind[slot]
        self._handover = max(WARMUP_TICKS - first, 0)  # no driver can brake before it has the wheel
        self.ticks = ticks = np.arange(len(approach.x), dtype=np.float32)
        self.trigger = trigger = _trigger(approach.margins(variants))[:, None]
        speed = np.interp(trigger, ticks, approach.speed).astype(np.float32)
        self._motion, self.actor = _actor(
            scripts, slot, self._given, DT * np.maximum(ticks - trigger, 0), speed
        )
        self.counts = (self._waits | (ticks >= trigger)) & (ticks >= self._handover)
        self._parked = list(_parked(scripts, slot))
        centre, axis = approach.x + 1j * approach.y, np.exp(1j * approach.heading)
        self.heedless = _Box(
            centre.astype(np.complex64), axis.astype(np.complex64), EGO_LENGTH_M, EGO_WIDTH_M
        )
        self.driven_m = np.cumsum(np.abs(np.diff(centre, prepend=centre[0])))
        gaps = self._gaps(self.heedless)
        self.heedless_m = gaps.min(axis=1)
        self.touch = np.where(self.heedless_m <= 0, first_true(gaps <= 0), gaps.argmin(axis=1))
        self.reference_m = np.where(self.heedless_m > MARGIN_M, self.heedless_m, self._reference_m())

    def least_gap(self, tick: Any, decel_mps2: float) -> Float[np.ndarray, " variants"]:
        """To a driver who follows the approach, and brakes to a stop from a tick of each variant on."""
        driven, tick = self.driven_m, np.clip(tick, self._handover, self.ticks[-1]).astype(int)[:, None]
        speed = self.approach.speed[tick]
        time_s = np.clip(DT * (self.ticks - tick), 0, speed / decel_mps2)
        arcs = np.minimum(driven, driven[tick] + speed * time_s - decel_mps2 * time_s**2 / 2)
        centre, axis = (np.interp(arcs, driven, part).astype(np.complex64) for part in self.heedless[:2])
        return self._gaps(self.heedless._replace(centre=centre, axis=axis)).min(axis=1)

    def plausible(self) -> Bool[np.ndarray, " variants"]:
        """Whether it swerves no harder than a vehicle can, and passes through no parked scripted actor."""
        arc, speed, _, slope = np.broadcast_arrays(*self._motion)
        bend = np.abs(np.diff(np.arctan(slope))) / np.maximum(np.diff(arc), 0.01)
        sharp = (bend * SWERVE_RADIUS_M > 1) | (bend * speed[:, 1:] ** 2 > SWERVE_MPS2)
        flawed = sharp.any(axis=1) & (self._kind == ActorKind.VEHICLE)
        for parked in self._parked:
            flawed |= np.any(self.counts & (_gap(self.actor, parked) < 0), axis=1)
        return ~flawed

    def _gaps(self, ego: _Box) -> Float[np.ndarray, "variants ticks"]:
        return np.where(self.counts, _gap(ego, self.actor), np.inf)

    def _reference_m(self) -> Float[np.ndarray, " variants"]:
        """The reference driver's least gap, if it brakes."""
        given, touch = self._given, self.touch[:, None]
        begins_s = np.minimum(given.brake_s, np.where(given.shift_m != 0, given.shift_s, NEVER_S))
        begins_s = np.where((begins_s < NEVER_S) & (not self._waits), begins_s, 0)
        noticed = np.ceil(np.maximum(self.trigger + begins_s / DT, touch - NOTICE_S / DT))[:, 0]
        hidden = self._is_hidden() & (self.ticks <= touch)
        seen = np.maximum(noticed, np.max(hidden * (self.ticks + 1), axis=1))
        return self.least_gap(seen + np.ceil(REACTION_S / DT), BRAKING_MPS2)

    def _is_hidden(self) -> Bool[np.ndarray, "variants ticks"]:
        """Whether the line of sight crosses a parked scripted actor."""
        eye, target = self.heedless.centre, self.actor.centre
        hidden = np.zeros(target.shape, bool)
        for parked in self._parked:
            length = np.maximum(np.abs(target - eye), 1e-6)
            hidden |= _gap(_Box((eye + target) / 2, (target - eye) / length, length, 0.0), parked) <= 0
        return hidden


def encounters(approach: Approach, scripts: Scripts, slot: int, variants: Variants) -> Iterator[Encounters]:
    """Of the actor in one slot, for a few variants at a time. `scripts` are on the host."""
    first = max(min(approach.trigger_ticks(variants).min() - 1, len(approach.x) - 1), 0)
    approach = Approach(*(column[first:] for column in approach))
    scripts = scripts.replace(steps=np.asarray(scripts.steps, np.float32))
    count = max(_AT_ONCE // len(approach.x), 1)
    for part in np.split(variants.astype(np.float32), range(count, len(variants), count)):
        yield Encounters(approach, first, scripts, slot, part)


def avoidable(
    approach: Approach, scripts: Scripts, slot: int, variants: Variants
) -> Bool[np.ndarray, " variants"]:
    """Whether the reference driver stays clear of each, up to the end of the approach."""
    return np.hstack([part.reference_m for part in encounters(approach, scripts, slot, variants)]) > MARGIN_M


def first_true(flags: Bool[np.ndarray, "variants ticks"]) -> Int[np.ndarray, " variants"]:
    """The tick, or else the number of ticks."""
    return np.where(flags.any(axis=1), flags.argmax(axis=1), flags.shape[1])


def _trigger(margins: Float[np.ndarray, "variants ticks"]) -> Float[np.ndarray, " variants"]:
    """In ticks, and between two of them, as in `traffic/scripted.py`."""
    tick, rows = first_true(margins <= 0), np.arange(len(margins))
    now, before = (margins[rows, np.clip(at, 0, margins.shape[1] - 1)] for at in (tick, tick - 1))
    crossed = (now <= 0) & (before > 0)
    return (
        tick - np.where(crossed, now, 0) / np.subtract(now, before, out=np.ones_like(now), where=crossed)
    ).astype(np.float32)


def _actor(
    scripts: Scripts, slot: int, given: Parameters, time_s: Any, ego_speed: Any
) -> tuple[Motion, _Box]:
    count, step_m = int(scripts.step_count[slot]), float(scripts.step_m[slot])
    waits, start_m = scripts.waits[slot], float(scripts.start_m[slot])
    now = motion(given, waits, start_m, count * step_m, time_s, ego_speed, np)
    flat = type(now)(*map(np.ravel, now))
    x, y, heading, *_ = on_path(flat, scripts.steps, scripts.first_step[slot], count, step_m, np)
    centre, axis = (
        np.reshape(z, np.shape(now.arc)) for z in (x + 1j * y, np.cos(heading) + 1j * np.sin(heading))
    )
    return now, _Box(centre, axis, *scripts.size[:, slot].tolist())


def _parked(scripts: Scripts, slot: int) -> Iterator[_Box]:
    """The other scripted actors that stand throughout."""
    own, zero = Parameters(*scripts.parameters), np.float32(0)
    for other in np.flatnonzero(scripts.waits & (own.speed_mps == 0) & (own.speed_share == 0)).tolist():
        if other != slot:
            given = Parameters(*scripts.parameters[:, other].astype(np.float32))
            yield _actor(scripts, other, given, zero, zero)[1]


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
