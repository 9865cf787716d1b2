"""Contacts, their fault, and the ones that are charged."""

from collections import defaultdict

import numpy as np
import shapely

from . import ego as vehicle
from .actors import outlines, speeds
from .geometry import bearing, norm, wrap

STOPPED = 0.05  # m/s
BREAK = 0.3  # m between the boxes
RECHARGE_DISTANCE, RECHARGE_FRAMES, RECHARGE_CREEP = 5.0, 50, 0.3  # m, frames, m


def at_fault(frames, flags, i, actor):
    if frames.speed[i] <= STOPPED:
        return False
    if speeds(actor) <= STOPPED:
        return True
    if abs(wrap(bearing(actor["xy"] - frames.rear[i]) - frames.heading[i])) > np.radians(150):
        return False
    front_edge = shapely.linestrings(frames.corners[i, [0, 3]])
    return front_edge.intersects(outlines(actor)) or flags.straddling[i]


def _close_calls(frames):
    """{track: {frame: (box, gap)}} of the boxes that are too near the ego's to count as a break."""
    actors, frame = frames.actors, frames.actor_frame
    reach = (np.hypot(actors["length"], actors["width"]) + np.hypot(vehicle.LENGTH, vehicle.WIDTH)) / 2
    near = norm(actors["xy"] - frames.centre[frame]) <= reach + BREAK
    actors, frame = actors[near], frame[near]
    gaps = shapely.distance(frames.boxes[frame], outlines(actors))
    calls = defaultdict(dict)
    for actor, i, gap in zip(actors, frame.tolist(), gaps, strict=True):
        if gap < BREAK:
            calls[actor["track"]][i] = actor, gap
    return calls


def _moved_on(frames, charged, i):
    moved = norm(frames.centre[i] - frames.centre[charged])
    return moved > RECHARGE_DISTANCE or (i - charged > RECHARGE_FRAMES and moved > RECHARGE_CREEP)


def charged_collisions(frames, flags):
    """(frame, actor's box) of each charge, in time order."""
    charges = []
    for calls in _close_calls(frames).values():
        last_contact = last_charge = None
        for i, (actor, gap) in calls.items():
            if gap > 0:
                continue
            chargeable = last_charge is None or (
                any(j not in calls for j in range(last_contact, i)) and _moved_on(frames, last_charge, i)
            )
            if chargeable and last_contact != i - 1 and at_fault(frames, flags, i, actor):
                charges.append((i, actor))
                last_charge = i
            last_contact = i
    return sorted(charges, key=lambda charge: (charge[0], charge[1]["track"]))
