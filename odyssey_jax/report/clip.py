"""All that the player shows of one episode, and its packed form, which `player.js` also reads."""

import gzip
import json
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

FORMAT = 1
_PER_UNIT = 100  # numbers are kept to a centimetre, or to a hundredth of their own unit
_LARGEST = 1e7  # so that the difference of two numbers still fits in 32 bits

Table = Float[np.ndarray, "rows columns"]


@dataclass(frozen=True)
class Clip:
    """Positions are relative to `origin`. A table that could not be made is left out.

    ego       a row a tick: x, y of the centre, heading, speed
    plans     `SKETCH_POSES` rows for every `SKETCH_TICKS`: x, y
    boxes     by actor and then by tick: tick, actor, kind, x, y, heading, length, width
    lights    a row a tick, with each signal's `Light`
    opened    a row a section: the tick on which it opens, or -1
    goal      one row: x, y
    sections, signals and each of `style.LAYERS`
              a row a vertex: the number of its line or ring, x, y
    """

    origin: tuple[float, float]
    tables: dict[str, Table]
    actors: dict[str, int] = field(default_factory=dict)  # the number of each track's id
    note: str = ""  # what is missing, or cannot be trusted

    def pack(self) -> bytes:
        """Gzip of a line of JSON, and then of each column's steps as little-endian 32-bit integers."""
        shapes = {name: table.shape for name, table in self.tables.items()}
        header = json.dumps({**vars(self), "tables": shapes, "per_unit": _PER_UNIT}).encode()
        steps = (
            np.diff(np.rint(np.nan_to_num(table.T).clip(-_LARGEST, _LARGEST) * _PER_UNIT), prepend=0)
            for table in self.tables.values()
        )
        content = b"".join([header, b"\n", *(step.astype("<i4").tobytes() for step in steps)])
        return gzip.compress(content, compresslevel=4, mtime=0)

    @classmethod
    def unpack(cls, packed: bytes) -> "Clip":
        """The inverse of `pack`.

        >>> Clip.unpack(Clip((0, 0), {"goal": np.array([[1.234, -5]])}).pack()).tables
        {'goal': array([[ 1.23, -5.  ]])}
        """
        line, _, content = gzip.decompress(packed).partition(b"\n")
        header, steps, tables = json.loads(line), np.frombuffer(content, "<i4"), {}
        for name, (rows, columns) in header["tables"].items():
            mine, steps = np.split(steps, [rows * columns])
            tables[name] = mine.reshape(columns, rows).cumsum(axis=1).T / header["per_unit"]
        return cls(tuple(header["origin"]), tables, header["actors"], header["note"])
