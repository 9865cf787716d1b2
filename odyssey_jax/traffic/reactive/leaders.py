"""What each vehicle follows: of all that touches its path, the nearest to its own footprint.

The gap that the IDM is given is the straight distance between the two footprints [m], not one along the path.
The stop line of a red light counts as a leader that stands still.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.backward import with_slope_of
from odyssey_jax.geometry.boxes import Boxes, separation
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.loops import for_each, for_range, only_if
from odyssey_jax.scene.types import Light
from odyssey_jax.traffic.reactive.corridors import (
    FarPaths,
    chain_distance,
    chains_touch,
    nearest_pair_distance,
)
from odyssey_jax.traffic.reactive.fleet import Fleet, Slots
from odyssey_jax.traffic.reactive.routes import Lights, light_of
from odyssey_jax.traffic.reactive.slots import Packed, count_true, first_where
from odyssey_jax.world.fleet_tables import REMEMBERED_LEGS, Baselines
from odyssey_jax.xla import decided, first_true, for_cpu, last_true, one_by_one, rows_where, stored

NONE = -1
_BLOCK = 16  # vehicles that search together
_INDEX_BITS = 11
_NO_KEY = 0x7F000000


class Bodies(NamedTuple):
    """What may lead: the ego, then the fleet, then the obstacles. The first wins a tie.

    `shapes` has one chain for each body, and then one more for each vehicle, as it is after its move.
    """

    present: Bool[Array, " bodies"]
    order: Int[Array, " bodies"]  # a vehicle sees those of a lower order after their move
    ignores: Int[Array, " bodies"]  # the one body that a vehicle does not see, or `NONE`
    bounds: Packed
    shapes: Packed


def red_light_gap(
    fleet: Fleet,
    corridor: Packed,
    far_paths: FarPaths,
    footprint: Packed,
    baselines: Baselines,
    lights: Lights,
) -> Slots:
    """The gap to the next stop line that is red for each vehicle, or `FAR`."""
    baseline = fleet.path.baseline[-REMEMBERED_LEGS:]
    stops = stored(jnp.moveaxis(stored(baselines.stop_box[baseline]), -1, 0))
    red = stored(light_of(baseline, baselines, lights) == Light.RED) & (Boxes(*stops).length > 0)
    first = first_where(red & chains_touch(corridor[:, :, None], stops[:, None]), baseline)
    near_far_path = red & chains_touch(far_paths.bounds[:, None, None], stops[:, None])

    def search_far_path(slot: Int[Array, ""], first: Int[Array, " slots"]) -> Int[Array, " slots"]:
        leg = first_true(red[:, slot] & far_paths.touches(slot, stops[:, None, :, slot], baselines))
        return first.at[slot].set(jnp.where(leg < len(baseline), baseline[leg, slot], -1))

    unsure = stored(fleet.active & (first < 0) & (count_true(near_far_path) > 0))
    first = for_each(unsure, search_far_path, first)
    stop = stored(baselines.stop_box[first].T[:, None])
    again = nearest_pair_distance(footprint, stop, jnp.arange(len(first)))
    return jnp.where(first >= 0, with_slope_of(chain_distance(footprint, stop), again), FAR)


def find(
    corridor: Packed, far_paths: FarPaths, bodies: Bodies, nearer_than: Slots, baselines: Baselines
) -> tuple[Int[Array, " slots"], Slots, Bool[Array, " slots"]]:
    """Each leader as a column of `bodies.shapes` or `NONE`, its gap [m], and if it is past the corridor."""
    if for_cpu():
        in_corridor, gap = _search(corridor, bodies, nearer_than)
        leader, gap = _search_far_paths(far_paths, lax.stop_gradient(bodies), baselines, in_corridor, gap)
    else:
        given = lax.stop_gradient((corridor, far_paths, bodies, nearer_than))
        in_corridor, leader, gap = decided(_search_part_by_part(*given, baselines))
    again = nearest_pair_distance(bodies.shapes[..., 1 : 1 + len(gap)], bodies.shapes, leader)
    return leader, jnp.where(leader == NONE, nearer_than, with_slope_of(gap, again)), leader != in_corridor


def _search_part_by_part(
    corridor: Packed, far_paths: FarPaths, bodies: Bodies, nearer_than: Slots, baselines: Baselines
) -> tuple[Int[Array, " slots"], Int[Array, " slots"], Slots]:
    """For an accelerator, on which all vehicles cost as much as one. The corridor is part -1."""

    def visit(part: Int[Array, ""], found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        in_corridor, leader, gap = found
        nearer, gap = _search(jnp.where(part < 0, corridor, far_paths.part(part, baselines)[1]), bodies, gap)
        return jnp.where(part < 0, nearer, in_corridor), jnp.where(nearer == NONE, leader, nearer), gap

    none = jnp.full(nearer_than.shape, NONE, jnp.int32)
    parts = jnp.max(far_paths.parts, where=bodies.present[1 : 1 + len(none)], initial=0)
    return for_range(jnp.int32(-1), parts, visit, (none, none, nearer_than))


def _search_far_paths(
    far_paths: FarPaths, bodies: Bodies, baselines: Baselines, leader: Int[Array, " slots"], gap: Slots
) -> tuple[Int[Array, " slots"], Slots]:
    """Gaps are straight lines, so a body on a far path that bends back may be the nearest of all."""
    count, slots, bounds = len(bodies.present), len(gap), Boxes(*bodies.bounds)

    def may_lead(slot: Int[Array, ""]) -> Bool[Array, " bodies"]:
        own, far_path = stored((bodies.bounds[:, 1 + slot], far_paths.bounds[:, slot]))
        seen = bodies.present & (jnp.arange(count) != 1 + slot)
        seen &= jnp.arange(count) != bodies.ignores[1 + slot]
        seen &= separation(Boxes(*far_path), bounds) <= 0
        return seen & (separation(Boxes(*own), bounds) < gap[slot])

    def search(slot: Int[Array, ""], found: tuple[Array, Array]) -> tuple[Array, Array]:
        own = stored(bodies.shapes[..., 1 + slot])

        def test(body: Int[Array, ""], best: tuple[Array, Array]) -> tuple[Array, Array]:
            column = jnp.where(bodies.order[body] < bodies.order[1 + slot], body + count - 1, body)
            shape = stored(bodies.shapes[..., column])
            distance = only_if(
                far_paths.touches(slot, shape[..., None], baselines)[0],
                lambda: chain_distance(own, shape),
                best[1],
            )
            return jnp.where(distance < best[1], column, best[0]), jnp.minimum(distance, best[1])

        best = for_each(stored(may_lead(slot)), test, (leader[slot], gap[slot]))
        return jax.tree.map(lambda values, new: values.at[slot].set(new), found, best)

    return for_each(stored(bodies.present[1 : 1 + slots] & (far_paths.parts > 0)), search, (leader, gap))


@one_by_one
def _search(corridor: Packed, bodies: Bodies, nearer_than: Slots) -> tuple[Int[Array, " slots"], Slots]:
    def block(number: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        start = number * _BLOCK
        part = _nearest_first(_block_of(corridor, start), 1 + start, bodies, _block_of(nearer_than, start))
        return jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 0), found, part)

    blocks = (last_true(bodies.present[1 : 1 + len(nearer_than)]) + _BLOCK) // _BLOCK
    return lax.fori_loop(0, blocks, block, (jnp.full(nearer_than.shape, NONE), nearer_than))


def _nearest_first(
    corridor: Packed, first_body: Int[Array, ""], bodies: Bodies, nearer_than: Float[Array, " block"]
) -> tuple[Int[Array, " block"], Float[Array, " block"]]:
    """Bounding boxes give a lower bound of each gap. Exact tests go on until no bound is below the best."""
    own = stored(jax.tree.map(lambda values: _block_of(values, first_body), bodies))
    count = len(bodies.present)
    own_body = first_body + jnp.arange(_BLOCK)

    def key_of(body: Int[Array, ""]) -> Int[Array, " block"]:
        bounds = stored(bodies.bounds[:, body])
        near = chains_touch(corridor, bounds[:, None, None]) & own.present
        near = near & (body != own_body) & (body != own.ignores)
        least = jnp.maximum(separation(Boxes(*own.bounds), Boxes(*bounds)), 0)
        # With the index in the low bits of the distance, one integer minimum finds both.
        return jnp.where(near, _bits(least) >> _INDEX_BITS << _INDEX_BITS | body, _NO_KEY)

    keys = stored(rows_where(bodies.present, key_of, jnp.full(_BLOCK, _NO_KEY)))

    def test(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, leader, gap = carry
        index = jnp.where(key < _NO_KEY, key & (1 << _INDEX_BITS) - 1, 0)
        index = stored(jnp.where(bodies.order[index] < own.order, index + count - 1, index))
        shape = stored(bodies.shapes[..., index])
        distance = chain_distance(own.shapes, shape)
        leads = stored((key < _NO_KEY) & (distance < gap) & chains_touch(corridor, shape))
        key = jnp.min(stored(jnp.where(keys > key[None], keys, _NO_KEY)), axis=0)
        return key, jnp.where(leads, index, leader), jnp.where(leads, distance, gap)

    start = jnp.min(keys, axis=0), jnp.full(_BLOCK, NONE), nearer_than
    return lax.while_loop(lambda carry: jnp.any(carry[0] < _bits(carry[2])), test, start)[1:]


def _block_of(values: Array, start: Int[Array, ""]) -> Array:
    return stored(lax.dynamic_slice_in_dim(values, start, _BLOCK, axis=-1, allow_negative_indices=False))


def _bits(distance: Float[Array, "..."]) -> Int[Array, "..."]:
    """Integers in the order of distances that are not negative."""
    return lax.bitcast_convert_type(distance, jnp.int32)
