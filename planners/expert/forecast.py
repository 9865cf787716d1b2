"""The expert's forecast of the other actors, in the ego's rear-axle frame.

An observation has only velocities, so `track` estimates accelerations and yaw rates from tick to tick.
`predict` then uses constant turn rate and acceleration, with both fading out: each actor keeps its
acceleration for `ACCEL_FOR_S`, and its turn over some metres.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.boxes import Boxes, separation
from odyssey_jax.geometry.frames import Values, into_axes, norm, wrap
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.loops import take
from odyssey_jax.navsim.pdm.paths import FRONT_M, REAR_M, Leads, Path, Place, coast, direction, moved
from odyssey_jax.rules import DT, EGO_LENGTH_M, EGO_WIDTH_M, REAR_AXLE_TO_CENTER_M
from odyssey_jax.scene.types import ActorKind
from odyssey_jax.xla import stored
from planners.expert.paths import Lane

STEP_S = 0.25
TIMES = STEP_S * np.arange(1, 21, dtype=np.float32)
WATCHED = 24  # actors
MOVING_MPS, JITTER_MPS = 0.3, 1.5
SMOOTHING = 0.3  # the weight of one tick in an estimate of acceleration or yaw rate
ACCEL_RANGE_MPS2 = -4.0, 2.0
ACCEL_FOR_S = 2.5
FIRST_SIGHT_MPS2 = -2.0
TURN_FOR_M, TURN_FOR_S = 6.0, 2.0  # a turn is expected to fade over this distance plus this much driving
MAX_CURVATURE = 0.12  # 1/m
DRIFT_FOR_S = 2.0  # a drift across a lane is expected to go on for this long
# An actor's timing is in doubt, so it also occupies the ground that it covers in this time.
TIMING_DOUBT_S = np.minimum(TIMES / 3, 0.7)
LATE_SHARE = 0.5  # of that ground also lies behind one that crosses or comes the other way
SAME_WAY_COS = 0.5
PEDESTRIAN_ROOM_M = 0.4  # on each side of one who walks
ONCOMING_COS = -0.94  # within 20 degrees of the opposite way
WEAVING_MPS, STRAYING_S = 0.3, 1.5  # an oncoming car that drifts faster than this goes on for so long
MERGE_S = 2.5  # a lane change takes about this long
PASSING_M = 0.25  # what leaves less room than this beside the ego is in its way


class Tracks(NamedTuple):
    """What is remembered of each row of `Observation.actors`."""

    id: Int[Array, " actors"]
    speed: Float[Array, " actors"]
    heading: Float[Array, " actors"]  # in the ego's frame on the next tick
    accel: Float[Array, " actors"]
    yaw_rate: Float[Array, " actors"]


class Forecast(NamedTuple):
    """The actors that matter now, and the ground that they will occupy at `TIMES`."""

    now: Boxes
    vx: Float[Array, " actors"]
    vy: Float[Array, " actors"]
    travel: Float[Array, "steps actors"]
    speed: Float[Array, "steps actors"]
    occupancy: Boxes
    present: Bool[Array, " actors"]
    avoidable: Bool[Array, " actors"]

    @property
    def steps(self) -> tuple[Values, Values, Values]:
        """Their travel, their speed and the time that they have drifted, as each step of a drive starts."""
        travel = jnp.concatenate([jnp.zeros_like(self.travel[:1]), self.travel[:-1]])
        return stored(travel), self.speed, jnp.minimum(TIMES - STEP_S, DRIFT_FOR_S)


class FrenetActors(NamedTuple):
    """Those actors in the Frenet frame of one path: along it, and to its left [m]."""

    arc: Float[Array, " actors"]  # of the near end
    share: Float[Array, " actors"]  # of its travel that is along the path
    aside: Float[Array, " actors"]
    drift: Float[Array, " actors"]  # to the left [m/s]
    reach: Float[Array, " actors"]  # it is in the way while it is less far aside than this

    def leads(self, travel: Values, speed: Values, drift_s: Values) -> Leads:
        """Who is on the path at one row of `Forecast.steps`."""
        in_the_way = jnp.abs(self.aside + self.drift * drift_s) < self.reach
        return Leads(self.arc + self.share * travel, self.share * speed, in_the_way)


def no_tracks(rows: int) -> Tracks:
    """The memory before the first tick."""
    return Tracks(jnp.full(rows, -1, jnp.int32), *jnp.zeros((4, rows)))


def ego_yaw_rate(obs: Observation) -> Values:
    """The yaw rate [rad/s]. The benchmark reports a lateral velocity of minus this times the lever arm."""
    return -obs.velocity[1] / REAR_AXLE_TO_CENTER_M


def track(before: Tracks, obs: Observation, yaw_rate: Values) -> Tracks:
    """Estimate each vehicle's acceleration and yaw rate from how it has changed."""
    assert obs.actors is not None and obs.actors_id is not None and obs.actors_kind is not None
    _, _, heading, vx, vy, _, _ = obs.actors.T
    row = jnp.max(jnp.where(before.id[:, None] == obs.actors_id[None], jnp.arange(len(vx))[:, None], -1), 0)
    last, speed = take(before, row), norm(vx, vy)
    known = (row >= 0) & (obs.actors_kind != ActorKind.PEDESTRIAN)

    def smoothed(old: Array, new: Array) -> Array:
        return jnp.where(known, old + SMOOTHING * (new - old), 0.0)

    return Tracks(
        id=obs.actors_id,
        speed=speed,
        heading=heading - DT * yaw_rate,
        accel=smoothed(last.accel, jnp.clip((speed - last.speed) / DT, *ACCEL_RANGE_MPS2)),
        yaw_rate=smoothed(last.yaw_rate, wrap(heading - last.heading) / DT),
    )


