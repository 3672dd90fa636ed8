"""Element types, and the conversions between them.

NumPy has no bf16, so it is stored as its bits and computed with as fp32.
"""

from enum import IntEnum
from typing import Any

import numpy as np

Array = Any
STORED: dict[str, np.dtype[Any]] = {
    "i1": np.dtype(bool),
    "bf16": np.dtype(np.uint16),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Rounding(IntEnum):
    """`CastMode` in the vendor's CastUtils.h."""

    NEAREST_EVEN = 0
    NEAREST_AWAY = 1
    FLOOR = 2
    CEILING = 3
    TRUNCATE = 4
    ODD = 5


def is_float(element: str) -> bool:
    return "f" in element


def decode(stored: Array, element: str) -> Array:
    """The numbers that stored values stand for."""
    return (stored.astype(np.uint32) << 16).view(np.float32) if element == "bf16" else stored


def encode(numbers: Array, element: str) -> Array:
    """Numbers as they are stored. Floats round to nearest even, and integers wrap."""
    if element != "bf16":
        return np.asarray(numbers).astype(STORED[element], copy=False)
    floats = np.asarray(numbers, np.float32)
    bits = floats.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(floats), 0x7FC0, rounded).astype(np.uint16)


def _to_whole(x: Array, mode: int) -> Array:
    if mode == Rounding.NEAREST_AWAY:
        return np.trunc(x.astype(np.float64) + np.copysign(0.5, x))
    return {0: np.rint, 2: np.floor, 3: np.ceil, 4: np.trunc}[mode](x)


def _to_float(x: Array, element: str, mode: int) -> Array:
    nearest = encode(x, element)
    if mode == Rounding.NEAREST_EVEN:
        return nearest

    def numbers(bits: Array) -> Array:
        return decode(bits.view(nearest.dtype), element)

    # A float's neighbours have the next bit patterns: one less is nearer to zero.
    bits = nearest.view(f"u{nearest.itemsize}")
    inner = bits - (np.abs(numbers(bits)) > np.abs(x))
    if mode == Rounding.TRUNCATE:
        return inner.view(nearest.dtype)
    outwards = {
        Rounding.NEAREST_AWAY: lambda: abs(numbers(inner + 1) - x) <= abs(x - numbers(inner)),
        Rounding.FLOOR: lambda: x < 0,
        Rounding.CEILING: lambda: x > 0,
        Rounding.ODD: lambda: inner % 2 == 0,
    }[Rounding(mode)]()
    return (inner + (outwards & (np.abs(numbers(inner)) < np.abs(x)))).view(nearest.dtype)


def convert(stored: Array, source: str, target: str, mode: int) -> Array:
    """The vector unit's cast. It saturates integers, and a float cast to itself becomes whole."""
    x = decode(stored, source)
    if is_float(target):
        return (
            encode(_to_whole(x, mode), target) if source == target else _to_float(x, target, mode)
        )
    if is_float(source):
        x = np.nan_to_num(_to_whole(x.astype(np.float64), mode))
    limits = np.iinfo(STORED[target])
    return encode(np.clip(x, limits.min, limits.max), target)
