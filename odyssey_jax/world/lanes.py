"""The tables behind the inputs "lanes", "signals" and "route_lanes"."""

from jaxtyping import Bool, Float, Int

from odyssey_jax.geometry.segments import FAR
from odyssey_jax.geometry.table import Column, Table, padded_with

LANE_MAP_INPUTS = frozenset({"lanes", "signals", "route_lanes"})
SIGHT_M = 80.0  # actors, lanes and signals are shown up to this far from the rear axle
PIECE_M, PIECE_POINTS = 20.0, 11  # a lane is cut into equal pieces of at most this length
SUCCESSORS = 4
GUIDE_STEP_M, GUIDE_POINTS = 2.0, 60


class LanePieces(Table):
    """Every lane that the ego can come to see, in order of position: a map's own may follow the route."""

    chord: Float[Column, "6 lane_pieces"] = padded_with(FAR)  # `Segments`
    poses: Float[Column, "lane_pieces 11 3"]
    facts: Float[Column, "lane_pieces 3"]  # width, speed limit, whether it is a connector
    successors: Int[Column, "lane_pieces 4"] = padded_with(-1)


class SignalledLanes(Table):
    """The connectors that have a light, also in order of position."""

    entry: Float[Column, "signalled_lanes 3"] = padded_with(FAR)
    exit: Float[Column, "signalled_lanes 3"]
    signal: Int[Column, " signalled_lanes"] = padded_with(-1)  # position in `Scene.signals`, if it is logged


class LaneGuide(Table):
    """A strand for each route lane: points along it, and on through the successors that suit the route best.

    The points are `GUIDE_STEP_M` apart. A strand has enough of them for a view from its lane's very end.
    """

    points: Float[Column, "guide_points 6"]  # x, y, unwrapped heading and the `LanePieces.facts`
    steps: Float[Column, "6 guide_steps"] = padded_with(FAR)  # `Segments` of the lanes themselves
    detour: Bool[Column, " guide_steps"]  # the lane leaves a fork at which another suits the route better
    lane: Int[Column, " guide_steps"]
    first_point: Int[Column, " route_lanes"]
    reach_m: Float[Column, " route_lanes"]  # from the lane's start to where its successors end
    changes: Int[Column, " route_lanes"]


class LaneMap(Table):
    """All three."""

    pieces: LanePieces
    signalled: SignalledLanes
    guide: LaneGuide
