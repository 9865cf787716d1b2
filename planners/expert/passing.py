"""Whether, and how far aside, the expert goes round what stands in its lane.

What only juts into the lane is passed at once. What blocks it is passed after a short wait, in which a car
that has merely braked drives on. Something that may be a queue gets a long wait, and one at a red light is
never passed. The way round must be on a lane, of either direction, and free for as long as the pass takes.

All is in the Frenet frame of the ego's own lane.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from odyssey_jax.geometry.frames import Values, into_axes, norm
from odyssey_jax.inputs.observation import Observation
from odyssey_jax.loops import take
from odyssey_jax.navsim.pdm.paths import FRONT_M, Place
from odyssey_jax.rules import DT, EGO_LENGTH_M, EGO_WIDTH_M
from odyssey_jax.xla import stored
from planners.expert.forecast import MOVING_MPS, PASSING_M, Forecast, extents
from planners.expert.parameters import Style
from planners.expert.paths import NOWHERE_M, Lane

LOOK_M, LOOK_S = 16.0, 3.0  # a pass begins at most this distance, plus this much driving, before an obstacle
ROW_GAP_M = 12.0  # obstacles with less room between them form a row, and are passed in one go
ROW_LINKS = 4  # so many gaps of a row are followed
JUTTING_M = 1.3  # what has its centre farther from the centreline only juts into the lane
ROOM_M = 0.15, 0.6  # the least and the wanted room to either side
SWING_M2 = 5.0  # times the curvature: by so much two bodies come nearer in a bend
TURN_CURVATURE = 0.03  # 1/m
WAIT_S, QUEUE_WAIT_S = 2.5, 15.0
QUEUE_M = 20.0  # a row that is longer than this, or that ends this near a junction, may be a queue
PULLING_OUT_MPS2 = 1.3
COMMITTED_M = 0.9  # once this far out, the ego finishes the pass unless a proposal's cost says otherwise
OPPOSITE_LANE_M = 1.5  # a way round against a lane's direction counts as this much farther aside
CLOSE_M = 1.0  # from the bumper to a row
FOLLOWER_S = 3.0
NEAR_PIECES = 48  # of `Observation.lanes`


class Detour(NamedTuple):
    """The way round the next row of obstacles [m]."""

    is_open: Bool[Array, ""]
    aside: Float[Array, ""]  # to the left of the centreline
    start: Float[Array, ""]  # the arc length of the row's near end
    end: Float[Array, ""]
    clears: Bool[Array, " actors"]  # those that it is laid out to miss

    @property
    def is_close(self) -> Bool[Array, ""]:
        """Whether the ego is close behind the row or beside it, and its middle has yet to get past."""
        return self.is_open & (self.start < FRONT_M + CLOSE_M) & (self.end > FRONT_M / 2)


def find_detour(
    obs: Observation, lane: Lane, forecast: Forecast, place: Place, waited_s: Values, style: Style
) -> tuple[Detour, Values]:
    """The better of the two sides, and for how long the ego has now stood behind this row."""
    half_length, half_width = extents(forecast.now, place)
    near, far = place.arc - half_length, place.arc + half_length
    standing = forecast.present & (norm(forecast.vx, forecast.vy) <= MOVING_MPS) & (far > 0)
    in_lane = standing & (jnp.abs(place.aside) < half_width + EGO_WIDTH_M / 2 + PASSING_M)
    start = jnp.min(jnp.where(in_lane, near, NOWHERE_M))
    waiting = (waited_s > 0) | (obs.speed < MOVING_MPS)  # as before a junction that the row stands in
    in_sight = start < LOOK_M + LOOK_S * obs.speed + QUEUE_M * waiting
    ego_aside, bend = (
        -lane.path.y[0],
        lane.path.sample(lane.curvature, jnp.maximum(start, 0) + EGO_LENGTH_M / 2),
    )
    in_junction = jnp.where(
        lane.in_junction, start < QUEUE_M, (lane.junction[0] < start) & (start < lane.junction[1])
    )

    def on(side: Values) -> tuple[Detour, Values, Array]:
        aside = side * place.aside
        row, end = in_lane & (aside < JUTTING_M), start
        for _ in range(ROW_LINKS):
            end = jnp.max(jnp.where(row & (near < end + ROW_GAP_M), far, start))
        row &= near < end
        opposite = standing & ~row & (aside > 0) & (near < end + FRONT_M) & (far > start - EGO_LENGTH_M)
        inner = jnp.max(jnp.where(row, aside + half_width, -EGO_WIDTH_M)) + EGO_WIDTH_M / 2
        inner += SWING_M2 * jnp.abs(bend)
        outer = jnp.min(jnp.where(opposite, aside - half_width, NOWHERE_M)) - EGO_WIDTH_M / 2
        room = jnp.minimum((outer - inner) / 2, ROOM_M[1])
        offset = inner + room
        on_road, with_traffic = _ground(obs, lane, start, side * (inner + EGO_WIDTH_M / 2 + ROOM_M[0]))
        on_road |= in_junction & (side * bend < -TURN_CURVATURE)  # between the connectors, outside a turn
        crosses = (offset > lane.slack_m + PASSING_M) & (side * ego_aside < COMMITTED_M)
        busy = crosses & _is_busy(forecast, place, half_width, side * offset, end, obs.speed)
        is_open = jnp.any(row & (near <= start)) & (room >= ROOM_M[0]) & on_road & ~busy
        is_open &= offset <= style.max_detour_m
        effort = jnp.abs(offset - side * ego_aside) + OPPOSITE_LANE_M * ~with_traffic
        blocks = jnp.any(row & (aside > -JUTTING_M))
        return Detour(is_open, side * offset, start, end, row | opposite), effort, blocks

    detours, effort, blocks = stored(jax.vmap(on)(jnp.array([1.0, -1.0])))
    detour, blocks = take((detours, blocks), jnp.argmin(jnp.where(detours.is_open, effort, jnp.inf)))
    at_light = (lane.line > start) & (lane.line < detour.end + QUEUE_M)
    at_junction = lane.in_junction | ((lane.junction[0] < detour.end + QUEUE_M) & (lane.junction[1] > start))
    wait = jnp.where(at_junction | (detour.end - start > QUEUE_M), QUEUE_WAIT_S, WAIT_S)
    held = at_light & (jnp.abs(ego_aside) < COMMITTED_M)
    waited_s = jnp.where(in_sight & ~held, waited_s + DT * (obs.speed < MOVING_MPS), 0.0)
    is_open = detour.is_open & in_sight & (~blocks | (waited_s >= wait))
    aside = jnp.where(is_open, detour.aside, 0.0)
    return lax.stop_gradient((detour._replace(is_open=is_open, aside=aside), waited_s))


def _ground(obs: Observation, lane: Lane, arc: Values, aside: Values) -> tuple[Bool[Array, ""], Array]:
    """Whether a point beside the ego's lane lies in any lane, and whether in one that runs the same way."""
    assert obs.lanes is not None and obs.lanes_mask is not None
    centre = lane.path
    x, y, heading = centre.sample(jnp.stack([centre.x, centre.y, centre.heading], axis=1), arc)
    cos, sin = jnp.cos(heading), jnp.sin(heading)
    x, y, cos, sin = stored((x - aside * sin, y + aside * cos, cos, sin))
    lane_x, lane_y, _, width, *_ = jnp.moveaxis(obs.lanes[:NEAR_PIECES], -1, 0)
    dx, dy = jnp.diff(lane_x), jnp.diff(lane_y)
    square = dx * dx + dy * dy
    along, across = into_axes(x - lane_x[:, :-1], y - lane_y[:, :-1], dx, dy)  # times the step's length
    inside = (jnp.abs(along - square / 2) < square) & (across**2 < square * (width[:, 1:] / 2) ** 2)
    inside &= obs.lanes_mask[:NEAR_PIECES, None]
    return jnp.any(inside), jnp.any(inside & (dx * cos + dy * sin > 0))


def _is_busy(
    forecast: Forecast, place: Place, half_width: Array, aside: Values, end: Values, speed: Values
) -> Bool[Array, ""]:
    """Whether someone who drives that far aside meets the ego before it is back, or catches up with it."""
    back = end + ROW_GAP_M
    duration = (jnp.sqrt(speed**2 + 2 * PULLING_OUT_MPS2 * back) - speed) / PULLING_OUT_MPS2
    along = forecast.vx * place.cos + forecast.vy * place.sin
    meets = (along < -MOVING_MPS) & (place.arc > 0) & (place.arc + along * duration < back + FRONT_M)
    gap = -place.arc - EGO_LENGTH_M
    follows = (
        (along > MOVING_MPS) & (place.arc < FRONT_M) & (gap < FOLLOWER_S * jnp.maximum(along - speed, 0))
    )
    there = jnp.abs(place.aside - aside) < half_width + EGO_WIDTH_M / 2 + PASSING_M
    return jnp.any(forecast.present & there & (meets | (follows & forecast.avoidable)))
