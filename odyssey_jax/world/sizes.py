"""Size classes. Each fixes every axis of a World, so that its scenes share one compiled program.

An axis is a name in a field's shape annotation. `prepare` builds tables of their natural sizes, and
`pad` fills them up to a class.
"""

import dataclasses
import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

T = TypeVar("T")

_ALIGNMENT = 64  # bytes

SIZE_CLASSES = ("short", "standard", "large", "huge")

# One column for each class.
CAPACITIES = {
    # The log.
    "rows": (256, 1024, 1024, 4096),
    "track_blocks": (16, 64, 64, 256),
    "ages": (264, 1032, 1032, 4104),
    "clocks": (8, 16, 48, 192),
    "sections": (7, 15, 47, 191),
    "tracks": (512, 1536, 4096, 4096),
    "poses": (40_000, 140_000, 600_000, 3_000_000),
    "entries": (40_000, 160_000, 800_000, 4_200_000),
    "signals": (64, 192, 512, 2048),
    "scripts": (16, 16, 64, 256),
    "script_steps": (4096, 8192, 32_768, 1_280_000),
    # The route.
    "route_vertices": (1024, 2048, 4096, 32_768),
    "route_metres": (1024, 2048, 4096, 32_768),
    "route_edges": (64, 128, 256, 2048),
    "edges": (256, 256, 2048, 8192),
    "nodes": (192, 192, 1024, 3072),
    # The lane map.
    "shapes": (1024, 1536, 6144, 32_768),
    "pages": (2048, 2048, 16_384, 65_536),
    "route_lanes": (128, 192, 512, 4096),
    "stop_lines": (8, 16, 32, 128),
    "approaches": (16, 16, 64, 256),
    "zones": (8, 16, 64, 256),
    "zone_signals": (8, 8, 16, 32),
    "tile_places": (512, 1536, 8192, 131_072),
    "tiles": (64, 128, 384, 2048),
    "regions": (2, 2, 2, 2),
    "grid_edges": (16_384, 16_384, 65_536, 524_288),
    # What planners are shown of it.
    "lane_pieces": (2048, 3072, 12_288, 65_536),
    "signalled_lanes": (192, 256, 1024, 4096),
    "guide_points": (10_240, 16_384, 49_152, 393_216),
    "guide_steps": (1536, 3072, 12_288, 131_072),
    "road_edges": (3072, 4096, 16_384, 131_072),
    "crosswalks": (128, 192, 768, 4096),
    "image_places": (2048, 8192, 49_152, 655_360),
    "image_tiles": (256, 512, 1536, 8192),
    # Reactive traffic.
    "baselines": (1024, 1024, 4096, 16_384),
    "branches": (6, 6, 8, 32),
    "baseline_points": (49_152, 65_536, 262_144, 1_500_000),
    "knots": (8192, 8192, 32_768, 262_144),
    "candidates": (128, 320, 1024, 4096),
    "starts": (16_384, 65_536, 300_000, 3_000_000),
    "run_words": (16, 16, 64, 256),
    "intents": (2048, 4096, 32_768, 262_144),
    # What only the episode decides. One that runs out ends as OVERFLOW, and is run again in the next class.
    "slots": (192, 192, 640, 2048),
    "fleet": (48, 64, 192, 512),  # with the vehicles that wait to join it
    "obstacles": (95, 95, 255, 1535),  # with the ego, a whole number of vectors
    "legs": (12, 12, 24, 64),
    "contacts": (64, 64, 256, 2048),
    "samples": (256, 512, 1024, 8192),
}


def capacity(size: str, axis: str) -> int:
    """The length of an axis in a size class."""
    return CAPACITIES[axis][SIZE_CLASSES.index(size)]


def axis_lengths(table: Any) -> Iterator[tuple[str, int]]:
    """The named axes of all the arrays in a table and the tables within it."""
    for axes, value, _ in _columns(table):
        yield from (
            (axis, length) for axis, length in zip(axes, np.shape(value), strict=True) if not axis.isdigit()
        )


def _columns(table: Any) -> Iterator[tuple[list[str], Any, float]]:
    """The axes, the values and the padding of each array, in the order of the pytree's leaves."""
    for field in dataclasses.fields(table):
        value = getattr(table, field.name)
        if dataclasses.is_dataclass(value):
            yield from _columns(value)
        elif isinstance(value, dict):
            for name in sorted(value):
                yield from _columns(value[name])
        elif hasattr(field.type, "dim_str") and value is not None:
            yield field.type.dim_str.split(), value, field.metadata.get("fill", 0)


class Padding(NamedTuple):
    """How one array of a table is filled up to a size class."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fill: float

    def write(self, values: Any, padded: np.ndarray, *, zeroed: bool = True) -> np.ndarray:
        """Put values of their natural size into an array of this shape."""
        if self.fill or not zeroed:
            padded.fill(self.fill)
        padded[tuple(map(slice, np.shape(values)))] = values
        return padded


def paddings(table: Any, size: str) -> list[Padding]:
    """For each leaf of a table: every named axis at its capacity, in 32 bits or fewer."""
    return [
        Padding(
            tuple(int(axis) if axis.isdigit() else capacity(size, axis) for axis in axes),
            narrow(value).dtype,
            fill,
        )
        for axes, value, fill in _columns(table)
    ]


def pad(table: T, size: str) -> T:
    """The table in a size class, in NumPy arrays."""
    leaves, tree = jax.tree.flatten(table)
    pairs = zip(paddings(table, size), leaves, strict=True)
    return jax.tree.unflatten(
        tree, [one.write(leaf, aligned_zeros(one.shape, one.dtype)) for one, leaf in pairs]
    )


def pad_together(tables: Sequence[T], size: str) -> T:
    """Tables of one structure as a batch in a size class. Each is written straight into its row."""
    each = iter(paddings(tables[0], size))

    def batch(*columns: Any) -> np.ndarray:
        padding = next(each)
        shape = len(columns), *padding.shape
        # NumPy would ask for huge pages, and then the padding between the rows would take memory too.
        memory = mmap.mmap(-1, math.prod(shape) * padding.dtype.itemsize, access=mmap.ACCESS_COPY)
        rows = np.ndarray(shape, padding.dtype, memory)
        for index, values in enumerate(columns):
            padding.write(values, rows[index, ...])
        return rows

    return jax.tree.map(batch, *tables)


def narrow(value: Any) -> np.ndarray:
    """An array in the precision of the device."""
    value = np.asarray(value)
    return value.astype({"f": np.float32, "i": np.int32}[value.dtype.kind]) if value.itemsize == 8 else value


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On a CPU, XLA reads such an array in place. Pages that stay zero are never touched."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)
