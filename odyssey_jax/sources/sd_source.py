"""Where an importer gets its SD graph: from the lanes, or from the user's OpenStreetMap extract."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import shapely

from odyssey_jax.errors import InputError
from odyssey_jax.geometry.path_matching import linestrings
from odyssey_jax.geometry.polyline import Points
from odyssey_jax.scene.assembly import GIVEN_REACH_M
from odyssey_jax.scene.types import SDEdge
from odyssey_jax.sources.georeference import projection
from odyssey_jax.sources.osm import read_osm, sd_graph_from_osm
from odyssey_jax.sources.sd_crop import crop_graph

MIN_COVERED = 0.5  # of a drive's rows; with fewer, the route would not be OpenStreetMap's

# The SD graph for a drive in one of `georeference.FRAMES`, or None to derive one from the lanes.
GraphSource = Callable[[str, Points], Sequence[SDEdge] | None]


def derived_graph(frame: str, drive: Points) -> None:
    """The `GraphSource` that leaves the graph to map completion."""


def graph_source(osm: Path | None) -> GraphSource:
    """Read the extract once, if there is one, and crop its graph around each drive."""
    if osm is None:
        return derived_graph
    roads = read_osm(osm)
    whole = functools.cache(lambda frame: sd_graph_from_osm(roads, projection(frame)))

    def around(frame: str, drive: Points) -> Sequence[SDEdge]:
        return graph_around(whole(frame), drive, osm=osm, what=f"this drive in {frame}")

    return around


def graph_around(whole: Sequence[SDEdge], drive: Points, *, osm: Path, what: str) -> Sequence[SDEdge]:
    """The part of an extract's graph around a drive, which it must cover. `what` names the drive."""
    graph = crop_graph(whole, drive)[0] if whole else ()
    index = shapely.STRtree(linestrings([edge.xy for edge in graph]))
    near, _ = index.query(shapely.points(drive), "dwithin", distance=GIVEN_REACH_M)
    if (covered := len(np.unique(near)) / len(drive)) < MIN_COVERED:
        raise InputError(
            f"{osm} does not cover {what}: {covered:.0%} of it lies within "
            f"{GIVEN_REACH_M:g} m of a road; give a larger extract, or leave out --osm"
        )
    return graph
