"""The sections of the logged drive, their clocks, and the signals that follow those clocks."""

from functools import lru_cache
from itertools import pairwise

import numpy as np
import shapely

from odyssey_jax.scene.types import Light

from .geometry import Polyline, arc_lengths

CONNECTOR_REACH = 5.0  # m
SHORTEST_SECTION = 50.0  # m
OPENING_LEAD = 15.0  # m
CLOSED = -1  # the clock row and the opening tick of a closed section

# Scenes hash by identity, so work on a scene is shared by the episodes that are run on it in a row.
per_scene = lru_cache(maxsize=4)


class Sections:
    def __init__(self, scene):
        self.track = Polyline(scene.ego.xy)
        s = arc_lengths(scene.ego.xy)
        connectors = shapely.STRtree([lane.polygon for lane in scene.road.lanes if lane.is_connector])
        flagged = np.unique(connectors.query(shapely.points(scene.ego.xy), "dwithin", CONNECTOR_REACH)[0])
        boundaries = [0.0]
        for last, first in pairwise(flagged):
            midpoint = (s[last] + s[first]) / 2
            if first > last + 1 and midpoint - boundaries[-1] >= SHORTEST_SECTION:
                boundaries.append(midpoint)
        if len(boundaries) > 1 and s[-1] - boundaries[-1] < SHORTEST_SECTION:
            boundaries.pop()
        self.boundaries = s[np.searchsorted(s, boundaries)]
        self.opening_lines = np.maximum(self.boundaries - OPENING_LEAD, 0.0)
        self.opening_rows = np.searchsorted(s, self.opening_lines)
        self.of_signal = {
            signal.connector: self.of(signal.xy)
            for signal in scene.signals
            if signal.xy is not None and np.isfinite(signal.xy).all()
        }

    def of(self, xy):
        """The section of a point, or the earliest section of several points."""
        return int(np.searchsorted(self.boundaries, np.min(self.track.locate(xy)), side="right")) - 1


sections_of = per_scene(Sections)


class Clocks:
    """Which sections are open, and the log row that each shows at `tick`."""

    def __init__(self, scene):
        self.scene = scene
        self.sections = sections_of(scene)
        self.open_ticks = np.full(len(self.sections.boundaries), CLOSED)
        self.tick = 0

    def advance(self, tick, ego):
        self.tick = tick
        reached = self.sections.opening_lines <= self.sections.track.locate(ego.centre)
        self.open_ticks[reached & (self.open_ticks == CLOSED)] = tick

    @property
    def rows(self):
        rows = self.sections.opening_rows + self.tick - self.open_ticks
        return np.where(self.open_ticks == CLOSED, CLOSED, rows)

    def lights(self):
        """The light of each listed connector: RED, GREEN or UNKNOWN."""
        rows = self.rows.tolist()
        lights = {}
        for signal in self.scene.signals:
            section = self.sections.of_signal.get(signal.connector)
            row = CLOSED if section is None else rows[section]
            lights[signal.connector] = _SHOWN[signal.state[row] if 0 <= row < len(signal.state) else 0]
        return lights


_SHOWN = [Light.GREEN if light == Light.YELLOW else light for light in Light]
