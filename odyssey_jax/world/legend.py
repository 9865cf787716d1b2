"""The scene's own names, coordinates and faults, which a World does not have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from odyssey_jax.rules import Rules
from odyssey_jax.scene.log_infractions import log_infractions
from odyssey_jax.scene.scorability import route_fault, why_unscorable
from odyssey_jax.scene.types import Scene, benchmark_number
from odyssey_jax.world.log_table import origin
from odyssey_jax.world.start import fallbacks
from odyssey_jax.world.tables import World


@dataclass(frozen=True)
class Legend:
    """What turns the numbers of a Trace back into the scene's own names and coordinates."""

    origin: Float[np.ndarray, "2"]
    tracks: Sequence[str]
    roadblocks: Sequence[str]  # of the route
    span_m: float
    section_ticks: Sequence[int]  # from each section's opening until its clock has passed the log's last row
    trusted: bool  # whether the route fits the log
    log_charges: Sequence[Sequence[Any]]  # the fields of each `LogInfraction`, so that a Legend is plain JSON
    flaw: str  # what is wrong with the scene, if that bears on every score
    unscorable: bool  # whether that flaw leaves the scene out of the sheet
    has_lane_map: bool
    scripts: Sequence[
        Sequence[Any]
    ] = ()  # for each scripted actor: its track's number, `hazard` and `meet_m`

    @classmethod
    def of(cls, scene: Scene, tables: World) -> "Legend":
        """The legend of a scene and its unpadded tables."""
        rules, span_m = _rules_of(tables), float(tables.route.span[1] - tables.route.span[0])
        barrier = why_unscorable(scene, span_m, rules)
        return cls(
            origin=origin(scene),
            tracks=tuple(track.id for track in scene.tracks),
            roadblocks=tuple(scene.route.roadblocks),
            span_m=span_m,
            section_ticks=(scene.rows - np.asarray(tables.sections.opening_row)).tolist(),
            trusted=bool(tables.route.trusted),
            log_charges=log_infractions(scene, rules),
            flaw=barrier or "; ".join(filter(None, [route_fault(scene), *fallbacks(scene, rules.episode)])),
            unscorable=bool(barrier) and benchmark_number(scene.provenance) is None,
            has_lane_map=scene.has_lane_map,
            scripts=[
                (number, track.script.hazard, float(track.script.meet_m))
                for number, track in enumerate(scene.tracks)
                if track.script
            ],
        )

    def track(self, number: int) -> str:
        """The id of an actor. A user's own traffic may number actors that the scene does not have."""
        return self.tracks[number] if number < len(self.tracks) else str(number)


def _rules_of(tables: World) -> Rules:
    """The official rules, with the values that these tables were built for."""
    rules = Rules.official()
    for name, value in tables.prepared_with:
        group, _, field = name.partition(".")
        rules = rules.replace(**{group: getattr(rules, group).replace(**{field: value})})
    return rules
