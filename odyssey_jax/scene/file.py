"""The scene file: a zip of JSON labels and packed arrays, lossless and without pickles."""

import contextlib
import hashlib
import io
import json
import logging
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from odyssey_jax.errors import InputError
from odyssey_jax.files import OVERWRITE, replacing
from odyssey_jax.scene.encoding import Packing, flatten, pack, unflatten, unpack
from odyssey_jax.scene.types import Scene
from odyssey_jax.scene.validation import MAX_POINTS, stored_provenance, validate, validated_with_warning
from odyssey_jax.scene.velocities import velocity_warning

SUFFIX = ".scene.npz"
FORMAT_VERSION = 2  # of a scene with scripts. Any other is written as 1, which every release reads
MAX_FILE_BYTES = 512 * 2**20  # on disk, and again when unpacked

_log = logging.getLogger(__name__)
_HEADER = "scene.json"
_MAX_STEM = 160  # characters; with a digest and the suffix, well inside every file system's 255
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)")
# What zipfile, json, NumPy and shapely raise on bytes that are not what the header promised.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)

PathLike = str | os.PathLike[str]

PUBLISHED_HASH = "published_hash"  # the key in the provenance


def save_scene(scene: Scene, path: PathLike) -> None:
    """Validate and write a scene. The file appears whole or not at all, and equal scenes give equal bytes."""
    validate(scene)
    labels, arrays = flatten(scene)
    members, layout = {}, {}
    for name, array in arrays.items():
        packed = [pack(column) for column in np.atleast_2d(array.T)]
        layout[name] = [packing for _, packing in packed]
        for index, (planes, _) in enumerate(packed):
            stream = io.BytesIO()
            np.save(stream, planes, allow_pickle=False)
            members[f"{name}.{index}.npy"] = stream.getvalue()
    version = FORMAT_VERSION if "scripts" in labels else 1
    header = _json({"format_version": version, "arrays": layout, "scene": labels, "hash": scene_hash(scene)})

    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in {_HEADER: header, **members}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # dated 1980


def add_scene(scene: Scene, folder: Path, *, overwrite: bool = False) -> Path:
    """Save a scene under its own name. A file that is there already must hold the same scene."""
    path = folder / file_name(scene.name)
    if overwrite or not os.path.lexists(path):
        save_scene(scene, path)
        return path
    try:
        with _opened(path) as (archive, header):
            same = scene_hash(_read(archive, header)) == scene_hash(scene)
    except InputError as error:
        raise InputError(f"{error}; {OVERWRITE}") from error
    if not same:
        raise InputError(f"{path} holds a different scene: {OVERWRITE}")
    return path


def load_scene(path: PathLike) -> Scene:
    """Read and validate a scene file. Anything wrong with it is an InputError that names the file.

    A route that does not fit is only a warning, since official scenes and older files may have one. So is a
    track whose velocity contradicts its positions.
    """
    with _opened(Path(path)) as (archive, header):
        scene, fault = validated_with_warning(_read(archive, header))
    if fault:
        _log.warning("%s: %s", path, fault)
    if (fault := velocity_warning(scene)) and fault not in scene.provenance.get("warnings", ()):
        _log.warning("%s: %s", path, fault)
    return scene


def peek_scene(path: PathLike) -> tuple[str, tuple[str, ...], dict[str, Any], str]:
    """A scene's name, tags, provenance and `scene_hash`, in a fraction of the time that loading takes."""
    with _opened(Path(path)) as (archive, header):
        labels, digest = header["scene"], header.get("hash") or scene_hash(_read(archive, header))
        return str(labels["name"]), tuple(labels["tags"]), dict(labels["provenance"]), digest


def scene_hash(scene: Scene) -> str:
    """A SHA-256 of everything in the scene, which saving and loading leave unchanged."""
    labels, arrays = flatten(replace(scene, provenance=stored_provenance(scene.provenance)))
    digest = hashlib.sha256(_json([labels, {name: array.shape for name, array in arrays.items()}]))
    for array in arrays.values():
        digest.update(array.ravel().data)
    return digest.hexdigest()


def file_name(scene_name: str) -> str:
    """A file name that is safe everywhere and differs for different scenes, even where case is ignored.

    >>> file_name("scene-0061")
    'scene-0061.scene.npz'
    >>> file_name("../a b")[:4]
    'a_b~'
    """
    stem = re.sub(r"[^A-Za-z0-9._-]+", "_", scene_name).lstrip("._-")[:_MAX_STEM]
    if _WINDOWS_DEVICE.match(stem.lower()):
        stem = f"_{stem}"
    if not stem or stem.lower() != scene_name:
        stem += "~" + hashlib.sha256(scene_name.encode(errors="surrogatepass")).hexdigest()[:12]
    return stem + SUFFIX


