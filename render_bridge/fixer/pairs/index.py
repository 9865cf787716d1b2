"""What a folder of pairs holds, and where. Training needs this file alone."""

import collections
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, UInt8
from PIL import Image

from odyssey_jax.errors import InputError
from odyssey_jax.files import write_file
from render_bridge.logs.image_files import colours, opened, white

FORMAT = "odyssey-jax pairs 1"
RECORD, NVIDIA_LIST = "pairs.json", "data.json"
# The kinds that are trained on, with their shares (appendix B.2).
UNDER_TRAINED, CYCLE, CROSS_REFERENCE = "under_trained", "cycle", "cross_reference"
SHARES = {UNDER_TRAINED: 0.3, CYCLE: 0.4, CROSS_REFERENCE: 0.3}
MOST_REPEATS = 4.0  # as often as the paper draws each pair of two cameras of its eight
# The kinds of the test: the finished fit at frames that it was not given, and beside the drive.
HELD_OUT, ASIDE = "held_out", "aside"
ASIDE_M = 2.0  # to the left
_PROMPT = "remove degradation"

Pixels = UInt8[np.ndarray, "height width 3"]


class Pair(NamedTuple):
    """The photograph of an ASIDE pair shows another view. It serves KID, which compares sets."""

    folder: Path
    kind: str
    log: str
    camera: str
    frame: int

    @property
    def rendering(self) -> Path:
        return self._file(self.kind)

    @property
    def photograph(self) -> Path:
        return self._file("photographs")

    @property
    def mask(self) -> Path:
        """There is a file only if the mask hides a pixel."""
        return self._file("masks")

    def images(self) -> tuple[Pixels, Pixels]:
        """The rendering and the photograph."""
        with opened(self.rendering) as first, opened(self.photograph) as second:
            images = colours(first), colours(second)
        if images[0].shape != images[1].shape:
            raise InputError(f"{self.rendering} and {self.photograph} differ in size")
        return images

    def shown(self) -> Bool[np.ndarray, "height width"] | None:
        """The pixels that show the world, or None if all do."""
        if not self.mask.exists():
            return None
        with opened(self.mask) as image:
            return white(image)

    def _file(self, part: str) -> Path:
        return self.folder / self.log / part / self.camera / f"{self.frame:03d}.png"


def write_png(path: Path, pixels: np.ndarray) -> None:
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG", compress_level=1)
    write_file(path, stream.getvalue())


def read_record(folder: Path) -> dict[str, Any]:
    """Nothing, unless the file is ours."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return record if isinstance(record, dict) and record.get("format") == FORMAT else {}


def listed(folder: Path, entries: Iterable[Sequence[Any]]) -> list[Pair]:
    return [Pair(folder, *entry) for entry in entries]


def read_pairs(folder: Path) -> list[Pair]:
    """Those of a finished folder."""
    if not (record := read_record(folder)):
        raise InputError(f"{folder} has no readable {RECORD}: `odyssey fixer pairs` makes a folder of pairs")
    if not record.get("finished"):
        raise InputError(f"{folder} is not finished: run its `odyssey fixer pairs` again, which resumes")
    dropped = set(listed(folder, record["dropped"]))
    return [pair for pair in listed(folder, record["pairs"]) if pair not in dropped]


def repeats(pairs: Sequence[Pair]) -> dict[Pair, float]:
    """How often each training pair is drawn, where the rarest is drawn once, for the paper's shares.

    A kind that has only a few pairs stays under its share, or they would be learnt by heart.
    """
    counts = collections.Counter(pair.kind for pair in pairs if pair.kind in SHARES)
    each = {kind: SHARES[kind] / count for kind, count in counts.items()}
    least = min(each.values())
    return {pair: min(each[pair.kind] / least, MOST_REPEATS) for pair in pairs if pair.kind in SHARES}


def nvidia_list(pairs: Sequence[Pair]) -> dict[str, dict[str, dict[str, str]]]:
    """What the trainer of nv-tlabs/Fixer reads.

    It draws every entry equally often, so pairs of the scarcer kinds are repeated up to their shares.
    """
    often = repeats(pairs)
    copies = np.diff(np.cumsum([0, *often.values()]).round()).astype(int)
    train = [pair for pair, count in zip(often, copies, strict=True) for _ in range(count)]
    return {
        split: {
            f"{pair.log}/{pair.kind}/{number}": {
                "image": str(pair.rendering.absolute()),
                "target_image": str(pair.photograph.absolute()),
                "prompt": _PROMPT,
            }
            for number, pair in enumerate(own)
        }
        for split, own in (("train", train), ("test", [pair for pair in pairs if pair.kind == HELD_OUT]))
    }
