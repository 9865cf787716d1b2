"""The release's pickles and `.npz` files, read through the allow-list."""

import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from odyssey_jax.errors import InputError
from odyssey_jax.scene.file import check_file
from odyssey_jax.sources.safe_pickle import MAX_PICKLE_BYTES, _Unpickler

MAX_SCENARIO_BYTES = 4 * MAX_PICKLE_BYTES  # the first published scene has 155 MB
MAX_ARCHIVE_BYTES = 2 * 2**30  # of the wanted arrays, unpacked; JSON text takes 4 bytes a character there

# Camera records may hold these. Nothing that we read does.
_INERT_MODULES = ("pathlib", "pyquaternion", "nuplan.database.common.data_types")


class _Inert(list[Any]):
    """Takes the place of a path, a quaternion or a calibration, and runs nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _ReleaseUnpickler(_Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if any(f"{module}.".startswith(f"{inert}.") for inert in _INERT_MODULES):
            return _Inert
        if name == "bytearray" and module in ("builtins", "__builtin__"):
            return bytearray
        return super().find_class(module, name)


def load_scenario_pickle(path: Path) -> Any:
    """The content of a `scenario.pkl`. The caller names the file in errors."""
    check_file(path, max_bytes=MAX_SCENARIO_BYTES)
    with path.open("rb") as stream:
        return _unpickle(stream)


def load_arrays(path: Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Those of the named arrays that an `.npz` file has. The caller names the file in errors."""
    check_file(path, max_bytes=MAX_ARCHIVE_BYTES)
    try:
        with zipfile.ZipFile(path) as archive:
            members = {
                name: archive.getinfo(f"{name}.npy") for name in names if f"{name}.npy" in archive.namelist()
            }
            if sum(member.file_size for member in members.values()) > MAX_ARCHIVE_BYTES:
                raise InputError(f"it unpacks to more than the limit of {MAX_ARCHIVE_BYTES >> 20} MiB")
            return {name: _read_array(archive, member) for name, member in members.items()}
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        raise InputError(f"truncated, damaged or not an .npz file ({error})") from error


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as stream:
        major, _ = np.lib.format.read_magic(stream)
        header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        if header(stream)[2].hasobject:  # a pickle follows the header
            return np.asarray(_unpickle(stream), dtype=object)
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def _unpickle(stream: IO[bytes]) -> Any:
    try:
        return _ReleaseUnpickler(stream).load()
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"truncated, damaged or not a pickle ({error})") from error
