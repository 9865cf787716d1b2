"""Sections, which keep logged traffic in step with the ego: Odyssey (arXiv 2610.06469), 3.4 and B.3.

An ego that is slower or faster than the log would meet its traffic at the wrong time. So the logged drive is
split between junctions, at the arc lengths b_k [m]. Every moving actor and every signal belongs to one
section, and each section has a clock of its own. Section k opens at the tick t_k at which the ego's centre,
projected on the logged drive, first reaches b_k - `lead_m`. From then on its clock shows the log's row

    c_k(t) = n_k + (t - t_k)

where n_k is the row on which the logged ego reached that same place. The code calls t - t_k the section's
age. A clock never waits, and a section never closes.

`split_log`, `section_table` and `signal_table` run once on the host, and `open_sections` and `lights` on
every tick.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import shapely
from jaxtyping import Array, Bool, Float, Int, Int8
from scipy.spatial import KDTree

from odyssey_jax.geometry import polyline
from odyssey_jax.geometry.segments import FAR, nearest, segment_table
from odyssey_jax.rules import SectionRules
from odyssey_jax.scene.types import Light, Scene
from odyssey_jax.world.bodies import Ego
from odyssey_jax.world.log_table import origin
from odyssey_jax.world.tables import BLOCK_ROWS, Sections, Signals, World
from odyssey_jax.xla import decided, least, shortcut, stored

_SLACK_M = 0.05  # far more than rounding


def open_sections(
    sections: Sections, opened: Int[Array, " sections"], ego: Ego, tick: Int[Array, ""]
) -> Int[Array, " sections"]:
    """Each section's opening tick, once those that `ego` has reached have opened at `tick`."""
    box = ego.box

    def is_far_from_next() -> Bool[Array, ""]:
        """Whether a point of the track before the next opening is nearer than all of it from there on."""
        x, y, radius, end = sections.blocks
        before = end < least(jnp.where(opened > tick, jnp.minimum(sections.opening_arc, FAR), FAR)) - _SLACK_M
        away = stored(jnp.sqrt((x - box.x) ** 2 + (y - box.y) ** 2))
        return jnp.all(before | (away - radius > least(jnp.where(before, away, jnp.inf)) + _SLACK_M))

    def searched() -> Int[Array, " sections"]:
        reached = sections.opening_arc <= nearest(sections.track, jnp.stack([box.x, box.y])).arc
        return decided(jnp.where(reached, jnp.minimum(opened, tick), opened))

    return shortcut(is_far_from_next, lambda: opened, searched)


def lights(world: World, section_age: Int[Array, " sections"]) -> Int8[Array, " signals"]:
    """Each signal's `Light`: UNKNOWN before its section opens, and after its clock has passed the log."""
    row = jnp.where(section_age >= 0, world.sections.opening_row + section_age, world.log.rows)
    row = stored(stored(row)[world.signals.section])
    logged = world.signals.state[row, jnp.arange(len(row))]
    return stored(jnp.where(row < world.log.rows, logged, jnp.int8(Light.UNKNOWN)))


@dataclass(frozen=True)
class SectionSplit:
    """The sections of one scene. Arc lengths are along the logged centre [m]."""

    track: polyline.Points  # in the scene frame, without repeats
    boundary: Float[np.ndarray, " sections"]
    opening_arc: Float[np.ndarray, " sections"]
    opening_row: Int[np.ndarray, " sections"]

    def section_of(self, paths: list[polyline.Points]) -> Int[np.ndarray, " paths"]:
        """For each path, the section of the earliest point of the track that one of its points projects to.

        Each point is projected on the two segments at its nearest vertex, since vertices are a tick apart.
        """
        if len(self.boundary) == 1:
            return np.zeros(len(paths), int)
        tree, arc, earliest = KDTree(self.track, leafsize=32), polyline.arc_lengths(self.track), []
        for path in map(polyline.without_repeats, paths):
            nearest = tree.query(path)[1]
            before = max(nearest.min() - 1, 0)
            along, _ = polyline.project(self.track[before : before + 3], path[nearest == nearest.min()])
            earliest.append(arc[before] + along.min())
        return np.searchsorted(self.boundary, np.add(earliest, 1e-6), side="right") - 1


def split_log(scene: Scene, rules: SectionRules) -> SectionSplit:
    """Split the logged drive halfway between junctions, into sections of at least `min_length_m`."""
    arc = polyline.arc_lengths(scene.ego.xy)
    connectors = shapely.STRtree(
        [lane.polygon for lane in scene.road.lanes if lane.is_connector and rules.enabled]
    )
    near = connectors.query(shapely.points(scene.ego.xy), "dwithin", rules.connector_margin_m)[0]
    rows = np.unique(near)
    gaps = np.flatnonzero(np.diff(rows) > 1)
    kept = [0.0]
    for middle in (arc[rows[gaps]] + arc[rows[gaps + 1]]) / 2:
        if middle - kept[-1] >= rules.min_length_m:
            kept.append(middle)
    if len(kept) > 1 and arc[-1] - kept[-1] < rules.min_length_m:
        kept.pop()
    boundary = arc[np.searchsorted(arc, kept)]
    opening = np.maximum(boundary - rules.lead_m, 0)
    track = polyline.without_repeats(scene.ego.xy)
    return SectionSplit(track, boundary, opening, np.searchsorted(arc, opening))


def section_table(scene: Scene, sections: SectionSplit) -> Sections:
    """What opens the sections."""
    track = sections.track - origin(scene)
    arc, blocks = polyline.arc_lengths(track), []
    for first in range(0, max(len(track) - 1, 1), BLOCK_ROWS):
        points = track[first : first + BLOCK_ROWS + 1]
        middle = points[len(points) // 2]
        blocks.append([*middle, np.hypot(*(points - middle).T).max(), arc[first + len(points) - 1]])
    return Sections(segment_table(track), np.transpose(blocks), sections.opening_arc, sections.opening_row)


def signal_table(scene: Scene, sections: SectionSplit) -> Signals:
    """The logged lights. One without a position is always UNKNOWN."""
    placed = {index: signal for index, signal in enumerate(scene.signals) if signal.xy is not None}
    state, section = np.zeros((scene.rows, len(scene.signals)), np.int8), np.zeros(len(scene.signals), int)
    for index, signal in placed.items():
        state[:, index] = signal.state
    section[list(placed)] = sections.section_of([np.reshape(signal.xy, (1, 2)) for signal in placed.values()])  # type: ignore[arg-type]
    return Signals(state, section)
