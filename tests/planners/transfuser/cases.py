"""Seeded inputs, and seeded weights in the release's layout. The golden outputs were made from these."""

import zlib

import numpy as np
from scipy.spatial.transform import Rotation

TIMES = 0.5 * np.arange(1, 9)


def arc(speed, curvature):
    turn = curvature * speed * TIMES
    chord = speed * TIMES * np.sinc(turn / (2 * np.pi))
    return np.stack([chord * np.cos(turn / 2), chord * np.sin(turn / 2), turn], axis=1)


PLANS = np.array(
    [arc(speed, curvature) for speed in (1, 4, 7, 10, 13) for curvature in (-0.02, 0, 0.01, 0.03)]
)


def rig(scale):
    """Three cameras like the benchmark's, each a little askew."""
    mounts = np.tile(np.eye(4), (3, 1, 1))
    turns = Rotation.from_euler("ZYX", [[55, 1, -1], [1, 2, 0.5], [-54, 0, 1]], degrees=True).as_matrix()
    mounts[:, :3, :3] = turns @ [[0, 0, 1], [-1, 0, 0], [0, -1, 0]]
    mounts[:, :3, 3] = [1.6, 0.2, 1.5], [1.7, 0, 1.5], [1.6, -0.2, 1.5]
    intrinsics = np.diag([scale, scale, 1]) @ [[1545, 0, 960], [0, 1545, 560], [0, 0, 1]]
    return {"intrinsics": np.float32([intrinsics] * 3), "camera_to_ego": np.float32(mounts)}


def sample(scale=0.0625):
    """A row of a data set. Its route bends to the left, and ends after 83 m."""
    rng, heading = np.random.default_rng(0), 0.1 + 0.012 * np.arange(120)
    steps, mask = np.stack([np.cos(heading), np.sin(heading)], axis=1), np.arange(120) < 83
    route = np.column_stack([np.cumsum(steps, axis=0) + np.array([-1, 2]), steps, heading]) * mask[:, None]
    actors = rng.normal(size=(64, 7)) * [25, 25, 1, 3, 3, 0.3, 0.1] + [0, 0, 0, 0, 0, 4.5, 2]
    return rig(scale) | {
        "images": rng.integers(0, 256, (3, round(1080 * scale), round(1920 * scale), 3), np.uint8),
        "velocity": np.float32([6, -0.2]),
        "acceleration": np.float32([0.5, 0.8]),
        "command": np.float32([1, 0, 0, 0]),
        "route": np.float32(route),
        "route_mask": mask,
        "plan": np.float32(arc(6.5, 0.02)),
        "actors": np.float32(actors[np.argsort(np.hypot(*actors.T[:2]))]),
        "actors_kind": np.int32(np.arange(64) % 3),
        "bev_bits": rng.integers(0, 256, (128, 128), np.uint8) & rng.integers(0, 256, (128, 128), np.uint8),
    }


def seeded(key, shape):
    """No weight is zero or one, and the signal keeps its size from layer to layer."""
    if key.endswith("plan_anchor"):
        return np.float32(PLANS[..., :2])
    values = np.random.default_rng(zlib.crc32(key.encode())).standard_normal(shape, np.float32)
    if len(shape) <= 1:
        return values / 10 + np.float32(key.endswith(("weight", "running_var")))
    return (
        values
        if any(word in key for word in ("emb.w", "embedding", "freqs", "latent"))
        else values / np.float32(np.sqrt(np.prod(shape[1:])))
    )
