"""Seven ready hazards. Their defaults put each on a collision course with an ego that keeps its speed.

Sources: Euro NCAP's test protocols for emergency braking, whose abbreviations the functions name, and the
stationary, frontal and side scenarios of NeuroNCAP (github.com/atonderski/neuro-ncap).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from odyssey_jax.editing.actors import SIZES, crossing_path, free_id, scripted
from odyssey_jax.editing.junctions import Crossing, crossings
from odyssey_jax.editing.overlaps import first_touch
from odyssey_jax.editing.places import LEFT, PULL_OVER_M, RIGHT, Beside, Places
from odyssey_jax.errors import InputError
from odyssey_jax.rules import DT, EGO_LENGTH_M, EGO_WIDTH_M, WARMUP_TICKS
from odyssey_jax.scene.script import beside_the_log, logged_trigger
from odyssey_jax.scene.types import ActorKind, Light, Scene, Track

KPH = 1 / 3.6
CAR, WALKER = SIZES[ActorKind.VEHICLE], SIZES[ActorKind.PEDESTRIAN]
PARKED_CAR = 4.418, 1.82, 1.6
RUN_UP_M = 160.0  # of path before the meeting place
SIDE_ON_COS, HEAD_ON_COS = 0.6, -0.8
MAX_ARRIVAL_S = 8.0

Values = dict[str, float]


class Request(NamedTuple):
    """Where a hazard is wanted, and the parameters that are not left to its defaults."""

    places: Places
    hazard: str
    id: str
    at_m: float
    side: int | None
    given: Values

    def vehicle(self, beside: Beside, drives_m: float, values: Values) -> Track:
        """One that begins in a lane at `at_m`, with its nearer end there if it is oncoming."""
        path = self.places.along(self.at_m, beside, RUN_UP_M * beside.oncoming, drives_m + PULL_OVER_M[-1])
        path = self.places.parked(path, drives_m, CAR, self.places.kerb)
        meet_m = self.at_m - CAR[0] / 2
        return scripted(self.id, ActorKind.VEHICLE, path, meet_m, values, waits=False, hazard=self.hazard)

    def next_lane(self, *, oncoming: bool) -> Beside:
        """The lane beside the driver's that runs this way."""
        lanes = self.places.across(self.at_m)
        for side in [self.side] if self.side else [LEFT, RIGHT]:
            if side in lanes and lanes[side].oncoming == oncoming:
                return lanes[side]
        wanted = "an oncoming lane" if oncoming else "a lane of the same direction"
        raise InputError(
            f"it needs {wanted} next to the driver's, and there is none at {self.at_m:g} m"
            + "; with left_m, such as 3.5, it comes from there instead" * (not oncoming)
        )


def cut_in(request: Request) -> list[Track]:
    """A slower car in the next lane moves in front of the ego. Neither source defines one."""
    if (left_m := request.given.get("left_m")) is None:
        left_m = request.next_lane(oncoming=False).left_m
    values = {"trigger_s": 2.0, "trigger_m": 6.0, "speed_mps": 2.0, "speed_share": 0.5}
    values |= {"left_m": left_m, "shift_m": -left_m, "shift_s": 0.8, "shift_duration_s": 2.5}
    return [request.vehicle(request.places.lane(request.at_m, 0), 50.0, values | request.given)]


def braking_leader(request: Request) -> list[Track]:
    """CCRb: a car ahead, at the ego's speed, brakes to a stop. There, it is 12 or 40 m ahead at 50 km/h."""
    values = {"trigger_s": 1.5, "trigger_m": 8.0, "speed_mps": 3.0, "speed_share": 1.0}
    values |= {"brake_s": 2.0, "decel_mps2": 6.0, "stand_s": 3.0}
    return [request.vehicle(request.places.lane(request.at_m, 0), 70.0, values | request.given)]


