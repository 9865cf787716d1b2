"""Images as an MP4 file."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from odyssey_jax.errors import import_extra
from odyssey_jax.files import replacing


def write_mp4(
    images: Iterable[UInt8[np.ndarray, "height width 3"]],
    path: Path,
    *,
    rate: Fraction,
    width: int,
    height: int,
    extra: str,
) -> None:
    """H.264, which needs even sizes, at `rate` images a second. `extra` is one that installs PyAV."""
    av = import_extra("av", extra)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file, av.open(file, "w", format="mp4") as video:
        stream = video.add_stream("h264", rate, width=width, height=height)
        for image in images:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(image))))
        video.mux(stream.encode())
