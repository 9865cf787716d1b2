"""When each section opens, in continuous time, so that gradients see what a faster ego does to its traffic.

A section's clock starts on a whole tick, but the ego reaches the opening between two. The section's lead [s]
is how much earlier that was than the middle of the tick. It is within half a tick of zero, and it grows by dt
if the ego comes dt sooner. What follows the clock is then ahead of its place by its velocity times the lead.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from odyssey_jax.geometry.segments import ARC, Segments
from odyssey_jax.rules import DT, WARMUP_TICKS
from odyssey_jax.traffic import replay
from odyssey_jax.traffic.reactive.traffic import Reactive
from odyssey_jax.world.state import State
from odyssey_jax.world.tables import World

CREEPING_MPS = 0.5  # a slower ego counts as this fast, which bounds the gradient

Leads = Float[Array, " sections"]


def opening_lines(world: World) -> Segments:
    """For each section, the segment of the logged drive on which it opens. `arc` is how far along it."""
    track, arc = world.sections.track[:], world.sections.opening_arc[:]
    arc = jnp.where(jnp.isfinite(arc), arc, 0)
    segments = Segments(*track[:, jnp.maximum(jnp.sum(track[ARC][None] <= arc[:, None], axis=1) - 1, 0)])
    return segments._replace(arc=arc - segments.arc)


def next_leads(leads: Leads, lines: Segments, before: State, after: State) -> Leads:
    """The leads after one more tick. Sections open by where the ego was `before` it."""
    box = before.ego.box
    past = (box.x - lines.x) * lines.cos + (box.y - lines.y) * lines.sin - lines.arc
    since_s = past / jnp.maximum(before.ego.speed * (box.cos * lines.cos + box.sin * lines.sin), CREEPING_MPS)
    since_s += lax.stop_gradient(jnp.clip(since_s, 0, DT) - since_s)  # in a bend, it is only nearly so
    opens = (after.opened != before.opened) & (before.tick > WARMUP_TICKS)
    leads = jnp.where(opens, since_s - DT / 2, leads)
    # An ego that stands waits for something on a section's clock, and goes on as much sooner as that does.
    return jnp.where(before.ego.speed < CREEPING_MPS, lax.stop_gradient(leads), leads)


def with_leads(world: World, state: State, leads: Leads) -> State:
    """The State with the actors that follow a section's clock so much further on.

    A reactive vehicle keeps the lead of the clock on which it has joined the fleet.
    """
    actors, reacts = state.actors, type(state.traffic) is Reactive
    if not (reacts or type(state.traffic) is replay.Replay):
        return state
    playback = world.reactive.logged if reacts else world.replay
    _, count, first_slot = replay.clock_entries(playback, state.tick, state.tick - state.opened)
    slot = jnp.arange(len(actors.id))[None] - first_slot[1:, None]
    follows = (slot >= 0) & (slot < count[1:, None])
    if reacts:
        fleet = state.traffic_memory.fleet
        section = world.reactive.candidates.section[fleet.candidate]
        joined = (section[None] == jnp.arange(len(leads))[:, None]) & (fleet.joined > 0)[None]
        follows = lax.dynamic_update_slice_in_dim(follows, joined, world.capacity("slots"), axis=1)
    lead = jnp.sum(jnp.where(follows, leads[:, None], 0), axis=0)
    box = actors.box.replace(x=actors.box.x + lead * actors.vx, y=actors.box.y + lead * actors.vy)
    return state.replace(actors=actors.replace(box=box))