def stalled_vehicle(request: Request) -> list[Track]:
    """CCRs, and NeuroNCAP's stationary scenario. It appears late, so that little traffic queues behind it."""
    values = {"trigger_m": 8.0 if "trigger_s" in request.given else 80.0}
    return [request.vehicle(request.places.lane(request.at_m, 0), 70.0, values | request.given)]


def jaywalker(request: Request) -> list[Track]:
    """CPNCO-50, with an adult and one parked car.

    That car's side is 1 m from the ego's, and its front is 1 m from the walker. The walker starts 4 m
    from the ego's way, gets up to 5 km/h within 1 m, and meets the middle of the ego's front.
    """
    places, at_m, side = request.places, request.at_m, request.side or request.places.kerb
    lanes = places.across(at_m)
    outer = lanes[side * max(side * number for number in lanes)]
    outer_m = max(side * outer.left_m, 0)  # the driver may be further out than the middle of that lane
    values = {"speed_mps": 5 * KPH} | request.given
    speed = max(values["speed_mps"], 0.1)
    values = {"accel_mps2": float(np.clip(speed**2 / 2, 0.1, 20)), "trigger_m": 2.0} | values
    values = {"trigger_s": min((outer_m + 4) / speed + speed / (2 * values["accel_mps2"]), 60.0)} | values
    path, meet_m = crossing_path(places, at_m, side * (outer_m + 4), -side, WALKER), at_m - WALKER[1] / 2
    walker = scripted(
        request.id, ActorKind.PEDESTRIAN, path, meet_m, values, waits=True, hazard=request.hazard
    )

    car_m, aside_m = meet_m - 1 - PARKED_CAR[0] / 2, side * (outer_m + 1 + (EGO_WIDTH_M + PARKED_CAR[1]) / 2)
    path = places.along(car_m, places.lane(at_m, 0), 0, 1).aside(aside_m)
    id_ = free_id(places.scene, f"{request.id}-parked-car")
    tracks = [scripted(id_, ActorKind.VEHICLE, path, car_m, {}, size=PARKED_CAR, waits=True), walker]
    if any(first_touch(places.scene, _standing(places.scene, track)) is not None for track in tracks):
        raise InputError(f"at {at_m:g} m it would wait in the way of another part of the drive")
    return tracks


def _standing(scene: Scene, track: Track) -> Track:
    assert track.script is not None
    still = {**track.script.parameters, "speed_mps": 0.0, "speed_share": 0.0}
    return beside_the_log(scene, replace(track, script=replace(track.script, parameters=still)))


def oncoming_vehicle(request: Request) -> list[Track]:
    """CCFhol, and NeuroNCAP's frontal scenario: at 50 km/h it moves into the ego's lane, over 44 m.

    It has arrived 1.5 s before they would meet. Unlike theirs, it then swerves back, so braking can avoid it.
    """
    beside = request.next_lane(oncoming=True)
    values = {"trigger_s": 5.0, "trigger_m": 10.0, "speed_mps": 50 * KPH} | request.given
    logged_mps = np.hypot(*request.places.scene.ego.velocity[request.places.row_at(request.at_m)])
    away_s = values["trigger_s"] or min(values["trigger_m"] / max(logged_mps, 1.0), MAX_ARRIVAL_S)
    arrival_s = values.get("arrival_s", away_s)
    timing = {"arrival_s": arrival_s, "shift_s": max(arrival_s - 4.7, 0), "return_s": max(arrival_s - 1.3, 0)}
    values = timing | {"shift_m": beside.left_m, "shift_duration_s": 3.2} | values
    return [request.vehicle(beside, 60.0, values)]


def red_light_runner(request: Request) -> list[Track]:
    """CCCscp, and NeuroNCAP's side scenario: a car goes straight across, although its light is not green."""

    def fits(crossing: Crossing) -> bool:
        from_side = abs(np.cos(crossing.angle)) < SIDE_ON_COS and request.side != np.sign(crossing.angle)
        return from_side and crossing.light in (Light.RED, Light.UNKNOWN)

    return _crossing_vehicle(request, fits, 40 * KPH, "a side road that has no green light")


