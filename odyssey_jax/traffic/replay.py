"""Non-reactive traffic: actors that follow the log. See Odyssey (arXiv 2610.06469), 3.4 and B.3.

Parked vehicles, objects and slow vehicles show row t of the log at tick t. All other actors run on the clock
of their section; see `sections.py`. What a clock shows at each age does not depend on the ego, so
`build_replay` writes it all into a `Playback` on the host. A tick only looks up each clock's age in it.

Since the ego need not be where the log had it, an actor could appear on top of it. The ego gate, which is in
the release but not in the paper, drops such an actor for the whole episode. Let (x, y) be the actor's centre
in the frame of the ego's centre [m], and L and W be lengths and widths. An actor that is about to spawn is
dropped if the two boxes share more than `overlap_m2`, or if

    x > 0,   x - (L_ego + L) / 2 < ahead_m   and   |y| <= (W_ego + W) / 2 + aside_m
"""

import enum
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry import polyline
from odyssey_jax.geometry.boxes import Boxes, overlap_area, separation
from odyssey_jax.geometry.frames import norm, ratio
from odyssey_jax.loops import for_each, take
from odyssey_jax.rules import DT, GateRules, Rules
from odyssey_jax.scene.levels import is_level
from odyssey_jax.scene.log_infractions import ends_in_ghost
from odyssey_jax.scene.types import ActorKind, Control, Scene, Track
from odyssey_jax.traffic.sections import SectionSplit
from odyssey_jax.world.bodies import Actors
from odyssey_jax.world.interfaces import Moment
from odyssey_jax.world.log_table import origin
from odyssey_jax.world.tables import Playback, Poses, World
from odyssey_jax.xla import stored, up_to

Dropped = Int[Array, " words"]  # a bit for each track

SLOW_SPREAD_M = 3.0
PARKED_RANGE_M = 1e-3


class Replay(struct.PyTreeNode):
    """Non-reactive traffic. Its memory is the set of tracks that the ego gate has dropped."""

    def init(self, world: World, rules: Rules, now: Moment) -> tuple[Dropped, Actors]:
        """The memory and the actors at tick 0."""
        return self.step(none_dropped(world), world, rules, now)

    def step(self, memory: Dropped, world: World, rules: Rules, now: Moment) -> tuple[Dropped, Actors]:
        """The memory and the actors at the next tick."""
        actors, spawns = play(world.replay, world, now, world.capacity("slots"))
        return gate(memory, actors, spawns, now.ego.box, rules.gate)


def play(playback: Playback, world: World, now: Moment, slots: int) -> tuple[Actors, Bool[Array, " slots"]]:
    """What a playback shows now, and which of those actors spawn on this tick."""
    first, count, first_slot = clock_entries(playback, now.tick, now.section_age)
    total = jnp.sum(count)

    def shown(slot: Int[Array, " n"]) -> tuple[Array, ...]:
        lead = jnp.max(jnp.where(first_slot[:, None] <= slot[None], (first - first_slot)[:, None], 0), axis=0)
        pose, word = stored(
            tuple(playback.entries[stored(jnp.where(slot < total, slot + stored(lead), 0))].T)
        )
        return stored((word, *_logged_poses(world, pose, word >> 4)))

    first, first_slot, present = *stored((first, first_slot)), jnp.arange(slots) < total
    word, *box, vx, vy = up_to(total, shown, slots)
    actors = Actors(word >> 4, word >> 1 & 7, Boxes(*box), vx, vy, present, overflow=total > slots)
    return actors, present & (word & 1 == 1)


def clock_entries(
    playback: Playback, tick: Int[Array, ""], section_age: Int[Array, " sections"]
) -> tuple[Int[Array, " clocks"], Int[Array, " clocks"], Int[Array, " clocks"]]:
    """The first entry that each clock shows now, how many it shows, and the first slot that they fill."""
    age = jnp.minimum(jnp.concatenate([tick[None], section_age]), playback.last_age)
    clock = jnp.arange(len(age))
    first = playback.start[clock, jnp.maximum(age, 0)]
    count = playback.start[clock, jnp.maximum(age + 1, 0)] - first
    # Clocks fill the slots one after another. Their entries lie in the same order, so the last clock
    # that starts at or before a slot is also the one that is furthest ahead of it.
    first_slot = jnp.sum(jnp.where(clock[:, None] < clock[None], count[:, None], 0), axis=0)
    return first, count, first_slot


