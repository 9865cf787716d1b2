"""One move of the whole fleet.

The release moves vehicles one at a time, so each sees those before it a tick further on. Where a
vehicle gets to does not depend on its leader, only its next speed does. So all move at once here, and
each sees the earlier ones in their new places, at the speed that their last acceleration leads to.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from odyssey_jax.geometry.boxes import Boxes
from odyssey_jax.geometry.frames import norm, ratio
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.rules import Rules
from odyssey_jax.sim import idm
from odyssey_jax.sim.reactive import leaders, routes, strips
from odyssey_jax.sim.reactive.fleet import Fleet, expand, join
from odyssey_jax.world.bodies import Actors, Ego
from odyssey_jax.world.fleet_tables import Rails

_LAST = 2**31 - 1  # the order of a body that does not move with the fleet


def move(
    fleet: Fleet,
    box: Boxes,
    ego: Ego,
    obstacles: Actors,
    rails: Rails,
    lights: routes.Lights,
    rules: Rules,
    dt: Float[Array, ""],
) -> tuple[Fleet, Boxes]:
    """The fleet and its boxes `dt` seconds later."""
    line = strips.outline(fleet, rails)
    moved = fleet.replace(
        arc=fleet.arc + dt * fleet.speed, speed=jnp.maximum(fleet.speed + dt * fleet.accel, 0)
    )
    moved_box = moved.box(rails)
    footprint = strips.footprint(line, fleet, box, rules.idm.headway_s)
    moved_footprint = strips.footprint(line, moved, moved_box, rules.idm.headway_s)
    bounds = strips.bounding_box(
        join(footprint, moved_footprint, axis=0), _chord_frame(line, fleet, box, rules)
    )

    corridor = strips.corridor(line, fleet, box)
    red_gap = leaders.red_light_gap(fleet, corridor, footprint, rails, lights)
    body, ego_box = 1 + jnp.arange(len(fleet.arc)), expand(ego.box, 0)
    seekers = leaders.Seekers(fleet.active, body, fleet.order, corridor, footprint, bounds, red_gap)
    bodies = leaders.Bodies(
        present=jnp.concatenate([jnp.ones(1, bool), fleet.active, obstacles.present]),
        order=jnp.pad(fleet.order, (1, len(obstacles.id)), constant_values=_LAST),
        bounds=join(ego_box, bounds, obstacles.box),
        shapes=join(_as_chain(ego_box), footprint, _as_chain(obstacles.box), moved_footprint),
    )
    leader, gap = leaders.find(seekers, bodies)

    speeds = jnp.concatenate([ego.center_speed[None], fleet.speed, jnp.zeros(len(obstacles.id)), moved.speed])
    alignment = bodies.shapes.cos[0, leader] * box.cos + bodies.shapes.sin[0, leader] * box.sin
    leader_speed = jnp.where(leader == leaders.NONE, 0, speeds[leader] * alignment)
    gap = jnp.where(gap < FAR, gap, fleet.remaining - fleet.length / 2)
    accel = idm.acceleration(fleet.speed, routes.desired_speed(fleet, rules), gap, leader_speed, rules.idm)
    return moved.replace(speed=jnp.maximum(fleet.speed + dt * accel, 0), accel=accel), moved_box


def _chord_frame(line: strips.Outline, fleet: Fleet, box: Boxes, rules: Rules) -> Boxes:
    """The direction from the centre to the front of the footprint, which gives the tightest bounds."""
    x, y = line.at((fleet.arc + fleet.length / 2 + rules.idm.headway_s * fleet.speed)[None])
    dx, dy = x[0] - box.x + box.cos * fleet.length / 2, y[0] - box.y + box.sin * fleet.length / 2
    return box.replace(cos=ratio(dx, norm(dx, dy), if_zero=1.0), sin=ratio(dy, norm(dx, dy)))


def _as_chain(boxes: Boxes) -> Boxes:
    return jax.tree.map(lambda values: jnp.tile(values[None], (1 + strips.PIECES, 1)), boxes)
