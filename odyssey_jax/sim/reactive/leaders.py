"""What each vehicle follows: of all that touches its corridor, the nearest to its own footprint."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.boxes import Boxes, separation
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.loops import last_true, one_by_one
from odyssey_jax.scene.types import Light
from odyssey_jax.sim.reactive.fleet import Fleet, Slots, expand, pick, row_of
from odyssey_jax.sim.reactive.routes import Lights, light_of
from odyssey_jax.sim.reactive.strips import chain_distance, chains_touch
from odyssey_jax.world.fleet_tables import REMEMBERED_LEGS, Rails

NONE = -1
_BLOCK = 16  # vehicles that search together
_INDEX_BITS = 11
_NO_KEY = 0x7F000000


class Seekers(NamedTuple):
    """The vehicles that look for a leader."""

    active: Bool[Array, " slots"]
    body: Int[Array, " slots"]  # its own place among the `Bodies`
    order: Int[Array, " slots"]
    corridor: Boxes
    footprint: Boxes
    bounds: Boxes  # around the footprint
    nearer_than: Slots


class Bodies(NamedTuple):
    """What may lead: the ego, then the fleet, then the obstacles. The first wins a tie.

    `shapes` has one chain for each body, and then one more for each vehicle, as it is after its move.
    """

    present: Bool[Array, " bodies"]
    order: Int[Array, " bodies"]  # a vehicle sees those of a lower order after their move
    bounds: Boxes
    shapes: Boxes


def red_light_gap(fleet: Fleet, corridor: Boxes, footprint: Boxes, rails: Rails, lights: Lights) -> Slots:
    """The gap to the next stop line that is red for each vehicle, or `FAR`."""
    rail = fleet.path.rail[-REMEMBERED_LEGS:]
    stops = Boxes(*jnp.moveaxis(rails.stop_box[rail], -1, 0))
    red = (light_of(rail, rails, lights) == Light.RED) & (stops.length > 0)
    red &= jnp.any(separation(expand(corridor, 1), expand(stops, 0)) <= 0, axis=0)
    first = jnp.min(jnp.where(red, jnp.arange(REMEMBERED_LEGS)[:, None], REMEMBERED_LEGS - 1), axis=0)
    stop = Boxes(*rails.stop_box[row_of(rail, first)].T[:, None])
    return jnp.where(jnp.any(red, axis=0), chain_distance(footprint, stop), FAR)


def find(seekers: Seekers, bodies: Bodies) -> tuple[Int[Array, " slots"], Slots]:
    """Each leader's column in `bodies.shapes`, or `NONE`, and the gap to it [m]."""
    leader, gap = _search(seekers, bodies)
    again = chain_distance(seekers.footprint, pick(bodies.shapes, leader))
    return leader, jnp.where(leader == NONE, seekers.nearer_than, _with_slope_of(gap, again))


@one_by_one
def _search(seekers: Seekers, bodies: Bodies) -> tuple[Int[Array, " slots"], Slots]:
    def block(number: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        some = jax.tree.map(lambda v: lax.dynamic_slice_in_dim(v, number * _BLOCK, _BLOCK, axis=-1), seekers)
        return jax.tree.map(
            lambda column, part: lax.dynamic_update_slice_in_dim(column, part, number * _BLOCK, 0),
            found,
            _nearest_first(some, bodies),
        )

    blocks = (last_true(seekers.active) + _BLOCK) // _BLOCK
    return lax.fori_loop(0, blocks, block, (jnp.full_like(seekers.body, NONE), seekers.nearer_than))


def _nearest_first(seekers: Seekers, bodies: Bodies) -> tuple[Int[Array, " block"], Float[Array, " block"]]:
    """Bounding boxes give a lower bound of each gap. Exact tests go on until no bound is below the best."""
    count, bounds = len(bodies.present), expand(bodies.bounds, 1)
    body = jnp.arange(count)[:, None]
    near = jnp.any(separation(expand(seekers.corridor, 1), expand(bounds, 0)) <= 0, axis=0)
    near &= bodies.present[:, None] & seekers.active[None] & (body != seekers.body[None])
    least = jnp.maximum(separation(expand(seekers.bounds, 0), bounds), 0)
    # With the index in the low bits of the distance, one integer minimum finds both.
    keys = jnp.where(near, _bits(least) >> _INDEX_BITS << _INDEX_BITS | body, _NO_KEY)

    def undecided(carry: tuple[Array, Array, Array]) -> Bool[Array, ""]:
        key, _, gap = carry
        return jnp.any(key < _bits(gap))

    def test(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, leader, gap = carry
        index = key & (1 << _INDEX_BITS) - 1
        index = jnp.where(bodies.order[index] < seekers.order, index + count - 1, index)
        shape = pick(bodies.shapes, index)
        distance = chain_distance(seekers.footprint, shape)
        leads = (key < _NO_KEY) & (distance < gap) & chains_touch(seekers.corridor, shape)
        key = jnp.min(jnp.where(keys > key[None], keys, _NO_KEY), axis=0)
        return key, jnp.where(leads, index, leader), jnp.where(leads, distance, gap)

    start = jnp.min(keys, axis=0), jnp.full_like(seekers.body, NONE), seekers.nearer_than
    return lax.while_loop(undecided, test, start)[1:]


def _bits(distance: Float[Array, "..."]) -> Int[Array, "..."]:
    """Integers in the order of distances that are not negative."""
    return lax.bitcast_convert_type(distance, jnp.int32)


@jax.custom_jvp
def _with_slope_of(value: Slots, twin: Slots) -> Slots:
    """`value`, with the derivative of `twin`, which is computed only if a derivative is asked for."""
    return value


_with_slope_of.defjvp(lambda values, slopes: (values[0], slopes[1]))
