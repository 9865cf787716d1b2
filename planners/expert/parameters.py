"""What can be tuned. Every field is a pytree leaf."""

from flax import struct


class Style(struct.PyTreeNode, kw_only=True):
    """How the expert drives along a path.

    >>> cautious = Style(limit_share=0.8, headway_s=2.0)
    >>> cautious.replace(headway_s=1.5).limit_share
    0.8
    """

    limit_share: float = 1.0  # of the speed limit
    unknown_limit_mps: float = 11.0
    accel_mps2: float = 1.8
    braking_mps2: float = 2.0  # when it has the choice
    lateral_accel_mps2: float = 2.4
    headway_s: float = 1.0
    min_gap_m: float = 3.0  # twice this is kept behind what stands, to steer round it
    settle_m: float = 3.5  # an offset from the path decays over this distance plus
    settle_s: float = 0.5  # this much driving
    max_detour_m: float = 6.0  # how far from its lane's centreline it may go to pass what stands


class Costs(struct.PyTreeNode, kw_only=True):
    """How the expert judges proposals. Each cost is in metres of progress.

    >>> Costs(lane_change=20.0).lane_change
    20.0
    """

    collision: float = 1500.0
    near_miss: float = 30.0
    near_miss_m: float = 0.6
    trust_s: float = 1.2  # the weight of a forecast falls by a factor of e in this time
    blocking: float = 40.0  # to come to rest within a junction
    wrong_lane: float = 8.0  # for each lane change still due; it grows as the lane's end comes near
    lane_change: float = 5.0
    cut_in: float = 200.0  # to move into a lane less than half a headway before someone
    nudge: float = 2.0
    cut_back: float = 20.0  # to leave a detour close to the obstacle
    head_on: float = 300.0  # with a car coming head on: once to drive on, and once not to move away from it
    hard_braking: float = 300.0
