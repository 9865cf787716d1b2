"""One scripted actor of one episode, and what came of its variants."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float

from odyssey_jax.analysis.avoidance import Variants
from odyssey_jax.campaign.planner_lookup import resolve_planner
from odyssey_jax.engine.failures import blaming
from odyssey_jax.engine.host_planner import HostPlanner
from odyssey_jax.engine.pool import EpisodeSpec
from odyssey_jax.episode.cache import keep_compilations
from odyssey_jax.episode.planner import Planner
from odyssey_jax.errors import InputError
from odyssey_jax.geometry.segments import FAR
from odyssey_jax.scene.script import NEVER_S, PARAMETERS
from odyssey_jax.scoring.collisions import Collisions
from odyssey_jax.scoring.hazards import AVOIDED, COLLISION, CONTACT, NOT_PASSED, NOT_REACHED
from odyssey_jax.world.legend import Legend
from odyssey_jax.world.scripts import Scripts
from odyssey_jax.world.state import End, State, Trace

CLEAR_SO_FAR, CONTACT_SO_FAR = "clear so far", "contact so far"  # the outcomes of an episode that goes on
COLUMNS = "outcome", "avoidable", "time_s", "impact_mps", "clearance_m"


class Met(NamedTuple):
    """How the ego has met one scripted actor so far. The last four are fields of `ScriptState`."""

    end: Any
    charged: Any
    started_s: Any
    clearance_m: Any
    impact_mps: Any
    ego_m: Any

    @classmethod
    def of(cls, episode: State | Trace, slot: int | Array, track: int | Array) -> Self:
        """On the host or on the device, with any leading axes."""
        state, contacts = episode.scripts, episode.tally.parts[Collisions].contacts
        assert state is not None
        charged = (contacts.charged & (contacts.actor == track)).any(axis=-1)
        measured = (column[..., slot] for column in (state.started_s, state.clearance_m, state.impact_mps))
        return cls(episode.end, charged, *measured, state.ego_m)  # type: ignore[call-arg]


@dataclass(eq=False, kw_only=True)
class Case(EpisodeSpec):
    """An episode, in which the parameters of the actor in one slot may be varied."""

    legend: Legend
    slot: int | None = None

    @functools.cached_property
    def scripts(self) -> Scripts:
        """Those of its scene, on the host."""
        return self.tables.load().scripts

    @property
    def track(self) -> int:
        """The actor's number."""
        return self.legend.scripts[self.slot or 0][0]

    def variants(self, values: Mapping[str, Float[np.ndarray, " variants"]]) -> Variants:
        """These values, with the actor's own for the other parameters."""
        own = dict(zip(PARAMETERS, self.scripts.parameters[:, self.slot], strict=True))
        return np.column_stack(np.broadcast_arrays(*(own | dict(values)).values())).astype(np.float32)

    def varied(self, variant: Float[np.ndarray, "14"]) -> Self:
        """The episode of one variant."""
        parameters = np.full((len(PARAMETERS), len(self.legend.scripts)), np.nan, np.float32)
        parameters[:, self.slot] = variant
        return replace(self, parameters=parameters, failure=None)

    def outcome(self, met: Met) -> dict[str, Any]:
        """One variant's, as in `Results.hazards`. Only a collision is certain while the episode goes on."""
        touched, begun = met.clearance_m <= 0, met.started_s < NEVER_S
        if met.charged:
            outcome = COLLISION
        elif met.end == End.RUNNING:
            outcome = CONTACT_SO_FAR if touched else CLEAR_SO_FAR
        elif touched or not begun or met.clearance_m >= FAR:
            outcome = CONTACT if touched else NOT_REACHED
        else:
            outcome = NOT_PASSED if met.ego_m < self.legend.scripts[self.slot or 0][2] else AVOIDED
        measured = outcome != NOT_REACHED and met.clearance_m < FAR
        return {
            "outcome": outcome,
            "time_s": round(float(met.started_s), 3) if begun else np.nan,
            "impact_mps": float(met.impact_mps) if touched else np.nan,
            "clearance_m": max(float(met.clearance_m), 0.0) if measured else np.nan,
        }

    def check(self) -> None:
        """An error of the machine or of a sensor says nothing about the planner."""
        if self.failure and self.failure.status != "model_fail":
            raise InputError(f"{self.name}: {self.failure.reason}")


@contextlib.contextmanager
def opened(given: Any, seed: int) -> Iterator[Planner | HostPlanner]:
    """Any planner that `evaluate` takes. One that is made here is closed afterwards."""
    keep_compilations()
    planner = resolve_planner(given)
    try:
        if isinstance(planner, HostPlanner):
            planner._take_seed(seed)
        with blaming(planner):
            yield planner
    finally:
        if isinstance(planner, HostPlanner) and planner is not given:
            planner.close()
