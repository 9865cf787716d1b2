"""The scene's own names and coordinates, which a World does not have."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from odyssey_jax.episode.tables.frame import origin
from odyssey_jax.scene.types import Scene
from odyssey_jax.world.tables import World


@dataclass(frozen=True)
class Legend:
    """What turns the numbers of a Trace back into the scene's own names and coordinates."""

    origin: Float[np.ndarray, "2"]
    tracks: Sequence[str]
    zones: Sequence[str]  # the roadblock of each
    stop_lines: Sequence[str]  # the roadblock of each
    span_m: float

    @classmethod
    def of(cls, scene: Scene, tables: World) -> "Legend":
        """The legend of a scene and its unpadded tables."""

        def roadblocks(positions: Int[np.ndarray, " _"]) -> tuple[str, ...]:
            return tuple(scene.route.roadblocks[position] for position in positions)

        return cls(
            origin=origin(scene),
            tracks=tuple(track.id for track in scene.tracks),
            zones=roadblocks(np.asarray(tables.red_zones.roadblock)),
            stop_lines=roadblocks(np.asarray(tables.stop_lines.roadblock)),
            span_m=float(tables.route.span[1] - tables.route.span[0]),
        )

    def track(self, number: int) -> str:
        """The id of an actor. A user's own traffic may number actors that the scene does not have."""
        return self.tracks[number] if number < len(self.tracks) else str(number)
