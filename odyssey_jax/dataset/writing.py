"""An episode's samples as one Parquet file.

Images are drawn here, once the episode has ended. So only the samples that are kept are drawn, many at once,
and the sensor holds one scene at a time however wide the pool is.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from odyssey_jax.dataset.columns import CAMERA, described, encoded, to_arrow
from odyssey_jax.dataset.samples import Sample
from odyssey_jax.engine.sensor import Frame, Sensor, check_images
from odyssey_jax.files import replacing
from odyssey_jax.inputs.cameras import Cameras
from odyssey_jax.scene.types import Scene

GROUP_BYTES = 2**26  # of the raw images of a row group, which are drawn together


@dataclass(frozen=True)
class ImageSource:
    """Which images a data set has, and how they are stored."""

    sensor: Sensor
    cameras: Cameras
    jpeg_quality: int | None

    @property
    def group_rows(self) -> int:
        """How many samples make a row group."""
        return max(GROUP_BYTES // (3 * len(self.cameras.names) * self.cameras.height * self.cameras.width), 1)

    def columns(self, frames: Sequence[Frame]) -> dict[str, Any]:
        """The images and the calibration of some frames."""
        drawn = self.sensor.render(frames, self.cameras)
        images, intrinsics, mounts = (np.from_dlpack(array, device="cpu") for array in drawn)
        check_images(images.shape, len(frames), self.cameras)

        def files(camera: int) -> list[bytes]:
            return list(map(functools.partial(encoded, jpeg_quality=self.jpeg_quality), images[:, camera]))

        names = [CAMERA + name for name in self.cameras.names]
        with ThreadPoolExecutor() as threads:
            columns: dict[str, Any] = dict(zip(names, threads.map(files, range(len(names))), strict=True))
        return columns | {"intrinsics": intrinsics, "camera_to_ego": mounts}


def write_episode(
    path: Path,
    scene: Scene,
    samples: Sequence[Sample],
    source: ImageSource | None,
    *,
    episode: dict[str, Any],
    about: dict[str, Any],
) -> None:
    """Write at least one sample. `episode` has the columns that all share, and `about` is metadata."""
    with contextlib.closing(_row_groups(scene, samples, source, episode)) as groups:  # type: ignore[type-var]
        first = next(groups)
        schema = described(first.schema, about)
        options = {"compression": "zstd", "use_dictionary": list(episode), "write_statistics": ["tick"]}
        with (
            replacing(path) as file,
            pq.ParquetWriter(file, schema, write_page_checksum=True, **options) as writer,
        ):
            for group in itertools.chain([first], groups):
                writer.write_table(group)


def _row_groups(
    scene: Scene, samples: Sequence[Sample], source: ImageSource | None, episode: dict[str, Any]
) -> Iterator[pa.Table]:
    opened, rows = (source.sensor.open(scene), source.group_rows) if source else (None, len(samples))
    try:
        for first in range(0, len(samples), rows):
            group = samples[first : first + rows]
            frames = [sample.snapshot.frame(scene, opened) for sample in group]
            columns = {name: [value] * len(group) for name, value in episode.items()}
            columns |= {name: [sample.columns[name] for sample in group] for name in group[0].columns}
            columns |= {"pose": [frame.ego for frame in frames]} | (source.columns(frames) if source else {})
            yield pa.table({name: to_arrow(values) for name, values in columns.items()})
    finally:
        if source:
            source.sensor.close(opened)
