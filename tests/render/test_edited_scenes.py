"""An edited scene, drawn from the Gaussians that were made before the edit."""

import dataclasses

import numpy as np

import odyssey_jax as oj
from odyssey_jax.campaign.frames import logged_frames
from render_bridge.ground import level
from render_bridge.placement import Placement
from render_bridge.synthetic import synthetic_gaussians, with_added_actors
from tests.hazards.junction import LANE_Y, ROWS, START_X, plain
from tests.reference.staging import actor


def test_added_actors_are_drawn_moved_ones_elsewhere_and_removed_ones_not_at_all():
    scene = dataclasses.replace(plain(), tracks=(actor("parked", [[START_X + 30, LANE_Y - 7]] * ROWS),))
    gaussians = synthetic_gaussians(scene)
    poses = level(np.array([[30.0, -7, 0]]), 0.8)
    car = dataclasses.replace(
        gaussians.actors["parked"], rows=np.zeros(1, int), poses=poses, static=True, fitted=True
    )
    gaussians = dataclasses.replace(gaussians, actors={"parked": car})

    def places(edited):
        placement = Placement(with_added_actors(gaussians, edited), edited)
        return placement.placed(next(logged_frames(edited, None)))[2][:, :2, 3].round(1).tolist()

    removed = oj.remove_actors(scene, "parked")
    assert places(scene) == [[30, -7]] and places(removed) == []
    assert places(oj.add_actor(scene, "cone", at_m=50, left_m=2)) == [[30, -7], [50, 2]]
    assert places(oj.move_actor(scene, "parked", at_m=60, left_m=-7)) == [[60, -7]]
    assert places(oj.add_actor(removed, at_m=40, id="parked")) == [[40, 0]]
