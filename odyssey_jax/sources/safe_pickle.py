"""Read pickles of plain containers and NumPy arrays, and refuse any that name other code."""

import collections
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy._core import multiarray, numeric

from odyssey_jax.errors import InputError
from odyssey_jax.scene.file import check_file

MAX_PICKLE_BYTES = 512 * 2**20


def _latin1(text: str, encoding: str) -> bytes:
    """Protocol 2 spells bytes as `_codecs.encode(text, "latin1")`. Other codecs would import modules."""
    if encoding != "latin1":
        raise InputError(f"the pickle names the codec {encoding!r}, which is not allowed")
    return text.encode("latin1")


def blank_array(*arguments: Any) -> np.ndarray:
    """What NumPy's pickles start an array from. The real constructor would take raw bytes for pointers."""
    return np.empty(0, np.int8)


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): blank_array,
    ("numpy", "dtype"): np.dtype,
    ("numpy._core.multiarray", "_reconstruct"): blank_array,
    ("numpy._core.multiarray", "scalar"): multiarray.scalar,
    ("numpy._core.numeric", "_frombuffer"): vars(numeric)["_frombuffer"],
    ("collections", "defaultdict"): collections.defaultdict,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("_codecs", "encode"): _latin1,
    **{("builtins", kind.__name__): kind for kind in (bool, int, float, list, dict, set, frozenset, bytes)},
}


class _Unpickler(pickle.Unpickler):
    stand_ins: Mapping[tuple[str, str], Any] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self.stand_ins:
            return self.stand_ins[module, name]
        current = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
        if (current, name) not in _ALLOWED:
            raise InputError(
                f"the pickle names the foreign class {f'{module}.{name}'!r}; "
                "only plain containers and NumPy arrays are loaded"
            )
        return _ALLOWED[current, name]


def load_pickle(
    path: Path, *, max_bytes: int = MAX_PICKLE_BYTES, stand_ins: Mapping[tuple[str, str], Any] | None = None
) -> Any:
    """The pickle's content. An InputError gives the cause, and the caller names the file.

    `stand_ins` are harmless classes that take the place of foreign ones, by module and name.
    """
    check_file(path, max_bytes=max_bytes)
    with path.open("rb") as stream:
        unpickler = _Unpickler(stream)
        unpickler.stand_ins = stand_ins or {}
        try:
            return unpickler.load()
        except InputError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise InputError(f"truncated, damaged or not a pickle ({error})") from error
