"""Arrays and images as Arrow columns, in the forms that pyarrow and Hugging Face `datasets` know."""

import io
import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import UInt8
from PIL import Image

CAMERA = "image_"  # and a camera's name
BEV = "bev_bits"
IMAGE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def encoded(image: UInt8[np.ndarray, "height width *colours"], jpeg_quality: int | None = None) -> bytes:
    """The file of an image: PNG, unless there is a `jpeg_quality`."""
    stream = io.BytesIO()
    if jpeg_quality is None:
        Image.fromarray(image).save(stream, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    else:
        Image.fromarray(image).save(stream, "JPEG", quality=jpeg_quality)
    return stream.getvalue()


def decoded(file: bytes) -> UInt8[np.ndarray, "height width *colours"]:
    """The pixels of what `encoded` gave."""
    return np.asarray(Image.open(io.BytesIO(file), formats=("PNG", "JPEG")))


def to_arrow(values: Sequence[Any] | np.ndarray) -> pa.Array:
    """A column of image files, or of equal arrays. Each axis of those becomes a list of fixed size.

    >>> print(to_arrow(np.zeros((5, 8, 3), np.float32)).type)
    fixed_size_list<item: fixed_size_list<item: float>[3]>[8]
    """
    if isinstance(values[0], bytes):
        return pa.array([{"bytes": file} for file in values], IMAGE_TYPE)
    stacked = np.asarray(values)
    column = pa.array(stacked.ravel())
    for size in stacked.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    """What `to_arrow` was given, as one array, with images decoded."""
    if column.type == IMAGE_TYPE:
        return np.stack([decoded(image["bytes"]) for image in column.to_pylist()])
    values, shape = column.combine_chunks(), [len(column)]
    while pa.types.is_fixed_size_list(values.type):
        shape.append(values.type.list_size)
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def described(schema: pa.Schema, about: dict[str, Any]) -> pa.Schema:
    """With `about` as our metadata, and the note that makes `datasets` decode the images."""
    images = {field.name: {"_type": "Image"} for field in schema if field.type == IMAGE_TYPE}
    return schema.with_metadata(
        {"odyssey": json.dumps(about), "huggingface": json.dumps({"info": {"features": images}})}
    )
