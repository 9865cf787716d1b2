"""Schematic Gaussians for any Scene, so that camera planners can be tried without a reconstruction."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch.nn.functional import normalize

from odyssey_jax.editing.actors import ADDED
from odyssey_jax.geometry import polyline
from odyssey_jax.scene.types import Light, Scene
from odyssey_jax.world.log_table import origin, rear_axle
from render_bridge.gaussians import Gaussians
from render_bridge.ground import level
from render_bridge.rig import AXLE_HEIGHT_M, Rig
from render_bridge.scene import Actor, GaussianScene, Lamps
from render_bridge.sky import texel_directions
from render_bridge.synthetic import streets
from render_bridge.synthetic.actors import actor_model, signal_model
from render_bridge.synthetic.looks import PLAIN, Look, mottle

FAR_M = 250.0
# Heads hang over the junction, where the front camera still sees them from the stop line.
HEAD_AHEAD_M, HEAD_HEIGHT_M, HEAD_PITCH_M = 12.0, 5.0, 0.9
_EYE_HEIGHT_M = 1.8  # about that of every camera
_SKY_TEXELS = 128


def synthetic_gaussians(scene: Scene, *, scenery: Gaussians | None = None) -> GaussianScene:
    """A flat world with the ego's first logged centre as its origin. `scenery` replaces the streets.

    >>> from odyssey_jax.generate.procedural import procedural_scene
    >>> scene = procedural_scene(0, rows=40)
    >>> set(synthetic_gaussians(scene).actors) == {track.id for track in scene.tracks}
    True
    """
    return gaussians_in(PLAIN, scene, scenery)


def gaussians_in(look: Look, scene: Scene, scenery: Gaussians | None = None) -> GaussianScene:
    """`synthetic_gaussians` in a look. Its haze and its noise are left to the sensor."""
    tracks = {track.id: actor_model(track) for track in scene.tracks}
    models = {
        model: index
        for index, model in enumerate(dict.fromkeys([*map(signal_model, Light), *tracks.values()]))
    }
    heads = _head_poses(scene)
    return GaussianScene(
        anchor=origin(scene),
        rows=scene.rows,
        drive=level(np.column_stack([rear_axle(scene), scene.ego.heading]), AXLE_HEIGHT_M),
        scenery=streets.scenery(scene, origin(scene), look) if scenery is None else scenery,
        sky=_sky(look),
        rig=Rig.nominal(),
        models=tuple(
            model if index < len(Light) else look.lit_model(model) for model, index in models.items()
        ),
        actors={id_: Actor(models[model]) for id_, model in tracks.items()},
        lamps=Lamps(
            tuple(range(len(Light))),
            tuple(heads),
            level(np.reshape([*heads.values()], (-1, 3)), HEAD_HEIGHT_M),
        ),
        far_m=FAR_M if scenery is None else None,
    )


def with_added_actors(gaussians: GaussianScene, scene: Scene) -> GaussianScene:
    """With a schematic model for each actor that was added to the scene after its Gaussians were made."""
    ids = set(scene.provenance.get(ADDED, ())) - gaussians.actors.keys()
    added = [track for track in scene.tracks if track.id in ids]
    actors = {track.id: Actor(index) for index, track in enumerate(added, len(gaussians.models))}
    return replace(
        gaussians, models=(*gaussians.models, *map(actor_model, added)), actors=gaussians.actors | actors
    )


def _head_poses(scene: Scene) -> dict[str, Float[np.ndarray, "3"]]:
    """A head for each signal, in line with its lane. Those of one lane hang in the order of their turns."""
    lit, by_start = {signal.connector for signal in scene.signals}, defaultdict(list)
    feeders = {id_: lane for lane in scene.road.lanes for id_ in lane.successors}
    for lane in scene.road.lanes:
        if lane.id in lit:
            by_start[feeders.get(lane.id, lane)].append(lane)
    poses = {}
    for feeder, connectors in by_start.items():
        line = polyline.without_repeats(feeder.centerline)
        dx, dy = line[1] - line[0] if feeder in connectors else line[-1] - line[-2]
        heading = np.arctan2(dy, dx)
        ahead, left = polyline.direction(np.array([heading, heading + np.pi / 2]))
        connectors.sort(key=lambda lane: float(lane.centerline[-1] @ left))
        for place, lane in enumerate(connectors):
            aside = HEAD_PITCH_M * (place - (len(connectors) - 1) / 2)
            poses[lane.id] = np.append(
                lane.centerline[0] - origin(scene) + HEAD_AHEAD_M * ahead + aside * left, heading
            )
    return poses


def _sky(look: Look) -> Float[torch.Tensor, "6 size size 3"]:
    """Its lower half is the road."""
    rays = normalize(texel_directions(_SKY_TEXELS), dim=-1)
    up, road = rays[..., 2:], torch.tensor(look.lit(look.asphalt), dtype=torch.float32)
    above = torch.lerp(torch.tensor(look.horizon), torch.tensor(look.zenith), up.abs().sqrt())
    if look.haze:
        road = look.haze.over(road, _EYE_HEIGHT_M / up[..., 0].abs())
    if look.clouds:
        layer = rays[..., :2] / (up.abs() + 0.2)
        cover = look.clouds * torch.from_numpy(mottle(layer.numpy(), 1.5, look.seed))[..., None].float()
        above = above.lerp(torch.tensor(look.horizon), cover)
    return torch.where(up > 0, above, road)
