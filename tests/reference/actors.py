"""Actors that follow the log, and the gate that keeps them from appearing on the ego."""

import numpy as np

from odyssey_jax.scene.types import ActorKind, Control

from . import ego as vehicle
from .geometry import box, norm, rotate, shared_area
from .sections import per_scene, sections_of

# One actor on one tick. `track` is its position in `Scene.tracks`; `xy` is the centre of its box.
BOX = np.dtype(
    [
        ("track", int),
        ("id", object),
        ("kind", int),
        ("xy", float, 2),
        ("heading", float),
        ("length", float),
        ("width", float),
        ("velocity", float, 2),
    ]
)
PARKED, REPLAYED, OBJECT, SLOW, MOVING = range(5)


def classify(track, rows):
    is_vehicle = track.kind == ActorKind.VEHICLE
    never_moves = len(track.rows) == rows and np.ptp(track.xy, axis=0).max() < 1e-3
    if is_vehicle and (track.control == Control.STATIC or never_moves):
        return PARKED
    walks_or_cycles = track.kind in (ActorKind.PEDESTRIAN, ActorKind.BICYCLE)
    if track.control == Control.REPLAY or (track.control == Control.AUTO and walks_or_cycles):
        return REPLAYED
    if not is_vehicle:
        return OBJECT
    return SLOW if track.xy.std(axis=0).max() <= 3.0 else MOVING


def outlines(boxes):
    return box(boxes["xy"], boxes["heading"], boxes["length"], boxes["width"])


def gate_drops(ego, actor):
    """Whether an actor that is about to appear overlaps the ego or is tight ahead of it."""
    ahead, aside = rotate(actor["xy"] - ego.centre, -ego.heading)
    gap = ahead - (vehicle.LENGTH + actor["length"]) / 2
    if ahead > 0 and gap < 5.0 and abs(aside) <= (vehicle.WIDTH + actor["width"]) / 2 + 0.5:
        return True
    return shared_area(ego.box, outlines(actor)) > 0.01


class ActorLog:
    """Every logged box of a scene, to be looked up by track and row."""

    def __init__(self, scene):
        tracks = scene.tracks
        self.rows = scene.rows
        self.classes = np.array([classify(track, scene.rows) for track in tracks], dtype=int)
        self.single_row = np.array([len(track.rows) == 1 for track in tracks], dtype=bool)
        # Parked vehicles and objects never use their section.
        self.section = np.zeros(len(tracks), dtype=int)
        self._index = np.full((len(tracks), scene.rows), -1)
        self._boxes = np.zeros(sum(len(track.rows) for track in tracks), dtype=BOX)
        start = 0
        for number, track in enumerate(tracks):
            if self.classes[number] not in (PARKED, OBJECT):
                self.section[number] = sections_of(scene).of(np.unique(track.xy, axis=0))
            self._index[number, track.rows] = start + np.arange(len(track.rows))
            boxes = self._boxes[start : start + len(track.rows)]
            boxes["track"], boxes["id"], boxes["kind"] = number, track.id, track.kind
            boxes["xy"], boxes["heading"], boxes["velocity"] = track.xy, track.heading, track.velocity
            boxes["length"], boxes["width"] = track.size[:, 0], track.size[:, 1]
            start += len(track.rows)

    def valid(self, tracks, rows):
        inside = (rows >= 0) & (rows < self.rows)
        return inside & (self._index[tracks, np.where(inside, rows, 0)] >= 0)

    def boxes(self, tracks, rows):
        """The boxes of tracks at rows where they are valid."""
        return self._boxes[self._index[tracks, rows]]


actor_log = per_scene(ActorLog)


class Replay:
    """The actors that follow their logs: all of them, or in reactive traffic all but the vehicles."""

    def __init__(self, scene, *, reactive):
        self.log = log = actor_log(scene)
        self.reactive = reactive
        if reactive:
            self.tracks = np.flatnonzero(np.isin(log.classes, (PARKED, REPLAYED, OBJECT)))
            self.clocked = log.classes[self.tracks] == REPLAYED
        else:
            self.tracks = np.arange(len(log.classes))
            self.clocked = np.isin(log.classes, (REPLAYED, MOVING)) & ~log.single_row
        self.parked = log.classes[self.tracks] == PARKED
        self.present = np.zeros(len(self.tracks), dtype=bool)
        self.dropped = np.zeros(len(self.tracks), dtype=bool)
        self.size = np.zeros((len(self.tracks), 2))

    def rows(self, clocks):
        """The log row of each actor."""
        if clocks.tick == 0 and not self.reactive:
            return np.zeros(len(self.tracks), dtype=int)
        rows = np.where(self.clocked, clocks.rows[self.log.section[self.tracks]], clocks.tick)
        return np.where(self.parked, np.minimum(rows, self.log.rows - 1), rows)

    def obstacles(self, clocks):
        """The boxes that reactive traffic stops for. They keep their clock's row, and the log's last one."""
        rows = np.minimum(self.rows(clocks), self.log.rows - 1)
        valid = self.log.valid(self.tracks, rows) & ~self.dropped
        return self.log.boxes(self.tracks[valid], rows[valid])

    def step(self, clocks, ego):
        """Move, remove and spawn the actors, and return the boxes on show."""
        rows = self.rows(clocks)
        due = self.log.valid(self.tracks, rows) & ~self.dropped
        staying = due & self.present
        gated = self.reactive or clocks.tick > 0
        for slot in np.flatnonzero(due & ~staying):
            actor = self.log.boxes(self.tracks[slot], rows[slot])
            self.size[slot] = actor["length"], actor["width"]
            self.dropped[slot] = gated and gate_drops(ego, actor)
        self.present = due & ~self.dropped

        # After the tick on which it spawns, an actor runs one row ahead of its section's clock.
        rows = np.where(staying & self.clocked, np.minimum(rows + 1, self.log.rows - 1), rows)
        shown = self.present & self.log.valid(self.tracks, rows)
        boxes = self.log.boxes(self.tracks[shown], rows[shown])
        boxes["length"], boxes["width"] = self.size[shown].T
        return boxes


def speeds(boxes):
    return norm(boxes["velocity"])
