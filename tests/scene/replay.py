"""The plain reference's verdict on an ego that passes exactly through given poses, with no actors."""

import numpy as np

from tests.reference import Episode, score
from tests.reference.actors import BOX
from tests.reference.ego import logged_poses
from tests.reference.span import Referee


def replayed(scene, ego=None):
    """The result row for the poses of `ego`, by default the scene's own log."""
    poses, referee = logged_poses(scene.ego if ego is None else ego), Referee(scene)
    for tick in range(1, len(poses)):
        if reason := referee.verdict(tick, poses[tick, :2], exhausted=False):
            break
    count = tick + 1
    episode = Episode(
        steps=tick,
        term_reason=reason or "time_limit",
        ego=np.column_stack([poses[:count], np.ones(count), np.zeros((count, 2))]),
        yaw_rate=np.zeros(count),
        section_open_ticks=np.zeros(1),
        actors=[np.zeros(0, BOX)] * count,
        lights=[{}] * count,
        dropped=frozenset(),
    )
    return score(scene, episode, prefix_scan=False)
