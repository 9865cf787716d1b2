"""Seeded short scenes on maps as irregular as real ones, for training. Their actors react to nothing.

Towns have square junctions far apart, lanes of one width and no car in a lane that does not drive. These have
driveways, slip roads, lanes that fork, merge or end, cars parked in lanes, cones, noisy boxes and maps that
end soon after the log. Their maps are completed as those of imported logs are.
"""

import contextlib
from dataclasses import replace
from itertools import count

import numpy as np

from odyssey_jax.errors import InputError
from odyssey_jax.generate.irregular.actors import random_actors
from odyssey_jax.generate.irregular.drive import random_drive
from odyssey_jax.generate.irregular.roads import Network
from odyssey_jax.scene.assembly import assemble
from odyssey_jax.scene.types import RoadMap, Scene

AXES_SHARE = 0.3  # of scenes have an SD graph on the roads' axes. The others derive theirs from the lanes
SPEED_LIMITS_MPS = None, None, None, 8.3, 11.1, 13.9  # one for a whole map. Most logs know none


def irregular_scene(seed: int) -> Scene:
    """A drive of up to 25 s, in which the rules charge the logged ego nothing.

    >>> irregular_scene(0).name
    'irregular-0000'
    """
    for attempt in count():
        with contextlib.suppress(InputError):  # such as a route that crosses itself
            scene = _drawn(np.random.default_rng([seed, attempt]), seed)
            if not scene.provenance["warnings"]:
                break
    return scene


def _drawn(rng: np.random.Generator, seed: int) -> Scene:
    network = Network(rng)
    drive = random_drive(rng, network)
    limit = SPEED_LIMITS_MPS[rng.integers(len(SPEED_LIMITS_MPS))]
    lanes = tuple(replace(lane, speed_limit_mps=limit) for lane in network.lanes.values())
    return assemble(
        name=f"irregular-{seed:04d}",
        ego=drive.log,
        tracks=random_actors(rng, network, drive),
        road=RoadMap(lanes=lanes, areas=tuple(network.areas)),
        sd_graph=network.sd_graph() if rng.random() < AXES_SHARE else None,
        provenance={"source": "irregular", "seed": int(seed)},
    )
