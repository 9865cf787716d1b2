"""The file of a trained planner: a NumPy archive of plain arrays, which is read without unpickling."""

import zipfile
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from odyssey_jax.errors import InputError
from odyssey_jax.files import replacing
from planners.learned.guidance import FIT_FEATURES
from planners.learned.network import Weights, blueprint

FORMAT = 1  # of weights and checkpoints. Another network or other features need a new one beside it
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError)  # of an archive


def save_weights(path: Path, kind: str, weights: Weights) -> None:
    """Write the weights of a network with this kind of guidance."""
    arrays = {_name(where): np.asarray(array) for where, array in jax.tree.leaves_with_path(weights)}
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, format=FORMAT, guidance=kind, **arrays)


def load_weights(path: Path) -> tuple[str, Weights]:
    """The kind of guidance, and the weights."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            version, kind, arrays = int(archive["format"]), str(archive["guidance"]), dict(archive)
    except OSError as error:
        raise InputError(f"cannot read the planner {path}: {error.strerror}") from error
    except DAMAGE as error:
        raise InputError(f"{path} is not a planner that `odyssey train` wrote, or it is damaged") from error
    if version != FORMAT:
        raise InputError(
            f"{path} has format {version}, and this version reads format {FORMAT}: upgrade odyssey-jax"
        )
    if kind not in FIT_FEATURES:
        raise InputError(f"{path} is damaged: its guidance is {kind!r}")

    def read(where: tuple, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        array = arrays.get(_name(where), np.zeros(0))
        if (array.shape, array.dtype) != (wanted.shape, wanted.dtype) or not np.isfinite(array).all():
            raise InputError(f"{path} is damaged: {_name(where)} is not a finite float32{list(wanted.shape)}")
        return jnp.asarray(array)

    return kind, jax.tree.map_with_path(read, blueprint(kind)[1])


def _name(where: tuple) -> str:
    return jax.tree_util.keystr(where, simple=True, separator=".")
