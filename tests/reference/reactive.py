"""Reactive traffic: the fleet's life from the hand-off to each vehicle's removal."""

import numpy as np

from odyssey_jax.scene.types import ActorKind

from .actors import BOX, actor_log, gate_drops, outlines
from .admission import hand_off, has_room, place, split_candidates
from .geometry import DT, HANDOFF, norm, shared_area, unit
from .rails import rails_of
from .sections import CLOSED

RADIUS = 100.0  # m around the ego
KEEP_RADIUS = 50.0  # m within which a vehicle outlives its log
STALL_DISTANCE, STALL_TICKS = 0.5, 80  # m, ticks


class Fleet:
    def __init__(self, scene, *, inherit_speed_limit, unseen_block, sequential):
        self.scene, self.log = scene, actor_log(scene)
        self.inherit_speed_limit, self.unseen_block = inherit_speed_limit, unseen_block
        self.sequential = sequential
        candidates, too_short = split_candidates(scene)
        self.vehicles, refused = hand_off(scene, candidates, inherit_speed_limit=inherit_speed_limit)
        self.candidates = np.array(sorted(candidates, key=lambda n: scene.tracks[n].id), dtype=int)
        self.first_rows = np.array([track.rows[0] for track in scene.tracks], dtype=int)
        self.dropped = refused.union(too_short)
        self.served = set()  # tracks that have had their one life in the fleet
        self.shown = {}  # track -> the length and width with which it appeared
        self.stalls = {}  # track -> the tick and place at which it last made headway

    def _due(self, clocks):
        """{track: life row} of the candidates that are valid on this tick, in the order of their ids."""
        opened = clocks.open_ticks[self.log.section[self.candidates]]
        rows = np.where(opened == CLOSED, CLOSED, self.first_rows[self.candidates] + clocks.tick - opened)
        valid = self.log.valid(self.candidates, rows)
        return dict(zip(self.candidates[valid].tolist(), rows[valid].tolist(), strict=True))

    def drive(self, clocks, ego, obstacles):
        """Remove, admit and move the vehicles, from the hand-off on. `ego` has not yet moved on this tick."""
        if clocks.tick < HANDOFF:
            return
        due, obstacles = self._due(clocks), outlines(obstacles)
        self._remove_outlived(clocks.tick, ego, due)
        newcomers = self._admit(clocks.tick, ego, due, obstacles)
        # A vehicle that is out of range before its first move stays a candidate.
        self.vehicles = {n: v for n, v in self.vehicles.items() if norm(v.centre - ego.centre) <= RADIUS}
        lights = rails_of(self.scene).as_traffic_sees(clocks.lights())
        self._move(DT if clocks.tick > HANDOFF else 0.0, lights, ego, obstacles)
        for number, vehicle in list(self.vehicles.items()):
            if not vehicle.route[-1].successors and vehicle.remaining <= vehicle.length / 2 + 0.5:
                self.served.add(number)
                del self.vehicles[number]
        self._turn_back_overlapping(newcomers, ego, obstacles)
        self.served.update(self.vehicles)

    def _remove_outlived(self, tick, ego, due):
        for number, vehicle in list(self.vehicles.items()):
            if number in due or number not in self.shown:
                self.stalls.pop(number, None)
                continue
            since, anchor = self.stalls.get(number, (tick, vehicle.centre))
            if norm(vehicle.centre - anchor) >= STALL_DISTANCE:
                since, anchor = tick, vehicle.centre
            self.stalls[number] = since, anchor
            if norm(vehicle.centre - ego.centre) > KEEP_RADIUS or tick - since >= STALL_TICKS:
                del self.vehicles[number]

    def _admit(self, tick, ego, due, obstacles):
        waiting = [
            n for n in due if n not in self.served and n not in self.dropped and n not in self.vehicles
        ]
        tracks, rows = np.array(waiting, dtype=int), np.array([due[n] for n in waiting], dtype=int)
        near = norm(self.log.boxes(tracks, rows)["xy"] - ego.centre) <= RADIUS
        placed, unfit = place(
            self.scene, tracks[near], rows[near], [ego.box], inherit_speed_limit=self.inherit_speed_limit
        )
        self.dropped.update(unfit)
        # A hand-off vehicle has no footprint until its first update.
        fleet = [v.box if tick == HANDOFF else v.footprint for v in self.vehicles.values()]
        taken, newcomers = np.array([ego.box, *obstacles, *fleet]), []
        for vehicle in placed:
            if has_room(vehicle, ego, self.vehicles.values(), taken):
                self.vehicles[vehicle.track] = vehicle
                taken = np.append(taken, vehicle.footprint)
                newcomers.append(vehicle.track)
        return newcomers

    def _move(self, dt, lights, ego, obstacles):
        fleet = list(self.vehicles.values())
        shapes = np.array([ego.box, *(vehicle.footprint for vehicle in fleet), *obstacles])
        velocities = np.zeros((len(shapes), 2))
        velocities[: len(fleet) + 1] = [body.speed * unit(body.heading) for body in [ego, *fleet]]
        for slot, vehicle in enumerate(fleet, start=1):
            shapes[slot] = None  # it does not follow itself
            self.vehicles[vehicle.track] = moved = vehicle.moved(dt, lights, shapes, velocities)
            seen = moved if self.sequential else vehicle
            shapes[slot], velocities[slot] = seen.footprint, seen.velocity

    def _turn_back_overlapping(self, newcomers, ego, obstacles):
        if not newcomers:
            return
        taken = [ego.box, *obstacles, *(v.box for n, v in self.vehicles.items() if n not in newcomers)]
        for number in [n for n in newcomers if n in self.vehicles]:
            if shared_area(self.vehicles[number].box, taken).max() > 1e-6:
                del self.vehicles[number]
            else:
                taken.append(self.vehicles[number].box)

    def show(self, clocks, ego):
        """Pass the vehicles that appear on this tick through the ego gate, and return the boxes on show."""
        due, warming_up = self._due(clocks), clocks.tick < HANDOFF
        before, self.shown = self.shown, {}
        for number in [n for n in (due if warming_up else self.vehicles) if n not in self.dropped]:
            if number in before:
                self.shown[number] = before[number]
            elif not gate_drops(ego, logged := self.log.boxes(number, due[number])):
                self.shown[number] = logged["length"], logged["width"]
            else:
                self.dropped.add(number)
                if not (warming_up and self.unseen_block):
                    self.vehicles.pop(number, None)

        boxes = []
        for number, size in self.shown.items():
            if warming_up:
                logged = self.log.boxes(number, due[number])
                xy, heading, velocity = logged["xy"], logged["heading"], logged["velocity"]
            else:
                vehicle = self.vehicles[number]
                xy, heading, velocity = vehicle.centre, vehicle.heading, vehicle.velocity
            boxes.append(
                (number, self.scene.tracks[number].id, ActorKind.VEHICLE, xy, heading, *size, velocity)
            )
        return np.array(boxes, dtype=BOX)
