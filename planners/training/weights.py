"""A trained planner's file: a NumPy archive of plain arrays, which is read without unpickling.

Each weight has its path in the network as its name. `format` is the file's version, and `network` says what
reads the other entries. A file without it is of `learned`.
"""

import os
import pkgutil
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from odyssey_jax.episode.planner import Planner
from odyssey_jax.errors import InputError
from odyssey_jax.files import replacing

Weights = dict[str, Any]  # nested, with an array at each leaf

FORMAT = 1  # of weights and checkpoints. Other layers or features of a network need a new one beside it
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError)  # of an archive
_DTYPES = np.float16, np.float32
READERS = {  # for each `network`, the function that makes a planner of a `WeightsFile`
    "learned": "planners.learned.planner:planner_in",
    **dict.fromkeys(
        ("ltf", "ltf-command", "diffusion-drive", "diffusion-drive-command"),
        "planners.transfuser.planner:planner_in",
    ),
    "ppo": "planners.ppo.planner:planner_in",
}


class WeightsFile:
    """The entries of a file that has the right format."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path)
        try:
            with np.load(self.path, allow_pickle=False) as archive:
                version, self.arrays = int(archive["format"]), dict(archive)
        except OSError as error:
            raise InputError(f"cannot read the planner {path}: {error.strerror}") from error
        except DAMAGE as error:
            raise InputError(
                f"{path} is not a planner that `odyssey train` wrote, or it is damaged"
            ) from error
        if version != FORMAT:
            raise InputError(
                f"{path} has format {version}, and this version reads format {FORMAT}: upgrade odyssey-jax"
            )

    def text(self, name: str) -> str:
        """An entry that is no weight."""
        if name not in self.arrays:
            raise InputError(f"{self.path} is not a planner that `odyssey train` wrote: it has no {name}")
        return str(self.arrays[name])

    def weights(self, shapes: Weights) -> Weights:
        """The weights of a network whose leaves have these shapes, in float32."""

        def read(where: tuple, wanted: jax.ShapeDtypeStruct) -> jax.Array:
            array = self.arrays.get(_name(where), np.zeros(0))
            fits = array.shape == wanted.shape and array.dtype in _DTYPES
            if not fits or not np.isfinite(array).all():
                raise self.damaged(f"{_name(where)} is not a finite float32{list(wanted.shape)}")
            return jnp.asarray(array.astype(np.float32))

        return jax.tree.map_with_path(read, shapes)

    def damaged(self, why: str) -> InputError:
        """The error for an entry that cannot be right."""
        return InputError(f"{self.path} is damaged: {why}")


def save_weights(
    path: str | os.PathLike, weights: Weights, dtype: DTypeLike = np.float32, **texts: str
) -> None:
    """Write weights, and the entries that tell their reader what they are, unless they would not load."""
    if np.dtype(dtype) not in _DTYPES:
        raise InputError(f"a planner's file holds float32 or float16, not {np.dtype(dtype)}")
    with np.errstate(over="ignore"):
        arrays = {_name(where): np.asarray(leaf, dtype) for where, leaf in jax.tree.leaves_with_path(weights)}
    if wrong := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise InputError(f"cannot save the planner {path}: {wrong[0]} is not finite as {np.dtype(dtype)}")
    entries: dict[str, Any] = {"format": FORMAT, **texts, **arrays}
    with replacing(Path(path)) as file:
        np.savez(file, allow_pickle=False, **entries)


def load(path: str | os.PathLike) -> Planner:
    """The planner in a file that `odyssey train` or `save` wrote.

    >>> import tempfile
    >>> from planners.learned import LearnedCommand
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     LearnedCommand().save(f"{folder}/planner.npz")
    ...     load(f"{folder}/planner.npz")
    LearnedCommand()
    """
    file = WeightsFile(path)
    network = str(file.arrays.get("network", "learned"))
    if network not in READERS:
        raise InputError(f"{path} has the network {network!r}, which this version lacks: upgrade odyssey-jax")
    return pkgutil.resolve_name(READERS[network])(file)


def _name(where: tuple) -> str:
    return jax.tree_util.keystr(where, simple=True, separator=".")
