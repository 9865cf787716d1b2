"""Efficiency (Eff) and comfort (Comf), which are reported beside RouteDS."""

import numpy as np
from scipy.signal import savgol_filter

from odyssey_jax.scene.types import ActorKind

from .actors import speeds
from .geometry import COARSE, DT, HANDOFF


def efficiency(scene, frames):
    """The ego's speed as a percentage of the moving vehicles', up to the end of the log."""
    last_frame = COARSE * ((scene.rows - 1) // COARSE) - HANDOFF
    window = (frames.actor_frame <= last_frame) & (frames.actors["kind"] == ActorKind.VEHICLE)
    track, speed = frames.actors["track"][window], speeds(frames.actors)[window]
    mover = np.isin(track, track[speed > 1.0])
    frame = frames.actor_frame[window][mover]
    present = np.unique(frame)
    if len(present) < 15:
        return np.nan
    traffic = np.sum(np.bincount(frame, speed[mover])[present] / np.bincount(frame)[present])
    return float(100 * frames.speed[present].sum() / traffic) if traffic > 1e-6 else np.nan


def comfort(acceleration, heading):
    """1 if no limit is reached, else 0. The benchmark's lateral acceleration is always zero."""
    if len(heading) < 7:
        return np.nan

    def rate(signal):
        return savgol_filter(signal, 5, 2, deriv=1, delta=DT)

    smooth, heading = savgol_filter(acceleration, 5, 2), np.unwrap(heading)
    violations = [
        smooth <= -4.05,
        smooth >= 2.40,
        np.abs(rate(smooth)) >= 4.13,
        rate(savgol_filter(np.abs(acceleration), 5, 2)) >= 8.37,
        np.abs(rate(heading)) >= 0.95,
        np.abs(savgol_filter(heading, 7, 3, deriv=2, delta=DT)) >= 1.93,
    ]
    return float(not np.any(violations))
