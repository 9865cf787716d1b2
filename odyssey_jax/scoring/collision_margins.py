"""Each road user's margin to a collision that would be the ego's fault, for the smooth form of P_col.

Any touch of an actor that stands is the ego's fault, but of one that moves only a touch with the front
bumper. So the margin is measured from the whole ego to the former, and from the bumper to the latter. It then
changes its sign where the exact score jumps, also between hitting a crossing actor and being hit by it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from odyssey_jax.geometry.boxes import Boxes, separation
from odyssey_jax.geometry.frames import into_axes, norm
from odyssey_jax.geometry.swept import swept_separation
from odyssey_jax.rules import EGO_LENGTH_M, EGO_WIDTH_M, Rules
from odyssey_jax.scene.types import ActorKind
from odyssey_jax.scoring.rule import DrivenPath
from odyssey_jax.world.state import State
from odyssey_jax.world.tables import World
from odyssey_jax.xla import smallest

CLEAR_M = 50.0  # the clearance of an ego with no road user near it
WATCHED = 32  # the nearest road users of each tick
WINDOW_TICKS = 5  # before and after the nearest tick
STANDING_M = 2.0  # the least margin to any actor of an ego that stands, and so cannot be at fault
# The bumper does not hit what draws away from it. The least margin is the way that an actor gains on the ego
# in this time, beyond this speed.
RECEDING_S, RECEDING_MPS = 2.0, 1.0
_BLOCK = 128  # tracks whose margins are computed together, which bounds the memory


class Encounters(NamedTuple):
    """The nearest road users, in the frame of the ego's centre."""

    actor: Int[Array, "*ticks watched"]  # -1 in unused rows
    walks: Bool[Array, "*ticks watched"]
    stands: Bool[Array, "*ticks watched"]
    ego_stands: Bool[Array, "*ticks"]
    motion: Float[Array, "*ticks watched 7"]  # the fields of `Boxes`, and how fast it gains on the ego


def watch(world: World, state: State, rules: Rules) -> Encounters:
    """What the margins need of each tick."""
    ego, actors, stopped_mps = state.ego.box, state.actors, rules.collision.stopped_mps
    scored = actors.present & (actors.kind <= ActorKind.BICYCLE)
    gap = jnp.where(scored, jnp.maximum(separation(ego, actors.box), 0), jnp.inf)
    slot, used = smallest(lax.stop_gradient(gap), WATCHED, CLEAR_M)
    columns = jnp.broadcast_arrays(*jax.tree.leaves(actors.box), actors.vx, actors.vy)
    *box, vx, vy = jnp.unstack(jnp.stack(columns, axis=1)[slot], axis=1)
    gains = into_axes(vx, vy, ego.cos, ego.sin)[0] - state.ego.speed
    return Encounters(
        actor=jnp.where(used, actors.id[slot], -1),
        walks=actors.kind[slot] == ActorKind.PEDESTRIAN,
        stands=norm(vx, vy) <= stopped_mps,
        ego_stands=state.ego.center_speed <= stopped_mps,
        motion=jnp.stack([*jax.tree.leaves(Boxes(*box).seen_from(ego)), gains], axis=1),
    )


def least_margins(
    path: DrivenPath, seen: Encounters, sideswiped: Bool[Array, " tracks"]
) -> tuple[Float[Array, " tracks"], Bool[Array, " tracks"]]:
    """Each track's least margin over the episode, up to `CLEAR_M`, and whether it is a pedestrian.

    The whole ego also counts for the tracks that it has been charged for touching with its side.
    """
    tracks, (ticks, watched) = len(sideswiped), seen.actor.shape
    actor = jnp.where(path.scored[:, None] & (seen.actor >= 0), seen.actor, tracks)
    whole = seen.stands | sideswiped[seen.actor]
    length, box, floor = _measured(lax.stop_gradient(seen.motion), whole, seen.ego_stands[:, None])
    blame = jnp.maximum(separation(Boxes(0.0, 0.0, 1.0, 0.0, length, EGO_WIDTH_M), box), floor)  # type: ignore[arg-type]
    least = jnp.full(tracks, CLEAR_M).at[actor].min(blame, mode="drop")
    places = jnp.where(blame == least[actor], jnp.arange(blame.size).reshape(blame.shape), -1)
    place = jnp.full(tracks, -1, jnp.int32).at[actor].max(places, mode="drop")
    at_risk = jnp.where(floor <= 0, actor, tracks)

    def window(track: Int[Array, ""], tick: Int[Array, ""], row: Int[Array, ""]) -> Float[Array, "window 7"]:
        """Its motion around its nearest tick, which stands in for those on which it cannot be hit."""
        around = jnp.clip(tick + jnp.arange(-WINDOW_TICKS, WINDOW_TICKS + 1), 0, ticks - 1)
        rows = jnp.max(jnp.where(at_risk[around] == track, jnp.arange(watched)[None], -1), axis=1)
        return seen.motion[jnp.where(rows >= 0, around, tick), jnp.where(rows >= 0, rows, row)]

    at = jnp.divmod(jnp.maximum(place, 0), watched)
    windows = jax.vmap(window)(jnp.arange(tracks), *at), whole[at], seen.ego_stands[at[0]]
    margins = lax.map(lambda one: _swept_margin(*one), windows, batch_size=_BLOCK)
    return jnp.where(place >= 0, jnp.minimum(margins, CLEAR_M), CLEAR_M), seen.walks[at]


@jax.checkpoint
def _swept_margin(
    motion: Float[Array, "window 7"], whole: Bool[Array, ""], ego_stands: Bool[Array, ""]
) -> Float[Array, ""]:
    length, box, floor = _measured(motion, whole, ego_stands)
    return jnp.maximum(swept_separation(length, jnp.float32(EGO_WIDTH_M), box), floor[WINDOW_TICKS])


def _measured(
    motion: Float[Array, "... 7"], whole: Bool[Array, "..."], ego_stands: Bool[Array, "..."]
) -> tuple[Float[Array, "..."], Boxes, Float[Array, "..."]]:
    """The length of the ego or of its bumper, the actors as seen from there, and their least margins."""
    x, *rest, gains = jnp.unstack(motion, axis=-1)
    length = jnp.where(whole, EGO_LENGTH_M, 0.0)
    floor = jnp.where(whole, -CLEAR_M, RECEDING_S * (gains - RECEDING_MPS))
    return length, Boxes(x - (EGO_LENGTH_M - length) / 2, *rest), jnp.where(ego_stands, STANDING_M, floor)
