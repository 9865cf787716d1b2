"""Data sets as NumPy arrays."""

import contextlib
import filecmp
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from odyssey_jax.dataset.columns import CAMERA, to_numpy
from odyssey_jax.dataset.folder import Manifest, check_version, files_in
from odyssey_jax.errors import InputError

Paths = str | os.PathLike | Iterable[str | os.PathLike]

IMAGES = "images"  # all cameras' columns, stacked


def episode_files(paths: Paths) -> list[Path]:
    """The Parquet file of each episode in some data sets. A file may stand for itself; a copy counts once."""
    found: list[Path] = []
    by_name: dict[str, list[Path]] = {}
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if path.is_dir():
            Manifest.read(path)
        for file in files_in(path) if path.is_dir() else [path]:
            namesakes = by_name.setdefault(file.name, [])
            if not any(filecmp.cmp(file, other, shallow=False) for other in namesakes):
                namesakes.append(file)
                found.append(file)
    return found


def read(paths: Paths, columns: str | Iterable[str] | None = None) -> dict[str, np.ndarray]:
    """Some columns of data sets, or of their `episode_files`, with a first axis of samples.

    Images are decoded to uint8, and "images" stacks all the cameras, as an Observation does. Without
    `columns`, all are read. They must fit in memory; for more, read a few files at a time.
    """
    if not (files := episode_files(paths)):
        raise InputError("there is no recorded episode to read")
    footers = [_footer(file) for file in files]
    stored = footers[0].schema.to_arrow_schema().names
    names = [columns] if isinstance(columns, str) else list(_all_of(stored) if columns is None else columns)
    arrays: dict[str, np.ndarray] = {}
    total, start = sum(footer.num_rows for footer in footers), 0
    for file, footer in zip(files, footers, strict=True):
        own = footer.schema.to_arrow_schema().names
        if IMAGES in names and _cameras(own) != _cameras(stored):
            raise InputError(f"{file} has other cameras than {files[0]}, so their images cannot be stacked")
        for name, values in _columns(file, own, names).items():
            if name not in arrays:
                arrays[name] = np.empty((total, *values.shape[1:]), values.dtype)
            if values.shape[1:] != arrays[name].shape[1:]:
                raise InputError(
                    f"{file}: its {name} has the shape {values.shape[1:]}, "
                    f"and that of {files[0]} has {arrays[name].shape[1:]}"
                )
            arrays[name][start : start + len(values)] = values
        start += footer.num_rows
    spacings = {about["plan_dt"] for about in map(_about, footers) if "plan_dt" in about}
    if "plan" in names and len(spacings) > 1:
        apart = " and ".join(f"{one:g} s" for one in sorted(spacings))
        raise InputError(f"the poses of these plans are {apart} apart, so the plans cannot be read together")
    return arrays


def check_fits(files: Iterable[Path], cameras: Sequence[str], plan_dt: float) -> None:
    """Refuse episodes whose images or plans mean something else to a network, though their shapes may fit."""
    for file in files:
        footer = _footer(file)
        own = [name.removeprefix(CAMERA) for name in _cameras(footer.schema.to_arrow_schema().names)]
        if own != list(cameras):
            raise InputError(
                f"{file} has the cameras {','.join(own) or 'none'}, and the network reads {','.join(cameras)}"
            )
        if (spacing := _about(footer).get("plan_dt", plan_dt)) != plan_dt:
            raise InputError(f"{file} has poses {spacing:g} s apart, and the network's are {plan_dt:g} s")


def summary_of(file: Path) -> dict[str, Any]:
    """How many rows a file has, and how its episode ended."""
    footer = _footer(file)
    return {"rows": footer.num_rows, "end": _about(footer)["end"]}


def _columns(file: Path, stored: Sequence[str], names: Sequence[str]) -> dict[str, np.ndarray]:
    cameras = _cameras(stored)
    if lacking := [name for name in names if name not in (*stored, *_all_of(stored))]:
        known = ", ".join([*_all_of(stored), *cameras])
        raise InputError(f"{file} has no column {lacking[0]!r}; its columns are {known}")
    with _reading(file), pq.ParquetFile(file, page_checksum_verification=True) as opened:
        table = opened.read([one for one in stored if one in names or (one in cameras and IMAGES in names)])
        return {
            name: np.stack([to_numpy(table[one]) for one in cameras], axis=1)
            if name == IMAGES
            else to_numpy(table[name])
            for name in names
        }


def _cameras(stored: Sequence[str]) -> list[str]:
    return [name for name in stored if name.startswith(CAMERA)]


def _all_of(stored: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(IMAGES if name.startswith(CAMERA) else name for name in stored))


def _footer(file: Path) -> pq.FileMetaData:
    with _reading(file):
        footer = pq.read_metadata(file)
    if b"odyssey" not in (footer.metadata or {}):
        raise InputError(f"{file}: this is not an episode of a data set")
    check_version(file, _about(footer)["format_version"])
    return footer


def _about(footer: pq.FileMetaData) -> dict[str, Any]:
    return json.loads(footer.metadata[b"odyssey"])


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{file}: cannot be read ({error}). If it is damaged, delete it and record again"
        ) from error
