"""The result row of an episode."""

import numpy as np

from odyssey_jax.scene.types import ActorKind

from .areas import area_flags, off_road_penalty
from .collisions import charged_collisions
from .completion import completion
from .frames import Frames
from .geometry import HANDOFF
from .lane_choice import counted_credits, lane_columns
from .red_lights import charged_roadblocks
from .ride import comfort, efficiency


def score(scene, episode, *, prefix_scan=True):
    """The official result columns, unrounded and with NaN for blank, plus the charges behind them.

    Without `prefix_scan` RC is NaN where it needs that scan. P_SD, and so RouteDS, is 0 there anyway.
    """
    frames = Frames(episode)
    rc, p_sd = completion(scene, episode, prefix_scan=prefix_scan)
    collisions, p_col, p_off = [], np.nan, np.nan
    if frames.count >= 2:
        flags = area_flags(scene, frames)
        collisions = charged_collisions(frames, flags)
        p_col = float(np.prod([0.5 if box["kind"] == ActorKind.PEDESTRIAN else 0.6 for _, box in collisions]))
        p_off = off_road_penalty(frames, flags)
    red_lights = charged_roadblocks(scene, frames)
    p_tl = 0.7 ** len(red_lights)
    lanes = lane_columns(counted_credits(scene, frames))
    compliant_rc = 0.0 if p_sd == 0 and not prefix_scan else rc * p_sd
    return {
        "scene": scene.name,
        "react": episode.traffic,
        "steps": episode.steps,
        "term_reason": episode.term_reason,
        "RouteDS": 100 * compliant_rc * p_col * p_off * p_tl * lanes["P_PLC"],
        "RC": rc,
        "P_SD": p_sd,
        "P_col": p_col,
        "P_off": p_off,
        "P_TL": p_tl,
        **lanes,
        "Eff": efficiency(scene, frames),
        "Comf": comfort(frames.acceleration, frames.heading),
        "collision_count": len(collisions),
        "tl_violation_count": len(red_lights),
        "collisions": [(HANDOFF + i, box["id"]) for i, box in collisions],
        "red_lights": [(HANDOFF + i, roadblock) for i, roadblock in red_lights],
    }