def wary_of_new(tracks: Tracks, before: Tracks, obs: Observation) -> Tracks:
    """One sight of a vehicle ahead says nothing of its acceleration, so it is taken to be braking.

    That lasts for one tick in closed loop. But a plan that is made only once has no later tick to mend it.
    """
    assert obs.actors is not None and obs.actors_kind is not None
    new = jnp.max(jnp.where(before.id[:, None] == tracks.id[None], 1, 0), axis=0) == 0
    ahead = (obs.actors[:, 0] > FRONT_M) & (jnp.abs(obs.actors[:, 2]) < np.arccos(SAME_WAY_COS))
    doubtful = new & ahead & (obs.actors_kind == ActorKind.VEHICLE)
    return tracks._replace(accel=jnp.where(doubtful, FIRST_SIGHT_MPS2, tracks.accel))


def predict(tracks: Tracks, obs: Observation, lanes: Lane) -> tuple[Forecast, Place]:
    """The actors that matter most, and where they are by each lane.

    An actor matters by how near to a lane it is or is about to be, and a little by how near to the ego.
    One that stands matters less, or rows of parked cars would crowd out the traffic.
    """
    assert obs.actors is not None and obs.actors_kind is not None and obs.actors_mask is not None
    actors = _without_jitter(obs.actors, obs.actors_kind)
    x, y, _, vx, vy, _, _ = actors.T
    places = jax.vmap(lambda path: path.locate(x, y))(lanes.path)
    drift = TIMES[-1] * into_axes(vx[None], vy[None], places.cos, places.sin)[1]
    apart = jnp.abs(places.aside + jnp.clip(-places.aside, jnp.minimum(drift, 0), jnp.maximum(drift, 0)))
    rank = (jnp.min(apart, axis=0) + norm(x, y) / 8) * jnp.where(norm(vx, vy) > MOVING_MPS, 1, 2)
    rank = jnp.where(obs.actors_mask, rank, jnp.inf)
    rows = lax.top_k(-lax.stop_gradient(rank), WATCHED)[1]
    watched = stored(take((tracks, actors, obs.actors_kind, obs.actors_mask), rows))
    return stored(_extrapolated(*watched)), stored(take(places, (slice(None), rows)))


def _without_jitter(
    actors: Float[Array, "actors 7"], kind: Int[Array, " actors"]
) -> Float[Array, "actors 7"]:
    """The box of a parked car wanders in a real log. A slow vehicle can only roll the way that it points."""
    x, y, heading, vx, vy, length, width = actors.T
    cos, sin = direction(heading)
    slow, ahead = (kind == ActorKind.VEHICLE) & (norm(vx, vy) < JITTER_MPS), vx * cos + vy * sin
    vx, vy = (jnp.where(slow, ahead * axis, given) for axis, given in ((cos, vx), (sin, vy)))
    return jnp.stack(stored([x, y, heading, vx, vy, length, width]), axis=1)


def _extrapolated(
    tracks: Tracks,
    actors: Float[Array, "actors 7"],
    kind: Int[Array, " actors"],
    present: Bool[Array, " actors"],
) -> Forecast:
    """Everyone keeps their acceleration and their turn for a while, and then goes straight on."""
    x, y, heading, vx, vy, length, width = actors.T
    now = stored(Boxes(x, y, jnp.cos(heading), jnp.sin(heading), length, width))
    moving = norm(vx, vy) > MOVING_MPS
    course = jnp.where(moving, jnp.arctan2(vy, jnp.where(moving, vx, 1.0)), heading)
    speed, accel = (jnp.where(moving, values, 0.0)[None] for values in (tracks.speed, tracks.accel))
    travel, speed, _ = stored(coast(speed, accel, jnp.asarray(TIMES)[:, None], accel_for_s=ACCEL_FOR_S))
    curvature = jnp.clip(tracks.yaw_rate / jnp.maximum(tracks.speed, 1.0), -MAX_CURVATURE, MAX_CURVATURE)
    fade = (TURN_FOR_M + TURN_FOR_S * tracks.speed)[None]
    turn = stored(jnp.clip(curvature[None] * fade * jnp.tanh(travel / fade), -jnp.pi / 2, jnp.pi / 2))

    room = jnp.where(moving & (kind == ActorKind.PEDESTRIAN), 2 * PEDESTRIAN_ROOM_M, 0.0)
    grown = take(now.replace(length=length + room, width=width + room), None)
    doubt = TIMING_DOUBT_S[:, None] * speed
    late = jnp.where(now.cos < SAME_WAY_COS, LATE_SHARE, 0.0)[None] * doubt
    occupancy = moved(grown, course[None], travel + (doubt - late) / 2, turn)
    occupancy = occupancy.replace(
        length=grown.length + doubt + late, width=jnp.broadcast_to(grown.width, doubt.shape)
    )
    return Forecast(now, vx, vy, travel, speed, occupancy, present, present & _is_avoidable(now))


