"""Read the tensors of a PyTorch checkpoint as NumPy arrays, without PyTorch.

Such a file is a ZIP archive of one pickle and of a member for each block of memory. The release's unpickler
reads it, which imports nothing, and builds only plain containers and what is listed here.
"""

import functools
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from odyssey_jax.errors import InputError
from odyssey_jax.scene.file import check_file
from odyssey_jax.sources.safe_pickle import ReleaseUnpickler

MAX_BYTES = 4 * 2**30  # the published networks have under 1 GiB, with their optimiser's state
_DTYPES = {"Float": "<f4", "Double": "<f8", "Half": "<f2", "Long": "<i8"}


class _Tensor(NamedTuple):
    """Where one is stored. Offset and strides count elements."""

    storage: tuple[str, Any, str, str, int]  # "storage", dtype, member, device and length
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(ReleaseUnpickler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.stand_ins = {
            ("torch._utils", "_rebuild_tensor_v2"): lambda *fields: _Tensor(*fields[:4]),
            ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
            **{("torch", f"{name}Storage"): dtype for name, dtype in _DTYPES.items()},
        }

    def persistent_load(self, storage: Any) -> Any:
        return storage


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Lightning's `state_dict`, or a file that is one. The caller names the file in errors."""
    check_file(path, max_bytes=MAX_BYTES)
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
            folder = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{folder}/data.pkl") as stream:
                content = _Unpickler(stream).load()
            member = functools.cache(lambda name: archive.read(f"{folder}/data/{name}"))
            arrays = {}
            for name, tensor in content.get("state_dict", content).items():
                if not isinstance(tensor, _Tensor) or tensor.storage[1] not in _DTYPES.values():
                    raise InputError(f"its entry {name!r} is not a tensor of float16, 32 or 64")
                dtype, memory = np.dtype(tensor.storage[1]), member(tensor.storage[2])
                strides = [step * dtype.itemsize for step in tensor.strides]
                arrays[str(name)] = np.ndarray(
                    tensor.shape, dtype, memory, tensor.offset * dtype.itemsize, strides
                )
            return arrays
    except InputError:
        raise
    except OSError as error:
        raise InputError(str(error.strerror)) from error
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError("truncated, damaged or not a checkpoint of PyTorch 1.6 or later") from error