def unprotected_turn(request: Request) -> list[Track]:
    """CCFtap: an oncoming car goes straight on as the ego turns across its way."""

    def fits(crossing: Crossing) -> bool:
        return np.cos(crossing.angle) < HEAD_ON_COS and crossing.light != Light.RED

    return _crossing_vehicle(request, fits, 45 * KPH, "an oncoming lane that has no red light")


def _crossing_vehicle(
    request: Request, fits: Callable[[Crossing], bool], speed: float, way: str
) -> list[Track]:
    """Drivers slow down in junctions, so it takes as long to the crossing as the recorded one does."""
    places, found = request.places, [one for one in crossings(request.places) if fits(one)]
    if (crossing := next((one for one in found if one.at_m >= request.at_m), None)) is None:
        earlier = f"; it does at {found[-1].at_m:.0f} m" if found else ""
        raise InputError(f"from {request.at_m:g} m on, the drive does not cross {way}{earlier}")
    path = places.through(crossing.lane, crossing.point, RUN_UP_M, 30 + PULL_OVER_M[-1])
    path, meet_m = places.parked(path, 30.0, CAR, places.kerb), crossing.at_m - CAR[1] / 2
    facts: dict[str, Any] = {"waits": False, "hazard": request.hazard}
    facts |= {"signal": crossing.signal, "line_m": crossing.line_m}
    values = {"trigger_s": 4.0, "trigger_m": 12.0, "speed_mps": speed} | request.given
    script = scripted(request.id, ActorKind.VEHICLE, path, meet_m, values, **facts).script
    assert script is not None
    logged_s = DT * places.row_at(meet_m - EGO_LENGTH_M / 2) - logged_trigger(places.scene, script)[0]
    values = {"arrival_s": float(np.clip(logged_s, 0, MAX_ARRIVAL_S))} | values
    return [scripted(request.id, ActorKind.VEHICLE, path, meet_m, values, **facts)]


class Hazard(NamedTuple):
    """How to make one, and the plausible ranges of its main parameters."""

    tracks: Callable[[Request], list[Track]]  # the hazard itself is the last
    ranges: Mapping[str, tuple[float, float]]


HAZARDS = {
    "cut-in": Hazard(
        cut_in,
        {"trigger_s": (0.8, 4), "speed_share": (0.2, 0.9), "shift_s": (0, 2), "shift_duration_s": (1.5, 4)},
    ),
    "braking-leader": Hazard(
        braking_leader,
        {"trigger_s": (0.86, 2.88), "brake_s": (0.5, 4), "decel_mps2": (2, 8), "left_m": (-1, 1)},
    ),
    "stalled-vehicle": Hazard(stalled_vehicle, {"trigger_m": (20, 80), "left_m": (-2, 2)}),
    "jaywalker": Hazard(jaywalker, {"trigger_s": (1, 7), "speed_mps": (0.8, 3), "accel_mps2": (0.5, 3)}),
    "red-light-runner": Hazard(red_light_runner, {"speed_mps": (20 * KPH, 60 * KPH), "arrival_s": (2, 8)}),
    "oncoming-vehicle": Hazard(
        oncoming_vehicle,
        {
            "speed_mps": (30 * KPH, 70 * KPH),
            "shift_s": (0, 3),
            "shift_duration_s": (2, 4),
            "return_s": (3, 6),
        },
    ),
    "unprotected-turn": Hazard(unprotected_turn, {"speed_mps": (30 * KPH, 60 * KPH), "arrival_s": (2, 8)}),
}


def hazard_tracks(request: Request) -> Sequence[Track]:
    """Those of a hazard that lies ahead when the planner takes over."""
    tracks = HAZARDS[request.hazard].tracks(request)
    script, front_m = tracks[-1].script, request.places.logged_m[WARMUP_TICKS] + EGO_LENGTH_M / 2
    if script and script.meet_m <= front_m:
        raise InputError(
            f"the ego's front is at {front_m:.0f} m when the planner takes over; place it further on"
        )
    return tracks
