"""What is kept on disk between runs: prepared tables and programs. Deleting it loses nothing."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from odyssey_jax.files import replacing
from odyssey_jax.world.sizes import narrow

T = TypeVar("T")

MAX_TABLE_BYTES = 4 * 2**30  # of a shelf; beyond this, the files used longest ago are deleted
_PRUNE_EVERY = 16  # files, on average, since it takes a look at each of the others
_LAYOUT = "layout.json"
_DAMAGE = (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error)


def folder() -> Path:
    """`$ODYSSEY_CACHE_DIR`, or `odyssey-jax` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "odyssey-jax")
    return Path(os.environ.get("ODYSSEY_CACHE_DIR") or default)


def keep_compilations() -> None:
    """Turn on JAX's own compilation cache, unless the user has."""
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def cached_tables(kind: type[T], shelf: str, key: str, build: Callable[[], T]) -> T:
    """The tables stored under `key` by this very code, or else `build()`. A failing cache is only slower."""
    if (tables := stored_tables(kind, shelf, key)) is None:
        tables = jax.tree.map(narrow, build())
        with contextlib.suppress(OSError):
            _keep(_path(shelf, key), _zipped(dict(_arrays(tables, ""))))
    return tables


def stored_tables(kind: type[T], shelf: str, key: str, *, without: Collection[str] = ()) -> T | None:
    """What `cached_tables` has kept, in read-only arrays. The fields `without` are None, and are not read."""
    with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(path := _path(shelf, key)) as archive:
        layout = json.loads(archive.read(_LAYOUT))

        def read(name: str) -> np.ndarray:
            dtype, shape = layout[name]
            return np.frombuffer(archive.read(name), dtype).reshape(shape)

        os.utime(path)
        return _table(kind, read, "", without)
    return None


def keep_bytes(shelf: str, key: str, content: bytes) -> None:
    """Store something small, with a checksum."""
    with contextlib.suppress(OSError):
        _keep(_path(shelf, key), zlib.compress(content))


def stored_bytes(shelf: str, key: str) -> bytes | None:
    """What this very code gave to `keep_bytes`, if it is still whole."""
    with contextlib.suppress(*_DAMAGE):
        return zlib.decompress(_path(shelf, key).read_bytes())
    return None


def _path(shelf: str, key: str) -> Path:
    return folder() / shelf / hashlib.sha256((key + _source_hash()).encode()).hexdigest()[:32]


def _keep(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)
    if int(path.name, 16) % _PRUNE_EVERY == 0:
        _prune(path.parent)


def _zipped(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Like an npz file, but with one header for all the arrays, which halves the time to read it."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(_LAYOUT, json.dumps({name: (a.dtype.str, a.shape) for name, a in arrays.items()}))
        for name, array in arrays.items():
            archive.writestr(name, array.tobytes())
    return stream.getvalue()


def _arrays(table: Any, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in vars(table).items():
        if dataclasses.is_dataclass(value):
            yield from _arrays(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray):
            yield prefix + name, value


def _table(kind: Any, read: Callable[[str], np.ndarray], prefix: str, without: Collection[str] = ()) -> Any:
    values: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        if field.name in without:
            values[field.name] = None
        elif dataclasses.is_dataclass(field.type):
            values[field.name] = _table(field.type, read, f"{prefix}{field.name}.")
        elif field.default is dataclasses.MISSING:
            values[field.name] = read(prefix + field.name)
    return kind(**values)


def _prune(shelf: Path) -> None:
    files = sorted(os.scandir(shelf), key=lambda file: -file.stat().st_mtime)
    for file, total in zip(files, np.cumsum([file.stat().st_size for file in files]), strict=True):
        if total > MAX_TABLE_BYTES:
            Path(file.path).unlink()


@functools.cache
def _source_hash() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