def in_frenet_frame(
    forecast: Forecast, place: Place, lane: Path, offsets: Float[Array, " points"]
) -> FrenetActors:
    """By a path that runs `offsets` to the left of a lane. `place` is where they are by that lane.

    They are expected to keep to the lane's bends, which the forecast of their boxes knows nothing of.
    """
    half_length, half_width = extents(forecast.now, place)
    along, across = into_axes(forecast.vx, forecast.vy, place.cos, place.sin)
    head_on = is_oncoming(forecast.now, place)
    share = jnp.where(head_on, along, jnp.maximum(along, 0)) / jnp.maximum(norm(along, across), MOVING_MPS)
    # The ego is nearest to it when its own front comes alongside.
    aside = aside_soon(forecast, place) - lane.sample(offsets, place.arc - half_length - FRONT_M / 2)
    reach = jnp.where(forecast.present & (place.arc > FRONT_M), half_width + EGO_WIDTH_M / 2 + PASSING_M, 0.0)
    # Beside a parked car, the ego's own offset is no reason to wait: the path leads away from it.
    beside = (place.arc - half_length < 2 * FRONT_M) & (jnp.abs(place.aside) > reach)
    reach = jnp.where(beside & (norm(along, across) <= MOVING_MPS), 0.0, reach)
    return FrenetActors(place.arc - half_length, share, aside, jnp.where(along > -1.0, across, 0.0), reach)


def extents(box: Boxes, place: Place) -> tuple[Values, Values]:
    """How far boxes reach from their centres, along a lane and across it [m]."""
    cos, sin = map(jnp.abs, into_axes(box.cos, box.sin, place.cos, place.sin))
    return (box.length * cos + box.width * sin) / 2, (box.length * sin + box.width * cos) / 2


def cuts_in(forecast: Forecast, place: Place, speed: Values, headway_s: float) -> Bool[Array, ""]:
    """Whether moving into a lane now would leave someone who drives in it less than this headway."""
    along = forecast.vx * place.cos + forecast.vy * place.sin
    gap = -REAR_M - place.arc - forecast.now.length / 2
    in_lane = forecast.present & (jnp.abs(place.aside) < (forecast.now.width + EGO_WIDTH_M) / 2)
    in_lane &= along > MOVING_MPS
    needed = headway_s * along + MERGE_S * (along - speed)
    return jnp.any(in_lane & (place.arc < FRONT_M) & (gap < jnp.maximum(needed, 0)))


def _is_avoidable(boxes: Boxes) -> Bool[Array, " actors"]:
    """Not so those who follow the ego, or who have driven into it."""
    ego = Boxes(*jnp.array([REAR_AXLE_TO_CENTER_M, 0, 1, 0, EGO_LENGTH_M, EGO_WIDTH_M]))
    in_line = jnp.minimum(jnp.abs(boxes.y), jnp.abs(ego.seen_from(boxes).y)) < (boxes.width + ego.width) / 2
    follows = (boxes.x < 0) & (boxes.cos > SAME_WAY_COS) & in_line
    return ~follows & (separation(ego, boxes) > 0)


def is_oncoming(boxes: Boxes, place: Place) -> Bool[Array, " actors"]:
    """Whether each points against the lane, where it is."""
    return boxes.cos * place.cos + boxes.sin * place.sin < ONCOMING_COS


def aside_soon(forecast: Forecast, place: Place) -> Float[Array, " actors"]:
    """`place.aside`, but an oncoming car that strays towards the lane counts as farther on its way there."""
    _, across = into_axes(forecast.vx, forecast.vy, place.cos, place.sin)
    side = jnp.sign(place.aside)
    straying = jnp.clip(STRAYING_S * (-side * across - WEAVING_MPS), 0, jnp.abs(place.aside))
    return place.aside - side * jnp.where(is_oncoming(forecast.now, place), straying, 0.0)
