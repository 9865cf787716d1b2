"""Which logged vehicles join the reactive fleet, and when."""

from dataclasses import replace

import numpy as np
import shapely

from . import ego as ego_vehicle
from .actors import MOVING, OBJECT, PARKED, REPLAYED, SLOW, actor_log, outlines
from .geometry import DT, HANDOFF, arc_lengths, box, norm, rotate, shared_area, unit, wrap
from .idm import DEFAULT_SPEED, HARDEST_BRAKING, MINIMUM_GAP, REMEMBERED_EDGES, Vehicle
from .rails import MAX_TURN, logged_future, merge, rails_of

SHORTEST_DRIVE = 3.0  # m; a vehicle that is logged over no more than this never appears
MAX_SNAP = 3.0  # m
SAME_DIRECTION = np.radians(30)


def split_candidates(scene):
    """The tracks that may become reactive, and the vehicles that move too little to appear."""
    vehicles = np.flatnonzero(np.isin(actor_log(scene).classes, (SLOW, MOVING)))
    drives = np.array([arc_lengths(scene.tracks[n].xy)[-1] > SHORTEST_DRIVE for n in vehicles], dtype=bool)
    return vehicles[drives], vehicles[~drives]


def start_speed(track, row, heading):
    i = np.searchsorted(track.rows, row)
    velocity = track.velocity[i]
    if norm(velocity) <= 1e-6:
        other = i - 1 if i else 1
        velocity = (track.xy[i] - track.xy[other]) / (DT * (row - track.rows[other]))
    return max(velocity @ unit(heading), 0.0) if norm(velocity) <= 40.0 else 0.0


def place(scene, tracks, rows, taken, *, inherit_speed_limit):
    """Snap logged vehicles onto their start edges, in turn, where they touch none of the shapes `taken`.

    Returns the vehicles, and the tracks that have no start edge or do not fit it.
    """
    vehicles, unfit, taken, desired_speed = [], [], list(taken), DEFAULT_SPEED
    for logged, row in zip(actor_log(scene).boxes(tracks, rows), rows, strict=True):
        number, length, width = logged["track"], logged["length"], logged["width"]
        if (start := rails_of(scene).start(logged["xy"], logged["heading"])) is None:
            unfit.append(number)
            continue
        edge, s, heading = start
        snapped = box(edge.line.at(s), heading, length, width)
        if shapely.intersects(snapped, taken).any():
            continue
        taken.append(snapped)
        desired_speed = edge.desired_speed(desired_speed if inherit_speed_limit else DEFAULT_SPEED)
        track, pose = scene.tracks[number], edge.path.pose(s)
        if _misfits(logged, pose):
            unfit.append(number)
            continue
        future, speed = logged_future(track, row), start_speed(track, row, pose[2])
        vehicles.append(Vehicle(number, length, width, edge.path, (edge,), future, s, speed, desired_speed))
    return vehicles, unfit


def _misfits(logged, pose):
    shift, turn = norm(pose[:2] - logged["xy"]), abs(wrap(pose[2] - logged["heading"]))
    return shift > MAX_SNAP or turn > MAX_TURN or min(logged["length"], logged["width"]) <= 0


def hand_off(scene, candidates, *, inherit_speed_limit):
    """The fleet that takes over from the log at the end of warm-up, and the tracks that fail to."""
    log = actor_log(scene)
    rows = np.array([scene.tracks[n].rows[0] + HANDOFF for n in candidates], dtype=int)
    due = (log.section[candidates] == 0) & log.valid(candidates, rows)
    row = min(HANDOFF, scene.rows - 1)

    replayed = (log.classes == REPLAYED) & (log.section == 0)
    others = np.flatnonzero(replayed | np.isin(log.classes, (PARKED, OBJECT)))
    other_rows = np.where(replayed[others], 0, row)
    valid = log.valid(others, other_rows)
    taken = [
        box(scene.ego.xy[row], scene.ego.heading[row], ego_vehicle.LENGTH, ego_vehicle.WIDTH),
        *outlines(log.boxes(others[valid], other_rows[valid])),
    ]

    fleet = {}
    for vehicle in place(scene, candidates[due], rows[due], taken, inherit_speed_limit=inherit_speed_limit)[
        0
    ]:
        track = scene.tracks[vehicle.track]
        row = track.rows[0] + HANDOFF
        logged = log.boxes(vehicle.track, row)
        if merged := merge(logged, vehicle.route[0], vehicle.arc, vehicle.future):
            path, route = merged
            speed = start_speed(track, row, logged["heading"])
            fleet[vehicle.track] = replace(
                vehicle, path=path, route=route[-REMEMBERED_EDGES:], arc=0.0, speed=speed
            )
    return fleet, set(candidates[due]) - set(fleet)


def ego_clearance(ego_speed):
    """The bumper gap that a newcomer must leave ahead of the ego."""
    return max(15.0, 3 * (ego_speed * 1.0 + ego_speed**2 / (2 * HARDEST_BRAKING)))


def braking_gap(follower_speed, leader_speed):
    braking = (follower_speed**2 - leader_speed**2) / (2 * HARDEST_BRAKING)
    return MINIMUM_GAP + max(0.0, follower_speed - leader_speed) * DT + max(0.0, braking)


def _same_direction(first, second):
    return abs(wrap(first.heading - second.heading)) <= SAME_DIRECTION


def _in_lane_of(first, second):
    """Whether `second` is ahead in the lane of `first`, and their bumper gap. None if it is in another."""
    if not _same_direction(first, second):
        return None
    ahead, aside = rotate(second.centre - first.centre, -first.heading)
    if abs(aside) > (first.width + second.width) / 2 + 0.5:
        return None
    return ahead >= 0, abs(ahead) - (first.length + second.length) / 2


def _too_close(vehicle, other):
    if (relation := _in_lane_of(vehicle, other)) is None:
        return False
    other_leads, gap = relation
    return gap < (
        braking_gap(vehicle.speed, other.speed) if other_leads else braking_gap(other.speed, vehicle.speed)
    )


def _crosses(first, second):
    reach = first.speed + second.speed + first.length + first.width + second.length + second.width
    if norm(first.centre - second.centre) > reach or _same_direction(first, second):
        return False
    times = DT * np.arange(11)[:, None]
    boxes = [box(v.centre + times * v.velocity, v.heading, v.length, v.width) for v in (first, second)]
    return shared_area(*boxes).max() > 0.01


def has_room(vehicle, ego, fleet, taken):
    """Whether a late vehicle may join now. `taken` holds the shapes that its footprint must not touch."""
    if shapely.intersects(vehicle.footprint, taken).any():
        return False
    if relation := _in_lane_of(ego, vehicle):
        ahead, gap = relation
        if gap < (ego_clearance(ego.speed) if ahead else 20.0):
            return False
    if any(_too_close(vehicle, other) for other in [ego, *fleet]):
        return False
    if any(vehicle.claim.intersects(other.claim) and not _in_lane_of(vehicle, other) for other in fleet):
        return False
    return not any(_crosses(vehicle, other) for other in fleet)