def gate(
    dropped: Dropped, actors: Actors, spawns: Bool[Array, " slots"], ego: Boxes, rules: GateRules
) -> tuple[Dropped, Actors]:
    """Drop, for the whole episode, each actor that would spawn on the ego or right in front of it."""
    tight = is_tight_ahead(ego, actors.box, rules)

    def judge(slot: Int[Array, ""], dropped: Dropped) -> Dropped:
        track = actors.id[slot]
        fails = tight[slot] | (overlap_area(ego, take(actors.box, slot)) > rules.overlap_m2)
        return dropped | jnp.where(fails & (jnp.arange(len(dropped)) == track >> 5), 1 << (track & 31), 0)

    dropped = for_each(spawns & (tight | (separation(ego, actors.box) < 0)), judge, dropped)
    return dropped, actors.replace(present=actors.present & ~is_dropped(dropped, actors.id))


def none_dropped(world: World) -> Dropped:
    """The empty set."""
    return jnp.zeros(world.capacity("tracks") // 32, jnp.int32)


def is_dropped(dropped: Dropped, track: Int[Array, " n"]) -> Bool[Array, " n"]:
    """Whether the ego gate has dropped each of these tracks."""
    return dropped[track >> 5] >> (track & 31) & 1 == 1


def is_tight_ahead(ego: Boxes, boxes: Boxes, rules: GateRules) -> Bool[Array, "..."]:
    """Whether a box is close in front of the ego. Its heading plays no part."""
    boxes = boxes.seen_from(ego)
    close = (boxes.x > 0) & (boxes.x - (ego.length + boxes.length) / 2 < rules.ahead_m)
    return close & (jnp.abs(boxes.y) <= (ego.width + boxes.width) / 2 + rules.aside_m)


def _logged_poses(
    world: World, pose: Int[Array, " slots"], track: Int[Array, " slots"]
) -> Float[Array, "8 slots"]:
    if world.time_shift is None:
        return world.poses.rows[pose].T
    shift = world.time_shift[track] / DT
    first, last = world.poses.span[track].T
    whole = jnp.floor(shift).astype(jnp.int32)
    before, after = (world.poses.rows[jnp.clip(pose + whole + step, first, last)].T for step in (0, 1))
    rows = before + (after - before) * (shift - whole)[None]
    return rows.at[2:4].set(ratio(rows[2:4], norm(rows[2], rows[3])[None]))


class ActorClass(enum.Enum):
    """The benchmark's classes of actor."""

    PARKED = enum.auto()
    REPLAYED = enum.auto()
    OBJECT = enum.auto()
    SLOW = enum.auto()
    MOVING = enum.auto()
    SCRIPTED = enum.auto()  # not the benchmark's; see `scripted.py`


STANDING = ActorClass.PARKED, ActorClass.OBJECT  # these belong to no section


class TrackClasses(NamedTuple):
    """The class and the section of each track. Parked vehicles and objects never use their section."""

    classes: list[ActorClass]
    section: Int[np.ndarray, " tracks"]


class Schedule(NamedTuple):
    """The entries of one track on one clock: at each age, which of its boxes is shown and if it spawns."""

    track: int
    clock: int
    age: Int[np.ndarray, " entries"]
    box: Int[np.ndarray, " entries"]  # position among the track's valid rows
    spawns: Bool[np.ndarray, " entries"]


def class_of(track: Track, rows: int) -> ActorClass:
    """The class of a track in a log of this length."""
    if track.script:
        return ActorClass.SCRIPTED
    is_vehicle = track.kind == ActorKind.VEHICLE
    stands = len(track.rows) == rows and np.ptp(track.xy, axis=0).max() < PARKED_RANGE_M
    if is_vehicle and (stands or track.control == Control.STATIC):
        return ActorClass.PARKED
    is_vulnerable = track.kind in (ActorKind.PEDESTRIAN, ActorKind.BICYCLE)
    if track.control == Control.REPLAY or (track.control == Control.AUTO and is_vulnerable):
        return ActorClass.REPLAYED
    if not is_vehicle:
        return ActorClass.OBJECT
    return ActorClass.SLOW if track.xy.std(axis=0).max() <= SLOW_SPREAD_M else ActorClass.MOVING


def classify(scene: Scene, sections: SectionSplit) -> TrackClasses:
    """Sort the tracks into classes and sections."""
    classes = [class_of(track, scene.rows) for track in scene.tracks]
    movers = [index for index, actor_class in enumerate(classes) if actor_class not in STANDING]
    section = np.zeros(len(classes), int)
    section[movers] = sections.section_of([scene.tracks[index].xy for index in movers])
    return TrackClasses(classes, section)


def build_replay(scene: Scene, sections: SectionSplit, tracks: TrackClasses) -> tuple[Poses, Playback]:
    """The logged boxes, and the `Playback` of non-reactive traffic."""
    classes, section = tracks
    schedules, first_rows = [], np.zeros(len(classes), int)
    for index, track in enumerate(scene.tracks):
        if classes[index] in (ActorClass.REPLAYED, ActorClass.MOVING) and len(track.rows) > 1:
            first_rows[index] = sections.opening_row[section[index]]
            shown = on_section_clock(
                scene, index, section[index], first_rows[index], present=section[index] == 0
            )
            schedules.append(shown)
            if track.rows[0] == 0:  # tick 0 shows everyone, before any section has opened
                schedules.append(Schedule(index, 0, np.zeros(1, int), np.zeros(1, int), np.zeros(1, bool)))
        elif classes[index] != ActorClass.SCRIPTED:
            schedules.append(
                on_log_time(scene, index, present=True, stays=classes[index] == ActorClass.PARKED)
            )
    return pose_table(scene, first_rows), build_playback(scene, len(sections.boundary), schedules)


def on_log_time(scene: Scene, index: int, *, present: bool, stays: bool) -> Schedule:
    """Row t at tick t. `present` spares the track the gate at tick 0, and `stays` holds its last row."""
    rows = scene.tracks[index].rows
    age, box = rows, np.arange(len(rows))
    if stays and rows[-1] == scene.rows - 1:
        age, box = np.append(age, scene.rows), np.append(box, box[-1])
    return Schedule(index, 0, age, box, np.diff(age, prepend=-1 if present else -2) > 1)


def on_section_clock(scene: Scene, index: int, section: int, opening_row: int, *, present: bool) -> Schedule:
    """A track that shows its clock's row when it spawns, and the row after it from then on."""
    rows = scene.tracks[index].rows
    box = np.flatnonzero(rows >= opening_row)
    age = rows[box] - opening_row
    spawns = np.diff(age, prepend=-1 if present else -2) > 1
    keeps_row = spawns | (rows[box] == scene.rows - 1)
    shown = keeps_row | (np.diff(age, append=-1) == 1)
    return Schedule(index, section + 1, age[shown], (box + ~keeps_row)[shown], spawns[shown])


def pose_table(scene: Scene, first_rows: Int[np.ndarray, " tracks"]) -> Poses:
    """Every logged box, with the size that it had on spawning: after a gap, or on its clock's first row."""
    parts = [np.zeros((0, 8))]
    for track, first_row in zip(scene.tracks, first_rows, strict=True):
        spawns = (np.diff(track.rows, prepend=-2) > 1) | (track.rows == first_row)
        size = track.size[np.maximum.accumulate(np.where(spawns, np.arange(len(spawns)), 0)), :2]
        parts.append(
            np.hstack([track.xy - origin(scene), polyline.direction(track.heading), size, track.velocity])
        )
    starts = first_poses(scene)
    return Poses(np.vstack(parts), np.column_stack([starts[:-1], starts[1:] - 1]))


def build_playback(scene: Scene, sections: int, schedules: Iterable[Schedule]) -> Playback:
    """Sort schedules by clock and age. Age `rows` is the last: it stands for all the time after the log."""
    starts, ages = first_poses(scene), scene.rows + 2
    keys, entries = [np.zeros(0, int)], [np.zeros((0, 2), int)]
    for index, clock, age, box, spawns in schedules:
        track = scene.tracks[index]
        real = (box < len(track.rows) - ends_in_ghost(track)) & is_level(scene, track)[box]
        keys.append(clock * ages + age[real])
        entries.append(np.column_stack([starts[index] + box, index * 16 + track.kind * 2 + spawns])[real])
    key = np.concatenate(keys)
    count = np.bincount(key, minlength=(sections + 1) * ages)
    start = (np.cumsum(count) - count).reshape(-1, ages)
    return Playback(start, scene.rows, np.vstack(entries)[np.argsort(key, kind="stable")])


def most_alive(scene: Scene) -> int:
    """The largest number of tracks that are valid on one row."""
    return int(np.bincount(np.concatenate([[scene.rows], *(track.rows for track in scene.tracks)])).max())


def first_poses(scene: Scene) -> Int[np.ndarray, " tracks+1"]:
    """Each track's first row in `Poses`, and the length of that table."""
    return np.cumsum([0, *(len(track.rows) for track in scene.tracks)])
