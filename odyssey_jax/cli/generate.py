"""`odyssey generate`: make scenes with SUMO, and keep those that the recorded driver drives cleanly."""

from pathlib import Path
from typing import Literal

import tyro

from odyssey_jax.errors import InputError

MAX_COUNT = 100_000  # about four days of one core


def run(
    *,
    out: Path,
    count: int = 16,
    seed: int = 0,
    osm: Path | None = None,
    side: Literal["left", "right"] | None = None,
    hazards: tyro.conf.FlagCreatePairsOff[bool] = False,
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False,
) -> int:
    """Make 100 s scenes with SUMO, in made-up towns or on a real map.

    Args:
        out: The folder for the scene files.
        count: How many scenes. A larger count adds to the same first ones.
        seed: The same seed gives the same scenes.
        osm: An OpenStreetMap extract (.osm, .osm.gz, .pbf or Overpass .json) to drive in.
        side: The side of the road that traffic keeps to. By default an extract's divided roads and
            roundabouts decide, and a quarter of the towns keep left.
        hazards: Put up to three hazards into each scene, such as a cut-in, and tag it with them.
        overwrite: Replace different scenes of the same names.
    """
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"--count must be from 1 to {MAX_COUNT}, not {count}")
    if seed < 0:
        raise InputError(f"--seed must not be negative, and is {seed}")

    from odyssey_jax.generate.cities import City
    from odyssey_jax.generate.scenes import write_scenes
    from odyssey_jax.generate.towns import Towns

    left_hand = None if side is None else side == "left"
    place = City(osm, left_hand=left_hand) if osm else Towns(left_hand=left_hand)
    if isinstance(place, City) and side is None:
        print(f"Traffic keeps {'left' if place.left_hand else 'right'}. If that is wrong, pass --side.")
    write_scenes(place, out, count=count, seed=seed, hazards=hazards, overwrite=overwrite)
    return 0
