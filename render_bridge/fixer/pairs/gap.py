"""The gap that keeps training off the road of a test, within a folder of pairs and between folders."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree

from odyssey_jax.errors import InputError
from odyssey_jax.sources.reading import warn
from render_bridge.fixer.pairs.index import SHARES, Pair, read_record

MAP_FRAME_M = 1000.0  # a drive that stays this far from its origin is taken to be in a map's coordinates


class Drive(NamedTuple):
    """Where the frames of a log lie, and which of them are its test."""

    log: str
    frames: Int[np.ndarray, " frames"]
    places: Float[np.ndarray, "frames 2"]
    test: Bool[np.ndarray, " frames"]

    @property
    def test_frames(self) -> set[int]:
        """The frames of its test stretch."""
        return set(self.frames[self.test].tolist())

    def clear_of(self, drives: Sequence["Drive"], gap_m: float) -> set[int]:
        """Its frames that lie beyond the gap from the tests of the same log, and of logs on the same map."""
        on_map = self._on_map()
        alike = [one for one in drives if one.log == self.log or (on_map and one._on_map())]
        tested = KDTree(np.concatenate([np.zeros((0, 2)), *(one.places[one.test] for one in alike)]))
        return set(self.frames[tested.query(self.places)[0] > gap_m].tolist())

    def as_json(self) -> list:
        return [self.log, self.frames.tolist(), self.places.tolist(), self.test.tolist()]

    def _on_map(self) -> bool:
        return bool(np.linalg.norm(self.places, axis=1).min() > MAP_FRAME_M)


def clear_of_tests(pairs: Sequence[Pair]) -> list[Pair]:
    """Without the training pairs that lie within the gap of another folder's test."""
    folders, tested = {pair.folder for pair in pairs}, {one.folder for one in pairs if one.kind not in SHARES}
    if len(folders) < 2 or not tested:
        return list(pairs)
    drives, gaps_m = {}, {}
    for folder in folders:
        drives[folder], gaps_m[folder] = _read(folder)
    near = {
        (folder, drive.log, frame)
        for test in tested
        for folder in folders - {test}
        for drive in drives[folder]
        for frame in set(drive.frames.tolist()) - drive.clear_of(drives[test], gaps_m[test])
    }
    kept = [one for one in pairs if one.kind not in SHARES or (one.folder, one.log, one.frame) not in near]
    if left_out := len(pairs) - len(kept):
        warn(f"{left_out:,} pairs are not trained on, since they lie within the gap of another folder's test")
    return kept


def _read(folder: Path) -> tuple[list[Drive], float]:
    if "drives" not in (record := read_record(folder)):
        raise InputError(f"{folder} does not say where its frames lie: run its `odyssey fixer pairs` again")
    return [Drive(log, *map(np.array, rest)) for log, *rest in record["drives"]], record["settings"]["gap_m"]
