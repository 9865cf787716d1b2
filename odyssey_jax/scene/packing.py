"""Turn a column of float64 into bytes that deflate well, without losing a bit.

The values become integers: multiples of a power of two where they all are, and their own bits
otherwise. Smooth motion makes the differences of these integers small, so the bytes are regrouped by
significance and the planes that are zero throughout are left out.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

MAX_FRACTION_BITS = 30  # with magnitudes below 2^32, the integers stay below 2^63
MAX_DIFFERENCES = 2  # constant velocity leaves nothing after two
_SIGN = np.int64(-(2**63))


class Packing(NamedTuple):
    """What `unpack` needs to know."""

    fraction_bits: int | None  # None: the integers are the floats' own bits
    differences: int


def pack(column: Float[np.ndarray, " values"]) -> tuple[UInt8[np.ndarray, "planes values"], Packing]:
    """The column's byte planes, least significant first, and how they were made."""
    magnitude = np.abs(column)
    bits = _fraction_bits(magnitude)
    whole = magnitude.view(np.int64) if bits is None else np.ldexp(magnitude, bits).astype(np.int64)
    # Ones' complement keeps -0.0 apart from 0.0.
    orders = [np.where(np.signbit(column), ~whole, whole)]
    for _ in range(MAX_DIFFERENCES):
        orders.append(np.diff(orders[-1], prepend=0))
    folded = [((order << 1) ^ (order >> 63)).view(np.uint64) for order in orders]  # small either side of 0
    best = int(np.argmin([np.frexp(order.astype(np.float64))[1].sum() for order in folded]))
    planes = max(1, (int(folded[best].max(initial=0)).bit_length() + 7) // 8)
    octets = folded[best].astype("<u8").view(np.uint8).reshape(-1, 8)
    return np.ascontiguousarray(octets[:, :planes].T), Packing(bits, best)


def unpack(planes: UInt8[np.ndarray, "planes values"], packing: Packing) -> Float[np.ndarray, " values"]:
    """The inverse of `pack`."""
    if planes.dtype != np.uint8 or not 1 <= len(planes) <= 8 or packing.differences > MAX_DIFFERENCES:
        raise ValueError("a column is not packed as expected")
    octets = np.zeros((planes.shape[1], 8), np.uint8)
    for index, plane in enumerate(planes):
        octets[:, index] = plane
    folded = octets.view("<u8")[:, 0]
    whole = (folded >> 1).view(np.int64) ^ -(folded & 1).view(np.int64)
    for _ in range(packing.differences):
        np.cumsum(whole, out=whole)
    negative = whole >> 63
    whole ^= negative
    if packing.fraction_bits is not None:
        whole = (whole * 2.0**-packing.fraction_bits).view(np.int64)
    return (whole | (negative & _SIGN)).view(np.float64)


def _fraction_bits(magnitude: Float[np.ndarray, " values"]) -> int | None:
    """The fewest binary places that hold every value exactly, if there are few."""
    if not magnitude.max(initial=0.0) < 2.0**32:
        return None
    scaled = np.ldexp(magnitude, MAX_FRACTION_BITS)
    if (scaled != np.floor(scaled)).any():
        return None
    used = int(np.bitwise_or.reduce(scaled.astype(np.int64), initial=1 << MAX_FRACTION_BITS))
    return MAX_FRACTION_BITS - ((used & -used).bit_length() - 1)