def scene_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """The scene files among files and folders: in the order given, sorted within a folder, each once."""
    found: dict[Path, Path] = {}
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        for file in find_files(Path(path), [f"*{SUFFIX}"]):
            found.setdefault(file.resolve(), file)
    return list(found.values())


def find_files(path: Path, patterns: Sequence[str]) -> list[Path]:
    """The file itself, or the files that match in a folder at any depth, sorted. Hidden ones are skipped."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    files, seen = [], set()
    for folder, children, names in os.walk(path, followlinks=True):
        if (real := Path(folder).resolve()) in seen:  # a link back to a folder already searched
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not child.startswith("."))
        visible = (Path(folder, name) for name in names if not name.startswith("."))
        files += [file for file in visible if any(Path(file.name.lower()).match(p.lower()) for p in patterns)]
    if not files:
        raise InputError(f"{path}: this folder has no {' or '.join(patterns)} files")
    return sorted(files)


def check_file(path: Path, *, max_bytes: int) -> None:
    """Refuse a file that is missing, empty, too large or a Git LFS pointer. The caller names the file."""
    if not path.is_file():
        raise InputError("not a regular file" if path.exists() else "no such file")
    size = path.stat().st_size
    if size == 0:
        raise InputError("the file is empty")
    if size > max_bytes:
        raise InputError(f"the file has {size / 2**20:.0f} MiB; the limit is {max_bytes / 2**20:.0f} MiB")
    with path.open("rb") as stream:
        if stream.read(64).startswith(b"version https://git-lfs"):
            raise InputError("this is a Git LFS pointer, not the data; run `git lfs pull`")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """The archive and its header. What goes wrong inside the block is blamed on the file."""
    try:
        check_file(path, max_bytes=MAX_FILE_BYTES)
        with zipfile.ZipFile(path) as archive:
            yield archive, _header(archive)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except _DAMAGE as error:
        raise InputError(f"{path}: truncated, damaged or not a scene file ({error})") from error


def _header(archive: zipfile.ZipFile) -> dict[str, Any]:
    size = sum(member.file_size for member in archive.infolist())
    if size > MAX_FILE_BYTES:
        raise InputError(f"it unpacks to {size / 2**20:.0f} MiB; the limit is {MAX_FILE_BYTES // 2**20} MiB")
    header = json.loads(_member(archive, _HEADER))
    if header["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"it has scene format {header['format_version']}, and this version reads up to "
            f"{FORMAT_VERSION}; upgrade odyssey-jax"
        )
    return header


def _read(archive: zipfile.ZipFile, header: dict[str, Any]) -> Scene:
    arrays, total = {}, 0
    for name, packings in header["arrays"].items():
        columns = []
        for index, packing in enumerate(packings):
            planes = np.load(io.BytesIO(_member(archive, f"{name}.{index}.npy")), allow_pickle=False)
            total += 8 * planes.shape[1]
            if planes.shape[1] > 3 * MAX_POINTS or total > 2 * MAX_FILE_BYTES:  # rings hold three layers
                raise InputError(f"{name} is too long; the limit is {MAX_POINTS} points")
            columns.append(unpack(planes, Packing(*packing)))
        arrays[name] = columns[0] if len(columns) == 1 else np.stack(columns, axis=1)
    return unflatten(header["scene"], arrays)


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Inflate no more than the directory declares, whatever the stream holds."""
    with archive.open(name) as stream:
        return stream.read(archive.getinfo(name).file_size)


def _json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def with_published_hash(scene: Scene) -> Scene:
    """The scene with a hash of itself in its provenance, which any edit but to its tags invalidates."""
    return replace(scene, provenance={**scene.provenance, PUBLISHED_HASH: _content_hash(scene)})


def is_as_published(scene: Scene) -> bool:
    """Whether a scene is still the published one that an importer gave to `with_published_hash`."""
    return PUBLISHED_HASH in scene.provenance and scene.provenance[PUBLISHED_HASH] == _content_hash(scene)


def _content_hash(scene: Scene) -> str:
    provenance = {key: value for key, value in scene.provenance.items() if key != PUBLISHED_HASH}
    return scene_hash(replace(scene, tags=(), provenance=provenance))
