"""What is kept on disk between runs: prepared tables and compiled programs. Deleting it loses nothing."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from odyssey_jax.world.sizes import narrow
from odyssey_jax.world.tables import World

T = TypeVar("T")

MAX_TABLE_BYTES = 4 * 2**30  # beyond this, the tables used longest ago are deleted


def folder() -> Path:
    """`$ODYSSEY_CACHE_DIR`, or `odyssey-jax` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "odyssey-jax")
    return Path(os.environ.get("ODYSSEY_CACHE_DIR") or default)


def keep_compilations() -> None:
    """Turn on JAX's own compilation cache, unless the user has."""
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def cached_world(key: str, build: Callable[[], World]) -> World:
    """`cached_tables` for a World."""
    return cached_tables(World, "worlds", key, build)


def cached_tables(kind: type[T], shelf: str, key: str, build: Callable[[], T]) -> T:
    """The tables stored under `key` by this very code, or else `build()`. A failing cache is only slower."""
    path = folder() / shelf / f"{hashlib.sha256((key + _source_hash()).encode()).hexdigest()[:32]}.npz"
    with (
        contextlib.suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile),
        np.load(path) as arrays,
    ):
        os.utime(path)
        return _table(kind, arrays, "")
    world = jax.tree.map(narrow, build())
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            np.savez(file, allow_pickle=False, **dict(_arrays(world, "")))
        Path(file.name).replace(path)
        _prune(path.parent)
    return world


def _arrays(table: Any, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in vars(table).items():
        if dataclasses.is_dataclass(value):
            yield from _arrays(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray):
            yield prefix + name, value


def _table(kind: Any, arrays: Mapping[str, np.ndarray], prefix: str) -> Any:
    values = {}
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            values[field.name] = _table(field.type, arrays, f"{prefix}{field.name}.")
        elif field.default is dataclasses.MISSING:
            values[field.name] = arrays[prefix + field.name]
    return kind(**values)


def _prune(worlds: Path) -> None:
    files = sorted(os.scandir(worlds), key=lambda file: -file.stat().st_mtime)
    for file, total in zip(files, np.cumsum([file.stat().st_size for file in files]), strict=True):
        if total > MAX_TABLE_BYTES:
            Path(file.path).unlink()


@functools.cache
def _source_hash() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
